"""All that should be run on a new GPU. It needs no network and no data: only this repository and the peers.

    python benchmarks/gpu_kit.py check --out DIR [--steps tests rows epochs profile] [--rows PATTERN]
    python benchmarks/gpu_kit.py train --out RUN --data CIFAR10 --slice 8 -- --minutes 20

`check` writes figures.md, profile.txt and tests.txt. `train` trains for one slice of minutes and stores the run;
the same command goes on, and the one that finishes also evaluates. `--device cpu --scale 0.01` rehearses either.
"""

import argparse
import subprocess
import sys
import time
import traceback
from contextlib import redirect_stdout
from pathlib import Path

import harness
import rows
import suite
import torch

import toughen

EPOCH = 50_000


def tests(args):
    """Run every test that uses a GPU, those of the simulated one too."""
    chosen = "cuda or simulated_gpu"
    command = [sys.executable, "-m", "pytest", "-n", "logical", "--maxprocesses=8", "-m", "", "-k", chosen]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    (args.out / "tests.txt").write_text(done.stdout + done.stderr)
    print(f"CUDA tests: {(done.stdout or done.stderr).splitlines()[-1]}\n")


def epochs(args):
    """Time FAAT on a whole epoch of CIFAR-10's size, with crops and mirrors, the warm-up included."""
    x, y = rows.pictures(max(8, round(EPOCH * args.scale**2)))
    for name in ("preactresnet18", "wrn-34-10"):
        started = time.perf_counter()
        epoch = _train_faat(name, x, y, args.device).history[0]["seconds"]
        whole = time.perf_counter() - started
        print(f"{name}: a FAAT epoch of {len(x):,} takes {epoch:.1f} s, and the whole call {whole:.1f} s.\n")


def profile(args):
    """Write the costliest operations of twenty updates to profile.txt."""
    x, y = rows.pictures(max(8, round(20 * 128 * args.scale)))
    order = "self_cpu_time_total" if args.device == "cpu" else "self_device_time_total"
    with (args.out / "profile.txt").open("w") as file:
        for name in ("preactresnet18", "wrn-34-10"):
            with torch.profiler.profile() as profiler:
                _train_faat(name, x, y, args.device)
            print(name, profiler.key_averages().table(order, 30, max_name_column_width=100), sep="\n", file=file)


def _train_faat(name, x, y, device):
    settings = {"method": "faat", "epochs": 1, "validation": 0, "augment.flip": True, "device": device}
    return toughen.train(name, (x, y), settings=settings | {"batch_size": 128}, progress=False)


def rows_beside_peers(args):
    suite.run(args.rows, args.device, 1, args.scale, True)


STEPS = {"tests": tests, "rows": rows_beside_peers, "epochs": epochs, "profile": profile}


def check(args):
    args.out.mkdir(parents=True, exist_ok=True)
    with (args.out / "figures.md").open("w", buffering=1) as figures, redirect_stdout(figures):
        print(harness.describe_machine(args.device), end="\n\n")
        for name in args.steps:
            started = time.perf_counter()
            try:
                STEPS[name](args)
            except Exception:  # the other steps still count
                traceback.print_exc(file=figures)
            print(f"{name}: {time.perf_counter() - started:.0f} s", file=sys.stderr)
    print((args.out / "figures.md").read_text())


def train(args, flags):
    ours, place = [sys.executable, "-m", "toughen"], ["--device", args.device]
    process = subprocess.Popen([*ours, "train", "--data", args.data, "--out", args.out, *place, *flags])
    try:
        sys.exit(
            process.wait(60 * args.slice)
            or subprocess.call(
                [*ours, "evaluate", args.out, *place, f"--limit={max(8, round(10_000 * args.scale))}"]
            )
        )
    except subprocess.TimeoutExpired:
        process.terminate()
        process.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["check", "train"])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--steps", nargs="+", default=list(STEPS), choices=list(STEPS))
    parser.add_argument("--rows", default="", metavar="PATTERN")
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--slice", type=float, default=8, help="minutes")
    own = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:own])
    check(args) if args.command == "check" else train(args, sys.argv[own + 1 :])


if __name__ == "__main__":
    main()
