"""A study's figures and its report: what they need measured, and the files."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from toughen.reports import (
    DETAILED_RUNS,
    FIGURE_KINDS,
    RUN_FIGURES,
    TABLE_FIGURES,
    Chart,
    Entry,
    MeasuredModel,
    Measurement,
    Page,
    Section,
    data_label,
    run_chart,
)
from toughen.studies.plan import StudyPlan, TablePlan
from toughen.studies.results import StoredResults
from toughen.studies.run_spec import RunSpec
from toughen.studies.workers import Tests
from toughen.tables import Table

_MOST_DRAWN_RUNS = 20


def likely_tests(plan: StudyPlan) -> dict[RunSpec, Tests]:
    """Return what the report will need if no run fails, for the estimate."""
    first_seeds = {row.runs[0]: table for table in plan.tables for row in table.rows}
    tests = {}
    for position, (run, table) in enumerate(first_seeds.items()):
        measurements = [table.headline]
        if position < DETAILED_RUNS:
            measurements += [Measurement(kind, threat=table.headline.threat) for kind in FIGURE_KINDS]
        tests[run] = [(table.protocol, measurement) for measurement in measurements]
    return tests


class StudyReport:
    """The figures and the page of a study. A row is shown by its first seed that has finished."""

    def __init__(self, plan: StudyPlan, results: StoredResults) -> None:
        self._plan = plan
        self._results = results
        self._entries = {table.name: self._table_entries(table) for table in plan.tables}
        all_entries = [entry for entries in self._entries.values() for entry in entries]
        self._page = Page(plan.title, _named_apart(_without_repeats(all_entries)), plan.scale)

    def tests(self) -> dict[RunSpec, Tests]:
        """Return what the page and the figures need measured, of the runs that still have their weights."""
        wanted = [(entry, self._page.measurements(entry)) for entry in self._page.entries]
        for table in self._plan.tables:
            figures = [RUN_FIGURES[name] for name in table.spec.figures if name in RUN_FIGURES]
            kinds = [kind for figure in figures for kind in figure.kinds]
            for entries in self._comparable_entries(table).values():
                wanted += [(entry, [entry.measurement(kind) for kind in kinds]) for entry in entries]

        runs = {run.name: run for run in self._plan.runs}
        tests: dict[RunSpec, Tests] = defaultdict(list)
        for entry, measurements in wanted:
            if entry.run.has_weights:
                tests[runs[entry.run.path.name]] += [(entry.run.protocol, each) for each in measurements]
        return tests

    def write(self, tables: Mapping[str, Table]) -> list[Path]:
        """Write the figures and the page from what is kept, and return their files."""
        out = self._results.folder.path
        files = []
        sections = []
        notes = [f"The run {name} failed: {reason}" for name, reason in self._results.failures.items()]
        for plan in self._plan.tables:
            section = Section(tables[plan.name], [], plan.spec.figures)
            sections.append(section)
            for figure in plan.spec.figures:
                charts = self._charts(figure, plan, tables[plan.name])
                section.charts.extend(charts)
                files += self._save(charts, out / f"{plan.name}-{figure}")
                if not charts:
                    notes.append(f"{plan.spec.title} has nothing to draw its figure {figure} from.")
        page = out / "report.html"
        replace(self._page, sections=sections, notes=notes).write(page)
        return [*files, page]

    def _save(self, charts: Sequence[Chart], stem: Path) -> list[Path]:
        files: list[Path] = []
        for number, chart in enumerate(charts, 1):
            numbered = stem.with_name(f"{stem.name}-{number}") if len(charts) > 1 else stem
            files += chart.save(numbered, self._plan.scale)
        return files

    def _table_entries(self, table: TablePlan) -> list[Entry]:
        entries = []
        for row in table.rows:
            seeds = [self._results.finished(run, table.protocol) for run in row.runs]
            finished = [stored for stored in seeds if stored is not None]
            if row.runs[0].is_given:  # without any figure, it may be a model that cannot be opened
                wanted = [(table.protocol, table.headline), *table.all_tests()]
                if not any(self._results.kept(row.runs[0], *test) for test in wanted):
                    continue
            if finished:
                entries.append(Entry(row.name, finished[0], table.headline, finished[1:]))
        return entries

    def _comparable_entries(self, table: TablePlan) -> dict[str, list[Entry]]:
        """Return the groups of rows that one figure can show, by their data and threat."""
        entries = self._entries[table.name]
        sizes_differ = len({entry.run.image_size for entry in entries}) > 1
        groups: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            conditions = _conditions(entry)
            if sizes_differ:
                conditions += f", {entry.run.image_size}"
            # A model from elsewhere may number the classes in another way than the runs do.
            first = groups[conditions][0] if conditions in groups else entry
            is_from_elsewhere = any(isinstance(each.run, MeasuredModel) for each in (first, entry))
            if is_from_elsewhere and first.run.task != entry.run.task:
                conditions += f", with the classes of {entry.name}"
            groups[conditions].append(entry)
        return {conditions: group[:_MOST_DRAWN_RUNS] for conditions, group in groups.items()}

    def _charts(self, figure: str, plan: TablePlan, table: Table) -> list[Chart]:
        """Return a chart for each data set and threat."""
        drawn: dict[str, Chart | None]
        if figure in TABLE_FIGURES:
            drawn = {conditions: TABLE_FIGURES[figure](rows) for conditions, rows in table.alike().items()}
        else:
            groups = self._comparable_entries(plan)
            drawn = {conditions: run_chart(figure, entries) for conditions, entries in groups.items()}
        charts = []
        for conditions, chart in drawn.items():
            if chart is not None and chart.panels:
                charts.append(replace(chart, title=f"{chart.title} (tested on {conditions})"))
        return charts


def _conditions(entry: Entry) -> str:
    return f"{data_label(entry.run.config['data'])}, {entry.run.threat(entry.headline)}"


def _without_repeats(entries: Sequence[Entry]) -> list[Entry]:
    """Return each run that several tables test alike once, with the most seeds that any of them has."""
    distinct: dict[object, Entry] = {}
    for entry in entries:
        key = (entry.run.path, entry.run.protocol, entry.run.threat(entry.headline), entry.headline.attacks)
        first = distinct.setdefault(key, entry)
        if len(entry.other_seeds) > len(first.other_seeds):
            distinct[key] = replace(first, other_seeds=entry.other_seeds)
    return list(distinct.values())


def _named_apart(entries: list[Entry]) -> list[Entry]:
    """Add what differs to the names of rows that share one, as those of different tables or data sets may."""
    details: list[Callable[[Entry], str]] = [
        _conditions,
        lambda entry: entry.run.path.name.rpartition("-seed")[2].partition("-")[2],  # the hash of its settings
        lambda entry: f"{entry.run.protocol.checkpoint} epoch",
        lambda entry: entry.headline.attacks,
    ]
    for detail in details:
        variants = Counter(name for name, _ in {(entry.name, detail(entry)) for entry in entries})
        renamed = []
        for entry in entries:
            name = f"{entry.name} ({detail(entry)})" if variants[entry.name] > 1 else entry.name
            renamed.append(replace(entry, name=name))
        entries = renamed
    return entries
