"""What is measured on stored runs, its figures, and the page that shows them."""

from toughen.reports.build import report
from toughen.reports.figures import plot

__all__ = ["plot", "report"]
