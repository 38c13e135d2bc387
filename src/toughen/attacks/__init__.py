"""Attacks: plain functions of a `Search`, which holds the engine, the images, their labels and the threat."""

from toughen.attacks.ascent import Stop, ascend, step_size
from toughen.attacks.catalog import ATTACKS, Attack, parse_attack, parse_attacks
from toughen.attacks.losses import divergence, log_odds, margin
from toughen.attacks.search import Search, misclassified
from toughen.attacks.transfer import intermediate_level

__all__ = [
    "ATTACKS",
    "Attack",
    "Search",
    "Stop",
    "ascend",
    "divergence",
    "intermediate_level",
    "log_odds",
    "margin",
    "misclassified",
    "parse_attack",
    "parse_attacks",
    "step_size",
]
