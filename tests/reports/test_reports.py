"""The report: what it says, what it keeps, and how a browser shows it."""

import html
import json
import re
import shutil

import pytest
import torch
from helpers import blobs, quick_train, shorten_everyday, tiny_net, write_folder, write_parquet

import toughen

HOSTILE = ('<img src="x" onerror="document.title=1">', r"$\frac{a$ 猫 _x", "</style>&{{ 7 * 7 }}" + "w" * 90)
QUICK = {"attacks": "pgd-5", "progress": False, "device": "cpu"}


def words(page):
    body = page.read_text("utf-8").partition("<body>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def train(out, data, **settings):
    return quick_train("smallcnn", data, out=out, lr=0.003, **{"epochs": 6} | settings)


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    """Two runs under one threat and one under another, and their page."""
    folder = tmp_path_factory.mktemp("reported")
    write_folder(folder / "data", HOSTILE)
    train(folder / "plain", folder / "data", method="natural", threat=toughen.Threat("linf", 0.12))
    train(folder / "faat", folder / "data", method="faat", threat=toughen.Threat("linf", 0.12), validation=0.2)
    train(folder / "other", folder / "data", method="natural", threat=toughen.Threat("l2", 0.01))
    runs = {HOSTILE[0]: folder / "plain", HOSTILE[1]: folder / "faat", "other": folder / "other"}
    with pytest.MonkeyPatch.context() as monkeypatch:
        shorten_everyday(monkeypatch)
        return folder, toughen.report(runs, folder / "page" / "report.html", **QUICK)


@pytest.fixture
def without_figures(monkeypatch):
    monkeypatch.setattr("toughen.reports.page.DETAILED_RUNS", 0)


def test_it_shows_what_an_evaluation_finds(reported):
    folder, page = reported
    results = [toughen.evaluate(folder / name, **QUICK) for name in ("plain", "faat")]
    best = max(results, key=lambda result: (result.robust_accuracy, result.clean_accuracy))
    opening = words(page).partition("Exact settings")[0]
    low, high = best.interval
    assert (
        f"gets {best.clean_accuracy:.1%} of 12 clean test images right, and {best.robust_accuracy:.1%} "
        f"(95% interval {low:.1%} to {high:.1%}) when an attacker may change every pixel by up to 0.12"
    ) in opening
    assert "Neither cascade nor autoattack was run" in opening
    shown = set(re.findall(r"Warning[^<]*:</b> ([^<]*)", page.read_text("utf-8")))
    results.append(toughen.evaluate(folder / "other", **QUICK))
    assert set(map(html.unescape, shown)) == {warning for result in results for warning in result.warnings}
    assert "pgd-5 at linf 0.12. The dark bar" in opening


def test_a_browser_shows_it_on_a_desktop_a_phone_and_paper(reported):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("chrome")
    if chromium is None:
        pytest.skip("no Chromium on PATH")
    _, page = reported
    requests = []
    errors = []
    with playwright.sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=chromium).new_page()
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("console", lambda message: errors.append(message.text))
        tab.goto(page.as_uri())
        for media, width in (("screen", 1280), ("screen", 360), ("print", 690)):
            tab.emulate_media(media=media)
            tab.set_viewport_size({"width": width, "height": 740})
            assert tab.evaluate("document.documentElement.scrollWidth") <= width
            assert tab.locator(".statement").first.bounding_box()["y"] < 400
            panels = tab.eval_on_selector_all(".panels img", "all => all.map(image => image.width)")
            assert len(panels) > 30
            assert min(panels) > (150 if media == "print" else 260)
        assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        rankings = [ranking.locator("li > b").all_inner_texts() for ranking in tab.locator(".ranking").all()]
        assert list(map(sorted, rankings)) == [sorted(HOSTILE[:2]), ["other"]]  # unlike threats stand apart
        assert set(HOSTILE) <= set(tab.locator(".legend li").all_inner_texts())
        assert tab.title() == "Robustness report"
        assert {
            *("Accuracy against radius", "Accuracy, robustness and time", "Robustness by class", "Training"),
            *("What the attack looks like", "Features, clean and under attack", "Class center distance"),
            *("Cross-over mixture", "The bound on the adversarial risk", "Backward passes", "FAAT's discriminator"),
        } == set(tab.locator("figcaption h3").all_inner_texts())
    assert [url for url in requests if not url.startswith("data:")] == [page.as_uri()]
    assert errors == []


@pytest.mark.slow
def test_measurements_are_kept_until_weights_or_images_change(reported, tmp_path, monkeypatch):
    monkeypatch.setattr("toughen.reports.page.run_chart", lambda name, entries: None)  # drawing is slow
    shorten_everyday(monkeypatch)
    run = tmp_path / "run"
    data = tmp_path / "data"
    x, y = write_folder(data)
    train(run, data, method="natural")

    def kept_files():
        return {(file.name, file.stat().st_ino, file.stat().st_mtime_ns) for file in run.glob("measured/*")}

    def measures():
        before = kept_files()
        toughen.report(run, tmp_path / "report.html", **QUICK)
        return kept_files() != before

    assert [measures(), measures()] == [True, False]
    next(run.glob("measured/tsne-*")).write_text('{"format": 1, "answer"')
    assert measures()
    shutil.copy(reported[0] / "faat/model.safetensors", run)
    assert measures()
    write_parquet(data / "test-00000-of-00001.parquet", x[39:], y[39:].tolist(), ["cat", "dog", "fox"])
    assert measures()
    assert "of 9 clean test images" in words(tmp_path / "report.html")
    shutil.rmtree(data)
    assert not measures()
    assert "were not checked again" in words(tmp_path / "report.html")
    next(run.glob("measured/score-*")).write_text(json.dumps({"format": 2}))
    with pytest.raises(toughen.ToughenError, match="upgrade toughen"):
        measures()


def test_a_constant_model_does_not_lead(tmp_path, without_figures):
    x, y = blobs(classes=2)
    threat = toughen.Threat("linf", 0.4)
    constant = tiny_net(2)
    torch.nn.init.zeros_(constant[-1].weight).requires_grad_(False)
    quick_train(constant, (x, y), method="natural", threat=threat, out=tmp_path / "a" / "run")
    train(tmp_path / "b" / "run", (x, y), method="natural", threat=threat)
    runs = [tmp_path / "a" / "run", tmp_path / "b" / "run"]
    with pytest.raises(toughen.ToughenError, match="own module"):
        toughen.report(runs, tmp_path / "report.html", data=(x, y), **QUICK)
    text = words(toughen.report(runs, tmp_path / "report.html", data=(x, y), model=constant, **QUICK))
    assert "The model “b/run” gets 100.0%" in text
    assert re.search(r"b/run 0.0% robust .* a/run 50.0% robust", text)
    assert re.search(r"“b/run” ranks first.* a/run Does not work .* The model is constant", text)
    assert "No other model" not in text


def test_the_classes_of_any_result_are_plotted():
    x, y = blobs()
    result = toughen.evaluate(tiny_net().eval(), (x, y), **QUICK)
    clean = toughen.plot(result).axes[1].lines[0]
    expected = [100 * float(result.clean[y == label].double().mean()) for label in range(3)]
    assert list(clean.get_xdata()[:3]) == pytest.approx(expected)


def test_200_classes_stay_legible():
    x, y = blobs(400, 200)
    analysis = toughen.analyze(tiny_net(200).eval(), (x, y))
    distances = analysis.center_distance()
    named, every = toughen.plot(distances).axes
    worst = [str(label) for label in torch.tensor(distances.values).argsort(descending=True)[:12].tolist()]
    assert [label.get_text() for label in named.get_yticklabels()] == [*worst, "Mean"]
    assert list(every.lines[0].get_ydata()) == sorted(distances.values, reverse=True)
    assert len(analysis.embedding().classes) == 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"out": "model.safetensors"}, "not the name of an HTML file"),
        ({"threat": toughen.Threat("linf", 0.1), "norm": "l1"}, "give an eps together with l1"),
        ({"eps": 8}, "8/255"),
        ({"checkpoint": "final"}, "best"),
        ({"minutes": 0}, "leaves no time"),
        ({"runs": []}, "takes 1 to"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(reported, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(toughen.ToughenError, match=message):
        toughen.report(**{"runs": reported[0] / "plain"} | arguments)
    assert list(tmp_path.iterdir()) == []
