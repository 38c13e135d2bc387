"""CUDA graphs: a pass is recorded once, and then costs the host one launch in place of hundreds."""

import gc
import logging
import pickle
import random
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toughen.models import Output
from toughen.utils.errors import brief
from toughen.utils.modules import buffers_kept
from toughen.utils.random import generator, seeded

log = logging.getLogger("toughen")

_EAGER_PASSES = 2  # they warm the libraries up, and spare a rare shape the cost of recording


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def recordable(device: torch.device) -> Iterator[None]:
    """Work on the stream that graphs are recorded on, in order with the caller's stream.

    Autograd ties a weight to the stream of its first use in an update, and the default one cannot record.
    """
    if device.type != "cuda":
        yield
        return
    callers, own = torch.cuda.current_stream(device), _stream(device)
    own.wait_stream(callers)
    try:
        with torch.cuda.device(device), torch.cuda.stream(own):
            yield
    finally:
        callers.wait_stream(own)


@contextmanager
def _never_waiting() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _record(work: Callable[[], list[Any]], pool: Any) -> tuple[Callable[[], None], list[Any]]:
    """A function that repeats `work`, and the tensors that it then fills."""
    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # to free an old graph would spoil this recording
    try:
        with torch.cuda.graph(graph, pool, torch.cuda.current_stream(), capture_error_mode="thread_local"):
            results = work()
    finally:
        if collecting:
            gc.enable()
    return graph.replay, results


def _addresses(module: nn.Module) -> list[int]:
    return [tensor.data_ptr() for tensor in chain(module.parameters(), module.buffers())]


def _host_state(module: nn.Module) -> bytes:
    """What a pass could change on the host, where a replay would not."""
    values = (it for layer in module.modules() for it in vars(layer).values())
    numbers = [it for it in values if isinstance(it, int | float)]
    generators = random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()
    return pickle.dumps([numbers, generators, _addresses(module)])


class _Recording:
    """One pass on one shape, and its gradients for the images and weights that want them."""

    def __init__(self, run: Callable[[Tensor], Output], module: nn.Module, x: Tensor, pool: Any) -> None:
        self.x = x.detach().clone().requires_grad_(x.requires_grad)
        self.weights = [it for it in module.parameters() if it.requires_grad]
        self.pending: object = None  # the pass whose activations the pool holds
        live: list[Tensor] = []
        source = generator(x.device, "rehearsal")

        def forward() -> list[Tensor]:
            live[:] = [it for it in run(self.x) if it is not None]
            return [it.detach() for it in live]

        def backward() -> list[Tensor | None]:
            inputs = [self.x, *self.weights]
            wanted = [it for it in inputs if it.requires_grad]
            pairs = [pair for pair in zip(live, self.incoming, strict=True) if pair[0].requires_grad]
            live.clear()
            if not pairs:
                return [None] * len(inputs)
            outputs, incoming = zip(*pairs, strict=True)
            found = iter(torch.autograd.grad(outputs, wanted, incoming, allow_unused=True))
            return [_laid_out_as(it, next(found)) if it.requires_grad else None for it in inputs]

        # A recording that fails leaves torch's generator unusable, so a rehearsal finds out first.
        with seeded(x.device, "rehearsal"), buffers_kept(module):
            before = _host_state(module)
            with _never_waiting():
                outputs = forward()
                self.incoming = [torch.empty_like(it).normal_(generator=source) for it in outputs]
                differentiable = any(it.requires_grad for it in live)
                expected = [*outputs, *backward()]
            if _host_state(module) != before:
                raise RuntimeError("a pass changes its Python state")
        self.forward, self.outputs = _record(forward, pool)
        self.backward: Callable[[], None] | None = None
        if differentiable:
            self.backward, self.gradients = _record(backward, pool)
        with seeded(x.device, "rehearsal"), buffers_kept(module):
            self.forward()
            replayed = [it.clone() for it in self.outputs]
            if self.backward:
                self.backward()
                replayed += self.gradients
        if _differ(replayed, expected):
            raise RuntimeError("a replay differs from the pass itself")


def _differ(replayed: list[Tensor], expected: list[Tensor | None]) -> bool:
    """Beyond what another order of summing explains."""
    pairs = [
        (ours.float(), theirs.float())
        for ours, theirs in zip(replayed, expected, strict=False)
        if theirs is not None
    ]
    error, size = torch.stack(
        [torch.stack([(ours - theirs).norm(), theirs.norm()]) for ours, theirs in pairs]
    ).unbind(1)
    return bool((error > 0.2 * size + 0.01 * size.max()).any())


def _laid_out_as(tensor: Tensor, gradient: Tensor | None) -> Tensor | None:
    if gradient is None or gradient.stride() == tensor.stride():
        return gradient
    return torch.empty_like(tensor).copy_(gradient)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: _Recording, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.recording, ctx.ticket = recording, object()
        recording.pending = ctx.ticket
        recording.x.copy_(x)
        recording.forward()
        outputs = tuple(it.clone() for it in recording.outputs)
        if recording.backward is None:
            ctx.mark_non_differentiable(*outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        recording = ctx.recording
        if recording.pending is not ctx.ticket or torch.is_grad_enabled():
            raise RuntimeError("a recorded pass can be differentiated only once; set engine.graphs=false")
        recording.pending = None
        for place, gradient in zip(recording.incoming, incoming, strict=True):
            place.copy_(gradient)
        recording.backward()
        # Not copied, so they must be used up before this recording is replayed again.
        return None, *(None if it is None else it.detach() for it in recording.gradients)


class Graphs:
    """Replays the passes of one module. A module that cannot be recorded runs as it did."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._addresses, self._suits = module, _addresses(module), True
        self._recordings: dict[Hashable, _Recording] = {}
        self._seen: Counter[Hashable] = Counter()
        self._pools: dict[int, Any] = defaultdict(torch.cuda.graph_pool_handle)

    def drop_if_moved(self) -> None:
        """A graph reads the weights by address."""
        if (addresses := _addresses(self._module)) != self._addresses:
            self._addresses = addresses
            for table in (self._recordings, self._seen, self._pools):
                table.clear()

    def __call__(self, run: Callable[[Tensor], Output], x: Tensor, slot: int, variant: Hashable) -> Output:
        """Passes in one `slot` share their memory, so each must be finished before the next begins."""
        key = (x.shape, x.requires_grad, torch.is_grad_enabled(), slot, variant)
        self._seen[key] += 1
        if self._suits and key not in self._recordings and self._seen[key] > _EAGER_PASSES:
            try:
                with recordable(x.device):
                    self._recordings[key] = _Recording(run, self._module, x, self._pools[slot])
            except RuntimeError as error:
                self._suits = False
                log.warning("This model runs without CUDA graphs (%s).", brief(error))
        if (recording := self._recordings.get(key)) is None:
            return run(x)
        logits, *features = _Replay.apply(recording, x, *recording.weights)
        return Output(logits, features[0] if features else None)
