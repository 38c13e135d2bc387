"""Give each class of the data its output of the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from toughen.data.class_names import (
    IMAGENET_CLASSES,
    fitting_outputs,
    imagenet_classes,
    is_imagenet,
    is_number,
    needs_timm,
)
from toughen.data.imageset import ImageSet, class_key
from toughen.utils.errors import ToughenError

_CLASSES_IN_MESSAGE = 5
_LEAST_SHARE_IN_PLACE = 0.98  # of ImageNet's classes, of which a few share a name


@dataclass(frozen=True)
class ClassMap:
    """Which output each class of the data is.

    Attributes:
        outputs: By the data's label. It is empty if each label is its output already.
        model_names: The name of each output, if the model or the data gives them.
        data_names: The name of each of the data's labels, if it has any.
        is_by_name: Whether the model's names gave the order. Otherwise it is only assumed.
    """

    outputs: Mapping[int, int]
    model_names: tuple[str, ...] | None
    data_names: tuple[str, ...] | None = None
    is_by_name: bool = False

    @classmethod
    def unchanged(cls, images: ImageSet) -> ClassMap:
        """Return the map under which the model's outputs are the data's classes, in their order."""
        return cls({}, images.class_names, images.class_names)

    @property
    def is_by_place(self) -> bool:
        """Whether named classes were given the outputs in their own order."""
        return self.data_names is not None and not self.outputs

    def applied_to(self, images: ImageSet) -> ImageSet:
        """Return the images with the model's outputs as their labels, and with its names."""
        labels = images.labels
        if self.outputs:
            outputs = [self.outputs.get(label, -1) for label in range(max(self.outputs) + 1)]
            labels = torch.tensor(outputs, device=labels.device)[labels]
        return replace(images, labels=labels, class_names=self.model_names)

    def in_datas_words(self) -> ClassMap:
        """Return the map with the outputs that the data has named as it names them: ant, not "ant, emmet"."""
        if self.model_names is None:
            return self
        names = list(self.model_names)
        for data_name, output in self._reworded():
            names[output] = data_name
        return replace(self, model_names=tuple(names))

    def describe(self) -> str | None:
        """Return a sentence on the outputs that the classes got, unless the model has just the data's classes."""
        if not self.is_by_name or self.model_names is None or self.data_names is None:
            return None
        is_same = len(self.model_names) == len(self.data_names) and not self._reworded()
        if is_same and all(label == output for label, output in self.outputs.items()):
            return None
        phrases = []
        for label, output in self.outputs.items():
            name = self.data_names[label]
            model_name = self.model_names[output]
            phrases.append(f"{name} is {output}" + ("" if name == model_name else f" ({model_name})"))
        if len(phrases) > _CLASSES_IN_MESSAGE:
            phrases[_CLASSES_IN_MESSAGE:] = [f"and {len(phrases) - _CLASSES_IN_MESSAGE:,} more"]
        return f"Of the model's {len(self.model_names):,} outputs, {', '.join(phrases)}."

    def _reworded(self) -> list[tuple[str, int]]:
        if self.model_names is None or self.data_names is None:
            return []
        pairs = [(self.data_names[label], output) for label, output in self.outputs.items()]
        return [(name, output) for name, output in pairs if class_key(name) != class_key(self.model_names[output])]


def match_classes(
    image_sets: Sequence[ImageSet],
    outputs: int,
    model_names: tuple[str, ...] | None,
    dataset_names: tuple[str, ...] | None = None,
    are_chosen: bool = False,
) -> ClassMap:
    """Return each class's output: by its name, by its number, or else by its place. Otherwise raise.

    Args:
        image_sets: The splits of the data.
        outputs: How many the model has.
        model_names: The names of those, if they are known.
        dataset_names: What a `Dataset` calls its labels. Those that the model knows decide the order.
        are_chosen: Whether the user gave the `model_names`.
    """
    images = image_sets[0]
    model_names = names_of_outputs(model_names, outputs, are_chosen)
    names = images.class_names
    if names is None:
        return _match_unnamed(image_sets, outputs, model_names, dataset_names, are_chosen)

    present = _present(image_sets, names)
    if model_names is not None:
        by_name = match_by_name(image_sets, model_names)
        if by_name is not None:
            return by_name
        if any(map(is_number, model_names)) or not _are_outputs(present, outputs):
            raise _unmatched_error(present, model_names)
    if _are_outputs(present, outputs):
        return ClassMap({label: int(name) for label, name in present.items()}, model_names, names)
    if len(names) == outputs:
        return ClassMap.unchanged(images)
    by_imagenet = _match_imagenet(image_sets, outputs, names)
    if by_imagenet is not None:
        return by_imagenet
    usual = imagenet_classes() if outputs == IMAGENET_CLASSES else None
    if usual is not None and any(fitting_outputs(list(present.values()), usual)):
        raise _unmatched_error(present, usual, whose="ImageNet's")
    raise _unnamed_outputs_error(names, outputs)


def names_of_outputs(names: tuple[str, ...] | None, outputs: int, are_chosen: bool) -> tuple[str, ...] | None:
    """Return the names if there is one for each output. The user's must fit; others may be of an earlier head."""
    if names is None or len(names) == outputs:
        return names
    if are_chosen:
        raise ToughenError(
            f"The model has {outputs:,} outputs, but --classes names {len(names):,} ({_listed(names)}); "
            "name each, in order."
        )
    return None


def match_by_name(
    image_sets: Sequence[ImageSet], model_names: tuple[str, ...], names: tuple[str, ...] | None = None
) -> ClassMap | None:
    """Return each class's output if the model has one of that name for all. `names` are for unnamed labels."""
    names = image_sets[0].class_names or names
    if names is None or any(int(images.labels.max()) >= len(names) for images in image_sets):
        return None
    present = _present(image_sets, names)
    if names == model_names or _is_all_of_imagenet(names, model_names):
        return ClassMap({label: label for label in present}, model_names, names, is_by_name=True)
    fitting = fitting_outputs(list(present.values()), model_names)
    if any(len(found) != 1 for found in fitting) or _sharing_an_output(present, fitting):
        return None
    outputs = {label: found[0] for label, found in zip(present, fitting, strict=True)}
    return ClassMap(outputs, model_names, names, is_by_name=True)


def least_outputs(images: ImageSet) -> int:
    """Return how many outputs a model without names needs for these images, whose classes may be its numbers."""
    names = images.class_names
    if names is not None and all(map(is_number, names)):
        return max(map(int, names)) + 1
    return images.classes


def match_extra(extra: ImageSet, class_names: tuple[str, ...] | None) -> ClassMap:
    """Return the labels that extra images have among the training set's classes, which may be just numbers."""
    if extra.class_names is None:
        return ClassMap.unchanged(extra)
    present = _present([extra], extra.class_names)
    if class_names is None:
        if not all(map(is_number, extra.class_names)):
            return ClassMap.unchanged(extra)
        return ClassMap({label: int(name) for label, name in present.items()}, None)
    by_name = match_by_name([extra], class_names)
    if by_name is None:
        fitting = fitting_outputs(list(present.values()), class_names)
        name, _ = max(zip(present.values(), fitting, strict=True), key=lambda pair: len(pair[1]) != 1)
        raise ToughenError(
            f"The extra data has the class {name!r}, which is not one of the training classes; rename or remove it."
        )
    return by_name


def _match_unnamed(
    image_sets: Sequence[ImageSet],
    outputs: int,
    model_names: tuple[str, ...] | None,
    dataset_names: tuple[str, ...] | None,
    are_chosen: bool,
) -> ClassMap:
    """Match labels that are just numbers. They are outputs, unless the model's names are those numbers."""
    if dataset_names is not None:
        if model_names is not None:
            by_name = match_by_name(image_sets, model_names, dataset_names)
            if by_name is None:
                _require_in_place(_labels(image_sets), dataset_names, model_names)
        else:
            by_name = _match_imagenet(image_sets, outputs, dataset_names)
        if by_name is not None:
            return by_name

    labels = _labels(image_sets)
    if model_names is not None and all(map(is_number, model_names)):
        output_by_label = {int(name): output for output, name in enumerate(model_names)}
        mean_names = are_chosen or labels[-1] >= outputs or output_by_label.keys() == set(range(outputs))
        if mean_names and output_by_label.keys() >= set(labels):
            return ClassMap({label: output_by_label[label] for label in labels}, model_names, is_by_name=True)
        if are_chosen:
            raise _unmatched_error({label: str(label) for label in labels}, model_names)
    if labels[0] > 0 and labels[-1] == outputs:
        raise ToughenError(
            f"The label {outputs} is out of range for a model with {outputs} outputs; if the labels count from 1, "
            f"add --classes 1..{outputs}."
        )
    for images in image_sets:
        images.require_labels_below(outputs)
    return ClassMap({}, model_names if are_chosen else None)


def _require_in_place(labels: Sequence[int], dataset_names: Sequence[str], model_names: Sequence[str]) -> None:
    """Refuse a `Dataset` with some unknown classes, if the known ones show that its labels are not outputs."""
    if labels[-1] >= len(dataset_names):  # then its list is not of these labels
        return
    present = {label: dataset_names[label] for label in labels}
    fitting = fitting_outputs(list(present.values()), model_names)
    if any(found and label not in found for label, found in zip(labels, fitting, strict=True)):
        raise _unmatched_error(present, model_names)


def _match_imagenet(image_sets: Sequence[ImageSet], outputs: int, names: tuple[str, ...]) -> ClassMap | None:
    """Match some of ImageNet's classes to a model without names that has as many outputs as that."""
    usual = imagenet_classes() if outputs == IMAGENET_CLASSES != len(names) else None
    return None if usual is None else match_by_name(image_sets, usual, names)


def _is_all_of_imagenet(names: Sequence[str], model_names: Sequence[str]) -> bool:
    """Return whether both list ImageNet's classes in one order, so that even its two cranes are told apart."""
    if not len(names) == len(model_names) == IMAGENET_CLASSES or not is_imagenet(model_names):
        return False
    fitting = fitting_outputs(names, model_names)
    in_place = sum(label in found for label, found in enumerate(fitting))
    is_any_moved = any(
        len(found) == 1 and fitting[found[0]] == [label] != found for label, found in enumerate(fitting)
    )
    return in_place >= _LEAST_SHARE_IN_PLACE * IMAGENET_CLASSES and not is_any_moved


def _labels(image_sets: Sequence[ImageSet]) -> list[int]:
    labels: list[int] = torch.cat([images.labels.cpu() for images in image_sets]).unique().tolist()
    return labels


def _present(image_sets: Sequence[ImageSet], names: Sequence[str]) -> dict[int, str]:
    """Return the name of each label that has images. No other needs an output."""
    return {label: names[label] for label in _labels(image_sets)}


def _are_outputs(present: Mapping[int, str], outputs: int) -> bool:
    return all(is_number(name) and int(name) < outputs for name in present.values())


def _sharing_an_output(present: Mapping[int, str], fitting: Sequence[Sequence[int]]) -> tuple[str, str] | None:
    name_by_output: dict[int, str] = {}
    for name, found in zip(present.values(), fitting, strict=True):
        first = name_by_output.setdefault(found[0], name)
        if class_key(first) != class_key(name):
            return first, name
    return None


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(name.partition(",")[0] for name in names[:_CLASSES_IN_MESSAGE])
    return shown + (", ..." if len(names) > _CLASSES_IN_MESSAGE else "")


def _unmatched_error(
    present: Mapping[int, str], model_names: Sequence[str], whose: str = "the model's"
) -> ToughenError:
    fitting = fitting_outputs(list(present.values()), model_names)
    for name, found in zip(present.values(), fitting, strict=True):
        if needs_timm(name) and not found:
            return _no_timm_error(name)
        if not found:
            return ToughenError(
                f"The data has the class {name!r}, which is not one of {whose} {len(model_names):,} classes "
                f"({_listed(model_names)}); rename or remove it, or name the model's outputs with --classes."
            )
        if len(found) > 1:
            candidates = " or ".join(f"{output} ({model_names[output]})" for output in found[:_CLASSES_IN_MESSAGE])
            return ToughenError(
                f"The class {name!r} may be the model's output {candidates}; give it a longer name of that output "
                "or its WordNet id, or name the model's outputs with --classes."
            )
    first, second = _sharing_an_output(present, fitting) or ("", "")
    return ToughenError(f"The classes {first!r} and {second!r} are one output of the model; merge them.")


def _unnamed_outputs_error(names: Sequence[str], outputs: int) -> ToughenError:
    if outputs == IMAGENET_CLASSES and needs_timm(names[0]):
        return _no_timm_error(names[0])
    fix = "name its outputs in order with --classes"
    if len(names) > outputs:
        fix = "its head needs one output for each class"
    if all(map(is_number, names)) and min(map(int, names)) > 0 and max(map(int, names)) == outputs:
        fix = f"if the labels count from 1, add --classes 1..{outputs}"
    return ToughenError(
        f"The model has {outputs} outputs but the data has {len(names)} classes ({_listed(names)}); {fix}."
    )


def _no_timm_error(name: str) -> ToughenError:
    return ToughenError(
        f"The class {name} is a WordNet id, which timm looks up; install it with `pip install timm`."
    )
