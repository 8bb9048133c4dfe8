"""Runs every test in this folder on every device."""

import pytest

import burnish as bn


@pytest.fixture(autouse=True, params=bn.devices(), ids=str)
def device(request):
    with bn.use_device(request.param):
        yield request.param
