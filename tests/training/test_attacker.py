"""`Attacker` and `FaatLoss` in loops that are not toughen's."""

import copy
import pickle
import runpy
from pathlib import Path

import pytest
import torch
from helpers import THREAT, THREATS, blobs, linear_net, quick_train, same_weights, tiny_net
from torch import distributed, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, kl_div, one_hot

import toughen
from toughen import Attacker, ToughenError
from toughen.methods import FaatLoss, alp_loss, ikl_loss, lbgat_loss, mart_loss, trades_loss

EXAMPLES = Path(__file__).parents[2] / "examples"
FLOAT32 = {"precision": "float32"}


def fgsm_by_hand(model, x, target):
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(cross_entropy(copy.deepcopy(model).eval()(x), target), x)
    return (x + THREAT.eps * gradient.sign()).clamp(0, 1).detach()


def share_equal(first, second):
    return float(torch.isclose(first, second).float().mean())


def test_it_follows_weights_that_are_updated_replaced_or_converted(notices):
    model = tiny_net()
    x, y = blobs(16)
    attacker = Attacker(model, "fgsm", threat=THREAT, engine=FLOAT32)
    optimizer = torch.optim.SGD(model.parameters(), lr=2)
    for turn in range(4):
        x_adv = attacker(x, y)
        assert share_equal(x_adv, fgsm_by_hand(model, x, y)) > 0.99
        cross_entropy(model(x_adv), y).backward()
        optimizer.step()
        if turn == 1:
            model[0] = nn.Conv2d(3, 8, 3, padding=1)
        if turn == 2:
            model, x = model.double(), x.double()
    assert not notices()


@pytest.mark.parametrize("threat", THREATS, ids=str)
@pytest.mark.parametrize("name", ["pgd-3", "dat-3", "fast", "trades-3", "fat+mart", "apgd-ce-3", "square-9"])
def test_it_stays_in_the_threat_and_leaves_the_model_alone(name, threat):
    model = tiny_net(dropout=0.1)
    model[4].eval()
    x, y = blobs(8)
    cross_entropy(model(x), y).backward()
    before = copy.deepcopy(model)
    gradient = model[0].weight.grad.clone()
    random_state = torch.get_rng_state()
    x_adv = Attacker(model, name, threat=threat)(x, y)
    assert threat.allows(x, x_adv).all()
    assert not torch.equal(x_adv, x)
    assert not x_adv.requires_grad
    assert same_weights(model, before)
    assert [layer.training for layer in model] == [layer.training for layer in before]
    assert torch.equal(model[0].weight.grad, gradient)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("name", ["pgd-1", "nfgsm", "pgd-1:restarts=2"])
def test_each_call_draws_afresh_and_a_stored_state_repeats_it(name):
    model = tiny_net()
    x, y = blobs(8)
    attacker = Attacker(model, name, threat=THREATS[1])
    first = attacker(x, y)
    resumed = Attacker(model, name, threat=THREATS[1])
    assert not torch.equal(resumed(x, y), first)
    resumed.load_state_dict(attacker.state_dict())
    pickled = pickle.loads(pickle.dumps(attacker))
    second = attacker(x, y)
    assert not torch.equal(first, second)
    assert torch.equal(resumed(x, y), second)
    assert torch.equal(pickled(x, y), second)


def test_attack_is_random_unless_it_has_a_seed():
    def twice(**seed):
        return [toughen.attack(tiny_net(), *blobs(4), "pgd-1", threat=THREAT, **seed) for _ in range(2)]

    assert not torch.equal(*twice())
    assert torch.equal(*twice(seed=0))


def test_soft_labels_are_climbed_as_they_are():
    model = linear_net(classes=3)
    x, y = blobs(16, dtype=torch.float64)
    mixed = 0.55 * one_hot(y).double() + 0.45 * one_hot(y.roll(1))
    x_adv = Attacker(model, "fgsm", threat=THREAT)(x, mixed)
    torch.testing.assert_close(x_adv, fgsm_by_hand(model, x, mixed))
    assert not torch.allclose(x_adv, fgsm_by_hand(model, x, y))


def test_trades_climbs_the_divergence_and_ignores_the_labels():
    model = quick_train(method="natural", epochs=5).model
    x, y = blobs(16)

    def attacked(name, labels):
        return Attacker(model, name, threat=THREAT, seed=0)(x, labels)

    def divergence(images):
        return kl_div(model(images).log_softmax(1), model(x).softmax(1), reduction="sum")

    assert torch.equal(attacked("trades", y), attacked("trades", y.roll(1)))
    assert divergence(attacked("trades", y)) > 10 * divergence(THREAT.sample(x, torch.Generator()))


def test_fat_stops_at_a_mistake_and_follows_its_schedule():
    model = linear_net(classes=3)
    x, _ = blobs(16, dtype=torch.float64)
    wrong = model(x).argmin(1)
    attacker = Attacker(model, "fat:start=clean:noise=0", threat=THREAT)
    assert torch.equal(attacker(x, wrong), x)
    two_steps = THREAT.eps / 2
    assert float((attacker(x, wrong, progress=0.9) - x).abs().max()) == pytest.approx(two_steps)
    assert float((attacker(x, wrong, progress=0.9, radius=0.5) - x).abs().max()) == pytest.approx(two_steps / 2)


@pytest.mark.parametrize("name", ["pgd-3", "nfgsm", "apgd-ce-3"])
@pytest.mark.parametrize("context", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_nothing(name, context):
    model = tiny_net()
    expected = Attacker(model, name, threat=THREAT, seed=0)(*blobs(8))
    attacker = Attacker(model, name, threat=THREAT, seed=0)
    with context():
        x_adv = attacker(*blobs(8))
    assert torch.equal(x_adv, expected)
    cross_entropy(model(attacker(*blobs(8))), blobs(8)[1]).backward()
    assert model[0].weight.grad.any()


def test_a_masked_gradient_is_bypassed():
    class Rounding(nn.Module):
        def forward(self, x):
            return (255 * x).round() / 255

    model = quick_train(method="natural", epochs=5).model
    x, y = blobs(16)
    x_adv = Attacker(nn.Sequential(Rounding(), model), "fgsm", threat=THREAT)(x, y)
    assert share_equal(x_adv, fgsm_by_hand(model, x, y)) > 0.85


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("atta", None, "needs toughen.train"),
        ("pgd+faat", None, "leave it out"),
        ("fat:tua=1", None, "did you mean fat.tau"),
        ("pgd-10", lambda x, y: (4 * x - 2, y), "move the normalisation"),
        ("pgd-10", lambda x, y: (x, y.float()), "an integer for each image"),
        ("pgd-10", lambda x, y: (x, torch.rand(8, 5)), "5 columns"),
        ("pgd-10", lambda x, y: (x, y + 3), "label"),
    ],
)
def test_a_mistake_is_named(name, change, message):
    batch = change(*blobs(8)) if change else blobs(8)
    with pytest.raises(ToughenError, match=message):
        Attacker(tiny_net(), name, threat=THREAT)(*batch)


def faat_updates(model, faat, count):
    x, y = blobs(16)
    attacker = Attacker(model, "pgd-2:start=clean", threat=THREAT, engine={"fast": False})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(count):
        logits, alignment = faat(model, x, attacker(x, y), y)
        optimizer.zero_grad()
        (cross_entropy(logits, y) + alignment).backward()
        optimizer.step()


def test_a_plain_loop_makes_the_updates_of_the_method_faat(monkeypatch):
    from toughen.methods.addons.faat import Faat

    model = tiny_net()
    faat = FaatLoss(model, blobs(2)[0], weight=5, lr=0.01)
    setup = Faat.setup

    def start_alike(part, context):
        setup(part, context)
        part.discriminator.load_state_dict(faat.discriminator.state_dict())

    monkeypatch.setattr(Faat, "setup", start_alike)
    settings = {"faat": {"weight": 5, "lr": 0.01}, "pgd": {"steps": 2, "start": "clean"}, "engine": {"fast": False}}
    settings |= {"optimizer": {"name": "sgd", "momentum": 0, "weight_decay": 0}, "lr": 0.1, "eps_warmup": 0}
    settings |= {"schedule": {"name": "step", "drops": [], "warmup": 0}, "augment": {"crop": 0, "flip": False}}
    run = quick_train(data=blobs(16), method="faat", epochs=3, validation=0, **settings)
    faat_updates(model, faat, 3)
    torch.testing.assert_close(model.state_dict(), run.model.state_dict(), atol=1e-4, rtol=1e-3)


def test_faat_resumes_from_its_state_and_works_under_distributed_data_parallel(tmp_path):
    unbroken = tiny_net()
    faat = FaatLoss(unbroken, blobs(2)[0], weight=5, lr=0.01, layer="5")
    faat_updates(unbroken, faat, 2)
    resumed = copy.deepcopy(unbroken)
    torch.save(faat.state_dict(), tmp_path / "faat.pt")
    faat_updates(unbroken, faat, 2)

    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(resumed)
        faat = FaatLoss(wrapped, blobs(2)[0], weight=5, lr=0.01, layer="5")
        faat.load_state_dict(torch.load(tmp_path / "faat.pt"))
        faat_updates(wrapped, faat, 2)
    finally:
        distributed.destroy_process_group()
    assert same_weights(resumed, unbroken)


def test_faat_learns_nothing_in_eval_mode_and_takes_soft_labels_under_autocast():
    model = tiny_net()
    x, y = blobs(8)
    faat = FaatLoss(model, x).eval()
    before = copy.deepcopy(faat.discriminator)
    torch.testing.assert_close(faat(model, x, x, one_hot(y).float())[1], faat(model, x, x, y)[1])
    assert same_weights(faat.discriminator, before)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            faat.train()(model, x, 1 - x, y)[1].backward()
    assert not same_weights(faat.discriminator, before)
    assert all(parameter.grad is None for parameter in faat.parameters())


@pytest.mark.parametrize("shape", [(16,), (16, 1)])
@pytest.mark.parametrize("scale", [1, 300])
def test_a_model_with_one_logit_takes_the_targets_of_binary_cross_entropy(shape, scale):
    """At the larger scale the sigmoid rounds to 1, so the usual cross-entropy has no gradient."""
    x, _ = blobs(16, dtype=torch.float64)
    model = linear_net(classes=1).requires_grad_(False)
    model[1].weight.mul_(scale)
    y = (model(x) > 0).double()
    towards_boundary = (1 - 2 * y) * model[1].weight.sign()
    x_adv = Attacker(model, "fgsm", threat=THREAT)(x, y.view(shape))
    torch.testing.assert_close(x_adv, (x + THREAT.eps * towards_boundary.view_as(x)).clamp(0, 1))
    faat = FaatLoss(model, x).eval()
    torch.testing.assert_close(faat(model, x, x_adv, y.view(shape))[1], faat(model, x, x_adv, y[:, 0].long())[1])


LOSSES = {
    "trades": trades_loss,
    "mart": mart_loss,
    "alp": alp_loss,
    "ikl": lambda z, z_adv, y: ikl_loss(z, z_adv, y, torch.full((len(z), 2), 0.5)),
    "lbgat": lambda z, z_adv, y: lbgat_loss(z, z_adv, 2 * z, y),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_takes_one_logit_in_half_precision(name):
    z, z_adv = (20 * torch.randn(2, 16, 1)).bfloat16()
    y = torch.arange(16) % 2
    two_columns = [nn.functional.pad(logits.float(), (1, 0)) for logits in (z, z_adv)]
    expected = LOSSES[name](*two_columns, y)
    torch.testing.assert_close(LOSSES[name](z, z_adv, y.float()[:, None]), expected)
    torch.testing.assert_close(LOSSES[name](z[:, 0], z_adv[:, 0], y), expected)


def test_trades_without_its_divergence_is_binary_cross_entropy():
    z = torch.randn(16, 1)
    y = torch.rand(16, 1)
    torch.testing.assert_close(trades_loss(z, -z, y, beta=0), binary_cross_entropy_with_logits(z, y))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_faat_follows_a_model_that_is_converted_with_it(dtype):
    model = tiny_net()
    faat = FaatLoss(model, (255 * blobs(1)[0]).byte())
    faat_updates(model, faat, 1)
    nn.ModuleList([model, faat]).to(dtype)
    before = faat.discriminator.heads.weight.clone()
    faat_updates(model, faat, 1)
    assert 0 < (faat.discriminator.heads.weight - before).abs().max() < 1e-3


def test_batch_statistics_spare_a_layer_that_is_frozen_later():
    model = tiny_net()
    x, y = blobs(16)
    attacker = Attacker(model, "pgd-1:start=clean:batch_statistics=true", threat=THREAT, engine=FLOAT32)
    attacker(x, y)
    model[1].eval()
    model[4].eval()
    assert share_equal(attacker(x, y), fgsm_by_hand(model, x, y)) > 0.95


@pytest.mark.parametrize("layer", ["auto", "0.5"])
@pytest.mark.parametrize("compiled", ["model", "part", "step"])
def test_a_users_compilation_changes_nothing_and_is_not_repeated(compiled, layer):
    x, y = blobs(16)
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    def gradient(part):
        def maybe_compiled(name, target):
            return torch.compile(target, backend=backend) if name == part else target

        network = tiny_net()
        if part == "part":
            network.compile(backend=backend)
        model = maybe_compiled("model", nn.Sequential(network))
        model(x)
        attacker = Attacker(model, "fgsm", threat=THREAT)
        faat = FaatLoss(model, x, layer=layer)
        maybe_compiled("step", lambda: faat(model, x, attacker(x, y), y)[1])().backward()
        return network[0].weight.grad

    torch.compiler.reset()
    torch.testing.assert_close(gradient(compiled), gradient(None))
    assert len(graphs) <= 2


def test_attack_runs_inside_a_compiled_function():
    x, y = blobs(16)
    model = tiny_net()
    step = torch.compile(lambda: toughen.attack(model, x, y, "fgsm", threat=THREAT), backend="eager")
    assert share_equal(step(), fgsm_by_hand(model, x, y)) > 0.9


def test_faat_refuses_data_parallel_on_several_gpus():
    model = nn.DataParallel(tiny_net())
    faat = FaatLoss(model, blobs(2)[0])
    model.device_ids = [0, 1]
    with pytest.raises(ToughenError, match="use DistributedDataParallel"):
        faat_updates(model, faat, 1)


def test_the_plain_loop_example_hardens_its_model():
    example = runpy.run_path(EXAMPLES / "plain_loop.py")
    x, y = example["digits"]()
    threat = toughen.Threat("linf", 0.1)
    model = example["train"](example["network"](), x[:640], y[:640], threat, epochs=4)
    result = toughen.evaluate(model, (x[-200:], y[-200:]), attacks="pgd-10", threat=threat, progress=False)
    assert result.robust_accuracy > 0.5


def test_the_lightning_example_trains_validates_and_resumes(tmp_path, notices):
    lightning = pytest.importorskip("lightning")
    example = runpy.run_path(EXAMPLES / "lightning_module.py")
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*blobs()), 16)

    def fit(epochs, **resume):
        module = example["Trades"](tiny_net(), toughen.Threat("linf", 0.01))
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(max_epochs=epochs, precision="bf16-mixed", accelerator="cpu", **quiet)
        trainer.fit(module, loader, loader, **resume)
        return trainer, module

    fit(2)[0].save_checkpoint(tmp_path / "two.ckpt")
    trainer, module = fit(9, ckpt_path=tmp_path / "two.ckpt")
    assert module.training_attack.state_dict()["calls"] == 27
    assert trainer.callback_metrics["robust_accuracy"] > 0.6
    assert not notices()
