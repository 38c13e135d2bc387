"""Files that are either whole or absent."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from toughen.utils.errors import ToughenError, brief

PARTIAL_SUFFIX = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` only once it is complete and on disk."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def storing(path: Path) -> Iterator[Path]:
    """Work like `replacing`, but with a sentence for a full disk, which each library reports in its own way."""
    try:
        with replacing(path) as partial:
            yield partial
    except (OSError, RuntimeError, SafetensorError) as error:
        reason = getattr(error.__context__, "strerror", None) or getattr(error, "strerror", None) or brief(error)
        raise ToughenError(f"Cannot write {path} ({reason}); make room there.") from None


def write_text(path: Path, text: str) -> None:
    """Write a whole text file, or leave the old one."""
    with storing(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def locked(path: Path, occupied: str) -> Iterator[None]:
    """Hold the lock file `path`, in a folder that is made if need be. `occupied` says who else may hold it."""
    folder = path.parent
    lock = FileLock(path, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise ToughenError(f"{occupied} in {folder}; let it finish first.") from None
    except OSError as error:
        raise ToughenError(f"Cannot write to {folder} ({error.strerror}); choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a parser raises on `path` into a sentence."""
    try:
        yield
    except ToughenError:
        raise
    except FileNotFoundError:
        raise ToughenError(f"{path} is missing; finish the run, or restore the file from a copy.") from None
    except Exception as error:
        raise ToughenError(f"{path} is damaged ({brief(error)}); restore it from a copy.") from None
