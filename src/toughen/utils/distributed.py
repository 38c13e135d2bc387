"""The processes that torchrun starts. With one process, everything here does nothing."""

import atexit
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn

from toughen.utils.errors import ToughenError

_PATIENCE = timedelta(days=1)  # one rank's share of an evaluation can take that much longer than another's


@dataclass
class Ranks:
    """Every rank must make the same calls in the same order."""

    rank: int = 0
    count: int = 1
    share: float = 1.0  # this rank's, of the present batch
    exchanges: int = 0

    @property
    def leads(self) -> bool:
        """One rank writes and speaks for all."""
        return self.rank == 0

    def gathered[T](self, value: T) -> list[T]:
        """Each rank's value, which must hold no GPU tensor."""
        values = [value] * self.count
        if self.count > 1:
            self.exchanges += 1
            distributed.all_gather_object(values, value)
        return values

    def on_leader[T](self, work: Callable[[], T]) -> T:
        """Only the leader works. All get its answer, or its refusal."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None]
        try:
            outcome = [work() if self.leads else None]
        except ToughenError as error:
            outcome = [error]
        distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], ToughenError):
            raise outcome[0]
        answer: T = outcome[0]
        return answer

    def require_same(self, what: str, value: object) -> None:
        if any(other != value for other in self.gathered(value)):
            raise ToughenError(f"The processes have different {what}; start each with the same command and files.")

    def joined(self, rows: Tensor) -> Tensor:
        """The rows of all ranks, in rank order."""
        if self.count == 1:
            return rows
        counts = self.gathered(len(rows))
        whole = rows.new_zeros(sum(counts), *rows.shape[1:])
        whole.split(counts)[self.rank].copy_(rows)
        distributed.all_reduce(whole)
        return whole

    def average(self, means: Iterable[Tensor]) -> None:
        """In place: from means over this rank's images to means over the whole batch."""
        if self.count > 1:
            self._as_one(means, lambda flat: distributed.all_reduce(flat.mul_(self.share)))

    def average_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        if self.count == 1:
            return
        parameters = list(parameters)
        # A layer that is skipped at random has a gradient on some ranks only.
        anywhere = map(any, zip(*self.gathered([it.grad is not None for it in parameters]), strict=True))
        for parameter, used in zip(parameters, anywhere, strict=True):
            if used and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self.average(it.grad for it in parameters if it.grad is not None)

    def follow_leader(self, tensors: Iterable[Tensor]) -> None:
        """In place: every rank takes the leader's values."""
        if self.count > 1:
            self._as_one(tensors, lambda flat: distributed.broadcast(flat, 0))

    @torch.no_grad()
    def _as_one(self, tensors: Iterable[Tensor], exchange: Callable[[Tensor], object]) -> None:
        by_type = defaultdict(list)
        for tensor in tensors:
            by_type[tensor.dtype].append(tensor)
        for some in by_type.values():
            self.exchanges += 1
            exchange(flat := torch.cat([it.flatten() for it in some]))
            for tensor, values in zip(some, flat.split([it.numel() for it in some]), strict=True):
                tensor.copy_(values.view_as(tensor))


def under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ


def is_leader() -> bool:
    return not under_torchrun() or os.environ["RANK"] == "0"


def own_device(name: str) -> str:
    """Under torchrun, a device without a number is this rank's GPU."""
    on_gpu = name == "cuda" or (name == "auto" and torch.cuda.is_available())
    return f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu and under_torchrun() else name


@contextmanager
def joining(device: torch.device, wanted: bool = True) -> Iterator[Ranks]:
    """The process group is kept for later calls, and one that the caller has made is used as it is."""
    if not (wanted and under_torchrun()):
        yield Ranks()
        return
    with torch.cuda.device(device if device.type == "cuda" else -1):
        if not distributed.is_initialized():
            # Plain values go through gloo, so that they never wait for a GPU.
            distributed.init_process_group(
                "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", None, _PATIENCE
            )
            atexit.register(_leave)
        yield Ranks(distributed.get_rank(), distributed.get_world_size())


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
