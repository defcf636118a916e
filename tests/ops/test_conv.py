import pytest
import torch

from lm_lightning.ops.conv import causal_conv, causal_fft_conv
from lm_lightning.step.acceleration import missing_compiler


def direct(x, kernel):
    """Tap 0 weighs the present."""
    steps = [sum(kernel[:, j] * x[:, t - j] for j in range(min(t + 1, kernel.shape[1]))) for t in range(x.shape[1])]
    return torch.stack(steps, 1)


def assert_same(fast, time, taps):
    torch.manual_seed(0)
    inputs = torch.randn(2, time, 3, requires_grad=True), torch.randn(3, taps, requires_grad=True)
    outputs, upstream = (fast(*inputs), direct(*inputs)), torch.randn(2, time, 3)
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, upstream) for y in outputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("time", [1, 7, 18, 45])
@pytest.mark.parametrize(("taps", "fft_size"), [(1, 2), (8, 16), (15, 16), (20, 256)])
def test_fft_convolution_and_its_gradients_equal_the_direct_sum(time, taps, fft_size):
    assert_same(lambda x, kernel: causal_fft_conv(x, kernel, fft_size), time, taps)


@pytest.mark.parametrize(("time", "taps"), [(1, 5), (3, 5), (33, 5), (9, 1)])
def test_short_convolution_and_its_gradients_equal_the_direct_sum(time, taps):
    assert_same(lambda x, kernel: causal_conv(x, kernel.flip(1)), time, taps)


def test_bfloat16_input_of_odd_length_is_convolved_in_float32():
    torch.manual_seed(0)
    x, kernel = torch.randn(2, 33, 3).bfloat16(), torch.randn(3, 8).bfloat16()
    torch.testing.assert_close(causal_fft_conv(x, kernel, 16), direct(x.float(), kernel.float()).bfloat16())


@pytest.mark.skipif(missing_compiler(torch.device("cpu")) is not None, reason="no C++ compiler")
@pytest.mark.skipif(torch.__version__ < "2.10", reason="torch 2.9 mispredicts this FFT's strides, and raises")
def test_inductor_keeps_the_long_kernels_gradient_between_two_short_convolutions():
    torch.manual_seed(0)
    x, short, long = (torch.randn(shape, requires_grad=True) for shape in ((2, 24, 8), (8, 3), (8, 6)))

    def gradients(function):
        return torch.autograd.grad(function().sin().sum(), (x, short, long))

    def layers():
        return causal_conv(causal_fft_conv(causal_conv(x, short) / 4, long, 16), short)

    torch.testing.assert_close(gradients(torch.compile(layers, fullgraph=True)), gradients(layers), rtol=0, atol=1e-3)


def test_a_compiled_forward_pass_hands_no_lazy_conjugate_to_the_backward_pass():
    """A CUDA graph rebuilds its outputs without the conjugate flag."""
    torch.compiler.reset()
    saved, (x, kernel) = [], (torch.randn(shape, requires_grad=True) for shape in ((2, 24, 8), (8, 6)))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        torch.compile(causal_fft_conv, backend="aot_eager_decomp_partition", fullgraph=True)(x, kernel, 16)
    assert saved and not any(tensor.is_conj() for tensor in saved)
