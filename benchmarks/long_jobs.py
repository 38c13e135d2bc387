"""Training that would take the peer ten minutes: its steady speed, its start-up and its memory.

    python benchmarks/long_jobs.py [PATTERN] [--avx2] [--minutes 10] [--device cuda]

Each side runs in a process of its own, and is stopped after a few updates. toughen gets the whole job and its
default settings, and runs twice: with an empty compile cache, and with the cache that the first run left.
"""

import argparse
import json
import logging
import math
import re
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from itertools import pairwise
from statistics import geometric_mean, median

import harness
import networks
import peers
import rows
import torch

import toughen
from toughen.engine import has_bfloat16

# For each network: how to build it, the side of its images, and its batch size.
NETWORKS = {
    "preactresnet18": (networks.preactresnet18, 32, 64),
    "wrn-34-10": (networks.wrn_34_10, 32, 16),
    "resnet50": (partial(rows.timm_model, "resnet50", 10), 160, 16),
    "convnext_atto": (partial(rows.timm_model, "convnext_atto", 10), 128, 32),
    "efficientnet_b0": (partial(rows.timm_model, "efficientnet_b0", 10), 128, 32),
    "vit_tiny": (partial(rows.timm_model, "vit_tiny_patch16_224", 10, img_size=160), 160, 32),
    "two convolutions": (networks.TwoConv, 32, 16),
}
FAMILIES = [(network, "pgd") for network in list(NETWORKS)[:6]]
ROWS = [*FAMILIES, ("preactresnet18", "nfgsm"), ("two convolutions", "pgd")]
BATCHES_AN_EPOCH = 16
TIMED_SECONDS = 10


class EnoughError(Exception):
    """Ends a job once its steady speed is known."""


class Stopwatch:
    def __init__(self, device):
        self.device = device
        # One thread's processor time leaves out the machine's other jobs.
        self.clock = time.process_time if device == "cpu" and torch.get_num_threads() == 1 else time.perf_counter
        self.times = []
        self.started = time.perf_counter()  # by the wall clock, as the C++ compiler is another process

    def note_update(self):
        if self.device != "cpu":
            torch.accelerator.synchronize()
        if not self.times:
            self.first_update = time.perf_counter() - self.started
        self.times.append(self.clock())

    @property
    def has_enough(self):
        return self.times[-1] - self.times[0] > TIMED_SECONDS

    def figures(self):
        update = median(end - start for start, end in pairwise(self.times))
        return {"update": update, "start": self.first_update - update}


def time_peer(model, x, y, batch_size, method, device):
    watch = Stopwatch(device)

    def on_update():
        watch.note_update()
        if watch.has_enough:
            raise EnoughError

    torch.backends.cudnn.benchmark = True
    autocast = has_bfloat16(torch.device(device))
    with suppress(EnoughError):
        peers.training_loop(
            model, x.to(device), y.to(device), batch_size, 10**6, rows.PARTS[method], autocast, on_update
        )
    return watch.figures()


def time_toughen(model, x, y, batch_size, method, device, updates):
    watch = Stopwatch(device)

    class Timer(toughen.Callback):
        def on_update(self, training, metrics):
            watch.note_update()
            if watch.has_enough:
                raise EnoughError

    logging.getLogger("toughen").addHandler(logging.StreamHandler())  # a fallback must be seen
    settings = {"batch_size": batch_size, "epochs": math.ceil(updates / BATCHES_AN_EPOCH)}
    with suppress(EnoughError):
        rows.our_training(model, x, y, device, method, settings, callbacks=[Timer()])
    return watch.figures()


def child(network, method, device, updates=None):
    make, side, batch_size = NETWORKS[network]
    torch.manual_seed(0)
    job = (make(), *rows.pictures(BATCHES_AN_EPOCH * batch_size, side), batch_size, method, device)
    harness.report(partial(time_toughen, *job, updates) if updates else partial(time_peer, *job), device)


def measure(network, method, args):
    """Print one row of the table, and return toughen's speed as a multiple of the peer's."""
    job = {"network": network, "method": method, "device": args.device}
    with tempfile.TemporaryDirectory() as cache:
        environment = {"TORCHINDUCTOR_CACHE_DIR": cache} | (harness.AVX2 if args.avx2 else {})
        peer = harness.alternate(__file__, {"peer": job}, 1, environment)["peer"]
        job["updates"] = math.ceil(60 * args.minutes / peer["update"])
        cold, warm = harness.alternate(__file__, {"cold": job, "warm": job}, 1, environment).values()
    update = (cold["update"] + warm["update"]) / 2
    _, side, batch_size = NETWORKS[network]
    cells = [
        f"`{method}`, {network}, {side} px, batch {batch_size}",
        f"{peer['update']:.3g}",
        f"{update:.3g}",
        f"{peer['update'] / update:.2f}x",
        f"{cold['start']:.0f}, {warm['start']:.0f}",
        f"{peer['gib']:.2f}, {warm['gib']:.2f}",
    ]
    print("| " + " | ".join(cells) + " |", flush=True)
    return peer["update"] / update


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for 'METHOD NETWORK'")
    parser.add_argument("--minutes", type=float, default=10, help="that the whole job would take the peer")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--avx2", action="store_true", help="imitate an older processor, on both sides")
    args = parser.parse_args()
    print(harness.describe_machine(args.device, args.avx2), end="\n\n")
    columns = ["Work", "Peer, s an update", "toughen", "Speed", "Start-up, s: cold, warm", "GiB: peer, toughen"]
    print("| " + " | ".join(columns) + " |\n" + "| --- " * len(columns) + "|")
    chosen = [(network, method) for network, method in ROWS if re.search(args.pattern, f"{method} {network}")]
    speeds = {row: measure(*row, args) for row in chosen}
    if speeds.keys() >= set(FAMILIES):
        families = [speeds[row] for row in FAMILIES]
        print(f"\nThe six families: geometric mean {geometric_mean(families):.2f}x, worst {min(families):.2f}x.")


if __name__ == "__main__":
    child(**json.loads(sys.argv[2])) if sys.argv[1:2] == ["--child"] else main()
