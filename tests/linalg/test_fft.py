"""`burnish.fft` at every short length and at awkward long ones, and its rarer arguments."""

import math

import numpy as np
import pytest
import torch

import burnish as bn
from ops.arrays import COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, ordinary, real_part, rng_for, widen
from ops.compare import assert_close, assert_equal, noting, raises
from ops.modes import in_both_modes

pytestmark = pytest.mark.filterwarnings("ignore:.* runs on the CPU")

OF_REAL, TO_REAL = ["rfft", "ihfft"], ["irfft", "hfft"]
# Primes, a prime's square, and lengths with one large factor each take another algorithm.
LENGTHS = [*range(1, 40), 97, 121, 1009, 2 * 1013, 4096, 10_007]


@pytest.mark.parametrize("dtype", [COMPLEX64, COMPLEX128], ids=str)
@pytest.mark.parametrize("name", ["fft", "ifft", *OF_REAL, *TO_REAL])
def test_any_length(name, dtype):
    for n in LENGTHS:
        x = ordinary(rng_for(n), (2, n), real_part(dtype) if name in OF_REAL else dtype)
        expected = getattr(np.fft, name)(widen(x), n)
        result = real_part(dtype) if name in TO_REAL else dtype
        with noting(n):
            assert_close(getattr(bn.fft, name)(x, n), expected, result, 4 + math.log2(n))


@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn", "irfftn"])
def test_repeated_axes_and_lengths_without_axes(name):
    x = ordinary(rng_for(name), (3, 4, 4), FLOAT64)
    ours, theirs = getattr(bn.fft, name), getattr(np.fft, name)
    for given, meant in [
        ({"axes": (1, 1, 2)}, {}),
        ({"s": (2, 5)}, {"axes": (1, 2)}),
        ({"s": (2, -1), "axes": (0, 2), "norm": None}, {}),
    ]:
        expected = theirs(x, **given, **meant)
        assert_close(ours(x, **given), expected, expected.dtype, 8)


def test_no_axes():
    assert_equal(bn.fft.fftn([1, 2], axes=()), [1, 2], COMPLEX64)
    assert_equal(bn.fft.ifftn(np.float64(3).reshape(())[...]), 3, COMPLEX128)
    assert_equal(bn.fft.fftshift(bn.asarray(3.0)), 3, FLOAT32)
    for name in ("rfftn", "irfftn"):
        with raises(bn.ShapeError, name, ["axis"]):
            getattr(bn.fft, name)([1.0, 2.0], axes=())


def test_an_empty_axis_can_be_padded(device):
    assert_equal(bn.fft.fft(bn.zeros((2, 0)), n=3), np.zeros((2, 3), COMPLEX64))


def test_one_term_needs_its_length():
    with raises(bn.ShapeError, "irfft", ["(1,)", "length"]):
        bn.fft.irfft([1.0])


@pytest.mark.parametrize("n", [4, 5])
def test_terms_that_must_be_real_lose_their_imaginary_parts(n):
    half = np.array([1 + 1e30j, 2 - 1j, 3 + (1e30j if n == 4 else 1j)])
    assert_close(bn.fft.irfft(half, n), np.fft.irfft(half, n), FLOAT64, 8)


def test_nan_stays_in_its_row():
    spectrum = bn.fft.fft([[1.0, np.nan, 3.0], [1.0, 1.0, 1.0]]).numpy()
    assert np.isnan(spectrum[0]).all() and spectrum[1].tolist() == [3, 0, 0]


@pytest.mark.parametrize("name", ["fft", "rfft", "irfft", "fftfreq"])
def test_huge_lengths_are_refused(name):
    arguments = (2**50,) if name == "fftfreq" else ([1.0, 2.0], 2**50)
    with raises(bn.OutOfMemory, name):
        getattr(bn.fft, name)(*arguments)


def test_frequencies_go_to_the_device_asked_for(gpu):
    for function in (bn.fft.fftfreq, bn.fft.rfftfreq):
        assert (function(4).device, str(function(4, device="cpu").device)) == (gpu, "cpu")


def filtered_power(xp, x):
    spectrum = xp.fft.rfft(x, n=9)
    signal = xp.fft.irfft(spectrum * spectrum, n=9, norm="ortho")
    return (xp.abs(xp.fft.fftn(signal)) * xp.arange(9)).sum()


@in_both_modes
def test_two_derivatives_of_a_real_function_match_pytorch(run, device):
    x, direction = ordinary(rng_for(), (2, 2, 6), FLOAT64)
    theirs = torch.tensor(x, requires_grad=True)
    (first,) = torch.autograd.grad(filtered_power(torch, theirs), theirs, create_graph=True)
    (second,) = torch.autograd.grad(first, theirs, torch.tensor(direction))
    gradient = bn.grad(lambda x: filtered_power(bn, x))
    # Six transforms and then twelve, each within the 4 + log2(n) ulps of the op table.
    assert_close(run(gradient, x), first.detach().numpy(), FLOAT64, 6 * 8)
    curvature = bn.grad(lambda x: (gradient(x) * direction).sum())
    assert_close(run(curvature, x), second.numpy(), FLOAT64, 12 * 8)
