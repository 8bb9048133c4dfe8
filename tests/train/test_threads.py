"""Calls on several threads do not disturb each other, even on one model."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import burnish as bn
from burnish import nn
from burnish.train import predict

from .common import At, bits, classes, fit, stateful

# A test waits this long only if it is about to fail.
PATIENCE = 60
X = classes()[0].astype(np.float32)


def elsewhere(function, *arguments, **options):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments, **options).result(PATIENCE)


def test_a_predict_that_ends_first_leaves_the_other_in_evaluation_mode():
    model, began, ended = nn.Dropout(), threading.Event(), threading.Event()

    def later():
        began.set()
        assert ended.wait(PATIENCE)
        yield X

    def earlier():
        second.append(pool.submit(predict, model, later()))
        assert began.wait(PATIENCE)
        yield X

    with ThreadPoolExecutor(1) as pool:
        second = []
        first = predict(model, earlier())
        ended.set()
        assert first.tolist() == second[0].result().tolist() == X.tolist()
    assert model.training


@pytest.mark.parametrize("compile", [True, False])
def test_predicting_beside_training_changes_neither(compile):
    class Noting(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * self.training

    def train(model, opt, callbacks=()):
        fit(model, optimizer=opt, seed=0, epochs=4, compile=compile, callbacks=callbacks)
        return bits(model, opt)

    def serve():
        while not done.is_set():
            answers.append(predict(model, X, compile=compile).numpy())
            answered.set()

    (inner, opt), (twin, its_opt) = stateful(), stateful()
    model, answers, answered, done = Noting(*inner), [], threading.Event(), threading.Event()

    def wait(run, logs):
        answered.clear()
        assert answered.wait(PATIENCE)

    with ThreadPoolExecutor(1) as pool:
        server = pool.submit(serve)
        try:
            trained = train(model, opt, [wait])
        finally:
            done.set()
        server.result()
    assert trained == train(Noting(*twin), its_opt)
    assert not np.any(answers) and all(module.training for module in model.modules())


def test_a_mode_that_a_callback_has_set_outlasts_a_predict():
    model, opt = stateful()
    callbacks = [
        At(1, lambda run: model[3].eval()),
        At(2, lambda run: (predict(model, X), elsewhere(predict, model, X))),
        At(2, lambda run: seen.extend(layer.training for layer in model)),
    ]
    seen = []
    fit(model, optimizer=opt, callbacks=callbacks)
    assert seen == [True, True, True, False, True]


def test_a_seeded_fit_and_other_threads_keep_their_own_streams():
    def train(*callbacks):
        model, opt = pairs.pop()
        fit(model, optimizer=opt, seed=1, validation=classes(), callbacks=callbacks)
        return bits(model)

    def intrude(run):
        draws.append(elsewhere(bn.random.uniform, ()).item())
        elsewhere(train)

    pairs, draws = [stateful() for _ in range(3)], []
    bn.random.seed(5)
    assert train(At(3, intrude)) == train()
    alone = bn.random.Generator(5)
    assert [*draws, bn.random.uniform(()).item()] == [alone.uniform(()).item() for _ in range(2)]


def test_validation_does_not_rewind_what_another_thread_has_drawn():
    class Drawing:
        def __iter__(self):
            draws.append(elsewhere(bn.random.uniform, ()).item())
            yield classes()

    draws = []
    fit(nn.Linear(4, 3), shuffle=False, validation=Drawing(), epochs=3)
    assert len(set(draws)) == 3


def served(model):
    with bn.serve.Batcher(model, max_wait_ms=0) as batcher:
        return batcher.submit(X[0]).result(PATIENCE).numpy()


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda model: predict(model, X).numpy(), X),
        (lambda model: bn.train.evaluate(model, (X, X), loss="mse")["loss"], 0),
        (lambda model: predict(model, X, compile=False).numpy(), X),
        (lambda model: bn.train.evaluate(model, (X, X), loss="mse", compile=False)["loss"], 0),
        (served, X[0]),
    ],
)
@pytest.mark.parametrize("training", [True, False])
def test_a_loop_of_ones_own_keeps_its_modes_beside_a_call(call, expected, training):
    class Pausing(nn.Dropout):
        def forward(self, x):
            began.set()
            assert looked.wait(PATIENCE)
            return super().forward(x)

    model, began, looked = Pausing().train(training), threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(call, model)
        assert began.wait(PATIENCE)
        seen = model.training
        model.train()
        looked.set()
        assert np.array_equal(answer.result(), expected)
    assert seen is training and model.training


def test_copies_and_flags_of_a_class_follow_the_mode_of_a_predict():
    class OwnFlag(nn.Dropout):
        training = True

    class Copying(nn.Sequential):
        def forward(self, x):
            return self[1](self[0].clone()(x))

    model = Copying(nn.Dropout(), OwnFlag())
    assert predict(model, X).tolist() == X.tolist()
    assert all(module.training for module in model.modules())


def test_a_compiled_function_tells_the_mode_of_a_predict_from_the_models_own():
    def batches():
        inside.extend(run(X).tolist() for _ in range(3))
        assert run.explain(X).startswith("python: not run again")
        yield X

    model, inside = nn.Dropout(), []
    run = bn.jit(model)
    for _ in range(2):
        assert all((run(X) == 0).any() for _ in range(3))
        predict(model, batches())
    assert inside == [X.tolist()] * 6


@pytest.mark.parametrize("call", ["export", "summary"])
def test_other_threads_do_not_see_the_mode_of_a_trace(call, tmp_path):
    class Pausing(nn.Dropout):
        def forward(self, x):
            print(self.training, file=pause)
            return super().forward(x)

    class Pause(io.TextIOBase):
        def write(self, text):
            seen.add((text, elsewhere(getattr, model, "training")))

    model, pause, seen = Pausing(), Pause(), set()
    bn.export(model, X, tmp_path / "a.burnish") if call == "export" else model.summary(X)
    assert seen == {("False", True), ("\n", True)}


@pytest.mark.parametrize("wrap", [lambda part: part, bn.jit])
def test_plain_python_lends_its_mode_to_helpers_but_not_to_a_trainer(wrap):
    class Sharing(nn.Sequential):
        def forward(self, x):
            if threading.current_thread() is not threading.main_thread():
                return self[0](x)
            dropped.append(bool((elsewhere(self, x) == 0).any()))
            dropped.append(bool((elsewhere(gradient, x) == 0).any()))
            return elsewhere(part, x)

    model, dropped = Sharing(nn.Dropout()), []
    part, gradient = wrap(model[0]), wrap(bn.grad(lambda x: model[0](x).sum()))
    for _ in range(3):
        assert all((elsewhere(part, X) == 0).any() for _ in range(3))
        assert predict(model, X, batch_size=50, compile=False).tolist() == X.tolist()
    assert dropped == [True] * 6
