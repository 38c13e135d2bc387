"""Each adversary, against a loop written from its paper."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import THREAT, THREATS, blobs, quick_train, set_up, tiny_net
from torch.nn import functional

from toughen import ToughenError
from toughen.data import AugmentSettings, CropAndFlip
from toughen.engine import Engine
from toughen.methods import PARTS, Addon, EpochEnd
from toughen.methods.adversaries.nuat import nuclear_gradient
from toughen.models import Output

X, Y = blobs(dtype=torch.float64)
EPS = THREAT.eps


@pytest.fixture(scope="module")
def model():
    return quick_train(tiny_net().double(), (X, Y), method="natural", epochs=5).model


def gradient(model, x, y):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(functional.cross_entropy(model(x), y, reduction="sum"), x)[0]


def inside(point, x):
    return point.clamp(x - EPS, x + EPS).clamp(0, 1)


def noise():
    return torch.empty_like(X).uniform_(-1, 1, generator=torch.Generator().manual_seed(0))


def perturb(model, name, progress=0.0, **settings):
    method, batch = set_up(name, {name: settings}, y=Y, clean=X, progress=progress)
    engine = Engine(model, X)
    return method.adversary.perturb(batch, engine, method.objective, THREAT), batch.meter.means(), engine.passes


def test_fast_and_nfgsm():
    model = tiny_net().double().train()
    start = (X + EPS * noise()).clamp(0, 1)
    torch.testing.assert_close(
        perturb(model, "fast")[0], inside(start + 1.25 * EPS * gradient(model, start, Y).sign(), X)
    )
    start = (X + 2 * EPS * noise()).clamp(0, 1)
    torch.testing.assert_close(
        perturb(model, "nfgsm")[0], (start + EPS * gradient(model, start, Y).sign()).clamp(0, 1)
    )


def test_dat_stops_each_image_at_its_own_fosc(model):
    ours, means, passes = perturb(model, "dat", progress=0.25, threshold=0.04, until=0.5)
    counts = []
    for x, y, point, result in zip(X, Y, (X + EPS * noise()).clamp(0, 1), ours, strict=True):
        taken = 0
        while taken < 10:
            g = gradient(model, point[None], y[None])[0]
            if taken and EPS * g.abs().sum() - ((point - x) * g).sum() <= 0.02:
                break
            point = inside(point + EPS / 4 * g.sign(), x)
            taken += 1
        counts.append(taken)
        torch.testing.assert_close(result, point)
    assert len(set(counts)) > 2
    assert means["backward_passes"] == pytest.approx(sum(counts) / len(X))
    assert passes.backward == sum(min(count + 1, 10) for count in counts)


def test_cat_gives_each_part_its_own_steps(model):
    ours, means, passes = perturb(model, "cat", progress=0.5, ramp=1, levels=6)
    source = torch.Generator().manual_seed(0)
    factors = X.new_empty(4).uniform_(generator=source)
    starts = torch.cat([X[:12], THREAT.sample(X[12:], source)])
    groups = zip(X.chunk(4), Y.chunk(4), starts.chunk(4), ours.chunk(4), strict=True)
    for steps, (x, y, point, result) in enumerate(groups):
        for _ in range(steps):
            size = 2 * EPS / steps * (1 + factors[steps] * (10 / steps - 1))
            point = inside(point + size * gradient(model, point, y).sign(), x)
        torch.testing.assert_close(result, point)
    assert (means["level"], passes.backward) == (3, 72)


def test_cat_rises_when_validation_stalls_and_takes_the_best_weights():
    cat = set_up("cat", {"cat": {"patience": 2}})[0].adversary
    bias = cat.context.model[0].bias
    levels = []
    for epoch, (accuracy, fit) in enumerate([(0.5, 1), (0.7, 1), (0.6, 1), (0.6, 0.8), (0.7, 1), (0.1, 1)]):
        bias.data.fill_(epoch)
        cat.end_epoch(EpochEnd(epoch, {"train_accuracy": fit}, lambda _, accuracy=accuracy: accuracy))
        levels.append((cat.level, int(bias.data[0])))
    assert levels == [(0, 0), (0, 1), (0, 2), (0, 3), (1, 1), (1, 5)]
    history = quick_train(method="cat", epochs=12, validation=0.2, cat={"patience": 1, "fitted": 0}).history
    assert history[0]["level"] == 0 < history[-1]["level"]
    with pytest.raises(ToughenError, match="held-out"):
        quick_train(method="cat", cat={"patience": 1})


def test_attas_overshoot_is_the_same_as_a_larger_radius(model):
    def perturbation(settings, threat):
        method, batch = set_up("atta", {"atta": {"steps": 8, **settings}}, y=Y)
        batch.index = torch.arange(48)
        batch.view = CropAndFlip.draw(AugmentSettings(), 48, torch.Generator())
        batch.clean = X
        return method.adversary.perturb(batch, Engine(model, X), method.objective, threat) - batch.clean

    ours = perturbation({"overshoot": 1.5}, THREAT)
    torch.testing.assert_close(ours, perturbation({}, THREAT.scaled(1.5)))
    assert float(ours.abs().max()) == pytest.approx(1.5 * EPS)


def test_atta_carries_a_perturbation_through_crops_and_mirrors(model):
    method, batch = set_up("atta", {"atta": {"reset": 2}}, y=Y, padding=2)
    atta = method.adversary
    padded = functional.pad(X, [2] * 4)
    source = torch.Generator().manual_seed(0)
    carried = atta.canvases.double()
    for _ in range(3):
        batch.index = torch.randperm(48)
        batch.view = CropAndFlip.draw(AugmentSettings(crop=2, flip=True), 48, source)
        batch.clean = batch.view.apply(X[batch.index])
        batch.y = Y[batch.index]
        ours = atta.perturb(batch, Engine(model, X), method.objective, THREAT)
        atta.after_update(SimpleNamespace(batch=batch, adversarial_images=ours))
        for result, i, top, left, mirrored in zip(
            ours, batch.index, *batch.view.corners, batch.view.mirrored, strict=True
        ):
            window = (i, ..., slice(top, top + 8), slice(left, left + 8))
            flip = [2] if mirrored else []
            x = padded[window].flip(flip)
            point = inside(x + carried[window].flip(flip), x)
            point = inside(point + EPS / 2 * gradient(model, point[None], Y[i][None])[0].sign(), x)
            torch.testing.assert_close(result, point)
            carried[window] = (point - x).flip(flip).half()
    for epoch, largest in [(1, EPS), (2, 0)]:
        atta.end_epoch(EpochEnd(epoch, {}, None))
        assert atta.canvases.abs().max().item() == pytest.approx(largest, abs=0.006)


@pytest.mark.parametrize("shape", [(64, 10), (8, 100), (5, 1)])
def test_the_nuclear_norms_gradient_is_that_of_the_svd(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -2, shape[1])
    (expected,) = torch.autograd.grad(torch.linalg.matrix_norm(matrix.requires_grad_(), "nuc"), matrix)
    torch.testing.assert_close(nuclear_gradient(matrix), expected, atol=1e-4, rtol=0)
    assert not nuclear_gradient(torch.zeros(shape)).any()


@pytest.mark.parametrize("updates", [0, 1])
def test_nuat_steps_and_learns_as_its_formula_says(model, updates):
    method, batch = set_up("nuat", {}, y=Y, clean=X, progress=0.5)
    nuat = method.adversary
    nuat.load_state_dict({"updates": updates})
    ours = nuat.perturb(batch, Engine(model, X), method.objective, THREAT)

    def nuclear_term(images):
        return 2 * torch.linalg.matrix_norm(model(images) - model(X), "nuc") / len(X)

    start = (X + EPS / 2 * noise().sign()).clamp(0, 1).requires_grad_()
    climbed = functional.cross_entropy(model(start), Y) + updates * nuclear_term(start)
    torch.testing.assert_close(ours, inside(start + EPS * torch.autograd.grad(climbed, start)[0].sign(), X))

    step = SimpleNamespace(batch=batch, clean=Output(model(X), None), adversarial=Output(model(ours), None))
    loss = nuat.loss(step) + method.objective.loss(step)
    expected = functional.cross_entropy(model(X), Y) + nuclear_term(ours)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, model[0].weight) for each in (loss, expected)))


def test_pgi_matches_a_loop_written_from_the_paper():
    x, y = X[:16], Y[:16]
    corner = noise()[0].sign()

    def reset(pgi):
        pgi.perturbations.copy_(corner)

    model = tiny_net().double()
    constant = {"name": "step", "warmup": 0, "drops": []}
    with mock.patch.object(PARTS["pgi"], "_reset", reset):
        run = quick_train(model, (x, y), method="pgi", epochs=3, schedule=constant)

    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    delta = EPS * corner
    momentum = 0
    for _ in range(3):
        start = inside(x + delta, x)
        g = gradient(model, start, y)
        momentum = g / g.abs().sum((1, 2, 3), keepdim=True) + 0.3 * momentum
        delta = (inside(start + EPS * momentum.sign(), x) - x).half()
        logits = model(inside(start + EPS * g.sign(), x))
        distance = (logits - model(start)).square().mean()
        loss = functional.cross_entropy(logits, y, label_smoothing=0.4) + 10 * distance
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.testing.assert_close(list(run.model.parameters()), list(model.parameters()))


def test_pgi_starts_afresh_at_random_corners():
    pgi = set_up("pgi", {"pgi": {"reset": 2}})[0].adversary
    pgi.perturbations.zero_()
    pgi.momenta.fill_(1)
    pgi.end_epoch(EpochEnd(1, {}, None))
    assert not pgi.perturbations.any()
    pgi.end_epoch(EpochEnd(2, {}, None))
    assert pgi.perturbations.unique().tolist() == [-1, 1]
    assert not pgi.momenta.any()


def test_the_user_overrides_what_an_adversarys_paper_sets():
    assert set_up("pgi", {"ce": {"smoothing": 0}})[0].objective.settings.smoothing == 0


def test_free_training():
    x, y = X[:16], Y[:16]
    model = tiny_net().double()
    constant = {"name": "step", "warmup": 0, "drops": []}
    run = quick_train(model, (x, y), method="free", epochs=1, free={"replays": 5}, schedule=constant)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    delta = torch.zeros_like(x)
    for _ in range(5):
        optimizer.zero_grad()
        point = (x + delta).clamp(0, 1).requires_grad_()
        functional.cross_entropy(model(point), y).backward()
        optimizer.step()
        delta = (delta + EPS * point.grad.sign()).clamp(-EPS, EPS)
    torch.testing.assert_close(run.model.state_dict(), model.state_dict())


@pytest.mark.parametrize("threat", THREATS, ids=str)
@pytest.mark.parametrize("objective", ["ce", "trades"])
@pytest.mark.parametrize("name", ["pgd", "fat", "atta", "free", "fast", "nfgsm", "nuat", "pgi", "cat", "dat"])
def test_every_adversary_uses_its_ball_and_stays_in_it(name, objective, threat):
    reached = []

    class Watch(Addon):
        def prepare(self, step):
            images = step.adversarial_images.detach()
            assert 0 <= images.min() <= images.max() <= 1
            reached.append(threat.measure(images - step.batch.clean).max() / threat.eps)

    settings = {"fat.tau": 9} if name == "fat" else {}
    quick_train(method=[name, objective, Watch], threat=threat, epochs=3, **settings)
    limit = 3 if name == "nfgsm" else 1  # it steps one radius from noise of two
    assert 0.85 < max(reached) < limit + 1e-4
