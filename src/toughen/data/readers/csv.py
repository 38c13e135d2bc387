"""CSV files of image paths and labels."""

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from toughen.data.decode import SUFFIXES
from toughen.data.imageset import class_key
from toughen.data.index import LABEL_COLUMNS, DataSource, LabelledImages, split_named
from toughen.data.store import FileStore
from toughen.utils.errors import ToughenError, brief

TABLE_SUFFIXES = (".csv", ".tsv")
_PATH_COLUMNS = ("path", "file_path", "image_path", "img_path", "file", "file_name", "image", "img", "image_name")
_SPLIT_COLUMNS = ("split", "set", "subset")
_MOST_TITLE_LINES = 20
_WHOLE_NUMBER = re.compile(r"^(\d+)\.0$")  # as pandas writes a column that once had a gap


class _Layout(NamedTuple):
    separator: str
    after: int  # the line of the header
    width: int
    path: int
    label: int
    split: int | None = None


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that holds anything, with its line."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield reader.line_num, cells


def _column(header: list[str], names: tuple[str, ...], file: Path) -> int | None:
    """The first of `names` that the header has, in any letter case and spacing."""
    plain = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    for name in (name.replace("_", "") for name in names):
        if plain.count(name) > 1:
            raise ToughenError(f"{file} has two columns called {header[plain.index(name)]}; keep one.")
        if name in plain:
            return plain.index(name)
    return None


def _layout(text: str, file: Path) -> _Layout:
    heads = {it: list(islice(_rows(text[: 1 << 16], it), _MOST_TITLE_LINES + 1)) for it in ",;\t|"}
    for separator, rows in heads.items():
        for line, cells in rows:
            path, label, split = (_column(cells, it, file) for it in (_PATH_COLUMNS, LABEL_COLUMNS, _SPLIT_COLUMNS))
            if path is not None and label is not None:
                return _Layout(separator, line, len(cells), path, label, split)
            if path is not None and split is not None:
                raise ToughenError(f"{file} has no column of labels; add one called label.")
            if any(cell.lower().endswith(SUFFIXES) for cell in cells):
                break
    # Two columns need no header, or none that is known: the one with the image files is the path.
    for separator, rows in heads.items():
        for line, cells in rows:
            if any(paths := [cell.lower().endswith(SUFFIXES) for cell in cells]):
                if sorted(paths) == [False, True]:
                    return _Layout(separator, line - 1, 2, paths.index(True), paths.index(False))
                break
    raise ToughenError(f"{file} has no columns of paths and labels; start it with the header path,label.")


def _entries(file: Path, default_split: str) -> Iterator[tuple[str, str, str]]:
    """The split, path and label of each row."""
    text = file.read_text(encoding="utf-8-sig")
    layout = _layout(text, file)
    labelled: dict[str, tuple[int, str]] = {}
    for line, cells in _rows(text, layout.separator):
        if line <= layout.after:
            continue
        where = f"Line {line} of {file}"
        if len(cells) > layout.width:
            raise ToughenError(f"{where} has more than {layout.width} cells; quote any that holds the separator.")
        cells += [""] * (layout.width - len(cells))
        name, label = cells[layout.path].replace("\\", "/"), cells[layout.label]
        label = _WHOLE_NUMBER.sub(r"\1", label)
        if not name or not label:
            raise ToughenError(f"{where} has no {'label' if name else 'file'}; fill it in or remove the line.")
        if "\n" in name + label:
            raise ToughenError(f"{where} ends a cell of several lines; close the quotation mark before it.")
        if not os.path.isfile(os.path.join(file.parent, name)):
            raise ToughenError(
                f"{where} names {name}, which is not a file; give paths in full, or from the folder {file.parent}."
            )
        first_line, first_label = labelled.setdefault(name, (line, label))
        if first_line != line and class_key(first_label) != class_key(label):
            raise ToughenError(
                f"{where} labels {name} as {label!r}, but line {first_line} as {first_label!r}; keep one label."
            )
        if not (split := default_split if layout.split is None else split_named(cells[layout.split])):
            raise ToughenError(f"{where} has the split {cells[layout.split or 0]!r}; write train, val or test.")
        yield split, name, label
    if not labelled:
        raise ToughenError(f"{file} lists no images; add a line for each.")


def read_tables(title: Path, files: Mapping[str, Path]) -> DataSource:
    """From one file for each split, all in one folder. A `split` column overrides the file's own."""
    names: dict[str, list[str]] = defaultdict(list)
    labels: dict[str, list[str]] = defaultdict(list)
    for default_split, file in files.items():
        try:
            for split, name, label in _entries(file, default_split):
                names[split].append(name)
                labels[split].append(label)
        except (OSError, UnicodeDecodeError, csv.Error) as error:
            raise ToughenError(f"{file} cannot be read ({brief(error)}); save it as CSV in UTF-8.") from None
    folder = next(iter(files.values())).parent
    return DataSource.from_splits(
        title, {it: LabelledImages(FileStore(f"{title}:{it}", folder, names[it]), labels[it]) for it in names}
    )
