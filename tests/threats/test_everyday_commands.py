"""The threats that are no norm, in every command."""

import copy

import numpy as np
import pytest
import torch
from helpers import blobs, linear_net, quick_train, same_weights, tiny_net
from PIL import Image
from torch import nn
from torchvision.transforms.v2 import functional

import toughen
from toughen import ToughenError
from toughen.attacks import margin
from toughen.attacks.patch import cascade
from toughen.threats import parse_threats

THREATS = parse_threats("patch:4/64,rotation:3,blur:0.6,noise:0.03,jpeg:90,brightness:10/255")
PATCH, ROTATION, BLUR = THREATS[:3]


@pytest.fixture(autouse=True)
def _short_random_search(monkeypatch):
    monkeypatch.setattr(cascade, "_TRIAL_QUERIES", 10)
    monkeypatch.setattr(cascade, "_FULL_QUERIES", 400)


@pytest.fixture
def problem():
    """A linear model, 8-bit images and the classes that it gives them."""
    x = torch.randint(256, (40, 3, 8, 8)) / 255
    model = linear_net().float()
    model[1].bias.data -= model(x).mean(0).detach()
    return model, x, model(x).argmax(1)


def evaluate(model, x, y, threat, **options):
    return toughen.evaluate(model, (x, y), threat=threat, progress=False, **options)


class NumpyModel(nn.Module):
    """Gives the same answers as `model`, without any gradient."""

    def __init__(self, model):
        super().__init__()
        self.weight, self.bias = (tensor.detach().numpy() for tensor in model.parameters())

    def forward(self, x):
        return torch.from_numpy(x.detach().flatten(1).numpy() @ self.weight.T + self.bias)


@pytest.mark.parametrize("threat", THREATS, ids=str)
def test_saved_images_lie_inside_the_threat_and_fool_the_model(threat, problem, tmp_path):
    model, x, y = problem
    result = evaluate(model, x, y, threat, save=tmp_path / "images")
    files = sorted((tmp_path / "images").glob("*.png"))
    assert len(files) > 0.7 * (~result.robust).sum() > 0
    for file in files:
        row = int(file.name[:5])
        image = torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1)[None] / 255
        assert threat.allows(x[row : row + 1], image)
        assert model(image).argmax(1) != y[row]


def test_attack_returns_each_images_worst_angle(problem):
    model, x, y = problem
    angles = [half / 2 for half in range(-6, 7) if half]
    margins = [
        margin(model(functional.rotate(x, angle, mode)), y) for angle in angles for mode in ("bilinear", "nearest")
    ]
    worst = torch.stack(margins).amax(0)
    assert torch.allclose(margin(model(toughen.attack(model, x, y, threat=ROTATION)), y), worst, atol=1e-5)
    attacker = toughen.Attacker(model, "pgd-24", threat=ROTATION)
    assert torch.allclose(margin(model(attacker(x, y)), y), worst, atol=1e-5)


@pytest.mark.parametrize("name", ["pgd-3", "cw-3", "pgd-3:loss=dlr:restarts=2"])
def test_pgd_finds_a_linear_models_best_patch(name, problem):
    model, x, y = problem
    assert torch.equal(evaluate(model, x, y, PATCH, attacks=name).robust, evaluate(model, x, y, PATCH).robust)


@pytest.mark.parametrize("threat", [PATCH, ROTATION], ids=str)
def test_a_targeted_attack_reaches_its_class(threat):
    x = torch.rand(40, 3, 8, 8)
    model = linear_net(classes=4).float()
    model[1].bias.data -= model(x).mean(0).detach()
    y = model(x).argmax(1)
    found = toughen.attack(model, x, y, "cascade", threat=threat, target=2)
    assert threat.allows(x, found).all()
    assert (model(found).argmax(1) == 2).sum() > (y == 2).sum()


def test_a_model_without_gradients_is_warned_of_only_where_they_matter(problem):
    model, x, y = problem
    hidden = NumpyModel(model)
    blurred = evaluate(hidden, x, y, BLUR)
    assert torch.equal(blurred.robust, evaluate(model, x, y, BLUR).robust)
    assert blurred.warning_codes == []
    patched = evaluate(hidden, x, y, PATCH)
    assert "no-gradient" in patched.warning_codes
    assert patched.robust_accuracy <= evaluate(model, x, y, PATCH).robust_accuracy + 0.15


def test_an_own_attack_counts_only_inside_the_patch(problem):
    def everywhere(model, x, y, threat):
        x.requires_grad_()
        (gradient,) = torch.autograd.grad(margin(model(x), y).sum(), x)
        return (gradient > 0).float()

    def projected(model, x, y, threat):
        return threat.project(x, everywhere(model, x, y, threat)).detach()

    result = evaluate(*problem, PATCH, attacks=[everywhere, projected])
    assert result.attacks["everywhere"].robust_accuracy == 1
    assert result.attacks["everywhere"].outside_threat == 40
    assert result.attacks["projected"].robust_accuracy < 0.8
    assert result.attacks["projected"].outside_threat == 0


@pytest.mark.parametrize(
    ("threat", "attack", "message"),
    [
        (PATCH, "autoattack", "autoattack cannot search the threat patch 0.0625; use the attack cascade"),
        (PATCH, "pgd-5:ila", "ILA needs a norm"),
        (PATCH, "pgd-5:step=0.01", "drop the attack's option step"),
        (BLUR, "pgd-20", "pgd-20 cannot search the threat blur 0.6"),
        (ROTATION, lambda model, x, y, threat: x, "cannot search the threat rotation 3"),
    ],
)
def test_an_attack_that_does_not_suit_is_refused(threat, attack, message, problem):
    with pytest.raises(ToughenError, match=message):
        evaluate(*problem, threat, attacks=attack)


@pytest.mark.parametrize(
    ("norm", "method", "message"),
    [
        ("jpeg", "pgd", "only tests under jpeg; train against a norm, patch or rotation"),
        ("patch", "fat", "The adversary fat needs a norm, but the threat is patch 0.03; use pgd"),
        ("rotation", "free", "The adversary free needs a norm"),
    ],
)
def test_a_method_that_does_not_suit_is_refused(norm, method, message):
    with pytest.raises(ToughenError, match=message):
        toughen.train(tiny_net(), blobs(), method=method, norm=norm, progress=False)


@pytest.mark.parametrize("threat", [PATCH, ROTATION], ids=str)
def test_training_minimises_the_loss_on_the_worst_images(threat, problem):
    model, x, y = problem
    expected = nn.functional.cross_entropy(model(toughen.attack(model, x, y, threat=threat)), y).item()
    run = quick_train(model, (x, y), method="pgd", threat=threat, pgd={"steps": 24}, batch_size=40, validation=0)
    first, second = run.history
    assert first["loss"] == pytest.approx(expected, rel=1e-4)
    assert second["loss"] < first["loss"]


@pytest.mark.parametrize("threat", [PATCH, ROTATION], ids=str)
def test_a_run_warms_up_validates_and_keeps_its_threat(threat, tmp_path):
    model = tiny_net()
    settings = {"method": "trades", "threat": threat, "eps_warmup": 0.9, "validation": 0.25, "pgd": {"steps": 2}}
    run = quick_train(copy.deepcopy(model), out=tmp_path, **settings)
    again = quick_train(model, out=tmp_path, **settings)
    assert same_weights(run.model, again.model)
    assert run.history[-1]["validation_robust"] <= run.history[-1]["validation_clean"]
    assert toughen.evaluate(run, blobs(6), progress=False).threat == threat


def test_a_recipes_step_is_dropped_with_its_norm():
    run = toughen.train(
        tiny_net(), blobs(), recipe="mnist-quick", method="pgd", threat=ROTATION, epochs=1, progress=False
    )
    assert run.config.parts["pgd"] == {"steps": 5}


def test_a_report_leaves_out_what_needs_a_norm(problem, tmp_path):
    model, x, y = problem
    page = toughen.report(model, tmp_path / "page.html", data=(x, y), threat=THREATS[4], progress=False).read_text()
    assert f"{evaluate(model, x, y, THREATS[4]).robust_accuracy:.1%}" in page
    assert "JPEG file of quality 90 or better" in page
    assert "Friendly PGD needs a norm, but the threat is jpeg 90" in page


def test_a_study_has_a_column_for_each_threat(tmp_path):
    (tmp_path / "study.toml").write_text(
        """
        data = "digits"
        model = "smallcnn"
        epochs = 1
        limit = 64
        norm = "rotation"
        pgd = { steps = 2 }
        methods = ["pgd"]
        evaluation = { limit = 10 }
        columns = ["cascade", { show = "cascade", norm = "jpeg", eps = 95 }]
        """
    )
    options = {"report": False, "estimate": False, "progress": False}
    study = toughen.study(tmp_path / "study.toml", tmp_path / "out", **options)
    assert not study.failures
    (run,) = (tmp_path / "out" / "runs").iterdir()
    results = toughen.sweep(run, threats="rotation,jpeg:95", limit=10, progress=False)
    text = (tmp_path / "out" / "study.md").read_text()
    assert "rotation 15" in text
    assert "cascade at jpeg 95" in text
    assert all(f"{100 * result.robust_accuracy:.2f}" in text for result in results)
