"""The registry of threats that are no norm. To add one, subclass `Grid` and list it here."""

from toughen.threats.everyday.grid import Grid
from toughen.threats.everyday.patch import Patch
from toughen.threats.everyday.transforms import Blur, Brightness, Jpeg, Noise, Rotation
from toughen.threats.kind import ThreatKind

EVERYDAY: dict[str, ThreatKind] = {
    "patch": Patch(),
    "rotation": Rotation(),
    "blur": Blur(),
    "noise": Noise(),
    "jpeg": Jpeg(),
    "brightness": Brightness(),
}

__all__ = ["EVERYDAY", "Grid", "Patch", "Rotation"]
