"""Match the classes of data to a model's outputs by name."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

from toughen.data.imageset import class_key

IMAGENET_CLASSES = 1000
_WORDNET_ID = re.compile(r"(n\d{8})(?:[\s_,-]+(.*))?")  # alone, or before the class's names
_BETWEEN_WORDS = re.compile(r"(?<=\w)[\s_-]+(?=\w)")
_IMAGENET_NAMESAKES = {"crane": [134, 517], "maillot": [638, 639], "cardigan": [264, 474]}
_LEAST_SHARE_OF_IMAGENET = 0.9  # published lists of its classes differ in a few names


def is_number(name: str) -> bool:
    """Return whether a class's name could be the number of an output."""
    return name.isdecimal() and len(name) < 10


def names_a_class(name: str, known_classes: Collection[str]) -> bool:
    """Return whether a folder's name is one of the known classes, a number or a WordNet id."""
    if is_number(name) or _WORDNET_ID.fullmatch(name):
        return True
    return any(_spellings(name) & _synonyms(known) for known in known_classes)


def imagenet_classes() -> tuple[str, ...] | None:
    """Return ImageNet's 1,000 classes in order, each with its synonyms, or None if timm is not there to tell."""
    imagenet = _imagenet()
    return None if imagenet is None else tuple(imagenet.label_descriptions())


def needs_timm(name: str) -> bool:
    """Return whether a class is a WordNet id that cannot be looked up."""
    return _WORDNET_ID.fullmatch(name) is not None and _imagenet() is None


def fitting_outputs(names: Sequence[str], model_names: Sequence[str]) -> list[list[int]]:
    """Return the outputs that each of the data's classes fits best. One is a match, and several are ambiguous."""
    found = _closest_outputs(names, model_names)
    if len(model_names) != IMAGENET_CLASSES:
        return found
    # Where two of ImageNet's classes have one name, a list of them may spell out one and leave the other bare.
    for position, name in enumerate(names):
        namesakes = _IMAGENET_NAMESAKES.get(_loose(name), [])
        if namesakes and all(_loose(name) in _loose(model_names[output]) for output in namesakes):
            others = found[:position] + found[position + 1 :]
            found[position] = [output for output in namesakes if [output] not in others] or namesakes
    return found


def _closest_outputs(names: Sequence[str], model_names: Sequence[str]) -> list[list[int]]:
    """Look each class up by its spelling, then by its WordNet id, by synonyms, and by its singular."""
    found: list[list[int]] = [[] for _ in names]
    for key in (str, class_key, _loose):
        _look_up(found, ([key(name)] for name in names), ([key(name)] for name in model_names))
    if all(found):  # which spares importing timm
        return found

    described = _with_wordnet(model_names)
    _look_up(found, map(_wordnet_ids, names), map(_wordnet_ids, described))
    if any(map(_wordnet_ids, described)):  # then another id is another meaning, even of the same word
        words = ["" if _wordnet_ids(name) else name for name in names]
    else:
        words = [_without_id(_with_lemmas(name)) for name in names]

    synonyms = list(map(_synonyms, described))
    first_names = [_synonym_list(name)[:1] for name in described]
    for spellings in ([{_loose(word)} for word in words], list(map(_spellings, words))):
        _look_up(found, spellings, first_names)
        _look_up(found, spellings, synonyms)
    for position, word in enumerate(words):
        if not found[position] and "," in word:  # it lists more or fewer synonyms than the model does
            own = _synonyms(word)
            fitting = [output for output, other in enumerate(synonyms) if own <= other or other <= own]
            found[position] = [output for output in fitting if synonyms[output] == own] or fitting
    return found


def _look_up(
    found: list[list[int]], keys: Iterable[Collection[str]], model_keys: Iterable[Collection[str]]
) -> None:
    """Give each class that has no output yet those with which it shares a key."""
    if all(found):
        return
    outputs_by_key = defaultdict(set)
    for output, keys_of_output in enumerate(model_keys):
        for key in keys_of_output:
            outputs_by_key[key].add(output)
    for position, keys_of_class in enumerate(keys):
        if not found[position]:
            found[position] = sorted({output for key in keys_of_class for output in outputs_by_key[key]})


def is_imagenet(names: Sequence[str]) -> bool:
    """Return whether these are ImageNet's classes in their usual order, in anyone's wording."""
    usual = imagenet_classes() if len(names) == IMAGENET_CLASSES else None
    if usual is None:
        return False
    agreeing = sum(
        bool(_synonyms(_with_lemmas(name)) & _synonyms(other)) for name, other in zip(names, usual, strict=True)
    )
    return agreeing >= _LEAST_SHARE_OF_IMAGENET * IMAGENET_CLASSES


@cache
def _imagenet() -> Any:
    if find_spec("timm") is None:
        return None
    from timm.data.imagenet_info import ImageNetInfo

    return ImageNetInfo()


def _with_wordnet(model_names: Sequence[str]) -> list[str]:
    """Return each output's name with its WordNet id and synonyms, as far as those are known."""
    if not is_imagenet(model_names):
        return list(map(_with_lemmas, model_names))
    ids = _imagenet().label_names()
    return [
        f"{_with_lemmas(wordnet_id)}, {_without_id(name)}"
        for wordnet_id, name in zip(ids, model_names, strict=True)
    ]


def _with_lemmas(name: str) -> str:
    """Return a bare WordNet id followed by its words, and any other name as it is."""
    if not re.fullmatch(r"n\d{8}", name) or _imagenet() is None:
        return name
    try:
        return f"{name} {_imagenet().label_name_to_description(name)}"
    except KeyError:
        return name


def _wordnet_ids(name: str) -> list[str]:
    match = _WORDNET_ID.fullmatch(name)
    return [match[1]] if match else []


def _without_id(name: str) -> str:
    match = _WORDNET_ID.fullmatch(name)
    return match[2] if match and match[2] else name


def _loose(name: str) -> str:
    """Return a name without letter case, leading zeros, or spaces, hyphens and underscores between words."""
    if is_number(name):
        return str(int(name))
    return _BETWEEN_WORDS.sub("", class_key(name))


def _synonym_list(name: str) -> list[str]:
    return [_loose(synonym) for synonym in _without_id(name).split(",") if synonym.strip()]


def _synonyms(name: str) -> set[str]:
    return set(_synonym_list(name))


def _spellings(name: str) -> set[str]:
    """Return a name, and what its singular would be if it is an English plural."""
    loose = _loose(name)
    if len(loose) < 4 or loose.endswith("ss"):
        return {loose}
    return {loose, loose.removesuffix("s"), re.sub("(?<=[sxzho])es$", "", loose), re.sub("ies$", "y", loose)}
