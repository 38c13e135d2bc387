"""Open a benchmark by its name: from the files that the user has, or else from its usual copy on the Hub."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from toughen.data.cache import cache_root
from toughen.data.file_tree import FileTree
from toughen.data.imageset import ImageSet
from toughen.data.index import DataSource, SplitIndex
from toughen.data.materialize import Sizing, load_rows
from toughen.data.readers.benchmarks import BENCHMARKS
from toughen.data.table_choices import TableChoices
from toughen.utils.errors import ToughenError


class HubCopy(NamedTuple):
    """Where a benchmark is on the Hugging Face Hub, and what must be found there."""

    repository: str
    folder: str  # of its Parquet files
    sizes: Mapping[str, int]  # of the splits
    classes: int
    test_split: str = "test"
    checksums: Mapping[str, str] = {}  # of the official release's splits, as `content_checksum` gives them
    official_names: Mapping[str, str] = {}  # of the classes that the copy calls otherwise
    batch_starts: tuple[tuple[int, ...], ...] = ()  # the first labels of each official file of training images


# The copy has taken these WordNet ids from the classes' names, and hit other meanings of the words.
_TINY_IMAGENET_IDS = {
    "n02666347": "n02666196",  # abacus
    "n03373237": "n02190166",  # fly
    "n04465666": "n04465501",  # tractor
    "n04598010": "n04597913",  # wooden spoon
    "n07056680": "n04067472",  # reel
    "n07646821": "n01855672",  # goose
    "n07647870": "n03250847",  # drumstick
    "n07657664": "n07579787",  # plate
    "n07975909": "n02206856",  # bee
    "n08496334": "n02730930",  # apron
    "n08620881": "n03976657",  # pole
    "n08742578": "n02085620",  # Chihuahua
    "n12520864": "n02906734",  # broom
    "n13001041": "n07734744",  # mushroom
    "n13652335": "n03804744",  # nail
    "n13652994": "n02999410",  # chain
    "n13719102": "n01945685",  # slug
    "n14991210": "n07747607",  # orange
}

HUB_COPIES = {
    "mnist": HubCopy(
        "ylecun/mnist",
        "mnist",
        sizes={"train": 60_000, "test": 10_000},
        classes=10,
        checksums={
            "train": "90407eaa9933be599df591f8389546d586c5041541087f1497af63ebbb7536c8",
            "test": "732753f3acdaa4afbe98e2b0b726ff92baf2149d0212f6950a899c7bb8a32155",
        },
    ),
    "fashion-mnist": HubCopy(
        "zalando-datasets/fashion_mnist",
        "fashion_mnist",
        sizes={"train": 60_000, "test": 10_000},
        classes=10,
        official_names={"T - shirt / top": "T-shirt/top"},
    ),
    "cifar10": HubCopy(
        "uoft-cs/cifar10",
        "plain_text",
        sizes={"train": 50_000, "test": 10_000},
        classes=10,
        checksums={
            "train": "52bcb46a64032566b038e7491d2163b065f839ace8125766dcb7ca3f6f3d20a1",
            "test": "dff2f20eb1759309cf5dc2d6a9cc69fd5b135a1cf62aa79c065c585507a333ac",
        },
        batch_starts=((6, 9, 9, 4), (1, 6, 6, 8), (8, 5, 0, 6), (0, 6, 0, 2), (1, 8, 5, 1)),
    ),
    "cifar100": HubCopy(
        "uoft-cs/cifar100",
        "cifar100",
        sizes={"train": 50_000, "test": 10_000},
        classes=100,
        official_names={"cra": "crab"},
    ),
    "svhn": HubCopy("ufldl-stanford/svhn", "cropped_digits", sizes={"train": 73_257, "test": 26_032}, classes=10),
    "tiny-imagenet": HubCopy(
        "zh-plus/tiny-imagenet",
        "data",
        sizes={"train": 100_000, "test": 10_000},
        classes=200,
        test_split="valid",
        official_names=_TINY_IMAGENET_IDS,
    ),
}


def open_named_set(name: str, folder: Path | None, progress: bool) -> DataSource:
    """Return a benchmark, from `folder` if there is one: as first published, or as the Hub has it."""
    benchmark = BENCHMARKS[name]
    copy = HUB_COPIES[name]
    original_files = benchmark.find(folder or cache_root() / "downloads" / name / "files")  # toughen 0.1's place
    if original_files is not None:
        return benchmark.open(original_files)

    from toughen.data.readers.parquet import read_parquet  # pyarrow is slow to import

    fix = "fetch it again"
    if folder is None:
        from toughen.data.hub import fetch_files  # the client is slow to import

        own_files = f"fetch and unpack the set yourself and use {name}:FOLDER"
        patterns = [f"{copy.folder}/{split}-*.parquet" for split in ("train", copy.test_split)]
        folder = fetch_files(copy.repository, patterns, progress, f"try again, or {own_files}")
        fix = f"remove it with `hf cache rm dataset/{copy.repository}` and try again, or {own_files}"
    if (folder / copy.folder).is_dir():
        folder /= copy.folder
    files = [folder / file for file in FileTree.scan(folder).other_files if file.endswith(".parquet")]
    if not files:
        raise ToughenError(f"{folder} has no {benchmark.marker}; name the folder of {name}'s unpacked files.")

    splits = _official_splits(copy, read_parquet(folder, files, TableChoices()).splits, progress)
    if isinstance(splits, str):
        raise ToughenError(f"The copy of {name} in {folder} is not the published set, as {splits}; {fix}.")
    return DataSource(splits, published=True, path=folder, mirrorable=benchmark.mirrorable)


def content_checksum(images: ImageSet, in_order: bool) -> str:
    """Return a hash of the decoded images and their labels, which no file format changes."""
    pairs = list(zip(images.identities().tolist(), images.labels.tolist(), strict=True))
    return hashlib.sha256(repr(pairs if in_order else sorted(pairs)).encode()).hexdigest()


def _official_splits(
    copy: HubCopy, splits: Mapping[str, SplitIndex], progress: bool
) -> dict[str, SplitIndex] | str:
    """Return the splits as the official release has them, or else a phrase that says how they differ from it."""
    official = {}
    for name, size in copy.sizes.items():
        split = splits.get(name)
        if split is None or len(split) != size:
            return f"it has {len(split or ()):,} {name} images in place of {size:,}"
        classes = len(split.labels.unique())
        if classes != copy.classes:
            return f"it has {classes} classes in place of {copy.classes}"
        split = _with_official_names(split, copy.official_names)
        if name in copy.checksums:
            rows = torch.arange(size)
            images = load_rows(split, rows, Sizing().choose(split, rows)[0], progress)
            if content_checksum(images, in_order=name == "test") != copy.checksums[name]:
                return f"its {name} images do not have the published checksum"
            if name == "train" and copy.batch_starts:
                images = images[_official_order(images.labels, copy.batch_starts)]
            split = replace(split, images=images.images, labels=images.labels)
        official[name] = split
    return official


def _with_official_names(split: SplitIndex, official_names: Mapping[str, str]) -> SplitIndex:
    """Return the split with its classes renamed. Where they were numbered in sorted order, they still are."""
    if split.class_names is None:
        return split
    names = [official_names.get(name, name) for name in split.class_names]
    ordered = sorted(names) if list(split.class_names) == sorted(split.class_names) else names
    labels = torch.tensor([ordered.index(name) for name in names])[split.labels]
    return replace(split, labels=labels, class_names=tuple(ordered))


def _official_order(labels: Tensor, batch_starts: tuple[tuple[int, ...], ...]) -> Tensor:
    """Return the rows in the order of the official files. The Hub has those in the order of their archive."""
    rows = torch.arange(len(labels))
    batches = {
        tuple(labels[batch[: len(batch_starts[0])]].tolist()): batch for batch in rows.chunk(len(batch_starts))
    }
    if batches.keys() != set(batch_starts):
        return rows
    return torch.cat([batches[start] for start in batch_starts])
