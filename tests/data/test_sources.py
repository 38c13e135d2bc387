"""The user's own data, as people really keep it."""

import io
import os
import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
import torch
from helpers import png, read_split, write_images, write_parquet
from PIL import Image

from toughen import ToughenError
from toughen.data import match_classes, open_source
from toughen.data.decode import decode


def named(images):
    return [images.class_names[label] for label in images.labels]


def test_a_folder_reads_as_torchvision_reads_it(tmp_path):
    from torchvision import datasets, transforms

    for number in range(12):
        folder = tmp_path / ("owl", "Ant", "bee")[number % 3]
        folder.mkdir(exist_ok=True)
        pixels = np.random.default_rng(number).integers(256, size=(20 + number, 40 - number, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.{('jpg', 'PNG', 'bmp', 'JPEG')[number % 4]}")
    theirs = datasets.ImageFolder(
        tmp_path, transforms.Compose([transforms.Resize((16, 16)), transforms.PILToTensor()])
    )
    ours = read_split(tmp_path, "train", image_size=16)
    assert (list(ours.class_names), ours.labels.tolist()) == (theirs.classes, theirs.targets)
    assert torch.equal(ours.images, torch.stack([image for image, _ in theirs]))


def test_every_kind_of_image_gives_what_the_eye_sees(tmp_path, notices):
    seen = np.zeros((16, 32, 3), np.uint8)
    seen[:8, :16] = 255
    seen[8:] = 102
    folder = tmp_path / "猫"
    folder.mkdir()
    rgb = Image.fromarray(seen)
    hidden = np.dstack([seen, np.full((16, 32), 255, np.uint8)])
    hidden[:8, :16] = (9, 200, 9, 0)
    turned = Image.Exif()
    turned[0x0112] = 6
    rgb.save(folder / "Plain.PNG")
    rgb.save(folder / "lossless.webp", lossless=True)
    rgb.convert("L").save(folder / "γκρι.png")
    rgb.convert("LA").save(folder / "grey alpha.png")
    rgb.quantize(4).save(folder / "palette.gif")
    rgb.convert("CMYK").save(folder / "print.jpg", quality=100)
    Image.fromarray(hidden).save(folder / "transparent.png")
    Image.fromarray(seen[:, :, 0].astype(np.uint16) * 257).save(folder / "deep.png")
    for suffix in ("jpg", "tiff"):
        rgb.transpose(Image.Transpose.ROTATE_90).save(
            folder / f"phone.{suffix}", exif=turned, **{"jpg": {"quality": 100}}.get(suffix, {})
        )
    for stray in ("._Plain.PNG", ".DS_Store", "Thumbs.db", "notes.txt", "../__MACOSX/a.png", "../.git/a.png"):
        (folder / stray).parent.mkdir(exist_ok=True)
        (folder / stray).write_text("not an image")
    (folder / "loop").symlink_to(tmp_path)
    images = read_split(tmp_path, "train")
    assert (len(images), images.class_names, images.shape) == (10, ("猫",), (3, 16, 32))
    assert (images.images.int() - torch.from_numpy(seen).permute(2, 0, 1)).abs().max() <= 1
    assert ["notes.txt" in line for line in notices()] == [True]


def test_16_bit_sets_keep_their_depth(tmp_path):
    values = np.arange(64, dtype=np.uint16).reshape(8, 8) * 1003
    (tmp_path / "a").mkdir()
    Image.fromarray(values).save(tmp_path / "a/scan.png")
    assert torch.equal((65535 * read_split(tmp_path, "train").images[0, 0]).round(), torch.tensor(values).float())


def test_one_colour_image_among_many_grey_ones_counts(tmp_path):
    write_images(tmp_path, ["a"], 600, (1, 2, 2))
    assert read_split(tmp_path, "train").shape == (1, 2, 2)
    Image.new("RGB", (2, 2), "red").save(tmp_path / "a/000b.png")
    assert read_split(tmp_path, "train").images[1, :, 0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize(
    ("folders", "sizes"),
    [
        ({"train": 3, "test": 2}, {"train": 6, "test": 4}),
        ({"Training": 3, "val": 2}, {"train": 6, "test": 4}),
        ({"train": 3, "valid": 1, "TEST": 2}, {"train": 6, "val": 2, "test": 4}),
        ({"seg_train": 3, "seg_test": 2, "seg_pred": 1}, {"train": 6, "test": 4}),
        ({"train": 3}, {"train": 6}),
    ],
)
@pytest.mark.parametrize("class_first", [False, True])
def test_split_folders(tmp_path, folders, sizes, class_first):
    for split, count in folders.items():
        if not class_first:
            write_images(tmp_path / split, ["cat", "dog"], count)
        elif split != "seg_pred":
            write_images(tmp_path, [f"cat/{split}", f"dog/{split}"], count)
    splits = open_source(tmp_path).splits
    assert {split: len(index) for split, index in splits.items()} == sizes
    assert splits["train"].class_names == ("cat", "dog")


def test_a_class_may_be_called_train_and_a_test_folder_may_be_unlabelled(tmp_path):
    write_images(tmp_path / "vehicles", ["bus", "train"], 2)
    assert named(read_split(tmp_path / "vehicles", "train")) == ["bus", "bus", "train", "train"]
    write_images(tmp_path / "contest", ["train/a", "train/b", "test"], 2)
    assert list(open_source(tmp_path / "contest").splits) == ["train"]


def test_splits_share_classes_by_name(tmp_path):
    write_images(tmp_path / "train", ["ant", "café", "dog"], 1)
    write_images(tmp_path / "test", [unicodedata.normalize("NFD", "café"), "Dog"], 1)
    assert read_split(tmp_path, "test").labels.tolist() == [2, 1]


def test_numbers_sort_as_numbers_and_letters_keep_their_case(tmp_path):
    write_images(tmp_path / "n", ["10", "2", "07"], 1)
    assert read_split(tmp_path / "n", "train").class_names == ("2", "07", "10")
    images = read_split(tmp_path / "n", "train")
    assert match_classes([images], 11, None).applied_to(images).labels.tolist() == [7, 10, 2]
    (tmp_path / "floats.csv").write_text("n/2/000.png,2.0\nn/10/000.png,10.0\n")
    assert read_split(tmp_path / "floats.csv", "train").class_names == ("2", "10")
    (tmp_path / "letters.csv").write_text("n/2/000.png,a\nn/10/000.png,A\n")
    assert read_split(tmp_path / "letters.csv", "train").class_names == ("A", "a")


def huge_png():
    content = bytearray(png(torch.zeros(1, 1, 1, dtype=torch.uint8)))
    content[16:24] = struct.pack(">II", 50_000, 50_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


def half_a_jpeg():
    buffer = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(buffer, "JPEG")
    return buffer.getvalue()[:1000]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train/a/cut.jpg", half_a_jpeg(), r"cut\.jpg cannot be read"),
        ("train/a/none.jpg", b"", r"none\.jpg cannot be read"),
        ("train/a/script.png", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "format other than"),
        ("train/a/phone.HEIC", b"\0\0\0\x18ftypheic", r"phone\.HEIC"),
        ("train/a/bomb.png", huge_png(), r"bomb\.png has more than the 178,956,970 pixels"),
        ("train/empty/notes.txt", b"", "empty has no images"),
        ("test/owl/1.png", b"", "class 'owl' is in the test split"),
        ("training/a/1.png", b"", "both train and training"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_folder_faults_are_named(tmp_path, name, content, message):
    write_images(tmp_path, ["train/a", "train/b", "test/a"], 2)
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ToughenError, match=message):
        read_split(tmp_path, "train")


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["."], "no class folders"),
        (["train", "test"], "have no class"),
        (["train/steam", "bus"], "split or a class"),
    ],
)
def test_layouts_that_are_not_clear(tmp_path, folders, message):
    write_images(tmp_path, folders, 1)
    with pytest.raises(ToughenError, match=message):
        open_source(tmp_path)


ROWS = ["img/000.png,cat", "img/001.png,dog", "img/002.png,cat"]
CLEAN = "\n".join(["path,label", *ROWS])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("/", "\\"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n,\n"),
        CLEAN.replace("path,label", "File Name,CLASS"),
        CLEAN.replace("path,label", "foto,tier"),
        CLEAN.replace("002.png,cat", "002.png,Cat"),
        "Photos, May; all of them\n\n" + CLEAN,
        "\n".join(ROWS),
        'id,label,"note",path\n1,cat,"a, b",img/000.png\n2,dog,,img/001.png\n3,cat,"x\ny",img/002.png',
    ],
)
def test_csv_as_people_save_it(tmp_path, text):
    x = write_images(tmp_path, ["img"], 3)
    (tmp_path / "list.CSV").write_text(text, encoding="utf-8", newline="")
    for source in (tmp_path / "list.CSV", tmp_path):
        images = read_split(source, "train")
        assert named(images) == ["cat", "dog", "cat"]
        assert torch.equal(images.images, x)


def test_csv_splits(tmp_path):
    x = write_images(tmp_path, ["img"], 3)
    (tmp_path / "all.csv").write_text(f"path,label,split\n{ROWS[0]},train\n{ROWS[1]},Train\n{ROWS[2]},test")
    assert torch.equal(read_split(tmp_path / "all.csv", "test").images, x[2:])
    (tmp_path / "train.csv").write_text("\n".join(ROWS[1:]))
    (tmp_path / "val.csv").write_text(ROWS[0])
    assert torch.equal(read_split(tmp_path, "test").images, x[:1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "\nimg/gone.png,cat", r"Line 5 .* img/gone\.png, which is not a file"),
        (CLEAN + "\n,cat", "Line 5 .* has no file"),
        (CLEAN + "\nimg/000.png,", "Line 5 .* has no label"),
        (CLEAN + "\nimg/000.png,dog", "as 'dog', but line 2 as 'cat'"),
        (CLEAN + "\nimg/000.png,cat, tabby", "more than 2 cells"),
        (CLEAN.replace(",dog", ',"dog'), "quotation mark"),
        ("path,label,split\nimg/000.png,cat,later", "'later'"),
        ("path,label,Label\nimg/000.png,cat,dog", "two columns"),
        ("a,b,c\nimg/000.png,cat,dog", "columns b, c; pick one, as in --label-column b"),
        ("just some words", "header path,label"),
        ("path,label", "no images"),
        ("path,split\nimg/000.png,train", "no column of labels"),
        (CLEAN + "é", "UTF-8"),
    ],
)
def test_csv_faults_are_named(tmp_path, text, message):
    write_images(tmp_path, ["img"], 3)
    (tmp_path / "list.csv").write_text(text, encoding="latin1")
    with pytest.raises(ToughenError, match=message):
        open_source(tmp_path / "list.csv")


X = np.random.default_rng(0).integers(256, size=(6, 3, 5, 7), dtype=np.uint8)
Y = np.array([0, 1, 0, 1, 1, 0])
LAST = X.transpose(0, 2, 3, 1)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "arrays",
    [
        {"x": X, "y": Y},
        {"image": LAST, "label": Y.astype(np.uint8)},
        {"arr_0": np.asfortranarray(LAST), "arr_1": Y},
        {"X_train": X[:2], "Y_train": Y[:2], "X_test": LAST / np.float32(255), "Y_test": Y},
        {"train_images": X[:2], "train_labels": Y[:2, None], "val_images": X, "val_labels": Y[:, None]},
        {"images": X, "labels": np.array(["ant", "bee"])[Y]},
        {"x": X, "y": Y, "class_names": np.array(["bee", "ant"])},
    ],
)
def test_npz(tmp_path, save, arrays):
    save(tmp_path / "set.npz", **arrays)
    images = read_split(tmp_path / "set.npz", "test")
    assert torch.equal(images.pixels(), torch.from_numpy(X) / 255)
    assert images.labels.tolist() == Y.tolist()
    assert "class_names" not in arrays or images.class_names == ("bee", "ant")


def test_npz_faults_are_named(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    faults = {
        "pickled": {"x": X, "y": np.array([Trap()] * 6)},
        "arrays x, weights": {"x": X, "weights": Y},
        "5 labels": {"x": X, "y": Y[1:]},
        "255": {"x": X.astype(float), "y": Y},
    }
    for message, arrays in faults.items():
        np.savez(tmp_path / "set.npz", **arrays)
        with pytest.raises(ToughenError, match=message):
            open_source(tmp_path / "set.npz")
    assert not (tmp_path / "ran").exists()
    os.truncate(tmp_path / "set.npz", 500)
    with pytest.raises(ToughenError, match="damaged"):
        open_source(tmp_path / "set.npz")


def test_parquet_test_split_without_labels_gives_way_to_validation(tmp_path):
    x = torch.from_numpy(X)
    for split, rows, labels in [("train", x[:2], [0, 1]), ("validation", x[2:5], [0, 1, 1]), ("test", x[5:], [-1])]:
        write_parquet(tmp_path / f"{split}.parquet", rows, labels, ["a", "b"])
    assert torch.equal(read_split(tmp_path, "test").images, x[2:5])


def test_the_cache_decodes_each_file_once_and_notices_changes(tmp_path, monkeypatch):
    decoded = []

    def counting_decode(file, location, image_format):
        decoded.append(file)
        return decode(file, location, image_format)

    monkeypatch.setattr("toughen.data.cache.decode", counting_decode)
    monkeypatch.setenv("TOUGHEN_CACHE", str(tmp_path / "cache"))
    data = tmp_path / "data"
    x = write_images(data, ["a", "b"], 40)

    def read(limit=None):
        decoded.clear()
        return read_split(data, "train", limit), len(decoded)

    assert read(10)[1] == 10
    before, count = read()
    assert (count, read()[1]) == (70, 0)

    # The same size and modification time, as after `cp -p`.
    status = (data / "a/000.png").stat()
    shutil.copyfile(data / "b/001.png", data / "a/000.png")
    os.utime(data / "a/000.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    (data / "a/001.png").unlink()
    after, count = read()
    assert count == 1
    assert torch.equal(after.images, torch.cat([x[41:42], x[2:]]))
    assert torch.equal(before.images, x)

    (pixels,) = (tmp_path / "cache").rglob("pixels")
    os.truncate(pixels, pixels.stat().st_size - 5)
    mended, count = read()
    assert count == 1
    assert torch.equal(mended.images, after.images)

    shutil.rmtree(data / "b")
    assert torch.equal(read()[0].images, after.images[:39])
    assert pixels.stat().st_size == 39 * x[0].numel()


def test_a_cache_that_cannot_be_used_is_named(tmp_path, monkeypatch):
    write_images(tmp_path / "data", ["a"], 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 9, 0))
    with pytest.raises(ToughenError, match="larger disk"):
        read_split(tmp_path / "data", "train")
    monkeypatch.setenv("TOUGHEN_CACHE", str(tmp_path / "data/a/000.png"))
    with pytest.raises(ToughenError, match="TOUGHEN_CACHE"):
        read_split(tmp_path / "data", "train")
