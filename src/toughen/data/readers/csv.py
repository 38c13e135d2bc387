"""Read CSV files of image paths and labels."""

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from toughen.data.image_file import IMAGE_SUFFIXES
from toughen.data.imageset import class_key
from toughen.data.index import LABEL_COLUMNS, DataSource, LabelledImages, split_named, with_checked_labels
from toughen.data.store import FileStore
from toughen.utils.errors import ToughenError, brief

CSV_SUFFIXES = (".csv", ".tsv")
_SEPARATORS = ",;\t|"
_PATH_COLUMNS = ("path", "file_path", "image_path", "img_path", "file", "file_name", "image", "img", "image_name")
_SPLIT_COLUMNS = ("split", "set", "subset")
_MAX_TITLE_LINES = 20
_SNIFFED_CHARACTERS = 1 << 16
_WHOLE_NUMBER = re.compile(r"^(\d+)\.0$")  # as pandas writes a column that once had a gap


class _Layout(NamedTuple):
    separator: str
    header_line: int  # the entries start after it
    column_count: int
    path_column: int
    label_column: int
    split_column: int | None = None


def read_csv(path: Path, files: Mapping[str, Path], known_classes: Collection[str] = ()) -> DataSource:
    """Return the images that CSV files list.

    Args:
        path: The file or folder that the user named.
        files: The file of each split, all in one folder. A `split` column overrides the file's own split.
        known_classes: Labels that are classes even if they look like missing values.
    """
    names: dict[str, list[str]] = defaultdict(list)
    labels: dict[str, list[str]] = defaultdict(list)
    lines: dict[str, list[tuple[int, Path]]] = defaultdict(list)
    classes = set(known_classes)
    for default_split, file in files.items():
        try:
            for line, split, name, label in _read_entries(file, default_split):
                names[split].append(name)
                labels[split].append(label)
                lines[split].append((line, file))
                if f"/{label}/" in f"/{name}":  # it has a folder of its own
                    classes.add(label)
        except (OSError, UnicodeDecodeError, csv.Error) as error:
            raise ToughenError(f"{file} cannot be read ({brief(error)}); save it as CSV in UTF-8.") from None

    folder = next(iter(files.values())).parent
    splits = {}
    for split in names:
        splits[split] = LabelledImages(FileStore(f"{path}:{split}", folder, names[split]), labels[split])

    def locate(split: str, row: int) -> str:
        line, file = lines[split][row]
        return f"Line {line} of {file}"

    return DataSource.from_splits(path, with_checked_labels(splits, classes, locate))


def _read_entries(file: Path, default_split: str) -> Iterator[tuple[int, str, str, str]]:
    """Yield the line number, split, image path and label of each row."""
    text = file.read_text(encoding="utf-8-sig")
    layout = _detect_layout(text, file)
    first_mentions: dict[str, tuple[int, str]] = {}
    for line, cells in _read_rows(text, layout.separator):
        if line <= layout.header_line:
            continue
        where = f"Line {line} of {file}"
        if len(cells) > layout.column_count:
            raise ToughenError(
                f"{where} has more than {layout.column_count} cells; quote any that holds the separator."
            )
        cells += [""] * (layout.column_count - len(cells))
        name = cells[layout.path_column].replace("\\", "/")
        label = _WHOLE_NUMBER.sub(r"\1", cells[layout.label_column])
        _check_entry(name, label, file, where)

        first_line, first_label = first_mentions.setdefault(name, (line, label))
        if first_line != line and class_key(first_label) != class_key(label):
            raise ToughenError(
                f"{where} labels {name} as {label!r}, but line {first_line} as {first_label!r}; keep one label."
            )
        if layout.split_column is None:
            yield line, default_split, name, label
            continue
        split = split_named(cells[layout.split_column])
        if split is None:
            raise ToughenError(f"{where} has the split {cells[layout.split_column]!r}; write train, val or test.")
        yield line, split, name, label
    if not first_mentions:
        raise ToughenError(f"{file} lists no images; add a line for each.")


def _check_entry(name: str, label: str, file: Path, where: str) -> None:
    if not name or not label:
        raise ToughenError(f"{where} has no {'label' if name else 'file'}; fill it in or remove the line.")
    if "\n" in name or "\n" in label:
        raise ToughenError(f"{where} ends a cell of several lines; close the quotation mark before it.")
    if not os.path.isfile(os.path.join(file.parent, name)):
        raise ToughenError(
            f"{where} names {name}, which is not a file; give paths in full, or from the folder {file.parent}."
        )


def _read_rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and cells of each row that holds anything."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield reader.line_num, cells


def _detect_layout(text: str, file: Path) -> _Layout:
    """Return the layout that the first rows show, preferring a known header under any separator."""
    for separator in _SEPARATORS:
        if layout := _layout_from_header(text, separator, file):
            return layout
    for separator in _SEPARATORS:
        if layout := _layout_of_two_columns(text, separator):
            return layout
    raise ToughenError(f"{file} has no columns of paths and labels; start it with the header path,label.")


def _first_rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    return islice(_read_rows(text[:_SNIFFED_CHARACTERS], separator), _MAX_TITLE_LINES + 1)


def _is_image_path(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


def _layout_from_header(text: str, separator: str, file: Path) -> _Layout | None:
    for line, cells in _first_rows(text, separator):
        path_column = _find_column(cells, _PATH_COLUMNS, file)
        label_column = _find_column(cells, LABEL_COLUMNS, file)
        split_column = _find_column(cells, _SPLIT_COLUMNS, file)
        if path_column is not None and label_column is not None:
            return _Layout(separator, line, len(cells), path_column, label_column, split_column)
        if path_column is not None and split_column is not None:
            raise ToughenError(f"{file} has no column of labels; add one called label.")
        if any(map(_is_image_path, cells)):  # the entries have begun
            break
    return None


def _layout_of_two_columns(text: str, separator: str) -> _Layout | None:
    """Return the layout of a file that needs no known header: one column has images, and the other labels."""
    for line, cells in _first_rows(text, separator):
        is_path = [_is_image_path(cell) for cell in cells]
        if is_path == [True, False]:
            return _Layout(separator, line - 1, column_count=2, path_column=0, label_column=1)
        if is_path == [False, True]:
            return _Layout(separator, line - 1, column_count=2, path_column=1, label_column=0)
        if any(is_path):
            break
    return None


def _find_column(header: list[str], candidates: tuple[str, ...], file: Path) -> int | None:
    """Return the position of the first candidate that the header has, in any letter case and spacing."""
    titles = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    for candidate in candidates:
        title = candidate.replace("_", "")
        if titles.count(title) > 1:
            raise ToughenError(f"{file} has two columns called {header[titles.index(title)]}; keep one.")
        if title in titles:
            return titles.index(title)
    return None
