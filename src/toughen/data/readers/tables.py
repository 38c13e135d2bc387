"""Read tables that list image files and their labels."""

import logging
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

from toughen.data.file_tree import FileTree, has_image_suffix
from toughen.data.imageset import class_key
from toughen.data.index import DataSource, LabelledImages, spaced_words, split_named, with_checked_labels
from toughen.data.readers.columns import (
    SPLIT_TITLES,
    find_column,
)
from toughen.data.readers.image_finder import Entry, ImageFinder, split_of_folder
from toughen.data.readers.table_columns import find_image_column, is_unlabelled, names_images, read_labels
from toughen.data.readers.table_files import NotAnImageTableError, Row, Table, read_table
from toughen.data.store import FileStore
from toughen.data.table_choices import TableChoices
from toughen.utils.errors import ToughenError

log = logging.getLogger("toughen")


class _Listed(NamedTuple):
    """An entry whose file has been found."""

    entry: Entry
    file: str
    split: str
    table: Path


def read_table_file(file: Path, choices: TableChoices, known_classes: Collection[str] = ()) -> DataSource:
    """Return the images that one table lists. The `known_classes` are classes even if they look like gaps."""
    finder = _finder(file.parent, choices)
    table = read_table(file, finder.has)
    named_split = _split_of_table(file, file.parent)
    listed = _list_images(table, named_split, finder, choices, known_classes)
    if named_split and find_column(table.titles, SPLIT_TITLES, file) is None:  # then it is a source without splits
        listed = [image._replace(split="train") for image in listed]
    return _as_source(file, finder, listed, choices, known_classes, table.titles)


def overrules_folders(file: Path) -> bool:
    """Return whether this is a metadata file of the Hub that gives the images of one subfolder different labels."""
    if file.stem != "metadata":
        return False
    try:
        table = read_table(file, has_image_suffix)
    except ToughenError:  # beside class folders it need not be a table of images at all
        return False
    if not {"file_name", "label"} <= set(table.titles):
        return False
    name_column, label_column = table.titles.index("file_name"), table.titles.index("label")
    labels_by_folder = defaultdict(set)
    for row in table.rows:
        labels_by_folder[row.cells[name_column].rpartition("/")[0]].add(class_key(row.cells[label_column]))
    return any(folder and len(labels) > 1 for folder, labels in labels_by_folder.items())


def read_table_folder(
    tree: FileTree, names: Sequence[str], choices: TableChoices, known_classes: Collection[str], is_needed: bool
) -> DataSource | None:
    """Return the images that the tables in a folder list, or None if none of them lists images.

    Args:
        tree: The folder.
        names: Its files that may be such tables. Their names, or their folders', tell the splits.
        choices: What the user has said of the tables.
        known_classes: Labels that are classes even if they look like missing values.
        is_needed: Whether nothing else can label the images, so that a table which lists none is an error.
    """
    finder = _finder(tree.root, choices, tree)
    files = [tree.root / name for name in names if "submission" not in name.lower()]  # a contest's blank form
    if any(_split_of_table(file, tree.root) == "train" for file in files):
        files = [file for file in files if _split_of_table(file, tree.root)]
    tables = _image_tables(files, finder, choices, is_needed)
    if tables and not is_needed:  # the other splits' tables are now needed too
        tables = _image_tables(files, finder, choices, is_needed=True)
    if not tables:
        return None

    by_split: dict[str | None, Table] = {}
    for table in tables:
        split = _split_of_table(table.file, tree.root)
        if split in by_split:
            raise ToughenError(
                f"{by_split[split].file} and {table.file} both list images; name one of them as the data."
            )
        by_split[split] = table
    labelled = by_split.get("train") or by_split.get(None)
    if labelled and "test" in by_split and is_unlabelled(by_split["test"], labelled, finder, choices):
        log.warning("%s has no labels, so it is not used.", by_split.pop("test").file)

    listed = []
    for split, table in by_split.items():
        listed += _list_images(table, split, finder, choices, known_classes)
    return _as_source(tree.root, finder, listed, choices, known_classes, (labelled or tables[0]).titles)


def _finder(root: Path, choices: TableChoices, tree: FileTree | None = None) -> ImageFinder:
    if choices.image_folder is None:
        return ImageFinder(root, tree)
    folder = (root / Path(choices.image_folder).expanduser()).resolve()
    if not folder.is_dir():
        raise ToughenError(f"{folder} is not a folder; give --image-folder in full, or from {root}.")
    return ImageFinder(folder)


def _split_of_table(file: Path, root: Path) -> str | None:
    return split_named(spaced_words(file.stem)) or split_of_folder(file.parent.relative_to(root).as_posix())


def _image_tables(
    files: Sequence[Path], finder: ImageFinder, choices: TableChoices, is_needed: bool
) -> list[Table]:
    """Return the tables that list images, and not those of class names or the like."""
    tables = []
    for file in files:
        # A split must not go missing, so whatever is wrong with its table has to show.
        is_split = split_named(spaced_words(file.stem)) or (
            file.stem == "metadata" and split_named(file.parent.name)
        )
        is_expected = is_needed and (is_split or len(files) == 1)
        try:
            table = read_table(file, finder.has)
            if is_expected or names_images(table, find_image_column(table, finder, choices), finder):
                tables.append(table)
        except NotAnImageTableError:
            if is_expected:
                raise
    return tables


def _list_images(
    table: Table,
    table_split: str | None,
    finder: ImageFinder,
    choices: TableChoices,
    known_classes: Collection[str],
) -> list[_Listed]:
    """Return a table's entries with their files. A `split` column overrides the `table_split` of its name."""
    if not table.rows:
        raise ToughenError(f"{table.file} lists no images; add a line for each.")
    image_column = find_image_column(table, finder, choices)
    split_column = find_column(table.titles, SPLIT_TITLES, table.file)
    labels = read_labels(table, image_column, choices, known_classes)

    entries: dict[str | None, list[Entry]] = defaultdict(list)
    for row, label in zip(table.rows, labels, strict=True):
        entry = Entry(table.where(row), row.cells[image_column].replace("\\", "/"), label)
        _check_entry(entry)
        entries[table_split if split_column is None else _stated_split(table, row, split_column)].append(entry)

    listed: list[_Listed] = []
    for split, of_split in entries.items():
        files = finder.find(of_split, split, table.file.parent)
        splits = _splits_by_folder(of_split, files) if split is None else repeat(split)
        listed += map(_Listed, of_split, files, splits, repeat(table.file))
    if split_column is None and {image.split for image in listed} == {"train"}:
        _warn_of_unused_splits(table, image_column, labels)
    return listed


def _warn_of_unused_splits(table: Table, image_column: int, labels: Sequence[str]) -> None:
    """Point to a column that tells splits by another title or by paths. Stored runs take such a table whole."""
    for column, title in enumerate(table.titles):
        cells = {row.cells[column] for row in table.rows}
        if column == image_column:
            cells = {cell.rpartition("/")[0] for cell in cells}
        if not all(split_of_folder(spaced_words(cell)) for cell in cells):
            continue
        splits = {split_of_folder(spaced_words(cell)) for cell in cells}
        if len(splits) > 1 and cells != set(labels):
            log.warning(
                "The column %s of %s seems to tell splits, but they are used only from a column called split.",
                title,
                table.file,
            )
            return


def _stated_split(table: Table, row: Row, column: int) -> str:
    split = split_named(row.cells[column])
    if split is None:
        raise ToughenError(f"{table.where(row)} has the split {row.cells[column]!r}; write train, val or test.")
    return split


def _splits_by_folder(entries: Sequence[Entry], files: Sequence[str]) -> list[str]:
    """Return the split of each image, for a table that names none: that of the folder in which it was found."""
    splits = []
    for entry, file in zip(entries, files, strict=True):
        folders_above_name = file.split("/")[: -1 - entry.name.count("/")]
        splits.append(split_of_folder("/".join(folders_above_name)))
    if None in splits or "train" not in splits:
        return ["train"] * len(files)
    return [str(split) for split in splits]


def _check_entry(entry: Entry) -> None:
    where, name, label = entry
    if not name or not label:
        raise ToughenError(f"{where} has no {'label' if name else 'file'}; fill it in or remove the line.")
    if "\n" in name or "\n" in label:
        raise ToughenError(f"{where} ends a cell of several lines; close the quotation mark before it.")


def _require_one_label_each(listed: Sequence[_Listed]) -> None:
    """Refuse a file that has two labels in one table, or that the ids of two tables have both led to."""
    first_mentions: dict[tuple[str, Path | None], Entry] = {}
    for entry, file, _, table in listed:
        first = first_mentions.setdefault((file, table if file == entry.name else None), entry)
        if first is not entry and class_key(first.label) != class_key(entry.label):
            first_place = first.where[0].lower() + first.where[1:].removesuffix(f" of {table}")
            raise ToughenError(
                f"{entry.where} labels {entry.name} as {entry.label!r}, but {first_place} as {first.label!r}; "
                "keep one label."
            )


def _as_source(
    path: Path,
    finder: ImageFinder,
    listed: Sequence[_Listed],
    choices: TableChoices,
    known_classes: Collection[str],
    titles: Sequence[str],
) -> DataSource:
    """Return the listed images by split. Classes that each have a column keep the order of those `titles`."""
    _require_one_label_each(listed)
    by_split: dict[str, list[_Listed]] = defaultdict(list)
    classes = set(known_classes)
    for image in listed:
        by_split[image.split].append(image)
        if f"/{image.entry.label}/" in f"/{image.file}":  # it has a folder of its own
            classes.add(image.entry.label)

    splits = {}
    for split, images in by_split.items():
        store = FileStore(f"{path}{choices.suffix}:{split}", finder.root, [image.file for image in images])
        splits[split] = LabelledImages(store, [image.entry.label for image in images])

    def locate(split: str, row: int) -> str:
        return by_split[split][row].entry.where

    labels = {image.entry.label for image in listed}
    class_names = sorted(labels, key=titles.index) if labels <= set(titles) else []
    return DataSource.from_splits(path, with_checked_labels(splits, classes, locate), class_names)
