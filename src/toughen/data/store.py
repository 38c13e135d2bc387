"""Where the undecoded images of a split are kept on disk."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from toughen.data.decode import ImageFormat
from toughen.data.image_file import ImageInput
from toughen.utils.errors import ToughenError
from toughen.utils.random import derive_seed


def file_key(path: str | Path) -> int:
    """Return a number that changes whenever the file does."""
    if sys.platform == "win32":  # there only an open file tells its change time, and a path its creation time
        with open(path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
    else:
        status = os.stat(path)
    # The change time also shows a replacement that kept the size and the modification time.
    return derive_seed(str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class ImageStore(ABC):
    """The images of one split, on disk."""

    cache_id: str  # names the split's entry in the cache, or is empty if nothing is to be kept
    image_format: ImageFormat | None = None  # if all images are known to share one

    @property
    @abstractmethod
    def keys(self) -> NDArray[np.int64]:
        """A number for each image, which changes whenever the image may have."""

    @abstractmethod
    def name(self, row: int) -> str:
        """Return the name of an image within the source."""

    @abstractmethod
    def read(self, rows: NDArray[np.int64]) -> Iterator[tuple[ImageInput, str]]:
        """Yield the image in each of the ascending `rows`, with its location for messages."""


class FileStore(ImageStore):
    """One file for each image, named by its path from `folder`."""

    def __init__(self, cache_id: str, folder: Path, names: Sequence[str]) -> None:
        self.cache_id = cache_id
        self._folder = str(folder)
        self._names = names

    def _path(self, row: int) -> str:
        return os.path.join(self._folder, self._names[row])

    @cached_property
    def keys(self) -> NDArray[np.int64]:
        try:
            return np.fromiter((file_key(self._path(row)) for row in range(len(self._names))), np.int64)
        except OSError as error:
            raise ToughenError(
                f"The image {error.filename} cannot be read ({error.strerror}); repair or remove it."
            ) from None

    def name(self, row: int) -> str:
        return self._names[row]

    def read(self, rows: NDArray[np.int64]) -> Iterator[tuple[ImageInput, str]]:
        for row in rows:
            path = self._path(row)
            yield path, path
