"""Adversarial images as PNG files that are still adversarial when they are read back."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from toughen.attacks import AttackState, parse_attack
from toughen.utils.errors import ToughenError


class Gallery:
    def __init__(self, folder: str | PathLike[str], channels: int, resumes: bool) -> None:
        self.folder = Path(folder).expanduser()
        if channels not in (1, 3):
            raise ToughenError(f"A PNG file cannot hold {channels} channels; use toughen.attack to get the images.")
        if self.folder.is_file() or (self.folder.exists() and not resumes and any(self.folder.iterdir())):
            raise ToughenError(f"{folder} already holds files; choose a new folder for --save.")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ToughenError(f"Cannot write to {folder} ({error.strerror}); choose another --save.") from None

    def add(self, search: AttackState, new: Tensor, labels: Tensor, first_number: int, may_retry: bool) -> int:
        """Save the images marked `new`. Rounding can undo an attack, which is then repeated on 8-bit images.

        Returns how many are lost all the same.
        """
        if len(index := new.nonzero()[:, 0]) == 0:
            return 0
        rounded = replace(search, eight_bit=True, stop_early=True)
        rounded.broken |= ~new
        rounded.judge(index, search.found[index])
        if may_retry:
            parse_attack("apgd-ce" if search.targeted else "cascade")(rounded)
        kept = index[rounded.broken[index]]
        images = (255 * rounded.found[kept]).round().to("cpu", torch.uint8).permute(0, 2, 3, 1).squeeze(3)
        for image, position in zip(images, kept.tolist(), strict=True):
            name = f"{first_number + position:05}-label-{int(labels[position])}.png"
            Image.fromarray(image.numpy()).save(self.folder / name)
        return len(index) - len(kept)
