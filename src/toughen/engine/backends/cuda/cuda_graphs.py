"""CUDA graphs: a pass is recorded once, and then costs the host one launch in place of hundreds."""

import gc
import logging
import warnings
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from toughen.engine.backends.agreement import Forward, differ, gradients_of, weights_to_differentiate
from toughen.engine.backends.module_state import ModuleState, unchanged_python_state
from toughen.models import Output
from toughen.utils.errors import brief
from toughen.utils.modules import buffers_kept
from toughen.utils.process import location_in_user_code
from toughen.utils.random import generator, seeded

log = logging.getLogger("toughen")

_EAGER_PASSES = 2  # they warm the libraries up, and spare a rare shape the cost of recording
_REPLAYS_THAT_REPAY_RECORDING = 100
_REPLAY_TOLERANCE = 0.2  # cuDNN may sum in another order, and in 16 bits that flips ReLUs


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def recordable(device: torch.device) -> Iterator[None]:
    """Work on the stream that graphs are recorded on, in order with the caller's stream.

    Autograd ties a weight to the stream of its first use in an update, and the default one cannot record.
    """
    if device.type != "cuda":
        yield
        return
    caller_stream = torch.cuda.current_stream(device)
    capture_stream = _capture_stream(device)
    capture_stream.wait_stream(caller_stream)
    try:
        with torch.cuda.device(device), torch.cuda.stream(capture_stream):
            yield
    finally:
        caller_stream.wait_stream(capture_stream)


@contextmanager
def _forbid_synchronizing() -> Iterator[None]:
    """Raise at any operation that makes the host wait for the GPU, which a graph cannot hold."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _record(work: Callable[[], list[Any]], pool: Any) -> tuple[Callable[[], None], list[Any]]:
    """Record `work`, and return a function that replays it and the tensors that a replay fills."""
    graph = torch.cuda.CUDAGraph()
    gc_was_enabled = gc.isenabled()
    gc.disable()  # to free an old graph would spoil this recording
    try:
        with torch.cuda.graph(graph, pool, torch.cuda.current_stream(), capture_error_mode="thread_local"):
            results = work()
    finally:
        if gc_was_enabled:
            gc.enable()
    return graph.replay, results


class _Recording:
    """The graphs of one forward pass on one shape, and of its backward pass if it has one.

    A graph reads and writes fixed tensors: `x` and `outputs` going forward, and `grad_outputs` and
    `gradients` going backward.
    """

    def __init__(self, run: Forward, module: nn.Module, x: Tensor, pool: Any) -> None:
        self.x = x.detach().clone().requires_grad_(x.requires_grad)
        self.weights = weights_to_differentiate(module)
        self.pending_pass: object = None  # the pass whose activations the pool holds
        self.module_state = ModuleState(module, x.device)
        attached_outputs: list[Tensor] = []

        def forward() -> list[Tensor]:
            attached_outputs[:] = [output for output in run(self.x) if output is not None]
            return [output.detach() for output in attached_outputs]

        def backward() -> list[Tensor | None]:
            gradients = gradients_of(attached_outputs, [self.x, *self.weights], self.grad_outputs)
            attached_outputs.clear()
            return gradients

        # A recording that fails leaves torch's generator unusable, so a dry run finds out first.
        rng = generator(x.device, "rehearsal")
        with seeded(x.device, "rehearsal"), buffers_kept(module):
            with unchanged_python_state(module, x.device), _forbid_synchronizing():
                outputs = forward()
                self.grad_outputs = [torch.empty_like(output).normal_(generator=rng) for output in outputs]
                differentiable = any(output.requires_grad for output in attached_outputs)
                expected = [*outputs, *backward()]
            self.module_state.ignore_results()

        self.replay_forward, self.outputs = _record(forward, pool)
        self.replay_backward: Callable[[], None] | None = None
        if differentiable:
            self.replay_backward, self.gradients = _record(backward, pool)

        with seeded(x.device, "rehearsal"), buffers_kept(module):
            self.replay_forward()
            replayed = [output.clone() for output in self.outputs]
            if self.replay_backward:
                self.replay_backward()
                replayed += self.gradients
        if differ(_present(replayed), _present(expected), _REPLAY_TOLERANCE):
            raise RuntimeError("a replay differs from the pass itself")

    def __call__(self, x: Tensor) -> Output:
        logits, *features = _Replay.apply(self, x, *self.weights)
        return Output(logits, features[0] if features else None)


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    """Return the tensors that are there, without their NaN and infinities, which the engine deals with."""
    return [tensor.nan_to_num(0, 0, 0) for tensor in tensors if tensor is not None]


class _Replay(torch.autograd.Function):
    """Makes a recording a step of autograd."""

    @staticmethod
    def forward(ctx: Any, recording: _Recording, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.recording = recording
        ctx.this_pass = object()
        recording.pending_pass = ctx.this_pass
        recording.x.copy_(x)
        recording.replay_forward()
        outputs = tuple(output.clone() for output in recording.outputs)
        if recording.replay_backward is None:
            ctx.mark_non_differentiable(*outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        recording = ctx.recording
        if recording.pending_pass is not ctx.this_pass or torch.is_grad_enabled():
            raise RuntimeError("a recorded pass can be differentiated only once; set engine.graphs=false")
        recording.pending_pass = None
        for fixed, grad_output in zip(recording.grad_outputs, grad_outputs, strict=True):
            fixed.copy_(grad_output)
        recording.replay_backward()
        # Not copied, so they must be used up before this recording is replayed again.
        gradients = [None if gradient is None else gradient.detach() for gradient in recording.gradients]
        return None, *gradients


class GraphHolder(ABC):
    """Something that records CUDA graphs, and can do without them. Each graph holds on to its memory."""

    def __init__(self) -> None:
        self.can_record = True
        _holders.add(self)

    @abstractmethod
    def drop_graphs(self) -> bool:
        """Forget every graph, and return whether there was one."""


_holders: WeakSet[GraphHolder] = WeakSet()
_reported_modules: WeakSet[nn.Module] = WeakSet()


def release_graphs() -> bool:
    """Give up all CUDA graphs for good, to free their memory, and return whether there were any.

    That changes no result, so it is the first answer when the GPU is full.
    """
    had_graphs = False
    for holder in list(_holders):
        holder.can_record = False
        had_graphs |= holder.drop_graphs()
    if had_graphs:
        log.warning("The GPU ran out of memory, so the work goes on without CUDA graphs.")
    return had_graphs


def without_graphs_if_full[T](work: Callable[[], T]) -> T:
    """Return `work()`. If the GPU is full, give up the CUDA graphs and try once more."""
    try:
        return work()
    except torch.OutOfMemoryError:
        if not release_graphs():
            raise
    return work()  # only now is the failed attempt's memory free


class GraphCache(GraphHolder):
    """Records and replays the passes of one module. A module that cannot be recorded runs as it did."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = module
        self._recordings: dict[Hashable, _Recording] = {}
        self._up_to_date: set[Hashable] = set()
        self._call_counts: Counter[Hashable] = Counter()
        self._eager_passes = _EAGER_PASSES
        self._early_drops = 0
        self._pools: dict[int, Any] = defaultdict(torch.cuda.graph_pool_handle)

    def drop_graphs(self) -> bool:
        had_graphs = bool(self._pools)
        self._recordings.clear()
        self._call_counts.clear()
        self._pools.clear()
        return had_graphs

    def expect_changes(self) -> None:
        """Have each graph compared with the module before its next replay."""
        self._up_to_date.clear()

    def __call__(
        self, run: Forward, x: Tensor, slot: int, variant: Hashable, check: Callable[[Forward, Tensor], None]
    ) -> Output:
        """Return `run(x)`, from a graph once this kind of pass has come a few times.

        Args:
            run: The eager pass.
            x: A batch of images.
            slot: Passes in one slot share their memory, so each must be finished before the next begins.
            variant: The module's mode.
            check: Is given each new graph's replay and `x`, and raises a RuntimeError to refuse it.
        """
        key = (x.shape, x.requires_grad, torch.is_grad_enabled(), slot, variant)
        self._drop_if_outdated(key)
        self._call_counts[key] += 1
        if self.can_record and key not in self._recordings and self._call_counts[key] > self._eager_passes:
            try:
                with recordable(x.device):
                    recording = _Recording(run, self._module, x, self._pools[slot])
                    check(recording, x)
                self._recordings[key] = recording
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self.can_record = False
                self._report(error)
        return self._recordings.get(key, run)(x)

    def _drop_if_outdated(self, key: Hashable) -> None:
        """Drop the graphs if the module has changed. One that keeps changing is recorded ever more rarely."""
        if key not in self._recordings or key in self._up_to_date:
            return
        self._up_to_date.add(key)
        if self._recordings[key].module_state.has_changed():
            if self._call_counts[key] - self._eager_passes >= _REPLAYS_THAT_REPAY_RECORDING:
                self._early_drops = 0
            self._eager_passes = _EAGER_PASSES * 8**self._early_drops
            self._early_drops += 1
            self.drop_graphs()

    def _report(self, error: RuntimeError) -> None:
        """Say once for each module why it has no graphs."""
        if self._module in _reported_modules:
            return
        _reported_modules.add(self._module)
        reason = brief(error)
        if "synchroniz" in reason:
            place = location_in_user_code(error) or "a library's layer"
            reason = (
                f"it makes the host wait at {place}; keep constants in buffers, and branch on no tensor's value"
            )
        log.warning("This model runs without CUDA graphs (%s).", reason)


class RecordedFunction(GraphHolder):
    """A function of tensors that is replayed as one CUDA graph, once it has run a few times on a GPU.

    It must read only its arguments, whose shapes must stay the same. Each call overwrites the last one's results.
    """

    def __init__(self, function: Callable[[list[Tensor]], list[Tensor]]) -> None:
        super().__init__()
        self._function = function
        self._calls = 0
        self._replay: Callable[[], None] | None = None
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []

    def drop_graphs(self) -> bool:
        had_graph = self._replay is not None
        self._replay = None
        self._inputs = []
        self._outputs = []
        return had_graph

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        self._calls += 1
        if self._replay is not None:
            torch._foreach_copy_(self._inputs, inputs)
            self._replay()
            return self._outputs
        outputs = self._function(inputs)
        if self.can_record and inputs[0].is_cuda and self._calls > _EAGER_PASSES:
            self.can_record = False  # one attempt
            with suppress(torch.OutOfMemoryError), recordable(inputs[0].device):
                self._record(inputs, outputs)
        return outputs

    def _record(self, inputs: list[Tensor], expected: list[Tensor]) -> None:
        fixed_inputs = [tensor.clone() for tensor in inputs]
        replay, outputs = _record(partial(self._function, fixed_inputs), pool=None)
        replay()
        if not differ(outputs, expected, _REPLAY_TOLERANCE):
            self._replay = replay
            self._inputs = fixed_inputs
            self._outputs = outputs
