"""The report: one HTML file that loads nothing."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from toughen.reports.charts.base import Chart
from toughen.reports.charts.tables import radar_chart
from toughen.reports.figures import RUN_FIGURES, Entry, run_chart
from toughen.reports.measuring import Question
from toughen.reports.summary import Group, alike
from toughen.runs import versions
from toughen.tables import Table, Value
from toughen.utils.atomic_io import FORMAT, write_text
from toughen.utils.settings import flatten

DETAILED_RUNS = 8  # more cannot be told apart in a figure, and each adds about 0.3 MB


@dataclass
class Section:
    """A study's table, and the figures that it asked for."""

    table: Table
    charts: list[Chart]
    figures: list[str]  # their names


@dataclass
class Page:
    title: str
    entries: Sequence[Entry]
    scale: str = ""
    sections: Sequence[Section] = ()
    notes: list[str] = field(default_factory=list)  # what is missing, and why

    def questions(self, entry: Entry) -> list[Question]:
        """What the page shows of this run. The score comes first."""
        detailed = any(entry is it for it in self.entries[:DETAILED_RUNS])
        kinds = [kind for figure in RUN_FIGURES.values() for kind in figure.kinds if detailed]
        return list(dict.fromkeys([entry.headline, *map(entry.question, kinds)]))

    def write(self, path: Path) -> None:
        import jinja2

        groups = alike(self.entries)
        source = Path(__file__).with_name("page.html").read_text("utf-8")
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
        shared, own = _settings(self.entries)
        text = environment.from_string(source).render(
            page=self,
            groups=groups,
            details=[(group, self._charts(group)) for group in groups],
            notes=self.notes + self._gaps(),
            shared=shared,
            own=own,
            versions=versions(),
            format=FORMAT,
        )
        write_text(path, text.encode(errors="replace").decode())  # a file's name need not be Unicode

    def _gaps(self) -> list[str]:
        lacking = [it.name for it in self.entries if not all(map(it.run.kept, self.questions(it)))]
        gaps = [f"Some measurements of {', '.join(lacking)} are missing, so they are not shown."] * bool(lacking)
        if len(self.entries) > DETAILED_RUNS:
            gaps.append(f"The figures of single runs show the first {DETAILED_RUNS} of {len(self.entries)}.")
        return gaps

    def _charts(self, group: Group) -> list[Chart]:
        detailed = {id(entry.run) for entry in self.entries[:DETAILED_RUNS]}
        shown = Group([it for it in group.findings if id(it.entry.run) in detailed])
        if not shown.findings:
            return []
        above = self.sections[0].figures if len(self.sections) == 1 else []
        charts = [
            run_chart(figure, [it.entry for it in shown.findings]) for figure in RUN_FIGURES if figure not in above
        ]
        if len(shown.findings) > 1 and "radar" not in above:
            charts.insert(1, radar_chart(_radar_axes(shown)))
        return [chart for chart in charts if chart and chart.panels]


def _radar_axes(group: Group) -> Table:
    """As in FAAT's Fig. 6: clean accuracy, each attack and time. A single attack gets the weakest class too."""
    table = group.table()
    kept = [*range(max(3, 1 + len(group.score.attacks))), -1]
    rows = [
        replace(row, values=[row.values[column] if finding.has_learned else Value() for column in kept])
        for row, finding in zip(table.rows, group.findings, strict=True)
    ]
    return replace(table, headings=[table.headings[column] for column in kept], rows=rows)


def _settings(entries: Sequence[Entry]) -> tuple[dict[str, str], dict[str, dict[str, str]]]:
    """Those that all runs share, and each one's others."""

    def written(entry: Entry) -> dict[str, str]:
        run = entry.run
        testing = {key: it for key, it in (vars(run.protocol) | {"data": run.other_data}).items() if it is not None}
        facts: dict[str, Any] = {
            "evaluation": testing | {"attacks": entry.headline.attacks, "threat": str(run.threat(entry.headline))},
            "run": {"folder": run.path.name, "chosen_epoch": run.facts.best_epoch, **run.facts.versions},
        }
        values = flatten(run.config | facts)
        return {key: it if isinstance(it, str) else json.dumps(it, default=str) for key, it in values.items()}

    runs = [written(entry) for entry in entries]
    shared = {key: it for run in runs[:1] for key, it in run.items() if all(it == other.get(key) for other in runs)}
    own = [{key: value for key, value in run.items() if key not in shared} for run in runs]
    return shared, {entry.name: settings for entry, settings in zip(entries, own, strict=True) if settings}
