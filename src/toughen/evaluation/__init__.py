"""From attacks to a figure that can be trusted."""

from toughen.evaluation.assess import assess, block_size, craft
from toughen.evaluation.result import Result
from toughen.evaluation.saving import Gallery
from toughen.evaluation.subject import Channels, Subject

__all__ = ["Channels", "Gallery", "Result", "Subject", "assess", "block_size", "craft"]
