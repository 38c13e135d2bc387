"""A folder for each class, with or without folders for the splits."""

import logging
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from toughen.data.decode import SUFFIXES
from toughen.data.index import DataSource, LabelledImages, split_named
from toughen.data.store import FileStore
from toughen.utils.errors import ToughenError

log = logging.getLogger("toughen")

_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


@dataclass
class Tree:
    """Everything under a folder that is not hidden, as sorted relative paths with forward slashes."""

    root: Path
    images: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, root: Path) -> Tree:
        tree = cls(root)
        try:
            tree._walk("", ())
        except OSError as error:
            raise ToughenError(
                f"{error.filename} cannot be read ({error.strerror}); repair or remove it."
            ) from None
        return tree

    def _walk(self, prefix: str, above: tuple[str, ...]) -> None:
        if (here := os.path.realpath(self.root / prefix)) in above:  # a link that leads back up
            return
        with os.scandir(here) as entries:
            found = sorted((entry.name, entry.is_dir()) for entry in entries if not is_hidden(entry.name))
        self.folders += [prefix[:-1]] * bool(prefix)
        for name, is_folder in found:
            if is_folder:
                self._walk(f"{prefix}{name}/", (*above, here))
            else:
                (self.images if name.lower().endswith(SUFFIXES) else self.others).append(prefix + name)


def _split_folders(root: Path, names: set[str]) -> dict[str, str]:
    """The split of each folder that names one."""
    folders: dict[str, str] = {}
    for name in sorted(names):
        if split := split_named(name):
            if twin := next((other for other in folders if folders[other] == split), None):
                raise ToughenError(f"{root} has both {twin} and {name} as its {split} split; keep one of them.")
            folders[name] = split
    return folders


def _layout(tree: Tree) -> tuple[dict[str, str], int | None]:
    """The folders of the splits, and their depth: SPLIT/CLASS/ is 0, and CLASS/SPLIT/ is 1."""
    nested = {tuple(parts[:2]) for name in tree.images if len(parts := name.split("/", 2)) == 3}
    filled = {parts[0] for name in tree.images if len(parts := name.split("/", 2)) == 2}
    tops = {top for top, _ in nested}
    if splits := _split_folders(tree.root, tops):
        unlabelled = {name for name in filled if split_named(name) not in (None, "train")}
        if len(splits) == 1 and (beside := sorted((tops | filled) - splits.keys() - unlabelled)):
            raise ToughenError(
                f"In {tree.root}, {next(iter(splits))} may be a split or a class beside {beside[0]}; "
                "name it as the data if it is a split, or rename it if it is a class."
            )
        return splits, 0
    if nested and not filled and all(split_named(second) for _, second in nested):
        return _split_folders(tree.root, {second for _, second in nested}), 1
    if filled and {"train"} < {split_named(name) for name in filled} <= {"train", "val", "test"}:
        raise ToughenError(
            f"The images in {tree.root / min(filled)} have no class; give each class a folder there, "
            "or list them in a CSV file."
        )
    return {}, None


def read_folders(tree: Tree) -> DataSource:
    splits, depth = _layout(tree)

    def placed(folders: list[str]) -> tuple[str, str] | None:
        """The split and class of what is in these folders."""
        if depth is None:
            return ("train", folders[0]) if folders else None
        return (splits[folders[depth]], folders[1 - depth]) if folders[1:] and folders[depth] in splits else None

    names: dict[str, list[str]] = defaultdict(list)
    labels: dict[str, list[str]] = defaultdict(list)
    classes: dict[tuple[str, str], str] = {}  # so that the labels share their strings
    skipped = []
    for name in tree.images:
        if place := placed(name.split("/")[:-1]):
            names[place[0]].append(name)
            labels[place[0]].append(classes.setdefault(place, place[1]))
        else:
            skipped.append(name)
    if not names:
        problem = "has images but no class folders" if tree.images else "holds no images"
        raise ToughenError(f"{tree.root} {problem}; give each class a folder of images there, or name a CSV file.")
    runs = {name.split("/")[0] for name in tree.others if name.endswith("/run.json")}  # --out inside the data
    for folder in tree.folders:
        place = placed(folder.split("/"))
        if place and place[0] == "train" and place not in classes and place[1] not in runs:
            raise ToughenError(f"The class folder {tree.root / folder} has no images; add some, or remove it.")
    strays = [name for name in tree.others if placed(name.split("/")[:-1]) in classes]
    for files, reason in ((skipped, "outside the class folders"), (strays, "not named as images")):
        if files:
            log.warning("Skipped %d of the files as %s, such as %s.", len(files), reason, tree.root / files[0])
    parts = {it: LabelledImages(FileStore(f"{tree.root}:{it}", tree.root, names[it]), labels[it]) for it in names}
    return DataSource.from_splits(tree.root, parts)
