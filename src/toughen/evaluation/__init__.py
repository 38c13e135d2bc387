"""From attacks to a figure that can be trusted."""

from toughen.evaluation.assess import assess, block_size, craft
from toughen.evaluation.result import Result

__all__ = ["Result", "assess", "block_size", "craft"]
