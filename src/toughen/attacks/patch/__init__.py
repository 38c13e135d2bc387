"""Attacks that search a patch's place and content."""

from toughen.attacks.patch.ascent import ascend_from_best_place
from toughen.attacks.patch.cascade import patch_cascade
from toughen.attacks.patch.pgd import patch_pgd
from toughen.attacks.patch.random_search import patch_square

__all__ = ["ascend_from_best_place", "patch_cascade", "patch_pgd", "patch_square"]
