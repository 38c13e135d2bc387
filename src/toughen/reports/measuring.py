"""Measurements of a stored run. Each is made once, and kept in the run as a small JSON file."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from toughen import api
from toughen.analysis import (
    Analysis,
    CenterDistance,
    CrossOver,
    Embedding,
    Examples,
    RadiusCurve,
    Record,
    RiskBound,
    Score,
)
from toughen.attacks import parse_attacks
from toughen.data import Data, source_name
from toughen.inspection import analyze
from toughen.opening import Model, Options
from toughen.runs import RunFolder, RunMetadata, replacing, require_known_format
from toughen.threats import Threat
from toughen.utils.atomic_io import FORMAT
from toughen.utils.errors import ToughenError
from toughen.utils.plugins import names_a_file

log = logging.getLogger("toughen")

FOLDER = "measured"
WEIGHTS = {"best": "model.safetensors", "last": "last.safetensors"}
_KINDS: dict[str, tuple[type[Record], Callable[[Analysis, str], Record]]] = {
    "score": (Score, Analysis.score),
    "radius": (RadiusCurve, lambda analysis, _: analysis.radius_curve()),
    "ccd": (CenterDistance, lambda analysis, _: analysis.center_distance()),
    "ccd-adversarial": (CenterDistance, lambda analysis, _: analysis.center_distance(adversarial=True)),
    "tsne": (Embedding, lambda analysis, _: analysis.embedding()),
    "cross-over": (CrossOver, lambda analysis, _: analysis.cross_over()),
    "bound": (RiskBound, lambda analysis, _: analysis.risk_bound()),
    "gallery": (Examples, lambda analysis, _: analysis.examples(4)),
}


@dataclass(frozen=True)
class Question:
    kind: str
    attacks: str = ""
    norm: str | None = None  # what is left out is the run's own
    eps: float | None = None
    source: str | None = None  # the name of a run beside this one, on which the attack is crafted


@dataclass(frozen=True)
class Protocol:
    """What all measurements of a run share, and what changes their answers."""

    data: Data | None = None  # if not the run's own
    limit: int | None = None
    seed: int = 0
    checkpoint: str = "best"


def attack_names(spec: str | Sequence[str]) -> str:
    """Checked, and in the one spelling under which a score is kept."""
    return ",".join(attack.name for attack in parse_attacks(spec))


def data_label(data: str) -> str:
    """Without the folders above it, which differ from machine to machine."""
    return data if data.startswith("hf:") else PurePath(source_name(data) or data).name


def keep(path: Path, content: Mapping[str, Any]) -> None:
    try:
        path.parent.mkdir(exist_ok=True)
        # Two reports may measure one run at once, so each writes under a name of its own.
        with replacing(draft := path.with_name(f"{path.name}.{os.getpid()}")) as partial:
            partial.write_text(json.dumps({"format": FORMAT, **content}), encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        log.warning("Nothing can be kept in %s (%s), so it will be measured again.", path.parent, error.strerror)


def read_kept(path: Path) -> dict[str, Any]:
    """Empty if the file is absent or damaged: it can be made again."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = content["format"]
    except OSError, ValueError, LookupError, TypeError:
        return {}
    require_known_format(version, path)
    return content


@dataclass
class Measured:
    """A kept answer is used only if the weights, and the test images once they are open, are the same."""

    path: Path
    protocol: Protocol = field(default_factory=Protocol)
    options: Options = field(default_factory=Options)  # the device, the user's module, the engine
    moved_data: str | None = None  # where the run's own data is now
    progress: bool = False
    _images: str | None = field(default=None, init=False)  # their fingerprint, once they have been opened
    _answers: dict[Question, Record] = field(default_factory=dict, init=False)

    @cached_property
    def config(self) -> dict[str, Any]:
        return RunFolder.existing(self.path).config()

    @cached_property
    def facts(self) -> RunMetadata:
        return RunFolder.existing(self.path).facts()

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        return RunFolder(self.path).metrics()

    @property
    def has_weights(self) -> bool:
        return (self.path / WEIGHTS[self.protocol.checkpoint]).is_file()

    @property
    def needs_module(self) -> bool:
        return "model" not in self.config or names_a_file(self.config["model"])

    @property
    def other_data(self) -> str | None:
        """The name of the test data, if it is not the run's own."""
        name = None if self.protocol.data is None else source_name(self.protocol.data) or "the given images"
        return None if name == self.config.get("data") else name

    @cached_property
    def analysis(self) -> Analysis:
        _ = self.has_weights and self._weights  # hashed first, as the run may still be training
        opened = analyze(self.path, self._data, seed=self.protocol.seed, progress=self.progress, **self._options)
        self._images, self._answers = opened.images.fingerprint(), {}
        return opened

    def threat(self, question: Question) -> Threat:
        norm = question.norm or self.config["norm"]
        if question.eps is None and norm != self.config["norm"]:
            raise ToughenError(f"The radius of {self.path} is for {self.config['norm']}; give one for {norm}.")
        return Threat(norm, self.config["eps"] if question.eps is None else question.eps)

    def kept(self, question: Question) -> Record | None:
        if question in self._answers:
            return self._answers[question]
        content = read_kept(self._file(question))
        if self.has_weights and content and content.get("weights") != self._weights:
            return None
        with suppress(ValueError, LookupError):
            if self._images in (None, content["images"]):
                self._answers[question] = _KINDS[question.kind][0].model_validate(content["answer"])
        return self._answers.get(question)

    def answer(self, question: Question) -> Record:
        if record := self.kept(question):
            return record
        analysis = replace(self.analysis, threat=self.threat(question))
        if question.source:
            options: Options = {**self._options, "sources": self._source(question.source)}
            asked: dict[str, Any] = {"attacks": question.attacks, "threat": analysis.threat, "seed": analysis.seed}
            result = api.evaluate(self.path, self._data, progress=self.progress, **asked, **options)
            record = Score.of(result, analysis.images)
        else:
            record = _KINDS[question.kind][1](analysis, question.attacks)
        stamp = {"weights": self._weights, "images": self._images}
        keep(self._file(question), {"asked": self._asked(question), **stamp, "answer": record.model_dump()})
        return self._answers.setdefault(question, record)

    def close(self) -> None:
        """Free the model and the images."""
        vars(self).pop("analysis", None)

    def _source(self, name: str) -> Model:
        source = Measured(self.path.parent / name)
        if not source.facts.finished:  # its attacks would be too weak, and their scores would be kept
            raise ToughenError(f"The source of the transfer attacks, {name}, has not finished training.")
        return api.load(source.path, self.options.get("model")) if source.needs_module else source.path

    @property
    def _data(self) -> Data | None:
        return self.moved_data if self.protocol.data is None else self.protocol.data

    @property
    def _options(self) -> Options:
        return {**self.options, "limit": self.protocol.limit, "checkpoint": self.protocol.checkpoint}

    @cached_property
    def _weights(self) -> str:
        with (self.path / WEIGHTS[self.protocol.checkpoint]).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _asked(self, question: Question) -> dict[str, Any]:
        return asdict(question) | asdict(self.threat(question)) | vars(self.protocol) | {"data": self.other_data}

    def _file(self, question: Question) -> Path:
        key = hashlib.sha256(json.dumps(self._asked(question), sort_keys=True).encode()).hexdigest()
        return self.path / FOLDER / f"{question.kind}-{key[:12]}.json"
