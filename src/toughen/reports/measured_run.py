"""A stored run with its measurements. Each is made once, and kept until something that it depends on changes."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from toughen.analysis import ANALYSES, Analysis
from toughen.config import resolve_threat
from toughen.data import source_name
from toughen.evaluation import (
    EvaluationOptions,
    Evaluator,
    Result,
    ResultWarning,
    attack_code_digest,
    is_run_warning,
    open_evaluator,
    run_warnings,
)
from toughen.models import Fingerprint, ModelInfo, load_model, stored_network
from toughen.reports.measurement import SCORE, Measurement, MeasurementResult, TestProtocol
from toughen.reports.migration import migrate_score
from toughen.runs import MEASUREMENTS_FOLDER, RunFolder, RunMetadata, read_kept, write_kept
from toughen.threats import Threat
from toughen.utils.atomic_io import reading
from toughen.utils.errors import ToughenError
from toughen.utils.modules import own_autograd

_OTHER_ATTACK_CODE = "were measured by another version of toughen's attacks, so they may have changed"
_UNCHECKED = "could not be checked against the model, whose weights or code are not at hand"


class _Kept(NamedTuple):
    result: MeasurementResult
    images: str  # the fingerprint of the test images
    doubts: Sequence[str] = ()  # why it may be out of date


@dataclass
class MeasuredRun:
    """A stored run, which measures itself and keeps the results in its folder.

    `kept` returns a result only while the weights, the model's code, a transfer attack's source and toughen's
    attack code are the same. For a named network that takes a hash of the weight file, and no data. A module of the
    user's is built from `options["model"]` and probed. The test images are compared too, once `open` has been
    called.

    Where nothing is going to be measured, as in a study's --rebuild, pass `display_only=True`. `kept` then also
    returns results that come from other attack code or cannot be checked, and `caveats` has a sentence for each
    such reason, which must be shown with them. A run whose weights are absent always works so. A result that is
    known to be of another model is never returned.
    """

    path: Path
    protocol: TestProtocol = field(default_factory=TestProtocol)
    options: EvaluationOptions = field(default_factory=EvaluationOptions)  # the device, own module and engine
    moved_data: str | None = None  # where the run's own data is now
    progress: bool = False
    display_only: bool = False
    _evaluator: Evaluator | None = field(default=None, init=False, repr=False)
    _images: str | None = field(default=None, init=False, repr=False)  # their fingerprint, once they were opened
    _kept: dict[Measurement, _Kept] = field(default_factory=dict, init=False, repr=False)
    _sources: dict[str, MeasuredRun] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def config(self) -> dict[str, Any]:
        """The run's settings, as nested tables."""
        return RunFolder.existing(self.path).config()

    @cached_property
    def metadata(self) -> RunMetadata:
        """The content of its run.json."""
        return RunFolder.existing(self.path).metadata()

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """A line of figures for each epoch."""
        return RunFolder(self.path).metrics()

    @property
    def has_weights(self) -> bool:
        """Whether the weights of the protocol's checkpoint are there."""
        return RunFolder(self.path).has_weights(self.protocol.checkpoint)

    @cached_property
    def needs_module(self) -> bool:
        """Whether it was trained from the user's own module, which `options["model"]` must then give."""
        return stored_network(RunFolder.existing(self.path)) is None

    @property
    def warnings(self) -> list[ResultWarning]:
        """How its training failed or fell short, if it did."""
        return run_warnings(self._info)

    @property
    def caveats(self) -> list[str]:
        """A sentence for each reason why the results that `kept` has returned so far may be out of date."""
        doubts = {doubt for kept in self._kept.values() for doubt in kept.doubts}
        return [f"The figures {doubt}." for doubt in sorted(doubts)]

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
            self._images = self._evaluator.images.fingerprint()
            self._kept = {key: kept for key, kept in self._kept.items() if kept.images == self._images}
        return self._evaluator

    def close(self) -> None:
        """Free the model and the images."""
        self._evaluator = None

    def threat(self, measurement: Measurement) -> Threat:
        """Return the threat of a measurement. Only another norm without a radius may need the test images."""
        threat = self.stated_threat(measurement)
        if threat is not None:
            return threat
        kept = self.kept(measurement)
        if kept is not None:
            return kept.threat
        return resolve_threat(measurement.threat, self._info.threat, self.open().images)

    def stated_threat(self, measurement: Measurement) -> Threat | None:
        """Return the threat of a measurement, or None if a preset must choose its radius from the images."""
        choice = measurement.threat
        trained = self._info.threat
        if trained is None or (choice.eps is None and choice.norm not in (None, trained.norm)):
            return None
        return choice.resolve(trained, default_radius=lambda _norm: trained.eps)

    def kept(self, measurement: Measurement) -> MeasurementResult | None:
        """Return the result that the run has kept, unless there is none or it is out of date."""
        if measurement not in self._kept:
            kept = self._read(measurement)
            if kept is None:
                return None
            self._kept[measurement] = kept
        return self._kept[measurement].result

    def images_of(self, measurement: Measurement) -> str | None:
        """Return the fingerprint of the test images behind a kept result."""
        if self.kept(measurement) is None:
            return None
        return self._kept[measurement].images

    def measure(self, measurement: Measurement) -> MeasurementResult:
        """Return the kept result, or else measure it and keep it."""
        kept = self.kept(measurement)
        if kept is not None:
            return kept
        evaluator = self.open()
        threat = resolve_threat(measurement.threat, self._info.threat, evaluator.images, self.progress)
        stamp = {"images": self._images, "attack_code": attack_code_digest(), **self._model_stamp}
        if measurement.source is not None:
            source = self._source(measurement.source)
            stamp["source"] = source._model_stamp
            evaluator = self._open_evaluator(source._as_source())
        evaluator.progress = self.progress
        result = _compute(measurement, Analysis(evaluator, threat))
        content = {"asked": self._asked(measurement), **stamp, "answer": result.model_dump()}
        write_kept(self._file(measurement), content)
        assert self._images is not None, "the images are open"
        self._kept[measurement] = _Kept(self._with_run_warnings(result), self._images)
        return self._kept[measurement].result

    # Opening models

    @cached_property
    def _info(self) -> ModelInfo:
        return ModelInfo(config=self.config, history=self.history, finished=self.metadata.finished)

    def _open_evaluator(self, source: nn.Module | Path | None = None) -> Evaluator:
        if self.has_weights:
            _ = self._weights_digest  # hashed before they are loaded, as the run may still be training
        options = self.options.copy()
        options["limit"] = self.protocol.limit
        options["checkpoint"] = self.protocol.checkpoint
        options["sources"] = source
        if not self.needs_module:
            options["model"] = None
        data = self.moved_data if self.protocol.data is None else self.protocol.data
        with own_autograd():
            return open_evaluator(self.path, data, options, self.protocol.seed, self.progress)

    def _own_module(self) -> nn.Module:
        with own_autograd():
            loaded = load_model(
                self.path, own_module=self.options.get("model"), checkpoint=self.protocol.checkpoint
            )
            return loaded.module(self.metadata.shape)

    def _source(self, name: str) -> MeasuredRun:
        if name not in self._sources:
            self._sources[name] = MeasuredRun(self.path.parent / name, options=self.options)
        return self._sources[name]

    def _as_source(self) -> nn.Module | Path:
        if not self.metadata.finished:  # its attacks would be too weak
            raise ToughenError(f"The source of the transfer attacks, {self.path.name}, has not finished training.")
        return self._own_module() if self.needs_module else self.path

    # Whether the model is the same

    @cached_property
    def _weights_digest(self) -> str:
        path = RunFolder(self.path).weights_path(self.protocol.checkpoint)
        with reading(path), path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @cached_property
    def _module_fingerprint(self) -> Fingerprint | None:
        """The fingerprint of the user's own module, or None if that cannot be opened."""
        try:
            return Fingerprint.with_weights(self._own_module(), self.metadata.shape)
        except ToughenError:
            return None

    @property
    def _model_stamp(self) -> dict[str, Any]:
        """What a file records of the model. A named network's code is toughen's, so it needs no fingerprint."""
        stamp: dict[str, Any] = {"weights": self._weights_digest}
        if self.needs_module and self._module_fingerprint is not None:
            stamp["module"] = asdict(self._module_fingerprint)
        return stamp

    def _is_same_model(self, stamp: Mapping[str, Any]) -> bool | None:
        """Return whether `stamp` is of this model, or None if that cannot be told."""
        if not self.has_weights or "weights" not in stamp:
            return None
        if stamp["weights"] != self._weights_digest:
            return False
        if not self.needs_module:
            return True
        if "module" not in stamp or self._module_fingerprint is None:
            return None
        return self._module_fingerprint.matches(Fingerprint(**stamp["module"]))

    # The files

    def _read(self, measurement: Measurement) -> _Kept | None:
        content = read_kept(self._file(measurement))
        try:
            result = _parse(measurement, content["answer"])
            images = content["images"]
        except ValueError, LookupError, TypeError:  # absent or damaged
            return None
        if self._images is not None and images != self._images:
            return None

        can_measure = self.has_weights and not self.display_only
        verdicts = [self._is_same_model(content)]
        if measurement.source is not None:
            source = self._source(measurement.source)
            can_measure = can_measure and source.has_weights
            verdicts.append(source._is_same_model(content.get("source", {})))
        if False in verdicts:
            return None

        doubts = []
        if content.get("attack_code") != attack_code_digest():
            doubts.append(_OTHER_ATTACK_CODE)
        if None in verdicts:
            doubts.append(_UNCHECKED)
        if doubts and can_measure:
            return None
        return _Kept(self._with_run_warnings(result), images, doubts)

    def _with_run_warnings(self, result: MeasurementResult) -> MeasurementResult:
        """Put the run's present warnings in place of those that it had when it was measured."""
        if not isinstance(result, Result):
            return result
        of_evaluation = [warning for warning in result.warnings if not is_run_warning(warning)]
        return result.model_copy(update={"warnings": self.warnings + of_evaluation})

    def _asked(self, measurement: Measurement) -> dict[str, Any]:
        """Return what sets a measurement apart from the run's others. It names the file, so its keys must stay."""
        threat = self.stated_threat(measurement) or measurement.threat
        return {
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

    def _file(self, measurement: Measurement) -> Path:
        key = hashlib.sha256(json.dumps(self._asked(measurement), sort_keys=True).encode()).hexdigest()
        return self.path / MEASUREMENTS_FOLDER / f"{measurement.kind}-{key[:12]}.json"


def _compute(measurement: Measurement, analysis: Analysis) -> MeasurementResult:
    if measurement.kind == SCORE:
        return analysis.score(measurement.attacks)
    return ANALYSES[measurement.kind].compute(analysis)


def _parse(measurement: Measurement, stored: Mapping[str, Any]) -> MeasurementResult:
    if measurement.kind != SCORE:
        return ANALYSES[measurement.kind].result_type.model_validate(stored)
    if "per_class" not in stored:
        return migrate_score(stored)
    return Result.model_validate(stored)
