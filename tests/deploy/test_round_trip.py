"""A hardened model goes back to the library that it came from."""

import json
import sys
import zipfile

import pytest
import timm
import torch
from helpers import quick_train, tiny_net
from saved_models import answers, pipeline_answers, save_timm, save_transformer, timm_answers, write_photos

import toughen
from toughen import ToughenError

QUICK = {"attacks": "fgsm", "progress": False}
HARDEN = {"epochs": 1, "lr": 0.01, "pgd": {"steps": 1}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("round-trip")
    write_photos(folder / "photos")
    save_timm(folder / "timm")
    quick_train(folder / "timm", folder / "photos", out=folder / "run", mean=0.3, **HARDEN)
    return folder


@pytest.fixture
def files(folder):
    return sorted(map(str, folder.glob("photos/*/*")))


@pytest.mark.parametrize(
    ("kind", "flags"), [("resnet", {}), ("vit", {"image_size": 24, "crop_pct": 0.8, "std": 0.5})]
)
def test_a_hardened_transformer_answers_alike_in_the_pipeline(kind, flags, folder, files, tmp_path):
    save_transformer(tmp_path / "model", kind)
    run = quick_train(tmp_path / "model", folder / "photos", out=tmp_path / "run", **HARDEN, **flags)
    toughen.export(run, tmp_path / "hardened")
    ours = answers(toughen.predict(run, files))
    assert ours == pipeline_answers(tmp_path / "hardened", files)
    assert ours != pipeline_answers(tmp_path / "model", files)
    processors = [
        json.loads((tmp_path / name / "preprocessor_config.json").read_text()) for name in ("model", "hardened")
    ]
    assert (processors[0] == processors[1]) == (not flags)
    assert str(tmp_path) not in "".join(file.read_text() for file in (tmp_path / "hardened").glob("*.json"))


def test_ones_own_module_of_transformers_gets_a_processor_and_the_right_names(folder, files, tmp_path):
    model = save_transformer(tmp_path / "model")
    steps = {"image_size": 32, "mean": 0.5, "std": 0.25}
    run = quick_train(model, folder / "photos", out=tmp_path / "run", **HARDEN, **steps)
    toughen.export(run, tmp_path / "hardened", model=model)
    theirs = pipeline_answers(tmp_path / "hardened", files)
    assert [name for name, _ in answers(toughen.predict(run, files))] == [name for name, _ in theirs]


def test_a_hardened_timm_folder_loads_in_timm_and_keeps_the_users_files(folder, files, tmp_path):
    toughen.export(folder / "run", tmp_path / "hardened-1.2")
    (tmp_path / "hardened-1.2/README.md").write_text("mine")
    toughen.export(folder / "run", tmp_path / "hardened-1.2")
    assert (tmp_path / "hardened-1.2/README.md").read_text() == "mine"
    assert answers(toughen.predict(folder / "run", files)) == timm_answers(
        f"local-dir:{tmp_path}/hardened-1.2", files
    )
    with pytest.raises(ToughenError, match="not an export"):
        toughen.export(folder / "run", folder / "timm")
    assert [path.name for path in tmp_path.iterdir()] == ["hardened-1.2"]


def test_a_pth_file_has_the_original_keys(folder, tmp_path, notices):
    for _ in range(2):
        toughen.export(folder / "run", tmp_path / "model.pth")
    assert "mean 0.3,0.3,0.3, std 0.2,0.3,0.25" in notices()[-1]
    theirs = timm.create_model("test_resnet", num_classes=2, checkpoint_path=tmp_path / "model.pth").eval()
    x = torch.rand(2, 3, 32, 32)
    assert torch.equal(
        theirs((x - 0.3) / torch.tensor([0.2, 0.3, 0.25]).view(3, 1, 1)), toughen.load(folder / "run")(x)
    )

    run = quick_train(mean=0.5, std=0.5, **HARDEN)
    toughen.export(run, tmp_path / "own.pth")
    assert list(torch.load(tmp_path / "own.pth")) == list(tiny_net().state_dict())
    torch.save({}, tmp_path / "theirs.pth")
    for out, message in [("theirs.pth", "not an export"), ("folder", "transformers or timm")]:
        with pytest.raises(ToughenError, match=message):
            toughen.export(run, tmp_path / out)


@pytest.mark.parametrize("name", ["model.safetensors", "model.pth", "folder"])
def test_an_export_is_tested_as_its_run_is(name, folder, tmp_path, monkeypatch):
    toughen.export(folder / "run", tmp_path / name)
    subject = (
        {"subject": tmp_path / name}
        if name == "folder"
        else {"subject": "timm:test_resnet", "weights": tmp_path / name}
    )
    expected = toughen.evaluate(folder / "run", **QUICK)
    here = toughen.evaluate(data=folder / "photos", **subject, **QUICK)
    assert (here.n, here.broken_by, here.preprocessing) == (2, expected.broken_by, expected.preprocessing)

    # On another machine, the file's metadata is all that there is.
    monkeypatch.setenv("TOUGHEN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("toughen.models.recognition._recent", [])
    elsewhere = toughen.evaluate(data=folder / "photos", **subject, **QUICK)
    assert (elsewhere.n, elsewhere.threat, elsewhere.preprocessing) == (10, expected.threat, expected.preprocessing)
    assert elsewhere.predicted[expected.rows].tolist() == expected.predicted.tolist()
    assert list(elsewhere.per_class) == list(expected.per_class)


def test_a_program_says_that_it_crops_and_holds_no_paths(folder, tmp_path):
    toughen.export(folder / "run", tmp_path / "model.pt2")
    with zipfile.ZipFile(tmp_path / "model.pt2") as archive:
        content = {name.rpartition("/")[2]: archive.read(name) for name in archive.namelist()}
    assert json.loads(content["toughen"])["format"] == 2
    for path in (sys.prefix, "site-packages", str(folder), toughen.__path__[0]):
        assert not any(path.encode() in data for data in content.values())
