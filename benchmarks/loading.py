"""Time and memory to get batches from a folder of JPEG files: toughen against torchvision's ImageFolder.

    python benchmarks/loading.py --counts 10000 100000

The photos are CIFAR-10's, enlarged to mixed sizes. Both sides give the same float pixels, and no model runs.
Private memory is read from /proc, so this needs Linux.
"""

import argparse
import json
import random
import re
import sys
import tempfile
import threading
import time
from pathlib import Path

import harness
import peers
import torch
from PIL import Image

from toughen.data import BatchLoader, HoldOutSettings, Sizing, open_source, open_training, to_pixels

BATCH = 128


def write_photos(folder, count, side):
    data = harness.read_split(harness.data_folder() / "cifar10", "train", count)
    images, sizes = data.images.permute(0, 2, 3, 1).numpy(), random.Random(0)
    for name in data.class_names:
        (folder / name).mkdir(parents=True)
    for number in range(count):
        row, size = number % len(data), [round(side * sizes.uniform(0.75, 1.25)) for _ in range(2)]
        Image.fromarray(images[row]).resize(size).save(
            folder / data.class_names[data.labels[row]] / f"{number}.jpg"
        )


def watch_private_memory(peak):
    """Mapped files do not count: the system takes their pages back when it needs them."""
    while True:
        peak[0] = max(peak[0], int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]))
        time.sleep(0.05)


def toughen_batches(folder, size):
    images = open_training(open_source(folder), Sizing(size), HoldOutSettings(share=0)).train
    sizes = [len(part) for part in images.labels.split(BATCH)]
    batches = BatchLoader(images, torch.device("cpu")).epoch(sizes, torch.Generator())
    return (to_pixels(raw.images, torch.float32) for raw in batches)


def child(job):
    peak = [0]
    threading.Thread(target=watch_private_memory, args=[peak], daemon=True).start()

    def work():
        started = time.perf_counter()
        batches = (toughen_batches if job["ours"] else peers.image_folder)(job["folder"], job["size"])
        ready = time.perf_counter()
        count = sum(map(len, batches))
        return {
            "start": ready - started,
            "epoch": time.perf_counter() - ready,
            "count": count,
            "mib": peak[0] >> 10,
        }

    harness.report(work, "cpu")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--side", type=int, default=256, help="of the files, give or take a quarter")
    parser.add_argument("--image-size", type=int, default=96)
    parser.add_argument("--folder", type=Path, help="keep the photos here for the next time")
    args = parser.parse_args()
    print(harness.describe_machine("cpu"))
    print("| Images | Loader | Start (s) | Epoch (s) | Private memory (MiB) |\n| --- | --- | --- | --- | --- |")
    for count in args.counts:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (args.folder or Path(scratch)) / f"{count}-{args.side}"
            if not folder.exists():
                write_photos(folder, count, args.side)
            sides = {"toughen, first start": True, "toughen, second start": True, "ImageFolder": False}
            jobs = {
                name: {"ours": ours, "folder": str(folder), "size": args.image_size} for name, ours in sides.items()
            }
            for name, row in harness.alternate(__file__, jobs, 1, {"TOUGHEN_CACHE": f"{scratch}/cache"}).items():
                print(
                    f"| {row['count']:,} | {name} | {row['start']:.1f} | {row['epoch']:.2f} | {row['mib']} |",
                    flush=True,
                )


if __name__ == "__main__":
    child(json.loads(sys.argv[2])) if sys.argv[1:2] == ["--child"] else main()
