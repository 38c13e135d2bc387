"""The attacks of training need a gradient as much as those of evaluation do, and get the same remedy (BPDA)."""

from toughen.attacks import ascend, ascend_from_best_place, log_odds, step_size
from toughen.data import ImageSet
from toughen.engine import Engine, randomized_copy
from toughen.evaluation.diagnosis import diagnose
from toughen.threats import Threat
from toughen.utils.errors import ToughenError
from toughen.utils.modules import buffers_kept
from toughen.utils.random import generator, seeded

DIAGNOSED_IMAGES = 8
_STEPS = 5
_LEAST_SHARE_OF_GAIN = 0.5


def adversary_engine(engine: Engine, images: ImageSet, threat: Threat, may_mask: bool = True) -> Engine:
    """Return the engine for the attacks of training, with BPDA if the model needs it.

    Args:
        engine: The model's engine.
        images: Training images, of which the first few are used.
        threat: The threat to train against.
        may_mask: Whether the model might mask its gradient. Otherwise that is not examined.
    """
    if may_mask:
        engine = _bypassing_engine(engine, images[:DIAGNOSED_IMAGES], threat) or engine
    return engine.for_adversary(threat)


def _bypassing_engine(engine: Engine, images: ImageSet, threat: Threat) -> Engine | None:
    """Return an engine that goes past what masks the model's gradient, or None if nothing does.

    A model without any gradient to bypass to is refused, as its attacks would be mere noise.
    """
    if not threat.kind.uses_gradients:
        return None
    with seeded(engine.device, "diagnose"), buffers_kept(engine.module):
        # In float32, it has no need to build a backend just to test its precision.
        diagnosis = diagnose(engine.using(float32=True), images, threat)
        if not diagnosis.has_gradient:
            # A fresh network may have a zero head, which the first update mends.
            twin = engine.plain_for(randomized_copy(engine.module, engine.device))
            diagnosis = diagnose(twin, images, threat)
        bypass = diagnosis.engine.bypass
        is_masked = bypass is not None and not _own_gradient_serves(diagnosis.engine, images, threat)
    if not diagnosis.has_gradient:
        raise ToughenError(
            "The model gives its input no gradient, even with BPDA, so it would train on mere noise; "
            "remove the step that hides the gradient, or use the method natural."
        )
    if not is_masked:
        return None
    return engine.using(bypass=bypass)


def _own_gradient_serves(bypassing: Engine, images: ImageSet, threat: Threat) -> bool:
    """Return whether PGD gets about as far without the bypass.

    A single step favours a bypass even where the gradient is only sparse, as after max pooling. That does no harm
    to one evaluation, but training keeps its choice to the end.
    """
    x = images.pixels()
    y = images.labels
    start = threat.sample(x, generator(x.device, "diagnose"))
    step = step_size(None, _STEPS, threat)
    own = bypassing.using(plain=True, bypass=None)

    def gain(engine: Engine) -> float:
        if threat.is_norm:
            end = ascend(engine, x, start, log_odds, y, threat, steps=_STEPS, step=step).points
        else:
            end = ascend_from_best_place(engine, x, start, log_odds, y, threat, steps=_STEPS)
        return float((log_odds(own.logits(end), y) - log_odds(own.logits(start), y)).sum())

    try:
        return gain(own) > _LEAST_SHARE_OF_GAIN * abs(gain(bypassing))
    except RuntimeError, IndexError:  # such as a call to NumPy, which refuses a tensor that needs a gradient
        return False
