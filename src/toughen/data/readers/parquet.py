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
from toughen.data.index import LABEL_COLUMNS, DataSource, LabelledImages, split_named, with_checked_labels
from toughen.data.readers.arrays import checked_labels
from toughen.data.readers.missing_labels import label_text, missing_label_error, missing_labels
from toughen.data.store import ImageStore, file_key
from toughen.utils.errors import ToughenError, brief

log = logging.getLogger("toughen")

_ROWS_READ_AT_ONCE = 128


class _Shard(NamedTuple):
    file: Path
    labels: list[Any]
    class_names: tuple[str, ...]  # from the file's metadata, if it lists any


def read_parquet(path: Path, files: Sequence[Path], known_classes: Collection[str] = ()) -> DataSource:
    """Return the images in Parquet `files`.

    Args:
        path: The file or folder that the user named.
        files: The shards of all splits.
        known_classes: Labels that are classes even if they look like missing values.
    """
    files_by_split = _group_by_split(path, files) if path.is_dir() else {"train": list(files)}
    splits: dict[str, LabelledImages] = {}
    stores: dict[str, _ParquetStore] = {}
    class_names: list[str] = []
    for split in sorted(files_by_split, key=lambda name: name != "train"):  # train first, as it orders the classes
        shards = [_read_shard(file) for file in files_by_split[split]]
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
        self._files = [shard.file for shard in shards]
        self._row_counts = [len(shard.labels) for shard in shards]
        self._first_rows = np.cumsum([0, *self._row_counts[:-1]])

    @cached_property
    def keys(self) -> NDArray[np.int64]:
        shards = zip(self._files, self._row_counts, strict=True)
        return np.concatenate([file_key(file) + np.arange(count) for file, count in shards])

    def name(self, row: int) -> str:
        shard = int(self._first_rows.searchsorted(row, "right")) - 1
        return f"row {row - self._first_rows[shard]} of {self._files[shard].name}"

    def read(self, rows: NDArray[np.int64]) -> Iterator[tuple[ImageInput, str]]:
        for file, first_row, count in zip(self._files, self._first_rows, self._row_counts, strict=True):
            for row, cell in _read_image_cells(file, _rows_within(rows, first_row, count) - first_row):
                content = cell["bytes"] if isinstance(cell, dict) else cell
                yield content or b"", f"in row {row} of {file}"


def _rows_within(rows: NDArray[np.int64], start: int, count: int) -> NDArray[np.int64]:
    return rows[rows.searchsorted(start) : rows.searchsorted(start + count)]


def _read_image_cells(file: Path, rows: NDArray[np.int64]) -> Iterator[tuple[int, Any]]:
    """Yield each of the ascending `rows` with its image cell, reading only the row groups that hold any."""
    with _open_file(file) as table:
        image_column, _ = _find_columns(table.schema_arrow, file)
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
        split = split_named(file.stem)
        if split is None and file.parent != folder:
            split = split_named(file.parent.name)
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
    return bool(pa.types.is_binary(column_type) or pa.types.is_large_binary(column_type))


def _find_columns(schema: pa.Schema, file: Path) -> tuple[str, str]:
    """Return the names of the image column and the label column."""
    image_columns = [field.name for field in schema if _holds_bytes(field.type)]
    label_columns: list[str] = []
    for candidate in LABEL_COLUMNS:
        label_columns.extend(name for name in schema.names if name.strip().lower() == candidate)
    if len(image_columns) != 1 or not label_columns or pa.types.is_nested(schema.field(label_columns[0]).type):
        raise ToughenError(
            f"{file} has the columns {', '.join(schema.names)}; it needs exactly one of encoded images "
            f"and one of single labels, called {' or '.join(LABEL_COLUMNS)}."
        )
    return image_columns[0], label_columns[0]


def _read_shard(file: Path) -> _Shard:
    with _open_file(file) as table:
        schema = table.schema_arrow
        _, label_column = _find_columns(schema, file)
        labels = table.read(columns=[label_column])[label_column].to_pylist()
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    return _Shard(file, labels, tuple(features.get(label_column, {}).get("names", ())))


def _is_unlabelled(shard: _Shard, known_classes: Collection[str]) -> bool:
    labels = set(shard.labels) - {-1}
    return set(map(label_text, labels)) == missing_labels(labels, {*known_classes, *shard.class_names})


def _labels_by_name(shard: _Shard) -> list[Any]:
    """Return the shard's labels, as names if it lists any: another shard may number its classes differently."""
    file, labels, class_names = shard
    if None in labels:
        raise missing_label_error(f"Row {labels.index(None)} of {file}", None)
    if len(set(class_names)) < len(class_names):
        raise ToughenError(f"{file} gives two classes the same name; make the names distinct.")
    if class_names and labels and not isinstance(labels[0], str):
        return [class_names[label] for label in checked_labels(torch.tensor(labels), class_names).tolist()]
    return labels
