"""Mistakes that a user can fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class ToughenError(ValueError):
    """One sentence that names the cause and the fix. The command line prints it and exits with 2."""


class DeviceFullError(ToughenError):
    """The device has no memory for the least piece of the work."""

    def __str__(self) -> str:
        return "The device runs out of memory even on one image; use a smaller model or image size."


def unknown(kind: str, name: object, valid: Iterable[str], listed_by: str | None = None) -> ToughenError:
    """The error for a name that is not among `valid`, with the nearest ones.

    Without a near one it names them all, or else `listed_by`, the command that prints a long list.
    """
    choices = list(valid)
    nearest = get_close_matches(str(name).lower(), choices, n=3, cutoff=0.6)
    if nearest:
        return ToughenError(f"Unknown {kind} {name!r}; did you mean {' or '.join(nearest)}?")
    if listed_by is not None:
        return ToughenError(f"Unknown {kind} {name!r}; `{listed_by}` names them all.")
    return ToughenError(f"Unknown {kind} {name!r}; choose from {', '.join(choices)}.")


def brief(error: BaseException) -> str:
    """The first line of someone else's exception, to quote inside a sentence."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".")[:300] if lines else type(error).__name__
