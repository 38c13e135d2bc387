"""A study's figures and its report: what they need measured, and the files."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from toughen.reports.charts.base import Chart
from toughen.reports.figures import RUN_FIGURES, TABLE_FIGURES, Entry, run_chart
from toughen.reports.measuring import Question, data_label
from toughen.reports.page import DETAILED_RUNS, Page, Section
from toughen.studies.plan import Line, Plan, TablePlan
from toughen.studies.results import Asked, Results
from toughen.studies.run_spec import Cell
from toughen.tables import Table

_MOST_DRAWN_RUNS = 20


def likely_questions(plan: Plan) -> dict[Cell, list[Asked]]:
    """What the report will ask if no run fails, for the estimate."""
    firsts = {line.cells[0]: table for table in plan.tables for line in table.lines}
    analyses = [Question(kind) for figure in RUN_FIGURES.values() for kind in figure.kinds if kind != "score"]
    return {
        cell: [(table.protocol, it) for it in [table.headline, *analyses * (rank < DETAILED_RUNS)]]
        for rank, (cell, table) in enumerate(firsts.items())
    }


class Illustration:
    """A row is shown by its first seed that has finished."""

    def __init__(self, plan: Plan, results: Results) -> None:
        self._plan, self._results = plan, results
        self._cells: dict[Path, Cell] = {cell.run(results.out): cell for it in plan.tables for cell in it.cells}
        self._entries = {table.name: self._table_entries(table) for table in plan.tables}
        distinct: dict[object, Entry] = {}
        for entry in (entry for entries in self._entries.values() for entry in entries):
            key = entry.run.path, entry.run.protocol, entry.run.threat(entry.headline), entry.headline.attacks
            known = distinct.setdefault(key, entry)
            known.other_seeds = max(known.other_seeds, entry.other_seeds, key=len)
        self._page = Page(plan.title, _named_apart(list(distinct.values())), plan.scale)

    def questions(self) -> dict[Cell, list[Asked]]:
        asked = [(entry, question) for entry in self._page.entries for question in self._page.questions(entry)]
        for table in self._plan.tables:
            kinds = [kind for name in table.spec.figures if name in RUN_FIGURES for kind in RUN_FIGURES[name].kinds]
            asked += [
                (entry, entry.question(kind))
                for it in self._alike(table).values()
                for entry in it
                for kind in kinds
            ]
        wanted: dict[Cell, list[Asked]] = defaultdict(list)
        for entry, question in asked:
            if entry.run.has_weights:
                wanted[self._cells[entry.run.path]].append((entry.run.protocol, question))
        return wanted

    def write(self, tables: Mapping[str, Table]) -> list[Path]:
        files, sections, out = [], [], self._results.out
        notes = [f"The run {name} failed: {reason}" for name, reason in self._results.failures.items()]
        for table in self._plan.tables:
            charts = []
            for figure in table.spec.figures:
                drawn = list(self._charts(figure, table, tables[table.name]))
                notes += [f"{table.spec.title} has nothing to draw its figure {figure} from."] * (not drawn)
                for number, chart in enumerate(drawn, 1):
                    stem = f"{table.name}-{figure}" + f"-{number}" * (len(drawn) > 1)
                    files += chart.save(out / stem, self._plan.scale)
                charts += drawn
            sections.append(Section(tables[table.name], charts, table.spec.figures))
        replace(self._page, sections=sections, notes=notes).write(page := out / "report.html")
        return [*files, page]

    def _table_entries(self, table: TablePlan) -> list[Entry]:
        def entries(line: Line) -> list[Entry]:
            runs = [run for cell in line.cells if (run := self._results.run(cell, table.protocol))]
            return [Entry(line.name, runs[0], table.headline, runs[1:])] if runs else []

        return [entry for line in table.lines for entry in entries(line)]

    def _alike(self, table: TablePlan) -> dict[str, list[Entry]]:
        """The runs that one figure shows."""
        groups: dict[str, list[Entry]] = defaultdict(list)
        sizes = {entry.run.config.get("image_size") for entry in self._entries[table.name]}
        for entry in self._entries[table.name]:
            size = "x".join(map(str, entry.run.facts.shape[1:]))
            groups[_conditions(entry) + f", {size}" * (len(sizes) > 1)].append(entry)
        return {conditions: entries[:_MOST_DRAWN_RUNS] for conditions, entries in groups.items()}

    def _charts(self, figure: str, plan: TablePlan, table: Table) -> Iterator[Chart]:
        """One for each data set and threat."""
        charts: dict[str, Chart | None] = {}
        if figure in TABLE_FIGURES:
            charts = {conditions: TABLE_FIGURES[figure](rows) for conditions, rows in table.alike().items()}
        else:
            charts = {conditions: run_chart(figure, entries) for conditions, entries in self._alike(plan).items()}
        for conditions, chart in charts.items():
            if chart and chart.panels:
                yield replace(chart, title=f"{chart.title} (tested on {conditions})")


def _conditions(entry: Entry) -> str:
    return f"{data_label(entry.run.config['data'])}, {entry.run.threat(entry.headline)}"


def _named_apart(entries: Sequence[Entry]) -> list[Entry]:
    """Rows of different tables or data sets may share a name."""
    suffixes: list[Callable[[Entry], str]] = [
        _conditions,
        lambda entry: entry.run.path.name.rpartition("-")[2],
        lambda entry: f"{entry.run.protocol.checkpoint} epoch",
        lambda entry: entry.headline.attacks,
    ]
    for suffix in suffixes:
        differences = Counter(name for name, _ in {(it.name, suffix(it)) for it in entries})
        entries = [
            replace(it, name=f"{it.name} ({suffix(it)})") if differences[it.name] > 1 else it for it in entries
        ]
    return list(entries)
