"""Read NumPy's .npz files, without unpickling anything."""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import torch
from numpy.lib import format as npy
from numpy.typing import NDArray
from torch import Tensor

from toughen.data.decode import ImageFormat
from toughen.data.image_file import MAX_PIXELS, ImageInput
from toughen.data.index import DataSource, LabelledImages, split_named, with_checked_labels
from toughen.data.readers.arrays import checked_images, checked_shape
from toughen.data.store import ImageStore, file_key
from toughen.utils.errors import ToughenError, brief
from toughen.utils.memory import memory_limit

_ROLE_BY_WORD = {
    **dict.fromkeys(("x", "image", "images", "img", "imgs", "data"), "images"),
    **dict.fromkeys(("y", "label", "labels", "target", "targets"), "labels"),
    **dict.fromkeys(("classes", "names"), "names"),
}
_ROLE_OF_UNNAMED = {"arr_0.npy": "images", "arr_1.npy": "labels"}
_MAX_ARRAY_BYTES = 32 << 30  # of an array that is read whole


def read_npz(file: Path, known_classes: Collection[str] = ()) -> DataSource:
    """Return the images in an .npz file, whose arrays' names tell their splits and roles.

    The `known_classes` are classes even if they look like missing values.
    """
    splits = {}
    class_names: list[str] = []
    with _open_archive(file) as archive:
        members_by_split, names_member = _find_members(file, archive)
        for split, members in members_by_split.items():
            labels = np.atleast_1d(_read_array(archive, members["labels"]))
            images = _open_images(file, archive, members["images"], len(labels))
            if labels.dtype.kind in "SU":
                splits[split] = LabelledImages(images, _as_strings(labels))
            else:
                numbers = checked_shape(torch.from_numpy(labels.astype(np.float64)))
                splits[split] = LabelledImages(images, numbers.numpy())
        if names_member:
            class_names = _as_strings(_read_array(archive, names_member))

    def locate(split: str, row: int) -> str:
        return f"Row {row} of {members_by_split[split]['labels'].removesuffix('.npy')} in {file}"

    return DataSource.from_splits(
        file, with_checked_labels(splits, {*known_classes, *class_names}, locate), class_names
    )


class _NpzStore(ImageStore):
    """8-bit images that are read one at a time, since generated sets are often larger than memory."""

    def __init__(self, file: Path, member: str, shape: tuple[int, ...]) -> None:
        self.cache_id = f"{file}:{member}"
        self._file = file
        self._member = member
        self._shape = shape
        if _is_channels_last(shape):
            _, height, width, channels = shape
        else:
            _, channels, height, width = shape
        self.image_format = ImageFormat(channels, height, width)

    @cached_property
    def keys(self) -> NDArray[np.int64]:
        return file_key(self._file) + np.arange(self._shape[0])

    def name(self, row: int) -> str:
        return f"row {row}"

    def read(self, rows: NDArray[np.int64]) -> Iterator[tuple[ImageInput, str]]:
        image_bytes = math.prod(self._shape[1:])
        with _open_archive(self._file) as archive, archive.open(self._member) as stream:
            _read_header(stream)
            data_start = stream.tell()
            for row in map(int, rows):
                offset = data_start + row * image_bytes
                if stream.tell() != offset:
                    stream.seek(offset)
                image = np.frombuffer(stream.read(image_bytes), np.uint8).reshape(self._shape[1:])
                if not _is_channels_last(self._shape):
                    image = image.transpose(1, 2, 0)
                yield image, f"in row {row} of {self._file}"


@contextmanager
def _open_archive(file: Path) -> Iterator[ZipFile]:
    try:
        with ZipFile(file) as archive:
            yield archive
    except ToughenError:
        raise
    except (OSError, ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise ToughenError(f"{file} is damaged ({brief(error)}); save it again with numpy.savez.") from None


def _role_of(member: str) -> str | None:
    """Return "images", "labels" or "names". The last word that tells counts, as in image_labels."""
    for word in reversed(re.findall("[a-z]+", member.lower())):
        if word in _ROLE_BY_WORD:
            return _ROLE_BY_WORD[word]
    return _ROLE_OF_UNNAMED.get(member)


def _find_members(file: Path, archive: ZipFile) -> tuple[dict[str, dict[str, str]], str | None]:
    """Return each split's archive members by role, and the member that lists the class names."""
    members_by_split: dict[str, dict[str, str]] = defaultdict(dict)
    for member in archive.namelist():
        role = _role_of(member)
        if role is None:
            continue
        members = members_by_split[split_named(member) or "train"]
        if members.setdefault(role, member) != member:
            raise ToughenError(f"{file} has both {members[role]} and {member} as {role}; keep one.")

    names_member = members_by_split["train"].pop("names", None)
    if not members_by_split["train"]:
        del members_by_split["train"]
    is_complete = all("images" in members and "labels" in members for members in members_by_split.values())
    if not members_by_split or not is_complete:
        arrays = ", ".join(name.removesuffix(".npy") for name in archive.namelist())
        raise ToughenError(
            f"{file} has the arrays {arrays}; it needs x and y, or x_train, y_train, x_test and y_test."
        )
    return members_by_split, names_member


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return an array's shape, whether it is in Fortran order, and its type."""
    if npy.read_magic(stream) == (1, 0):
        return npy.read_array_header_1_0(stream)
    return npy.read_array_header_2_0(stream)


def _read_array(archive: ZipFile, member: str) -> NDArray[Any]:
    with archive.open(member) as stream:
        shape, _, dtype = _read_header(stream)
        where = f"{member.removesuffix('.npy')} in {archive.filename}"
        if dtype.hasobject:
            raise ToughenError(f"{where} holds pickled objects, which could run code; save numbers or strings.")
        limit = min(_MAX_ARRAY_BYTES, memory_limit())
        if math.prod(shape) * dtype.itemsize > limit:
            raise ToughenError(
                f"{where} is past the limit of {limit / 2**30:.3g} GiB in memory; save the images as uint8."
            )
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)


def _as_strings(array: NDArray[Any]) -> list[str]:
    return list(array.astype(str).ravel().tolist())


def _is_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) == 4 and shape[3] <= 4 < shape[1]


def _open_images(file: Path, archive: ZipFile, member: str, label_count: int) -> ImageStore | Tensor:
    """Return a store for ordinary 8-bit images. Any others are read whole, and checked as arrays are."""
    with archive.open(member) as stream:
        shape, is_fortran_order, dtype = _read_header(stream)
        largest_early_byte = max(stream.read(1 << 16), default=0)
    if shape[:1] != (label_count,):
        raise ToughenError(f"{file} has images of shape {shape} but {label_count} labels; give one for each image.")
    if len(shape) == 3:
        shape = (label_count, 1, *shape[1:])

    may_be_binary = largest_early_byte <= 1  # only the whole array shows whether it is all 0 and 1
    if dtype == np.uint8 and len(shape) == 4 and not is_fortran_order and not may_be_binary:
        if math.prod(shape[1:]) > 3 * MAX_PIXELS:
            raise ToughenError(f"The images in {file} have more than {MAX_PIXELS:,} pixels; shrink them.")
        channels = shape[3] if _is_channels_last(shape) else shape[1]
        if channels in (1, 3):
            return _NpzStore(file, member, shape)

    images = _read_array(archive, member)
    if _is_channels_last(shape):
        images = images.transpose(0, 3, 1, 2)
    return checked_images(images)
