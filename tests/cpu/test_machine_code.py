"""The machine code for fused kernels gives the same bits as NumPy and the interpreter."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import burnish as bn
from cpu import programs
from ops.arrays import FLOAT32, special_values
from ops.compare import assert_equal, noting
from ops.modes import compiled

pytestmark = [pytest.mark.no_cover, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.mark.parametrize("first", range(0, 200, 20))
def test_random_programs(first):
    for seed in range(first, first + 20):
        programs.check(seed)


def test_each_step_on_each_pair_of_special_values():
    a, b = np.meshgrid(*[special_values(FLOAT32)] * 2)
    choices = [lambda xp, a, b, c, it=it: xp.where(it(a, b), a, c) for it in programs.COMPARISONS]
    for at, step in enumerate([*programs.SIMPLE, *choices, lambda xp, a, b, c: xp.sqrt(a)]):

        def function(a, b, xp=bn, step=step):
            return -step(xp, a * 2, b * 2, b * 3)

        for operands in (a, b), (a[0], b), (a, b[:, :1]):
            with noting(at, operands[0].shape, operands[1].shape):
                exact = function(*operands, np)
                assert_equal(compiled(function, *operands), exact, signed_zeros=True)


@pytest.mark.slow
@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64")
    or bn.device_info("cpu")["simd"] == "baseline",
    reason="no code is generated here",
)
def test_the_interpreter_gives_the_same_sums():
    def run(setting):
        command = [sys.executable, "-m", "cpu.programs", "200", "60"]
        variables = os.environ | {"BURNISH_CODEGEN": setting}
        *digests, size = subprocess.check_output(
            command, cwd=Path(__file__).parents[1], env=variables
        ).split()
        return digests, int(size)

    (generated, size), (interpreted, no_size) = run("1"), run("0")
    assert generated == interpreted
    assert size > 0 == no_size
