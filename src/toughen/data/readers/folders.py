"""Read a folder for each class, with or without folders for the splits."""

import logging
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from toughen.data.file_tree import FileTree
from toughen.data.index import DataSource, LabelledImages, split_named
from toughen.data.store import FileStore
from toughen.utils.errors import ToughenError

log = logging.getLogger("toughen")


class _ClassFolder(NamedTuple):
    split: str
    label: str


class _Layout(NamedTuple):
    """CLASS/ if there are no `splits`, and otherwise SPLIT/CLASS/ or CLASS/SPLIT/."""

    splits: dict[str, str]  # by the names of their folders
    class_first: bool = False

    def locate(self, folder: str) -> _ClassFolder | None:
        """Return the split and class of what is in `folder`, or None if it lies outside the class folders."""
        outer, _, below = folder.partition("/")
        if not self.splits:
            return _ClassFolder("train", outer) if outer else None
        inner = below.partition("/")[0]
        label, split_folder = (outer, inner) if self.class_first else (inner, outer)
        if inner and split_folder in self.splits:
            return _ClassFolder(self.splits[split_folder], label)
        return None


def read_folders(tree: FileTree) -> DataSource:
    """Return the images of `tree`, labelled by their folders' names."""
    layout = _detect_layout(tree)
    image_folders = {folder: layout.locate(folder) for folder in set(map(_parent, tree.images))}
    names: dict[str, list[str]] = defaultdict(list)
    labels: dict[str, list[str]] = defaultdict(list)
    outside = []
    for name in tree.images:
        class_folder = image_folders[_parent(name)]
        if class_folder is None:
            outside.append(name)
            continue
        names[class_folder.split].append(name)
        labels[class_folder.split].append(class_folder.label)
    if not names:
        problem = "has images but no class folders" if tree.images else "holds no images"
        raise ToughenError(f"{tree.root} {problem}; give each class a folder of images there, or name a CSV file.")

    class_folders = {folder for folder in image_folders.values() if folder is not None}
    _require_no_empty_class(tree, layout, class_folders)
    not_images = [name for name in tree.other_files if layout.locate(_parent(name)) in class_folders]
    _warn_of_skipped(tree.root, outside, "outside the class folders")
    _warn_of_skipped(tree.root, not_images, "not named as images")

    splits = {}
    for split in names:
        store = FileStore(f"{tree.root}:{split}", tree.root, names[split])
        splits[split] = LabelledImages(store, labels[split])
    return DataSource.from_splits(tree.root, splits)


def _parent(name: str) -> str:
    return name.rpartition("/")[0]


def _detect_layout(tree: FileTree) -> _Layout:
    """Return the layout of the folders, or raise if it is ambiguous."""
    flat = set()  # top-level folders that hold images directly
    outer = set()  # top-level folders whose subfolders hold images
    inner = set()  # those subfolders
    for folder in set(map(_parent, tree.images)) - {""}:
        top, *below = folder.split("/")
        if below:
            outer.add(top)
            inner.add(below[0])
        else:
            flat.add(top)

    splits = _splits_by_folder(tree.root, outer)
    if splits:
        unlabelled = {name for name in flat if split_named(name) in ("val", "test")}
        siblings = (outer | flat) - splits.keys() - unlabelled
        if len(splits) == 1 and siblings:
            raise ToughenError(
                f"In {tree.root}, {next(iter(splits))} may be a split or a class beside {min(siblings)}; "
                "name it as the data if it is a split, or rename it if it is a class."
            )
        return _Layout(splits)
    if inner and not flat and all(split_named(name) for name in inner):
        return _Layout(_splits_by_folder(tree.root, inner), class_first=True)

    flat_splits = {split_named(name) for name in flat}
    if "train" in flat_splits and len(flat_splits) > 1 and None not in flat_splits:
        raise ToughenError(
            f"The images in {tree.root / min(flat)} have no class; give each class a folder there, "
            "or list them in a CSV file."
        )
    return _Layout({})


def _splits_by_folder(root: Path, names: set[str]) -> dict[str, str]:
    """Return the split of each folder that is named after one."""
    folder_by_split: dict[str, str] = {}
    for name in sorted(names):
        split = split_named(name)
        if split is None:
            continue
        if split in folder_by_split:
            raise ToughenError(
                f"{root} has both {folder_by_split[split]} and {name} as its {split} split; keep one of them."
            )
        folder_by_split[split] = name
    return {name: split for split, name in folder_by_split.items()}


def _require_no_empty_class(tree: FileTree, layout: _Layout, with_images: set[_ClassFolder]) -> None:
    # A run's folder may lie inside the data.
    runs = {name.split("/")[0] for name in tree.other_files if name.endswith("/run.json")}
    for folder in tree.folders:
        class_folder = layout.locate(folder)
        if class_folder is None or class_folder in with_images:
            continue
        if class_folder.split == "train" and class_folder.label not in runs:
            raise ToughenError(f"The class folder {tree.root / folder} has no images; add some, or remove it.")


def _warn_of_skipped(root: Path, files: list[str], reason: str) -> None:
    if files:
        log.warning("Skipped %d of the files as %s, such as %s.", len(files), reason, root / files[0])
