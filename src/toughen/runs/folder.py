"""The folder that holds one run."""

import json
import logging
import os
import shutil
import tomllib
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from toughen.data import LEGACY_LEVELS, ImageFormat, SplitRecord
from toughen.runs.format import FORMAT, require_known_format
from toughen.runs.metadata import RunIdentity, RunMetadata
from toughen.utils.atomic_io import (
    PARTIAL_SUFFIX,
    discard,
    locked,
    reading,
    remove_partial_files,
    rename,
    storing,
    write_text,
)
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.weight_files import read_safetensors, to_safetensors

log = logging.getLogger("toughen")

type Weights = dict[str, Tensor]

CHECKPOINT_FILES = {"best": "model.safetensors", "last": "last.safetensors"}
TENSORBOARD_FOLDER = "tensorboard"
_CONFIG = "config.toml"
_METADATA = "run.json"
_IDENTITY = "identity.json"
_METRICS = "metrics.jsonl"
_SPLIT = "split.json"
_SIGNATURES = "signatures.npy"
_STATE = "resume.pt"
_EARLIER_STATE = "resume-earlier.pt"
_LOCK = ".lock"
_RESERVES = (f"room-for-best{PARTIAL_SUFFIX}", f"room-for-last{PARTIAL_SUFFIX}")
_BYTES_BESIDE_A_TENSOR = 256  # its entry in the header
_BYTES_OF_SMALL_FILES = 16_384
_FILES_WITH_WEIGHTS = (_STATE, _EARLIER_STATE, *CHECKPOINT_FILES.values())
_FILES_WITHOUT_WEIGHTS = (_CONFIG, _METADATA, _IDENTITY, _METRICS, _SPLIT, _SIGNATURES)


class RunFolder:
    """Reads and writes the files of a run. Each is whole or absent, and reading runs no code from it."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    @classmethod
    def existing(cls, path: str | PathLike[str]) -> RunFolder:
        """Return the folder at `path`, which must hold a run."""
        folder = cls(path)
        if not folder.is_run():
            problem = f"has no {_METADATA}, so it is not a run" if folder.path.exists() else "does not exist"
            raise ToughenError(f"{path} {problem}; give the --out folder of a train command.")
        return folder

    def is_run(self) -> bool:
        """Return whether a run has begun here."""
        return (self.path / _METADATA).is_file()

    def has_config(self) -> bool:
        """Return whether a run has got as far as writing its settings here."""
        return self.is_run() and (self.path / _CONFIG).is_file()

    def has_weights(self, checkpoint: str = "best") -> bool:
        """Return whether the weights of the "best" or the "last" epoch are here."""
        return self.weights_path(checkpoint).is_file()

    def owns(self, name: str) -> bool:
        """Return whether a file of this name here belongs to a run."""
        return self.is_run() and name.lower() in (*_FILES_WITHOUT_WEIGHTS, *_FILES_WITH_WEIGHTS)

    def require_usable(self) -> None:
        """Refuse a place that holds anything but a run."""
        if self.path.is_file():
            raise ToughenError(f"{self.path} is a file; choose a new folder for --out.")
        if self.is_run() or not self.path.is_dir():
            return
        others = sorted({path.name for path in self.path.iterdir()} - {_LOCK, _METADATA + PARTIAL_SUFFIX})
        if others:
            raise ToughenError(
                f"{self.path} already holds other files, such as {others[0]}; choose a new folder for --out."
            )

    def config(self) -> dict[str, Any]:
        """Return the run's settings, as nested tables."""
        path = self.path / _CONFIG
        with reading(path):
            return _without_format(tomllib.loads(path.read_text(encoding="utf-8-sig")), path)

    def metadata(self) -> RunMetadata:
        """Return the content of run.json."""
        path = self.path / _METADATA
        with reading(path):
            return RunMetadata(**_read_json(path))

    def identity(self) -> RunIdentity | None:
        """Return the content of identity.json, or None for a run of toughen 0.1."""
        path = self.path / _IDENTITY
        if not path.exists():
            return None
        with reading(path):
            return RunIdentity(**_read_json(path))

    def split_version(self) -> int:
        """Return the version of the rules that divided the run's data. It is 1 if toughen 0.1 began the run."""
        identity = self.identity()
        return 1 if identity is None else identity.split_version

    def image_format(self) -> ImageFormat:
        """Return what the run's images are brought to. A run that toughen 0.1 began reads them as that did."""
        with reading(self.path / _METADATA):
            image_format = self.metadata().image_format
        if self.split_version() == 1:
            return image_format._replace(levels=LEGACY_LEVELS)
        return image_format

    def split_record(self) -> SplitRecord:
        """Return the images that the run has seen, and those that it held out."""
        path = self.path / _SPLIT
        with reading(path):
            stored = _read_json(path)
            held_out = {name: int(_from_hexadecimal(text)[0]) for name, text in stored["test"].items()}
            record = SplitRecord(_from_hexadecimal(stored["seen"]), held_out)
        path = self.path / _SIGNATURES
        if path.exists():
            with reading(path):
                balls = torch.from_numpy(np.load(path, allow_pickle=False))
                if balls.dtype != record.balls.dtype or balls.shape[1:] != record.balls.shape[1:]:
                    raise ValueError("it holds no signatures")
            record.balls = balls
        return record

    def metrics(self) -> list[dict[str, Any]]:
        """Return a line of figures for each epoch. An unfinished run may have none yet."""
        path = self.path / _METRICS
        if not path.exists() and not self.metadata().finished:
            return []
        with reading(path):
            return [_without_format(json.loads(line), path) for line in path.read_bytes().splitlines()]

    def weights_path(self, checkpoint: str) -> Path:
        """Return the file for the weights of the "best" or the "last" epoch."""
        if checkpoint not in CHECKPOINT_FILES:
            raise unknown("checkpoint", checkpoint, CHECKPOINT_FILES)
        return self.path / CHECKPOINT_FILES[checkpoint]

    def weights(self, checkpoint: str = "best") -> Weights:
        """Return the state dict of the "best" or the "last" epoch."""
        path = self.weights_path(checkpoint)
        with reading(path):
            weights, metadata = read_safetensors(path)
            require_known_format(metadata["toughen_format"], path)
        return weights

    def resume_state(self) -> dict[str, Any] | None:
        """Return the latest checkpoint that is whole, or None if none has been written."""
        damaged = []
        for path in (self.path / _STATE, self.path / _EARLIER_STATE):
            if not path.exists():
                continue
            if not _is_whole(path):
                damaged.append(path)
                continue
            with reading(path):
                state = _without_format(torch.load(path, map_location="cpu", weights_only=True), path)
            for damaged_path in damaged:
                log.warning("Warning: %s is damaged, so the checkpoint before it is used.", damaged_path)
                discard(damaged_path)
            return state
        if damaged:
            raise ToughenError(
                f"{damaged[0]} is damaged, and no earlier checkpoint is whole; restore it from a copy, or "
                "delete it to train from the start."
            )
        return None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from training here."""
        with locked(self.path / _LOCK, "Another process is training"):
            remove_partial_files(self.path)
            yield

    def reserve_room(self, weights: Weights) -> None:
        """Hold the room for the best and the last model until `release_room`, or refuse if there is none."""
        size = _BYTES_OF_SMALL_FILES + sum(tensor.nbytes + _BYTES_BESIDE_A_TENSOR for tensor in weights.values())
        try:
            for name in _RESERVES:
                _allocate(self.path / name, size)
        except OSError as error:
            self.release_room()
            raise ToughenError(
                f"{self.path} cannot hold the model's {len(_RESERVES) * size / 1e6:,.2f} MB ({error.strerror}); "
                "make room there, or choose another --out."
            ) from None

    def release_room(self) -> None:
        """Free what `reserve_room` has held."""
        for name in _RESERVES:
            discard(self.path / name)

    def begin(
        self, config: Mapping[str, Any], metadata: RunMetadata, identity: RunIdentity, record: SplitRecord
    ) -> None:
        """Write all that is known of a run before it trains."""
        self.write_metadata(metadata)
        self.write_identity(identity)
        write_text(self.path / _CONFIG, tomli_w.dumps({"format": FORMAT, **config}))
        held_out = {name: _to_hexadecimal([image]) for name, image in record.held_out.items()}
        _write_json(self.path / _SPLIT, {"test": held_out, "seen": _to_hexadecimal(record.seen.numpy())})
        if len(record.balls) > 0:
            with storing(self.path / _SIGNATURES) as partial, partial.open("wb") as file:
                np.save(file, record.balls.numpy())

    def copy_description(self, other: RunFolder) -> None:
        """Copy the settings, the identity and the split of the run in another folder."""
        for name in (_CONFIG, _IDENTITY, _SPLIT):
            shutil.copyfile(other.path / name, self.path / name)

    def write_metadata(self, metadata: RunMetadata) -> None:
        """Write run.json."""
        content = asdict(metadata)
        for key in ("depth", "background", "resize", "network", "commits"):
            if content[key] is None:
                del content[key]
        _write_json(self.path / _METADATA, content)

    def write_identity(self, identity: RunIdentity) -> None:
        """Write identity.json."""
        _write_json(self.path / _IDENTITY, asdict(identity))

    def write_metrics(self, lines: Sequence[Mapping[str, Any]]) -> None:
        """Write the lines of all epochs so far."""
        write_text(self.path / _METRICS, "".join(json.dumps({**line, "format": FORMAT}) + "\n" for line in lines))

    def write_weights(self, checkpoint: str, weights: Weights) -> None:
        """Write the state dict of the "best" or the "last" epoch."""
        with storing(self.weights_path(checkpoint)) as partial:
            partial.write_bytes(to_safetensors(weights, {"toughen_format": str(FORMAT)}))

    def write_resume_state(self, state: dict[str, Any]) -> None:
        """Write a checkpoint. The one before is kept, in case this one is damaged later."""
        with storing(self.path / _STATE) as partial, partial.open("wb") as file:
            with suppress(FileNotFoundError):
                rename(self.path / _STATE, self.path / _EARLIER_STATE)
            torch.save(state | {"format": FORMAT}, file)

    def remove_resume_state(self) -> None:
        """Remove the checkpoints, which a finished run does not need."""
        for name in (_STATE, _EARLIER_STATE, _STATE + PARTIAL_SUFFIX):
            discard(self.path / name)

    def remove_if_untrained(self, remove_folder: bool) -> None:
        """Remove all that a run has written if it has stored no weights, so that the folder is free again."""
        if any((self.path / name).exists() for name in _FILES_WITH_WEIGHTS):
            return
        shutil.rmtree(self.path / TENSORBOARD_FOLDER, ignore_errors=True)
        with suppress(OSError):
            for name in (*_FILES_WITHOUT_WEIGHTS, _LOCK):
                (self.path / name).unlink(missing_ok=True)
            if remove_folder:
                self.path.rmdir()


def _without_format(content: dict[str, Any], path: Path) -> dict[str, Any]:
    require_known_format(content.pop("format"), path)
    return content


def _read_json(path: Path) -> dict[str, Any]:
    return _without_format(json.loads(path.read_bytes()), path)


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format": FORMAT, **content}, indent=2) + "\n")


def _allocate(path: Path, size: int) -> None:
    """Write a file that really takes up `size` bytes. That also tries quotas, which free space does not show."""
    with path.open("wb") as file:
        try:
            os.posix_fallocate(file.fileno(), 0, size)
        except AttributeError, OSError:  # not every system has it, and a write tells whether room is lacking
            file.write(bytes(size))
        file.flush()
        os.fsync(file.fileno())


def _is_whole(path: Path) -> bool:
    """Return whether a checkpoint matches its checksums, which torch writes but does not read."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # a damaged archive fails in many ways
        return False


def _to_hexadecimal(image_hashes: ArrayLike) -> str:
    return np.asarray(image_hashes, ">i8").tobytes().hex()


def _from_hexadecimal(text: str) -> Tensor:
    return torch.from_numpy(np.frombuffer(bytes.fromhex(text), ">i8").astype(np.int64))
