"""Running folds on threads, in turn or on joblib's workers, under one progress bar."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

from joblib import Parallel, delayed, effective_n_jobs
from sklearn import config_context, get_config

from bayes_fmri._runtime.blas import one_blas_thread
from bayes_fmri._runtime.progress import track

Result = TypeVar("Result")

# Bytes of features. A fit to fewer is mostly Python, and threads would only wait for each other.
_WORTH_A_THREAD = 2**21
# Each thread works on copies of the features.
_MOST_AT_ONCE = 2**29


def side_by_side(n_fits: int, n_bytes: int, n_jobs: int | None = None) -> int:
    """How many fits to ``n_bytes`` of features should run at once on threads.

    If they cannot fill half of the cores, each is better off with all of them in its turn.
    """
    if n_bytes <= _WORTH_A_THREAD:
        return 1
    from bayes_fmri._runtime.kernels import thread_count  # With numba, which is slow to import.

    cores, room = thread_count(n_jobs), _MOST_AT_ONCE // n_bytes
    return min(cores, room) if min(n_fits, room) >= cores / 2 else 1


def on_threads(
    function: Callable[[Any], Result], items: Iterable[Any], threads: int | None, bar: str | None
) -> list[Result]:
    """``map_threads`` for work that goes through scikit-learn."""
    from bayes_fmri._runtime.kernels import map_threads

    # scikit-learn swaps the warning filters, and overlapping threads may not put them back.
    with nullcontext() if threads == 1 else one_blas_thread(), warnings.catch_warnings():
        return map_threads(partial(_configured, get_config(), function), items, threads, bar)


def run_all(
    function: Callable[[Any], Result],
    items: Sequence[Any],
    description: str,
    n_jobs: int | None,
    progress: bool,
    n_bytes: int = 0,
) -> list[Result]:
    """Apply ``function`` to each item, in order. Only with ``n_bytes`` may threads be used."""
    threads = side_by_side(len(items), n_bytes)
    if threads > 1 and n_jobs is None and effective_n_jobs(None) == 1:
        return on_threads(function, items, threads, description if progress else None)
    task = delayed(partial(_configured, get_config(), function))
    results = Parallel(n_jobs, return_as="generator")(map(task, items))
    return list(track(results, description, len(items), progress))


def _configured(config: dict[str, Any], function: Callable[[Any], Result], item: Any) -> Result:
    """scikit-learn keeps its settings for each thread apart."""
    with config_context(**config):
        return function(item)
