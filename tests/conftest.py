"""What every test shares: the Hypothesis profiles, and the check that nothing panicked."""

import hypothesis
import pytest

from burnish import _core

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_panic(request):
    """Fail a test in which the core panicked, even if the test caught the resulting error."""
    before = _core.panic_count()
    yield
    allowed = 1 if request.node.get_closest_marker("panics") else 0
    assert _core.panic_count() - before == allowed, "the Rust core panicked"
