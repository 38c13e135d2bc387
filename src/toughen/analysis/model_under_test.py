"""What the analyses work from: samples of the test images, their adversarial versions, and features."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from toughen.attacks import Attack, parse_attack, quick_attack
from toughen.data import ImageSet, select_limited
from toughen.engine import Engine
from toughen.evaluation import BlockAttacker, Evaluator, blocks_of
from toughen.models import pooled
from toughen.threats import Threat
from toughen.utils.errors import ToughenError
from toughen.utils.modules import own_autograd
from toughen.utils.random import generator, seeded

_STEPS = 20  # as in the FAAT paper

type Variant = Literal["clean", "friendly", "pgd"]
"""An image as it is, as soon as PGD fools the model, or after all of PGD's steps (under a grid, its worst form)."""


@dataclass(eq=False)
class ModelUnderTest:
    """A model with its test images and a threat. `most_images` caps every sample, for want of time."""

    evaluator: Evaluator = field(repr=False)
    threat: Threat
    most_images: int | None = None

    @property
    def engine(self) -> Engine:
        """The frozen model."""
        return self.evaluator.engine

    @property
    def images(self) -> ImageSet:
        """The test images."""
        return self.evaluator.images

    @property
    def seed(self) -> int:
        """The seed of every random draw."""
        return self.evaluator.seed

    @property
    def limited_evaluator(self) -> Evaluator:
        """The evaluator, with only the test images that a limit of `most_images` keeps."""
        if self.most_images is None:
            return self.evaluator
        test = self.evaluator.test
        kept = select_limited(test.images.labels.cpu(), self.most_images)
        names = [test.names[position] for position in kept.tolist()] if test.names else ()
        return replace(
            self.evaluator, test=replace(test, images=test.images[kept], rows=test.rows[kept], names=names)
        )

    def class_name(self, label: int) -> str:
        """Return the name of a class, or else its number."""
        return self.images.class_names[label] if self.images.class_names else str(label)

    def class_names(self, labels: Tensor) -> list[str]:
        """Return the name of each of these classes."""
        return [self.class_name(label) for label in labels.tolist()]

    def sample(self, limit: int | None, classes: Tensor | None = None) -> ImageSet:
        """Return at most `limit` test images, of `classes` if those are given."""
        if limit is not None and limit < 1:
            raise ToughenError(f"A limit of {limit} leaves no image; use 1 or more.")
        if self.most_images is not None:
            limit = min(limit or self.most_images, self.most_images)
        images = self.images
        if classes is not None:
            images = images[torch.isin(images.labels.cpu(), classes.cpu())]
        return images[select_limited(images.labels.cpu(), limit)]

    def variants(self, images: ImageSet, variant: Variant) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield the clean pixels, their labels and that variant of them, block by block."""
        if variant == "friendly":
            self.threat.require_norm("Friendly PGD")
        for rows, x, y in blocks_of(images, self.engine.device):
            if variant == "clean":
                yield x, y, x
            else:
                yield x, y, self.attack(x, y, self.threat, first_row=rows.start, stop_early=variant == "friendly")

    def features(self, images: ImageSet, layer: str, variant: Variant, grid: int = 1) -> Tensor:
        """Return (n, dimensions) on the CPU, from the user's own module. A map is pooled to `grid` cells a side."""
        if variant == "pgd" and not self.threat.kind.uses_gradients:
            raise ToughenError(f"This analysis runs PGD, which cannot search {self.threat}; use a norm or a patch.")
        tapped = self.engine.using(layer=layer, plain=True)
        rows = []
        for _, _, x in self.variants(images, variant):
            with tapped.pinned():
                for part in x.split(tapped.chunk):  # whole maps can be far larger than the images
                    output = tapped.logits(part)
                    if output.dim() == 4 and grid > 1:
                        output = adaptive_avg_pool2d(output, min(grid, *output.shape[2:])).flatten(1)
                    rows.append(pooled(output).cpu())
        return torch.cat(rows)

    def attack(
        self,
        x: Tensor,
        y: Tensor,
        threat: Threat,
        attack: Attack | None = None,
        *,
        first_row: int = 0,
        stop_early: bool = False,
    ) -> Tensor:
        """Return a block's adversarial images, by default PGD's. `threat` is of the same kind as the model's."""
        with own_autograd():
            attacker = replace(self._attacker, threat=threat)
            attack = attack or parse_attack(quick_attack(threat, _STEPS))
            draws = generator(x.device, self.seed, attack.name, first_row)
            with attacker.engine.pinned(), seeded(x.device, self.seed, "analysis", first_row):
                return attacker.run(attack, x, y, draws, stop_early=stop_early).found

    @cached_property
    def _attacker(self) -> BlockAttacker:
        """The evaluator's attacker, which gets past masked gradients and randomness."""
        with self.evaluator.attacking(self.threat) as (attacker, _):
            return attacker
