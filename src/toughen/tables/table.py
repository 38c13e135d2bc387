"""A table of means over seeds, and its text as Markdown, CSV and LaTeX. Users' names stay text in each."""

import csv
import io
import math
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from statistics import fmean, stdev
from typing import NamedTuple

_ABSENT = "n/a"
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {sign: "\\" + sign for sign in "&%$#_{}"}


@dataclass(frozen=True)
class Value:
    samples: tuple[float, ...] = ()  # one for each seed that has it
    published: float | None = None

    @property
    def mean(self) -> float:
        return fmean(self.samples) if self.samples else math.nan

    @property
    def deviation(self) -> float:
        """The sample standard deviation, which one seed does not have."""
        return stdev(self.samples) if len(self.samples) > 1 and math.isfinite(self.mean) else math.nan

    def text(self, decimals: int, seeds: int) -> str:
        if not math.isfinite(self.mean):
            return _ABSENT
        deviation = f" ± {self.deviation:.{decimals}f}" * math.isfinite(self.deviation)
        return f"{self.mean:.{decimals}f}{deviation}" + f" ({len(self.samples)} of {seeds})" * (
            len(self.samples) < seeds
        )


class Heading(NamedTuple):
    title: str
    decimals: int = 2
    percent: bool = False
    cost: bool = False  # less is better


@dataclass
class Row:
    name: str
    values: list[Value]
    seeds: int
    about: dict[str, str]  # its data, test images and threat
    series: str = ""
    point: dict[str, str] = field(default_factory=dict)  # its place in a grid


@dataclass
class Table:
    title: str
    scale: str
    headings: list[Heading]
    rows: list[Row]
    notes: list[str]

    @property
    def varying(self) -> list[str]:
        """What the rows do not share gets a column, and the rest a sentence."""
        keys = dict.fromkeys(key for row in self.rows for key in row.about)
        return [key for key in keys if len({row.about[key] for row in self.rows if key in row.about}) > 1]

    @property
    def labels(self) -> int:
        """How many of the first columns are text."""
        return 1 + len(self.varying)

    def alike(self) -> dict[str, Table]:
        """The measured rows, split by their data and threat."""
        groups: dict[str, list[Row]] = defaultdict(list)
        for row in self.rows:
            if any(value.samples for value in row.values):
                groups[", ".join(row.about[key] for key in ("Data", "Threat") if key in row.about)].append(row)
        return {conditions: replace(self, rows=rows) for conditions, rows in groups.items()}

    def has_published(self, column: int) -> bool:
        return any(row.values[column].published is not None for row in self.rows)

    def grid(self) -> list[list[str]]:
        """The header, then each row."""
        varying = self.varying
        lines = [
            ["Method", *varying],
            *([it.name, *(it.about.get(key, "") for key in varying)] for it in self.rows),
        ]
        for column, heading in enumerate(self.headings):
            beside = self.has_published(column)
            lines[0] += [heading.title, "published"] if beside else [heading.title]
            for line, row in zip(lines[1:], self.rows, strict=True):
                value = row.values[column]
                line.append(value.text(heading.decimals, row.seeds))
                line += ["" if value.published is None else f"{value.published:.2f}"] * beside
        return lines

    def footnotes(self) -> list[str]:
        shared = {key: it for row in self.rows for key, it in row.about.items() if key not in self.varying}
        seeds = " or ".join(map(str, sorted({row.seeds for row in self.rows})))
        facts = [f"{key}: {value}." for key, value in shared.items()]
        facts += ["Accuracies are in percent."] * any(heading.percent for heading in self.headings)
        facts.append("Measured with one seed." if seeds == "1" else f"Measured: mean ± deviation of {seeds} seeds.")
        if any(map(self.has_published, range(len(self.headings)))):
            facts.append('A column called "published" is the paper\'s own result for the one to its left.')
        return [" ".join(facts), *self.notes]


def one_line(text: str) -> str:
    return " ".join("".join(sign if sign.isprintable() else " " for sign in text).split())


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~#!])", r"\\\1", one_line(text))


def as_markdown(table: Table) -> str:
    header, *rows = ([_markdown(text) for text in line] for line in table.grid())
    rule = ["---"] * table.labels + ["---:"] * (len(header) - table.labels)
    body = "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *rows))
    notes = "\n".join(f"- {_markdown(note)}" for note in table.footnotes())
    return "\n\n".join(filter(None, [f"# {_markdown(table.title)}", _markdown(table.scale), body, notes])) + "\n"


def _latex(text: str) -> str:
    return "".join(_LATEX.get(sign, sign) for sign in one_line(text))


def as_latex(table: Table) -> str:
    header, *rows = (" & ".join(map(_latex, line)) + r" \\" for line in table.grid())
    layout = "l" * table.labels + "r" * (len(table.grid()[0]) - table.labels)
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs,graphicx}",
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_latex(table.title)}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{layout}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            rf"\par\smallskip{{\footnotesize {_latex(' '.join([table.scale, *table.footnotes()]))}}}",
            "\\end{table}\n",
        ]
    )


def _inert(text: str) -> str:
    """A spreadsheet would run these as formulas."""
    text = one_line(text)
    return "'" * text.startswith(("=", "+", "-", "@")) + text


def as_csv(table: Table) -> str:
    """For programs: a number in each field, and every fact on every row."""
    file, about = io.StringIO(), list(dict.fromkeys(key for row in table.rows for key in row.about))
    parts = [
        ("mean", "deviation", "seeds", *["published"] * table.has_published(i)) for i in range(len(table.headings))
    ]
    figures = [f"{it.title} {part}" for it, names in zip(table.headings, parts, strict=True) for part in names]
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_inert, ["Method", *about, *figures, "Scale"]))
    for row in table.rows:
        numbers = (
            number
            for value, names in zip(row.values, parts, strict=True)
            for number in (value.mean, value.deviation, len(value.samples), value.published)[: len(names)]
        )
        fields = ("" if number is None or not math.isfinite(number) else f"{number:.6g}" for number in numbers)
        labels = map(_inert, [row.name, *(row.about.get(key, "") for key in about)])
        writer.writerow([*labels, *fields, _inert(table.scale)])
    return file.getvalue()
