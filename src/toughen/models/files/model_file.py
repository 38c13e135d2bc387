"""A model file as a module. Attacks search on a torch copy of its graph; verdicts come from the graph itself."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from toughen.models.files.batches import InBatches
from toughen.models.files.graph import Copy, Graph
from toughen.utils.errors import ToughenError, brief, unknown
from toughen.utils.modules import full_precision, own_autograd
from toughen.utils.random import generator, seeded

_PROBE_IMAGES = 3
_TOLERANCE = 1e-3  # of the outputs' norm
_TOLERANCE_IF_ROUNDED = 0.1


class ModelFile(nn.Module):
    """Takes NCHW pixels in [0, 1] at any batch size, whatever the file's graph takes.

    Attributes:
        graph: The file's own.
        copy: The torch module that stands in for it, once `prepare` has checked one.
        problem: Why there are no gradients, if there are none.
        gives_verdicts: Whether to run the graph itself even if there is a copy.
    """

    def __init__(self, path: Path, graph: Graph, output: str | None) -> None:
        super().__init__()
        # The engine takes a module's device and precision from its first weight, and the pixels are float32.
        self.anchor = nn.Parameter(torch.empty(0), requires_grad=False)
        self.path = path
        self.input = graph.input
        self.output = output
        self.graph = graph
        self.copy: nn.Module | None = None
        self.problem: str | None = None
        self.gives_verdicts = False
        self._copy_takes_any_batch = False
        self.eval()

    def forward(self, x: Tensor) -> Tensor | dict[str, Tensor]:
        if self.copy is None or self.gives_verdicts:
            outputs = self._run(self.graph, x, takes_any_batch=False)
        else:
            outputs = self._run(self.copy, x, self._copy_takes_any_batch)
        return outputs if self.output is None else outputs[self.output]

    def prepare(self, shape: Sequence[int]) -> None:
        """Check that the graph runs on images of `shape`, and look for a copy that agrees with it on those."""
        self._require_shape(shape)
        x = _probe_images(shape)
        with torch.no_grad(), full_precision(x.device), seeded(x.device, "model file"):
            try:
                expected = self._run(self.graph, x, takes_any_batch=False)
            except Exception as error:  # onnxruntime's errors have no base class of their own
                raise ToughenError(
                    f"{self.path} fails on {_as_text(shape)} images ({brief(error)}); check --image-size."
                ) from None
            if self.output is not None and self.output not in expected:
                raise unknown("output", self.output, expected)
            with warnings.catch_warnings(action="ignore"):  # the converter's doubts, which the check settles
                problem = self._find_copy(x, expected)
        self.problem = None if self.graph.is_differentiable else problem

    def _find_copy(self, x: Tensor, expected: dict[str, Tensor]) -> str | None:
        """Keep the first copy that gives the expected outputs. If none does, return the last one's fault."""
        problem = None
        try:
            for copy in self.graph.copies():
                try:
                    self._require_agreement(copy, x, expected)
                except Exception as error:
                    problem = brief(error)
                    continue
                self.copy = copy.module
                self._copy_takes_any_batch = copy.takes_any_batch
                return None
        except Exception as error:  # whatever the converter raises, the graph itself still runs
            problem = brief(error)
        return problem

    def _require_agreement(self, copy: Copy, x: Tensor, expected: dict[str, Tensor]) -> None:
        tolerance = _TOLERANCE_IF_ROUNDED if copy.is_rounded else _TOLERANCE
        with own_autograd():
            given = self._run(copy.module.eval(), x.clone().requires_grad_(), copy.takes_any_batch)
        for name, wanted in expected.items():
            if not wanted.is_floating_point():  # a class or an index, which a tie may change
                continue
            has_shape = given[name].shape == wanted.shape
            if not (has_shape and (given[name] - wanted).float().norm() <= tolerance * wanted.float().norm()):
                raise ValueError(f"the copy's {name} differs from the graph's")

    def _run(self, graph: nn.Module, x: Tensor, takes_any_batch: bool) -> dict[str, Tensor]:
        if self.input.batch is not None and not takes_any_batch:
            graph = InBatches(graph, self.input.batch)
        outputs: dict[str, Tensor] = graph(self.input.arrange(x))
        # A network without a linear head may leave a map of 1x1 for each class.
        return {name: output.flatten(1) if _is_padded_row(output) else output for name, output in outputs.items()}

    def _require_shape(self, shape: Sequence[int]) -> None:
        channels, height, width = self.input.shape
        if shape[0] == 1 and channels == 3:
            channels = 1
        wanted = [
            given if own is None else own for own, given in zip((channels, height, width), shape, strict=True)
        ]
        values = self.input.size("F")
        if wanted != list(shape) or values not in (None, math.prod(shape)):
            taken = f"{values} values" if values else f"{_as_text(wanted)} images"
            raise ToughenError(
                f"{self.path} takes {taken}, but these are {_as_text(shape)}; drop or change --image-size, or pass "
                "images like its own."
            )


@contextmanager
def giving_verdicts(module: nn.Module) -> Iterator[None]:
    """Have each model file in `module` answer with its own graph, and not with the copy that attacks search on."""
    files = [layer for layer in module.modules() if isinstance(layer, ModelFile)]
    for file in files:
        file.gives_verdicts = True
    try:
        yield
    finally:
        for file in files:
            file.gives_verdicts = False


def missing_gradients(module: nn.Module) -> str | None:
    """Return why a model file in `module` has no torch copy to give gradients, or None if there is no such file."""
    problems = (layer.problem for layer in module.modules() if isinstance(layer, ModelFile))
    return next(filter(None, problems), None)


def _probe_images(shape: Sequence[int]) -> Tensor:
    """Return images of unlike brightness and shapes, so that a copy which mixes them up is noticed."""
    draws = generator("cpu", "model file")
    coarse = torch.rand(_PROBE_IMAGES, shape[0], 4, 4, generator=draws)
    images = interpolate(coarse, tuple(shape[1:]), mode="bilinear")
    brightness = torch.linspace(0.3, 1, _PROBE_IMAGES).view(-1, 1, 1, 1)
    return brightness * images.lerp(torch.rand(images.shape, generator=draws), 0.1)


def _is_padded_row(output: Tensor) -> bool:
    return output.dim() > 2 and math.prod(output.shape[1:]) == max(output.shape[1:])


def _as_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
