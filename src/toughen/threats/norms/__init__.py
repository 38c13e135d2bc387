"""The registry of norms. To add one, subclass `Norm` in a file of its own and list it here."""

from toughen.threats.norms.base import Norm
from toughen.threats.norms.l1 import L1
from toughen.threats.norms.l2 import L2
from toughen.threats.norms.linf import Linf

NORMS: dict[str, Norm] = {
    "linf": Linf(),
    "l2": L2(),
    "l1": L1(),
}

__all__ = ["NORMS", "Norm"]
