"""`torch.cuda`, `torch.mps`, `torch.accelerator` and autocast, patched to speak of the simulated GPU."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from simulated_gpu import graphs, streams
from simulated_gpu.dispatch import results_on
from simulated_gpu.memory import GPU
from toughen.engine.backends.compiled import tracing

_SYNC_DEBUG_MODES = {"default": 0, "warn": 1, "error": 2}


def install(patch, gpu):
    own_module, own_functions = (torch.cuda, _cuda(gpu)) if gpu.kind == "cuda" else (torch.mps, _mps(gpu))
    for module, functions in [(own_module, own_functions), (torch.accelerator, _accelerator(gpu))]:
        for name, function in functions.items():
            patch.setattr(module, name, function, raising=False)
    patch.setattr(torch.backends.mps, "is_available", lambda: gpu.kind == "mps")
    patch.setattr(torch.backends.mps, "get_name", lambda: gpu.name)
    # A trace names the CPU as each new tensor's device, and fake tensors would have no place at all.
    patch.setattr(torch, "compile", lambda function, **_: results_on(GPU)(function))
    patch.setattr(tracing, "_admit_real_tensors", lambda images: None)
    patch.setattr(tracing, "make_fx", lambda function, **_: results_on(GPU)(make_fx(function)))
    _redirect_autocast(patch, gpu)


def _nothing(*_, **__):
    pass


def _any_gpu(gpu):
    return {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "empty_cache": _nothing,
        "synchronize": lambda device=None: gpu.wait("synchronize"),
    }


def _random_state(gpu):
    generator = gpu.default_generator
    return {
        "manual_seed": generator.manual_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
    }


def _memory_statistics(gpu):
    memory = gpu.memory
    return {
        "memory_allocated": lambda device=None: memory.allocated,
        "memory_reserved": lambda device=None: memory.reserved,
        "max_memory_allocated": lambda device=None: memory.peak_allocated,
        "max_memory_reserved": lambda device=None: memory.peak_reserved,
        "reset_peak_memory_stats": lambda device=None: memory.reset_peaks(),
    }


def _accelerator(gpu):
    return {
        **_any_gpu(gpu),
        **_memory_statistics(gpu),
        "current_accelerator": lambda check_available=False: torch.device(gpu.kind),
        "current_device_index": lambda: 0,
        "set_device_index": _nothing,
        "device_index": nullcontext,
        "current_stream": streams.current_stream,
        "get_memory_info": lambda device=None: (gpu.memory.free, gpu.total_memory),
    }


def _cuda(gpu):
    def properties(device=None):
        major, minor = gpu.capability
        return SimpleNamespace(name=gpu.name, major=major, minor=minor, total_memory=gpu.total_memory)

    def set_fraction(fraction, device=None):
        gpu.memory.fraction = fraction

    def set_sync_debug_mode(mode):
        gpu.sync_debug_mode = _SYNC_DEBUG_MODES.get(mode, mode)

    return {
        **_any_gpu(gpu),
        **_random_state(gpu),
        **_memory_statistics(gpu),
        "init": _nothing,
        "current_device": lambda: 0,
        "set_device": _nothing,
        "device": nullcontext,
        "device_of": nullcontext,
        "get_device_name": lambda device=None: gpu.name,
        "get_device_capability": lambda device=None: gpu.capability,
        "get_device_properties": properties,
        "get_arch_list": lambda: list(gpu.architectures),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or gpu.capability >= (8, 0),
        "mem_get_info": lambda device=None: (gpu.memory.free, gpu.total_memory),
        "get_per_process_memory_fraction": lambda device=None: gpu.memory.fraction,
        "set_per_process_memory_fraction": set_fraction,
        "default_generators": (gpu.default_generator,),
        "manual_seed_all": gpu.default_generator.manual_seed,
        "get_sync_debug_mode": lambda: gpu.sync_debug_mode,
        "set_sync_debug_mode": set_sync_debug_mode,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": streams.using_stream,
        "current_stream": streams.current_stream,
        "default_stream": lambda device=None: streams.DEFAULT_STREAM,
        "CUDAGraph": graphs.Graph,
        "graph": graphs.capturing,
        "graph_pool_handle": graphs.graph_pool_handle,
        "is_current_stream_capturing": lambda: gpu.capture is not None,
    }


def _mps(gpu):
    return {
        **_any_gpu(gpu),
        **_random_state(gpu),
        "recommended_max_memory": lambda: gpu.total_memory,
        "current_allocated_memory": lambda: gpu.memory.allocated,
        "driver_allocated_memory": lambda: gpu.memory.reserved,
    }


def _redirect_autocast(patch, gpu):
    """Let the CPU's autocast serve the GPU, whose tensors are CPU tensors to it."""
    start = torch.autocast.__init__
    is_enabled = torch.is_autocast_enabled
    get_dtype = torch.get_autocast_dtype

    def real_type(device_type):
        return "cpu" if device_type == gpu.kind else device_type

    def start_on_cpu(self, device_type, dtype=None, *args, **kwargs):
        if device_type == gpu.kind and dtype is None:
            dtype = get_dtype("cpu") if is_enabled("cpu") else torch.float16
        start(self, real_type(device_type), dtype, *args, **kwargs)

    patch.setattr(torch.autocast, "__init__", start_on_cpu)
    patch.setattr(torch, "is_autocast_enabled", lambda device_type="cuda": is_enabled(real_type(device_type)))
    patch.setattr(torch, "get_autocast_dtype", lambda device_type: get_dtype(real_type(device_type)))
