"""Training methods, as parts that combine."""

from toughen.methods.method import KINDS, PARTS, Method, part_names
from toughen.methods.parts import Context
from toughen.methods.step import Batch, Meter, Step

__all__ = ["KINDS", "PARTS", "Batch", "Context", "Meter", "Method", "Step", "part_names"]
