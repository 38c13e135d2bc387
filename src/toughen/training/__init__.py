"""The training loop, its settings and its recipes."""

from toughen.training.config import setting_names
from toughen.training.recipes import RECIPES, recipe_summary
from toughen.training.run import Run, train

__all__ = ["RECIPES", "Run", "recipe_summary", "setting_names", "train"]
