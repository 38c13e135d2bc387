"""What Windows does differently, acted out on any system."""

import errno
import io
import multiprocessing
import os
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import quick_train, read_split, same_weights, tiny_net, write_folder, write_images

import toughen
from toughen.cli import app
from toughen.data.store import file_key
from toughen.studies.workers import _leave_with_the_study
from toughen.training.checkpointer import Checkpointer
from toughen.utils import atomic_io, distributed


@pytest.fixture
def hold_open(monkeypatch):
    """Return a function that has Windows refuse to rename, remove or cut each file for which `is_open` holds."""
    monkeypatch.setattr(atomic_io, "time", SimpleNamespace(sleep=lambda seconds: None))

    def refusing(change, is_open):
        def refused(*arguments, **options):
            paths = [Path(argument) for argument in arguments if isinstance(argument, str | Path)]
            if any(path.exists() and is_open(path) for path in paths):
                other = str(paths[1]) if len(paths) > 1 else None
                raise PermissionError(errno.EACCES, "Access is denied", str(paths[0]), None, other)
            return change(*arguments, **options)

        return refused

    def hold(is_open):
        for name in ("replace", "unlink", "truncate"):
            monkeypatch.setattr(os, name, refusing(getattr(os, name), is_open))

    return hold


def test_a_run_is_stored_while_a_virus_scanner_reads_each_file(hold_open, tmp_path, notices, monkeypatch):
    tries = Counter()

    def is_being_scanned(path):
        tries[path] += 1
        return path.parent == tmp_path and path.name != ".lock" and tries[path] % 2 == 1

    hold_open(is_being_scanned)
    monkeypatch.setattr(Checkpointer, "is_due", lambda *_: True)
    run = quick_train(out=tmp_path)
    assert not notices()
    assert same_weights(toughen.load(tmp_path, tiny_net()), run.model)
    assert not [*tmp_path.glob("resume*"), *tmp_path.glob("*.partial")]


def test_a_file_that_stays_open_is_named_and_kept(hold_open, tmp_path):
    file = tmp_path / "metrics.jsonl"
    file.write_text("old")
    hold_open(lambda path: path == file)
    with pytest.raises(toughen.ToughenError, match=r"metrics\.jsonl .*close any program that has it open"):
        atomic_io.write_text(file, "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_the_cache_follows_changes_while_its_pixels_are_mapped(hold_open, tmp_path, monkeypatch):
    monkeypatch.setenv("TOUGHEN_CACHE", str(tmp_path / "cache"))
    old = write_images(tmp_path / "data", ["a", "b"], 3)
    mapped = read_split(tmp_path / "data", "train")
    (pixels,) = (tmp_path / "cache").rglob("pixels")
    with pixels.open("ab") as file:
        file.write(b"what an interruption left")
    new = write_images(tmp_path / "data", ["a", "b"], 3)
    hold_open(lambda path: path == pixels)
    assert torch.equal(read_split(tmp_path / "data", "train").images, new)
    assert torch.equal(mapped.images, old)


def test_a_replaced_file_is_noticed_though_a_path_tells_its_creation_time(tmp_path):
    file = tmp_path / "image.png"
    file.write_bytes(b"old")
    created = file.stat()

    def key(changed_at):
        opened = SimpleNamespace(st_size=3, st_mtime_ns=created.st_mtime_ns, st_ctime_ns=changed_at)
        with (
            mock.patch.object(sys, "platform", "win32"),
            mock.patch.object(os, "stat", return_value=created),
            mock.patch.object(os, "fstat", return_value=opened),
        ):
            return file_key(file)

    assert key(changed_at=1) == key(changed_at=1) != key(changed_at=2)


def test_predict_prints_names_that_the_code_page_lacks(tmp_path, monkeypatch):
    write_folder(tmp_path / "data", names=("猫", "犬", "狐"))
    quick_train("wrn-10-1", tmp_path / "data", method="natural", epochs=1, out=tmp_path / "run")
    write_images(tmp_path, ["new"], 1)
    shutil.move(tmp_path / "new/000.png", tmp_path / "new/猫.png")
    redirected = io.TextIOWrapper(io.BytesIO(), "cp1252", "surrogateescape", write_through=True)
    monkeypatch.setattr(sys, "stdout", redirected)
    app(["predict", str(tmp_path / "run"), str(tmp_path / "new")], standalone_mode=False)
    path, name, _ = redirected.buffer.getvalue().split(b"\t")
    assert path.endswith(rb"\u732b.png")
    assert name.decode("unicode_escape") in ("猫", "犬", "狐")


def test_a_worker_leaves_through_its_signal_handler(monkeypatch):
    monkeypatch.setattr(os, "kill", lambda *_: pytest.fail("Windows would end the process on the spot"))
    workers_end, studys_end = multiprocessing.Pipe(duplex=False)
    studys_end.close()
    received = []
    before = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        _leave_with_the_study(workers_end)
    finally:
        signal.signal(signal.SIGTERM, before)
        workers_end.close()
    assert received == [signal.SIGTERM]


@pytest.mark.parametrize(("has_nccl", "backend"), [(False, "gloo"), (True, "cpu:gloo,cuda:nccl")])
def test_gpus_use_gloo_without_nccl(has_nccl, backend, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    assert distributed.backend_for(torch.device("cuda")) == backend
