"""Open any kind of data that a user may pass, by choosing its reader."""

import logging
from collections.abc import Collection
from dataclasses import replace
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, Dataset

from toughen.data.file_tree import FileTree
from toughen.data.imageset import ImageSet
from toughen.data.index import DataSource, SplitIndex, split_named
from toughen.data.named_sets import open_named_set
from toughen.data.own_outputs import without_own_outputs
from toughen.data.readers.arrays import read_arrays
from toughen.data.readers.benchmarks import BENCHMARKS, read_digits, recognise_benchmark
from toughen.data.readers.datasets import TorchData, to_arrays
from toughen.data.readers.folders import extra_level, has_class_folders, only_stores_images, read_folders
from toughen.data.readers.numpy_files import NUMPY_SUFFIXES, read_numpy_file, read_numpy_folder
from toughen.data.readers.table_files import LIST_SUFFIX, TABLE_SUFFIXES
from toughen.data.readers.tables import overrules_folders, read_table_file, read_table_folder
from toughen.data.table_choices import TableChoices, split_choices
from toughen.utils.errors import ToughenError

log = logging.getLogger("toughen")

type Data = str | PathLike[str] | tuple[Any, Any] | TorchData | ImageSet

NAMED_SETS = {
    "digits": "scikit-learn's 1,797 handwritten digits of 8x8 pixels; needs no download",
    **{name: benchmark.summary for name, benchmark in BENCHMARKS.items()},
    "hf:OWNER/NAME": "a set on the Hugging Face Hub",
}
_MAX_TABLE_DEPTH = 2  # as in data/train/metadata.csv


def open_source(
    data: Data, progress: bool = False, known_classes: Collection[str] = (), commit: str | None = None
) -> DataSource:
    """Find the splits and labels of `data`, without decoding its images.

    Args:
        data: A named set, a path, a pair of images and labels, a `Dataset` or a `DataLoader`.
        progress: Whether to show a progress bar while downloading.
        known_classes: The classes of the model that the data is for. They settle whether a label NA is one.
        commit: For a set on the Hub: the one that a run was trained on.
    """
    name = source_name(data)
    if name is not None:
        return _open_named(*split_choices(name), progress, known_classes, commit)
    if isinstance(data, ImageSet):
        images, labels, class_names = data.images, data.labels, data.class_names
    elif isinstance(data, Dataset | DataLoader):
        images, labels, class_names = read_arrays(*to_arrays(data))
    elif isinstance(data, tuple | list) and len(data) == 2:
        images, labels, class_names = read_arrays(*data)
    else:
        raise ToughenError(
            f"The data is a {type(data).__name__}; pass a path, a pair (images, labels), a torch Dataset or a "
            "DataLoader."
        )
    split = SplitIndex(images, labels.cpu(), class_names)
    return DataSource({"train": split}, in_memory=True)


def source_name(data: object) -> str | None:
    """Return the name or absolute path that finds `data` again from any folder, or None if it is in memory."""
    if not isinstance(data, str | PathLike):
        return None
    name, choices = split_choices(str(data))
    return (_canonical_name(name) if isinstance(data, str) else _absolute(name)) + choices.suffix


def with_choices[D: Data | None](data: D, choices: TableChoices) -> D | str:
    """Return the data with what the user has said of its table."""
    if not choices.suffix:
        return data
    name = source_name(data)
    if name is None:
        raise ToughenError("A column or an image folder can only be picked for a table; name one with --data.")
    source = Path(split_choices(name)[0])
    table_folder = source if source.is_dir() else source.parent
    folder = choices.image_folder
    if folder is not None and not (table_folder / folder).is_dir() and Path(folder).is_dir():
        choices = choices._replace(image_folder=_absolute(folder))  # it is given from the working folder
    name, merged = split_choices(name + choices.suffix)
    return name + merged.suffix


def with_choices_of(data: Data, own_data: str) -> Data:
    """Return a run's own source with the columns that the run picked, if `data` names it and picks none."""
    return own_data if source_name(data) == split_choices(own_data)[0] else data


def _canonical_name(data: str) -> str:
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


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().resolve())


def _open_named(
    name: str, choices: TableChoices, progress: bool, known_classes: Collection[str], commit: str | None
) -> DataSource:
    """Open what `source_name` returned."""
    if name in NAMED_SETS and Path(name).is_dir():
        log.warning("%s means the named set; for the folder that is here, write ./%s.", name, name)
    prefix, _, folder = name.partition(":")
    if prefix == "hf":
        from toughen.data.hub import fetch_set  # the client is slow to import

        snapshot = fetch_set(name, progress, commit)
        return replace(
            _open_folder(snapshot.folder, choices, known_classes), published=True, commit=snapshot.commit
        )
    if prefix not in NAMED_SETS:
        return _open_path(Path(name), choices, known_classes)
    _require_no_choices(name, choices)
    if name == "digits":
        return read_digits()
    return open_named_set(prefix, Path(folder) if folder else None, progress)


def _open_path(path: Path, choices: TableChoices, known_classes: Collection[str]) -> DataSource:
    if path.is_dir():
        return _open_folder(path, choices, known_classes)
    if not path.exists():
        raise ToughenError(
            f"The data path {path} does not exist; check it, or name one of {', '.join(NAMED_SETS)}."
        )
    suffix = path.suffix.lower()
    if suffix == ".parquet" and (source := _open_shards(path, [path], choices, known_classes)):
        return source
    if suffix in (*TABLE_SUFFIXES, LIST_SUFFIX, ".parquet"):
        return read_table_file(path, choices, known_classes)
    if suffix in NUMPY_SUFFIXES:
        _require_no_choices(path, choices)
        return read_numpy_file(path, known_classes)
    raise ToughenError(
        f"{path} is not a CSV, JSON Lines, Parquet or NumPy file; give one of those, or a folder (unpacked)."
    )


def _open_folder(folder: Path, choices: TableChoices, known_classes: Collection[str]) -> DataSource:
    source = _open_benchmark(folder, choices)
    if source is None:
        source = _open_tree(without_own_outputs(FileTree.scan(folder), known_classes), choices, known_classes)
    return replace(source, path=folder)


def _open_benchmark(folder: Path, choices: TableChoices) -> DataSource | None:
    benchmark = recognise_benchmark(folder)
    if benchmark:
        _require_no_choices(folder, choices)
    return benchmark


def _open_tree(tree: FileTree, choices: TableChoices, known_classes: Collection[str]) -> DataSource:
    inner = extra_level(tree, known_classes)
    data_files = [
        name for name in tree.other_files if name.lower().endswith((*TABLE_SUFFIXES, *NUMPY_SUFFIXES, ".parquet"))
    ]
    tables_beside = [name for name in data_files if "/" not in name and name.lower().endswith(TABLE_SUFFIXES)]
    is_all_inside = inner is not None and all(name.startswith(f"{inner}/") for name in data_files)
    if not is_all_inside and (source := _open_data_files(tree, data_files, choices, known_classes)):
        return source

    if tables_beside and not choices.suffix:  # said first, as it is also the way out if the folders are refused
        table = next(filter(split_named, tables_beside), tables_beside[0])
        log.warning("The labels are not from %s. For those, name that file as the data.", tree.root / table)
    if inner is not None:
        return _open_benchmark(tree.root / inner, choices) or _open_tree(tree.under(inner), choices, known_classes)
    _require_no_choices(tree.root, choices)
    return read_folders(tree, known_classes)


def _open_data_files(
    tree: FileTree, names: list[str], choices: TableChoices, known_classes: Collection[str]
) -> DataSource | None:
    """Return the data in a folder's tables or arrays, or None if there is none or class folders come first."""
    tables = [
        name for name in names if not name.lower().endswith(NUMPY_SUFFIXES) and _depth(name) <= _MAX_TABLE_DEPTH
    ]
    # Tables of other things often lie beside class folders.
    may_be_classes = has_class_folders(tree) and not choices.suffix
    if may_be_classes and any(overrules_folders(tree.root / name) for name in tables):
        may_be_classes = False
    if may_be_classes and not only_stores_images(tree, known_classes):
        return None
    shards = [tree.root / name for name in names if name.lower().endswith(".parquet")]
    if shards and (source := _open_shards(tree.root, shards, choices, known_classes)):
        return source

    arrays = [name for name in names if name.lower().endswith(NUMPY_SUFFIXES)]
    for depth, of_depth in groupby(sorted(tables, key=_depth), key=_depth):
        files = list(of_depth)
        is_needed = not may_be_classes and not arrays and depth == 0 and files == tables
        if source := read_table_folder(tree, files, choices, known_classes, is_needed):
            return source
    if arrays and not any("/" in name for name in tree.images):
        _require_no_choices(tree.root, choices)
        return read_numpy_folder(tree.root, arrays, known_classes)
    return None


def _depth(name: str) -> int:
    return name.count("/")


def _open_shards(
    path: Path, files: list[Path], choices: TableChoices, known_classes: Collection[str]
) -> DataSource | None:
    """Return the images that are encoded in Parquet files, or None if those are just tables."""
    from toughen.data.readers.parquet import holds_images, read_parquet  # pyarrow is slow to import

    # Each file is checked later, once the names have shown that none is missing.
    is_shard = holds_images(max(files, key=lambda file: file.stat().st_size))
    return read_parquet(path, files, choices, known_classes) if is_shard else None


def _require_no_choices(source: object, choices: TableChoices) -> None:
    if choices.suffix:
        raise ToughenError(
            f"{source} has no table of images to pick from; drop --image-column, --label-column and --image-folder."
        )
