"""A chart is a list of panels. On a page each is its own picture, so that they stack on a phone."""

import base64
import io
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from toughen.reports.charts.styles import Legend, shorten
from toughen.tables import one_line
from toughen.utils.atomic_io import replacing

if TYPE_CHECKING:  # matplotlib takes a second to import, which a study's workers and its tables do without
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANEL_WIDTH = 3.5  # inches, at which 9-point text is legible on a phone
_MIN_FIGURE_WIDTH = 4.6
_MAX_COLUMNS = 3
_MAX_LEGEND_CHARACTERS = 48
_RC_PARAMS: Any = {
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
    """One plot. `draw` fills its axes, and `height` is in inches."""

    title: str
    draw: Callable[[Axes], object]
    height: float = 2.7
    polar: bool = False


class Picture(NamedTuple):
    """An SVG image that a page can embed."""

    title: str
    data_uri: str


@dataclass
class Chart:
    """Panels with a common title, caption and legend. Each `panels_per_run` in a row belong to one run."""

    title: str
    caption: str
    panels: list[Panel]
    legend: Legend = field(default_factory=list)
    panels_per_run: int = 1

    def figure(self, footer: str = "") -> Figure:
        """Return a matplotlib figure of all panels and the legend, with any `footer` under the title."""
        with _chart_style():
            figure = self._compose(footer)
            figure.draw_without_rendering()  # ticks are made on the first drawing, and take the style then in force
        return figure

    def save(self, stem: Path, footer: str = "") -> list[Path]:
        """Write the figure to `stem` with the suffixes .pdf and .png, and return the two paths."""
        paths = []
        with _chart_style():
            figure = self._compose(footer)
            for file_format in ("pdf", "png"):
                path = stem.with_name(f"{stem.name}.{file_format}")
                with replacing(path) as temporary:
                    figure.savefig(temporary, format=file_format, dpi=200)
                paths.append(path)
        return paths

    def pictures(self) -> list[Picture]:
        """Return a picture of each panel."""
        pictures = []
        with _chart_style():
            for panel in self.panels:
                figure = _new_figure(_PANEL_WIDTH, panel.height)
                _add_panel(figure, panel)
                pictures.append(Picture(one_line(panel.title), _data_uri(figure)))
        return pictures

    def legend_pictures(self) -> list[Picture]:
        """Return a small picture of each line or marker. Its name is left to the page, where it can wrap."""
        pictures = []
        with _chart_style():
            for name, style in self.legend:
                figure = _new_figure(0.45 if style["linestyle"] else 0.2, 0.2)
                figure.set_layout_engine(None)
                axes = figure.add_axes((0, 0, 1, 1))
                axes.plot([0, 1, 2], [0, 0, 0], markevery=[1], **style)
                axes.set_axis_off()
                pictures.append(Picture(name, _data_uri(figure)))
        return pictures

    def _compose(self, footer: str) -> Figure:
        """Return the figure before its first drawing."""
        rows, columns = self._grid_shape()
        width = max(_PANEL_WIDTH * columns, _MIN_FIGURE_WIDTH)
        legend_columns = self._legend_columns(width)
        legend_height = 0.2 * math.ceil(len(self.legend) / legend_columns)
        height = rows * max(panel.height for panel in self.panels) + legend_height + 0.5
        title = one_line(self.title)
        if footer:
            title += f"\n{footer}"

        figure = _new_figure(width, height)
        figure.suptitle(title, fontsize=9.5, wrap=True)
        for index, panel in enumerate(self.panels):
            if rows == self.panels_per_run:  # each run has a column, as in the papers
                column, row = divmod(index, rows)
            else:
                row, column = divmod(index, columns)
            _add_panel(figure, panel, (rows, columns, 1 + row * columns + column))
        if self.legend:
            self._add_legend(figure, legend_columns)
        return figure

    def _grid_shape(self) -> tuple[int, int]:
        """Return the number of rows and of columns that the panels are laid out in."""
        count = len(self.panels)
        has_column_for_each_run = 1 < self.panels_per_run < count
        rows = self.panels_per_run if has_column_for_each_run else math.ceil(count / _MAX_COLUMNS)
        return rows, math.ceil(count / rows)

    def _legend_labels(self) -> list[str]:
        return [shorten(name, _MAX_LEGEND_CHARACTERS) for name, _ in self.legend]

    def _legend_columns(self, figure_width: float) -> int:
        longest = max(map(len, self._legend_labels()), default=0)
        column_width = 0.75 + 0.08 * longest
        return max(1, int(figure_width / column_width))

    def _add_legend(self, figure: Figure, columns: int) -> None:
        from matplotlib.lines import Line2D

        handles = [Line2D([], [], **style) for _, style in self.legend]
        figure.legend(handles, self._legend_labels(), loc="outside lower center", ncols=columns)


@contextmanager
def _chart_style() -> Iterator[None]:
    """Apply the charts' matplotlib settings in place of the user's, and hide warnings about missing glyphs."""
    import matplotlib.style

    with matplotlib.style.context(["default", _RC_PARAMS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        yield


def _new_figure(width: float, height: float) -> Figure:
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def _add_panel(figure: Figure, panel: Panel, subplot: tuple[int, int, int] = (1, 1, 1)) -> None:
    axes = figure.add_subplot(*subplot, projection="polar" if panel.polar else None)
    axes.set_title(panel.title, pad=30 if panel.polar else None)
    panel.draw(axes)


def _data_uri(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="svg", dpi=180, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()
