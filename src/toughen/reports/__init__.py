"""What is measured on runs and other models, its figures, and the page that shows them."""

from toughen.reports.build import Runs, write_report
from toughen.reports.charts.base import Chart
from toughen.reports.cost import TIMED_IMAGES, Workload, in_words, time_a_gradient
from toughen.reports.figures import FIGURE_KINDS, RUN_FIGURES, TABLE_FIGURES, Entry, run_chart
from toughen.reports.measured import Measured
from toughen.reports.measured_model import HELD_OUT_BY_PEER, MeasuredModel
from toughen.reports.measured_run import MeasuredRun
from toughen.reports.measurement import (
    SCORE,
    Measurement,
    MeasurementResult,
    TestProtocol,
    attack_names,
    data_label,
)
from toughen.reports.page import DETAILED_RUNS, Page, Section
from toughen.reports.plotting import Plottable, chart_of

__all__ = [
    "DETAILED_RUNS",
    "FIGURE_KINDS",
    "HELD_OUT_BY_PEER",
    "RUN_FIGURES",
    "SCORE",
    "TABLE_FIGURES",
    "TIMED_IMAGES",
    "Chart",
    "Entry",
    "Measured",
    "MeasuredModel",
    "MeasuredRun",
    "Measurement",
    "MeasurementResult",
    "Page",
    "Plottable",
    "Runs",
    "Section",
    "TestProtocol",
    "Workload",
    "attack_names",
    "chart_of",
    "data_label",
    "in_words",
    "run_chart",
    "time_a_gradient",
    "write_report",
]
