"""Kill training at random moments, resume it, and compare the end with an unbroken run's.

python benchmarks/kills.py [--kills 50] [--epochs 12]

A third of the kills are SIGTERM, a third SIGKILL, and a third SIGKILL while a checkpoint is being written.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections import Counter
from itertools import cycle
from pathlib import Path

MIXES = ["atta+trades+faat+awp", "free+lbgat+dial", "cat+ikl+afd+ccg", "fat+mart+faat"]
WAYS = ["SIGTERM", "SIGKILL", "SIGKILL while writing"]


def train(method, epochs, out):
    import torch

    import toughen
    from toughen.training import checkpointer

    torch.set_num_threads(1)
    checkpointer.MOST_SHARE_OF_TIME = 0.2  # many more checkpoints than usual, for the kills to hit
    settings = {"checkpoint.seconds": 0, "augment.crop": 1, "average": 0.9, "validation": 0.1, "limit": 300}
    toughen.train(
        "wrn-10-1", "digits", method=method, epochs=epochs, batch_size=32, lr=0.02, device="cpu", out=out,
        settings=settings, progress=False,
    )  # fmt: skip


def start(*arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["toughen.api", "torch._dynamo", "sklearn.datasets"])
    (process := context.Process(target=train, args=arguments)).start()
    return process


def outcome(folder):
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    from safetensors.torch import load_file

    weights = [load_file(folder / name) for name in ("model.safetensors", "last.safetensors")]
    return [line | {"seconds": 0} for line in lines], [
        {k: v.tolist() for k, v in state.items()} for state in weights
    ]


def survives(method, epochs, kills, folder, chance):
    """Returns how the kills landed. It fails unless weights and metrics equal the unbroken run's."""
    start(method, epochs, folder / "unbroken").join()
    seconds = sum(
        json.loads(line)["seconds"] for line in (folder / "unbroken/metrics.jsonl").read_text().splitlines()
    )
    slice_of_time, broken, landed = seconds / (kills + 1), folder / "broken", Counter()
    for way, _ in zip(cycle(WAYS), range(kills)):
        process, begun = start(method, epochs, broken), time.time()
        facts, writing = broken / "run.json", broken / "resume.pt.partial"
        while process.is_alive() and not (facts.exists() and facts.stat().st_mtime > begun):
            time.sleep(0.002)
        writing.unlink(missing_ok=True)  # an earlier kill's
        process.join(chance.uniform(0, slice_of_time))
        while way == WAYS[2] and process.is_alive() and not writing.exists():
            time.sleep(0.0005)
        if process.is_alive():
            os.kill(process.pid, number := signal.SIGTERM if way == WAYS[0] else signal.SIGKILL)
            process.join()
            assert process.exitcode in (0, -number), process.exitcode
            landed[WAYS[1] if way == WAYS[2] and not writing.exists() else way] += process.exitcode != 0
    start(method, epochs, broken).join()
    metrics, _ = expected = outcome(folder / "unbroken")
    assert [line["epoch"] for line in metrics] == list(range(1, epochs + 1))
    assert outcome(broken) == expected, f"{method} ends elsewhere"
    return landed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--epochs", type=int, default=12)
    args, chance = parser.parse_args(), random.Random(0)
    for method in MIXES:
        with tempfile.TemporaryDirectory() as folder:
            epochs = max(2, args.epochs // 3) if "free" in method else args.epochs
            landed = survives(method, epochs, -(-args.kills // len(MIXES)), Path(folder), chance)
        print(f"{method}: equal weights and metrics after {dict(landed)}", flush=True)


if __name__ == "__main__":
    main()
