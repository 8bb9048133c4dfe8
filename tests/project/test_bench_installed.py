"""What `bench/installed.py` counts, and what it calls a miss."""

import importlib

import pytest


@pytest.fixture
def installed(bench_scripts):
    return importlib.import_module("installed")


def test_only_what_is_past_a_target_misses(installed):
    report = installed.Report()
    installed.show_size(report, "burnish", 40)
    installed.show_size(report, "burnish-cuda", 90)
    installed.show_imports(report, "one slow round", [(3, 2), (6, 4), (90, 2)])
    assert report.missed == []
    installed.show_size(report, "burnish", 40.1)
    installed.show_imports(report, "slow", [(3.1, 2), (6.2, 4), (1, 2)])
    assert report.missed == ["size", "import (slow)"]


def test_it_measures_the_new_environment_alone(installed, tmp_path, monkeypatch):
    monkeypatch.setenv("BURNISH_RUNTIME", "cpu")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "elsewhere"))
    environment = installed.Environment(tmp_path)
    seen = environment.run("import os, sys; print(os.getenv('BURNISH_RUNTIME'), sys.path)")
    assert seen.startswith("None") and "elsewhere" not in seen

    (site,) = tmp_path.glob("[Ll]ib/**/site-packages")
    (site / "burnish-1.dist-info").mkdir()
    (site / "burnish-1.dist-info" / "RECORD").write_text("a.so,,\na.pyc,,\n")
    for name, size in {"a.so": 2000, "a.pyc": 500, "another.so": 9000}.items():
        (site / name).write_bytes(bytes(size))
    assert environment.megabytes("burnish") == 0.0025
