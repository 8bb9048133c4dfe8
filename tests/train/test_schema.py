"""A model reads every table by the columns, categories and labels that it was fitted on."""

import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_allclose
from sklearn.metrics import accuracy_score

import burnish as bn
from burnish import nn
from burnish.train import evaluate, forget_schema, predict, schema

from .common import At, Crash, bits, fit

PLANS, LABELS = ["pro", "basic", "plus"], ["churn", "stay", "upgrade"]
AGES, CODES = np.linspace(-1, 1, 24), np.arange(24) % 3
NUMBERS = np.stack([AGES, CODES], 1)
FRAME = pd.DataFrame({"age": AGES, "plan": pd.Categorical.from_codes(CODES, PLANS)})
TEXT = np.array(LABELS)[2 - CODES]


def net():
    bn.random.seed(0)
    return nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 3))


@pytest.fixture
def model():
    fit(fitted := net(), (FRAME, TEXT))
    return fitted


def assert_reads(model, request, rows=slice(None)):
    expected = model(NUMBERS[rows].astype(np.float32)).numpy()
    assert_allclose(predict(model, request).numpy(), expected, atol=1e-6)


def as_csv(frame, **options):
    return io.BytesIO(frame.to_csv(**options).encode("utf-8-sig"))


@pytest.mark.parametrize(
    "labels",
    [
        TEXT,
        TEXT.astype(object),
        TEXT.tolist(),
        TEXT[:, None],
        pd.Series(TEXT),
        pd.DataFrame({"outcome": TEXT}),
        pl.Series(TEXT),
        pl.Series(TEXT, dtype=pl.Categorical),
    ],
)
def test_text_labels_are_classes_in_sorted_order(labels):
    by_text, by_number = net(), net()
    fit(by_text, (FRAME, labels), seed=0)
    fit(by_number, (NUMBERS, 2 - CODES), seed=0)
    assert bn.tree.leaves(bits(by_text)) == bn.tree.leaves(bits(by_number))
    assert (schema(by_text), schema(by_number)) == (
        (["age", "plan"], {"plan": PLANS}, LABELS),
        None,
    )


REQUESTS = {
    "reordered": lambda: FRAME[["plan", "age"]],
    "more columns": lambda: FRAME.assign(name="Ada")[["name", "plan", "age"]],
    "other numbers": lambda: FRAME.astype({"plan": str}).astype({"plan": "category"}),
    "pandas csv": lambda: pd.read_csv(as_csv(FRAME, lineterminator="\r\n")),
    "arrow csv": lambda: pd.read_csv(as_csv(FRAME), dtype_backend="pyarrow"),
    "chunks": lambda: pd.read_csv(as_csv(FRAME[["plan", "age"]]), chunksize=5),
    "polars csv": lambda: pl.read_csv(as_csv(FRAME)),
    "polars categorical": lambda: pl.read_csv(as_csv(FRAME)).cast({"plan": pl.Categorical}),
    "polars enum": lambda: pl.read_csv(as_csv(FRAME)).cast({"plan": pl.Enum(sorted(PLANS))}),
    "loader": lambda: bn.data.Loader(FRAME[["plan", "age"]], 5, num_workers=1),
    "collated": lambda: bn.data.Loader(FRAME[["plan", "age"]], collate_fn=np.stack),
    "keyword": lambda: {"input": FRAME[["plan", "age"]]},
    "array": lambda: NUMBERS,
}


@pytest.mark.parametrize("form", REQUESTS)
def test_every_form_of_a_table_is_read_alike(model, form):
    assert_reads(model, REQUESTS[form]())


def test_one_row_has_the_numbers_of_the_whole(model):
    row = pd.DataFrame({"plan": ["plus"], "age": AGES[2:3]}).astype({"plan": "category"})
    assert_reads(model, row, slice(2, 3))


def test_validation_and_evaluate_match_labels_by_value():
    rows, model = CODES < 2, net()
    held_out = FRAME[rows][["plan", "age"]], pd.Series(TEXT[rows], FRAME.index[rows], "category")
    history = fit(model, (FRAME, TEXT), validation=held_out, metrics="accuracy")
    guesses = np.array(LABELS)[model(NUMBERS[rows].astype(np.float32)).numpy().argmax(1)]
    assert history["val_accuracy"][-1] == accuracy_score(TEXT[rows], guesses)
    for data in (held_out, bn.data.Loader(held_out), (NUMBERS[rows], pd.Series(2 - CODES[rows]))):
        found = evaluate(model, data, loss="cross_entropy")["loss"]
        assert found == pytest.approx(history["val_loss"][-1])


@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (FRAME[["age"]], TEXT, bn.ArgumentError, "lacks the column 'plan', which the model"),
        (FRAME.rename(columns={"age": "Age "}), TEXT, bn.ArgumentError, "'age'.* one of 'Age '"),
        (FRAME.assign(plan="gold"), TEXT, bn.ArgumentError, "'plan' .* unseen category 'gold'"),
        (FRAME.assign(plan=CODES), TEXT, bn.ArgumentError, "unseen categories '0', '1', '2'"),
        (FRAME.assign(plan=["pro", None] * 12), TEXT, bn.DTypeError, "'plan' .* cannot be missing"),
        (FRAME.assign(age=FRAME.plan), TEXT, bn.DTypeError, "'age' .* holds text"),
        (FRAME[["age", "age", "plan"]], TEXT, bn.ArgumentError, "several are named 'age'"),
        (FRAME.age, TEXT, bn.ShapeError, "a frame with the columns 'age', 'plan'"),
        (FRAME, ["Stay"] * 24, bn.ArgumentError, "unseen category 'Stay'.* 'churn', 'stay'"),
        (FRAME, ["stay", None] * 12, bn.DTypeError, "cannot be missing"),
        (FRAME[::-1], pd.Series(TEXT), bn.ArgumentError, "same index in different orders"),
    ],
)
def test_a_table_that_does_not_fit_is_refused_by_name(model, x, y, error, message):
    before = bits(model)
    with pytest.raises(error, match=f"^evaluate: .*{message}"):
        evaluate(model, (x, y), loss="cross_entropy")
    for where in ("data", "validation"):
        with pytest.raises(error, match=f"^fit: .*{message}"):
            fit(model, **{"data": (FRAME, TEXT), where: (x, y)})
    assert bits(model) == before


def test_a_category_of_numbers_keeps_its_values_and_refuses_others():
    model, frame = net(), FRAME.assign(plan=pd.Categorical(CODES, [2, 0, 1]))
    fit(model, (frame, TEXT))
    assert_reads(model, frame.assign(plan=CODES))
    with pytest.raises(bn.ArgumentError, match="unseen category 7"):
        predict(model, frame.assign(plan=7))


def test_text_is_no_target_of_a_regression():
    with pytest.raises(bn.DTypeError, match="must hold real numbers"):
        fit(nn.Linear(2, 1), (FRAME, pd.Series(["1,5"] * 24)), loss="mse")


def test_several_targets_are_matched_by_name():
    model, y = nn.Linear(2, 2), pd.DataFrame({"low": AGES, "high": AGES + 9})
    history = fit(model, (FRAME, y), loss="mse", validation=(FRAME, y[["high", "low"]]))
    expected = np.mean((model(NUMBERS.astype(np.float32)).numpy() - y.to_numpy()) ** 2)
    assert history["val_loss"][-1] == pytest.approx(expected, rel=1e-5)


def test_series_are_matched_by_category_and_never_swapped():
    class Two(nn.Sequential):
        def forward(self, age, plan):
            return super().forward(bn.stack([age, plan.astype(age.dtype)], 1))

    model = Two(*net())
    fit(model, (FRAME.age, FRAME.plan, TEXT))
    found = predict(model, {"plan": FRAME.plan.astype(str), "age": FRAME.age})
    assert found.tolist() == predict(model, (AGES, CODES)).tolist()
    with pytest.raises(bn.ArgumentError, match=r"'plan', which .* in another place"):
        predict(model, (FRAME.plan, FRAME.age))


def through_file(path, value):
    bn.save(path, value)
    return bn.load(path)


@pytest.mark.parametrize(
    "state",
    [
        lambda model, path: through_file(path, model),
        lambda model, path: through_file(path, {"run": [model.state_dict()]})["run"][0],
        lambda model, path: bn.tree.map(lambda x: x * 1, model.state_dict().copy()),
        lambda model, path: pickle.loads(pickle.dumps(model)).clone().state_dict(),
    ],
)
def test_the_schema_goes_wherever_the_weights_go(model, state, tmp_path):
    other = net()
    other.load_state_dict(state(model, tmp_path / "model"))
    assert schema(other) == schema(model)
    assert_reads(other, REQUESTS["reordered"]())


def test_pytorch_loads_a_file_with_a_schema(model, tmp_path):
    bn.save(tmp_path / "model", model)
    layers = torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 3)
    theirs = torch.nn.Sequential(*layers)
    theirs.load_state_dict(safetensors.torch.load_file(tmp_path / "model"))
    expected = theirs(torch.tensor(NUMBERS).float()).detach()
    assert_allclose(predict(model, FRAME).numpy(), expected, atol=1e-6)


def test_a_wrapped_model_keeps_its_schema_also_through_a_file(model, tmp_path):
    wrapped = nn.Sequential(net(), nn.Softmax(1))
    wrapped.load_state_dict(through_file(tmp_path / "model", nn.Sequential(model, nn.Softmax(1))))
    assert_reads(wrapped, REQUESTS["pandas csv"]()[["plan", "age"]])


def test_a_run_resumes_by_its_checkpoints_schema(tmp_path):
    unbroken, resumed = net(), net()
    fit(unbroken, (FRAME, TEXT), seed=0)
    with pytest.raises(Crash):
        fit(net(), (FRAME, TEXT), seed=0, checkpoint=tmp_path, callbacks=At(5))
    fit(resumed, (REQUESTS["other numbers"]()[["plan", "age"]], TEXT), seed=0, checkpoint=tmp_path)
    assert bits(resumed) == bits(unbroken)


def test_a_fit_that_is_refused_leaves_no_schema():
    model = nn.Linear(5, 3)
    with pytest.raises(bn.ShapeError):
        fit(model, (FRAME, TEXT), validation=(FRAME, TEXT))
    assert schema(model) is None


def test_other_tables_need_the_schema_to_be_forgotten(model):
    data = FRAME.rename(columns={"age": "height"}), ["no", "yes"] * 12
    for refused in (data, (FRAME.assign(height=1.0), TEXT)):
        with pytest.raises(bn.ArgumentError, match=r"(?s)'height'.*forget_schema"):
            fit(model, refused)
    forget_schema(model)
    fit(model, data)
    assert schema(model) == (["height", "plan"], {"plan": PLANS}, ["no", "yes"])


@pytest.mark.parametrize("classes", [3, 5])
@pytest.mark.parametrize(
    "data",
    [
        (FRAME, CODES),
        (FRAME, pd.Series(CODES)),
        (FRAME, pd.Series(CODES, dtype="category")),
        list(zip(NUMBERS, CODES, strict=True)),
    ],
)
def test_a_new_head_that_is_fitted_on_numbers_has_no_labels(model, classes, data):
    model[2] = nn.Linear(4, classes)
    fit(model, data)
    assert schema(model) == (["age", "plan"], {"plan": PLANS}, None)


def test_labels_stay_through_a_fit_that_names_them_or_learns_nothing(model):
    class Stream:
        def __iter__(self):
            yield FRAME[:2], TEXT[:2]

    fit(model, (FRAME[:2], TEXT[:2]))
    fit(model, Stream())
    fit(model, (FRAME, 2 - CODES), validation=(FRAME, TEXT))
    with pytest.raises(bn.BurnishError):
        fit(model, (FRAME, CODES + 7))
    assert schema(model).labels == LABELS


def test_a_schema_of_labels_alone_goes_with_them():
    fit(model := net(), (NUMBERS, TEXT))
    fit(model, (NUMBERS, CODES))
    assert schema(model) is None


@pytest.mark.parametrize(("text", "message"), [("[", "damaged"), ('{"version": 2}', "upgrade")])
def test_a_schema_that_cannot_be_read_is_not_ignored(model, text, message):
    state = model.state_dict()
    state.schemas[""] = text
    model.load_state_dict(state)
    with pytest.raises(bn.FormatError, match=message):
        predict(model, FRAME)


def test_the_first_layers_of_a_model_read_its_columns(model):
    assert_reads(model[:2], FRAME[["plan", "age"]])
    assert schema(model[:2]).labels is None and schema(model[1:]) is None


def test_a_row_is_read_by_name_in_a_dataset_and_by_a_batcher(model):
    rows = [row for _, row in FRAME[["plan", "age"]].assign(name="Ada").iterrows()]
    assert_reads(model, rows)
    assert_reads(model, bn.data.Loader(rows, 5))
    scored = evaluate(model, list(zip(rows, 2 - CODES, strict=True)), loss="cross_entropy")
    assert scored == pytest.approx(evaluate(model, (NUMBERS, 2 - CODES), loss="cross_entropy"))
    with bn.serve.Batcher(model, max_wait_ms=0) as batcher:
        for row in rows[4], pd.Series(NUMBERS[4]):
            assert_allclose(batcher.submit(row).result(), predict(model, NUMBERS)[4], atol=1e-6)
        with pytest.raises(bn.ArgumentError, match="lacks the column 'age'"):
            batcher.submit(rows[4].drop("age"))


def test_a_fit_that_fails_before_its_first_step_leaves_no_schema():
    model = net()
    with pytest.raises(bn.ShapeError):
        fit(model, (FRAME.assign(id=range(24)), TEXT))
    fit(model, (FRAME, TEXT))
    assert schema(model).columns == ["age", "plan"]


@pytest.mark.parametrize("order", [["a", "b"], ["b", "a"]])
def test_rows_of_floats_are_read_by_name(order):
    frame = pd.DataFrame(NUMBERS, columns=["a", "b"])
    fit(model := net(), (frame, CODES))
    assert_reads(model, [row for _, row in frame[order].iterrows()])


@pytest.mark.parametrize("through_file", [False, True])
@pytest.mark.parametrize(
    "remade",
    [
        dict,
        lambda state: {name: x.to("cpu").copy() for name, x in state.items()},
        lambda state: {name: x.numpy() for name, x in reversed(state.items())},
        lambda state: {f"_{name}"[1:]: x for name, x in state.items()},
    ],
)
def test_a_new_dict_of_a_state_dicts_entries_has_its_schema(model, remade, through_file, tmp_path):
    state, fresh = remade(model.state_dict()), net()
    if through_file:
        bn.save(tmp_path / "weights", state)
        state = remade(bn.load(tmp_path / "weights"))
    fresh.load_state_dict(state)
    assert schema(fresh) == schema(model)
    assert_reads(fresh, FRAME[["plan", "age"]])


def test_a_schema_follows_a_prefix_and_reaches_no_other_weights(model, tmp_path):
    outer, other = nn.Sequential(net()), net()
    outer.load_state_dict({f"0.{name}": x for name, x in model.state_dict().items()})
    other.load_state_dict(dict(net().state_dict()))
    assert (schema(outer), schema(outer[0]), schema(other)) == (None, schema(model), None)
    torch.save({k: torch.tensor(x.numpy()) for k, x in model.state_dict().items()}, tmp_path / "w")
    assert list(torch.load(tmp_path / "w")) == list(model.state_dict())


def test_a_first_fit_on_rows_of_a_frame_learns_its_columns():
    def rows(frame):
        return [(frame.iloc[i], CODES[i]) for i in range(len(frame))]

    frame, model = pd.DataFrame(NUMBERS, columns=["age", "plan"]), net()
    swapped = frame[["plan", "age"]]
    history = fit(model, rows(frame), validation=rows(swapped))
    expected = evaluate(model, (NUMBERS, CODES), loss="cross_entropy")["loss"]
    assert history["val_loss"][-1] == pytest.approx(expected)
    assert_reads(model, swapped)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame])
def test_windows_of_a_frame_are_read_by_their_columns(library):
    def windows(names):
        frame = library({name: NUMBERS[:, ["age", "plan"].index(name)] for name in names})
        return [frame[i : i + 3] for i in range(8)]

    model = nn.Sequential(nn.Flatten(), nn.Linear(6, 3))
    fit(model, list(zip(windows(["age", "plan"]), CODES, strict=False)))
    expected = model(np.stack([NUMBERS[i : i + 3] for i in range(8)]).astype(np.float32))
    assert_allclose(predict(model, windows(["plan", "age"])), expected, atol=1e-6)
    with bn.serve.Batcher(model, max_wait_ms=0) as batcher:
        answer = batcher.submit(windows(["plan", "age"])[2]).result()
    assert_allclose(answer, expected[2], atol=1e-6)


def test_a_wrapped_model_reads_rows_and_misses_a_renamed_column(model):
    outer, swapped = nn.Sequential(model), FRAME[["plan", "age"]]
    assert_reads(outer, [swapped.iloc[i] for i in range(len(swapped))])
    with pytest.raises(bn.ArgumentError, match="lacks the column 'age'"):
        predict(outer, swapped.rename(columns={"age": "Age"}))


def test_parts_that_read_one_table_differently_are_refused(model):
    class Ensemble(nn.Sequential):
        def forward(self, x):
            return (self[0](x) + self[1](x)) / 2

    assert_reads(Ensemble(model, model.clone()), FRAME[["plan", "age"]])
    fit(other := net(), (FRAME[["plan", "age"]], TEXT))
    with pytest.raises(bn.ArgumentError, match="different orders"):
        predict(Ensemble(model, other), FRAME)


def test_arrows_tables_are_frames():
    table, model = pa.Table.from_pandas(FRAME), net()
    fit(model, (table, TEXT))
    assert_reads(model, table.select(["plan", "age"]))
    assert_reads(model, iter(table.select(["plan", "age"]).to_batches(5)))


def test_a_program_refuses_a_frame_that_it_would_read_by_position(model, tmp_path):
    bn.export(model, NUMBERS.astype(np.float32), tmp_path / "a.burnish")
    with pytest.raises(TypeError, match="knows no column's name"):
        bn.load_program(tmp_path / "a.burnish")(pd.DataFrame(NUMBERS.astype(np.float32)))


def test_a_compiled_average_of_fitted_weights_is_replayed(model):
    @bn.jit
    def average():
        new = model.state_dict()
        mean.load_state_dict({k: (x + new[k]) / 2 for k, x in mean.state_dict().items()})

    mean = model.clone()
    for _ in range(3):
        average()
    assert "each call" not in average.explain() and bits(mean) == bits(model)


def test_looking_for_columns_uses_up_no_sample():
    class Stream:
        def __len__(self):
            return len(CODES)

        def __getitem__(self, row):
            return next(samples)

    samples = zip(NUMBERS, CODES, strict=True)
    assert len(fit(net(), Stream(), epochs=1)["loss"]) == 1


def test_a_datasets_text_labels_are_numbered_by_the_schema(model):
    samples = list(zip(NUMBERS, TEXT.tolist(), strict=True))
    fit(model, samples, validation=samples)
    logits = torch.tensor(model(NUMBERS.astype(np.float32)).numpy())
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(2 - CODES)).item()
    assert evaluate(model, samples, loss="cross_entropy")["loss"] == pytest.approx(expected, 1e-5)
    assert schema(model).labels == LABELS


def test_a_datasets_text_labels_are_numbered_by_a_pretrained_head():
    sizes = {"vocab_size": 3, "hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8}
    named = bn.models.BERT(sizes).set_head("text-classification", PLANS)
    numbered, samples = named.clone(), [(np.array([code]), PLANS[code]) for code in CODES]
    fit(named, samples, seed=0)
    fit(numbered, (CODES[:, None], CODES), seed=0)
    loss = evaluate(numbered, (CODES[:, None], CODES), loss="cross_entropy")["loss"]
    assert evaluate(named, samples, loss="cross_entropy")["loss"] == pytest.approx(loss, 1e-5)
    assert named.labels == PLANS
    with pytest.raises(bn.DTypeError, match=r"'free'.*set model\.labels"):
        fit(named, [(np.array([0]), "free")])


def test_a_datasets_text_labels_that_nothing_numbers_are_named():
    samples = list(zip(NUMBERS, TEXT.tolist(), strict=True))
    loader = bn.data.Loader(samples, 8, collate_fn=lambda rows: (NUMBERS[:8], [y for _, y in rows]))
    for data in (samples, loader):
        with pytest.raises(bn.DTypeError, match=r"label.*class's number"):
            fit(net(), data)
