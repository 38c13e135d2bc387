"""A t-SNE map of clean and adversarial features, as in the FAAT paper's Fig. 4."""

import torch
from torch import Tensor

from toughen.analysis.base import AnalysisKind, AnalysisResult, Point, as_points
from toughen.analysis.layers import feature_layer
from toughen.analysis.model_under_test import ModelUnderTest
from toughen.analysis.pca import principal_components

EMBEDDED_IMAGES = 1000
_EMBEDDED_CLASSES = 10  # more cannot be told apart in a picture
_PERPLEXITY = 30
_TSNE_DIMENSIONS = 50


class Embedding(AnalysisResult):
    """Clean and adversarial features in one t-SNE map."""

    layer: str
    classes: list[str]
    labels: list[int]  # positions in `classes`
    clean: list[Point]
    adversarial: list[Point]


def embedding(model: ModelUnderTest, limit: int | None = EMBEDDED_IMAGES, layer: str | None = None) -> Embedding:
    """Return a t-SNE map of the first ten classes' clean and adversarial features."""
    layer = layer or feature_layer(model.engine.module)
    images = model.sample(limit, model.images.labels.unique()[:_EMBEDDED_CLASSES])
    features = torch.cat([model.features(images, layer, "clean"), model.features(images, layer, "pgd")])
    clean, adversarial = _tsne(features.nan_to_num(0, 0, 0), model.seed).chunk(2)
    classes, positions = images.labels.unique(return_inverse=True)
    return Embedding(
        n=len(images),
        threat=model.threat,
        layer=layer,
        classes=model.class_names(classes),
        labels=positions.tolist(),
        clean=as_points(clean),
        adversarial=as_points(adversarial),
    )


def _tsne(features: Tensor, seed: int) -> Tensor:
    """Return (n, 2) coordinates. The features are first cut to 50 principal components, as is usual."""
    from sklearn.manifold import TSNE  # takes a second to import

    shifted = features.double() - features[0].double()  # exactly zero for a constant model
    reduced = principal_components(shifted, shifted, _TSNE_DIMENSIONS)
    if len(features.unique(dim=0)) < 5:  # scikit-learn crashes on points without any spread
        return reduced[:, :2]
    reduced = (reduced / reduced[:, 0].std()).float()
    mapper = TSNE(perplexity=min(_PERPLEXITY, (len(features) - 1) / 3), random_state=seed % 2**32, max_iter=600)
    return torch.from_numpy(mapper.fit_transform(reduced.numpy()))


EMBEDDING = AnalysisKind(Embedding, embedding, passes_per_image=22, most_images=EMBEDDED_IMAGES)
