"""Runs each side of a comparison in a process of its own, so that neither warms or bloats the other."""

import json
import os
import resource
import subprocess
import sys
import time
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from statistics import median
from unittest.mock import MagicMock

import torch

AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


def data_folder():
    if "TOUGHEN_TEST_DATA" not in os.environ:
        sys.exit("Set TOUGHEN_TEST_DATA to the folder that holds cifar10/, mnist/ and checkpoints/.")
    return Path(os.environ["TOUGHEN_TEST_DATA"])


def read_split(data, split, limit=None):
    """Return one split in the source's own order, so that toughen and its peers get the same images."""
    # Imported here, so that a peer's process does not pay for it.
    from toughen.data import Sizing, SplitRecord, open_source, open_test

    source = open_source(data)
    source = replace(source, splits={"test": source.splits[split]})
    return open_test(source, Sizing(), limit, SplitRecord(), is_own_source=False).images


def describe_machine(device, avx2=False):
    if device != "cpu":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    capabilities = torch.cpu.get_capabilities()
    instructions = "capped at AVX2" if avx2 else torch.backends.cpu.get_cpu_capability()
    bfloat16 = " with bfloat16" * (not avx2 and bool(capabilities.get("avx512_bf16")))
    processor = f"{capabilities['cpu_name']}, {torch.get_num_threads()} threads"
    return f"{processor}, {instructions}{bfloat16}, torch {torch.__version__}"


def import_without(unneeded, name):
    """Import a peer that names a package only for a type."""
    sys.modules.setdefault(unneeded, MagicMock())
    return import_module(name)


def report(work, device):
    """In the child: time `work`, and print its answer with the seconds and the peak memory."""
    started = time.perf_counter()
    answer = work()
    if device == "cpu":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    else:
        torch.cuda.synchronize(device)
        peak = torch.cuda.max_memory_reserved(device)
    print(json.dumps(answer | {"seconds": time.perf_counter() - started, "gib": peak / 2**30}))


def alternate(script, jobs, rounds, environment=None):
    """In the parent: run each job in turn, `rounds` times. Returns each one's answer, with median figures."""
    answers = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            command = [sys.executable, script, "--child", json.dumps(job)]
            output = subprocess.check_output(command, env=os.environ | (environment or {}))
            answers[name].append(json.loads(output.splitlines()[-1]))
    return {
        name: runs[0] | {key: median(run[key] for run in runs) for key in ("seconds", "gib")}
        for name, runs in answers.items()
    }
