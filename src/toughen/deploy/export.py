"""Write a model for other runtimes. A file gets its name only once it has given the model's own answers."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from toughen.data import ImageFormat
from toughen.deploy.formats import WRITERS, Scorer, Scores
from toughen.engine import Engine, EngineSettings
from toughen.runs import RunFolder, replacing, versions
from toughen.utils.errors import ToughenError, brief
from toughen.utils.modules import copy_module
from toughen.utils.random import generator

_FORMAT = 1
_TRACED_BATCH, _CHECKED_BATCHES = 2, (1, 3, 8)
_TOLERANCE = 1e-3  # of the largest score, or of 1


def _probe(count: int, form: ImageFormat) -> Tensor:
    """Smooth shapes under some grain, which reach more of a network than noise does."""
    source = generator("cpu", "export", count)
    shapes = interpolate(torch.rand(count, form.channels, 4, 4, generator=source), form.shape[1:], mode="bilinear")
    return shapes.lerp(torch.rand(shapes.shape, generator=source), 0.1)


def _metadata(
    engine: Engine, form: ImageFormat, names: Sequence[str] | None, config: Mapping[str, Any]
) -> dict[str, Any]:
    return {
        "format": _FORMAT,
        "class_names": list(names or map(str, range(engine.classes))),
        "input": {"layout": "NCHW", "dtype": "float32", "range": [0, 1]},
        "output": "probabilities" if engine.reader.probabilities else "logits",
        "preprocessing": {
            "channels": form.channels,
            "height": form.height,
            "width": form.width,
            "exif_transpose": True,
            "background": "white",
            "resize": "Pillow BILINEAR, no crop",
        },
        "model": config.get("model"),
        "method": config["method"],
        "threat": {"norm": config["norm"], "eps": config["eps"]},
        "versions": versions(),
    }


@contextmanager
def _hushed() -> Iterator[None]:
    """The exporters report at length on things that the comparison settles."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@torch.no_grad()
def _difference(written: Scorer, module: nn.Module, form: ImageFormat, out: Path) -> float:
    largest = 0.0
    for count in _CHECKED_BATCHES:
        expected, given = Scores(module)(x := _probe(count, form)), written(x)
        difference = float((given - expected).abs().max()) if given.shape == expected.shape else torch.inf
        if not difference <= _TOLERANCE * max(1.0, float(expected.abs().max())):
            raise ToughenError(
                f"{out} was not written, as its scores differ from the model's by {difference:.3g} on a batch of "
                f"{count}; remove whatever is random or keeps state in eval mode, or try another format."
            )
        largest = max(largest, difference)
    return largest


def export(
    module: nn.Module, form: ImageFormat, class_names: Sequence[str] | None, config: Mapping[str, Any], out: Path
) -> float:
    """Returns the largest difference between the file's scores and the model's."""
    if not (write := WRITERS.get(out.suffix.lower())):
        raise ToughenError(f"The format of {out} is unknown; end its name in {' or '.join(WRITERS)}.")
    if RunFolder(out.parent).owns(out.name):
        raise ToughenError(f"{out} is a run's own file; choose another name for --out.")
    module, example = copy_module(module).cpu().float().eval(), _probe(_TRACED_BATCH, form)
    metadata = _metadata(Engine(module, example, EngineSettings(fast=False)), form, class_names, config)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as partial, _hushed():
            return _difference(write(module, example, metadata, partial), module, form, out)
    except ToughenError:
        raise
    except OSError as error:
        raise ToughenError(f"Cannot write {out} ({error.strerror}); choose another --out.") from None
    except Exception as error:
        raise ToughenError(
            f"The model cannot be exported as {out.suffix} ({brief(error.__cause__ or error)}); make its forward "
            "pass free of branches on the data, or export it as .safetensors."
        ) from error
