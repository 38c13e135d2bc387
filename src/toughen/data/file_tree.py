"""List everything under a folder."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from toughen.data.image_file import IMAGE_SUFFIXES
from toughen.utils.errors import ToughenError

_SYSTEM_FILES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}


@dataclass
class FileTree:
    """Everything under a folder that is not hidden, as sorted relative paths with forward slashes."""

    root: Path
    images: list[str] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)

    @classmethod
    def scan(cls, root: Path) -> FileTree:
        """Return the tree under `root`, following links."""
        tree = cls(root)
        try:
            tree._scan_folder(prefix="", ancestors=())
        except OSError as error:
            raise ToughenError(
                f"{error.filename} cannot be read ({error.strerror}); repair or remove it."
            ) from None
        return tree

    def under(self, folder: str) -> FileTree:
        """Return the part of the tree that is in one of its folders."""
        prefix = f"{folder}/"

        def inside(names: list[str]) -> list[str]:
            return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

        return FileTree(self.root / folder, inside(self.images), inside(self.other_files), inside(self.folders))

    def _scan_folder(self, prefix: str, ancestors: tuple[str, ...]) -> None:
        real_path = os.path.realpath(self.root / prefix)
        if real_path in ancestors:  # a link that leads back up
            return
        with os.scandir(real_path) as entries:
            children = sorted((entry.name, entry.is_dir()) for entry in entries if not _is_hidden(entry.name))
        if prefix:
            self.folders.append(prefix.removesuffix("/"))
        for name, is_folder in children:
            if is_folder:
                self._scan_folder(f"{prefix}{name}/", (*ancestors, real_path))
            elif has_image_suffix(name):
                self.images.append(prefix + name)
            else:
                self.other_files.append(prefix + name)


def has_image_suffix(name: str) -> bool:
    """Return whether a file's name is that of an image."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILES
