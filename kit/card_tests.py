"""A pytest plugin for a card that is lent briefly, on a machine that lacks most of the oracles.

The most telling tests run first. One that hangs or loses the device costs only its worker, and
one that needs a missing package is skipped. The tally is kept in a file, since the run may be cut.
"""

import builtins
import faulthandler
import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Generator
from pathlib import Path
from typing import Any, NoReturn

import pytest

KIT = Path(__file__).resolve().parent
# What a simulated or software driver cannot show, and then what every model depends on.
FIRST = (
    "tests/gpu/",
    "tests/train/test_training.py",
    "tests/ops/test_matmul.py",
    "tests/ops/test_convolution.py",
    "tests/nn/test_attention_",
    "tests/ops/test_reductions.py",
    "tests/optim/test_autocast.py",
    "tests/quantize/test_kernels.py",
)
_real_import = builtins.__import__


class Missing:
    """A package that is not installed, or anything in it. Using it skips the test.

    So a table that names SciPy's functions still serves for its rows that name NumPy's.
    """

    def __init__(self, package: str) -> None:
        self._package = package

    def __getattr__(self, name: str) -> "Missing":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        pytest.skip(f"{self._package} is not installed", allow_module_level=True)

    __getitem__ = __iter__ = __hash__ = __mro_entries__ = __call__


def _import(name: str, globals: Any = None, *args: Any, **kwargs: Any) -> Any:
    try:
        return _real_import(name, globals, *args, **kwargs)
    except ModuleNotFoundError as error:
        # A library that looks for an optional package has to get the truth.
        is_test = str((globals or {}).get("__file__")).startswith(str(KIT / "tests"))
        if is_test and error.name == name.partition(".")[0] != "burnish":
            return Missing(error.name)
        raise


builtins.__import__ = _import


def _skip_if_lacking(report: Any, call: pytest.CallInfo[Any]) -> None:
    """Turn a failure into a skip if its cause is a package or a file that the kit leaves out."""
    error = call.excinfo.value if call.excinfo else None
    while error is not None:
        file = Path(str(error.filename) if isinstance(error, FileNotFoundError) else "")
        if isinstance(error, ModuleNotFoundError) and not str(error.name).startswith("burnish"):
            reason = f"{error.name} is not installed"
        elif file.is_relative_to(KIT):
            reason = f"the kit has no {file.relative_to(KIT)}"
        elif file.parent == Path(sys.executable).parent:
            reason = f"{file.name} is not installed"
        else:
            error = error.__cause__
            continue
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, reason)
        return


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--tally", type=Path, help="the file that keeps the counts and the failures")
    parser.addoption("--test-seconds", type=float, default=90, help="when a test counts as hung")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Tally(config.option.tally))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, Any, Any]:
    report = yield
    if report.failed:
        _skip_if_lacking(report, report.call)
    return report


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Put `FIRST` before the rest. In both parts, each test gets a case before any gets two."""
    seen: Counter[str] = Counter()

    def rank(item: pytest.Item) -> tuple[bool, int]:
        seen[_function(item.nodeid)] += 1
        return not item.nodeid.startswith(FIRST), seen[_function(item.nodeid)]

    items.sort(key=rank)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    # This thread of faulthandler's needs no GIL, which a call that hangs in the driver may hold.
    faulthandler.dump_traceback_later(item.config.option.test_seconds, exit=True, file=2)
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    _skip_if_lacking(report, call)
    # The fixture `device` ends by waiting for it. A device that cannot do that would fail every
    # later test of this process, so xdist has to start another.
    lost = sys.modules["burnish"].DeviceError
    if call.when == "teardown" and call.excinfo and call.excinfo.errisinstance(lost):
        os._exit(1)
    return report


def _function(nodeid: str) -> str:
    return nodeid.partition("[")[0]


class Tally:
    """Counts the outcomes of all the workers."""

    def __init__(self, file: Path) -> None:
        self._file, self._written = file, 0.0
        self._collected = 0
        self._passed: set[str] = set()
        # By test or by file: the error, and the reason for the skip.
        self._failed: dict[str, str] = {}
        self._skipped: dict[str, str] = {}

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._collected = len(ids)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._note(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.passed and report.when == "call":
            self._passed.add(report.nodeid)
        self._note(report)
        if report.failed or time.monotonic() > self._written + 1:
            self.pytest_sessionfinish()

    def _note(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if report.failed:
            lines = report.longreprtext.splitlines()
            errors = [line[1:].strip() for line in lines if line.startswith("E ")] or lines
            self._failed.setdefault(report.nodeid, " ".join(filter(None, errors))[:300])
        elif report.skipped:
            reason = (
                report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
            )
            self._skipped[report.nodeid] = reason.removeprefix("Skipped: ")[:100]

    def pytest_sessionfinish(self) -> None:
        ended = {test for test in (*self._passed, *self._failed, *self._skipped) if "::" in test}
        if not ended:
            # pytest's own output says best why nothing ran.
            return
        passed, left = len(self._passed - self._failed.keys()), self._collected - len(ended)
        lines = [f"{passed} passed, {len(self._failed)} failed, {left} not reached"]
        skipped, failed = defaultdict(list), defaultdict(list)
        for test, reason in self._skipped.items():
            skipped[reason].append(test)
        for reason, tests in skipped.items():
            files = sorted(test for test in tests if "::" not in test)
            which = [f"{len(tests) - len(files)} tests"] * (len(tests) > len(files)) + files
            lines.append(f"Not run, since {reason}: {', '.join(which)}")
        for test in self._failed:
            failed[_function(test)].append(test)
        for first, *others in failed.values():
            more = f" and {len(others)} more of its cases" if others else ""
            lines.append(f"FAILED {first}{more}: {self._failed[first]}")
        # The process may be killed at any moment.
        partial = self._file.with_suffix(".partial")
        partial.write_text("\n".join(lines), "utf-8")
        partial.replace(self._file)
        self._written = time.monotonic()
