"""Modules as users really have them."""

import pytest
import torch
import torchvision
from helpers import blobs, quick_train, same_weights, tiny_net
from torch import nn

import toughen
from toughen import ToughenError
from toughen.engine import Engine, EngineSettings, TrainingForward
from toughen.models import LAST_FEATURES


def with_first(layer):
    model = tiny_net()
    model[0] = layer
    return model


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: with_first(nn.utils.weight_norm(nn.Conv2d(3, 8, 3))),
        lambda: with_first(nn.utils.spectral_norm(nn.Conv2d(3, 8, 3))),
        lambda: nn.DataParallel(tiny_net()),
    ],
    ids=["weight_norm", "spectral_norm", "DataParallel"],
)
def test_wrapped_modules_learn(make):
    run = quick_train(make(), epochs=25, lr=0.1, average=0.5)
    assert toughen.evaluate(run, blobs(), attacks="pgd-5").robust_accuracy > 0.8


def test_a_deep_batch_norm_network_keeps_low_precision_in_its_update(notices):
    engine = Engine(
        torchvision.models.resnet18(num_classes=3), torch.rand(4, 3, 32, 32), EngineSettings(precision="bfloat16")
    )
    update = TrainingForward(engine, LAST_FEATURES)
    assert update(torch.rand(4, 3, 32, 32)).features.dtype == torch.bfloat16
    assert not notices()


def test_features_are_not_taken_from_an_auxiliary_head():
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.auxiliary = tiny_net(), nn.Sequential(nn.Flatten(), nn.Linear(192, 3))

        def forward(self, x):
            return (self.main(x), self.auxiliary(x)) if self.training else self.main(x)

    assert TrainingForward(Engine(TwoHeads(), blobs()[0]), LAST_FEATURES).features.shape[1:] == (8, 4, 4)


def test_frozen_layers_stay_as_they_are():
    model = tiny_net()
    model[:2].requires_grad_(False)
    trained = quick_train(model, method="faat").model
    assert same_weights(trained[:2], model[:2])
    assert not same_weights(trained[4], model[4])


def test_an_attack_in_train_mode_sees_frozen_statistics_as_the_update_does():
    model, x = tiny_net().double(), blobs(dtype=torch.float64)[0]
    model[:2].requires_grad_(False)
    seen = Engine(model, x).using(batch_statistics=True).logits(x)
    model[1].eval()
    torch.testing.assert_close(seen, model(x))


def test_a_failure_in_train_mode_is_named():
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    with pytest.raises(ToughenError, match="train mode on a batch of 1"):
        quick_train(model, batch_size=1)


def test_a_stored_run_knows_its_module(tmp_path, notices):
    quick_train(out=tmp_path)
    with pytest.raises(ToughenError, match="model differs"):
        quick_train(with_first(nn.Conv2d(3, 8, 3, stride=2, padding=1)), out=tmp_path)
    with pytest.raises(ToughenError, match="own module"):
        toughen.train(data=blobs(), recipe=tmp_path / "config.toml")
    quick_train(with_first(nn.Conv2d(3, 8, 3, padding=1)), out=tmp_path)
    assert "other weights" in notices()[0]
