"""The report: one HTML file that loads nothing."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from toughen.reports.charts.base import Chart
from toughen.reports.charts.tables import radar_chart
from toughen.reports.figures import FIGURE_KINDS, RUN_FIGURES, Entry, run_chart
from toughen.reports.measured_model import HELD_OUT_BY_PEER, MeasuredModel
from toughen.reports.measurement import Measurement
from toughen.reports.opening import Opening, whole_percent
from toughen.reports.summary import Comparison, ScoredEntry, comparisons_of, why_apart
from toughen.runs import FORMAT, versions
from toughen.tables import Table, Value
from toughen.threats import Threat
from toughen.utils.atomic_io import write_text
from toughen.utils.settings import flatten, format_number

DETAILED_RUNS = 8  # more cannot be told apart in a figure, and each adds about 0.3 MB


@dataclass
class Section:
    """A study's table, and the figures that it asked for."""

    table: Table
    charts: list[Chart]
    figures: list[str]  # their names


@dataclass
class Page:
    """A report. It shows what its runs have kept, and measures nothing."""

    title: str
    entries: Sequence[Entry]
    scale: str = ""  # how a study was scaled down
    sections: Sequence[Section] = ()
    notes: list[str] = field(default_factory=list)  # what every reader must know of the figures
    has_opening: bool = False  # a study's page starts with the ranking
    left_out: list[str] = field(default_factory=list)  # the kinds of analysis that there was no time for
    gaps: list[str] = field(default_factory=list)  # why an analysis is missing

    @property
    def detailed(self) -> Sequence[Entry]:
        """The entries that have analyses."""
        return self.entries[:DETAILED_RUNS]

    def measurements(self, entry: Entry) -> list[Measurement]:
        """Return what the page shows of this entry. The score comes first."""
        kinds = [*entry.chosen]
        if any(entry is detailed for detailed in self.detailed):
            kinds += [kind for kind in FIGURE_KINDS if kind not in self.left_out]
        return [entry.headline, *map(entry.measurement, dict.fromkeys(kinds))]

    def openings(self, comparisons: Sequence[Comparison]) -> list[Opening]:
        """Return the opening of each comparison."""
        return [
            Opening(number, comparison, self._detailed_members(comparison))
            for number, comparison in enumerate(comparisons, 1)
        ]

    def write(self, path: Path) -> None:
        """Write the HTML file."""
        import jinja2

        comparisons = comparisons_of(self.entries)
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("toughen.reports"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
        )
        environment.filters |= {"size": _short_size, "whole_percent": whole_percent}
        shared_settings, own_settings = _split_settings(self.entries)
        text = environment.get_template("page.html").render(
            page=self,
            comparisons=comparisons,
            why_apart=why_apart(comparisons) if len(comparisons) > 1 else "",
            openings=self.openings(comparisons) if self.has_opening else [],
            details=[(comparison, self._charts(comparison)) for comparison in comparisons],
            notes=self.notes + self._notes_on_held_out() + self._caveats(),
            gaps=self.gaps + self._notes_on_gaps(),
            shared_settings=shared_settings,
            own_settings=own_settings,
            versions=versions(),
            format=FORMAT,
        )
        write_text(path, text.encode(errors="replace").decode())  # a file's name need not be Unicode

    def _notes_on_held_out(self) -> list[str]:
        names = [
            entry.name for entry in self.entries if isinstance(entry.run, MeasuredModel) and entry.run.held_out
        ]
        if not names:
            return []
        return [f"For {', '.join(names)}: {HELD_OUT_BY_PEER}"]

    def _notes_on_gaps(self) -> list[str]:
        incomplete = []
        for entry in self.entries:
            if any(entry.run.kept(measurement) is None for measurement in self.measurements(entry)):
                incomplete.append(entry.name)
        notes = []
        if self.left_out:
            notes.append(f"There was no time for these analyses: {', '.join(self.left_out)}. Raise --minutes.")
        if incomplete:
            notes.append(f"Some measurements of {', '.join(incomplete)} are missing, so they are not shown.")
        if len(self.entries) > DETAILED_RUNS:
            notes.append(f"The figures of single runs show the first {DETAILED_RUNS} of {len(self.entries)}.")
        return notes

    def _caveats(self) -> list[str]:
        """Return why the figures that have been read may be out of date, each reason with its entries' names."""
        names: dict[str, list[str]] = defaultdict(list)
        for entry in self.entries:
            caveats = {caveat for run in (entry.run, *entry.other_seeds) for caveat in run.caveats}
            for caveat in sorted(caveats):
                names[caveat].append(entry.name)
        return [f"For {', '.join(affected)}: {caveat}" for caveat, affected in names.items()]

    def _detailed_members(self, comparison: Comparison) -> list[ScoredEntry]:
        detailed_runs = {id(entry.run) for entry in self.detailed}
        return [member for member in comparison.members if id(member.entry.run) in detailed_runs]

    def _charts(self, comparison: Comparison) -> list[Chart]:
        members = self._detailed_members(comparison)
        if not members:
            return []
        entries = [member.entry for member in members]
        shown_above = self.sections[0].figures if len(self.sections) == 1 else []
        charts = [run_chart(figure, entries) for figure in RUN_FIGURES if figure not in shown_above]
        if len(members) > 1 and "radar" not in shown_above:
            charts.insert(1, radar_chart(_radar_table(Comparison(members))))
        return [chart for chart in charts if chart and chart.panels]


def _short_size(threat: Threat) -> str:
    """Return a threat's size as in "8/255" or "0.5/255", or else to three digits."""
    is_in_levels = "/" in format_number(threat.eps) or "/" in format_number(4 * threat.eps)
    return f"{255 * threat.eps:g}/255" if is_in_levels else f"{threat.eps:.3g}"


def _radar_table(comparison: Comparison) -> Table:
    """Return clean accuracy, each attack and time, as in FAAT's Fig. 6. One attack gets the weakest class too."""
    table = comparison.table()
    accuracy_columns = max(3, 1 + len(comparison.first_score.attacks))
    columns = [*range(accuracy_columns), -1]
    rows = []
    for row, member in zip(table.rows, comparison.members, strict=True):
        values = [row.values[column] if member.has_learned else Value() for column in columns]
        rows.append(replace(row, values=values))
    return replace(table, headings=[table.headings[column] for column in columns], rows=rows)


def _split_settings(entries: Sequence[Entry]) -> tuple[dict[str, str], dict[str, dict[str, str]]]:
    """Return the settings that all entries share, and each one's others by its name."""
    all_settings = [_settings_as_text(entry) for entry in entries]
    shared = all_settings[0] if all_settings else {}
    for settings in all_settings[1:]:
        shared = {key: value for key, value in shared.items() if settings.get(key) == value}
    own = {}
    for entry, settings in zip(entries, all_settings, strict=True):
        others = {key: value for key, value in settings.items() if key not in shared}
        if others:
            own[entry.name] = others
    return shared, own


def _settings_as_text(entry: Entry) -> dict[str, str]:
    run = entry.run
    score = run.kept(entry.headline)
    threat = score.threat if score else run.stated_threat(entry.headline)
    evaluation = vars(run.protocol) | {
        "data": run.other_data,
        "attacks": entry.headline.attacks,
        "threat": str(threat) if threat else None,
    }
    tables: dict[str, Any] = {
        "evaluation": {key: value for key, value in evaluation.items() if value is not None},
        "run": run.details,
    }
    texts = {}
    for key, value in flatten(run.config | tables).items():
        texts[key] = value if isinstance(value, str) else json.dumps(value, default=str)
    return texts
