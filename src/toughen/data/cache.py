"""Decode each image once, into a file that is then mapped into memory.

An entry holds one split in one format, as the files `pixels` and `index`. They only ever grow, and a row is in
the index only once its pixels are on disk. So a reader is never disturbed, and interrupted decoding resumes.
"""

import hashlib
import json
import math
import os
import shutil
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray
from platformdirs import user_cache_path
from torch import Tensor

from toughen.data.decode import ImageFormat, ImageInput, decode, ignore_pillow_warnings, read_format
from toughen.data.parallel import parallel_map
from toughen.data.store import ImageStore
from toughen.utils.errors import ToughenError
from toughen.utils.progress import progress_bar

_CACHE_VERSION = 1  # also changes with what `decode` gives
_INDEX_COLUMNS = 3  # of int64: the image's key in its store, and its two digests
_SURVEYED_IMAGES = 256
_CHUNK_IMAGES = 32
_CHUNK_BYTES = 4 << 20
_SECONDS_BETWEEN_COMMITS = 5.0
_SECONDS_KEPT_UNUSED = 30 * 24 * 3600


def cache_root() -> Path:
    """Return the folder of everything that toughen caches."""
    return Path(os.environ.get("TOUGHEN_CACHE") or user_cache_path("toughen")).expanduser()


@contextmanager
def cache_folder(*names: str) -> Iterator[Path]:
    """Create a folder in the cache, and lock it against other processes."""
    root = cache_root()
    folder = root.joinpath(*names)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            yield folder
    except OSError as error:
        raise ToughenError(
            f"Cannot write to the cache {root} ({error.strerror}); set TOUGHEN_CACHE to another folder."
        ) from None


def survey_formats(store: ImageStore, rows: NDArray[np.int64]) -> Counter[ImageFormat]:
    """Count the formats of a sample of the images, or of all if the sample is grey: one colour image matters."""
    selection_hash = hashlib.sha256(store.keys[rows].data).hexdigest()
    with _open_entry(store.cache_id, selection_hash) as folder, ignore_pillow_warnings():
        file = folder / "formats.json"
        with suppress(FileNotFoundError, ValueError):
            return Counter({ImageFormat(*fields): count for fields, count in json.loads(file.read_bytes())})

        stride = math.ceil(len(rows) / _SURVEYED_IMAGES)
        formats = _count_formats(store, rows[::stride])
        if stride > 1 and all(image_format.channels == 1 for image_format in formats):
            formats = _count_formats(store, rows)
        file.write_text(json.dumps(list(formats.items())))
        return formats


def load_cached(
    store: ImageStore, rows: NDArray[np.int64], image_format: ImageFormat, progress: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Decode those of `rows` that are not cached yet.

    Returns:
        The entry's memory-mapped pixels, the position of each row in them, and each row's two digests.
    """
    image_bytes = math.prod(image_format.shape) * image_format.dtype.itemsize
    with _open_entry(store.cache_id, tuple(image_format)) as folder:
        index = _read_index(folder, image_bytes)
        still_valid = np.isin(index[:, 0], store.keys).sum()
        if still_valid < len(index) / 2:  # most of the files have changed or gone
            (folder / "index").unlink()
            (folder / "pixels").unlink()
            index = _read_index(folder, image_bytes)

        keys = store.keys[rows]
        missing = rows[~np.isin(keys, index[:, 0])]
        if len(missing) > 0:
            _require_disk_space(folder, len(missing) * image_bytes)
            chunk_size = max(1, min(_CHUNK_IMAGES, _CHUNK_BYTES // image_bytes))
            _decode_and_append(folder, store, missing, image_format, chunk_size, progress)
            index = _read_index(folder, image_bytes)

        by_key = index[:, 0].argsort()
        positions = by_key[index[by_key, 0].searchsorted(keys)]
        pixels = np.memmap(folder / "pixels", image_format.dtype, "r", shape=(len(index), *image_format.shape))
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors; an ImageSet only reads
        return torch.from_numpy(pixels), torch.from_numpy(positions), torch.from_numpy(index[positions, 1:])


@contextmanager
def _open_entry(*key: object) -> Iterator[Path]:
    """Lock the folder of one entry, and remove the entries that have long gone unused."""
    name = hashlib.sha256(repr((_CACHE_VERSION, *key)).encode()).hexdigest()[:32]
    with cache_folder("decoded", name) as folder:
        folder.touch()
        for other in folder.parent.glob("[0-9a-f]" * len(name)):
            with suppress(OSError):  # another process may be removing it too
                if time.time() - other.stat().st_mtime > _SECONDS_KEPT_UNUSED:
                    shutil.rmtree(other)
        yield folder


def _map_images[Output](
    function: Callable[[ImageInput, str], Output], store: ImageStore, rows: NDArray[np.int64], chunk_size: int
) -> Iterator[list[Output]]:
    """Yield `function` of each image and its location, in parallel and in order, a chunk at a time."""

    def map_chunk(chunk: tuple[tuple[ImageInput, str], ...]) -> list[Output]:
        return [function(image, location) for image, location in chunk]

    return parallel_map(map_chunk, batched(store.read(rows), chunk_size, strict=False))


def _count_formats(store: ImageStore, rows: NDArray[np.int64]) -> Counter[ImageFormat]:
    formats: Counter[ImageFormat] = Counter()
    for chunk in _map_images(read_format, store, rows, _CHUNK_IMAGES):
        formats.update(chunk)
    return formats


def _require_disk_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise ToughenError(
            f"The decoded images need {needed / 2**30:.1f} GiB, but {folder.parent} has {free / 2**30:.1f} "
            "free; set a smaller --image-size, or TOUGHEN_CACHE to a folder on a larger disk."
        )


def _read_index(folder: Path, image_bytes: int) -> NDArray[np.int64]:
    """Return the entry's complete rows, after cutting off whatever an interruption left beyond them."""
    row_bytes = {folder / "index": 8 * _INDEX_COLUMNS, folder / "pixels": image_bytes}
    for path in row_bytes:
        path.touch()
    complete_rows = min(path.stat().st_size // size for path, size in row_bytes.items())
    for path, size in row_bytes.items():
        if path.stat().st_size > complete_rows * size:
            os.truncate(path, complete_rows * size)
    return np.fromfile(folder / "index", "<i8").reshape(-1, _INDEX_COLUMNS)


def _decode_and_append(
    folder: Path,
    store: ImageStore,
    rows: NDArray[np.int64],
    image_format: ImageFormat,
    chunk_size: int,
    progress: bool,
) -> None:
    keys = iter(store.keys[rows])
    uncommitted_rows: list[tuple[int, int, int]] = []
    committed_at = time.monotonic()
    with (
        (folder / "pixels").open("ab") as pixel_file,
        (folder / "index").open("ab") as index_file,
        progress_bar(f"Decoding {len(rows):,} images", len(rows), progress) as advance,
        ignore_pillow_warnings(),
    ):

        def commit() -> None:
            pixel_file.flush()
            os.fsync(pixel_file.fileno())
            index_file.write(np.array(uncommitted_rows, "<i8").tobytes())
            index_file.flush()
            uncommitted_rows.clear()

        try:
            for chunk in _map_images(partial(decode, image_format=image_format), store, rows, chunk_size):
                pixel_file.write(np.stack([image.pixels for image in chunk]).tobytes())
                uncommitted_rows.extend((next(keys), image.original_digest, image.digest) for image in chunk)
                if time.monotonic() - committed_at > _SECONDS_BETWEEN_COMMITS:
                    commit()
                    committed_at = time.monotonic()
                advance(len(chunk))
        finally:
            commit()
