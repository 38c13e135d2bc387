"""Attacks: plain functions of an `AttackState`, which holds the model, the images, their labels and the threat."""

from toughen.attacks.attack_state import AttackState, misclassified
from toughen.attacks.definition import Attack, AttackDefinition
from toughen.attacks.ensemble import Ensemble
from toughen.attacks.ila import intermediate_level, middle_layer
from toughen.attacks.losses import divergence, log_odds, margin
from toughen.attacks.pgd_loop import Stop, ascend, step_size
from toughen.attacks.registry import ATTACKS, parse_attack, parse_attacks

__all__ = [
    "ATTACKS",
    "Attack",
    "AttackDefinition",
    "AttackState",
    "Ensemble",
    "Stop",
    "ascend",
    "divergence",
    "intermediate_level",
    "log_odds",
    "margin",
    "middle_layer",
    "misclassified",
    "parse_attack",
    "parse_attacks",
    "step_size",
]
