"""Find the images and the labels among a table's columns, by their titles or else by their cells."""

import re
from collections.abc import Collection, Mapping

from toughen.data.file_tree import has_image_suffix
from toughen.data.imageset import class_key
from toughen.data.readers.columns import (
    ID_TITLES,
    LABEL_TITLES,
    PATH_TITLES,
    chosen_column,
    find_column,
    may_hold_labels,
    numbers_rows,
    unclear_column_error,
)
from toughen.data.readers.image_finder import ImageFinder
from toughen.data.readers.missing_labels import missing_labels
from toughen.data.readers.table_files import NotAnImageTableError, Table
from toughen.data.table_choices import TableChoices
from toughen.utils.errors import ToughenError

_SAMPLED_ROWS = 200
_WRITTEN_AS_FLOAT = re.compile(r"\d{1,15}(?:[.,]0+|(?:\.\d+)?[eE][+-]\d\d?)")  # by pandas, NumPy or a spreadsheet
_LEAST_SHARE_ONE_HOT = 0.8  # of the rows, for the others to count as mistakes


def _sample(table: Table, column: int) -> list[str]:
    stride = max(1, len(table.rows) // _SAMPLED_ROWS)
    return [row.cells[column].replace("\\", "/") for row in table.rows[::stride]]


def names_images(table: Table, column: int, finder: ImageFinder) -> bool:
    """Return whether most of a column's cells fit an image."""
    cells = _sample(table, column)
    return 2 * sum(map(finder.has, cells)) > len(cells)


def find_image_column(table: Table, finder: ImageFinder, choices: TableChoices) -> int:
    """Return the position of the column that names the images, by its title or else by its cells."""
    file, titles = table.file, table.titles
    if choices.image_column is not None:
        return chosen_column(titles, choices.image_column, "--image-column", file)
    titled = find_column(titles, PATH_TITLES, file)
    if titled is not None:
        return titled

    label_column = find_column(
        titles, LABEL_TITLES if choices.label_column is None else [choices.label_column], file
    )
    samples = {column: _sample(table, column) for column in range(len(titles)) if column != label_column}
    with_suffix = [column for column in samples if _has_suffixes(table, column)]
    found = [column for column in with_suffix if names_images(table, column, finder)]
    id_column = find_column(titles, ID_TITLES, file)
    if not found:
        # Numbered files also fit a column of class numbers, but that repeats itself.
        of_ids = [
            column for column in samples if not numbers_rows(titles[column]) and names_images(table, column, finder)
        ]
        variety = {column: len(set(samples[column])) for column in of_ids}
        found = [column for column in of_ids if variety[column] == max(variety.values())]
    if len(found) > 1 and id_column in found and len(titles) == 2:
        return id_column
    if len(found) > 1:
        raise unclear_column_error([titles[column] for column in found], "images", "--image-column", file)
    # If none of its images is there, the first row's error says so.
    for column in (*found, id_column, *with_suffix):
        if column is not None:
            return column
    raise NotAnImageTableError(
        f"No column of {file} names images that are in or below {finder.root}; name their folder with "
        "--image-folder, or their column with --image-column."
    )


def _has_suffixes(table: Table, column: int) -> bool:
    cells = _sample(table, column)
    return 2 * sum(map(has_image_suffix, cells)) > len(cells)


def _label_candidates(table: Table, image_column: int) -> list[int]:
    others = [column for column in range(len(table.titles)) if column != image_column]
    return [
        column for column in others if may_hold_labels(table.titles[column]) and not _has_suffixes(table, column)
    ]


def read_labels(
    table: Table, image_column: int, choices: TableChoices, known_classes: Collection[str]
) -> list[str]:
    """Return each row's label, from the one column that can hold it, or from a column of 0 and 1 for each class."""
    file, titles, rows, nested_titles = table

    def cells_of(column: int) -> list[str]:
        cells = [row.cells[column] for row in rows]
        labels = {cell: cell if cell in known_classes else _whole_number(cell) for cell in set(cells)}
        return [labels[cell] for cell in cells]

    if choices.label_column is not None:
        return cells_of(chosen_column(titles, choices.label_column, "--label-column", file))
    titled = find_column(titles, LABEL_TITLES, file)
    if titled is not None:
        return cells_of(titled)
    nested = find_column(nested_titles, LABEL_TITLES, file)
    if nested is not None:
        raise ToughenError(
            f"The column {nested_titles[nested]} of {file} holds lists or records; give each image a single label "
            "there, or pick another column with --label-column."
        )

    candidates = {titles[column]: cells_of(column) for column in _label_candidates(table, image_column)}
    if not candidates:
        raise ToughenError(f"{file} has no column of labels; add one called label.")
    if len(candidates) == 1:
        return candidates.popitem()[1]
    one_hot = _from_one_hot(table, candidates)
    if one_hot is not None:
        return one_hot
    known = {class_key(name) for name in known_classes if not name.isdecimal()}
    fitting = [cells for cells in candidates.values() if set(map(class_key, set(cells))) <= known]
    if len(fitting) == 1:
        return fitting[0]
    by_variety = sorted(candidates, key=lambda title: 2 * len(set(candidates[title])) > len(rows))
    raise unclear_column_error(by_variety, "labels", "--label-column", file)


def _whole_number(cell: str) -> str:
    """Return 2 for a label such as 2.0 or 2.00e+00, and any other as it is."""
    if not _WRITTEN_AS_FLOAT.fullmatch(cell) or cell.endswith(",000"):  # that may be thousands
        return cell
    number = float(cell.replace(",", "."))
    return str(int(number)) if number.is_integer() else cell


def _from_one_hot(table: Table, columns: Mapping[str, list[str]]) -> list[str] | None:
    """Return the title of each row's column that holds a 1, or None unless the others hold a 0."""
    titles = list(columns)
    labels = []
    other_rows = []
    for row, cells in zip(table.rows, zip(*columns.values(), strict=True), strict=True):
        if cells.count("1") == 1 and cells.count("0") == len(cells) - 1:
            labels.append(titles[cells.index("1")])
        else:
            other_rows.append(row)
    if len(labels) < _LEAST_SHARE_ONE_HOT * len(table.rows):
        return None
    if other_rows:
        raise ToughenError(
            f"{table.where(other_rows[0])} does not have a 1 in just one class's column and a 0 in the others; "
            "give each image one class, or pick one column with --label-column."
        )
    return labels


def is_unlabelled(test: Table, train: Table, finder: ImageFinder, choices: TableChoices) -> bool:
    """Return whether a contest's test table lacks the labels that its training table has."""
    image_column = find_image_column(test, finder, choices)
    wanted = LABEL_TITLES if choices.label_column is None else [choices.label_column]
    column = find_column(test.titles, wanted, test.file)
    if column is None and set(test.titles) < set(train.titles):
        return True
    columns = _label_candidates(test, image_column) if column is None else [column]
    labels = {row.cells[column] for row in test.rows for column in columns}
    return labels == missing_labels(labels)
