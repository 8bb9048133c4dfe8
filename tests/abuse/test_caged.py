"""No case panics, crashes, hangs, or raises an error that the contract does not allow."""

import sys

import pytest

from abuse.cage import faults_in

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the caps need Linux"),
]


@pytest.mark.parametrize("module", ["calls", "parsers", "graphs", "disturbances"])
def test_no_faults(module):
    assert faults_in(module) == []
