"""Parts in combination, both built-in ones and a user's."""

import itertools
import math
import runpy
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from helpers import THREAT, THREATS, blobs, quick_train, same_weights, set_up, tiny_net, use_few_digits

import toughen
from toughen import ToughenError
from toughen.cli import app
from toughen.config import make_request
from toughen.methods import PARTS, Addon, Adversary, Meter, Method, Needs, Objective, with_own_parts
from toughen.training.trainer import Trainer

EXAMPLE = Path(__file__).parents[2] / "examples/feature_pull.py"
NEED_AN_ATTACK = {"trades", "mart", "alp", "ikl", "lbgat", "faat", "dial", "afd"}


def can_combine(first, second):
    both = (PARTS[first], PARTS[second])
    return not any(all(issubclass(part, kind) for part in both) for kind in (Adversary, Objective))


PAIRS = [pair for pair in itertools.combinations(PARTS, 2) if can_combine(*pair)]


@pytest.mark.parametrize(("pair", "threat"), list(zip(PAIRS, itertools.cycle([*THREATS, THREATS[0]]))), ids=str)
@pytest.mark.slow
def test_every_pair_trains_or_is_refused(pair, threat, device):
    settings = {"method": pair, "threat": threat, "device": device, "augment": {"crop": 1, "flip": True}}
    if pair[0] == "natural" and pair[1] in NEED_AN_ATTACK:
        with pytest.raises(ToughenError, match="makes none"):
            quick_train(**settings)
        return
    run = quick_train(data=blobs(20), **settings)
    assert all(math.isfinite(value) for line in run.history for value in line.values())
    assert not any(map(torch.equal, run.model.cpu().parameters(), tiny_net().parameters(), strict=True))


def exact_run(method, **settings):
    return quick_train(tiny_net(dropout=0.3).double(), blobs(dtype=torch.float64), method=method, **settings).model


@pytest.mark.parametrize("host", ["pgd", "fat+trades", "free+alp"])
@pytest.mark.parametrize("setting", ["faat.weight", "awp.gamma", "dial.weight", "afd.weight"])
def test_an_add_on_at_zero_changes_nothing(host, setting):
    addon = setting.split(".")[0]
    spec = f"{host}+{addon}"
    plain = exact_run(host)
    assert same_weights(exact_run(spec, settings={setting: 0}), plain)
    assert not same_weights(exact_run(spec), plain)


@pytest.mark.parametrize("objective", ["ce", "trades"])
def test_fat_and_dat_reduce_to_pgd(objective):
    plain = exact_run(objective, pgd={"start": "uniform"})
    assert same_weights(exact_run(f"fat+{objective}", fat={"tau": 10, "noise": 0, "start": "uniform"}), plain)
    assert same_weights(exact_run(f"dat+{objective}", dat={"threshold": 0}), plain)
    for name in ("fat", "dat"):
        assert not same_weights(exact_run(f"{name}+{objective}", **{name: {"start": "uniform"}}), plain)


class Scale(Addon):
    stored = ("scale",)

    def setup(self, context):
        self.scale = torch.nn.Parameter(torch.ones(()))

    def parameters(self):
        return [self.scale]

    def loss(self, step):
        return torch.nn.functional.cross_entropy(self.scale * step.clean.logits, step.batch.y)


@pytest.mark.parametrize(
    "method",
    [
        Scale,
        "atta+ikl+faat+awp",
        "free+lbgat+dial",
        "cat+mart+afd+ccg",
        "fat+trades+faat",
        "dat+alp",
        "nuat",
        "pgi",
    ],
)
def test_an_interrupted_run_resumes_to_the_same_weights(method, tmp_path, monkeypatch):
    monkeypatch.setattr("toughen.training.collapse.CHECK_INTERVAL", 7)
    settings = {"method": method, "epochs": 4, "average": 0.9, "validation": 0.25, "augment": {"crop": 1}}
    unbroken = quick_train(tiny_net(dropout=0.3), **settings)
    update = Trainer.update

    def interrupted(trainer, batch):
        if batch.progress > 0.55:
            raise KeyboardInterrupt
        update(trainer, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "update", interrupted)
        with pytest.raises(KeyboardInterrupt):
            quick_train(tiny_net(dropout=0.3), out=tmp_path, **settings)
    with FileLock(tmp_path / ".lock"), pytest.raises(ToughenError, match="Another process"):
        quick_train(tiny_net(dropout=0.3), out=tmp_path, **settings)
    resumed = quick_train(tiny_net(dropout=0.3), out=tmp_path, **settings)
    assert same_weights(resumed.model, unbroken.model)
    assert [line["loss"] for line in resumed.history] == [line["loss"] for line in unbroken.history]


@pytest.mark.slow
def test_the_example_from_the_shell_and_from_python(tmp_path, capsys, monkeypatch):
    command = ["train", "--data", "digits", "--epochs", "6", "--set", "pull.weight=0.5", "--out", str(tmp_path)]
    app([*command, "--method", f"fat+{EXAMPLE}:Pull"], standalone_mode=False)
    assert "feature_distance" in (tmp_path / "metrics.jsonl").read_text()
    assert toughen.evaluate(tmp_path, attacks="fgsm").clean_accuracy > 0.2
    use_few_digits(monkeypatch)
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "robust" in capsys.readouterr().out


def test_a_parts_own_networks_learn_in_the_main_optimiser():
    parts = []
    initial = []

    class Recording:
        def setup(self, context):
            super().setup(context)
            parts.append(self)
            initial.extend(parameter.detach().clone() for parameter in self.parameters())

    recorded = [type(f"My{name}", (Recording, PARTS[name]), {}) for name in ("lbgat", "dial")]
    quick_train(method=recorded, mylbgat={"teacher": "wrn-10-1"})
    learned = [parameter for part in parts for parameter in part.parameters()]
    assert len(learned) == len(initial) > 20
    assert not any(map(torch.equal, learned, initial, strict=True))


def test_own_adversary_and_objective():
    class Noise(Adversary):
        def perturb(self, batch, engine, objective, threat):
            return threat.sample(batch.clean, self.context.generator)

    class Smooth(Objective):
        def loss(self, step):
            return torch.nn.functional.cross_entropy(step.adversarial.logits, step.batch.y, label_smoothing=0.1)

    run = quick_train(method=[Smooth, "faat", Noise], epochs=8)
    assert run.config.method == "noise+smooth+faat"
    assert run.history[-1]["train_accuracy"] > 0.9


def build_method(spec):
    names, registry = with_own_parts(spec)
    return Method.build(names, {}, THREAT, registry)


@pytest.mark.parametrize(
    ("spec", "expected"),
    # An attack step costs 2 forward passes, and learning from one batch of images costs 3.
    [("natural", 3), ("pgd", 23), ("trades", 26), ("awp", 26), ("trades+awp", 32), ("ccg", 46), ("free", 40)],
)
def test_the_cost_of_built_in_methods(spec, expected):
    assert build_method(spec).forward_passes == expected


def test_a_users_part_gets_its_declared_cost():
    class Probe(Addon):
        needs = Needs(clean_gradient=False)
        extra_passes = 1

        @contextmanager
        def around_update(self, batch, objective_loss):
            batch.log("probed_loss", objective_loss())
            yield

    assert build_method(["trades", Probe]).forward_passes == build_method("trades+awp").forward_passes
    assert build_method(["awp", Probe]).forward_passes == 2 * 10 + 3 * 3
    line = quick_train(method=Probe, epochs=1).history[0]
    assert line["probed_loss"] == pytest.approx(line["loss"])


def test_a_users_part_may_take_any_derivative_unless_it_declares_otherwise():
    class Silent(Addon):
        pass

    class FirstOrder(Addon):
        needs = Needs(higher_order=False)

    class MyTrades(PARTS["trades"]):
        pass

    assert all(build_method(name).needs.higher_order is False for name in PARTS)
    assert build_method(["trades", FirstOrder]).needs.higher_order is False
    assert build_method([FirstOrder, Silent]).needs.higher_order is True
    assert build_method(MyTrades).needs.higher_order is True
    assert build_method(["fat", FirstOrder, MyTrades]).own_parts == [MyTrades, FirstOrder]
    assert build_method("fat+trades").own_parts == []


def test_an_adversary_that_calls_the_model_itself_counts_its_own_steps():
    class Direct(Adversary):
        counts_steps = True

        def perturb(self, batch, engine, objective, threat):
            x = batch.clean.clone().requires_grad_()
            loss = torch.nn.functional.cross_entropy(self.context.model(x), batch.y)
            (gradient,) = torch.autograd.grad(loss, x)
            batch.log("backward_passes", 1)
            return threat.project(batch.clean, threat.step(batch.clean, gradient, threat.eps))

    assert quick_train(method=Direct, epochs=1).history[0]["backward_passes"] == 1


def test_descend_ignores_the_gradients_of_an_abandoned_attempt():
    part = set_up("awp", {})[0].addons[0]
    weight = torch.nn.Parameter(torch.zeros(()))
    weight.grad = torch.tensor(100.0)
    part.descend(torch.optim.SGD([weight], lr=1), 2 * weight)
    assert weight.item() == -2
    assert weight.grad is None


def test_a_meters_copy_is_independent():
    meter = Meter()
    meter.add("loss", torch.tensor(1.0), count=2)
    earlier = meter.copy()
    meter.add("loss", torch.tensor(4.0), count=1)
    meter.add("level", 3, count=1)
    assert earlier.means() == {"loss": 1}
    assert meter.means() == {"loss": 2, "level": 3}


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (dict, "not a part"),
        (type("Lazy", (Adversary,), {}), "perturb"),
        (type("Faat", (Addon,), {}), "cannot be called"),
        (type("Engine", (Addon,), {}), "cannot be called"),
        (type("Empty", (Objective,), {}), "no loss"),
        (type("Rows", (Addon,), {"loss": lambda self, step: step.adversarial.logits}), "mean"),
        (type("Far", (Adversary,), {"perturb": lambda self, batch, *_: batch.clean + 8}), "threat.project"),
        ("missing.py:Part", "does not exist"),
    ],
)
def test_mistakes_in_own_parts_are_named(part, message):
    with pytest.raises(ToughenError, match=message):
        quick_train(method=part)


def test_a_recipe_extends_others_but_runs_no_part(tmp_path):
    recipe = tmp_path / "mine.toml"
    recipe.write_text('extends = "fat-trades1-cifar10"\n[fat]\nrho = 1')
    settings = make_request(recipe).chosen
    assert [settings[key] for key in ("fat.rho", "fat.step", "trades.beta", "model")] == [1, 0.007, 1, "wrn-34-10"]
    recipe.write_text(f"method = '{EXAMPLE}:Pull'")
    with pytest.raises(ToughenError, match="never makes toughen run code"):
        quick_train(recipe=recipe)
    with pytest.raises(ToughenError, match="one layer"):
        quick_train(method="faat+dial", faat={"layer": "2"}, dial={"layer": "5"})
