"""Measures and maps of feature vectors (n, dimensions) with labels (n,)."""

import torch
from torch import Tensor

_NEIGHBOURS = 10
_PERPLEXITY = 30
_TSNE_DIMENSIONS = 50


def class_center_distances(features: Tensor, labels: Tensor) -> Tensor:
    """CCD(k) = mean over i != k of V_k / |mu_k - mu_i|^2, for each class that occurs, in ascending order.

    V_k is the mean squared distance of class k to its center mu_k. Eq. 7 of the FAAT paper prints mu_i there,
    which only adds 1.
    """
    _, index, counts = labels.unique(return_inverse=True, return_counts=True)
    features = features.double()
    centers = features.new_zeros(len(counts), features.shape[1]).index_add_(0, index, features) / counts[:, None]
    spreads: Tensor = index.bincount((features - centers[index]).square().sum(1)) / counts
    distances: Tensor = torch.cdist(centers, centers, compute_mode="donot_use_mm_for_euclid_dist").square()
    return (spreads[:, None] / distances.fill_diagonal_(torch.inf)).sum(1) / (len(counts) - 1)


def mixture(features: Tensor, clean: Tensor, labels: Tensor) -> float:
    """The share of each point's nearest clean neighbours that are of another class, averaged over the points.

    Row i of `features` was made from row i of `clean`, which is therefore not its neighbour. For two equal
    classes, 0 is apart, 0.5 is mixed, and more means that they have crossed over.
    """
    distances = torch.cdist(features.double(), clean.double()).fill_diagonal_(torch.inf)
    smallest_class = int(labels.unique(return_counts=True)[1].min())
    nearest = distances.topk(min(_NEIGHBOURS, max(smallest_class - 1, 1)), largest=False).indices
    return float((labels[nearest] != labels[:, None]).double().mean())


def principal_components(features: Tensor, fitted: Tensor, count: int) -> Tensor:
    """`features` on the first `count` principal axes of `fitted`. Axes that it lacks are zero."""
    center = fitted.mean(0)
    axes = torch.linalg.svd(fitted - center, full_matrices=False).Vh[:count]
    return torch.nn.functional.pad((features - center) @ axes.T, (0, count - len(axes)))


def tsne(features: Tensor, seed: int) -> Tensor:
    """(n, 2). The features are first cut to 50 principal components, as is usual."""
    from sklearn.manifold import TSNE  # takes a second to import

    shifted = features.double() - features[0].double()  # exactly zero for a constant model
    reduced = principal_components(shifted, shifted, _TSNE_DIMENSIONS)
    if len(features.unique(dim=0)) < 5:  # scikit-learn crashes on points without any spread
        return reduced[:, :2]
    reduced = (reduced / reduced[:, 0].std()).float()
    mapper = TSNE(perplexity=min(_PERPLEXITY, (len(features) - 1) / 3), random_state=seed % 2**32, max_iter=600)
    return torch.from_numpy(mapper.fit_transform(reduced.numpy()))
