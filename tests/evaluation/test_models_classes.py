"""A model is measured and trained in the order of its own outputs."""

import json
import shlex
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import png, quick_train
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader
from typer.testing import CliRunner

import toughen
from toughen import ToughenError
from toughen.cli.program import app

OWN_MODULE = (
    "from torch import nn\ndef make():\n    return nn.Sequential(nn.Flatten(), nn.Linear(192, 3, bias=False))"
)
STILL = {"lr": 1e-9, "epochs": 1, "method": "natural"}


def lit(numbers):
    """Dark noise, in which the pixel of each image's number is white."""
    images = torch.randint(40, (len(numbers), 3, 8, 8), dtype=torch.uint8)
    images.view(len(numbers), -1)[torch.arange(len(numbers)), numbers] = 255
    return images


def write_classes(root, names, count=4):
    for number, name in enumerate(names):
        (root / name).mkdir(parents=True)
        for copy, image in enumerate(lit([number] * count)):
            (root / name / f"{copy}.png").write_bytes(png(image))
    return root


def perfect(order, id2label=None):
    """Output i answers to the pixel order[i]."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, len(order), bias=False))
    model[1].weight.data = 10 * torch.eye(192)[list(order)]
    if id2label:
        model.config = SimpleNamespace(id2label=dict(enumerate(id2label)), label2id={})
    return model


def measured(model, data=None, **options):
    return toughen.evaluate(model, data, attacks="fgsm", eps=0.01, progress=False, **options)


def advised_flags(result, code):
    """The flags at the end of a warning, by name."""
    (warning,) = [warning for warning in result.warnings if warning.code == code]
    words = shlex.split(warning[warning.index(" --") :].removesuffix("."))
    return {flag.removeprefix("--"): value for flag, value in zip(words[::2], words[1::2], strict=True)}


@pytest.mark.parametrize(
    "names", [[str(number) for number in range(12)], ["1", "2", "3"], ["0", "90", "180", "270"]]
)
def test_numbered_folders_in_imagefolders_order(tmp_path, names):
    data = write_classes(tmp_path, names)
    model = perfect(sorted(range(len(names)), key=names.__getitem__))
    result = measured(model, data)
    if names == sorted(names):
        assert (result.clean_accuracy, list(result.per_class)) == (1, names)
        assert "class-order" not in result.warning_codes
        return
    advised = advised_flags(result, "class-order")
    assert advised == {"classes": ",".join(sorted(names))}
    assert measured(model, data, **advised).clean_accuracy == 1


def test_the_advised_order_works_for_arrays_and_subsets():
    labels = torch.arange(40) % 2 * 3
    model = perfect([2, 0, 3, 1, 4])
    advised = advised_flags(measured(model, (lit(labels), labels)), "class-order")
    assert measured(model, (lit(labels), labels), **advised).clean_accuracy == 1


def test_numbered_classes_are_the_outputs_that_the_user_names(tmp_path):
    result = measured(perfect(range(3)), write_classes(tmp_path, ["0", "1"]), classes="dog,cat,fox")
    assert result.clean_accuracy == 1


def test_labels_that_count_from_one():
    labels = torch.arange(1, 30)  # one image of each class, so no confusion repeats
    data = (lit(labels - 1), labels)
    assert advised_flags(measured(perfect(range(40)), data), "class-order") == {"classes": "1..40"}
    assert measured(perfect(range(40)), data, classes="1..40").clean_accuracy == 1


def test_a_model_that_is_just_bad_gets_no_advice():
    for classes in (2, 3, 10):
        for _ in range(5):
            data = (torch.rand(30, 3, 8, 8), torch.arange(30) % classes)
            codes = measured(perfect(range(classes)), data).warning_codes
            assert not {"class-order", "missing-normalisation"} & set(codes)


def test_some_wordnet_ids_of_an_imagenet_model(tmp_path):
    import timm

    network = timm.create_model("test_resnet")
    network.get_classifier().bias.data[217] = 1000
    torch.save(network.state_dict(), tmp_path / "weights.pth")
    write_classes(tmp_path / "data", ["n01440764", "n02979186"], 1)
    data = write_classes(tmp_path / "data", ["n02102040"], 6)
    for result in (
        measured("timm:test_resnet", data, weights=tmp_path / "weights.pth", image_size=32),
        measured(network, data, image_size=32),
    ):
        assert (result.clean_accuracy, result.per_class["n02102040"].clean_accuracy) == (0.75, 1)

    run = quick_train("timm:test_resnet", data, weights=tmp_path / "weights.pth", image_size=32, **STILL)
    assert (len(run.class_names), run.class_names[217]) == (1000, "English springer, English springer spaniel")
    assert run.model(torch.rand(2, 3, 32, 32)).argmax(1).tolist() == [217, 217]
    classes = ["n02979186", "n02102040", "n01440764"]
    run = quick_train("timm:test_resnet", data, weights=tmp_path / "weights.pth", classes=classes, **STILL)
    assert run.model(torch.rand(2, 3, 32, 32)).argmax(1).tolist() == [1, 1]


def test_id2label_gives_the_order_in_evaluation_and_in_training(tmp_path):
    data = write_classes(tmp_path / "data", ["ants", "bees"], 10)
    names = ("bee", "wasp", "ant, emmet")
    model = perfect([1, 2, 0], names)
    result = measured(model, data)
    assert (result.clean_accuracy, list(result.per_class)) == (1, ["bees", "ants"])
    for _ in range(2):  # the second call finds the run finished
        run = quick_train(model, data, out=tmp_path / "run", **STILL)
    assert (run.class_names, measured(run).clean_accuracy) == (names, 1)

    from torchvision import datasets, transforms

    loader = DataLoader(datasets.ImageFolder(data, transforms.PILToTensor()), 3, shuffle=True)
    assert measured(model, loader).clean_accuracy == 1
    assert quick_train(model, loader, **STILL).class_names == names
    assert measured(model, ConcatDataset([loader.dataset, loader.dataset])).clean_accuracy == 1
    with pytest.raises(ToughenError, match="'ants', which is not one of the model's 3 classes"):
        measured(model, loader, classes="bee,wasp,fly")


def test_a_head_that_learns_other_classes_is_renamed(tmp_path):
    model = perfect([0, 1], ["bee", "ant"])
    data = write_classes(tmp_path / "data", ["cat", "dog"])
    with pytest.raises(ToughenError, match=r"'cat', which is not one of the model's 2 classes \(bee, ant\)"):
        measured(model, data)
    run = quick_train(model, data, out=tmp_path / "run", **STILL)
    for trained in (run.model, toughen.load(tmp_path / "run", model)):
        assert (trained.config.id2label, trained.config.label2id) == ({0: "cat", 1: "dog"}, {"cat": 0, "dog": 1})
    assert model.config.id2label == {0: "bee", 1: "ant"}


def test_a_subset_of_numbered_outputs_is_trained(tmp_path):
    data = write_classes(tmp_path, ["2", "4"], 10)
    run = quick_train(perfect([5, 6, 0, 7, 1]), data, **STILL)
    assert measured(run).clean_accuracy == 1


def test_classes_in_every_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "images", ["ant", "bee"], 10)
    rows = [f"{name}/{copy}.png,{name},{copy}" for name in ("ant", "bee") for copy in range(10)]
    (tmp_path / "all.csv").write_text("\n".join(["photo,kind,age", *rows]))
    (tmp_path / "names.txt").write_text("wasp\nbee\nant\n")
    (tmp_path / "own.py").write_text(OWN_MODULE)
    torch.save(perfect([2, 1, 0]).state_dict(), "own.pth")

    def command(line, status=0):
        result = CliRunner().invoke(app, shlex.split(line))
        assert result.exit_code == status, (result.output, result.exception)
        return result.stdout

    given = "--weights own.pth --data all.csv --label-column kind --classes names.txt"
    assert json.loads(command(f"evaluate own.py:make {given} --attacks fgsm --json"))["clean_accuracy"] == 1
    assert "100" in command(f"sweep own.py:make {given} --attacks fgsm --threats linf:0.01")
    command(f"train --model own.py:make {given} --method natural --epochs 1 --lr 1e-9 --out run")
    for data in ("", "--data all.csv"):
        result = json.loads(command(f"evaluate run --model own.py:make {data} --attacks fgsm --json"))
        assert (result["n"], result["clean_accuracy"]) == (4, 1)
    with pytest.raises(ToughenError, match="3 outputs, but --classes names 2"):
        measured("own.py:make", "images", classes="ant,bee")


def test_a_forgotten_normalisation_is_found():
    class ExpectsSignedPixels(nn.Module):
        def forward(self, x):
            brightness = x.mean((1, 2, 3))
            return torch.stack([-brightness, brightness], 1)

    labels = torch.arange(40) % 2
    images = (0.48 + 0.04 * labels).view(-1, 1, 1, 1).expand(-1, 3, 8, 8)
    advised = advised_flags(measured(ExpectsSignedPixels(), (images, labels)), "missing-normalisation")
    result = measured(
        ExpectsSignedPixels(),
        (images, labels),
        **{key: np.array(value.split(","), float) for key, value in advised.items()},
    )
    assert result.clean_accuracy == 1
    assert "missing-normalisation" not in result.warning_codes


def test_classes_in_a_report_a_study_and_predictions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "images", ["ant", "bee"])
    (tmp_path / "own.py").write_text(OWN_MODULE)
    torch.save(perfect([2, 1, 0]).state_dict(), "own.pth")
    given = {"weights": "own.pth", "classes": "wasp,bee,ant", "progress": False}
    assert [found.class_name for found in toughen.predict("own.py:make", "images/ant", **given)] == ["ant"] * 4
    page = toughen.report("own.py:make", data="images", attacks="fgsm", eps=0.01, **given)
    assert "100.0" in page.read_text(encoding="utf-8")

    (tmp_path / "study.toml").write_text(
        'data = "images"\neps = 0.01\ncolumns = ["clean"]\n'
        'rows = [{ model = "own.py:make", weights = "own.pth", classes = "wasp,bee,ant", epochs = 0 }]'
    )
    result = toughen.study("study.toml", "out", allow_code=True, report=False, estimate=False, progress=False)
    assert not result.failures
    assert ",images,8,100," in (tmp_path / "out/study.csv").read_text(encoding="utf-8")


def test_weights_that_were_trained_without_their_librarys_normalisation(tmp_path):
    import timm

    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=5)
    x = torch.rand(40, 3, 1, 1) * torch.rand(40, 3, 32, 32)
    with torch.no_grad():
        for _ in range(30):
            network(x)  # sets the statistics
        network.get_classifier().bias -= network.eval()(x).mean(0)
        data = (x, network(x).argmax(1))
    torch.save(network.state_dict(), tmp_path / "weights.pth")
    result = measured("timm:test_resnet", data, weights=tmp_path / "weights.pth")
    assert advised_flags(result, "missing-normalisation") == {"mean": "0.0", "std": "1.0"}


def test_a_transformers_model_is_exported_in_its_own_order(tmp_path):
    import transformers

    names = {0: "bee", 1: "wasp", 2: "ant"}
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], id2label=names)
    network = transformers.ResNetForImageClassification(config)
    network.classifier[1].bias.data[2] = 1000
    network.save_pretrained(tmp_path / "model")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(tmp_path / "model")
    data = write_classes(tmp_path / "data", ["ant", "bee"], 10)
    run = quick_train(tmp_path / "model", data, out=tmp_path / "run", **STILL)
    assert {name: found.clean_accuracy for name, found in measured(run).per_class.items()} == {"ant": 1, "bee": 0}

    toughen.export(run, tmp_path / "hardened")
    pipeline = transformers.pipeline("image-classification", str(tmp_path / "hardened"), device="cpu")
    assert pipeline.model.config.id2label == names
    assert pipeline(str(data / "ant/0.png"))[0]["label"] == "ant"


def test_torchvisions_published_head_is_kept_for_a_subset(tmp_path, monkeypatch):
    from torchvision import models

    weights = models.squeezenet1_1().state_dict()
    weights["classifier.1.bias"][309] = 1000  # ImageNet's bee
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: weights)
    data = write_classes(tmp_path, ["ants", "bees"], 10)
    run = quick_train("torchvision:squeezenet1_1", data, image_size=32, **STILL)
    assert run.model(torch.rand(2, 3, 32, 32)).argmax(1).tolist() == [309, 309]
