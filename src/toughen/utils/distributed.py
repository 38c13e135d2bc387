"""The processes that torchrun starts. With one process, everything here does nothing."""

import atexit
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn

from toughen.utils.errors import ToughenError

_TIMEOUT = timedelta(days=1)  # one rank's share of an evaluation can take that much longer than another's


@dataclass
class Ranks:
    """This process's place among all, and their collective operations.

    Every rank must make the same calls in the same order.

    Attributes:
        rank: The number of this process. Rank 0 is the leader.
        count: The number of processes, or world size.
        share: The fraction of the present batch that this rank holds.
        exchanges: The number of collective operations so far, not counting those of `on_leader`.
    """

    rank: int = 0
    count: int = 1
    share: float = 1.0
    exchanges: int = 0

    @property
    def leads(self) -> bool:
        """Whether this is rank 0, which writes the files and prints for all."""
        return self.rank == 0

    def gathered[T](self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order. It must hold no GPU tensor."""
        values = [value] * self.count
        if self.count > 1:
            self.exchanges += 1
            distributed.all_gather_object(values, value)
        return values

    def on_leader[T](self, work: Callable[[], T]) -> T:
        """Call `work` on the leader only. Every rank returns its result, or raises its `ToughenError`."""
        if self.count == 1:
            return work()
        message: list[Any] = [None]
        if self.leads:
            try:
                message = [work()]
            except ToughenError as error:
                message = [error]
        distributed.broadcast_object_list(message)
        if isinstance(message[0], ToughenError):
            raise message[0]
        result: T = message[0]
        return result

    def require_same(self, what: str, value: object) -> None:
        """Raise unless every rank has the same `value`. The message calls it `what`."""
        if any(other != value for other in self.gathered(value)):
            raise ToughenError(f"The processes have different {what}; start each with the same command and files.")

    def joined(self, rows: Tensor) -> Tensor:
        """Return the rows of all ranks, concatenated in rank order."""
        if self.count == 1:
            return rows
        counts = self.gathered(len(rows))
        all_rows = rows.new_zeros(sum(counts), *rows.shape[1:])
        all_rows.split(counts)[self.rank].copy_(rows)
        distributed.all_reduce(all_rows)
        return all_rows

    def average(self, means: Iterable[Tensor]) -> None:
        """Turn means over this rank's images into means over the whole batch, in place."""
        if self.count > 1:
            self._exchange_flattened(means, lambda flat: distributed.all_reduce(flat.mul_(self.share)))

    def average_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        """Replace each parameter's gradient by its mean over the whole batch."""
        if self.count == 1:
            return
        parameters = list(parameters)
        # A layer that is skipped at random has a gradient on some ranks only.
        flags_by_rank = self.gathered([parameter.grad is not None for parameter in parameters])
        for index, parameter in enumerate(parameters):
            if parameter.grad is None and any(flags[index] for flags in flags_by_rank):
                parameter.grad = torch.zeros_like(parameter)
        self.average(parameter.grad for parameter in parameters if parameter.grad is not None)

    def follow_leader(self, tensors: Iterable[Tensor]) -> None:
        """Broadcast the leader's values of `tensors` to every rank, in place."""
        if self.count > 1:
            self._exchange_flattened(tensors, lambda flat: distributed.broadcast(flat, 0))

    @torch.no_grad()
    def _exchange_flattened(self, tensors: Iterable[Tensor], collective: Callable[[Tensor], object]) -> None:
        """Apply an in-place `collective` to `tensors`, with one call for all those of a dtype."""
        by_dtype = defaultdict(list)
        for tensor in tensors:
            by_dtype[tensor.dtype].append(tensor)
        for group in by_dtype.values():
            self.exchanges += 1
            flat = torch.cat([tensor.flatten() for tensor in group])
            collective(flat)
            sizes = [tensor.numel() for tensor in group]
            for tensor, values in zip(group, flat.split(sizes), strict=True):
                tensor.copy_(values.view_as(tensor))


def under_torchrun() -> bool:
    """Return whether this is one of several processes that torchrun started."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ


def is_leader() -> bool:
    """Return whether this process is rank 0, or the only one."""
    return not under_torchrun() or os.environ["RANK"] == "0"


def own_device(name: str) -> str:
    """Return this rank's GPU if `name` asks for any GPU under torchrun, and otherwise `name`."""
    on_gpu = name == "cuda" or (name == "auto" and torch.cuda.is_available())
    if on_gpu and under_torchrun():
        return f"cuda:{os.environ['LOCAL_RANK']}"
    return name


@contextmanager
def joining(device: torch.device, wanted: bool = True) -> Iterator[Ranks]:
    """Join torchrun's other processes, and yield this one's place among them.

    The process group is kept for later calls, and one that the caller has made is used as it is.

    Args:
        device: This process's device.
        wanted: If false, this process works alone even under torchrun.
    """
    if not (wanted and under_torchrun()):
        yield Ranks()
        return
    on_gpu = device.type == "cuda"
    with torch.cuda.device(device) if on_gpu else nullcontext():
        if not distributed.is_initialized():
            # Plain values go through gloo, so that they never wait for a GPU.
            backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
            distributed.init_process_group(backend, timeout=_TIMEOUT)
            atexit.register(_destroy_process_group)
        yield Ranks(distributed.get_rank(), distributed.get_world_size())


def _destroy_process_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
