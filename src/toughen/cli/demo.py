"""`toughen demo`: natural training, FAT and FAAT on scikit-learn's digits, and their report."""

import shutil
from pathlib import Path
from typing import Annotated

from typer import Option

import toughen

_METHODS = ("natural", "fat", "faat")
_MODEL = "compact-0-16"  # a tenth of smallcnn's operations, and enough for 8 x 8 digits
_SETTINGS = {"eps": 0.15, "epochs": 4, "batch_size": 64, "optimizer.name": "muon", "lr": 0.02, "validation": 0}
_ATTACKS = "pgd-20,cw-20"
_REPORT = "report.html"
_TITLE = "Natural training, FAT and FAAT on small digits"
_REPORT_MINUTES = 0.2
_ALL_DIGITS = 1797  # with a limit, a slow machine scores no fewer images


def demo(
    out: Annotated[Path | None, Option(metavar="DIR", help="Keep the three runs and the report here.")] = None,
) -> None:
    """See toughen at work, with no data or download.

    It trains three small models on handwritten digits: an ordinary one, and two that are hardened with FAT and
    FAAT. It then attacks them, and writes a report.
    """
    from toughen.cli import output
    from toughen.data import cache_root
    from toughen.runs import RunFolder
    from toughen.utils.progress import say

    holds_only_a_demo = (
        out is not None and out.is_dir() and {path.name for path in out.iterdir()} <= {*_METHODS, _REPORT}
    )
    if out is not None and not holds_only_a_demo:
        RunFolder(out).require_usable()
    page = out / _REPORT if out else Path(f"toughen-demo-{_REPORT}")
    if out is None:  # the report's commands name the runs, so they stay until the next demo
        out = cache_root() / "demo"
        shutil.rmtree(out, ignore_errors=True)
    runs = {}
    for method in _METHODS:
        say(f"Training {method} ...")
        folder = out / method
        runs[method] = toughen.train(
            _MODEL, "digits", method=method, settings=_SETTINGS, out=folder, progress=False
        )
    toughen.report(runs, page, attacks=_ATTACKS, limit=_ALL_DIGITS, minutes=_REPORT_MINUTES, title=_TITLE)
    results = {method: toughen.evaluate(run, attacks=_ATTACKS, progress=False) for method, run in runs.items()}
    output.print_demo(runs, results, page)
