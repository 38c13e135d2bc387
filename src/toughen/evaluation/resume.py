"""What an unfinished evaluation has found so far. It lives in the cache, and goes when the evaluation ends."""

import json
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from toughen.data import cache_root
from toughen.models import digest
from toughen.utils.atomic_io import replacing
from toughen.utils.random import generator

_SAMPLED_VALUES = 1024
_GRADIENT_TOLERANCE = 0.05  # of its norm: above the rounding of bfloat16


@dataclass
class BlockOutcome:
    """The outcome of one attack on one block of images."""

    broken: list[bool]
    stages: list[str | None]  # the one that broke each image
    answers: list[int | None]  # the class that the model gave each image that this attack broke
    gradients_misled: bool
    seconds: float
    forward_passes: int
    backward_passes: int
    outside_threat: int = 0  # images of a user's own attack that the threat does not allow
    unsaved_images: int = 0  # adversarial images that did not survive rounding to 8 bits


class ResumeCache:
    """The outcomes of one evaluation, by key. A cache that cannot be written costs only the resuming."""

    def __init__(self, name: str) -> None:
        self._folder = cache_root() / "evaluations" / name

    def exists(self) -> bool:
        """Return whether an earlier command began this evaluation and did not finish it."""
        return self._folder.is_dir()

    def create(self) -> None:
        """Mark the evaluation as begun."""
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)

    def key_with_gradient(self, key: str, gradient: Tensor) -> str:
        """Return a key that also depends on some images' `gradient`, but not on its rounding.

        On a GPU, a backward pass may sum in another order each time. So a sample of the gradient is kept, and
        stands for any later one that is close to it.
        """
        directions = normalize(gradient.cpu().double().nan_to_num(0, 0, 0).flatten(1), eps=1e-300).flatten()
        positions = torch.randperm(len(directions), generator=generator("cpu", "gradient sample"))
        sample = directions[positions[:_SAMPLED_VALUES]]
        file = self._folder / f"{key}.gradient.json"
        with suppress(OSError, ValueError, TypeError):
            kept = torch.tensor(json.loads(file.read_bytes()), dtype=sample.dtype)
            if kept.shape == sample.shape and (sample - kept).norm() <= _GRADIENT_TOLERANCE * kept.norm():
                return digest(key, kept)
        with suppress(OSError), replacing(file, sync=False) as partial:
            partial.write_text(json.dumps(sample.tolist()))
        return digest(key, sample)

    def get(self, key: str) -> BlockOutcome | None:
        """Return the outcome under `key`, if it is there and whole."""
        with suppress(OSError, ValueError, TypeError):
            return BlockOutcome(**json.loads((self._folder / f"{key}.json").read_bytes()))
        return None

    def put(self, key: str, outcome: BlockOutcome) -> None:
        """Keep an outcome until the evaluation ends."""
        with suppress(OSError), replacing(self._folder / f"{key}.json") as partial:
            partial.write_text(json.dumps(asdict(outcome)))

    def remove(self) -> None:
        """Forget the evaluation."""
        shutil.rmtree(self._folder, ignore_errors=True)
