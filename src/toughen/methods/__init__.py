"""Training methods, as parts that combine. A user's own part or loop builds on the names here."""

from toughen.methods.addons.faat_loss import FaatLoss
from toughen.methods.adversaries.everyday import EVERYDAY_PGD
from toughen.methods.adversaries.own_function import FunctionAdversary
from toughen.methods.base import Addon, Adversary, Climb, Context, EpochEnd, Objective, Part, PartSettings
from toughen.methods.compose import Method
from toughen.methods.objectives.alp import alp_loss
from toughen.methods.objectives.ikl import ikl_loss
from toughen.methods.objectives.lbgat import lbgat_loss
from toughen.methods.objectives.mart import mart_loss
from toughen.methods.objectives.trades import trades_loss
from toughen.methods.registry import KINDS, PARTS, MethodSpec, PartRegistry, part_names, with_own_parts
from toughen.methods.step import Batch, Meter, Needs, Step
from toughen.models import LAST_FEATURES

__all__ = [
    "EVERYDAY_PGD",
    "KINDS",
    "LAST_FEATURES",
    "PARTS",
    "Addon",
    "Adversary",
    "Batch",
    "Climb",
    "Context",
    "EpochEnd",
    "FaatLoss",
    "FunctionAdversary",
    "Meter",
    "Method",
    "MethodSpec",
    "Needs",
    "Objective",
    "Part",
    "PartRegistry",
    "PartSettings",
    "Step",
    "alp_loss",
    "ikl_loss",
    "lbgat_loss",
    "mart_loss",
    "part_names",
    "trades_loss",
    "with_own_parts",
]
