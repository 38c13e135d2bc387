"""The small JSON files in which a run keeps what was measured on it. Each can be made again."""

import glob
import json
import logging
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from toughen.runs.format import FORMAT, require_known_format
from toughen.utils.atomic_io import discard, rename, replacing

log = logging.getLogger("toughen")

MEASUREMENTS_FOLDER = "measured"


def write_kept(path: Path, content: Mapping[str, Any]) -> None:
    """Write a file whole. A folder that cannot be written to costs only a warning."""
    # Two reports may measure one run at once, so each writes under a name of its own.
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(exist_ok=True)
        with replacing(draft) as partial:
            partial.write_text(json.dumps({"format": FORMAT, **content}), encoding="utf-8")
        rename(draft, path)
        for leftover in path.parent.glob(f"{glob.escape(path.name)}.[0-9]*"):  # of a process that was killed
            discard(leftover)
    except OSError as error:
        is_overtaken = isinstance(error, FileNotFoundError) and path.exists()  # by a process with the same figure
        if not is_overtaken:
            _warn_once(path.parent, error.strerror)


@cache
def _warn_once(folder: Path, reason: str | None) -> None:
    log.warning("Nothing can be kept in %s (%s), so it will be measured again.", folder, reason)


def read_kept(path: Path) -> dict[str, Any]:
    """Return a file's content, which is empty if the file is absent or damaged."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = content["format"]
    except OSError, ValueError, LookupError, TypeError:
        return {}
    require_known_format(version, path)
    return content
