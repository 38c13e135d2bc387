"""Every kind of data that a user may pass, behind one function."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch
from torch.utils.data import Dataset

from toughen.data.arrays import from_arrays, from_dataset
from toughen.data.imageset import ImageSet, limited
from toughen.data.pictures import resized
from toughen.errors import ToughenError

Data = str | PathLike[str] | tuple[Any, Any] | Dataset[Any] | ImageSet
Split = Literal["train", "test"]

NAMED_SETS = {"digits": "scikit-learn's 1,797 handwritten digits of 8x8 pixels; needs no download"}


def source_name(data: object) -> str | None:
    """How to find `data` again from any folder, if it has a name or a path."""
    if isinstance(data, str) and data in NAMED_SETS:
        return data
    return str(Path(data).expanduser().resolve()) if isinstance(data, str | PathLike) else None


def _digits(split: Split) -> ImageSet:
    from sklearn.datasets import load_digits  # takes a second to import

    digits = load_digits()
    everything = from_arrays(torch.tensor(digits.images).float() / 16, digits.target, tuple("0123456789"))
    train, test = everything.hold_out(len(everything) // 5, seed=0)
    return train if split == "train" else test


def open_split(data: Data, split: Split, limit: int | None = None, image_size: int | None = None) -> ImageSet:
    """Arrays and `Dataset`s are taken whole, whichever split is asked for."""
    name = source_name(data)
    if name in NAMED_SETS:
        images = _digits(split)
    elif name is not None:
        if not Path(name).is_dir():
            problem = "is a file" if Path(name).exists() else "does not exist"
            raise ToughenError(
                f"The data path {data} {problem}; give a folder of Parquet files, or {', '.join(NAMED_SETS)}."
            )
        from toughen.data.parquet import read_parquet  # pyarrow is slow to import too

        return read_parquet(Path(name), split, limit, image_size)
    elif isinstance(data, ImageSet):
        images = data
    elif isinstance(data, Dataset):
        images = from_dataset(data)
    elif isinstance(data, tuple | list) and len(data) == 2:
        images = from_arrays(*data)
    else:
        raise ToughenError(
            f"The data is a {type(data).__name__}; pass a path, a pair (images, labels) or a torch Dataset."
        )
    images = images.to(images.images.device)[limited(images.labels, limit)]
    return replace(images, images=resized(images.images, image_size))
