"""What each of the engine's tricks gains on a CPU: one attack with it, and one without.

    OMP_NUM_THREADS=1 python benchmarks/ablation.py [PATTERN]

Each trick is timed on a network that it is meant for. The two sides take turns, and the best time of each counts.
"""

import argparse
import re
import time
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import harness
import networks
import rows
import torch

from toughen import Threat
from toughen.attacks import ascend, log_odds
from toughen.engine import Engine, EngineSettings
from toughen.engine.backends import ops
from toughen.engine.backends.compiled import stages
from toughen.models import build
from toughen.utils.allocator import reusing_memory

THREAT = Threat("linf", 8 / 255)
STEPS = 10
TURNS = 3

# For each network: how to build it, the side of its images, and its batch size.
NETWORKS = {
    "preactresnet18": (networks.preactresnet18, 32, 16),
    "resnet18": (partial(rows.timm_model, "resnet18", 10), 96, 16),
    "resnet18 at 32 px": (partial(rows.timm_model, "resnet18", 10), 32, 32),
    "compact-1-32-silu": (partial(build, "compact-1-32-silu", (3, 32, 32), 10), 32, 128),
}
COMPILED = {"compile": True}
# Each trick, its network, the settings of both sides, and the settings or the patch that switch it off.
TRICKS = [
    ("Winograd", "preactresnet18", {}, {"winograd": False}),
    ("Winograd", "resnet18", {}, {"winograd": False}),
    ("Weights prepared once, with BatchNorm folded in", "resnet18", {}, {"fuse": False}),
    ("A matrix product on tiny maps", "resnet18 at 32 px", {}, (ops.ConvArgs, "dense_taps")),
    ("The first layer's gradient by phases", "resnet18", {}, (ops.ConvArgs, "stride_and_padding")),
    ("The first layer's gradient by phases", "compact-1-32-silu", {}, (ops.ConvArgs, "stride_and_padding")),
    ("A channels-last gradient after pooling", "compact-1-32-silu", {}, (ops, "_needs_channels_last_gradient")),
    ("Compiling", "compact-1-32-silu", COMPILED | {"precision": "float32"}, {"compile": False}),
    ("int8", "compact-1-32-silu", COMPILED, {"precision": "float32"}),
    ("Storing each channel's scale", "compact-1-32-silu", COMPILED, (stages, "store_broadcast_results")),
]


def attack(model, x, y, settings, switched_off=None):
    """Return a function that times one attack. `switched_off` names a function that then answers None."""
    context = partial(patch.object, *switched_off, lambda *_: None) if switched_off else nullcontext
    engine = Engine(model, x, EngineSettings(**settings)).using(int8=True, check_gradients=False)

    def seconds():
        with context():
            started = time.process_time()
            ascend(engine, x, x, log_odds, y, THREAT, steps=STEPS, step=THREAT.eps / 4)
            return time.process_time() - started

    return seconds


def measure(network, settings, off):
    """Return the seconds of an attack with a trick, and without it."""
    make, side, batch_size = NETWORKS[network]
    torch.manual_seed(0)
    job = (make(), *rows.pictures(batch_size, side))
    with_trick = attack(*job, settings)
    without = attack(*job, settings | off) if isinstance(off, dict) else attack(*job, settings, off)
    turns = [(with_trick(), without()) for _ in range(TURNS)]
    return [min(seconds) for seconds in zip(*turns, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the tricks' names")
    args = parser.parse_args()
    print(harness.describe_machine("cpu"), end="\n\n")
    print("| Trick | Network | With, s | Without, s | Gain |\n" + "| --- " * 5 + "|")
    for trick, network, settings, off in TRICKS:
        if re.search(args.pattern, trick):
            with reusing_memory():
                with_trick, without = measure(network, settings, off)
            print(
                f"| {trick} | {network} | {with_trick:.2f} | {without:.2f} | {without / with_trick:.2f}x |",
                flush=True,
            )


if __name__ == "__main__":
    main()
