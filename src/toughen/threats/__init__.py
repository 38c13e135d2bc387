"""What an attacker may do: move the image within a norm's ball, or change it in an everyday way."""

from toughen.threats.attack_rules import ApgdRules, AttackRules, CascadeRules, FabRules, SquareRules
from toughen.threats.choice import DEFAULT_NORM, ThreatChoice
from toughen.threats.everyday import EVERYDAY, Grid, Patch, Rotation
from toughen.threats.kind import ThreatKind
from toughen.threats.norms import NORMS, Norm
from toughen.threats.pixels import headroom, per_image, scale_to_unit_peak
from toughen.threats.square_samplers import SquareSampler
from toughen.threats.threat import Threat, norm_name, parse_threats

__all__ = [
    "DEFAULT_NORM",
    "EVERYDAY",
    "NORMS",
    "ApgdRules",
    "AttackRules",
    "CascadeRules",
    "FabRules",
    "Grid",
    "Norm",
    "Patch",
    "Rotation",
    "SquareRules",
    "SquareSampler",
    "Threat",
    "ThreatChoice",
    "ThreatKind",
    "headroom",
    "norm_name",
    "parse_threats",
    "per_image",
    "scale_to_unit_peak",
]
