"""Adversarial images as PNG files that are still adversarial when they are read back."""

import re
from dataclasses import replace
from pathlib import Path, PurePosixPath

import torch
from PIL import Image
from torch import Tensor

from toughen.attacks import AttackState, parse_attack
from toughen.data import EMPTY_OUTPUT_MARKER, TestImages
from toughen.evaluation.block_attack import wrong_answers
from toughen.evaluation.verdicts import output_name
from toughen.utils.atomic_io import storing
from toughen.utils.errors import ToughenError

_MOST_BYTES_OF_A_WORD = 64  # three fit into the 255 of a file's name


class ImageWriter:
    """Writes into a folder that is empty, unless the evaluation that filled it `resumes`."""

    def __init__(self, folder: Path, test: TestImages, resumes: bool) -> None:
        self._folder = folder
        self._sources = test.sources
        self._class_names = test.images.class_names
        channels = test.images.shape[0]
        if channels not in (1, 3):
            raise ToughenError(f"A PNG file cannot hold {channels} channels; use toughen.attack to get the images.")
        self._marker = folder / EMPTY_OUTPUT_MARKER
        holds_files = any(path != self._marker for path in folder.glob("*"))
        if folder.is_file() or (holds_files and not resumes):
            raise ToughenError(f"{folder} already holds files; choose a new folder for --save.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not holds_files:  # the images' names will show whose folder it is, if any image is broken
                self._marker.touch()
        except OSError as error:
            raise ToughenError(f"Cannot write to {folder} ({error.strerror}); choose another --save.") from None

    def write(self, state: AttackState, wanted: Tensor, labels: Tensor, first_number: int, may_retry: bool) -> int:
        """Save the adversarial images that are marked as `wanted`, and return how many of them were lost.

        Rounding to 8 bits can undo an attack. With `may_retry`, it is then repeated on 8-bit images.
        """
        index = wanted.nonzero()[:, 0]
        if len(index) == 0:
            return 0
        rounded = replace(state, eight_bit=True, stop_early=True)
        rounded.broken |= ~wanted
        rounded.judge(index, state.found[index])
        if may_retry:
            parse_attack("apgd-ce" if state.targeted and state.threat.is_norm else "cascade")(rounded)
        saved = index[rounded.broken[index]]
        images = (255 * rounded.found[saved]).round().to("cpu", torch.uint8).permute(0, 2, 3, 1).squeeze(3)
        answers = wrong_answers(rounded, saved, labels)
        for image, position, answer in zip(images, saved.tolist(), answers, strict=True):
            name = self._file_name(first_number + position, int(labels[position]), answer)
            with storing(self._folder / name, sync=False) as partial:
                Image.fromarray(image.numpy()).save(partial, "PNG")
        if len(saved) > 0:
            self._marker.unlink(missing_ok=True)
        return len(index) - len(saved)

    def _file_name(self, position: int, label: int, answer: int) -> str:
        """Return a name such as 00003-IMG_12-label-bee-seen-as-ant.png, which the position makes unique."""
        source = _as_word(PurePosixPath(self._sources[position]).stem)
        right, wrong = (_as_word(output_name(self._class_names, output)) for output in (label, answer))
        return f"{position:05}-{source}-label-{right}-seen-as-{wrong}.png"


def _as_word(text: str) -> str:
    """Return the text's letters and digits, short enough to be part of a file's name on any system."""
    word = re.sub(r"\W+", "_", text)
    return word.encode()[:_MOST_BYTES_OF_A_WORD].decode(errors="ignore")
