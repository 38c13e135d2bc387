"""The backend that runs a module with the optimisations that suit its device."""

import logging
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
from toughen.engine.backends.cuda.fused_ops import FusedOps
from toughen.engine.backends.ops import ChannelsLastOps
from toughen.engine.backends.select import BackendConfig
from toughen.models import Output, OutputReader, Trace, find_head
from toughen.utils.compiler import uncompiled
from toughen.utils.errors import brief
from toughen.utils.mps import is_out_of_memory

log = logging.getLogger("toughen")

_CHECKED_ROWS = 4


class FastBackend(Backend):
    """Runs a module with faster forms of its operations. The module itself is not changed.

    Args:
        module: The classifier.
        reader: Turns its output into logits.
        config: The optimisations to use.
        probe: A few images, on which the module's layers are traced.
        cache_weights: Whether to prepare the weights once, with BatchNorm folded in where possible. The backend
            then serves only a frozen module in eval mode.
    """

    config: BackendConfig

    def __init__(
        self, module: nn.Module, reader: OutputReader, config: BackendConfig, probe: Tensor, cache_weights: bool
    ) -> None:
        super().__init__(module, reader)
        self.config = config
        with torch.no_grad(), Trace(probe) as trace:
            logits = reader(module, probe).logits
        head_weight = _head_weight(trace, logits)

        self._ops: ChannelsLastOps
        if config.fused:
            self._ops = FusedOps(config.dtype, head_weight, module if cache_weights else None, trace)
        elif cache_weights and not config.graphed:  # folded weights move, and a graph would not follow
            self._ops = FoldedOps(config.dtype, config.winograd, head_weight, module, trace)
        else:
            self._ops = ChannelsLastOps(config.dtype, config.winograd, head_weight)
        self._constants = CachedConstants()
        self._compiled_runs: dict[Hashable, Forward] = {}
        self._graphs = GraphCache(module)
        self._weights_are_stale = False

    def __str__(self) -> str:
        return str(replace(self.config, graphed=self.config.graphed and self._graphs.can_record))

    def __call__(self, x: Tensor, slot: int = 0, variant: Hashable = None) -> Output:
        if self._weights_are_stale:
            self._weights_are_stale = False
            self._ops.refresh()
            self._graphs.expect_changes()
        forward = self._compiled(x, variant) if self.compiled else self._eager
        if self.config.graphed:
            return self._graphs(forward, x, slot, variant, self._check_replay)
        return forward(x)

    def reconfigure(self, config: BackendConfig) -> None:
        """Change the precision, or whether the module is compiled or replayed. The operations stay."""
        self.config = config
        self._ops.dtype = config.dtype
        self._graphs = GraphCache(self.module)
        self.invalidate_weights()

    def invalidate_weights(self) -> None:
        self._weights_are_stale = True

    def _eager(self, x: Tensor) -> Output:
        try:
            with uncompiled(), nullcontext() if x.is_cpu else self._constants:
                return _run(self.module, self.reader, self._ops, x)
        finally:
            self._ops.lost_writes.clear()

    def _compiled(self, x: Tensor, variant: Hashable) -> Forward:
        """Return the compiled form of this kind of pass. Once one fails its check, all run uncompiled."""
        key = (x.shape, x.requires_grad, torch.is_grad_enabled(), variant)
        if key not in self._compiled_runs:
            try:
                forward = _compile(self.module, self.reader, self._ops)
                self._check(forward, x)
            except Exception as error:  # there may be no compiler
                if is_out_of_memory(error):
                    raise
                self.config = replace(self.config, compiled=False)
                log.warning("This model runs without torch.compile (%s).", brief(error))
                return self._eager
            self._compiled_runs[key] = forward
        return self._compiled_runs[key]

    def _check_replay(self, replay: Forward, x: Tensor) -> None:
        if not self.module.training:  # the recording has compared itself with the eager pass already
            self._check(replay, x)

    def _check(self, forward: Forward, x: Tensor) -> None:
        """Raise unless a compiled or recorded pass agrees with the module on a batch that it is about to serve."""
        tolerance = Tolerance.of(self.config.dtype)
        if self.module.training:
            # In float32 the whole batch would need twice the memory. The eager pass has been checked in it.
            require_agreement(forward, self._eager, self.module, x, tolerance)
        else:
            require_agreement(
                forward, PlainBackend(self.module, self.reader), self.module, x, tolerance, _CHECKED_ROWS
            )


def _compile(module: nn.Module, reader: OutputReader, ops: ChannelsLastOps) -> Forward:
    # Isolated, because torch.compile otherwise allows `_run` only 8 variants in the whole process.
    # torch's type hints lack that argument.
    compiled = torch.compile(_run, dynamic=False, isolate_recompiles=True)  # type: ignore[call-overload]

    def forward(x: Tensor) -> Output:
        with torch.compiler.set_stance("default"):  # around it, the user's own compilations are switched off
            output: Output = compiled(module, reader, ops, x.contiguous())
        return output

    return forward


def _run(module: nn.Module, reader: OutputReader, ops: ChannelsLastOps, x: Tensor) -> Output:
    low_precision = None if ops.dtype == torch.float32 else ops.dtype
    # Autocast's weight cache would outlive an update if the caller had autocast open too.
    with torch.autocast(x.device.type, low_precision, enabled=low_precision is not None, cache_enabled=False), ops:
        return reader(module, x)


def _head_weight(trace: Trace, logits: Tensor) -> Tensor | None:
    """Return the weight of the linear layer that makes the logits, or None if the head is of another kind."""
    head = find_head(trace, logits)
    if head is None or head.func is not functional.linear or len(head.args) < 2:
        return None
    weight: Tensor = head.args[1]
    return weight
