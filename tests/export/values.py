"""Inputs for programs, and the comparison of their results."""

import numpy as np

RNG = np.random.default_rng(0)
BATCHES = (1, 2, 7, 33)


def floats(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def close(got, expected, tolerance=2e-5):
    expected = np.asarray(expected)
    assert got.shape == expected.shape
    np.testing.assert_allclose(got.numpy(), expected, rtol=tolerance, atol=tolerance)
