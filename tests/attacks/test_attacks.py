"""FGSM and PGD against closed forms and a peer, the verdict, and the registry."""

import numpy as np
import pytest
import torch
from helpers import THREAT, THREATS, blobs, linear_net, quick_train
from pydantic import PositiveInt
from scipy.optimize import linprog
from scipy.stats import binomtest

import toughen
from toughen import Threat, ToughenError
from toughen.attacks import ATTACKS, AttackDefinition, AttackState, parse_attack
from toughen.engine import Engine
from toughen.evaluation import wilson_interval


def linear_case(count=12):
    """Return a two-class linear model, images, labels, and the direction that raises each image's loss."""
    model = linear_net()
    x, _ = blobs(count, dtype=torch.float64)
    x = (1.6 * x - 0.3).clamp(0, 1)
    y = model(x).argmax(1)
    weight = model[1].weight.detach()
    return model, x, y, (weight[1 - y] - weight[y]).view_as(x)


@pytest.mark.parametrize("name", ["fgsm", "pgd-10", "cw-10"])
def test_finds_a_linear_models_linf_optimum(name):
    model, x, y, rise = linear_case()
    torch.testing.assert_close(
        toughen.attack(model, x, y, name, threat=THREAT), (x + 0.05 * rise.sign()).clamp(0, 1)
    )


def test_finds_a_linear_models_l2_optimum():
    model, x, y, rise = linear_case()
    x = 0.2 + 0.6 * x  # away from the box, the optimum has a closed form
    rise = rise / rise.flatten(1).norm(dim=1).view(-1, 1, 1, 1)
    torch.testing.assert_close(toughen.attack(model, x, y, "pgd-100", threat=Threat("l2", 0.4)), x + 0.4 * rise)


def test_finds_a_linear_models_l1_optimum():
    model, x, y, rise = linear_case()
    found = toughen.attack(model, x, y, "pgd-100", threat=Threat("l1", 4.0))
    for origin, pull, point in zip(*(t.flatten(1).numpy() for t in (x, rise, found)), strict=True):
        bounds = [(0, 1 - value) for value in origin] + [(0, value) for value in origin]
        best = linprog(np.r_[-pull, pull], A_ub=np.ones((1, 2 * len(pull))), b_ub=[4.0], bounds=bounds)
        assert pull @ (point - origin) == pytest.approx(-best.fun, rel=0.01)


@pytest.mark.parametrize("scale", [1, 1e4])
def test_verdicts_on_a_linear_model_are_exact_at_any_confidence(scale):
    model, x, y, rise = linear_case(600)
    y[:50] = 1 - y[:50]
    expected = (model(x).argmax(1) == y) & (model((x + 0.01 * rise.sign()).clamp(0, 1)).argmax(1) == y)
    for parameter in model.parameters():
        parameter.data *= scale
    result = toughen.evaluate(model.float(), (x.float(), y), attacks="pgd-10", threat=Threat("linf", 0.01))
    assert 0.1 < result.robust_accuracy < 0.9
    assert result.clean_accuracy == 550 / 600
    assert torch.equal(result.robust, expected)


def test_fgsm_and_pgd_match_torchattacks():
    torchattacks = pytest.importorskip("torchattacks")
    x, y = blobs(dtype=torch.float64)
    model = quick_train(method="natural").model.double()
    peers = {
        "fgsm": torchattacks.FGSM(model, 0.05),
        "pgd-7:start=clean:step=0.01": torchattacks.PGD(model, 0.05, 0.01, 7, random_start=False),
    }
    for name, peer in peers.items():
        torch.testing.assert_close(toughen.attack(model, x, y, name, threat=THREAT), peer(x, y))


@pytest.mark.parametrize("threat", THREATS, ids=str)
def test_only_the_module_decides(threat):
    model, x, y, rise = linear_case()
    state = AttackState(Engine(model, x), x, y, threat, torch.Generator())
    every = torch.arange(len(x))
    too_far = (x + rise.sign()).clamp(0, 1)
    assert (model(too_far).argmax(1) != y).all()
    assert not state.judge(every, too_far).any()
    assert not state.offer(every, x, -model(x).detach()).any(), "the search's own logits prove nothing"
    assert torch.equal(state.found, x)


def test_each_attack_has_its_own_figure_and_the_result_takes_the_worst():
    model = quick_train(method="natural", epochs=6).model
    data = blobs()
    threat = Threat("linf", 0.06)
    both = toughen.evaluate(model, data, attacks=["pgd-20", "fgsm"], threat=threat)
    alone = [toughen.evaluate(model, data, attacks=[name], threat=threat) for name in both.attacks]
    assert [score.robust_accuracy for score in both.attacks.values()] == [one.robust_accuracy for one in alone]
    assert torch.equal(both.robust, alone[0].robust & alone[1].robust)


def test_interval_matches_scipy():
    for hits, n in [(0, 10), (431, 1000), (7, 7)]:
        assert wilson_interval(hits / n, n) == pytest.approx(
            tuple(binomtest(hits, n).proportion_ci(method="wilson"))
        )


@pytest.mark.parametrize(
    ("attacks", "message"),
    [
        ("pdg-20", "pgd-20"),
        ("pgd-0", "steps"),
        ("fgsm-3", "no steps"),
        ("pgd:restart=2", "restarts"),
        ([], "No attack"),
    ],
)
def test_bad_attacks(attacks, message):
    with pytest.raises(ToughenError, match=message):
        toughen.evaluate(linear_net(), blobs(classes=2), attacks=attacks, threat=THREAT)


def test_a_registered_function_gets_its_keyword_arguments_as_checked_options(monkeypatch):
    def brighten(state, *, steps: PositiveInt = 1, share: float = 0.25):
        brighter = state.x + steps * share * state.threat.eps
        state.judge(torch.arange(len(state.x)), brighter.clamp(0, 1))

    monkeypatch.setitem(ATTACKS, "brighten", AttackDefinition(brighten, "adds to every pixel"))
    model, x, y, _ = linear_case()
    for spec, change in [("brighten", 0.0125), ("brighten-2:share=0.5", 0.05)]:
        torch.testing.assert_close(toughen.attack(model, x, y, spec, threat=THREAT), (x + change).clamp(0, 1))
    with pytest.raises(ToughenError, match="steps cannot be '0'"):
        parse_attack("brighten-0")


def test_only_cascade_and_autoattack_are_thorough():
    assert [name for name in ATTACKS if parse_attack(name).is_thorough] == ["cascade", "autoattack"]


def test_an_attack_of_one_norm_refuses_the_others():
    model, x, y, _ = linear_case()
    with pytest.raises(ToughenError, match="defined for l2 only"):
        toughen.attack(model, x, y, "cw-l2", threat=THREAT)
