"""The class center distance (CCD) of the FAAT paper's Fig. 5."""

from functools import partial
from statistics import mean

import torch
from torch import Tensor

from toughen.analysis.base import AnalysisColumn, AnalysisKind, AnalysisResult
from toughen.analysis.layers import feature_layer
from toughen.analysis.model_under_test import ModelUnderTest

_LEAST_IMAGES_A_CLASS = 5  # in a sample, which takes fewer classes for that; one image has no spread


class CenterDistance(AnalysisResult):
    """The CCD of each class. It is NaN or infinite where two classes have the same center."""

    layer: str
    adversarial: bool
    classes: list[str]
    values: list[float]

    @property
    def mean(self) -> float:
        """The mean over the classes."""
        return mean(self.values)


def center_distance(model: ModelUnderTest, adversarial: bool = False, layer: str | None = None) -> CenterDistance:
    """Return each class's spread over its distance to the others."""
    layer = layer or feature_layer(model.engine.module)
    images = model.images
    if model.most_images is not None:
        classes = max(2, model.most_images // _LEAST_IMAGES_A_CLASS)
        images = model.sample(None, images.labels.unique()[:classes])
    labels = images.labels.cpu()
    features = model.features(images, layer, "pgd" if adversarial else "clean")
    return CenterDistance(
        n=len(labels),
        threat=model.threat,
        layer=layer,
        adversarial=adversarial,
        classes=model.class_names(labels.unique()),
        values=class_center_distances(features, labels).tolist(),
    )


def class_center_distances(features: Tensor, labels: Tensor) -> Tensor:
    """Return CCD(k) = mean over i != k of V_k / |mu_k - mu_i|^2, for each class that occurs, in ascending order.

    V_k is the mean squared distance of class k to its center mu_k. Eq. 7 of the FAAT paper prints mu_i there,
    which only adds 1.
    """
    _, index, counts = labels.unique(return_inverse=True, return_counts=True)
    features = features.double()
    centers = features.new_zeros(len(counts), features.shape[1]).index_add_(0, index, features) / counts[:, None]
    spreads: Tensor = index.bincount((features - centers[index]).square().sum(1)) / counts
    distances: Tensor = torch.cdist(centers, centers, compute_mode="donot_use_mm_for_euclid_dist").square()
    return (spreads[:, None] / distances.fill_diagonal_(torch.inf)).sum(1) / (len(counts) - 1)


CLEAN_CCD = AnalysisKind(
    CenterDistance,
    center_distance,
    passes_per_image=1,
    columns={"ccd": AnalysisColumn("CCD, clean", lambda result: result.mean)},
)
ADVERSARIAL_CCD = AnalysisKind(
    CenterDistance,
    partial(center_distance, adversarial=True),
    passes_per_image=21,
    columns={"ccd-adversarial": AnalysisColumn("CCD, PGD-20", lambda result: result.mean)},
)
