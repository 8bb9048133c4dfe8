"""`fit` on several ranks follows one process, and resumes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import burnish as bn
from distributed import scenarios
from distributed.launch import left, mpirun, program, succeeded
from distributed.resumable import plain
from train.common import At, Crash, classes, mlp

pytestmark = pytest.mark.slow

FILE = "checkpoint.safetensors"
VERSION_2 = Path(__file__).parents[1] / "formats" / "checkpoint-v2.safetensors"


def by_pytorch(batch_size):
    """Return the weights after the scenario `in_order`."""
    bn.random.seed(0)
    model = mlp(torch.nn)
    model.load_state_dict({k: torch.tensor(x.numpy()) for k, x in mlp().state_dict().items()})
    opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x, y in scenarios.cut(classes(scenarios.ROWS), batch_size) * 2:
        opt.zero_grad()
        output = model(torch.tensor(x, dtype=torch.float32))
        torch.nn.functional.cross_entropy(output, torch.tensor(y)).backward()
        opt.step()
    return model.state_dict()


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_follow_one_process(ranks, tmp_path):
    shown = succeeded(mpirun(ranks, program("training", tmp_path)))
    assert shown.count("all checks passed") == ranks
    results = left(tmp_path, ranks)
    scenarios.assert_follows_one_process(results)
    for name, expected in by_pytorch(4 * ranks).items():
        np.testing.assert_allclose(results[0]["in_order"]["weights"][name], expected, 0, 2e-5)


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=0, atol=2e-5)


def test_resuming_on_as_many_ranks_and_on_another_number(tmp_path):
    # The first stops with gradients gathered. The second stops within one of the ranks' batches.
    with pytest.raises(Crash):
        plain(tmp_path / "theirs", 8, At(5), checkpoint_every=1, accumulate=3)
    with pytest.raises(Crash):
        plain(tmp_path / "theirs-still", 5, At(4), checkpoint_every=1, lr=0)
    assert succeeded(mpirun(2, program("resuming", tmp_path))).count("all checks passed") == 2

    # At a rate of 0, the history shows that each row was counted once, whatever the batches.
    still = plain(None, 8, lr=0)
    for finished in left(tmp_path, 2):
        assert_close(finished["theirs"], plain(None, 8, accumulate=3))
        assert_close(finished["theirs-still"], still)
    assert_close(plain(tmp_path / "ours", 8, At(3)), plain(None, 8))
    assert_close(plain(tmp_path / "ours-still", 5, At(3), lr=0), still)


def test_a_file_of_version_2_resumes(tmp_path):
    """The file is of `plain` on two ranks with batches of 4, after step 3."""
    assert bn.load(VERSION_2)["version"] == 2
    shutil.copy(VERSION_2, tmp_path / FILE)
    assert_close(plain(tmp_path, 8, At(3)), plain(None, 8))
