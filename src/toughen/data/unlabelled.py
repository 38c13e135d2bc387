"""Image files without labels, read once and so not cached."""

from collections.abc import Iterator, Sequence
from itertools import islice
from math import prod
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from toughen.data.decode import ImageFormat, decode, in_parallel, quietly
from toughen.data.imageset import to_pixels
from toughen.data.readers.folders import Tree
from toughen.utils.errors import ToughenError

_BATCH_VALUES = 64 * 3 * 128 * 128


def image_files(paths: Sequence[str | PathLike[str]]) -> list[str]:
    """The files themselves, and the images anywhere under the folders."""
    files: list[str] = []
    for path in (Path(it).expanduser() for it in paths):
        if not path.exists():
            raise ToughenError(f"{path} does not exist; give image files, or folders of them.")
        if not (found := [path / name for name in Tree.of(path).images] if path.is_dir() else [path]):
            raise ToughenError(f"{path} holds no images; give image files, or folders of them.")
        files += map(str, found)
    return files


def image_batches(files: Sequence[str], form: ImageFormat) -> Iterator[Tensor]:
    """Float32 pixels in [0, 1]."""
    images = in_parallel(lambda file: decode(file, file, form)[0], files)
    with quietly():
        while batch := list(islice(images, min(256, max(1, _BATCH_VALUES // prod(form.shape))))):
            yield to_pixels(torch.from_numpy(np.stack(batch)).contiguous(), torch.float32)
