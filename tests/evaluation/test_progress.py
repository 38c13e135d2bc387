"""The progress of an evaluation, on a clock that only the model moves."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import toughen


class Clocked(nn.Module):
    """A linear model that no attack can fool, and that takes a second for each pass of an image."""

    def __init__(self, clock):
        super().__init__()
        self.head = nn.Linear(12, 3)
        self.register_buffer("lead", torch.tensor([10.0, 0, 0]))
        self.tick = clock

    def forward(self, x):
        self.tick(2 * len(x) if x.requires_grad else len(x))
        return self.head(x.flatten(1)) + self.lead


@pytest.mark.parametrize("block", [16, 64])
def test_a_log_gets_the_time_left_long_before_a_block_is_done(block, monkeypatch):
    seconds = [0.0]

    def tick(passes):
        seconds[0] += passes

    clock = SimpleNamespace(monotonic=lambda: seconds[0])
    lines = []
    monkeypatch.setattr("toughen.evaluation.progress.time", clock)
    monkeypatch.setattr("toughen.utils.progress.time", clock)
    monkeypatch.setattr("toughen.utils.progress.say", lambda line, _: lines.append((seconds[0], line)))
    monkeypatch.setattr("toughen.evaluation.block_attack.block_size", lambda *_: block)
    data = (torch.rand(64, 3, 2, 2), torch.zeros(64, dtype=torch.long))
    result = toughen.evaluate(Clocked(tick), data, attacks="fgsm,pgd-200", eps=0.01)

    assert result.robust_accuracy == 1
    assert lines[0][0] < 0.05 * seconds[0]
    for now, line in lines[len(lines) // 4 : -len(lines) // 4]:
        share, hours, minutes = map(int, re.search(r"(\d+)%, (\d+):(\d+)", line).groups())
        assert share == pytest.approx(100 * now / seconds[0], abs=10)
        assert 3600 * hours + 60 * minutes == pytest.approx(seconds[0] - now, rel=0.3)
