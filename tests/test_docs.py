"""The manual's examples run, its links lead somewhere, and its reference says what the code does."""

import re
import shlex
from pathlib import Path

import make_reference
import pytest
from helpers import shorten_cascade, shorten_everyday, use_few_digits, write_images
from PIL import Image
from typer.main import get_command

from toughen.cli import app
from toughen.config import make_request
from toughen.studies import Overrides, plan_study, read_study

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
OFFLINE = "--set pretrained=false --epochs 1 --set pgd.steps=1 --image-size 32"


def blocks(page, languages):
    return re.findall(rf"```({languages})\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh|python")], ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    if any("onnx" in code for _, code in blocks(page, "sh|python")):
        pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    use_few_digits(monkeypatch)
    shorten_cascade(monkeypatch)
    shorten_everyday(monkeypatch)
    write_images(tmp_path, ["photos/cat", "photos/dog", "new-photos"], 5)
    Image.open("new-photos/000.png").save("one.jpg")
    for language, code in blocks(page, "sh|python"):
        if language == "python":
            exec(code, {})
        elif code.startswith("toughen"):
            for line in code.splitlines():
                command = f"{line} {OFFLINE}" if "timm:" in line else line
                command = re.sub(r"--minutes [\d.]+", "--minutes 0.01", command)
                app(shlex.split(command)[1:], standalone_mode=False)
    if re.search(r"toughen[ .]train", "".join(code for _, code in blocks(page, "sh|python"))):
        assert list(tmp_path.glob("**/runs/*/model.safetensors"))


def test_the_other_commands_have_real_options():
    commands, text = get_command(app).commands, "".join(code for page in PAGES for _, code in blocks(page, "text"))
    lines = re.findall(r"\btoughen (\w+) (.*[^.\n])$", text, re.MULTILINE)
    assert len(lines) > 8
    for name, arguments in lines:
        commands[name].make_context(name, shlex.split(arguments))


def test_the_toml_examples_are_valid(tmp_path):
    for name, page in [("studies", "reference/studies"), ("recipes", "guides/reproduce-papers")]:
        (tmp_path / f"{name}.toml").write_text(blocks(ROOT / f"docs/{page}.md", "toml")[0][1])
    assert make_request(tmp_path / "recipes.toml").config.method == "fat+trades+faat"
    for file in (tmp_path / "studies.toml", *ROOT.glob("benchmarks/*.toml")):
        assert plan_study(read_study(file), Overrides()).tables[0].rows


@pytest.mark.parametrize("page", make_reference.PAGES)
def test_the_reference_is_up_to_date(page):
    is_current = (make_reference.REFERENCE / page).read_text("utf-8") == make_reference.current_text(page)
    assert is_current, f"docs/reference/{page} is stale; run: python scripts/make_reference.py"


def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)
