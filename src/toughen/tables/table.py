"""A table of means over seeds, with the figures that papers have published beside them."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from statistics import fmean, stdev
from typing import NamedTuple


@dataclass(frozen=True)
class Value:
    """One cell: a measurement from each seed that has one, and the paper's figure if there is one."""

    samples: tuple[float, ...] = ()
    published: float | None = None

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
        text = f"{self.mean:.{decimals}f}"
        if math.isfinite(self.deviation):
            text += f" ± {self.deviation:.{decimals}f}"
        if len(self.samples) < seeds:
            text += f" ({len(self.samples)} of {seeds})"
        return text


class Heading(NamedTuple):
    """A column's title, and how its figures are shown."""

    title: str
    decimals: int = 2
    percent: bool = False
    cost: bool = False  # less is better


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
    """

    name: str
    values: list[Value]
    seeds: int
    about: dict[str, str]
    series: str = ""
    point: dict[str, str] = field(default_factory=dict)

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

    def grid(self) -> list[list[str]]:
        """Return the text of every cell: first the header's, then each row's."""
        varying = self.varying
        header = ["Method", *varying]
        lines = [row.label_cells(varying) for row in self.rows]
        for column, heading in enumerate(self.headings):
            values = [row.values[column] for row in self.rows]
            header.append(heading.title)
            for line, row, value in zip(lines, self.rows, values, strict=True):
                line.append(value.text(heading.decimals, row.seeds))
            if self.has_published(column):
                header.append("published")
                for line, value in zip(lines, values, strict=True):
                    line.append("" if value.published is None else f"{value.published:.2f}")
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
        return [" ".join(sentences), *self.notes]
