"""Read the names that the user gives a model's outputs, with `--classes`."""

import ast
import csv
import json
import re
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from toughen.data.readers.columns import find_column
from toughen.data.readers.table_files import MAX_TITLE_LINES, SEPARATORS, Row, read_rows
from toughen.utils.errors import ToughenError, brief

type Classes = str | PathLike[str] | Sequence[str | int] | Mapping[Any, Any]

MOST_CLASSES = 100_000
_MAX_FILE_BYTES = 64 << 20
_RANGE = re.compile(r"(\d{1,9})\.\.(\d{1,9})")
_UNREAD_SUFFIXES = (".yaml", ".yml", ".toml", ".jsonl", ".xml", ".py")  # their lines would pass for names
_PRINTED_BY_PYTHON = re.compile(r"""\{|\[\s*["']""")
_NUMBERED_LINES = (
    re.compile(r"(?P<number>\d{1,9})(?: ?:|[.)]? )\s*(?P<name>\S.*)"),
    re.compile(r"(?P<name>.*[^\s:])(?: ?: *| +)(?P<number>\d{1,9})"),
)
_NUMBER = re.compile(r"\d{1,9}(?:\.0)?")
_NAME_TITLES = ("name", "class_name", "label_name", "class", "label", "category")
_HEADER = re.compile(r"(?:(?:id|index) +)?(?:class|classes|labels?|category|names?)(?:[ _]?names?)?", re.IGNORECASE)
_KEYS_OF_NAMES = (
    *("id2label", "label_names", "class_names", "classes", "labels", "names"),
    *("class_to_idx", "idx_to_class", "label2id"),
)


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
    suffix = file.suffix.lower()
    if suffix in _UNREAD_SUFFIXES:
        raise ToughenError(f"--classes does not read {suffix} files; save {file.name} with one name on each line.")
    try:
        text = file.read_text(encoding="utf-8-sig").strip()
        if suffix == ".json":
            return _from_data(json.loads(text))
        if _PRINTED_BY_PYTHON.match(text):
            return _from_data(ast.literal_eval(text))
        return _from_lines(text, file)
    except ToughenError:
        raise
    except (OSError, ValueError, TypeError, SyntaxError, RecursionError, csv.Error) as error:
        form = "valid JSON" if suffix == ".json" else "one name on each line"
        raise ToughenError(f"{file} cannot be read ({brief(error)}); save it as {form}, in UTF-8.") from None


def _from_lines(text: str, file: Path) -> list[str]:
    lines = [line.strip() for line in text.splitlines() if line.strip(" \t,;")]
    if lines and _HEADER.fullmatch(lines[0]):
        del lines[0]
    if len(lines) == 1:
        return _from_text(re.sub(f"[{SEPARATORS}]", ",", lines[0]))
    for separator in SEPARATORS:
        if names := _from_table(list(read_rows(text, separator)), file):
            return names
    for pattern in _NUMBERED_LINES:
        pairs = [(match["number"], _unquoted(match["name"])) for match in map(pattern.fullmatch, lines) if match]
        are_names = len({name for _, name in pairs}) > len(lines) / 2  # unlike "grade" in grade 0, grade 1
        if len(pairs) == len(lines) and are_names and (names := _in_numbered_order(pairs)):
            return names
    return list(map(_unquoted, lines))


def _from_table(rows: Sequence[Row], file: Path) -> list[str] | None:
    """Return the names in a table that numbers them or has a title for them, or None if this is no such table."""
    wide_rows = [row for row in rows if len(row.cells) > 1]
    if not wide_rows:
        return None
    for row in rows:
        if any("\n" in cell for cell in row.cells):
            raise ToughenError(f"Line {row.line} of {file} ends a name of several lines; close its quotation mark.")

    header = wide_rows[0].cells
    starts = {column: _start_of_numbers(rows, column) for column in range(len(header))}
    numbered = {column: start for column, start in starts.items() if start is not None}
    for column, start in numbered.items():
        titles = rows[start - 1].cells if start else []
        if names := _numbered_names(titles, rows[start:], column, file):
            return names
    if numbered:
        raise ToughenError(
            f"The numbers in {file} do not count its rows from 0 or 1; give each output one row with its number, "
            "or save just the names, one on each line."
        )
    titled = find_column(header, _NAME_TITLES, file)
    if titled is None or len(wide_rows) < len(rows) / 2:
        return None
    return [_cell(row, titled) for row in rows if row.line > wide_rows[0].line]


def _start_of_numbers(rows: Sequence[Row], column: int) -> int | None:
    """Return the first row with a number in this column, if most from there on have one beside other cells."""
    numbered = [at for at, row in enumerate(rows) if _NUMBER.fullmatch(_cell(row, column))]
    if not numbered or numbered[0] > MAX_TITLE_LINES + 1:
        return None
    with_names = sum(len(rows[at].cells) > 1 for at in numbered)
    return numbered[0] if with_names > max(1, (len(rows) - numbered[0]) / 2) else None


def _numbered_names(titles: Sequence[str], entries: Sequence[Row], column: int, file: Path) -> list[str] | None:
    """Return the names in the order of a column's numbers, or None unless those count the entries."""
    titled = find_column(titles, _NAME_TITLES, file) if len(titles) > 2 else None
    if titled is None and len(titles) > 2:
        raise ToughenError(f"{file} has several columns beside the numbers; call one of them name.")
    pairs = []
    for row in entries:
        if not _NUMBER.fullmatch(_cell(row, column)):
            return None
        synonyms = row.cells[:column] + row.cells[column + 1 :]
        pairs.append((row.cells[column], ", ".join(synonyms) if titled is None else _cell(row, titled)))
    return _in_numbered_order(pairs)


def _cell(row: Row, column: int) -> str:
    return row.cells[column] if column < len(row.cells) else ""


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
    if isinstance(classes, np.ndarray):  # such as a LabelEncoder's classes_
        classes = classes.tolist()
    if not isinstance(classes, Mapping):
        if isinstance(classes, str) or not isinstance(classes, Sequence):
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
    if isinstance(entry, Mapping):
        raise ToughenError("--classes has a record in place of a name; give a plain list of names, in order.")
    if isinstance(entry, list | tuple):
        return ", ".join(map(str, entry))
    return "" if entry is None else str(entry).strip()
