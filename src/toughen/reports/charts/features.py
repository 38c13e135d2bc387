"""Pictures of features and of images: each run has panels of its own."""

import base64
import io
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from toughen.analysis import Answer, CrossOver, Embedding, Examples, Point
from toughen.reports.charts.base import Chart, Panel
from toughen.reports.charts.styles import Legend, as_series, markers_only, nth_style, shorten

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CROSS_OVER_TITLES = {"clean": "clean", "friendly": "friendly PGD", "pgd": "PGD-20"}
# The distances between a gallery's cells, where an image's longer side is 1.
_COLUMN_SPACING = 1.25
_ROW_SPACING = 1.45


def embedding_chart(runs: Mapping[str, Embedding | None]) -> Chart:
    """Return a chart with two t-SNE maps for each run: of clean images, and of adversarial ones."""
    embeddings = as_series(runs)
    panels = []
    for run in embeddings:
        embedding = run.data
        name = shorten(run.name, 24)
        all_points = embedding.clean + embedding.adversarial
        draw_clean = partial(_draw_scatter, embedding.clean, embedding.labels, all_points, embedding.classes)
        draw_adversarial = partial(_draw_scatter, embedding.adversarial, embedding.labels, all_points, None)
        panels.append(Panel(f"{name}: clean", draw_clean, height=3.2))
        panels.append(Panel(f"{name}: PGD-20", draw_adversarial, height=3.2))
    first = embeddings[0].data
    caption = (
        f"A t-SNE map of the last features of {first.n:,} test images of {len(first.classes)} classes, clean and "
        "after PGD-20. A run's two panels are one map: in a robust model, each class stays where it was. "
        "Distances between clusters, and between runs, mean nothing."
    )
    return Chart(
        "Features, clean and under attack", caption, panels, _class_legend(first.classes), panels_per_run=2
    )


def cross_over_chart(runs: Mapping[str, CrossOver | None]) -> Chart:
    """Return a chart of how two classes' features mix in each run: clean, after friendly PGD, and after PGD."""
    results = as_series(runs)
    panels = []
    for run in results:
        all_points = list(chain.from_iterable(run.data.points.values()))
        for kind, title in _CROSS_OVER_TITLES.items():
            draw = partial(_draw_scatter, run.data.points[kind], run.data.labels, all_points, None)
            panels.append(Panel(f"{shorten(run.name)}\n{title}: mixture {run.data.mixture[kind]:.2f}", draw))
    first = results[0].data
    caption = (
        f"Two classes that look alike ({first.n:,} images) in a middle layer, on its first two principal "
        "components. Friendly PGD stops once the model is wrong. The mixture is the share of an image's nearest "
        "clean neighbours that are of the other class: 0 is apart, 0.5 is mixed, and more is crossed over."
    )
    return Chart("Cross-over mixture", caption, panels, _class_legend(first.classes), panels_per_run=3)


def gallery_chart(runs: Mapping[str, Examples | None]) -> Chart:
    """Return a chart of a few images for each run, beside their perturbations and their adversarial versions."""
    panels = [
        Panel(shorten(run.name), partial(_draw_gallery, run.data), height=0.6 + 1.25 * run.data.n)
        for run in as_series(runs)
    ]
    caption = (
        "Under each image is the model's answer and confidence. The change is magnified; grey is no change. "
        "Half are chosen because the attack broke them and half because it did not, so they do not show how often."
    )
    return Chart("What the attack looks like", caption, panels)


def _class_legend(classes: Sequence[str]) -> Legend:
    return [(name, markers_only(nth_style(index))) for index, name in enumerate(classes)]


def _draw_scatter(
    points: list[Point], labels: list[int], all_points: list[Point], class_names: list[str] | None, axes: Axes
) -> None:
    """Draw `points` in the styles of their classes, and write any `class_names` on the clusters.

    The axes cover `all_points`, which are those of all the run's panels, so that a point's movement can be seen.
    """
    coordinates = np.array(points)
    size = float(np.clip(9000 / len(points), 9, 22))
    for label in sorted(set(labels)):
        style = nth_style(label)
        x, y = coordinates[np.array(labels) == label].T
        axes.scatter(x, y, s=size, c=style["color"], marker=style["marker"], lw=0, alpha=0.75, rasterized=True)
        if class_names:
            name = shorten(class_names[label], 12)
            center = (float(np.median(x)), float(np.median(y)))
            box = {"facecolor": "white", "alpha": 0.8, "edgecolor": style["color"], "pad": 1.5}
            axes.annotate(name, center, (0, 11), textcoords="offset points", ha="center", size=8, bbox=box)
    axes.update_datalim(all_points)
    axes.margins(0.09)
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set(visible=True, color="#bbbbbb")


def _draw_gallery(examples: Examples, axes: Axes) -> None:
    for row, example in enumerate(examples.examples):
        true_class = f"true class:\n{shorten(example.label, 14)}"
        clean = example.clean
        attacked = example.adversarial
        _draw_cell(axes, row, 0, example.image, _describe(clean), highlight=not clean.right)
        _draw_cell(axes, row, 1, example.perturbation, true_class, highlight=False)
        _draw_cell(axes, row, 2, example.adversarial_image, _describe(attacked), highlight=not attacked.right)
    for column, heading in enumerate(("image", "change", "attacked")):
        axes.text(_COLUMN_SPACING * column, -0.06, heading, ha="center", va="bottom", size=8, color="#555555")
    axes.set(xlim=(-0.75, 3.25), ylim=(_ROW_SPACING * len(examples.examples), -0.3))
    axes.set_axis_off()


def _draw_cell(axes: Axes, row: int, column: int, base64_image: str, text: str, highlight: bool) -> None:
    """Draw one image of a gallery, with `text` under it."""
    image = Image.open(io.BytesIO(base64.b64decode(base64_image))).convert("RGB")
    width = image.width / max(image.size)
    height = image.height / max(image.size)
    center = _COLUMN_SPACING * column
    bottom = _ROW_SPACING * row + 1
    extent = (center - width / 2, center + width / 2, bottom, bottom - height)
    axes.imshow(np.array(image), extent=extent, interpolation="none")
    colour = "#a63c00" if highlight else "black"
    weight = "bold" if highlight else "normal"
    axes.text(center, bottom + 0.04, text, ha="center", va="top", size=8, color=colour, weight=weight)


def _describe(answer: Answer) -> str:
    verdict = "right" if answer.right else "WRONG"
    return f"{shorten(answer.name, 14)}\n{answer.confidence:.0%}, {verdict}"
