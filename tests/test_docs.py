"""The manual's examples run."""

import re
import shlex
from pathlib import Path

import pytest

from toughen.cli.commands import app

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/training.md", "docs/evaluation.md"])
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    for language, code in blocks:
        if language == "python":
            exec(code, {})
        elif code.startswith("toughen"):
            for line in code.splitlines():
                app(shlex.split(line)[1:], standalone_mode=False)
    assert list(tmp_path.glob("runs/*/model.safetensors"))
