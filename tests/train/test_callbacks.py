"""Callbacks, logs, the history and the progress that is shown."""

import csv
import io
import math
import re
import sys

import pandas as pd
import polars as pl
import pytest
import torch
from matplotlib import image, pyplot
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import burnish as bn
from burnish import optim
from burnish.train import (
    Callback,
    CSVLog,
    EarlyStopping,
    KeepBest,
    ReduceOnPlateau,
    TensorBoardLog,
    _loop,
    _progress,
)

from .common import At, Crash, bits, classes, fit, mlp, stateful


class Script(Callback):
    """Logs the given numbers as "score", and keeps the model's state after each epoch."""

    def __init__(self, *scores):
        self.scores, self.states = scores, []

    def on_epoch_end(self, run, logs):
        logs["score"] = self.scores[run.epoch - 1]
        self.states.append(bits(run.model))


def test_the_order_of_calls():
    calls = []

    class Noting(Callback):
        pass

    for name in ("on_start", "on_epoch_start", "on_step_end", "on_epoch_end", "on_end"):
        setattr(
            Noting, name, lambda _, run, *__, n=name: calls.append((n[3:], run.epoch, run.step))
        )
    fit(mlp(), batch_size=25, callbacks=Noting())
    assert calls == [
        ("start", 0, 0),
        *[("epoch_start", 1, 0), ("step_end", 1, 1), ("step_end", 1, 2), ("epoch_end", 1, 2)],
        *[("epoch_start", 2, 2), ("step_end", 2, 3), ("step_end", 2, 4), ("epoch_end", 2, 4)],
        ("end", 2, 4),
    ]


def test_stopping_within_an_epoch_ends_it_properly():
    model, losses = mlp(), []

    class Losses(Callback):
        def on_step_end(self, run, loss):
            losses.append(loss)

    opt = optim.SGD(model)
    callbacks = [Losses(), At(3, lambda run: run.stop())]
    history = fit(model, optimizer=opt, accumulate=2, callbacks=callbacks, validation=classes())
    assert history["loss"] == [pytest.approx(sum(map(float, losses)) / 3)]
    assert len(history["val_loss"]) == 1 and opt.state_dict()["step"] == 2


@pytest.mark.parametrize(
    ("options", "scores", "ran", "best"),
    [
        ({"mode": "min"}, [3, 2, 2, 5, 0], 4, 2),
        ({"mode": "max"}, [1, 0, 2, 0, 3], 5, 5),
        ({"mode": "max"}, [1, 2, 3, 4, 0], 5, 4),
        ({"mode": "min", "min_delta": 0.5}, [3, 2.8, 2.6, 0, 0], 3, 1),
        ({"mode": "min"}, [math.nan, 2, math.nan, math.nan, 0], 4, 2),
    ],
)
def test_early_stopping_ends_with_the_best_weights_and_buffers(
    options, scores, ran, best, tmp_path
):
    stop = EarlyStopping("score", patience=2, **options)
    keep = KeepBest(tmp_path / "new" / "best.safetensors", "score", **options)
    # The second run shows that neither remembers the first, and that a tie goes to the later.
    for seed in (0, 1):
        (model, opt), script = stateful(seed), Script(*scores)
        history = fit(model, optimizer=opt, epochs=5, callbacks=[script, stop, keep])
        assert (len(history["loss"]), stop.best_epoch, stop.best) == (ran, best, scores[best - 1])
        assert bits(model) == script.states[best - 1]
        other, _ = stateful(9)
        other.load_state_dict(bn.load(tmp_path / "new" / "best.safetensors"))
        assert bits(other) == bits(model)


def test_keep_best_replaces_only_a_worse_model_of_an_earlier_run(tmp_path):
    def train(*scores):
        script, keep = Script(*scores), KeepBest(tmp_path / "best", "score", mode="min")
        fit(mlp(), callbacks=[script, keep])
        kept = mlp()
        kept.load_state_dict(bn.load(tmp_path / "best"))
        return script.states, bits(kept)

    first, kept = train(3, 2)
    assert kept == first[1] == train(4, 2.5)[1]
    third, kept = train(1, 1.5)
    assert kept == third[0]


@pytest.mark.parametrize(
    ("monitor", "options", "message"),
    [
        ("loss", {}, "monitor is val_loss there and loss here"),
        ("val_loss", {"validation": classes(seed=1)}, r"validation\[0\] is"),
        ("val_loss", {"loss": "nll"}, "the loss is cross_entropy there and nll_loss here"),
    ],
)
def test_keep_best_refuses_a_file_whose_score_means_something_else(
    monitor, options, message, tmp_path
):
    fit(mlp(), validation=classes(), callbacks=[KeepBest(tmp_path / "best")])
    before, callbacks = (
        (tmp_path / "best").read_bytes(),
        [KeepBest(tmp_path / "best", monitor), At(1)],
    )
    with pytest.raises(bn.FormatError, match=f"^KeepBest: cannot tell .*{message}"):
        fit(mlp(), callbacks=callbacks, **{"validation": classes()} | options)
    assert (tmp_path / "best").read_bytes() == before


def test_keep_best_refuses_a_file_with_no_score_unless_it_resumes_the_run_that_wrote_it(tmp_path):
    def train(**options):
        script, keep = Script(2, 1), KeepBest(tmp_path / "best", "score", mode="min")
        fit(mlp(), callbacks=[script, keep], **options)

    train(epochs=1, checkpoint=tmp_path)
    bn.save(tmp_path / "best", {"unscored": 1})
    with pytest.raises(bn.FormatError, match="notes no score"):
        train()
    train(checkpoint=tmp_path)
    assert "0.weight" in bn.load(tmp_path / "best")


def test_early_stopping_can_keep_the_last_weights():
    model, script = mlp(), Script(1, 2, 3)
    stop = EarlyStopping("score", patience=1, mode="min", restore_best=False)
    fit(model, epochs=3, callbacks=[script, stop])
    assert bits(model) == script.states[1]


@pytest.mark.parametrize(("name", "best"), [("val_loss", min), ("val_hits", max), ("f1", max)])
def test_named_metrics_know_which_way_is_better(name, best):
    bn.random.seed(0)
    stop, metrics = EarlyStopping(name), {"hits": "accuracy", "f1": "f1"}
    history = fit(mlp(), epochs=4, validation=classes(), metrics=metrics, callbacks=[stop])
    assert stop.best == best(history[name]) != history[name][0]


@pytest.mark.parametrize(
    ("monitor", "message"),
    [("val_loss", "pass validation"), ("los", "records 'loss', 'own'"), ("own", "pass mode")],
)
def test_a_monitor_that_cannot_work_is_refused_before_the_first_step(monitor, message):
    model = mlp()
    before = bits(model)
    with pytest.raises(bn.ArgumentError, match=f"^EarlyStopping: .*{message}"):
        fit(model, metrics={"own": lambda a, b: a}, callbacks=[EarlyStopping(monitor)])
    assert bits(model) == before


def test_reduce_on_plateau_follows_pytorch():
    scores = [5, 4, 4, 4, 4, 3, 3, 3, 3, 3, 3, 3]
    reduce = ReduceOnPlateau("score", factor=0.5, patience=2, mode="min", min_lr=0.01)
    history = fit(mlp(), epochs=12, callbacks=[Script(*scores), reduce])
    opt, rates = torch.optim.SGD([torch.zeros(1)], lr=0.1), []
    # PyTorch acts one epoch after its patience.
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, "min", 0.5, 1, 0, min_lr=0.01)
    for score in scores:
        rates.append(opt.param_groups[0]["lr"])
        schedule.step(score)
    assert history["lr"] == pytest.approx(rates) and rates[-1] == 0.0125


def test_reduce_on_plateau_scales_a_schedule_and_respects_the_floor():
    model, schedule = mlp(), optim.cosine(0.1, 100)
    reduce = ReduceOnPlateau("score", patience=1, mode="min", min_lr=0.002)
    opt = optim.SGD(model, lr=schedule)
    rates = fit(model, optimizer=opt, epochs=4, callbacks=[Script(1, 1, 1, 1), reduce])["lr"]
    floor = 0.002 * schedule(28) / schedule(21)
    assert rates == pytest.approx([schedule(7), schedule(14), schedule(21) / 10, floor])


def events(folder):
    """Return every scalar in the folder's files as (epoch, name, value), with nothing merged."""
    loaded = [e for file in folder.iterdir() for e in LegacyEventFileLoader(str(file)).Load()]
    return [(e.step, v.tag, v.simple_value) for e in loaded for v in e.summary.value]


def test_logs_have_each_epoch_once_after_a_resume(tmp_path):
    def run(*more):
        model, opt = stateful()
        logs = [CSVLog(tmp_path / "log.csv"), TensorBoardLog(tmp_path / "board")]
        options = {"epochs": 4, "validation": classes(), "checkpoint": tmp_path}
        return fit(model, optimizer=opt, callbacks=[*logs, *more], **options)

    # The logs get ahead of the checkpoint, and end in half a row.
    with pytest.raises(Crash):
        run(At(8))
    early = (tmp_path / "checkpoint.safetensors").read_bytes()
    with pytest.raises(Crash):
        run(At(22))
    (tmp_path / "checkpoint.safetensors").write_bytes(early)
    for file in (tmp_path / "log.csv", *(tmp_path / "board").iterdir()):
        file.write_bytes(file.read_bytes()[:-9])

    for _ in range(2):
        history = run()
        table = pl.read_csv(tmp_path / "log.csv")
        assert table.to_dict(as_series=False) == {"epoch": [1, 2, 3, 4], **history}
        expected = [(e + 1, k, pytest.approx(history[k][e])) for e in range(4) for k in history]
        assert events(tmp_path / "board") == expected


@pytest.mark.parametrize("reader", [event_accumulator, plugin_event_accumulator])
def test_a_running_tensorboard_shows_each_new_run_alone(reader, tmp_path):
    running = reader.EventAccumulator(str(tmp_path))
    for epochs in (3, 4, 2):
        fit(mlp(), epochs=epochs, callbacks=[TensorBoardLog(tmp_path)])
        running.Reload()
        shown = (running.Scalars if reader is event_accumulator else running.Tensors)("loss")
        assert [event.step for event in shown] == list(range(1, epochs + 1))


def test_names_stay_text_in_the_csv_and_a_late_one_gets_a_column(tmp_path):
    names = ["=1+1", "@sum", " -x", 'a,"b"\nc', "précision"]

    def late(run, logs):
        if run.epoch == 2:
            logs["late"] = bn.asarray(-2.0)

    log = CSVLog(tmp_path / "log.csv")
    history = fit(mlp(), epochs=3, metrics=dict.fromkeys(names, "f1"), callbacks=[log, late])
    with open(tmp_path / "log.csv", encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["epoch", "loss", "'=1+1", "'@sum", "' -x", *names[3:], "lr", "late"]
    assert [row[-1] for row in rows] == ["", "-2.0", ""]
    assert history["late"] == pytest.approx([math.nan, -2, math.nan], nan_ok=True)


@pytest.mark.parametrize("make", [CSVLog, lambda path: KeepBest(path, "loss")])
def test_a_file_that_cannot_be_written_is_refused_before_the_first_step(make, tmp_path):
    with pytest.raises(bn.FileError, match="is a folder"):
        fit(mlp(), callbacks=[make(tmp_path), At(1)])


def test_history_is_a_mapping_that_plots(tmp_path):
    history = fit(mlp(), validation=classes(), metrics={r"$\oops$": "accuracy"})
    assert list(history) == ["loss", r"$\oops$", "val_loss", r"val_$\oops$", "lr"]
    assert pd.DataFrame(dict(history)).shape == (2, 5) and history.get("f1") is None
    with pytest.raises(KeyError, match=r"expected one of 'loss'.* got 'f1'"):
        history["f1"]

    figure = history.plot(tmp_path / "run.png")
    lines = {line.get_label(): line.get_xydata().T.tolist() for line in figure.axes[0].lines}
    assert lines == {
        "training": [[1, 2], history["loss"]],
        "validation": [[1, 2], history["val_loss"]],
    }
    assert image.imread(tmp_path / "run.png").std() > 0
    assert not pyplot.fignum_exists(figure.number)
    with pytest.raises(bn.FileError):
        history.plot(tmp_path / "absent" / "run.png")
    with pytest.raises(bn.ArgumentError, match="empty"):
        fit(mlp(), epochs=0).plot()


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    history = fit(mlp())
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(bn.MissingExtra, match=r"pip install matplotlib.*\[plot\]"):
        history.plot()
    with pytest.raises(bn.MissingExtra, match=r"pip install tensorboard.*\[tensorboard\]"):
        TensorBoardLog(tmp_path)


PACE = r"[\d,]+ samples/s, \d\d:\d\d left"


def test_a_log_gets_plain_lines(capsys, monkeypatch):
    fit(mlp())
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(_loop, "LOOK_SECONDS", 0)
    monkeypatch.setattr(_progress, "LINE_SECONDS", 0)
    history = fit(mlp(), batch_size=25, verbose=True)
    lines = capsys.readouterr().out.split("\n")
    assert len(lines) == 7
    assert re.fullmatch(rf"Epoch 1/2, batch 1/2: loss [\d.]+, {PACE}", lines[0])
    assert re.fullmatch(rf"Epoch 2/2: loss {history['loss'][1]:.4g}, lr 0.1, {PACE}", lines[5])


def test_a_terminal_gets_a_bar_even_if_it_lacks_letters(monkeypatch):
    class Terminal(io.TextIOWrapper):
        def isatty(self):
            return True

    terminal = Terminal(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(_loop, "LOOK_SECONDS", 0)
    fit(mlp(), batch_size=25, metrics={"é": "f1"}, verbose=True)
    shown = terminal.buffer.getvalue().decode()
    assert re.search(rf"\rEpoch 2/2  50%\|#+ *\|, loss [\d.]+, {PACE}", shown)
    assert shown.count("\n") == shown.count(r"\xe9") == 2
