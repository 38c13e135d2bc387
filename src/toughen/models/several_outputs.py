"""Which of a model's outputs are its logits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from toughen.models.features import find_head
from toughen.models.trace import Trace
from toughen.utils.errors import ToughenError

_LOGITS = "logits"


def named_outputs(output: Any) -> dict[str, Tensor]:
    """Return the tensors in what a model returns, by their keys, fields or positions. A lone one is `logits`."""
    if isinstance(output, Tensor):
        return {_LOGITS: output}
    if isinstance(output, Mapping):
        entries = list(output.items())
    elif isinstance(output, tuple | list):
        entries = list(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    else:
        entries = [*getattr(output, "__dict__", {}).items(), (_LOGITS, getattr(output, _LOGITS, None))]
    named = {}
    for key, value in entries:
        if isinstance(value, Tensor):
            named[str(key)] = value
        elif isinstance(value, Mapping | tuple | list):
            named |= {f"{key}.{name}": tensor for name, tensor in named_outputs(value).items()}
    return named


def scores_of(output: Any) -> Tensor:
    """Return the tensor that is called `logits` in what a model returns, or else the first."""
    named = named_outputs(output)
    if not named:
        raise ToughenError(
            f"The model returns a {type(output).__name__}; it must return a tensor of logits, "
            "or an object that holds one as `logits`."
        )
    return named.get(_LOGITS, next(iter(named.values())))


@dataclass(frozen=True)
class OutputChoice:
    """The output that holds a model's class scores.

    Attributes:
        name: As in `named_outputs`.
        width: Its number of values for each image.
        rivals: Other outputs that fit as well.
    """

    name: str
    width: int
    rivals: tuple[str, ...] = ()

    @classmethod
    def of(cls, output: Any, trace: Trace, images: int, classes: int | None) -> OutputChoice:
        """Choose among the outputs of a traced pass on that many images. `classes` are the data's, if known."""
        named = named_outputs(output)
        rows = {name: tensor for name, tensor in named.items() if _has_rows(tensor, images)}
        if _LOGITS in named or not rows:
            scores = scores_of(output)
            _require_rows(scores, images)
            return cls(_LOGITS, _width(scores))
        if classes is not None:
            # The data may lack the last classes, and a single output serves for two.
            exact = {name: tensor for name, tensor in rows.items() if _width(tensor) == classes}
            enough = {name: tensor for name, tensor in rows.items() if max(2, _width(tensor)) >= classes}
            rows = exact or enough or rows
        heads = [
            name for name in rows if not any(_is_before_head(rows[name], other, trace) for other in rows.values())
        ]
        # Logits come before their softmax, which says the same.
        heads.sort(key=lambda name: getattr(trace.producer(rows[name]), "number", 0))
        distinct: list[str] = []
        for name in heads:
            if not any(_has_same_order(rows[earlier], rows[name]) for earlier in distinct):
                distinct.append(name)
        first, *rivals = (name for name in rows if name in distinct)
        return cls(first, _width(rows[first]), tuple(rivals))

    def pick(self, output: Any) -> Tensor:
        """Return the class scores from what the model has returned. In train mode that may have another form."""
        if isinstance(output, Tensor):
            return output
        named = named_outputs(output)
        if self.name in named:
            return named[self.name]
        fitting = (tensor for tensor in named.values() if tensor.dim() in (1, 2) and _width(tensor) == self.width)
        return named.get(_LOGITS, next(fitting, scores_of(output)))

    def require_no_rivals(self) -> None:
        """Raise if the choice was only a guess."""
        if self.rivals:
            raise ToughenError(
                f"The model's outputs {', '.join((self.name, *self.rivals))} could each be its logits; return only "
                f"those or call them `logits`, or name them after a model file, as in model.onnx:{self.name}."
            )


def _require_rows(scores: Tensor, images: int) -> None:
    if not _has_rows(scores, images):
        raise ToughenError(
            f"The model returns {scores.dtype} of shape {tuple(scores.shape)} for {images} images; "
            "it must return a row of float scores for each image, or one float for two classes."
        )


def _has_rows(tensor: Tensor, images: int) -> bool:
    return tensor.dim() in (1, 2) and len(tensor) == images and tensor.numel() > 0 and tensor.is_floating_point()


def _width(rows: Tensor) -> int:
    return rows.shape[1] if rows.dim() == 2 else 1


def _is_before_head(tensor: Tensor, other: Tensor, trace: Trace) -> bool:
    """Return whether `other` has gone through all layers that `tensor` has and more, as logits after features."""
    own_head = find_head(trace, tensor)
    other_head = find_head(trace, other)
    if other_head is None or other_head is own_head:
        return False
    return own_head is None or own_head in trace.leading_to(other)


def _has_same_order(first: Tensor, second: Tensor) -> bool:
    """Return whether `second` ranks the classes as `first` does, but for ties. Single scores rank the images."""
    if _width(first) != _width(second):
        return False
    if _width(first) == 1:
        first, second = first.view(1, -1), second.view(1, -1)
    return bool((second.gather(1, first.argsort(1)).diff() >= 0).all())
