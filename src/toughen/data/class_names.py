"""Match the classes of data to a model's outputs by name."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

from toughen.data.imageset import class_key

IMAGENET_CLASSES = 1000
_WORDNET_ID = re.compile(r"(n\d{8})(?:[\s_,-]+(.*))?")  # alone, or before the class's names
_BETWEEN_WORDS = re.compile(r"(?<=\w)[\s_-]+(?=\w)")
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
    """Return the outputs that each of the data's classes fits best. One is a match, and several are ambiguous.

    In order, a class fits by its spelling, its WordNet id, an output's first name, any synonym, and its singular.
    """
    found: list[list[int]] = [[] for _ in names]

    def look_up(
        model_keys: Callable[[], Iterable[Collection[str]]], keys: Callable[[str], Collection[str]]
    ) -> None:
        if all(found):
            return
        outputs_by_key = defaultdict(set)
        for output, keys_of_output in enumerate(model_keys()):
            for key in keys_of_output:
                outputs_by_key[key].add(output)
        for position, name in enumerate(names):
            if not found[position]:
                found[position] = sorted(set().union(*(outputs_by_key[key] for key in keys(name))))

    def by_same_keys(keys: Callable[[str], Collection[str]]) -> None:
        look_up(lambda: map(keys, model_names), keys)

    by_same_keys(lambda name: [name])
    by_same_keys(lambda name: [class_key(name)])
    by_same_keys(lambda name: [_loose(name)])
    by_same_keys(_wordnet_ids)
    if all(found):
        return found

    described = _with_wordnet(model_names)
    look_up(lambda: map(_wordnet_ids, described), _wordnet_ids)
    look_up(lambda: ([_loose(_without_id(name))] for name in described), lambda name: [_loose(_without_id(name))])
    look_up(lambda: (_synonym_list(name)[:1] for name in described), _own_names)
    look_up(lambda: map(_synonyms, described), _own_names)
    look_up(lambda: (_synonym_list(name)[:1] for name in described), _spellings)
    look_up(lambda: map(_synonyms, described), _spellings)
    # The data lists synonyms, and the model has just one of them.
    look_up(lambda: ([_loose(name)] for name in model_names), lambda name: _synonyms(_with_lemmas(name)))
    return found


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
    """Return a name without letter case, and without the spaces, hyphens or underscores between its words."""
    return _BETWEEN_WORDS.sub("", class_key(name))


def _synonym_list(name: str) -> list[str]:
    return [_loose(synonym) for synonym in _without_id(name).split(",") if synonym.strip()]


def _synonyms(name: str) -> set[str]:
    return set(_synonym_list(name))


def _own_names(name: str) -> set[str]:
    """Return the name to look for among a model's synonyms. A WordNet id stands for its first word."""
    if _wordnet_ids(name):
        return set(_synonym_list(_with_lemmas(name))[:1])
    return {_loose(name)}


def _spellings(name: str) -> set[str]:
    """Return a name, and what its singular would be if it is an English plural."""
    loose = _loose(name)
    if len(loose) < 4 or loose.endswith("ss"):
        return {loose}
    return {loose, loose.removesuffix("s"), re.sub("(?<=[sxzho])es$", "", loose), re.sub("ies$", "y", loose)}
