"""What an attacker may do: a norm and a radius."""

from toughen.threats.attack_rules import ApgdRules, AttackRules, CascadeRules, FabRules, SquareRules
from toughen.threats.choice import DEFAULT_NORM, ThreatChoice
from toughen.threats.norms import NORMS, Norm
from toughen.threats.pixels import headroom, per_image
from toughen.threats.square_samplers import SquareSampler
from toughen.threats.threat import Threat, norm_name, parse_threats

__all__ = [
    "DEFAULT_NORM",
    "NORMS",
    "ApgdRules",
    "AttackRules",
    "CascadeRules",
    "FabRules",
    "Norm",
    "SquareRules",
    "SquareSampler",
    "Threat",
    "ThreatChoice",
    "headroom",
    "norm_name",
    "parse_threats",
    "per_image",
]
