"""Jobs on devices: in this process for one device, else in a long-lived process for each entry."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from toughen import api
from toughen.reports.measuring import FOLDER, Protocol, Question, keep
from toughen.runs import RunFolder
from toughen.studies.run_spec import measured
from toughen.utils.errors import ToughenError, brief

SHARING = Path(FOLDER, "sharing.json")


@dataclass
class Job:
    run: Path
    settings: Mapping[str, Any]
    trains: bool
    questions: list[tuple[Protocol, Question]] = field(default_factory=list)


class Failure(NamedTuple):
    reason: str
    expected: bool = False  # otherwise the device's state cannot be trusted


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
            if fresh and sharers > 1:
                keep(job.run / SHARING, {"runs_at_once": sharers})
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


def _start(device: torch.device, threads: int, lifeline: Connection) -> None:
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)

    def leave_with_the_study() -> None:
        lifeline.poll(None)  # returns once the study's end is closed, however it ended
        os.kill(os.getpid(), signal.SIGTERM)  # on which a training run stores itself first

    threading.Thread(target=leave_with_the_study, daemon=True).start()


class Workers:
    def __init__(self, devices: Sequence[torch.device], progress: bool) -> None:
        self._devices, self._progress = devices, progress
        self._pools: dict[int, ProcessPoolExecutor] = {}
        self._lifeline, self._alive = multiprocessing.Pipe(duplex=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._alive.close()
        for pool in self._pools.values():
            pool.shutdown(cancel_futures=True)
        self._lifeline.close()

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
            start = (self._devices[worker], max(1, torch.get_num_threads() // len(self._devices)), self._lifeline)
            self._pools[worker] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, start)
        return self._pools[worker]
