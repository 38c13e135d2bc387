"""The training loop, its settings and its recipes."""

from toughen.config.recipes import recipe_names, recipe_summary
from toughen.config.schema import setting_names
from toughen.training.run import Run, train

__all__ = ["Run", "recipe_names", "recipe_summary", "setting_names", "train"]
