"""A model learns from its logits, whatever it does to them or to its input."""

import pytest
import torch
from helpers import blobs, png, quick_train
from torch import nn

import toughen


class Ending(nn.Module):
    def __init__(self, outputs, ending):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, outputs))
        self.ending = ending

    def forward(self, x):
        return self.ending(self.body(x))


@pytest.mark.parametrize(
    ("outputs", "ending"),
    [
        (3, nn.Sigmoid()),
        (3, nn.Softmax(1)),
        (1, nn.Identity()),
        (1, lambda z: z[:, 0].sigmoid()),
        (1, lambda z: torch.cat([1 - z.sigmoid(), z.sigmoid()], 1)),
    ],
)
def test_a_final_activation_does_not_change_what_is_learned(outputs, ending):
    data = blobs(classes=max(2, outputs))
    as_logits = nn.Identity() if outputs > 1 else lambda z: torch.cat([torch.zeros_like(z), z], 1)
    expected, trained = (
        quick_train(Ending(outputs, end), data, method="fast").model for end in (as_logits, ending)
    )
    torch.testing.assert_close(trained.state_dict(), expected.state_dict())


def test_a_model_with_one_probability_predicts_and_exports(tmp_path):
    x, y = blobs(classes=2)
    run = quick_train(Ending(1, nn.Sigmoid()), (x, y), method="natural")
    pixels = (255 * x[0]).byte()
    (tmp_path / "image.png").write_bytes(png(pixels))
    chance = run.model(pixels[None] / 255).item()
    (prediction,) = toughen.predict(run, tmp_path / "image.png", progress=False)
    assert prediction.label == (chance > 0.5)
    assert prediction.confidence == pytest.approx(max(chance, 1 - chance))
    toughen.export(run, tmp_path / "model.pt2")
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(x), run.model(x))


class Gamma(nn.Module):
    """The identity, with a NaN gradient at black pixels."""

    def forward(self, x):
        return x.sqrt().square()


def test_a_gradient_that_is_not_finite_does_not_weaken_the_adversary():
    x, y = blobs(classes=2)
    x = x * (x > 0.5)
    losses = []
    for first in (nn.Identity(), Gamma()):
        model = nn.Sequential(first, Ending(2, nn.Identity()))
        losses.append(quick_train(model, (x, y), method="pgd", epochs=1).history[-1]["loss"])
    assert losses[1] == pytest.approx(losses[0], rel=0.005)
