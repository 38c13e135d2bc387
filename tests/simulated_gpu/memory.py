"""Where a tensor is, and how much of the GPU's memory is in use.

The place is a tag on the storage, so that views, `.data` and autograd keep it. An untagged storage is on the host.
"""

import weakref
from contextlib import contextmanager

import torch

GPU = "gpu"
HOST = "host"
ANYWHERE = "anywhere"  # made in C++ from another tensor's options, which do not hold the tag

_is_cpu = torch._C.TensorBase.is_cpu.__get__
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)
_empty = torch.empty


@contextmanager
def unobserved():
    """Work on tensors as the CPU tensors that they are, unseen by the simulator, by autograd and by toughen."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


def storage_of(tensor):
    """Return a tensor's storage, or None if it has no plain memory, as a meta or sparse tensor has not."""
    with torch._C.DisableTorchFunction():
        return plain_storage(tensor)


def plain_storage(tensor):
    """Do as `storage_of` does, where no `TorchFunctionMode` can be watching."""
    if type(tensor) in _PLAIN_TYPES and _is_cpu(tensor) and tensor.layout is torch.strided:
        return tensor.untyped_storage()
    return None


def place_of(tensor):
    """Return `GPU`, `HOST` or `ANYWHERE`."""
    return getattr(storage_of(tensor), "place", HOST)


def tensor_at(address, size, like=None):
    """Return a tensor over `size` bytes that it does not own: laid out as `like` is, or else as plain bytes."""
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)
    if like is None:
        return _empty(0, dtype=torch.uint8).set_(storage)
    return _empty(0, dtype=like.dtype).set_(storage, like.storage_offset(), like.shape, like.stride())


class Memory:
    """The GPU's bytes. A tensor's are free as soon as it dies, unless they belong to the pool of a graph.

    Attributes:
        used_by_others: What other processes hold.
        fraction: The share of the total that this process may take.
        allocated: What living tensors hold.
        reserved: That, and the idle blocks of the graphs' pools.
    """

    def __init__(self, gpu):
        self._gpu = gpu
        self.used_by_others = 0
        self.fraction = 1.0
        self.allocated = 0
        self.reserved = 0
        self.peak_allocated = 0
        self.peak_reserved = 0

    @property
    def free(self):
        return self._gpu.total_memory - self.used_by_others - self.reserved

    def reset_peaks(self):
        self.peak_allocated = self.allocated
        self.peak_reserved = self.reserved

    def reserve(self, size):
        if size > min(self.free, self.fraction * self._gpu.total_memory - self.reserved):
            if self._gpu.kind == "mps":
                raise RuntimeError(f"MPS backend out of memory. Tried to allocate {size} bytes.")
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def take(self, storage, block=None):
        """Put `storage` on the GPU: in the block that it has, in `block`, or in memory of its own."""
        if not hasattr(storage, "allocation"):
            storage.allocation = Allocation(self, block or Block(self, storage.nbytes()))
        storage.place = GPU


class Block:
    """Bytes that are reserved for as long as this object lives."""

    size = 0
    pool = None

    def __init__(self, memory, size):
        self._memory = memory
        memory.reserve(size)
        self.size = size

    def __del__(self):
        self._memory.reserved -= self.size


class Allocation:
    """A storage's hold on a block. It dies with the storage."""

    def __init__(self, memory, block):
        self._memory = memory
        self.block = block
        memory.allocated += block.size
        memory.peak_allocated = max(memory.peak_allocated, memory.allocated)

    def __del__(self):
        self._memory.allocated -= self.block.size
        pool = self.block.pool and self.block.pool()
        if pool is not None:
            pool.release(self.block)


class Pool:
    """The memory of the graphs that share a handle. It hands a dead tensor's block to the next, as CUDA does."""

    def __init__(self, memory):
        self._memory = memory
        self._blocks = []
        self._idle = []

    def empty_like(self, tensor):
        """Return a tensor in this pool, with the layout of `tensor`. A new block of floats holds NaN."""
        size = storage_of(tensor).nbytes()
        block = self._reuse(size) if tensor.is_floating_point() else None
        if block is None:
            block = Block(self._memory, size)
            block.pool = weakref.ref(self)
            block.holds_floats = tensor.is_floating_point()
            block.data = _empty(size, dtype=torch.uint8).fill_(255 if block.holds_floats else 0)
            self._blocks.append(block)
        placed = tensor_at(block.data.data_ptr(), size, like=tensor)
        self._memory.take(storage_of(placed), block)
        return placed

    def release(self, block):
        # An index that was overwritten would crash the CPU's kernels, so only floats share their blocks.
        if block.holds_floats:
            self._idle.append(block)

    def _reuse(self, size):
        fitting = [block for block in self._idle if size <= block.size <= 4 * size]
        if not fitting:
            return None
        smallest = min(fitting, key=lambda block: block.size)
        self._idle.remove(smallest)
        return smallest


class Pinned:
    """The tag of page-locked host memory, which the GPU copies to and from while the host goes on.

    Attributes:
        read_at: The number of the last queued work that reads it.
        written_at: The number of the last queued work that writes it.
    """

    read_at = 0
    written_at = 0


def pin(tensor):
    """Tag a host tensor's memory as pinned, and return the tensor."""
    storage_of(tensor).pinned = Pinned()
    return tensor


def pinned_of(tensor):
    return getattr(storage_of(tensor), "pinned", None)
