"""The folder that holds one run."""

import json
import logging
import tomllib
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
import torch
from numpy.typing import ArrayLike
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from toughen.data import ImageFormat, SplitRecord
from toughen.utils.atomic_io import (
    FORMAT,
    PARTIAL_SUFFIX,
    locked,
    reading,
    require_known_format,
    storing,
    write_text,
)
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.settings import flatten

log = logging.getLogger("toughen")

Weights = dict[str, Tensor]

_CONFIG, _FACTS, _METRICS, _STATE, _LOCK = "config.toml", "run.json", "metrics.jsonl", "resume.pt", ".lock"
_SPLIT, _EARLIER_STATE = "split.json", "resume-earlier.pt"
_CHECKPOINTS = {"best": "model.safetensors", "last": "last.safetensors"}
_WITH_WEIGHTS = (_STATE, _EARLIER_STATE, *_CHECKPOINTS.values())
# The data is compared by its content.
_MAY_DIFFER = {"data", "extra.data", "device", "engine.split", "checkpoint.seconds", "tensorboard"}


@dataclass
class RunMetadata:
    """What a run knows beyond its settings."""

    shape: list[int]
    classes: int
    class_names: list[str] | None
    data_fingerprint: str
    model_fingerprint: str  # of its layout
    start_fingerprint: str  # of its initial weights
    versions: dict[str, str]
    paths: dict[str, str] = field(default_factory=dict)
    best_epoch: int | None = None
    finished: bool = False
    bits: int = 8  # of the images
    machine: str = ""  # this and the next three are as the run last trained
    threads: int = 0
    ranks: int = 1
    split: int = 1
    checkpoint_seconds: float = 0.0  # spent on writing checkpoints, by the last command

    @property
    def form(self) -> ImageFormat:
        return ImageFormat(self.shape[0], self.shape[1], self.shape[2], self.bits)


def _is_whole(path: Path) -> bool:
    """torch writes a checksum for each tensor, but does not read it."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # a damaged archive fails in many ways
        return False


def _hexadecimal(identities: ArrayLike) -> str:
    return np.asarray(identities, ">i8").tobytes().hex()


def _identities(text: str) -> Tensor:
    return torch.from_numpy(np.frombuffer(bytes.fromhex(text), ">i8").astype(np.int64))


class RunFolder:
    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    @classmethod
    def existing(cls, path: str | PathLike[str]) -> RunFolder:
        folder = cls(path)
        if not folder.is_run():
            problem = f"has no {_FACTS}, so it is not a run" if folder.path.exists() else "does not exist"
            raise ToughenError(f"{path} {problem}; give the --out folder of a train command.")
        return folder

    def is_run(self) -> bool:
        return (self.path / _FACTS).is_file()

    def owns(self, name: str) -> bool:
        """Whether a file of this name here belongs to a run."""
        return self.is_run() and name.lower() in (_CONFIG, _FACTS, _METRICS, _SPLIT, *_WITH_WEIGHTS)

    def config(self) -> dict[str, Any]:
        with reading(path := self.path / _CONFIG):
            config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            require_known_format(config.pop("format"), path)
            return config

    def facts(self) -> RunMetadata:
        with reading(path := self.path / _FACTS):
            facts = json.loads(path.read_bytes())
            require_known_format(facts.pop("format"), path)
            return RunMetadata(**facts)

    def membership(self) -> SplitRecord:
        with reading(path := self.path / _SPLIT):
            stored = json.loads(path.read_bytes())
            require_known_format(stored["format"], path)
            held_out = {name: int(_identities(text)[0]) for name, text in stored["test"].items()}
            return SplitRecord(_identities(stored["seen"]), held_out)

    def metrics(self) -> list[dict[str, float]]:
        with reading(path := self.path / _METRICS):
            lines = [json.loads(line) for line in path.read_bytes().splitlines()]
            for line in lines:
                require_known_format(line.pop("format"), path)
            return lines

    def weights(self, checkpoint: str = "best") -> Weights:
        if checkpoint not in _CHECKPOINTS:
            raise unknown("checkpoint", checkpoint, _CHECKPOINTS)
        with reading(path := self.path / _CHECKPOINTS[checkpoint]), safe_open(path, "pt") as file:
            require_known_format(file.metadata()["toughen_format"], path)
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)

    def state(self) -> dict[str, Any] | None:
        """What resuming needs: the latest checkpoint that is whole."""
        damaged = []
        for path in (it for it in (self.path / _STATE, self.path / _EARLIER_STATE) if it.exists()):
            if not _is_whole(path):
                damaged.append(path)
                continue
            with reading(path):
                state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
                require_known_format(state.pop("format"), path)
            for other in damaged:
                log.warning("Warning: %s is damaged, so the checkpoint before it is used.", other)
                other.unlink()
            return state
        if damaged:
            raise ToughenError(
                f"{damaged[0]} is damaged, and no earlier checkpoint is whole; restore it from a copy, or "
                "delete it to train from the start."
            )
        return None

    def write_facts(self, facts: RunMetadata) -> None:
        write_text(self.path / _FACTS, json.dumps({"format": FORMAT, **asdict(facts)}, indent=2) + "\n")

    def write_membership(self, membership: SplitRecord) -> None:
        test = {name: _hexadecimal([identity]) for name, identity in membership.held_out.items()}
        stored = {"format": FORMAT, "test": test, "seen": _hexadecimal(membership.seen.numpy())}
        write_text(self.path / _SPLIT, json.dumps(stored, indent=2) + "\n")

    def write_metrics(self, lines: list[dict[str, float]]) -> None:
        write_text(self.path / _METRICS, "".join(json.dumps(line | {"format": FORMAT}) + "\n" for line in lines))

    def write_weights(self, checkpoint: str, weights: Weights) -> None:
        with storing(self.path / _CHECKPOINTS[checkpoint]) as partial:
            save_file(weights, partial, {"format": "pt", "toughen_format": str(FORMAT)})
            partial.chmod((self.path / _FACTS).stat().st_mode)  # safetensors may ignore the umask

    def write_state(self, state: dict[str, Any]) -> None:
        """The one before is kept, in case this one is damaged later."""
        with storing(self.path / _STATE) as partial, partial.open("wb") as file:
            with suppress(FileNotFoundError):
                (self.path / _STATE).replace(self.path / _EARLIER_STATE)
            torch.save(state | {"format": FORMAT}, file)

    def finish(self, facts: RunMetadata) -> None:
        facts.finished = True
        self.write_facts(facts)
        for name in (_STATE, _EARLIER_STATE, _STATE + PARTIAL_SUFFIX):
            (self.path / name).unlink(missing_ok=True)

    def stored_config(self) -> dict[str, Any]:
        """By dotted name, and empty before a run has begun here."""
        return flatten(self.config()) if self.is_run() and (self.path / _CONFIG).exists() else {}

    def require_usable(self) -> None:
        """Refuse a place that holds anything but a run."""
        if self.path.is_file():
            raise ToughenError(f"{self.path} is a file; choose a new folder for --out.")
        if self.path.is_dir() and not self.is_run():
            ours = {_LOCK, _FACTS + PARTIAL_SUFFIX}
            if other := next((p.name for p in sorted(self.path.iterdir()) if p.name not in ours), None):
                raise ToughenError(
                    f"{self.path} already holds other files, such as {other}; choose a new folder for --out."
                )

    def has_finished(self, config: Mapping[str, Any], facts: RunMetadata, defaults: Mapping[str, Any]) -> bool:
        """Whether this very run is here and finished. Any other run here is refused.

        `defaults` stand in for settings that are newer than the stored run.
        """
        self.require_usable()
        if not self.is_run():
            return False
        stored, differences = self.facts(), []
        if (self.path / _CONFIG).exists() or stored.finished:
            new = flatten(config)
            old = {key: value for key, value in defaults.items() if key in new} | flatten(self.config())
            differences = [
                f"{key} is {old.get(key, 'unset')} there and {new.get(key, 'unset')} here"
                for key in old | new
                if old.get(key) != new.get(key) and key not in _MAY_DIFFER
            ]
        differences += ["its data differs"] * (stored.data_fingerprint != facts.data_fingerprint)
        differences += ["its model differs"] * (stored.model_fingerprint != facts.model_fingerprint)
        if differences:
            shown = ", ".join(differences[:8]) + f", and {len(differences) - 8} more" * (len(differences) > 8)
            raise ToughenError(f"{self.path} holds another run ({shown}); choose a new folder for --out.")
        return stored.finished

    @contextmanager
    def claimed(self, config: Mapping[str, Any], facts: RunMetadata, defaults: Mapping[str, Any]) -> Iterator[None]:
        """Hold the folder for training. A run that fails before it has stored any weights leaves nothing."""
        created = not self.path.exists()
        with locked(self.path / _LOCK, "Another process is training"):
            if self.has_finished(config, facts, defaults):  # asked again, now that nobody else can write
                raise ToughenError(f"Another process has just finished {self.path}; nothing is left to do.")
            try:
                facts.best_epoch = self.facts().best_epoch if self.is_run() else None
                self.write_facts(facts)
                write_text(self.path / _CONFIG, tomli_w.dumps({"format": FORMAT, **config}))
                yield
            except BaseException:
                if not any((self.path / name).exists() for name in _WITH_WEIGHTS):
                    self._remove(created)
                raise

    def _remove(self, whole: bool) -> None:
        with suppress(OSError):
            for name in (_CONFIG, _FACTS, _METRICS, _SPLIT, _LOCK):
                (self.path / name).unlink(missing_ok=True)
            if whole:
                self.path.rmdir()
