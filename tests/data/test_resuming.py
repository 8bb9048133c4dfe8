"""A loader that is restored from its state carries on as one that was never stopped."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import burnish as bn
from burnish.data import Loader
from data.datasets import noisy, plain

FORMATS = Path(__file__).parents[1] / "formats"


def epochs(loader, count):
    for _ in range(count):
        yield from loader


@pytest.mark.parametrize("data", [np.arange(10), noisy(10)], ids=["array", "augmented"])
@pytest.mark.parametrize("seed", [None, 5])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("before", "after"), [(0, 0), (2, 0), (1, 3)])
def test_a_restart_after_any_batch_gives_the_same_bits(data, seed, shuffle, before, after):
    def make(workers):
        return Loader(data, 4, shuffle=shuffle, seed=seed, num_workers=workers)

    bn.random.seed(0)
    loader, unbroken, saved = make(before), [], []
    for batch in epochs(loader, 3):
        unbroken += plain([batch])
        saved.append((json.dumps(loader.state_dict()), bn.random.get_state()))
    assert len(unbroken) == 9

    for done, (state, stream) in enumerate(saved, 1):
        bn.random.seed(99)
        if seed is None:
            bn.random.set_state(stream)
        restored = make(after)
        restored.load_state_dict(json.loads(state))
        epochs_ended = (done - 1) // 3
        assert plain(epochs(restored, 3 - epochs_ended)) == unbroken[done:]


@pytest.mark.parametrize("ended", [0, 2])
def test_a_state_from_between_epochs_starts_the_next_with_its_seed(ended, tmp_path):
    loader = Loader(noisy(10), 4, shuffle=True, seed=1)
    list(epochs(loader, ended))
    bn.save(tmp_path / "loader", loader.state_dict())
    restored = Loader(noisy(10), 4, shuffle=True, seed=2)
    restored.load_state_dict(bn.load(tmp_path / "loader"))
    assert plain(epochs(restored, 2)) == plain(epochs(loader, 2))


def test_between_epochs_the_batch_size_may_change():
    loader, larger = (Loader(np.arange(10), size, shuffle=True, seed=1) for size in (2, 10))
    list(loader)
    larger.load_state_dict(loader.state_dict())
    assert plain(larger) == [[row for batch in plain(loader) for row in batch]]


def test_resuming_fetches_no_row_that_was_handed_over():
    fetched = []

    class Counted(list):
        def __getitem__(self, position):
            fetched.append(position)
            return position

    loader = Loader(Counted(range(10)), 4)
    list(itertools.islice(loader, 2))
    loader.load_state_dict(loader.state_dict())
    list(loader)
    assert fetched == list(range(10))


def test_a_restored_state_can_be_taken_again_before_the_next_batch():
    loader, restored = (Loader(np.arange(10), 4, shuffle=True) for _ in range(2))
    next(iter(loader))
    restored.load_state_dict(loader.state_dict())
    assert restored.state_dict() == loader.state_dict()


def test_without_a_load_the_pass_after_a_break_is_a_whole_epoch():
    loader = Loader(np.arange(5), 2)
    next(iter(loader))
    assert plain(loader) == [[0, 1], [2, 3], [4]]


def test_a_state_of_version_1_is_read():
    loader = Loader(np.arange(10), 4)
    state = json.loads((FORMATS / "loader-v1.json").read_text())
    loader.load_state_dict(state)
    assert loader.state_dict() == state
    assert plain(loader) == [[4, 5, 6, 7], [8, 9]]


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda s: s.update(version=2), "upgrade Burnish"),
        (lambda s: s.pop("key"), "lacks 'key'"),
        (lambda s: s.update(batches=-1), "'batches' must be an int"),
        (lambda s: s.update(batches=4), "an epoch has 3 batches"),
        (lambda s: s.update(seed="1"), "'seed' must be an int"),
        (lambda s: s.update(rows=11), "rows was 11 and is 10"),
        (lambda s: s.update(batch_size=2, shuffle=False), "batch_size was 2.*shuffle was False"),
    ],
)
def test_a_failed_load_changes_nothing(change, text):
    loader, other = (Loader(np.arange(10), 4, shuffle=True, seed=seed) for seed in (0, 1))
    next(iter(other))
    before, state = loader.state_dict(), other.state_dict()
    change(state)
    with pytest.raises(bn.FormatError, match=text):
        loader.load_state_dict(state)
    assert loader.state_dict() == before
