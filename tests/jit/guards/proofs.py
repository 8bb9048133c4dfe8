"""Running a function under a watch."""

from burnish._guards import Watch


def watched(function, *leaves):
    watch = Watch(function, leaves)
    with watch:
        function(*leaves)
    return watch


def proved(function, *leaves):
    """Return a function that says what has changed since a call that the watch could prove."""
    watch = watched(function, *leaves)
    assert watch.unproved is None, watch.unproved
    guards = watch.guards()
    assert guards.mismatch(function, leaves) is None
    return lambda: guards.mismatch(function, leaves)
