"""Store a finished and an unfinished run in the present format. Run it once for each new format."""

import signal
import sys
from contextlib import suppress
from pathlib import Path

import torch

import toughen
from toughen.runs import FORMAT
from toughen.training.trainer import Trainer

IMAGES = (torch.arange(24 * 64).view(24, 1, 8, 8) * 37 % 251).to(torch.uint8)
DATA = (IMAGES, torch.arange(24) % 3)
SETTINGS = {"model": "compact-1-2", "method": "atta+ikl+faat", "faat.width": 4, "eps": 0.1, "epochs": 3}
SETTINGS |= {"batch_size": 8, "average": 0.5, "engine.precision": "float32", "device": "cpu"}


def train(out):
    return toughen.train(data=DATA, settings=SETTINGS, out=out, progress=False)


if __name__ == "__main__":
    folder = Path(__file__).parent / f"format-{FORMAT}"
    update = Trainer.update
    if folder.exists():
        sys.exit(f"{folder} exists, and a released format's runs must stay as they are.")
    train(folder / "finished")

    def interrupted(trainer, batch):
        update(trainer, batch)
        if trainer.schedule.updates_done == 4:
            signal.raise_signal(signal.SIGINT)

    Trainer.update = interrupted
    with suppress(KeyboardInterrupt):
        train(folder / "unfinished")
    for spare in [*folder.glob("*/.lock"), *folder.glob("*/resume-earlier.pt")]:
        spare.unlink()
