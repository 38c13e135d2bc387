"""The standard AutoAttack (Croce and Hein 2020), at its full budget."""

from toughen.attacks.apgd import ApgdOptions, TargetedOptions, apgd_ce, apgd_targeted
from toughen.attacks.attack_state import AttackState
from toughen.attacks.fab import fab_targeted
from toughen.attacks.square import SquareOptions, square
from toughen.utils.settings import Settings

MASKED = "The gradients mislead on some images: a search without them got further, and was run at length."


def autoattack(search: AttackState, options: Settings) -> None:
    search.stage = "apgd-ce"
    apgd_ce(search, ApgdOptions())
    search.stage = "apgd-t"
    apgd_targeted(search, TargetedOptions())
    if search.engine.draws == 1:
        search.stage = "fab-t"
        fab_targeted(search, TargetedOptions())
    elif search.has_gradient():  # FAB and Square would chase the noise; the authors drop them too
        return
    search.stage = "square"
    square(search, SquareOptions())
    if "square" in search.credits.values():
        search.warnings.append(MASKED)
