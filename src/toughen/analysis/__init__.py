"""What a model's features and mistakes show, as plain data."""

from toughen.analysis.analysis import Analysis
from toughen.analysis.base import AnalysisColumn, AnalysisKind, AnalysisResult, Point
from toughen.analysis.center_distance import CenterDistance, class_center_distances
from toughen.analysis.cross_over import CrossOver, mixture
from toughen.analysis.embedding import Embedding
from toughen.analysis.examples import Answer, Example, Examples
from toughen.analysis.radius_curve import RadiusCurve
from toughen.analysis.registry import ANALYSES
from toughen.analysis.risk_bound import RiskBound

__all__ = [
    "ANALYSES",
    "Analysis",
    "AnalysisColumn",
    "AnalysisKind",
    "AnalysisResult",
    "Answer",
    "CenterDistance",
    "CrossOver",
    "Embedding",
    "Example",
    "Examples",
    "Point",
    "RadiusCurve",
    "RiskBound",
    "class_center_distances",
    "mixture",
]
