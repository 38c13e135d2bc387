"""Models whose answer for an image depends on the rest of its batch.

An attack's batches shrink and mix, so such a model would seem to be fooled by their make-up alone. It is evaluated
as if each image arrived among the same clean test images.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from toughen.data import ImageSet
from toughen.engine import Engine
from toughen.utils.modules import full_precision
from toughen.utils.mps import widened

_LEAST_STATISTICS_IMAGES = 64
_COMPANIONS = 15


def depends_on_batch(engine: Engine, x: Tensor) -> bool:
    """Return whether a deterministic model's scores for `x` change alone or among darker images."""
    scores = engine.scores(x)
    half = math.ceil(len(x) / 2)
    among_darker = engine.scores(torch.cat([x[:half], x / 2]))[:half]
    alone = engine.scores(x[:1])
    changes = widened(torch.cat([among_darker - scores[:half], alone - scores[:1]]))
    rounding = torch.finfo(engine.dtype).eps
    spread = (scores.amax(1) - scores.amin(1)).max()
    return bool(changes.abs().max() > max(0.01, 10 * rounding) * spread + 10 * rounding * scores.abs().max())


def with_fixed_statistics(engine: Engine, images: ImageSet) -> Engine | None:
    """Return an engine whose BatchNorm keeps the statistics of clean images, or None if none takes a batch's."""
    batch = _spread_over(images, max(engine.chunk, _LEAST_STATISTICS_IMAGES), engine)
    recorder = _BatchStatistics([])
    with engine.pinned(), torch.no_grad(), full_precision(engine.device), recorder:
        engine.module(batch.clone())
    if not recorder.statistics:
        return None
    return engine.plain_for(_FixedStatistics(engine.module, recorder.statistics), batch)


def among_clean_images(engine: Engine, images: ImageSet) -> Engine:
    """Return an engine that runs each image in a batch of its own, with the same clean images."""
    companions = _spread_over(images, _COMPANIONS, engine)
    return engine.plain_for(_AmongCleanImages(engine.module, companions, engine.reader.choice.pick), companions)


def _spread_over(images: ImageSet, count: int, engine: Engine) -> Tensor:
    """Return at most `count` evenly spaced images, but at least the two that BatchNorm needs."""
    x = images[:: math.ceil(len(images) / count)].to(engine.device).pixels().to(engine.dtype)
    return x if len(x) > 1 else torch.cat([x, x])


class _BatchStatistics(TorchFunctionMode):
    """Gives each BatchNorm that would take the batch's statistics the next of `statistics`, or else adds them."""

    def __init__(self, statistics: list[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.statistics = statistics
        self._calls = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # torch hands the input and the running statistics on by position, and the rest by name.
        if func is not functional.batch_norm or not kwargs["training"]:
            return func(*args, **kwargs)
        x = args[0]
        if self._calls == len(self.statistics):
            variance, mean = torch.var_mean(x.detach(), [0, *range(2, x.dim())], correction=0)
            self.statistics.append((mean, variance))
        self._calls += 1
        return func(x, *self.statistics[self._calls - 1], **kwargs | {"training": False})


class _Wrapper(nn.Module):
    """Has the attributes of the module inside, as a user's own attack may reach for them."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.training = module.training

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":  # copying looks for those before `module` is set
                raise
            return getattr(self.module, name)


class _FixedStatistics(_Wrapper):
    def __init__(self, module: nn.Module, statistics: list[tuple[Tensor, Tensor]]) -> None:
        super().__init__(module)
        self.statistics = statistics

    def forward(self, x: Tensor) -> Any:
        with _BatchStatistics(list(self.statistics)):
            return self.module(x)


class _AmongCleanImages(_Wrapper):
    def __init__(self, module: nn.Module, companions: Tensor, scores_of: Callable[[Any], Tensor]) -> None:
        super().__init__(module)
        self.companions = companions
        self.scores_of = scores_of

    def forward(self, x: Tensor) -> Tensor:
        batches = (torch.cat([image, self.companions]) for image in x.split(1))
        return torch.cat([self.scores_of(self.module(batch))[:1] for batch in batches])
