"""Pictures of features and of images: each run has panels of its own."""

import base64
import io
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from toughen.analysis import CrossOver, Embedding, Examples
from toughen.analysis.results import Answer, Point
from toughen.reports.charts.base import Chart, Panel, Style, dotted, short, style, styled

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_KINDS = {"clean": "clean", "friendly": "friendly PGD", "pgd": "PGD-20"}


def _class_legend(classes: Sequence[str]) -> list[tuple[str, Style]]:
    return [(name, dotted(style(index))) for index, name in enumerate(classes)]


def _scatter(points: list[Point], labels: list[int], frame: list[Point], names: list[str], axes: Axes) -> None:
    """The panels of one run share their `frame`, so a point's movement can be seen. `names` go on the classes."""
    places, size = np.array(points), float(np.clip(9000 / len(points), 9, 22))
    for label in sorted(set(labels)):
        look = style(label)
        x, y = places[np.array(labels) == label].T
        axes.scatter(x, y, s=size, c=look["color"], marker=look["marker"], lw=0, alpha=0.75, rasterized=True)
        if names:
            box = {"facecolor": "white", "alpha": 0.8, "edgecolor": look["color"], "pad": 1.5}
            middle, name = (float(np.median(x)), float(np.median(y))), short(names[label], 12)
            axes.annotate(name, middle, (0, 11), textcoords="offset points", ha="center", size=8, bbox=box)
    axes.update_datalim(frame)
    axes.margins(0.09)
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set(visible=True, color="#bbbbbb")


def embedding_chart(runs: Mapping[str, Embedding | None]) -> Chart:
    drawn = styled(runs)
    panels = [
        Panel(
            f"{short(name, 24)}: {kind}",
            partial(_scatter, points, it.labels, it.clean + it.adversarial, names),
            3.2,
        )
        for name, it, _ in drawn
        for kind, points, names in (("clean", it.clean, it.classes), ("PGD-20", it.adversarial, []))
    ]
    first = drawn[0][1]
    caption = (
        f"A t-SNE map of the last features of {first.n:,} test images of {len(first.classes)} classes, clean and "
        "after PGD-20. A run's two panels are one map: in a robust model, each class stays where it was. "
        "Distances between clusters, and between runs, mean nothing."
    )
    return Chart("Features, clean and under attack", caption, panels, _class_legend(first.classes), together=2)


def cross_over_chart(runs: Mapping[str, CrossOver | None]) -> Chart:
    drawn = styled(runs)
    panels = [
        Panel(
            f"{short(name)}\n{title}: mixture {it.mixture[kind]:.2f}",
            partial(
                _scatter, it.points[kind], it.labels, [point for some in it.points.values() for point in some], []
            ),
        )
        for name, it, _ in drawn
        for kind, title in _KINDS.items()
    ]
    first = drawn[0][1]
    caption = (
        f"Two classes that look alike ({first.n:,} images) in a middle layer, on its first two principal "
        "components. Friendly PGD stops once the model is wrong. The mixture is the share of an image's nearest "
        "clean neighbours that are of the other class: 0 is apart, 0.5 is mixed, and more is crossed over."
    )
    return Chart("Cross-over mixture", caption, panels, _class_legend(first.classes), together=3)


def _verdict(answer: Answer) -> str:
    return f"{short(answer.name, 14)}\n{answer.confidence:.0%}, {'right' if answer.right else 'WRONG'}"


def _gallery(examples: Examples, axes: Axes) -> None:
    pitch = 1.45
    for row, example in enumerate(examples.examples):
        pictures = (example.image, example.perturbation, example.adversarial_image)
        texts = (_verdict(example.clean), f"true class:\n{short(example.label, 14)}", _verdict(example.adversarial))
        wrong = (not example.clean.right, False, not example.adversarial.right)
        for column, (picture, text, marked) in enumerate(zip(pictures, texts, wrong, strict=True)):
            pixels = np.array(Image.open(io.BytesIO(base64.b64decode(picture))).convert("RGB"))
            height, width = np.array(pixels.shape[:2]) / max(pixels.shape[:2])
            middle, bottom = 1.25 * column, pitch * row + 1
            extent = (middle - width / 2, middle + width / 2, bottom, bottom - height)
            axes.imshow(pixels, extent=extent, interpolation="none")
            colour, weight = ("#a63c00", "bold") if marked else ("black", "normal")
            axes.text(middle, bottom + 0.04, text, ha="center", va="top", size=8, color=colour, weight=weight)
    for column, heading in enumerate(("image", "change", "attacked")):
        axes.text(1.25 * column, -0.06, heading, ha="center", va="bottom", size=8, color="#555555")
    axes.set(xlim=(-0.75, 3.25), ylim=(pitch * len(examples.examples), -0.3))
    axes.set_axis_off()


def gallery_chart(runs: Mapping[str, Examples | None]) -> Chart:
    panels = [Panel(short(name), partial(_gallery, it), 0.6 + 1.25 * it.n) for name, it, _ in styled(runs)]
    caption = (
        "Under each image is the model's answer and confidence. The change is magnified; grey is no change. "
        "Half are chosen because PGD-20 broke them and half because it did not, so they do not show how often."
    )
    return Chart("What the attack looks like", caption, panels)
