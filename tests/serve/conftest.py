"""The program that most tests of the server share."""

import pytest

import burnish as bn

from .common import exported, mlp, rows


@pytest.fixture(scope="session")
def mlp_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    return exported(folder, mlp()[0], rows(2), input_names=["x"], output_names=["y"])


@pytest.fixture
def mlp_program(mlp_file):
    return bn.load_program(mlp_file)


@pytest.fixture(scope="module")
def server(mlp_file):
    from .servers import serving

    with serving(bn.load_program(mlp_file)) as client:
        yield client
