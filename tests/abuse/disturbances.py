"""Compiled training steps, disturbed by threads, `fork` and Ctrl-C at seeded moments."""

import concurrent.futures
import contextlib
import functools
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import burnish as bn
from abuse.cage import IS_LONG, WAITING, rng_for
from burnish import _core, nn, optim

REFUSALS = ()
ROUNDS = 1500 if IS_LONG else 100


class Training:
    """Each step lowers every weight by exactly 1, so the state says how many there have been."""

    def __init__(self):
        self.model, self.count = nn.Linear(96, 96), bn.zeros((), bn.int64)
        for parameter in self.model.parameters().values():
            parameter.assign(0)
        self.opt = optim.SGD(self.model, lr=1.0)
        self.step = bn.jit(self._step)

    def _step(self, x):
        def loss(model):
            with bn.precision(matmul="tf32"):
                return bn.checkpoint(model)(x)[0].sum()

        self.opt.update(bn.grad(loss)(self.model))
        self.count.assign(bn.scan(lambda n, _: (n + 1, None), self.count, length=1)[0])

    def run(self, rng):
        """Take a step. There are more sizes than the cache holds, so many are traced afresh."""
        self.step(bn.ones((rng.choice([1, rng.randrange(1, 200)]), 96)))

    def steps(self):
        count = self.count.item()
        assert all((p == -count).all() for p in self.model.parameters().values())
        assert self.opt.state_dict()["step"] == count
        return count


@contextlib.contextmanager
def meanwhile(*jobs):
    """Repeat each job on a thread of its own during the block, and raise what they raise."""
    done = threading.Event()

    def repeat(job):
        while not done.is_set():
            job()

    sys.setswitchinterval(1e-4)
    with concurrent.futures.ThreadPoolExecutor(len(jobs)) as pool:
        futures = [pool.submit(repeat, job) for job in jobs]
        try:
            yield
        finally:
            done.set()
        for future in futures:
            future.result()


@contextlib.contextmanager
def interrupted_after(seconds):
    """Raise `KeyboardInterrupt` from an alarm, which is more punctual than another thread."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(WAITING)


@contextlib.contextmanager
def ended_by_ctrl_c():
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        yield


def threads_lose_no_step():
    training = Training()

    def work(name):
        rng = rng_for(name)
        for _ in range(ROUNDS):
            training.run(rng)

    def look():
        weight = np.asarray(training.model.state_dict()["weight"])
        assert weight.min() == weight.max()
        bn.empty_cache()

    with meanwhile(look), concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert training.steps() == 4 * ROUNDS


def interrupted_steps(training, rng):
    for _ in range(ROUNDS):
        with contextlib.suppress(KeyboardInterrupt), interrupted_after(rng.uniform(1e-5, 2e-3)):
            while True:
                training.run(rng)
        assert not _core.is_tracing()
        yield


def an_interrupted_step_happens_whole_or_not_at_all():
    training, rng = Training(), rng_for("interrupts")
    for _ in interrupted_steps(training, rng):
        before = training.steps()
        training.run(rng)
        assert training.steps() == before + 1


def an_interrupt_leaves_other_threads_running():
    training = Training()
    with meanwhile(functools.partial(training.run, rng_for("other"))):
        list(interrupted_steps(training, rng_for("main")))
    assert training.steps() > 0


def an_endless_compiled_loop_can_be_interrupted():
    count = bn.zeros((), bn.int64)

    @bn.jit
    def spin(end):
        count.assign(count + 1)
        return bn.while_loop(lambda n: n != end, lambda n: n + 1, 0)

    spin(bn.asarray(3))
    with ended_by_ctrl_c():
        spin(bn.asarray(-1))
    assert count.item() == 1
    assert spin(bn.asarray(3)).item() == 3


def a_signal_handler_may_use_the_state_of_the_step_that_it_interrupts():
    count, seen = bn.zeros((), bn.int64), []

    def handler(*_):
        seen.append(count.item())
        raise KeyboardInterrupt

    spin = bn.jit(lambda end: count.assign(bn.while_loop(lambda n: n != end, lambda n: n + 1, 0)))
    spin(bn.asarray(3))
    signal.signal(signal.SIGINT, handler)
    with ended_by_ctrl_c():
        spin(bn.asarray(-1))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert seen == [3]


def a_child_forked_among_busy_threads_can_train():
    training = Training()
    jobs = [functools.partial(training.run, rng_for(name)) for name in range(2)]
    with meanwhile(*jobs, lambda: bn.random.normal((300, 300)).sum()):
        for _ in range(ROUNDS // 5):
            if not (child := os.fork()):
                status = 1
                try:
                    signal.alarm(WAITING // 10)
                    before = training.steps()
                    training.run(rng_for("child", before))
                    bn.random.normal((300, 300))
                    status = int(training.steps() != before + 1)
                finally:
                    os._exit(status)
            assert os.waitpid(child, 0)[1] == 0


def state_may_be_replaced_while_a_step_runs():
    state = bn.ones((200, 200))
    step = bn.jit(lambda: state.assign(state @ state / state.sum(0)))
    with meanwhile(step, lambda: state.assign(2), lambda: bn.Tensor(state).free()):
        for _ in range(ROUNDS):
            assert np.unique(np.asarray(state)).tolist() in ([1], [2])


EXIT_DURING_STEPS = """
import threading
import burnish as bn

w, running = bn.ones((200, 200)), threading.Barrier(3)
step = bn.jit(lambda: w.assign(bn.scan(lambda c, _: (c @ c / 200, None), w, length=3)[0]))

def train():
    step()
    running.wait()
    while True:
        step()

for _ in range(2):
    threading.Thread(target=train, daemon=True).start()
running.wait()
step()
"""


def the_interpreter_may_exit_during_other_threads_steps():
    for _ in range(ROUNDS // 50):
        done = subprocess.run([sys.executable, "-c", EXIT_DURING_STEPS], capture_output=True)
        assert (done.returncode, done.stderr) == (0, b""), (done.returncode, done.stderr)


def cases():
    for case in (
        threads_lose_no_step,
        an_interrupted_step_happens_whole_or_not_at_all,
        an_interrupt_leaves_other_threads_running,
        an_endless_compiled_loop_can_be_interrupted,
        a_signal_handler_may_use_the_state_of_the_step_that_it_interrupts,
        a_child_forked_among_busy_threads_can_train,
        state_may_be_replaced_while_a_step_runs,
        the_interpreter_may_exit_during_other_threads_steps,
    ):
        yield case.__name__, case
