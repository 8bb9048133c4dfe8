"""The queue's bound, and that nothing hangs: cancelling, closing, forking and exiting."""

import asyncio
import concurrent.futures
import gc
import os
import subprocess
import sys
import textwrap

import pytest

import burnish as bn
from burnish.serve import Batcher

from .common import FOR_EVER, PATIENCE, Gate, Recorded, results


@pytest.fixture
def held():
    """A batcher with room for 3 whose thread is busy, its gate, and the batches that ran."""
    seen = Recorded(bn.negative)
    gate = Gate(seen)
    with Batcher(gate, 1, 0, max_queue_size=3) as batcher:
        running = batcher.submit(0)
        assert gate.reached.wait(PATIENCE) and not running.cancel()
        yield batcher, gate, seen.batches
        gate.opened.set()


def python(script):
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(script)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


def test_a_full_queue_refuses_and_loses_nothing(held):
    batcher, gate, _ = held
    futures = [batcher.submit(i) for i in (1, 2, 3)]
    with pytest.raises(bn.Overloaded, match="3 requests waiting"):
        batcher.submit(4)
    gate.opened.set()
    assert [y.item() for y in results(futures)] == [-1, -2, -3]
    assert batcher.submit(5).result(PATIENCE).item() == -5


def test_a_full_queue_does_not_wait_for_a_batch_that_it_cannot_fill():
    with Batcher(bn.negative, 32, FOR_EVER, max_queue_size=2) as batcher:
        assert [y.item() for y in results([batcher.submit(1), batcher.submit(2)])] == [-1, -2]


def test_a_cancelled_request_never_runs_and_frees_its_place(held):
    batcher, gate, batches = held
    first, cancelled, third = [batcher.submit(i) for i in (1, 2, 3)]
    assert cancelled.cancel() and cancelled.cancel()
    assert concurrent.futures.wait([cancelled], timeout=0).done == {cancelled}
    last = batcher.submit(4)
    gate.opened.set()
    assert [y.item() for y in results([first, third, last])] == [-1, -3, -4]
    assert [batch.item() for batch in batches] == [0, 1, 3, 4]


def test_cancelling_passes_between_a_task_and_its_request(held):
    batcher, *_ = held

    async def main():
        futures = [batcher.submit(1), batcher.submit(2)]
        tasks = [asyncio.ensure_future(future) for future in futures]
        await asyncio.sleep(0)
        tasks[0].cancel(), futures[1].cancel()
        await asyncio.wait(tasks, timeout=PATIENCE)
        return [each.cancelled() for each in (*futures, *tasks)]

    assert asyncio.run(main()) == [True] * 4


def test_cancelling_while_batches_are_taken_swaps_no_answer():
    def caller(start):
        for i in range(start, start + 300):
            future = batcher.submit(i)
            if i % 3 or not future.cancel():
                assert future.result(PATIENCE).item() == -i

    with Batcher(bn.negative, 4, 0) as batcher, concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(caller, range(0, 8000, 1000)))


def test_a_task_wakes_even_for_stop_iteration():
    async def main():
        with Batcher(lambda x: next(iter(())), 1) as batcher:
            await asyncio.wait_for(batcher.submit(1), PATIENCE)

    with pytest.raises(RuntimeError, match="StopIteration"):
        asyncio.run(main())


def test_closing_finishes_what_was_accepted_and_refuses_more():
    batcher = Batcher(bn.negative, 32, 1e300)
    futures = [batcher.submit(i) for i in range(3)]
    batcher.close()
    assert [future.result(0).item() for future in futures] == [0, -1, -2]
    with pytest.raises(RuntimeError, match="closed") as raised:
        batcher.submit(3)
    assert isinstance(raised.value, bn.BurnishError)
    batcher.close()


def test_a_callback_may_exit_or_close(held, caplog):
    batcher, gate, _ = held
    futures = [batcher.submit(i) for i in (1, 2, 3)]
    futures[0].add_done_callback(sys.exit)
    futures[1].add_done_callback(lambda _: batcher.close())
    gate.opened.set()
    assert [y.item() for y in results(futures)] == [-1, -2, -3]
    assert [record.exc_info[0] for record in caplog.records] == [SystemExit]


def test_a_batcher_that_is_dropped_answers_and_ends_its_thread():
    batcher = Batcher(bn.negative, 32, FOR_EVER)
    future, thread = batcher.submit(1), batcher._scheduler._thread
    del batcher
    gc.collect()
    assert future.result(PATIENCE).item() == -1
    thread.join(PATIENCE)
    assert not thread.is_alive()


def test_exiting_finishes_what_was_accepted_and_needs_no_extra():
    script = """
        import sys
        sys.modules.update(dict.fromkeys(["prometheus_client", "starlette", "uvicorn"]))
        import burnish as bn
        inner = bn.serve.Batcher(bn.negative, 32, 1e9)
        batcher = bn.serve.Batcher(lambda x: inner.submit(x).result(), 32, 1e9)
        batcher.submit(4).add_done_callback(lambda future: print(future.result().item()))
    """
    assert python(script) == ["-4"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_a_batcher_works_on_both_sides_of_a_fork():
    script = """
        import os, signal, sys
        import burnish as bn
        batcher = bn.serve.Batcher(bn.negative, 2, 1e9)
        early = batcher.submit(1)
        if os.fork() == 0:
            signal.alarm(30)
            print(*[f.result().item() for f in [batcher.submit(2), batcher.submit(3)]])
            try:
                early.result()
            except bn.BurnishError as error:
                print("fork" in str(error))
            sys.exit()
        print(os.wait()[1], batcher.submit(4).result().item(), early.result().item())
    """
    assert python(script) == ["-2", "-3", "True", "0", "-4", "-1"]
