"""Evaluations that are interrupted."""

from contextlib import contextmanager

import pytest
import torch
from helpers import blobs, quick_train, shorten_cascade, tiny_net
from torch import nn

import toughen
from toughen.engine import Engine
from toughen.evaluation import BlockAttacker


@contextmanager
def searches(stop_at=None):
    made = []
    search = BlockAttacker.run

    def counted(*args, **kwargs):
        if len(made) == stop_at:
            raise KeyboardInterrupt
        made.append(args[1].name)
        return search(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BlockAttacker, "run", counted)
        patch.setattr("toughen.evaluation.block_attack.block_size", lambda *_: 16)
        yield made


@pytest.mark.parametrize("kind", ["direct", "transfer", "saved"])
def test_an_evaluation_resumes(kind, tmp_path, monkeypatch):
    shorten_cascade(monkeypatch)  # saving attacks again with it
    model = quick_train(epochs=6).model

    def evaluate(folder):
        more = {"transfer": {"sources": tiny_net()}, "saved": {"save": tmp_path / folder}}.get(kind, {})
        return toughen.evaluate(model, blobs(), attacks="pgd-5,mi", eps=0.12, progress=False, **more)

    with searches(stop_at=3), pytest.raises(KeyboardInterrupt):
        evaluate("resumed")
    with searches() as rest:
        resumed = evaluate("resumed")
    with searches() as whole:
        unbroken = evaluate("unbroken")
    assert (len(rest), len(whole)) == (3, 6)
    assert resumed.broken_by == unbroken.broken_by
    assert resumed.attacks["mi"].backward_passes == unbroken.attacks["mi"].backward_passes
    if kind == "saved":
        names = [sorted(file.name for file in (tmp_path / folder).iterdir()) for folder in ("resumed", "unbroken")]
        assert names[0] == names[1] != []


def test_an_evaluation_resumes_though_each_backward_pass_rounds_in_another_way(monkeypatch):
    rounding = torch.Generator().manual_seed(0)
    exact_gradient = Engine.gradient

    def rounded_gradient(*args, **kwargs):
        answer = exact_gradient(*args, **kwargs)
        noise = torch.randn(answer.gradient.shape, generator=rounding)
        answer.gradient.add_(0.01 * answer.gradient.abs().mean() * noise)
        return answer

    monkeypatch.setattr(Engine, "gradient", rounded_gradient)
    with searches(stop_at=2), pytest.raises(KeyboardInterrupt):
        toughen.evaluate(tiny_net(), blobs(), attacks="fgsm", progress=False)
    with searches() as rest:
        toughen.evaluate(tiny_net(), blobs(), attacks="fgsm", progress=False)
    assert len(rest) == 1


@pytest.mark.parametrize("change", [lambda x: 1.1 * x, lambda x: 2 * x.detach() - x], ids=["scores", "gradients"])
def test_a_model_whose_code_has_changed_is_attacked_afresh(change):
    class Scaled(nn.Module):
        def forward(self, x):
            return change(x) if changed else x

    model = nn.Sequential(Scaled(), tiny_net())
    changed = False
    with searches(stop_at=2), pytest.raises(KeyboardInterrupt):
        toughen.evaluate(model, blobs(), attacks="fgsm", progress=False)
    changed = True
    with searches() as made:
        toughen.evaluate(model, blobs(), attacks="fgsm", progress=False)
    assert len(made) == 3
