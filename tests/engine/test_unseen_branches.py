"""The fast backend computes the module's function also where the check on four images does not look."""

import pytest
import torch
from torch import nn

from toughen.engine import Engine, EngineSettings


def write_through(view):
    def branch(net, h):
        view(h)[:, 0].mul_(0.5)
        return net.norm(h)

    return branch


def write_behind_a_view(net, h):
    flat = h.flatten(1)
    h.relu_()
    return flat.view(h.shape)


def normalise_twice(net, h):
    return net.norm(h).relu_() + net.norm(h)


BRANCHES = {
    "sum": lambda net, h: net.norm(h) + h,
    "list": lambda net, h: torch.stack([net.norm(h), h]).mean(0),
    "number": lambda net, h: net.norm(h) * h.detach().std().item(),
    "other norm": lambda net, h: net.other_norm(h),
    "twice": normalise_twice,
}
WRITES = {
    "view": write_through(lambda h: h.view(len(h), 2, -1)),
    "reshape": write_through(lambda h: h.reshape(len(h), 2, -1)),
    "two views": write_through(lambda h: h.contiguous().flatten(1).view(len(h), 2, -1)),
    "source": write_behind_a_view,
}


class Branching(nn.Module):
    def __init__(self, small_batches, large_batches):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.norm = nn.BatchNorm2d(4)
        self.other_norm = nn.BatchNorm2d(4)
        self.head = nn.Linear(144, 3)
        self.norm.running_var.fill_(0.1)
        self.branches = [small_batches, large_batches]

    def forward(self, x):
        branch = self.branches[len(x) > 4]
        return self.head(branch(self, self.conv(x)).flatten(1))


@pytest.mark.parametrize("name", [*BRANCHES, *WRITES])
def test_the_engine_follows_a_branch_that_its_probe_skips(name):
    usual = (lambda net, h: net.norm(h)) if name in BRANCHES else (lambda net, h: h)
    model = Branching(usual, (BRANCHES | WRITES)[name]).eval()
    x = torch.rand(16, 3, 8, 8)
    engine = Engine(model, x, EngineSettings(precision="float32"))
    assert engine.checked_tuning() is not None
    torch.testing.assert_close(engine.logits(x), model(x).detach(), atol=1e-4, rtol=0)


def test_harmless_writes_and_shapes_keep_the_fast_backend(notices):
    def branch(net, h):
        return net.norm(h).reshape(h.size(0), h.shape[1] * 36).relu_()

    x = torch.rand(16, 3, 8, 8)
    engine = Engine(Branching(branch, branch), x)
    engine.logits(x)
    assert engine.checked_tuning() is not None
    assert not notices()
