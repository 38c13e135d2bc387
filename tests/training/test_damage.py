"""Damaged weights, killed runs and full disks."""

import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import blobs, quick_train, same_weights, tiny_net
from safetensors.torch import save_file

import toughen
from toughen import ToughenError
from toughen.methods import Addon

STORED = Path(__file__).parents[1] / "stored" / "format-1"


def train(out, **settings):
    return quick_train(out=out, **{"epochs": 1, "method": "natural"} | settings)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"))


@contextmanager
def limited_files():
    """Yield a function that makes the system refuse to write files past a size."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)


def test_damaged_weights_are_refused(run, tmp_path):
    shutil.copytree(run.path, tmp_path / "run")
    toughen.export(run, tmp_path / "export.safetensors")
    for file in (tmp_path / "run/model.safetensors", tmp_path / "export.safetensors"):
        flip_a_bit(file)
        with pytest.raises(ToughenError, match="damaged"):
            toughen.evaluate(tiny_net(), blobs(), weights=file, progress=False)
    with pytest.raises(ToughenError, match="damaged"):
        toughen.load(tmp_path / "run", tiny_net())
    with pytest.raises(ToughenError, match="damaged"):
        train(tmp_path / "run")


def test_an_unfinished_run_is_not_exported_or_loaded_in_silence(tmp_path, notices):
    with pytest.raises(ToughenError, match="not finished"):
        toughen.export(STORED / "unfinished", tmp_path / "model.safetensors")
    toughen.load(STORED / "unfinished")
    assert "not finished" in notices()[0]


def test_a_full_disk_is_found_before_training(tmp_path):
    with limited_files() as limit:
        limit(4000)
        with pytest.raises(ToughenError, match="cannot hold the model"):
            train(tmp_path / "run")
    assert not (tmp_path / "run").exists()


def calling(action):
    class Calling(Addon):
        def after_update(self, step):
            action()

    return ["natural", Calling]


def test_a_caller_gets_the_model_that_no_disk_can_take(run, tmp_path):
    with limited_files() as limit:
        unstored = train(tmp_path, method=calling(lambda: limit(1000)))
    assert same_weights(unstored.model, run.model)
    assert [warning.code for warning in unstored.warnings] == ["run-not-stored"]
    assert unstored.path is None
    assert not list(tmp_path.glob("*.partial"))


def test_a_run_goes_elsewhere_if_its_folder_cannot_take_it(run, tmp_path):
    rescued = train(tmp_path, method=calling(lambda: (tmp_path / "model.safetensors").mkdir(exist_ok=True)))
    assert str(rescued.path) in rescued.warnings[0]
    assert same_weights(toughen.load(rescued.path, tiny_net()), run.model)


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt2", "images"])
def test_a_full_disk_leaves_no_file_cut_off(run, name, tmp_path):
    def write():
        if name == "images":
            toughen.evaluate(run, blobs(), attacks="fgsm", eps=0.3, save=tmp_path / name, progress=False)
        else:
            toughen.export(run, tmp_path / name)

    with limited_files() as limit:
        limit(100)
        with pytest.raises(ToughenError, match=r"Cannot write .* make room there"):
            write()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size > 0]


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt2", "model.onnx"])
def test_export_keeps_a_file_of_someone_elses(run, name, tmp_path):
    save_file(tiny_net().state_dict(), tmp_path / name)
    before = (tmp_path / name).read_bytes()
    with pytest.raises(ToughenError, match="not an export of toughen"):
        toughen.export(run, tmp_path / name)
    assert (tmp_path / name).read_bytes() == before


def test_what_a_kill_has_left_goes_with_the_next_command(run, tmp_path):
    toughen.export(run, tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors.partial").write_text("cut off")
    toughen.export(run, tmp_path / "model.safetensors")
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
