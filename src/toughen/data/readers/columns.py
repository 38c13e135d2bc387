"""Tell a table's columns by their titles."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from toughen.utils.errors import ToughenError

# In each list, an earlier title wins over a later one.
PATH_TITLES = ("path", "file_path", "image_path", "img_path", "file", "file_name", "image", "img", "image_name")
ID_TITLES = ("image_id", "img_id", "image_index", "file_id", "id", "id_code", "name")
LABEL_TITLES = (
    *("label", "labels", "fine_label", "class", "class_name", "category"),
    *("true_label", "true_class", "ground_truth", "gt"),
    *("target", "label_name", "category_name"),  # beside a true label, the target is an attack's
    *("label_id", "class_id", "class_index", "category_id"),
)
SPLIT_TITLES = ("split", "set", "subset")
_ROW_NUMBER_TITLES = ("", "unnamed0", "index", "indexlevel0")
_MAX_TITLES_IN_MESSAGE = 12


def _title_key(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def find_column(titles: Sequence[str], candidates: Sequence[str], file: Path) -> int | None:
    """Return the position of the first candidate among the titles, in any letter case and spacing."""
    keys = [_title_key(title) for title in titles]
    for key in map(_title_key, candidates):
        if keys.count(key) > 1:
            raise ToughenError(f"{file} has two columns called {titles[keys.index(key)]}; keep one.")
        if key in keys:
            return keys.index(key)
    return None


def chosen_column(titles: Sequence[str], choice: str, flag: str, file: Path) -> int:
    """Return the position of the column that the user has named with `flag`."""
    if titles.count(choice) == 1:
        return titles.index(choice)
    position = find_column(titles, [choice], file)
    if position is None:
        raise ToughenError(f"{file} has no column called {choice}; give {flag} one of {_listed(titles)}.")
    return position


def numbers_rows(title: str) -> bool:
    """Return whether a title is that of the row numbers which pandas and R add."""
    return _title_key(title) in _ROW_NUMBER_TITLES


def may_hold_labels(title: str) -> bool:
    """Return whether a column's title leaves open that it holds the labels."""
    other_titles = {_title_key(other) for other in (*PATH_TITLES, *ID_TITLES, *SPLIT_TITLES) if other != "name"}
    return not numbers_rows(title) and _title_key(title) not in other_titles


def unclear_column_error(titles: Sequence[str], content: str, flag: str, file: Path) -> ToughenError:
    """Return the error for a table in which each of these columns may hold the `content`."""
    return ToughenError(
        f"In {file}, the {content} may be in any of the columns {_listed(titles)}; "
        f"pick one, as in {flag} {shlex.quote(titles[0])}."
    )


def _listed(titles: Sequence[str]) -> str:
    shown = [title for title in titles if title]
    return ", ".join(shown[:_MAX_TITLES_IN_MESSAGE]) + (", ..." if len(shown) > _MAX_TITLES_IN_MESSAGE else "")
