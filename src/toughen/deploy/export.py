"""Write a model for other runtimes. A file gets its name only once it has given the model's own answers."""

import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from toughen.data import ImageFormat
from toughen.deploy.formats import WRITERS, Scorer, Scores, is_our_export
from toughen.engine import Engine, EngineSettings
from toughen.evaluation import run_warnings
from toughen.models import ModelInfo, preprocessing_record
from toughen.runs import RunFolder, versions
from toughen.utils.atomic_io import cannot_write, storing
from toughen.utils.errors import ToughenError, brief
from toughen.utils.modules import copy_module
from toughen.utils.random import generator

log = logging.getLogger("toughen")

_TRACED_BATCH = 2
_CHECKED_BATCHES = (1, 3, 8)
_TOLERANCE = 1e-3  # of the largest score, or of 1


def export(module: nn.Module, image_format: ImageFormat, info: ModelInfo, out: Path) -> float:
    """Write a run's model in the format that `out` ends in, and return the largest error in the file's scores."""
    write = WRITERS.get(out.suffix.lower())
    if write is None:
        raise ToughenError(f"The format of {out} is unknown; end its name in {' or '.join(WRITERS)}.")
    if RunFolder(out.parent).owns(out.name):
        raise ToughenError(f"{out} is a run's own file; choose another name for --out.")
    if out.is_file() and out.stat().st_size > 0 and not is_our_export(out):
        raise ToughenError(f"{out} exists and is not an export of toughen; delete it, or choose another --out.")
    if not info.finished:  # the file would outlive any warning
        raise ToughenError(f"{info.path} has not finished training; run its train command again, then export it.")
    module = copy_module(module).cpu().float().eval()
    example = _probe_images(_TRACED_BATCH, image_format)
    metadata = _metadata(Engine(module, example, EngineSettings(fast=False)), image_format, info)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cannot_write(out, error) from None
    try:
        # The exporters warn at length of things that the comparison settles.
        with warnings.catch_warnings(action="ignore"):
            content, written = write(module, example, metadata)
            difference = _largest_difference(written, module, image_format, out)
    except ToughenError:
        raise
    except OSError as error:  # the exporters have temporary files
        raise cannot_write(out, error) from None
    except Exception as error:
        raise ToughenError(
            f"The model cannot be exported as {out.suffix} ({brief(error.__cause__ or error)}); make its forward "
            "pass free of branches on the data, or export it as .safetensors."
        ) from error
    with storing(out) as partial:
        partial.write_bytes(content)
    for warning in run_warnings(info):
        log.warning("Warning: %s", warning)
    return difference


def _probe_images(count: int, image_format: ImageFormat) -> Tensor:
    """Return smooth shapes under some grain, which reach more of a network than noise does."""
    draws = generator("cpu", "export", count)
    coarse = torch.rand(count, image_format.channels, 4, 4, generator=draws)
    shapes = interpolate(coarse, image_format.shape[1:], mode="bilinear")
    return shapes.lerp(torch.rand(shapes.shape, generator=draws), 0.1)


def _metadata(engine: Engine, image_format: ImageFormat, info: ModelInfo) -> dict[str, Any]:
    run_faults = run_warnings(info)
    # Programs that read format 1 stretch the whole image with the bilinear filter.
    is_plain = not image_format.resize.crops and image_format.resize.interpolation == "bilinear"
    return {
        "format": 1 if is_plain else 2,
        "class_names": list(info.class_names or map(str, range(engine.classes))),
        "input": {"layout": "NCHW", "dtype": "float32", "range": [0, 1]},
        "output": "probabilities" if engine.reader.probabilities else "logits",
        "preprocessing": preprocessing_record(image_format),
        "model": info.config.get("model"),
        "method": info.config["method"],
        "threat": {"norm": info.config["norm"], "eps": info.config["eps"]},
        "warnings": run_faults,
        "warning_codes": [warning.code for warning in run_faults],
        "versions": versions(),
    }


@torch.no_grad()
def _largest_difference(written: Scorer, module: nn.Module, image_format: ImageFormat, out: Path) -> float:
    largest = 0.0
    for count in _CHECKED_BATCHES:
        x = _probe_images(count, image_format)
        expected = Scores(module)(x)
        given = written(x)
        difference = float((given - expected).abs().max()) if given.shape == expected.shape else torch.inf
        if not difference <= _TOLERANCE * max(1.0, float(expected.abs().max())):
            raise ToughenError(
                f"{out} was not written, as its scores differ from the model's by {difference:.3g} on a batch of "
                f"{count}; remove whatever is random or keeps state in eval mode, or try another format."
            )
        largest = max(largest, difference)
    return largest
