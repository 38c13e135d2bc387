"""The CPU convolutions, against torch's own."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from toughen.engine.backends.compiled.fused_winograd import fused_winograd_conv
from toughen.engine.backends.compiled.int8_conv import int8_conv, largest_weight
from toughen.engine.backends.cpu.dense_conv import dense_conv, dense_taps, dense_weight
from toughen.engine.backends.cpu.strided_conv import phase_kernel, strided_conv
from toughen.engine.backends.cpu.winograd import transform_weight, winograd_conv


@given(st.integers(3, 14), st.integers(3, 14), st.integers(0, 1), st.booleans(), st.sampled_from([1, 3, 700]))
def test_outputs_and_all_gradients_match_direct_convolution(height, width, padding, biased, count):
    torch.manual_seed(0)
    x = torch.randn(count, 5, height, width, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(40, 5, 3, 3, dtype=torch.float64, requires_grad=True)
    bias = torch.randn(40, dtype=torch.float64, requires_grad=True) if biased else None
    inputs = [x, weight, bias] if biased else [x, weight]
    direct = torch.conv2d(x, weight, bias, padding=padding)
    ours = winograd_conv(x, transform_weight(weight), bias, padding)
    torch.testing.assert_close(ours, direct)
    upstream = torch.randn_like(direct)
    torch.testing.assert_close(
        torch.autograd.grad(ours, inputs, upstream), torch.autograd.grad(direct, inputs, upstream)
    )


def test_error_in_bfloat16():
    x = torch.randn(4, 128, 8, 8).relu()
    weight = torch.randn(128, 128, 3, 3)
    direct = torch.conv2d(x, weight, padding=1)
    ours = winograd_conv(x.bfloat16(), transform_weight(weight).bfloat16(), None, 1)
    assert (ours - direct).norm() / direct.norm() < 0.02


@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(3, 2, 1), (4, 2, 1), (1, 2, 0), (2, 2, 0), (7, 2, 3), (4, 4, 0), (3, 4, 2)]
)
def test_the_gradient_of_a_strided_convolution(size, stride, padding):
    x = torch.randn(2, 3, 12, 15, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(5, 3, size, size, dtype=torch.float64)
    bias = torch.randn(5, dtype=torch.float64)
    ours = strided_conv(x, weight, bias, phase_kernel(weight, stride), stride, padding)
    theirs = torch.conv2d(x, weight, bias, stride, padding)
    grad = torch.randn_like(theirs)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, x, grad), torch.autograd.grad(theirs, x, grad))


@pytest.mark.parametrize(
    ("sides", "size", "stride", "padding"),
    [((1, 1), 3, 1, 1), ((2, 2), 3, 1, 1), ((2, 2), 3, 2, 1), ((1, 2), 3, 1, 1), ((3, 1), 5, 1, 2)],
)
def test_a_convolution_on_a_tiny_map_is_a_matrix_product(sides, size, stride, padding):
    x = torch.randn(2, 3, *sides, dtype=torch.float64)
    weight = torch.randn(5, 3, size, size, dtype=torch.float64)
    bias = torch.randn(5, dtype=torch.float64)
    taps = dense_taps(sides, size, stride, padding)
    ours = dense_conv(x, dense_weight(weight, taps), bias)
    torch.testing.assert_close(ours, torch.conv2d(x, weight, bias, stride, padding))


def test_a_map_that_some_output_sees_only_in_part_is_left_to_torch():
    assert dense_taps((1, 4), size=3, stride=1, padding=1) is None


@given(st.integers(3, 10), st.integers(3, 10), st.integers(0, 1))
def test_fused_winograd_matches_direct_convolution(height, width, padding):
    x = torch.randn(2, 5, height, width, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(7, 5, 3, 3, dtype=torch.float64, requires_grad=True)
    direct = torch.conv2d(x, weight, padding=padding)
    ours = fused_winograd_conv(x, transform_weight(weight), padding)
    upstream = torch.randn_like(direct)
    torch.testing.assert_close(ours, direct)
    torch.testing.assert_close(
        torch.autograd.grad(ours, [x, weight], upstream), torch.autograd.grad(direct, [x, weight], upstream)
    )


@pytest.mark.skipif(largest_weight() is None, reason="this processor has no int8 products")
@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.parametrize(
    ("size", "stride", "padding"),
    [(3, 1, 1), (3, 1, 0), (3, 2, 1), (1, 1, 0), (1, 2, 0), (1, 1, 1), (1, 2, 1), (2, 2, 0), (4, 2, 1), (5, 3, 2)],
)
def test_int8_is_as_close_as_its_rounding_allows(size, stride, padding, offset):
    brightness = torch.tensor([1e-12, 1, 1e6])[:, None, None, None]
    x = (brightness * (torch.randn(3, 16, 9, 10) + offset)).requires_grad_()
    weight = torch.randn(24, 16, size, size)
    ours = int8_conv(x, weight, stride, padding)
    theirs = torch.conv2d(x, weight, None, stride, padding)
    grad = torch.randn_like(theirs) / brightness
    pairs = [(ours, theirs), (*torch.autograd.grad(ours, x, grad), *torch.autograd.grad(theirs, x, grad))]
    for actual, expected in pairs:
        errors = (actual - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
        assert errors.max() < 0.025
