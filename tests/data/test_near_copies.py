"""Near copies stay on one side of every split, and images that are merely alike do not count as copies."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import png, quick_train, read_split
from PIL import Image
from torch.nn.functional import interpolate

import toughen
from toughen import ToughenError
from toughen.data import HoldOutSettings, Sizing, from_arrays, open_source, open_test, open_training
from toughen.data.copies import find_copies, is_near_copy
from toughen.data.neighbours import is_within, nearest_neighbours
from toughen.data.signatures import signatures_of

SIDE = 32


def photos(count, seed=0):
    """Return different uint8 pictures with detail at several scales."""
    generator = torch.Generator().manual_seed(seed)
    layers = []
    for cells, weight in ((3, 0.4), (6, 0.35), (12, 0.25)):
        coarse = torch.rand(count, 3, cells, cells, generator=generator)
        layers.append(weight * interpolate(coarse, SIDE, mode="bilinear"))
    return (255 * sum(layers)).byte()


def as_pillow(pixels):
    return Image.open(io.BytesIO(png(pixels)))


def as_jpeg(images, quality=80):
    copies = []
    for pixels in images:
        file = io.BytesIO()
        as_pillow(pixels).save(file, "JPEG", quality=quality)
        copies.append(torch.tensor(np.atleast_3d(Image.open(file))).permute(2, 0, 1))
    return torch.stack(copies)


def as_16_bits(image):
    return Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 257)


# Each saves an image in another way, to a path without a suffix.
SAVERS = {
    "png": lambda image, path: image.save(f"{path}.png"),
    "jpeg": lambda image, path: image.save(f"{path}.jpg"),
    "webp": lambda image, path: image.save(f"{path}.webp"),
    "halved": lambda image, path: image.resize((16, 16)).save(f"{path}.png"),
    "enlarged": lambda image, path: image.resize((50, 50)).save(f"{path}.jpg"),
    "grey": lambda image, path: image.convert("L").save(f"{path}.png"),
    "16 bits": lambda image, path: as_16_bits(image).save(f"{path}.png"),
}


def save(folder, images, way="png", classes=("cat", "dog")):
    """Save the images in turn to each class. A file's name starts with its image's number."""
    for number, pixels in enumerate(images):
        class_folder = folder / classes[number % len(classes)]
        class_folder.mkdir(parents=True, exist_ok=True)
        SAVERS[way](as_pillow(pixels), class_folder / f"{number}-{way}")


def split(data, **options):
    return open_training(open_source(data), Sizing(SIDE), HoldOutSettings(), **options)


def origins(images, originals):
    """Return the number of the original that each image is nearest to in grey."""
    luma = torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)
    grey = (images.pixels() * luma).sum(1).flatten(1)
    return torch.cdist(grey, (originals / 255 * luma).sum(1).flatten(1)).argmin(1).tolist()


def alternating(images):
    return images, torch.arange(len(images)) % 2


def test_each_group_stays_on_one_side_of_both_splits(tmp_path, notices):
    originals = photos(30)
    for way in SAVERS:
        save(tmp_path, originals, way)
    splits = split(tmp_path)
    train, validation = splits.train.hold_out(len(splits.train) // 4, seed=0)

    tested = origins(splits.test, originals)
    validated = origins(validation, originals)
    trained = origins(train, originals)
    assert (len(tested), len(validated), len(trained)) == (6, 6, 18 * len(SAVERS))
    assert sorted([*tested, *validated, *set(trained)]) == list(range(30))
    assert notices()[0].startswith("180 images are copies or near copies")


def test_the_split_follows_from_the_pixels(tmp_path):
    originals = photos(20)
    x = torch.cat([originals, as_jpeg(originals)]).numpy()
    y = np.arange(40) % 2
    order = np.random.default_rng(0).permutation(40)
    np.savez(tmp_path / "a.npz", x=x, y=y)
    np.savez(tmp_path / "b.npz", x=x[order], y=y[order])
    assert split(tmp_path / "a.npz").fingerprint() == split(tmp_path / "b.npz").fingerprint()


@pytest.mark.parametrize("way", SAVERS)
def test_copies_of_given_splits_leave_training_and_the_extra_data(tmp_path, way, notices):
    originals = photos(24)
    save(tmp_path / "data/test", originals[:4])
    save(tmp_path / "data/val", originals[4:8])
    save(tmp_path / "data/train", originals[:16], way)
    save(tmp_path / "extra", originals, way)
    splits = split(tmp_path / "data", extra=open_source(tmp_path / "extra"))
    if splits.image_format.channels == 3:
        assert sorted(origins(splits.train, originals)) == list(range(8, 16))
    assert (len(splits.train), len(splits.extra), len(splits.test)) == (8, 8, 4)
    assert [line[:12] for line in notices()] == ["8 training i", "16 extra ima"]


def test_grey_and_rgb_files_of_alike_images_are_copies(tmp_path):
    scans = photos(1)[:, :1] + torch.randint(2, (40, 1, SIDE, SIDE), dtype=torch.uint8)
    save(tmp_path / "train", scans)
    save(tmp_path / "test", scans[:10].expand(-1, 3, -1, -1))
    save(tmp_path / "other", scans.expand(-1, 3, -1, -1))
    splits = split(tmp_path / "train")
    assert len(splits.train) == 32

    source = open_source(tmp_path / "train")
    source.splits["test"] = open_source(tmp_path / "test").splits["train"]
    splits = open_training(source, Sizing(image_format=splits.image_format._replace(channels=3)), HoldOutSettings())
    assert len(splits.train) == 30
    test = open_test(open_source(tmp_path / "other"), Sizing(), None, splits.record, is_own_source=False)
    assert (len(test.images), test.left_out) == (10, 30)


def test_named_sets_and_old_runs_keep_their_images(tmp_path):
    originals = photos(12)
    save(tmp_path / "train", originals)
    save(tmp_path / "test", originals[:4], "jpeg")
    assert len(split(tmp_path, split_version=1).train) == 12

    named = replace(open_source(tmp_path), published=True)
    splits = open_training(named, Sizing(), HoldOutSettings())
    assert (len(splits.train), len(splits.record.balls)) == (12, 0)

    extra = open_source(alternating(torch.cat([originals[:4], as_jpeg(originals[:4], 90), photos(2, seed=1)])))
    assert len(open_training(named, Sizing(), HoldOutSettings(), extra=extra).extra) == 2


def test_a_stored_run_knows_near_copies_in_another_source(tmp_path):
    originals = photos(30)
    run = tmp_path / "run"
    quick_train("smallcnn", alternating(originals[:10]), extra=alternating(originals[10:20]), out=run, epochs=1)
    save(tmp_path / "other", originals, "webp", classes=("0", "1"))

    result = toughen.evaluate(run, tmp_path / "other", attacks="fgsm", progress=False)
    assert result.n == 10
    assert (
        "20 images were left out, as the model was trained on them or, for 20, on a near copy." in result.warnings
    )

    (run / "signatures.npy").write_bytes(b"")
    with pytest.raises(ToughenError, match=r"signatures\.npy"):
        toughen.evaluate(run, tmp_path / "other", attacks="fgsm", progress=False)
    (run / "signatures.npy").unlink()
    assert toughen.evaluate(run, tmp_path / "other", attacks="fgsm", progress=False).n == 30


def test_a_near_copy_of_what_an_earlier_run_saw_is_never_held_out(tmp_path):
    originals = photos(20)
    earlier = split(alternating(originals[:16])).record
    save(tmp_path, originals, "jpeg")
    assert sorted(origins(split(tmp_path, earlier=earlier).test, originals)) == [16, 17, 18, 19]


def tinted(images, colour):
    return (images[:, :1] * torch.tensor(colour).view(3, 1, 1)).byte()


@pytest.mark.parametrize("other", [(0, 1, 0), (0, 0, 1), (1, 0.8, 0)])
def test_one_shape_in_two_colours_is_two_images(other, notices):
    shapes = photos(20)
    red = tinted(shapes, (1, 0, 0))
    recoloured = tinted(shapes, other)
    splits = split((torch.cat([red, recoloured]), torch.arange(40) // 20))
    assert len(splits.train.groups.unique()) == 40
    assert not notices()

    (seen,) = find_copies([from_arrays(*alternating(red))]).image_sets
    assert not is_near_copy(from_arrays(*alternating(recoloured)), seen.balls).any()
    for copies in (as_jpeg(red, 90), tinted(shapes, (0.3, 0.3, 0.3))):
        assert is_near_copy(from_arrays(*alternating(copies)), seen.balls).all()


def test_colours_that_swap_places_make_another_image():
    grey = photos(10)[:, :1].expand(-1, 3, -1, -1) // 2 + 64
    tint = torch.tensor([60, -30, 0]).view(3, 1, 1) * torch.linspace(-1, 1, SIDE).sign()
    pixels = torch.cat([grey + tint, grey - tint]).byte()
    (images,) = find_copies([from_arrays(*alternating(pixels))]).image_sets
    assert len(images.groups.unique()) == 20


def test_signatures_never_change():
    pixels = (torch.arange(16 * 16) ** 2 % 251).byte().view(1, 1, 16, 16)
    assert signatures_of(from_arrays(pixels, [0]))[0, :8].tolist() == [100, 27, 7, 162, 82, 168, 17, 19]


@pytest.mark.parametrize("noise", [0, 3])
def test_one_background_with_small_defects_is_not_one_group(tmp_path, noise, notices):
    parts = photos(1) // 2 + torch.randint(noise + 1, (240, 3, SIDE, SIDE), dtype=torch.uint8)
    for pixels, corner in zip(parts[1::2], torch.randperm(29 * 29).tolist(), strict=False):
        top, left = divmod(corner, 29)
        pixels[:, top : top + 3, left : left + 3] += 100
    save(tmp_path, parts[:160], classes=("good", "scratched"))
    splits = split(tmp_path)

    assert splits.test.labels.bincount().tolist() == [16 if noise else 0, 16]
    assert len(splits.train) + len(splits.test) >= 159
    _, near_copies = splits.record.recognise(from_arrays(*alternating(parts[160:])))
    assert near_copies.sum() <= 1
    assert any("such as 'good', have too few" in line for line in notices()) == (noise == 0)


def test_photos_with_and_without_a_defect_test_both_classes(tmp_path, notices):
    originals = photos(20)
    scratched = originals.clone()
    scratched[:, :, 9, 9] = torch.where(originals[:, 1:2, 9, 9] < 128, 255, 0)
    save(tmp_path, originals, classes=["good"])
    save(tmp_path, scratched, classes=["scratched"])
    splits = split(tmp_path)
    assert splits.test.labels.bincount().tolist() == [4, 4]
    assert not set(origins(splits.test, originals)) & set(origins(splits.train, originals))
    assert not any("two labels" in line for line in notices())


@pytest.mark.parametrize("way", ["png", "jpeg"])
def test_one_image_under_two_labels_is_reported_and_on_one_side(tmp_path, way, notices):
    originals = photos(30)
    save(tmp_path, originals)
    save(tmp_path, originals[:12], way, classes=("dog", "cat"))
    splits = split(tmp_path)
    assert notices()[0].startswith("12 images are there under two labels, such as cat/")
    assert not set(origins(splits.test, originals)) & set(origins(splits.train, originals))
    if way == "png":
        assert min(origins(splits.test, originals)) >= 12


def test_a_set_of_nothing_but_conflicts_is_refused(tmp_path):
    for name in ("cat", "dog"):
        save(tmp_path / "twice", photos(5), classes=[name])
    save(tmp_path / "swapped/train", photos(6))
    save(tmp_path / "swapped/test", photos(6), classes=("dog", "cat"))
    for folder in tmp_path.iterdir():
        with pytest.raises(ToughenError, match="check the labels"):
            split(folder)


def test_a_class_of_nothing_but_copies_stays_and_the_others_go(tmp_path, notices):
    originals = photos(8)
    save(tmp_path / "test", originals[:4])
    save(tmp_path / "train", originals[:4], "jpeg")
    save(tmp_path / "train", originals[4:], classes=["dog"])
    assert sorted(origins(split(tmp_path).train, originals)) == [0, 2, 4, 5, 6, 7]
    assert "the class 'cat' has no others" in notices()[0]


def test_the_search_agrees_with_comparing_every_pair():
    generator = np.random.default_rng(0)
    centres = generator.integers(10, 130, (1500, 32))
    moved = centres + generator.integers(-6, 7, centres.shape)
    points = np.concatenate([centres, moved, np.zeros((600, 32))]).astype(np.uint8)
    exact = torch.cdist(torch.tensor(points).double(), torch.tensor(points).double()).fill_diagonal_(999).min(1)

    rows, neighbours, distances = nearest_neighbours(points, count=3, horizon=60)
    assert rows.tolist() == list(range(3600))
    assert neighbours[:3000, 0].tolist() == exact.indices[:3000].tolist()
    assert np.allclose(distances[:, 0], exact.values)
    assert np.isinf(distances[:3000, 1]).all()

    radii = np.full(1500, 21, np.uint8)
    expected = np.square(centres - moved).sum(1) < 21**2
    for count in (100, 1500):
        assert is_within(points[1500 : 1500 + count], points[:1500], radii).tolist() == expected[:count].tolist()


@pytest.mark.parametrize(("name", "side"), [("cifar10", 16), ("mnist", 28)])
def test_real_images_are_told_from_their_jpegs(real_data, name, side):
    images = read_split(real_data / name, "test", 1500, side)
    (alone,) = find_copies([images]).image_sets
    assert len(alone.groups.unique()) > 0.995 * 1500

    copies = from_arrays(as_jpeg(images[:200].images, quality=75), images.labels[:200])
    originals, found = find_copies([images, copies]).image_sets
    assert (originals.groups[:200] == found.groups).float().mean() >= 0.98
    assert is_near_copy(copies, alone.balls).float().mean() >= 0.97
