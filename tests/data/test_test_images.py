"""A model is measured on images that it has not seen, or the result says otherwise."""

import pytest
import torch
from helpers import blobs, write_images
from torch.utils.data import TensorDataset

from toughen.data import HoldOutSettings, Sizing, SplitRecord, open_source, open_test, open_training

CLASSES = ["cat", "dog", "fox"]


def record_of(data, share=0.0):
    return open_training(open_source(data), Sizing(), HoldOutSettings(share=share)).record


def open_other(data, record, limit=None):
    return open_test(open_source(data), Sizing(), limit, record, is_own_source=False)


@pytest.mark.parametrize("pack", [lambda x, y: (x, y), TensorDataset], ids=["arrays", "dataset"])
def test_training_images_are_recognised_in_memory(pack):
    x, y = blobs(48)
    record = record_of((x[:30], y[:30]))

    mixed = open_other(pack(x, y), record)
    assert mixed.rows.tolist() == list(range(30, 48))
    assert torch.equal(mixed.images.images, x[30:])
    assert (mixed.left_out, mixed.all_seen, mixed.taken_whole) == (30, False, False)

    seen = open_other(pack(x[:30], y[:30]), record)
    assert (len(seen.images), seen.left_out, seen.all_seen) == (30, 0, True)


def test_the_limit_counts_unseen_images():
    x, y = blobs(48)
    record = record_of((x[:30], y[:30]))
    test = open_other((x, y), record, limit=6)
    assert test.rows.tolist() == list(range(30, 36))
    assert (test.left_out, test.all_seen) == (30, False)
    assert len(open_other((x, y), record, limit=40).images) == 18

    seen = open_other((x[:30], y[:30]), record, limit=6)
    assert (len(seen.images), seen.all_seen) == (6, True)


def test_unseen_images_in_class_order_are_sampled_by_class():
    x, y = blobs(90)
    y[60:] = y[60:].sort().values
    test = open_other((x, y), record_of((x[:60], y[:60])), limit=6)
    assert test.images.labels.bincount().tolist() == [2, 2, 2]


def test_little_more_is_decoded_than_the_limit_needs(tmp_path, monkeypatch):
    monkeypatch.setenv("TOUGHEN_CACHE", str(tmp_path / "cache"))
    x = write_images(tmp_path / "data", CLASSES, 100)
    y = torch.arange(300) // 100
    test = open_other(tmp_path / "data", record_of((x[::2], y[::2])), limit=30)
    assert len(test.images) == 30
    assert test.images.labels.bincount(minlength=3).min() >= 8
    assert (test.rows % 2 == 1).all()
    assert torch.equal(test.images.images, x[test.rows])
    (pixels,) = (tmp_path / "cache").rglob("pixels")
    assert pixels.stat().st_size <= 90 * x[0].numel()


def test_rows_locate_held_out_images(tmp_path):
    x = write_images(tmp_path, CLASSES, 10)
    test = open_test(open_source(tmp_path), Sizing(), 3, record_of(tmp_path, share=0.2), is_own_source=True)
    assert test.images.labels.tolist() == [0, 1, 2]
    assert torch.equal(test.images.images, x[test.rows])


@pytest.mark.parametrize(("folder", "taken_whole"), [("photos", True), ("seg_test", False), ("Validation", False)])
def test_files_without_splits_are_taken_whole_unless_named_as_held_out(tmp_path, folder, taken_whole):
    write_images(tmp_path / folder, CLASSES, 2)
    assert open_other(tmp_path / folder, SplitRecord()).taken_whole == taken_whole


def test_nothing_is_taken_whole_where_more_is_known(tmp_path):
    write_images(tmp_path / "photos/train", CLASSES, 2)
    write_images(tmp_path / "photos/test", CLASSES, 2)
    assert not open_other(tmp_path / "photos", SplitRecord()).taken_whole
    assert not open_other(tmp_path / "photos/train", record_of(blobs())).taken_whole
    assert not open_other(blobs(), SplitRecord()).taken_whole
