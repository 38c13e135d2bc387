"""Read a folder for each class, with or without folders for the splits."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from toughen.data.class_names import names_a_class
from toughen.data.file_tree import FileTree
from toughen.data.imageset import class_key
from toughen.data.index import DataSource, LabelledImages, split_named
from toughen.data.readers.table_files import TABLE_SUFFIXES
from toughen.data.store import FileStore
from toughen.utils.errors import ToughenError

log = logging.getLogger("toughen")

# Beside "train" or "test", these words still name a split. Others may name a thing, as in "test tube".
_WORDS_FOR_DATA = {
    *("data", "dataset", "set", "split", "part", "fold", "folder", "dir", "files", "samples"),
    *("image", "images", "img", "imgs", "photos", "pictures", "labelled", "labeled", "unlabelled", "unlabeled"),
    *("public", "private", "final", "full", "small", "new", "old", "clean", "raw", "v"),
}
_STORES_IMAGES = re.compile(
    r"images?|imgs?|photos|pictures|jpe?g|png|data|(?:part|batch|shard)[\W_]*\d+", re.IGNORECASE
)
_BESIDE_IMAGES = re.compile(r"^(?:masks|annotations|segmentations|thumbnails)$", re.IGNORECASE)


class _ClassFolder(NamedTuple):
    split: str
    label: str


class _Layout(NamedTuple):
    """CLASS/ if there are no `splits`, and otherwise SPLIT/CLASS/ or CLASS/SPLIT/."""

    splits: dict[str, str]  # by the names of their folders
    class_first: bool = False
    extra_levels: Collection[str] = ()  # such as seg_train/seg_train, which counts as seg_train

    def locate(self, folder: str) -> _ClassFolder | None:
        """Return the split and class of what is in `folder`, or None if it lies outside the class folders."""
        folder = _without_extra_level(folder, self.extra_levels)
        outer, _, below = folder.partition("/")
        if not self.splits:
            return _ClassFolder("train", outer) if outer else None
        inner = below.partition("/")[0]
        label, split_folder = (outer, inner) if self.class_first else (inner, outer)
        if inner and split_folder in self.splits:
            return _ClassFolder(self.splits[split_folder], label)
        return None


def read_folders(tree: FileTree, known_classes: Collection[str] = ()) -> DataSource:
    """Return the images of `tree`, labelled by their folders' names. A run's `known_classes` settle the layout."""
    layout = _detect_layout(tree, known_classes)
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


def has_class_folders(tree: FileTree) -> bool:
    """Return whether the images lie in several folders, with at least two names that are not those of splits."""
    folders = _image_folders(tree)
    folder_names = {name for folder in folders for name in folder.split("/")}
    return len(folders) >= 2 and sum(split_named(name) is None for name in folder_names) >= 2


def only_stores_images(tree: FileTree, known_classes: Collection[str]) -> bool:
    """Return whether the outer folders have names such as images, masks or part_1, which tell of no class."""
    outer = {next(filterfalse(split_named, folder.split("/")), "") for folder in _image_folders(tree)} - {""}
    outer = {name for name in outer if not _BESIDE_IMAGES.search(name)}
    if any(name in known_classes or not _STORES_IMAGES.search(name) for name in outer):
        return False
    return len(set(map(_other_words, outer))) == 1


def extra_level(tree: FileTree, known_classes: Collection[str]) -> str | None:
    """Return the one folder that holds all of the data, as after unpacking an archive, if that is not a class."""
    files = [name for name in tree.images if "/" in name] or [name for name in tree.other_files if "/" in name]
    outer = {name.partition("/")[0] for name in files}
    if len(outer) != 1:
        return None
    folder = outer.pop()
    inner = tree.under(folder)
    if split_named(folder):  # such as train_data, around train and test
        inner_splits = {split_named(name) for name in inner.folders if "/" not in name}
        return folder if "train" in inner_splits and inner_splits & {"val", "test"} else None
    if names_a_class(folder, known_classes):
        return None
    loose_images = sum("/" not in name for name in inner.images)
    has_table = any(name.lower().endswith(TABLE_SUFFIXES) for name in inner.other_files if "/" not in name)
    return folder if 2 * loose_images <= len(inner.images) or has_table else None


def _image_folders(tree: FileTree) -> set[str]:
    return set(map(_parent, tree.images)) - {""}


def _top_levels(folders: Iterable[str]) -> tuple[set[str], dict[str, set[str]]]:
    """Return the top-level folders that hold images directly, and the subfolders with images that each has."""
    flat = set()
    subfolders: dict[str, set[str]] = defaultdict(set)
    for folder in folders:
        top, *below = folder.split("/")
        if below:
            subfolders[top].add(below[0])
        else:
            flat.add(top)
    return flat, subfolders


def _extra_levels_in_splits(folders: set[str], known_classes: Collection[str]) -> set[str]:
    """Return the folders that stand alone between a split and its classes, as each split's own archive leaves."""
    flat, subfolders = _top_levels(folders)
    classes = {class_key(name) for names in subfolders.values() if len(names) > 1 for name in names}
    levels = set()
    for top, names in subfolders.items():
        name = min(names)
        if top in flat or len(names) > 1 or not split_named(top):
            continue
        if class_key(name) in classes or names_a_class(name, known_classes):
            continue
        if (
            f"{top}/{name}" not in folders
            or split_named(name) == split_named(top)
            or _STORES_IMAGES.fullmatch(name)
        ):
            levels.add(f"{top}/{name}")
    return levels


def _without_extra_level(folder: str, extra_levels: Collection[str]) -> str:
    parts = folder.split("/")
    if "/".join(parts[:2]) in extra_levels:
        del parts[1]
    return "/".join(parts)


def _detect_layout(tree: FileTree, known_classes: Collection[str]) -> _Layout:
    """Return the layout of the folders, or raise if it is ambiguous."""
    folders = _image_folders(tree)
    extra_levels = _extra_levels_in_splits(folders, known_classes)
    flat, subfolders = _top_levels(_without_extra_level(folder, extra_levels) for folder in folders)

    if any(split_named(name) for name in subfolders):
        layout = _layout_with_split_names(tree.root, flat, subfolders, known_classes)
        return layout._replace(extra_levels=extra_levels)
    inner = set().union(*subfolders.values())
    if inner and not flat and all(split_named(name) for name in inner):
        return _Layout(_splits_by_folder(tree.root, inner), class_first=True)

    flat_splits = {split_named(name) for name in flat}
    if "train" in flat_splits and len(flat_splits) > 1 and None not in flat_splits and _are_named_alike(flat):
        raise ToughenError(
            f"The images in {tree.root / min(flat)} have no class; give each class a folder there, "
            "or list them in a CSV file."
        )
    if "test" in flat_splits and _are_named_alike([name for name in flat if split_named(name)]):
        _require_no_set_inside(tree.root, folders)
    return _Layout({})


def _require_no_set_inside(root: Path, folders: Iterable[str]) -> None:
    """Refuse a whole set beside a folder of unlabelled test images, as the two would be taken for classes."""
    for folder in sorted(folders):
        parts = folder.split("/")
        for depth in range(1, len(parts) - 1):
            if split_named(parts[depth]) == "train" and _are_named_alike([parts[depth]]):
                raise ToughenError(
                    f"{root} has test images without classes beside a set with splits of its own; name "
                    f"{root.joinpath(*parts[:depth])} as the data."
                )


def _layout_with_split_names(
    root: Path, flat: set[str], subfolders: Mapping[str, set[str]], known_classes: Collection[str]
) -> _Layout:
    """Return whether top-level folders that are named like splits are splits, or classes with subfolders."""
    top_level = flat | subfolders.keys()
    named = {name for name in subfolders if split_named(name)}
    unlabelled = {name for name in flat if split_named(name) in ("val", "test")}
    siblings = top_level - named - unlabelled
    has_known_classes = any(subfolders[name] == set(known_classes) for name in named)
    are_plain = has_known_classes or _are_named_alike(named | unlabelled)

    # Splits have the same classes, so folders with odd names and no subfolder in common are not splits.
    all_subfolders = [name.casefold() for names in subfolders.values() for name in names]
    share_subfolders = len(set(all_subfolders)) < len(all_subfolders)
    if not are_plain and not share_subfolders and (siblings or len(named) > 1):
        return _Layout({})

    splits = _splits_by_folder(root, named)
    if siblings and (len(splits) == 1 or not are_plain):
        doubtful = max(sorted(named), key=lambda name: len(_other_words(name)))
        raise ToughenError(
            f"In {root}, {doubtful} may be a split or a class beside {min(siblings)}; keep only train, val and "
            "test folders there if it is a split, or rename it if it is a class."
        )
    return _Layout(splits)


def _other_words(name: str) -> tuple[str, ...]:
    """Return the words of a name that tell neither of a split nor of data."""
    words = re.findall("[a-z]+", name.lower())
    return tuple(word for word in words if split_named(word) is None and word not in _WORDS_FOR_DATA)


def _are_named_alike(names: Collection[str]) -> bool:
    """Return whether the names are those of splits, as seg_train and seg_test are, but not train and test tube."""
    other_words = {_other_words(name) for name in names}
    return other_words == {()} or (len(names) > 1 and len(other_words) == 1)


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
    for folder in tree.folders:
        class_folder = layout.locate(folder)
        if class_folder is None or class_folder in with_images:
            continue
        if class_folder.split == "train":
            raise ToughenError(f"The class folder {tree.root / folder} has no images; add some, or remove it.")


def _warn_of_skipped(root: Path, files: list[str], reason: str) -> None:
    if files:
        log.warning("Skipped %d of the files as %s, such as %s.", len(files), reason, root / files[0])
