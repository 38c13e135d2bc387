"""Natural training, FAT and FAAT on scikit-learn's digits, and their report."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from toughen.analysis import Score
from toughen.reports import report
from toughen.reports.measuring import Measured, Question
from toughen.runs import RunFolder
from toughen.training import Run, train
from toughen.utils.progress import say

_METHODS = ("natural", "fat", "faat")
_SETTINGS = {"eps": 0.15, "epochs": 12, "batch_size": 64, "lr": 0.004, "validation": 0}
_ATTACKS = "pgd-20,cw-20"
_REPORT = "report.html"


class Row(NamedTuple):
    method: str
    run: Run
    score: Score


class Demo(NamedTuple):
    rows: list[Row]
    report: Path


def demo(out: Path | None) -> Demo:
    """Without `out`, only the report is left, in the working folder."""
    if out and not all(it.name in (*_METHODS, _REPORT) for it in (out.iterdir() if out.is_dir() else [out])):
        RunFolder(out).require_usable()
    with TemporaryDirectory() as scratch:
        folders, runs = {method: (out or Path(scratch)) / method for method in _METHODS}, []
        for method, folder in folders.items():
            say(f"Training {method} ...")
            runs.append(train("smallcnn", "digits", _SETTINGS | {"method": method}, out=folder, progress=False))
        page = out / _REPORT if out else Path(f"toughen-demo-{_REPORT}")
        report(folders, page, attacks=_ATTACKS, title="Natural training, FAT and FAAT on small digits")
        scores = [Measured(folder).answer(Question("score", _ATTACKS)) for folder in folders.values()]
    return Demo([Row(*row) for row in zip(_METHODS, runs, map(Score.model_validate, scores), strict=True)], page)
