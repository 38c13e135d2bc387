"""The backend that runs a module with the optimisations that suit its device."""

from collections.abc import Callable, Hashable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from toughen.engine.backends.base import Backend
from toughen.engine.backends.cpu.fold_batchnorm import FoldedOps
from toughen.engine.backends.cuda.cuda_graphs import GraphCache
from toughen.engine.backends.cuda.fused_ops import FusedOps
from toughen.engine.backends.ops import ChannelsLastOps
from toughen.engine.backends.select import BackendConfig
from toughen.models import Output, OutputReader, Trace, find_head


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
        self._compiled_runs: dict[Hashable, Callable[..., Output]] = {}
        self._graphs = GraphCache(module)
        self._weights_are_stale = False

    def __call__(self, x: Tensor, slot: int = 0, variant: Hashable = None) -> Output:
        if self._weights_are_stale:
            self._weights_are_stale = False
            self._ops.refresh()
            if self.config.graphed:
                self._graphs.clear_if_weights_moved()
        if self.config.graphed:
            return self._graphs(self._forward, x, slot, variant)
        return self._forward(x)

    def reconfigure(self, config: BackendConfig) -> None:
        """Change the precision, or whether the module is compiled or replayed. The operations stay."""
        self.config = config
        self._ops.dtype = config.dtype
        self._graphs = GraphCache(self.module)
        self.invalidate_weights()

    def invalidate_weights(self) -> None:
        self._weights_are_stale = True

    def disable_graphs(self) -> None:
        self.reconfigure(replace(self.config, graphed=False))

    def _forward(self, x: Tensor) -> Output:
        if not self.compiled:
            try:
                return _run(self.module, self.reader, self._ops, x)
            finally:
                self._ops.lost_writes.clear()
        key = (x.shape, x.requires_grad, torch.is_grad_enabled())
        if key not in self._compiled_runs:
            # Isolated, because torch.compile otherwise allows `_run` only 8 variants in the whole process.
            # torch's type hints lack that argument.
            compiled = torch.compile(_run, dynamic=False, isolate_recompiles=True)  # type: ignore[call-overload]
            self._compiled_runs[key] = compiled
        return self._compiled_runs[key](self.module, self.reader, self._ops, x.contiguous())


def _run(module: nn.Module, reader: OutputReader, ops: ChannelsLastOps, x: Tensor) -> Output:
    use_autocast = ops.dtype != torch.float32
    # Autocast's weight cache would outlive an update if the caller had autocast open too.
    with torch.autocast(x.device.type, torch.bfloat16, enabled=use_autocast, cache_enabled=False), ops:
        return reader(module, x)


def _head_weight(trace: Trace, logits: Tensor) -> Tensor | None:
    """Return the weight of the linear layer that makes the logits, or None if the head is of another kind."""
    head = find_head(trace, logits)
    if head is None or head.func is not functional.linear or len(head.args) < 2:
        return None
    weight: Tensor = head.args[1]
    return weight
