"""What a compiled function shares with the host: arrays, text and threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import burnish as bn
from burnish._jit.cache import PLAIN_STREAK

# Enough to pass through each way of a call, that of plain code included.
CALLS = 4 * PLAIN_STREAK


@pytest.mark.parametrize("earlier_calls", [0, 3, CALLS])
@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize("is_view", [False, True])
class TestAnArrayThatIsPassedAndReached:
    def check(self, f, held, earlier_calls, is_view):
        compiled = bn.jit(f)
        for _ in range(earlier_calls):
            compiled(np.ones(4, np.float32))
        with pytest.raises(bn.TraceError, match="also reaches by itself"):
            compiled(held[:4] if is_view or len(held) > 4 else held)

    def test_a_write_to_the_argument_raises(self, earlier_calls, size, is_view):
        held = np.ones(size, np.float32)

        def f(x):
            x += 1
            return x * held[:4]

        self.check(f, held, earlier_calls, is_view)
        assert (held == 1).all()

    def test_a_write_through_the_other_name_raises(self, earlier_calls, size, is_view):
        owner = SimpleNamespace(held=np.ones(size, np.float32))

        def f(x):
            owner.held[0] += 1
            return x * 2

        self.check(f, owner.held, earlier_calls, is_view)


@pytest.mark.parametrize("changed", ["passed", "reached"])
def test_a_change_to_a_container_of_arrays_that_is_passed_and_reached_raises(changed):
    state = {"x": np.ones(2), "inner": [np.ones(2)], "count": 1}
    read = bn.jit(lambda passed: passed["x"] * state["count"])
    assert read(state).tolist() == [1, 1]

    def count(passed):
        (passed if changed == "passed" else state)["count"] += 1
        return passed["x"] * passed["count"] * state["count"]

    with pytest.raises(bn.TraceError, match="changes a dict with NumPy arrays"):
        bn.jit(count)(state)


def test_an_array_may_be_passed_and_reached_if_the_shared_part_is_only_read():
    table = np.arange(8, dtype=np.float32)

    @bn.jit
    def f(read, written):
        table[-1] += 1
        written += read * table[:2]

    out = np.zeros(2, np.float32)
    for _ in range(3):
        f(table[2:4], out)
    assert (out.tolist(), table[-1]) == ([0, 9], 10)


@pytest.mark.parametrize(
    "keep",
    [
        lambda text, owner: text,
        lambda text, owner: SimpleNamespace(line=text),
        lambda text, owner: {"log": [f"loss: {text}"]},
        lambda text, owner: owner.lines.append(text),
        lambda text, owner: setattr(owner, "last", {"loss": text}),
    ],
)
@pytest.mark.parametrize("show", [str, repr, "{}".format])
def test_the_text_of_a_traced_tensor_is_not_kept(keep, show):
    owner = SimpleNamespace(lines=[], last=None)
    compiled = bn.jit(lambda x: keep(show(x * 2), owner))
    for _ in range(5):
        with pytest.raises(bn.TraceError, match="keeps the text of a tensor"):
            compiled(bn.ones(2))


def test_nor_does_a_checkpoint_return_it():
    with pytest.raises(bn.TraceError, match="keeps the text of a tensor"):
        bn.checkpoint(lambda x: {"log": f"{x * 2}"})(bn.ones(2))


def test_the_text_of_a_traced_tensor_may_be_printed(capsys):
    assert bn.jit(lambda x: print(f"x is {x}") or f"{x.shape}")(bn.ones(2)) == "(2,)"
    assert capsys.readouterr().out.startswith("x is Tensor(<traced>, shape=(2,)")


def in_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def in_a_pool(work):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


@pytest.mark.parametrize("run", [in_a_thread, in_a_pool])
class TestWorkers:
    @pytest.mark.parametrize("is_passed", [False, True])
    def test_one_that_assigns_to_what_the_function_has_read_raises(self, run, is_passed):
        def f(x):
            before = x * 1
            run(lambda: x.assign(x + 1))
            return before

        total = bn.zeros(())
        with pytest.raises(bn.TraceError, match="thread that assigns"):
            bn.jit(f)(total) if is_passed else bn.jit(lambda: f(total))()

    def test_one_that_would_miss_an_assignment_raises(self, run):
        total, seen = bn.zeros(()), []

        def f():
            total.assign(total + 1)
            run(lambda: seen.append(total.item()))

        with pytest.raises(bn.TraceError, match="would see the old value"):
            bn.jit(f)()
        assert total.item() == 0

    def test_one_that_reads_before_the_assignment_agrees_with_plain_code(self, run):
        total, seen = bn.zeros(()), []

        @bn.jit
        def f():
            run(lambda: seen.append(total.item()))
            total.assign(total + 1)

        for _ in range(6):
            f()
        assert seen == [0, 1, 2, 3, 4, 5]


def test_no_assignment_is_lost_that_another_thread_makes_during_a_trace():
    total, turns = bn.zeros(()), threading.Barrier(2, timeout=60)

    def other():
        for _ in range(6):
            turns.wait()
            total.assign(total + 100)
            turns.wait()

    @bn.jit
    def f():
        new = total + 1
        turns.wait(), turns.wait()
        total.assign(new)

    thread = threading.Thread(target=other)
    thread.start()
    for _ in range(6):
        f()
    thread.join()
    assert total.item() == 606


def test_a_function_that_has_settled_on_plain_code_still_gets_tensors_for_arrays():
    compiled = bn.jit(lambda x, scale: x * scale)
    for scale in range(CALLS):
        assert compiled(bn.ones(1), scale).tolist() == [scale]
    assert type(compiled(np.ones(1), 2)) is type(compiled(x=np.ones(1), scale=2)) is bn.Tensor
