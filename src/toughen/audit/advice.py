"""What to do after a result, with the commands for it. `evaluate` and the report both end with this."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from toughen.audit.verdict import MISLOADED_CODES, PARTIAL_ATTACK_CODES, Verdict, is_vulnerable
from toughen.data import split_named
from toughen.evaluation import Result, has_learned, is_hardened, wilson_interval
from toughen.methods import EVERYDAY_PGD
from toughen.models import ModelInfo, ModelPath, StoredRun, parse_model
from toughen.threats import Threat
from toughen.utils.settings import format_number

_UNNAMED = "MODEL"  # stands for a module that was passed in Python
_WEAK_SHARE = 0.5  # of the right answers
_MOST_EVERYDAY_STEPS = 2
_SIZING = ("--image-size", "--crop-pct", "--crop-mode", "--interpolation")
_MODEL = ("--weights", "--mean", "--std", "--classes", *_SIZING)
_TABLE = ("--image-column", "--label-column", "--image-folder")
_SAME_IMAGES = ("--data", *_TABLE, "--model", "--checkpoint", "--limit", "--device", *_MODEL)
_TEST = (*_SAME_IMAGES, "--norm", "--eps")


class Step(NamedTuple):
    """What to do, as a sentence without its full stop, and the command for it."""

    advice: str
    command: str

    def __str__(self) -> str:
        return f"{self.advice}: {self.command}"


@dataclass(frozen=True)
class Advisor:
    """Chooses the commands that follow a result.

    Attributes:
        subject: The model, as the command line named it.
        options: What was given beside it, by flag.
    """

    subject: str = _UNNAMED
    options: Mapping[str, Any] = field(default_factory=dict)

    def next_step(self, result: Result) -> Step:
        """Return what to do after an evaluation."""
        return self._remedy(result) or Step(
            "See the attacked images and the weakest classes", self._command("report")
        )

    def steps_after_report(self, result: Result, everyday: Mapping[Threat, float]) -> list[Step]:
        """Return all that is worth doing, most urgent first.

        Args:
            result: The model's score.
            everyday: The share of its right answers that withstands each everyday threat.
        """
        remedy = self._remedy(result)
        verdict = Verdict.of(result)
        if remedy is None and verdict is Verdict.VULNERABLE:
            remedy = self._train_again(result) if self._is_hardened(result) else self._everyday_step(result.threat)
        steps = [] if remedy is None else [remedy]
        if not verdict.has_figures:
            return steps or [Step("Do what the warning says, and test it again", self._command("evaluate"))]
        if verdict is not Verdict.VULNERABLE:
            steps += self._class_steps(result)
        weak = [
            threat
            for threat, share in everyday.items()
            if share < _WEAK_SHARE and threat.norm != result.threat.norm
        ]
        later = [
            self._everyday_step(threat) for threat in sorted(weak, key=everyday.__getitem__)[:_MOST_EVERYDAY_STEPS]
        ]
        if verdict in (Verdict.PARTLY_RESISTANT, Verdict.RESISTANT):
            evaluate = self._command("evaluate")
            commands = f"{evaluate} --json > baseline.json\n{evaluate} --baseline baseline.json"
            steps.append(Step("Save these figures, and let your build fail if a later model is worse", commands))
        return steps + later

    @cached_property
    def _spec(self) -> object:
        return None if self.subject == _UNNAMED else parse_model(self.subject)

    @cached_property
    def _info(self) -> ModelInfo:
        return ModelInfo.of_run(self._spec.folder) if isinstance(self._spec, StoredRun) else ModelInfo()

    def _is_hardened(self, result: Result) -> bool:
        return is_hardened(self._info, result.threat)

    def _remedy(self, result: Result) -> Step | None:
        """Return the step for the first thing that is wrong with the test or the model, if anything is."""
        codes = set(result.warning_codes)
        if "tested-on-training-images" in codes:
            return Step("Test it on images that it has not seen", self._command("evaluate", data="NEW_IMAGES"))
        if codes & {*MISLOADED_CODES, "unfinished-run"}:
            return Step("Do what the warning says, and test it again", self._command("evaluate"))
        if self._info.config and (not has_learned(result.warnings) or "hardening-failed" in codes):
            return self._train_again(result)
        if not has_learned(result.warnings):
            words = ["predict", self.subject, "IMAGES", *self._flags(("--model", *_MODEL))]
            return Step("Check its weights and its preprocessing, and see what it answers", _joined(words))
        if is_vulnerable(result) and _can_be_trained_against(result.threat) and not self._is_hardened(result):
            return self._harden(result.threat)
        if "no-gradient" in codes:
            words = ["evaluate", _UNNAMED, *self._flags(("--data", *_TABLE, "--norm", "--eps"))]
            return Step("Test the network itself, without what hides its gradients", _joined(words))
        if codes & PARTIAL_ATTACK_CODES:
            return Step("Confirm it with the full attack", self._command("evaluate"))
        return None

    def _class_steps(self, result: Result) -> list[Step]:
        """Return a step for the weakest class, if it is clearly far below the others."""
        name = result.weakest_classes[0]
        weakest = result.per_class[name]
        _, at_best = wilson_interval(weakest.robust_accuracy, weakest.n)
        if at_best >= result.balanced_robust_accuracy:
            return []
        advice = f"Check the labels of “{name}”, its weakest class, and add training images of it"
        return [Step(advice, f"{self._command('evaluate')} --per-image rows.csv")]

    def _everyday_step(self, threat: Threat) -> Step:
        condition = f"If someone can {threat.describe()}"
        if _can_be_trained_against(threat):
            advice, command = self._harden(threat)
            return Step(f"{condition}, {advice.lower()} against that instead", command)
        sweep = ["sweep", self.subject, *self._flags(_SAME_IMAGES), "--threats", f"{threat.norm}:{threat.eps:g}"]
        return Step(f"{condition}, add such images to the training data, and measure that again", _joined(sweep))

    def _harden(self, threat: Threat) -> Step:
        if isinstance(self._spec, ModelPath):
            return Step(
                "Harden the model that it was exported from", self._train_command(["--model", "MODEL"], threat)
            )
        model = ["--model", self.options.get("--model", self.subject), *self._flags(_MODEL)]
        if "--model" in self.options:  # a run of the user's own module
            model += ["--weights", self.subject]
        return Step("Harden it", self._train_command(model, threat))

    def _train_again(self, result: Result) -> Step:
        """Return the advice for a run that has learned nothing, or no robustness."""
        config = {"model": self.options.get("--model"), **self._info.config}
        model = []
        for flag in ("--model", "--weights", "--mean", "--std", *_SIZING):
            value = config.get(flag.removeprefix("--").replace("-", "_"))
            if value is not None:
                model += [flag, ",".join(map(str, value)) if isinstance(value, list) else value]
        threat = self._info.threat or result.threat
        if result.has_uneven_classes and not config.get("balance"):
            command = self._train_command([*model, "--set", "balance=true"], threat)
            return Step("Train it again, with the classes balanced", command)
        command = self._train_command(model, threat.scaled(0.5))
        return Step("Train it again, for the default length and against half the threat", command)

    def _train_command(self, model: list[Any], threat: Threat) -> str:
        data = self._info.config.get("data") or self.options.get("--data")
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


def _can_be_trained_against(threat: Threat) -> bool:
    return threat.is_norm or threat.norm in EVERYDAY_PGD


def _joined(words: list[Any]) -> str:
    return shlex.join(["toughen", *map(str, words)])
