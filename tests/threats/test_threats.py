"""Projections against general solvers, and the rest of `Threat`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog, minimize

from toughen import Threat, ToughenError


def case(seed, size, spread, dtype=torch.float64):
    source = torch.Generator().manual_seed(seed)
    x = (1.4 * torch.rand(3, 1, 1, size, generator=source, dtype=dtype) - 0.2).clamp(0, 1)  # many saturated
    return x, x + spread * torch.randn(x.shape, generator=source, dtype=dtype), source


@given(st.integers(0, 10**6), st.floats(0.01, 3), st.floats(0.01, 2))
def test_l1_projection_meets_the_optimality_condition(seed, eps, spread):
    # p is the projection of v exactly if no allowed point q has <v - p, q - p> > 0: a linear program.
    x, v, _ = case(seed, 12, spread)
    for origin, wanted, p in zip(
        *(t.flatten(1).numpy() for t in (x, v, Threat("l1", eps).project(x, v))), strict=True
    ):
        pull = wanted - p
        bounds = [(0, 1 - value) for value in origin] + [(0, value) for value in origin]
        best = linprog(np.r_[-pull, pull], A_ub=np.ones((1, 24)), b_ub=[eps], bounds=bounds)
        assert -best.fun - pull @ (p - origin) < 1e-7
        assert np.abs(p - origin).sum() <= eps + 1e-12


@given(st.integers(0, 10**6), st.floats(0.05, 2), st.floats(0.01, 2))
def test_l2_projection_matches_a_general_solver(seed, eps, spread):
    x, v, _ = case(seed, 6, spread)
    origin = x[0].flatten().numpy()
    wanted = v[0].flatten().numpy()
    ball = {"type": "ineq", "fun": lambda p: eps**2 - ((p - origin) ** 2).sum()}
    best = minimize(lambda p: ((p - wanted) ** 2).sum(), origin, bounds=[(0, 1)] * 6, constraints=ball, tol=1e-13)
    assert np.allclose(Threat("l2", eps).project(x, v)[0].flatten(), best.x, atol=1e-4)


def test_linf_projection_clips_to_ball_and_box():
    x = torch.tensor([[0.5, 0.95, 0.02, 0.5]])
    v = torch.tensor([[0.9, 1.2, -1.0, 0.45]])
    assert torch.allclose(Threat("linf", 0.1).project(x, v), torch.tensor([[0.6, 1.0, 0.0, 0.45]]))


@given(
    st.sampled_from([("linf", 8 / 255), ("l2", 0.5), ("l1", 12), ("l2", 80), ("l1", 0.01), ("l1", 0), ("l2", 0)]),
    st.integers(0, 10**6),
    st.sampled_from([1, 50, 3072, 150_528]),
    st.sampled_from([0, 1e-4, 0.1, 30]),
)
def test_projected_and_sampled_points_are_allowed_in_float32(ball, seed, size, spread):
    threat = Threat(*ball)
    x, v, source = case(seed, size, spread, torch.float32)
    projected = threat.project(x, v)
    assert threat.allows(x, projected).all()
    assert threat.allows(x, threat.sample(x, source)).all()
    assert torch.allclose(threat.project(x, projected), projected, atol=1e-5)
    too_far = threat.measure(v.clamp(0, 1) - x) > threat.eps
    assert torch.allclose(threat.measure(projected - x)[too_far], torch.tensor(threat.eps), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_points_outside_are_not_allowed(norm):
    x = torch.tensor([[0.5], [1.0], [0.5]])
    assert not Threat(norm, 0.1).allows(x, torch.tensor([[0.6001], [1.01], [torch.nan]])).any()


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_steps_have_their_length_even_on_faint_gradients(norm):
    threat = Threat(norm, 0.1)
    x = torch.full((2, 300), 0.5)
    gradient = torch.randn(2, 300) * torch.tensor([[1e-30], [0]])
    assert torch.allclose(threat.measure(threat.step(x, gradient, 0.05) - x), torch.tensor([0.05, 0]), atol=1e-6)


def test_spellings_and_mistakes():
    assert Threat("L-inf", "8/255") == Threat("linf", 8 / 255)
    assert [str(Threat("inf", eps)) for eps in (8 / 255, 0.031, 0.2)] == ["linf 8/255", "linf 0.031", "linf 0.2"]
    for norm, eps, message in [
        ("linf", 8, "8/255"),
        ("l3", 1, "l2"),
        ("l2", -1, "0 or more"),
        ("l2", "a", "number"),
    ]:
        with pytest.raises(ToughenError, match=message):
            Threat(norm, eps)


def test_a_threat_describes_itself():
    assert Threat("linf", "8/255").describe() == "change every pixel by up to 8/255 of its range"
    assert "Euclidean distance of 0.5," in Threat("l2", 0.5).describe()
    assert "by 12 in all" in Threat("l1", 12).describe()


@pytest.mark.parametrize(("norm", "black_to_white"), [("linf", 1), ("l2", 8), ("l1", 64)])
def test_the_radius_must_be_less_than_the_distance_from_black_to_white(norm, black_to_white):
    Threat(norm, 0.99 * black_to_white).require_smaller_than((4, 4, 4))
    with pytest.raises(ToughenError, match="whole image"):
        Threat(norm, black_to_white).require_smaller_than((4, 4, 4))
