"""Jobs on devices: in this process for one device, else in a long-lived process for each entry."""

import gc
import multiprocessing
import os
import platform
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from toughen import api
from toughen.errors import ToughenError, brief
from toughen.reports.measuring import FOLDER, Protocol, Question, keep
from toughen.runs import RunFolder
from toughen.studies.cells import measured

MACHINE = Path(FOLDER, "machine.json")


@dataclass
class Job:
    run: Path
    settings: Mapping[str, Any]
    trains: bool
    questions: list[tuple[Protocol, Question]] = field(default_factory=list)


class Failure(NamedTuple):
    reason: str
    expected: bool = False  # otherwise the device's state cannot be trusted


def _describe(device: torch.device, sharers: int) -> str:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"{platform.machine()} CPU, {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
    return name + f", shared by {sharers} runs" * (sharers > 1)


def perform(job: Job, device: torch.device, sharers: int = 1, progress: bool = False) -> Failure | None:
    """A question that fails does not keep the others from being answered."""
    failure, folder = None, RunFolder(job.run)
    runs = {protocol: measured(job.run, job.settings, protocol, str(device)) for protocol, _ in job.questions}
    for asked in [None] * job.trains + list(job.questions):
        try:
            if asked:
                runs[asked[0]].progress = progress
                runs[asked[0]].answer(asked[1])
                continue
            fresh = not (folder.is_run() and folder.facts().finished)
            api.train(settings=job.settings, out=job.run, device=device, progress=progress and fresh)
            if fresh:
                keep(job.run / MACHINE, {"machine": _describe(device, sharers)})
        except ToughenError as error:
            failure = failure or Failure(str(error), expected=True)
        except Exception as error:  # a study carries on past whatever one cell raises
            failure = Failure(f"{type(error).__name__}: {brief(error)}.")
        if failure and not (asked and failure.expected):
            break
    runs.clear()
    gc.collect()
    if device.type == "cuda" and not failure:
        torch.cuda.empty_cache()  # another worker may share the device
    return failure


def _start(device: torch.device, threads: int) -> None:
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)

    def leave_with_the_study() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=leave_with_the_study, daemon=True).start()


class Workers:
    def __init__(self, devices: Sequence[torch.device], progress: bool) -> None:
        self._devices, self._progress = devices, progress
        self._pools: dict[int, ProcessPoolExecutor] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)

    def each(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Failure | None]]:
        """In the order in which they finish."""
        if len(self._devices) == 1:
            yield from ((job, perform(job, self._devices[0], progress=self._progress)) for job in jobs)
            return
        waiting, running = list(reversed(jobs)), dict[Future[Failure | None], tuple[int, Job]]()

        def feed(worker: int) -> None:
            if waiting:
                job, device = waiting.pop(), self._devices[worker]
                running[self._pool(worker).submit(perform, job, device, self._devices.count(device))] = worker, job

        for worker in range(len(self._devices)):
            feed(worker)
        while running:
            done = wait(running, return_when=FIRST_COMPLETED).done.pop()
            worker, job = running.pop(done)
            try:
                failure = done.result()
            except BrokenProcessPool:
                failure = Failure("Its process died, perhaps for lack of memory.")
            if failure and not failure.expected:
                self._pools.pop(worker).shutdown(wait=False)
            feed(worker)
            yield job, failure

    def _pool(self, worker: int) -> ProcessPoolExecutor:
        if worker not in self._pools:
            start = (self._devices[worker], max(1, torch.get_num_threads() // len(self._devices)))
            self._pools[worker] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, start)
        return self._pools[worker]
