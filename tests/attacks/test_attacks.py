import numpy as np
import pytest
import torch
from helpers import THREAT, THREATS, blobs, linear_net, quick_train
from scipy.optimize import linprog
from scipy.stats import binomtest

import toughen
from toughen import Threat, ToughenError
from toughen.attacks import AttackState
from toughen.engine import Engine
from toughen.evaluation.result import wilson_interval


def linear_case(count=12):
    """A two-class linear model, and for each image the direction that raises its loss."""
    model, (x, _) = linear_net(), blobs(count, dtype=torch.float64)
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
    search, every = AttackState(Engine(model, x), x, y, threat, torch.Generator()), torch.arange(len(x))
    too_far = (x + rise.sign()).clamp(0, 1)
    assert (model(too_far).argmax(1) != y).all()
    assert not search.judge(every, too_far).any()
    assert not search.offer(every, x, -model(x).detach()).any(), "the search's own logits prove nothing"
    assert torch.equal(search.found, x)


def test_each_attack_has_its_own_figure_and_the_result_takes_the_worst():
    model, data, threat = quick_train(method="natural", epochs=6).model, blobs(), Threat("linf", 0.06)
    both = toughen.evaluate(model, data, attacks=["pgd-20", "fgsm"], threat=threat)
    alone = [toughen.evaluate(model, data, attacks=[name], threat=threat) for name in both.attacks]
    assert [score.robust_accuracy for score in both.attacks.values()] == [it.robust_accuracy for it in alone]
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
