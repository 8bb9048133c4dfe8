import itertools

import pytest

import burnish as bn


@pytest.fixture
def exported(tmp_path):
    """Export a function to a new file, and load that."""
    numbers = itertools.count()

    def exported(function, args, **options):
        path = tmp_path / f"{next(numbers)}.burnish"
        bn.export(function, args, path, **options)
        return bn.load_program(path)

    return exported
