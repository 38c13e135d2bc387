"""The colours, markers and labels that all charts share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from toughen.tables import one_line

type Style = dict[str, Any]
"""Keyword arguments for matplotlib's `plot`."""

type Legend = list[tuple[str, Style]]

# No two series share a marker, so colour is never the only cue.
_OKABE_ITO = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#222222", "#e69f00", "#56b4e9")
_TOL = ("#882255", "#999933", "#888888")
COLOURS = _OKABE_ITO + _TOL
_MARKERS = "os^DvPX<>p"
_LINE_STYLES = ("-", "--", "-.", ":")


@dataclass(frozen=True)
class Series[T]:
    """The data of one run or row, with the name and the style that it is drawn in."""

    name: str
    data: T
    style: Style


def nth_style(index: int) -> Style:
    """Return the style of the series with this index. When the colours repeat, the line styles shift by one."""
    shift = index // len(COLOURS)
    return {
        "color": COLOURS[index % len(COLOURS)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "linestyle": _LINE_STYLES[(index + shift) % len(_LINE_STYLES)],
    }


def markers_only(style: Style) -> Style:
    """Return `style` without its line."""
    return style | {"linestyle": ""}


def as_series[T](data_by_name: Mapping[str, T | None]) -> list[Series[T]]:
    """Return a series for each entry that is not None.

    Its style follows from its position among all entries, so a run looks the same in every chart.
    """
    return [
        Series(name, data, nth_style(index))
        for index, (name, data) in enumerate(data_by_name.items())
        if data is not None
    ]


def line_legend(all_series: Iterable[Series[Any]]) -> Legend:
    """Return the legend for series that are drawn as lines."""
    return [(series.name, series.style) for series in all_series]


def marker_legend(all_series: Iterable[Series[Any]]) -> Legend:
    """Return the legend for series that are drawn as markers alone."""
    return [(series.name, markers_only(series.style)) for series in all_series]


def shorten(text: str, width: int = 32) -> str:
    """Return `text` on one line of at most `width` characters. Its end stays, as a grid's rows differ there."""
    text = one_line(text)
    if len(text) <= width:
        return text
    tail = width // 4
    head = width - 1 - tail
    return f"{text[:head]}…{text[-tail:]}"
