"""The benchmark sets, in the files that their makers publish."""

import gzip
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from toughen.data.index import DataSource, LabelledImages
from toughen.data.readers.folders import Tree
from toughen.data.store import FileStore
from toughen.utils.errors import ToughenError, brief

Read = tuple[dict[str, LabelledImages], Sequence[str]]  # the splits, and the class names

_DIGITS = tuple("0123456789")
_CLOTHES = (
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


def _part(images: NDArray[Any], labels: Any) -> LabelledImages:
    if images.dtype != np.uint8 or len(images) != len(labels):
        raise ValueError(f"{len(images)} images of {images.dtype} have {len(labels)} labels")
    return LabelledImages(torch.from_numpy(np.require(images, requirements=["C", "W"])), np.array(labels, np.int64))


def _idx(folder: Path, name: str) -> NDArray[np.uint8]:
    """Two zeros, the type, the number of axes, each axis as a big-endian integer, then the values."""
    path = folder / name
    content = path.read_bytes() if path.is_file() else gzip.decompress((folder / f"{name}.gz").read_bytes())
    if content[:3] != b"\0\0\x08":
        raise ValueError(f"{name} is not an IDX file of bytes")
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4).tolist()
    return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def _mnist(names: Sequence[str], folder: Path) -> Read:
    return {
        split: _part(_idx(folder, f"{it}-images-idx3-ubyte")[:, None], _idx(folder, f"{it}-labels-idx1-ubyte"))
        for split, it in (("train", "train"), ("test", "t10k"))
    }, names


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and nothing else, so that a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        makers = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
            ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
            ("numpy.core.numeric", "_frombuffer"): np.empty(0).__reduce_ex__(5)[0],
            ("_codecs", "encode"): lambda text, _: text.encode("latin1"),  # how protocol 2 writes bytes
        }
        if (key := (module.replace("._core.", ".core."), name)) not in makers:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which could run code")
        return makers[key]


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _cifar(train: Sequence[str], test: str, meta: str, label: str, folder: Path) -> Read:
    def load(name: str) -> dict[str, Any]:
        with (folder / name).open("rb") as file:
            return {_text(key): value for key, value in _ArrayUnpickler(file, encoding="latin1").load().items()}

    def joined(names: Sequence[str]) -> LabelledImages:
        batches = list(map(load, names))
        images, labels = (np.concatenate([batch[key] for batch in batches]) for key in ("data", f"{label}s"))
        return _part(images.reshape(-1, 3, 32, 32), labels)

    return {"train": joined(train), "test": joined([test])}, list(map(_text, load(meta)[f"{label}_names"]))


def _svhn(folder: Path) -> Read:
    from scipy.io import loadmat

    files = {split: loadmat(str(folder / f"{split}_32x32.mat")) for split in ("train", "test")}
    # The digit 0 is stored as 10.
    return {
        split: _part(it["X"].transpose(3, 2, 0, 1), it["y"].ravel() % 10) for split, it in files.items()
    }, _DIGITS


def _tiny_imagenet(folder: Path) -> Read:
    """Its test images have no labels, so papers report on val."""
    train, val = (Tree.of(folder / split) for split in ("train", "val"))
    lines = (folder / "val/val_annotations.txt").read_text(encoding="utf-8").splitlines()
    classes = {cells[0]: cells[1] for line in lines if (cells := line.split())}
    paths = {name.rpartition("/")[2]: name for name in val.images}  # people often sort these into class folders
    return {
        "train": LabelledImages(
            FileStore(str(train.root), train.root, train.images), [it.split("/")[0] for it in train.images]
        ),
        "test": LabelledImages(
            FileStore(str(val.root), val.root, [paths[name] for name in classes]), list(classes.values())
        ),
    }, sorted((folder / "wnids.txt").read_text(encoding="utf-8").split())


class NamedSet(NamedTuple):
    summary: str
    read: Callable[[Path], Read]
    marker: str  # a file that tells this set's folder
    subfolder: str  # where its archive or torchvision puts the files
    address: str
    files: dict[str, str]  # with their MD5 sums

    def find(self, folder: Path) -> Path | None:
        places = (folder / self.subfolder, folder / "raw", folder)
        return next((it for it in places for end in ("", ".gz") if (it / (self.marker + end)).is_file()), None)

    def open(self, folder: Path) -> DataSource:
        try:
            parts, names = self.read(folder)
        except ToughenError:
            raise
        except Exception as error:  # four formats, each with errors of its own
            raise ToughenError(
                f"The set in {folder} is damaged or incomplete ({brief(error)}); remove it and fetch it again."
            ) from None
        return DataSource.from_splits(folder, parts, names, published=True)


def _idx_files(*sums: str) -> dict[str, str]:
    names = (f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1"))
    return dict(zip(names, sums, strict=True))


BENCHMARKS = {
    "mnist": NamedSet(
        "70,000 handwritten digits of 28x28 pixels",
        partial(_mnist, _DIGITS),
        "train-images-idx3-ubyte",
        "MNIST/raw",
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        _idx_files(
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
    ),
    "fashion-mnist": NamedSet(
        "70,000 grey pictures of clothes, 28x28",
        partial(_mnist, _CLOTHES),
        "train-images-idx3-ubyte",
        "FashionMNIST/raw",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        _idx_files(
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
    ),
    "cifar10": NamedSet(
        "60,000 photos of 32x32 pixels in 10 classes",
        partial(_cifar, [f"data_batch_{number}" for number in range(1, 6)], "test_batch", "batches.meta", "label"),
        "data_batch_1",
        "cifar-10-batches-py",
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
    ),
    "cifar100": NamedSet(
        "60,000 photos of 32x32 pixels in 100 classes",
        partial(_cifar, ["train"], "test", "meta", "fine_label"),
        "train",
        "cifar-100-python",
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"},
    ),
    "svhn": NamedSet(
        "99,289 house-number digits of 32x32 pixels",
        _svhn,
        "train_32x32.mat",
        "svhn",
        "http://ufldl.stanford.edu/housenumbers/",
        {
            "train_32x32.mat": "e26dedcc434d2e4c54c9b2d4a06d8373",
            "test_32x32.mat": "eb5a983be6a315427106f1b164d9cef3",
        },
    ),
    "tiny-imagenet": NamedSet(
        "110,000 photos of 64x64 pixels in 200 classes",
        _tiny_imagenet,
        "val/val_annotations.txt",
        "tiny-imagenet-200",
        "http://cs231n.stanford.edu/",
        {"tiny-imagenet-200.zip": "90528d7ca1a48142e341f4ef8d21d0de"},
    ),
}


def recognise(folder: Path) -> DataSource | None:
    """The benchmark whose own files are in `folder`, if any."""
    found = {name: place for name, named in BENCHMARKS.items() if (place := named.find(folder))}
    if "mnist" in found and found["mnist"] == found.get("fashion-mnist"):  # their files have the same names
        del found["mnist" if "fashion" in "".join(found["mnist"].parts[-2:]).lower() else "fashion-mnist"]
    if len(found) > 1:
        raise ToughenError(f"{folder} holds {' and '.join(found)}; name one, as in {next(iter(found))}:{folder}.")
    return next((BENCHMARKS[name].open(place) for name, place in found.items()), None)
