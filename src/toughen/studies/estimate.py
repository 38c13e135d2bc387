"""Roughly how long a study takes: the passes that are left, times the measured time of one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from toughen.config import DataSummary, ModelSummary, choose_model, resolve_config
from toughen.data import DataSource, open_source, open_training
from toughen.evaluation import build_engine
from toughen.methods import Method
from toughen.models import BuiltInNetwork, ModelInfo, Normalize, load_model, parse_model
from toughen.reports import TIMED_IMAGES, TestProtocol, Workload, time_a_gradient
from toughen.studies.run_spec import RunSpec
from toughen.studies.workers import Task, open_run
from toughen.training import training_sizing
from toughen.utils.modules import own_autograd
from toughen.utils.random import seeded

_PASSES_A_GRADIENT = 2  # one forward and one back


@dataclass(frozen=True)
class _Workload:
    """A model on a data set."""

    gradient_seconds: float  # of one image's pass forward and back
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


def _task_seconds(task: Task, workload: _Workload) -> float:
    seconds = 0.0
    for protocol, measurement in task.tests:
        images = min(protocol.limit or workload.test_images, workload.test_images)
        seconds += Workload(workload.gradient_seconds, images).seconds(measurement)
    if not task.needs_training or workload.data is None or workload.model is None:
        return seconds
    request = task.run.request
    if request.config.minutes:
        return seconds + 60 * request.config.minutes
    available = workload.data.training_images
    images = min(request.config.limit or available, available)
    config = resolve_config(request, workload.data, workload.model).config
    method = Method.build(config.method, config.parts, config.threat, request.registry)
    passes = (config.epochs or 0) * images * method.forward_passes
    return seconds + passes * workload.gradient_seconds / _PASSES_A_GRADIENT


def _measure_workload(run: RunSpec, device: torch.device) -> _Workload:
    """Build the run's model for a few of its images, and time their gradient."""
    config = run.config
    source = open_source(run.data, progress=True)
    with own_autograd(), seeded(device, config.seed, "model"):
        loaded = None
        if config.model:
            loaded = load_model(parse_model(config.model, prefer_run=False), mean=config.mean, std=config.std)
        sizing = training_sizing(config, loaded, loaded.info if loaded else ModelInfo())
        splits = open_training(source, sizing, config.holdout, limit=TIMED_IMAGES[device.type])
        data = replace(DataSummary.of(splits), training_images=len(source.splits["train"]))
        loaded = loaded or load_model(BuiltInNetwork(choose_model(run.request, data)))
        normalize = Normalize(data.statistics.mean, data.statistics.std)
        module = loaded.module_to_train(splits.train, normalize, pretrained=False)
        engine = build_engine(module, splits.train, device, {"compile": False})

        gradient_seconds = time_a_gradient(engine, splits.train)
    return _Workload(gradient_seconds, _count_test_images(source), data, ModelSummary.of(module, None))


def _measure_given_workload(task: Task, device: torch.device) -> _Workload:
    """Open a model that is not trained with a few of its test images, and time their gradient."""
    protocol = TestProtocol(limit=TIMED_IMAGES[device.type])
    evaluator = open_run(task.run, task.folder, protocol, str(device)).open()
    with own_autograd():
        gradient_seconds = time_a_gradient(evaluator.engine, evaluator.images)
    source = open_source(task.run.data)
    if task.run.peer is None and "test" not in source.splits:  # nothing is held out, so all images are tested
        return _Workload(gradient_seconds, len(source.splits["train"]))
    return _Workload(gradient_seconds, _count_test_images(source))


def _count_test_images(source: DataSource) -> int:
    return len(source.splits["test"]) if "test" in source.splits else len(source.splits["train"]) // 5
