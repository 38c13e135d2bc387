"""The threats that are no norm, against closed forms, torchvision and Pillow."""

import io
import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import blobs, linear_net, tiny_net
from PIL import Image
from scipy import ndimage

import toughen
from toughen import Threat, ToughenError
from toughen.threats import EVERYDAY, parse_threats

SMALL = parse_threats("patch:0.15,rotation:2,blur:0.6,noise:0.02,jpeg:96,brightness:0.02")
GRIDS = SMALL[1:]


def eight_bit_images(count, shape=(3, 8, 8)):
    return torch.randint(256, (count, *shape)) / 255


def centred_linear_model(x, classes):
    """Return a linear model that gives the images `x` all of its classes, and their labels."""
    model = linear_net(x.shape[1:], classes).to(x.dtype)
    model[1].bias.data -= model(x).mean(0).detach()
    return model, model(x).argmax(1)


def evaluate(model, x, y, threat, **options):
    return toughen.evaluate(model, (x, y), threat=threat, progress=False, **options)


@pytest.mark.parametrize(
    ("shape", "classes", "share", "side"), [((3, 9, 7), 5, 0.07, 2), ((1, 6, 11), 12, 0.02, 1)]
)
def test_patch_verdicts_are_exact_for_a_linear_model(shape, classes, share, side):
    x = eight_bit_images(60, shape).double()
    model, y = centred_linear_model(x, classes)
    model[1].bias.data[0] += 0.6
    y = model(x).argmax(1)
    weight = model[1].weight.detach().view(classes, *shape)
    robust = torch.ones_like(y, dtype=torch.bool)
    for target, top, left in itertools.product(
        range(classes), range(shape[1] - side + 1), range(shape[2] - side + 1)
    ):
        window = (..., slice(top, top + side), slice(left, left + side))
        patched = x.clone()
        patched[window] = (weight[target] > weight[y])[window].double()
        robust &= model(patched).argmax(1) == y
    result = evaluate(model, x, y, Threat("patch", share))
    assert 0.1 < robust.double().mean() < 0.9
    assert torch.equal(result.robust, robust)
    assert set(result.broken_by) == {None, "patch-gradient"}


def test_brightness_verdicts_are_exact_for_a_linear_model():
    """Between two 8-bit levels no pixel starts to clip, so no shift in between is worse."""
    x = eight_bit_images(200).double()
    model, y = centred_linear_model(x, classes=3)
    shifts = torch.linspace(-0.3, 0.3, 2001).tolist()
    robust = torch.stack([model((x + shift).clamp(0, 1)).argmax(1) == y for shift in shifts]).all(0)
    assert 0.1 < robust.double().mean() < 0.9
    assert torch.equal(evaluate(model, x, y, Threat("brightness", 0.3)).robust, robust)


def by_pillow_jpeg(x, quality):
    decoded = []
    for image in (255 * x).round().byte().permute(0, 2, 3, 1).numpy():
        file = io.BytesIO()
        Image.fromarray(image).save(file, "JPEG", quality=quality)
        decoded.append(np.array(Image.open(file)))
    return torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2) / 255


def independent_forms(name, x):
    """Return a threat, and its stated grid as other libraries compute it."""
    if name == "rotation":
        angles = [sign * angle for angle in (*np.arange(0.5, 6, 0.5), 5.8) for sign in (1, -1)]
        options = {"axes": (3, 2), "reshape": False, "mode": "grid-constant"}
        forms = [ndimage.rotate(x.numpy(), angle, order=order, **options) for angle in angles for order in (0, 1)]
        return Threat(name, 5.8), forms
    if name == "blur":
        sigmas = [tenths / 10 for tenths in range(1, 7)]
        options = {"axes": (2, 3), "mode": "mirror", "radius": 3}
        return Threat(name, 0.6), [ndimage.gaussian_filter(x.numpy(), sigma, **options) for sigma in sigmas]
    return Threat(name, 90), [by_pillow_jpeg(x, quality).numpy() for quality in range(90, 101)]


@pytest.mark.parametrize("name", ["rotation", "blur", "jpeg"])
def test_a_grids_verdicts_match_other_libraries(name):
    x = eight_bit_images(100, (3, 10, 14))
    model, y = centred_linear_model(x, classes=4)
    threat, forms = independent_forms(name, x)
    robust = torch.stack([model(torch.from_numpy(form)).argmax(1) == y for form in forms]).all(0)
    result = evaluate(model, x, y, threat)
    assert 0.1 < robust.double().mean() < 0.95
    assert torch.equal(result.robust, robust)
    assert result.attacks["cascade"].backward_passes == 0


def test_noise_has_its_deviation_and_differs_between_images_but_not_between_batches():
    x = 0.4 + 0.2 * eight_bit_images(6, (3, 32, 32))
    noise = EVERYDAY["noise"]
    added = torch.cat([noise.transform(x, (0.05, draw)) - x for draw in range(2)]).flatten(1)
    assert added.std(1) == pytest.approx(torch.full((12,), 0.05), rel=0.06)
    assert (added.corrcoef() - torch.eye(12)).abs().max() < 0.1
    assert torch.equal(noise.transform(x[4:5], (0.05, 0)), noise.transform(x, (0.05, 0))[4:5])


@pytest.mark.parametrize("shape", [(1, 5, 13), (3, 2, 4), (3, 1, 7)])
@pytest.mark.parametrize("threat", SMALL, ids=str)
def test_samples_and_projections_are_allowed_and_other_images_are_not(threat, shape):
    x = eight_bit_images(8, shape)
    other = torch.rand_like(x)
    sampled = threat.sample(x, torch.Generator().manual_seed(0))
    for allowed in (x, sampled, threat.project(x, other), threat.round_to_eight_bits(x, sampled)):
        assert threat.allows(x, allowed).all()
    assert not torch.equal(sampled, x)
    assert torch.allclose(threat.project(x, sampled), sampled, atol=1e-6)
    assert not threat.allows(x, other).any()
    assert not threat.allows(x, torch.full_like(x, torch.nan)).any()


@pytest.mark.parametrize("threat", SMALL, ids=str)
def test_a_harsher_change_is_not_allowed(threat):
    x = eight_bit_images(4)
    harsher = threat.scaled(3)
    if threat.norm == "patch":
        changed = harsher.sample(x, torch.Generator().manual_seed(0))
    else:
        changed = harsher.kind.transform(x, harsher.kind.settings(harsher.eps)[0])
    assert harsher.allows(x, changed).all()
    assert not threat.allows(x, changed).any()


def test_a_patch_is_one_square_of_at_most_its_share():
    x = torch.zeros(3, 3, 32, 32)
    changed = x.clone()
    changed[0, :, 27:, :5] = 1
    changed[1, 0, 3, 10:16] = 1
    changed[2, 0, 0, 0] = changed[2, 2, 9, 0] = 1
    assert Threat("patch", 0.03).allows(x, changed).tolist() == [True, False, False]
    assert Threat("patch", "36/1024").allows(x, changed).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("name", "size", "shape", "message"),
    [
        ("patch", 3, (3, 8, 8), "such as 0.03 for 3%"),
        ("patch", 0.01, (3, 8, 8), "less than one pixel of a 8x8 image; use 1/64"),
        ("patch", 0.5, (1, 4, 16), "does not fit into a 16x4 image; use 4/16"),
        ("rotation", 200, (3, 8, 8), "0 to 180 degrees"),
        ("rotation", -5, (3, 8, 8), "size of rotation must be a finite number of 0 or more"),
        ("blur", 1e9, (3, 8, 8), "0 to 50 pixels"),
        ("noise", 8, (3, 8, 8), "did you mean 8/255"),
        ("brightness", 20, (3, 8, 8), "did you mean 20/255"),
        ("jpeg", 0.3, (3, 8, 8), "whole number from 1"),
        ("jpeg", 0, (3, 8, 8), "whole number from 1"),
        ("jpeg", 101, (3, 8, 8), "whole number from 1"),
        ("jpeg", 30, (2, 8, 8), "grey or RGB"),
    ],
)
def test_a_size_out_of_range_is_refused(name, size, shape, message):
    with pytest.raises(ToughenError, match=message):
        evaluate(tiny_net(channels=shape[0]), *blobs(4, shape=shape), Threat(name, size))


def test_a_kind_without_a_size_has_its_default():
    assert list(map(str, parse_threats("linf:4/255, JPEG,50,patch"))) == [
        "linf 4/255",
        "jpeg 30",
        "jpeg 50",
        "patch 0.03",
    ]
    result = toughen.evaluate(tiny_net(), blobs(4), norm="blur", progress=False)
    assert result.threat == Threat("blur", 1.5)


def test_curves_grow_harsher_and_stay_in_range():
    assert [threat.eps for threat in Threat("jpeg", 40).curve((3, 8, 8))] == [85, 70, 55, 40, 25, 10, 1]
    assert [threat.eps for threat in Threat("rotation", 120).curve((3, 8, 8))] == [30, 60, 90, 120, 150, 180]


def test_a_sweep_gives_each_threat_the_figure_that_it_has_alone():
    x = eight_bit_images(80)
    model, y = centred_linear_model(x, classes=3)
    threats = parse_threats(
        "jpeg:80,98,rotation:3,1,blur:0.5,noise:0.03,0.01,brightness:10/255,patch:1/64,linf:0.003"
    )
    results = toughen.sweep(model, (x, y), threats=threats, progress=False)
    for threat, result in zip(threats, results, strict=True):
        assert torch.equal(result.robust, evaluate(model, x, y, threat).robust), threat
    assert results[0].robust_accuracy < results[1].robust_accuracy


def test_torchvision_is_not_imported_before_it_is_needed():
    code = "import sys, toughen.threats; sys.exit('torchvision' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
