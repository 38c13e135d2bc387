"""The benchmarks' native files, as a user may have them."""

import gzip
import os
import pickle
import shutil
import struct

import numpy as np
import pytest
from helpers import read_split
from PIL import Image
from scipy.io import savemat
from torchvision import datasets

from toughen import ToughenError
from toughen.data import open_source
from toughen.data.readers.benchmarks import BENCHMARKS

X, Y = np.random.default_rng(0).integers(256, size=(20, 3, 32, 32), dtype=np.uint8), np.arange(20) % 10
SPLITS = {"train": slice(15), "test": slice(15, 20)}


def write_idx(folder):
    for name, rows in zip(("train", "t10k"), SPLITS.values(), strict=True):
        images = struct.pack(">4I", 2051, len(X[rows]), 32, 32) + X[rows, 0].tobytes()
        labels = struct.pack(">2I", 2049, len(X[rows])) + bytes(Y[rows].tolist())
        (folder / f"{name}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (folder / f"{name}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))


def python2_batch(images, key, labels):
    """As Python 2 pickled them: text and pixels alike are byte strings."""

    def text(value):
        return b"T" + struct.pack("<i", len(value)) + value

    kind = (
        b"cnumpy\ndtype\n"
        + text(b"u1")
        + b"K\0K\1\x87R(K\3"
        + text(b"|")
        + b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
    )
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + text(b"b") + b"\x87R"
    array += b"(K\1K" + bytes([len(images)]) + b"M\0\x0c\x86" + kind + b"\x89" + text(images.tobytes()) + b"tb"
    listed = b"](" + b"".join(b"K" + bytes([label]) for label in labels.tolist()) + b"e"
    return b"\x80\2}(" + text(b"data") + array + text(key) + listed + b"u."


def write_cifar10(folder):
    (folder := folder / "cifar-10-batches-py").mkdir()
    batches = {f"data_batch_{n + 1}": slice(3 * n, 3 * n + 3) for n in range(5)} | {"test_batch": SPLITS["test"]}
    for name, rows in batches.items():
        (folder / name).write_bytes(python2_batch(X[rows], b"labels", Y[rows]))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("jihgfedcba")}, 2))


def write_cifar100(folder):
    (folder := folder / "cifar-100-python").mkdir()
    for (name, rows), protocol in zip(SPLITS.items(), (2, 5), strict=True):
        batch = {"data": X[rows].reshape(-1, 3072), "fine_labels": Y[rows].tolist(), "coarse_labels": [0]}
        (folder / name).write_bytes(pickle.dumps(batch, protocol))
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": list("jihgfedcba")}))


def write_svhn(folder):
    for name, rows in SPLITS.items():
        labels = np.where(Y[rows] == 0, 10, Y[rows]).astype(np.uint8)[:, None]
        savemat(folder / f"{name}_32x32.mat", {"X": X[rows].transpose(2, 3, 1, 0), "y": labels})


def write_tiny_imagenet(folder):
    folder, lines = folder / "tiny-imagenet-200", []
    for number, label in enumerate(Y):
        place = (
            f"train/n0{label}/images/n0{label}_{number:02}.JPEG" if number < 15 else f"val/images/val_{number}.JPEG"
        )
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(X[number].transpose(1, 2, 0)).save(folder / place, "PNG")
        lines += [f"val_{number}.JPEG\tn0{label}\t0\t0\t9\t9\n"] * (number >= 15)
        (folder / f"train/n0{label}/n0{label}_boxes.txt").touch()
    (folder / "val/val_annotations.txt").write_text("".join(lines))
    (folder / "wnids.txt").write_text("".join(f"n0{label}\n" for label in reversed(range(10))))
    shutil.copytree(folder / "val/images", folder / "test/images")


WRITERS = dict(
    zip(
        BENCHMARKS,
        [write_idx, write_idx, write_cifar10, write_cifar100, write_svhn, write_tiny_imagenet],
        strict=True,
    )
)


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_set_is_read_from_its_original_files(name, tmp_path, monkeypatch):
    monkeypatch.setenv("TOUGHEN_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    folder = tmp_path / "downloads" / name / "files"  # where toughen 0.1 put them
    folder.mkdir(parents=True)
    WRITERS[name](folder)
    for source in (name, name.upper(), f"{name}:{folder}", folder):
        for split, rows in SPLITS.items():
            images = read_split(source, split)
            order = np.argsort(Y[rows], kind="stable") if name == "tiny-imagenet" else slice(None)
            assert np.array_equal(images.images, X[rows][order, : 1 if "mnist" in name else 3])
            assert np.array_equal(images.labels, Y[rows][order])
        assert images.class_names[1] == {"fa": "Trouser", "ci": "i", "ti": "n01"}.get(name[:2], "1")


def test_torchvisions_folder_reads_as_it_does_there(tmp_path, monkeypatch):
    (raw := tmp_path / "FashionMNIST/raw").mkdir(parents=True)
    for write, folder in ((write_idx, raw), (write_cifar10, tmp_path), (write_svhn, tmp_path)):
        write(folder)
    for file in list(raw.iterdir()):
        file.with_suffix("").write_bytes(gzip.decompress(file.read_bytes()))
    for module in (datasets.cifar, datasets.svhn):
        monkeypatch.setattr(module, "check_integrity", lambda *_: True)
    theirs = {
        "fashion-mnist": datasets.FashionMNIST(tmp_path),
        "cifar10": datasets.CIFAR10(tmp_path),
        "svhn": datasets.SVHN(tmp_path),
    }
    for name, dataset in theirs.items():
        ours = read_split(f"{name}:{tmp_path}", "train")
        assert np.array_equal(ours.images.permute(0, 2, 3, 1).squeeze(), [np.array(image) for image, _ in dataset])
        assert ours.labels.tolist() == [label for _, label in dataset]
        assert name == "svhn" or list(ours.class_names) == dataset.classes
    with pytest.raises(ToughenError, match="fashion-mnist and cifar10 and svhn; name one"):
        open_source(tmp_path)


def test_a_pickle_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_cifar10(tmp_path)
    (tmp_path / "cifar-10-batches-py/test_batch").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(ToughenError, match="could run code"):
        open_source(tmp_path)
    assert not (tmp_path / "ran").exists()
