"""The version of what toughen stores."""

from functools import cache
from importlib.metadata import version
from pathlib import Path

from toughen.utils.errors import ToughenError

FORMAT = 1


@cache
def _installed_version(package: str) -> str:
    return version(package)


def versions() -> dict[str, str]:
    """Return the versions of toughen and torch, which runs and results record."""
    return {package: _installed_version(package) for package in ("toughen", "torch")}


def require_known_format(stored: object, path: Path) -> None:
    """Refuse a file that a newer toughen has written."""
    if str(stored) != str(FORMAT):
        raise ToughenError(
            f"{path} is in format {stored}, but this toughen reads format {FORMAT}; upgrade toughen."
        )
