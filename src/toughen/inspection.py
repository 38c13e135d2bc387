"""The public way into the analyses."""

from typing import Unpack

from toughen.analysis import Analysis
from toughen.data import Data
from toughen.opening import Model, Options, checked_threat, open_for_attack
from toughen.threats import Threat
from toughen.utils.errors import ToughenError
from toughen.utils.modules import own_autograd


def analyze(
    subject: Model,
    data: Data | None = None,
    *,
    threat: Threat | None = None,
    seed: int = 0,
    progress: bool = True,
    **options: Unpack[Options],
) -> Analysis:
    """Open a model and its test images, as `evaluate` does. The result's methods are the analyses."""
    if options.get("sources"):
        raise ToughenError("The analyses attack the model itself; drop sources.")
    with own_autograd():
        opened, images, engine, _ = open_for_attack(subject, data, options, progress)
    threat = opened.threat(None, None, images) if threat is None else checked_threat(threat)
    return Analysis(opened, engine, images, threat, seed, progress)
