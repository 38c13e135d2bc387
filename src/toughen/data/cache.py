"""Decode each image once, into a file that is then mapped into memory.

An entry holds one split in one format, as the files `pixels` and `index`. They only ever grow, and a row is in
the index only once its pixels are on disk. So a reader is never disturbed, and interrupted decoding resumes.
Each row has a checksum. A damaged row is struck from the index, and so is decoded again.
"""

import hashlib
import json
import math
import os
import shutil
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray
from platformdirs import user_cache_path
from torch import Tensor

from toughen.data.decode import ImageFormat, decode
from toughen.data.image_file import ImageInput, ignore_pillow_warnings
from toughen.data.parallel import parallel_map
from toughen.data.store import ImageStore
from toughen.utils.errors import ToughenError
from toughen.utils.progress import progress_bar

_CACHE_VERSION = 2  # also changes with what `decode` gives
_INDEX_COLUMNS = 4  # of int64: the image's key in its store, its two digests, and a checksum
_STRUCK_KEY = 0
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


def remembered[Summary](
    name: str, store: ImageStore, rows: NDArray[np.int64], summarise: Callable[[], Summary]
) -> Summary:
    """Return a summary of some images as JSON has it, which is computed again only when they change."""
    if not store.cache_id:
        with ignore_pillow_warnings():
            return summarise()
    selection_hash = hashlib.sha256(store.keys[rows].data).hexdigest()
    with _open_entry(store.cache_id, selection_hash) as folder, ignore_pillow_warnings():
        file = folder / name
        stored = file.read_bytes() if file.exists() else b""
        checksum, _, content = stored.partition(b" ")
        if checksum != b"%d" % zlib.crc32(content):
            content = json.dumps(summarise()).encode()
            file.write_bytes(b"%d %s" % (zlib.crc32(content), content))
    summary: Summary = json.loads(content)
    return summary


def map_images[Output](
    function: Callable[[ImageInput, str], Output],
    store: ImageStore,
    rows: NDArray[np.int64],
    chunk_size: int = _CHUNK_IMAGES,
) -> Iterator[Output]:
    """Yield `function` of each image and its location, in parallel and in order."""

    def map_chunk(chunk: list[tuple[ImageInput, str]]) -> list[Output]:
        return [function(image, location) for image, location in chunk]

    return chain.from_iterable(parallel_map(map_chunk, _chunks(store.read(rows), chunk_size)))


def load_cached(
    store: ImageStore, rows: NDArray[np.int64], image_format: ImageFormat, progress: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Decode those of `rows` that are not cached yet.

    Returns:
        The entry's memory-mapped pixels, the position of each row in them, and each row's two digests.
    """
    image_bytes = math.prod(image_format.shape) * image_format.dtype.itemsize
    with _open_entry(store.cache_id, tuple(image_format)) as folder:
        keys = store.keys[rows]
        index = _read_index(folder, image_bytes)
        _strike_damaged(folder, index, keys, image_bytes)
        still_valid = np.isin(index[:, 0], store.keys).sum()
        if still_valid < len(index) / 2:  # most of the files have changed or gone
            with suppress(PermissionError):  # Windows keeps a file that is mapped, and then it grows instead
                (folder / "pixels").unlink()
            index = _read_index(folder, image_bytes)

        missing = rows[~np.isin(keys, index[:, 0])]
        if len(missing) > 0:
            _require_disk_space(folder, len(missing) * image_bytes)
            chunk_size = max(1, min(_CHUNK_IMAGES, _CHUNK_BYTES // image_bytes))
            _decode_and_append(folder, len(index) * image_bytes, store, missing, image_format, chunk_size, progress)
            index = _read_index(folder, image_bytes)

        by_key = index[:, 0].argsort()
        positions = by_key[index[by_key, 0].searchsorted(keys)]
        pixels = np.memmap(folder / "pixels", image_format.dtype, "r", shape=(len(index), *image_format.shape))
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors; an ImageSet only reads
        return torch.from_numpy(pixels), torch.from_numpy(positions), torch.from_numpy(index[positions, 1:3])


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


def _chunks(images: Iterator[tuple[ImageInput, str]], size: int) -> Iterator[list[tuple[ImageInput, str]]]:
    """Yield lists of up to `size` images. They are shorter where the images are large and already in memory."""
    chunk = []
    held_bytes = 0
    for image, location in images:
        chunk.append((image, location))
        held_bytes += image.nbytes if isinstance(image, np.ndarray) else len(image)
        if len(chunk) == size or held_bytes >= _CHUNK_BYTES:
            yield chunk
            chunk = []
            held_bytes = 0
    if chunk:
        yield chunk


def _checksum(pixels: NDArray[Any], key: int, original_digest: int, digest: int) -> int:
    """Return a checksum of a row's pixels and of the rest of its line in the index."""
    return zlib.crc32(pixels.data) ^ key ^ original_digest ^ (digest >> 1)  # shifted, as the digests may be equal


def _strike_damaged(folder: Path, index: NDArray[np.int64], keys: NDArray[np.int64], image_bytes: int) -> None:
    """Check the rows that have these keys, and strike the damaged ones from `index` and from its file."""
    positions = np.flatnonzero(np.isin(index[:, 0], keys))
    if len(positions) == 0:
        return
    pixels = np.asarray(np.memmap(folder / "pixels", np.uint8, "r", shape=(len(index), image_bytes)))

    def damaged_among(some: NDArray[np.int64]) -> list[int]:
        lines = zip(some.tolist(), index[some].tolist(), strict=True)
        return [position for position, line in lines if _checksum(pixels[position], *line[:3]) != line[3]]

    chunks = np.array_split(positions, math.ceil(len(positions) * image_bytes / _CHUNK_BYTES))
    damaged = list(chain.from_iterable(parallel_map(damaged_among, chunks)))
    if damaged:
        index[damaged, 0] = _STRUCK_KEY
        with (folder / "index").open("r+b") as index_file:
            index_file.write(index.tobytes())


def _require_disk_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise ToughenError(
            f"The decoded images need {needed / 2**30:.1f} GiB, but {folder.parent} has {free / 2**30:.1f} "
            "free; set a smaller --image-size, or TOUGHEN_CACHE to a folder on a larger disk."
        )


def _read_index(folder: Path, image_bytes: int) -> NDArray[np.int64]:
    """Return the entry's complete rows, after cutting off whatever an interruption left beyond them.

    Only the index is cut, as Windows refuses that for a mapped file. New rows overwrite the spare pixels.
    """
    row_bytes = {folder / "index": 8 * _INDEX_COLUMNS, folder / "pixels": image_bytes}
    for path in row_bytes:
        path.touch()
    complete_rows = min(path.stat().st_size // size for path, size in row_bytes.items())
    index_file = folder / "index"
    if index_file.stat().st_size > complete_rows * row_bytes[index_file]:
        os.truncate(index_file, complete_rows * row_bytes[index_file])
    return np.fromfile(index_file, "<i8").reshape(-1, _INDEX_COLUMNS)


def _decode_and_append(
    folder: Path,
    indexed_bytes: int,
    store: ImageStore,
    rows: NDArray[np.int64],
    image_format: ImageFormat,
    chunk_size: int,
    progress: bool,
) -> None:
    keys = store.keys[rows].tolist()
    uncommitted_rows: list[tuple[int, int, int, int]] = []
    committed_at = time.monotonic()
    with (
        (folder / "pixels").open("r+b") as pixel_file,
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

        pixel_file.seek(indexed_bytes)
        try:
            images = map_images(partial(decode, image_format=image_format), store, rows, chunk_size)
            for chunk in batched(zip(images, keys, strict=True), chunk_size, strict=False):
                for image, key in chunk:
                    pixels = np.ascontiguousarray(image.pixels)
                    pixel_file.write(pixels.data)
                    line = (key, image.original_digest, image.digest)
                    uncommitted_rows.append((*line, _checksum(pixels, *line)))
                if time.monotonic() - committed_at > _SECONDS_BETWEEN_COMMITS:
                    commit()
                    committed_at = time.monotonic()
                advance(len(chunk))
        finally:
            commit()
