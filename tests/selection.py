"""A pytest plugin that chooses among the collected tests: the quick tier, and `sampled` cases."""

import hashlib
import math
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


def _quick_stride(item):
    return 1 if _has(item, "quick") else QUICK_STRIDE


def _usual_stride(item):
    mark = item.get_closest_marker("sampled")
    is_thinned = mark and any(_has(item, device.kind) and thinned(device) for device in PRESENT)
    return mark.args[0] if is_thinned else 1


def _sample(items, stride_of):
    """One in so many of each test's cases, and at least one.

    A hash of their names chooses them, so a new case changes the sample little.
    """
    groups = defaultdict(list)
    for item in items:
        groups[item.nodeid.partition("[")[0], stride_of(item)].append(item)
    for (_, stride), cases in groups.items():
        cases.sort(key=lambda item: hashlib.sha256(item.name.encode()).digest())
        yield from cases[: math.ceil(len(cases) / stride)]


# After `-m` has had its say, so that no GPU is started for tests that will not run.
@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.option.quick:
        light = [item for item in items if not _has(item, *ON_A_GPU, "capi", "slow")]
        kept = set(_sample(light, _quick_stride))
    elif config.option.keyword or any("::" in argument for argument in config.args):
        kept = set(items)
    else:
        kept = set(_sample(items, _usual_stride))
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
