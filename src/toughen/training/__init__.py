"""The training loop, its settings and its recipes."""

from toughen.training.config import setting_names
from toughen.training.recipes import recipe_names, recipe_summary
from toughen.training.run import Run, train

__all__ = ["Run", "recipe_names", "recipe_summary", "setting_names", "train"]
