"""Choose the images that a model is measured on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from toughen.data.class_map import ClassMap
from toughen.data.decode import ImageFormat
from toughen.data.imageset import ImageSet
from toughen.data.index import DataSource, SplitIndex
from toughen.data.materialize import Sizing, is_taken_as_it_is, load_rows
from toughen.data.record import SplitRecord
from toughen.data.resize import Resize
from toughen.data.sampling import select_limited
from toughen.utils.errors import ToughenError


@dataclass(frozen=True)
class TestImages:
    """The images to measure a model on, and what is known about whether it has seen them.

    Attributes:
        images: The chosen images.
        rows: Each image's position in the source's split.
        left_out: How many images were dropped because the model was trained on them. Under a limit, only
            the images that were looked at count.
        all_seen: Whether the model was trained on every image of the split, so that none was dropped.
        taken_whole: Whether these are files without a test split, for a model whose training images are
            not known. It may have seen any of them.
        near_copies: How many of the images that count as seen are only near copies of training images.
        image_format: What the images were brought to, if they come from a source.
        resized: Whether that has changed any image.
        names: Each image's file or row, if they come from a source.
        class_map: How their classes became the model's outputs, once they have.
    """

    __test__ = False  # keeps pytest from collecting the class

    images: ImageSet
    rows: Tensor
    left_out: int = 0
    all_seen: bool = False
    taken_whole: bool = False
    near_copies: int = 0
    image_format: ImageFormat | None = None
    resized: bool = False
    names: Sequence[str] = ()
    class_map: ClassMap | None = None

    @property
    def sources(self) -> Sequence[str]:
        """Where each image is from."""
        return self.names or [f"row {row}" for row in self.rows.tolist()]


def open_test(
    source: DataSource,
    sizing: Sizing,
    limit: int | None,
    record: SplitRecord,
    is_own_source: bool,
    progress: bool = False,
) -> TestImages:
    """Return the source's test images, without those that the model was trained on or their near copies.

    Args:
        source: The data.
        sizing: How to choose the images' size and channels.
        limit: The most images to return. It applies after training images are left out.
        record: What the model's run remembers of its images. It is empty for any other model.
        is_own_source: Whether the run was trained from this source.
        progress: Whether to show a progress bar while decoding.
    """
    split = source.splits.get("test") or source.splits["train"]
    rows = select_limited(split.labels, limit)
    image_format, _ = sizing.choose(split, rows)
    if is_taken_as_it_is(split, image_format):
        image_format = image_format._replace(resize=Resize())
    test = _choose(source, split, rows, image_format, limit, record, is_own_source, progress)
    test = replace(test, names=[split.name(row) for row in test.rows.tolist()])
    # The first hash is of an image as the source has it, and the second as the model gets it.
    digests = test.images.digests
    resized = digests is not None and bool((digests[:, 0] != digests[:, 1]).any())
    return replace(test, image_format=image_format, resized=resized or image_format.resize.crops)


def _choose(
    source: DataSource,
    split: SplitIndex,
    rows: Tensor,
    image_format: ImageFormat,
    limit: int | None,
    record: SplitRecord,
    is_own_source: bool,
    progress: bool,
) -> TestImages:
    """Return the test images. `rows` are those that the limit selects if none has to be left out."""
    if source.lacks_test_split:
        held_out = _find_held_out(split, image_format, record.held_out, is_own_source, progress)
        if held_out is not None:
            kept = select_limited(held_out.images.labels, limit)
            return TestImages(held_out.images[kept], held_out.rows[kept])
        if is_own_source:
            raise ToughenError("The run held out no test images; name some that it has not seen with --data.")

    if len(record.seen) == 0:
        taken_whole = source.lacks_test_split and not source.is_named_as_test
        return TestImages(load_rows(split, rows, image_format, progress), rows, taken_whole=taken_whole)
    if source.published and is_own_source:
        # Figures are comparable only on a benchmark's whole test split, duplicates included.
        return TestImages(load_rows(split, rows, image_format, progress), rows)

    unseen_rows, left_out, near_copies = _select_unseen(split, image_format, limit, record, progress)
    if len(unseen_rows) == 0:
        return TestImages(
            load_rows(split, rows, image_format, progress), rows, all_seen=True, near_copies=near_copies
        )
    return TestImages(
        load_rows(split, unseen_rows, image_format, progress), unseen_rows, left_out, near_copies=near_copies
    )


def _select_unseen(
    split: SplitIndex, image_format: ImageFormat, limit: int | None, record: SplitRecord, progress: bool
) -> tuple[Tensor, int, int]:
    """Return up to `limit` rows of unseen images, the number of seen ones met, and the near copies among those.

    An image must be decoded to be recognised, so this chooses rows, drops the seen ones and chooses again.
    """
    is_checked = torch.zeros(len(split), dtype=torch.bool)
    is_seen = torch.zeros(len(split), dtype=torch.bool)
    near_copies = 0
    while True:
        rows = select_limited(split.labels, limit, eligible=~is_seen)
        left_out = int(is_seen.sum())
        if is_checked[rows].all():
            return rows, left_out, near_copies
        if limit is not None and left_out > 0:
            # Looking ahead keeps the rounds few when most images were seen.
            ahead = select_limited(split.labels, limit + left_out // 4, eligible=~is_seen)
            rows = torch.cat([rows, ahead]).unique()
        rows = rows[~is_checked[rows]]
        is_same, is_near_copy = record.recognise(load_rows(split, rows, image_format, progress))
        is_seen[rows] = is_same | is_near_copy
        near_copies += int(is_near_copy.sum())
        is_checked[rows] = True


def _find_held_out(
    split: SplitIndex, image_format: ImageFormat, held_out: dict[str, int], is_own_source: bool, progress: bool
) -> TestImages | None:
    """Return the images that a run held out, or None if the source does not have them all.

    They are looked for by name, and in the run's own source also by content, since files get renamed.
    """
    if not held_out:
        return None
    searches = []
    named_rows = [row for row in range(len(split)) if split.name(row) in held_out]
    if len(named_rows) >= len(held_out):
        searches.append(torch.tensor(named_rows))
    if is_own_source:
        searches.append(torch.arange(len(split)))

    missing: list[str] = []
    for rows in searches:
        images = load_rows(split, rows, image_format, progress)
        positions = {identity: position for position, identity in enumerate(images.identities().tolist())}
        missing = [name for name, identity in held_out.items() if identity not in positions]
        if not missing:
            found = torch.tensor([positions[identity] for identity in held_out.values()])
            return TestImages(images[found], rows[found])
    if is_own_source:
        raise ToughenError(
            f"The run's test image {missing[0]} has changed or gone ({len(missing)} in all); restore it, "
            "or name other images with --data."
        )
    return None
