"""Results for each class and each image, on a model that compares the mean pixel with level 127.5."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import blobs, linear_net
from PIL import Image

import toughen
from toughen import Threat, ToughenError
from toughen.data import open_source


def evaluate(data="images/test", **options):
    return toughen.evaluate("net.py:build", data, eps="6/255", attacks="fgsm", progress=False, **options)


def read_rows():
    with Path("rows.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_rows_name_each_file_and_its_answers_weakest_first(project, write_grey):
    write_grey(project / "few/test/dark", [80, 126, 150, 135, 117])
    write_grey(project / "few/test/light", [131, 200])
    evaluate("few/test", per_image="rows.csv")
    assert Path("rows.csv").read_text().splitlines() == [
        "source,label,predicted,attacked_prediction,robust,broken_by",
        "dark/150_2.png,dark,light,light,False,clean",
        "dark/135_3.png,dark,light,light,False,clean",
        "dark/126_1.png,dark,dark,light,False,fgsm",
        "light/131_0.png,light,light,dark,False,fgsm",
        "dark/117_4.png,dark,dark,dark,True,",
        "dark/80_0.png,dark,dark,dark,True,",
        "light/200_1.png,light,light,light,True,",
    ]


def test_the_attacked_answer_is_the_models_own_also_in_a_sweep():
    model = linear_net(classes=5)
    x, _ = blobs(30, classes=5, dtype=torch.float64)
    y = model(x).argmax(1)
    threats = [Threat("linf", 0.01), Threat("linf", 0.03)]
    small, large = toughen.sweep(model, (x, y), threats=threats, attacks="fgsm", progress=False)
    answers = [model(toughen.attack(model, x, y, "fgsm", threat=threat)).argmax(1) for threat in threats]
    expected = answers[0].where(~small.robust, answers[1])
    assert 0 < large.robust.sum() + 1 < small.robust.sum() < 30
    for image in large.per_image:
        assert (image.source, image.attacked_prediction) == (f"row {image.position}", f"{expected[image.position]}")


def test_users_text_stays_text_and_saved_names_stay_in_their_folder(project, write_grey):
    write_grey(project / "files", [125, 130, 60])
    for old, new in (("125_0", "=cmd,x  y"), ("130_1", "é" * 100), ("60_2", "plain")):
        (project / f"files/{old}.png").rename(project / f"files/{new}.png")
    table = f'file,label\n"=cmd,x  y.png",@../../a\n{"é" * 100}.png,b/c:\nplain.png,@../../a\n'
    (project / "files/test.csv").write_text(table, encoding="utf-8")
    evaluate("files/test.csv", per_image="rows.csv", save="saved")
    first = next(row for row in read_rows() if "cmd" in row["source"])
    assert list(first.values())[:4] == ["'=cmd,x  y.png", "'@../../a", "'@../../a", "b/c:"]
    assert sorted(file.name for file in Path("saved").iterdir()) == [
        "00000-_cmd_x_y-label-_a-seen-as-b_c_.png",
        f"00001-{'é' * 32}-label-b_c_-seen-as-_a.png",
    ]


def test_outputs_inside_the_data_folder_are_not_taken_for_data(project):
    first = evaluate(per_image="images/test/rows.csv", save="images/test/saved")
    saved = sorted(Path("images/test/saved").iterdir())
    assert len(saved) == 4
    for file in saved:
        is_light = torch.tensor(Image.open(file).get_flattened_data()).float().mean() > 127.5
        assert file.name.endswith("label-dark-seen-as-light.png" if is_light else "label-light-seen-as-dark.png")
    assert open_source("images/test").splits["train"].class_names == ("dark", "light")
    assert evaluate(per_image="images/test/rows.csv").per_image == first.per_image


def test_another_file_is_never_overwritten(project):
    Path("labels.csv").write_text("file,label\n")
    with pytest.raises(ToughenError, match="holds other data"):
        evaluate(per_image="labels.csv")
    assert Path("labels.csv").read_text() == "file,label\n"
    with pytest.raises(ToughenError, match="Cannot write"):
        evaluate(per_image="net.py/rows.csv")


def test_uneven_classes_get_balanced_figures(run, project, write_grey):
    assert "alanced" not in run("evaluate net.py:build --data images/test --attacks fgsm")[1]
    shutil.rmtree("images/test/light")
    write_grey(project / "images/test/light", [100, 130, 160, 190])
    command = "evaluate net.py:build --data images/test --eps 6/255 --attacks fgsm"
    result = json.loads(run(f"{command} --json")[1])
    assert (result["balanced_clean_accuracy"], result["balanced_robust_accuracy"]) == pytest.approx((0.875, 0.7))
    lines = [line.split() for line in run(command)[1].splitlines()]
    start = lines.index(["light", "4", "75.00%", "50.00%"])
    assert lines[start + 1 : start + 3] == [["dark", "20", "100.00%", "90.00%"], ["balanced", "87.50%", "70.00%"]]
