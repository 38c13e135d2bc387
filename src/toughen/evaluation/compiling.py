"""Whether an attack will run long enough to repay compiling. That depends on how many images withstand it."""

from torch import Tensor

from toughen.attacks import Attack, ascend, log_odds, step_size
from toughen.engine import Engine
from toughen.threats import Threat

_SAMPLED_IMAGES = 32
_STEPS = 5


def engine_for_attack(
    engine: Engine, attack: Attack, threat: Threat, x: Tensor, y: Tensor, blocks: float
) -> Engine:
    """Return `engine`, compiled if that pays for this attack.

    The choice depends on this block alone, so a resumed evaluation makes it again.

    Args:
        engine: The engine that the attack will search with.
        attack: The attack that is about to run.
        threat: Its threat.
        x: The images of one block that it will attack.
        y: Their true classes.
        blocks: How many such blocks this process attacks.
    """
    if engine.is_compiled or not threat.is_norm or attack.own is not None:
        return engine
    passes = blocks * len(x) * attack.expected_passes(threat)
    if engine.is_low_precision:  # its float32 passes are compiled too, which takes as long again
        passes /= 2
    if not engine.expecting(passes).is_compiled:
        return engine
    return engine.expecting(passes * _share_withstanding(engine, threat, x[:_SAMPLED_IMAGES], y[:_SAMPLED_IMAGES]))


def _share_withstanding(engine: Engine, threat: Threat, x: Tensor, y: Tensor) -> float:
    """Return the share of the images that a short PGD does not break. The others leave an attack at once."""
    step = step_size(None, _STEPS, threat)
    attacked = ascend(engine, x, x, log_odds, y, threat, steps=_STEPS, step=step).points
    return int((engine.logits(attacked).argmax(1) == y).sum()) / len(y)
