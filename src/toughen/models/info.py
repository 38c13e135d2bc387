"""All that is known of a model besides its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toughen.data import ImageFormat, SplitRecord
from toughen.runs import RunFolder
from toughen.threats import Threat


@dataclass(frozen=True)
class ModelInfo:
    """The defaults describe a model of which nothing is known."""

    image_format: ImageFormat | None = None
    class_names: tuple[str, ...] | None = None
    record: SplitRecord = field(default_factory=SplitRecord)  # the images that it has seen, and those held out
    config: Mapping[str, Any] = field(default_factory=dict)  # of its run, as config.toml holds it
    history: Sequence[Mapping[str, Any]] = ()  # the lines of its run's metrics.jsonl
    finished: bool = True
    path: Path | None = None  # of its run, if that is stored

    @classmethod
    def of_run(cls, folder: RunFolder) -> ModelInfo:
        """Read what a stored run knows."""
        metadata = folder.metadata()
        return cls(
            image_format=folder.image_format(),
            class_names=tuple(metadata.class_names) if metadata.class_names else None,
            record=folder.split_record(),
            config=folder.config(),
            history=folder.metrics(),
            finished=metadata.finished,
            path=folder.path,
        )

    @property
    def threat(self) -> Threat | None:
        """The threat that the model was trained for."""
        if "norm" not in self.config:
            return None
        return Threat(self.config["norm"], self.config["eps"])
