"""Read the file formats in which the benchmark sets are published."""

import gzip
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from toughen.data.file_tree import FileTree
from toughen.data.index import LabelledImages
from toughen.data.store import FileStore

type SplitsAndClassNames = tuple[dict[str, LabelledImages], Sequence[str]]

DIGIT_NAMES = tuple("0123456789")


def read_mnist(folder: Path, class_names: Sequence[str] = DIGIT_NAMES) -> SplitsAndClassNames:
    """Read the IDX files of MNIST, or of a set in its format."""
    splits = {}
    for split, prefix in (("train", "train"), ("test", "t10k")):
        images = _read_idx(folder, f"{prefix}-images-idx3-ubyte")
        labels = _read_idx(folder, f"{prefix}-labels-idx1-ubyte")
        splits[split] = _labelled(images[:, None], labels)
    return splits, class_names


def read_cifar10(folder: Path) -> SplitsAndClassNames:
    """Read the Python version of CIFAR-10."""
    train_files = [folder / f"data_batch_{number}" for number in range(1, 6)]
    splits = {
        "train": _read_cifar_batches(train_files, "labels"),
        "test": _read_cifar_batches([folder / "test_batch"], "labels"),
    }
    return splits, [_as_text(name) for name in _unpickle(folder / "batches.meta")["label_names"]]


def read_cifar100(folder: Path) -> SplitsAndClassNames:
    """Read the Python version of CIFAR-100, with its fine labels."""
    splits = {split: _read_cifar_batches([folder / split], "fine_labels") for split in ("train", "test")}
    return splits, [_as_text(name) for name in _unpickle(folder / "meta")["fine_label_names"]]


def read_svhn(folder: Path) -> SplitsAndClassNames:
    """Read the MATLAB files of SVHN's cropped digits."""
    from scipy.io import loadmat

    splits = {}
    for split in ("train", "test"):
        arrays = loadmat(str(folder / f"{split}_32x32.mat"))
        labels = arrays["y"].ravel() % 10  # the digit 0 is stored as 10
        splits[split] = _labelled(arrays["X"].transpose(3, 2, 0, 1), labels)
    return splits, DIGIT_NAMES


def read_tiny_imagenet(folder: Path) -> SplitsAndClassNames:
    """Read Tiny-ImageNet. Its test images have no labels, so papers report on val."""
    train = FileTree.scan(folder / "train")
    train_labels = [name.split("/")[0] for name in train.images]

    val = FileTree.scan(folder / "val")
    val_labels = {}
    for line in (folder / "val/val_annotations.txt").read_text(encoding="utf-8").splitlines():
        if line.strip():
            file_name, label, *_ = line.split()
            val_labels[file_name] = label
    # People often sort these files into class folders.
    path_by_file_name = {path.rpartition("/")[2]: path for path in val.images}
    val_paths = [path_by_file_name[file_name] for file_name in val_labels]

    splits = {
        "train": LabelledImages(FileStore(str(train.root), train.root, train.images), train_labels),
        "test": LabelledImages(FileStore(str(val.root), val.root, val_paths), list(val_labels.values())),
    }
    return splits, sorted((folder / "wnids.txt").read_text(encoding="utf-8").split())


def _labelled(images: NDArray[Any], labels: Any) -> LabelledImages:
    if images.dtype != np.uint8 or len(images) != len(labels):
        raise ValueError(f"{len(images)} images of {images.dtype} have {len(labels)} labels")
    writable_images = np.require(images, requirements=["C", "W"])
    return LabelledImages(torch.from_numpy(writable_images), np.array(labels, np.int64))


def _read_idx(folder: Path, name: str) -> NDArray[np.uint8]:
    """Read an IDX file: two zeros, the type, the number of axes, each axis's big-endian size, then the values."""
    path = folder / name
    content = path.read_bytes() if path.is_file() else gzip.decompress((folder / f"{name}.gz").read_bytes())
    if content[:3] != b"\0\0\x08":
        raise ValueError(f"{name} is not an IDX file of bytes")
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4).tolist()
    return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def _read_cifar_batches(files: Sequence[Path], label_key: str) -> LabelledImages:
    batches = [_unpickle(file) for file in files]
    images = np.concatenate([batch["data"] for batch in batches])
    labels = np.concatenate([batch[label_key] for batch in batches])
    return _labelled(images.reshape(-1, 3, 32, 32), labels)


class _ArrayUnpickler(pickle.Unpickler):
    """An unpickler that builds NumPy arrays and nothing else, so that a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
            ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
            ("numpy.core.numeric", "_frombuffer"): np.empty(0).__reduce_ex__(5)[0],
            ("_codecs", "encode"): lambda text, _: text.encode("latin1"),  # how protocol 2 writes bytes
        }
        key = (module.replace("._core.", ".core."), name)
        if key not in allowed:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which could run code")
        return allowed[key]


def _unpickle(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = _ArrayUnpickler(file, encoding="latin1").load()
    return {_as_text(key): value for key, value in content.items()}


def _as_text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
