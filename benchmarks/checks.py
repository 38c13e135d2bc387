"""Speed must cost nothing: the fast path beside the plain one, and ten times the data beside the usual.

python benchmarks/checks.py paths|growth [--device cuda]
"""

import argparse
import json
import sys

import harness

import toughen

QUICK = {"model": "compact-1-16-silu", "method": "nfgsm", "optimizer": "muon", "lr": 0.02, "epochs": 1}
QUICK |= {"batch_size": 256, "validation": 0, "augment.crop": 0}


def images(split, count):
    return harness.read_split(harness.data_folder() / "cifar10", split, count)


def paths(device):
    print("| Trained on the path | Seed | Clean | PGD-20, fast path | PGD-20, plain path |\n" + "| --- " * 5 + "|")
    for seed in range(2):
        for fast in (True, False):
            settings = QUICK | {"engine.fast": fast, "seed": seed}
            run = toughen.train(data=images("train", None), settings=settings, device=device, progress=False)
            first, second = (
                toughen.evaluate(
                    run, images("test", 2000), attacks="pgd-20", engine={"fast": is_fast}, progress=False
                )
                for is_fast in (True, False)
            )
            figures = [first.clean_accuracy, first.robust_accuracy, second.robust_accuracy]
            print(
                f"| {'fast' if fast else 'plain'} | {seed} |",
                *(f"{figure:.2%} |" for figure in figures),
                flush=True,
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
