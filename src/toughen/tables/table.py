"""A table of means over seeds, with the figures that papers have published beside them."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from statistics import fmean, stdev
from typing import NamedTuple

from toughen.evaluation import Difference

_BASELINE_NOTE = (
    'A column called "vs. baseline" is the difference from the baseline row in percentage points, paired by seed '
    "and image, with its 95% interval."
)


@dataclass(frozen=True)
class Value:
    """One cell: a measurement from each seed that has one, and the paper's figure if there is one."""

    samples: tuple[float, ...] = ()
    published: float | None = None
    difference: Difference | None = None  # from the baseline row

    @property
    def mean(self) -> float:
        """The mean of the samples, or NaN if there are none."""
        return fmean(self.samples) if self.samples else math.nan

    @property
    def deviation(self) -> float:
        """The sample standard deviation, or NaN if there are fewer than two samples."""
        if len(self.samples) < 2 or not math.isfinite(self.mean):
            return math.nan
        return stdev(self.samples)

    def text(self, decimals: int, seeds: int) -> str:
        """Return the cell as in "3.00 ± 2.65", with the number of samples if some of the `seeds` have none."""
        if not math.isfinite(self.mean):
            return "n/a"
        text = f"{self.mean:z.{decimals}f}"
        if math.isfinite(self.deviation):
            text += f" ± {self.deviation:.{decimals}f}"
        if len(self.samples) < seeds:
            text += f" ({len(self.samples)} of {seeds})"
        return text

    def difference_text(self, decimals: int) -> str:
        """Return the difference from the baseline in percentage points, as in "+1.20 (-0.35 to +2.75)"."""
        if self.difference is None:
            return "n/a"
        mean, low, high = (f"{100 * share:+z.{decimals}f}" for share in self.difference[:3])
        return f"{mean} ({low} to {high})"


class Cell(NamedTuple):
    """What a table shows in one place."""

    text: str
    bold: bool = False


class Heading(NamedTuple):
    """A column's title, and how its figures are shown."""

    title: str
    decimals: int = 2
    percent: bool = False
    cost: bool = False  # less is better
    ranked: bool = True  # one of its figures can be called the best
    follows_threat: bool = True  # its figures depend on the threat that each row states
    compared: bool = False  # each figure's difference from the baseline row stands beside it


@dataclass
class Row:
    """One method's figures.

    Attributes:
        name: The text of the first column.
        values: One cell for each heading.
        seeds: The number of runs that each cell should have a sample from.
        about: The conditions of the measurement by name, such as its data, test images and threat.
        series: In a grid, the name of the line that this row is a point of.
        point: In a grid, this row's value of each setting that varies.
        has_learned: False for a model that is constant or near chance. None of its figures counts as the best.
        is_baseline: Whether other rows are compared with this one.
    """

    name: str
    values: list[Value]
    seeds: int
    about: dict[str, str]
    series: str = ""
    point: dict[str, str] = field(default_factory=dict)
    has_learned: bool = True
    is_baseline: bool = False

    def label_cells(self, conditions: list[str]) -> list[str]:
        """Return the row's name, followed by its value of each of `conditions`."""
        return [self.name, *(self.about.get(key, "") for key in conditions)]


@dataclass
class Table:
    """Rows of figures under common headings. `scale` is a sentence that says how large the experiment was."""

    title: str
    scale: str
    headings: list[Heading]
    rows: list[Row]
    notes: list[str]
    name: str = ""  # for references to it, in lower-case letters, digits and hyphens

    @property
    def conditions(self) -> list[str]:
        """The keys of all rows' `about`, in the order in which they first appear."""
        return list(dict.fromkeys(key for row in self.rows for key in row.about))

    @property
    def varying(self) -> list[str]:
        """The conditions in which the rows differ. Each gets a column, and the others a footnote."""
        varying = []
        for key in self.conditions:
            values = {row.about[key] for row in self.rows if key in row.about}
            if len(values) > 1:
                varying.append(key)
        return varying

    @property
    def labels(self) -> int:
        """The number of leading columns that hold text and not figures."""
        return 1 + len(self.varying)

    def alike(self) -> dict[str, Table]:
        """Return a table for each pair of data and threat, with the rows that were measured under it."""
        groups: dict[str, list[Row]] = defaultdict(list)
        for row in self.rows:
            if any(value.samples for value in row.values):
                name = ", ".join(row.about[key] for key in ("Data", "Threat") if key in row.about)
                groups[name].append(row)
        return {name: replace(self, rows=rows) for name, rows in groups.items()}

    def has_published(self, column: int) -> bool:
        """Return whether any row has a published figure under the heading with this index."""
        return any(row.values[column].published is not None for row in self.rows)

    def best_rows(self, column: int) -> set[int]:
        """Return the indices of the rows with a column's best mean, as it is printed, among those tested alike."""
        heading = self.headings[column]
        if not heading.ranked:
            return set()
        conditions = ["Data", "Test images", "Threat"] if heading.follows_threat else ["Data", "Test images"]
        groups: dict[object, dict[int, float]] = defaultdict(dict)
        for index, row in enumerate(self.rows):
            mean = row.values[column].mean
            if math.isfinite(mean):
                groups[tuple(map(row.about.get, conditions))][index] = round(mean, heading.decimals)

        best_rows: set[int] = set()
        for means in groups.values():
            candidates = {index: mean for index, mean in means.items() if self.rows[index].has_learned}
            if candidates and len(set(means.values())) > 1:
                best = min(candidates.values()) if heading.cost else max(candidates.values())
                best_rows.update(index for index, mean in candidates.items() if mean == best)
        return best_rows

    def grid(self) -> list[list[Cell]]:
        """Return every cell: first the header's, then each row's."""
        varying = self.varying
        labels = [["Method", *varying], *(row.label_cells(varying) for row in self.rows)]
        header, *lines = ([Cell(text) for text in line] for line in labels)
        for column, heading in enumerate(self.headings):
            has_published = self.has_published(column)
            best_rows = self.best_rows(column)
            header.append(Cell(heading.title))
            if has_published:
                header.append(Cell("published"))
            if heading.compared:
                header.append(Cell("vs. baseline"))
            for index, (line, row) in enumerate(zip(lines, self.rows, strict=True)):
                value = row.values[column]
                line.append(Cell(value.text(heading.decimals, row.seeds), bold=index in best_rows))
                if has_published:
                    line.append(Cell("" if value.published is None else f"{value.published:.2f}"))
                if heading.compared:
                    line.append(Cell("baseline" if row.is_baseline else value.difference_text(heading.decimals)))
        return [header, *lines]

    def footnotes(self) -> list[str]:
        """Return a note on what all rows share and how to read the figures, followed by the table's own notes."""
        conditions: dict[str, str] = {}
        for row in self.rows:
            conditions |= row.about
        varying = self.varying
        sentences = [f"{key}: {value}." for key, value in conditions.items() if key not in varying]
        if any(heading.percent for heading in self.headings):
            sentences.append("Accuracies are in percent.")
        seed_counts = sorted({row.seeds for row in self.rows})
        if seed_counts == [1]:
            sentences.append("Measured with one seed.")
        else:
            sentences.append(f"Measured: mean ± deviation of {' or '.join(map(str, seed_counts))} seeds.")
        if any(self.has_published(column) for column in range(len(self.headings))):
            sentences.append('A column called "published" is the paper\'s own result for the one to its left.')
        if any(self.best_rows(column) for column in range(len(self.headings))):
            sentences.append("Bold is the best mean among rows that were tested alike, however small its lead.")
            if not all(row.has_learned for row in self.rows):
                sentences.append("A model that is constant or near chance is never bold.")
        if any(heading.compared for heading in self.headings):
            sentences.append(_BASELINE_NOTE)
            values = [value for row in self.rows for value in row.values]
            if any(value.difference and value.difference.seeds == 1 for value in values):
                sentences.append("With one seed, the interval covers other test images but not other seeds.")
        return [" ".join(sentences), *self.notes]
