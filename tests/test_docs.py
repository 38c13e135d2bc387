"""The manual's examples run, its links lead somewhere, and its reference says what the code does."""

import re
import shlex
from pathlib import Path

import make_reference
import pytest
from helpers import shorten_cascade, shorten_everyday, use_few_digits, write_images
from PIL import Image
from typer.main import get_command

from toughen.attacks import ATTACKS
from toughen.cli import app
from toughen.config import make_request
from toughen.methods import PARTS
from toughen.studies import Overrides, plan_study, read_study
from toughen.threats import EVERYDAY, NORMS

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
        for run in re.findall(r'(?:--out |out=")(runs/[\w-]+)', code):
            assert Path(run, "model.safetensors").exists()


def test_the_other_commands_have_real_options():
    commands = get_command(app).commands
    text = "".join(code for page in PAGES for _, code in blocks(page, "text"))
    lines = re.findall(r"\btoughen (\w+) (.*[^.\n])$", text, re.MULTILINE)
    assert len(lines) > 8
    for name, arguments in lines:
        commands[name].make_context(name, shlex.split(arguments.partition(" > ")[0]))


def test_the_toml_examples_are_valid(tmp_path):
    file = tmp_path / "example.toml"
    ((_, recipe),) = blocks(ROOT / "docs/guides/reproduce-papers.md", "toml")
    file.write_text(recipe)
    assert make_request(file).config.method == "fat+trades+faat"

    pages = [ROOT / "docs/guides/compare-methods.md", ROOT / "docs/reference/studies.md"]
    studies = [code for page in pages for _, code in blocks(page, "toml")]
    for study in (*studies, *(path.read_text("utf-8") for path in ROOT.glob("benchmarks/*.toml"))):
        file.write_text(study, "utf-8")
        assert plan_study(read_study(file), Overrides()).tables[0].rows


@pytest.mark.parametrize(
    ("page", "names"),
    [("reference/attacks", ATTACKS), ("reference/threats", [*NORMS, *EVERYDAY]), ("explanations/methods", PARTS)],
)
def test_a_page_has_a_row_for_every_name(page, names):
    first_cells = re.findall(r"^\| (.*?) \|", (ROOT / f"docs/{page}.md").read_text("utf-8"), re.MULTILINE)
    listed = re.findall(r"`([\w-]+?)(?:-N)?`", " ".join(first_cells))
    assert set(names) - set(listed) == set()


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    paths = [page.relative_to(ROOT).as_posix() for page in PAGES if page.name != "README.md"]
    assert [path for path in paths if f"]({path})" not in readme] == []


@pytest.mark.parametrize("page", make_reference.PAGES)
def test_the_reference_is_up_to_date(page):
    is_current = (make_reference.REFERENCE / page).read_text("utf-8") == make_reference.current_text(page)
    assert is_current, f"docs/reference/{page} is stale; run: python scripts/make_reference.py"


def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)
