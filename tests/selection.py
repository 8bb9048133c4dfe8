"""A pytest plugin that chooses among the collected tests: the quick tier, and `sampled` cases."""

import math
import zlib
from collections import defaultdict

import pytest

from machine import GPU_KINDS, PRESENT
from ops.sampling import thinned

ON_A_GPU = (*GPU_KINDS, "lavapipe", "nvrtc")
# The quick tier runs one in so many of a test's cases.
QUICK_STRIDE = 16
# A test of the quick tier that takes longer is named at the end of the run.
SLOW_SECONDS = 2


def pytest_addoption(parser):
    parser.addoption(
        "--quick",
        action="store_true",
        help="run a sample of each test's cases, less those that are slow or need a GPU or C",
    )


def _has(item, *markers):
    return any(map(item.get_closest_marker, markers))


def _rank(item):
    """A number that looks random, and that neither other tests nor the file's place change."""
    return zlib.crc32(item.name.encode())


def _quick(items):
    cases = defaultdict(list)
    for item in items:
        if not _has(item, *ON_A_GPU, "capi", "slow"):
            cases[item.nodeid.partition("[")[0]].append(item)
    for group in cases.values():
        stride = 1 if _has(group[0], "quick") else QUICK_STRIDE
        yield from sorted(group, key=_rank)[: math.ceil(len(group) / stride)]


def _sampled(items):
    for item in items:
        mark = item.get_closest_marker("sampled")
        is_thinned = mark and any(_has(item, device.kind) and thinned(device) for device in PRESENT)
        if not is_thinned or _rank(item) % mark.args[0] == 0:
            yield item


# After `-m` has had its say, so that no GPU is started for tests that will not run.
@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    is_by_name = config.option.keyword or any("::" in argument for argument in config.args)
    kept = set(_quick(items) if config.option.quick else items if is_by_name else _sampled(items))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
    # Coverage's tracer slows Python by half, and a GPU runs the lines that the CPU has run.
    for item in items:
        if _has(item, *ON_A_GPU):
            item.add_marker("no_cover")


def pytest_terminal_summary(terminalreporter, config):
    if config.option.quick:
        for report in terminalreporter.getreports("passed"):
            if report.duration > SLOW_SECONDS:
                advice = f"took {report.duration:.1f} s; make it quicker, or mark it `slow`"
                terminalreporter.write_line(f"{report.nodeid} {advice}", yellow=True)
