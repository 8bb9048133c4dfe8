"""Runs every test in this folder on every device."""

import pytest


@pytest.fixture(autouse=True)
def on_every_device(device):
    pass
