"""Pretrained models and earlier runs as the start."""

import pytest
import timm
import torch
from helpers import blobs, quick_train, same_weights, tiny_net, write_images
from safetensors.torch import save_file

import toughen
from toughen import ToughenError
from toughen.models import parse_model

STILL = {"method": "natural", "epochs": 1, "lr": 1e-12}


def test_pretrained_weights_keep_their_normalisation_and_get_a_new_head():
    name = "resnet18.a1_in1k"
    try:
        theirs = timm.create_model(name, pretrained=True, num_classes=0).eval()
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    mean, std = (torch.tensor(theirs.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    for channels in (1, 3):
        ours = parse_model(f"timm:{name}").build_pretrained((channels, 40, 40), classes=5).eval()
        x = torch.rand(2, channels, 40, 40)
        assert torch.allclose(ours(x), ours.network.fc(theirs((x.expand(2, 3, 40, 40) - mean) / std)), atol=1e-5)
        assert ours(x).shape == (2, 5)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_faat_on_convolutions_and_transformers(name, tmp_path):
    data, settings = blobs(shape=(3, 32, 32)), {"pretrained": False, "lr": 0.003, "epochs": 4, "pgd": {"steps": 2}}
    run = quick_train(f"timm:{name}", data, method="faat", out=tmp_path, **settings)
    assert run.history[-1]["loss"] < run.history[0]["loss"]
    assert not same_weights(run.model, quick_train(f"timm:{name}", data, **settings).model)
    assert torch.equal(toughen.load(tmp_path)(data[0]), run.model(data[0]))


def test_a_timm_weight_file_is_fine_tuned_with_defaults_of_its_own(tmp_path, capsys):
    theirs = timm.create_model("test_resnet")
    save_file(theirs.state_dict(), tmp_path / "w.safetensors")
    write_images(tmp_path / "data", ["cat", "dog"], 5, (3, 200, 300))
    start = {"weights": tmp_path / "w.safetensors", "method": "natural", "epochs": 1}
    run = toughen.train("timm:test_resnet", tmp_path / "data", **start)
    config, printed = run.config, capsys.readouterr().err
    assert (config.optimizer.name, config.batch_size, config.validation, config.image_size) == ("adamw", 32, 0, 160)
    assert config.augment.crop < 160 // 8
    assert all(
        words in printed
        for words in ("Fine-tuning", "cat (4), dog (4)", "3x160x160", "2 held out", f"adamw at {config.lr}")
    )
    assert torch.allclose(run.model.network.conv1[0].weight, theirs.conv1[0].weight, atol=1.01 * config.lr)
    assert run.model.network.fc.out_features == 2


def test_an_earlier_run_passes_on_its_weights_size_threat_and_shared_classes(tmp_path):
    write_images(tmp_path / "old", ["cat", "dog", "fox"], 8)
    write_images(tmp_path / "new", ["ant", "fox", "owl"], 8, (3, 20, 20))
    old = quick_train("smallcnn", tmp_path / "old", out=tmp_path / "a")
    for _ in range(2):  # the second call finds the run finished
        new = toughen.train(tmp_path / "a", tmp_path / "new", out=tmp_path / "b", **STILL)
    assert (new.config.model, new.threat, new.info.image_format) == ("smallcnn", old.threat, old.info.image_format)
    assert toughen.train(old, tmp_path / "new", norm="l2", **STILL).threat == toughen.Threat("l2", 0.5)
    x = torch.rand(4, 3, 8, 8)
    assert torch.allclose(toughen.load(tmp_path / "b")(x)[:, 1], old.model(x)[:, 2])
    assert new.model(x)[:, ::2].abs().max() < 1e-6 < old.model(x)[:, :2].abs().min()


def test_an_earlier_run_of_ones_own_module_needs_that_module(tmp_path):
    old = quick_train(out=tmp_path)
    with pytest.raises(ToughenError, match="name a --model"):
        quick_train(old)
    assert torch.allclose(quick_train(tiny_net(), weights=tmp_path, **STILL).model[0].weight, old.model[0].weight)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm:resnet18.a1_in1", "timm:resnet18.a1_in1k"),
        ("timm:someone/something", "timm:hf-hub:someone/something"),
        ("timm:test_vit", "multiple of 16"),
    ],
)
def test_bad_timm_models(name, message):
    with pytest.raises(ToughenError, match=message):
        quick_train(name, blobs(shape=(3, 40, 40)), pretrained=False)


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_run_object_serves_as_weights(is_stored, tmp_path):
    old = quick_train(out=tmp_path if is_stored else None)
    new = toughen.train(tiny_net(), blobs(), weights=old, progress=False, **STILL)
    torch.testing.assert_close(new.model[0].weight, old.model[0].weight)
    assert new.threat == old.threat
