"""What a model's features and mistakes show, as plain data."""

from toughen.analysis.analysis import Analysis
from toughen.analysis.base import AnalysisColumn, AnalysisKind, AnalysisResult, Point
from toughen.analysis.center_distance import CenterDistance, class_center_distances
from toughen.analysis.cross_over import CrossOver, mixture
from toughen.analysis.embedding import Embedding
from toughen.analysis.everyday import Everyday
from toughen.analysis.examples import Example, Examples
from toughen.analysis.photo import Photo
from toughen.analysis.pictures import Answer, Thumbnails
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
    "Everyday",
    "Example",
    "Examples",
    "Photo",
    "Point",
    "RadiusCurve",
    "RiskBound",
    "Thumbnails",
    "class_center_distances",
    "mixture",
]
