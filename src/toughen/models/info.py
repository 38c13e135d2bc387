"""All that is known of a model besides its weights."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toughen.data import ImageFormat, Levels, Resize, SplitRecord, require_usable_sides
from toughen.runs import RunFolder
from toughen.threats import Threat
from toughen.utils.errors import ToughenError, brief

METADATA_KEY = "toughen"  # under which an exported file describes its model, as JSON
_EXPORT_FORMATS = (1, 2)


@dataclass(frozen=True)
class ModelInfo:
    """The defaults describe a model of which nothing is known."""

    image_format: ImageFormat | None = None  # the size of its input, and how images are resized to that
    class_names: tuple[str, ...] | None = None  # of its outputs, in order; ImageNet's list their synonyms
    record: SplitRecord = field(default_factory=SplitRecord)  # the images that it has seen, and those held out
    config: Mapping[str, Any] = field(default_factory=dict)  # of its run, as config.toml holds it
    history: Sequence[Mapping[str, Any]] = ()  # the lines of its run's metrics.jsonl
    finished: bool = True
    path: Path | None = None  # of its run, if that is stored
    classes: int | None = None  # that it was trained on
    commits: Mapping[str, str] = field(default_factory=dict)  # of its training data on the Hub, by that set's name
    weights_key: str | None = None  # from an export, to recognise its run by
    exported_threat: Threat | None = None  # from the metadata of an export, which has no config
    exported_method: str | None = None  # likewise
    notes: Mapping[str, str] = field(default_factory=dict)  # on choices made in loading it, by a warning's code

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
            classes=metadata.classes,
            commits=metadata.commits or {},
        )

    @classmethod
    def of_export(cls, text: str | bytes, origin: object) -> ModelInfo:
        """Read the JSON that an exported file holds under `METADATA_KEY`. `origin` names the file in a refusal."""
        try:
            metadata = json.loads(text)
            if metadata["format"] not in _EXPORT_FORMATS:
                raise ToughenError(f"{origin} has metadata of format {metadata['format']}; upgrade toughen.")
            names = tuple(map(str, metadata["class_names"]))
            is_unnamed = names == tuple(map(str, range(len(names))))
            return cls(
                image_format=_exported_format(metadata["preprocessing"], origin),
                class_names=None if is_unnamed else names,
                history=[
                    {"warning": str(warning), "warning_code": str(code)}
                    for warning, code in zip(
                        metadata.get("warnings", ()), metadata.get("warning_codes", ()), strict=True
                    )
                ],
                weights_key=str(metadata.get("weights_key", "")),
                exported_threat=Threat(metadata["threat"]["norm"], metadata["threat"]["eps"]),
                exported_method=str(metadata["method"]) if "method" in metadata else None,
            )
        except ToughenError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ToughenError(f"The metadata of {origin} is damaged ({brief(error)}); export it again.") from None

    @property
    def threat(self) -> Threat | None:
        """The threat that the model was trained for."""
        if "norm" not in self.config:
            return self.exported_threat
        return Threat(self.config["norm"], self.config["eps"])


def preprocessing_record(image_format: ImageFormat) -> dict[str, Any]:
    """Return how images are prepared, as plain data for an export's metadata."""
    resize = image_format.resize
    size = image_format.shape[1:]
    scaled_height, scaled_width = resize.target(size)
    return {
        "channels": image_format.channels,
        "height": image_format.height,
        "width": image_format.width,
        "exif_transpose": True,
        "bits": image_format.bits,
        "depth": image_format.levels.depth,
        "background": image_format.levels.background or "white",
        "resize": "Pillow BILINEAR, no crop" if resize == Resize() else resize.describe(size),
        "scaled_height": scaled_height,
        "scaled_width": scaled_width,
        **resize._asdict(),
    }


def _exported_format(preprocessing: Mapping[str, Any], origin: object) -> ImageFormat:
    """Read `preprocessing_record` back. Older exports lack the fields of `Resize`, as they all stretched."""
    channels, height, width = (int(preprocessing[key]) for key in ("channels", "height", "width"))
    require_usable_sides((height, width), origin)
    # An export always names a background. White is also what a run has that saw no transparent image.
    background = preprocessing.get("background")
    levels = Levels(preprocessing.get("depth"), None if background == "white" else background)
    resize = Resize.from_dict({key: preprocessing[key] for key in Resize._fields if key in preprocessing})
    return ImageFormat(channels, height, width, preprocessing.get("bits", 8), levels, resize)
