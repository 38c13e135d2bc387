import numpy as np
import pytest
import timm
import torch
from PIL import Image

from toughen import ToughenError
from toughen.data import ImageFormat, Resize, ResizeChoice, crop_pct_of, image_batches, resize_batch

SIZES = [(50, 70), (71, 48), (32, 32), (60, 97), (13, 20)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resize")
    for number, size in enumerate(SIZES):
        Image.fromarray(np.random.default_rng(number).integers(256, size=(*size, 3), dtype=np.uint8)).save(
            folder / f"{number}.png"
        )
    return sorted(map(str, folder.iterdir()))


@pytest.mark.parametrize("size", [(32, 32), (24, 40)])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize(
    ("crop_pct", "interpolation"), [(0.875, "bicubic"), (1.0, "lanczos"), (0.95, "nearest"), (1.15, "bilinear")]
)
def test_files_and_arrays_get_timms_pixels(files, size, crop_mode, crop_pct, interpolation):
    steps = {"crop_mode": crop_mode, "crop_pct": crop_pct, "interpolation": interpolation}
    theirs = timm.data.create_transform((3, *size), mean=(0.2, 0.4, 0.6), normalize=False, **steps)
    resize = Resize(**steps, fill=(51, 102, 153) if crop_mode == "border" else ())
    expected = torch.stack([theirs(Image.open(file)) for file in files])
    assert torch.equal(next(image_batches(files, ImageFormat(3, *size, resize=resize))), expected / 255)
    array = torch.from_numpy(np.array(Image.open(files[0]))).permute(2, 0, 1)[None]
    assert torch.equal(resize_batch(array, size, resize)[0], expected[0])


def test_float_arrays_are_cropped_alike_and_stay_in_range():
    images = torch.randint(2, (2, 3, 5, 7)).repeat_interleave(10, 2).repeat_interleave(10, 3)
    resize = Resize("center", 0.875, "bicubic")
    floats = resize_batch(images.float(), (32, 32), resize)
    assert (floats.min(), floats.max()) == (0, 1)
    assert (floats - resize_batch(255 * images.byte(), (32, 32), resize) / 255).abs().mean() < 0.005


def test_a_thin_strip_is_not_scaled_whole(tmp_path):
    strip = np.zeros((1, 60_000), np.uint8)
    strip[:, 29_990:30_010] = 200
    Image.fromarray(strip).save(tmp_path / "strip.png")
    image_format = ImageFormat(1, 224, 224, resize=Resize("center", 0.875))
    assert torch.equal(
        next(image_batches([str(tmp_path / "strip.png")], image_format)), torch.full((1, 1, 224, 224), 200) / 255
    )


def test_a_pair_of_sides_survives_as_a_share():
    for side in range(8, 600, 7):
        for scaled in range(side, side + 70):
            assert Resize(crop_pct=crop_pct_of(side, scaled)).target((side,)) == (scaled,)


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (ResizeChoice("centre"), "did you mean center"),
        (ResizeChoice(crop_pct=224), "0.875"),
        (ResizeChoice(interpolation="cubic"), "bicubic"),
    ],
)
def test_bad_choices(choice, message):
    with pytest.raises(ToughenError, match=message):
        choice.applied_to(Resize())
