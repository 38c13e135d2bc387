"""Read the names that the user gives a model's outputs, with `--classes`."""

import json
import re
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from toughen.data.readers.columns import find_column
from toughen.data.readers.table_files import MAX_TITLE_LINES, SEPARATORS, TABLE_SUFFIXES, read_rows
from toughen.utils.errors import ToughenError, brief

type Classes = str | PathLike[str] | Sequence[str | int] | Mapping[Any, Any]

MOST_CLASSES = 100_000
_MAX_FILE_BYTES = 64 << 20
_RANGE = re.compile(r"(\d{1,9})\.\.(\d{1,9})")
_NUMBERED = re.compile(r"(\d{1,9})\s*[\s,;:|]\s*(\S.*)")
_NUMBER = re.compile(r"\d{1,9}(?:\.0)?")
_NAME_TITLES = ("name", "class_name", "label_name", "class", "label", "category")
_HEADER = re.compile(r"(?:class|classes|labels?|category|names?)(?:[ _]?names?)?", re.IGNORECASE)
_KEYS_OF_NAMES = ("id2label", "label_names", "class_names", "classes", "labels", "names", "class_to_idx")


def parse_classes(classes: Classes) -> tuple[str, ...]:
    """Return the name of each output, in order.

    Args:
        classes: A list, a mapping between outputs and names, text such as "cat,dog" or "1..1000", or a file.
    """
    is_text = isinstance(classes, str) and ("," in classes or _RANGE.fullmatch(classes.strip()))
    if isinstance(classes, str) and is_text and not _is_file(classes):
        names = _from_text(classes)
    elif isinstance(classes, str | PathLike):
        names = _from_file(Path(classes).expanduser())
    else:
        names = _from_data(classes)
    if not 2 <= len(names) <= MOST_CLASSES:
        raise ToughenError(
            f"--classes has {len(names):,} names; give one for each output, from 2 to {MOST_CLASSES:,}."
        )
    if not all(names):
        raise ToughenError(f"--classes has no name for output {names.index('')}; give each output one.")
    return tuple(names)


def _is_file(text: str) -> bool:
    return len(text) < 256 and Path(text).expanduser().is_file()


def _from_text(text: str) -> list[str]:
    numbers = _RANGE.fullmatch(text.strip())
    if numbers:
        return list(map(str, range(int(numbers[1]), int(numbers[2]) + 1)[: MOST_CLASSES + 1]))
    return [_unquoted(name) for name in text.strip().removesuffix(",").strip("[]").split(",")]


def _from_file(file: Path) -> list[str]:
    if not file.is_file():
        raise ToughenError(f"--classes {file} is not a file; name one, or join the names by commas, as in cat,dog.")
    if file.stat().st_size > _MAX_FILE_BYTES:
        raise ToughenError(f"{file} is past the limit of {_MAX_FILE_BYTES >> 20} MiB; name a list of classes.")
    try:
        text = file.read_text(encoding="utf-8-sig")
        if file.suffix.lower() == ".json":
            return _from_data(json.loads(text))
    except ToughenError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        form = "valid JSON" if file.suffix.lower() == ".json" else "one name on each line"
        raise ToughenError(f"{file} cannot be read ({brief(error)}); save it as {form}, in UTF-8.") from None
    lines = [line.strip() for line in text.splitlines() if line.strip(" \t,;")]
    if lines and _HEADER.fullmatch(lines[0]):
        del lines[0]
    if len(lines) == 1:
        return _from_text(lines[0])
    if file.suffix.lower() in TABLE_SUFFIXES:
        for separator in SEPARATORS:
            if names := _from_table([row.cells for row in read_rows(text, separator)], file):
                return names
    numbered = [_NUMBERED.fullmatch(line) for line in lines]
    pairs = [(match[1], _unquoted(match[2])) for match in numbered if match]
    return (_in_numbered_order(pairs) if all(numbered) else None) or list(map(_unquoted, lines))


def _from_table(rows: Sequence[list[str]], file: Path) -> list[str] | None:
    """Return the names in a table that has a column of the outputs' numbers, or None if it has none."""
    for column in range(len(rows[-1]) if rows else 0):
        has_number = [len(cells) > max(1, column) and bool(_NUMBER.fullmatch(cells[column])) for cells in rows]
        first = has_number.index(True) if has_number[-1] else len(rows)
        entries = rows[first:]
        if not entries or first > MAX_TITLE_LINES + 1 or not all(has_number[first:]):
            continue
        name_column = 1 - column
        if len(entries[0]) > 2:
            titled = find_column(rows[first - 1], _NAME_TITLES, file) if first else None
            if titled is None or any(len(cells) <= titled for cells in entries):
                raise ToughenError(f"{file} has several columns beside the numbers; call one of them name.")
            name_column = titled
        if names := _in_numbered_order([(cells[column], cells[name_column]) for cells in entries]):
            return names
    return None


def _in_numbered_order(pairs: Sequence[tuple[str, str]]) -> list[str] | None:
    """Return the names of (number, name) pairs, or None unless they count from 0 or 1 without a gap."""
    names = {int(float(number)): name for number, name in pairs}
    first = min(names, default=0)
    if first > 1 or sorted(names) != list(range(first, first + len(pairs))):
        return None
    return [names[number] for number in sorted(names)]


def _unquoted(name: str) -> str:
    name = name.strip().removesuffix(",")
    is_quoted = len(name) > 1 and name[0] == name[-1] and name[0] in "\"'"
    return name[1:-1] if is_quoted else name


def _from_data(classes: Any) -> list[str]:
    if not isinstance(classes, Mapping):
        if not isinstance(classes, Sequence):
            raise ToughenError(f"The classes are a {type(classes).__name__}; pass a list of names, or a file.")
        return list(map(_name_of, classes))
    for key in _KEYS_OF_NAMES:
        if isinstance(classes.get(key), list | dict):
            return _from_data(classes[key])
    outputs = [str(output) for output in range(len(classes))]
    by_key = {str(key): value for key, value in classes.items()}
    by_value = {str(value): key for key, value in classes.items()}
    has_numbers_as_values = all(isinstance(value, int) for value in classes.values())
    for names in (by_value, by_key) if has_numbers_as_values else (by_key, by_value):
        if names.keys() == set(outputs):
            return [_name_of(names[output]) for output in outputs]
    raise ToughenError("The mapping in --classes does not number its names from 0 without a gap; give a list.")


def _name_of(entry: Any) -> str:
    """Return an entry as one name. ImageNet's usual index has a WordNet id and a word in each."""
    if isinstance(entry, list | tuple):
        return ", ".join(map(str, entry))
    return "" if entry is None else str(entry).strip()
