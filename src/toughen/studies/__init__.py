"""Grids of runs, and their tables."""

from toughen.studies.runner import Outcome, study
from toughen.studies.spec import built_in_studies

__all__ = ["Outcome", "built_in_studies", "study"]
