"""Training for a time. The clock is the test's own, so nothing here depends on the machine's speed."""

import signal
from dataclasses import replace
from itertools import count, pairwise
from types import SimpleNamespace

import pytest
import torch
from helpers import blobs, quick_train, tiny_net

import toughen
from toughen import ToughenError
from toughen.data import ImageStatistics
from toughen.methods import PARTS
from toughen.models import build
from toughen.training import fit
from toughen.training.collapse import Guard
from toughen.training.muon import Muon, orthogonalized
from toughen.training.plan import Planner
from toughen.training.trainer import Trainer

PHOTOS = ImageStatistics((3, 32, 32), [0.5] * 3, [0.25] * 3, ink=False, named_objects=True)


@pytest.fixture
def clock(monkeypatch):
    """An update takes `clock.step` seconds, and Ctrl-C comes at `clock.stop`."""
    clock, update = SimpleNamespace(now=0.0, step=lambda: 0.5, stop=None, rates=[]), Trainer.update

    def slow(trainer, batch):
        update(trainer, batch)
        clock.now += clock.step()
        clock.rates.append(trainer.optimizer.param_groups[0]["lr"])
        if clock.now == clock.stop:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Trainer, "update", slow)
    for module in ("budget", "run", "fit", "collapse"):
        own = SimpleNamespace(monotonic=lambda: clock.now, perf_counter=lambda: clock.now)
        monkeypatch.setattr(f"toughen.training.{module}.time", own)
    return clock


@pytest.mark.parametrize("slowing", [0, 0.01])
def test_a_run_ends_on_time_with_its_schedule_complete(slowing, clock):
    updates = count()
    clock.step = lambda: 0.5 + slowing * next(updates)
    run = quick_train(epochs=None, minutes=1, method="fast", started=-10)  # ten seconds went on starting
    assert 57 <= clock.now + 10 <= 60
    falling = clock.rates[len(clock.rates) // 10 :]
    assert all(later < earlier for earlier, later in pairwise(falling))
    assert clock.rates[-1] < 0.001 * run.config.lr


def slowed(clock, function, seconds):
    def slow(*arguments):
        clock.now += seconds
        return function(*arguments)

    return slow


@pytest.mark.parametrize("seconds", [66, 80, 105, 112, 120])
def test_time_is_kept_for_the_guards_last_check(seconds, clock, monkeypatch):
    monkeypatch.setattr(Guard, "_check", slowed(clock, Guard._check, 5))
    quick_train(epochs=None, minutes=seconds / 60, method="fast")
    assert 0.95 * seconds <= clock.now <= seconds


@pytest.mark.parametrize("seconds", [20, 33, 37, 60])
def test_time_is_kept_for_the_last_validation(seconds, clock, monkeypatch):
    monkeypatch.setattr(fit, "_validate", slowed(clock, fit._validate, 5))  # 64 images, at 14 passes to 5
    run = quick_train(data=blobs(1024), epochs=None, minutes=seconds / 60, method="fast", validation=1 / 16)
    assert seconds - 6 <= clock.now <= seconds
    assert "validation_robust" in run.history[-1]


def test_the_plan_is_for_the_time_that_decoding_leaves(clock, monkeypatch):
    monkeypatch.setattr("toughen.training.run.peak_operations", lambda device: 1e9)
    clock.step = lambda: 60
    whole, late = (
        toughen.train(data=blobs(), minutes=5, device="cpu", progress=False, started=clock.now - spent).config
        for spent in (0, 298)
    )
    assert (whole.model, late.model) == ("compact-1-24-silu", "compact-1-16-silu")


def test_a_resumed_run_keeps_its_choices_and_the_time_used(clock, tmp_path, monkeypatch):
    def train():
        return toughen.train(data=blobs(), minutes=0.5, device="cpu", out=tmp_path, progress=False)

    monkeypatch.setattr("toughen.training.run.peak_operations", lambda device: 1e3)
    clock.stop = 12
    with pytest.raises(KeyboardInterrupt):
        train()
    stored, clock.now = (tmp_path / "config.toml").read_text(), 1000.0
    monkeypatch.setattr("toughen.training.run.peak_operations", lambda device: 1e15)
    assert train().config.model == "compact-1-16-silu"
    assert 28.5 <= 12 + clock.now - 1000 <= 30
    assert (tmp_path / "config.toml").read_text() == stored
    ended = clock.now
    train()
    assert clock.now == ended


def test_a_budget_that_start_up_uses_up_is_named(clock):
    assert "more minutes" in quick_train(epochs=None, minutes=1, started=-70).warnings[0]


def test_a_stored_plan_never_runs_code(clock, tmp_path):
    marker, source = tmp_path / "ran", tmp_path / "net.py"
    source.write_text(f"from helpers import tiny_net\nopen({str(marker)!r}, 'w').close()")
    settings = {"data": blobs(), "minutes": 0.05, "out": tmp_path / "run", "device": "cpu", "progress": False}
    toughen.train(f"{source}:tiny_net", **settings)
    marker.unlink()
    with pytest.raises(ToughenError, match="another run"):
        toughen.train(**settings)
    assert not marker.exists()


def test_minutes_replace_a_recipes_epochs_but_not_the_users(clock):
    assert quick_train(recipe="mnist-quick", method="fat", epochs=None, minutes=0.05).config.epochs is None
    with pytest.raises(ToughenError, match="give one"):
        quick_train(minutes=1)


def planner(operations, images=50_000, **chosen):
    return Planner({"minutes": 1, **chosen}, PHOTOS, images, 10, torch.device("cpu"), operations, PARTS)


def test_more_time_buys_a_larger_model():
    with torch.device("meta"):
        models = [build(planner(10.0**power).model(), PHOTOS.shape, 10) for power in range(13, 20)]
    sizes = [sum(it.numel() for it in model.parameters()) for model in models]
    assert sizes == sorted(sizes)
    assert sizes[0] < 1e5
    assert sizes[-1] > 1e7
    assert planner(1e19, images=300).model().startswith("compact")


def test_the_users_choices_win():
    assert planner(1e14).method() == {"method": "nfgsm"}
    assert planner(1e14, eps=16 / 255).method()["pgd.steps"] > 1
    assert planner(1e14, **{"pgd.steps": 3}).method() == {}
    assert planner(1e14, method="NFGSM").settings(tiny_net(), torch.rand(2, 3, 32, 32), False)["eps_warmup"] == 0.5
    assert "optimizer.name" not in planner(1e14, lr=0.1).settings(tiny_net(), torch.rand(2, 3, 32, 32), False)


def test_the_long_method_needs_enough_epochs_of_this_very_model():
    assert planner(7e16).method(1e9)["method"] == "trades+awp"
    assert planner(7e16).method(35e9)["method"] == "nfgsm"


def test_few_images_overfit_sooner_unless_the_model_has_learned():
    few = planner(5e13, images=2000)
    assert few.method()["method"] == "trades+awp"
    assert few.method(fine_tuning=True) == planner(5e13).method() == {"method": "nfgsm"}


def test_extra_images_allow_a_larger_model():
    assert replace(planner(1e19, images=300), extra_images=10**6).model().startswith("wrn")


def test_orthogonalizing_keeps_the_singular_vectors_and_evens_the_values():
    matrices = torch.randn(2, 60, 30, dtype=torch.float64)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    inner = left.mT @ orthogonalized(matrices) @ right.mT
    assert (values := inner.diagonal(dim1=1, dim2=2)).sub(1).abs().max() < 0.35
    assert torch.allclose(inner, values.diag_embed(), atol=1e-9)


def test_muon_matches_torchs_on_a_matrix():
    ours, theirs = (torch.nn.Parameter(torch.ones(32, 48)) for _ in range(2))
    optimizers = (
        Muon([ours], 0.01, 0.9, 0.1),
        torch.optim.Muon([theirs], 0.01, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"),
    )
    for gradient in torch.randn(5, 32, 48):
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.05 * (theirs - 1).norm()
