"""The CPU kernels at each SIMD level that this processor has, and with other thread counts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import burnish as bn
from compiler import test_joins
from cpu.common import thread_count
from ops import test_convolution, test_matmul, test_reductions, test_values
from ops.modes import compiled
from ops.table import BY_NAME

LEVELS = ["baseline", "avx2", "avx512"]
REPRESENTATIVE = [
    "test_kernels.py::test_the_level_is_no_higher_than_was_asked_for",
    "test_accuracy.py",
    "test_special_values.py::test_every_combination_of_special_values",
    "test_special_values.py::test_casts_between_every_two_dtypes",
    "test_reductions.py::test_a_single_deciding_element_is_found_wherever_it_is",
    "test_reductions.py::test_large_sums_count_each_element_once",
    "test_matmul.py::test_every_pair_of_edge_sizes",
    "test_matmul.py::test_a_bias_and_an_activation_after_a_product",
    "test_matmul.py::test_skinny_products_and_their_endings",
    "test_matmul.py::test_a_batch_of_single_columns_shares_one_bias",
    "test_convolution.py::test_depthwise_convolutions",
    "test_convolution.py::test_a_tail_and_special_values_after_a_convolution",
    "test_convolution.py::test_tails_after_both_gradients",
    "test_convolution.py::test_random_convolutions",
    "test_convolution.py::test_random_pooling",
    "test_convolution.py::test_chains_of_layers",
    "../cpu/test_convolution.py::test_groups_that_share_a_vector",
    "../cpu/test_convolution.py::test_a_frozen_norm_and_a_clamp_after_a_convolution",
    "../cpu/test_machine_code.py::test_random_programs",
    "../cpu/test_machine_code.py::test_each_step_on_each_pair_of_special_values",
    "../cpu/test_math.py",
    "../cpu/test_packed.py::test_each_call_gives_the_bits_of_the_first",
    "../cpu/test_products.py",
    "../cpu/test_sums.py",
    "../cpu/test_winograd.py",
    "../nn/test_attention_kernels.py::test_ragged_sizes",
    "../nn/test_attention_variants.py::test_a_mask_comes_after_the_cap_and_within_the_window",
    "../nn/test_attention_variants.py::test_the_gradient_drops_what_the_output_dropped",
    "../nn/test_attention_few_queries.py",
    "../quantize/test_kernels.py",
]
ON_THE_CPU = ["-m", "not (cuda or vulkan or metal)", *REPRESENTATIVE]


@pytest.fixture
def device():
    """Overrides the fixture that runs each test on every device. Its sums are exact too."""
    with bn.use_device("cpu"), bn.precision(conv="highest"):
        yield


def level_in_use():
    name = bn.device_info("cpu")["simd"]
    return LEVELS.index("baseline" if name == "neon" else name)


def test_the_level_is_no_higher_than_was_asked_for():
    assert level_in_use() <= LEVELS.index(os.environ.get("BURNISH_SIMD", LEVELS[-1]))


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS[: max(level_in_use(), 1)])
def test_lower_simd_levels(level):
    """The level is read once, at import, so each needs a process of its own."""
    finished = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *ON_THE_CPU],
        cwd=Path(__file__).parent,
        env={**os.environ, "BURNISH_SIMD": level},
        capture_output=True,
        text=True,
        check=False,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr


@pytest.fixture(params=[1, 3])
def threads(request):
    with thread_count(request.param):
        yield request.param


def test_other_thread_counts(threads):
    assert bn.get_num_threads() == threads
    for name in ("add", "tanh", "where", "concat", "take", "permute_dims", "cross_entropy"):
        test_values.test_sizes_around_threading(BY_NAME[name])
    for shape in test_reductions.LARGE:
        test_reductions.test_large_sums_count_each_element_once(shape)
    test_reductions.test_a_single_deciding_element_is_found_wherever_it_is(140_001, compiled)
    for sizes in test_matmul.LARGE:
        test_matmul.test_large_and_lopsided_products(*sizes)
    for name in ("first layer", "second layer", "depthwise", "one large image"):
        test_convolution.test_kinds_of_convolution(name, compiled)
    test_matmul.test_skinny_products_and_their_endings("shared among threads")
    test_convolution.test_depthwise_convolutions()
    test_convolution.test_a_tail_and_special_values_after_a_convolution(19, 1)
    test_joins.test_updates_of_any_size_are_one_launch_in_place(snapshots=False)
    test_joins.test_more_maps_than_a_kernel_has_operands()
