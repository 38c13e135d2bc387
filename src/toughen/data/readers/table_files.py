"""Read the cells of a table from a CSV, JSON Lines or Parquet file."""

import csv
import io
import json
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from toughen.data.file_tree import has_image_suffix
from toughen.data.readers.columns import ID_TITLES, LABEL_TITLES, PATH_TITLES, find_column
from toughen.data.readers.missing_labels import label_text
from toughen.utils.errors import ToughenError, brief

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
LIST_SUFFIX = ".txt"  # read only if it is named, as most such files are not tables
SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 20
_SNIFFED_CHARACTERS = 1 << 16


class NotAnImageTableError(ToughenError):
    """The file lists no images. A folder may well hold such tables beside the one that does."""


class Row(NamedTuple):
    """The cells of one row, and the number of its line."""

    line: int
    cells: list[str]


class Table(NamedTuple):
    """A file's cells as text. Each row has a cell for each title."""

    file: Path
    titles: list[str]  # "1", "2" and so on if there is no header
    rows: list[Row]
    nested_titles: Sequence[str] = ()  # of the columns of lists and records, which are left out

    def where(self, row: Row) -> str:
        """Return the place of a row, to start a sentence with."""
        return f"{'Row' if self.file.suffix.lower() == '.parquet' else 'Line'} {row.line} of {self.file}"


class _Layout(NamedTuple):
    separator: str
    titles: list[str]
    first_line: int  # of the entries


def read_table(file: Path, names_image: Callable[[str], bool]) -> Table:
    """Return the table in a file. `names_image` tells an id from a title, where the header is not a usual one."""
    suffix = file.suffix.lower()
    if suffix == ".parquet":
        from toughen.data.readers.parquet import read_cells  # pyarrow is slow to import

        titles, cells, nested_titles = read_cells(file)
        return Table(file, titles, [Row(*numbered) for numbered in enumerate(cells)], nested_titles)
    try:
        text = file.read_text(encoding="utf-8-sig")
        return _read_json_lines(text, file) if suffix == ".jsonl" else _read_csv(text, file, names_image)
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        kind = "JSON Lines" if suffix == ".jsonl" else "CSV"
        raise ToughenError(f"{file} cannot be read ({brief(error)}); save it as {kind} in UTF-8.") from None


def _read_json_lines(text: str, file: Path) -> Table:
    records = {}
    for line, content in enumerate(text.split("\n"), 1):
        if not content.strip():
            continue
        try:
            records[line] = dict(json.loads(content).items())
        except ValueError, AttributeError, RecursionError:
            raise ToughenError(f"Line {line} of {file} is not a JSON object; write one on each line.") from None
    is_nested: dict[str, bool] = {}
    for record in records.values():
        for key, value in record.items():
            is_nested[key] = is_nested.get(key, False) or isinstance(value, list | dict)
    titles = [key for key in is_nested if not is_nested[key]]
    rows = [Row(line, [label_text(record.get(title)) for title in titles]) for line, record in records.items()]
    return Table(file, titles, rows, [key for key in is_nested if is_nested[key]])


def _read_csv(text: str, file: Path, names_image: Callable[[str], bool]) -> Table:
    layout = _detect_layout(text, file, names_image)
    width = len(layout.titles)
    rows = []
    for line, cells in read_rows(text, layout.separator):
        if line < layout.first_line:
            continue
        if len(cells) > width:
            raise ToughenError(
                f"Line {line} of {file} has more than {width} cells; quote any that holds the separator."
            )
        rows.append(Row(line, cells + [""] * (width - len(cells))))
    return Table(file, layout.titles, rows)


def read_rows(text: str, separator: str) -> Iterator[Row]:
    """Yield each row that holds anything."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(reader.line_num, cells)


def _detect_layout(text: str, file: Path, names_image: Callable[[str], bool]) -> _Layout:
    """Return the layout that the first rows show. The surest sign counts, under any separator."""
    separators = SEPARATORS + " " if file.suffix.lower() == LIST_SUFFIX else SEPARATORS
    first_rows = {}
    for separator in separators:
        first_rows[separator] = list(islice(read_rows(text[:_SNIFFED_CHARACTERS], separator), MAX_TITLE_LINES + 2))

    signs: list[Callable[[list[Row]], tuple[list[str], int] | None]] = [
        lambda rows: _known_header(rows, file, least_known=2),
        lambda rows: _header_above_entries(rows, file, has_image_suffix),
        lambda rows: _header_above_entries(rows, file, names_image),
        lambda rows: _known_header(rows, file, least_known=1),
    ]
    for sign in signs:
        for separator, rows in first_rows.items():
            if found := sign(rows):
                return _Layout(separator, *found)
    raise NotAnImageTableError(f"{file} has no columns of paths and labels; start it with the header path,label.")


def _known_titles(cells: list[str], file: Path) -> int:
    """Return how many of the two columns that a table needs have a usual title here."""
    return sum(find_column(cells, titles, file) is not None for titles in (PATH_TITLES + ID_TITLES, LABEL_TITLES))


def _known_header(rows: list[Row], file: Path, least_known: int) -> tuple[list[str], int] | None:
    for line, cells in rows:
        if any(map(has_image_suffix, cells)):  # the entries have begun
            break
        if _known_titles(cells, file) >= least_known:
            return cells, line + 1
    return None


def _header_above_entries(
    rows: list[Row], file: Path, is_image: Callable[[str], bool]
) -> tuple[list[str], int] | None:
    """Find the first row that names an image. Return the titles above it, and the line where the entries start."""
    first = next((at for at, row in enumerate(rows) if len(row.cells) > 1 and any(map(is_image, row.cells))), None)
    if first is None:
        return None
    width = len(rows[first].cells)
    for line, cells in reversed(rows[:first]):
        if len(cells) > 1 and _known_titles(cells, file) > 0:
            return cells, line + 1
    while first > 0 and _is_entry(rows[first - 1].cells, rows[first:], is_image):  # with a gap, which must show
        first -= 1
    if first > 0 and len(rows[first - 1].cells) >= width:
        return rows[first - 1].cells, rows[first].line
    return [str(number) for number in range(1, width + 1)], rows[first].line


def _is_entry(cells: list[str], below: list[Row], is_image: Callable[[str], bool]) -> bool:
    """Return whether a row is like those below it. A title is no id, and does not recur in its column."""
    if any(map(is_image, cells)):
        return True
    if len(cells) != len(below[0].cells):
        return False
    has_ids = not any(map(has_image_suffix, below[0].cells))
    if any(cell.isdecimal() for cell in cells) and all(cells):  # beside file names, pandas's header 0,1
        return has_ids
    return any(cell == other for row in below for cell, other in zip(cells, row.cells, strict=False))
