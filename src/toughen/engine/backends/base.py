"""The ways to run a module: as it is, or tuned for its device."""

from collections.abc import Callable, Hashable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from toughen.engine.backends.cpu.fold_batchnorm import FoldedOps
from toughen.engine.backends.cuda.cuda_graphs import Graphs
from toughen.engine.backends.cuda.fused_ops import FusedOps
from toughen.engine.backends.ops import LiveOps
from toughen.engine.backends.select import Tuning
from toughen.models import Output, OutputReader, Trace, find_head
from toughen.utils.modules import full_precision


class Path:
    """The module as it is, in its present mode."""

    tuning: Tuning | None = None

    def __init__(self, module: nn.Module, reader: OutputReader) -> None:
        self.module, self.reader = module, reader

    def __str__(self) -> str:
        return str(self.tuning or "plain")

    @property
    def compiled(self) -> bool:
        return self.tuning is not None and self.tuning.compiled

    def __call__(self, x: Tensor, slot: int = 0, variant: Hashable = None) -> Output:
        """Passes that overlap need different slots, and a module in another mode is another variant."""
        with full_precision(x.device):
            return self.reader(self.module, x)

    def forget(self) -> None:
        """Whatever was computed from the weights must be computed again."""

    def stop_recording(self) -> None:
        """Give up CUDA graphs, which hold on to their memory."""


def _run(module: nn.Module, reader: OutputReader, ops: LiveOps, x: Tensor) -> Output:
    low = ops.dtype != torch.float32
    # Autocast's weight cache would outlive an update if the caller had autocast open too.
    with torch.autocast(x.device.type, torch.bfloat16, enabled=low, cache_enabled=False), ops:
        return reader(module, x)


class TunedPath(Path):
    """With `fold`, it serves only a frozen module in eval mode. Without, it can train."""

    def __init__(self, module: nn.Module, reader: OutputReader, tuning: Tuning, probe: Tensor, fold: bool) -> None:
        super().__init__(module, reader)
        self.tuning = tuning
        with torch.no_grad(), Trace(probe) as trace:
            logits = reader(module, probe).logits
        head = find_head(trace, logits)
        head_weight = head.args[1] if head and head.func is functional.linear and head.args[1:] else None
        self._ops = LiveOps(tuning.dtype, tuning.winograd, head_weight)
        if tuning.fused:
            self._ops = FusedOps(tuning.dtype, head_weight, module if fold else None, trace)
        elif fold and not tuning.graphed:  # folded weights move, and a graph would not follow
            self._ops = FoldedOps(tuning.dtype, tuning.winograd, head_weight, module, trace)
        self._compiled: dict[object, Callable[..., Output]] = {}
        self._graphs, self._stale = Graphs(module), False

    def retune(self, tuning: Tuning) -> None:
        self.tuning, self._ops.dtype = tuning, tuning.dtype
        self._graphs = Graphs(self.module)
        self.forget()

    def stop_recording(self) -> None:
        assert self.tuning
        self.retune(replace(self.tuning, graphed=False))

    def __call__(self, x: Tensor, slot: int = 0, variant: Hashable = None) -> Output:
        assert self.tuning
        if self._stale:
            self._stale = False
            self._ops.refresh()
            if self.tuning.graphed:
                self._graphs.drop_if_moved()
        return self._graphs(self._pass, x, slot, variant) if self.tuning.graphed else self._pass(x)

    def _pass(self, x: Tensor) -> Output:
        if not self.compiled:
            return _run(self.module, self.reader, self._ops, x)
        key = (x.shape, x.requires_grad, torch.is_grad_enabled())
        if key not in self._compiled:
            # Isolated, because torch.compile otherwise allows `_run` only 8 variants in the whole process.
            # torch's type hints lack that argument.
            compiled = torch.compile(_run, dynamic=False, isolate_recompiles=True)  # type: ignore[call-overload]
            self._compiled[key] = compiled
        return self._compiled[key](self.module, self.reader, self._ops, x.contiguous())

    def forget(self) -> None:
        self._stale = True
