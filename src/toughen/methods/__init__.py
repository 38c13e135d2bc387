"""Training methods, as parts that combine. A user's own part builds on the names here."""

from toughen.methods.base import Addon, Adversary, Climb, Context, EpochEnd, Objective, Part, PartSettings
from toughen.methods.compose import Method
from toughen.methods.registry import KINDS, PARTS, MethodSpec, PartRegistry, part_names, with_own_parts
from toughen.methods.step import Batch, Meter, Needs, Step
from toughen.models import LAST_FEATURES

__all__ = [
    "KINDS",
    "LAST_FEATURES",
    "PARTS",
    "Addon",
    "Adversary",
    "Batch",
    "Climb",
    "Context",
    "EpochEnd",
    "Meter",
    "Method",
    "MethodSpec",
    "Needs",
    "Objective",
    "Part",
    "PartRegistry",
    "PartSettings",
    "Step",
    "part_names",
    "with_own_parts",
]
