"""Train on 900 images of one CIFAR-10 class and 60 of another, and test on 500 of each.

python benchmarks/unbalanced.py automobile-dog frog-horse
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import harness
from pyarrow import parquet

import toughen

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


def write_images(folder, split, counts):
    """Write the first images of each class in `counts` as PNG files."""
    shards = sorted((harness.data_folder() / "cifar10").glob(f"{split}-*.parquet"))
    rows = parquet.read_table(shards).to_pylist()
    for name, count in counts.items():
        (folder / name).mkdir(parents=True)
        images = [row["img"]["bytes"] for row in rows if CLASSES[row["label"]] == name]
        for number, image in enumerate(images[:count]):
            (folder / name / f"{number:04}.png").write_bytes(image)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="+", metavar="COMMON-RARE")
    parser.add_argument("--minutes", type=float, default=0.25)
    parser.add_argument("--no-balance", action="store_true")
    arguments = parser.parse_args()
    settings = {"balance": False} if arguments.no_balance else {}
    for pair in arguments.pairs:
        common, rare = pair.split("-")
        with TemporaryDirectory() as scratch:
            data = Path(scratch, "data")
            test = Path(scratch, "test")
            write_images(data, "train", {common: 900, rare: 60})
            write_images(test, "test", {common: 500, rare: 500})
            run = toughen.train(data=data, minutes=arguments.minutes, settings=settings, progress=False)
            result = toughen.evaluate(run, test, attacks="pgd-10", progress=False)
        for name in (common, rare):
            figures = result.per_class[name]
            print(f"{pair}: {name} {figures.clean_accuracy:.1%} clean, {figures.robust_accuracy:.1%} under PGD-10")


if __name__ == "__main__":
    main()
