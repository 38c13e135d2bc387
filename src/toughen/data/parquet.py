"""Folders of Parquet files in the Hugging Face Hub's layout."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from toughen.data.arrays import checked_labels
from toughen.data.imageset import ImageSet, limited
from toughen.data.pictures import picture_array, resized
from toughen.errors import ToughenError, brief

_SPLIT_NAMES = {"train": ("train", "training"), "test": ("test", "testing", "validation", "valid", "val")}
_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target")
_MOST_BYTES = 32 << 30


def _shards(folder: Path, split: str) -> list[Path]:
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    files = sorted(p for p in paths if p.suffix.lower() == ".parquet" and not p.name.startswith("."))
    for name in _SPLIT_NAMES[split]:
        shards = [p for p in files if re.match(rf"{name}(?![a-z])", p.name.lower())]
        shards = shards or [p for p in files if p.parent != folder and p.parent.name.lower() == name]
        if len({shard.parent for shard in shards}) > 1:
            raise ToughenError(f"{folder} holds several data sets; name one, such as {shards[0].parent}.")
        total = re.search(r"-of-(\d+)", shards[0].name) if shards else None
        if total and int(total[1]) != len(shards):
            raise ToughenError(
                f"{folder} has {len(shards)} files of the {name} split, but their names say "
                f"{int(total[1])}; fetch the whole split again."
            )
        if shards:
            return shards
    raise ToughenError(f"{folder} has no {split} split; it needs files named like {split}-00000.parquet.")


def _columns(schema: pa.Schema, file: Path) -> tuple[str, str]:
    def holds_bytes(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return bool(kind.get_field_index("bytes") >= 0)
        return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))

    images = [field.name for field in schema if holds_bytes(field.type)]
    labels = [name for wanted in _LABEL_COLUMNS for name in schema.names if name.strip().lower() == wanted]
    if len(images) != 1 or not labels:
        raise ToughenError(
            f"{file} has the columns {', '.join(schema.names)}; it needs exactly one of encoded images "
            f"and one called {' or '.join(_LABEL_COLUMNS)}."
        )
    return images[0], labels[0]


def _labels(file: Path) -> tuple[list[Any], tuple[str, ...]]:
    """A file's labels, as class names where it has them, and the names that it lists."""
    schema = pq.read_schema(file)
    column = _columns(schema, file)[1]
    values = pq.read_table(file, columns=[column])[column].to_pylist()
    if None in values:
        raise ToughenError(f"Row {values.index(None)} of {file} has no label; label it or remove it.")
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    names = tuple(described.get("info", {}).get("features", {}).get(column, {}).get("names", ()))
    if names and values and not isinstance(values[0], str):
        values = [names[label] for label in checked_labels(torch.tensor(values), names).tolist()]
    return values, names


def _numbered_labels(files: list[Path]) -> tuple[torch.Tensor, tuple[str, ...] | None]:
    read = [_labels(file) for file in files]
    values = [value for file_values, _ in read for value in file_values]
    if not values:
        raise ToughenError(f"{files[0]} is empty; the data needs at least one image.")
    if not any(isinstance(value, str) for value in values):
        return checked_labels(torch.tensor(values)), None
    listed = [name for _, names in read for name in names]
    names = tuple(dict.fromkeys([*listed, *sorted(set(map(str, values)))]))
    if len(set(read[0][1])) < len(read[0][1]):
        raise ToughenError(f"{files[0]} gives two classes the same name; make the names distinct.")
    numbers = {name: number for number, name in enumerate(names)}
    return torch.tensor([numbers[str(value)] for value in values]), names


def _pictures(files: list[Path], rows: list[int], side: int | None) -> Iterator[tuple[str, NDArray[Any]]]:
    wanted, start = set(rows), 0
    for file in files:
        if start > rows[-1]:
            return
        with pq.ParquetFile(file) as table:
            batches = table.iter_batches(1024, columns=[_columns(table.schema_arrow, file)[0]])
            for row, cell in enumerate(cell for batch in batches for cell in batch[0].to_pylist()):
                if start + row in wanted:
                    place = f"row {row} of {file}"
                    yield place, _decode(cell["bytes"] if isinstance(cell, dict) else cell, place, side)
            start += table.metadata.num_rows


def _decode(content: bytes | None, place: str, side: int | None) -> NDArray[Any]:
    try:
        array = picture_array(Image.open(io.BytesIO(content or b"")))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        reason = "not an image" if isinstance(error, UnidentifiedImageError) else brief(error)
        raise ToughenError(f"The image in {place} cannot be read ({reason}); repair or remove it.") from None
    return resized(torch.tensor(array)[None], side)[0].numpy() if side else array


def _stack(pictures: Iterator[tuple[str, NDArray[Any]]], count: int) -> NDArray[Any]:
    images: NDArray[Any] = np.empty(0)
    for index, (place, picture) in enumerate(pictures):
        if index == 0:
            if count * picture.nbytes > _MOST_BYTES:
                raise ToughenError(
                    f"The decoded images would take {count * picture.nbytes >> 30} GiB, past the limit of "
                    f"{_MOST_BYTES >> 30}; set a smaller --image-size or a --limit."
                )
            images = np.empty((count, *picture.shape), picture.dtype)
        if picture.shape[1:] != images.shape[2:]:
            raise ToughenError(
                f"The image in {place} is {picture.shape[2]}x{picture.shape[1]} but the first is "
                f"{images.shape[3]}x{images.shape[2]}; set --image-size to bring them to one size."
            )
        if picture.dtype != images.dtype:
            raise ToughenError(f"The image in {place} has another bit depth than the first; use one depth.")
        if len(picture) > images.shape[1]:  # the first colour image after grey ones
            images = images.repeat(3, axis=1)
        images[index] = picture
    return images


def read_parquet(folder: Path, split: str, limit: int | None, side: int | None) -> ImageSet:
    """Only the images within `limit` are decoded."""
    files = _shards(folder, split)
    try:
        labels, names = _numbered_labels(files)
        rows = torch.arange(len(labels))[limited(labels, limit)]
        images = _stack(_pictures(files, rows.tolist(), side), len(rows))
    except (pa.ArrowException, OSError) as error:
        raise ToughenError(f"The {split} split of {folder} is damaged ({brief(error)}); fetch it again.") from None
    return ImageSet(torch.from_numpy(images), labels[rows], names)
