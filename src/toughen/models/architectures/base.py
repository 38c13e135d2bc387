"""How an architecture describes itself to the registry, and the pieces that several of them share."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import nn

from toughen.utils.errors import ToughenError

type Layers = dict[str, nn.Module]  # by name, in the order in which they run
type Activation = Callable[[], nn.Module]

_MAX_DEPTH = 2000
_MAX_PARAMETERS = 4e9


@dataclass(frozen=True)
class Architecture:
    """One network, or a family of networks whose name holds their sizes.

    Attributes:
        pattern: The name, in lower case. In a family's, each capital letter stands for a whole number,
            as in "wrn-D-K".
        summary: Its line in `toughen list`.
        make_layers: Called as `make_layers(shape, classes, *sizes)`, with the images' (channels, height, width)
            and the numbers in the name. The last layer with weights must be the one that gives the logits.
        takes_activation: Whether `make_layers` also takes `activation`, a function that makes an activation
            layer. The name may then end in "-silu" or "-relu".
        examples: Members of a family, to suggest for a misspelt name.
        check_sizes: Called as `check_sizes(name, *sizes)`. It raises a `ToughenError` if they cannot be built.
        variants: The names of other architectures that have the same keys, and what they have that differs.
    """

    pattern: str
    summary: str
    make_layers: Callable[..., Layers]
    takes_activation: bool = False
    examples: tuple[str, ...] = ()
    check_sizes: Callable[..., None] | None = None
    variants: Mapping[str, str] = field(default_factory=dict)

    def sizes_in(self, name: str) -> list[int] | None:
        """Return the numbers that `name` has in place of the capital letters, or None if it does not fit."""
        literal_pieces = re.split("[A-Z]", self.pattern)
        expression = r"(\d{1,9})".join(re.escape(piece) for piece in literal_pieces)
        match = re.fullmatch(expression, name)
        if match is None:
            return None
        return [int(digits) for digits in match.groups()]


def require_within_limits(name: str, depth: int, parameters: int) -> None:
    """Refuse a network so large that building it would exhaust the machine."""
    if depth > _MAX_DEPTH or parameters > _MAX_PARAMETERS:
        raise ToughenError(
            f"{name} is past the limit of depth 2,000 and 4 billion parameters; choose a smaller one."
        )


def classifier_head(width: int, classes: int) -> Layers:
    """Return global average pooling and a linear layer."""
    return {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "linear": nn.Linear(width, classes)}
