"""No fast backend is trusted until it has agreed with the plain module."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from toughen.engine.backends.agreement import Tolerance, require_agreement
from toughen.engine.backends.base import Backend, PlainBackend
from toughen.engine.backends.cuda.cuda_graphs import without_graphs_if_full
from toughen.engine.backends.eager import EagerBackend
from toughen.engine.backends.select import BackendConfig
from toughen.models import OutputReader
from toughen.utils.errors import brief
from toughen.utils.modules import buffers_kept, copy_module, frozen, full_precision, own_autograd, untracked
from toughen.utils.mps import is_out_of_memory
from toughen.utils.random import generator, seeded

log = logging.getLogger("toughen")


def verified_backend(
    module: nn.Module, reader: OutputReader, config: BackendConfig | None, probe: Tensor, training: bool
) -> Backend:
    """Return the fastest backend that agrees with the plain module, and warn if it is not the first choice.

    Args:
        module: The classifier.
        reader: Turns its output into logits.
        config: The optimisations to try first, or None for the plain backend.
        probe: The images to compare on.
        training: Whether the backend is for train mode. Otherwise it is for a frozen module in eval mode.
    """
    backend: Backend = PlainBackend(module, reader)
    if config is None:
        return backend
    reasons = []  # not the errors, whose tracebacks would hold each failed check's memory
    for candidate in config.with_fallbacks():
        try:
            backend = without_graphs_if_full(partial(_build_and_check, module, reader, candidate, probe, training))
            break
        except Exception as error:  # whatever a user's module raises on a fast backend, the plain one may work
            reasons.append("the device has no memory to check it" if is_out_of_memory(error) else brief(error))
    if reasons:
        report_fallback(reasons[0], backend)
    return backend


def report_fallback(reason: str, backend: Backend) -> None:
    """Warn that the model runs on `backend`, because a faster one has failed."""
    log.warning("The fastest path does not suit this model (%s), so it runs as: %s.", reason, backend)


def randomized_copy(module: nn.Module, device: torch.device) -> nn.Module:
    """Return a copy of `module` with random weights and running statistics.

    A fresh network with a zero head or identity statistics agrees with any backend, and this copy does not.
    """
    clone = copy_module(module)
    rng = generator(device, "check")
    statistics = [(name, buffer) for name, buffer in clone.named_buffers() if "running_" in name]
    with torch.no_grad():
        for name, tensor in [*clone.named_parameters(), *statistics]:
            if tensor.dim() > 1 and len(tensor) > 1:
                fan_in = tensor[0].numel()
                bound = (4 / fan_in) ** 0.5
                tensor.uniform_(-bound, bound, generator=rng)
            elif name.endswith(("weight", "running_var")):
                tensor.uniform_(0.6, 1.4, generator=rng)
            elif name.endswith(("bias", "running_mean")):
                tensor.uniform_(-0.2, 0.2, generator=rng)
    return clone


def _build_and_check(
    module: nn.Module, reader: OutputReader, config: BackendConfig, probe: Tensor, training: bool
) -> EagerBackend:
    """Return a backend with `config`, or raise if it disagrees with the module or with a randomised copy."""
    check_config = config
    if training:
        # Batch statistics of a few images magnify rounding until it hides any fault, so train mode is
        # checked in float32. Whether low precision suits the module shows in eval mode.
        check_config = replace(check_config, dtype=torch.float32)

    def checked_backend(model: nn.Module) -> EagerBackend:
        mode = untracked(model) if training else frozen(model)
        with mode, seeded(probe.device, "check"), full_precision(probe.device):
            with buffers_kept(model):
                backend = EagerBackend(model, reader, check_config, probe, is_frozen=not training)
            _check(backend, probe)
        return backend

    checked_backend(randomized_copy(module, probe.device))
    backend = checked_backend(module)
    backend.reconfigure(config)
    return backend


def _check(backend: EagerBackend, probe: Tensor) -> None:
    plain = PlainBackend(backend.module, backend.reader)
    with own_autograd(), _WithoutDropout():
        x = probe.clone().requires_grad_()
        require_agreement(backend, plain, backend.module, x, Tolerance.of(backend.config.dtype))


class _WithoutDropout(TorchFunctionMode):
    """Skips dropout, whose mask on a GPU depends on the layout in memory."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is functional.dropout:
            return args[0]
        return func(*args, **(kwargs or {}))
