"""Short jobs, which run without compiling: each row beside the fastest peer, in one run.

    python benchmarks/suite.py [PATTERN] [--rounds 3] [--avx2] [--device cuda] [--scale 0.1]

PATTERN is a regular expression for the rows' names. The sides take turns, and each one's whole call is timed, with
our set-up and self-checks. On a GPU, training rows compare the last epoch instead.
"""

import argparse
import gc
import logging
import os
import re
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from statistics import median

import harness
import networks
import rows
import torch
from rows import AUTOCAST, OURS

from toughen.engine import has_bfloat16, peak_operations

_COLUMNS = [
    "Work",
    "toughen, s",
    "Fastest peer",
    "Its time, s",
    "Speed",
    "Against autocast",
    "Share of peak",
    "Same work?",
    "GPU memory, GiB",
]


def timed(side, device):
    gc.collect()
    if device != "cpu":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    started = time.perf_counter()
    answer = side()
    whole = time.perf_counter() - started
    if device == "cpu":
        return answer | {"seconds": whole}
    return answer | {"seconds": answer.get("epoch", whole), "gib": torch.cuda.max_memory_reserved(device) / 2**30}


def measure(name, sides, device, rounds, known):
    """The reference AutoAttack is the peer of two rows, and runs once."""
    runs = {side: [] for side in sides}
    for _ in range(1 if name.startswith(("command", "files")) else rounds):  # their caches would be warm
        for side, work in sides.items():
            shared = name in ("attack autoattack", "attack cascade") and side != OURS
            runs[side].append(known[side] if shared and side in known else timed(work, device))
    answers = {
        side: repeats[0] | {"seconds": median(run["seconds"] for run in repeats)} for side, repeats in runs.items()
    }
    if name == "attack autoattack":
        known |= answers
    return answers


def line(name, answers, operations, peak):
    """The table's row, and our speed if there is a peer."""
    ours, low = answers.pop(OURS), answers.pop(AUTOCAST, None)
    cells, speed = [name, f"{ours['seconds']:.3f}", *[""] * 7], None
    if answers:
        peer, theirs = min(answers.items(), key=lambda item: item[1]["seconds"])
        speed = theirs["seconds"] / ours["seconds"]
        cells[2:5] = peer, f"{theirs['seconds']:.3f}", f"{speed:.2f}x"
        if operations:
            cells[6:8] = (
                f"{operations / ours['seconds'] / peak:.0%}",
                f"loss {ours['check']:.2f}, {theirs['check']:.2f}",
            )
            if abs(ours["check"] / theirs["check"] - 1) > 0.1:
                cells[7], speed = f"NO: {cells[7]}", None
        elif name.startswith("attack"):
            cells[7] = f"{ours['check']}, {theirs['check']} stand"
        if "gib" in ours:
            cells[8] = f"{ours['gib']:.1f}, {theirs['gib']:.1f}"
    if low:
        cells[5] = f"{low['seconds'] / ours['seconds']:.2f}x"
    return "| " + " | ".join(cells) + " |", speed


def run(pattern, device, rounds=1, scale=1.0, large=False):
    logging.getLogger("toughen").addHandler(logging.StreamHandler(sys.stdout))  # a fallback belongs in the figures
    place, speeds, known = torch.device(device), {}, {}
    peak = peak_operations(place)
    print(f"{harness.describe_machine(device, not has_bfloat16(place))}; measured peak {peak / 1e9:,.0f} GFLOP/s")
    print("\n| " + " | ".join(_COLUMNS) + " |\n" + "| --- " * len(_COLUMNS) + "|", flush=True)
    for side in rows.training(networks.wrn_10_1, 8, device)[0].values():  # neither side pays for its imports
        side()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TOUGHEN_CACHE"] = f"{folder}/cache"
        for name, prepare in (
            rows.on_gpu(device, scale) if large or device != "cpu" else rows.on_cpu(Path(folder), scale)
        ):
            if not re.search(pattern, name):
                continue
            try:
                sides, operations = prepare()
                if not has_bfloat16(place):
                    sides.pop(AUTOCAST, None)
                text, speeds[name] = line(name, measure(name, sides, device, rounds, known), operations, peak)
            except Exception:  # the other rows still count
                traceback.print_exc()
                text = f"| {name} | FAILED |"
            print(text, flush=True)
    speeds = {name: speed for name, speed in speeds.items() if speed}
    if speeds:
        worst = min(speeds, key=speeds.get)
        print(f"\nThe worst of {len(speeds)} rows is {worst}, {speeds[worst]:.2f}x.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scale", type=float, default=1, help="times the usual number of images")
    parser.add_argument("--avx2", action="store_true", help="imitate a processor without bfloat16, on both sides")
    args = parser.parse_args()
    if args.avx2 and not os.environ.items() >= harness.AVX2.items():
        sys.exit(subprocess.call([sys.executable, *sys.argv], env=os.environ | harness.AVX2))
    run(args.pattern, args.device, args.rounds, args.scale)


if __name__ == "__main__":
    main()
