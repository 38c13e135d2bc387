"""Training on classes of very different sizes."""

import signal

import pytest
import torch
from helpers import blobs, quick_train, same_weights, tiny_net

from toughen.config import DataSummary, ModelSummary, make_request, resolve_config
from toughen.data import BatchLoader, ImageSet, ImageStatistics
from toughen.methods import Addon
from toughen.training.history import History
from toughen.training.trainer import Trainer
from toughen.utils.distributed import Ranks


def uneven(common=60, rare=4):
    x, y = blobs(2 * common, classes=2)
    kept = (y == 0) | (torch.arange(len(y)) < 2 * rare)
    return x[kept], y[kept]


def images_of(*sizes):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return ImageSet(torch.zeros(len(labels), 1, 2, 2, dtype=torch.uint8), labels)


def epoch(loader, sizes, ranks=None):
    batches = list(loader.epoch(sizes, torch.Generator().manual_seed(0), ranks=ranks))
    return torch.cat([batch.rows for batch in batches]), torch.cat([batch.labels for batch in batches])


def test_each_class_fills_the_same_share_and_its_images_take_turns():
    rows, labels = epoch(BatchLoader(images_of(90, 23, 7), torch.device("cpu"), balance=True), [40] * 3)
    assert labels.bincount().tolist() == [40, 40, 40]
    draws = [set(part.tolist()) for part in rows.bincount(minlength=120).split([90, 23, 7])]
    assert draws == [{0, 1}, {1, 2}, {5, 6}]


def test_a_stray_file_does_not_count_as_a_whole_class():
    _, labels = epoch(BatchLoader(images_of(1000, 1000, 1), torch.device("cpu"), balance=True), [2100])
    assert labels.bincount().tolist() == [1000, 1000, 100]


def test_extra_images_are_balanced_too_and_ranks_share_the_same_draws():
    loader = BatchLoader(images_of(36, 4), torch.device("cpu"), images_of(5, 95), 0.5, balance=True)
    rows, labels = epoch(loader, [20, 20])
    assert labels[rows < 40].bincount().tolist() == labels[rows >= 40].bincount().tolist() == [10, 10]
    shares = [epoch(loader, [20, 20], Ranks(rank=rank, count=2))[0] for rank in range(2)]
    assert sorted(torch.cat(shares).tolist()) == sorted(rows.tolist())


@pytest.mark.parametrize(
    ("sizes", "settings", "balance", "validation"),
    [
        ((5000,) * 10, {}, False, 0.02),
        ((6, 1), {}, False, 0),
        ((900, 60), {}, True, 0),
        ((9000, 600), {}, True, 0.1),
        ((9000, 600), {"balance": "false"}, False, 0.026),
        ((9000, 20), {}, True, 0),
        ((50, 50), {"balance": True}, True, 0),
    ],
)
def test_the_defaults_follow_the_class_sizes(sizes, settings, balance, validation):
    statistics = ImageStatistics((3, 32, 32), [0.5] * 3, [0.25] * 3, False, False)
    data = DataSummary(statistics, len(sizes), sum(sizes), class_sizes=sizes)
    config = resolve_config(make_request(None, [settings]), data, ModelSummary(has_batch_norm=True)).config
    assert (config.balance, config.validation) == (balance, validation)


def test_the_counts_are_printed_and_the_rare_class_is_learned(capsys):
    run = quick_train(tiny_net(2), uneven(), method="fast", epochs=8, progress=True)
    printed = "".join(capsys.readouterr())
    assert "2 classes, with their training images: 0 (60), 1 (4)." in printed
    assert "15 times the images of 1, so rare classes are drawn more often" in printed
    x, y = blobs(120, classes=2)
    assert (run.model(x).argmax(1) == y)[y == 1].float().mean() > 0.9


def test_the_best_epoch_has_the_best_balanced_accuracy():
    x, y = uneven(160, 20)
    run = quick_train(tiny_net(2), (x, y), method="natural", epochs=1, validation=0.25, lr=1e-9)
    line = run.history[0]
    assert line["validation_collapsed"]  # so one class has 100%, and the other 0%
    assert line["validation_balanced"] == 0.5 != line["validation_clean"]

    history = History()
    history.add_epoch({"epoch": 1, "validation_robust": 0.7, "validation_balanced": 0.7}, run.model)
    history.add_epoch({"epoch": 2, "validation_robust": 0.9, "validation_balanced": 0.6}, run.model)
    assert history.best_epoch == 1


def interrupt(monkeypatch, out, **settings):
    update = Trainer.update

    def interrupted(trainer, batch):
        update(trainer, batch)
        if trainer.schedule.updates_done == 6:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "update", interrupted)
        with pytest.raises(KeyboardInterrupt):
            quick_train(tiny_net(2), uneven(), out=out, **settings)


def test_a_balanced_run_resumes_exactly(monkeypatch, tmp_path):
    settings = {"method": "atta", "augment": {"crop": 1}}
    interrupt(monkeypatch, tmp_path, **settings)
    resumed = quick_train(tiny_net(2), uneven(), out=tmp_path, **settings)
    assert resumed.config.balance
    assert same_weights(resumed.model, quick_train(tiny_net(2), uneven(), **settings).model)


def test_a_run_that_was_stored_without_the_setting_keeps_its_sampling(monkeypatch, tmp_path):
    interrupt(monkeypatch, tmp_path, method="fast", balance=False)
    config = tmp_path / "config.toml"
    config.write_text(config.read_text().replace("balance = false\n", ""))
    (tmp_path / "identity.json").unlink()
    plain = quick_train(tiny_net(2), uneven(), method="fast", balance=False)
    assert same_weights(quick_train(tiny_net(2), uneven(), recipe=config).model, plain.model)
    assert same_weights(quick_train(tiny_net(2), uneven(), method="fast", out=tmp_path).model, plain.model)


def test_atta_keeps_the_first_perturbation_of_an_image_that_comes_twice():
    class Check(Addon):
        repeats = 0

        def after_update(self, step):
            index = step.batch.index.tolist()
            Check.repeats += len(index) - len(set(index))
            firsts = [index.index(row) for row in index]
            Check.expected = step.batch.index, (step.adversarial_images - step.batch.clean).half()[firsts]

    update = Trainer.update

    def checked(trainer, batch):
        update(trainer, batch)
        index, expected = Check.expected
        assert torch.equal(trainer.method.adversary.canvases[index], expected)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "update", checked)
        quick_train(tiny_net(2), uneven(), method=["atta", Check], epochs=1)
    assert Check.repeats > 0


@pytest.mark.parametrize(("balance", "advice"), [(False, "--set balance=true"), (True, "lower the learning rate")])
def test_the_advice_after_a_collapse_fits_its_cause(balance, advice):
    class Constant(Addon):
        def after_update(self, step):
            self.context.model[-1].weight.data.zero_()

    run = quick_train(tiny_net(2), uneven(), method=["natural", Constant], epochs=26, balance=balance)
    assert advice in run.warnings[0]
    assert ("learning rate" in run.warnings[0]) == balance
