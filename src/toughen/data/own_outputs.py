"""Recognise what toughen itself has written inside a folder of data."""

import logging
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from toughen.data.cache import cache_root
from toughen.data.file_tree import FileTree

log = logging.getLogger("toughen")

EMPTY_OUTPUT_MARKER = ".toughen-output"  # in a folder that has no files yet by which to recognise it
_SAVED_IMAGE = re.compile(r"\d{5,}-([^-]*-label-[^-]*-seen-as-[^-]*|label-\d+)\.png")  # the second is from 0.1
_FIRST_FILES = {EMPTY_OUTPUT_MARKER, ".lock", "run.json.partial"}


def without_own_outputs(tree: FileTree, known_classes: Collection[str] = ()) -> FileTree:
    """Return the tree without runs, studies, the cache and the folders that `evaluate --save` has filled.

    Args:
        tree: All that is in the data's folder.
        known_classes: The classes of a stored run. A folder that it was trained on stays.
    """
    image_counts = Counter(name.rpartition("/")[0] for name in tree.images)
    holding_images = {parent for folder in image_counts for parent in _with_parents(folder)}
    outputs = _saved_image_folders(tree, image_counts) | _run_and_study_folders(tree)
    for folder in set(tree.folders) - holding_images:
        if _is_cache_or_just_begun(tree.root / folder):
            outputs.add(folder)
    outputs = {folder for folder in outputs if not _is_known_class(folder, known_classes, holding_images, tree)}
    if not outputs:
        return tree

    prefixes = tuple(f"{folder}/" for folder in outputs)
    images = [name for name in tree.images if not name.startswith(prefixes)]
    if len(images) < len(tree.images):
        example = min(outputs & holding_images)
        log.warning(
            "Skipped %d images that toughen wrote, as in %s.", len(tree.images) - len(images), tree.root / example
        )

    # A folder such as runs/, which only gathers outputs, is no class either.
    with_images = {
        parent for folder in {name.rpartition("/")[0] for name in images} for parent in _with_parents(folder)
    }
    gathering = {parent for folder in outputs for parent in _with_parents(folder)} - with_images
    folders = [name for name in tree.folders if name not in gathering and not name.startswith(prefixes)]
    other_files = [name for name in tree.other_files if not name.startswith(prefixes)]
    return FileTree(tree.root, images, other_files, folders)


def _with_parents(folder: str) -> list[str]:
    parts = folder.split("/")
    return ["/".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _is_known_class(folder: str, known_classes: Collection[str], holding_images: set[str], tree: FileTree) -> bool:
    """Return whether a run took this output for one of its classes, as toughen 0.1 did."""
    for parent in _with_parents(folder):
        if parent.rpartition("/")[2] in known_classes:
            beneath = [name for name in tree.images if name.startswith(f"{parent}/")]
            return parent in holding_images and all(name.startswith(f"{folder}/") for name in beneath)
    return False


def _saved_image_folders(tree: FileTree, image_counts: Counter[str]) -> set[str]:
    """Return the folders of saved adversarial images, unless the user has sorted those into classes."""
    saved_counts: Counter[str] = Counter()
    for name in tree.images:
        folder, _, file = name.rpartition("/")
        if folder and _SAVED_IMAGE.fullmatch(file):
            saved_counts[folder] += 1
    saved = {folder for folder, count in saved_counts.items() if 2 * count > image_counts[folder]}
    other_names = {folder.rpartition("/")[2] for folder in image_counts.keys() - saved}
    if not other_names:
        return set()
    return {folder for folder in saved if folder.rpartition("/")[2] not in other_names}


def _run_and_study_folders(tree: FileTree) -> set[str]:
    """Return the folders of runs and studies. Other programs write files called run.json and study.json too."""
    folders = set()
    for name in tree.other_files:
        folder, _, file = name.rpartition("/")
        path = tree.root / folder
        if folder and file == "study.json" and ((path / "runs").is_dir() or (path / ".lock").exists()):
            folders.add(folder)
        if folder and file == "run.json":
            with suppress(OSError):
                if b'"data_fingerprint"' in (path / file).read_bytes():
                    folders.add(folder)
    return folders


def _is_cache_or_just_begun(folder: Path) -> bool:
    if folder.resolve() == cache_root().resolve() or any(folder.glob("decoded/*/pixels")):
        return True
    return any((folder / name).exists() for name in _FIRST_FILES)
