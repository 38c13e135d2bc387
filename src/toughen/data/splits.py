"""Which images train a model, which choose its checkpoint and which test it. No image does two of these."""

import hashlib
import logging
from dataclasses import dataclass, field, replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from toughen.data.decode import ImageFormat
from toughen.data.imageset import ImageSet, limited, ranks_in_class
from toughen.data.index import Source, SplitIndex
from toughen.data.materialize import Sizing, load, some_rows
from toughen.utils.errors import ToughenError
from toughen.utils.random import derive_seed
from toughen.utils.settings import Number, Settings

log = logging.getLogger("toughen")

_MOST_TEST_IMAGES = 10_000
_MOST_REMEMBERED_EXTRA = 1_000_000  # each takes 16 bytes in the run


@dataclass
class SplitRecord:
    """What a run remembers of its images, by their identities."""

    seen: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))  # to train or to choose
    held_out: dict[str, int] = field(default_factory=dict)  # by name, if the source had no test split


@dataclass
class Splits:
    train: ImageSet
    validation: ImageSet | None  # if the source has one besides its test split
    test: ImageSet | None  # arrays have none
    extra: ImageSet | None
    form: ImageFormat
    side: int | None  # if the images were resized
    membership: SplitRecord

    def fingerprint(self) -> str:
        sets = [it and it.fingerprint() for it in (self.train, self.validation, self.extra)]
        return hashlib.sha256(repr((sets, sorted(self.membership.held_out.values()))).encode()).hexdigest()


class HoldOutSettings(Settings):
    """How to make a test split for a source that has none."""

    share: Annotated[Number, Field(ge=0, lt=1)] = 0.2
    seed: int = 0  # not the run's, so that runs with different seeds are tested alike

    def choose(self, images: ImageSet, seen: Tensor, limit: int | None) -> Tensor:
        """Each class gives its share, and keeps an image. Copies count once, and `seen` images are never chosen.

        The draw follows from the pixels, so it is the same whatever the files' names, format or order.
        """
        identities, labels = images.identities(), images.labels.cpu()
        draws = torch.tensor([derive_seed(self.seed, identity) for identity in identities.tolist()])
        order = draws.argsort(stable=True)
        order = order[identities[order].diff(prepend=identities[order[:1]] ^ 1) != 0]
        order = order[torch.isin(identities[order], seen).argsort(stable=True)]
        rank, count = ranks_in_class(labels[order])
        share = min(self.share, _MOST_TEST_IMAGES / len(order))
        wanted = (share * count).round().clamp(min=1).minimum(count - 1)
        rows = order[(rank < wanted) & ~torch.isin(identities[order], seen)].sort().values
        return rows[limited(labels[rows], limit)]


def _without(images: ImageSet, others: list[ImageSet | None], kind: str, forced: bool = False) -> ImageSet:
    """Without the copies of `others`. Unless `forced`, a set that would lose a class by that stays whole."""
    copies = torch.zeros(len(images), dtype=torch.bool)
    for other in others:
        copies |= torch.isin(images.identities(), other.identities()) if other else False
    if not copies.any():
        return images
    kept = images[~copies]
    if not forced and len(kept.labels.unique()) < len(images.labels.unique()):
        log.warning("%d %s images are copies of held-out ones, but a class has no others.", copies.sum(), kind)
        return images
    log.warning("%d %s images are copies of held-out ones, so they are left out.", copies.sum(), kind)
    return kept


def _require_classes(listing: SplitIndex) -> None:
    if len(present := listing.labels.unique().tolist()) < 2:
        name = listing.class_names[present[0]] if listing.class_names else present[0]
        raise ToughenError(
            f"All training images have the same label, {name!r}; a classifier needs at least 2 classes, "
            "each with a label or a folder of its own."
        )


def open_training(
    source: Source,
    sizing: Sizing,
    hold_out: HoldOutSettings,
    limit: int | None = None,
    extra: Source | None = None,
    earlier: SplitRecord | None = None,
    progress: bool = False,
) -> Splits:
    """`earlier` is of the run that training starts from: what that has seen cannot test this one."""
    if "train" not in source.splits:
        raise ToughenError("The data has a test split but no train split; add one, or name the split's own folder.")
    listing, seen = source.splits["train"], (earlier or SplitRecord()).seen
    _require_classes(listing)
    holds_out = "test" not in source.splits and not source.in_memory and hold_out.share > 0
    rows = some_rows(listing, round(limit / (1 - hold_out.share)) if limit and holds_out else limit)
    form, side = sizing.choose(listing, rows)

    def opened(listing: SplitIndex | None, limit: int | None = limit) -> ImageSet | None:
        return load(listing, some_rows(listing, limit), form, progress).hashed() if listing else None

    train = load(listing, rows, form, progress).hashed()
    validation, test, held_out = (
        opened(source.splits.get("val")),
        opened(source.splits.get("test"), None if extra else limit),
        {},
    )
    if holds_out:
        chosen = hold_out.choose(train, seen, limit)
        test, train = train[chosen], train[~torch.isin(torch.arange(len(train)), chosen)]
        held_out = dict(zip(map(listing.name, rows[chosen].tolist()), test.identities().tolist(), strict=True))
    if holds_out or not source.published:
        validation = validation and _without(validation, [test], "validation", forced=True)
        train = _without(train, [test, validation], "training")
    train = train[limited(train.labels.cpu(), limit)].in_fixed_order()

    more = opened(extra.splits.get("train") or extra.splits["test"]) if extra else None
    if more is not None:
        # The checkpoint is chosen on some of the training images, so their copies must go as well.
        more = _without(more.relabelled(train.class_names), [test, validation, train], "extra", forced=True)
        if not more:
            raise ToughenError("Every extra image is already in the data; give other images as extra.data.")
        more.require_labels_below(train.classes)
        more = replace(more, class_names=train.class_names).in_fixed_order()
    remembered = [train, validation, more if more and len(more) <= _MOST_REMEMBERED_EXTRA else None]
    seen = torch.cat([seen, *(it.identities() for it in remembered if it)]).unique()
    return Splits(train, validation or None, test, more, form, side, SplitRecord(seen, held_out))


def _recorded(
    listing: SplitIndex, form: ImageFormat, held_out: dict[str, int], own: bool, progress: bool
) -> ImageSet | None:
    """The images that a run held out: by their names or, in its `own` source, wherever they are now."""
    wanted, everything = torch.tensor(list(held_out.values())), torch.arange(len(listing.labels))
    named = everything[[listing.name(row) in held_out for row in range(len(everything))]]
    for rows in [named] * (len(named) >= len(wanted)) + [everything] * own:
        images = load(listing, rows, form, progress)
        places = {identity: row for row, identity in enumerate(images.identities().tolist())}
        if not (gone := [name for name, identity in held_out.items() if identity not in places]):
            return images[torch.tensor([places[identity] for identity in wanted.tolist()])]
    if own:
        raise ToughenError(
            f"The run's test image {gone[0]} has changed or gone ({len(gone)} in all); restore it, "
            "or name other images with --data."
        )
    return None


def open_test(
    source: Source, sizing: Sizing, limit: int | None, membership: SplitRecord, own: bool, progress: bool = False
) -> tuple[ImageSet, list[str]]:
    """The images to measure a model on, and warnings. `own` says that the run was trained from this source."""
    listing = source.splits.get("test") or source.splits["train"]
    rows = some_rows(listing, limit)
    form = sizing.choose(listing, rows)[0]
    if "test" not in source.splits and not source.in_memory:
        if membership.held_out and (images := _recorded(listing, form, membership.held_out, own, progress)):
            return images[limited(images.labels, limit)], []
        if own:
            raise ToughenError("The run held out no test images; name some that it has not seen with --data.")
    images = load(listing, rows, form, progress)
    if source.in_memory or (source.published and own) or not len(membership.seen):
        return images, []
    seen = torch.isin(images.identities(), membership.seen)
    if seen.all():
        return images, ["The model was trained on these very images, so this figure overstates its accuracy."]
    if seen.any():
        return images[~seen], [f"{int(seen.sum())} images were left out, as the model was trained on them."]
    return images, []
