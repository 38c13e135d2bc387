"""The standard AutoAttack (Croce and Hein 2020), at its full budget."""

from toughen.attacks.apgd import apgd_ce, apgd_near_targets, apgd_targeted
from toughen.attacks.attack_state import AttackState
from toughen.attacks.fab import fab_targeted
from toughen.attacks.square import square
from toughen.threats import ApgdRules

SQUARE_QUERIES = 5000


def autoattack(state: AttackState) -> None:
    """Attack with APGD-CE, targeted APGD, targeted FAB and Square, each on the images that are still unbroken.

    Args:
        state: The batch under attack.
    """
    state.stage = "apgd-ce"
    apgd_ce(state)
    state.stage = "apgd-t"
    apgd_targeted(state)
    # The reference stops at the likeliest classes, and so misses one that scores low but is steep.
    apgd_near_targets(state, tried=state.threat.rules(ApgdRules).targets, steps=100)

    if state.is_random and state.has_gradient():
        return  # FAB and Square would chase the noise; the authors drop them too
    if not state.is_random:
        state.stage = "fab-t"
        fab_targeted(state)
    state.stage = "square"
    square(state, steps=SQUARE_QUERIES)
    if "square" in state.credits.values():
        state.gradients_misled = True
