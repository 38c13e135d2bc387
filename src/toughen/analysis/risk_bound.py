"""Both sides of the FAT paper's Theorem 1, which bounds the adversarial risk."""

import math

from torch import Tensor
from torch.nn.functional import cross_entropy

from toughen.analysis.base import AnalysisColumn, AnalysisKind, AnalysisResult
from toughen.analysis.model_under_test import ModelUnderTest
from toughen.attacks import misclassified

RHO = 0.01
BOUND_IMAGES = 1000


class RiskBound(AnalysisResult):
    """Both sides of the bound. The loss is the cross-entropy in bits, which is at least the 0/1 loss."""

    risk: float
    clean_loss: float
    adversarial_loss: float
    rho: float

    @property
    def bound(self) -> float:
        """The right side, which the risk does not exceed."""
        return self.clean_loss + self.adversarial_loss


def risk_bound(model: ModelUnderTest, rho: float = RHO, limit: int | None = BOUND_IMAGES) -> RiskBound:
    """Return both sides, as PGD estimates them.

    Where the attack succeeds, the first misclassified point on its way stands for the one of least loss.
    Elsewhere its last point stands for the one of most loss.
    """
    images = model.sample(limit)
    plain = model.engine.using(plain=True)
    errors = 0
    clean_bits = 0.0
    friendly_bits = 0.0
    for x, y, x_friendly in model.variants(images, "friendly"):
        clean_logits = plain.logits(x)
        friendly_logits = plain.logits(x_friendly)
        errors += int((misclassified(clean_logits, y) | misclassified(friendly_logits, y)).sum())
        clean_bits += _total_bits(clean_logits, y)
        friendly_bits += _total_bits(friendly_logits, y)
    n = len(images)
    return RiskBound(
        n=n,
        threat=model.threat,
        risk=errors / n,
        clean_loss=clean_bits / n,
        adversarial_loss=(friendly_bits + rho * errors) / n,
        rho=rho,
    )


def _total_bits(logits: Tensor, y: Tensor) -> float:
    return float(cross_entropy(logits, y, reduction="none").cpu().double().sum()) / math.log(2)


RISK_BOUND = AnalysisKind(
    RiskBound,
    risk_bound,
    passes_per_image=15,
    most_images=BOUND_IMAGES,
    columns={
        "risk": AnalysisColumn("Adversarial risk", lambda result: result.risk),
        "bound": AnalysisColumn("Its bound", lambda result: result.bound),
    },
)
