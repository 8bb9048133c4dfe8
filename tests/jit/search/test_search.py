"""The quick part of the search."""

import pytest

from jit.search.compare import check

pytestmark = pytest.mark.no_cover


@pytest.mark.parametrize("seed", range(100))
def test_plain_code_and_jit_agree_with_pytorch(seed):
    check(seed)
