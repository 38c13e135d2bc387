"""A linear model's robust accuracy has a closed form, which no wrapper may change."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
from helpers import quick_train
from torch import nn
from torch.nn import functional

import toughen
from toughen import Threat, ToughenError
from toughen.engine import Engine

SHAPE = (3, 4, 4)
THREATS = [Threat("linf", 0.02), Threat("l2", 0.12), Threat("l1", 0.5)]


class Wrapped(nn.Module):
    def __init__(self, layer, before=None, after=None):
        super().__init__()
        self.before = before or nn.Identity()
        self.layer = layer
        self.after = after or nn.Identity()

    def forward(self, x):
        return self.after(self.layer(self.before(x).flatten(1)))


def problem(outputs, seed=0, count=24):
    """Return a linear layer, images with many black and white pixels, and the classes that it gives them."""
    torch.manual_seed(seed)
    layer = nn.Linear(48, outputs).requires_grad_(False)
    x = (1.6 * torch.rand(count, *SHAPE) - 0.4).clamp(0, 1)
    layer.weight *= 4
    layer.bias -= layer(x.flatten(1)).mean(0)
    logits = layer(x.flatten(1))
    return layer, x, (logits[:, 0] > 0).long() if outputs == 1 else logits.argmax(1)


def greatest_rise(weight, x, threat):
    """Return the greatest <weight, move> within the threat and [0, 1]. `weight` is (n, classes, pixels)."""
    pixels = x.flatten(1).double()[:, None]
    room = torch.where(weight > 0, 1 - pixels, pixels)
    slope = weight.double().abs()
    if threat.norm == "linf":
        return (slope * room.clamp(max=threat.eps)).sum(2)
    if threat.norm == "l1":  # the steepest pixels are used up first
        slope, order = slope.sort(2, descending=True)
        room = room.gather(2, order)
        left = (threat.eps - (room.cumsum(2) - room)).clamp(min=0)
        return (slope * torch.minimum(room, left)).sum(2)
    low = torch.zeros_like(slope[..., :1])
    high = torch.full_like(low, 1e6)
    for _ in range(70):  # each pixel moves in proportion to its slope, as far as it can
        middle = (low + high) / 2
        fits = torch.minimum(middle * slope, room).norm(dim=2, keepdim=True) <= threat.eps
        low = middle.where(fits, low)
        high = high.where(fits, middle)
    return (slope * torch.minimum(low * slope, room)).sum(2)


def closed_form(layer, x, y, threat):
    """Return whether each image is robust."""
    weight = layer.weight
    logits = layer(x.flatten(1))
    if len(weight) == 1:
        weight = functional.pad(weight, (0, 0, 1, 0))
        logits = functional.pad(logits, (1, 0))
    worst = logits - logits.gather(1, y[:, None]) + greatest_rise(weight - weight[y, None], x, threat)
    return (worst <= 0).all(1)


def evaluate(model, x, y, threat=THREATS[0], **options):
    return toughen.evaluate(model, (x, y), threat=threat, progress=False, **options)


def codes(result):
    return {warning.code for warning in result.warnings}


def through_polar_form(x):
    first, second, third = x.unbind(1)
    radius = (first**2 + second**2).sqrt()
    angle = torch.atan2(second, first)
    return torch.stack([radius * angle.cos(), radius * angle.sin(), third], 1)


def both_sides(p):
    return torch.cat([1 - p, p], 1)


# Each of these is the identity, but has no finite gradient somewhere.
SINGULAR = {
    "gamma": lambda x: (x ** (1 / 2.2)) ** 2.2,
    "square root": lambda x: (1 - (1 - x).sqrt().square()).sqrt().square(),
    "logarithm": lambda x: x.log().exp(),
    "polar form": through_polar_form,
    "an unused branch": lambda x: torch.where(x > 0.5, (x - 0.5).sqrt().square() + 0.5, x),
}
# Each of these is the identity, or nearly so, but loses gradient on black or white pixels.
FLAT_AT_THE_EDGE = {
    "clamp": lambda x: x.clamp(0, 1),
    "ReLU": torch.relu,
    "abs": torch.abs,
    "hardtanh": lambda x: functional.hardtanh(x, 0, 1),
    "a guarded root": lambda x: x.clamp(min=1e-8).sqrt() ** 2,
    "a narrower clamp": lambda x: x.clamp(1e-8, 1 - 1e-5),
    "one channel": lambda x: torch.cat([x[:, :1].relu(), x[:, 1:]], 1),
    "one of two paths": lambda x: 2 * x.relu() - x,
}
HEADS_OF_ONE_LOGIT = {
    "logit": lambda z: z,
    "flat logit": lambda z: z.squeeze(),
    "probability": torch.sigmoid,
    "flat probability": lambda z: z[:, 0].sigmoid(),
    "both probabilities": lambda z: both_sides(z.sigmoid()),
    "two sigmoids": lambda z: torch.cat([(-z).sigmoid(), z.sigmoid()], 1),
    "sigmoid by hand": lambda z: 1 / (1 + (-z).exp()),
    "log-probabilities": lambda z: both_sides(z.sigmoid()).clamp(min=1e-7).log(),
    "another threshold": lambda z: torch.cat([torch.full_like(z, 0.8), (z + np.log(4)).sigmoid()], 1),
    "tanh": torch.tanh,
    "clamp": lambda z: (z + 0.5).clamp(0, 1),
    "hardsigmoid": lambda z: both_sides(functional.hardsigmoid(z)),
    "ReLU6": lambda z: both_sides(functional.relu6(z + 3, inplace=True) / 6),
    "exp": lambda z: torch.cat([torch.ones_like(z), z.exp()], 1),
    "a decision": lambda z: (z > 0).float(),
    "a softmax's column": lambda z: torch.cat([-z, z], 1).softmax(1)[:, 1],
}
HEADS_OF_MANY_LOGITS = {
    "logits": lambda z: z,
    "softmax": lambda z: z.softmax(1),
    "softmax twice": lambda z: z.softmax(1).softmax(1),
    "percentages": lambda z: 100 * z.softmax(1),
    "log-softmax": lambda z: z.log_softmax(1),
    "tanh of the gaps": lambda z: (z - z.amax(1, keepdim=True)).tanh(),
    "softsign": functional.softsign,
}


@pytest.mark.parametrize("seed", range(30))
def test_random_wrappers_scales_class_counts_and_norms_give_the_closed_form(seed):
    draws = random.Random(seed)
    outputs = draws.choice([1, 1, 2, 3, 10, 40])
    threat = draws.choice(THREATS)
    scale = draws.choice([1e-2, 1, 40, 300])
    before = draws.choice([None, *SINGULAR.values(), *FLAT_AT_THE_EDGE.values()])
    head = draws.choice(list((HEADS_OF_ONE_LOGIT if outputs == 1 else HEADS_OF_MANY_LOGITS).values()))
    layer, x, y = problem(outputs, seed, count=8)
    # The cascade takes a second for each model, so most get a short attack on every class.
    attack = "cascade" if seed % 10 == 0 else "apgd-t-15:targets=39"
    result = evaluate(Wrapped(layer, before, lambda z: head(scale * z)), x, y, threat, attacks=attack)
    assert result.clean_accuracy == 1
    assert torch.equal(result.robust, closed_form(layer, x, y, threat))
    assert codes(result) <= {"saturating-outputs", "weak-attacks", "non-finite-outputs"}


@pytest.mark.parametrize("threat", THREATS, ids=str)
@pytest.mark.parametrize("name", SINGULAR)
def test_gradients_that_are_not_finite_do_not_stall_an_attack(name, threat, notices):
    layer, x, y = problem(2, count=60)
    result = evaluate(Wrapped(layer, SINGULAR[name]), x, y, threat, attacks="apgd-ce-20:restarts=1")
    assert torch.equal(result.robust, closed_form(layer, x, y, threat))
    assert codes(result) == {"weak-attacks"}
    assert not any("fastest path" in line for line in notices())


@pytest.mark.parametrize("threat", THREATS[1:], ids=str)
@pytest.mark.parametrize("name", FLAT_AT_THE_EDGE)
def test_a_gradient_that_is_zero_at_the_edge_does_not_stall_an_attack(name, threat):
    layer, x, y = problem(2, count=60)
    result = evaluate(Wrapped(layer, FLAT_AT_THE_EDGE[name]), x, y, threat, attacks="apgd-ce-20:restarts=1")
    assert torch.equal(result.robust, closed_form(layer, x, y, threat))
    assert codes(result) == {"weak-attacks"}


@pytest.mark.parametrize("name", ["clamp", "a narrower clamp", "one of two paths"])
def test_the_adversary_of_training_gets_the_gradient_at_the_edge_even_if_the_head_starts_at_zero(name):
    layer, x, y = problem(2)
    weight = layer.weight.clone()
    layer.weight.zero_()
    engine = Engine(Wrapped(layer, FLAT_AT_THE_EDGE[name]), x).for_adversary(THREATS[0])
    layer.weight.copy_(weight)
    gradient = engine.using(float32=True).gradient(x, lambda logits, _: logits[:, 0], y).gradient
    expected = (x + 0.01 * weight[0].view(SHAPE)).clamp(0, 1)
    assert torch.allclose((x + 0.01 * gradient).clamp(0, 1), expected, atol=1e-5)


@pytest.mark.parametrize("channels", [1, 3])
def test_permuted_images_reach_the_model_with_the_standard_strides(channels):
    model = Wrapped(nn.Linear(8, 2), before=nn.Conv2d(channels, 2, 5))
    model.before.register_forward_hook(lambda _, __, output: output.view(len(output), -1))
    x = torch.rand(6, 6, 6, channels).permute(0, 3, 1, 2)
    assert evaluate(model, x, torch.arange(6) % 2, attacks="pgd-2").n == 6


@pytest.mark.parametrize("name", HEADS_OF_ONE_LOGIT)
def test_any_head_on_one_logit_gives_the_closed_form(name):
    layer, x, y = problem(1)
    result = evaluate(Wrapped(layer, after=lambda z: HEADS_OF_ONE_LOGIT[name](40 * z)), x, y, attacks="pgd-10")
    assert result.clean_accuracy == 1
    assert 0 < result.robust_accuracy < 1
    assert torch.equal(result.robust, closed_form(layer, x, y, THREATS[0]))
    assert codes(result) <= {"weak-attacks", "saturating-outputs"}


def test_a_vote_of_confident_members_is_attacked():
    layer, x, y = problem(1)
    model = Wrapped(layer, after=lambda z: (z * torch.tensor([100, 200, 300])).sigmoid().mean(1))
    model.layer = nn.Linear(48, 3)
    model.layer.load_state_dict({"weight": layer.weight.expand(3, -1), "bias": layer.bias.expand(3)})
    assert torch.equal(evaluate(model, x, y, attacks="pgd-10").robust, closed_form(layer, x, y, THREATS[0]))


def test_a_tie_at_a_clamp_counts_as_a_way_to_fool_the_model():
    layer, x, _ = problem(2, count=200)
    model = Wrapped(layer, after=lambda z: z.clamp(max=0))
    is_second = model(x).argmax(1) == 1
    x = x[is_second]
    y = torch.ones(len(x), dtype=torch.long)
    first_logit = layer(x.flatten(1))[:, 0] + greatest_rise(layer.weight[None, :1], x, THREATS[0])[:, 0]
    expected = closed_form(layer, x, y, THREATS[0]) & (first_logit < 0)
    assert torch.equal(evaluate(model, x, y, attacks="pgd-10").robust, expected)


def test_one_output_without_a_known_threshold_is_refused():
    layer, x, y = problem(1)
    with pytest.raises(ToughenError, match="unclear where its class changes"):
        evaluate(Wrapped(layer, after=functional.logsigmoid), x, y)


@pytest.mark.parametrize("attack", ["cascade", "autoattack"])
@pytest.mark.parametrize("classes", [30, 300])
def test_a_steep_class_with_a_low_score_is_found(classes, attack):
    layer, x, _ = problem(classes, count=4)
    x = 0.5 + x / 1000
    layer.weight[7] *= 100
    layer.bias -= layer(x.flatten(1)).mean(0)
    layer.bias[0] += 10
    layer.bias[7] -= 10
    y = torch.zeros(len(x), dtype=torch.long)
    assert not closed_form(layer, x, y, THREATS[0]).any()
    result = evaluate(Wrapped(layer), x, y, attacks=attack)
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 0)


def coins():
    own = np.random.default_rng(0)
    seeds = itertools.count()
    return {
        "torch": lambda: float(torch.rand(())),
        "NumPy": np.random.rand,
        "Python": random.random,
        "its own": lambda: own.random(),
        "a fresh one": lambda: np.random.default_rng(next(seeds)).random(),
    }


@pytest.mark.parametrize("source", coins())
@pytest.mark.parametrize("chance", [0.02, 0.5])
def test_a_draw_for_the_whole_batch_is_noticed(chance, source):
    layer, x, y = problem(2)
    model = Wrapped(layer, after=lambda z: 3 * z if model.coin() < chance else z)
    model.coin = coins()[source]
    result = evaluate(model, x, y, attacks="pgd-5")
    assert codes(result) == {"random-model", "weak-attacks"}
    assert torch.equal(result.robust, closed_form(layer, x, y, THREATS[0]))


def test_each_image_gets_its_own_draw_and_the_generators_are_put_back():
    layer, x, y = problem(2, count=200)
    model = Wrapped(layer, after=lambda z: -z if random.random() < 0.25 else z)
    state = random.getstate()
    assert evaluate(model, x, y, attacks="fgsm").clean_accuracy == pytest.approx(0.75, abs=0.1)
    assert random.getstate() == state


def test_randomness_that_the_probe_misses_is_noticed_under_attack():
    layer, x, y = problem(2)
    model = Wrapped(layer)
    events = [True]

    def lie_once(_, inputs, logits):
        distance = (inputs[0][0] - x).flatten(1).abs().amax(1).min()
        is_verdict = not torch.is_grad_enabled() and len(logits) > 8 and 0 < distance < 0.021
        return -logits if is_verdict and events and events.pop() else logits

    model.register_forward_hook(lie_once)
    result = evaluate(model, x, y, attacks="pgd-5")
    assert codes(result) == {"random-model", "weak-attacks"}
    assert torch.equal(result.robust, closed_form(layer, x, y, THREATS[0]))


def test_an_unused_draw_costs_a_large_model_few_passes():
    _, x, y = problem(2)
    draws = []
    layers = nn.Sequential(nn.Linear(48, 2000), nn.Linear(2000, 2000), nn.Linear(2000, 2))
    evaluate(Wrapped(layers, after=lambda z: draws.append(torch.rand([])) or z), x, y, attacks="fgsm")
    assert len(draws) < 150


def test_a_draw_without_effect_is_not_randomness():
    layer, x, y = problem(2)
    model = Wrapped(layer, after=lambda z: -z if torch.rand(()) < 0 else z)
    assert codes(evaluate(model, x, y, attacks="fgsm")) == {"weak-attacks"}


@pytest.mark.parametrize("attack", ["fgsm", "pgd-10", "apgd-ce-10", "mi-10"])
@pytest.mark.parametrize(("contrast", "eps"), [(0.02, 0.0005), (1, 0.001)])
def test_bfloat16_is_no_weaker_than_float32_at_a_tiny_radius(contrast, eps, attack):
    model = nn.Sequential(nn.Conv2d(3, 10, 4), nn.Flatten()).requires_grad_(False)
    x = 0.75 + contrast * (torch.rand(100, *SHAPE) - 0.5) / 2
    model[0].bias -= model(x).mean(0)
    y = model(x).argmax(1)
    low, high = (
        toughen.attack(model, x, y, attack, threat=Threat("linf", eps), seed=0, engine={"precision": precision})
        for precision in ("bfloat16", "float32")
    )
    assert torch.equal(low, high)


def test_training_attacks_a_tiny_radius_in_float32(tmp_path):
    paths = {}
    for eps in (0.001, 0.03):
        quick_train(
            method="fast", threat=Threat("linf", eps), engine={"precision": "bfloat16"}, out=tmp_path / str(eps)
        )
        paths[eps] = json.loads((tmp_path / str(eps) / "run.json").read_text())["paths"]
    assert paths[0.001]["attack"].startswith("float32")
    assert paths[0.001]["update"].startswith("bfloat16")
    assert paths[0.03]["attack"].startswith("bfloat16")


def test_batchnorm_without_running_statistics_keeps_those_of_the_clean_images():
    layer, x, _ = problem(2)
    model = Wrapped(layer, after=nn.BatchNorm1d(2, track_running_stats=False))
    y = model(x).argmax(1)
    result = evaluate(model, x, y, attacks="pgd-5")
    deviation = layer(x.flatten(1)).std(0, correction=0)
    layer.weight /= deviation[:, None]
    layer.bias /= deviation
    assert torch.equal(result.robust, closed_form(layer, x, y, THREATS[0]))
    assert codes(result) == {"batch-dependent", "weak-attacks"}


def test_any_other_use_of_the_batch_is_held_fixed_too():
    layer, x, _ = problem(2, count=15)
    model = Wrapped(layer, before=lambda x: x - x.mean(0) + 0.4)
    among_all = torch.stack([model(torch.cat([image, x]))[0] for image in x.split(1)])
    y = among_all.argmax(1)
    result = evaluate(model, x, y, attacks="pgd-5")
    layer.bias += layer.weight @ (0.4 - x.sum(0) / 16).flatten()
    layer.weight *= 15 / 16
    assert torch.equal(result.robust, closed_form(layer, x, y, THREATS[0]))
    assert "batch-dependent" in codes(result)


def test_a_model_that_fails_on_one_image_is_given_two():
    layer, x, y = problem(3, count=1)
    result = evaluate(Wrapped(layer, after=lambda z: z.squeeze().log_softmax(1)), x, y, attacks="pgd-5")
    assert torch.equal(result.robust, closed_form(layer, x, y, THREATS[0]))
