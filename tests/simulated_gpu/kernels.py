"""The CPU's kernels, changed where a GPU's give other results."""

from functools import partial

import torch

from simulated_gpu.generators import drawing_from

aten = torch.ops.aten

# The positions of the factors among each product's arguments.
_CONVOLUTIONS = {aten.convolution.default: (0, 1), aten.convolution_backward.default: (0, 1, 2)}
_MATRIX_PRODUCTS = {
    aten.mm.default: (0, 1),
    aten.bmm.default: (0, 1),
    aten.addmm.default: (1, 2),
    aten.baddbmm.default: (1, 2),
}
_BITS_THAT_TF32_DROPS = 13


def has_own_kernel(func):
    """Return whether `kernel_for` may give another function than `func`."""
    is_product = func in _CONVOLUTIONS or func in _MATRIX_PRODUCTS
    return is_product or func in (aten.batch_norm_update_stats.default, aten.cumsum.default) or _is_random(func)


def _is_random(func):
    return torch.Tag.nondeterministic_seeded in func.tags


def kernel_for(gpu, func, args, kwargs):
    """Return the function that computes `func` on the GPU. A graph keeps it, whatever switches change later."""
    if func in _CONVOLUTIONS:
        return _product(gpu, func, args, _CONVOLUTIONS[func], torch.backends.cudnn.conv)
    if func in _MATRIX_PRODUCTS:
        return _product(gpu, func, args, _MATRIX_PRODUCTS[func], torch.backends.cuda.matmul)
    if func is aten.batch_norm_update_stats.default:
        return _statistics_in_float32
    if func is aten.cumsum.default and args[0].dtype == torch.float32 and not kwargs.get("dtype"):
        return _parallel_cumsum
    if _is_random(func) and kwargs.get("generator") is None:
        return partial(drawing_from, gpu.default_generator, func)
    return func


def _product(gpu, func, args, factors, switch):
    dtype = args[factors[0]].dtype
    has_tf32 = gpu.kind == "cuda" and gpu.capability >= (8, 0)
    if dtype == torch.float32 and has_tf32 and switch.fp32_precision == "tf32":
        gpu.products["tf32"] += 1
        return partial(_tf32_product, func, factors)
    gpu.products[str(dtype).removeprefix("torch.")] += 1
    if dtype in (torch.float16, torch.bfloat16):
        return partial(_half_product, func, dtype)
    return func


def _tf32_product(func, factors, *args, **kwargs):
    return func(*(_to_tf32(arg) if position in factors else arg for position, arg in enumerate(args)), **kwargs)


def _to_tf32(tensor):
    half = 1 << (_BITS_THAT_TF32_DROPS - 1)
    return ((tensor.view(torch.int32) + half) & -(2 * half)).view(torch.float32)


def _half_product(func, dtype, *args, **kwargs):
    """Sum in float32, as tensor cores do. Most CPUs are also far slower in half precision."""
    result = func(*(arg.float() if isinstance(arg, torch.Tensor) else arg for arg in args), **kwargs)
    if isinstance(result, torch.Tensor):
        return result.to(dtype)
    return tuple(None if tensor is None else tensor.to(dtype) for tensor in result)


def _parallel_cumsum(x, dim, dtype=None):
    """Sum as a tree and in float32. So, unlike on a CPU, adding a zero may change the total in either direction."""
    total = x.movedim(dim, -1).clone()
    distance = 1
    while distance < total.shape[-1]:
        total[..., distance:] = total[..., distance:] + total[..., :-distance]
        distance *= 2
    return total.movedim(-1, dim).contiguous()


def launches_of(func, args):
    """Return the number of launches of one call.

    A `_foreach_` call takes one for each tensor unless its lists match (`check_fast_path_restrictions` in ATen).
    """
    if not func._opname.startswith("_foreach_"):
        return 1
    lists = [arg for arg in args if isinstance(arg, list | tuple) and isinstance(arg[0], torch.Tensor)]
    has_one_dtype = len({tensor.dtype for tensor in lists[0]}) == 1
    layouts = [[_layout(tensor) for tensor in tensors] for tensors in lists]
    return 1 if has_one_dtype and all(layout == layouts[0] for layout in layouts) else len(lists[0])


def _layout(tensor):
    return tensor.shape, [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size != 1]


def _statistics_in_float32(x, *args):
    return aten.batch_norm_update_stats.default(x.float(), *args)
