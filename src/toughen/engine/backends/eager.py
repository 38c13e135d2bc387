"""The backend that runs a module's own Python code, with faster forms of its operations."""

from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from toughen.engine.backends.agreement import Forward, Tolerance, require_agreement
from toughen.engine.backends.base import Backend, PlainBackend
from toughen.engine.backends.cpu.fold_batchnorm import FoldedOps
from toughen.engine.backends.cuda.constants import CachedConstants
from toughen.engine.backends.cuda.cuda_graphs import GraphCache
from toughen.engine.backends.ops import ChannelsLastOps
from toughen.engine.backends.select import BackendConfig
from toughen.models import Output, OutputReader, Trace, find_head
from toughen.utils.compiler import uncompiled

_CHECKED_ROWS = 4


class EagerBackend(Backend):
    """Runs a module in the precision and layout that suit its device. The module itself is not changed.

    Args:
        module: The classifier.
        reader: Turns its output into logits.
        config: The optimisations to use.
        probe: A few images, on which the module's layers are traced.
        is_frozen: Whether the backend serves only a frozen module in eval mode. It then prepares the weights
            once, with BatchNorm folded in where possible.
    """

    config: BackendConfig

    def __init__(
        self, module: nn.Module, reader: OutputReader, config: BackendConfig, probe: Tensor, is_frozen: bool
    ) -> None:
        super().__init__(module, reader)
        self.config = config
        with torch.no_grad(), Trace(probe) as trace:
            logits = reader(module, probe).logits
        self.head_weight = _head_weight(trace, logits)

        self._ops = ChannelsLastOps(config.dtype, config.winograd, self.head_weight)
        if is_frozen and config.folded:
            self._ops = FoldedOps(config.dtype, config.winograd, self.head_weight, module, trace)
        self._constants = CachedConstants()
        self._graphs = GraphCache(module)

    def __str__(self) -> str:
        return str(replace(self.config, graphed=self.config.graphed and self._graphs.can_record))

    def __call__(self, x: Tensor, slot: int = 0, variant: Hashable = None) -> Output:
        if self.config.graphed:
            return self._graphs(self.run_eagerly, x, slot, variant, self.check_replay)
        return self.run_eagerly(x)

    def run_eagerly(self, x: Tensor) -> Output:
        """Run the module's Python code on `x`, and never a CUDA graph."""
        return self.run(self._ops, x)

    def run(self, ops: ChannelsLastOps, x: Tensor) -> Output:
        """Run the module's Python code on `x`, with these forms of its operations."""
        low_precision = None if ops.dtype == torch.float32 else ops.dtype
        # Autocast's weight cache would outlive an update if the caller had autocast open too.
        autocast = torch.autocast(x.device.type, low_precision, low_precision is not None, cache_enabled=False)
        try:
            with uncompiled(), nullcontext() if x.is_cpu else self._constants, autocast, ops:
                return self.reader(self.module, x)
        finally:
            ops.lost_writes.clear()

    def reconfigure(self, config: BackendConfig) -> None:
        """Change the precision. The operations stay."""
        self.config = config
        self._ops.dtype = config.dtype
        self._graphs = GraphCache(self.module)
        self.invalidate_weights()

    def invalidate_weights(self) -> None:
        self._ops.refresh()
        self._graphs.expect_changes()

    def check(self, forward: Forward, x: Tensor, tolerance: Tolerance) -> None:
        """Raise unless a compiled or recorded pass agrees with the module on a batch that it is about to serve."""
        if self.module.training:
            # In float32 the whole batch would need twice the memory. The eager pass has been checked in it.
            require_agreement(forward, self.run_eagerly, self.module, x, tolerance)
        else:
            plain = PlainBackend(self.module, self.reader)
            require_agreement(forward, plain, self.module, x, tolerance, _CHECKED_ROWS)

    def check_replay(self, replay: Forward, x: Tensor) -> None:
        """Raise unless a new CUDA graph agrees with the module."""
        if not self.module.training:  # the recording has compared itself with the pass that it recorded already
            self.check(replay, x, Tolerance.of(self.config.dtype))


def _head_weight(trace: Trace, logits: Tensor) -> Tensor | None:
    """Return the weight of the linear layer that makes the logits, or None if the head is of another kind."""
    head = find_head(trace, logits)
    if head is None or head.func is not functional.linear or len(head.args) < 2:
        return None
    weight: Tensor = head.args[1]
    return weight
