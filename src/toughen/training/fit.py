"""Epoch after epoch: train, validate, keep the best weights, and store what resuming needs."""

import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from toughen.attacks import parse_attacks
from toughen.data import ImageSet
from toughen.engine import Engine, snapshot
from toughen.evaluation import Result, assess
from toughen.methods import EpochEnd
from toughen.progress import progress_bar, say
from toughen.runs import Facts, RunFolder, Weights
from toughen.training.guards import is_collapsed
from toughen.training.loop import Trainer

_VALIDATION_ATTACK = "pgd-10"
_SHOWN = {
    "loss": "loss {:.3f}",
    "train_accuracy": "train accuracy {:.1%}",
    "backward_passes": "{:.1f} backward passes",
    "validation_clean": "validation clean {:.1%}",
    "validation_robust": "robust {:.1%}",
    "seconds": "{:.1f} s",
}


@dataclass
class Record:
    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 0
    best_weights: Weights = field(default_factory=dict)


def _merit(line: dict[str, float]) -> float:
    # A constant model is as robust as its class is common, which can be more than any useful one is.
    if line.get("validation_collapsed"):
        return -1.0
    return line.get("validation_robust", line.get("validation_clean", 0.0))


def _assess(trainer: Trainer, engine: Engine, held_out: ImageSet, attacks: str) -> Result:
    chosen = parse_attacks(attacks) if attacks else []
    return assess(engine, held_out, chosen, trainer.config.threat, trainer.config.seed)


def _live_accuracy(trainer: Trainer, held_out: ImageSet, attacks: str) -> float:
    return _assess(trainer, trainer.engine, held_out, attacks).robust_accuracy


def _validate(trainer: Trainer, engine: Engine, held_out: ImageSet) -> dict[str, float]:
    attacks = _VALIDATION_ATTACK if trainer.method.adversary.attacks else ""
    result = _assess(trainer, engine, held_out, attacks)
    robust = {"validation_robust": result.robust_accuracy} if attacks else {}
    collapsed = {"validation_collapsed": True} if is_collapsed(result.predicted, held_out.labels.cpu()) else {}
    return {"validation_clean": result.clean_accuracy, **robust, **collapsed}


def fit(trainer: Trainer, held_out: ImageSet, folder: RunFolder | None, facts: Facts, progress: bool) -> Record:
    config, record = trainer.config, Record()
    if folder and (state := folder.state()):
        record = Record(**state.pop("record"))
        trainer.load_state_dict(state)
        say(f"Resuming after epoch {trainer.epochs_done}.", progress)
    kept = trainer.average.model if trainer.average else trainer.model
    engine = trainer.engine
    if trainer.average and len(held_out):
        engine = Engine(kept, held_out[: config.batch_size].pixels(), config.engine)
    stored_epoch = 0
    with progress_bar("Training", trainer.updates - trainer.updates_done, progress) as advance:
        for epoch in range(trainer.epochs_done + 1, config.epochs + 1):
            started = time.perf_counter()
            means = trainer.train_epoch(advance)
            line: dict[str, Any] = {"epoch": epoch, **means, "seconds": time.perf_counter() - started}
            if len(held_out):
                line |= _validate(trainer, engine, held_out)
            if trainer.guard.warning:
                line["warning"] = trainer.guard.warning
            record.history.append(line)
            weights = snapshot(kept)
            if _merit(line) >= max(map(_merit, record.history)):  # a tie goes to the later epoch
                record.best_epoch, record.best_weights = epoch, weights
            last = epoch == config.epochs or "warning" in line
            for part in () if last else trainer.method.parts:
                part.end_epoch(EpochEnd(epoch, means, partial(_live_accuracy, trainer, held_out)))
            if folder:
                # The state goes first: every other file can be written again from it.
                if not last:
                    folder.write_state(trainer.state_dict() | {"record": vars(record)})
                if stored_epoch != record.best_epoch:
                    folder.write_weights("best", record.best_weights)
                facts.best_epoch = stored_epoch = record.best_epoch
                folder.write_weights("last", weights)
                folder.write_metrics(record.history)
                folder.write_facts(facts)
            figures = ", ".join(form.format(line[name]) for name, form in _SHOWN.items() if name in line)
            say(f"Epoch {epoch}/{config.epochs}: {figures}", progress)
            if last:
                break
    return record
