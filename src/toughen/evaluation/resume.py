"""What an unfinished evaluation has found so far. It lives in the cache, and goes when the evaluation ends."""

import hashlib
import json
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import chain

import torch
from torch import Tensor

from toughen.data import cache_root
from toughen.engine import Engine
from toughen.runs import replacing, versions

_FORMAT = 1


@dataclass
class Outcome:
    """Of one attack on one block of images."""

    broken: list[bool]
    stages: list[str | None]  # the one that broke each image
    warnings: list[str]
    costs: list[float]  # seconds, forward and backward passes
    unsaved: int = 0  # adversarial images that did not survive rounding
    recalled: bool = False


def _digest(*items: object) -> str:
    content = hashlib.sha256()
    for item in items:
        if isinstance(item, Tensor):
            content.update(item.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        else:
            content.update(repr(item).encode())
    return content.hexdigest()[:32]


class Journal:
    """An outcome is found again only for the same weights, settings, pixels, scores and gradients.

    The last two give away a change to the model's code. A cache that cannot be written loses only the resuming.
    """

    def __init__(self, engines: Sequence[Engine], *settings: object) -> None:
        tensors = (it for engine in engines for it in chain(engine.module.parameters(), engine.module.buffers()))
        layouts = [[type(layer).__name__ for layer in engine.module.modules()] for engine in engines]
        self.name = _digest(_FORMAT, versions(), layouts, *settings, *tensors)
        self._folder = cache_root() / "evaluations" / self.name

    @property
    def resumes(self) -> bool:
        return self._folder.is_dir()

    def begin(self) -> None:
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)

    def recall(self, key: Sequence[object], work: Callable[[], Outcome]) -> Outcome:
        path = self._folder / f"{_digest(*key)}.json"
        with suppress(OSError, ValueError, TypeError):
            return Outcome(**json.loads(path.read_bytes()) | {"recalled": True})
        outcome = work()
        with suppress(OSError), replacing(path) as partial:
            partial.write_text(json.dumps(asdict(outcome)))
        return outcome

    def end(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
