"""Other people's weight files, and the figures that they published."""

import os

import pytest
import torch
from helpers import blobs, read_split, same_weights, tiny_net
from networks import FOREIGN
from safetensors.torch import save_file

import toughen
from toughen import Threat, ToughenError
from toughen.models import build, load_model

SHAPE = (3, 8, 8)


def trained_like():
    model = tiny_net()
    model(torch.rand(4, *SHAPE))
    return model


@pytest.mark.parametrize(
    "pack",
    [
        lambda state: state,
        lambda state: {"epoch": 3, "state_dict": {f"module.{key}": value for key, value in state.items()}},
        lambda state: {"model": {f"_orig_mod.module.{key}": value for key, value in state.items()}},
    ],
)
def test_usual_packings_load(pack, tmp_path):
    model, blank = trained_like(), tiny_net()
    torch.save(pack(model.state_dict()), tmp_path / "w.pt")
    assert same_weights(load_model(blank, weights=tmp_path / "w.pt").module(SHAPE), model)
    assert same_weights(blank, tiny_net())


def test_a_file_saved_on_a_gpu_loads(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save((model := trained_like()).state_dict(), tmp_path / "w.pt")
    assert same_weights(load_model(tiny_net(), weights=tmp_path / "w.pt").module(SHAPE), model)


def test_a_wide_resnet_with_the_names_of_trades_loads(tmp_path):
    model, names = build("wrn-16-2", SHAPE, 7), {"bn": "bn1", "linear": "fc"}
    names |= {f"layer{number}": f"block{number}.layer" for number in (1, 2, 3)}
    state = {"sub_block1.layer.0.bn1.weight": torch.ones(16)}
    for key, value in model.state_dict().items():
        first, rest = key.split(".", 1)
        state[f"{names.get(first, first)}.{rest}".replace("shortcut.0", "convShortcut")] = value
    save_file(state, tmp_path / "w.safetensors")
    assert same_weights(load_model("wrn-16-2", weights=tmp_path / "w.safetensors").module(SHAPE), model)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_bad_files_are_named_and_run_nothing(tmp_path):
    state, file = tiny_net().state_dict(), tmp_path / "w.pt"
    torch.save(state, file)
    faults = [
        ("cut short", lambda whole=file.read_bytes(): file.write_bytes(whole[: len(whole) // 2])),  # noqa: B008
        ("not a weight file", lambda: file.write_text("<!DOCTYPE html>")),
        ("has no 0.bias", lambda: torch.save({key: state[key] for key in state if key != "0.bias"}, file)),
        ("model has no extra", lambda: torch.save(state | {"extra": torch.ones(1)}, file)),
        ("9.weight is", lambda: torch.save(tiny_net(5).state_dict(), file)),
        ("no state dict", lambda: torch.save([1, 2], file)),
        ("could run code", lambda: torch.save(Payload(str(tmp_path / "ran")), file)),
    ]
    for message, write in faults:
        write()
        with pytest.raises(ToughenError, match=message):
            toughen.evaluate(tiny_net(), blobs(), weights=file)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("subject", "options", "message"),
    [
        ("smallcnn", {}, "--weights"),
        (tiny_net(), {"mean": [0.5, 0.5]}, "1 or 3 values"),
        (tiny_net(), {"mean": 125, "std": 63}, "255"),
        (tiny_net(), {"weight": "w.pt"}, "weights"),
    ],
)
def test_mistakes(subject, options, message):
    with pytest.raises(ToughenError, match=message):
        toughen.evaluate(subject, blobs(), **options)


def score(name, real_data, **options):
    model, file, data, normalization = FOREIGN[name]
    weights = real_data / "checkpoints" / file
    return toughen.evaluate(model(), real_data / data, weights=weights, progress=False, **normalization | options)


@pytest.mark.slow
def test_resnet2b_has_its_published_figures(real_data):
    result = score("resnet2b", real_data, eps="1/255", attacks="apgd-ce-5,cw-10")
    assert result.clean_accuracy == pytest.approx(0.6925, abs=0.0003)
    assert result.robust_accuracy == pytest.approx(0.6224, abs=0.001)
    assert result.robust_accuracy >= 0.5716, "that much is proved robust"
    # The cascade takes minutes on all 10,000 images, so it must confirm those verdicts on the first 1,000.
    by_cascade = score("resnet2b", real_data, eps="1/255", limit=1000)
    assert (by_cascade.robust <= result.robust[:1000]).all()
    assert result.robust[:1000].sum() - by_cascade.robust.sum() <= 1


def test_advice_leads_from_a_wrong_order_and_no_normalisation_to_the_true_figure(real_data):
    model, file, data, normalization = FOREIGN["resnet20"]
    images = read_split(real_data / data, "test", 64)
    alphabetical = torch.tensor([7, 1, 0, 2, 3, 4, 5, 6, 8, 9])  # as folders called plane, car, bird and so on

    def evaluate(**options):
        weights = real_data / "checkpoints" / file
        pair = (images.images, alphabetical[images.labels])
        return toughen.evaluate(model(), pair, weights=weights, attacks="fgsm", progress=False, **options)

    assert "missing-normalisation" in evaluate().warning_codes
    (advice,) = [warning for warning in evaluate(**normalization).warnings if warning.code == "class-order"]
    assert advice.endswith("--classes 7,1,0,2,3,4,5,6,8,9.")


def test_a_wrong_normalisation_is_flagged(real_data):
    right, wrong = (
        score("resnet20", real_data, attacks="fgsm", limit=200, **change)
        for change in ({}, {"mean": 1, "std": 0.01})
    )
    assert right.clean_accuracy > 0.88
    assert {"constant-model", "near-chance"} & set(wrong.warning_codes)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 2 / 255), ("l2", 0.25), ("l1", 2)])
@pytest.mark.slow
def test_as_strong_as_the_reference_apgd(real_data, norm, eps):
    pyautoattack = pytest.importorskip("pyautoattack")
    model, file, data, normalization = FOREIGN["resnet2b"]
    images = read_split(real_data / data, "test", 30)
    model = (
        load_model(model(), weights=real_data / "checkpoints" / file, **normalization).module(images.shape).eval()
    )
    x, y = images.pixels(), images.labels
    reference = pyautoattack.AutoAttack(model, norm=norm.capitalize(), eps=eps, seed=0)
    reference.attacks_to_run = ["apgd-t"]
    standing = int((model(reference.run_standard_evaluation(x, y)[0]).argmax(1) == y).sum())
    ours = toughen.evaluate(
        model, (x, y), attacks="apgd-t,cascade", threat=Threat(norm, eps), progress=False
    ).attacks
    assert abs(int(ours["apgd-t"].robust.sum()) - standing) <= 1
    assert ours["cascade"].robust.sum() <= standing
