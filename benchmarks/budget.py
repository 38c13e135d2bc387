"""The most robustness for a time: `toughen train --minutes`, and ART's fastest trainer with twice as long.

    python benchmarks/budget.py toughen [--data cifar10] [--minutes 10] [--device cuda]
    python benchmarks/budget.py art [--model compact-1-32-silu] [--threads 1]
    python benchmarks/budget.py versions --earlier CHECKOUT [--seeds 3] [--only mnist]

`versions` trains each of `JOBS` with this toughen and with that checkout's. This one's `cascade` scores both.
With three seeds it takes over three hours, and needs the machine to itself.

ART gets one of our networks, our augmentation and BatchNorm in train mode, as each helps it. Its time is counted
in processor seconds, so that it may share the machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from statistics import mean

import harness
import psutil
import torch

import toughen
from toughen.data import AugmentSettings, CropAndFlip, ImageStatistics
from toughen.models import Normalize, build
from toughen.runs import RunFolder

BATCH = 128
JOBS = [
    ("cifar10", "--minutes 3"),
    ("cifar10", "--minutes 5"),
    ("cifar10", "--minutes 10"),
    ("mnist", "--minutes 5"),
    ("flowers", "--model timm:resnet18.a1_in1k --eps 2/255 --image-size 96"),
]


class Whole(torch.nn.Module):
    """ART's trainer fails on a bare `Sequential`."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return self.network(x)


def ours(args, data, folder):
    command = ["train", "--data", data, "--minutes", str(args.minutes), "--device", args.device, "--out", folder]
    started = time.monotonic()
    process, memory = psutil.Popen([sys.executable, "-m", "toughen", *command]), []
    while not psutil.wait_procs([process], 1)[0]:
        with suppress(psutil.Error):
            memory.append(process.memory_info().rss >> 20)
    print(f"The command took {time.monotonic() - started:.1f} s.")
    print(f"MiB at each tenth: {memory[len(memory) // 20 :: max(1, len(memory) // 10)]}")
    print(f"Checkpoints took {RunFolder(folder).metadata().checkpoint_seconds:.2f} s.")
    return toughen.load(folder, device=args.device)


def train_and_score(args, source, data, options):
    """Train with the toughen in the folder `source`, and return the seconds and both accuracies in percent."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["train", "--data", data, *options.split(), "--device", args.device, "--out", folder]
        environment = os.environ | {"PYTHONPATH": str(source)}
        started = time.monotonic()
        subprocess.run([sys.executable, "-m", "toughen", *command], env=environment, check=True)
        seconds = time.monotonic() - started
        result = toughen.evaluate(folder, limit=args.images, device=args.device, progress=False)
    return seconds, 100 * result.clean_accuracy, 100 * result.robust_accuracy


def versions(args):
    sources = {"this": Path(toughen.__file__).parents[1], "earlier": Path(args.earlier).resolve() / "src"}
    if not (sources["earlier"] / "toughen").is_dir():
        sys.exit(f"{args.earlier} is no checkout of toughen; name one with --earlier.")
    print("| Data | Options | Version | Seconds | Clean | Robust | Robust, by seed |")
    for name, options in JOBS:
        if args.only not in f"{name} {options}":
            continue
        data = harness.data_folder() / name
        for version, source in sources.items():
            runs = [train_and_score(args, source, data, f"{options} --seed {seed}") for seed in range(args.seeds)]
            seconds, clean, robust = zip(*runs, strict=True)
            figures = [f"{mean(seconds):.0f}", f"{mean(clean):.2f}", f"{mean(robust):.2f}"]
            by_seed = ", ".join(f"{accuracy:.2f}" for accuracy in robust)
            print("|", " | ".join([name, options, version, *figures, by_seed]), "|", flush=True)


def art(args, data):
    from art.data_generators import PyTorchDataGenerator
    from art.defences.trainer import AdversarialTrainerFBFPyTorch
    from art.estimators.classification import PyTorchClassifier

    torch.set_num_threads(args.threads)
    images, source = harness.read_split(data, "train"), torch.Generator().manual_seed(0)
    profile, x, y = ImageStatistics.of(images), images.pixels(), torch.eye(images.classes)[images.labels]
    is_mnist = profile.looks_like_handwriting
    augment = AugmentSettings() if is_mnist else AugmentSettings(crop=2, flip=True)

    def batches():
        for index in (rows for _ in count() for rows in torch.randperm(len(x), generator=source).split(BATCH)):
            yield CropAndFlip.draw(augment, len(index), source).apply(x[index]).contiguous(), y[index]

    def fit(size, epochs):
        torch.manual_seed(0)
        model = Whole(build(args.model, images.shape, images.classes, Normalize(profile.mean, profile.std)))
        optimizer = torch.optim.SGD(model.parameters(), 0.21, momentum=0.9, weight_decay=5e-4)
        classifier = PyTorchClassifier(
            model, torch.nn.CrossEntropyLoss(), images.shape, images.classes, optimizer, clip_values=(0, 1)
        )
        classifier.loss_gradient = partial(classifier.loss_gradient, training_mode=True)
        feed, stream = PyTorchDataGenerator(torch.utils.data.DataLoader([]), size, BATCH), batches()
        feed.get_batch = lambda: [tensor.numpy() for tensor in next(stream)]
        started = time.process_time()
        AdversarialTrainerFBFPyTorch(classifier, 0.3 if is_mnist else 8 / 255).fit_generator(feed, epochs)
        return model.eval(), time.process_time() - started

    epoch_seconds = min(fit(30 * BATCH, 1)[1] for _ in range(2)) * len(x) / (30 * BATCH)
    cores = os.process_cpu_count()
    epochs = round(2 * 60 * args.minutes * cores / epoch_seconds)
    model, seconds = fit(len(x), epochs)
    print(f"{epochs} epochs, {seconds:.0f} processor seconds: {seconds / cores / 60:.1f} minutes of {cores} cores.")
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=["toughen", "art", "versions"])
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--images", type=int, default=2000, help="of the test split")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", default="compact-1-32-silu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--out", help="keep our run here")
    parser.add_argument("--earlier", default="", help="a checkout of another version")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="the jobs that hold this text")
    args = parser.parse_args()
    data = harness.data_folder() / args.data
    print(harness.describe_machine(args.device), flush=True)
    if args.side == "versions":
        versions(args)
        return
    with tempfile.TemporaryDirectory() as folder:
        model = ours(args, data, args.out or folder) if args.side == "toughen" else art(args, data)
    result = toughen.evaluate(model, data, limit=args.images, progress=False)
    print(result, f"in {result.seconds:.0f} s", *result.warnings)


if __name__ == "__main__":
    main()
