"""Read Parquet files of encoded images, as the Hugging Face Hub has them."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray

from toughen.data.image_file import ImageInput
from toughen.data.index import DataSource, LabelledImages, split_of_file, with_checked_labels
from toughen.data.readers.arrays import checked_labels
from toughen.data.readers.columns import (
    LABEL_TITLES,
    PATH_TITLES,
    chosen_column,
    find_column,
    may_hold_labels,
    unclear_column_error,
)
from toughen.data.readers.image_finder import Entry, ImageFinder
from toughen.data.readers.missing_labels import label_text, missing_label_error, missing_labels
from toughen.data.store import ImageStore, file_key
from toughen.data.table_choices import TableChoices
from toughen.utils.errors import ToughenError, brief
from toughen.utils.random import derive_seed

log = logging.getLogger("toughen")

_ROWS_READ_AT_ONCE = 128


class _Shard(NamedTuple):
    file: Path
    image_column: str
    labels: list[Any]
    class_names: tuple[str, ...]  # from the file's metadata, if it lists any
    image_files: dict[int, str]  # of the rows that hold a path in place of the image


def holds_images(file: Path) -> bool:
    """Return whether a Parquet file has a column of encoded images, and is not just a table of file names."""
    with _open_file(file) as table:
        return any(_holds_bytes(field.type) for field in table.schema_arrow)


def read_cells(file: Path) -> tuple[list[str], list[list[str]], list[str]]:
    """Return the titles of a table's plain columns, their rows with classes by name, and its other titles."""
    with _open_file(file) as table:
        schema = table.schema_arrow
        titles = [field.name for field in schema if not pa.types.is_nested(field.type)]
        content = table.read(columns=titles)
    columns = []
    for title in titles:
        names = dict(enumerate(_listed_classes(schema, title)))
        columns.append([names.get(value) or label_text(value) for value in content[title].to_pylist()])
    rows = [list(cells) for cells in zip(*columns, strict=True)]
    return titles, rows, [title for title in schema.names if title not in titles]


def read_parquet(
    path: Path, files: Sequence[Path], choices: TableChoices, known_classes: Collection[str] = ()
) -> DataSource:
    """Return the images in Parquet `files`.

    Args:
        path: The file or folder that the user named.
        files: The shards of all splits.
        choices: What the user has said of the columns.
        known_classes: Labels that are classes even if they look like missing values.
    """
    files_by_split = _group_by_split(path, files) if path.is_dir() else {"train": list(files)}
    if any(file.parent.name.startswith("partial-") for file in files):
        log.warning("%s is the Hub's partial conversion of a set, which has only its first images.", path)
    root = path if path.is_dir() else path.parent
    finder = ImageFinder(root / Path(choices.image_folder or "").expanduser())
    splits: dict[str, LabelledImages] = {}
    stores: dict[str, _ParquetStore] = {}
    class_names: list[str] = []
    for split in sorted(files_by_split, key=lambda name: name != "train"):  # train first, as it orders the classes
        shards = [_read_shard(file, split, choices, finder) for file in files_by_split[split]]
        if split == "test" and splits and all(_is_unlabelled(shard, known_classes) for shard in shards):
            log.warning("The test split of %s has no labels, so it is not used.", path)
            continue
        labels = []
        for shard in shards:
            labels.extend(_labels_by_name(shard))
            class_names.extend(shard.class_names)
        if any(isinstance(label, str) for label in labels):
            labels = [str(label) for label in labels]
        stores[split] = _ParquetStore(f"{path}:{split}", shards)
        splits[split] = LabelledImages(stores[split], labels)

    def locate(split: str, row: int) -> str:
        return f"The image in {stores[split].name(row)}"

    splits = with_checked_labels(splits, {*known_classes, *class_names}, locate)
    return DataSource.from_splits(path, splits, list(dict.fromkeys(class_names)))


class _ParquetStore(ImageStore):
    """The rows of a split's shards, numbered on from one shard to the next."""

    def __init__(self, cache_id: str, shards: Sequence[_Shard]) -> None:
        self.cache_id = cache_id
        self._shards = shards
        self._first_rows = np.cumsum([0, *(len(shard.labels) for shard in shards[:-1])])

    @cached_property
    def keys(self) -> NDArray[np.int64]:
        keys = []
        for shard in self._shards:
            shard_keys = derive_seed(file_key(shard.file), shard.image_column) + np.arange(len(shard.labels))
            for row, image_file in shard.image_files.items():
                shard_keys[row] = file_key(image_file)
            keys.append(shard_keys)
        return np.concatenate(keys)

    def name(self, row: int) -> str:
        shard = int(self._first_rows.searchsorted(row, "right")) - 1
        return f"row {row - self._first_rows[shard]} of {self._shards[shard].file.name}"

    def read(self, rows: NDArray[np.int64]) -> Iterator[tuple[ImageInput, str]]:
        for shard, first_row in zip(self._shards, self._first_rows, strict=True):
            wanted = _rows_within(rows, first_row, len(shard.labels)) - first_row
            for row, cell in _read_image_cells(shard.file, shard.image_column, wanted):
                content = cell["bytes"] if isinstance(cell, dict) else cell
                yield content or shard.image_files.get(row, b""), f"in row {row} of {shard.file}"


def _rows_within(rows: NDArray[np.int64], start: int, count: int) -> NDArray[np.int64]:
    return rows[rows.searchsorted(start) : rows.searchsorted(start + count)]


def _read_image_cells(file: Path, image_column: str, rows: NDArray[np.int64]) -> Iterator[tuple[int, Any]]:
    """Yield each of the ascending `rows` with its image cell, reading only the row groups that hold any."""
    with _open_file(file) as table:
        start = 0
        for group in range(table.num_row_groups):
            group_size = table.metadata.row_group(group).num_rows
            if len(_rows_within(rows, start, group_size)) == 0:
                start += group_size
                continue
            for batch in table.iter_batches(_ROWS_READ_AT_ONCE, [group], [image_column]):
                wanted = _rows_within(rows, start, len(batch)).tolist()
                cells = batch[0].to_pylist() if wanted else []
                for row in wanted:
                    yield row, cells[row - start]
                start += len(batch)


@contextmanager
def _open_file(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        # Buffered, or a whole row group would be in memory at once.
        with pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            yield table
    except (pa.ArrowException, OSError) as error:
        raise ToughenError(f"{file} is damaged ({brief(error)}); fetch it again.") from None


def _group_by_split(folder: Path, files: Sequence[Path]) -> dict[str, list[Path]]:
    """Return the files of each split. If no file or subfolder is named after a split, all are for training."""
    files_by_split: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        split = split_of_file(file.relative_to(folder).as_posix())
        if split is not None:
            files_by_split[split].append(file)
    if not files_by_split:
        files_by_split["train"] = list(files)

    for split, shards in files_by_split.items():
        if len({shard.parent for shard in shards}) > 1:
            raise ToughenError(f"{folder} holds several data sets; name one, such as {shards[0].parent}.")
        stated_count = re.search(r"-of-(\d+)", shards[0].name)
        if stated_count and int(stated_count[1]) != len(shards):
            raise ToughenError(
                f"{folder} has {len(shards)} files of the {split} split, but their names say "
                f"{int(stated_count[1])}; fetch the whole split again."
            )
    return files_by_split


def _holds_bytes(column_type: pa.DataType) -> bool:
    if pa.types.is_struct(column_type):
        return bool(column_type.get_field_index("bytes") >= 0)
    return column_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def _listed_classes(schema: pa.Schema, column: str) -> tuple[str, ...]:
    """Return the names that the Hub's metadata gives a column's numbers."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = metadata.get("info", {}).get("features", {}).get(column)
    return tuple(feature.get("names", ())) if isinstance(feature, dict) else ()


def _image_column(schema: pa.Schema, choice: str | None, file: Path) -> str:
    titles: list[str] = [field.name for field in schema if _holds_bytes(field.type)]
    if not titles:
        raise ToughenError(f"{file} has no column of encoded images; move it out of the data's folder.")
    if choice is not None:
        return titles[chosen_column(titles, choice, "--image-column", file)]
    position = 0 if len(titles) == 1 else find_column(titles, PATH_TITLES, file)
    if position is None:
        raise unclear_column_error(titles, "images", "--image-column", file)
    return titles[position]


def _label_column(schema: pa.Schema, choice: str | None, file: Path, is_needed: bool) -> str | None:
    """Return the column of labels. Unless it `is_needed`, it may be missing, as in a contest's test split."""
    titles: list[str] = [
        field.name for field in schema if not pa.types.is_nested(field.type) and not _holds_bytes(field.type)
    ]
    position = find_column(titles, LABEL_TITLES if choice is None else [choice], file)
    if position is not None:
        return titles[position]
    candidates = [title for title in titles if _listed_classes(schema, title)]
    candidates = candidates or list(filter(may_hold_labels, titles))
    if not is_needed and (choice is not None or not candidates):
        return None
    if choice is not None:
        return titles[chosen_column(titles, choice, "--label-column", file)]
    if not candidates or find_column(schema.names, LABEL_TITLES, file) is not None:
        raise ToughenError(
            f"{file} has the columns {', '.join(schema.names)}; it needs one of single labels, called label."
        )
    if len(candidates) > 1:
        raise unclear_column_error(candidates, "labels", "--label-column", file)
    return candidates[0]


def _read_shard(file: Path, split: str, choices: TableChoices, finder: ImageFinder) -> _Shard:
    with _open_file(file) as table:
        schema = table.schema_arrow
        image_column = _image_column(schema, choices.image_column, file)
        label_column = _label_column(schema, choices.label_column, file, is_needed=split != "test")
        if label_column is None:
            return _Shard(file, image_column, [None] * table.metadata.num_rows, (), {})
        labels = table.read(columns=[label_column])[label_column].to_pylist()
        paths = _paths_without_bytes(table, image_column)
    entries = [Entry(f"Row {row} of {file}", path, label_text(labels[row])) for row, path in paths.items()]
    found = finder.find(entries, split, file.parent)
    image_files = {row: str(finder.root / name) for row, name in zip(paths, found, strict=True)}
    return _Shard(file, image_column, labels, _listed_classes(schema, label_column), image_files)


def _paths_without_bytes(table: pq.ParquetFile, column: str) -> dict[int, str]:
    """Return the path in each row that only points to its image."""
    leaves = [table.schema.column(number).path for number in range(len(table.schema))]
    if f"{column}.path" not in leaves:
        return {}
    paths = {}
    first_row = 0
    for number in range(table.num_row_groups):
        group = table.metadata.row_group(number)
        statistics = group.column(leaves.index(f"{column}.bytes")).statistics
        if statistics is None or statistics.null_count != 0:  # this spares reading the images
            batches = table.iter_batches(_ROWS_READ_AT_ONCE, [number], [column])
            cells = (cell for batch in batches for cell in batch[0].to_pylist())
            for row, cell in enumerate(cells, first_row):
                if cell and cell["path"] and not cell["bytes"]:
                    paths[row] = cell["path"].replace("\\", "/")
        first_row += group.num_rows
    return paths


def _is_unlabelled(shard: _Shard, known_classes: Collection[str]) -> bool:
    labels = set(shard.labels) - {-1}
    return set(map(label_text, labels)) == missing_labels(labels, {*known_classes, *shard.class_names})


def _labels_by_name(shard: _Shard) -> list[Any]:
    """Return the shard's labels, as names if it lists any: another shard may number its classes differently."""
    file, _, labels, class_names, _ = shard
    if None in labels:
        raise missing_label_error(f"Row {labels.index(None)} of {file}", None)
    if len(set(class_names)) < len(class_names):
        raise ToughenError(f"{file} gives two classes the same name; make the names distinct.")
    if class_names and labels and not isinstance(labels[0], str):
        return [class_names[label] for label in checked_labels(torch.tensor(labels), class_names).tolist()]
    return labels
