"""The plain sentence and the next command that `evaluate` ends with."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from toughen.api import Result
from toughen.data import split_named
from toughen.evaluation import has_learned, is_hardened
from toughen.methods import EVERYDAY_PGD
from toughen.models import ModelInfo, ModelPath, StoredRun, parse_model
from toughen.threats import Threat
from toughen.utils.settings import format_number

_VULNERABLE_SHARE = 1 / 3  # of the right answers, which is less than hardened models keep at the usual radii
_SIZING = ("--image-size", "--crop-pct", "--crop-mode", "--interpolation")
_MODEL = ("--weights", "--mean", "--std", "--classes", *_SIZING)
_TABLE = ("--image-column", "--label-column", "--image-folder")
_TEST = ("--data", *_TABLE, "--model", "--checkpoint", "--norm", "--eps", "--limit", "--device", *_MODEL)


def plain_sentence(result: Result) -> str:
    """Return the result in words that need no knowledge of attacks."""
    if not has_learned(result.warnings):
        return "The model does not tell these classes apart, so its figures are no sign of robustness."
    subject = "The model"
    clean = result.clean_accuracy
    robust = result.robust_accuracy
    if result.has_uneven_classes:
        subject = "With each class counted equally, the model"
        clean = result.balanced_clean_accuracy
        robust = result.balanced_robust_accuracy
    attacked = f"{robust:.1%} when an attacker may {result.threat.describe()}"
    if "hardening-failed" in result.warning_codes:
        return f"{subject} is right on {clean:.1%} of the images, but only on {attacked}, so its hardening failed."
    return f"{subject} is right on {clean:.1%} of the images, and on {attacked}."


@dataclass(frozen=True)
class Advisor:
    """Chooses the command that follows an evaluation.

    Attributes:
        subject: The model, as the command line named it.
        options: What was given beside it, by flag.
    """

    subject: str
    options: Mapping[str, Any]

    def next_step(self, result: Result) -> str:
        """Return what to do next, and the command for it."""
        spec = parse_model(self.subject)
        info = ModelInfo.of_run(spec.folder) if isinstance(spec, StoredRun) else ModelInfo()
        codes = result.warning_codes
        if "tested-on-training-images" in codes:
            return f"Test it on images that it has not seen: {self._command('evaluate', data='NEW_IMAGES')}"
        if {"class-order", "missing-normalisation", "unfinished-run"} & set(codes):
            return f"Do what the warning says, and test it again: {self._command('evaluate')}"
        if info.config and (not has_learned(result.warnings) or "hardening-failed" in codes):
            return self._train_again(info, result)
        if not has_learned(result.warnings):
            words = ["predict", self.subject, "IMAGES", *self._flags(("--model", *_MODEL))]
            return f"Check its weights and its preprocessing, and see what it answers: {_joined(words)}"
        if _needs_hardening(info, result):
            return self._harden(info, result.threat, is_trainable=not isinstance(spec, ModelPath))
        if "weak-attacks" in codes or "targeted-attacks" in codes or "transfer-attack" in codes:
            return f"Confirm it with the full attack: {self._command('evaluate')}"
        return f"See the attacked images and the weakest classes: {self._command('report')}"

    def _harden(self, info: ModelInfo, threat: Threat, is_trainable: bool) -> str:
        if is_trainable:
            model = ["--model", self.options.get("--model", self.subject), *self._flags(_MODEL)]
            if "--model" in self.options:  # a run of the user's own module
                model += ["--weights", self.subject]
            return f"Harden it: {self._train_command(info, model, threat)}"
        return (
            f"Harden the model that it was exported from: {self._train_command(info, ['--model', 'MODEL'], threat)}"
        )

    def _train_again(self, info: ModelInfo, result: Result) -> str:
        """Return the advice for a run that has learned nothing, or no robustness."""
        config = {"model": self.options.get("--model"), **info.config}
        model = []
        for key in ("model", "weights", "image_size"):
            if config.get(key) is not None:
                model += [f"--{key.replace('_', '-')}", config[key]]
        threat = info.threat or result.threat
        if result.has_uneven_classes and not config.get("balance"):
            return f"Train it again, with the classes balanced: {self._train_command(info, model, threat)}"
        command = self._train_command(info, model, threat.scaled(0.5))
        return f"Train it again, for the default length and against half the threat: {command}"

    def _train_command(self, info: ModelInfo, model: list[Any], threat: Threat) -> str:
        data = info.config.get("data") or self.options.get("--data")
        if data is None or split_named(Path(data).name) in ("val", "test"):
            data = "TRAINING_IMAGES"
        names = (Path("runs", "hardened" if number == 1 else f"hardened-{number}") for number in count(1))
        out = next(name for name in names if not name.exists())
        size = ["--norm", threat.norm, "--eps", format_number(threat.eps)]
        return _joined(["train", *model, "--data", data, *self._flags(_TABLE), *size, "--out", out.as_posix()])

    def _command(self, name: str, data: str | None = None) -> str:
        """Return a command for the same model, images and threat."""
        advisor = self if data is None else Advisor(self.subject, {**self.options, "--data": data})
        return _joined([name, self.subject, *advisor._flags(_TEST)])

    def _flags(self, wanted: tuple[str, ...]) -> list[Any]:
        return [word for flag in wanted if flag in self.options for word in (flag, self.options[flag])]


def _needs_hardening(info: ModelInfo, result: Result) -> bool:
    threat = result.threat
    can_be_trained_against = threat.is_norm or threat.norm in EVERYDAY_PGD
    if is_hardened(info, threat) or not can_be_trained_against:
        return False
    return result.robust_accuracy < _VULNERABLE_SHARE * result.clean_accuracy


def _joined(words: list[Any]) -> str:
    return shlex.join(["toughen", *map(str, words)])
