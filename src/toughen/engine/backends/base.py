"""The interface of a backend, and the backend that runs a module as it is."""

from abc import ABC, abstractmethod
from collections.abc import Hashable

import torch
from torch import Tensor, nn

from toughen.engine.backends.select import BackendConfig
from toughen.models import Output, OutputReader
from toughen.utils.modules import full_precision


class Backend(ABC):
    """One way to run a module, in whatever mode the module is in."""

    config: BackendConfig | None = None  # None where nothing is optimised
    compiled_batch_size: int | None = None  # None where nothing is compiled

    def __init__(self, module: nn.Module, reader: OutputReader) -> None:
        self.module = module
        self.reader = reader

    def __str__(self) -> str:
        return str(self.config or "plain")

    @property
    def low_precision(self) -> torch.dtype | None:
        """The 16-bit type that the module is run in, or None if it runs in its own."""
        return None if self.config is None or self.config.dtype == torch.float32 else self.config.dtype

    @abstractmethod
    def __call__(self, x: Tensor, slot: int = 0, variant: Hashable = None) -> Output:
        """Return the logits of `x`, and its features if the reader captures any.

        Args:
            x: A batch of images.
            slot: Which memory a CUDA graph uses. Passes that all await their backward pass need different slots.
            variant: The module's mode. Each variant gets CUDA graphs of its own.
        """

    def prepare(self, x: Tensor, variant: Hashable = None) -> None:  # noqa: B027
        """Do now what the first call on a batch like `x` would do besides its own pass, such as compiling."""

    def follow_batch_size(self, batch_size: int) -> None:
        """Compile batches of this size from now on, if any are compiled."""
        if self.compiled_batch_size is not None:
            self.compiled_batch_size = batch_size

    def invalidate_weights(self) -> None:  # noqa: B027
        """Mark whatever was computed from the weights as stale."""


class PlainBackend(Backend):
    """Runs the module as it is, at full precision. Every other backend is checked against this one."""

    def __call__(self, x: Tensor, slot: int = 0, variant: Hashable = None) -> Output:
        with full_precision(x.device):
            return self.reader(self.module, x)
