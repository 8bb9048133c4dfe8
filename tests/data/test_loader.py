"""What a loader puts in its batches, and in which order."""

from collections import namedtuple

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_array_equal
from scipy import stats

import burnish as bn
from burnish.data import Loader

Pair = namedtuple("Pair", "left right")


def order(loader):
    return [row for batch in loader for row in batch.tolist()]


@pytest.mark.parametrize("convert", [np.asarray, bn.asarray, torch.tensor, np.ndarray.tolist])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("rows", "batch_size"), [(10, 4), (8, 4), (3, 5), (2, 1)])
def test_batches_are_pytorchs(convert, drop_last, rows, batch_size):
    x, y = np.arange(rows * 6.0).reshape(rows, 2, 3), np.arange(rows)
    dataset = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
    theirs = torch.utils.data.DataLoader(dataset, batch_size, drop_last=drop_last)
    ours = Loader((convert(x), convert(y)), batch_size, drop_last=drop_last)
    assert len(ours) == len(theirs)
    for (a, b), (c, d) in zip(ours, theirs, strict=True):
        assert (a.dtype, b.dtype) == (bn.float32, bn.int64)
        assert (a.tolist(), b.tolist()) == (c.tolist(), d.tolist())


def test_only_float64_is_converted():
    names = ["float64", "float16", "uint8", "int32", "bool"]
    [batch] = Loader(tuple(np.ones(2, name) for name in names), device="cpu")
    assert [x.dtype.name for x in batch] == ["float32", *names[1:]]
    assert {str(x.device) for x in batch} == {"cpu"}


def test_a_strided_or_mapped_array_is_read(tmp_path):
    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    np.save(tmp_path / "x.npy", x)
    assert order(Loader(np.load(tmp_path / "x.npy", mmap_mode="r"), 3)) == x.tolist()
    assert order(Loader(x.T[::-2], 2)) == x.T[::-2].tolist()


@pytest.mark.parametrize("convert", [np.asarray, bn.asarray])
def test_shuffling_visits_each_row_once_and_keeps_rows_together(convert):
    rows = np.arange(50)
    loader = Loader((convert(rows), rows * 2), 8, shuffle=True, seed=0)
    x, y = (np.concatenate([t.numpy() for t in column]) for column in zip(*loader, strict=True))
    assert sorted(x) == rows.tolist() != x.tolist()
    assert_array_equal(y, x * 2)


def test_every_order_is_equally_likely():
    bn.random.seed(0)
    loader = Loader(np.arange(3), shuffle=True)
    _, counts = np.unique([order(loader) for _ in range(600)], axis=0, return_counts=True)
    assert len(counts) == 6
    assert stats.chisquare(counts).pvalue > 1e-3


def test_a_seed_fixes_each_epoch_and_leaves_the_global_stream():
    def epochs(seed):
        loader = Loader(np.arange(30), 7, shuffle=True, seed=seed)
        return [tuple(order(loader)) for _ in range(3)]

    state = bn.random.get_state().tolist()
    assert epochs(0) == epochs(0)
    assert len({*epochs(0), *epochs(1)}) == 6
    assert bn.random.get_state().tolist() == state


def test_without_a_seed_the_global_stream_fixes_the_order():
    loader = Loader(np.arange(30), 7, shuffle=True)

    def epochs(seed):
        bn.random.seed(seed)
        return [tuple(order(loader)) for _ in range(3)]

    assert epochs(0) == epochs(0)
    assert len({*epochs(0), *epochs(1)}) == 6


def test_drop_last_drops_different_rows_each_epoch():
    loader = Loader(np.arange(5), 4, shuffle=True, drop_last=True, seed=0)
    assert {row for _ in range(10) for row in order(loader)} == set(range(5))


def test_samples_of_a_dataset_are_stacked_field_by_field():
    class Dataset:
        def __len__(self):
            return 3

        def __getitem__(self, i):
            assert type(i) is int
            return {
                "pair": Pair(np.full(2, i / 2), bn.full(1, i)),
                "y": (i, [i, 1.5]),
                "id": f"#{i}",
            }

    first, last = Loader(Dataset(), 2)
    assert first["pair"].left.tolist() == [[0, 0], [0.5, 0.5]]
    assert first["pair"].left.dtype == bn.float32
    assert first["pair"].right.tolist() == [[0], [1]]
    assert [x.tolist() for x in last["y"]] == [[2], [[2, 1.5]]]
    assert (first["id"], last["id"]) == (["#0", "#1"], ["#2"])


def test_collate_fn_gets_samples_and_its_arrays_become_tensors():
    def pad(rows):
        width = max(map(len, rows))
        return np.array([row + [0.0] * (width - len(row)) for row in rows]), width

    [(x, width)] = Loader([[1.0], [2.0, 3.0]], collate_fn=pad)
    assert (x.tolist(), x.dtype, width) == ([[1, 0], [2, 3]], bn.float32, 2)
    sums = Loader((np.arange(3), np.ones(3)), 2, collate_fn=lambda s: [a + b for a, b in s])
    assert list(sums) == [[1, 2], [3]]


def test_arrays_in_their_own_order_leave_the_global_stream():
    state = bn.random.get_state().tolist()
    assert order(Loader(np.arange(3), num_workers=1)) == [0, 1, 2]
    assert bn.random.get_state().tolist() == state


def test_a_batch_keeps_its_values_when_the_array_changes():
    x = np.zeros(4, np.float32)
    [batch] = Loader(x)
    x += 1
    assert batch.tolist() == [0] * 4


def test_a_pytorch_dataset_is_read():
    dataset = torch.utils.data.TensorDataset(torch.arange(3.0), torch.arange(3))
    assert [(x.tolist(), y.tolist()) for x, y in Loader(dataset, 2)] == [([0, 1],) * 2, ([2],) * 2]


@pytest.mark.parametrize(
    ("data", "settings", "error", "text"),
    [
        ((np.ones(3), np.ones(4)), {}, bn.ShapeError, r"\[3, 4\]"),
        ((np.ones(3), 5), {}, bn.ShapeError, r"data\[1\].*scalar"),
        (([[1], [2, 3]],), {}, bn.ShapeError, "unequal"),
        ((np.array(["cat", "dog"]),), {}, bn.DTypeError, "real numbers"),
        ((np.ones((0, 3)), np.ones(0)), {}, bn.ShapeError, "empty"),
        (((np.ones(2), np.ones(2)), np.ones(2)), {}, bn.ShapeError, "side by side"),
        ((np.ones(2), None), {}, bn.DTypeError, r"data\[1\].*got None"),
        (({"x": np.ones(2)}, np.ones(2)), {}, bn.DTypeError, r"data\[0\].*got dict"),
        (np.array([[1.0, "2"]], object), {}, bn.DTypeError, "got str"),
        ([], {}, bn.ShapeError, "empty"),
        (scipy.sparse.csr_matrix((3, 3)), {}, bn.DTypeError, "toarray"),
        ((scipy.sparse.csr_matrix((3, 3)), np.ones(3)), {}, bn.DTypeError, "toarray"),
        ((), {}, bn.ArgumentError, "empty tuple"),
        ({"x": np.ones(3)}, {}, TypeError, "dict"),
        (iter([1]), {}, TypeError, "__len__"),
        ([np.ones((3, 2)), np.ones(3)], {}, bn.ShapeError, "tuple of them"),
        ([(1, 2), (1, 2, 3)], {}, bn.ArgumentError, "a tuple of 3"),
        ([{"x": None}], {}, bn.DTypeError, r"sample\.x"),
        (np.ones(3), {"batch_size": 0}, bn.ArgumentError, "batch_size"),
        (np.ones(3), {"batch_size": 1.5}, TypeError, "batch_size"),
        (np.ones(3), {"seed": -1}, bn.ArgumentError, "seed"),
        (np.ones(3), {"num_workers": -1}, bn.ArgumentError, "num_workers"),
        (np.ones(3), {"collate_fn": "pad"}, TypeError, "callable"),
        (np.ones(3), {"device": "cuda:99"}, bn.DeviceError, "cuda"),
    ],
)
def test_bad_input(data, settings, error, text):
    with pytest.raises(error, match=text):
        list(Loader(data, **settings))
