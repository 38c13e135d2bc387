"""The default evaluation."""

from toughen.attacks.cascade.attack import cascade

__all__ = ["cascade"]
