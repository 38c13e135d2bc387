"""What follows from a result: its verdict, the next steps, the gate, and the file of its images."""

from toughen.audit.advice import Advisor, Step
from toughen.audit.baseline import BaselineSource
from toughen.audit.gate import Gate
from toughen.audit.per_image import PerImageFile
from toughen.audit.verdict import Verdict, plain_accuracies, plain_sentence

__all__ = [
    "Advisor",
    "BaselineSource",
    "Gate",
    "PerImageFile",
    "Step",
    "Verdict",
    "plain_accuracies",
    "plain_sentence",
]
