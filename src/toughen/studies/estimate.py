"""Roughly how long a study's jobs take: a few real updates give the time of a pass, and the passes are counted."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from toughen import api
from toughen.attacks import parse_attacks
from toughen.config.schema import Config
from toughen.data import open_source
from toughen.methods import Method, PartRegistry
from toughen.reports.measuring import Question
from toughen.runs import RunFolder
from toughen.studies.run_spec import Cell
from toughen.studies.workers import Job

_PROBE = {"method": "pgd", "pgd.steps": 5, "epochs": 3, "validation": 0, "engine.compile": False}
_SMALL_BATCH, _TELLING_SECONDS = 16, 0.3  # a shorter probe times little but Python
_SURVIVING = 0.5  # the share of the images that an attack works on to its end
_PASSES = {"cascade": 150, "autoattack": 4500, "fgsm": 2}  # for each of those
_ANALYSES = {"ccd": 1, "ccd-adversarial": 21, "tsne": 22, "cross-over": 20, "bound": 15, "gallery": 2, "radius": 50}
_SHAPING = ("data", "model", "image_size", "pretrained", "weights")


class _Speed(NamedTuple):
    pass_seconds: float  # forward and back, for one image
    images: int
    test_images: int


def _question_passes(question: Question, images: int) -> float:
    if question.kind in _ANALYSES:
        return _ANALYSES[question.kind] * (images if question.kind.startswith("ccd") else min(images, 1000))
    passes = 1.0
    for attack in parse_attacks(question.attacks) if question.attacks else ():
        counts = (getattr(attack.options, key, None) or 1 for key in ("steps", "rounds", "restarts", "targets"))
        passes += _SURVIVING * _PASSES.get(attack.name, int(torch.tensor(list(counts)).prod()))
    return passes * images


def _training_passes(config: Config, catalog: PartRegistry) -> float:
    """For one image in one epoch. The radius does not change them."""
    return Method.build(config.method, config.parts, api.Threat(config.norm, 0), catalog).forward_passes / 2


@dataclass
class Estimator:
    device: torch.device
    _speeds: dict[str, _Speed] = field(default_factory=dict)

    def seconds(self, cell: Cell, job: Job) -> float:
        speed, config, folder = self._speed(cell), cell.config, RunFolder(job.run)
        passes = sum(_question_passes(it, min(how.limit or 10**9, speed.test_images)) for how, it in job.questions)
        if not job.trains or (folder.is_run() and folder.facts().finished):
            return passes * speed.pass_seconds
        if config.minutes:
            return 60 * config.minutes + passes * speed.pass_seconds
        images = (config.epochs or 0) * min(config.limit or 10**9, speed.images)
        return (passes + images * _training_passes(config, cell.catalog)) * speed.pass_seconds

    def _speed(self, cell: Cell) -> _Speed:
        shaping = {key: cell.settings[key] for key in _SHAPING if key in cell.settings}
        if repr(shaping) not in self._speeds:
            splits = {name: len(listing.labels) for name, listing in open_source(cell.data, True).splits.items()}
            for batch in [_SMALL_BATCH] * (self.device.type == "cpu") + [cell.config.batch_size]:
                images = min(2 * batch, splits["train"])
                run = self._probe(shaping | {"batch_size": batch, "limit": images})
                # The first epoch also sets up, and the last one also runs the guards.
                if (seconds := min(line["seconds"] for line in run.history)) > _TELLING_SECONDS:
                    break
            seconds /= images * _training_passes(run.config, cell.catalog)
            self._speeds[repr(shaping)] = _Speed(seconds, splits["train"], splits.get("test", splits["train"] // 5))
        return self._speeds[repr(shaping)]

    def _probe(self, settings: Mapping[str, Any]) -> api.Run:
        logging.disable(logging.WARNING)  # so short a run may well be told that it has collapsed
        try:
            return api.train(settings={**settings, **_PROBE}, device=self.device, progress=False)
        finally:
            logging.disable(logging.NOTSET)


def estimate(jobs: Sequence[Job], cells: Mapping[str, Cell], devices: Sequence[torch.device]) -> float:
    """Seconds. Workers that share a device are taken to share its speed, unless their runs go by the clock."""
    estimator = Estimator(devices[0])
    timed = all("minutes" in job.settings for job in jobs)
    seconds = [estimator.seconds(cells[job.run.name], job) for job in jobs]
    return max(sum(seconds) / len(devices if timed else set(devices)), max(seconds, default=0))


def in_words(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"
