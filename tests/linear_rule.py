"""A linear classifier whose robust images are known in closed form, for files of any kind to hold."""

import torch

import toughen

SHAPE = (3, 6, 5)
EPS = 3 / 255
_draws = torch.Generator().manual_seed(0)
X = torch.randint(20, 236, (40, *SHAPE), generator=_draws) / 255
WEIGHT = torch.randn(4, X[0].numel(), generator=_draws)
BIAS = -(X.flatten(1) @ WEIGHT.T).mean(0)
LOGITS = X.flatten(1) @ WEIGHT.T + BIAS
Y = LOGITS.argmax(1)
_reach = EPS * (WEIGHT[Y, None] - WEIGHT).abs().sum(2)
ROBUST = (LOGITS.amax(1, keepdim=True) - LOGITS >= _reach).all(1)


def linear_model():
    linear = torch.nn.Linear(*WEIGHT.T.shape)
    linear.load_state_dict({"weight": WEIGHT, "bias": BIAS})
    return torch.nn.Sequential(torch.nn.Flatten(), linear)


def evaluate(model, **options):
    return toughen.evaluate(model, (X, Y), **{"attacks": "apgd-t:steps=3", "eps": EPS, "progress": False} | options)


def assert_exact(result):
    assert 5 < ROBUST.sum() < 35
    assert result.clean_accuracy == 1
    assert torch.equal(result.robust, ROBUST)
