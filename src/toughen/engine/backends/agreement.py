"""Compares two ways to run a module: their logits, input gradients and weight gradients."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from toughen.models import Output
from toughen.utils.modules import buffers_kept, has_gradient_hooks
from toughen.utils.random import all_seeded, generator

type Forward = Callable[[Tensor], Output]

_NEGLIGIBLE_SHARE = 0.01  # of the largest tensor, since a bias before BatchNorm has only rounding for a gradient


class Tolerance(NamedTuple):
    """The relative errors that are allowed. A wrong fold, layout or address makes either about 1."""

    logits: float
    gradients: float

    @classmethod
    def of(cls, dtype: torch.dtype) -> Tolerance:
        """Return what rounding to `dtype` explains. It flips ReLUs, so gradients differ far more than logits do."""
        if dtype == torch.float32:
            return cls(logits=0.01, gradients=0.1)
        if dtype == torch.int8:
            return cls(logits=0.3, gradients=0.9)
        return cls(logits=0.15, gradients=0.6)


class Answer(NamedTuple):
    """What one way to run a module gives for a batch."""

    logits: Tensor
    input_gradient: Tensor
    weight_gradients: list[Tensor]


def require_agreement(
    candidate: Forward,
    reference: Forward,
    module: nn.Module,
    x: Tensor,
    tolerance: Tolerance,
    rows: int | None = None,
) -> None:
    """Raise a RuntimeError unless both give the same answer on `x`. The module's state is not changed.

    Args:
        candidate: The way to run `module` that is on trial.
        reference: The way that is trusted.
        module: Those of its weights that require a gradient are checked too.
        x: The images. Their gradient is checked if they require one.
        tolerance: How far the answers may differ.
        rows: Compare only so many images. The reference gets no others, so they must not affect each other.
    """
    expected = answer_of(reference, module, x[:rows], rows)
    require_same_answer(answer_of(candidate, module, x, rows), expected, tolerance)


def require_same_answer(actual: Answer, expected: Answer, tolerance: Tolerance) -> None:
    """Raise a RuntimeError that names the first part in which the answers differ."""
    if differ([actual.logits], [expected.logits], tolerance.logits):
        raise RuntimeError("its logits differ from the plain module's")
    if differ([actual.input_gradient], [expected.input_gradient], tolerance.gradients):
        raise RuntimeError("its gradients differ from the plain module's")
    if differ(actual.weight_gradients, expected.weight_gradients, tolerance.gradients):
        raise RuntimeError("its weights' gradients differ from the plain module's")


def differ(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    """Return whether any tensor's relative error is above `tolerance`, or NaN."""
    if not expected:
        return False
    pairs = zip(actual, expected, strict=True)
    errors = torch.stack([(first.float() - second.float()).norm(2) for first, second in pairs])
    norms = torch.stack([tensor.float().norm(2) for tensor in expected])
    return not (errors <= tolerance * norms.clamp(min=_NEGLIGIBLE_SHARE * norms.max())).all()


def answer_of(forward: Forward, module: nn.Module, x: Tensor, rows: int | None = None) -> Answer:
    """Return the logits of the first `rows` images, and the gradients of a fixed random combination of them."""
    x = x.detach().clone().requires_grad_(x.requires_grad)
    inputs = [x] if x.requires_grad else []
    if not has_gradient_hooks(module):  # the user's hooks must see only the gradients of training
        inputs += [weight for weight in module.parameters() if weight.requires_grad]
    with all_seeded(x.device, "check"), buffers_kept(module):
        logits = forward(x).logits[:rows]
        gradients = [torch.zeros_like(tensor) for tensor in inputs]
        if logits.requires_grad and inputs:
            combination = torch.empty_like(logits).normal_(generator=generator(x.device, "check"))
            gradients = list(torch.autograd.grad(logits, inputs, combination, materialize_grads=True))
    # The engine mends the entries that are not finite.
    gradients = [gradient.to_dense().nan_to_num(0, 0, 0) for gradient in gradients]
    input_gradient = gradients.pop(0) if x.requires_grad else torch.zeros_like(x)
    return Answer(logits.detach(), input_gradient[:rows], gradients)


def weights_to_differentiate(module: nn.Module) -> list[Tensor]:
    """Return the weights that a compiled or recorded pass gives gradients, or raise if it cannot."""
    weights: list[Tensor] = [weight for weight in module.parameters() if weight.requires_grad]
    if weights and has_gradient_hooks(module):  # they would run within the pass, and again after it
        raise RuntimeError("its parameters have gradient hooks")
    return weights


def gradients_of(outputs: list[Tensor], inputs: list[Tensor], grad_outputs: list[Tensor]) -> list[Tensor | None]:
    """Return each input's gradient in that input's memory layout, or None where it has none."""
    differentiable = [index for index, output in enumerate(outputs) if output.requires_grad]
    if not differentiable:  # no output depends on any input, so none has a gradient
        return [None for _ in inputs]
    gradients = torch.autograd.grad(
        [outputs[index] for index in differentiable],
        [tensor for tensor in inputs if tensor.requires_grad],
        [grad_outputs[index] for index in differentiable],
        allow_unused=True,
    )
    remaining = iter(gradients)
    return [_match_layout(next(remaining), tensor) if tensor.requires_grad else None for tensor in inputs]


def _match_layout(gradient: Tensor | None, tensor: Tensor) -> Tensor | None:
    if gradient is None or gradient.stride() == tensor.stride():
        return gradient
    return torch.empty_like(tensor).copy_(gradient)
