"""What can be measured on a run, and on which images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from toughen.analysis import AnalysisResult
from toughen.attacks import parse_attacks
from toughen.data import Data, source_name
from toughen.evaluation import Result
from toughen.threats import ThreatChoice

SCORE = "score"

type MeasurementResult = Result | AnalysisResult


@dataclass(frozen=True)
class Measurement:
    """One thing to measure on a run."""

    kind: str  # `SCORE`, or a name in `ANALYSES`
    attacks: str = ""  # of a score, as `attack_names` spells them
    threat: ThreatChoice = field(default_factory=ThreatChoice)  # what is left out is the run's own
    source: str | None = None  # the name of a run beside this one, on which the attacks are crafted


@dataclass(frozen=True)
class TestProtocol:
    """The settings that all measurements of a run share."""

    __test__ = False  # or pytest would take it for a class of tests

    data: Data | None = None  # if not the run's own
    limit: int | None = None
    seed: int = 0
    checkpoint: str = "best"


def attack_names(spec: str | Sequence[str]) -> str:
    """Check a list of attacks, and return it in the one spelling under which a score is kept."""
    return ",".join(attack.name for attack in parse_attacks(spec))


def data_label(data: str) -> str:
    """Return a data source's name without the folders above it, which differ from machine to machine."""
    if data.startswith("hf:"):
        return data
    return PurePath(source_name(data) or data).name
