import sys

import pytest
import torch
from PIL import Image

from toughen.cli import main

NET = """
import torch
from torch import nn

class Brightness(nn.Module):
    '''Class 1 if the mean pixel is above the threshold. The least l-inf change is their distance.'''

    def __init__(self, threshold=0.5):
        super().__init__()
        self.threshold = nn.Parameter(torch.tensor(threshold))

    def forward(self, x):
        lead = 20 * (x.mean((1, 2, 3)) - self.threshold)
        return torch.stack([-lead, lead], 1)

def build():
    return Brightness()

def worse():
    return Brightness(0.62)

def constant():
    return Brightness(2.0)

def blind():
    return Brightness(3.0)
"""


@pytest.fixture
def write_grey():
    def write(folder, levels):
        """One grey image for each level, with a faint pattern of its own that leaves the mean alone."""
        folder.mkdir(parents=True, exist_ok=True)
        for number, level in enumerate(levels):
            pattern = 4 * (torch.randperm(64) % 2) - 2
            Image.fromarray((level + pattern).view(8, 8).byte().numpy()).save(folder / f"{level}_{number}.png")

    return write


@pytest.fixture
def project(tmp_path, monkeypatch, write_grey):
    """A folder with net.py and 40 test images: dark ones from level 70 to 127, and light ones from 128 to 185."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET)
    write_grey(tmp_path / "images/test/dark", range(70, 128, 3))
    write_grey(tmp_path / "images/test/light", range(128, 186, 3))
    return tmp_path


@pytest.fixture
def run(project, monkeypatch, capsys):
    def call(*words):
        monkeypatch.setattr(sys, "argv", ["toughen", *(words[0].split() if len(words) == 1 else words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call
