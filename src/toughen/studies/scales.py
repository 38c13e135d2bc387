"""Smaller versions of a study, for trying it out."""

from dataclasses import dataclass, field
from typing import Any

from toughen.utils.errors import unknown


@dataclass(frozen=True)
class Scale:
    """What a smaller version of a study changes."""

    summary: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    test_images: int | None = None
    seeds: int | None = None  # how many of the study's are kept
    data: str | None = None
    stand_ins: dict[str, str] = field(default_factory=dict)  # for attacks that would take most of the time

    def attacks(self, names: str) -> str:
        """Return the attacks, joined by commas, with each slow one replaced by its stand-in."""
        attacks = []
        for attack in names.split(","):
            name, colon, options = attack.partition(":")
            attacks.append(self.stand_ins.get(name, name) + colon + options)
        return ",".join(attacks)


FULL = Scale()
_SMALL = Scale(
    "Small scale: WRN-10-1 for 8 epochs on 5,000 images, tested on 500. It says little about full-size runs.",
    {"model": "wrn-10-1", "epochs": 8, "limit": 5000, "batch_size": 64},
    test_images=500,
    stand_ins={"autoattack": "cascade", "cw-min-inf": "cw-min-inf-100:rounds=10:constant=0.1"},
)
_TINY = Scale(
    "Tiny scale: WRN-10-1 for 2 epochs on 64 images, tested on 16. Its figures mean nothing.",
    {"model": "wrn-10-1", "epochs": 2, "limit": 64, "batch_size": 32},
    test_images=16,
    seeds=1,
    data="digits",
    stand_ins={"autoattack": "apgd-ce-5", "cascade": "apgd-ce-5", "cw-min-inf": "cw-min-inf-5:rounds=2"},
)
_SCALES = {"full": FULL, "paper": FULL, "small": _SMALL, "tiny": _TINY}


def scale_named(name: str) -> Scale:
    """Return the scale that `--scale` names."""
    if name.lower() not in _SCALES:
        raise unknown("scale", name, _SCALES)
    return _SCALES[name.lower()]
