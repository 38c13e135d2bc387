"""Write a model for other runtimes. A file gets its name only once it has given the model's own answers."""

import logging
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from toughen.data import ImageFormat
from toughen.deploy.folders import require_replaceable, write_folder
from toughen.deploy.formats import STATE_DICT_SUFFIXES, WRITERS, Scorer, Scores, is_our_export, split_normalisation
from toughen.engine import Engine, EngineSettings
from toughen.evaluation import Preprocessing, run_warnings
from toughen.models import METADATA_FILE, LoadedModel, ModelInfo, model_label, preprocessing_record, weights_key
from toughen.runs import RunFolder, versions
from toughen.utils.atomic_io import PARTIAL_SUFFIX, cannot_write, storing
from toughen.utils.errors import ToughenError, brief
from toughen.utils.modules import copy_module, set_mode
from toughen.utils.random import generator

log = logging.getLogger("toughen")

_FILE_SUFFIX = re.compile(r"\.[a-z][a-z0-9]*", re.IGNORECASE)
_TRACED_BATCH = 2
_CHECKED_BATCHES = (1, 3, 8)
_TOLERANCE = 1e-3  # of the largest score, or of 1


def export(loaded: LoadedModel, out: Path) -> float:
    """Write a run's model in the format that `out` ends in, and return the largest error in the export's scores."""
    info = loaded.info
    image_format = info.image_format
    assert image_format is not None, "every run has one"
    is_folder = _names_a_folder(out)
    if is_folder:
        require_replaceable(out)
    else:
        _require_usable_file(out)
    if not info.finished:  # the file would outlive any warning
        raise ToughenError(f"{info.path} has not finished training; run its train command again, then export it.")
    module = set_mode(copy_module(loaded.module(image_format.shape)).cpu().float(), training=False)
    example = _probe_images(_TRACED_BATCH, image_format)
    engine = Engine(module, example, EngineSettings(fast=False), expected_classes=info.classes)
    metadata = _metadata(engine, image_format, info)
    scores = Scores(module, engine.reader.choice)

    with _explaining(out):
        if is_folder:
            out.resolve().parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(PARTIAL_SUFFIX, dir=out.resolve().parent) as draft:
                written = write_folder(info, scores, image_format, metadata, Path(draft))
                difference = _largest_difference(written, scores, image_format, out)
                _move_files(Path(draft), out)
        else:
            out.parent.mkdir(parents=True, exist_ok=True)
            content, written = WRITERS[out.suffix.lower()](scores, example, metadata)
            difference = _largest_difference(written, scores, image_format, out)
            with storing(out) as partial:
                partial.write_bytes(content)

    if out.suffix.lower() in STATE_DICT_SUFFIXES and split_normalisation(module)[1] is not None:
        preprocessing = Preprocessing.of(image_format, resized=True, module=module)
        log.warning("%s holds the network without its normalisation. Its input is %s.", out, preprocessing)
    for warning in run_warnings(info):
        log.warning("Warning: %s", warning)
    return difference


def _names_a_folder(out: Path) -> bool:
    """Return whether `out` has no file's ending. "resnet18.a1_in1k" and "hardened-1.2" have none."""
    if out.suffix.lower() in WRITERS:
        return False
    return out.is_dir() or _FILE_SUFFIX.fullmatch(out.suffix) is None


def _require_usable_file(out: Path) -> None:
    if out.suffix.lower() not in WRITERS:
        raise ToughenError(
            f"The format of {out} is unknown; end its name in {' or '.join(WRITERS)}, or name a folder."
        )
    if RunFolder(out.parent).owns(out.name):
        raise ToughenError(f"{out} is a run's own file; choose another name for --out.")
    if out.is_file() and out.stat().st_size > 0 and not is_our_export(out):
        raise ToughenError(f"{out} exists and is not an export of toughen; delete it, or choose another --out.")


@contextmanager
def _explaining(out: Path) -> Iterator[None]:
    """Turn whatever an exporter raises into a sentence."""
    try:
        # The exporters warn at length of things that the comparison settles.
        with warnings.catch_warnings(action="ignore"):
            yield
    except ToughenError:
        raise
    except OSError as error:
        raise cannot_write(out, error) from None
    except Exception as error:
        raise ToughenError(
            f"The model cannot be exported as {out.name} ({brief(error.__cause__ or error)}); make its forward "
            "pass free of branches on the data, or export it as .safetensors."
        ) from error


def _move_files(draft: Path, out: Path) -> None:
    """Move the files one by one, so that whatever the user has added to an earlier export stays."""
    out.mkdir(exist_ok=True)
    # The metadata goes first, as it marks a folder that the next attempt may write to.
    for file in sorted(draft.iterdir(), key=lambda file: file.name != METADATA_FILE):
        shutil.move(file, out / file.name)
        shutil.copymode(out / METADATA_FILE, out / file.name)  # safetensors lets only the owner read its files


def _probe_images(count: int, image_format: ImageFormat) -> Tensor:
    """Return smooth shapes under some grain, which reach more of a network than noise does."""
    draws = generator("cpu", "export", count)
    coarse = torch.rand(count, image_format.channels, 4, 4, generator=draws)
    shapes = interpolate(coarse, image_format.shape[1:], mode="bilinear")
    return shapes.lerp(torch.rand(shapes.shape, generator=draws), 0.1)


def _metadata(engine: Engine, image_format: ImageFormat, info: ModelInfo) -> dict[str, Any]:
    run_faults = run_warnings(info)
    model = info.config.get("model")
    # Programs that read format 1 stretch the whole image with the bilinear filter.
    is_plain = not image_format.resize.crops and image_format.resize.interpolation == "bilinear"
    return {
        "format": 1 if is_plain else 2,
        "class_names": list(info.class_names or map(str, range(engine.classes))),
        "input": {"layout": "NCHW", "dtype": "float32", "range": [0, 1]},
        "output": "probabilities" if engine.reader.probabilities else "logits",
        "preprocessing": preprocessing_record(image_format),
        "model": None if model is None else model_label(model),
        "method": info.config["method"],
        "threat": {"norm": info.config["norm"], "eps": info.config["eps"]},
        "warnings": run_faults,
        "warning_codes": [warning.code for warning in run_faults],
        "weights_key": weights_key(engine.module.state_dict()),
        "versions": versions(),
    }


@torch.no_grad()
def _largest_difference(written: Scorer, scores: Scores, image_format: ImageFormat, out: Path) -> float:
    largest = 0.0
    for count in _CHECKED_BATCHES:
        x = _probe_images(count, image_format)
        expected = scores(x)
        given = written(x)
        difference = float((given - expected).abs().max()) if given.shape == expected.shape else torch.inf
        if not difference <= _TOLERANCE * max(1.0, float(expected.abs().max())):
            raise ToughenError(
                f"{out} was not written, as its scores differ from the model's by {difference:.3g} on a batch of "
                f"{count}; remove whatever is random or keeps state in eval mode, or try another format."
            )
        largest = max(largest, difference)
    return largest
