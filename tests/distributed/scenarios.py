"""Runs of `fit` that several ranks and one process should agree on.

Each takes the size of a batch, and the rank. Only rank 0 starts from the right weights.
"""

import numpy as np

import burnish as bn
from burnish import nn, optim
from train.common import At, classes, mlp

# With 4 rows for each rank, 49 leave a last batch of one row, and 54 one of six.
ROWS = 49


def _fit(rank, data, build=mlp, make=lambda m: optim.SGD(m, lr=0.1, momentum=0.9), **options):
    bn.random.seed(rank)
    model = build()
    losses = Losses()
    options = {"loss": "cross_entropy", "epochs": 2, "seed": 3, "verbose": False} | options
    callbacks = [losses, *options.pop("callbacks", ())]
    history = bn.train.fit(model, data, optimizer=make(model), callbacks=callbacks, **options)
    weights = {name: x.astype(bn.float64).numpy() for name, x in model.state_dict().items()}
    return {"history": dict(history), "steps": losses.seen, "weights": weights}


class Losses(bn.train.Callback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, run, loss):
        self.seen.append(loss.item())


def in_order(size, rank):
    return _fit(rank, classes(ROWS), batch_size=size, shuffle=False)


def shuffled_with_metrics(size, rank):
    options = {"metrics": ["accuracy", "f1"], "validation": classes(21, seed=1), "clip_norm": 0.5}
    return _fit(rank, classes(54), make=lambda m: optim.AdamW(m, 0.01), batch_size=size, **options)


def shuffled_by_the_global_stream(size, rank):
    return _fit(rank, classes(ROWS), batch_size=size, seed=None, compile=False)


def weighted_and_ignored_labels(size, rank):
    x, y = classes(ROWS)
    # The whole of one rank's first batch counts for nothing.
    y[4:8] = y[20:23] = -100
    loss = nn.CrossEntropyLoss(weight=bn.asarray([0.2, 1.0, 5.0]))
    return _fit(rank, (x, y), loss=loss, batch_size=size, shuffle=False, metrics=["recall"])


def accumulated(size, rank):
    return _fit(rank, classes(ROWS), batch_size=size, accumulate=3)


def fewer_rows_than_ranks(size, rank):
    options = {"validation": classes(1, seed=1), "metrics": ["accuracy"]}
    return _fit(rank, classes(3), batch_size=size, **options)


def in_float64(size, rank):
    x = classes(ROWS)[0]
    options = {"loss": lambda output, y: (output - y) ** 4, "metrics": ["rmse"], "clip_value": 0.3}
    return _fit(
        rank, (x, x[:, 0]), lambda: mlp(outputs=1).to("float64"), batch_size=size, **options
    )


def a_dataset_in_a_loader_twice(size, rank):
    samples = list(zip(*classes(ROWS), strict=True))
    loader = bn.data.Loader(samples, size, shuffle=True, drop_last=True, seed=5, num_workers=1)
    return {"first": _fit(rank, loader), "second": _fit(rank, loader, epochs=1)}


class Iterable:
    def __init__(self, batches):
        self._batches = batches

    def __iter__(self):
        return iter(self._batches)


def cut(data, size):
    return [tuple(x[i : i + size] for x in data) for i in range(0, len(data[0]), size)]


def batches_dealt_out(size, rank):
    options = {"validation": Iterable(cut(classes(9, seed=1), size)), "metrics": ["accuracy"]}
    return _fit(rank, Iterable(cut(classes(ROWS), size)), **options)


def shards_of_unequal_length(size, rank):
    """Rank 0 has three batches, rank 1 has one, and the others have none."""
    a, b, c, d = cut(classes(15), 4)
    if size == 4:
        return _fit(rank, Iterable({0: [a, c, d], 1: [b]}.get(rank, [])))
    return _fit(rank, Iterable([tuple(map(np.concatenate, zip(a, b, strict=True))), c, d]))


def stopped_by_one_rank(size, rank):
    stop = [At(2, lambda run: run.stop())] if size > 4 or rank == 1 else []
    return _fit(rank, classes(ROWS), batch_size=size, callbacks=stop)


def stopped_early(size, rank):
    def by_rank(run, logs):
        logs["mine"] = 1 if rank == 0 else -run.epoch

    callbacks = [
        by_rank,
        bn.train.ReduceOnPlateau("mine", mode="min", patience=1),
        bn.train.EarlyStopping(patience=2, min_delta=9),
    ]
    options = {"validation": classes(9, seed=1), "callbacks": callbacks, "epochs": 9}
    return _fit(rank, classes(ROWS), batch_size=size, **options)


SCENARIOS = [
    in_order,
    shuffled_with_metrics,
    shuffled_by_the_global_stream,
    weighted_and_ignored_labels,
    accumulated,
    fewer_rows_than_ranks,
    in_float64,
    a_dataset_in_a_loader_twice,
    batches_dealt_out,
    shards_of_unequal_length,
    stopped_by_one_rank,
    stopped_early,
]


def assert_follows_one_process(results, scenarios=SCENARIOS):
    """`results` has each rank's outcome of each scenario."""
    for scenario in scenarios:
        first, *rest = (each[scenario.__name__] for each in results)
        for other in rest:
            np.testing.assert_equal(other, first, err_msg=scenario.__name__)
        # A step rounds sums of at most 16 terms, and some twenty steps add their errors up.
        tolerance = 1e-12 if scenario is in_float64 else 2e-5
        alone = scenario(4 * len(results), 0)
        assert len(bn.tree.leaves(first)) == len(bn.tree.leaves(alone)), scenario.__name__
        for got, expected in zip(bn.tree.leaves(first), bn.tree.leaves(alone), strict=True):
            np.testing.assert_allclose(got, expected, 0, tolerance, err_msg=scenario.__name__)
