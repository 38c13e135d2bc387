"""Every part, trained briefly on CIFAR-10 at 8/255 with its defaults, and scored by `cascade`.

python benchmarks/methods.py [METHOD ...] [--images 12000] [--epochs 4] [--device cuda]
"""

import argparse
from statistics import mean

import harness

import toughen
from toughen.methods import PARTS

TEST_IMAGES = 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=[name for name in PARTS if name != "ce"])
    parser.add_argument("--images", type=int, default=12_000)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    folder = harness.data_folder() / "cifar10"
    train, test = harness.read_split(folder, "train", args.images), harness.read_split(folder, "test", TEST_IMAGES)
    print(harness.describe_machine(args.device))
    print("\n| Method | Clean | Cascade | Backward passes | Warnings |\n" + "| --- " * 5 + "|")
    for method in args.methods:
        settings = {"recipe": "cifar10-quick", "epochs": args.epochs, "validation": 0, "device": args.device}
        run = toughen.train(data=train, method=method, progress=False, **settings)
        result = toughen.evaluate(run, test, progress=False)
        print(
            f"| `{method}` | {100 * result.clean_accuracy:.1f} | {100 * result.robust_accuracy:.1f} "
            f"| {mean(line['backward_passes'] for line in run.history):.1f} "
            f"| {' '.join(run.warnings + result.warnings)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
