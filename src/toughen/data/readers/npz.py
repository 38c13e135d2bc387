"""NumPy's .npz files. Nothing in them is unpickled."""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from torch import Tensor

from toughen.data.decode import MOST_PIXELS, ImageFormat, ImageInput
from toughen.data.index import DataSource, LabelledImages, split_named
from toughen.data.readers.arrays import from_arrays
from toughen.data.store import ImageStore, file_key
from toughen.utils.errors import ToughenError, brief

_ROLES = {
    **dict.fromkeys(("x", "image", "images", "img", "imgs", "data"), "images"),
    **dict.fromkeys(("y", "label", "labels", "target", "targets"), "labels"),
    **dict.fromkeys(("classes", "names"), "names"),
}
_UNNAMED = {"arr_0.npy": "images", "arr_1.npy": "labels"}
_MOST_BYTES = 32 << 30  # of an array that is read whole


@contextmanager
def _reading(file: Path) -> Iterator[ZipFile]:
    try:
        with ZipFile(file) as archive:
            yield archive
    except ToughenError:
        raise
    except (OSError, ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise ToughenError(f"{file} is damaged ({brief(error)}); save it again with numpy.savez.") from None


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    return read(stream)


def _whole(archive: ZipFile, member: str) -> NDArray[Any]:
    with archive.open(member) as stream:
        shape, _, dtype = _header(stream)
        where = f"{member.removesuffix('.npy')} in {archive.filename}"
        if dtype.hasobject:
            raise ToughenError(f"{where} holds pickled objects, which could run code; save numbers or strings.")
        if math.prod(shape) * dtype.itemsize > _MOST_BYTES:
            raise ToughenError(f"{where} is past the limit of {_MOST_BYTES >> 30} GiB; save the images as uint8.")
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)


def _channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) == 4 and shape[3] <= 4 < shape[1]


class _Member(ImageStore):
    """8-bit images, read a few at a time: generated sets are often larger than memory."""

    def __init__(self, file: Path, member: str, shape: tuple[int, ...]) -> None:
        self.cache_id, self._file, self._member, self._shape = f"{file}:{member}", file, member, shape
        self.image_format = ImageFormat(shape[3], *shape[1:3]) if _channels_last(shape) else ImageFormat(*shape[1:])

    @cached_property
    def keys(self) -> NDArray[np.int64]:
        return file_key(self._file) + np.arange(self._shape[0])

    def name(self, row: int) -> str:
        return f"row {row}"

    def read(self, rows: NDArray[np.int64]) -> Iterator[tuple[ImageInput, str]]:
        with _reading(self._file) as archive, archive.open(self._member) as stream:
            _header(stream)
            start, size = stream.tell(), math.prod(self._shape[1:])
            for row in map(int, rows):
                if stream.tell() != start + row * size:
                    stream.seek(start + row * size)
                image = np.frombuffer(stream.read(size), np.uint8).reshape(self._shape[1:])
                yield (
                    image if _channels_last(self._shape) else image.transpose(1, 2, 0),
                    f"in row {row} of {self._file}",
                )


def _images(file: Path, archive: ZipFile, member: str, count: int) -> ImageStore | Tensor:
    with archive.open(member) as stream:
        shape, by_column, dtype = _header(stream)
        brightest = max(stream.read(1 << 16), default=0)
    if shape[:1] != (count,):
        raise ToughenError(f"{file} has images of shape {shape} but {count} labels; give one for each image.")
    shape = (count, 1, *shape[1:]) if len(shape) == 3 else shape
    if dtype == np.uint8 and not by_column and len(shape) == 4 and brightest > 1:
        if math.prod(shape[1:]) > 3 * MOST_PIXELS:
            raise ToughenError(f"The images in {file} have more than {MOST_PIXELS:,} pixels; shrink them.")
        if shape[3 if _channels_last(shape) else 1] in (1, 3):
            return _Member(file, member, shape)
    images = _whole(archive, member)
    return from_arrays(images.transpose(0, 3, 1, 2) if _channels_last(shape) else images, np.zeros(count)).images


def read_npz(file: Path) -> DataSource:
    members: dict[str, dict[str, str]] = defaultdict(dict)
    parts = {}
    with _reading(file) as archive:
        for member in archive.namelist():
            words = re.findall("[a-z]+", member.lower())
            roles = [_ROLES[word] for word in words if word in _ROLES] or [_UNNAMED.get(member, "")]
            found = members[split_named(member) or "train"]
            if roles[-1] and found.setdefault(roles[-1], member) != member:
                raise ToughenError(f"{file} has both {found[roles[-1]]} and {member} as {roles[-1]}; keep one.")
        listed = members["train"].pop("names", None)
        if not any(members.values()) or any(
            it and not {"images", "labels"} <= it.keys() for it in members.values()
        ):
            raise ToughenError(
                f"{file} has the arrays {', '.join(name.removesuffix('.npy') for name in archive.namelist())}; "
                "it needs x and y, or x_train, y_train, x_test and y_test."
            )
        for split, found in members.items():
            if found:
                labels = np.atleast_1d(_whole(archive, found["labels"]))
                named = labels.astype(str).ravel().tolist() if labels.dtype.kind in "SU" else None
                images = _images(file, archive, found["images"], len(labels))
                parts[split] = LabelledImages(images, labels.astype(np.float64) if named is None else named)
        names = _whole(archive, listed).astype(str).ravel().tolist() if listed else ()
    return DataSource.from_splits(file, parts, names)
