"""A chart is a list of panels. On a page each is its own picture, so that they stack on a phone."""

import base64
import io
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from toughen.runs import replacing
from toughen.tables import one_line

if TYPE_CHECKING:  # matplotlib takes a second to import, which a study's workers and its tables do without
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Style = dict[str, Any]

# Okabe and Ito's colours, then Tol's. No two series share a marker, so colour is never the only cue.
COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#222222"),
    *("#e69f00", "#56b4e9", "#882255", "#999933", "#888888"),
)
MARKERS = "os^DvPX<>p"
_DASHES = ("-", "--", "-.", ":")
_WIDTH = 3.5  # inches, at which 9-point text is legible on a phone
_MOST_ACROSS = 3
_RC: Any = {
    "text.parse_math": False,  # a name with dollar signs stays a name
    "font.size": 9,
    "font.family": ["DejaVu Sans", "sans-serif"],
    "axes.titlesize": 9.5,
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "lines.markersize": 4.5,
    "lines.linewidth": 1.4,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",  # the browser draws the text, in whatever script it is
    "svg.hashsalt": "toughen",
}


class Panel(NamedTuple):
    title: str
    draw: Callable[[Axes], object]
    height: float = 2.7
    polar: bool = False


class Picture(NamedTuple):
    title: str
    address: str


def style(index: int) -> Style:
    dashes = _DASHES[(index + index // len(COLOURS)) % len(_DASHES)]
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)], "linestyle": dashes}


def dotted(look: Style) -> Style:
    """Its markers alone."""
    return look | {"linestyle": ""}


def styled[T](series: Mapping[str, T | None]) -> list[tuple[str, T, Style]]:
    """A series keeps its look from chart to chart, also where others are absent."""
    return [(name, it, style(index)) for index, (name, it) in enumerate(series.items()) if it is not None]


def short(text: str, most: int = 32) -> str:
    """The end stays, as a grid's rows differ there."""
    text = one_line(text)
    return text if len(text) <= most else f"{text[: most - 1 - most // 4]}…{text[-(most // 4) :]}"


@contextmanager
def _drawing() -> Iterator[None]:
    import matplotlib.style

    with matplotlib.style.context(["default", _RC]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        yield


def _canvas(width: float, height: float) -> Figure:
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def _place(figure: Figure, panel: Panel, *position: int) -> None:
    axes = figure.add_subplot(*position, projection="polar" if panel.polar else None)
    axes.set_title(panel.title, pad=30 if panel.polar else None)
    panel.draw(axes)


def _address(figure: Figure, **options: Any) -> str:
    figure.savefig(file := io.BytesIO(), format="svg", dpi=180, metadata={"Date": None}, **options)
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()


@dataclass
class Chart:
    title: str
    caption: str
    panels: list[Panel]
    legend: list[tuple[str, Style]] = field(default_factory=list)
    together: int = 1  # this many panels in a row belong to one run

    def figure(self, footer: str = "") -> Figure:
        count = len(self.panels)
        rows = self.together if self.together > 1 and count > self.together else math.ceil(count / _MOST_ACROSS)
        columns = math.ceil(count / rows)
        width, across = max(_WIDTH * columns, 4.6), self._legend_columns(max(_WIDTH * columns, 4.6))
        legend_height = 0.2 * math.ceil(len(self.legend) / across)
        with _drawing():
            figure = _canvas(width, rows * max(it.height for it in self.panels) + legend_height + 0.5)
            figure.suptitle(one_line(self.title) + f"\n{footer}" * bool(footer), fontsize=9.5, wrap=True)
            for index, panel in enumerate(self.panels):
                down = self.together == rows  # each run has a column, as in the papers
                _place(
                    figure, panel, rows, columns, 1 + (index % rows * columns + index // rows if down else index)
                )
            self._add_legend(figure, "outside lower center", across)
            figure.draw_without_rendering()  # ticks are made on the first drawing, and take the style then in force
        return figure

    def save(self, stem: Path, footer: str = "") -> list[Path]:
        figure, paths = self.figure(footer), [stem.with_name(f"{stem.name}.{form}") for form in ("pdf", "png")]
        for path in paths:
            with _drawing(), replacing(path) as partial:
                figure.savefig(partial, format=path.suffix[1:], dpi=200)
        return paths

    def pictures(self) -> list[Picture]:
        pictures = []
        with _drawing():
            for panel in self.panels:
                _place(figure := _canvas(_WIDTH, panel.height), panel, 1, 1, 1)
                pictures.append(Picture(one_line(panel.title), _address(figure)))
        return pictures

    def legend_pictures(self) -> list[Picture]:
        """A small picture of each line or marker. Its name is left to the page, where it can wrap."""
        pictures = []
        with _drawing():
            for name, look in self.legend:
                axes = (figure := _canvas(0.45 if look["linestyle"] else 0.2, 0.2)).add_axes((0, 0, 1, 1))
                figure.set_layout_engine("none")
                axes.plot([0, 1, 2], [0, 0, 0], markevery=[1], **look)
                axes.set_axis_off()
                pictures.append(Picture(name, _address(figure)))
        return pictures

    def _legend_columns(self, width: float) -> int:
        longest = max((len(short(name, 48)) for name, _ in self.legend), default=0)
        return max(1, int(width / (0.75 + 0.08 * longest)))

    def _add_legend(self, figure: Figure, place: Any, columns: int) -> None:
        from matplotlib.lines import Line2D

        if self.legend:
            handles = [Line2D([], [], **look) for _, look in self.legend]
            figure.legend(handles, [short(name, 48) for name, _ in self.legend], loc=place, ncols=columns)
