"""The names of the data's classes, and those of a model's outputs."""

import json

import numpy as np
import pytest
import torch

from toughen import ToughenError
from toughen.data import ImageSet, match_classes, parse_classes
from toughen.data.class_names import imagenet_classes


def outputs_of(names, model_names, outputs=None):
    images = ImageSet(torch.zeros(len(names), 1, 1, 1), torch.arange(len(names)), tuple(names))
    class_map = match_classes([images], outputs or len(model_names), model_names and tuple(model_names))
    return class_map.applied_to(images).labels.tolist()


@pytest.fixture(scope="module", params=["timm", "torchvision", "ids", "none"])
def imagenet(request):
    from timm.data import ImageNetInfo
    from torchvision.models import ResNet18_Weights

    wordings = {
        "timm": imagenet_classes(),
        "torchvision": ResNet18_Weights.DEFAULT.meta["categories"],
        "ids": ImageNetInfo().label_names(),
    }
    return wordings.get(request.param)


def test_imagenets_classes_in_any_wording(imagenet):
    expected = {
        "n02102040": 217,
        "n03126707": 517,  # the crane that is not a bird
        "n01440764-tench": 0,
        "ants": 310,
        "Bee": 309,
        "daisies": 985,
        "golden_retriever": 207,
        "chainsaw": 491,
        "Carassius auratus": 1,
        "great white shark, white shark": 2,
    }
    assert outputs_of(list(expected), imagenet, 1000) == list(expected.values())
    assert outputs_of(["309", "0310"], imagenet, 1000) == [309, 310]
    for unknown in ("roses", "n13652994"):  # the second is a chain, but the unit of length
        with pytest.raises(ToughenError, match="--classes"):
            outputs_of(["daisy", unknown], imagenet, 1000)


@pytest.mark.parametrize(
    ("name", "outputs"), [("crane", "134 .* or 517"), ("maillot", "638 .* or 639"), ("Cardigan", "264 .* or 474")]
)
def test_a_name_that_imagenet_has_twice_is_a_question(imagenet, name, outputs):
    with pytest.raises(ToughenError, match=outputs):
        outputs_of([name, "daisy"], imagenet, 1000)


def test_the_other_namesake_settles_it():
    assert outputs_of(["crane", "n02012849", "maillot", "tank suit"], imagenet_classes()) == [517, 134, 638, 639]


def test_all_of_imagenet_keeps_its_order(imagenet):
    first_names = [
        name.split(",")[0] + "2" * (label in (517, 639)) for label, name in enumerate(imagenet_classes())
    ]
    assert outputs_of(first_names, imagenet, 1000) == list(range(1000))


@pytest.mark.parametrize(
    ("names", "model_names", "message"),
    [
        (["bee", "crane"], ["crane", "bee", "crane"], r"'crane' may be the model's output 0 \(crane\) or 2"),
        (["ant", "emmet"], ["ant, emmet", "bee"], "'ant' and 'emmet' are one output"),
        (["red, flat"], ["red, round", "blue, flat"], "'red, flat', which is not one of the model's 2 classes"),
        (["A", "b"], ["a", "b"], "'A', which is not"),
        (["0", "1"], ["1", "2"], "'0', which is not"),
        (["glass"], ["glas", "wood"], "'glass', which is not"),
    ],
)
def test_what_does_not_fit_is_named(names, model_names, message):
    with pytest.raises(ToughenError, match=message):
        outputs_of(names, model_names)


def test_a_wordnet_id_fits_a_model_that_has_only_words():
    assert outputs_of(["n02219486", "n02206856"], ["bee", "emmet"]) == [1, 0]


def test_the_closest_spelling_wins():
    assert outputs_of(["glasses", "glass", "Cardigan"], ["cardigan", "glass", "Cardigan", "glasses"]) == [3, 1, 2]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.txt", "dog\ncat\nred fox\n"),
        ("labels.txt", "\ufeffdog\r\n\r\ncat \r\nred fox"),
        ("labels.txt", "dog, cat, red fox"),
        ("labels.txt", "0 dog\n1 cat\n2 red fox"),
        ("labels.csv", 'id;name\n2;cat\n1;dog\n3;"red fox"\n;\n'),
        ("labels.csv", "class_name\ndog\ncat\nred fox"),
        ("labels.csv", 'Pets\n"note","name","id"\n"-","dog",0.0\n"-","cat",1.0\n"-","red fox",2.0'),
        ("labels.txt", "id,name\n0,dog\n2,red fox\n1,cat"),
        ("labels.txt", "id name\n0 dog\n1 cat\n2 red fox"),
        ("labels.txt", "1. dog\n2. cat\n3. red fox"),
        ("labels.txt", "cat,1\ndog,0\nred fox,2"),
        ("labels.txt", "cat 1\ndog 0\nred fox 2"),
        ("labels.txt", "{0: 'dog',\n 1: 'cat',\n 2: 'red fox'}"),
        ("labels.csv", "dog;cat;red fox"),
        ("labels.csv", "Pets\nsound,name\nwoof,dog\nmeow,cat\n,red fox"),
        ("labels.json", '["dog", "cat", "red fox"]'),
        ("config.json", json.dumps({"depth": 3, "id2label": {"1": "cat", "0": "dog", "2": "red fox"}})),
        ("labels.json", json.dumps({"cat": 1, "dog": 0, "red fox": 2})),
    ],
)
def test_a_file_of_classes_as_people_save_it(tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8", newline="")
    assert parse_classes(str(tmp_path / name)) == ("dog", "cat", "red fox")


@pytest.mark.parametrize(
    "names", [["grade 1", "grade 0"], ["1 euro", "2 euro"], ["0", "10", "2"], ["ant, emmet", "bee", "wasp, 2"]]
)
def test_numbers_and_commas_may_be_part_of_a_name(tmp_path, names):
    (tmp_path / "labels.txt").write_text("\n".join(names))
    assert parse_classes(tmp_path / "labels.txt") == tuple(names)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels.csv", "0,dog\n1,cat\n3,fox", "do not count its rows"),
        ("labels.csv", "id,name\n0,dog\n1,cat\n1,fox", "do not count its rows"),
        ("labels.csv", "0,dog\n1,cat\nx,fox", "do not count its rows"),
        ("labels.csv", "0,\n1,cat\n2,fox", "no name for output 0"),
        ("labels.csv", 'id,name\n0,"dog\n1,cat\n2,fox', "quotation mark"),
        pytest.param("labels.csv", "a" * 200_000 + "\nb", "cannot be read", id="long"),
        ("labels.json", '[{"id": 1, "name": "dog"}, {"id": 0, "name": "cat"}]', "plain list"),
        ("data.yaml", "nc: 2\nnames: [dog, cat]", "does not read .yaml"),
    ],
)
def test_a_malformed_file_of_classes_is_not_taken_for_names(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ToughenError, match=message):
        parse_classes(tmp_path / name)


def test_classes_as_text_or_from_python():
    assert parse_classes(np.array(["dog", "cat"])) == ("dog", "cat")
    assert parse_classes("dog, cat") == parse_classes({0: "dog", 1: "cat"}) == parse_classes(["dog", "cat"])
    assert parse_classes("1..3") == parse_classes([1, 2, 3]) == parse_classes({"1": 0, "2": 1, "3": 2})
    for classes, message in (("gone.txt", "not a file"), ("a,,b", "output 1"), ("0..999999999", "100,000")):
        with pytest.raises(ToughenError, match=message):
            parse_classes(classes)
