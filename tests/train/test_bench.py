"""The benchmark of `fit` compares like with like, and notices what it is there to notice."""

import importlib
import sys

import pytest

import burnish as bn


@pytest.fixture
def main(bench_scripts, monkeypatch, capsys):
    bench, timing = map(importlib.import_module, ("fit", "timing"))
    monkeypatch.setattr(timing, "SECONDS_PER_ROUND", 0)
    monkeypatch.setattr(timing, "SETTLE_SECONDS", 0)
    # The replay is made in the second step, which has to be in the epoch that sets the level.
    monkeypatch.setattr(bench, "LENGTHS", {"mlp": (2, 3), "cnn": (2, 2)})

    def main(*arguments, target=1e9):
        monkeypatch.setattr(bench, "TARGET", target)
        monkeypatch.setattr(sys, "argv", ["fit.py", "--rounds", "2", "--strict", *arguments])
        return bench.main(), "".join(capsys.readouterr())

    return main


@pytest.mark.slow
def test_both_sides_learn_the_same_in_flat_memory(main):
    status, shown = main()
    assert (status, shown.count("flat")) == (0, 2)
    status, shown = main("mlp", target=0)
    assert status == 1 and "missed" in shown


def test_a_fit_that_does_less_work_fails(main, monkeypatch):
    real = bn.train.fit
    monkeypatch.setattr(bn.train, "fit", lambda *a, **options: real(*a, **options | {"epochs": 2}))
    status, shown = main("mlp")
    assert status == 1 and "Failed: mlp" in shown


def test_a_fit_that_leaks_fails(main, monkeypatch):
    real, kept = bn.train.fit, []

    def leaking(*arguments, callbacks, **options):
        callbacks = [*callbacks, lambda run, logs: kept.append(run.model.state_dict())]
        return real(*arguments, callbacks=callbacks, **options)

    monkeypatch.setattr(bn.train, "fit", leaking)
    status, shown = main("mlp")
    assert status == 1 and "growing" in shown
