"""What each part adds to one of our own `pgd` updates.

    python benchmarks/costs.py [METHOD ...] [--model preactresnet18] [--steps 1] [--rounds 5] [--device cuda]

The unit is one update pass: forward and backward on a batch. The methods take turns, and figures are medians.
"""

import argparse
import time
from statistics import median

import harness
import torch

from toughen.config import parse_config
from toughen.data import BatchLoader
from toughen.methods import Meter, Method
from toughen.models import build
from toughen.training.trainer import Trainer
from toughen.utils.allocator import reusing_memory
from toughen.utils.distributed import Ranks

BATCH = 128
UNIT = "update pass"


def one_update(spec, model, steps, feed):
    """A function that runs an update of this method."""
    torch.manual_seed(0)
    warm = {"awp.warmup": 0, "cat.ramp": 0, "ccg.start": 0, "augment.crop": 4, "augment.flip": True}
    settings = {"method": "pgd" if spec == UNIT else spec, "lr": 0.01, "epochs": 1000, "pgd.steps": steps}
    config = parse_config(settings | warm)
    method = Method.build(config.method, config.parts, config.threat)
    module = build(model, (3, 32, 32), 10).to(feed.device)
    trainer = Trainer(module, method, feed, None, config, Ranks(), time.monotonic())
    raw = next(feed.epoch([BATCH], torch.Generator(feed.device)))
    updater = trainer.updater
    if spec == UNIT:
        batch = updater.make_batch(raw, 0, Meter())
        return lambda: torch.autograd.grad(updater.forward(batch.clean).logits.sum(), module.parameters())
    return lambda: trainer.update(updater.make_batch(raw, 0, Meter()))


@reusing_memory()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=["faat", "alp", "trades", "ccg"])
    parser.add_argument("--model", default="preactresnet18")
    parser.add_argument("--steps", type=int, default=10, help="with 1, the attack's noise hides less of the rest")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    feed = BatchLoader(
        harness.read_split(harness.data_folder() / "cifar10", "train", BATCH), torch.device(args.device)
    )
    updates = {spec: one_update(spec, args.model, args.steps, feed) for spec in (UNIT, "pgd", *args.methods)}
    times = {spec: [] for spec in updates}
    for _ in range(args.rounds + 1):
        for spec, update in updates.items():
            started = time.perf_counter()
            update()
            if feed.device.type == "cuda":
                torch.cuda.synchronize(feed.device)
            times[spec].append(time.perf_counter() - started)
    seconds = {spec: median(values[1:]) for spec, values in times.items()}  # the first round warms up
    unit = seconds.pop(UNIT)
    print(f"{harness.describe_machine(args.device)}; an update pass takes {unit:.3f} s")
    print("\n| Method | Seconds | Update passes beyond `pgd` | Times `pgd` |\n" + "| --- " * 4 + "|")
    for spec, took in seconds.items():
        print(f"| `{spec}` | {took:.2f} | {(took - seconds['pgd']) / unit:.2f} | {took / seconds['pgd']:.2f} |")


if __name__ == "__main__":
    main()
