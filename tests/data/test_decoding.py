"""Deep, transparent, HEIC and large images, and a damaged cache."""

import json
import struct
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
import torch
from helpers import quick_train, read_split, tiny_net, write_images
from PIL import Image
from safetensors import safe_open

import toughen
from toughen import ToughenError
from toughen.data import HoldOutSettings, ImageFormat, Sizing, open_source, open_training
from toughen.data.decode import decode, digest
from toughen.utils.memory import MemoryBudget

LABELS = np.arange(12) // 6


def counts(depth, shape=(12, 8, 8)):
    return np.random.default_rng(0).integers(2**depth, size=shape)


def save(folder, images, suffix="png"):
    for number, image in enumerate(images):
        (folder / "ab"[LABELS[number]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / "ab"[LABELS[number]] / f"{number:02}.{suffix}")
    return folder


def grey_pixels(data):
    return read_split(data, "train").pixels()[:, 0].numpy()


@pytest.mark.parametrize("depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("kind", ["png", "int32 tiff", "float tiff", "npz", "arrays", "dataset"])
def test_deep_images_are_scaled_by_the_depth_of_the_set(tmp_path, notices, kind, depth):
    values = counts(depth)
    values[3] //= 5  # a dark image is not stretched
    if kind == "png":
        data = save(tmp_path, values.astype(np.uint16))
    elif kind.endswith("tiff"):
        data = save(tmp_path, values.astype(np.int32 if kind.startswith("int") else np.float32), "tif")
    elif kind == "npz":
        data = tmp_path / "scans.npz"
        np.savez(data, x=values.astype(np.uint16), y=LABELS)
    elif kind == "arrays":
        data = (values, LABELS)
    else:
        data = torch.utils.data.Subset([(Image.fromarray(v.astype(np.uint16)), 0) for v in values], range(12))
    assert np.allclose(grey_pixels(data), values / (2**depth - 1), atol=1e-6)
    assert [f"{depth}-bit" in line for line in notices()] == ([] if depth == 16 else [True])


def png_of_16_bit_colour(values):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def tiff_of_16_bit_colour(values, compression):
    content = values.astype("<u2").tobytes()
    if compression == 8:
        content = zlib.compress(content)
    height, width, _ = values.shape
    tags = {
        256: width,
        257: height,
        258: 16,
        259: compression,
        262: 2,
        273: 122,
        277: 3,
        278: height,
        279: len(content),
    }
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + content


@pytest.mark.parametrize("depth", [8, 12, 16])
def test_deep_colour_images_are_scaled_too(tmp_path, depth):
    values = counts(depth, (3, 4, 6, 3))
    (tmp_path / "a").mkdir()
    (tmp_path / "a/0.png").write_bytes(png_of_16_bit_colour(values[0]))
    (tmp_path / "a/1.tif").write_bytes(tiff_of_16_bit_colour(values[1], compression=1))
    (tmp_path / "a/2.tif").write_bytes(tiff_of_16_bit_colour(values[2], compression=8))
    pixels = read_split(tmp_path, "train").pixels().permute(0, 2, 3, 1).numpy()
    assert np.allclose(pixels, values / (2**depth - 1), atol=1 / 255)


def test_the_depth_holds_every_split_whatever_the_limit(tmp_path):
    save(tmp_path / "train", counts(10).astype(np.uint16))
    save(tmp_path / "test", counts(12).astype(np.uint16))
    splits = open_training(open_source(tmp_path), Sizing(), HoldOutSettings(), limit=4)
    assert splits.image_format.levels.depth == 12


def test_a_run_reads_later_images_at_its_own_depth(tmp_path, notices):
    run = tmp_path / "run"
    model = tiny_net(2, channels=1)
    quick_train(model, save(tmp_path / "scans", counts(12).astype(np.uint16)), out=run, method="natural", epochs=1)
    assert json.loads((run / "run.json").read_text())["depth"] == 12
    trained = toughen.load(run, model)

    dim = counts(10).astype(np.uint16)
    expected = trained(torch.tensor(dim / 4095).float()[:, None]).softmax(1).max(1)
    predictions = toughen.predict(run, save(tmp_path / "dim", dim), model=model)
    assert [each.confidence for each in predictions] == pytest.approx(expected.values.tolist(), abs=1e-6)

    too_deep = counts(14).astype(np.uint16)
    with pytest.raises(ToughenError, match=r"00\.png reaches .* 12 bits"):
        toughen.predict(run, save(tmp_path / "deep", too_deep), model=model)
    with pytest.raises(ToughenError, match=r"row \d+ reaches .* 12 bits"):
        toughen.evaluate(run, (too_deep, LABELS), model=model, attacks="fgsm")
    toughen.predict(run, save(tmp_path / "black", counts(8).astype(np.uint16)), model=model)
    assert "nearly black" in notices()[-1]

    toughen.export(run, tmp_path / "model.safetensors", model=model)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["toughen"])["preprocessing"]["depth"] == 12


def test_an_ordinary_run_records_no_levels(tmp_path):
    quick_train(out=tmp_path, method="natural", epochs=1)
    assert not {"depth", "background"} & json.loads((tmp_path / "run.json").read_text()).keys()


def test_one_stray_deep_image_is_not_passed_over(tmp_path, notices):
    values = counts(12).astype(np.uint16)
    values[0, 0, 0] = 65535
    open_training(open_source(save(tmp_path, values)), Sizing(), HoldOutSettings())
    assert any("nearly black" in line for line in notices())


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
@pytest.mark.parametrize("flaw", ["none", "hot pixel", "dead pixel"])
def test_faint_images_are_refused_at_the_default_radius(norm, flaw):
    values = (4 * counts(8) + 32768).astype(np.uint16)
    if flaw == "hot pixel":
        values[0, 0, 0] = 65535
    if flaw == "dead pixel":
        values[:, 0, 0] = 0
    with pytest.raises(ToughenError, match=r"default radius .* --eps"):
        toughen.train("smallcnn", (values, LABELS), norm=norm, holdout={"share": 0}, progress=False)


@pytest.mark.parametrize("choice", [{"eps": "8/255"}, {"method": "natural"}])
def test_faint_images_train_with_a_warning_if_the_user_has_chosen(choice, notices):
    values = (4 * counts(8) + 32768).astype(np.uint16)
    toughen.train("smallcnn", (values, LABELS), epochs=1, progress=False, **choice)
    assert any("spanning only 0.01" in line for line in notices())


def drawings(inks):
    """Return RGBA images whose drawing is only in the alpha channel, and that channel."""
    alpha = np.uint8(255) * (counts(1) > 0)
    colours = np.broadcast_to(np.uint8(inks).reshape(-1, 1, 1, 3), (len(inks), 8, 8, 3))
    return np.concatenate([np.resize(colours, (12, 8, 8, 3)), alpha[..., None]], 3), alpha


@pytest.mark.parametrize(
    ("inks", "background"),
    [
        ([(0, 0, 0)], 255),
        ([(200, 0, 0)], 255),
        ([(255, 255, 255)], 0),
        ([(250, 245, 225)], 0),
        ([(255, 255, 255), (0, 0, 0)], 128),
    ],
)
def test_drawings_in_the_alpha_channel_show_in_their_own_colour(tmp_path, notices, inks, background):
    images, alpha = drawings(inks)
    read = read_split(save(tmp_path, images), "train").images.permute(0, 2, 3, 1).numpy()
    assert np.array_equal(read, np.where(alpha[..., None] > 0, images[..., :3], background))
    assert len(notices()) == (background != 255)


def test_no_drawing_vanishes_into_the_background_of_its_set(tmp_path):
    images, alpha = drawings([(0, 0, 0)] * 11 + [(255, 255, 255)])
    assert np.array_equal(grey_pixels(save(tmp_path, images)), alpha == 0)


def test_an_unused_alpha_channel_hides_nothing(tmp_path):
    images = counts(8, (12, 8, 8, 4)).astype(np.uint8)
    images[..., 3] = 0
    assert np.array_equal(read_split(save(tmp_path, images), "train").images.permute(0, 2, 3, 1), images[..., :3])


def test_split_version_1_reads_images_as_it_always_did(tmp_path):
    def first_version(data):
        return open_training(open_source(data), Sizing(), HoldOutSettings(share=0), split_version=1).train.pixels()

    assert first_version(save(tmp_path / "deep", counts(12).astype(np.uint16))).max() <= 4095 / 65535
    assert first_version(save(tmp_path / "white", drawings([(255, 255, 255)])[0])).min() == 1


@pytest.mark.parametrize(("image", "cause"), [(np.full((8, 8), 255), "blank"), (counts(8)[0], "identical")])
def test_images_that_are_all_alike_are_refused(tmp_path, image, cause):
    images = np.stack([image] * 12).astype(np.uint8)
    for data in (save(tmp_path, images), (images / 255, LABELS)):
        with pytest.raises(ToughenError, match=f"All 12 training images are {cause}"):
            open_training(open_source(data), Sizing(), HoldOutSettings())


def test_heic_photos_are_read_upright(tmp_path):
    upright = np.zeros((64, 96, 3), np.uint8)
    upright[:32, :48] = (200, 40, 40)
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "a").mkdir()
    pillow_heif.from_pillow(Image.fromarray(upright)).save(tmp_path / "a/plain.heif", quality=95)
    sideways = pillow_heif.from_pillow(Image.fromarray(np.rot90(upright)))
    sideways.save(tmp_path / "a/phone.HEIC", quality=95, exif=exif.tobytes())
    read = read_split(tmp_path, "train").images.permute(0, 2, 3, 1).numpy()
    assert read.shape == (2, 64, 96, 3)
    assert np.abs(read.astype(int) - upright).mean() < 3
    assert "HEIF" not in Image.OPEN


def test_a_large_transparent_image_is_read_as_a_whole_one_would_be(tmp_path):
    image = Image.fromarray(counts(8, (1100, 1000, 4)).astype(np.uint8))
    image.save(tmp_path / "scan.tif")
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    decoded = decode(str(tmp_path / "scan.tif"), "scan", ImageFormat(3, 9, 9))
    assert np.array_equal(decoded.pixels.transpose(1, 2, 0), flat.resize((9, 9), Image.Resampling.BILINEAR))
    assert decoded.original_digest == digest(np.asarray(flat))


def test_an_image_beyond_the_memory_limit_is_refused(tmp_path, monkeypatch):
    Image.new("1", (5000, 5000)).save(tmp_path / "scan.png")
    monkeypatch.setattr("toughen.data.image_file.memory_limit", lambda: 100 << 20)
    with pytest.raises(ToughenError, match=r"scan needs 191 MiB .* only 100"):
        decode(str(tmp_path / "scan.png"), "scan", ImageFormat(1, 8, 8))


def test_threads_stay_within_a_memory_budget():
    budget = MemoryBudget(10)
    held = []
    seen = []

    def work(size):
        with budget.reserve(size):
            held.append(size)
            time.sleep(0.005)
            seen.append(list(held))
            held.remove(size)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, [4, 4, 4, 25, 4, 4, 25, 4]))
    assert all(sum(sizes) <= 10 or sizes == [25] for sizes in seen)


@pytest.mark.parametrize("pattern", ["pixels", "index", "formats"])
def test_damage_anywhere_in_the_cache_is_mended(tmp_path, monkeypatch, pattern):
    monkeypatch.setenv("TOUGHEN_CACHE", str(tmp_path / "cache"))
    x = write_images(tmp_path / "data", ["a", "b"], 3)
    digests = read_split(tmp_path / "data", "train").digests
    (file,) = (tmp_path / "cache").rglob(pattern)
    size = file.stat().st_size
    for position in range(3, size, max(2, size // 24)):
        with file.open("r+b") as stream:
            stream.seek(position)
            flipped = stream.read(1)[0] ^ 1
            stream.seek(position)
            stream.write(bytes([flipped]))
        images = read_split(tmp_path / "data", "train")
        assert torch.equal(images.images, x)
        assert torch.equal(images.digests, digests)
