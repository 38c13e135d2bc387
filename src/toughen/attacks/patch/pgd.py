"""PGD on a patch."""

from toughen.attacks.attack_state import AttackState
from toughen.attacks.loss_option import CROSS_ENTROPY, AttackLoss
from toughen.attacks.patch.ascent import ascend_from_best_place
from toughen.utils.errors import ToughenError


def patch_pgd(
    state: AttackState,
    loss: AttackLoss = CROSS_ENTROPY,
    *,
    steps: int,
    step: float | None,
    start: str,
    restarts: int,
) -> None:
    """Attack one place in each run, which the first gradient chooses. The arguments are those of `pgd`."""
    if step is not None:
        raise ToughenError("The steps on a patch shrink by themselves; drop the attack's option step.")
    if start == "clean":
        loss.require_gradient_at_clean_image()
    for _ in range(restarts):
        index = state.standing()
        if len(index) == 0:
            return
        x = state.x[index]
        maximised, target = loss.with_target(state, index)
        first_point = state.threat.sample(x, state.generator) if start == "random" else x
        patched = ascend_from_best_place(state.engine, x, first_point, maximised, target, state.threat, steps=steps)
        state.judge(index, patched)
