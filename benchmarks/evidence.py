"""Which of the two papers' claims hold: the study in evidence.toml, then the differences that the claims are about.

    python benchmarks/evidence.py --out evidence [--devices cpu,cpu] [--set model=wrn-34-10 --set epochs=100]

Runs of one seed share their initial weights and their order of images, so the differences are paired.
"""

import argparse
from pathlib import Path

import harness
from scipy.stats import ttest_rel

import toughen
from toughen.cli.options import parse_assignments
from toughen.tables import as_markdown

PAIRS = {
    "methods": [
        ("faat", "pgd"),
        ("faat", "trades"),
        ("faat", "binary faat"),
        ("faat, faat.weight=0.15", "pgd"),
        ("faat, faat.weight=1.5", "pgd"),
        ("fat+faat", "fat"),
        ("fat", "pgd"),
        ("fat+trades", "trades"),
        ("fat at 16/255", "pgd"),
        ("fat at 16/255", "pgd at 16/255"),
        ("nfgsm", "pgd"),
    ],
    "unseen": [("faat", "pgd")],
}


def difference(ours, theirs, decimals):
    """Return the mean difference over seeds and its 95% interval, in bold if that leaves out zero."""
    gaps = {our_figure - their_figure for our_figure, their_figure in zip(ours, theirs, strict=True)}
    if len(gaps) > 1:
        low, high = ttest_rel(ours, theirs).confidence_interval()
    else:  # without any spread, the t-test is undefined
        low = high = gaps.pop()
    text = f"{(low + high) / 2:+.{decimals}f} ± {(high - low) / 2:.{decimals}f}"
    return f"**{text}**" if low * high > 0 else text


def print_differences(table, pairs):
    """Print a Markdown row for each pair of the table's rows."""
    values = {row.name: row.values for row in table.rows}
    print("| Difference |", " | ".join(heading.title for heading in table.headings), "|")
    for first, second in pairs:
        cells = []
        for ours, theirs, heading in zip(values[first], values[second], table.headings, strict=True):
            cells.append(difference(ours.samples, theirs.samples, heading.decimals))
        print(f"| {first} - {second} |", " | ".join(cells), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True)
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="for every row")
    args = parser.parse_args()
    tables = toughen.study(
        Path(__file__).with_suffix(".toml"),
        args.out,
        data=harness.data_folder() / "cifar10",
        devices=args.devices,
        settings=parse_assignments(args.set),
        report=False,
    ).tables
    print(*map(as_markdown, tables.values()), sep="\n")
    for name, pairs in PAIRS.items():
        print_differences(tables[name], pairs)


if __name__ == "__main__":
    main()
