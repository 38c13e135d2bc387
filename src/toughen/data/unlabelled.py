"""Read image files without labels. They are used once, so they are not cached."""

import math
from collections.abc import Iterator, Sequence
from itertools import batched
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from toughen.data.decode import ImageFormat, decode
from toughen.data.file_tree import FileTree
from toughen.data.image_file import ignore_pillow_warnings
from toughen.data.imageset import to_pixels
from toughen.data.index import SplitIndex
from toughen.data.materialize import Sizing
from toughen.data.parallel import parallel_map
from toughen.data.store import FileStore
from toughen.utils.errors import ToughenError

_MAX_BATCH_IMAGES = 256
_MAX_BATCH_VALUES = 64 * 3 * 128 * 128


def image_files(paths: Sequence[str | PathLike[str]]) -> list[str]:
    """Return the files among `paths`, and the images anywhere under the folders among them."""
    files = []
    for given in paths:
        path = Path(given).expanduser()
        if not path.exists():
            raise ToughenError(f"{path} does not exist; give image files, or folders of them.")
        if not path.is_dir():
            files.append(str(path))
            continue
        names = FileTree.scan(path).images
        if not names:
            raise ToughenError(f"{path} holds no images; give image files, or folders of them.")
        files.extend(str(path / name) for name in names)
    return files


def format_for(files: Sequence[str], sizing: Sizing) -> ImageFormat:
    """Return the format to bring these files to."""
    rows = torch.arange(len(files))
    unlabelled = SplitIndex(FileStore("", Path(), files), torch.zeros_like(rows), None)
    return sizing.choose(unlabelled, rows)[0]


def image_batches(files: Sequence[str], image_format: ImageFormat) -> Iterator[Tensor]:
    """Yield the files in order, as batches of float32 pixels in [0, 1]."""
    batch_size = min(_MAX_BATCH_IMAGES, max(1, _MAX_BATCH_VALUES // math.prod(image_format.shape)))
    images = parallel_map(lambda file: decode(file, file, image_format).pixels, files)
    with ignore_pillow_warnings():
        for batch in batched(images, batch_size, strict=False):
            yield to_pixels(torch.from_numpy(np.stack(batch)).contiguous(), torch.float32)
