"""Roughly how long a study takes: the passes that are left, times the measured time of one."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from toughen.analysis import ANALYSES
from toughen.attacks import Attack, margin
from toughen.config import DataSummary, ModelSummary, choose_model, resolve_config
from toughen.data import DataSource, ImageSet, open_source, open_training
from toughen.engine import Engine
from toughen.evaluation import build_engine
from toughen.methods import Method
from toughen.models import BuiltInNetwork, ModelInfo, Normalize, load_model, parse_model
from toughen.reports import Measurement, TestProtocol
from toughen.studies.run_spec import RunSpec
from toughen.studies.workers import Task, open_run
from toughen.training import training_sizing
from toughen.utils.modules import own_autograd
from toughen.utils.random import seeded

_TIMED_IMAGES = {"cpu": 16, "cuda": 128, "mps": 128}
_TIMINGS = 3
_PASSES_A_GRADIENT = 2  # one forward and one back
# Attacks stop at each image that they break, so their cost depends on the model. These are guesses.
_ROBUST_SHARE = 0.5
_STEPS_OF_ENSEMBLES = {"cascade": 150, "autoattack": 4500}
_STEPS_OF_OWN_ATTACKS = 50


@dataclass(frozen=True)
class _Workload:
    """A model on a data set."""

    pass_seconds: float  # of one image's forward or backward pass
    test_images: int
    data: DataSummary | None = None  # these two are for training
    model: ModelSummary | None = None


def estimate_seconds(tasks: Sequence[Task], devices: Sequence[torch.device]) -> float:
    """Return the time for all tasks. Workers on one device share its speed, unless their runs go by the clock."""
    workloads: dict[object, _Workload] = {}
    seconds = []
    for task in tasks:
        config = task.run.config
        key = (config.data, config.model, config.image_size, task.run.is_given)
        if key not in workloads and task.run.is_given:
            workloads[key] = _measure_given_workload(task, devices[0])
        if key not in workloads:
            workloads[key] = _measure_workload(task.run, devices[0])
        seconds.append(_task_seconds(task, workloads[key]))
    all_go_by_clock = all(task.run.config.minutes for task in tasks)
    at_once = len(devices) if all_go_by_clock else len(set(devices))
    return max([sum(seconds) / at_once, *seconds])


def in_words(seconds: float) -> str:
    """Return a duration in the largest unit of which it has at least two."""
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"


def _task_seconds(task: Task, workload: _Workload) -> float:
    seconds = 0.0
    for protocol, measurement in task.tests:
        images = min(protocol.limit or workload.test_images, workload.test_images)
        seconds += _measurement_passes(measurement, images) * workload.pass_seconds
    if not task.needs_training or workload.data is None or workload.model is None:
        return seconds
    request = task.run.request
    if request.config.minutes:
        return seconds + 60 * request.config.minutes
    available = workload.data.training_images
    images = min(request.config.limit or available, available)
    config = resolve_config(request, workload.data, workload.model).config
    method = Method.build(config.method, config.parts, config.threat, request.registry)
    return seconds + (config.epochs or 0) * images * method.forward_passes * workload.pass_seconds


def _measurement_passes(measurement: Measurement, images: int) -> float:
    if measurement.kind in ANALYSES:
        return ANALYSES[measurement.kind].passes(images)
    steps = sum(_attack_steps(attack) * (attack.eot or 1) for attack in measurement.load_attacks())
    return images * (1 + _ROBUST_SHARE * steps * _PASSES_A_GRADIENT)


def _attack_steps(attack: Attack) -> int:
    """Return the gradient steps that an attack spends on an image that withstands it."""
    if attack.own is not None:
        return _STEPS_OF_OWN_ATTACKS
    ensemble = attack.name.partition(":")[0]
    if ensemble in _STEPS_OF_ENSEMBLES:
        return _STEPS_OF_ENSEMBLES[ensemble]
    options = attack.options.model_dump()
    return math.prod(options.get(repeats) or 1 for repeats in ("steps", "rounds", "restarts", "targets"))


def _measure_workload(run: RunSpec, device: torch.device) -> _Workload:
    """Build the run's model for a few of its images, and time their gradient."""
    config = run.config
    source = open_source(run.data, progress=True)
    with own_autograd(), seeded(device, config.seed, "model"):
        loaded = None
        if config.model:
            loaded = load_model(parse_model(config.model, prefer_run=False), mean=config.mean, std=config.std)
        sizing = training_sizing(config, loaded, loaded.info if loaded else ModelInfo())
        splits = open_training(source, sizing, config.holdout, limit=_TIMED_IMAGES[device.type])
        data = replace(DataSummary.of(splits), training_images=len(source.splits["train"]))
        loaded = loaded or load_model(BuiltInNetwork(choose_model(run.request, data)))
        normalize = Normalize(data.statistics.mean, data.statistics.std)
        module = loaded.module_to_train(splits.train, normalize, pretrained=False)
        engine = build_engine(module, splits.train, device, {"compile": False})

        pass_seconds = _time_a_pass(engine, splits.train)
    return _Workload(pass_seconds, _count_test_images(source), data, ModelSummary.of(module, None))


def _measure_given_workload(task: Task, device: torch.device) -> _Workload:
    """Open a model that is not trained with a few of its test images, and time their gradient."""
    protocol = TestProtocol(limit=_TIMED_IMAGES[device.type])
    evaluator = open_run(task.run, task.folder, protocol, str(device)).open()
    with own_autograd():
        pass_seconds = _time_a_pass(evaluator.engine, evaluator.images)
    source = open_source(task.run.data)
    if task.run.peer is None and "test" not in source.splits:  # nothing is held out, so all images are tested
        return _Workload(pass_seconds, len(source.splits["train"]))
    return _Workload(pass_seconds, _count_test_images(source))


def _count_test_images(source: DataSource) -> int:
    return len(source.splits["test"]) if "test" in source.splits else len(source.splits["train"]) // 5


def _time_a_pass(engine: Engine, images: ImageSet) -> float:
    images = images.to(engine.device)
    fastest = math.inf
    for _ in range(_TIMINGS):
        started = time.perf_counter()
        _, _, gradient = engine.gradient(images.pixels(), margin, images.labels)
        gradient.sum().item()  # waits for a GPU to finish
        fastest = min(fastest, time.perf_counter() - started)
    return fastest / len(images) / _PASSES_A_GRADIENT
