"""The cross-over mixture of the FAT paper: how far attacks mix two classes in a middle layer."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from toughen.analysis.base import AnalysisColumn, AnalysisKind, AnalysisResult, Point, as_points
from toughen.analysis.layers import middle_stage
from toughen.analysis.model_under_test import ModelUnderTest, Variant
from toughen.analysis.pca import principal_components
from toughen.utils.errors import ToughenError, unknown

CROSS_OVER_IMAGES = 500
_VARIANTS: tuple[Variant, ...] = ("clean", "friendly", "pgd")
_GRID = 4  # a middle layer's classes differ in where things are, which a mean over the map would lose
_NEIGHBOURS = 10
_COMPARED_CLASSES = 10
_COMPARED_IMAGES = 1000
_COMPARED_SIDE = 8


class CrossOver(AnalysisResult):
    """Two classes in a middle layer. The keys are "clean", "friendly" and "pgd"."""

    layer: str
    classes: list[str]
    labels: list[int]  # positions in `classes`
    points: dict[str, list[Point]]  # on the clean features' first two principal components
    mixture: dict[str, float]


def cross_over(
    model: ModelUnderTest,
    classes: Sequence[int | str] | None = None,
    limit: int | None = CROSS_OVER_IMAGES,
    layer: str | None = None,
) -> CrossOver:
    """Return how far friendly and PGD images of two classes mix. By default they are the two most alike."""
    pair = _most_alike(replace(model, most_images=None)) if classes is None else _labels_of(model, classes)
    images = model.sample(limit, pair)
    layer = layer or middle_stage(model.engine.module)
    present, positions = images.labels.cpu().unique(return_inverse=True)
    if len(present) != 2:
        raise ToughenError("The cross-over needs test images of two classes; name two, or raise the limit.")

    features = [model.features(images, layer, variant, _GRID).nan_to_num(0, 0, 0) for variant in _VARIANTS]
    clean = features[0]
    planes = principal_components(torch.cat(features), clean, 2).chunk(len(features))
    points: dict[str, list[Point]] = {}
    mixtures: dict[str, float] = {}
    for variant, own_features, plane in zip(_VARIANTS, features, planes, strict=True):
        points[variant] = as_points(plane)
        mixtures[variant] = mixture(own_features, clean, positions)
    return CrossOver(
        n=len(images),
        threat=model.threat,
        layer=layer,
        classes=model.class_names(present),
        labels=positions.tolist(),
        points=points,
        mixture=mixtures,
    )


def mixture(features: Tensor, clean: Tensor, labels: Tensor) -> float:
    """Return the share of a point's nearest clean neighbours that are of another class, averaged over the points.

    Row i of `features` was made from row i of `clean`, which is therefore not its neighbour. For two equal
    classes, 0 is apart, 0.5 is mixed, and more means that they have crossed over.
    """
    distances = torch.cdist(features.double(), clean.double()).fill_diagonal_(torch.inf)
    smallest_class = int(labels.unique(return_counts=True)[1].min())
    nearest = distances.topk(min(_NEIGHBOURS, max(smallest_class - 1, 1)), largest=False).indices
    return float((labels[nearest] != labels[:, None]).double().mean())


def _most_alike(model: ModelUnderTest) -> Tensor:
    """Return the two classes whose mean images are nearest, so that every model is shown the same pair."""
    images = model.sample(_COMPARED_IMAGES, model.images.labels.unique()[:_COMPARED_CLASSES])
    blocks = [adaptive_avg_pool2d(x, _COMPARED_SIDE).cpu() for x, _, _ in model.variants(images, "clean")]
    thumbnails = torch.cat(blocks).flatten(1).double()
    labels = images.labels.cpu()
    classes = labels.unique()
    means = torch.stack([thumbnails[labels == label].mean(0) for label in classes])
    nearest = int(torch.cdist(means, means).fill_diagonal_(torch.inf).argmin())
    row, column = divmod(nearest, len(classes))
    return torch.stack([classes[row], classes[column]])


def _labels_of(model: ModelUnderTest, classes: Sequence[int | str]) -> Tensor:
    names = model.class_names(torch.arange(model.images.classes))
    labels = []
    for given in classes:
        if not isinstance(given, str):
            labels.append(given)
        elif given in names:
            labels.append(names.index(given))
        else:
            raise unknown("class", given, names)
    return torch.tensor(labels)


CROSS_OVER = AnalysisKind(
    CrossOver,
    cross_over,
    passes_per_image=40,
    most_images=CROSS_OVER_IMAGES,
    columns={
        "mixture-clean": AnalysisColumn("Mixture, clean", lambda result: result.mixture["clean"]),
        "mixture-friendly": AnalysisColumn("Mixture, friendly", lambda result: result.mixture["friendly"]),
        "mixture-pgd": AnalysisColumn("Mixture, PGD-20", lambda result: result.mixture["pgd"]),
    },
)
