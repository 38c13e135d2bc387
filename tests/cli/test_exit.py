"""What a command prints as its process ends."""

import subprocess
import sys

import numpy as np


def test_no_library_reports_leaks_at_exit(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 8, 8), dtype=np.uint8)
    np.savez(tmp_path / "data.npz", x=pixels, y=np.arange(20) % 2)
    command = ["train", "--data", tmp_path / "data.npz", "--epochs", "1", "--out", tmp_path / "run"]
    done = subprocess.run([sys.executable, "-m", "toughen", *command], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "leaked" not in done.stderr
