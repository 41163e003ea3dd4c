import threading

import pytest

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
