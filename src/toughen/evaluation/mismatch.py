"""Find out whether a model is fed or read wrongly: its classes in another order, or its normalisation left out."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from toughen.data import ImageSet
from toughen.engine import Engine
from toughen.evaluation.preprocessing import Preprocessing
from toughen.utils.random import all_seeded, generator

_MOST_CHANCE = 0.001  # that a gain is luck
_LEAST_UNOPPOSED_IMAGES = 7  # are enough if none becomes wrong, so that small sets get advice too
_LEAST_GAIN = 0.05
_LEAST_REORDERED_RECALL = 0.4
_MOST_CONFUSION_CELLS = 25_000_000
_SCREENED_IMAGES = 48
_CONFIRMING_IMAGES = 256
_IMAGES_AT_ONCE = 64
_MOST_NAMES_IN_A_FLAG = 200
_MOVES_IN_MESSAGE = 5
_GOOD_ACCURACY = 0.95  # leaves no room for a jump


class Normalisation(NamedTuple):
    """A mean and a deviation that many models are trained with."""

    name: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def flags(self) -> str:
        """The options that choose it."""
        return f"--mean {','.join(map(str, self.mean))} --std {','.join(map(str, self.std))}"


_USUAL_NORMALISATIONS = (
    Normalisation("ImageNet's normalisation", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    Normalisation("CIFAR-10's normalisation", (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)),
    Normalisation("MNIST's normalisation", (0.1307,), (0.3081,)),
    Normalisation("pixels from -1 to 1", (0.5,), (0.5,)),
    Normalisation("pixels from 0 to 255", (0.0,), (0.00392157,)),
)
_NO_NORMALISATION = Normalisation("pixels from 0 to 1", (0.0,), (1.0,))


class BetterNormalisation(NamedTuple):
    """The accuracy on a sample of the test images, as the model was given and behind a normalisation."""

    normalisation: Normalisation
    accuracy: float
    normalised_accuracy: float
    is_reordered: bool  # the second figure also needs another order of the classes


class _Reading(NamedTuple):
    """Which images are right, and whether that is in another order of the classes."""

    is_right: Tensor
    is_reordered: bool

    @property
    def accuracy(self) -> float:
        return _share(self.is_right)


class BetterOrder(NamedTuple):
    """The class that each output seems to stand for, and the accuracy if that is so."""

    names: list[str]
    moved: list[int]  # the outputs whose class is in the data, and is not the one that was assumed
    accuracy: float

    def advice(self) -> str:
        """Return how to give this order."""
        if self.names == [str(output + 1) for output in range(len(self.names))]:
            return f"add --classes 1..{len(self.names)}"
        if len(self.names) <= _MOST_NAMES_IN_A_FLAG and not any("," in name for name in self.names):
            return f"add --classes {shlex.quote(','.join(self.names))}"
        moves = [f"{self.names[output]} is output {output}" for output in self.moved[:_MOVES_IN_MESSAGE]]
        return f"it looks as if {', '.join(moves)}, so name each output with --classes FILE"


def find_better_order(
    predicted: Tensor, labels: Tensor, outputs: int, names: Sequence[str] | None
) -> BetterOrder | None:
    """Return the order of the classes that the confusions show, if it is clearly not the one that was assumed.

    Args:
        predicted: The output of each clean image.
        labels: The output that each was assumed to have.
        outputs: How many the model has.
        names: The class of each label, or None if the data's classes are these numbers, which may count from 1.
    """
    order = _better_labels(predicted, labels, outputs, are_numbers=names is None)
    if order is None:
        return None
    is_moved = (order != torch.arange(outputs)) & torch.isin(order, labels)
    return BetterOrder(
        names=[str(label) if names is None else names[label] for label in order.tolist()],
        moved=is_moved.nonzero()[:, 0].tolist(),
        accuracy=_share(order[predicted] == labels),
    )


def _better_labels(predicted: Tensor, labels: Tensor, outputs: int, are_numbers: bool) -> Tensor | None:
    """Return the label that each output seems to stand for, unless that is its own."""
    is_right = predicted == labels
    if are_numbers and labels.min() > 0 and _is_better_reading(predicted + 1, predicted, labels):
        return torch.arange(1, outputs + 1)
    if _share(is_right) > 1 - _LEAST_GAIN or len(labels.unique()) * outputs > _MOST_CONFUSION_CELLS:
        return None

    # Some order always fits the images that it was chosen on, so each half is read in the other half's order.
    by_class = labels.argsort(stable=True)
    halves = (by_class[::2], by_class[1::2])
    reread = predicted.clone()
    for fitted, tested in (halves, halves[::-1]):
        reread[tested] = _best_order(predicted[fitted], labels[fitted], outputs)[predicted[tested]]
    if not _is_better_reading(reread, predicted, labels):
        return None
    return _best_order(predicted, labels, outputs)


def find_better_normalisation(
    engine: Engine, images: ImageSet, used: Preprocessing, knows_order: bool
) -> BetterNormalisation | None:
    """Return a usual normalisation that makes the model clearly more accurate than the `used` one, if any does.

    Unless the model `knows_order` of its classes, each is read in its best one, as either mistake hides the other.
    """

    def read(sample: ImageSet, normalisation: Normalisation | None) -> _Reading:
        predicted = _predicted(engine, sample, normalisation, used)
        labels = sample.labels.cpu()
        order = None if knows_order else _better_labels(predicted, labels, engine.classes, are_numbers=True)
        if order is None:
            return _Reading(predicted == labels, is_reordered=False)
        return _Reading(order[predicted] == labels, is_reordered=True)

    shuffled = torch.randperm(len(images), generator=generator("cpu", "normalisation"))
    screened = images[shuffled[:_SCREENED_IMAGES]]
    accuracy = read(screened, None).accuracy
    if accuracy >= _GOOD_ACCURACY:
        return None
    fitting = [usual for usual in _USUAL_NORMALISATIONS if _fits(usual, channels=images.shape[0])]
    if used.mean is not None:
        fitting.insert(0, _NO_NORMALISATION)
    try:
        accuracies = {usual: read(screened, usual).accuracy for usual in fitting}
    except Exception:  # a model that refuses values outside [0, 1] expects no normalisation
        return None
    if max(accuracies.values()) < accuracy + _LEAST_GAIN:
        return None

    sample = images[shuffled[:_CONFIRMING_IMAGES]]
    before = read(sample, None)
    readings = {usual: read(sample, usual) for usual in fitting if accuracies[usual] > accuracy}
    best = max(readings, key=lambda usual: readings[usual].accuracy)
    after = readings[best]
    labels = sample.labels.cpu()
    # A model that has learned nothing may just come to favour the commonest class.
    helps_classes = _mean_recall(after.is_right, labels) >= _mean_recall(before.is_right, labels) + _LEAST_GAIN
    if not (helps_classes and _is_clear_gain(before.is_right, after.is_right)):
        return None
    return BetterNormalisation(best, before.accuracy, after.accuracy, after.is_reordered)


def _fits(normalisation: Normalisation, channels: int) -> bool:
    is_for_grey = normalisation.name.startswith("MNIST")
    return channels == 1 if is_for_grey else len(normalisation.mean) in (1, channels)


def _predicted(
    engine: Engine, images: ImageSet, normalisation: Normalisation | None, used: Preprocessing
) -> Tensor:
    """Return the model's output for each image, with a normalisation in place of the `used` one."""
    answers = []
    for start in range(0, len(images), _IMAGES_AT_ONCE):
        x = images[start : start + _IMAGES_AT_ONCE].to(engine.device).pixels()
        if normalisation is not None:
            x = (x - _per_channel(normalisation.mean, x)) / _per_channel(normalisation.std, x)
            if used.mean is not None and used.std is not None:  # which the module applies next
                x = x * _per_channel(used.std, x) + _per_channel(used.mean, x)
        with all_seeded(x.device, "normalisation", start):
            answers.append(engine.scores(x).argmax(1).cpu())
    return torch.cat(answers)


def _per_channel(values: Sequence[float], like: Tensor) -> Tensor:
    return like.new_tensor(values).view(-1, 1, 1)


def _best_order(predicted: Tensor, labels: Tensor, outputs: int) -> Tensor:
    """Return the label for each output that makes the most answers right. An output keeps its own on a tie."""
    from scipy.optimize import linear_sum_assignment  # takes a moment to import

    classes, rows = labels.unique(return_inverse=True)
    confusions = (rows * outputs + predicted).bincount(minlength=len(classes) * outputs).view(-1, outputs).double()
    confusions[torch.arange(len(classes)), classes] += 0.5 / len(classes)
    _, assigned = linear_sum_assignment(confusions.numpy(), maximize=True)

    order = torch.arange(outputs)
    assigned = torch.from_numpy(assigned)
    order[classes[~torch.isin(classes, assigned)]] = assigned[~torch.isin(assigned, classes)]
    order[assigned] = classes
    return order


def _is_better_reading(reread: Tensor, predicted: Tensor, labels: Tensor) -> bool:
    """Return whether reading the answers as `reread` makes a good model of one that was clearly worse."""
    before = predicted == labels
    after = reread == labels
    recall = _mean_recall(after, labels)
    is_good = recall >= max(_LEAST_REORDERED_RECALL, 1 / len(labels.unique()) + 2 * _LEAST_GAIN)
    return is_good and recall >= _mean_recall(before, labels) + _LEAST_GAIN and _is_clear_gain(before, after)


def _is_clear_gain(before: Tensor, after: Tensor) -> bool:
    """Return whether more images became right than wrong, beyond luck (a one-sided sign test)."""
    gained = int((after & ~before).sum())
    lost = int((before & ~after).sum())
    if lost == 0:
        return gained >= _LEAST_UNOPPOSED_IMAGES
    if gained <= lost:
        return False
    from scipy.special import bdtr

    return bool(bdtr(lost, gained + lost, 0.5) < _MOST_CHANCE)


def _mean_recall(is_right: Tensor, labels: Tensor) -> float:
    _, rows, counts = labels.unique(return_inverse=True, return_counts=True)
    return float((rows.bincount(is_right.double()) / counts).mean())


def _share(verdicts: Tensor) -> float:
    return float(verdicts.double().mean())
