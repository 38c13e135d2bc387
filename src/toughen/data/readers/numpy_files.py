"""Read NumPy's .npz and .npy files, without unpickling anything."""

import logging
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np
import torch
from numpy.lib import format as npy
from numpy.typing import NDArray
from torch import Tensor

from toughen.data.decode import ImageFormat
from toughen.data.image_file import MAX_PIXELS, ImageInput
from toughen.data.index import DataSource, LabelledImages, spaced_words, split_named, with_checked_labels
from toughen.data.readers.arrays import checked_images, checked_shape
from toughen.data.store import ImageStore, file_key
from toughen.utils.errors import ToughenError, brief
from toughen.utils.memory import memory_limit

log = logging.getLogger("toughen")

NUMPY_SUFFIXES = (".npz", ".npy")
_ROLE_BY_WORD = {
    **dict.fromkeys(("x", "image", "images", "img", "imgs", "data"), "images"),
    **dict.fromkeys(("y", "label", "labels", "target", "targets"), "labels"),
    **dict.fromkeys(("classes", "names"), "names"),
}
_ROLE_OF_UNNAMED = {"arr_0": "images", "arr_1": "labels"}
_MAX_ARRAY_BYTES = 32 << 30  # of an array that is read whole
_MAX_NAMES_IN_MESSAGE = 12


class _Array(NamedTuple):
    """An array on disk, whose name tells its split and its role."""

    name: str
    file: Path
    member: str | None = None  # of an .npz file

    def __str__(self) -> str:
        return str(self.file) if self.member is None else f"{self.member.removesuffix('.npy')} in {self.file}"

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with _naming_damage(self.file):
            if self.member is None:
                with self.file.open("rb") as stream:
                    yield stream
            else:
                with ZipFile(self.file) as archive, archive.open(self.member) as stream:
                    yield stream


def read_numpy_file(file: Path, known_classes: Collection[str] = ()) -> DataSource:
    """Return the images in an .npz file, or those in an .npy file with the labels that lie beside it.

    The `known_classes` are classes even if they look like missing values.
    """
    if file.suffix.lower() == ".npz":
        return _read_arrays(file, _members(file), known_classes)
    return _read_arrays(file, [_Array("images", file), *_companions(file)], known_classes)


def read_numpy_folder(folder: Path, names: Sequence[str], known_classes: Collection[str] = ()) -> DataSource:
    """Return the images in a folder's .npy and .npz files, whose paths from it are `names`."""
    arrays = []
    for name in names:
        words = spaced_words(name.rpartition(".")[0])
        if name.lower().endswith(".npy"):
            arrays.append(_Array(words, folder / name))
        else:
            members = _members(folder / name)
            arrays += [array._replace(name=_name_in_folder(words, array.name, len(members))) for array in members]
    return _read_arrays(folder, arrays, known_classes)


def _name_in_folder(file_name: str, member_name: str, member_count: int) -> str:
    """Return the name of an .npz file's array among those of other files, such as train.npz and test.npz."""
    if member_count == 1:
        return file_name
    if split_named(member_name):
        return member_name
    return f"{split_named(file_name) or ''} {member_name}".strip()


def _members(file: Path) -> list[_Array]:
    with _naming_damage(file), ZipFile(file) as archive:
        return [_Array(member.removesuffix(".npy"), file, member) for member in archive.namelist()]


def _companions(file: Path) -> list[_Array]:
    """Return the labels of an .npy file of images, and any class names, from the files beside it."""
    if _role_of(spaced_words(file.stem)) == "labels":
        raise ToughenError(f"{file} is named as labels; name the file of images, or the folder of both.")
    others = [other for other in sorted(file.parent.iterdir()) if other.suffix.lower() == ".npy" and other != file]
    roles = {other: _role_of(spaced_words(other.stem)) for other in others if not other.name.startswith(".")}
    own_words = _other_words(file)
    # y_test.npy goes with x_test.npy, and a plain labels.npy with any file, as with CIFAR-10-C's fog.npy.
    fitting = [other for other in roles if roles[other] == "labels" and _other_words(other) <= own_words]
    if not fitting:
        raise ToughenError(f"{file} has no labels beside it; save them there as {file.stem}_labels.npy.")
    labels = max(fitting, key=lambda other: len(_other_words(other)))
    return [_Array("labels", labels), *(_Array("names", other) for other in roles if roles[other] == "names")]


def _other_words(file: Path) -> set[str]:
    """Return the words and numbers of a file's name that do not tell its role."""
    return set(re.findall("[a-z]+|[0-9]+", spaced_words(file.stem).lower())) - _ROLE_BY_WORD.keys()


def _read_arrays(path: Path, arrays: Sequence[_Array], known_classes: Collection[str]) -> DataSource:
    arrays_by_split, names_array = _group_by_split(path, arrays)
    splits = {}
    for split, by_role in arrays_by_split.items():
        labels = _read_labels(by_role["labels"])
        splits[split] = LabelledImages(_open_images(by_role["images"], len(labels)), labels)
    class_names = _as_strings(_read_array(names_array)) if names_array else []

    def locate(split: str, row: int) -> str:
        return f"Row {row} of {arrays_by_split[split]['labels']}"

    return DataSource.from_splits(
        path, with_checked_labels(splits, {*known_classes, *class_names}, locate), class_names
    )


class _ArrayStore(ImageStore):
    """8-bit images that are read one at a time, since generated sets are often larger than memory."""

    def __init__(self, array: _Array, shape: tuple[int, ...]) -> None:
        self.cache_id = f"{array.file}:{array.member}"
        self._array = array
        self._shape = shape
        if _is_channels_last(shape):
            _, height, width, channels = shape
        else:
            _, channels, height, width = shape
        self.image_format = ImageFormat(channels, height, width)

    @cached_property
    def keys(self) -> NDArray[np.int64]:
        return file_key(self._array.file) + np.arange(self._shape[0])

    def name(self, row: int) -> str:
        return f"row {row}"

    def read(self, rows: NDArray[np.int64]) -> Iterator[tuple[ImageInput, str]]:
        image_bytes = math.prod(self._shape[1:])
        with self._array.open() as stream:
            _read_header(stream)
            data_start = stream.tell()
            for row in map(int, rows):
                offset = data_start + row * image_bytes
                if stream.tell() != offset:
                    stream.seek(offset)
                image = np.frombuffer(stream.read(image_bytes), np.uint8).reshape(self._shape[1:])
                if not _is_channels_last(self._shape):
                    image = image.transpose(1, 2, 0)
                yield image, f"in row {row} of {self._array.file}"


@contextmanager
def _naming_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except ToughenError:
        raise
    except (OSError, ValueError, EOFError, BadZipFile, zlib.error) as error:
        function = "savez" if file.suffix.lower() == ".npz" else "save"
        raise ToughenError(f"{file} is damaged ({brief(error)}); save it again with numpy.{function}.") from None


def _role_of(name: str) -> str | None:
    """Return "images", "labels" or "names". The last word that tells counts, as in image_labels."""
    for word in reversed(re.findall("[a-z]+", name.rpartition("/")[2].lower())):
        if word in _ROLE_BY_WORD:
            return _ROLE_BY_WORD[word]
    return _ROLE_OF_UNNAMED.get(name.rpartition(" ")[2])


def _group_by_split(path: Path, arrays: Sequence[_Array]) -> tuple[dict[str, dict[str, _Array]], _Array | None]:
    """Return each split's arrays by role, and the array that lists the class names."""
    arrays_by_split: dict[str, dict[str, _Array]] = defaultdict(dict)
    for array in arrays:
        role = _role_of(array.name)
        if role is None:
            continue
        by_role = arrays_by_split[split_named(array.name) or "train"]
        if by_role.setdefault(role, array) != array:
            fix = "name one file of images as the data" if path.is_dir() else "keep one"
            raise ToughenError(f"{path} has both {by_role[role].name} and {array.name} as {role}; {fix}.")

    names_array = arrays_by_split["train"].pop("names", None)
    if not arrays_by_split["train"]:
        del arrays_by_split["train"]
    if len(arrays_by_split) > 1 and arrays_by_split.get("test", {}).keys() == {"images"}:
        log.warning("%s has no labels, so it is not used.", arrays_by_split.pop("test")["images"])
    is_complete = all("images" in by_role and "labels" in by_role for by_role in arrays_by_split.values())
    if not arrays_by_split or not is_complete:
        names = ", ".join(array.name for array in arrays[:_MAX_NAMES_IN_MESSAGE])
        other_fix = ", or else name the file of images as the data" if path.is_dir() else ""
        raise ToughenError(
            f"{path} has the arrays {names}; it needs x and y, or x_train, y_train, x_test and y_test{other_fix}."
        )
    return arrays_by_split, names_array


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return an array's shape, whether it is in Fortran order, and its type."""
    if npy.read_magic(stream) == (1, 0):
        return npy.read_array_header_1_0(stream)
    return npy.read_array_header_2_0(stream)


def _read_array(array: _Array) -> NDArray[Any]:
    with array.open() as stream:
        shape, _, dtype = _read_header(stream)
        if dtype.hasobject:
            raise ToughenError(f"{array} holds pickled objects, which could run code; save numbers or strings.")
        limit = min(_MAX_ARRAY_BYTES, memory_limit())
        if math.prod(shape) * dtype.itemsize > limit:
            raise ToughenError(
                f"{array} is past the limit of {limit / 2**30:.3g} GiB in memory; save the images as uint8."
            )
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)


def _read_labels(array: _Array) -> list[str] | NDArray[np.float64]:
    labels = np.atleast_1d(_read_array(array))
    if labels.dtype.kind in "SU":
        return _as_strings(labels)
    numbers = labels.astype(np.float64)
    has_columns = numbers.ndim == 2 and numbers.shape[1] > 1
    if has_columns and np.isin(numbers, (0, 1)).all() and (numbers.sum(1) == 1).all():  # one-hot, as Keras has it
        numbers = numbers.argmax(1).astype(np.float64)
    return checked_shape(torch.from_numpy(numbers)).numpy()


def _as_strings(array: NDArray[Any]) -> list[str]:
    return list(array.astype(str).ravel().tolist())


def _is_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) == 4 and shape[3] <= 4 < shape[1]


def _open_images(array: _Array, label_count: int) -> ImageStore | Tensor:
    """Return a store for ordinary 8-bit images. Any others are read whole, and checked as arrays are."""
    with array.open() as stream:
        shape, is_fortran_order, dtype = _read_header(stream)
        largest_early_byte = max(stream.read(1 << 16), default=0)
    if shape[:1] != (label_count,):
        raise ToughenError(
            f"{array.file} has images of shape {shape} but {label_count} labels; give one for each image."
        )
    if len(shape) == 3:
        shape = (label_count, 1, *shape[1:])

    may_be_binary = largest_early_byte <= 1  # only the whole array shows whether it is all 0 and 1
    if dtype == np.uint8 and len(shape) == 4 and not is_fortran_order and not may_be_binary:
        if math.prod(shape[1:]) > 3 * MAX_PIXELS:
            raise ToughenError(f"The images in {array.file} have more than {MAX_PIXELS:,} pixels; shrink them.")
        channels = shape[3] if _is_channels_last(shape) else shape[1]
        if channels in (1, 3):
            return _ArrayStore(array, shape)

    images = _read_array(array)
    if _is_channels_last(shape):
        images = images.transpose(0, 3, 1, 2)
    return checked_images(images)
