import io
import multiprocessing
import sys
import threading
import time
import weakref

import numpy as np
import pytest

from bayes_fmri._runtime import progress
from bayes_fmri._runtime.kernels import map_threads


def test_results_keep_their_order_and_nested_calls_finish():
    def row(n):
        return map_threads(lambda k: n * k, range(5), 3)

    assert map_threads(row, range(20), 3, "Rows") == [[n * k for k in range(5)] for n in range(20)]


def test_items_run_together_and_the_first_error_is_raised_and_stops_the_rest():
    both, started = threading.Barrier(2), []

    def fail(item):
        started.append(item)
        both.wait(60)
        raise ValueError(f"item {item}")

    with pytest.raises(ValueError, match="item 0"):
        map_threads(fail, range(50), 2)
    assert sorted(started) == [0, 1]


def test_a_nested_call_keeps_nothing_while_the_helpers_are_busy():
    both = threading.Barrier(2)

    def is_freed(_):
        both.wait(60)
        array = weakref.ref(map_threads(np.zeros, [1, 2], 2)[0])
        freed = array() is None
        both.wait(60)
        return freed

    assert map_threads(is_freed, range(2), 2) == [True, True]


def test_ctrl_c_stops_the_calls_nested_in_other_items():
    both, done = threading.Barrier(2), []

    def fold(item):
        both.wait(60)
        if item:
            raise KeyboardInterrupt
        map_threads(lambda _: done.append(time.sleep(0.01)), range(1000), 1)

    with pytest.raises(KeyboardInterrupt):
        map_threads(fold, range(2), 2)
    assert len(done) < 1000


def test_an_error_takes_the_bar_down(monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    monkeypatch.setenv("FORCE_COLOR", "1")
    with pytest.raises(ZeroDivisionError) as kept:
        map_threads(lambda item: 1 / item, range(4), 2, "Dividing")
    assert kept.traceback and sys.stderr is screen


def meet():
    both = threading.Barrier(2)
    map_threads(lambda _: both.wait(60), range(2), 2)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_helpers_of_its_own():
    meet()
    child = multiprocessing.get_context("fork").Process(target=meet)
    child.start()
    child.join()
    assert child.exitcode == 0
