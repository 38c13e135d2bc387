"""Attacks: plain functions of an `AttackState`, which holds the model, the images, their labels and the threat."""

from toughen.attacks.attack_state import RANDOM_DRAWS, AttackState, misclassified
from toughen.attacks.definition import Attack, AttackDefinition
from toughen.attacks.ensemble import Ensemble
from toughen.attacks.ila import intermediate_level, middle_layer
from toughen.attacks.losses import divergence, log_odds, margin
from toughen.attacks.own_attack import AttackFunction, call_attack, require_attack_function
from toughen.attacks.own_code import function_digest, function_name, load_definition
from toughen.attacks.parsing import AttackSpec, AttackSpecs, configure, parse_attack, parse_attacks, quick_attack
from toughen.attacks.patch import ascend_from_best_place
from toughen.attacks.pgd_loop import Stop, ascend, step_size
from toughen.attacks.registry import ATTACKS

__all__ = [
    "ATTACKS",
    "RANDOM_DRAWS",
    "Attack",
    "AttackDefinition",
    "AttackFunction",
    "AttackSpec",
    "AttackSpecs",
    "AttackState",
    "Ensemble",
    "Stop",
    "ascend",
    "ascend_from_best_place",
    "call_attack",
    "configure",
    "divergence",
    "function_digest",
    "function_name",
    "intermediate_level",
    "load_definition",
    "log_odds",
    "margin",
    "middle_layer",
    "misclassified",
    "parse_attack",
    "parse_attacks",
    "quick_attack",
    "require_attack_function",
    "step_size",
]
