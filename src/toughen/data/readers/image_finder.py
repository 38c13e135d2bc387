"""Find the files that a table names by a path, a bare file name or an id."""

import os
import re
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from toughen.data.file_tree import FileTree, has_image_suffix
from toughen.data.imageset import class_key
from toughen.data.index import split_named
from toughen.data.own_outputs import without_own_outputs
from toughen.utils.errors import ToughenError

_NUMBER = re.compile(r"(\d+)(?:\.0)?")  # a spreadsheet drops leading zeros, and pandas may add ".0"


class Entry(NamedTuple):
    """One row of a table."""

    where: str  # such as "Line 2 of labels.csv"
    name: str  # of its image, with forward slashes
    label: str


class _Match(NamedTuple):
    folder: str  # the one from which the entry's name leads to the file
    file: str  # from the finder's root


class ImageFinder:
    """The images in and below one folder. That is listed only if a name is not a path from it."""

    def __init__(self, root: Path, tree: FileTree | None = None) -> None:
        self.root = root
        self._tree = tree

    def has(self, name: str) -> bool:
        """Return whether `name` fits any image."""
        return self._is_path(name) or bool(self._matches(name))

    def find(self, entries: Sequence[Entry], split: str | None, table_folder: Path) -> list[str]:
        """Return each entry's file, as a path from the root or in full.

        Args:
            entries: The rows of one split of one table.
            split: That split, if the table says which it is.
            table_folder: Where the table lies.
        """
        prefixes = [""]
        if self.root in table_folder.parents:
            prefixes.insert(0, f"{table_folder.relative_to(self.root).as_posix()}/")
        for prefix in prefixes:
            paths = [os.path.join(prefix, entry.name) for entry in entries]
            are_files = [self._is_path(path) for path in paths]
            if all(are_files):
                return paths
            if 2 * sum(are_files) > len(entries):  # a namesake elsewhere must not stand in for a missing file
                raise self._missing_error(entries[are_files.index(False)])
        return self._search(entries, split)

    def _search(self, entries: Sequence[Entry], split: str | None) -> list[str]:
        matches = [_in_class_folder(self._matches(entry.name), entry.label) for entry in entries]
        counts = Counter(folder for found in matches for folder in {match.folder for match in found})
        folders = _folders_of_split(set(counts), split)
        if any(len({match.folder for match in found} & folders) > 1 for found in matches):
            folders = _without_partial_folders(folders, counts, len(entries))

        files = []
        for entry, found in zip(entries, matches, strict=True):
            found = [match for match in found if match.folder in folders]
            if not found:
                raise self._missing_error(entry)
            if len(found) > 1:
                raise _unclear_error(entry, found[0], found[1])
            files.append(found[0].file)
        return files

    def _is_path(self, name: str) -> bool:
        return os.path.isfile(os.path.join(self.root, name))

    @cached_property
    def _files_by_key(self) -> dict[tuple[str, str], list[str]]:
        """Each file under the key of its bare name, and under that of its name and folder."""
        tree = self._tree or without_own_outputs(FileTree.scan(self.root))
        files = defaultdict(list)
        for file in tree.images:
            for key in {_key(file), _key(os.path.basename(file))}:
                files[key].append(file)
        return files

    def _matches(self, name: str) -> list[_Match]:
        """Return the files whose paths end in `name`: as it is spelled if any do, or else nearly so."""
        # The path may start above the root, as it did on the publisher's machine.
        name = f"/{name}".rpartition(f"/{self.root.name}/")[2].removeprefix("/").removeprefix("./")
        depth = name.count("/") + 1
        exact = []
        near = []
        for file in self._files_by_key.get(_key(name), ()):
            parts = file.split("/")
            match = _Match("/".join(parts[:-depth]), file)
            ending = "/".join(parts[-depth:])
            if name in (ending, os.path.splitext(ending)[0]):
                exact.append(match)
            elif _folded(os.path.dirname(ending)) == _folded(os.path.dirname(name)):
                near.append(match)
        return exact or near

    def _missing_error(self, entry: Entry) -> ToughenError:
        return ToughenError(
            f"{entry.where} names {entry.name}, which is not a file; put the image in or below {self.root}, "
            "give its full path, or name the images' folder with --image-folder."
        )


def split_of_folder(folder: str) -> str | None:
    """Return the split that the innermost part of a path is named after, if any is."""
    return next(filter(None, map(split_named, reversed(folder.split("/")))), None)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _key(name: str) -> tuple[str, str]:
    """Return a name's innermost folder and its stem, without letter case and leading zeros."""
    folder, _, stem = name.rpartition("/")
    if has_image_suffix(stem):
        stem = os.path.splitext(stem)[0]
    number = _NUMBER.fullmatch(stem)
    if number:
        stem = number[1].lstrip("0") or "0"
    return _folded(os.path.basename(folder)), _folded(stem)


def _in_class_folder(matches: list[_Match], label: str) -> list[_Match]:
    """Return the matches in a folder that is named after the label, if there are some, or else all."""
    if len(matches) < 2:
        return matches
    in_class = [match for match in matches if class_key(os.path.basename(match.folder)) == class_key(label)]
    return in_class or matches


def _folders_of_split(folders: set[str], split: str | None) -> set[str]:
    """Return the folders that are named after the split, if there are some. Ids often start anew in each."""
    if split is None:
        return folders
    own = {folder for folder in folders if split_of_folder(folder) == split}
    return own or folders


def _without_partial_folders(folders: set[str], counts: Counter[str], total: int) -> set[str]:
    """Return the one folder that has all of a table's images, unless another may just lack a few."""
    complete = {folder for folder in folders if counts[folder] == total}
    if len(complete) != 1:
        return folders
    is_training_folder = split_of_folder(min(complete)) == "train"
    for other in folders - complete:
        is_other_split = is_training_folder and split_of_folder(other) in ("val", "test")
        if not is_other_split and 2 * counts[other] > total:
            return folders
    return complete


def _unclear_error(entry: Entry, first: _Match, second: _Match) -> ToughenError:
    if first.folder == second.folder:
        fix = "write its whole name, or remove one"
    else:
        fix = f"pick the folder, as in --image-folder {shlex.quote(first.folder or second.folder)}"
    return ToughenError(f"{entry.where} names {entry.name}, which may be {first.file} or {second.file}; {fix}.")
