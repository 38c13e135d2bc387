"""Muon, the weight average and the schedules, beside torch's own and by hand."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from toughen.config import ScheduleSettings
from toughen.training.muon import Muon, orthogonalized
from toughen.training.optimizers import WeightAverage
from toughen.training.schedule import EpochSchedule, batch_sizes

TORCH_SCHEDULES = {
    "cosine": lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100),
    "linear": lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 100),
    "step": lambda optimizer: torch.optim.lr_scheduler.MultiStepLR(optimizer, [50, 75]),
}


@pytest.mark.parametrize("name", TORCH_SCHEDULES)
def test_schedules_match_torchs(name):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    reference = TORCH_SCHEDULES[name](optimizer)
    schedule = EpochSchedule(100)
    while not schedule.done:
        factor = schedule.learning_rate_factor(ScheduleSettings(name=name, warmup=0))
        assert factor == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()
        schedule.step()
    assert schedule.updates_done == 100


@given(st.integers(1, 2000), st.integers(1, 300))
def test_batches_cover_the_set_without_a_tiny_one(count, size):
    sizes = batch_sizes(count, size)
    assert sum(sizes) == count
    assert min(count, size // 2) <= min(sizes) <= max(sizes) <= max(size, 3)


def test_weight_average_by_hand():
    model = torch.nn.BatchNorm1d(1)
    average = WeightAverage(model, 0.5)
    for update, value in [(0, 11.0), (100, 20.0)]:
        model.weight.data.fill_(value)
        model.running_var.fill_(value)
        average.update(update)
    assert average.model.weight.item() == average.model.running_var.item() == pytest.approx((0.1 + 9.9 + 20) / 2)


def test_orthogonalizing_keeps_the_singular_vectors_and_evens_the_values():
    matrices = torch.randn(2, 60, 30, dtype=torch.float64)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    inner = left.mT @ orthogonalized(matrices) @ right.mT
    values = inner.diagonal(dim1=1, dim2=2)
    assert (values - 1).abs().max() < 0.35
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
