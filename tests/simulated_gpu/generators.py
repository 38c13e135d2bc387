"""Random generators on the GPU. As on a real one, a seed gives other numbers there than on the host."""

from weakref import WeakValueDictionary

import torch

from simulated_gpu.gpu import Gpu

_HostGenerator = torch.Generator
_SEED_MASK = 0x5EED5EED
# An operation gets its generator in a new Python object, so the GPU's are known by their C++ address.
_by_address = WeakValueDictionary()


class _AnyGenerator(type(_HostGenerator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _HostGenerator)


class Generator(_HostGenerator, metaclass=_AnyGenerator):
    """Stands in for `torch.Generator`."""

    def __new__(cls, device="cpu"):
        if torch.device(device).type == "cpu":
            return _HostGenerator()
        generator = _HostGenerator.__new__(cls)
        generator._device = Gpu.current.device
        _by_address[generator._cdata] = generator
        return generator.manual_seed(generator.initial_seed())

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return self._device

    def manual_seed(self, seed):
        if Gpu.current.capture is not None:
            raise Gpu.current.error(RuntimeError("Cannot seed a generator during CUDA graph capture."))
        return super().manual_seed(seed ^ _SEED_MASK)

    def initial_seed(self):
        return super().initial_seed() ^ _SEED_MASK


def check_generator(gpu, generator, on_gpu):
    """Raise unless `generator` is on the device of the operation that draws from it."""
    if (generator._cdata in _by_address) != on_gpu:
        expected = gpu.kind if on_gpu else "cpu"
        raise gpu.error(RuntimeError(f"Expected a '{expected}' device type for generator"))


def drawing_from(generator, func, *args, **kwargs):
    """Call `func`, which takes its numbers from the host's default generator, with those of `generator`."""
    host = torch.default_generator
    before = host.get_state()
    host.set_state(generator.get_state())
    try:
        return func(*args, **kwargs)
    finally:
        generator.set_state(host.get_state())
        host.set_state(before)


def install(patch, gpu):
    gpu.default_generator = Generator(gpu.device)
    patch.setattr(torch, "Generator", Generator)
