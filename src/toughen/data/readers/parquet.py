"""Parquet files of encoded images, as the Hugging Face Hub has them."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray

from toughen.data.decode import ImageInput
from toughen.data.index import LABEL_COLUMNS, DataSource, LabelledImages, split_named
from toughen.data.readers.arrays import checked_labels
from toughen.data.store import ImageStore, file_key
from toughen.utils.errors import ToughenError, brief

log = logging.getLogger("toughen")


@contextmanager
def _reading(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        # Buffered, or a whole row group would be in memory at once.
        with pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            yield table
    except (pa.ArrowException, OSError) as error:
        raise ToughenError(f"{file} is damaged ({brief(error)}); fetch it again.") from None


def _shards(title: Path, files: Sequence[Path]) -> dict[str, list[Path]]:
    """The files of each split. Without any split's name, all are the training set."""
    splits: dict[str, list[Path]] = defaultdict(list)
    for file in files if title.is_dir() else ():
        if split := split_named(file.stem) or (file.parent != title and split_named(file.parent.name)):
            splits[split].append(file)
    shards = splits or {"train": list(files)}
    for split, found in shards.items():
        if len({shard.parent for shard in found}) > 1:
            raise ToughenError(f"{title} holds several data sets; name one, such as {found[0].parent}.")
        if title.is_dir() and (total := re.search(r"-of-(\d+)", found[0].name)) and int(total[1]) != len(found):
            raise ToughenError(
                f"{title} has {len(found)} files of the {split} split, but their names say "
                f"{int(total[1])}; fetch the whole split again."
            )
    return shards


def _columns(schema: pa.Schema, file: Path) -> tuple[str, str]:
    def holds_bytes(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return bool(kind.get_field_index("bytes") >= 0)
        return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))

    images = [field.name for field in schema if holds_bytes(field.type)]
    labels = [name for wanted in LABEL_COLUMNS for name in schema.names if name.strip().lower() == wanted]
    if len(images) != 1 or not labels or pa.types.is_nested(schema.field(labels[0]).type):
        raise ToughenError(
            f"{file} has the columns {', '.join(schema.names)}; it needs exactly one of encoded images "
            f"and one of single labels, called {' or '.join(LABEL_COLUMNS)}."
        )
    return images[0], labels[0]


def _labels(file: Path) -> tuple[list[Any], tuple[str, ...]]:
    """A file's labels, and the class names that it lists."""
    with _reading(file) as table:
        schema = table.schema_arrow
        column = _columns(schema, file)[1]
        values = table.read(columns=[column])[column].to_pylist()
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return values, tuple(described.get("info", {}).get("features", {}).get(column, {}).get("names", ()))


def _named(file: Path, values: list[Any], names: tuple[str, ...]) -> list[Any]:
    if None in values:
        raise ToughenError(f"Row {values.index(None)} of {file} has no label; label it or remove it.")
    if len(set(names)) < len(names):
        raise ToughenError(f"{file} gives two classes the same name; make the names distinct.")
    if names and values and not isinstance(values[0], str):
        return [names[label] for label in checked_labels(torch.tensor(values), names).tolist()]
    return values


class _Rows(ImageStore):
    def __init__(self, origin: str, files: Sequence[Path], counts: Sequence[int]) -> None:
        self.cache_id, self._files, self._counts, self._starts = origin, files, counts, np.cumsum([0, *counts])

    @cached_property
    def keys(self) -> NDArray[np.int64]:
        firsts = map(file_key, self._files)
        return np.concatenate([first + np.arange(count) for first, count in zip(firsts, self._counts, strict=True)])

    def name(self, row: int) -> str:
        shard = int(self._starts.searchsorted(row, "right")) - 1
        return f"row {row - self._starts[shard]} of {self._files[shard].name}"

    def read(self, rows: NDArray[np.int64]) -> Iterator[tuple[ImageInput, str]]:
        def within(wanted: NDArray[np.int64], start: int, count: int) -> NDArray[np.int64]:
            return wanted[wanted.searchsorted(start) : wanted.searchsorted(start + count)]

        for file, first, count in zip(self._files, self._starts, self._counts, strict=False):
            wanted, start = within(rows, first, count) - first, 0
            with _reading(file) as table:
                column = _columns(table.schema_arrow, file)[0]
                for group in range(table.num_row_groups):
                    size = table.metadata.row_group(group).num_rows
                    at, start = start, start + size
                    batches = table.iter_batches(128, [group], [column]) if len(within(wanted, at, size)) else ()
                    for batch in batches:
                        cells = batch[0].to_pylist() if len(some := within(wanted, at, len(batch))) else []
                        for row in some.tolist():
                            cell = cells[row - at]
                            yield (
                                (cell["bytes"] if isinstance(cell, dict) else cell) or b"",
                                f"in row {row} of {file}",
                            )
                        at += len(batch)


def read_parquet(title: Path, files: Sequence[Path], published: bool = False) -> DataSource:
    parts: dict[str, LabelledImages] = {}
    listed: dict[str, None] = {}
    for split, shards in sorted(_shards(title, files).items(), key=lambda entry: entry[0] != "train"):
        read = [_labels(shard) for shard in shards]
        if split == "test" and parts and all(value in (-1, None) for values, _ in read for value in values):
            log.warning("The test split of %s has no labels, so it is not used.", title)
            continue
        labels = [label for shard, own in zip(shards, read, strict=True) for label in _named(shard, *own)]
        if any(isinstance(label, str) for label in labels):
            labels = list(map(str, labels))
        listed |= dict.fromkeys(name for _, names in read for name in names)
        parts[split] = LabelledImages(
            _Rows(f"{title}:{split}", shards, [len(values) for values, _ in read]), labels
        )
    return DataSource.from_splits(title, parts, list(listed), published)
