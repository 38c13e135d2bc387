"""Each objective's and add-on's loss, against sums over single numbers."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from helpers import same_weights, set_up, tiny_net
from torch.nn import functional

from toughen.methods import EpochEnd
from toughen.models import Output

Y = [0, 2, 1, 2]


def softmax(z, temperature=1):
    powers = [math.exp(value / temperature) for value in z]
    return [power / sum(powers) for power in powers]


def ce(z, y):
    return -math.log(softmax(z)[y])


def kl(p, q):
    return sum(a * math.log(a / b) for a, b in zip(p, q, strict=True))


def squares(z, other):
    return sum((a - b) ** 2 for a, b in zip(z, other, strict=True)) / len(z)


def prepared(spec, settings=None, scale=1, progress=0.0):
    clean, adversarial, *features = (
        (scale * torch.randn(4, 3, dtype=torch.float64)).requires_grad_() for _ in range(4)
    )
    method, batch = set_up(spec, settings or {}, features[0], y=torch.tensor(Y), progress=progress)
    outputs = {"clean": Output(clean, features[0]), "adversarial": Output(adversarial, features[1])}
    return method.parts[-1], SimpleNamespace(batch=batch, features=features, **outputs)


def by_hand(step, formula, *more):
    columns = step.clean.logits.tolist(), step.adversarial.logits.tolist(), Y, *more
    return pytest.approx(sum(map(formula, *columns, strict=True)) / len(Y), rel=1e-10)


def mart(z, adversarial, y):
    p = softmax(z)
    q = softmax(adversarial)
    return ce(adversarial, y) - math.log(1.0001 - max(q[:y] + q[y + 1 :])) + 6 * (1 - p[y]) * kl(p, q)


@pytest.mark.parametrize(
    ("name", "settings", "formula"),
    [
        ("ce", {"clean": 2, "adversarial": 3}, lambda z, a, y: 2 * ce(z, y) + 3 * ce(a, y)),
        ("trades", {}, lambda z, a, y: ce(z, y) + 6 * kl(softmax(z), softmax(a))),
        ("mart", {}, mart),
        ("alp", {}, lambda z, a, y: (ce(z, y) + ce(a, y)) / 2 + 0.5 * squares(z, a)),
        ("alp", {"weight": 0}, lambda z, a, y: (ce(z, y) + ce(a, y)) / 2),
    ],
)
def test_objectives_with_nothing_detached(name, settings, formula):
    part, step = prepared(name, {name: settings})
    assert part.loss(step).item() == by_hand(step, formula)

    def loss(clean, adversarial):
        return part.loss(
            SimpleNamespace(batch=step.batch, clean=Output(clean, None), adversarial=Output(adversarial, None))
        )

    assert torch.autograd.gradcheck(loss, (step.clean.logits, step.adversarial.logits))


@pytest.mark.parametrize("name", ["ce", "trades", "mart", "alp", "ikl", "ccg"])
def test_losses_stay_finite_on_huge_logits(name):
    part, step = prepared(name, scale=1e4)
    step.batch.views = 2
    loss = part.loss(step)
    assert loss.isfinite()
    assert torch.autograd.grad(loss, step.adversarial.logits)[0].isfinite().all()


def test_ikl_uses_the_last_epochs_class_means():
    part, step = prepared("ikl")

    def formula(z, adversarial, y, s):
        u = [a - b for a, b in zip(z, adversarial, strict=True)]
        soft = -sum(p * math.log(q) for p, q in zip(softmax(z), softmax(adversarial), strict=True))
        return ce(z, y) + 4 * soft + 5 * sum(s[j] * s[k] * (u[j] - u[k]) ** 2 for j in range(3) for k in range(3))

    part.after_update(step)
    assert part.loss(step).item() == by_hand(step, formula, [[1 / 3] * 3] * 4)
    part.end_epoch(EpochEnd(1, {}, None))
    rows = [softmax(z, 4) for z in step.clean.logits.tolist()]
    rows[1] = rows[3] = [(a + b) / 2 for a, b in zip(rows[1], rows[3], strict=True)]
    assert part.loss(step).item() == by_hand(step, formula, rows)

    part, step = prepared("ikl", {"ikl": {"alpha": 0}})
    ours = torch.autograd.grad(part.loss(step), step.clean.logits)
    plain = torch.autograd.grad(functional.cross_entropy(step.clean.logits, step.batch.y), step.clean.logits)
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize("beta", [0, 6])
def test_lbgat(beta):
    part, step = prepared("lbgat", {"lbgat": {"beta": beta}})
    teacher_logits = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)

    def loss(teacher_logits):
        step.forward = lambda *_: Output(teacher_logits, None)
        return part.loss(step)

    def formula(z, adversarial, y, teacher):
        return squares(adversarial, teacher) + ce(teacher, y) + beta * kl(softmax(z), softmax(adversarial))

    assert loss(teacher_logits).item() == by_hand(step, formula, teacher_logits.tolist())
    assert torch.autograd.gradcheck(loss, teacher_logits)


def test_ccg():
    part, step = prepared("ccg")
    step.batch.views = 2
    expected = 0
    views = [softmax(z, 0.5) for z in step.adversarial.logits.tolist()]
    for a, b in (views[:2], views[2:]):
        mixture = [(p + q) / 2 for p, q in zip(a, b, strict=True)]
        expected += (kl(a, mixture) + kl(b, mixture)) / 2 / 2
    assert part.loss(step).item() == pytest.approx(expected)


def test_dial_reverses_the_gradient_for_the_model_alone():
    part, step = prepared("dial", {"dial": {"weight": 6}}, progress=0.1)
    scores = [part.head[:-1](features) for features in step.features]
    assert part.loss(step).item() == pytest.approx(
        6 * sum(ce(z, side) for side in (0, 1) for z in scores[side].tolist()) / 4
    )
    plain = 6 * sum(functional.cross_entropy(scores[side], torch.full((4,), side)) for side in (0, 1))
    inputs = [*step.features, part.head[0].weight]
    ours = torch.autograd.grad(part.loss(step), inputs)
    theirs = torch.autograd.grad(plain, inputs)
    reversal = 2 / (1 + math.exp(-10 * 0.1)) - 1
    torch.testing.assert_close(ours, (-reversal * theirs[0], -reversal * theirs[1], theirs[2]))


def test_afd():
    part, step = prepared("afd", {"afd": {"weight": 2, "width": 5}})

    def mean_score(critic, features):
        first, _, second, _ = critic.hidden
        last = critic.linear
        for layer in (first, second, last, critic.embedding):
            assert torch.linalg.matrix_norm(layer.weight, 2).item() == pytest.approx(1, abs=0.1)
        total = 0
        for h, y in zip(features, Y, strict=True):
            for layer in (first, second):
                h = layer.weight @ h + layer.bias
                h = torch.maximum(h, 0.2 * h)
            total += last.weight[0] @ h + last.bias[0] + critic.embedding.weight[y] @ h
        return total.item() / 4

    before = copy.deepcopy(part.critic)
    before(step.features[0], step.batch.y)  # a pass in train mode refines the norms, as the critic's own does
    part.prepare(step)
    expected = mean_score(before.eval(), step.features[1]) - mean_score(before, step.features[0])
    assert step.batch.meter.means()["critic_loss"] == pytest.approx(expected)
    assert step.features[1].grad is None
    after = copy.deepcopy(part.critic)
    assert part.loss(step).item() == pytest.approx(-2 * mean_score(after, step.features[1]))
    assert same_weights(after, part.critic)


def test_awp_shifts_each_weight_tensor_and_takes_it_back():
    method, batch = set_up("awp", {"awp": {"gamma": 0.01, "warmup": 0}})
    model = method.addons[0].context.model
    before = tiny_net().double()

    def cubes():
        return sum(parameter.pow(3).sum() for parameter in model.parameters())

    with method.addons[0].around_update(batch, cubes):
        for shifted, w in zip(model.parameters(), before.parameters(), strict=True):
            torch.testing.assert_close(shifted, w + 0.01 * w.norm() * w**2 / (w**2).norm() if w.dim() > 1 else w)
    torch.testing.assert_close(model.state_dict(), before.state_dict())
