"""What is measured on stored runs, its figures, and the page that shows them."""

from toughen.reports.figures import plot
from toughen.reports.reporting import report

__all__ = ["plot", "report"]
