"""The public way into the analyses."""

from typing import Unpack

from toughen.analysis import Analysis
from toughen.api import Model, Options, _checked, _open
from toughen.data import Data
from toughen.engine import own_autograd
from toughen.errors import ToughenError
from toughen.threats import Threat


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
        opened, images, engine, _ = _open(subject, data, options, progress)
    threat = opened.threat(None, None, images) if threat is None else _checked(threat)
    return Analysis(opened, engine, images, threat, seed, progress)
