"""Measure what a report's page lacks, in the time that it has."""

from dataclasses import dataclass, field

from toughen.reports.cost import Workload, in_words
from toughen.reports.figures import FIGURE_KINDS, Entry
from toughen.reports.measurement import Measurement
from toughen.reports.page import Page
from toughen.reports.summary import comparisons_of
from toughen.reports.time_budget import TimeBudget, largest_kept_score
from toughen.utils.errors import ToughenError
from toughen.utils.progress import progress_bar, say

_MOST_OPEN_MODELS = 2
_MODELS_WITH_A_PHOTO = 2


def measure_page(page: Page, minutes: float | None, progress: bool) -> None:
    """Size each measurement, say how long they will take, and make those that are not kept."""
    measurer = _Measurer(page, progress)
    for entry in page.entries:
        measurer.check(entry)
    measurer.plan(minutes)
    for entry in page.entries:
        measurer.measure(entry)
    if page.detailed:
        for opening in page.openings(comparisons_of(page.entries))[: len(page.detailed)]:
            opening.choose_pictures()
    for entry in page.entries:
        measurer.measure(entry)
        entry.run.close()


@dataclass
class _Measurer:
    page: Page
    progress: bool
    _workloads: dict[str, Workload] = field(default_factory=dict)  # by the entry's name
    _failed: set[tuple[str, str]] = field(default_factory=set)  # an entry's name, and a kind of analysis

    def check(self, entry: Entry) -> None:
        """Open a model, so that only figures of its present test images count. Failing that, show what it kept."""
        try:
            entry.run.open()
        except ToughenError as error:
            entry.run.display_only = True
            kept = largest_kept_score(entry)
            if kept is None:
                raise
            entry.headline = kept
            self.page.notes.append(
                f"The figures of {entry.name} are kept ones, and were not checked again. {error}"
            )
        self._release(entry)

    def plan(self, minutes: float | None) -> None:
        page = self.page
        budget = TimeBudget(minutes, self._workload)
        measurable = [entry for entry in page.entries if not entry.run.display_only]
        if measurable:
            budget.fit_scores(measurable, may_sample=measurable[0].run.protocol.limit is None)
            sampled = measurable[0].headline.images
            if sampled is not None:
                say(
                    f"To save time, only {sampled:,} test images are scored; --minutes inf takes all.",
                    self.progress,
                )
        if page.detailed:
            page.left_out = budget.fit_analyses(page.detailed, ["everyday", *FIGURE_KINDS])
        seconds = sum(budget.seconds_left(entry, page.measurements(entry)) for entry in page.entries)
        for entry in page.detailed[:_MODELS_WITH_A_PHOTO]:  # which photo is not known before the scores are
            if budget.seconds_left(entry, [entry.headline]) > 0:
                seconds += self._workload(entry).seconds(Measurement("photo"))
        if seconds > 0:
            say(f"This takes roughly {in_words(seconds)}, judged from the time of a few passes.", self.progress)

    def measure(self, entry: Entry) -> None:
        """Make an entry's measurements. An analysis that does not suit it leaves a note."""
        run = entry.run
        missing = [] if run.display_only else self._missing(entry)
        if not missing:
            return
        if entry.headline in missing:
            say(f"Measuring {entry.name} ...", self.progress)
            run.measure(entry.headline)
            missing.remove(entry.headline)
        with progress_bar(f"Analysing {entry.name}", len(missing), self.progress and bool(missing)) as advance:
            for measurement in missing:
                try:
                    run.measure(measurement)
                except ToughenError as error:
                    self._failed.add((entry.name, measurement.kind))
                    self.page.gaps.append(f"{entry.name} has no {measurement.kind} figure. {error}")
                advance(1)
        self._release(entry)

    def _missing(self, entry: Entry) -> list[Measurement]:
        return [
            measurement
            for measurement in self.page.measurements(entry)
            if entry.run.kept(measurement) is None and (entry.name, measurement.kind) not in self._failed
        ]

    def _workload(self, entry: Entry) -> Workload:
        if entry.name not in self._workloads:
            self._workloads[entry.name] = Workload.of(entry.run.open(), entry.run.threat(entry.headline))
            self._release(entry)
        return self._workloads[entry.name]

    def _release(self, entry: Entry) -> None:
        if len(self.page.entries) > _MOST_OPEN_MODELS:
            entry.run.close()
