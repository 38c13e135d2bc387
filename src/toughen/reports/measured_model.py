"""A model that toughen has not trained, measured beside runs."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from toughen.data import source_name
from toughen.evaluation import Evaluator, ModelOptions, Preprocessing, Result, open_evaluator
from toughen.models import Fingerprint, Model, ModelInfo, model_label
from toughen.reports.measured import Measured
from toughen.reports.measured_run import MeasuredRun
from toughen.reports.measurement import MeasurementResult
from toughen.runs import RunFolder
from toughen.threats import Threat
from toughen.utils.errors import ToughenError
from toughen.utils.modules import own_autograd

HELD_OUT_BY_PEER = (
    "The test images are those that a run held out of its data. A model that was trained elsewhere may have seen "
    "them, and its figures would then be too high."
)


@dataclass(kw_only=True)
class MeasuredModel(Measured):
    """Any model that the loader takes. It is loaded to tell whether it is still the same, so that needs the data.

    Attributes:
        model: The model. `options` may give its weights and its preprocessing.
        default_threat: The threat for measurements that state none. By default it is the peer's, then the model's.
        peer: A run that it is compared with. If that has held out its test images, this is tested on those.
    """

    model: Model
    default_threat: Threat | None = None
    peer: Path | None = None
    _preprocessing: Preprocessing | None = field(default=None, init=False, repr=False)
    _own_data: str | None = field(default=None, init=False, repr=False)  # if it turns out to be a run's model

    @property
    def name(self) -> str:
        """Its name without any folders, or the class of a module."""
        if isinstance(self.model, str | PathLike):
            return model_label(str(self.model))
        return type(self.model).__name__

    @property
    def config(self) -> dict[str, Any]:
        chosen = {key: value for key, value in self.options.items() if key in ModelOptions.__optional_keys__}
        data = source_name(self.moved_data if self.protocol.data is None else self.protocol.data)
        settings = {"model": self.name, "data": data or self._own_data or "the given images", **chosen}
        return {key: value for key, value in settings.items() if value is not None}

    @property
    def history(self) -> list[dict[str, Any]]:
        return []

    @property
    def best_epoch(self) -> None:
        return None

    @property
    def image_size(self) -> str | None:
        return None if self.preprocessing is None else self.preprocessing.size

    @property
    def preprocessing(self) -> Preprocessing | None:
        """How images reach the model, once it has been opened or a score has been read."""
        scores = [kept.result for kept in self._kept.values() if isinstance(kept.result, Result)]
        return scores[0].preprocessing if scores else self._preprocessing

    @property
    def details(self) -> dict[str, Any]:
        return {} if self.preprocessing is None else {"input": str(self.preprocessing)}

    @property
    def has_weights(self) -> bool:
        return True

    @property
    def held_out(self) -> dict[str, int]:
        """The test images that the peer has held out of its data."""
        return {} if self._peer_folder is None else self._peer_folder.split_record().held_out

    @cached_property
    def model_stamp(self) -> dict[str, Any]:
        was_open = self._evaluator is not None
        with own_autograd():
            evaluator = self.open()
            fingerprint = Fingerprint.with_weights(evaluator.engine.module, evaluator.images.shape)
        if not was_open:
            self.close()
        return {"module": asdict(fingerprint)}

    def is_same_model(self, stamp: Mapping[str, Any]) -> bool | None:
        if self.display_only or "module" not in stamp:
            return None
        try:
            return Fingerprint(**self.model_stamp["module"]).matches(Fingerprint(**stamp["module"]))
        except ToughenError:
            return None

    @property
    def _info(self) -> ModelInfo:
        if self.default_threat is None and self._peer_folder is not None:
            return ModelInfo(exported_threat=ModelInfo(config=self._peer_folder.config()).threat)
        return ModelInfo(exported_threat=self.default_threat)

    @property
    def _peer_folder(self) -> RunFolder | None:
        if self.peer is None or not RunFolder(self.peer).has_config():
            return None
        return RunFolder(self.peer)

    def _with_run_warnings(self, result: MeasurementResult) -> MeasurementResult:
        return result  # if the model turns out to be a run's, the result has those already

    def _run_beside(self, name: str) -> MeasuredRun:
        return MeasuredRun(self.path.parent / name, options={"device": self.options.get("device")})

    def _open_evaluator(self, source: nn.Module | Path | None = None) -> Evaluator:
        options = self.options.copy()
        options["limit"] = self.protocol.limit
        options["checkpoint"] = self.protocol.checkpoint
        options["sources"] = source
        data = self.moved_data if self.protocol.data is None else self.protocol.data
        with own_autograd():
            evaluator = open_evaluator(self.model, data, options, self.protocol.seed, self.progress, self.held_out)
        self._preprocessing = evaluator.preprocessing
        if data is None:
            self._own_data = evaluator.info.config.get("data")
        return evaluator
