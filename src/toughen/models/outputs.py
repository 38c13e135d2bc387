"""Turn whatever a module returns into logits, and features where they are wanted."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from toughen.models.features import FunctionInputHook, Hook, LayerOutputHook, find_features, find_head
from toughen.models.shape_errors import explain_shape_errors
from toughen.models.trace import Call, Trace
from toughen.utils.errors import ToughenError

LAST_FEATURES = "auto"
SQUASHES = {"softmax", "exp", "sigmoid", "tanh"}  # the functions that can saturate


class Output(NamedTuple):
    """The result of a forward pass. It has features only if they were asked for."""

    logits: Tensor
    features: Tensor | None


def scores_of(output: Any) -> Tensor:
    """Return the class scores, from a tensor, a tuple that starts with them, or an object with `logits`."""
    if isinstance(output, Mapping):
        output = output.get("logits", output)
    elif hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor):
        raise ToughenError(
            f"The model returns a {type(output).__name__}; it must return a tensor of logits, "
            "or an object that holds one as `logits`."
        )
    return output


def _trace(module: nn.Module, x: Tensor) -> tuple[Trace, Tensor]:
    """Run `module` on `x`, and return the calls that it made and its scores. Raise if it is no classifier."""
    with explain_shape_errors(x), torch.no_grad(), Trace(x) as trace:
        output = module(x)
    scores = scores_of(output)
    if scores.dim() != 2 or len(scores) != len(x) or scores.shape[1] < 2 or not scores.is_floating_point():
        raise ToughenError(
            f"The model returns {scores.dtype} of shape {tuple(scores.shape)} for {len(x)} images; "
            "it must return one row of at least 2 float scores for each image."
        )
    return trace, scores


def _calls_after_head(trace: Trace, scores: Tensor) -> list[Call]:
    """Return the calls between the last weighted layer and `scores`, last first."""
    head = find_head(trace, scores)
    calls = takewhile(lambda call: call is not head, trace.leading_to(scores))
    return [call for call in calls if call.args]


def _find_softmax(calls: list[Call], scores: Tensor) -> Call | None:
    """Return the softmax or argmax among `calls` that turns the logits into `scores`, if there is one."""
    for call in calls:
        is_last = call.name == "argmax" or (call.name == "softmax" and call.result is scores)
        if is_last and call.args[0].shape == scores.shape:
            return call
    return None


@dataclass(frozen=True)
class OutputReader:
    """Runs a module and returns logits, whatever form its output has.

    Attributes:
        classes: The number of classes that the module scores.
        probabilities: Whether the module returns probabilities.
        squashed: Whether the logits go through a function that saturates, and cannot be had from before it.
        logit_hook: Captures the input of a final softmax or argmax, which is exact where probabilities underflow.
        feature_hook: Captures the features, if they are wanted.
    """

    classes: int
    probabilities: bool
    squashed: bool = False
    logit_hook: Hook | None = None
    feature_hook: Hook | None = None

    @classmethod
    def of(cls, module: nn.Module, x: Tensor) -> Self:
        """Return the reader for `module`, from one forward pass on `x` in the module's present mode."""
        trace, scores = _trace(module, x)
        classes = scores.shape[1]
        after_head = _calls_after_head(trace, scores)
        probabilities = bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-3).all())
        softmax = _find_softmax(after_head, scores) if probabilities else None
        if softmax is not None:
            return cls(classes, probabilities, logit_hook=FunctionInputHook.at(softmax, trace))
        squashed = any(call.name in SQUASHES and call.result.numel() == scores.numel() for call in after_head)
        return cls(classes, probabilities, squashed)

    def with_features(self, layer: str, module: nn.Module, x: Tensor) -> Self:
        """Return a reader that also returns features.

        Args:
            layer: The name of a submodule, or `LAST_FEATURES` for the features before the head.
            module: The classifier.
            x: A few images, on which the layer is looked for.
        """
        if layer == LAST_FEATURES:
            trace, scores = _trace(module, x)
            return replace(self, feature_hook=find_features(trace, scores))
        reader = replace(self, feature_hook=LayerOutputHook.named(layer, module))
        with torch.no_grad():
            if reader(module, x).features is None:
                raise ToughenError(f"The layer {layer!r} does not run in a forward pass; name another.")
        return reader

    def __call__(self, module: nn.Module, x: Tensor) -> Output:
        """Run `module` on `x`, and return its logits in at least float32, and its features if they are wanted."""
        before_softmax: list[Tensor] = []
        features: list[Tensor] = []
        with (
            self.logit_hook.capture(module, before_softmax) if self.logit_hook else nullcontext(),
            self.feature_hook.capture(module, features) if self.feature_hook else nullcontext(),
        ):
            logits = scores_of(module(x.clone()))  # cloned, as some modules normalise in place
        if before_softmax:
            logits = before_softmax[0]
        logits = torch.atleast_2d(logits)  # a module that ends in squeeze() drops a batch of one
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.probabilities and not before_softmax:
            logits = (logits + torch.finfo(logits.dtype).tiny).log()
        return Output(logits, features[0] if features else None)
