"""Attacks: plain functions of a `AttackState`, which holds the engine, the images, their labels and the threat."""

from toughen.attacks.attack_state import AttackState, misclassified
from toughen.attacks.ensemble import Ensemble, middle_layer
from toughen.attacks.losses import divergence, log_odds, margin
from toughen.attacks.pgd_loop import Stop, ascend, step_size
from toughen.attacks.registry import ATTACKS, Attack, parse_attack, parse_attacks
from toughen.attacks.transfer import intermediate_level

__all__ = [
    "ATTACKS",
    "Attack",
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
