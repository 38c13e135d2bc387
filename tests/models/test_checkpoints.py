"""Checkpoints as people save them."""

import pytest
import torch
from helpers import blobs, quick_train, same_weights, tiny_net
from safetensors.torch import save_file
from torch import nn
from torch.optim.swa_utils import AveragedModel

import toughen
from toughen import ToughenError
from toughen.models import build, load_model

SHAPE = (3, 8, 8)
MEAN = torch.tensor([0.4, 0.5, 0.6]).view(1, 3, 1, 1)
STD = torch.tensor([0.2, 0.3, 0.1]).view(1, 3, 1, 1)


def other_net(seed):
    model = tiny_net()
    torch.manual_seed(seed)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    model(torch.rand(4, *SHAPE))
    return model.eval()


def behind(prefix, model):
    return model.state_dict(prefix=prefix)


@pytest.fixture
def load(tmp_path):
    """A function that saves a checkpoint, and returns the model that is loaded from it and the notes on that."""

    def load(stored, key="", model=None, **options):
        torch.save(stored, tmp_path / "w.ckpt")
        loaded = load_model(model or tiny_net(), weights=f"{tmp_path / 'w.ckpt'}{key}", **options)
        return loaded.module(SHAPE).eval(), loaded.info.notes

    return load


def adam_of(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    model(torch.rand(2, *SHAPE)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


PACKINGS = {
    "lightning": lambda model: {
        "epoch": 3,
        "state_dict": behind("model.", model) | {"criterion.weight": torch.ones(3)},
        "optimizer_states": [adam_of(model)],
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.5)}},
    },
    "in a Sequential": lambda model: {"state_dict": behind("module.1.", model)},
    "any container": lambda model: {"best": {"G": model.state_dict()}, "accuracy": torch.tensor(0.9)},
    "a list": lambda model: [adam_of(model), model.state_dict(), 7],
    "DeepSpeed": lambda model: {"module": model.state_dict()},
    "numbers among the keys": lambda model: model.state_dict() | {"epoch": 3},
    "a dict for each layer": lambda model: {name: layer.state_dict() for name, layer in model.named_children()},
    "AveragedModel": lambda model: AveragedModel(model).state_dict(),
    "the same twice": lambda model: {"model": behind("module.model.", model) | behind("module.attacker.", model)},
    "a smaller model beside it": lambda model: {"a": tiny_net(classes=2).state_dict(), "b": model.state_dict()},
}


@pytest.mark.parametrize("packing", PACKINGS)
def test_weights_are_found_by_their_fit(load, packing):
    model = other_net(0)
    loaded, notes = load(PACKINGS[packing](model))
    assert same_weights(loaded, model)
    assert notes.keys() == ({"unused-weights"} if packing == "a smaller model beside it" else set())


@pytest.mark.parametrize("prefix", ["", "net."])
def test_a_module_may_wrap_the_saved_network(load, prefix):
    model = other_net(0)
    wrapper = nn.Sequential(toughen.models.Normalize([0.5] * 3, [0.25] * 3), tiny_net())
    loaded, _ = load(behind(prefix, model), model=wrapper)
    x = torch.rand(2, *SHAPE)
    assert torch.allclose(loaded(x), model((x - 0.5) / 0.25))


@pytest.mark.parametrize(
    ("pack", "key"),
    [
        (
            lambda plain, ema: {"state_dict_ema": ema.state_dict(), "state_dict": plain.state_dict()},
            "state_dict_ema",
        ),
        (lambda plain, ema: {"ema": AveragedModel(ema).state_dict(), "G": plain.state_dict()}, "ema"),
        (lambda plain, ema: {"state_dict": behind("ema.", ema) | behind("net.", plain)}, "state_dict.ema"),
        (lambda plain, ema: plain.state_dict() | behind("model_ema.", ema), "model_ema"),
    ],
)
def test_averaged_weights_are_named_and_can_be_chosen(load, pack, key):
    plain, ema = other_net(0), other_net(1)
    loaded, notes = load(pack(plain, ema))
    assert same_weights(loaded, plain)
    assert notes["several-weights"].endswith(f"w.ckpt:{key}.")
    for spelling in (key, key.rpartition(".")[2]):
        loaded, notes = load(pack(plain, ema), f":{spelling}")
        assert same_weights(loaded, ema)
        assert not notes
    with pytest.raises(ToughenError, match=f"under teacher; choose from .*{key}"):
        load(pack(plain, ema), ":teacher")


@pytest.mark.parametrize("pack", [lambda ema: list(ema.parameters()), lambda ema: dict(ema.named_parameters())])
def test_averaged_parameters_get_the_plain_buffers(load, pack):
    plain, ema = other_net(0), other_net(1)
    stored = {"model": plain.state_dict(), "ema": {"decay": 0.99, "shadow_params": pack(ema)}}
    assert "ema.shadow_params" in load(stored)[1]["several-weights"]
    plain.load_state_dict(dict(ema.named_parameters()), strict=False)
    assert same_weights(load(stored, ":ema")[0], plain)


def test_the_result_names_the_other_weights_and_training_takes_a_key(tmp_path):
    plain, ema = other_net(0), other_net(1)
    torch.save({"state_dict": plain.state_dict(), "state_dict_ema": ema.state_dict()}, file := tmp_path / "w.pt")
    x = torch.rand(40, *SHAPE)
    options = {"attacks": "fgsm", "progress": False}
    data = x, ema(x).argmax(1)
    assert "several-weights" in toughen.evaluate(tiny_net(), data, weights=file, **options).warning_codes
    assert toughen.evaluate(tiny_net(), data, weights=f"{file}:state_dict_ema", **options).clean_accuracy == 1
    run = quick_train(weights=f"{file}:state_dict_ema", lr=1e-9, epochs=1, method="natural")
    assert torch.allclose(run.model[0].weight, ema[0].weight, atol=1e-4)


NORMALISERS = {
    "buffers": lambda model: {"state_dict": behind("model.", model) | {"mean": MEAN, "std": STD}},
    "a first layer": lambda model: behind("1.", model) | {"0.mu": MEAN, "0.sigma": STD},
    "robustness": lambda model: {
        "model": behind("module.model.", model)
        | behind("module.attacker.model.", model)
        | {f"module.{owner}.new_mean": MEAN for owner in ("normalizer", "attacker.normalize")}
        | {f"module.{owner}.new_std": STD for owner in ("normalizer", "attacker.normalize")}
    },
    "8-bit figures": lambda model: model.state_dict() | {"pixel_mean": 255 * MEAN, "pixel_std": 255 * STD},
    "beside": lambda model: {"net": model.state_dict(), "mean": [0.4, 0.5, 0.6], "std": (0.2, 0.3, 0.1)},
}


@pytest.mark.parametrize("packing", NORMALISERS)
@pytest.mark.parametrize("name", [None, "compact-0-4"])
def test_a_stored_normalisation_is_applied(load, packing, name):
    model = build(name, SHAPE, 3).eval() if name else other_net(0)
    x = torch.rand(2, *SHAPE)
    loaded, notes = load(NORMALISERS[packing](model), model=name)
    assert torch.allclose(loaded(x), model((x - MEAN) / STD), atol=1e-3)
    assert list(notes) == ["stored-normalisation"]
    loaded, notes = load(NORMALISERS[packing](model), model=name, mean=0, std=1)
    assert torch.equal(loaded(x), model(x))
    assert not notes


def test_the_mean_of_a_score_is_no_normalisation(load):
    model = other_net(0)
    loaded, notes = load({"model": model.state_dict(), "accuracy": {"mean": [0.9], "std": [0.1]}})
    assert same_weights(loaded, model)
    assert not notes


def test_left_over_tensors_are_named_until_the_user_leaves_them_out(load):
    model = other_net(0)
    for extra in ({"temperature": torch.ones(1)}, {"mean": MEAN}):
        stored = {"state_dict": behind("model.", model) | extra}
        (name,) = extra
        with pytest.raises(ToughenError, match=rf"holds state_dict.{name}, .*w.ckpt:state_dict.model\."):
            load(stored)
        loaded, notes = load(stored, ":state_dict.model")
        assert same_weights(loaded, model)
        assert name in notes["unused-weights"]


def test_a_deeper_network_does_not_pass_for_a_shallow_one(load):
    with pytest.raises(ToughenError, match=r"model has no layer1\.4\."):
        load({"net": build("compact-2-4", SHAPE, 3).state_dict()}, ":net", model="compact-1-4")


def test_a_mismatch_shows_keys_from_both_sides(load):
    model = other_net(0)
    renamed = {key.replace("net.9.", "net.fc."): value for key, value in behind("net.", model).items()}
    with pytest.raises(ToughenError, match=r"it has no 9.weight, 9.bias; the model has no fc.weight, fc.bias"):
        load({"optimizer": adam_of(model), "state_dict": renamed})
    with pytest.raises(ToughenError, match=r"it has no conv1.weight, .* more; the model has no 0.weight, "):
        load({"state_dict": model.state_dict()}, model="resnet18")


def test_a_prefix_in_safetensors_for_a_network_of_a_library(tmp_path):
    torchvision = pytest.importorskip("torchvision")
    model = torchvision.models.shufflenet_v2_x0_5(num_classes=4).eval()
    save_file(behind("backbone.", model) | {"mean": MEAN, "std": STD}, file := tmp_path / "w.safetensors")
    loaded = load_model("torchvision:shufflenet_v2_x0_5", weights=file).module((3, 32, 32)).eval()
    x = torch.rand(2, 3, 32, 32)
    assert torch.equal(loaded(x), model((x - MEAN) / STD))


def test_a_model_file_is_not_taken_for_weights(tmp_path):
    (file := tmp_path / "model.onnx").write_bytes(b"\x08\x0a")
    with pytest.raises(ToughenError, match=r"an ONNX model.*drop --weights"):
        toughen.evaluate(tiny_net(), blobs(), weights=file)


class PublishedBlock(nn.Module):
    """The block of fast_adversarial, whose shortcut takes the raw input."""

    def __init__(self, block):
        super().__init__()
        self.bn1, self.conv1, self.bn2, self.conv2 = block.bn1, block.conv1, block.bn2, block.conv2
        self.shortcut = block.shortcut

    def forward(self, x):
        skipped = self.shortcut(x) if self.shortcut else x
        return skipped + self.conv2(self.bn2(self.conv1(self.bn1(x).relu())).relu())


def with_statistics(model, file):
    """Save a model whose BatchNorm has seen some images, and return those with its answers as labels."""
    x = torch.rand(32, 3, 1, 1) * torch.rand(32, *SHAPE)
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([x], model)
        model.linear.bias -= model.eval()(x).mean(0)
        torch.save(model.state_dict(), file)
        return x, model(x).argmax(1)


def test_shortcuts_that_take_the_raw_input_are_told_by_their_statistics(tmp_path):
    model = build("preactresnet18", SHAPE, 10)
    for stage in (model.layer1, model.layer2, model.layer3, model.layer4):
        stage[0], stage[1] = PublishedBlock(stage[0]), PublishedBlock(stage[1])
    data = with_statistics(model, file := tmp_path / "w.pt")
    result = toughen.evaluate(
        "preactresnet18", data, weights=file, attacks="fgsm", engine={"fast": False}, progress=False
    )
    assert result.clean_accuracy == 1
    assert "those of preactresnet18-rawshortcut," in result.warnings[0]


@pytest.mark.parametrize(
    ("saved", "named", "options", "is_right", "note"),
    [
        ("wrn-10-1", "wrn-10-1", {}, True, None),
        ("wrn-10-1-silu", "wrn-10-1", {}, True, "those of wrn-10-1-silu"),
        ("wrn-10-1-silu", "wrn-10-1-relu", {}, False, None),
        ("wrn-10-1-silu", "wrn-10-1", {"std": 0.1}, False, "may also be of wrn-10-1-silu"),
    ],
)
def test_the_activation_is_told_apart_or_named(tmp_path, saved, named, options, is_right, note):
    data = with_statistics(build(saved, SHAPE, 10), file := tmp_path / "w.pt")
    result = toughen.evaluate(named, data, weights=file, attacks="fgsm", progress=False, **options)
    assert (result.clean_accuracy == 1) == is_right
    notes = [warning for warning in result.warnings if warning.code == "architecture-variant"]
    assert [note in warning for warning in notes] == ([True] if note else [])


def test_training_asks_for_the_name_of_the_variant(tmp_path):
    data = with_statistics(build("wrn-10-1-silu", SHAPE, 3), file := tmp_path / "w.pt")
    with pytest.raises(ToughenError, match="those of wrn-10-1-silu; pass that as --model"):
        quick_train("wrn-10-1", data, weights=file)
