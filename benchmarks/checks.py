"""Speed must cost nothing: the fast path beside the plain one, and ten times the data beside the usual.

python benchmarks/checks.py paths|growth [--device cuda]
"""

import argparse
import json
import sys
from statistics import mean

import harness

import toughen

QUICK = {"model": "compact-1-16-silu", "method": "nfgsm", "optimizer": "muon", "lr": 0.02, "epochs": 1}
QUICK |= {"batch_size": 256, "validation": 0, "augment.crop": 0}


def images(split, count):
    return harness.read_split(harness.data_folder() / "cifar10", split, count)


def paths(device):
    """Train with three seeds on the compiled path and on the plain one, and attack each model with `cascade`."""
    print("| Method | Path | Clean, each seed | Robust, each seed | Mean |\n" + "| --- " * 5 + "|")
    test = images("test", 1000)
    for method, count in [("nfgsm", 16_000), ("pgd", 6400), ("fat+faat", 6400)]:
        for path, engine in [("compiled", {"compile": True}), ("plain", {"fast": False})]:
            results = []
            for seed in range(3):
                settings = QUICK | {"method": method, "batch_size": 64, "engine": engine, "seed": seed}
                run = toughen.train(data=images("train", count), settings=settings, device=device, progress=False)
                results.append(toughen.evaluate(run, test, device=device, progress=False))
            clean = [100 * result.clean_accuracy for result in results]
            robust = [100 * result.robust_accuracy for result in results]
            cells = [", ".join(f"{figure:.1f}" for figure in figures) for figures in (clean, robust)]
            print(
                f"| `{method}` | {path} |",
                *(f"{cell} |" for cell in cells),
                f"{mean(clean):.1f} / {mean(robust):.1f} |",
            )


def child(work, count, device):
    train = lambda data: toughen.train(data=data, settings=QUICK, device=device, progress=False)  # noqa: E731
    run, data = (
        train(images("train", 5000 if work == "evaluate" else 256)),
        images("train" if work == "train" else "test", count),
    )
    job = train if work == "train" else lambda data: toughen.evaluate(run, data, attacks="pgd-20", progress=False)
    harness.report(lambda: job(data) and {}, device)


def growth(device):
    print("| Work | Images | Seconds | Peak GiB |\n" + "| --- " * 4 + "|")
    for work, count in [("train", 5000), ("train", 50_000), ("evaluate", 1000), ("evaluate", 10_000)]:
        (answer,) = harness.alternate(
            __file__, {work: {"work": work, "count": count, "device": device}}, 1
        ).values()
        print(f"| {work} | {count:,} | {answer['seconds']:.2f} | {answer['gib']:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["paths", "growth"])
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    print(harness.describe_machine(args.device), end="\n\n")
    {"paths": paths, "growth": growth}[args.check](args.device)


if __name__ == "__main__":
    child(**json.loads(sys.argv[2])) if sys.argv[1:2] == ["--child"] else main()
