"""Train image classifiers that resist adversarial examples, and measure them honestly."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from toughen.api import (
        Attacker,
        Callback,
        Prediction,
        Result,
        Run,
        Threat,
        ToughenError,
        TrainingState,
        analyze,
        attack,
        evaluate,
        export,
        load,
        plot,
        predict,
        report,
        study,
        sweep,
        train,
    )

__all__ = [
    "Attacker",
    "Callback",
    "Prediction",
    "Result",
    "Run",
    "Threat",
    "ToughenError",
    "TrainingState",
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


def __getattr__(name: str) -> Any:
    # Lazy, so that `toughen --help` does not wait for torch.
    if name in __all__:
        return getattr(import_module("toughen.api"), name)
    if name == "__version__":
        return import_module("importlib.metadata").version("toughen")
    raise AttributeError(f"module 'toughen' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
