"""Can this figure be trusted? Every warning about a model or its figures is made here.

The console, JSON, reports, studies and exports only display them. To add one, write a function with
`@_check(code)`, and list it in docs/reference/warnings.md. A code never changes, as programs rely on it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from toughen.attacks import RANDOM_DRAWS, Attack
from toughen.data import TestImages
from toughen.evaluation.diagnosis import Diagnosis
from toughen.evaluation.mismatch import BetterNormalisation, find_better_order
from toughen.models import ModelInfo, missing_gradients
from toughen.threats import Threat

_LEAST_IMAGES_TO_JUDGE_CHANCE = 20
_LEAST_LEAD_OVER_CHANCE = 0.05
_USELESS_MODEL_CODES = ("constant-model", "near-chance")
_VOIDING_CODES = (*_USELESS_MODEL_CODES, "no-gradient", "tested-on-training-images")
_LEAST_IMAGES_TO_JUDGE_HARDENING = 20  # that are right when clean
_LEAST_HARDENED_SHARE = 0.15  # of those; published models keep a third or more, even on 200 classes
_RUN_CODES = (
    "unfinished-run",
    "training-collapsed",
    "catastrophic-overfitting",
    "too-few-updates",
    "trained-with-bpda",
    "stopped-early",
    "training-failed",
)


class ResultWarning(str):
    """A warning's sentence, with a stable `code`."""

    code: str

    def __new__(cls, message: str, code: str) -> Self:
        warning = super().__new__(cls, message)
        warning.code = code
        return warning

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return str(self), self.code


@dataclass(frozen=True)
class Evidence:
    """All that an evaluation has found out."""

    model: ModelInfo
    test: TestImages
    threat: Threat
    attacks: Sequence[Attack]
    diagnosis: Diagnosis
    predicted: Tensor  # the class of each clean image
    robust_images: int
    source_predicted: Tensor | None = None  # the same for the first images, by the source of a transfer attack
    better_normalisation: BetterNormalisation | None = None
    gradients_misled: bool = False
    unsaved_images: int = 0
    outside_threat: Mapping[str, int] = field(default_factory=dict)  # how many images, by the attack's name

    @property
    def labels(self) -> Tensor:
        return self.test.images.labels.cpu()


type _Check = Callable[[Evidence], str | None]
_CHECKS: dict[str, _Check] = {}


def _check(code: str) -> Callable[[_Check], _Check]:
    """Register a function that returns the warning's sentence, or None if all is well."""

    def register(check: _Check) -> _Check:
        _CHECKS[code] = check
        return check

    return register


def evaluation_warnings(evidence: Evidence) -> list[ResultWarning]:
    """Return every reason why an evaluation's figures may mislead."""
    warnings = run_warnings(evidence.model) + loading_warnings(evidence.model)
    for code, check in _CHECKS.items():
        message = check(evidence)
        if message is not None:
            warnings.append(ResultWarning(message, code))
    return warnings


def run_warnings(model: ModelInfo) -> list[ResultWarning]:
    """Return how the model's training failed or fell short, if it did."""
    warnings = []
    if not model.finished:
        message = "Training has not finished, so this is not the final model; run its train command again."
        warnings.append(ResultWarning(message, "unfinished-run"))
    for line in model.history:
        warning = stored_warning(line)
        if warning is not None:
            warnings.append(warning)
        if "stopped_at" in line:
            message = (
                f"A callback ended training in epoch {line['epoch']}, after {line['stopped_at']:.0%} of the "
                "planned run, so the learning rate did not finish its schedule."
            )
            warnings.append(ResultWarning(message, "stopped-early"))
    return warnings


def loading_warnings(model: ModelInfo) -> list[ResultWarning]:
    """Return what was chosen for the user, or left out, when the model was loaded."""
    return [ResultWarning(message, code) for code, message in model.notes.items()]


def is_run_warning(warning: ResultWarning) -> bool:
    """Return whether a warning is about the model's training, and so can change while its weights do not."""
    return warning.code in _RUN_CODES


def warning_to_store(warning: ResultWarning | None) -> dict[str, str]:
    """Return a warning of training as the plain keys that metrics.jsonl and checkpoints hold."""
    return {} if warning is None else {"warning": str(warning), "warning_code": warning.code}


def stored_warning(stored: Mapping[str, Any]) -> ResultWarning | None:
    """Read back what `warning_to_store` gave. toughen 0.1 stored no code."""
    if not stored.get("warning"):
        return None
    return ResultWarning(stored["warning"], stored.get("warning_code", "training-failed"))


def has_learned(warnings: Sequence[ResultWarning]) -> bool:
    """Return whether the model is better than a constant or random answer, whose robustness is worthless."""
    return not any(warning.code in _USELESS_MODEL_CODES for warning in warnings)


def voids_figures(warning: ResultWarning) -> bool:
    """Return whether a warning means that the figures say nothing of robustness, so that no gate may pass."""
    return warning.code in _VOIDING_CODES


def is_hardened(model: ModelInfo, threat: Threat) -> bool:
    """Return whether the model is from a run that was trained against attacks under this very threat."""
    parts = model.config.get("method", model.exported_method or "natural").split("+")
    return "natural" not in parts and model.threat == threat


def is_constant(predicted: Tensor, labels: Tensor) -> bool:
    """Return whether nearly all images get one class, although their labels differ."""
    favourite = predicted.bincount().argmax()  # Apple's GPU has no `mode`
    other_labels = int((labels != favourite).sum())
    other_answers = int((predicted != favourite).sum())
    return len(labels.unique()) > 1 and other_answers <= other_labels / 20


def _is_near_chance(predicted: Tensor, labels: Tensor) -> bool:
    """Return whether the answers are hardly better than the same answers shuffled. Every class counts equally."""
    classes, positions, counts = labels.unique(return_inverse=True, return_counts=True)
    if len(classes) < 2 or len(labels) < _LEAST_IMAGES_TO_JUDGE_CHANCE:
        return False
    recalls = positions.bincount((predicted == labels).double()) / counts
    shuffled_recall = torch.isin(predicted, classes).double().mean() / len(classes)
    return float(recalls.mean() - shuffled_recall) < _LEAST_LEAD_OVER_CHANCE


# The test images


@_check("tested-on-training-images")
def _tested_on_training_images(evidence: Evidence) -> str | None:
    if not evidence.test.all_seen:
        return None
    if evidence.test.near_copies:
        return (
            "The model was trained on these images or near copies of them, so this figure overstates its accuracy."
        )
    return "The model was trained on these very images, so this figure overstates its accuracy."


@_check("training-images-left-out")
def _training_images_left_out(evidence: Evidence) -> str | None:
    if not evidence.test.left_out:
        return None
    near_copies = evidence.test.near_copies
    detail = f" or, for {near_copies}, on a near copy" if near_copies else ""
    return f"{evidence.test.left_out} images were left out, as the model was trained on them{detail}."


@_check("no-test-split")
def _no_test_split(evidence: Evidence) -> str | None:
    if not evidence.test.taken_whole:
        return None
    return (
        "The data has no test split, so all of it was used. If the model was trained on some of it, this figure is "
        "too high; if not, call the folder or file `test`."
    )


# The model's clean answers


@_check("constant-model")
def _constant_model(evidence: Evidence) -> str | None:
    if not is_constant(evidence.predicted, evidence.labels):
        return None
    return "The model is constant: it gives nearly every image one class, so its accuracy is no sign of robustness."


@_check("near-chance")
def _near_chance(evidence: Evidence) -> str | None:
    if is_constant(evidence.predicted, evidence.labels) or not _is_near_chance(evidence.predicted, evidence.labels):
        return None
    return "Clean accuracy is near chance; check the weights, the class order and the normalisation."


@_check("class-order")
def _class_order(evidence: Evidence) -> str | None:
    class_map = evidence.test.class_map
    if class_map is None or class_map.is_by_name:
        return None
    names = class_map.data_names if class_map.is_by_place else None
    order = find_better_order(evidence.predicted, evidence.labels, evidence.diagnosis.engine.classes, names)
    if order is None:
        return None
    return (
        f"The model seems to have its classes in another order, in which {order.accuracy:.1%} of the clean images "
        f"are right. If so, these figures are wrong; {order.advice()}."
    )


@_check("missing-normalisation")
def _missing_normalisation(evidence: Evidence) -> str | None:
    better = evidence.better_normalisation
    if better is None:
        return None
    order = " with the classes in another order" if better.is_reordered else ""
    return (
        f"With {better.normalisation.name}, clean accuracy on a sample rises from {better.accuracy:.1%} to "
        f"{better.normalised_accuracy:.1%}{order}. If the model expects that, these figures are wrong; add "
        f"{better.normalisation.flags}."
    )


@_check("hardening-failed")
def _hardening_failed(evidence: Evidence) -> str | None:
    right_images = int((evidence.predicted == evidence.labels).sum())
    if not is_hardened(evidence.model, evidence.threat) or right_images < _LEAST_IMAGES_TO_JUDGE_HARDENING:
        return None
    if evidence.robust_images >= _LEAST_HARDENED_SHARE * right_images:
        return None
    return (
        f"The model was trained against {evidence.threat}, but keeps only {evidence.robust_images:,} of its "
        f"{right_images:,} right answers under attack. Train for longer, with more attack steps, or against a "
        "smaller threat."
    )


# What would make attacks fail for the wrong reason


@_check("non-finite-outputs")
def _non_finite_outputs(evidence: Evidence) -> str | None:
    if not evidence.diagnosis.has_non_finite_outputs:
        return None
    return "The model's outputs hold NaN or infinity; an image with NaN counts as misclassified."


@_check("saturating-outputs")
def _saturating_outputs(evidence: Evidence) -> str | None:
    if evidence.diagnosis.returns_probabilities:
        return "The model returns probabilities, which flatten gradients, so the attacks undid that."
    if evidence.diagnosis.can_saturate:
        return "The model's outputs can saturate, which flattens gradients, so the attacks undid that."
    if evidence.diagnosis.has_huge_logits:
        return "The model's logits are huge, which can zero the gradient, so a loss without that flaw was used."
    return None


@_check("random-model")
def _random_model(evidence: Evidence) -> str | None:
    if not evidence.diagnosis.is_random:
        return None
    draws = sorted({attack.eot or RANDOM_DRAWS for attack in evidence.attacks if attack.own is None})
    sentence = "The model is random, so each image's best attempt was judged on one pass."
    if draws:
        sentence += f" toughen's attacks averaged {' or '.join(map(str, draws))} passes (EOT)."
    if any(attack.own for attack in evidence.attacks):
        sentence += " Your own attack must average over passes itself (EOT)."
    return sentence


@_check("batch-dependent")
def _batch_dependent(evidence: Evidence) -> str | None:
    if not evidence.diagnosis.depends_on_batch:
        return None
    return (
        "The model's answer depends on the rest of its batch, so each image was judged as if among the same clean "
        "test images; other batches give other figures."
    )


@_check("no-gradient")
def _no_gradient(evidence: Evidence) -> str | None:
    return gradient_warning(evidence.diagnosis)


def gradient_warning(diagnosis: Diagnosis) -> ResultWarning | None:
    """Return the warning for a model without any usable gradient, which attacks cannot mend."""
    if diagnosis.has_gradient:
        return None
    problem = missing_gradients(diagnosis.engine.module)
    if problem is not None:
        message = (
            f"The graph could not be converted to torch ({problem}), so it has no gradients and only the random "
            "search of Square can break it. The figure may be too high; evaluate the model that was exported."
        )
        return ResultWarning(message, "no-gradient")
    message = (
        "The model's gradients are zero, so only the random search of cascade, autoattack and square can break it, "
        "and the figure may be too high; evaluate the network without what hides them."
    )
    return ResultWarning(message, "no-gradient")


@_check("masked-gradients")
def _masked_gradients(evidence: Evidence) -> str | None:
    if not evidence.diagnosis.has_masked_gradients:
        return None
    return "The model's gradients are zero or masked, as by rounding, so attacks bypassed that step (BPDA)."


@_check("misleading-gradients")
def _misleading_gradients(evidence: Evidence) -> str | None:
    if not evidence.gradients_misled:
        return None
    return "The gradients mislead on some images: a search without them got further, and was run at length."


# The choice of attacks


@_check("weak-attacks")
def _weak_attacks(evidence: Evidence) -> str | None:
    if not evidence.attacks or evidence.robust_images == 0:  # no attack could leave less
        return None
    if any(attack.is_thorough for attack in evidence.attacks):
        return None
    if not evidence.threat.is_norm:
        return "The cascade was not run. It usually leaves less, so this figure may be too high."
    return "Neither cascade nor autoattack was run. They usually leave less, so this figure may be too high."


@_check("outside-threat")
def _outside_threat(evidence: Evidence) -> str | None:
    return outside_threat_warning(evidence.outside_threat)


def outside_threat_warning(counts: Mapping[str, int]) -> ResultWarning | None:
    """Return the warning for own attacks that left the threat. `counts` has how many images, by attack."""
    listed = " and ".join(f"{count:,} of {name}" for name, count in counts.items() if count > 0)
    if not listed:
        return None
    message = (
        f"Images that were outside the threat or held NaN did not count: {listed}. End the attack with "
        "threat.project(x, images)."
    )
    return ResultWarning(message, "outside-threat")


@_check("targeted-attacks")
def _targeted_attacks(evidence: Evidence) -> str | None:
    if not evidence.attacks or not all(attack.target for attack in evidence.attacks):
        return None
    return "Only reaching the target class counted, so this figure overstates robustness to an untargeted attack."


@_check("transfer-attack")
def _transfer_attack(evidence: Evidence) -> str | None:
    if evidence.source_predicted is None:
        return None
    return "The images were crafted on other models, so this figure overstates robustness to a direct attack."


@_check("poor-source")
def _poor_source(evidence: Evidence) -> str | None:
    predicted = evidence.source_predicted
    if predicted is None:
        return None
    labels = evidence.labels[: len(predicted)]
    if not is_constant(predicted, labels) and not _is_near_chance(predicted, labels):
        return None
    return "The source is no better than chance, so its images show little; a factory must load its weights."


@_check("images-not-saved")
def _images_not_saved(evidence: Evidence) -> str | None:
    if not evidence.unsaved_images:
        return None
    return (
        f"{evidence.unsaved_images} adversarial images were not saved, as no 8-bit form inside the ball fooled "
        "the model."
    )


# Training. A run stores these in metrics.jsonl, and `run_warnings` reads them back.


def collapse_warning(draws_unevenly: bool, outcome: str) -> ResultWarning:
    """Return the warning for a model that became constant. `outcome` says which weights the run kept."""
    advice = "lower the learning rate or the radius, or lengthen eps_warmup"
    if draws_unevenly:
        advice = "the classes are far apart in size, so train with --set balance=true, in a new folder"
    message = f"The model collapsed: it gives nearly every image one class. {outcome}; {advice}."
    return ResultWarning(message, "training-collapsed")


def overfitting_warning(under_own_attack: float, under_pgd: float, outcome: str) -> ResultWarning:
    """Return the warning for a model that resists only the attack that it was trained with."""
    message = (
        f"Catastrophic overfitting: the model resists its training attack ({under_own_attack:.0%}) but not PGD "
        f"({under_pgd:.0%}). {outcome}; use nfgsm or more attack steps, or lower the learning rate."
    )
    return ResultWarning(message, "catastrophic-overfitting")


def short_run_warning(updates: int) -> ResultWarning:
    """Return the warning for a time budget that allowed hardly any training."""
    message = (
        f"The time, start-up included, allowed only {updates} updates, so the model may have learned little; give "
        "it more minutes, in a new folder."
    )
    return ResultWarning(message, "too-few-updates")


def bypass_warning() -> ResultWarning:
    """Return the warning for a run whose attacks could not use the model's own gradient."""
    message = (
        "The model's gradients are zero or masked, as by rounding, so the attacks of training bypassed that step "
        "(BPDA)."
    )
    return ResultWarning(message, "trained-with-bpda")


def not_stored_warning(reason: str, rescued_to: Path | None) -> ResultWarning:
    """Return the warning for a run whose folder could not take the final model. It is not stored with the run."""
    if rescued_to is None:
        outcome = "No other place had room either, so save run.model yourself, or run the command again."
    else:
        outcome = f"The finished run is in {rescued_to} instead; move it to a lasting place."
    return ResultWarning(f"{reason} {outcome}", "run-not-stored")
