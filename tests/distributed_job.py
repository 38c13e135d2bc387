"""What `training/test_distributed.py` runs under torchrun, and again in one process."""

import os
import sys
from pathlib import Path

import torch
from helpers import THREAT, blobs, quick_train, tiny_net
from torch import nn

import toughen
from toughen.methods import PARTS
from toughen.training.trainer import Trainer

# Attacks without chance, and parts that take no statistics over the batch.
DETERMINISTIC = ["natural", "pgd+trades+awp", "fat+mart+faat", "pgd+ikl+afd", "dat+alp", "pgd+lbgat+ccg"]
NO_CHANCE = {
    "pgd.start": "clean",
    "fat.start": "clean",
    "fat.noise": 0,
    "dat.start": "clean",
    "ccg.augment": "none",
}
NO_CHANCE |= {"pgd.climb": "ce"}


def smooth_net():
    return nn.Sequential(*(layer for layer in tiny_net() if not isinstance(layer, nn.BatchNorm2d))).double()


def deterministic(method):
    settings = {key: value for key, value in NO_CHANCE.items() if key.split(".")[0] in method.split("+")}
    extra = (blobs(20)[0].flip(2), blobs(20)[1])
    return quick_train(smooth_net(), blobs(45), method=method, batch_size=15, extra=extra, settings=settings)


def evaluation():
    model = quick_train(epochs=6, distributed=False).model
    return toughen.evaluate(
        model, blobs(45), attacks="fgsm", threat=THREAT.scaled(2.4), progress=False, distributed=True
    )


def whole_state(method):
    """The live model and all that the parts hold in common, after the last update."""
    states = []
    update = Trainer.update

    def watched(trainer, batch):
        update(trainer, batch)
        parts = {part.name: part.state_dict() for part in trainer.method.parts if not part.per_rank}
        states.append({"model": trainer.model.state_dict(), **parts})

    Trainer.update = watched
    model = tiny_net(dropout=0.2)
    model[0].weight.data.add_(int(os.environ["RANK"]))  # as in a script that sets no seed
    quick_train(model, blobs(60), method=method, validation=0.2, average=0.5, augment={"crop": 1})
    Trainer.update = update
    return states[-1]


if __name__ == "__main__":
    found = {"parts": {name: whole_state(name) for name in PARTS}}
    found["deterministic"] = {method: deterministic(method) for method in DETERMINISTIC}
    found["deterministic"] = {
        key: (run.model.state_dict(), run.history) for key, run in found["deterministic"].items()
    }
    found["evaluation"] = evaluation().to_dict()
    try:
        quick_train(lr=0.1 + int(os.environ["RANK"]))
    except toughen.ToughenError as error:
        found["refusal"] = str(error)
    torch.save(found, Path(sys.argv[1]) / f"{os.environ['RANK']}.pt")
