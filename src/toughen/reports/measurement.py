"""What can be measured on a run, and on which images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from toughen.analysis import AnalysisResult
from toughen.attacks import Attack, parse_attacks
from toughen.data import Data, source_name
from toughen.evaluation import Result
from toughen.threats import ThreatChoice
from toughen.utils.plugins import names_a_file

SCORE = "score"

type MeasurementResult = Result | AnalysisResult


@dataclass(frozen=True)
class Measurement:
    """One thing to measure on a run."""

    kind: str  # `SCORE`, or a name in `ANALYSES`
    attacks: str = ""  # of a score, as `attack_names` spells them
    threat: ThreatChoice = field(default_factory=ThreatChoice)  # what is left out is the run's own
    source: str | None = None  # the name of a run beside this one, on which the attacks are crafted
    given: tuple[Attack, ...] = field(default=(), compare=False)  # the attacks, as a function has only a label
    images: int | None = None  # the most to use, if there is no time for the usual number
    positions: tuple[int, ...] = ()  # of the images to show, among those of a score with the same `images`

    @classmethod
    def of_attacks(cls, attacks: Sequence[Attack], threat: ThreatChoice) -> Measurement:
        """Return the score under these attacks."""
        return cls(SCORE, ",".join(attack.name for attack in attacks), threat, given=tuple(attacks))

    def load_attacks(self) -> Sequence[Attack]:
        """Return the attacks. It runs any file that they name, so never make a measurement from stored text."""
        if not self.attacks:
            return []
        return self.given or parse_attacks(self.attacks, allow_code=True)


@dataclass(frozen=True)
class TestProtocol:
    """The settings that all measurements of a run share."""

    __test__ = False  # or pytest would take it for a class of tests

    data: Data | None = None  # if not the run's own
    limit: int | None = None
    seed: int = 0
    checkpoint: str = "best"


def attack_names(spec: str) -> str:
    """Return attacks, joined by commas, in the one spelling under which a score is kept.

    They are checked, unless one names a file, which is never run here.
    """
    names = [name.strip() for name in spec.split(",")]
    if any(map(names_a_file, names)):
        return ",".join(filter(None, names))
    return ",".join(attack.name for attack in parse_attacks(spec))


def data_label(data: str) -> str:
    """Return a data source's name without the folders above it, which differ from machine to machine."""
    if data.startswith("hf:"):
        return data
    return PurePath(source_name(data) or data).name
