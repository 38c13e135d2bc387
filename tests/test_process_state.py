"""A library call leaves the process as it found it."""

import ctypes
import logging
import os
import random
import signal
import warnings

import numpy as np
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


def test_a_call_changes_no_setting_of_the_process(tmp_path, monkeypatch):
    use_the_library(tmp_path / "first")  # libraries make their own changes when they are imported
    process_wide_calls = []

    class Libc:
        def __getattr__(self, name):
            return lambda *arguments: process_wide_calls.append(name)

    monkeypatch.setattr(ctypes, "CDLL", lambda *_: Libc())
    monkeypatch.setattr(logging, "disable", process_wide_calls.append)
    before = process_state()
    use_the_library(tmp_path / "second")
    assert process_state() == before
    assert process_wide_calls == []
