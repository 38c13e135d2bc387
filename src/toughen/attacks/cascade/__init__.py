"""The default attack: AutoAttack's strength, with the budget spent only where it can change a verdict."""

from toughen.attacks.cascade.attack import cascade

__all__ = ["cascade"]
