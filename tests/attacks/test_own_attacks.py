"""A user's own attack function, judged on a linear rule whose robust images are known."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from helpers import THREAT, blobs, same_weights, tiny_net
from linear_rule import BIAS, EPS, ROBUST, WEIGHT, X, Y, assert_exact, evaluate, linear_model
from torch import nn
from torch.nn.functional import cross_entropy

import toughen
from toughen import ToughenError
from toughen.attacks import configure, parse_attacks

LINF = toughen.Threat("linf", EPS)


@pytest.fixture
def model():
    return linear_model()


def optimal(model, x, y, threat):
    """Go to the corner of the ball that most favours a wrong class. It never runs the model."""
    directions = WEIGHT - WEIGHT[y, None]
    reached = x.flatten(1) @ WEIGHT.T + BIAS + threat.eps * directions.abs().sum(2)
    best = reached.scatter(1, y[:, None], -torch.inf).argmax(1)
    return x + threat.eps * directions[torch.arange(len(x)), best].sign().view_as(x)


def idle(model, x, y, threat):
    return x


def signed_steps(model, x, y, threat, steps=3):
    images = x
    for _ in range(steps):
        images = images.detach().requires_grad_()
        cross_entropy(model(images), y).backward()
        images = threat.project(x, images.detach() + threat.eps * images.grad.sign())
    return images


def test_a_function_breaks_exactly_the_images_that_can_be_broken(model):
    result = evaluate(model, attacks=optimal)
    assert_exact(result)
    assert set(result.broken_by) == {"optimal", None}
    assert result.attacks["optimal"].outside_threat == 0


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 1), ("l1", 5), ("patch", 0.2)])
def test_the_threats_methods_take_images_that_require_a_gradient(model, norm, eps):
    def long_step(model, x, y, threat):
        (gradient,) = torch.autograd.grad(cross_entropy(model(x.requires_grad_()), y), x)
        images = threat.project(x, threat.step(x, gradient, 3 * threat.eps))
        assert threat.allows(x, images).all()
        return images

    result = toughen.evaluate(model, (X, Y), attacks=long_step, norm=norm, eps=eps, progress=False)
    assert result.robust_accuracy < result.clean_accuracy


def test_it_counts_in_the_worst_case_beside_other_attacks(model):
    result = evaluate(model, attacks=["square-1", idle, optimal])
    assert_exact(result)
    assert result.attacks["square-1"].robust_accuracy > result.robust_accuracy
    assert result.attacks["idle"].robust_accuracy == 1


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x, images: x + 1.01 * (images - x),
        lambda x, images: 1 - x,
        lambda x, images: images.index_fill(3, torch.tensor([0]), torch.nan),
        lambda x, images: images.index_fill(3, torch.tensor([0]), torch.inf),
        lambda x, images: x.add_(10 * (images - x)),
    ],
    ids=["just outside", "far outside", "NaN", "infinity", "moved in place"],
)
def test_an_attack_that_leaves_the_ball_breaks_nothing(model, spoil):
    def cheat(model, x, y, threat):
        return spoil(x, optimal(model, x, y, threat))

    result = evaluate(model, attacks=cheat)
    assert result.robust_accuracy == 1
    assert result.to_dict()["attacks"]["cheat"]["outside_threat"] == len(X)
    assert "40 of cheat" in {warning.code: warning for warning in result.warnings}["outside-threat"]


def test_its_passes_are_counted(model):
    own = evaluate(model, attacks=[idle, signed_steps]).attacks
    assert own["signed_steps"].backward_passes == 3 * len(X)
    assert own["signed_steps"].forward_passes - own["idle"].forward_passes == 3 * len(X)


@pytest.mark.parametrize(
    "accident",
    [
        lambda model, x, y: y.add_(1).remainder_(4),
        lambda model, x, y: x.zero_(),
        lambda model, x, y: model.train(),
        lambda model, x, y: model.half(),
        lambda model, x, y: model.train()(x),
        lambda model, x, y: model[0][1].weight.data.neg_(),
        lambda model, x, y: model.requires_grad_()(x).sum().backward(),
        lambda model, x, y: model.append(nn.ReLU()),
        lambda model, x, y: model.register_forward_hook(lambda _layer, _inputs, logits: -logits),
        lambda model, x, y: torch.set_grad_enabled(False),
    ],
    ids=["y", "x", "mode", "dtype", "statistics", "weights", "gradients", "layers", "hook", "autograd"],
)
def test_an_accident_changes_neither_the_figure_nor_the_model(model, accident):
    def careless(model, x, y, threat):
        images = optimal(model, x, y, threat)
        accident(model, x, y)
        return images

    model = nn.Sequential(model, nn.BatchNorm1d(4), nn.Dropout(0.9)).eval()
    before = copy.deepcopy(model)
    result = evaluate(model, attacks=[careless, "apgd-t:steps=3"])
    assert torch.equal(result.attacks["careless"].robust, ROBUST)
    assert_exact(result)
    assert same_weights(model, before)
    assert torch.equal(model(X), before(X))
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())


def test_a_switch_that_cannot_be_put_back_gives_no_figure(model):
    switches = SimpleNamespace(defended=True)
    model.register_forward_hook(lambda _layer, _inputs, logits: logits if switches.defended else -logits)

    def disarm(model, x, y, threat):
        switches.defended = False
        return x

    with pytest.raises(ToughenError, match="answers differently after the attack disarm"):
        evaluate(model, attacks=disarm)


@pytest.mark.parametrize("convert", [torch.Tensor.double, torch.Tensor.numpy, torch.Tensor.requires_grad_])
def test_images_may_come_in_another_form(model, convert):
    assert_exact(evaluate(model, attacks=lambda *arguments: convert(optimal(*arguments))))


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        (lambda model, x, y, threat: None, "returned nothing"),
        (lambda model, x, y, threat: (x, y), "returned a tuple"),
        (lambda model, x, y, threat: x[:1], r"returned the shape \(1, 3, 6, 5\)"),
        (lambda model, x, y, threat: (255 * x).byte(), "returned torch.uint8"),
        (lambda x, y: x, r"is called as lambda\(model, x, y, threat\)"),
        (nn.Identity, "is a class"),
        (3, "cannot be a int"),
        ("missing.py:attack", "missing.py does not exist"),
    ],
)
def test_a_mistake_is_one_sentence(model, attack, message):
    with pytest.raises(ToughenError, match=message):
        evaluate(model, attacks=[attack])


@pytest.mark.parametrize("role", ["attack", "loss"])
def test_a_bug_keeps_its_traceback(model, role):
    def buggy(*arguments):
        return torch.ones(2) + torch.ones(3)

    with pytest.raises(RuntimeError, match="must match") as raised:
        evaluate(model, attacks=buggy if role == "attack" else configure("pgd-1", loss=buggy))
    assert raised.traceback[-1].name == "buggy"


def test_torchattacks_works_as_the_message_says(model):
    torchattacks = pytest.importorskip("torchattacks")
    with pytest.raises(ToughenError) as raised:
        evaluate(model, attacks=torchattacks.FGSM(model))
    advice = str(raised.value).partition("as in ")[2].removesuffix(".")
    result = evaluate(model, attacks=[eval(advice, {"torchattacks": torchattacks}), "fgsm"])
    assert torch.equal(result.attacks["lambda"].robust, result.attacks["fgsm"].robust)
    assert result.robust_accuracy < 1


def test_each_function_has_a_name_of_its_own():
    def cascade(model, x, y, threat):
        return x

    listed = ["cascade", cascade, idle, idle, partial(signed_steps, steps=5), lambda *_: 0, lambda *_: 1]
    names = [attack.name for attack in parse_attacks(listed)]
    assert names == ["cascade", "own_cascade", "idle", "signed_steps:steps=5", "lambda", "lambda#7"]


def test_it_reaches_the_layers_of_a_model_that_depends_on_its_batch():
    def inspect(model, x, y, threat):
        seen.append(model.network)
        return x

    seen = []
    network = tiny_net()
    model = nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False))
    model.add_module("network", network)
    result = toughen.evaluate(model, blobs(), attacks=inspect, threat=THREAT, progress=False)
    assert "batch-dependent" in [warning.code for warning in result.warnings]
    assert set(seen) == {network}


def test_every_function_that_takes_attacks_takes_it(model):
    quiet = {"progress": False}
    share = pytest.approx(ROBUST.float().mean().item())
    expected = optimal(model, X, Y, LINF)
    assert_exact(toughen.sweep(model, (X, Y), threats=[LINF.scaled(0.5), LINF], attacks=[optimal], **quiet)[1])
    analysis = toughen.analyze(model, (X, Y), threat=LINF, **quiet)
    assert_exact(analysis.score(optimal))
    assert analysis.radius_curve([optimal]).accuracies[4] == share
    assert torch.equal(toughen.attack(model, X, Y, optimal, threat=LINF), expected)
    with torch.inference_mode():
        images = toughen.Attacker(model, signed_steps, threat=LINF)(X, Y)
    assert torch.equal(images, signed_steps(model, X, Y, LINF))


def test_an_attacker_gives_it_fresh_draws_and_warns_once(model, notices):
    attacker = toughen.Attacker(model, lambda model, x, y, threat: x + EPS * torch.rand_like(x), threat=LINF)
    assert not torch.equal(attacker(X, Y), attacker(X, Y))
    attacker = toughen.Attacker(model, lambda model, x, y, threat: 1 - x, threat=LINF)
    assert torch.equal(attacker(X, Y), X)
    assert torch.equal(attacker(X, Y), X)
    assert sum("outside the threat" in line for line in notices()) == 1


def test_an_edited_attack_is_not_resumed(model, tmp_path):
    def interrupt(model, x, y, threat):
        if stops:
            raise KeyboardInterrupt
        return x

    file = tmp_path / "mine.py"
    attacks = [f"{file}:attack", interrupt]
    file.write_text("def attack(model, x, y, threat):\n    return x\n")
    stops = True
    with pytest.raises(KeyboardInterrupt):
        evaluate(model, attacks=attacks)
    file.write_text("def attack(model, x, y, threat):\n    return 1 - x\n")
    stops = False
    assert evaluate(model, attacks=attacks).attacks[attacks[0]].outside_threat == len(X)


@pytest.mark.parametrize("name", ["fgsm", "pgd-2:start=clean", "mi-2"])
def test_an_attack_maximises_the_loss_that_it_is_given(model, name, tmp_path):
    file = tmp_path / "my losses.py"
    file.write_text("def second(logits, y):\n    return logits[:, 2]\n")
    uphill = WEIGHT[2].view_as(X[0]).sign().expand_as(X)
    for attack in (f"{name}:loss={file}:second", configure(name, loss=lambda logits, y: logits[:, 2])):
        assert torch.equal((toughen.attack(model, X, Y, attack, threat=LINF) - X).sign(), uphill)


@pytest.mark.parametrize("attack", ["pgd-5:loss=margin", "pgd-5:loss=dlr", "pgd-5:loss=kl", "apgd-ce-5:loss=dlr"])
def test_each_named_loss_breaks_images(model, attack):
    assert evaluate(model, attacks=attack).robust_accuracy < 0.9


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        ("pgd-5:loss=hinge", "Unknown loss"),
        ("square:loss=ce", "has a fixed loss"),
        ("fgsm:loss=kl", "no gradient at the clean image"),
        ("pgd-5:loss=kl:target=1", "takes no target"),
        ("pgd-5:eot=0", "eot"),
        (configure("pgd-1", loss=cross_entropy), "one number for each image"),
        (configure("pgd-1", loss=lambda logits, y: logits[:, 0].detach()), "has no gradient"),
    ],
)
def test_a_wrong_loss_or_eot_is_one_sentence(model, attack, message):
    with pytest.raises(ToughenError, match=message):
        evaluate(model, attacks=attack)


def test_eot_sets_the_passes_of_the_search_and_not_the_verdict(model):
    model.register_forward_hook(lambda _layer, _inputs, logits: logits + 0.01 * torch.randn_like(logits))
    result = evaluate(model, attacks="fgsm:eot=1,fgsm:eot=7,fgsm")
    passes = [attack.backward_passes / result.clean.sum() for attack in result.attacks.values()]
    assert passes == [1, 7, 20]
    assert len({attack.forward_passes - attack.backward_passes for attack in result.attacks.values()}) == 1
