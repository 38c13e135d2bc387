import pytest
import torch
from helpers import blobs, quick_train, same_weights, tiny_net

import toughen
from toughen.methods import Addon, Adversary
from toughen.utils.modules import copy_module


def saboteur(first, last=10**6):
    class Saboteur(Addon):
        """Makes the model constant during these updates, and keeps the weights of update 200."""

        updates = 0
        kept = None

        def after_update(self, step):
            self.updates += 1
            if first <= self.updates <= last:
                self.context.model[-1].weight.data.zero_()
            if self.updates == 200:
                Saboteur.kept = copy_module(self.context.model)

    return Saboteur


def train(*parts, updates, **settings):
    return quick_train(data=blobs(160), method=parts, epochs=updates // 10, lr=0.02, **settings)


@pytest.mark.parametrize(("updates", "epochs"), [(260, 26), (900, 50)])
def test_a_collapse_is_named_and_the_last_good_weights_are_kept(updates, epochs, tmp_path, notices):
    part = saboteur(250)
    run = train("natural", part, updates=updates, out=tmp_path)
    assert run.warnings[0].code == "training-collapsed"
    assert "weights of update 200" in run.warnings[0] in notices()[0]
    assert len(run.history) == epochs
    assert same_weights(run.model, part.kept)
    assert same_weights(toughen.load(tmp_path, tiny_net()), part.kept)
    assert train("natural", part, updates=updates, out=tmp_path).warnings == run.warnings
    result = toughen.evaluate(tmp_path, blobs(), model=tiny_net(), attacks="fgsm", progress=False)
    assert (result.warnings[0], result.warning_codes[0]) == (run.warnings[0], "training-collapsed")


def test_silence_in_the_first_hundred_updates_and_after_a_recovery():
    assert train("natural", saboteur(0), updates=100).warnings == []
    assert "No check found better" in train("natural", saboteur(0), updates=110).warnings[0]
    assert train("natural", saboteur(200, 200), updates=300).warnings == []


def test_a_collapse_to_the_common_class_is_seen_and_never_the_best_epoch():
    class Common(Addon):
        def after_update(self, step):
            if step.batch.progress > 0.5:
                self.context.model[-1].weight.data.zero_()
                self.context.model[-1].bias.data[0] = 9

    x, y = blobs(2000, classes=2)
    common = (y == 0) | (torch.arange(2000) < 100)
    run = quick_train(data=(x[common], y[common]), method=["natural", Common], epochs=8, validation=0.2)
    assert "collapsed" in run.warnings[0]
    assert any(line.get("validation_collapsed") for line in run.history)
    assert run.model(x[y == 1]).argmax(1).float().mean() > 0.9


def test_a_model_that_resists_only_its_own_attack_is_named():
    class Harmless(Adversary):
        def perturb(self, batch, engine, objective, threat):
            return threat.sample(batch.clean, self.context.generator)

    x, y = 0.3 + 0.4 * torch.rand(160, 3, 8, 8), torch.arange(160) % 2
    x[:, 0] += 0.08 * y.view(-1, 1, 1)  # a clear sign of the class, but well inside the radius
    settings = {"data": (x, y), "threat": toughen.Threat("linf", 0.06), "epochs": 20}
    assert "Catastrophic overfitting" in quick_train(method=Harmless, **settings).warnings[0]
    assert quick_train(data=blobs(160), method="fast", epochs=20).warnings == []
