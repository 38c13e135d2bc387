"""Open any kind of data that a user may pass, by choosing its reader."""

import logging
from collections.abc import Collection
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from toughen.data.download import fetch, fetch_from_hub
from toughen.data.file_tree import FileTree
from toughen.data.imageset import ImageSet
from toughen.data.index import DataSource, SplitIndex, split_named
from toughen.data.own_outputs import without_own_outputs
from toughen.data.readers.arrays import dataset_to_arrays, read_arrays
from toughen.data.readers.benchmarks import BENCHMARKS, read_digits, recognise_benchmark
from toughen.data.readers.csv import CSV_SUFFIXES, read_csv
from toughen.data.readers.folders import read_folders
from toughen.data.readers.npz import read_npz
from toughen.utils.errors import ToughenError

log = logging.getLogger("toughen")

type Data = str | PathLike[str] | tuple[Any, Any] | Dataset[Any] | ImageSet

NAMED_SETS = {
    "digits": "scikit-learn's 1,797 handwritten digits of 8x8 pixels; needs no download",
    **{name: benchmark.summary for name, benchmark in BENCHMARKS.items()},
    "hf:OWNER/NAME": "a set on the Hugging Face Hub",
}


def open_source(data: Data, progress: bool = False, known_classes: Collection[str] = ()) -> DataSource:
    """Find the splits and labels of `data`, without decoding its images.

    Args:
        data: A named set, a path, a pair of images and labels, or a `Dataset`.
        progress: Whether to show a progress bar while downloading.
        known_classes: The classes of the run that the data is for. They settle whether a label NA is one.
    """
    name = source_name(data)
    if name is not None:
        return _open_named(name, progress, known_classes)
    if isinstance(data, ImageSet):
        images, labels, class_names = data.images, data.labels, data.class_names
    elif isinstance(data, Dataset):
        images, labels, class_names = read_arrays(*dataset_to_arrays(data))
    elif isinstance(data, tuple | list) and len(data) == 2:
        images, labels, class_names = read_arrays(*data)
    else:
        raise ToughenError(
            f"The data is a {type(data).__name__}; pass a path, a pair (images, labels) or a torch Dataset."
        )
    return DataSource({"train": SplitIndex(images, labels.cpu(), class_names)}, in_memory=True)


def source_name(data: object) -> str | None:
    """Return the name or absolute path that finds `data` again from any folder, or None if it is in memory."""
    if isinstance(data, PathLike):
        return _absolute(data)
    if not isinstance(data, str):
        return None
    if data.startswith("hf:"):
        return data
    name, colon, folder = data.partition(":")
    name = name.lower().replace("_", "-").replace("cifar-", "cifar")
    if name in BENCHMARKS and folder:
        return f"{name}:{_absolute(folder)}"
    # Another spelling, such as CIFAR-10, means the named set only if there is no such path.
    if name in NAMED_SETS and not colon and (name == data or not Path(data).exists()):
        return name
    return _absolute(data)


def _absolute(path: str | PathLike[str]) -> str:
    return str(Path(path).expanduser().resolve())


def _open_named(name: str, progress: bool, known_classes: Collection[str]) -> DataSource:
    """Open what `source_name` returned."""
    if name in NAMED_SETS and Path(name).is_dir():
        log.warning("%s means the named set; for the folder that is here, write ./%s.", name, name)
    if name == "digits":
        return read_digits()
    prefix, _, folder = name.partition(":")
    if prefix == "hf":
        return replace(_open_folder(fetch_from_hub(name), known_classes), published=True)
    if prefix not in BENCHMARKS:
        return _open_path(Path(name), known_classes)
    benchmark = BENCHMARKS[prefix]
    found = benchmark.find(Path(folder)) if folder else fetch(prefix, progress)
    if found is None:
        raise ToughenError(f"{folder} has no {benchmark.marker}; name the folder of {prefix}'s unpacked files.")
    return benchmark.open(found)


def _open_path(path: Path, known_classes: Collection[str]) -> DataSource:
    if path.is_dir():
        return _open_folder(path, known_classes)
    if not path.exists():
        raise ToughenError(
            f"The data path {path} does not exist; check it, or name one of {', '.join(NAMED_SETS)}."
        )
    suffix = path.suffix.lower()
    if suffix in CSV_SUFFIXES:
        return read_csv(path, {"train": path}, known_classes)
    if suffix == ".parquet":
        return _open_parquet(path, [path], known_classes)
    if suffix == ".npz":
        return read_npz(path, known_classes)
    raise ToughenError(f"{path} is not a CSV, Parquet or .npz file; give one of those, or a folder (unpacked).")


def _open_folder(folder: Path, known_classes: Collection[str]) -> DataSource:
    benchmark = recognise_benchmark(folder)
    if benchmark:
        return benchmark
    tree = without_own_outputs(FileTree.scan(folder), known_classes)
    shards = [folder / name for name in tree.other_files if name.lower().endswith(".parquet")]
    top_level_files = [name for name in tree.other_files if "/" not in name]
    csv_files = [folder / name for name in top_level_files if name.lower().endswith(CSV_SUFFIXES)]

    # Class folders come first, since tables of other things often lie beside them.
    if not _has_class_folders(tree):
        if shards:
            return _open_parquet(folder, shards, known_classes)
        csv_by_split = {}
        for file in csv_files:
            if split := split_named(file.stem):
                csv_by_split[split] = file
        if "train" in csv_by_split or len(csv_files) == 1:
            return read_csv(folder, csv_by_split or {"train": csv_files[0]}, known_classes)

    source = read_folders(tree, known_classes)
    if csv_files:
        log.warning("The labels are the folders' names. For those in %s, name that file as the data.", csv_files[0])
    return source


def _has_class_folders(tree: FileTree) -> bool:
    """Return whether the images lie under at least two folder names that are not those of splits."""
    image_folders = {name.rpartition("/")[0] for name in tree.images}
    folder_names = {name for folder in image_folders for name in folder.split("/") if name}
    return sum(split_named(name) is None for name in folder_names) >= 2


def _open_parquet(path: Path, files: list[Path], known_classes: Collection[str]) -> DataSource:
    from toughen.data.readers.parquet import read_parquet  # pyarrow is slow to import

    return read_parquet(path, files, known_classes)
