"""What must not become a class, or a split: missing labels, toughen's own output, and odd names."""

import numpy as np
import pytest
import torch
from helpers import quick_train, read_split, tiny_net, write_images, write_parquet

import toughen
from toughen import ToughenError
from toughen.cli.output import print_predictions
from toughen.data import open_source
from toughen.deploy import Prediction

X = torch.arange(4 * 64).to(torch.uint8).view(4, 1, 8, 8)


def source_with_labels(folder, kind, labels):
    if kind == "csv":
        write_images(folder, ["img"], 4)
        rows = [f"img/{number:03}.png,{label}" for number, label in enumerate(labels)]
        (folder / "set.csv").write_text("\n".join(["path,label", *rows]))
    elif kind == "parquet":
        write_parquet(folder / "set.parquet", X, labels)
    elif kind == "npz":
        np.savez(folder / "set.npz", x=X.numpy(), y=np.array(labels))
    else:
        return X, np.array(labels)
    return folder / f"set.{kind}"


def classes_of(data, **keywords):
    return open_source(data, **keywords).splits["train"].class_names


@pytest.mark.parametrize("kind", ["csv", "parquet", "npz"])
@pytest.mark.parametrize("missing", ["NA", "#N/A", "n/a", "nan", "NULL", "None", "<NA>", "-1", "?", "#REF!", " "])
def test_a_missing_name_is_refused_by_its_line(tmp_path, kind, missing):
    with pytest.raises(ToughenError, match=r"(Line 4|[Rr]ow 2) of .* no label"):
        open_source(source_with_labels(tmp_path, kind, ["DE", "FR", missing, "DE"]))


@pytest.mark.parametrize("kind", ["csv", "parquet", "npz", "arrays"])
@pytest.mark.parametrize("missing", [-1, -1.0, -999, float("nan")])
def test_a_missing_number_is_refused_by_its_line(tmp_path, kind, missing):
    with pytest.raises(ToughenError, match=r"(Line 4|[Rr]ow 2)\b.* no label"):
        open_source(source_with_labels(tmp_path, kind, [0, 1, missing, 1]))


@pytest.mark.parametrize("kind", ["csv", "parquet", "npz", "arrays"])
def test_minus_one_and_one_are_two_classes(tmp_path, kind):
    images = read_split(source_with_labels(tmp_path, kind, [1, -1, -1, 1]), "train")
    assert images.class_names == ("-1", "1")
    assert images.labels.tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize("labels", [["none", "dent", "rust", "dent"], [-2, -1, 0, 1], ["a", "b", "?", "-"]])
def test_odd_names_that_are_plainly_classes_stay(tmp_path, labels):
    assert set(classes_of(source_with_labels(tmp_path, "csv", labels))) == set(map(str, labels))


def test_a_class_that_is_listed_or_has_a_folder_or_a_run_is_not_missing(tmp_path):
    write_parquet(tmp_path / "listed.parquet", X, [0, 1, 0, 1], ["NA", "ZA"])
    assert classes_of(tmp_path / "listed.parquet") == ("NA", "ZA")
    write_images(tmp_path, ["NA", "ZA"], 1)
    (tmp_path / "folders.csv").write_text("NA/000.png,NA\nZA/000.png,ZA")
    assert classes_of(tmp_path / "folders.csv") == ("NA", "ZA")
    plain = source_with_labels(tmp_path, "csv", ["NA", "ZA", "NA", "ZA"])
    assert classes_of(plain, known_classes=["NA", "ZA"]) == ("NA", "ZA")


def write_saved_images(folder):
    """Write images under the names that `evaluate --save` has always used."""
    write_images(folder, ["."], 2)
    for number, file in enumerate(sorted(folder.iterdir())):
        file.rename(folder / f"{number:05}-label-{number}.png")


def test_own_outputs_inside_the_data_are_no_classes(tmp_path, monkeypatch):
    monkeypatch.setenv("TOUGHEN_CACHE", str(tmp_path / "cache"))
    write_images(tmp_path, ["cat", "dog"], 8)
    run = quick_train(tiny_net(2), tmp_path, out=tmp_path / "runs/first", method="natural", epochs=1)
    toughen.evaluate(run, attacks="fgsm", eps=0.3, save=tmp_path / "adv")
    toughen.evaluate(run, attacks="fgsm", eps=1e-7, save=tmp_path / "nothing broken")
    write_saved_images(tmp_path / "cat/attacked")
    write_saved_images(tmp_path / "results/old")
    write_images(tmp_path, ["runs/first/figures", "study"], 1)
    (tmp_path / "study/runs").mkdir()
    (tmp_path / "study/study.json").write_text("{}")
    split = open_source(tmp_path).splits["train"]
    assert (split.class_names, len(split)) == (("cat", "dog"), 16)


def test_what_only_looks_like_an_output_stays(tmp_path):
    write_images(tmp_path / "scans", ["a", "b"], 1)
    (tmp_path / "scans/a/run.json").write_text("{}")
    (tmp_path / "scans/b/study.json").write_text("{}")
    write_saved_images(tmp_path / "sorted/a")
    write_saved_images(tmp_path / "sorted/b")
    assert classes_of(tmp_path / "scans") == classes_of(tmp_path / "sorted") == ("a", "b")
    write_saved_images(tmp_path / "scans/adv")
    assert classes_of(tmp_path / "scans", known_classes=["a", "adv", "b"]) == ("a", "adv", "b")


@pytest.mark.parametrize(
    "folders",
    [
        ["train/steam", "test tube/glass", "car/red"],
        ["bullet train/japan", "freight train/coal", "bus/city"],
        ["training shoes/red", "boots/black"],
        ["train", "test tube"],
    ],
)
def test_classes_may_be_named_like_splits(tmp_path, folders):
    write_images(tmp_path, folders, 1)
    assert classes_of(tmp_path) == tuple(sorted(folder.partition("/")[0] for folder in folders))


def test_names_that_may_be_splits_or_classes_are_refused(tmp_path):
    write_images(tmp_path, [f"{name}/{day}" for name in ("train", "test tube", "car") for day in ("mon", "tue")], 1)
    with pytest.raises(ToughenError, match="test tube may be a split or a class beside car"):
        open_source(tmp_path)
    assert classes_of(tmp_path, known_classes=["mon", "tue"]) == ("mon", "tue")


def test_names_add_no_column_or_line_to_predictions(capsys):
    print_predictions([Prediction("a\tb/c\nd.png", "a\tb\u2028", 0, 0.5)], as_json=False)
    assert capsys.readouterr().out == "a\\tb/c\\nd.png\ta\\tb\\u2028\t50.0%\n"
