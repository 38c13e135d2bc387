import numpy as np
import pytest
import torch
from helpers import blobs, png, read_split, write_folder, write_parquet
from PIL import Image
from torch.utils.data import Dataset, TensorDataset

from toughen import ToughenError
from toughen.data import AugmentSettings, CropAndFlip, ImageStatistics, from_arrays, match_classes


def test_parquet_gives_the_pixels_that_were_written(tmp_path):
    x, y = write_folder(tmp_path)
    test = read_split(tmp_path, "test")
    assert test.images.dtype == torch.uint8
    assert torch.equal(test.images, x[36:])
    assert torch.equal(test.labels, y[36:])
    assert test.class_names == ("cat", "dog", "fox")


@pytest.mark.parametrize("file", ["Train.PARQUET", "data/train-0.parquet", "train/0000.parquet"])
def test_parquet_as_people_save_it(tmp_path, file):
    grey, colour = (
        torch.randint(256, (1, 4, 4), dtype=torch.uint8),
        torch.randint(256, (3, 4, 4), dtype=torch.uint8),
    )
    write_parquet(tmp_path / file, [grey, colour], ["owl", "ant"], columns=("Picture", "Label"))
    (tmp_path / "._train.parquet").write_text("a stray file")
    train = read_split(tmp_path, "train")
    assert torch.equal(train.images, torch.stack([grey.expand(3, 4, 4), colour]))
    assert [train.class_names[label] for label in train.labels] == ["owl", "ant"]


def test_parquet_faults_are_named(tmp_path):
    small, large = torch.zeros(1, 4, 4, dtype=torch.uint8), torch.zeros(1, 4, 6, dtype=torch.uint8)
    faults = {
        "row 1 .* cannot be read": ([small, png(small)[:45]], [0, 1]),
        "label 2 is out of range": ([small, small], [0, 2]),
        "label -1 is out of range": ([small, small], [0, -1]),
        "Row 1 .* has no label": ([small, small], [0, None]),
    }
    for message, (images, labels) in faults.items():
        write_parquet(tmp_path / "train.parquet", images, labels, ["a", "b"])
        with pytest.raises(ToughenError, match=message):
            read_split(tmp_path, "train")
    write_parquet(tmp_path / "train.parquet", [small, large], [0, 1])
    assert read_split(tmp_path, "train", image_size=5).shape == (1, 5, 5)
    assert read_split(tmp_path, "train").shape == (1, 32, 32)
    (tmp_path / "test-00000-of-00002.parquet").write_text("half a download")
    with pytest.raises(ToughenError, match="names say 2"):
        read_split(tmp_path, "test")
    (tmp_path / "test-00001-of-00002.parquet").write_text("half a download")
    with pytest.raises(ToughenError, match="damaged"):
        read_split(tmp_path, "test")


def test_real_sets(real_data):
    mnist, cifar = read_split(real_data / "mnist", "test"), read_split(real_data / "cifar10", "test", 1000)
    assert mnist.labels.bincount().tolist() == [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]
    assert cifar.labels[:6].tolist() == [3, 8, 8, 0, 6, 6]
    assert cifar.images[0, :, 0, 0].tolist() == [158, 112, 49]
    assert read_split(real_data / "cifar100-sample", "test").classes == 100


@pytest.mark.parametrize("names", [None, ("0", "1", "2"), ("a", "b", "c"), ("One", "Two", "turn left")])
def test_digits_letters_and_unnamed_classes_are_never_mirrored(names):
    assert not ImageStatistics.of(from_arrays(*blobs(shape=(3, 32, 32)), names)).has_mirrorable_classes


def test_limit_takes_the_first_unless_stored_in_class_order():
    x, y = blobs(90)
    assert torch.equal(read_split((x, y), "test", 12).images, x[:12])
    assert read_split((x, y.sort().values), "test", 12).labels.bincount().tolist() == [4, 4, 4]


def test_hold_out_is_stratified_and_disjoint():
    data = from_arrays(torch.linspace(0, 1, 100).view(-1, 1, 1, 1), torch.tensor([0] * 80 + [1] * 20))
    rest, held = data.hold_out(10, seed=0)
    assert held.labels.bincount().tolist() == [8, 2]
    assert len(torch.cat([rest.images, held.images]).unique()) == 100


def test_classes_are_matched_by_name():
    data = from_arrays(*blobs(3), ("fox", "cat", "dog"))
    assert match_classes([data], 3, ("cat", "dog", "fox")).applied_to(data).labels.tolist() == [2, 0, 1]
    with pytest.raises(ToughenError, match="fox"):
        match_classes([data], 2, ("cat", "dog"))


def test_floats_are_never_rounded_and_noise_is_forgiven():
    x, y = blobs(dtype=torch.float64)
    assert torch.equal(from_arrays(x.numpy(), y.numpy()).pixels(), x)
    assert from_arrays(x / x.max() + 1e-6, y).images.max() == 1


class Pictures(Dataset):
    def __init__(self, noisy=False):
        self.noisy = noisy

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return Image.new("RGB", (6, 5), (index, int(torch.randint(255, ())) if self.noisy else 9, 0)), index % 2


def test_datasets():
    x, y = blobs()
    assert torch.equal(read_split(TensorDataset(x, y), "train").images, x)
    assert read_split(Pictures(), "train").images[:, :, 4, 5].tolist() == [[index, 9, 0] for index in range(4)]


X, Y = blobs()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (((X - 0.5) / 0.2, Y), "normalised"),
        ((X * 255, Y), "255"),
        ((X * torch.nan, Y), "NaN"),
        ((X.permute(0, 2, 3, 1), Y), "channels last"),
        ((X.long(), Y), "uint8"),
        ((X, Y - 1), "label -1"),
        ((X, Y[1:]), "48 images but 47 labels"),
        ((X, torch.eye(3)[Y]), "argmax"),
        ((X, np.array(["cat"] * 48)), "array of numbers"),
        ((X[:0], Y[:0]), "empty"),
        ("no/such/folder", "does not exist"),
        (Pictures(noisy=True), "random transforms"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises(ToughenError, match=message):
        read_split(data, "train")


def test_augmentation_matches_a_loop_and_is_drawn_per_image(device):
    images = torch.randint(256, (400, 3, 6, 7), dtype=torch.uint8, device=device)
    view = CropAndFlip.draw(AugmentSettings(crop=2, flip=True), 400, torch.Generator(device).manual_seed(0))
    for image, result, (top, left), mirrored in zip(
        images, view.apply(images), view.corners.T, view.mirrored, strict=True
    ):
        expected = torch.nn.functional.pad(image, [2] * 4)[:, top : top + 6, left : left + 7]
        assert torch.equal(result, expected.flip(2) if mirrored else expected)
    assert len(view.corners.T.unique(dim=0)) == 25
    assert 160 < view.mirrored.sum() < 240
