"""Train and measure runs: in this process for one device, or else in a long-lived process for each entry."""

import gc
import multiprocessing
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import torch

from toughen.evaluation import EvaluationOptions
from toughen.reports import Measured, MeasuredModel, MeasuredRun, Measurement, TestProtocol
from toughen.runs import MEASUREMENTS_FOLDER, RunFolder, read_kept, write_kept
from toughen.studies.run_spec import MODEL_SETTINGS, RunSpec
from toughen.training import train
from toughen.utils.errors import ToughenError, brief
from toughen.utils.process import take_over_process

type Tests = list[tuple[TestProtocol, Measurement]]
"""The measurements of one run, each with the test images and the checkpoint that it is made on."""

_SHARING_FILE = Path(MEASUREMENTS_FOLDER, "sharing.json")


@dataclass(frozen=True)
class Task:
    """What one run still lacks."""

    run: RunSpec
    folder: RunFolder
    needs_training: bool
    tests: Tests


@dataclass(frozen=True)
class Failure:
    """Why a task failed."""

    reason: str
    is_crash: bool = False  # it is no mistake that toughen can name, so the device's state cannot be trusted
    traceback: str = ""


def open_run(run: RunSpec, folder: RunFolder, protocol: TestProtocol, device: str | None = None) -> Measured:
    """Return a run for measuring, with the module and the engine's settings that it is trained with."""
    engine = run.config.engine.model_dump(exclude_unset=True)
    if not run.is_given:
        options = EvaluationOptions(device=device, model=run.own_model, engine=engine)
        return MeasuredRun(folder.path, protocol, options, run.data)
    of_model: Any = {key: getattr(run.config, key) for key in MODEL_SETTINGS if key != "model"}
    return MeasuredModel(
        folder.path,
        protocol,
        EvaluationOptions(device=device, engine=engine) | of_model,
        run.data,
        model=str(run.config.model),
        default_threat=run.config.threat if "eps" in run.request.chosen else None,
        peer=None if run.peer is None else folder.path.with_name(run.peer),
    )


def train_run(run: RunSpec, folder: RunFolder, device: torch.device, progress: bool) -> None:
    """Train or resume a run. A finished one is only checked against its settings and its data."""
    request = replace(run.request, chosen={**run.request.chosen, "device": str(device)})
    train(request, out=folder.path, progress=progress)


def workers_on_device(run: Path) -> int:
    """Return how many workers shared the device that a run was trained on."""
    return int(read_kept(run / _SHARING_FILE).get("runs_at_once", 1))


def perform(task: Task, device: torch.device, sharers: int = 1, progress: bool = False) -> Failure | None:
    """Train the run if it needs that, and measure it.

    Args:
        task: What to do.
        device: Where to do it.
        sharers: The number of workers on that device.
        progress: Whether to print.
    """
    failure = _attempt(partial(_train_and_measure, task, device, sharers, progress))
    gc.collect()
    if device.type != "cpu" and failure is None:
        torch.get_device_module(device).empty_cache()  # another worker may share the device
    return failure


def _attempt(work: Callable[[], None]) -> Failure | None:
    try:
        work()
    except ToughenError as error:
        return Failure(str(error))
    except Exception as error:  # a study carries on past whatever one run raises
        reason = f"{type(error).__name__}: {brief(error)}."
        return Failure(reason, is_crash=True, traceback=traceback.format_exc().rstrip())
    return None


def _train_and_measure(task: Task, device: torch.device, sharers: int, progress: bool) -> None:
    run = task.run.with_code()
    if task.needs_training:
        was_finished = task.folder.is_run() and task.folder.metadata().finished
        train_run(run, task.folder, device, progress and not was_finished)
        if sharers > 1 and not was_finished:
            write_kept(task.folder.path / _SHARING_FILE, {"runs_at_once": sharers})

    if run.is_given:
        task.folder.path.mkdir(parents=True, exist_ok=True)
    opened = {protocol: open_run(run, task.folder, protocol, str(device)) for protocol, _ in task.tests}
    refusals = []
    for protocol, measurement in task.tests:
        opened[protocol].progress = progress
        try:
            opened[protocol].measure(measurement)
        except ToughenError as error:  # the other measurements can still be made
            refusals.append(error)
    if refusals:
        raise refusals[0]


def _start_worker(device: torch.device, threads: int, lifeline: Connection) -> None:
    take_over_process()
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    threading.Thread(target=_leave_with_the_study, args=[lifeline], daemon=True).start()


def _leave_with_the_study(lifeline: Connection) -> None:
    with suppress(BrokenPipeError):  # on Windows, if it is closed already
        lifeline.poll(None)  # returns once the study's end of the pipe is closed, however the study ended
    # On this signal a training run stores itself first. On Windows, `os.kill` would skip the handler.
    signal.raise_signal(signal.SIGTERM)


class Workers:
    """A worker for each entry of `devices`. As a context manager, it ends their processes on exit."""

    def __init__(self, devices: Sequence[torch.device], progress: bool) -> None:
        self._devices = devices
        self._progress = progress
        self._pools: dict[int, ProcessPoolExecutor] = {}
        self._workers_end, self._own_end = multiprocessing.Pipe(duplex=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._own_end.close()
        for pool in self._pools.values():
            pool.shutdown(cancel_futures=True)
        self._workers_end.close()

    def perform_all(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, Failure | None]]:
        """Yield each task as it ends, with its failure if it had one."""
        if len(self._devices) > 1:
            yield from self._in_processes(tasks)
            return
        for task in tasks:
            yield task, perform(task, self._devices[0], progress=self._progress)

    def _in_processes(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, Failure | None]]:
        waiting = list(reversed(tasks))
        running: dict[Future[Failure | None], tuple[int, Task]] = {}

        def give_next_task(worker: int) -> None:
            if not waiting:
                return
            task = waiting.pop()
            device = self._devices[worker]
            portable = replace(task, run=task.run.without_code())
            future = self._pool(worker).submit(perform, portable, device, self._devices.count(device))
            running[future] = (worker, task)

        for worker in range(len(self._devices)):
            give_next_task(worker)
        while running:
            done = wait(running, return_when=FIRST_COMPLETED).done.pop()
            worker, task = running.pop(done)
            try:
                failure = done.result()
            except BrokenProcessPool:
                failure = Failure("Its process died, perhaps for lack of memory.", is_crash=True)
            if failure is not None and failure.is_crash:
                self._pools.pop(worker).shutdown(wait=False)
            give_next_task(worker)
            yield task, failure

    def _pool(self, worker: int) -> ProcessPoolExecutor:
        if worker not in self._pools:
            threads = max(1, torch.get_num_threads() // len(self._devices))
            self._pools[worker] = ProcessPoolExecutor(
                max_workers=1,
                mp_context=multiprocessing.get_context("spawn"),
                initializer=_start_worker,
                initargs=(self._devices[worker], threads, self._workers_end),
            )
        return self._pools[worker]
