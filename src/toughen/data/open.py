"""Every kind of data that a user may pass, behind one function."""

import logging
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from toughen.data.download import fetch, fetch_from_hub
from toughen.data.imageset import ImageSet
from toughen.data.index import DataSource, LabelledImages, SplitIndex, split_named
from toughen.data.readers.arrays import from_arrays, from_dataset
from toughen.data.readers.benchmarks import BENCHMARKS, recognise
from toughen.data.readers.csv import TABLE_SUFFIXES, read_tables
from toughen.data.readers.folders import Tree, read_folders
from toughen.data.readers.npz import read_npz
from toughen.utils.errors import ToughenError

log = logging.getLogger("toughen")

Data = str | PathLike[str] | tuple[Any, Any] | Dataset[Any] | ImageSet

NAMED_SETS = {
    "digits": "scikit-learn's 1,797 handwritten digits of 8x8 pixels; needs no download",
    **{name: named.summary for name, named in BENCHMARKS.items()},
    "hf:OWNER/NAME": "a set on the Hugging Face Hub",
}


def source_name(data: object) -> str | None:
    """How to find `data` again from any folder, if it has a name or a path."""
    if isinstance(data, str):
        name, colon, folder = data.partition(":")
        if name == "hf" and colon:
            return data
        name = name.lower().replace("_", "-").replace("cifar-", "cifar")
        if name in BENCHMARKS and folder:
            return f"{name}:{source_name(Path(folder))}"
        if name in NAMED_SETS and not colon:
            return name if name == data or not Path(data).exists() else source_name(Path(data))
    return str(Path(data).expanduser().resolve()) if isinstance(data, str | PathLike) else None


def _digits() -> DataSource:
    from sklearn.datasets import load_digits  # takes a second to import

    digits = load_digits()
    everything = from_arrays(torch.tensor(digits.images).float() / 16, digits.target)
    splits = zip(("train", "test"), everything.hold_out(len(everything) // 5, seed=0), strict=True)
    parts = {split: LabelledImages(images.images, images.labels) for split, images in splits}
    return DataSource.from_splits("digits", parts, tuple("0123456789"), published=True)


def _parquet(title: Path, files: list[Path]) -> DataSource:
    from toughen.data.readers.parquet import read_parquet  # pyarrow is slow to import too

    return read_parquet(title, files)


def _folder(folder: Path) -> DataSource:
    if benchmark := recognise(folder):
        return benchmark
    tree = Tree.of(folder)
    shards = [folder / name for name in tree.others if name.lower().endswith(".parquet")]
    tables = [folder / name for name in tree.others if "/" not in name and name.lower().endswith(TABLE_SUFFIXES)]
    # Class folders come first, since tables of other things often lie beside them.
    homes = {name.rpartition("/")[0] for name in tree.images}
    if len({part for home in homes for part in home.split("/") if part and not split_named(part)}) < 2:
        by_split = {split: table for table in tables if (split := split_named(table.stem))}
        if shards:
            return _parquet(folder, shards)
        if "train" in by_split or len(tables) == 1:
            return read_tables(folder, by_split or {"train": tables[0]})
    source = read_folders(tree)
    for table in tables[:1]:
        log.warning("The labels are the folders' names. For those in %s, name that file as the data.", table)
    return source


def _path(path: Path) -> DataSource:
    suffix = path.suffix.lower()
    if path.is_dir():
        return _folder(path)
    if not path.exists():
        raise ToughenError(
            f"The data path {path} does not exist; check it, or name one of {', '.join(NAMED_SETS)}."
        )
    if suffix in TABLE_SUFFIXES:
        return read_tables(path, {"train": path})
    if suffix == ".parquet":
        return _parquet(path, [path])
    if suffix == ".npz":
        return read_npz(path)
    raise ToughenError(f"{path} is not a CSV, Parquet or .npz file; give one of those, or a folder (unpacked).")


def _named(name: str, progress: bool) -> DataSource:
    kind, _, folder = name.partition(":")
    if name in NAMED_SETS and Path(name).is_dir():
        log.warning("%s means the named set; for the folder that is here, write ./%s.", name, name)
    if name == "digits":
        return _digits()
    if kind == "hf":
        return replace(_folder(fetch_from_hub(name)), published=True)
    if kind not in BENCHMARKS:
        return _path(Path(name))
    if not (found := BENCHMARKS[kind].find(Path(folder)) if folder else fetch(kind, progress)):
        raise ToughenError(
            f"{folder} has no {BENCHMARKS[kind].marker}; name the folder of {kind}'s unpacked files."
        )
    return BENCHMARKS[kind].open(found)


def open_source(data: Data, progress: bool = False) -> DataSource:
    if (name := source_name(data)) is not None:
        return _named(name, progress)
    if isinstance(data, ImageSet):
        images = data
    elif isinstance(data, Dataset):
        images = from_dataset(data)
    elif isinstance(data, tuple | list) and len(data) == 2:
        images = from_arrays(*data)
    else:
        raise ToughenError(
            f"The data is a {type(data).__name__}; pass a path, a pair (images, labels) or a torch Dataset."
        )
    return DataSource({"train": SplitIndex(images.images, images.labels.cpu(), images.class_names)}, in_memory=True)
