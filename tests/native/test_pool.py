"""Kernel sets with threads of their own."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from anyshard import _native
from tests.native.parts import KERNELS, attention, floats, model, moe, packed, prefill, weight_format
from tests.paths import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="threads are counted in /proc")


def thread_ids():
    return {int(name) for name in os.listdir("/proc/self/task")}


def nanoseconds_of(thread):
    # The id of the thread's CPU clock, as pthread_getcpuclockid makes it.
    return time.clock_gettime_ns(~thread << 3 | 6)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def wait_until_asleep(threads):
    wait_until(lambda: all(") S " in Path(f"/proc/self/task/{each}/stat").read_text() for each in threads))


def started(count):
    """A set that has run, and its helpers' ids."""
    before, kernels = thread_ids(), KERNELS.with_threads(count)
    prefill(kernels=kernels, threads=count)
    return kernels, thread_ids() - before


def product(kernels):
    out = np.empty((50, 500), np.float32)
    kernels.multiply(weight_format(300, 500), floats(50, 300), bias=None, out=out, **packed(300, 500))
    return out


@pytest.mark.parametrize("count", [-1, 0, 10**6])
def test_an_impossible_count_is_refused(count):
    with pytest.raises(ValueError, match="threads"):
        KERNELS.with_threads(count)


def test_any_number_of_threads_gives_the_same_bits():
    kernels, native = KERNELS.with_threads(3), model(attention(), moe())
    for threads in (3, 1, 2, 8):
        assert np.array_equal(prefill(native, kernels=kernels, threads=threads), prefill(native))
        assert np.array_equal(product(kernels), product(KERNELS))


def test_helpers_start_on_first_use_with_its_affinity_and_end_with_the_set():
    before, allowed, kernels = thread_ids(), os.sched_getaffinity(0), KERNELS.with_threads(3)
    prefill(threads=4)
    assert thread_ids() <= before
    os.sched_setaffinity(0, {max(allowed)})
    try:
        product(kernels)
    finally:
        os.sched_setaffinity(0, allowed)
    helpers = thread_ids() - before
    assert [os.sched_getaffinity(each) for each in helpers] == [{max(allowed)}] * 2
    del kernels
    wait_until(lambda: not helpers & thread_ids())


def test_idle_helpers_use_no_cpu_and_wake_only_if_a_step_asks_for_them():
    kernels, helpers = started(3)
    wait_until_asleep(helpers)
    before = {each: nanoseconds_of(each) for each in helpers}

    def woken():
        wait_until_asleep(helpers)
        return sum(nanoseconds_of(each) > before[each] for each in helpers)

    time.sleep(0.2)
    assert woken() == 0
    for threads in (1, 2, 3):
        prefill(kernels=kernels, threads=threads)
        assert woken() == threads - 1


def test_several_callers_may_share_a_set():
    kernels, native, expected = KERNELS.with_threads(3), model(), prefill()
    with ThreadPoolExecutor(3) as callers:
        found = list(callers.map(lambda _: prefill(native, kernels=kernels, threads=3), range(100)))
    assert all(np.array_equal(each, expected) for each in found)


def test_a_step_that_raises_gives_the_helpers_back():
    kernels, helpers = started(2)
    tokens = _native.Embedding(table=floats(15, 40), rows=[15, 15])
    split = model(attention(inner=[40, 0]), hidden=[40, 0], tokens=tokens)
    with pytest.raises(ZeroDivisionError):
        prefill(split, kernels=kernels, peers=lambda *_: 1 / 0)
    wait_until_asleep(helpers)
    before = sum(map(nanoseconds_of, helpers))
    prefill(kernels=kernels)
    wait_until(lambda: sum(map(nanoseconds_of, helpers)) > before)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("uses_it", [False, True])
def test_a_forked_child_can_use_and_destroy_a_set(uses_it):
    (kernels, _), expected = started(3), prefill()
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            if uses_it:
                assert np.array_equal(prefill(kernels=kernels, threads=3), expected) and len(thread_ids()) == 3
            del kernels
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(prefill(kernels=kernels, threads=3), expected)


AT_EXIT = """
import threading
from tests.native.parts import KERNELS, prefill
idle, busy, has_run = KERNELS.with_threads(3), KERNELS.with_threads(3), threading.Event()
prefill(kernels=idle)
def work():
    while True:
        prefill(kernels=busy)
        has_run.set()
threading.Thread(target=work, daemon=True).start()
has_run.wait()
"""


def test_python_can_exit_while_sets_are_idle_or_busy():
    done = subprocess.run([sys.executable, "-c", AT_EXIT], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
