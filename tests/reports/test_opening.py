"""The opening of a report shows what evaluations find, and its time limit never weakens a figure unseen."""

import base64
import html
import io
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import blobs, png, quick_train
from PIL import Image
from torch import nn
from typer.main import get_command

import toughen
from toughen.cli.program import app

STORED = Path(__file__).parents[1] / "stored"
THREAT = toughen.Threat("linf", "16/255")
CLASSES = ("<b>ant & co", "{{ 7 * 7 }}")


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 2))


def write_photos(folder, count):
    """Each image has a faint pattern that always tells its class, and a strong one that mostly does."""
    draws = torch.Generator().manual_seed(count)
    for number in range(count):
        sign = 1 if number % 2 else -1
        image = 0.5 + 0.04 * sign + 0.02 * torch.randn(3, 8, 8, generator=draws)
        image[:, 0] = 0.5 + 0.4 * sign * (-1 if number % 10 == 0 else 1)
        file = folder / CLASSES[number % 2] / f"<i>{number:03}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(png((255 * image).round().byte()))


def words(markup):
    return " ".join(html.unescape(re.sub(r"</?bdi>|(<[^>]*>)", lambda tag: " " if tag[1] else "", markup)).split())


def section(page, heading):
    return page.partition(f"<h2>{heading}")[2].partition("</section>")[0]


def pictures(markup):
    files = [io.BytesIO(base64.b64decode(text)) for text in re.findall(r'image/png;base64,([^"]*)', markup)]
    return torch.from_numpy(np.stack([Image.open(file) for file in files])).permute(0, 3, 1, 2) / 255


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A production model that reads the faint pattern, and a run that was hardened against a larger change."""
    folder = tmp_path_factory.mktemp("pair")
    write_photos(folder / "photos" / "train", 64)
    write_photos(folder / "photos" / "test", 60)
    production = linear().eval()
    with torch.no_grad():
        production[1].weight.zero_()[1].view(3, 8, 8)[:, 1:] = 1
        production[1].bias.copy_(torch.tensor([0, -0.5 * 168]))
    settings = {"method": "fast", "epochs": 8, "lr": 0.05, "threat": THREAT, "out": folder / "hardened"}
    run = quick_train(linear(), folder / "photos", augment={"crop": 0, "flip": False}, **settings)
    return folder, production, run


def report(pair, monkeypatch, models=None, **arguments):
    folder, production, run = pair
    monkeypatch.setattr("toughen.reports.page.Page._charts", lambda page, comparison: [])  # drawing is slow
    monkeypatch.setattr("toughen.reports.measuring.FIGURE_KINDS", ["bound"])
    monkeypatch.setattr("toughen.reports.page.FIGURE_KINDS", ["bound"])
    models = models or {"new": run, "old": production}
    return toughen.report(models, folder / "page.html", model=linear(), device="cpu", **arguments).read_text(
        "utf-8"
    )


@pytest.fixture(scope="module")
def page(pair):
    with pytest.MonkeyPatch.context() as monkeypatch:
        return report(pair, monkeypatch, progress=False)


@pytest.fixture(scope="module")
def results(pair):
    folder, production, run = pair
    return [
        toughen.evaluate(model, folder / "photos", threat=THREAT, progress=False) for model in (production, run)
    ]


def test_it_opens_with_before_and_after_in_either_order(page, results):
    before, after = results
    assert (before.clean_accuracy, before.robust_accuracy) == (1, 0)
    text = words(page.partition("<main")[2].partition("<h2>")[0])
    assert f"Hardening helped: accuracy under attack rose from 0% to {after.robust_accuracy:.0%}." in text
    assert f"on ordinary images, accuracy fell from 100% to {after.clean_accuracy:.0%}." in text
    assert re.search(
        "Before hardening old Vulnerable .* After hardening new Mostly resistant .* same 60 images", text
    )


def test_each_picture_lies_in_its_threat_and_draws_the_answer_under_it(pair, page):
    _, production, run = pair
    strips = section(page, "How much change").split('<div class="strip">')[1:]
    for strip, model in zip(strips, (production, run.model.eval()), strict=True):
        images = pictures(strip)
        levels = (255 * (images - images[0])).flatten(1).abs().amax(1).round()
        assert levels.tolist() == [0, 4, 8, 16, 32, 64]
        shown = [html.unescape(name) for name in re.findall(r"[✓✗] <bdi>(.*?)</bdi>", strip)]
        assert shown == [CLASSES[label] for label in model(images).argmax(1)]
    twins = pictures(page.partition("<h2>")[0])
    assert torch.equal(twins, torch.cat([pictures(strip)[[0, 3]] for strip in strips]))
    assert "on which “old” is fooled and “new” stays right" in words(page)


def test_the_weakest_classes_and_images_are_those_of_the_evaluation(pair, page, results):
    weaknesses = section(page, "Where is it weakest")
    after = results[1]
    name = after.weakest_classes[0]
    assert f"Class Before hardening After hardening {name} 30 images 0% 100% without attack" in words(weaknesses)
    weakest = [image.source for image in after.per_image if not image.robust]
    assert [html.unescape(source) for source in re.findall("<small><bdi>(.*?)</bdi>", weaknesses)] == weakest
    [file] = (pair[0] / "photos").rglob(f"test/*/{Path(weakest[0]).name}")
    assert np.array_equal((255 * pictures(weaknesses)[0]).round().permute(1, 2, 0), Image.open(file))
    assert "<i>" not in page
    assert "<b>ant" not in page


def test_the_everyday_figures_are_those_of_a_sweep(pair, page):
    folder, production, _ = pair
    threats = "patch,rotation,blur,noise,jpeg,brightness"
    swept = toughen.sweep(production, folder / "photos", threats=threats, progress=False)
    counts = re.findall(r"<small>(\d+) of 60</small>", section(page, "What about stickers"))
    assert list(map(int, counts[2::2])) == [int(result.robust.sum()) for result in swept]


def test_the_advice_fits_the_model_and_its_commands_parse(pair, page, monkeypatch):
    folder, production, _ = pair
    alone = report(pair, monkeypatch, [production], data=folder / "photos", threat=THREAT, progress=False)
    assert "The model “Sequential” is vulnerable" in words(alone)
    assert "Next: Harden it." in words(alone)
    assert "--baseline" not in alone
    assert "Harden it." not in page
    assert "--baseline" in page
    commands = html.unescape("\n".join(re.findall("<pre><code>(.*?)</code>", alone + page, re.DOTALL)))
    for line in commands.splitlines():
        _, name, *arguments = shlex.split(line.partition(" > ")[0])
        get_command(app).commands[name].make_context(name, arguments)


def test_a_slow_machine_gets_fewer_images_and_the_page_says_so(pair, page, tmp_path, monkeypatch, capsys):
    folder, _, _ = pair
    run = shutil.copytree(folder / "hardened", tmp_path / "run", ignore=shutil.ignore_patterns("measured"))
    monkeypatch.setattr("toughen.reports.cost.time_a_gradient", lambda engine, images: 1.0)
    text = words(report(pair, monkeypatch, [run]))
    sample = toughen.evaluate(run, model=linear(), limit=50, progress=False)
    assert "these figures are from 50 of the 60 test images" in text
    assert (
        f"gets {sample.clean_accuracy:.1%} of 50 clean test images right, and {sample.robust_accuracy:.1%}" in text
    )
    assert "on the same 10 images" in text
    assert "no time for these analyses: bound" in text
    assert re.search(r"only 50 test images .*\nThis takes roughly \d+ (hours|minutes)", capsys.readouterr().err)

    assert words(report(pair, monkeypatch, [run])) == text
    assert "takes roughly" not in capsys.readouterr().err

    monkeypatch.setattr("toughen.reports.page.DETAILED_RUNS", 0)
    assert "of 60 clean test images" in report(pair, monkeypatch, [run], minutes=float("inf"))
    assert "of 55 clean test images" in report(pair, monkeypatch, [run], limit=55)


def test_a_natural_run_takes_the_threat_of_the_hardened_one_beside_it(pair, tmp_path, monkeypatch):
    folder, _, run = pair
    monkeypatch.setattr("toughen.reports.page.DETAILED_RUNS", 0)
    natural = quick_train(linear(), folder / "photos", method="natural", epochs=1, out=tmp_path / "natural")
    page = report(pair, monkeypatch, [natural, run], attacks="fgsm", progress=False)
    assert "Before hardening" in page
    assert "groups" not in page
    assert "Hardening helped" not in page  # a weak attack cannot show that
    assert f"fgsm at {THREAT}" in page


def test_figures_of_the_first_release_make_a_page(tmp_path):
    run = shutil.copytree(STORED / "format-1" / "finished", tmp_path / "old")
    shutil.copytree(STORED / "measured-by-0.1", run / "measured")
    (run / "model.safetensors").unlink()
    page = toughen.report(run, tmp_path / "page.html", data=blobs(shape=(1, 8, 8)), attacks="pgd-2", progress=False)
    text = words(page.read_text("utf-8"))
    assert "The model “old” does not tell these classes apart" in text
    assert "gets 33.3% of 48 clean test images right" in text
    assert "The bound on the adversarial risk" in text
