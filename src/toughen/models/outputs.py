"""Turn whatever a module returns into logits, and features where they are wanted."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from toughen.models.features import ArgumentTap, LayerTap, Tap, find_features, find_head
from toughen.models.shape_errors import explain_shape_errors
from toughen.models.trace import Trace
from toughen.utils.errors import ToughenError

LAST_FEATURES = "auto"
SQUASHES = {"softmax", "exp", "sigmoid", "tanh"}


class Output(NamedTuple):
    logits: Tensor
    features: Tensor | None


def scores_of(output: Any) -> Tensor:
    """The class scores, from a tensor, a tuple that starts with them, or an object with `logits`."""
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
    with explain_shape_errors(x), torch.no_grad(), Trace(x) as trace:
        output = module(x)
    scores = scores_of(output)
    if scores.dim() != 2 or len(scores) != len(x) or scores.shape[1] < 2 or not scores.is_floating_point():
        raise ToughenError(
            f"The model returns {scores.dtype} of shape {tuple(scores.shape)} for {len(x)} images; "
            "it must return one row of at least 2 float scores for each image."
        )
    return trace, scores


@dataclass(frozen=True)
class OutputReader:
    classes: int
    probabilities: bool
    softmax: Tap | None  # or argmax. Its input is the logits, also where the probabilities underflow
    squashed: bool  # the logits go through something that saturates, and cannot be had from before it
    features: Tap | None = None

    @classmethod
    def of(cls, module: nn.Module, x: Tensor) -> Self:
        """Look at one forward pass, in the module's present mode."""
        trace, scores = _trace(module, x)
        head = find_head(trace, scores)
        after_head = [
            call for call in takewhile(lambda call: call is not head, trace.leading_to(scores)) if call.args
        ]
        sums_to_one = bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-3).all())
        for call in after_head if sums_to_one else ():
            is_last = call.name == "argmax" or (call.name == "softmax" and call.result is scores)
            if is_last and call.args[0].shape == scores.shape:
                return cls(scores.shape[1], True, ArgumentTap.at(call, trace), squashed=False)
        squashed = any(call.name in SQUASHES and call.result.numel() == scores.numel() for call in after_head)
        return cls(scores.shape[1], sums_to_one, None, squashed)

    def tapping(self, layer: str, module: nn.Module, x: Tensor) -> Self:
        """A reader that also returns the output of `layer`, or the last features for `LAST_FEATURES`."""
        if layer == LAST_FEATURES:
            return replace(self, features=find_features(*_trace(module, x)))
        reader = replace(self, features=LayerTap.named(layer, module))
        with torch.no_grad():
            if reader(module, x).features is None:
                raise ToughenError(f"The layer {layer!r} does not run in a forward pass; name another.")
        return reader

    def __call__(self, module: nn.Module, x: Tensor) -> Output:
        before_softmax: list[Tensor] = []
        features: list[Tensor] = []
        with (
            self.softmax.listen(module, before_softmax) if self.softmax else nullcontext(),
            self.features.listen(module, features) if self.features else nullcontext(),
        ):
            logits = scores_of(module(x.clone()))  # cloned, as some modules normalise in place
        if before_softmax:
            logits = before_softmax[0]
        logits = torch.atleast_2d(logits)  # a module that ends in squeeze() drops a batch of one
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.probabilities and not before_softmax:
            logits = (logits + torch.finfo(logits.dtype).tiny).log()
        return Output(logits, features[0] if features else None)
