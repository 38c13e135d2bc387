import copy
import io

import numpy as np
import pytest
import torch
from helpers import blobs, linear_net, quick_train, read_split, tiny_net
from PIL import Image
from torch import nn
from torch.nn.functional import pad

import toughen
from toughen import Threat, ToughenError
from toughen.attacks import middle_layer
from toughen.models import build

THREAT = Threat("linf", 16 / 255)


@pytest.fixture(scope="module")
def digits():
    """A small natural model, 8-bit test digits, and their true robust accuracy."""
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 10)
    )
    model = toughen.train(
        network, "digits", method="natural", epochs=8, lr=0.005, device="cpu", progress=False
    ).model
    test = read_split("digits", "test", 100)
    data = (255 * test.images).round() / 255, test.labels
    truth = evaluate(model, data)
    assert 0.2 < truth.robust_accuracy < truth.clean_accuracy - 0.15
    assert truth.warnings == []
    return model, data, truth


def evaluate(model, data, **options):
    return toughen.evaluate(model, data, **{"threat": THREAT, "progress": False} | options)


class Around(nn.Module):
    def __init__(self, model, before=None, after=None):
        super().__init__()
        self.model, self.before, self.after = model, before or nn.Identity(), after or nn.Identity()

    def forward(self, x):
        return self.after(self.model(self.before(x)))


def steep_steps(x):
    return ((255 * x).floor() + torch.sigmoid(1e4 * ((255 * x).frac() - 0.5))) / 255


def softmax_by_hand(z):
    powers = (1000 * (z - z.amax(1, keepdim=True))).exp()
    return powers / powers.sum(1, keepdim=True)


DISGUISES = {
    "probabilities": ({"after": lambda z: (1000 * z).softmax(1)}, "probabilities"),
    "clamped probabilities": ({"after": lambda z: (1000 * z).softmax(1).clamp(min=1e-7)}, "probabilities"),
    "their logarithm": ({"after": lambda z: ((1000 * z).softmax(1) + 1e-9).log()}, "saturate"),
    "a mean of two": ({"after": lambda z: ((500 * z).softmax(1) + (900 * z).softmax(1)) / 2}, "probabilities"),
    "a softmax by hand": ({"after": softmax_by_hand}, "probabilities"),
    "one-hot": ({"after": lambda z: nn.functional.one_hot(z.argmax(1), 10).float()}, "probabilities"),
    "a cast and a border": (
        {"before": lambda x: pad((255 * x + 0.5).byte(), [1] * 4)[..., 1:-1, 1:-1] / 255},
        "masked",
    ),
    "inference mode": ({"before": torch.inference_mode()(lambda x: x * 1)}, "masked"),
    "huge logits": ({"after": lambda z: 1e4 * z}, "huge"),
    "rounding": ({"before": lambda x: (255 * x).round() / 255}, "masked"),
    "a cast": ({"before": lambda x: (255 * x + 0.5).byte() / 255}, "masked"),
    "NumPy": ({"before": lambda x: torch.from_numpy(x.detach().numpy().copy())}, "masked"),
    "a false gradient": ({"before": lambda x: 2 * x.detach() - x}, "masked"),
    "steep steps": ({"before": steep_steps}, "masked"),
    "rounded logits": ({"after": lambda z: (100 * z).round()}, "masked"),
    "noise": ({"before": lambda x: x + 0.01 * torch.randn_like(x)}, "random"),
}


@pytest.mark.parametrize("name", DISGUISES)
@pytest.mark.slow
def test_a_disguise_is_named_and_does_not_raise_the_figure(digits, name):
    (model, data, truth), (disguise, word) = digits, DISGUISES[name]
    result = evaluate(Around(model, **disguise), data)
    assert result.robust_accuracy == pytest.approx(truth.robust_accuracy, abs=0.05 if name == "noise" else 0.021)
    assert any(word in warning for warning in result.warnings)


def test_without_any_gradient_random_search_takes_over(digits):
    model, (x, y), truth = digits
    result = evaluate(Around(model, after=torch.Tensor.detach), (x[:40], y[:40]))
    assert result.robust.sum() <= truth.robust[:40].sum() + 1
    assert "square" in result.broken_by
    assert any("zero" in warning for warning in result.warnings)


def test_a_random_model_without_gradients_is_still_attacked(digits):
    model, (x, y), _ = digits
    result = evaluate(
        Around(model, lambda x: x + 0.003 * torch.randn_like(x), torch.Tensor.detach), (x[:12], y[:12]), eps=0.2
    )
    assert result.robust_accuracy < 0.2 < 0.8 < result.clean_accuracy


def test_more_attacks_are_not_more_chances_for_a_random_model_to_fail(digits):
    model, data, _ = digits
    noisy = Around(model, lambda x: x + 0.3 * torch.randn_like(x))
    result = evaluate(noisy, data, attacks="fgsm,pgd-1,pgd-2,cw-1,cw-2", eps=1e-6)
    assert result.robust_accuracy == result.clean_accuracy < 0.9


def test_odd_but_valid_models(digits):
    model, (x, y), truth = digits
    squeezed = evaluate(Around(model, after=torch.Tensor.squeeze), (x[:1], y[:1]), attacks="pgd-5,square-5")
    assert squeezed.clean[0] == truth.clean[0]
    double = evaluate(copy.deepcopy(model).double(), (x, y), attacks="fab-t-10", mean=0, std=1)
    assert truth.robust_accuracy <= double.robust_accuracy < truth.clean_accuracy


def test_a_useless_source_and_a_radius_past_the_image_are_named(digits):
    assert any("chance" in line for line in evaluate(*digits[:2], attacks="fgsm", sources=tiny_net(10, 1)).warnings)
    with pytest.raises(ToughenError, match="128/255"):
        evaluate(*digits[:2], threat=Threat("l2", 128))


def test_a_constant_model_is_named(digits):
    model, data, _ = digits
    result = evaluate(Around(model, after=lambda z: 0 * z + torch.arange(10)), data, attacks="pgd-2")
    assert any("constant" in warning for warning in result.warnings)


def test_the_result_says_what_broke_each_image(digits):
    _, _, truth = digits
    assert [name == "clean" for name in truth.broken_by] == (~truth.clean).tolist()
    assert "apgd-ce" in truth.broken_by
    assert torch.equal(truth.robust, truth.attacks["cascade"].robust)
    assert truth.attacks["cascade"].backward_passes > truth.n


@pytest.mark.parametrize("threat", [THREAT, Threat("linf", 0.07), Threat("l2", 0.4), Threat("l1", 1.5)], ids=str)
@pytest.mark.slow
def test_saved_images_are_still_adversarial(digits, threat, tmp_path):
    model, data, _ = digits
    x, y = (tensor[:40] for tensor in data)
    result = evaluate(model, (x, y), threat=threat, save=tmp_path)
    files, broken = sorted(tmp_path.iterdir()), int((result.clean & ~result.robust).sum())
    index = [int(file.name[:5]) for file in files]
    read = torch.tensor(np.stack([Image.open(io.BytesIO(file.read_bytes())) for file in files]))[:, None] / 255
    assert broken >= len(files) >= 0.75 * broken > 0
    assert (len(files) < broken) == any("not saved" in warning for warning in result.warnings)
    assert (model(read).argmax(1) != y[index]).all()
    assert threat.measure(read - x[index]).max() <= threat.eps + 1e-5
    with pytest.raises(ToughenError, match="already holds"):
        evaluate(model, (x, y), save=tmp_path)


@pytest.mark.parametrize("name", ["pgd-20", "cw-20", "apgd-ce-30", "square-400", "mi-20"])
def test_only_the_target_counts(digits, name):
    model, (x, y), _ = digits
    wide, target = Threat("linf", 0.5), (y + 3) % 10
    assert (
        model(toughen.attack(model, x, y, name, threat=wide, target=target)).argmax(1) == target
    ).float().mean() > 0.85
    aimed, free = (
        evaluate(model, (x, y), attacks=name + option, eps=0.1) for option in (":target=least-likely", "")
    )
    assert aimed.robust_accuracy > free.robust_accuracy + 0.2
    assert any("target" in warning for warning in aimed.warnings)


def test_a_fixed_target_spares_its_own_class(digits):
    model, (x, y), truth = digits
    result = evaluate(model, (x, y), attacks="pgd-20:target=4", eps=0.9)
    assert torch.equal(result.robust, truth.clean & (y == 4))
    with pytest.raises(ToughenError, match="own targets"):
        evaluate(model, (x, y), attacks="cascade:target=4")


@pytest.fixture(scope="module")
def sources():
    settings = {"method": "natural", "epochs": 3, "lr": 0.004, "device": "cpu", "progress": False}
    return [toughen.train("smallcnn", "digits", seed=seed, **settings) for seed in range(2)]


@pytest.mark.parametrize("name", ["pgd-10", "mi-10", "di-10", "vmi-5", "pgd-10:ila", "mi-10:ila=auto", "cascade"])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.slow
def test_transfer_never_asks_the_target_for_a_gradient(digits, sources, name, count):
    model, (x, y), _ = digits
    data = x[:30], y[:30]
    options = {"attacks": name, "sources": sources[:count], "eps": 0.25}
    result, sealed = (
        evaluate(model, data, **options),
        evaluate(Around(model, after=torch.Tensor.detach), data, **options),
    )
    assert result.robust_accuracy < result.clean_accuracy - 0.1
    assert torch.equal(result.robust, sealed.robust)
    assert any("other models" in warning for warning in result.warnings)


def test_momentum_matches_torchattacks(digits):
    torchattacks = pytest.importorskip("torchattacks")
    model, (x, y), _ = digits
    model, x = Around(quick_train(tiny_net(10, 1).double(), (x, y), method="natural").model), x.double()
    expected = torchattacks.MIFGSM(model, THREAT.eps, THREAT.eps / 10, 10)(x, y)
    torch.testing.assert_close(toughen.attack(model, x, y, "mi-10", threat=THREAT), expected)


def test_ila_climbs_the_seeds_own_shift():
    # In a linear layer W, ILA's optimum is the sign of W'W (seed - x).
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 20), nn.Linear(20, 3)).double()
    x = 0.2 + 0.6 * blobs(dtype=torch.float64)[0]
    y, weight = model(x).argmax(1), model[1].weight.detach()
    seed, refined = (toughen.attack(model, x, y, name, threat=THREAT) for name in ("fgsm", "fgsm:ila=1"))
    torch.testing.assert_close(
        refined, x + THREAT.eps * ((seed - x).flatten(1) @ weight.T @ weight).sign().view_as(x)
    )
    assert [middle_layer(build(name, (3, 32, 32), 10)) for name in ("wrn-28-1", "preactresnet18")] == ["layer2"] * 2


@pytest.mark.slow
def test_a_sweep_agrees_with_single_runs_and_reuses_its_work(digits):
    model, (x, y), _ = digits
    data = x[:50], y[:50]
    results = toughen.sweep(model, data, threats="linf:0.1,0.03,16/255,l2:0.3", progress=False)
    alone = [evaluate(model, data, threat=result.threat) for result in results]
    assert [str(result.threat) for result in results] == ["linf 0.1", "linf 0.03", "linf 16/255", "l2 0.3"]
    for ours, single in zip(results, alone, strict=True):
        assert ours.robust_accuracy == pytest.approx(single.robust_accuracy, abs=0.011)
    assert (results[0].robust <= results[2].robust).all()
    near, far = toughen.sweep(model, data, threats="linf:0.1,0.2", attacks="fgsm")
    assert far.attacks["fgsm"].backward_passes == near.robust.sum() < near.clean.sum()


def test_passes_do_not_grow_with_the_class_count():
    passes = []
    for classes in (10, 100):
        model, x = linear_net((1, 6, 6), classes), torch.rand(10, 1, 6, 6, dtype=torch.float64)
        result = evaluate(model, (x, model(x).argmax(1)), attacks="apgd-t-10,fab-t-10", eps=1e-7)
        passes.append([score.backward_passes for score in result.attacks.values()])
    assert passes == [[900, 900]] * 2


def test_an_attack_in_the_wrong_norm_is_refused(digits):
    with pytest.raises(ToughenError, match="l2 only"):
        evaluate(*digits[:2], attacks="cw-l2")
