"""Natural training, FAT and FAAT on scikit-learn's digits."""

from pathlib import Path
from typing import NamedTuple

from toughen.attacks import parse_attacks
from toughen.data import open_split
from toughen.engine import Engine
from toughen.evaluation import Result, assess
from toughen.progress import say
from toughen.runs import RunFolder
from toughen.training import Run, train

_METHODS = ("natural", "fat", "faat")
_SETTINGS = {"eps": 0.15, "epochs": 12, "batch_size": 64, "lr": 0.004, "validation": 0}
_ATTACKS = "pgd-20,cw-20"


class Row(NamedTuple):
    method: str
    run: Run
    result: Result


def demo(out: Path | None) -> list[Row]:
    if out and not all(path.name in _METHODS for path in (out.iterdir() if out.is_dir() else [out])):
        RunFolder(out).require_usable()
    rows = []
    for method in _METHODS:
        say(f"Training and attacking {method} ...")
        settings = _SETTINGS | {"method": method}
        run = train("smallcnn", "digits", settings, out=out and out / method, progress=False)
        test = open_split("digits", "test").to(next(run.model.parameters()).device)
        result = assess(Engine(run.model, test.pixels()), test, parse_attacks(_ATTACKS), run.threat, seed=0)
        rows.append(Row(method, run, result))
    return rows
