"""Training methods, as parts that combine. A user's own part builds on the names here."""

from toughen.engine import LAST_FEATURES
from toughen.methods.catalog import KINDS, PARTS, Catalog, Spec, part_names, with_own_parts
from toughen.methods.method import Method
from toughen.methods.parts import Addon, Adversary, Climb, Context, EpochEnd, Objective, Part, PartSettings
from toughen.methods.step import Batch, Meter, Needs, Step

__all__ = [
    "KINDS",
    "LAST_FEATURES",
    "PARTS",
    "Addon",
    "Adversary",
    "Batch",
    "Catalog",
    "Climb",
    "Context",
    "EpochEnd",
    "Meter",
    "Method",
    "Needs",
    "Objective",
    "Part",
    "PartSettings",
    "Spec",
    "Step",
    "part_names",
    "with_own_parts",
]
