"""What a run remembers of its images, so that they never test it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from toughen.data.copies import BALL_BYTES, is_near_copy
from toughen.data.imageset import ImageSet


@dataclass
class SplitRecord:
    """What a run remembers of its images.

    Attributes:
        seen: The hashes of the images that trained the model or chose its checkpoint.
        held_out: The identity of each test image by its name, if the source had no test split.
        balls: The signatures and hues of the seen images, each with the radius within which another is a near copy.
    """

    seen: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    held_out: dict[str, int] = field(default_factory=dict)
    balls: Tensor = field(default_factory=lambda: torch.zeros(0, BALL_BYTES, dtype=torch.uint8))

    @classmethod
    def of(cls, image_sets: Sequence[ImageSet | None]) -> SplitRecord:
        """Return the record of having seen these images."""
        records = []
        for images in filter(None, image_sets):
            # A grey file and its copy in RGB share only their second hash, which is of the model's input.
            record = cls(images.hashes().flatten())
            if images.balls is not None:
                record.balls = images.balls[images.balls[:, -1] > 0]
            records.append(record)
        return cls.joined(records)

    @classmethod
    def joined(cls, records: Sequence[SplitRecord]) -> SplitRecord:
        """Return a record of all that any of `records` has seen, with the test images of the first."""
        seen = torch.cat([record.seen for record in records]).unique()
        return cls(seen, records[0].held_out, torch.cat([record.balls for record in records]))

    def recognise(self, images: ImageSet) -> tuple[Tensor, Tensor]:
        """Return which of the images were seen, and which others are near copies of seen ones."""
        is_seen = torch.isin(images.hashes(), self.seen).any(1)
        return is_seen, is_near_copy(images, self.balls) & ~is_seen
