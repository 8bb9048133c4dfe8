"""`evaluate` gives scikit-learn's and PyTorch's numbers for the whole data, at any batch size."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import expit, log_softmax, softmax
from sklearn import metrics as sk

import burnish as bn
from burnish import nn

from .common import At, bits, classes, fit, mlp, stateful
from .test_fit import Rows

F = torch.nn.functional
OF_CLASSES = ["accuracy", "precision", "recall", "f1"]


def scored(output, target, loss, metrics, size=16, **options):
    return bn.train.evaluate(
        nn.Identity(), (output, target), loss=loss, metrics=metrics, batch_size=size, **options
    )


def sklearn_scores(truth, guess, average):
    found = sk.precision_recall_fscore_support(truth, guess, average=average, zero_division=0)
    return dict(zip(OF_CLASSES, [np.mean(truth == guess), *found[:3]], strict=True))


def check(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-12)


def test_many_classes(device):
    rng = np.random.default_rng(0)
    # Class 4 is never right, class 0 is never guessed, and class 5 is neither.
    labels = np.sort(rng.integers(4, size=37))
    logits = rng.normal(size=(37, 6)) + 1.5 * np.eye(6)[labels] - [99, 0, 0, 0, 0, 99]
    found = scored(logits, labels, "cross_entropy", [*OF_CLASSES, "top2_accuracy", "top_9"])
    check(found, sklearn_scores(labels, logits.argmax(1), "macro"))
    top = sk.top_k_accuracy_score(labels, logits, k=2, labels=range(6))
    check(found, {"top2_accuracy": top, "top_9": 1})
    assert list(found) == ["loss", *OF_CLASSES, "top2_accuracy", "top_9"]
    assert {type(value) for value in found.values()} == {float}


@pytest.mark.parametrize("size", [1, 7, 100])
@pytest.mark.parametrize("form", ["labels", "column", "one-hot", "smoothed"])
def test_labels_in_any_form_and_batch_size(form, size):
    x, y = classes()
    hot = np.eye(4, dtype=int)[y]
    target = {"labels": y, "column": y[:, None], "one-hot": hot, "smoothed": 0.8 * hot + 0.05}[form]
    found = scored(x, target, "cross_entropy", OF_CLASSES, size)
    check(found, sklearn_scores(y, x.argmax(1), "macro"))
    shares = target if form == "smoothed" else hot
    assert found["loss"] == pytest.approx(-(shares * log_softmax(x, 1)).sum(1).mean(), rel=1e-6)


def own_loss(output, target):
    return output.mean()


BINARY = {
    "two logits": (lambda z: np.stack([-z, z], 1), "cross_entropy"),
    "a logit": (lambda z: z, "binary_cross_entropy_with_logits"),
    "a column of logits": (lambda z: z[:, None], nn.BCEWithLogitsLoss()),
    "a probability": (expit, "binary_cross_entropy"),
    "a regression": (lambda z: z + 0.5, "mse"),
    "a logit for the user's loss": (lambda z: z, own_loss),
}


@pytest.mark.parametrize("form", BINARY)
@pytest.mark.parametrize("dtype", [bool, np.int64, np.float64])
def test_two_classes_score_the_positive_one(form, dtype):
    rng = np.random.default_rng(0)
    # The first batches look like probabilities, and only later ones show that they are not.
    z = np.concatenate([rng.uniform(size=32), rng.normal(size=33)])
    labels = z + rng.normal(size=65) > 0.7
    output, loss = BINARY[form]
    dtype = np.int8 if form == "two logits" and dtype == np.float64 else dtype
    found = scored(output(z), labels.astype(dtype), loss, OF_CLASSES)
    check(found, sklearn_scores(labels, z > 0, "binary"))


@pytest.mark.parametrize("threshold", [0, 0.5, 0.8])
def test_outputs_from_0_to_1_for_the_users_loss_need_a_threshold(threshold):
    rng = np.random.default_rng(0)
    output, labels = rng.uniform(size=40), rng.integers(2, size=40)
    with pytest.raises(bn.ArgumentError, match=r"lies in \[0, 1\].*threshold=0.5"):
        scored(output, labels, own_loss, ["accuracy"])
    found = scored(output, labels, own_loss, OF_CLASSES, threshold=threshold)
    check(found, sklearn_scores(labels, output > threshold, "binary"))


def test_a_final_sigmoid_shows_that_outputs_are_probabilities():
    z, labels = np.array([-1.0, -2, 3]), np.array([0, 1, 1])
    found = bn.train.evaluate(nn.Sequential(nn.Sigmoid()), (z, labels), loss=own_loss, metrics="f1")
    check(found, {"f1": sk.f1_score(labels, z > 0)})


def test_logits_that_training_has_shown_are_logits_in_validation():
    model, labels = nn.Linear(1, 1, bias=False), np.ones(2)
    model.weight.assign(1)
    options = {"optimizer": bn.optim.SGD(model, lr=0), "loss": own_loss, "metrics": "accuracy"}
    history = fit(model, ([[-3.0], [3]], labels), validation=([[0.1], [0.4]], labels), **options)
    assert (history["accuracy"], history["val_accuracy"]) == ([0.5, 0.5], [1, 1])


def test_outputs_that_no_metric_can_read_do_not_cost_a_long_epoch():
    class Squashed(nn.Linear):
        def forward(self, x):
            return bn.sigmoid(super().forward(x * 0) - 5)

    options = {"loss": own_loss, "metrics": "accuracy", "batch_size": 1, "callbacks": At(101)}
    with pytest.raises(bn.ArgumentError, match="threshold"):
        fit(Squashed(1, 1), (np.ones((200, 1)), np.ones(200)), **options)


@pytest.mark.parametrize(
    ("output", "target", "loss"),
    [
        ([[np.nan, 0], [1, 0]], [0, 0], "cross_entropy"),
        ([[-np.inf, -np.inf], [1, 0]], [0, 0], "nll"),
        ([[0, np.nan], [1, 0]], [[0.0, 1], [1, 0]], "cross_entropy"),
        ([np.nan, 2], [0, 1], "binary_cross_entropy_with_logits"),
    ],
)
def test_an_output_that_is_nan_makes_each_metric_nan(output, target, loss):
    names = [*OF_CLASSES, *["top2"] * (np.ndim(output) > 1)]
    found = scored(np.array(output), np.array(target), loss, names)
    assert np.isnan([found[name] for name in names]).all()


def test_a_nan_in_an_ignored_row_does_not_count():
    found = scored(np.array([[np.nan, 0], [1, 0]]), np.array([-100, 0]), "nll", ["accuracy"])
    assert found["accuracy"] == 1


def test_losses_and_metrics_that_are_modules_are_evaluated_in_evaluation_mode():
    class Dropping(nn.Dropout):
        def forward(self, output, target):
            return super().forward(abs(output - target)).mean()

    (x, _), loss, metric = classes(), Dropping(), Dropping()
    found = scored(x, 0 * x, loss, {"again": metric})
    assert found == pytest.approx({"loss": abs(x).mean(), "again": abs(x).mean()})
    assert loss.training and metric.training


def test_a_teacher_in_the_loss_stays_in_evaluation_mode_during_training():
    class Distilling(nn.Module):
        def __init__(self):
            self.teacher = nn.Dropout().eval()

        def forward(self, output, target):
            return 0 * output.sum() + 2 * self.training + self.teacher.training

    history = fit(mlp(), loss=Distilling(), validation=classes())
    assert (history["loss"], history["val_loss"]) == ([2, 2], [0, 0])


def test_several_labels_in_a_row(device):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(32, 3))
    labels = (logits + rng.normal(size=(32, 3)) > 0.5).astype(int)
    found = scored(logits, labels, "binary_cross_entropy_with_logits", OF_CLASSES)
    check(found, sklearn_scores(labels, logits > 0, "macro"))
    with pytest.raises(bn.ArgumentError, match="several labels in a row"):
        scored(logits, labels, own_loss, ["accuracy"])
    found = scored(logits, labels, own_loss, OF_CLASSES, threshold=0)
    check(found, sklearn_scores(labels, logits > 0, "macro"))


@pytest.mark.parametrize("axis", [1, 2])
def test_sequences_count_each_label_that_is_not_ignored(axis):
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(9, 6, 4)), rng.integers(4, size=(9, 6))
    labels[:4] = labels[5, 2:] = -100
    found = scored(np.moveaxis(logits, 2, axis), labels, "cross_entropy", [*OF_CLASSES, "top1"], 4)
    logits, labels = logits[labels >= 0], labels[labels >= 0]
    check(found, sklearn_scores(labels, logits.argmax(1), "macro"))
    assert found["top1"] == found["accuracy"]
    assert found["loss"] == pytest.approx(sk.log_loss(labels, softmax(logits, 1)), rel=1e-6)


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("loss", ["cross_entropy", nn.CrossEntropyLoss(), own_loss])
def test_an_output_whose_classes_could_be_on_either_axis_needs_to_be_told(loss, axis):
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(9, 4, 4)), rng.integers(4, size=(9, 4))
    with pytest.raises(bn.ShapeError, match="axis 1 or 2; pass class_axis"):
        scored(logits, labels, loss, ["accuracy"])
    found = scored(logits, labels, loss, ["accuracy"], class_axis=axis)
    check(found, {"accuracy": np.mean(logits.argmax(axis) == labels)})


def test_a_batch_as_long_as_the_classes_are_many_is_read_as_those_before_it():
    rng = np.random.default_rng(0)
    outputs = [rng.normal(size=(2, length, 4)) for length in (3, 4)]
    batches = iter([(output, output.argmax(2)) for output in outputs])
    found = bn.train.evaluate(nn.Identity(), batches, loss="cross_entropy", metrics="accuracy")
    assert found["accuracy"] == 1


@pytest.mark.parametrize("form", [lambda *both: both, Rows], ids=["arrays", "dataset"])
@pytest.mark.parametrize("shape", [(9, 6, 4), (9, 4, 4), (9, 1, 4), (9, 2, 5, 4)])
@pytest.mark.parametrize("axis", [1, -1])
def test_one_hot_sequences_have_their_classes_where_they_add_up_to_1(form, shape, axis):
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=shape), rng.integers(4, size=shape[:-1])
    data = form(*(np.moveaxis(x, -1, axis) for x in (logits, np.eye(4)[labels])))
    found = bn.train.evaluate(nn.Identity(), data, loss="cross_entropy", metrics="accuracy")
    expected = sk.log_loss(labels.ravel(), softmax(logits, -1).reshape(-1, 4), labels=range(4))
    assert found == pytest.approx(
        {"loss": expected, "accuracy": np.mean(logits.argmax(-1) == labels)}
    )


def test_targets_that_add_up_to_1_along_both_axes_are_refused():
    with pytest.raises(bn.ShapeError, match="pass class_axis"):
        scored(np.ones((2, 3, 3)), np.stack([np.eye(3)] * 2), "cross_entropy", [])


def test_every_metric_leaves_out_what_the_loss_ignores():
    x, y = classes()
    found = scored(x, y, nn.CrossEntropyLoss(ignore_index=0), ["accuracy", "cross_entropy"])
    check(found, {"accuracy": np.mean(x.argmax(1) == y, where=y > 0)})
    expected = F.cross_entropy(torch.tensor(x), torch.tensor(y), ignore_index=0).item()
    assert found["cross_entropy"] == found["loss"] == pytest.approx(expected, rel=1e-6)


def test_a_constant_output_is_not_always_in_the_top_k():
    assert scored(np.zeros((8, 4)), np.arange(8) % 4, "cross_entropy", ["top2"])["top2"] == 0.5


def test_regression(device):
    rng = np.random.default_rng(0)
    output, target = rng.normal(size=(37, 2)), rng.normal(size=(37, 2)) * np.arange(37)[:, None]
    found = scored(output, target, "huber", ["mae", "rmse", "mse"])
    assert found == pytest.approx(
        {
            "loss": F.huber_loss(torch.tensor(output), torch.tensor(target)).item(),
            "mae": sk.mean_absolute_error(target, output),
            "rmse": sk.mean_squared_error(target, output) ** 0.5,
            "mse": sk.mean_squared_error(target, output),
        },
        rel=1e-6,
    )


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize(
    "name",
    [
        "cross_entropy",
        "nll",
        "binary_cross_entropy",
        "binary_cross_entropy_with_logits",
        "mse",
        "l1",
        "huber",
        "smooth_l1",
        "kl_div",
    ],
)
def test_each_loss_by_both_of_its_names(name):
    rng = np.random.default_rng(0)
    output, target = rng.uniform(size=(2, 37, 3))
    target = target.argmax(1) if name == "nll" else target
    function = getattr(F, name, None) or getattr(F, f"{name}_loss")
    expected = function(torch.tensor(output), torch.tensor(target)).item()
    for spelling in (name, f"{name}_loss"):
        assert scored(output, target, spelling, []) == {"loss": pytest.approx(expected, rel=1e-5)}


def test_the_users_metrics_are_weighted_and_named():
    def bias(output, target):
        return (output - target).mean()

    output, target = np.arange(37.0)[:, None] ** 2, np.ones(37)
    assert scored(output, target, "l1", [bias])["bias"] == pytest.approx(output.mean() - 1)
    found = scored(output, target, "l1", {"above": lambda a, b: a > b, "error": "mae"})
    assert found == pytest.approx(
        {"loss": found["error"], "above": 35 / 37, "error": found["loss"]}
    )


def test_the_users_loss_for_each_element_counts_by_the_elements():
    outputs = [np.full((2, 1), 4.0), np.ones((2, 3))]
    found = bn.train.evaluate(
        nn.Identity(), iter(zip(outputs, outputs, strict=True)), loss=bn.maximum
    )
    assert found["loss"] == np.concatenate(outputs, 1).mean()


def test_training_metrics_are_of_each_epoch_alone():
    model, (x, y) = mlp(), classes()
    before = model(x.astype(np.float32)).numpy().argmax(1)
    history = fit(model, batch_size=50, epochs=3, validation=(x, y), metrics=OF_CLASSES)
    check({name: history[name][0] for name in history}, sklearn_scores(y, before, "macro"))
    # With one batch, an epoch trains on what the one before validated.
    for name in ["loss", *OF_CLASSES]:
        assert history[name][1:] == pytest.approx(history[f"val_{name}"][:2], rel=1e-5)


def test_counts_stay_exact_beyond_float32():
    ones = np.ones((5, 2**22 + 1), np.int8)[..., None]
    found = scored(ones, ones, "binary_cross_entropy_with_logits", ["accuracy"], size=1)
    flipped = ones.copy()
    flipped[-1, -1] = 0
    worse = scored(ones, flipped, "binary_cross_entropy_with_logits", ["accuracy"], size=1)
    assert (found["accuracy"], worse["accuracy"]) == (1, (ones.size - 1) / ones.size)


def test_evaluate_and_predict_use_evaluation_mode_and_change_nothing(device):
    (model, _), (x, y) = stateful(), classes()
    expected = model.eval()(x.astype(np.float32)).numpy()
    model.train()[0].eval()
    before = bits(model), bn.random.get_state().tolist()
    assert_allclose(bn.train.predict(model, pd.DataFrame(x)).numpy(), expected, atol=1e-5)
    found = bn.train.evaluate(model, (x, y), loss="cross_entropy")
    assert found == {"loss": pytest.approx(sk.log_loss(y, softmax(expected, 1)), rel=1e-5)}
    assert (bits(model), bn.random.get_state().tolist()) == before
    assert [layer.training for layer in model] == [False, True, True, True, True]


def test_predict_takes_and_gives_several_tensors():
    class Both(nn.Module):
        def forward(self, a, b):
            return {"sum": a + b, "pair": (a, a * b)}

    a, b = np.arange(70.0), np.arange(70.0) % 3
    pieces = ((a[i : i + 9], b[i : i + 9]) for i in range(0, 70, 9))
    for x in ((a, b), {"b": b, "a": a}, bn.data.Loader((a, b), 8), pieces):
        found = bn.tree.map(bn.Tensor.tolist, bn.train.predict(Both(), x))
        assert found == {"sum": list(a + b), "pair": (list(a), list(a * b))}


def test_predict_keeps_no_more_of_a_batch_than_its_output():
    class First(nn.Linear):
        def forward(self, x):
            return bn.tanh(super().forward(x))[:, 0]

    def batches():
        for _ in range(10):
            yield bn.ones((8, 100, 1))
            used.append(bn.memory_stats()["in_use"])

    used = []
    outputs = bn.train.predict(First(1, 64), batches())
    assert used[-1] - used[1] <= outputs.nbytes


def test_a_model_that_reads_its_values_runs_uncompiled():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    x = -np.ones(3)
    with pytest.raises(bn.TraceError):
        bn.train.predict(Branching(), x)
    assert bn.train.predict(Branching(), x, compile=False).tolist() == [1, 1, 1]
    assert bn.train.evaluate(Branching(), (x, x), loss="l1", compile=False) == {"loss": 2}
