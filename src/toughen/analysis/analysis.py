"""One model, its test images and a threat, and the questions that can be asked of them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, cross_entropy

from toughen.analysis.examples import choose_examples
from toughen.analysis.feature_metrics import class_center_distances, mixture, principal_components, tsne
from toughen.analysis.results import (
    CenterDistance,
    CrossOver,
    Embedding,
    Examples,
    Point,
    RadiusCurve,
    RiskBound,
    Score,
    class_name,
)
from toughen.attacks import middle_layer, misclassified, parse_attack, parse_attacks
from toughen.data import ImageSet, select_limited
from toughen.engine import Engine
from toughen.evaluation import Result, Subject, Trial, assess, block_size
from toughen.evaluation.crafting import Attacker
from toughen.evaluation.diagnose import PROBE_IMAGES, diagnose
from toughen.models import LAST_FEATURES, pooled
from toughen.threats import Threat
from toughen.utils.allocator import reusing_memory
from toughen.utils.distributed import Ranks
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.modules import BATCH_NORMS, own_autograd
from toughen.utils.random import generator, seeded

ATTACK = "pgd-20"  # makes the images whose features are looked at, as in the FAAT paper
_MAPPED_CLASSES = 10  # more cannot be told apart in a picture
_MIDDLE_GRID = 4  # a middle layer's classes differ in where things are, which a mean over the map would lose
_COMPARED_IMAGES = 1000
_CANDIDATE_EXAMPLES = 64  # never more than a block


def feature_layer(module: nn.Module) -> str:
    """As in the FAAT paper, what enters the last BatchNorm. Without one before the head, the last features."""
    layers = list(module.named_children()) if isinstance(module, nn.Sequential) else []
    weighted = [(name, layer) for name, layer in layers if next(layer.parameters(), None) is not None]
    return weighted[-3][0] if len(weighted) > 2 and isinstance(weighted[-2][1], BATCH_NORMS) else LAST_FEATURES


def _middle_stage(module: nn.Module) -> str:
    """The stage that holds the middle layer, if more follows it. Earlier on, even clean classes are mixed."""
    layer = middle_layer(module)
    stage = layer.partition(".")[0]
    *earlier, _ = (name for name, child in module.named_children() if next(child.parameters(), None) is not None)
    return stage if stage in earlier and isinstance(module.get_submodule(stage), nn.Sequential) else layer


def _points(coordinates: Tensor) -> list[Point]:
    return [(float(f"{x:.4g}"), float(f"{y:.4g}")) for x, y in coordinates.tolist()]


@dataclass(eq=False)
class Analysis:
    """Each method returns plain data, which `toughen.plot` draws. A `limit` is the most images that it uses."""

    subject: Subject = field(repr=False)
    engine: Engine = field(repr=False)
    images: ImageSet = field(repr=False)
    threat: Threat
    seed: int = 0
    progress: bool = False

    @own_autograd()
    @reusing_memory()
    def score(self, attacks: str = "cascade") -> Score:
        """Clean and robust accuracy, in all and by class. With no attack, only the first means anything."""
        chosen = parse_attacks(attacks) if attacks else []
        trial = Trial(self.subject, self.images, self.engine, None, self.seed, None, Ranks(), self.progress)
        result = trial.assess(chosen, self.threat)
        trial.end()
        return Score.of(result, self.images)

    @own_autograd()
    @reusing_memory()
    def radius_curve(self, attacks: str = "apgd-ce-20", limit: int | None = 500) -> RadiusCurve:
        """Accuracy at eight radii up to twice the threat's."""
        images, threats = self._sample(limit), self.threat.curve(self.images.shape)
        results: list[Result] = []
        for threat in threats:
            smaller = results[-1] if results else None
            results.append(assess(self.engine, images, parse_attacks(attacks), threat, self.seed, smaller=smaller))
        return RadiusCurve(
            n=len(images),
            threat=self.threat,
            attacks=attacks,
            radii=[0, *(threat.eps for threat in threats)],
            accuracies=[results[0].clean_accuracy, *(result.robust_accuracy for result in results)],
        )

    def center_distance(self, adversarial: bool = False, layer: str | None = None) -> CenterDistance:
        """Each class's spread over its distance to the others (FAAT's Fig. 5). Lower is better."""
        layer, labels = layer or feature_layer(self.engine.module), self.images.labels.cpu()
        features = self._features(self.images, layer, "pgd" if adversarial else "clean")
        return CenterDistance(
            n=len(labels),
            threat=self.threat,
            layer=layer,
            adversarial=adversarial,
            classes=self._names(labels.unique()),
            values=class_center_distances(features, labels).tolist(),
        )

    def embedding(self, limit: int | None = 1000, layer: str | None = None) -> Embedding:
        """A t-SNE map of the first ten classes' clean and adversarial features (FAAT's Fig. 4)."""
        layer = layer or feature_layer(self.engine.module)
        images = self._sample(limit, self.images.labels.unique()[:_MAPPED_CLASSES])
        features = torch.cat([self._features(images, layer, kind) for kind in ("clean", "pgd")])
        clean, adversarial = tsne(features.nan_to_num(0, 0, 0), self.seed).chunk(2)
        classes, positions = images.labels.unique(return_inverse=True)
        return Embedding(
            n=len(images),
            threat=self.threat,
            layer=layer,
            classes=self._names(classes),
            labels=positions.tolist(),
            clean=_points(clean),
            adversarial=_points(adversarial),
        )

    def cross_over(
        self, classes: Sequence[int | str] | None = None, limit: int | None = 500, layer: str | None = None
    ) -> CrossOver:
        """How far friendly and PGD images of two classes mix in a middle layer. By default, the most alike."""
        pair = self._most_alike() if classes is None else self._labels(classes)
        images, layer = self._sample(limit, pair), layer or _middle_stage(self.engine.module)
        present, positions = images.labels.cpu().unique(return_inverse=True)
        if len(present) != 2:
            raise ToughenError("The cross-over needs test images of two classes; name two, or raise the limit.")
        features = {
            kind: self._features(images, layer, kind, _MIDDLE_GRID).nan_to_num(0, 0, 0)
            for kind in ("clean", "friendly", "pgd")
        }
        planes = principal_components(torch.cat(list(features.values())), features["clean"], 2).chunk(3)
        return CrossOver(
            n=len(images),
            threat=self.threat,
            layer=layer,
            classes=self._names(present),
            labels=positions.tolist(),
            points=dict(zip(features, map(_points, planes), strict=True)),
            mixture={kind: mixture(it, features["clean"], positions) for kind, it in features.items()},
        )

    def risk_bound(self, rho: float = 0.01, limit: int | None = 1000) -> RiskBound:
        """Both sides of FAT's Theorem 1, as PGD estimates them.

        Where the attack succeeds, the first misclassified point on its way stands for the one of least loss.
        Elsewhere its last point stands for the one of most loss.
        """
        images, totals = self._sample(limit), torch.zeros(3, dtype=torch.float64)
        reader = self.engine.using(plain=True)
        for block, friendly in self._versions(images, "friendly"):
            clean, attacked = (reader.logits(x) for x in (block.pixels(), friendly))
            wrong = misclassified(clean, block.labels) | misclassified(attacked, block.labels)
            bits = [cross_entropy(it, block.labels, reduction="none") / math.log(2) for it in (clean, attacked)]
            totals += torch.stack([wrong.double(), bits[0].double(), bits[1].double() + rho * wrong]).sum(1).cpu()
        risk, clean_loss, adversarial_loss = (totals / len(images)).tolist()
        return RiskBound(
            n=len(images),
            threat=self.threat,
            risk=risk,
            clean_loss=clean_loss,
            adversarial_loss=adversarial_loss,
            rho=rho,
        )

    def examples(self, count: int = 6) -> Examples:
        """Images with their perturbations and both answers: half that PGD breaks, and half that it does not."""
        images, adversarial = next(self._versions(self._sample(_CANDIDATE_EXAMPLES), "pgd"))
        examples = choose_examples(self.engine, images, adversarial, count)
        return Examples(n=len(examples), threat=self.threat, examples=examples)

    def _names(self, labels: Tensor) -> list[str]:
        return [class_name(self.images, label) for label in labels.tolist()]

    def _most_alike(self) -> Tensor:
        """The two classes whose mean images are nearest. No model has a say, so all are shown the same pair."""
        images = self._sample(_COMPARED_IMAGES, self.images.labels.unique()[:_MAPPED_CLASSES])
        small = torch.cat([adaptive_avg_pool2d(x, 8).flatten(1).cpu() for _, x in self._versions(images, "clean")])
        labels = images.labels.cpu()
        means = torch.stack([small[labels == label].double().mean(0) for label in labels.unique()])
        nearest = int(torch.cdist(means, means).fill_diagonal_(torch.inf).argmin())
        return torch.tensor([labels.unique()[position] for position in divmod(nearest, len(means))])

    def _labels(self, classes: Sequence[int | str]) -> Tensor:
        names = self._names(torch.arange(self.images.classes))
        for name in classes:
            if isinstance(name, str) and name not in names:
                raise unknown("class", name, names)
        return torch.tensor([names.index(name) if isinstance(name, str) else name for name in classes])

    def _sample(self, limit: int | None, classes: Tensor | None = None) -> ImageSet:
        if limit is not None and limit < 1:
            raise ToughenError(f"A limit of {limit} leaves no image; use 1 or more.")
        images = self.images
        if classes is not None:
            images = images[torch.isin(images.labels.cpu(), classes.cpu())]
        return images[select_limited(images.labels.cpu(), limit)]

    def _versions(self, images: ImageSet, kind: str) -> Iterator[tuple[ImageSet, Tensor]]:
        """Block by block: the images "clean", after all of "pgd", or "friendly": as soon as PGD fools the model."""
        size, attack = block_size(images, self.engine.device), parse_attack(ATTACK)
        for start in range(0, len(images), size):
            block = images[start : start + size].to(self.engine.device)
            x = block.pixels()
            if kind != "clean":
                with own_autograd(), reusing_memory(), seeded(x.device, self.seed, "analysis", start):
                    source = generator(x.device, self.seed, ATTACK, start)
                    x = self._attacker.search(attack, x, block.labels, source, stop_early=kind == "friendly").found
            yield block, x

    @cached_property
    def _attacker(self) -> Attacker:
        """It gets past masked gradients as an evaluation does."""
        probe = self._sample(PROBE_IMAGES).to(self.engine.device)
        engine = diagnose(self.engine, probe.pixels(), probe.labels, self.threat).engine
        return Attacker(engine, None, self.threat, self.seed)

    def _features(self, images: ImageSet, layer: str, kind: str, grid: int = 1) -> Tensor:
        """(n, dimensions) on the CPU, from the user's own module. A map is averaged to `grid` cells a side."""
        tapped, rows = self.engine.using(layer=layer, plain=True), []
        for _, x in self._versions(images, kind):
            with tapped.pinned():
                for part in x.split(tapped.chunk):  # whole maps can be far larger than the images
                    found = tapped.logits(part)
                    if found.dim() == 4 and grid > 1:
                        found = adaptive_avg_pool2d(found, min(grid, *found.shape[2:])).flatten(1)
                    rows.append(pooled(found).cpu())
        return torch.cat(rows)
