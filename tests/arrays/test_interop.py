"""Libraries that are written for the Array API take our tensors as they are."""

import os
import subprocess
import sys

import numpy as np
import pytest
from einops import array_api as einops

import burnish as bn
from ops.compare import assert_equal

# SciPy reads its switch when it is first imported, so this needs a process of its own.
SCIKIT_LEARN = """
import numpy as np
import sklearn
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

import burnish as bn

def results(x, y):
    pca, ridge = PCA(3, svd_solver="full").fit(x), Ridge(alpha=0.5, solver="svd").fit(x, y)
    return [
        pca.components_,
        pca.explained_variance_,
        pca.inverse_transform(pca.transform(x)),
        PCA(3).fit_transform(x),
        ridge.coef_,
        ridge.predict(x),
    ]

rng = np.random.default_rng(0)
x = rng.standard_normal((60, 5)) * [5, 4, 3, 2, 1] + 1
y = x @ rng.standard_normal(5) + rng.standard_normal(60)
expected = results(x, y)
for dtype in (bn.float32, bn.float64):
    with sklearn.config_context(array_api_dispatch=True):
        found = results(bn.asarray(x, dtype), bn.asarray(y, dtype))
    for ours, theirs in zip(found, expected, strict=True):
        assert isinstance(ours, bn.Tensor) and ours.dtype == dtype, ours
        # Each result is a sum over the 60 samples.
        bound = 60 * bn.finfo(dtype).eps * np.abs(theirs).max()
        np.testing.assert_allclose(ours.numpy(), theirs, rtol=0, atol=bound)
print("matched", len(found))
"""


@pytest.mark.slow
def test_scikit_learn_fits_pca_and_ridge():
    child = subprocess.run(
        [sys.executable, "-c", SCIKIT_LEARN],
        env=os.environ | {"SCIPY_ARRAY_API": "1"},
        capture_output=True,
        text=True,
    )
    assert child.stdout == "matched 6\n", child.stderr


def test_einops(device):
    a = np.arange(48, dtype=np.float32).reshape(2, 4, 6)
    x = bn.asarray(a)
    tiles = einops.rearrange(x, "b h (w p) -> (b p) w h", p=2)
    assert_equal(tiles, a.reshape(2, 4, 3, 2).transpose(0, 3, 2, 1).reshape(4, 3, 4))
    assert_equal(einops.reduce(x, "b (h 2) w -> h b", "max"), a.reshape(2, 2, 12).max(2).T)
    assert_equal(einops.repeat(x, "b h w -> b (h 3) w"), a.repeat(3, axis=1))
    assert_equal(einops.rearrange([x, x + 1], "n b h w -> b h w n"), np.stack([a, a + 1], -1))
    packed, shapes = einops.pack([x, x[:, 0]], "b * w")
    assert_equal(packed, np.concatenate([a, a[:, :1]], 1))
    assert_equal(einops.unpack(packed, shapes, "b * w")[1], a[:, 0])
    assert np.array_equal(einops.asnumpy(x.to("cpu")), a)


def test_einops_under_transforms():
    def pooled(x):
        return einops.reduce(x, "(h 2) w -> h", "mean").sum()

    gradients = bn.jit(bn.vmap(bn.grad(pooled)))(bn.ones((3, 4, 2)))
    assert_equal(gradients, np.full((3, 4, 2), 0.25, np.float32))
