"""The loader's threads: their order, their random streams, their errors and their end."""

import gc
import threading

import numpy as np
import pytest

import burnish as bn
from burnish.data import Loader
from data.datasets import Made, noisy, plain

# A test waits this long only if it is about to fail.
PATIENCE = 60


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= before


def draws(batches):
    return [number for _, rows in plain(batches) for row in rows for number in row]


@pytest.mark.parametrize("data", [(np.arange(23), np.arange(23.0)), noisy(23)])
@pytest.mark.parametrize("seed", [None, 3])
def test_the_number_of_workers_changes_nothing(data, seed):
    def run(workers):
        bn.random.seed(0)
        loader = Loader(data, 4, shuffle=True, seed=seed, num_workers=workers)
        return plain(loader), plain(loader), bn.random.get_state().tolist()

    assert run(0) == run(1) == run(3) == run(20)


def test_batches_come_in_order_when_a_later_one_is_ready_first():
    third_is_made = threading.Event()

    def make(i):
        if i == 0:
            assert third_is_made.wait(PATIENCE)
        if i == 2:
            third_is_made.set()
        return i

    assert plain(Loader(Made(4, make), 1, num_workers=2)) == [[0], [1], [2], [3]]


def test_a_worker_keeps_two_batches_ready_and_no_more():
    fetched, third_is_made = [], threading.Event()

    def make(i):
        fetched.append(i)
        if i == 2:
            third_is_made.set()
        return i

    for _ in Loader(Made(100, make), 1, num_workers=1):
        assert third_is_made.wait(PATIENCE)
        break
    assert fetched == [0, 1, 2]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("data", [np.arange(5.0), list(np.arange(5.0))], ids=["array", "samples"])
def test_batches_arrive_on_the_device(device, data, workers):
    with bn.use_device("cpu"):
        named = list(Loader(data, 2, num_workers=workers, device=device))
        default = list(Loader(data, 2, num_workers=workers))
    assert {batch.device for batch in named} == {device}
    assert {str(batch.device) for batch in default} == {"cpu"}
    assert {batch.device for batch in Loader(data, 2, num_workers=workers)} == {device}
    assert plain(named) == [[0, 1], [2, 3], [4]]


@pytest.mark.parametrize("workers", [0, 2])
def test_every_sample_epoch_and_loader_draws_new_numbers(workers):
    bn.random.seed(0)
    first, second = (Loader(noisy(6), 2, num_workers=workers) for _ in range(2))
    seeded = Loader(noisy(6), 2, num_workers=workers, seed=0)
    numbers = [n for loader in (first, first, second, seeded, seeded) for n in draws(loader)]
    assert len(set(numbers)) == 60


@pytest.mark.parametrize("workers", [0, 2])
def test_the_loop_body_keeps_the_global_stream(workers):
    bn.random.seed(4)
    got = [bn.random.uniform(()).item() for _ in Loader(noisy(6), 2, seed=0, num_workers=workers)]
    alone = bn.random.Generator(4)
    assert got == [alone.uniform(()).item() for _ in range(3)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("workers", [0, 3])
def test_a_compiled_augmentation_draws_from_the_batchs_stream(workers):
    compiled = bn.jit(lambda: bn.random.uniform(2))
    compiled()
    loader = Loader(Made(40, lambda i: (i, compiled())), 2, seed=0, num_workers=workers)
    assert draws(loader) == draws(Loader(noisy(40), 2, seed=0))


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt, SystemExit])
def test_an_error_reaches_the_caller_unchanged_and_in_its_turn(workers, kind):
    error, broken = kind("mine"), {5}

    def make(i):
        if i in broken:
            raise error
        return i

    loader, seen = Loader(Made(8, make), 2, num_workers=workers), []
    with pytest.raises(kind) as caught:
        for batch in loader:
            seen += batch.tolist()
    assert caught.value is error
    assert caught.traceback[-1].name == "make"
    assert seen == [0, 1, 2, 3]

    broken.clear()
    loader.load_state_dict(loader.state_dict())
    assert plain(loader) == [[4, 5], [6, 7]]


def test_the_threads_end_with_the_loop_however_it_ends():
    loader, idle = Loader(noisy(50), 2, num_workers=3), threading.active_count()
    for _ in loader:
        assert threading.active_count() > idle
    assert threading.active_count() == idle
    for _ in loader:
        break
    assert threading.active_count() == idle
    with pytest.raises(ZeroDivisionError):
        for _ in loader:
            raise ZeroDivisionError
    assert threading.active_count() == idle

    cycle = [iter(loader)]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()
    assert threading.active_count() == idle


def test_a_sample_that_hangs_does_not_hold_the_loop_and_its_batch_is_given_up():
    stuck, release, fetched, threads = threading.Event(), threading.Event(), [], set()

    def make(i):
        fetched.append(i)
        threads.add(threading.current_thread())
        if i == 3:
            stuck.set()
            release.wait(PATIENCE)
        return i

    for _ in Loader(Made(9, make), 3, num_workers=1):
        assert stuck.wait(PATIENCE)
        break
    [worker] = threads
    assert worker.is_alive()
    release.set()
    worker.join(PATIENCE)
    assert fetched == [0, 1, 2, 3]
