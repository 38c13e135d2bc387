"""The named benchmark sets: how to recognise and read the files in which each was first published."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from toughen.data.index import DataSource, LabelledImages
from toughen.data.readers.arrays import from_arrays
from toughen.data.readers.benchmark_formats import (
    DIGIT_NAMES,
    SplitsAndClassNames,
    read_cifar10,
    read_cifar100,
    read_mnist,
    read_svhn,
    read_tiny_imagenet,
)
from toughen.utils.errors import ToughenError, brief

_FASHION_NAMES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


class Benchmark(NamedTuple):
    """A published data set that is known by name."""

    summary: str
    read: Callable[[Path], SplitsAndClassNames]
    marker: str  # a file by which its folder is recognised
    subfolder: str  # where its archive or torchvision puts the files
    mirrorable: bool = False  # an image keeps its class in a mirror

    def find(self, folder: Path) -> Path | None:
        """Return the folder that holds this set's files, which is `folder` or one under it, or else None."""
        for candidate in (folder / self.subfolder, folder / "raw", folder):
            if (candidate / self.marker).is_file() or (candidate / f"{self.marker}.gz").is_file():
                return candidate
        return None

    def open(self, folder: Path) -> DataSource:
        """Read the set from the folder that `find` returned."""
        try:
            splits, class_names = self.read(folder)
        except ToughenError:
            raise
        except Exception as error:  # four formats, each with errors of its own
            raise ToughenError(
                f"The set in {folder} is damaged or incomplete ({brief(error)}); remove it and fetch it again."
            ) from None
        source = DataSource.from_splits(folder, splits, class_names, published=True)
        return replace(source, mirrorable=self.mirrorable)


BENCHMARKS = {
    "mnist": Benchmark(
        summary="70,000 handwritten digits of 28x28 pixels",
        read=read_mnist,
        marker="train-images-idx3-ubyte",
        subfolder="MNIST/raw",
    ),
    "fashion-mnist": Benchmark(
        summary="70,000 grey pictures of clothes, 28x28",
        read=partial(read_mnist, class_names=_FASHION_NAMES),
        marker="train-images-idx3-ubyte",
        subfolder="FashionMNIST/raw",
    ),
    "cifar10": Benchmark(
        summary="60,000 photos of 32x32 pixels in 10 classes",
        read=read_cifar10,
        marker="data_batch_1",
        subfolder="cifar-10-batches-py",
        mirrorable=True,
    ),
    "cifar100": Benchmark(
        summary="60,000 photos of 32x32 pixels in 100 classes",
        read=read_cifar100,
        marker="train",
        subfolder="cifar-100-python",
        mirrorable=True,
    ),
    "svhn": Benchmark(
        summary="99,289 house-number digits of 32x32 pixels",
        read=read_svhn,
        marker="train_32x32.mat",
        subfolder="svhn",
    ),
    "tiny-imagenet": Benchmark(
        summary="110,000 photos of 64x64 pixels in 200 classes",
        read=read_tiny_imagenet,
        marker="val/val_annotations.txt",
        subfolder="tiny-imagenet-200",
        mirrorable=True,
    ),
}


def recognise_benchmark(folder: Path) -> DataSource | None:
    """Return the benchmark whose own files are in `folder`, or None if there is none."""
    found = {}
    for name, benchmark in BENCHMARKS.items():
        if location := benchmark.find(folder):
            found[name] = location
    if not found:
        return None
    if "mnist" in found and found["mnist"] == found.get("fashion-mnist"):
        # Their files have the same names, so the folder's name decides.
        is_fashion = "fashion" in "".join(found["mnist"].parts[-2:]).lower()
        del found["mnist" if is_fashion else "fashion-mnist"]
    name = next(iter(found))
    if len(found) > 1:
        raise ToughenError(f"{folder} holds {' and '.join(found)}; name one, as in {name}:{folder}.")
    return BENCHMARKS[name].open(found[name])


def read_digits() -> DataSource:
    """Return scikit-learn's digits, with a fixed fifth of them as the test split."""
    from sklearn.datasets import load_digits  # takes a second to import

    digits = load_digits()
    images = from_arrays(torch.tensor(digits.images).float() / 16, digits.target)
    train, test = images.hold_out(len(images) // 5, seed=0)
    splits = {"train": LabelledImages(train.images, train.labels), "test": LabelledImages(test.images, test.labels)}
    return DataSource.from_splits("digits", splits, DIGIT_NAMES, published=True)
