"""One frozen model that answers with logits and input gradients, as fast as the device allows."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import NamedTuple, Self, TypedDict, Unpack

import torch
from torch import Tensor, nn

from toughen.engine.backends.base import Path
from toughen.engine.backends.select import EngineSettings, Tuning, choose_tuning
from toughen.engine.backends.verify import checked_path, report_fallback
from toughen.engine.bpda import Bypass, BypassPath
from toughen.engine.microbatch import Footprint, chunk_size, first_split, padded_size, pieces
from toughen.models import OutputReader, scores_of
from toughen.utils.errors import ToughenError
from toughen.utils.modules import frozen, frozen_norms, full_precision, own_autograd, untracked
from toughen.utils.random import generator, seeded

Loss = Callable[[Tensor, Tensor], Tensor]
"""Maps the logits of n images, and one target for each, to n losses."""

_PROBE_IMAGES = 4


class Gradient(NamedTuple):
    logits: Tensor
    loss: Tensor
    gradient: Tensor


@dataclass
class Passes:
    """Counted per image."""

    forward: int = 0
    backward: int = 0


@dataclass(frozen=True)
class _View:
    float32: bool = False
    batch_statistics: bool = False  # train mode, but running statistics are left alone
    layer: str | None = None  # its features take the place of the logits
    plain: bool = False
    bypass: Bypass | None = None
    draws: int = 1  # the search's answers are means over this many passes, for a random model


class _Changes(TypedDict, total=False):
    float32: bool
    batch_statistics: bool
    layer: str | None
    plain: bool
    bypass: Bypass | None
    draws: int


@dataclass
class _Shared:
    chunk: int
    split: int
    paths: dict[_View, Path] = field(default_factory=dict)
    pinned: bool = False


class Engine:
    """Serves any module, and leaves its modes, statistics and gradients as they were.

    `images` is a batch like those to come. `expected_passes` tells whether compiling will pay.
    """

    def __init__(
        self,
        module: nn.Module,
        images: Tensor,
        settings: EngineSettings | None = None,
        expected_passes: int = 0,
    ) -> None:
        settings = settings or EngineSettings()
        module = module.module if isinstance(module, nn.DataParallel) else module  # its threads would not be tuned
        floats = (t for t in chain(module.parameters(), module.buffers()) if t.is_floating_point())
        self.module, self.device, self.dtype = module, images.device, next(floats, images).dtype
        fast = settings.fast and self.dtype == torch.float32
        self.tuning = choose_tuning(settings, self.device, expected_passes) if fast else None
        self.passes, self._view = Passes(), _View()
        self._frozen_norms = frozen_norms(module)
        picked = images[torch.arange(_PROBE_IMAGES, device=self.device) % len(images)].detach()
        noise = torch.empty_like(picked).uniform_(-0.05, 0.05, generator=generator(self.device, "probe"))
        self.probe = (picked + noise).clamp(0, 1).to(self.dtype)
        with frozen(module), seeded(self.device, "probe"), full_precision(self.device):
            self.reader = OutputReader.of(module, self.probe.clone())
            footprint = Footprint.of(module, self.probe[:2].clone(), self.tuning)
        self._shared = _Shared(
            chunk_size(module, footprint, self.device, self.tuning, len(images)),
            settings.split or first_split(footprint, self.device, len(images)),
        )

    @property
    def chunk(self) -> int:
        """The images that run at a time, where that does not change their answers."""
        return self._shared.chunk

    @property
    def split(self) -> int:
        """The pieces of a batch, where each has its own statistics."""
        return self._shared.split

    def split_further(self) -> None:
        self._shared.split *= 2
        self._free_memory()

    def _free_memory(self) -> None:
        for path in self._shared.paths.values():
            path.stop_recording()

    def _within_memory[T](self, work: Callable[[], T]) -> T:
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if self.batch_statistics:  # the update must be split alike, so that is for the caller
                    raise
                if self.chunk == 1:
                    raise ToughenError(
                        "The device runs out of memory even on one image; use a smaller model or image size."
                    ) from None
            self._shared.chunk //= 2
            self._free_memory()

    @property
    def classes(self) -> int:
        return self.reader.classes

    @property
    def batch_statistics(self) -> bool:
        """If true, each image's answer depends on the others, so none may leave the batch."""
        return self._view.batch_statistics

    @property
    def draws(self) -> int:
        return self._view.draws

    def using(self, **changes: Unpack[_Changes]) -> Self:
        """The same engine, with the same count of passes, answering in another way. See `_View`."""
        other = copy.copy(self)
        other._view = replace(self._view, **changes)
        return other

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Promise that the weights stay as they are, so that they are prepared once for all calls inside.

        Any other call reads them afresh, so stale weights are never served.
        """
        if self._shared.pinned:
            yield
            return
        self._shared.pinned = True
        try:
            with frozen(self.module):
                yield
        finally:
            self._shared.pinned = False
            for path in self._shared.paths.values():
                path.forget()

    def checked_tuning(self) -> Tuning | None:
        """The tuning that this module has been found to bear."""
        with self.pinned():
            return self._path().tuning

    def describe(self) -> str:
        with self.pinned():
            return str(self._path())

    def logits(self, x: Tensor) -> Tensor:
        """Logits for the search. They may be in low precision; see `scores` for a verdict."""
        self.passes.forward += len(x) * self.draws
        with torch.no_grad():
            return self._map(lambda path, part: (self._answer(path, part),), x)[0]

    def gradient(self, x: Tensor, loss: Loss, target: Tensor) -> Gradient:
        """Each image's loss, and its gradient for that image."""
        self.passes.forward += len(x) * self.draws
        self.passes.backward += len(x) * self.draws

        def differentiate(path: Path, part: Tensor, part_target: Tensor) -> tuple[Tensor, ...]:
            part = part.detach().requires_grad_()
            logits = self._answer(path, part)
            losses = loss(logits, part_target)
            if not losses.requires_grad:
                return logits, losses, torch.zeros_like(part)
            with full_precision(self.device) if path.tuning is None else nullcontext():
                (gradient,) = torch.autograd.grad(losses.sum(), part, materialize_grads=True)
            # `nan_to_num` copies, which matters: the next replay of a CUDA graph overwrites the gradient.
            return logits.detach(), losses.detach(), gradient.nan_to_num()

        with own_autograd():
            return Gradient(*self._map(differentiate, x, target))

    def scores(self, x: Tensor) -> Tensor:
        """What the user's own module answers, in eval mode and at full precision."""
        self.passes.forward += len(x)

        def ask() -> Tensor:
            parts = (self._padded(part.to(self.dtype, copy=True)) for part in x.split(self.chunk))
            return torch.vstack([scores_of(self.module(part)) for part in parts])[: len(x)]

        with self.pinned(), torch.no_grad(), full_precision(self.device):
            return self.using(batch_statistics=False)._within_memory(ask)

    def _path(self) -> Path:
        view, paths = self._view, self._shared.paths
        if view not in paths:
            reader, tuning = self.reader, None if view.plain else self.tuning
            if view.layer:
                reader = reader.tapping(view.layer, self.module, self.probe.clone())
            if tuning and view.float32:
                tuning = replace(tuning, dtype=torch.float32)
            if view.bypass:
                paths[view] = BypassPath(self.module, reader, view.bypass)
            else:
                paths[view] = checked_path(self.module, reader, tuning, self.probe, not view.batch_statistics)
        return paths[view]

    def _answer(self, path: Path, x: Tensor) -> Tensor:
        x = x.to(self.dtype)
        output = path(x if self.batch_statistics else self._padded(x, path.compiled))
        answer = output.logits if output.features is None else output.features.to(x.dtype)
        return answer if len(answer) == len(x) else answer[: len(x)]

    def _padded(self, x: Tensor, compiled: bool = False) -> Tensor:
        """Each new batch size costs kernels, plans or graphs, so a few sizes serve while finished images leave."""
        missing = padded_size(len(x), self.chunk, x.device, compiled) - len(x) if self.tuning else 0
        return torch.cat([x, x[:1].detach().expand(missing, -1, -1, -1)]) if missing else x

    def _map(self, function: Callable[..., tuple[Tensor, ...]], *batches: Tensor) -> list[Tensor]:
        once = partial(self._within_memory, partial(self._map_once, function, *batches))
        with self.pinned():
            totals = once()
            for _ in range(self.draws - 1):
                totals = list(map(torch.add, totals, once(), strict=True))
        return totals if self.draws == 1 else [total / self.draws for total in totals]

    def _map_once(self, function: Callable[..., tuple[Tensor, ...]], *batches: Tensor) -> list[Tensor]:
        cut = (pieces(it, self.split) if self.batch_statistics else it.split(self.chunk) for it in batches)
        parts = list(zip(*cut, strict=True))
        with untracked(self.module, spared=self._frozen_norms) if self.batch_statistics else nullcontext():
            path = self._path()
            try:
                answers = [function(path, *part) for part in parts]
            except Exception as error:  # no compiler, say, or a branch that the probe did not take
                if path.tuning is None or isinstance(error, torch.OutOfMemoryError):
                    raise
                plain = Path(self.module, path.reader)
                answers = [function(plain, *part) for part in parts]
                self._shared.paths[self._view] = plain
                report_fallback(error, plain)
        return [column[0] if len(column) == 1 else torch.cat(column) for column in zip(*answers, strict=True)]
