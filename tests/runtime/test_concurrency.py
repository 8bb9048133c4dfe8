"""Threads, `fork` and interrupts in the middle of Burnish's calls."""

import subprocess
import sys
import threading

import pytest

import burnish as bn


def test_in_place_operators_from_threads_lose_no_update():
    holder = [bn.zeros(200_000)]

    def count():
        for _ in range(100):
            holder[0] += 1

    threads = [threading.Thread(target=count) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (holder[0] == 400).all()


FORK_DURING_A_STEP = """
import os, signal, threading
import burnish as bn

w, running, done = bn.ones((500, 500)), threading.Event(), threading.Event()
step = bn.jit(lambda: w.assign(w @ w / 500))

def train():
    while not done.is_set():
        step()
        running.set()

thread = threading.Thread(target=train)
thread.start()
running.wait()
statuses = []
for _ in range(5):
    if not (child := os.fork()):
        signal.alarm(30)
        step()
        os._exit(0 if (w == 1).all() else 1)
    statuses.append(os.waitpid(child, 0)[1])
done.set()
thread.join()
print(statuses)
"""


def test_a_child_forked_during_another_thread_s_step_can_use_its_state():
    result = subprocess.run(
        [sys.executable, "-c", FORK_DURING_A_STEP], capture_output=True, text=True
    )
    assert result.stdout.strip() == "[0, 0, 0, 0, 0]", result.stderr


FORK_INSIDE_A_LOCK = """
import gc, os, signal, threading
import burnish as bn
from burnish import _guards
from burnish._base import _locks

bn.jit(bn.negative)(bn.ones(1))
holding, done = threading.Event(), threading.Event()

def hold():
    with _guards.Watch(hold, []), _locks.lock("held"):
        holding.set()
        done.wait()

threading.Thread(target=hold).start()
holding.wait()
if not (child := os.fork()):
    signal.alarm(30)
    with _locks.lock("held"):
        result = bn.jit(bn.square)(bn.asarray(3)).item()
    print(result, gc.isenabled(), flush=True)
    os._exit(0)
done.set()
print(os.waitpid(child, 0)[1])
"""


def test_a_child_forked_while_another_thread_traces_can_trace():
    result = subprocess.run(
        [sys.executable, "-c", FORK_INSIDE_A_LOCK], capture_output=True, text=True
    )
    assert result.stdout.split() == ["9", "True", "0"], result.stderr


class Interrupting:
    """Stands for Ctrl-C arriving while Burnish looks at an argument."""

    def interrupt(self):
        raise KeyboardInterrupt

    __repr__ = __len__ = __index__ = interrupt


@pytest.mark.parametrize(
    "call",
    [
        lambda x, odd: x.to(odd),
        lambda x, odd: x.astype(odd),
        lambda x, odd: x.dtype == odd,
        lambda x, odd: x[odd],
        lambda x, odd: x.sum(axis=odd),
    ],
)
def test_an_interrupt_while_reading_an_argument_is_not_swallowed(call):
    with pytest.raises(KeyboardInterrupt):
        call(bn.ones(2), Interrupting())


FORKED_DRAWS = """
import multiprocessing, os
import burnish as bn

def children(draw, count=2):
    found = []
    for _ in range(count):
        reader, writer = multiprocessing.Pipe()
        if not os.fork():
            writer.send(draw(()).item())
            os._exit(0)
        found.append(reader.recv())
        os.wait()
    return found

def seeded():
    bn.random.seed(0)
    return [*children(bn.random.normal, 3), bn.random.normal(()).item()]

first, seven = seeded(), bn.random.Generator(7)
print(len(set(first)), first == seeded(), first[-1] == bn.random.Generator(0).normal(()).item())
print(len(set(children(bn.random.Generator().normal))), len(set(children(seven.normal))))
"""


def run(script):
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_each_forked_child_draws_its_own_numbers_which_a_seed_fixes():
    assert run(FORKED_DRAWS) == ["4", "True", "True", "2", "1"]


FORK_DURING_AN_EPOCH = """
import os, signal, threading
import burnish as bn

class Waiting(bn.nn.Identity):
    def forward(self, x):
        if not self.training and os.getpid() == parent:
            began.set(), done.wait()
        return x

parent, model, began, done = os.getpid(), Waiting(), threading.Event(), threading.Event()
threading.Thread(target=lambda: bn.train.predict(model, bn.ones(1), compile=False)).start()
began.wait()
batches = iter(bn.data.Loader(list(range(20)), 2, num_workers=2))
next(batches)
if not (child := os.fork()):
    signal.alarm(30)
    print(bn.concat(list(batches)).tolist() == list(range(2, 20)), model.training, flush=True)
    os._exit(0)
done.set()
print(os.waitpid(child, 0)[1], len(list(batches)))
"""


def test_a_child_carries_on_with_an_epoch_and_is_free_of_other_threads_modes():
    assert run(FORK_DURING_AN_EPOCH) == ["True", "True", "0", "9"]
