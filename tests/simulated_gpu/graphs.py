"""CUDA graphs. A graph is a list of kernels and of the addresses that they read and write, and knows no Python."""

from contextlib import contextmanager
from itertools import count
from weakref import WeakValueDictionary, ref

from simulated_gpu.dispatch import map_tensors, tensors_in
from simulated_gpu.gpu import Gpu, SilentFault, calling_line
from simulated_gpu.memory import HOST, Pool, pinned_of, place_of, storage_of, tensor_at, unobserved
from simulated_gpu.streams import Stream, current_stream, using_stream

_pool_numbers = count(1)
_pools = WeakValueDictionary()  # a pool lives as long as one of its graphs does


def graph_pool_handle():
    return 0, next(_pool_numbers)


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    def __init__(self, *_, **__):
        self.reset()

    def reset(self):
        self._pool = None
        self._steps = []
        self._borrowed = {}  # the storages outside the pool, each with the line that first used it
        self._contents = {}
        self._generator_states = {}

    def pool(self):
        return self._handle

    def capture_begin(self, pool=None, **_):
        gpu = Gpu.current
        if gpu.capture is not None:
            raise gpu.error(RuntimeError("Cannot begin a capture while another is under way."))
        if current_stream().is_default:
            raise gpu.error(RuntimeError("CUDA graphs must be captured on a non-default stream."))
        self._handle = pool or graph_pool_handle()
        self._pool = _pools.setdefault(self._handle, Pool(gpu.memory))
        self.remember([], gpu.default_generator)
        gpu.capture = self

    def capture_end(self):
        """A real capture computes nothing, so undo what the kernels have written and drawn."""
        Gpu.current.capture = None
        Gpu.current.recordings += 1
        with unobserved():
            for memory, contents, _ in self._contents.values():
                memory.copy_(contents)
            for generator, state in self._generator_states.values():
                generator.set_state(state)
        self._contents = {}
        self._generator_states = {}

    def remember(self, tensors, generator=None):
        """Keep what a kernel that is being recorded may change, for `capture_end` to put back."""
        if generator is not None and generator._cdata not in self._generator_states:
            self._generator_states[generator._cdata] = generator, generator.get_state()
        for tensor in tensors:
            storage = storage_of(tensor)
            key = storage.data_ptr(), storage.nbytes()
            if key not in self._contents and not _is_host_value(tensor):
                memory = tensor_at(*key)
                # Another pool's block, or a storage outside all pools, must last until it is put back.
                self._contents[key] = memory, memory.clone(), _block_of(storage) or storage

    def move_to_pool(self, tensor, place):
        """Return a copy of a kernel's new result that lies in this graph's pool."""
        placed = self._pool.empty_like(tensor)
        storage_of(placed).place = place
        self.remember([placed])
        return placed.copy_(tensor)

    def record(self, kernel, args, kwargs, result):
        inputs = {storage_of(tensor).data_ptr() for tensor in tensors_in((*args, *kwargs.values()))}
        outputs = []
        for tensor in tensors_in([result]):
            is_new = tensor.numel() and storage_of(tensor).data_ptr() not in inputs
            outputs.append(self._address_of(tensor) if is_new else None)
        kwargs = {name: map_tensors(self._address_of, value) for name, value in kwargs.items()}
        self._steps.append((kernel, map_tensors(self._address_of, args), kwargs, outputs))

    def replay(self):
        gpu = Gpu.current
        if self._pool is None or gpu.capture is not None:
            raise gpu.error(RuntimeError("Called CUDAGraph::replay without a preceding successful capture."))
        for address, (storage, line) in self._borrowed.items():
            if storage() is None or storage().data_ptr() != address:
                raise SilentFault(f"A graph uses freed memory, in the kernel that {line} launched.")
        gpu.launch()
        gpu.replays += 1
        with unobserved():
            for kernel, args, kwargs, outputs in self._steps:
                for output, tensor in zip(outputs, tensors_in([kernel(*args, **kwargs)]), strict=True):
                    if output is not None:
                        output.copy_(tensor)

    def _address_of(self, tensor):
        """Return a tensor that reads the memory of `tensor`, and does not keep it alive."""
        storage = storage_of(tensor)
        if _is_host_value(tensor) or not storage.nbytes():
            return tensor.clone()
        block = _block_of(storage)
        if block is None or block.pool() is not self._pool:
            self._borrowed.setdefault(storage.data_ptr(), (ref(storage), calling_line()))
        return tensor_at(storage.data_ptr(), storage.nbytes(), like=tensor)


def _is_host_value(tensor):
    """Return whether a kernel gets `tensor` as a number, which a graph freezes."""
    return place_of(tensor) == HOST and pinned_of(tensor) is None


def _block_of(storage):
    """Return the block of a pool that holds `storage`, or None."""
    allocation = getattr(storage, "allocation", None)
    return allocation.block if allocation is not None and allocation.block.pool is not None else None


@contextmanager
def capturing(graph, pool=None, stream=None, *_, **__):
    """Stands in for `torch.cuda.graph`."""
    Gpu.current.wait("synchronize")
    with using_stream(stream or Stream()):
        graph.capture_begin(pool)
        try:
            yield
        finally:
            graph.capture_end()
