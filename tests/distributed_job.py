"""What `training/test_distributed.py` runs under torchrun, and in part again in one process.

In torchrun's first attempt, a rank goes silent during a run. The second resumes that run and does the rest.
"""

import ctypes
import io
import os
import signal
import sys
import time
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import torch
from helpers import THREAT, blobs, quick_train, tiny_net
from torch import distributed, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import toughen
from toughen.cli import app
from toughen.methods import PARTS, Addon
from toughen.training.checkpointer import Checkpointer
from toughen.training.trainer import Trainer
from toughen.utils.distributed import joining

RANK = int(os.environ.get("RANK", 0))
SILENCE_SECONDS = 2
FREEZING_UPDATE = 7

# Attacks without chance, and parts that take no statistics over the batch.
DETERMINISTIC = ["natural", "pgd+trades+awp", "fat+mart+faat", "pgd+ikl+afd", "dat+alp", "pgd+lbgat+ccg"]
NO_CHANCE = {
    "pgd.start": "clean",
    "pgd.climb": "ce",
    "fat.start": "clean",
    "fat.noise": 0,
    "dat.start": "clean",
    "ccg.augment": "none",
}


def smooth_net():
    return nn.Sequential(*(layer for layer in tiny_net() if not isinstance(layer, nn.BatchNorm2d))).double()


def deterministic(method, model=None):
    """Batches of 15, so that two ranks have uneven shares."""
    settings = {key: value for key, value in NO_CHANCE.items() if key.split(".")[0] in method.split("+")}
    extra = (blobs(20)[0].flip(2), blobs(20)[1])
    run = quick_train(
        model or smooth_net(), blobs(45), method=method, batch_size=15, extra=extra, settings=settings
    )
    return run.model.state_dict(), run.history


def evaluation(model=None):
    model = model or quick_train(epochs=6, distributed=False).model
    result = toughen.evaluate(
        model, blobs(45), attacks="fgsm", threat=THREAT.scaled(2.4), progress=False, distributed=True
    )
    return result.to_dict()


def slow_evaluation():
    """One rank's share takes longer than a rank may be silent."""
    model = quick_train(epochs=6, distributed=False).model
    blocks_of = toughen.evaluation.evaluator.blocks_of

    def late_blocks(*arguments):
        time.sleep(1.5 * SILENCE_SECONDS * RANK)
        return blocks_of(*arguments)

    with mock.patch("toughen.evaluation.evaluator.blocks_of", late_blocks):
        return evaluation(model)


def after_each_update(watch):
    update = Trainer.update

    def watched(trainer, batch):
        update(trainer, batch)
        watch(trainer)

    return mock.patch.object(Trainer, "update", watched)


def whole_state(method, model=None, data=None):
    """The live model and all that the parts hold in common, after the last update."""
    states = []

    def note(trainer):
        parts = {part.name: part.state_dict() for part in trainer.method.parts if not part.per_rank}
        states.append({"model": trainer.model.state_dict(), **parts})

    model = model or tiny_net(dropout=0.2)
    model[0].weight.data.add_(RANK)  # as in a script that sets no seed
    with after_each_update(note):
        quick_train(model, data or blobs(40), method=method, validation=0.2, average=0.5, augment={"crop": 1})
    return states[-1]


def stateful_run(out):
    settings = {"free.replays": 2, "checkpoint.seconds": 0}
    run = quick_train(tiny_net(dropout=0.2), method="free+ikl+faat", epochs=3, settings=settings, out=out)
    return run.model.state_dict(), [line | {"seconds": 0} for line in run.history]


def freeze_in_a_run(out):
    """A process that holds the GIL answers nothing and closes no connection, like a machine without its link."""

    def freeze(trainer):
        if RANK == 1 and trainer.schedule.updates_done == FREEZING_UPDATE:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # or torchrun waits 30 s before it kills
            ctypes.PyDLL(None).sleep(600)

    with after_each_update(freeze), mock.patch.object(Checkpointer, "is_due", return_value=True):
        stateful_run(out)


def resumed_run(out):
    updates = []
    with after_each_update(lambda trainer: updates.append(trainer.schedule.updates_done)):
        return stateful_run(out), updates[0]


def run_after_ctrl_c_on_one_rank(out):
    def press(trainer):
        if RANK == 1 and trainer.schedule.updates_done == 4:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    with after_each_update(press), suppress(KeyboardInterrupt):
        stateful_run(out)
    return resumed_run(out)


class SometimesSkipped(nn.Linear):
    def forward(self, x):
        return x if self.training and torch.rand(()) < 0.5 else x + super().forward(x)


def gradients_of_unused_weights():
    """Rank 0 has a quarter of the batch. Both use the first weight, only rank 1 the second, none the third."""
    weights = [nn.Parameter(torch.ones(())) for _ in range(3)]
    with joining(torch.device("cpu")) as ranks:
        ranks.share = [0.25, 0.75][RANK]
        optimizer = torch.optim.SGD(weights)
        ranks.backward(optimizer, lambda: 4 * weights[0] if RANK == 0 else 8 * weights[0] + 16 * weights[1])
    return [weight.grad for weight in weights]


class Sharpness(Addon):
    """A user's part that probes with `backward`, and clears the gradients again."""

    def around_update(self, batch, objective_loss):
        objective_loss().backward()
        self.context.model.zero_grad()
        return super().around_update(batch, objective_loss)


class Evaluating(Addon):
    """A user's part that joins the ranks again, inside the training."""

    def end_epoch(self, end):
        evaluation(tiny_net())


def out_of_memory(method):
    """Rank 1 runs out of memory late in a backward pass, when a bucket of gradients has been sent."""
    torch.manual_seed(0)
    layers = [nn.Linear(192, 700), nn.Tanh(), nn.Linear(700, 3)]  # the first has more than a bucket's 1 MiB
    model = nn.Sequential(nn.Flatten(), *layers).double()
    has_failed = False

    def hook_first_layer(trainer):
        def fail(gradient):
            nonlocal has_failed
            if not has_failed and trainer.ranks._losses[trainer.updater.optimizer]._buckets.sent:
                has_failed = True
                raise torch.OutOfMemoryError

        if RANK == 1 and trainer.schedule.updates_done == 1:
            trainer.model[1].weight.register_hook(fail)

    with after_each_update(hook_first_layer):
        weights, _ = deterministic(method, model)
    return weights, has_failed


def pickled_collectives(batches, out):
    """Their number in an epoch of that many batches, with every periodic check and a checkpoint after each."""
    with ExitStack() as stack:
        names = ["all_gather_object", "broadcast_object_list"]
        spies = [
            stack.enter_context(mock.patch.object(distributed, n, wraps=getattr(distributed, n))) for n in names
        ]
        stack.enter_context(mock.patch("toughen.training.collapse.CHECK_INTERVAL", 2))
        stack.enter_context(mock.patch("toughen.training.trainer._UPDATES_BETWEEN_NAN_CHECKS", 2))
        stack.enter_context(mock.patch.object(Checkpointer, "is_due", return_value=True))
        quick_train(method="atta+ikl+faat+awp", epochs=1, batch_size=48 // batches, out=out)
    return sum(spy.call_count for spy in spies)


class Reentrant(nn.Linear):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True) if self.training else super().forward(x)


class NanOnOneRank(Addon):
    def prepare(self, step):
        step.batch.log("odd_figure", float("nan") if RANK else cross_entropy(step.adversarial.logits, step.batch.y))


def refusal(**settings):
    try:
        quick_train(**settings)
    except toughen.ToughenError as error:
        return str(error)
    return None


class ActsOnLastRank(toughen.Callback):
    every_rank = True

    def __init__(self, act):
        self.act = act

    def on_update(self, training, metrics):
        if (training.rank, training.updates) == (1, 2):
            self.act(training)


class Evaluates(toughen.Callback):
    def __init__(self):
        self.images = []

    def on_epoch(self, training, metrics):
        self.images.append(toughen.evaluate(training.model, blobs(9), attacks="fgsm", progress=False).n)


def with_callbacks(out):
    """A callback of one rank fails, and in another run it asks to stop."""
    error = None
    try:
        quick_train(out=out, callbacks=ActsOnLastRank(lambda training: 1 / 0))
    except (ZeroDivisionError, toughen.ToughenError) as raised:
        error = str(raised)
    evaluates = Evaluates()
    weights = [run.model.state_dict() for run in (quick_train(out=out, callbacks=evaluates), quick_train())]
    stopped = quick_train(callbacks=ActsOnLastRank(lambda training: training.stop()))
    return error, evaluates.images, weights, stopped.history[-1]["stopped_at"]


def printed_by_commands(out):
    train = [
        "train",
        "--data=digits",
        "--model=wrn-10-1",
        "--method=fast",
        "--limit=64",
        "--epochs=1",
        f"--out={out}",
    ]
    app(train, standalone_mode=False)
    with redirect_stdout(io.StringIO()) as printed:
        app(["evaluate", str(out), "--attacks=fgsm", "--limit=51", "--json"], standalone_mode=False)
    return printed.getvalue()


def first_attempt(folder):
    found = {"unbroken": stateful_run(folder / "unbroken"), "evaluation": evaluation()}
    os.environ["TOUGHEN_RANK_TIMEOUT"] = str(SILENCE_SECONDS)
    found["slow evaluation"] = slow_evaluation()
    torch.save(found, folder / f"first-{RANK}.pt")
    freeze_in_a_run(folder / "broken")


def second_attempt(folder):
    found = {
        "resumed": resumed_run(folder / "broken"),
        "interrupted": run_after_ctrl_c_on_one_rank(folder / "interrupted"),
        "parts": {name: whole_state(name) for name in PARTS},
        "deterministic": {method: deterministic(method) for method in DETERMINISTIC},
        "stochastic depth": whole_state("fast+awp", tiny_net().insert(8, SometimesSkipped(8, 8))),
        "uneven classes": whole_state("atta", data=(blobs(40)[0], (torch.arange(40) < 5).long())),
        "own probe": whole_state(["fast", Sharpness]),
        "own evaluation": whole_state(["fast", Evaluating]),
        "unused": gradients_of_unused_weights(),
        "out of memory": {method: out_of_memory(method) for method in ["pgd", "fat+faat"]},
        "pickled": [pickled_collectives(batches, folder / f"pickled-{batches}") for batches in (2, 6)],
        "callbacks": with_callbacks(folder / "callbacks"),
        "different": refusal(lr=0.1 + RANK),
        "nan": refusal(method=["fast", NanOnOneRank]),
        "printed": printed_by_commands(folder / "command"),
        "reentrant": refusal(model=tiny_net().insert(8, Reentrant(8, 8)), method="natural"),
    }
    torch.save(found, folder / f"second-{RANK}.pt")


if __name__ == "__main__":
    attempts = [first_attempt, second_attempt]
    attempts[int(os.environ["TORCHELASTIC_RESTART_COUNT"])](Path(sys.argv[1]))
