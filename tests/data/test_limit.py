"""A limit takes the first images, unless that would misrepresent the classes."""

import numpy as np
import pytest
import torch
from helpers import write_images

from toughen.data import HoldOutSettings, Sizing, SplitRecord, open_source, open_test, open_training, select_limited


def shuffled(counts, seed=0):
    labels = np.repeat(np.arange(len(counts)), counts)
    return np.random.default_rng(seed).permutation(labels).tolist()


SORTED = [0] * 50 + [1] * 50 + [2] * 50
UNFAIR_ORDERS = {
    "sorted": SORTED,
    "one row moved": [*SORTED[1:], 0],
    "one row appended": [*SORTED, 0],
    "two sorted shards": SORTED + SORTED,
    "every tenth row out of place": [(label + (row % 10 == 0)) % 3 for row, label in enumerate(SORTED)],
    "a class in the second half": shuffled([100, 100]) + shuffled([90, 90, 20]),
    "a class of one appended image": [*shuffled([75, 75]), 2],
    "wrong proportions": [1, 2] + [0] * 28 + shuffled([72, 99, 99]),
}


def write_npz(folder, labels):
    images = np.random.default_rng(0).integers(256, size=(len(labels), 1, 4, 4), dtype=np.uint8)
    np.savez(folder / "set.npz", x=images, y=np.array(labels))
    return open_source(folder / "set.npz")


@pytest.mark.parametrize("order", UNFAIR_ORDERS)
def test_unfair_first_rows_give_way_to_a_sample_by_class(order):
    labels = torch.tensor(UNFAIR_ORDERS[order])
    rows = select_limited(labels, 30)
    counts = labels[rows].bincount(minlength=3)
    assert rows.tolist() == sorted(set(rows.tolist()))
    assert len(rows) == 30
    assert counts.min() >= 1
    assert (counts - 30 * labels.bincount() / len(labels)).abs().max() <= 1.5


@pytest.mark.parametrize("order", UNFAIR_ORDERS)
def test_training_and_testing_keep_every_class(tmp_path, order):
    source = write_npz(tmp_path, UNFAIR_ORDERS[order])
    train = open_training(source, Sizing(), HoldOutSettings(), limit=30).train
    test = open_test(source, Sizing(), 30, SplitRecord(), is_own_source=False).images
    assert train.labels.unique().tolist() == [0, 1, 2]
    assert test.labels.unique().tolist() == [0, 1, 2]


@pytest.mark.parametrize("counts", [[1000] * 10, [100] * 100, [50] * 1000, [9000, 900, 100]], ids=len)
def test_a_shuffled_split_gives_its_first_rows(counts):
    for seed in range(3):
        labels = torch.tensor(shuffled(counts, seed))
        for limit in (50, 256, 1000):
            assert select_limited(labels, limit).tolist() == list(range(limit))


@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_benchmarks_give_their_first_rows(real_data, name):
    for split in open_source(real_data / name).splits.values():
        for limit in (50, 64, 100, 128, 256, 500, 1000, 5000):
            assert select_limited(split.labels, limit).tolist() == list(range(limit))


# As recorded by the release that wrote split version 1.
VERSION_1_FINGERPRINTS = {
    "sorted": "1cc0c231ac978253",
    "one row moved": "de58c9cab73775ad",
    "one row appended": "f58ab65a62adec14",
    "two sorted shards": "f58ab65a62adec14",
    "every tenth row out of place": "b91fd7203edfda38",
    "a class in the second half": "2260b4d0db7a5dbb",
    "a class of one appended image": "504fe1b6c1f91fbd",
    "wrong proportions": "34e022482739a6f4",
}


@pytest.mark.parametrize("order", VERSION_1_FINGERPRINTS)
def test_split_version_1_still_selects_the_same_images(tmp_path, order):
    source = write_npz(tmp_path, UNFAIR_ORDERS[order])
    splits = open_training(source, Sizing(), HoldOutSettings(), limit=60, split_version=1)
    assert splits.fingerprint()[:16] == VERSION_1_FINGERPRINTS[order]


def test_a_sorted_csv_with_one_row_moved_tests_every_class(tmp_path):
    names = ["cat", "dog", "fox"]
    write_images(tmp_path, names, 20)
    first, *others = (f"{name}/{number:03}.png,{name}" for name in names for number in range(20))
    (tmp_path / "list.csv").write_text("\n".join([*others, first]))
    splits = open_training(open_source(tmp_path / "list.csv"), Sizing(), HoldOutSettings(), limit=12)
    assert splits.train.labels.bincount().tolist() == [4, 4, 4]
    assert splits.test.labels.bincount().tolist() == [1, 1, 1]
