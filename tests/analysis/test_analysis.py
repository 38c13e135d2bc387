"""The analyses, against hand computations and closed forms."""

import base64
import io
import math

import pytest
import torch
from helpers import THREAT, blobs, linear_net, quick_train, tiny_net
from PIL import Image
from torch import nn

import toughen
from toughen.analysis import class_center_distances, mixture
from toughen.models import build


def test_center_distance_by_hand():
    # Centers (1, 0), (1, 4) and (7, 0); mean squared spreads 1, 4 and 6; squared distances 16, 36 and 52.
    points = [[0, 0], [2, 0], [1, 2], [1, 6], [4, 0], [7, 0], [10, 0]]
    labels = torch.tensor([0, 0, 3, 3, 9, 9, 9])
    expected = [(1 / 16 + 1 / 36) / 2, (4 / 16 + 4 / 52) / 2, (6 / 36 + 6 / 52) / 2]
    assert class_center_distances(torch.tensor(points), labels).tolist() == pytest.approx(expected)
    assert class_center_distances(1e3 * torch.tensor(points) + 5, labels).tolist() == pytest.approx(expected)


def test_center_distance_is_of_the_mean_map_that_enters_the_last_batch_norm(device):
    x, y = blobs(24)
    model = build("wrn-10-1", x.shape[1:], 3).eval().to(device)
    caught = []
    hook = model.bn.register_forward_pre_hook(lambda _, inputs: caught.append(inputs[0].mean((2, 3)).cpu()))
    with torch.no_grad():
        model(x.to(device))
    hook.remove()
    groups = [caught[0][y == label] for label in range(3)]
    expected = []
    for own in groups:
        spread = (own - own.mean(0)).square().sum(1).mean()
        distances = [(own.mean(0) - other.mean(0)).square().sum() for other in groups if other is not own]
        expected.append(sum(float(spread / distance) for distance in distances) / 2)
    found = toughen.analyze(model, (x, y), threat=THREAT).center_distance()
    assert found.values == pytest.approx(expected, rel=2e-2 if device.type == "cuda" else 1e-4)


def test_mixture_is_0_apart_and_1_crossed_over():
    labels = torch.arange(40) % 2
    clean = 100.0 * labels[:, None] + torch.rand(40, 3)
    assert mixture(clean, clean, labels) == 0
    assert mixture(100 - clean, clean, labels) == 1
    assert mixture(torch.cat([clean[:30], 100 - clean[30:]]), clean, labels) == 0.25


@pytest.fixture
def linear():
    """A linear model that is right on its images, each one's margin, and what a unit of radius takes from it."""
    model = linear_net()
    x = 0.25 + 0.5 * torch.rand(200, 3, 8, 8, dtype=torch.float64)
    with torch.no_grad():
        logits = model(x)
        reach = float((model[1].weight[0] - model[1].weight[1]).abs().sum())
    return model, x, logits.argmax(1), (logits[:, 0] - logits[:, 1]).abs(), reach


def test_accuracy_by_radius_and_by_class_on_a_linear_model(linear):
    model, x, y, margins, reach = linear
    threat = toughen.Threat("linf", float(margins.mean()) / reach)
    analysis = toughen.analyze(model, (x, y), threat=threat)
    curve = analysis.radius_curve()
    score = analysis.score("pgd-20")
    assert curve.radii == pytest.approx([threat.eps * step / 4 for step in range(9)])
    assert curve.accuracies == [int((margins > radius * reach).sum()) / 200 for radius in curve.radii]
    standing = margins > threat.eps * reach
    assert [(row.n, row.robust_accuracy) for row in score.per_class.values()] == [
        (int((y == label).sum()), pytest.approx(float(standing[y == label].double().mean()))) for label in (0, 1)
    ]


def test_both_sides_of_the_bound_on_a_linear_model(linear):
    model, x, y, margins, reach = linear
    threat = toughen.Threat("linf", float(margins.mean()) / reach)
    found = toughen.analyze(model, (x, y), threat=threat).risk_bound(rho=0.5)

    def bits(margin):
        return torch.log1p(torch.exp(-margin)) / math.log(2)

    left = margins - threat.eps * reach
    assert found.risk == float((left < 0).double().mean())
    assert found.clean_loss == pytest.approx(float(bits(margins).mean()))
    # The least loss of a misclassified point is 1 bit. A step of a quarter radius can pass the boundary by so much.
    overshoot = threat.eps * reach / 4
    least = float(torch.where(left < 0, 1 + 0.5, bits(left)).mean())
    most = float(torch.where(left < 0, bits(torch.tensor(-overshoot)) + 0.5, bits(left)).mean())
    assert least - 1e-9 <= found.adversarial_loss <= most
    assert found.risk <= found.bound


def test_examples_show_what_the_model_answers(linear):
    model, x, y, margins, reach = linear
    threat = toughen.Threat("linf", float(margins.mean()) / reach)
    examples = toughen.analyze(model, (x, y), threat=threat).examples(4).examples
    assert all(example.clean.right for example in examples)
    assert [example.adversarial.right for example in examples] == [False, False, True, True]
    first = int((margins < threat.eps * reach).nonzero()[0])
    assert (examples[0].label, examples[0].adversarial.name) == (str(int(y[first])), str(1 - int(y[first])))
    assert examples[0].clean.confidence == pytest.approx(float(margins[first].sigmoid()))
    pixels = bytearray(Image.open(io.BytesIO(base64.b64decode(examples[0].image))).tobytes())
    assert list(pixels) == (255 * x[first]).round().permute(1, 2, 0).flatten().tolist()


def test_maps_keep_classes_apart_and_leave_the_model_alone(device):
    x, y = blobs(60)
    x[y == 2] = 0.8 * x[y == 0] + 0.2 * x[y == 2]
    model = nn.Sequential(nn.Flatten(), nn.Sequential(nn.Linear(192, 32), nn.BatchNorm1d(32)), nn.Linear(32, 3))
    analysis = toughen.analyze(model.to(device), (x, y), threat=toughen.Threat("linf", 0.001))
    with torch.no_grad():
        embedding = analysis.embedding()
        cross_over = analysis.cross_over()
        apart = analysis.cross_over(["0", 1])
    assert cross_over.classes == ["0", "2"]
    assert apart.mixture == {"clean": 0, "friendly": 0, "pgd": 0}
    nearest = torch.cdist(torch.tensor(embedding.adversarial), torch.tensor(embedding.clean)).argmin(1)
    assert torch.equal(y[nearest], y)
    assert model.training
    assert not model[1][1].running_mean.any()
    assert all(parameter.grad is None for parameter in model.parameters())


def test_plots_hold_the_data_and_refuse_unlike_threats():
    run = quick_train(method="fat+faat", validation=0.25, epochs=3)
    curves = {
        eps: toughen.analyze(run, blobs(), threat=toughen.Threat("linf", eps)).radius_curve() for eps in (0.05, 0.1)
    }
    line = toughen.plot(curves[0.05]).axes[0].lines[-1]
    assert list(line.get_ydata()) == pytest.approx([100 * share for share in curves[0.05].accuracies])
    curve, star = toughen.plot(run).axes[0].lines
    assert list(curve.get_ydata()) == [100 * epoch["validation_robust"] for epoch in run.history]
    assert list(star.get_xdata()) == [run.best_epoch]
    line = toughen.plot({"a": run}, "backward-passes").axes[0].lines[-1]
    assert list(line.get_ydata()) == [epoch["backward_passes"] for epoch in run.history]
    with pytest.raises(toughen.ToughenError, match="differ in threat"):
        toughen.plot(curves)


def test_the_analyses_get_past_masked_gradients(linear):
    model, x, y, _, _ = linear

    class Rounding(nn.Module):
        def forward(self, x):
            return (255 * x).round() / 255

    analysis = toughen.analyze(nn.Sequential(Rounding(), model), (x, y), threat=toughen.Threat("linf", 0.1))
    assert analysis.risk_bound().risk == 1
    assert "masked-gradients" in analysis.score("pgd-5").warning_codes


def test_a_constant_model_has_no_center_distance():
    model = tiny_net().eval()
    nn.init.zeros_(model[3].weight)
    analysis = toughen.analyze(model, blobs(), threat=THREAT)
    assert math.isnan(analysis.center_distance().mean)
    assert set(analysis.embedding().clean) == {(0, 0)}
