"""A stored run, which keeps its measurements in its own folder."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from toughen.evaluation import Evaluator, open_evaluator
from toughen.models import Fingerprint, ModelInfo, load_model, stored_network
from toughen.reports.measured import Measured
from toughen.runs import RunFolder, RunMetadata
from toughen.utils.atomic_io import reading
from toughen.utils.errors import ToughenError
from toughen.utils.modules import own_autograd


@dataclass
class MeasuredRun(Measured):
    """A stored run.

    To tell that a named network is still the same takes a hash of the weight file, and no data. A module of the
    user's is built from `options["model"]` and probed.
    """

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
    def best_epoch(self) -> int | None:
        return self.metadata.best_epoch

    @property
    def image_size(self) -> str:
        return "x".join(map(str, self.metadata.shape[1:]))

    @property
    def details(self) -> dict[str, Any]:
        return {"folder": self.path.name, "chosen_epoch": self.best_epoch, **self.metadata.versions}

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

    def _run_beside(self, name: str) -> MeasuredRun:
        return MeasuredRun(self.path.parent / name, options=self.options)

    def as_source(self) -> nn.Module | Path:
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
    def model_stamp(self) -> dict[str, Any]:
        """What a file records of the model. A named network's code is toughen's, so it needs no fingerprint."""
        stamp: dict[str, Any] = {"weights": self._weights_digest}
        if self.needs_module and self._module_fingerprint is not None:
            stamp["module"] = asdict(self._module_fingerprint)
        return stamp

    def is_same_model(self, stamp: Mapping[str, Any]) -> bool | None:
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
