"""Winograd's convolution against PyTorch's in float64.

The entries are small whole numbers. The direct sum of those is exact and Winograd's is not, so the
rounding tells which one ran.
"""

import functools

import numpy as np
import pytest

import burnish as bn
from cpu.common import thread_count
from ops.arrays import FLOAT32, FLOAT64, cast, rng_for, whole
from ops.compare import assert_close, assert_equal, noting
from ops.layouts import STRIDED, channels_last, contiguous, lay_out
from ops.modes import compiled, eagerly, in_both_modes
from ops.pytorch import burnish_vjp, functional, on_arrays, torch_vjp
from plans import Plan

ENTRIES = whole(-2, 2)
# In epsilons of the largest result. The transforms magnify the terms of a tile, which then cancel.
ULPS = 48
DIRECTIONS = ("output", "gradient by the input", "gradient by the weight")

# The function, the shapes of the input and the weight, and the options.
CASES = {
    "whole tiles": ("conv2d", (2, 32, 16, 16), (32, 32, 3, 3), {"padding": 1}),
    "ragged": ("conv2d", (3, 35, 13, 15), (67, 35, 3, 3), {"padding": 1}),
    "no padding": ("conv2d", (2, 17, 21, 14), (31, 17, 3, 3), {}),
    "uneven padding": ("conv2d", (2, 33, 11, 13), (18, 33, 3, 3), {"padding": (0, 2)}),
    "padding beyond the window": ("conv2d", (2, 24, 12, 11), (29, 24, 3, 3), {"padding": 4}),
    "no batch": ("conv2d", (19, 23, 27), (21, 19, 3, 3), {"padding": 1}),
    "images smaller than a tile": ("conv2d", (37, 33, 3, 4), (31, 33, 3, 3), {"padding": 1}),
    "four taps": ("conv2d", (2, 21, 14, 17), (27, 21, 4, 4), {"padding": 2}),
    "five taps": ("conv2d", (2, 19, 13, 16), (23, 19, 5, 5), {"padding": 2}),
    "dilated": ("conv2d", (2, 29, 23, 22), (30, 29, 3, 3), {"padding": 2, "dilation": (2, 3)}),
    "one row of taps": ("conv2d", (2, 61, 7, 31), (63, 61, 1, 3), {"padding": (0, 1)}),
    "weights in groups": ("conv2d", (2, 259, 8, 11), (261, 259, 3, 3), {"padding": 1}),
    "tiles in slices": ("conv2d", (5, 17, 51, 50), (19, 17, 3, 3), {"padding": 1}),
    "one axis": ("conv1d", (3, 61, 203), (62, 61, 3), {"padding": 1}),
    "one axis and five taps": ("conv1d", (2, 125, 151), (127, 125, 5), {"dilation": 2}),
    "three axes": ("conv3d", (2, 17, 5, 11, 12), (19, 17, 3, 3, 3), {"padding": 1}),
    "dilated planes": (
        "conv3d",
        (1, 18, 7, 12, 11),
        (31, 18, 2, 3, 3),
        {"padding": (2, 1, 1), "dilation": (3, 1, 1)},
    ),
    "transposed": ("conv_transpose2d", (2, 31, 14, 13), (22, 31, 3, 3), {"padding": 1}),
    "transposed and dilated": (
        "conv_transpose2d",
        (2, 30, 20, 19),
        (27, 30, 3, 3),
        {"dilation": 2, "output_padding": 1},
    ),
}
every_case = pytest.mark.parametrize("name", CASES)


class Convolution:
    """A case's operands, and its exact output and gradients."""

    def __init__(self, name, layout=contiguous, spoil=lambda x, weight: None):
        self.function, image, weight, self.options = CASES[name]
        rng, bias = rng_for(name), weight[:1]
        if "transpose" in self.function:
            weight = (weight[1], weight[0], *weight[2:])
        drawn = [ENTRIES(rng, shape, FLOAT32) for shape in (image, weight, bias)]
        spoil(*drawn[:2])
        self.arrays, self.tensors = zip(*(lay_out(layout, it) for it in drawn), strict=True)

        def draw_cotangent(shape):
            array, self.cotangent = lay_out(layout, ENTRIES(rng, shape, FLOAT32))
            return array

        self.exact = torch_vjp(self.within(functional), self.arrays, draw_cotangent)[1][:3]

    def within(self, library):
        return functools.partial(getattr(library, self.function), **self.options)

    def results(self, run=eagerly):
        return run(burnish_vjp(self.within(bn.nn.functional)), self.cotangent, *self.tensors)[:3]

    def check(self, run=eagerly):
        """Gives the directions that were rounded."""
        rounded = []
        for direction, result, exact in zip(DIRECTIONS, self.results(run), self.exact, strict=True):
            with noting(direction):
                assert_close(result, exact, FLOAT32, ULPS)
            if not np.array_equal(result, exact, equal_nan=True):
                rounded.append(direction)
        return tuple(rounded)


@in_both_modes
@every_case
def test_all_three_directions(name, run):
    assert Convolution(name).check(run) == DIRECTIONS


@pytest.mark.parametrize("layout", STRIDED)
@pytest.mark.parametrize("name", ["no padding", "one axis", "three axes"])
def test_strided_operands(name, layout):
    assert Convolution(name, layout).check() == DIRECTIONS


@in_both_modes
@pytest.mark.parametrize("name", ["ragged", "one axis", "transposed"])
def test_the_highest_precision_is_the_direct_sum(name, run):
    case = Convolution(name)
    with bn.precision(conv="highest"):
        assert case.check(run) == ()


def test_a_compiled_function_follows_the_precision():
    case = Convolution("whole tiles")
    convolve = bn.jit(case.within(bn.nn.functional))
    for conv in ["tf32"] * 3 + ["highest", "tf32", "highest"]:
        with bn.precision(conv=conv):
            assert np.array_equal(convolve(*case.tensors), case.exact[0]) == (conv == "highest")


def test_float64_is_the_direct_sum():
    case = Convolution("whole tiles")
    result = case.within(bn.nn.functional)(*(x.astype(FLOAT64) for x in case.tensors))
    assert_equal(result, case.exact[0])


@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"stride": (1, 2)}, {"groups": 2}, {"groups": 32}], ids=str
)
def test_strides_and_groups(options):
    rng, shapes = rng_for(options), [(2, 32, 17, 18), (32, 32 // options.get("groups", 1), 3, 3)]
    arrays = [ENTRIES(rng, shape, FLOAT32) for shape in shapes]
    cotangent, expected = torch_vjp(
        functools.partial(functional.conv2d, **options),
        arrays,
        functools.partial(ENTRIES, rng, dtype=FLOAT32),
    )
    both = burnish_vjp(functools.partial(bn.nn.functional.conv2d, **options))
    for result, exact in zip(eagerly(both, cotangent, *arrays), expected, strict=True):
        assert_close(result, exact, FLOAT32, ULPS)


@pytest.mark.parametrize("name", ["ragged", "weights in groups", "tiles in slices", "three axes"])
def test_any_number_of_threads_gives_the_same_bits(name):
    case = Convolution(name)
    with thread_count(1):
        alone = case.results()
    for count in (2, 3, 7):
        with thread_count(count), noting(count):
            for result, expected in zip(case.results(), alone, strict=True):
                assert_equal(result, expected.numpy())


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["no padding", "one axis and five taps", "tiles in slices"])
def test_a_special_input_spoils_only_the_sums_that_it_is_in(name, value):
    def spoil(x, weight):
        x.flat[[x.size // 2, -1]] = value

    case = Convolution(name, spoil=spoil)
    assert 0.5 < np.isfinite(case.exact[0]).mean() < 1
    assert case.check() == ("gradient by the input",)


def test_a_special_weight_or_cotangent_spoils_only_the_sums_that_it_is_in():
    case = Convolution("no padding", spoil=lambda x, weight: weight.put(100, np.inf))
    assert_equal(case.results()[0], case.exact[0], FLOAT32)

    case = Convolution("no padding")
    cotangent = case.cotangent.numpy().copy()
    cotangent[1, 30, 9, 5], cotangent[0, 0, 0, 0] = np.nan, -np.inf
    case.cotangent = bn.asarray(cotangent)
    case.exact = torch_vjp(case.within(functional), case.arrays, lambda _: cotangent)[1][:3]
    assert case.check() == ("output",)


def test_terms_that_overflow_only_in_the_transform():
    x, weight = np.zeros((2, 32, 16, 16), FLOAT32), ENTRIES(rng_for(), (32, 32, 3, 3), FLOAT32)
    x[1, 5, 6, 6] = 2.0**126
    assert_equal(
        bn.nn.functional.conv2d(x, weight), on_arrays(functional.conv2d)(x, weight), FLOAT32
    )


TAILS = {
    "relu": lambda f, y, x: f.relu(y),
    "residual": lambda f, y, x: f.relu(y + x),
    "by channel": lambda f, y, x: f.leaky_relu(y * x[0, :, :1, :1] + 1, 0.5),
}


@pytest.mark.parametrize("special", [0, np.nan, -np.inf])
@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("dilation", [1, 2])
def test_a_tail_runs_once_on_each_output(dilation, tail, special):
    def block(f, x, weight, bias):
        # A temporary, whose memory the tail's result could take.
        x = f.max_pool2d(x, (1, 2), 1)
        return TAILS[tail](f, f.conv2d(x, weight, bias, padding=dilation, dilation=dilation), x)

    shapes = [(3, 35, 22, 23), (35, 35, 3, 3), (35,)]
    arrays = [ENTRIES(rng_for(shape), shape, FLOAT32) for shape in shapes]
    arrays[0][2, 7, 11, 12:14] = special
    exact = on_arrays(functools.partial(block, functional))(*arrays)
    ours = functools.partial(block, bn.nn.functional)
    tensors = [lay_out(channels_last, array)[1] for array in arrays]
    assert any(kind.startswith("conv+bias+") for kind in Plan(ours, *tensors).kinds)
    result = compiled(ours, *tensors)
    assert_close(result, exact, FLOAT32, ULPS)
    assert np.array_equal(result, exact, equal_nan=True) == (special != 0)


@pytest.mark.parametrize("special", [0, np.nan])
def test_a_tail_that_updates_state_runs_once(special):
    x, weight = (ENTRIES(rng_for(), s, FLOAT32) for s in [(2, 32, 16, 16), (32, 32, 3, 3)])
    x[1, 3, 8, 8] = special
    convolve = functools.partial(bn.nn.functional.conv2d, padding=1)
    cotangent, (y, _, dw) = torch_vjp(
        functools.partial(functional.conv2d, padding=1), (x, weight), np.ones
    )
    x, weight, cotangent = (bn.asarray(cast(it, FLOAT32)) for it in (x, weight, cotangent))
    outputs, gradients = (
        lay_out(channels_last, np.zeros_like(it, FLOAT32))[1] * 1 for it in (y, dw)
    )

    @bn.jit
    def accumulate(x):
        output, pull_back = bn.vjp(lambda weight: convolve(x, weight), weight)
        outputs.assign(outputs + output)
        gradients.assign(gradients + pull_back(cotangent)[0])

    for _ in range(4):
        accumulate(x)
    assert_close(outputs, 4 * y, FLOAT32, ULPS)
    assert_close(gradients, 4 * dw, FLOAT32, ULPS)


@pytest.mark.parametrize("name", ["no padding", "five taps"])
def test_the_error_on_random_floats(name):
    _, image, weight, options = CASES[name]
    arrays = [cast(rng_for(shape).normal(size=shape), FLOAT32) for shape in (image, weight)]
    exact = on_arrays(functional.conv2d)(*arrays, **options)
    error = bn.nn.functional.conv2d(*arrays, **options).numpy() - exact
    assert error.std() < 1e-6 * exact.std()
