"""From attacks to a figure that can be trusted."""

from toughen.evaluation.evaluator import assess, block_size, craft
from toughen.evaluation.result import Result
from toughen.evaluation.subject import Channels, Subject
from toughen.evaluation.trial import Trial

__all__ = ["Channels", "Result", "Subject", "Trial", "assess", "block_size", "craft"]
