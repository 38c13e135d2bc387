"""Balanced training, and each image's answers, on a GPU."""

import pytest
import torch
from helpers import THREAT, blobs, quick_train, tiny_net

import toughen


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=pytest.mark.simulated_gpu(kind=k)) for k in ("cuda", "mps")]
)
def test_a_balanced_run_and_its_images(gpu, kind):
    x, y = blobs(96, classes=2)
    kept = ((y == 0) | (torch.arange(96) < 16)) & (torch.arange(96) < 72)
    run = quick_train(tiny_net(2), (x[kept], y[kept]), method="atta", validation=0.2, device=kind)
    assert "validation_balanced" in run.history[-1]
    threat = THREAT.scaled(8)
    result = toughen.evaluate(run, (x[72:], y[72:]), attacks="pgd-3", threat=threat, progress=False)
    broken = [image for image in result.per_image if not image.robust]
    assert broken
    assert all(image.attacked_prediction != image.label for image in broken)
