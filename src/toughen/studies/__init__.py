"""Grids of runs, and their tables."""

from toughen.studies.planning import Overrides, plan_study
from toughen.studies.runner import StudyResult, StudyRunner
from toughen.studies.scales import scale_named
from toughen.studies.spec import built_in_studies, parse_seeds, read_study

__all__ = [
    "Overrides",
    "StudyResult",
    "StudyRunner",
    "built_in_studies",
    "parse_seeds",
    "plan_study",
    "read_study",
    "scale_named",
]
