"""Models of transformers, timm and torchvision give what their own library gives."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from helpers import linear_net, quick_train, write_images
from PIL import Image
from safetensors.torch import load_file, save_file
from saved_models import answers, pipeline_answers, save_timm, save_transformer, timm_answers, write_photos
from torch import nn

import toughen
from toughen import ToughenError
from toughen.cli import app
from toughen.data import image_batches
from toughen.models import load_model, parse_model

QUICK = {"attacks": "fgsm", "progress": False}
STILL = {"method": "natural", "epochs": 1, "lr": 1e-12}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    write_photos(folder)
    return folder


@pytest.fixture
def files(photos):
    return sorted(map(str, photos.glob("*/*")))


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def accuracy(found, files):
    return sum(name == Path(file).parent.name for (name, _), file in zip(found, files, strict=True)) / len(files)


@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_a_transformers_folder_answers_as_its_pipeline(kind, photos, files, tmp_path):
    save_transformer(tmp_path, kind)
    expected = pipeline_answers(tmp_path, files)
    assert answers(toughen.predict(tmp_path, photos)) == expected
    assert toughen.evaluate(tmp_path, photos, **QUICK).clean_accuracy == accuracy(expected, files)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("DeiT", {"size": {"height": 37, "width": 37}, "crop_size": {"height": 32, "width": 32}}),
        ("CLIP", {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}),
        ("PoolFormer", {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}),
        ("MobileViT", {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}),
        ("EfficientNet", {"size": {"height": 32, "width": 40}, "resample": 0, "rescale_offset": True}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
    ],
)
def test_each_kind_of_processor_is_matched(name, settings, files, tmp_path):
    model = save_transformer(tmp_path, processor=False)
    processor = getattr(pytest.importorskip("transformers"), f"{name}ImageProcessor")(**settings)
    processor.save_pretrained(tmp_path)
    loaded = load_model(tmp_path)
    x = next(image_batches(files[:4], loaded.info.image_format))
    expected = model(**processor([Image.open(file) for file in files[:4]], return_tensors="pt")).logits
    torch.testing.assert_close(loaded.module(x.shape[1:]).eval()(x), expected, atol=1e-4, rtol=1e-4)


def test_a_timm_folder_answers_as_timm(photos, files, tmp_path):
    save_timm(tmp_path)
    expected = timm_answers(f"local-dir:{tmp_path}", files)
    assert answers(toughen.predict(tmp_path, photos)) == expected
    assert toughen.evaluate(f"timm:local-dir:{tmp_path}", photos, **QUICK).clean_accuracy == accuracy(
        expected, files
    )


def test_a_model_on_the_hub_answers_as_timm(real_data):
    files = sorted(map(str, (real_data / "flowers/test/daisy").iterdir()))[:3]
    try:
        expected = timm_answers("hf-hub:timm/resnet18.a1_in1k", files)
    except Exception as error:
        pytest.skip(f"The Hub cannot be reached: {error}")
    for name in ("timm:resnet18.a1_in1k", "timm:hf-hub:timm/resnet18.a1_in1k", "hf:timm/resnet18.a1_in1k"):
        assert answers(toughen.predict(name, files)) == expected
    assert expected[0][0] == "daisy"


def test_torchvision_weights_get_their_transforms_and_names(files, tmp_path, monkeypatch):
    weights = torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT
    model = torchvision.models.shufflenet_v2_x0_5()
    x = torch.stack([weights.transforms()(Image.open(file)) for file in files[:3]])
    with torch.no_grad():
        for _ in range(5):
            model(x)  # BatchNorm's statistics, without which every image gets the same scores
    chances, labels = model.eval()(x).softmax(1).max(1)
    expected = [
        (weights.meta["categories"][label], pytest.approx(chance))
        for label, chance in zip(labels, chances.tolist(), strict=True)
    ]

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))  # torchvision takes a file there for its download
    file = tmp_path / "hub/checkpoints" / weights.url.rpartition("/")[2]
    file.parent.mkdir(parents=True)
    torch.save(model.state_dict(), file)
    assert answers(toughen.predict("torchvision:shufflenet_v2_x0_5", files[:3])) == expected
    assert answers(toughen.predict("torchvision:shufflenet_v2_x0_5", files[:3], weights=file)) == expected
    run = quick_train("torchvision:shufflenet_v2_x0_5", Path(files[0]).parents[1], image_size=32, **STILL)
    torch.testing.assert_close(run.model.network.conv1[0].weight, model.conv1[0].weight)


@pytest.mark.parametrize(
    "name",
    [
        "alexnet",
        "convnext_tiny",
        "densenet121",
        "efficientnet_v2_s",
        "googlenet",
        "inception_v3",
        "mnasnet0_5",
        "mobilenet_v2",
        "mobilenet_v3_small",
        "squeezenet1_0",
        "swin_t",
        "vgg11",
        "vit_b_32",
    ],
)
def test_the_heads_of_torchvision_are_known(name):
    network = parse_model(f"torchvision:{name}")
    with torch.device("meta"):
        state = network.build(network.card.image_format.shape, 7, None).state_dict()
    heads = [
        key.removesuffix(".weight") for key, tensor in state.items() if key.endswith(".weight") and len(tensor) == 7
    ]
    assert heads == network.head_layers((3, 224, 224))


def test_a_resnet_of_torchvision_is_pointed_to_its_name(tmp_path):
    model = torchvision.models.resnet18(num_classes=4).eval()
    torch.save(model.state_dict(), tmp_path / "w.pth")
    x = torch.rand(4, 3, 32, 32)
    data = x, model(x).argmax(1)
    with pytest.raises(ToughenError, match="torchvision:resnet18"):
        toughen.evaluate("resnet18", data, weights=tmp_path / "w.pth", **QUICK)
    result = toughen.evaluate("torchvision:resnet18", data, weights=tmp_path / "w.pth", mean=0, std=1, **QUICK)
    assert (result.clean_accuracy, result.preprocessing.size) == (1, "32x32")


def test_mean_and_std_replace_a_librarys(tmp_path):
    network = timm.create_model("test_resnet", num_classes=5)
    x = torch.rand(40, 3, 1, 1) * torch.rand(40, 3, 32, 32)
    with torch.no_grad():
        for _ in range(30):
            network(x)
    data = x, network.eval()(x).argmax(1)
    torch.save(network.state_dict(), tmp_path / "w.pth")
    options = {"weights": tmp_path / "w.pth", **QUICK}
    assert toughen.evaluate("timm:test_resnet", data, **options).clean_accuracy < 0.7
    assert toughen.evaluate("timm:test_resnet", data, mean=0.0, std=1.0, **options).clean_accuracy == 1


def test_flags_override_the_preprocessing_and_evaluate_says_what_it_used(photos, files, tmp_path, capsys):
    model = save_timm(tmp_path)
    app(["evaluate", str(tmp_path), "--data", str(photos), "--attacks", "fgsm"], standalone_mode=False)
    said = (
        "3x32x32, shorter side resized to 35 (bilinear), center crop of 32x32; mean 0.4,0.5,0.6, std 0.2,0.3,0.25"
    )
    assert f"Input: {said}." in capsys.readouterr().out.splitlines()

    steps = {"crop_pct": 0.8, "crop_mode": "squash", "interpolation": "nearest"}
    prepare = timm.data.create_transform(24, mean=(0.1,) * 3, std=(0.2, 0.3, 0.25), **steps)
    expected = model(torch.stack([prepare(Image.open(file)) for file in files])).softmax(1).amax(1)
    found = toughen.predict(tmp_path, photos, image_size=24, mean=0.1, **steps)
    assert [prediction.confidence for prediction in found] == pytest.approx(expected.tolist(), abs=1e-5)

    flags = shlex.split("--image-size 24 --mean 0.1 --crop-pct 0.8 --crop-mode squash --interpolation nearest")
    app(
        ["evaluate", str(tmp_path), "--data", str(photos), "--attacks", "fgsm", "--json", *flags],
        standalone_mode=False,
    )
    recorded = json.loads(capsys.readouterr().out)["preprocessing"]
    assert recorded.items() >= (steps | {"height": 24, "mean": [0.1] * 3, "std": [0.2, 0.3, 0.25]}).items()
    train = [
        "train",
        "--model",
        str(tmp_path),
        "--data",
        str(photos),
        "--out",
        str(tmp_path / "run"),
        "--epochs",
        "1",
    ]
    app([*train, "--method", "natural", *flags], standalone_mode=False)
    assert toughen.evaluate(tmp_path / "run", **QUICK).preprocessing.model_dump() == recorded


def test_a_result_says_that_files_were_resized(tmp_path):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    write_images(tmp_path / "large", ["a", "b"], 1, (3, 299, 299))
    write_images(tmp_path / "small", ["a", "b"], 1)
    assert str(toughen.evaluate(model, tmp_path / "large", **QUICK)).endswith("resized to 224x224)")
    assert "resized" not in str(toughen.evaluate(model, tmp_path / "small", **QUICK))


def test_train_puts_mean_and_std_in_front_of_any_module(tmp_path):
    x, y = torch.rand(32, 3, 8, 8), torch.arange(32) % 2
    model = linear_net().float()
    for _ in range(2):  # the second call finds the run finished
        run = quick_train(model, (x, y), mean=0.5, std=0.25, out=tmp_path, **STILL)
    torch.testing.assert_close(run.model(x), model((x - 0.5) / 0.25))
    assert torch.equal(toughen.load(tmp_path, model)(x), run.model(x))
    built_in = quick_train("smallcnn", (x, y), mean=[0.1, 0.2, 0.3], std=0.25, **STILL).model.normalize
    torch.testing.assert_close(built_in(x), (x - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 0.25)


def test_one_image_is_attacked_without_a_batch_axis():
    model, x = linear_net().float(), torch.rand(3, 8, 8)
    assert torch.equal(toughen.attack(model, x, 1, "fgsm"), toughen.attack(model, x[None], [1], "fgsm")[0])


def test_a_run_outlives_the_folder_that_it_started_from(photos, files, tmp_path):
    save_transformer(tmp_path / "model", "vit")
    before = answers(toughen.predict(tmp_path / "model", photos))
    for _ in range(2):
        quick_train(tmp_path / "model", photos, out=tmp_path / "run", **STILL)
    shutil.rmtree(tmp_path / "model")
    quick_train(tmp_path / "run", photos, out=tmp_path / "next", **STILL)
    for run in ("run", "next"):
        assert answers(toughen.predict(tmp_path / run, photos)) == [
            (name, pytest.approx(chance, abs=1e-5)) for name, chance in before
        ]


def test_weights_under_older_names_of_transformers_load(photos, tmp_path):
    save_transformer(tmp_path / "model", "vit")
    saved = load_file(tmp_path / "model/model.safetensors")
    expected = answers(toughen.predict(tmp_path / "model", photos))
    assert (
        answers(toughen.predict(tmp_path / "model", photos, weights=tmp_path / "model/model.safetensors"))
        == expected
    )

    run = quick_train(tmp_path / "model", photos, out=tmp_path / "run", **STILL)
    assert saved.keys() != run.model.network.state_dict().keys()
    older = {f"network.{key}": tensor for key, tensor in saved.items()}
    older |= run.model.normalize.state_dict(prefix="normalize.")
    save_file(older, tmp_path / "run/model.safetensors", {"toughen_format": "1"})
    x = torch.rand(2, 3, 32, 32)
    assert torch.equal(toughen.load(tmp_path / "run")(x), load_model(tmp_path / "model").module((3, 32, 32))(x))


def test_a_transformer_is_fitted_to_another_size(tmp_path):
    model = save_transformer(tmp_path, "vit")
    x = torch.rand(2, 3, 48, 48)
    ours = load_model(tmp_path, mean=0, std=1).module(x.shape[1:]).eval()
    torch.testing.assert_close(ours(x), model(x, interpolate_pos_encoding=True).logits)


def test_a_run_that_stretched_its_images_goes_on_doing_so(photos, tmp_path):
    settings = {"pretrained": False, "image_size": 32, "out": tmp_path, **STILL}
    run = quick_train(
        "timm:test_resnet", photos, crop_mode="squash", crop_pct=1, interpolation="bilinear", **settings
    )
    # Without those three settings, the folder is what toughen wrote before it could crop.
    config = [
        line
        for line in (tmp_path / "config.toml").read_text().splitlines()
        if not line.startswith(("crop_", "interpolation"))
    ]
    (tmp_path / "config.toml").write_text("\n".join(config))
    assert "resize" not in json.loads((tmp_path / "run.json").read_text())
    assert quick_train("timm:test_resnet", photos, **settings).info.image_format == run.info.image_format
    assert toughen.evaluate(tmp_path, **QUICK).preprocessing.crop_pct == 1


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "runs no code"),
        (
            "preprocessor_config.json",
            {"image_processor_type": "Mine", "auto_map": {"AutoImageProcessor": "mine.P"}},
            "processor",
        ),
        ("config.json", {"model_type": None}, "--weights"),
        ("preprocessor_config.json", {"size": {"shortest_edge": 10**6}}, "limit is 4,096"),
        ("config.json", {"model_type": "bert"}, "not an image classifier"),
        ("config.json", {"depths": [2, 1]}, "lack"),
        ("preprocessor_config.json", {"do_resize": False}, "does more than resize"),
    ],
)
def test_a_folder_that_cannot_be_used_is_refused_and_its_code_is_not_run(file, changes, message, photos, tmp_path):
    save_transformer(tmp_path)
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(tmp_path / file, **changes)
    with pytest.raises(ToughenError, match=message):
        toughen.predict(tmp_path, photos)
    assert not (tmp_path / "ran").exists()


def test_tensors_that_are_left_over_in_a_folder_are_named(photos, tmp_path):
    save_transformer(tmp_path)
    file = tmp_path / "model.safetensors"
    weights = load_file(file) | {"attention.relative_position_index": torch.arange(4)}
    save_file(weights, file)
    assert toughen.predict(tmp_path, photos)
    save_file(weights | {"normalizer.mean": torch.ones(3)}, tmp_path / "more.safetensors")
    (tmp_path / "more.safetensors").replace(file)
    with pytest.raises(ToughenError, match=r"hold normalizer\.mean \(1 in all\)"):
        toughen.predict(tmp_path, photos)


def test_a_backbone_is_trained_but_not_evaluated(photos, tmp_path):
    backbone = save_transformer(tmp_path).resnet
    backbone.save_pretrained(tmp_path)
    with pytest.raises(ToughenError, match="no classification head"):
        toughen.predict(tmp_path, photos)
    trained = quick_train(tmp_path, photos, **STILL).model.network.resnet
    torch.testing.assert_close(next(trained.parameters()), next(backbone.parameters()))


def test_a_folder_without_its_processor_needs_the_normalisation(photos, tmp_path):
    save_transformer(tmp_path, "vit", processor=False)
    with pytest.raises(ToughenError, match="--mean and --std"):
        toughen.evaluate(tmp_path, photos, **QUICK)
    assert toughen.evaluate(tmp_path, photos, mean=0.5, std=0.5, **QUICK).preprocessing.size == "32x32"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("microsoft/resnet-50", "hf:microsoft/resnet-50"),
        ("torchvision:resnet19", "torchvision:resnet18"),
        ("torchvision:resnet18.V7", "IMAGENET1K_V1"),
    ],
)
def test_wrong_names(name, message, photos):
    with pytest.raises(ToughenError, match=message):
        toughen.predict(name, photos)
