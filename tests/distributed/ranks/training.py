"""`fit` on several ranks. It leaves the outcome of each scenario in the folder that it is given."""

import collections
import contextlib
import csv
import io
import os
import sys
import warnings

import numpy as np
import pytest

import burnish as bn
from burnish import distributed as dist
from burnish import nn, optim
from burnish.train import _loop
from distributed.launch import leave, run_checks
from distributed.scenarios import SCENARIOS, Iterable, cut
from train.common import At, bits, classes, fit, mlp, stateful

dist.init()
RANK, SIZE, FOLDER = dist.rank(), dist.world_size(), sys.argv[1]


def assert_same_everywhere(*objects):
    for x in bn.tree.leaves([each.state_dict() for each in objects]):
        if not isinstance(x, str):
            assert len({row.tobytes() for row in dist.all_gather(x)}) == 1


def check_scenarios():
    leave(FOLDER, RANK, {scenario.__name__: scenario(4, RANK) for scenario in SCENARIOS})


def check_dropout_and_batch_norm_end_with_the_same_bits():
    model, opt = stateful(seed=RANK)
    # Rank 0's rate is taken too. The last batch has three rows, which one rank has to take.
    opt.lr = 0.01 * (RANK + 1)
    history = fit(model, classes(8 * SIZE + 3), optimizer=opt, batch_size=4, autocast=bn.float16)
    assert_same_everywhere(model, opt)
    assert history["lr"] == [0.01] * 2 and model[1].num_batches_tracked.item() == 6


def check_running_statistics_are_the_mean_of_each_ranks():
    x, y = classes(12 * SIZE)
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
    constant = np.array([0.1, -np.inf, np.nan], np.float32)
    model.register_buffer("constant", constant if RANK == 0 else np.zeros(3, np.float32))
    fit(model, (x, y), batch_size=4, shuffle=False, epochs=1)
    mean, var = np.zeros(4), np.ones(4)
    for step in x.reshape(3, SIZE, 4, 4):
        mean = 0.9 * mean + 0.1 * step.mean(1).mean(0)
        var = 0.9 * var + 0.1 * step.var(1, ddof=1).mean(0)
    np.testing.assert_allclose(model[0].running_mean, mean, rtol=0, atol=1e-6)
    np.testing.assert_allclose(model[0].running_var, var, rtol=0, atol=1e-6)
    assert model.constant.tobytes() == constant.tobytes()


def check_ranks_draw_their_own_numbers_and_read_their_own_rows():
    class Noting(nn.Module):
        def __init__(self):
            self.layer, self.drop, self.own = nn.Linear(1, 1), nn.Dropout(), bn.random.Generator(1)

        def forward(self, x):
            drawn.append([self.drop(bn.ones(64)), self.own.normal(4), x[:1, 1]])
            rows.extend(x[:, 0].tolist())
            return self.layer(x[:, :1])

    class Augmented:
        def __len__(self):
            return 4 * SIZE

        def __getitem__(self, row):
            return np.array([row, bn.random.uniform(()).item()]), 0.0

    for seed in (None, 7):
        drawn, rows = [], []
        bn.random.seed(0)
        model = Noting()
        before = bn.random.get_state().tolist()
        fit(model, Augmented(), loss="mse", epochs=1, batch_size=2, seed=seed, compile=False)
        for draws in dist.all_gather(drawn[0]):
            assert len({each.tobytes() for each in draws}) == SIZE
        assert sorted(dist.all_gather(np.array(rows)).ravel().tolist()) == list(range(4 * SIZE))
        after = dist.all_gather(bn.random.get_state()).tolist()
        assert after == [after[0]] * SIZE and (after[0] == before) == (seed is not None)


def check_only_rank_0_prints_and_writes():
    folder = os.path.join(FOLDER, f"written{RANK}")
    log, best = os.path.join(folder, "log.csv"), os.path.join(folder, "best.safetensors")
    callbacks = [bn.train.CSVLog(log), bn.train.KeepBest(best, "loss")]
    with contextlib.redirect_stdout(io.StringIO()) as shown, pytest.MonkeyPatch.context() as patch:
        # The clock of one rank says that it is always time to look and to save.
        patch.setattr(_loop, "LOOK_SECONDS", 0 if RANK == 1 else 1e9)
        patch.setattr(_loop, "SAVE_SECONDS", 0 if RANK == 1 else 1e9)
        history = fit(mlp(), callbacks=callbacks, checkpoint=folder, verbose=True)
    if RANK:
        assert not shown.getvalue() and not os.path.exists(folder)
        return
    assert shown.getvalue().count("Epoch") == 2
    assert sorted(os.listdir(folder)) == ["best.safetensors", "checkpoint.safetensors", "log.csv"]
    with open(log) as file:
        assert [float(row["loss"]) for row in csv.DictReader(file)] == history["loss"]


def check_evaluate_is_each_ranks_own():
    if RANK == 1:
        x = np.ones((5, 1))
        assert bn.train.evaluate(nn.Identity(), (x, 3 * x), loss="mse") == {"loss": 4}


def check_a_callback_that_changes_one_rank_is_undone():
    model = mlp()
    nudge = At(1, lambda run: model[0].bias.assign(RANK))
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit(model, callbacks=[nudge])
    assert ["rank 1 had other weights" in str(each.message) for each in caught] == [True][RANK:]
    assert_same_everywhere(model)


def check_all_diverge_at_one_step():
    x, y = classes(12 * SIZE)
    x[4 * SIZE + 5, 2] = np.nan
    (model, opt), before = stateful(), []
    watch = At(1, lambda run: before.append(bits(model, opt)))
    with pytest.raises(bn.train.Diverged, match=rf"at step 2 .* row {4 * SIZE + 5}, column 2"):
        fit(model, (x, y), optimizer=opt, batch_size=4, shuffle=False, callbacks=[watch])
    assert [bits(model, opt)] == before


def check_every_rank_names_a_disagreement():
    last = SIZE - 1
    differs, ranks = last == RANK, f"on rank 0 and .* on rank {last}"

    def refused(kind, text, model=None, *data, **options):
        with pytest.raises(kind, match=text):
            fit(model or mlp(), *data, **options)

    refused(bn.ShapeError, rf"'2.weight' is float32\(3, 8\) {ranks}", mlp(outputs=3 + differs))
    refused(bn.DTypeError, "float64", mlp().to("float64" if differs else "float32"))
    model = nn.Sequential(nn.Linear(4, 3), nn.ReLU() if differs else nn.Tanh())
    refused(bn.ArgumentError, rf"layer '1' is Tanh\(\) {ranks}", model)
    model = mlp()
    opt = optim.SGD(model, momentum=0.5 + differs / 4)
    refused(bn.ArgumentError, f"momentum is 0.5 {ranks}", model, optimizer=opt)
    if differs:
        model[0].freeze()
    refused(bn.ArgumentError, f"'0.weight' is trained {ranks}", model)
    refused(bn.ArgumentError, f"epochs is 2 {ranks}", epochs=2 + differs)
    refused(bn.ArgumentError, f"batch_size of data is 8 {ranks}", batch_size=8 + differs)
    refused(bn.ArgumentError, f"rows of data is 50 {ranks}", None, classes(50 + differs))
    refused(bn.ArgumentError, "validation is absent", validation=classes() if differs else None)
    refused(bn.ArgumentError, "checkpoint", checkpoint=FOLDER if differs else None)
    samples = list(zip(*classes(), strict=True))
    for data in (classes(), samples, collections.deque(samples)):
        part = bn.data.split(data, seed=int(differs))[0]
        refused(bn.ArgumentError, f"data has other rows on rank {last}", None, part)
    batches = cut(classes(), 4)
    parted = Iterable(batches[:5] + batches[5 + differs :])
    refused(bn.ArgumentError, "but now they differ", None, parted)
    # As a loader of PyTorch's that shuffles by another seed on each rank.
    shuffled = Iterable(batches[RANK:] + batches[:RANK])
    shuffled.dataset, shuffled.sampler = samples, range(len(samples))
    refused(bn.ArgumentError, "each row would count once for each rank", None, shuffled)
    refused(bn.ShapeError, "is empty", None, Iterable([]))
    short = bn.data.Loader(classes(6), 4, drop_last=True)
    refused(bn.ShapeError, f"{SIZE} ranks need {4 * SIZE} rows", None, short)
    refused(bn.FileError, "is a file", checkpoint=os.path.join(FOLDER, "rank0.pickle"))


run_checks(globals())
