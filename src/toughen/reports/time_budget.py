"""Fit a report to its time, by choosing how many images each measurement gets. No attack is ever shortened."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from toughen.analysis import ANALYSES
from toughen.reports.cost import Workload
from toughen.reports.figures import Entry
from toughen.reports.measurement import SCORE, Measurement

DEFAULT_MINUTES = 10
_COUNTS = (5000, 3000, 2000, 1000, 500, 300, 200, 100, 50, 30, 20, 10)  # few, so that what is kept is found again
_LEAST_IMAGES_OF_A_SCORE = 50
_LEAST_IMAGES_OF_A_FIGURE = 20  # that can be left out
_SCORE_SHARE = 2 / 3  # of the time, at most; the analyses get the rest
# These two are never left out. The others share the rest of the analyses' time.
_ESSENTIAL_SHARES = {"everyday": 0.5, "radius": 0.15}


@dataclass
class TimeBudget:
    """Gives all entries the same counts, so that they are compared on the same images.

    Attributes:
        minutes: For each model. Without it the default holds, and whatever every model has kept is used.
        workload: Returns an entry's speed. It is asked only about one that has something to measure.
    """

    minutes: float | None
    workload: Callable[[Entry], Workload]

    @property
    def _seconds(self) -> float:
        return 60 * (self.minutes or DEFAULT_MINUTES)

    def fit_scores(self, entries: Sequence[Entry], may_sample: bool) -> None:
        """Set each entry's headline: all test images if there is time, or if not `may_sample`."""
        counts = [count for count in _COUNTS if may_sample and count >= _LEAST_IMAGES_OF_A_SCORE]
        count = self._largest_count(entries, SCORE, [None, *counts], _SCORE_SHARE * self._seconds)
        for entry in entries:
            entry.headline = _sized(entry, SCORE, count)

    def fit_analyses(self, entries: Sequence[Entry], kinds: Sequence[str]) -> list[str]:
        """Size these analyses to their share of the time, and return those for which there is none."""
        seconds = (1 - _SCORE_SHARE) * self._seconds
        costly = [kind for kind in kinds if kind not in _ESSENTIAL_SHARES and ANALYSES[kind].passes_per_image > 1]
        other_share = (1 - sum(_ESSENTIAL_SHARES.values())) / max(len(costly), 1)
        left_out = []
        for kind in kinds:
            allowed = seconds * _ESSENTIAL_SHARES.get(kind, other_share)
            is_optional = kind not in _ESSENTIAL_SHARES
            counts = [count for count in _COUNTS if count >= _LEAST_IMAGES_OF_A_FIGURE or not is_optional]
            count = self._largest_count(entries, kind, [None, *counts], allowed)
            if is_optional and self._slowest(entries, kind, count) > allowed:
                left_out.append(kind)
                continue
            for entry in entries:
                entry.chosen[kind] = _sized(entry, kind, count)
        return left_out

    def seconds_left(self, entry: Entry, measurements: Sequence[Measurement]) -> float:
        """Return roughly how long those of the measurements take that the entry has not kept."""
        if entry.run.display_only:
            return 0.0
        missing = [measurement for measurement in measurements if entry.run.kept(measurement) is None]
        return sum(self.workload(entry).seconds(measurement) for measurement in missing)

    def _largest_count(
        self, entries: Sequence[Entry], kind: str, counts: Sequence[int | None], allowed: float
    ) -> int | None:
        """Return the first count that takes no more than `allowed` seconds, or else the first of the quickest."""
        measurable = [entry for entry in entries if not entry.run.display_only]

        def holders(count: int | None, among: Sequence[Entry]) -> int:
            return sum(entry.run.kept(_sized(entry, kind, count)) is not None for entry in among)

        if not measurable:
            return max(counts, key=lambda count: holders(count, entries))
        if self.minutes is None:  # timings vary, and the same command must not measure again
            for count in counts:
                if holders(count, measurable) == len(measurable):
                    return count
        return min(counts, key=lambda count: max(self._slowest(entries, kind, count), allowed))

    def _slowest(self, entries: Sequence[Entry], kind: str, count: int | None) -> float:
        return max(self.seconds_left(entry, [_sized(entry, kind, count)]) for entry in entries)


def largest_kept_score(entry: Entry) -> Measurement | None:
    """Return the entry's headline with the most images that it has kept, if it has kept any."""
    scores = (_sized(entry, SCORE, count) for count in (None, *_COUNTS))
    return next((score for score in scores if entry.run.kept(score) is not None), None)


def _sized(entry: Entry, kind: str, count: int | None) -> Measurement:
    return replace(entry.measurement(kind), images=count)
