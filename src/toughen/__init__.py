"""Train image classifiers that resist adversarial examples, and measure them honestly."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from toughen.api import (
        Prediction,
        Result,
        Run,
        Threat,
        ToughenError,
        attack,
        evaluate,
        export,
        load,
        predict,
        sweep,
        train,
    )
    from toughen.inspection import analyze
    from toughen.reports import plot, report
    from toughen.studies import study

__all__ = [
    "Prediction",
    "Result",
    "Run",
    "Threat",
    "ToughenError",
    "analyze",
    "attack",
    "evaluate",
    "export",
    "load",
    "plot",
    "predict",
    "report",
    "study",
    "sweep",
    "train",
]
_OUTSIDE_THE_API_MODULE = {"analyze": "inspection", "plot": "reports", "report": "reports", "study": "studies"}


def __getattr__(name: str) -> Any:
    # Lazy, so that `toughen --help` does not wait for torch.
    if name in __all__:
        return getattr(import_module(f"toughen.{_OUTSIDE_THE_API_MODULE.get(name, 'api')}"), name)
    if name == "__version__":
        return import_module("importlib.metadata").version("toughen")
    raise AttributeError(f"module 'toughen' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
