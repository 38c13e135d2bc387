"""The attacks of training need a gradient as much as those of evaluation do, and get the same remedy (BPDA)."""

from toughen.data import ImageSet
from toughen.engine import Engine, EngineSettings, randomized_copy
from toughen.evaluation.diagnose import diagnose
from toughen.threats import Threat
from toughen.utils.errors import ToughenError
from toughen.utils.modules import buffers_kept
from toughen.utils.random import seeded


def bypassing_engine(engine: Engine, images: ImageSet, threat: Threat) -> Engine | None:
    """Return an engine that goes past what masks the model's gradient, or None if nothing does.

    A model without any gradient to bypass to is refused, as its attacks would be mere noise.
    """
    with seeded(engine.device, "diagnose"), buffers_kept(engine.module):
        diagnosis = diagnose(engine, images, threat)
        if not diagnosis.has_gradient:
            # A fresh network may have a zero head, which the first update mends.
            twin = Engine(randomized_copy(engine.module, engine.device), engine.probe, EngineSettings(fast=False))
            diagnosis = diagnose(twin, images, threat)
    if not diagnosis.has_gradient:
        raise ToughenError(
            "The model gives its input no gradient, even with BPDA, so it would train on mere noise; "
            "remove the step that hides the gradient, or use the method natural."
        )
    if not diagnosis.has_masked_gradients:
        return None
    return engine.using(bypass=diagnosis.engine.bypass)
