"""What a model's features and mistakes show, as plain data."""

from toughen.analysis.analysis import Analysis
from toughen.analysis.feature_metrics import class_center_distances, mixture
from toughen.analysis.results import (
    CenterDistance,
    CrossOver,
    Embedding,
    Example,
    Examples,
    RadiusCurve,
    Record,
    RiskBound,
    Score,
)

__all__ = [
    "Analysis",
    "CenterDistance",
    "CrossOver",
    "Embedding",
    "Example",
    "Examples",
    "RadiusCurve",
    "Record",
    "RiskBound",
    "Score",
    "class_center_distances",
    "mixture",
]
