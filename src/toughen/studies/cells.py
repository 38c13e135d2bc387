"""One run's figure under one column, and a row's difference from the baseline row."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from toughen.evaluation import Difference, Result, paired_difference
from toughen.runs import RunFolder
from toughen.studies.columns import Column
from toughen.studies.plan import RowPlan, TablePlan
from toughen.studies.results import StoredResults
from toughen.studies.run_spec import RunSpec


class NotComparable(Exception):
    """Two rows have figures, but no paired difference. The message says why."""


class _Verdicts(NamedTuple):
    """What each test image adds to a run's figure."""

    by_image: NDArray[np.int8]
    images: str | None
    threat: object


@dataclass(frozen=True)
class Cells:
    """Reads a table's figures from what its runs have kept."""

    plan: TablePlan
    stored: StoredResults

    def results(self, run: RunSpec, column: Column) -> list[Any]:
        """Return what a column's figure is read from: one thing, two for a gap, or none if any is missing."""
        results: list[Any]
        if column.metric.kind is None:
            results = [None if run.is_given else self.stored.finished(run, self.plan.protocol)]
        else:
            results = [self.stored.kept(run, *test) for test in self.plan.tests(column)]
        if any(result is None for result in results) or (column.is_gap and not self.chose_an_epoch(run)):
            return []
        return results

    def figure(self, run: RunSpec, column: Column) -> float | None:
        """Return a run's figure under a column, or None if it has none."""
        figures = [column.metric.read(result) for result in self.results(run, column)]
        if not figures:
            return None
        return figures[0] - figures[1] if column.is_gap else figures[0]

    def chose_an_epoch(self, run: RunSpec) -> bool:
        """Return whether validation chose a model's best checkpoint. If not, a gap of 0 would say nothing."""
        if run.is_given:
            folder = RunFolder(run.config.weights or str(run.config.model))
            history = folder.metrics() if folder.is_run() else []
        else:
            finished = self.stored.finished(run, self.plan.protocol)
            history = finished.history if finished else []
        return any("validation_clean" in line for line in history)

    def difference(self, row: RowPlan, baseline: RowPlan, column: Column) -> Difference | None:
        """Return how a row's accuracy differs from the baseline's, or None if no pair of runs has figures yet."""
        pairs = []
        for runs in _paired_runs(row, baseline):
            if all(self.results(run, column) for run in runs):
                pairs.append([self._verdicts(run, column) for run in runs])
        if not pairs:
            return None
        if len({verdicts.images for pair in pairs for verdicts in pair}) > 1:
            raise NotComparable("the test images, their size or the classes differ")
        if len({verdicts.threat for pair in pairs for verdicts in pair}) > 1:
            raise NotComparable("the threats differ; set one for all with evaluation.eps")
        return paired_difference([own.by_image for own, _ in pairs], [other.by_image for _, other in pairs])

    def _verdicts(self, run: RunSpec, column: Column) -> _Verdicts:
        checkpoints = []
        for protocol, measurement in self.plan.tests(column):
            finished = self.stored.finished(run, protocol)
            assert finished is not None, "it has a result"
            is_right = finished.verdicts(measurement)
            if is_right is None:
                raise NotComparable("the verdicts on single images were not kept; run the study without --rebuild")
            result = finished.kept(measurement)
            threat = result.threat if isinstance(result, Result) and column.is_attack else None
            checkpoints.append(_Verdicts(np.array(is_right, np.int8), finished.images_of(measurement), threat))
        first, last = checkpoints[0], checkpoints[-1]
        if first.images != last.images:
            raise NotComparable("the two checkpoints were tested on different images")
        return first._replace(by_image=first.by_image - last.by_image) if column.is_gap else first


def _paired_runs(row: RowPlan, baseline: RowPlan) -> list[tuple[RunSpec, RunSpec]]:
    """Pair the runs of equal seed. A row of one model, such as a published one, is paired with every seed."""
    has_single_model = len(row.runs) == 1 or len(baseline.runs) == 1
    return [
        (run, other)
        for run in row.runs
        for other in baseline.runs
        if has_single_model or run.config.seed == other.config.seed
    ]
