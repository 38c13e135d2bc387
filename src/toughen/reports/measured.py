"""A model with its measurements. Each is made once, and kept until something that it depends on changes."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from toughen.analysis import ANALYSES, Analysis
from toughen.attacks import Attack
from toughen.config import resolve_threat
from toughen.data import ImageSet, source_name
from toughen.evaluation import (
    EvaluationOptions,
    Evaluator,
    Result,
    ResultWarning,
    attack_code_digest,
    is_hardened,
    is_run_warning,
    run_warnings,
)
from toughen.models import ModelInfo, digest
from toughen.reports.measurement import SCORE, Measurement, MeasurementResult, TestProtocol
from toughen.reports.migration import migrate_score
from toughen.reports.outcomes import Outcomes
from toughen.runs import MEASUREMENTS_FOLDER, read_kept, write_kept
from toughen.threats import Threat

if TYPE_CHECKING:
    from toughen.reports.measured_run import MeasuredRun

_OTHER_ATTACK_CODE = "were measured by another version of toughen's attacks, so they may have changed"
_UNCHECKED = "could not be checked against the model, whose weights or code are not at hand"


class _Kept(NamedTuple):
    result: MeasurementResult
    images: str  # the fingerprint of the test images
    task: str  # the same for models that had the same pictures and labels, whatever their preprocessing
    verdicts: str | None  # of a score: "1" for each image that is right, else "0"; toughen 0.1 kept none
    outcomes: Outcomes | None  # likewise
    doubts: Sequence[str] = ()  # why it may be out of date


@dataclass
class Measured(ABC):
    """A model that measures itself, and keeps the results in the folder `path`.

    `kept` returns a result only while the weights, the model's code, a transfer attack's source and the attacks'
    code, toughen's or the user's, are the same. The test images are compared too, once `open` has been called.

    Where nothing is going to be measured, as in a study's --rebuild, pass `display_only=True`. `kept` then also
    returns results that come from other attack code or cannot be checked, and `caveats` has a sentence for each
    such reason, which must be shown with them. A run whose weights are absent always works so. A result that is
    known to be of another model, or of another version of the user's own attack, is never returned.
    """

    path: Path
    protocol: TestProtocol = field(default_factory=TestProtocol)
    options: EvaluationOptions = field(default_factory=EvaluationOptions)  # the device, own module and engine
    moved_data: str | None = None  # where the run's own data is now
    progress: bool = False
    display_only: bool = False
    _evaluator: Evaluator | None = field(default=None, init=False, repr=False)
    _opened_info: ModelInfo | None = field(default=None, init=False, repr=False)
    _images: str | None = field(default=None, init=False, repr=False)  # their fingerprint, once they were opened
    _kept: dict[Measurement, _Kept] = field(default_factory=dict, init=False, repr=False)
    _sources: dict[str, MeasuredRun] = field(default_factory=dict, init=False, repr=False)

    @property
    @abstractmethod
    def config(self) -> dict[str, Any]:
        """The settings that it was made with, as nested tables."""

    @property
    @abstractmethod
    def history(self) -> list[dict[str, Any]]:
        """A line of figures for each epoch that toughen has trained it."""

    @property
    @abstractmethod
    def best_epoch(self) -> int | None:
        """The epoch whose weights were chosen."""

    @property
    @abstractmethod
    def image_size(self) -> str | None:
        """The height and width of its images, as in "32x32", if they are known yet."""

    @property
    @abstractmethod
    def details(self) -> dict[str, Any]:
        """What a page says of it beside its settings."""

    @property
    @abstractmethod
    def has_weights(self) -> bool:
        """Whether it can be measured."""

    @property
    @abstractmethod
    def model_stamp(self) -> dict[str, Any]:
        """What a file records of the model."""

    @abstractmethod
    def is_same_model(self, stamp: Mapping[str, Any]) -> bool | None:
        """Return whether `stamp` is of this model, or None if that cannot be told."""

    @property
    @abstractmethod
    def _info(self) -> ModelInfo:
        """What is known without loading the model."""

    @abstractmethod
    def _open_evaluator(self, source: nn.Module | Path | None = None) -> Evaluator:
        """Load the model and its test images, and the source of a transfer attack."""

    @abstractmethod
    def _run_beside(self, name: str) -> MeasuredRun:
        """Return the run in the folder beside this one that a transfer attack is crafted on."""

    @property
    def warnings(self) -> list[ResultWarning]:
        """How its training failed or fell short, if it did."""
        return run_warnings(self._info)

    @property
    def hardened_against(self) -> Threat | None:
        """The threat whose attacks it was trained on, if any. An exported model says so once it has been opened."""
        info = self._opened_info or self._info
        return info.threat if info.threat is not None and is_hardened(info, info.threat) else None

    @property
    def caveats(self) -> list[str]:
        """A sentence for each reason why the results that `kept` has returned so far may be out of date."""
        doubts = {doubt for kept in self._kept.values() for doubt in kept.doubts}
        return [f"The figures {doubt}." for doubt in sorted(doubts)]

    @property
    def task(self) -> str | None:
        """What `images_of` gives for the results that have been read so far."""
        return next((kept.task for kept in self._kept.values()), None)

    @property
    def other_data(self) -> str | None:
        """The name of the test data, if it is not the run's own."""
        if self.protocol.data is None:
            return None
        name = source_name(self.protocol.data) or "the given images"
        return None if name == self.config.get("data") else name

    def open(self) -> Evaluator:
        """Load the model and the test images. From now on, a kept result must be of these very images."""
        if self._evaluator is None:
            self._evaluator = self._open_evaluator()
            self._opened_info = self._evaluator.info
            self._images = self._evaluator.images.fingerprint()
            self._kept = {key: kept for key, kept in self._kept.items() if kept.images == self._images}
        return self._evaluator

    def close(self) -> None:
        """Free the model and the images."""
        self._evaluator = None

    def threat(self, measurement: Measurement) -> Threat:
        """Return the threat of a measurement. Only a radius that a preset chooses may need the test images."""
        threat = self.stated_threat(measurement)
        if threat is not None:
            return threat
        self.kept(measurement)
        for other, kept in self._kept.items():
            if other.threat == measurement.threat:
                return kept.result.threat
        return self._resolve_threat(measurement, progress=False)

    def stated_threat(self, measurement: Measurement) -> Threat | None:
        """Return the threat of a measurement, or None if a preset must choose its radius from the images."""
        choice = measurement.threat
        trained = self._info.threat
        if trained is None and None in (choice.norm, choice.eps):
            return None
        if trained is not None and choice.eps is None and choice.norm not in (None, trained.norm):
            return None
        return choice.resolve(trained, default_radius=lambda _norm: 0.0)  # it is never asked

    def kept(self, measurement: Measurement) -> MeasurementResult | None:
        """Return the result that the run has kept, unless there is none or it is out of date."""
        if measurement not in self._kept:
            kept = self._read(measurement)
            if kept is None:
                return None
            self._kept[measurement] = kept
        return self._kept[measurement].result

    def outcomes(self, measurement: Measurement) -> Outcomes | None:
        """Return what else is kept of a score's single images, if anything."""
        if self.kept(measurement) is None:
            return None
        return self._kept[measurement].outcomes

    def images_of(self, measurement: Measurement) -> str | None:
        """Return what a kept result shares with those that were measured on the same pictures and labels."""
        if self.kept(measurement) is None:
            return None
        return self._kept[measurement].task

    def verdicts(self, measurement: Measurement) -> list[bool] | None:
        """Return whether each test image is right under a score's attacks, or None if that was not kept."""
        if self.kept(measurement) is None:
            return None
        verdicts = self._kept[measurement].verdicts
        return None if verdicts is None else [verdict == "1" for verdict in verdicts]

    def measure(self, measurement: Measurement) -> MeasurementResult:
        """Return the kept result, or else measure it and keep it."""
        kept = self.kept(measurement)
        if kept is not None:
            return kept
        evaluator = self.open()
        threat = self._resolve_threat(measurement, self.progress and not self._kept)
        task = _task_digest(evaluator.images, evaluator.engine.classes)
        stamp = {"images": self._images, "task": task, "attack_code": attack_code_digest(), **self.model_stamp}
        attacks = measurement.load_attacks()
        stamp["own_code"] = _own_code(attacks)
        if measurement.source is not None:
            source = self._source(measurement.source)
            stamp["source"] = source.model_stamp
            evaluator = self._open_evaluator(source.as_source())
        evaluator.progress = self.progress
        result = _compute(measurement, attacks, Analysis(evaluator, threat, measurement.images))
        content = {"asked": self._asked(measurement), **stamp, "answer": result.model_dump()}
        verdicts = None
        outcomes = None
        if isinstance(result, Result):
            verdicts = "".join(map(str, result.robust.int().tolist()))
            outcomes = Outcomes.of(result, len(evaluator.images))
            content |= {"verdicts": verdicts, "outcomes": outcomes.model_dump()}
        write_kept(self._file(measurement), content)
        assert self._images is not None, "the images are open"
        self._kept[measurement] = _Kept(self._with_run_warnings(result), self._images, task, verdicts, outcomes)
        return self._kept[measurement].result

    def _resolve_threat(self, measurement: Measurement, progress: bool) -> Threat:
        evaluator = self.open()
        trained = self._info.threat or evaluator.info.threat
        return resolve_threat(measurement.threat, trained, evaluator.images, progress)

    def _source(self, name: str) -> MeasuredRun:
        if name not in self._sources:
            self._sources[name] = self._run_beside(name)
        return self._sources[name]

    # The files

    def _read(self, measurement: Measurement) -> _Kept | None:
        content = read_kept(self._file(measurement))
        try:
            result = _parse(measurement, content["answer"])
            images = content["images"]
            outcomes = Outcomes.model_validate(content["outcomes"]) if "outcomes" in content else None
        except ValueError, LookupError, TypeError:  # absent or damaged
            return None

        can_measure = self.has_weights and not self.display_only
        verdicts = [self.is_same_model(content)]
        if measurement.source is not None:
            source = self._source(measurement.source)
            can_measure = can_measure and source.has_weights
            verdicts.append(source.is_same_model(content.get("source", {})))
        if False in verdicts or self._images not in (None, images):
            return None
        if content.get("own_code", []) != _own_code(measurement.load_attacks()):
            return None

        doubts = []
        if content.get("attack_code") != attack_code_digest():
            doubts.append(_OTHER_ATTACK_CODE)
        if None in verdicts:
            doubts.append(_UNCHECKED)
        if doubts and can_measure:
            return None
        task = content.get("task", images)
        return _Kept(self._with_run_warnings(result), images, task, content.get("verdicts"), outcomes, doubts)

    def _with_run_warnings(self, result: MeasurementResult) -> MeasurementResult:
        """Put the run's present warnings in place of those that it had when it was measured."""
        if not isinstance(result, Result):
            return result
        of_evaluation = [warning for warning in result.warnings if not is_run_warning(warning)]
        return result.model_copy(update={"warnings": self.warnings + of_evaluation})

    def _asked(self, measurement: Measurement) -> dict[str, Any]:
        """Return what sets a measurement apart from the run's others. It names the file, so its keys must stay."""
        threat = self.stated_threat(measurement) or measurement.threat
        asked: dict[str, Any] = {
            "kind": measurement.kind,
            "attacks": measurement.attacks,
            "norm": threat.norm,
            "eps": threat.eps,
            "source": measurement.source,
            "data": self.other_data,
            "limit": self.protocol.limit,
            "seed": self.protocol.seed,
            "checkpoint": self.protocol.checkpoint,
        }
        if measurement.images is not None:
            asked["images"] = measurement.images
        if measurement.positions:
            asked["positions"] = measurement.positions
        return asked

    def _file(self, measurement: Measurement) -> Path:
        key = hashlib.sha256(json.dumps(self._asked(measurement), sort_keys=True).encode()).hexdigest()
        return self.path / MEASUREMENTS_FOLDER / f"{measurement.kind}-{key[:12]}.json"


def _task_digest(images: ImageSet, classes: int) -> str:
    """Return a hash of the pictures as their source has them, their labels, and the size that a radius is for."""
    return digest(images.identities(), images.labels, images.shape, classes)


def _own_code(attacks: Sequence[Attack]) -> list[str]:
    """Return the version of each of the user's own attacks and losses."""
    return [attack.own_version for attack in attacks if attack.own_version]


def _compute(measurement: Measurement, attacks: Sequence[Attack], analysis: Analysis) -> MeasurementResult:
    if measurement.kind == SCORE:
        return analysis.score(attacks)
    return ANALYSES[measurement.kind].compute(analysis, *measurement.positions)


def _parse(measurement: Measurement, stored: Mapping[str, Any]) -> MeasurementResult:
    if measurement.kind != SCORE:
        return ANALYSES[measurement.kind].result_type.model_validate(stored)
    if "per_class" not in stored:
        return migrate_score(stored)
    return Result.model_validate(stored)
