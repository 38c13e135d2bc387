"""toughen's Triton kernels. Each is one opaque launch, whose result torch computes."""

from importlib import import_module
from importlib.util import find_spec

import torch

from simulated_gpu.dispatch import tensors_in
from simulated_gpu.gpu import Gpu, SilentFault
from simulated_gpu.memory import HOST, place_of, unobserved


class _Kernel:
    """Stands in for a `triton.jit` function, which gets bare pointers and so trusts their layout."""

    def __init__(self, reference):
        self._reference = reference

    def __getitem__(self, grid):
        return self._launch

    def _launch(self, *args, **launch_options):
        gpu = Gpu.current
        tensors = tensors_in(args)
        with unobserved():
            if any(place_of(tensor) == HOST for tensor in tensors):
                raise gpu.error(ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)"))
            if not all(map(_is_dense, tensors)):
                raise SilentFault("A Triton kernel gets a tensor in another layout than it reads.")
            if gpu.capture is None:
                gpu.launch()
            else:
                gpu.capture.remember(tensors)
                gpu.capture.record(self._reference, args, {}, None)
            self._reference(*args)


def _is_dense(tensor):
    return tensor.is_contiguous(memory_format=torch.channels_last if tensor.dim() == 4 else torch.contiguous_format)


def _rows(images):
    return images.permute(0, 2, 3, 1).view(-1, images.shape[1])


def _normalize(x, mean, variance, weight, bias, eps):
    """Return the standardised values, their slope, and BatchNorm's output."""
    inverse = (variance + eps).rsqrt()
    standard = (_rows(x).float() - mean) * inverse
    return standard, weight * inverse, standard * weight + bias


def _before_activation(gradient, z, activation):
    dz = _rows(gradient).float()
    if activation == "relu":
        return torch.where(z > 0, dz, 0.0)
    if activation == "silu":
        gate = z.sigmoid()
        return dz * gate * (1 + z * (1 - gate))
    return dz


def _forward(x, mean, variance, weight, bias, eps, rows, channels, y, activation):
    _, _, z = _normalize(x, mean, variance, weight, bias, eps)
    if activation:
        z = getattr(torch.nn.functional, activation)(z)
    _rows(y).copy_(z)


def _sums(x, mean, variance, weight, bias, eps, rows, channels, gradient, sums, activation):
    standard, _, z = _normalize(x, mean, variance, weight, bias, eps)
    dz = _before_activation(gradient, z, activation)
    sums.zero_()
    sums[0, 0] = dz.sum(0)
    sums[0, 1] = (dz * standard).sum(0)


def _backward(x, mean, variance, weight, bias, eps, rows, channels, gradient, sums, dx, activation, of_batch):
    standard, slope, z = _normalize(x, mean, variance, weight, bias, eps)
    dz = _before_activation(gradient, z, activation)
    if of_batch:
        dz = dz - (sums[0] + standard * sums[1]) / rows
    _rows(dx).copy_(dz * slope)


def install(patch, gpu):
    if gpu.kind == "cuda" and find_spec("triton") is not None:
        module = import_module("toughen.engine.backends.cuda.triton_batchnorm")
        for reference in (_forward, _sums, _backward):
            patch.setattr(module, reference.__name__, _Kernel(reference))
