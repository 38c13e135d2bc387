"""All that should be run on a new GPU. It needs no network and no data: only this repository and the peers.

    python benchmarks/gpu_kit.py check --out DIR [--steps tests epochs rows] [--rows PATTERN]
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
    command = [sys.executable, "-m", "pytest", "-n", "logical", "--maxprocesses=8", "-k", "cuda or fused_kernels"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    (args.out / "tests.txt").write_text(done.stdout + done.stderr)
    print(f"CUDA tests: {(done.stdout or done.stderr).splitlines()[-1]}\n")


def epochs(args):
    """FAAT on an epoch of CIFAR-10's size, with crops and mirrors, and a profile of forty updates."""
    x, y = rows.pictures(max(8, round(EPOCH * args.scale**2)))
    settings = {"method": "faat", "epochs": 1, "validation": 0, "augment.flip": True, "device": args.device}
    with (args.out / "profile.txt").open("w") as profile:
        for name in ("preactresnet18", "wrn-34-10"):
            few, started = (x[:1024], y[:1024]), time.perf_counter()
            toughen.train(name, few, settings=settings, progress=False)
            first = time.perf_counter() - started
            epoch = toughen.train(name, (x, y), settings=settings, progress=False).history[0]["seconds"]
            print(f"{name}: a FAAT epoch of {len(x):,} takes {epoch:.1f} s, after a first call of {first:.1f} s.\n")
            with torch.profiler.profile() as profiler:
                toughen.train(name, (x[:5120], y[:5120]), settings=settings, progress=False)
            order = "self_cpu_time_total" if args.device == "cpu" else "self_device_time_total"
            print(name, profiler.key_averages().table(order, 30, max_name_column_width=100), sep="\n", file=profile)


def check(args):
    steps = {
        "tests": tests,
        "epochs": epochs,
        "rows": lambda _: suite.run(args.rows, args.device, 1, args.scale, True),
    }
    args.out.mkdir(parents=True, exist_ok=True)
    with (args.out / "figures.md").open("w", buffering=1) as figures, redirect_stdout(figures):
        print(harness.describe_machine(args.device), end="\n\n")
        for name in args.steps:
            started = time.perf_counter()
            try:
                steps[name](args)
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
    parser.add_argument(
        "--steps", nargs="+", default=["epochs", "tests", "rows"], choices=["epochs", "tests", "rows"]
    )
    parser.add_argument("--rows", default="", metavar="PATTERN")
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--slice", type=float, default=8, help="minutes")
    own = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:own])
    check(args) if args.command == "check" else train(args, sys.argv[own + 1 :])


if __name__ == "__main__":
    main()
