"""What a figure depends on. A figure that was kept is used again only while this stays the same."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from torch import nn

from toughen.models import Fingerprint, digest

_PACKAGES_THAT_DECIDE_FIGURES = ("analysis", "attacks", "engine", "evaluation", "models", "threats")


@cache
def attack_code_digest() -> str:
    """Return a hash of the code that measures a model, so that a stronger attack outdates old figures."""
    root = Path(__file__).parents[1]
    files = [file for name in _PACKAGES_THAT_DECIDE_FIGURES for file in sorted((root / name).rglob("*.py"))]
    return digest(*(file.read_text("utf-8") for file in files))


def figure_fingerprint(modules: Sequence[nn.Module], shape: Sequence[int]) -> Fingerprint:
    """Return one fingerprint of a model, the sources of a transfer attack on it, and the attacks' code."""
    fingerprints = [Fingerprint.with_weights(module, shape) for module in modules]
    exact = digest(attack_code_digest(), *(fingerprint.exact for fingerprint in fingerprints))
    return Fingerprint(exact, [value for fingerprint in fingerprints for value in fingerprint.outputs])
