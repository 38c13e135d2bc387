"""What a model does to its logits after its last layer, such as a sigmoid, and how to read them from before it.

No list of functions could be complete. So those calls are replayed on made-up logits, which shows where they put
the boundary between classes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from toughen.models.features import HEADS, FunctionOutputHook
from toughen.models.trace import Call, Trace, tensors_among

SMOOTH_SQUASHES = {"softmax", "exp", "sigmoid", "expit", "tanh", "erf"}
HARD_SQUASHES = {"clamp", "clip", "clamp_min", "clamp_max", "hardsigmoid", "hardtanh", "relu", "relu6"}
_HARMLESS = {
    *("add", "sub", "rsub", "mul", "div", "truediv", "true_divide", "neg", "sum", "mean", "batch_norm", "dropout"),
    *("cat", "concat", "stack", "hstack", "split", "chunk", "unbind", "getitem", "setitem", "get", "index_select"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "t", "expand", "repeat"),
    *("clone", "contiguous", "to", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda"),
    *("zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "new_zeros", "new_ones"),
    *("radd", "rmul", "adaptive_avg_pool2d", "avg_pool2d", "log_softmax"),
    *("detach", "round", "floor", "ceil", "trunc"),  # these are for BPDA
}
_FAR = 1e6  # a logit that saturates any activation
_SCALES = (1e-4, 1e-2, 1.0, 30.0, 1e3)
_BISECTIONS = 60


@dataclass(frozen=True)
class EarlyLogits:
    """The logits from before a model's final activation, which put the classes in the same order.

    Attributes:
        hook: Captures them.
        width: Their number for each image. It is 1 if a single logit decides between two classes.
        sign: -1 if the activation turns their order round.
        threshold: The value at which a single logit changes the class.
        floor: All logits under this one give the same score, so that the first of their classes wins.
        ceiling: So do all over this one.
    """

    hook: FunctionOutputHook
    width: int
    sign: int
    threshold: float = 0.0
    floor: float = -math.inf
    ceiling: float = math.inf

    def of(self, captured: Tensor) -> Tensor:
        """Return the logits, from what the hook has captured."""
        return two_logits(self.sign * (captured.reshape(-1, self.width) - self.threshold))


def two_logits(scores: Tensor) -> Tensor:
    """Return a single logit z as (0, z), whose softmax is its sigmoid. Wider scores stay as they are."""
    if scores.shape[1] > 1:
        return scores
    return torch.cat([torch.zeros_like(scores), scores], 1)


def plain_name(func: Callable[..., Any]) -> str:
    """Return one name for a function, its operator, its in-place form and its form in an exported program."""
    return getattr(func, "__name__", "").partition(".")[0].strip("_").removeprefix("special_")


def final_calls(trace: Trace, output: Tensor) -> list[Call]:
    """Return the calls on the way to `output` that no weighted layer follows, in order. A head is one of them."""
    leading = trace.leading_to(output)
    hidden: set[Call] = set()
    for call in leading:
        if any(consumer in hidden or _is_layer(consumer, trace, output) for consumer in call.consumers):
            hidden.add(call)
    return [call for call in reversed(leading) if call not in hidden]


def squashing_calls(calls: Sequence[Call], classes: int) -> list[Call]:
    """Return those of the final `calls` that are known to saturate. A ReLU on a feature map is no fault."""
    squashing = []
    for call in calls:
        name = plain_name(call.func)
        is_narrow = call.result.dim() > 0 and call.result[0].numel() <= classes
        if name in SMOOTH_SQUASHES or (name in HARD_SQUASHES and is_narrow):
            squashing.append(call)
    return squashing


def _is_layer(call: Call, trace: Trace, output: Tensor) -> bool:
    """Return whether `call` weighs features, where a layer that regroups probabilities does not."""
    source = call.source
    reads_rows = source is not None and source.result.dim() == 2
    if source and reads_rows and (plain_name(source.func) == "softmax" or source.result.shape[1] == 1):
        return False
    if plain_name(call.func) in HEADS:
        return True
    constants = [tensor for tensor in tensors_among(call.args) if not trace.depends_on_images(tensor)]
    return any(tensor.dim() > 1 and tensor.numel() > output.numel() for tensor in constants)


@dataclass(frozen=True)
class Activation:
    """The calls between one tensor of a traced pass and the model's output, as a function that can run again."""

    source: Call  # it made that tensor
    calls: list[Call]
    output: Tensor
    images: int

    @property
    def width(self) -> int:
        """The number of values that go in for each image."""
        return self.source.result.numel() // self.images

    def __call__(self, values: Tensor) -> Tensor:
        """Return the model's output, a row for each image, if that tensor had held these rows of `values`."""
        traced = self.source.result
        values = values.to(traced).expand(self.images, self.width)
        replaced = {id(traced): values.reshape(traced.shape).clone()}

        def replace(argument: Any) -> Any:
            if isinstance(argument, list) or type(argument) is tuple:
                return type(argument)(map(replace, argument))
            return replaced.get(id(argument), argument)

        for call in self.calls:
            args = replace(tuple(call.args))
            result = call.func(*args, **{name: replace(value) for name, value in call.kwargs.items()})
            written = args[0] if call.func is Tensor.__setitem__ else result
            replaced |= dict(zip(map(id, call.outputs), tensors_among([written]), strict=True))
        return replaced[id(self.output)].reshape(self.images, -1).clone()

    def output_range(self) -> tuple[float, float]:
        """Return the least and the greatest output, over logits of every size."""
        outputs = torch.cat([self(values) for values in self._made_up_logits()]).nan_to_num(0.5)
        return float(outputs.min()), float(outputs.max())

    def early_logits(self, trace: Trace, as_scores: Callable[[Tensor], Tensor]) -> EarlyLogits | None:
        """Return how to read the classes from what goes in, or None if that is not just a matter of its order.

        Args:
            trace: The pass that the calls are from.
            as_scores: Turns the model's output into one score for each class.
        """
        hook = FunctionOutputHook.at(self.source, trace)

        def predict(values: Sequence[float]) -> int:
            return int(as_scores(self(torch.tensor(values, dtype=torch.float64)))[0].argmax())

        made_up = [(values, as_scores(self(values))) for values in self._made_up_logits()]
        for sign in (1, -1):
            if self.width == 1:
                early = EarlyLogits(hook, 1, sign, _threshold(predict, sign))
            else:
                early = EarlyLogits(hook, self.width, sign, 0.0, *self._tie_bounds(predict, sign))
            if math.isfinite(early.threshold) and _keeps_order(early, made_up):
                return early
        return None

    def _tie_bounds(self, predict: Callable[[Sequence[float]], int], sign: int) -> tuple[float, float]:
        """Return the logits past which the activation is flat, where a tie goes to the first class."""

        def first_wins(first: float, second: float) -> bool:
            others = [-sign * _FAR] * (self.width - 2)
            return predict([sign * first, sign * second, *others]) == 0

        floor = _least(lambda value: not first_wins(-_FAR, value))
        ceiling = _least(lambda value: first_wins(value, _FAR))
        return (floor if abs(floor) < _FAR / 2 else -math.inf), (ceiling if abs(ceiling) < _FAR / 2 else math.inf)

    def _made_up_logits(self) -> Iterator[Tensor]:
        draws = torch.Generator().manual_seed(0)
        for scale in _SCALES:
            for _ in range(3):
                values = scale * torch.randn(self.images, self.width, generator=draws)
                yield values.to(self.source.result)
                yield -values.to(self.source.result)


def activations(trace: Trace, calls: Sequence[Call], output: Tensor, images: int) -> Iterator[Activation]:
    """Yield each way to cut the final `calls` just before one that may saturate, the earliest first.

    All that follows a cut depends on the image only through one tensor, and has no weights to train.
    """
    cuts = []
    for position, call in enumerate(calls):
        later = set(calls[position + 1 :])
        is_bypassed = any(not later.isdisjoint(earlier.consumers) for earlier in calls[:position])
        is_one_tensor = len(call.outputs) == 1 and call.func is not Tensor.__setitem__
        if is_one_tensor and call.result.is_floating_point() and not is_bypassed:
            cuts.append(position)
    for position, next_cut in zip(cuts, [*cuts[1:], len(calls)], strict=False):
        rest = list(calls[position + 1 :])
        is_harmless = all(plain_name(call.func) in _HARMLESS for call in calls[position + 1 : next_cut + 1])
        arguments = tensors_among([[*call.args, *call.kwargs.values()] for call in rest])
        if not is_harmless and not any(isinstance(tensor, nn.Parameter) for tensor in arguments):
            yield Activation(calls[position], rest, output, images)


def _threshold(predict: Callable[[Sequence[float]], int], sign: int) -> float:
    """Return the single logit past which, in the direction `sign`, class 1 is predicted."""
    return sign * _least(lambda value: predict([sign * value]) == 1)


def _least(holds: Callable[[float], bool]) -> float:
    """Return the value over which `holds` is true, by bisection, or infinity if it does not change."""
    low = -_FAR
    high = _FAR
    if holds(low) or not holds(high):
        return math.inf
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        if holds(middle):
            high = middle
        else:
            low = middle
    return low


def _keeps_order(early: EarlyLogits, made_up: Sequence[tuple[Tensor, Tensor]]) -> bool:
    """Return whether the class with the highest early logit always has the highest score, if only in a tie."""
    logits = torch.cat([early.of(values) for values, _ in made_up])
    scores = torch.cat([scores for _, scores in made_up])
    best = scores.amax(1)
    is_beaten = scores.gather(1, logits.argmax(1, keepdim=True))[:, 0] < best - 1e-6 * best.abs()
    return bool((scores.amin(1) < best).any()) and not is_beaten.any()
