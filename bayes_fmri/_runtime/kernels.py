"""Compiling numba kernels and running them on threads.

Kernels release the GIL and run on threads. numba's own ``parallel=True`` is avoided:
its OpenMP layer breaks forked workers and its fallback layer aborts under joblib threads.
"""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar, cast

import joblib
import numba
import numpy as np

from bayes_fmri._runtime.compiler import Kernel
from bayes_fmri._runtime.kernel_cache import KernelCache
from bayes_fmri._runtime.progress import track

Function = TypeVar("Function", bound=Callable[..., Any])
Item = TypeVar("Item")
Result = TypeVar("Result")

# Lets loops vectorise while NaN and infinity keep their meaning.
REORDER = {"reassoc", "contract", "arcp", "nsz"}
HELPER_NAME = "bayes_fmri"

# glibc gives back freed memory beyond twice the largest block that it has freed, up to 32 MB (see
# mallopt). Without this one, which is never touched, each block of features is paged in afresh.
np.empty(31 * 2**20, np.uint8)


def kernel(unroll: bool = False, **options: Any) -> Callable[[Function], Function]:
    """Return a decorator that compiles a GIL-free function, cached on disk where possible.

    ``unroll`` doubles the machine code and the time to make it. It pays in a hot loop that sums
    values from cache. ``options`` are numba's.
    """

    def decorate(function: Function) -> Function:
        if numba.config.DISABLE_JIT:  # Compiled arithmetic overflows and divides in silence.
            return np.errstate(all="ignore")(function)
        compiled = Kernel(function, {}, {"nogil": True, "error_model": "numpy"} | options, unroll)
        # A read-only install with no writable home has nowhere to cache: compile per process.
        with suppress(RuntimeError):
            for build in compiled, compiled.part:
                build._cache = KernelCache(build)
        return cast(Function, compiled)

    return decorate


@cache
def _usable_cores(process: int) -> int:
    """Counted once per process: joblib reads the cgroup's files on every call."""
    return int(joblib.cpu_count())


def thread_count(n_jobs: int | None) -> int:
    """Resolve ``n_jobs``: ``None`` and -1 mean every usable core, -2 all but one."""
    if n_jobs == 0:
        raise ValueError("n_jobs=0 asks for no threads; use None for every core.")
    if n_jobs is not None and n_jobs > 0:
        return n_jobs
    return max(1, _usable_cores(os.getpid()) + 1 + (n_jobs or -1))


@cache
def _helpers(process: int, count: int) -> ThreadPoolExecutor:
    """Kept, since a new thread takes longer to reach a core than many a kernel runs."""
    return ThreadPoolExecutor(count, HELPER_NAME)


def map_threads(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    n_jobs: int | None = None,
    progress: str | None = None,
) -> list[Result]:
    """Apply ``function`` to ``items`` on threads, in order. Ctrl-C drops the items not started.

    The caller works too, and waits for no helper that has yet to begin. So short work costs little
    more than a loop, and nested calls share the cores. ``progress`` names a bar for long work.
    """
    items, n_threads = list(items), thread_count(n_jobs)
    queue = enumerate(items if progress is None else track(items, progress))
    if min(n_threads, len(items)) < 2:
        return [function(item) for _, item in queue]
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}
    lock = threading.Lock()

    def work() -> None:
        place = -1
        try:
            while not errors:
                with lock:
                    if (task := next(queue, None)) is None:
                        return
                place, item = task
                results[place] = function(item)
        except BaseException as error:
            errors[place if isinstance(error, Exception) else -1] = error

    pool = _helpers(os.getpid(), n_threads - 1)
    helpers = [pool.submit(copy_context().run, work) for _ in items[1:n_threads]]
    work()
    wait([helper for helper in helpers if not helper.cancel()])
    if errors:
        raise errors[min(errors)]
    return results


def blocks(length: int, size: int) -> list[slice]:
    """Cut ``range(length)`` into consecutive slices of at most ``size``."""
    size = max(1, size)
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def shares(length: int, most: int) -> list[slice]:
    """Blocks of about ``most`` at the most, that two threads finish together.

    They are whole numbers of vectors, and do not depend on the threads, so results do not either.
    """
    n_blocks = -(-length // most)
    n_blocks += n_blocks % 2 if n_blocks > 1 else not n_blocks
    return blocks(length, 32 * -(-length // (32 * n_blocks)))
