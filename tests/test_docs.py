"""The manual's examples run."""

import re
import shlex
from pathlib import Path

import pytest

from toughen.cli import app

ROOT = Path(__file__).parents[1]
PAGES = ["start", "python", "training", "evaluation", "reports", "studies"]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    for language, code in blocks:
        if language == "python":
            exec(code, {})
        elif code.startswith("toughen"):
            for line in code.splitlines():
                app(shlex.split(line)[1:], standalone_mode=False)
    assert list(tmp_path.glob("**/runs/*/model.safetensors"))


def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)
