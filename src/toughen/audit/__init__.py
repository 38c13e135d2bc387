"""What follows from a result: whether it passes a gate, and the file of its images."""

from toughen.audit.baseline import BaselineSource
from toughen.audit.gate import Gate
from toughen.audit.per_image import PerImageFile

__all__ = ["BaselineSource", "Gate", "PerImageFile"]
