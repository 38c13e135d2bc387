"""The names of the data's classes, and those of a model's outputs."""

import json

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
        ("labels.json", '["dog", "cat", "red fox"]'),
        ("config.json", json.dumps({"depth": 3, "id2label": {"1": "cat", "0": "dog", "2": "red fox"}})),
        ("labels.json", json.dumps({"cat": 1, "dog": 0, "red fox": 2})),
    ],
)
def test_a_file_of_classes_as_people_save_it(tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8", newline="")
    assert parse_classes(str(tmp_path / name)) == ("dog", "cat", "red fox")


def test_classes_as_text_or_from_python():
    assert parse_classes("dog, cat") == parse_classes({0: "dog", 1: "cat"}) == parse_classes(["dog", "cat"])
    assert parse_classes("1..3") == parse_classes([1, 2, 3]) == parse_classes({"1": 0, "2": 1, "3": 2})
    for classes, message in (("gone.txt", "not a file"), ("a,,b", "output 1"), ("0..999999999", "100,000")):
        with pytest.raises(ToughenError, match=message):
            parse_classes(classes)
