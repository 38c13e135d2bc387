"""Turn whatever a module returns into logits, and features where they are wanted."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from toughen.models.activation import (
    Activation,
    EarlyLogits,
    activations,
    final_calls,
    plain_name,
    squashing_calls,
    two_logits,
)
from toughen.models.features import FunctionInputHook, Hook, LayerOutputHook, find_features
from toughen.models.files import giving_verdicts
from toughen.models.several_outputs import OutputChoice
from toughen.models.shape_errors import explain_shape_errors
from toughen.models.trace import Call, Trace
from toughen.utils.errors import ToughenError

LAST_FEATURES = "auto"


class Output(NamedTuple):
    """The result of a forward pass. It has features only if they were asked for."""

    logits: Tensor
    features: Tensor | None


def _trace(module: nn.Module, x: Tensor) -> tuple[Trace, Any]:
    """Run `module` on `x`, and return the calls that it made and what it returned."""
    with explain_shape_errors(x), torch.no_grad(), Trace(x) as trace:
        return trace, module(x)


def _find_softmax(calls: Sequence[Call], scores: Tensor) -> Call | None:
    """Return the softmax or argmax among `calls` that turns the logits into `scores`, if there is one."""
    for call in reversed(calls):
        is_last = call.name == "argmax" or (call.name == "softmax" and call.result is scores)
        if is_last and call.args and call.args[0].shape == scores.shape:
            return call
    return None


def _is_in_unit_range(scores: Tensor) -> bool:
    return not ((scores < 0) | (scores > 1)).any()


def _is_one_probability(
    module: nn.Module, x: Tensor, choice: OutputChoice, scores: Tensor, activation: Activation | None
) -> bool:
    """Return whether a model's single output is a probability. Otherwise it is a logit."""
    if activation is not None:
        least, greatest = activation.output_range()
        if 0 <= least < 0.5 < greatest <= 1:
            return True
        if least < 0 < greatest:
            return False
        raise ToughenError(
            f"The model's one output runs from {least:.3g} to {greatest:.3g}, so it is unclear where its class "
            "changes; return a logit, a probability, or one score for each of the two classes."
        )
    # The last steps are hidden or tangled. A logit leaves [0, 1] on inputs far outside the usual ones.
    with torch.no_grad(), suppress(RuntimeError, ValueError, AssertionError):
        scores = torch.cat([scores, *(choice.pick(module(scale * (x - 0.5))) for scale in (1e3, -1e3))])
    return _is_in_unit_range(scores)


@dataclass(frozen=True)
class OutputReader:
    """Runs a module and returns logits, whatever form its output has.

    Attributes:
        choice: Which of the module's outputs holds its scores.
        classes: The number of classes that the module scores. A module with one output has two.
        probabilities: Whether the module returns probabilities.
        early_logits: The logits from before a final activation that can saturate, if the module has one.
        reads_early: Whether those are returned. They are the model's logits if it ends in a sigmoid or the like.
        squashes: The name and the shape for one image of each call that can saturate, if there are no early logits.
        logit_hook: Captures the input of a final softmax or argmax, which is exact where probabilities underflow.
        feature_hook: Captures the features, if they are wanted.
    """

    choice: OutputChoice
    classes: int
    probabilities: bool
    early_logits: EarlyLogits | None = None
    reads_early: bool = False
    squashes: frozenset[tuple[str, tuple[int, ...]]] = frozenset()
    logit_hook: Hook | None = None
    feature_hook: Hook | None = None

    @classmethod
    def of(cls, module: nn.Module, x: Tensor, expected_classes: int | None = None) -> Self:
        """Return the reader for `module`, or raise if that is no classifier.

        Args:
            module: It runs once, in its present mode.
            x: A few images.
            expected_classes: How many classes the data has, which tells the logits from other outputs.
        """
        trace, returned = _trace(module, x)
        choice = OutputChoice.of(returned, trace, len(x), expected_classes)
        output = choice.pick(returned)
        scores = output.reshape(len(x), -1).clone()
        classes = max(2, scores.shape[1])
        calls = final_calls(trace, output)
        squashing = squashing_calls(calls, classes)
        candidates = [
            activation
            for activation in activations(trace, calls, output, len(x))
            if activation.width == classes or (activation.width, classes) == (1, 2)
            if activation.source.result.shape[:1] == (len(x),)  # a module may work on parts of the batch
        ]

        if scores.shape[1] > 1:
            probabilities = _is_in_unit_range(scores) and bool(((scores.sum(1) - 1).abs() < 1e-3).all())
        elif calls and not (squashing or candidates):
            probabilities = False
        else:
            probabilities = _is_one_probability(module, x, choice, output, candidates[0] if candidates else None)
        reader = cls(choice, classes, probabilities)

        softmax = _find_softmax(calls, output) if probabilities else None
        if softmax is not None:
            reader = replace(reader, logit_hook=FunctionInputHook.at(softmax, trace))
            squashing = [call for call in squashing if call is not softmax]
            candidates = [activation for activation in candidates if activation.calls[0] is not softmax]
        return reader._with_early_logits(candidates, squashing, trace)

    def _with_early_logits(self, candidates: Sequence[Activation], squashing: Sequence[Call], trace: Trace) -> Self:
        """Return a reader that knows the first activation that can be undone, or else what can saturate."""
        for activation in candidates:
            with torch.no_grad():
                early = activation.early_logits(trace, self._with_two_columns)
                least, greatest = activation.output_range()
            if early is not None:
                ends_in_sigmoid = any(plain_name(call.func) in ("sigmoid", "softmax") for call in activation.calls)
                gives_chances = (
                    self.probabilities or (ends_in_sigmoid and least >= 0) or (least, greatest) == (0, 1)
                )
                return replace(self, early_logits=early, reads_early=gives_chances and self.logit_hook is None)
        squashes = frozenset((plain_name(call.func), tuple(call.result.shape[1:])) for call in squashing)
        return replace(self, squashes=squashes)

    @property
    def can_saturate(self) -> bool:
        """Whether a function that can saturate follows the logits, apart from a final softmax."""
        return self.early_logits is not None or bool(self.squashes)

    def unsaturated(self) -> Self:
        """Return a reader of the logits from before the final activation, which is what an attack needs."""
        if self.early_logits is None:
            return self
        return replace(self, reads_early=True, logit_hook=None)

    def with_features(self, layer: str, module: nn.Module, x: Tensor) -> Self:
        """Return a reader that also returns features.

        Args:
            layer: The name of a submodule, or `LAST_FEATURES` for the features before the head.
            module: The classifier.
            x: A few images, on which the layer is looked for.
        """
        if layer == LAST_FEATURES:
            trace, returned = _trace(module, x)
            return replace(self, feature_hook=find_features(trace, self.choice.pick(returned)))
        reader = replace(self, feature_hook=LayerOutputHook.named(layer, module))
        with torch.no_grad():
            if reader(module, x).features is None:
                raise ToughenError(f"The layer {layer!r} does not run in a forward pass; name another.")
        return reader

    def scores(self, output: Any, images: int) -> Tensor:
        """Return what the module has returned for that many images, with one column for each class."""
        rows = self.choice.pick(output).reshape(images, -1)  # `squeeze()` drops a batch of one
        return self._with_two_columns(rows)

    def verdict(self, module: nn.Module, x: Tensor) -> Tensor:
        """Return the module's own scores for `x`. A model file gives them from its own graph, never from a copy."""
        with giving_verdicts(module):
            return self.scores(module(x), len(x))

    def __call__(self, module: nn.Module, x: Tensor) -> Output:
        """Run `module` on `x`, and return its logits in at least float32, and its features if they are wanted."""
        early = self.early_logits if self.reads_early else None
        logit_hook = early.hook if early else self.logit_hook
        captured: list[Tensor] = []
        features: list[Tensor] = []
        with ExitStack() as hooks:
            if logit_hook:
                hooks.enter_context(logit_hook.capture(module, captured))
            if self.feature_hook:
                hooks.enter_context(self.feature_hook.capture(module, features))
            output = module(x.clone())  # cloned, as some modules normalise in place

        # A branch that the probe did not take may have given the hook another tensor.
        if captured and captured[0].numel() == len(x) * (early.width if early else self.classes):
            logits = _in_float32(captured[0])
            logits = early.of(logits) if early else logits.reshape(len(x), -1)
        else:
            logits = _in_float32(self.scores(output, len(x)))
            if self.probabilities:
                logits = (logits + torch.finfo(logits.dtype).tiny).log()
        return Output(logits, features[0] if features else None)

    def _with_two_columns(self, scores: Tensor) -> Tensor:
        if self.probabilities and scores.shape[1] == 1:
            return torch.cat([1 - scores, scores], 1)
        return two_logits(scores)


def _in_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
