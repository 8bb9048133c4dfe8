"""Public names and signatures, flags, routes and the C header are promises."""

from promises.listing import PINNED, listing


def test_nothing_public_changes_by_accident():
    pinned, now = set(PINNED.read_text("utf-8").splitlines()), set(listing())
    assert not pinned - now, "users' programs may depend on these, so they have to keep working"
    assert not now - pinned, "make these private, or promise them: python -m promises.listing"
