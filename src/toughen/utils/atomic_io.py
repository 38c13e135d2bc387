"""Files that are either whole or absent."""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from toughen.utils.errors import ToughenError, brief

PARTIAL_SUFFIX = ".partial"
_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PAUSES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)  # seconds


def rename(source: Path, target: Path) -> None:
    """Put `source` in the place of `target`, in one step."""
    _when_closed(lambda: source.replace(target))


def discard(path: Path) -> None:
    """Remove a file that is no longer needed, if it is there and that is possible."""
    with suppress(OSError):
        _when_closed(path.unlink)


def _when_closed(change: Callable[[], object]) -> None:
    """Call `change` until it is allowed, for two seconds at most.

    Windows refuses to rename or remove a file that is open in another program, such as a virus scanner.
    """
    for pause in _PAUSES:
        with suppress(PermissionError):
            change()
            return
        time.sleep(pause)
    change()


@contextmanager
def replacing(path: Path, sync: bool = True) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` only once it is complete and, with `sync`, on disk.

    Its name is always the same, so what a killed process has left there goes with the next attempt.
    """
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        yield partial
        if sync:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        rename(partial, path)
    finally:
        discard(partial)


@contextmanager
def storing(path: Path, sync: bool = True) -> Iterator[Path]:
    """Work like `replacing`, but with a sentence for a full disk or any other failure to write."""
    try:
        with replacing(path, sync) as partial:
            yield partial
    except (OSError, RuntimeError) as error:
        raise cannot_write(path, error) from None


def cannot_write(path: Path, error: BaseException) -> ToughenError:
    """Return the refusal for an error in writing `path`."""
    if isinstance(error.__context__, OSError) and not isinstance(error, OSError):
        error = error.__context__  # torch.save hides it behind one of its own
    reason = getattr(error, "strerror", None) or brief(error)
    if isinstance(error, PermissionError) and error.filename2:  # it was written, but could not be renamed
        return ToughenError(f"Cannot replace {path} ({reason}); close any program that has it open.")
    if isinstance(error, OSError) and error.errno not in _OUT_OF_ROOM:
        return ToughenError(f"Cannot write {path} ({reason}); choose another place.")
    return ToughenError(f"Cannot write {path} ({reason}); make room there.")


def remove_partial_files(folder: Path) -> None:
    """Remove what killed processes have left in a folder that only the caller writes to."""
    for partial in folder.glob(f"*{PARTIAL_SUFFIX}"):
        discard(partial)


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
