"""A library call leaves the process as it found it."""

import logging
import os
import platform
import random
import signal
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from helpers import blobs, quick_train

import toughen


def process_state():
    return {
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "threads": torch.get_num_threads(),
        "logging": (logging.root.manager.disable, logging.getLoggerClass(), list(logging.root.handlers)),
        "warnings": (warnings.showwarning, list(warnings.filters)),
        "environment": dict(os.environ),
        "generators": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "switches": (torch.is_grad_enabled(), torch.backends.mkldnn.conv.fp32_precision),
    }


def use_the_library(folder):
    run = quick_train("smallcnn", method="fast", epochs=1, out=folder / "run")
    toughen.evaluate(folder / "run", blobs(), attacks="fgsm", progress=False)
    toughen.attack(run.model, *blobs(4), "fgsm")
    toughen.export(run, folder / "model.pt2")


def test_a_call_changes_no_setting_of_the_process(tmp_path):
    use_the_library(tmp_path / "first")  # libraries make their own changes when they are imported
    before = process_state()
    use_the_library(tmp_path / "second")
    assert process_state() == before


ALLOCATOR_PROBE = """
import ctypes, torch, toughen

def is_mapped_on_its_own():
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    size_field = ctypes.c_size_t.from_address(libc.malloc(16 << 20) - ctypes.sizeof(ctypes.c_size_t))
    return bool(size_field.value & 2)  # glibc's flag for such a block

assert is_mapped_on_its_own()
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 2))
toughen.attack(model, torch.rand(2, 1, 2, 2), [0, 1], "fgsm")
assert is_mapped_on_its_own()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_the_users_setting_of_the_allocator_still_holds_after_a_call():
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(1 << 16)}
    assert subprocess.run([sys.executable, "-c", ALLOCATOR_PROBE], env=environment).returncode == 0
