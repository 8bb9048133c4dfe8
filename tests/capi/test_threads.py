"""The scenarios of threads.c, in which no interpreter's lock spaces the calls out."""

from pathlib import Path

import pytest

from capi.tools import CC, LINK_SHARED, VALGRIND, run

pytestmark = pytest.mark.capi("cc")


@pytest.fixture(scope="module")
def threads(tmp_path_factory):
    program = tmp_path_factory.mktemp("threads") / "threads"
    source = Path(__file__).with_name("threads.c")
    run(*CC, "-std=gnu11", "-pthread", source, *LINK_SHARED, "-o", program)
    return program


def test_each_thread_has_its_own_last_error(threads, counter):
    run(threads, "errors", 100, counter)


def test_threads_share_a_tensor_and_take_turns_with_a_programs_state(threads, counter, place):
    run(threads, "sharing", 40, counter, BURNISH_DEVICE=place)


def test_a_handle_may_be_freed_while_it_is_in_use(threads, counter, place):
    run(threads, "freeing", 40 if place == "cpu" else 5, counter, BURNISH_DEVICE=place)


@pytest.mark.capi("valgrind")
def test_freeing_during_use_touches_no_freed_memory_and_leaks_none(threads, counter):
    run(*VALGRIND, threads, "freeing", 2, counter)
