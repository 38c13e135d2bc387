"""Each image is decoded once, into a file that is then mapped into memory.

An entry holds one split in one form. `pixels` and `index` only ever grow, and a row is in the index only once
its pixels are on disk. So a reader is never disturbed, and an interrupted decoding goes on where it stopped.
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
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray
from platformdirs import user_cache_path
from torch import Tensor

from toughen.data.decode import ImageFormat, ImageInput, decode, in_parallel, own_form, quietly
from toughen.data.store import ImageStore
from toughen.utils.errors import ToughenError
from toughen.utils.progress import progress_bar

_FORMAT = 1  # also changes with what `decode` gives
_INDEX_COLUMNS = 3  # of int64: the shelf's key, and the two digests
_SURVEYED_IMAGES = 256
_JOB_IMAGES, _JOB_BYTES = 32, 4 << 20
_SECONDS_BETWEEN_COMMITS = 5.0
_SECONDS_KEPT_UNUSED = 30 * 24 * 3600


def cache_root() -> Path:
    return Path(os.environ.get("TOUGHEN_CACHE") or user_cache_path("toughen")).expanduser()


@contextmanager
def cache_folder(*names: str) -> Iterator[Path]:
    """A folder in the cache, which no other process writes to meanwhile."""
    folder = (root := cache_root()).joinpath(*names)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            yield folder
    except OSError as error:
        raise ToughenError(
            f"Cannot write to the cache {root} ({error.strerror}); set TOUGHEN_CACHE to another folder."
        ) from None


@contextmanager
def _entry(*identity: object) -> Iterator[Path]:
    name = hashlib.sha256(repr((_FORMAT, *identity)).encode()).hexdigest()[:32]
    with cache_folder("decoded", name) as folder:
        folder.touch()
        for other in folder.parent.glob("[0-9a-f]" * len(name)):
            with suppress(OSError):  # another process may be removing it too
                if time.time() - other.stat().st_mtime > _SECONDS_KEPT_UNUSED:
                    shutil.rmtree(other)
        yield folder


def each_image[Done](
    shelf: ImageStore, rows: NDArray[np.int64], work: Callable[[ImageInput, str], Done], job_size: int = _JOB_IMAGES
) -> Iterator[list[Done]]:
    """`work` on each image, in parallel and in order, a few images at a time."""
    items = shelf.read(rows)
    jobs = iter(lambda: list(islice(items, job_size)), [])
    return in_parallel(lambda job: [work(*item) for item in job], jobs)


def survey_formats(shelf: ImageStore, rows: NDArray[np.int64]) -> Counter[ImageFormat]:
    """The forms of a sample of the images, or of all if those are grey: a single colour image counts."""
    with _entry(shelf.cache_id, hashlib.sha256(shelf.keys[rows].data).hexdigest()) as folder, quietly():
        with suppress(FileNotFoundError, ValueError):
            return Counter(
                {ImageFormat(*form): count for form, count in json.loads((folder / "forms.json").read_bytes())}
            )
        for some in (rows[:: -(-len(rows) // _SURVEYED_IMAGES)], rows):
            forms = Counter(form for job in each_image(shelf, some, own_form) for form in job)
            if len(some) == len(rows) or any(form.channels > 1 for form in forms):
                break
        (folder / "forms.json").write_text(json.dumps(list(forms.items())))
        return forms


def load_cached(
    shelf: ImageStore, rows: NDArray[np.int64], form: ImageFormat, progress: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The mapped pixels, where each of `rows` is in them, and its digests."""
    size = math.prod(form.shape) * form.dtype.itemsize
    with _entry(shelf.cache_id, tuple(form)) as folder:
        index = _index(folder, size)
        if 2 * np.isin(index[:, 0], shelf.keys).sum() < len(index):  # mostly files that have changed or gone
            for name in ("index", "pixels"):
                (folder / name).unlink()
            index = _index(folder, size)
        keys = shelf.keys[rows]
        if len(missing := rows[~np.isin(keys, index[:, 0])]):
            if (needed := len(missing) * size) > (free := shutil.disk_usage(folder).free):
                raise ToughenError(
                    f"The decoded images need {needed / 2**30:.1f} GiB, but {folder.parent} has {free / 2**30:.1f} "
                    "free; set a smaller --image-size, or TOUGHEN_CACHE to a folder on a larger disk."
                )
            _append(folder, shelf, missing, form, max(1, min(_JOB_IMAGES, _JOB_BYTES // size)), progress)
            index = _index(folder, size)
        order = index[:, 0].argsort()
        places = order[index[order, 0].searchsorted(keys)]
        pixels = np.memmap(folder / "pixels", form.dtype, "r", shape=(len(index), *form.shape))
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors; an ImageSet only reads
        return torch.from_numpy(pixels), torch.from_numpy(places), torch.from_numpy(index[places, 1:])


def _index(folder: Path, size: int) -> NDArray[np.int64]:
    """The complete rows. Whatever an interruption left beyond them is cut off."""
    row_bytes = {folder / "index": 8 * _INDEX_COLUMNS, folder / "pixels": size}
    for path in row_bytes:
        path.touch()
    count = min(path.stat().st_size // each for path, each in row_bytes.items())
    for path, each in row_bytes.items():
        if path.stat().st_size > count * each:
            os.truncate(path, count * each)
    return np.fromfile(folder / "index", "<i8").reshape(-1, _INDEX_COLUMNS)


def _append(
    folder: Path, shelf: ImageStore, rows: NDArray[np.int64], form: ImageFormat, job_size: int, progress: bool
) -> None:
    keys, committed = iter(shelf.keys[rows]), time.monotonic()
    waiting: list[tuple[Any, ...]] = []
    with (
        (folder / "pixels").open("ab") as pixels,
        (folder / "index").open("ab") as index,
        progress_bar(f"Decoding {len(rows):,} images", len(rows), progress) as advance,
        quietly(),
    ):

        def commit() -> None:
            pixels.flush()
            os.fsync(pixels.fileno())
            index.write(np.array(waiting, "<i8").tobytes())
            index.flush()
            waiting.clear()

        try:
            for job in each_image(shelf, rows, lambda item, place: decode(item, place, form), job_size):
                pixels.write(np.stack([image for image, *_ in job]).tobytes())
                waiting.extend((next(keys), *digests) for _, *digests in job)
                if time.monotonic() - committed > _SECONDS_BETWEEN_COMMITS:
                    commit()
                    committed = time.monotonic()
                advance(len(job))
        finally:
            commit()
