"""Compiling numba kernels and running them on threads.

Kernels release the GIL and run on threads. numba's own ``parallel=True`` is avoided:
its OpenMP layer breaks forked workers and its fallback layer aborts under joblib threads.
"""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import ContextVar, copy_context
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

# The errors, by item, of each ``map_threads`` that is under way around this one.
_enclosing_errors = ContextVar[tuple[dict[int, BaseException], ...]]("errors", default=())
_INTERRUPT = -1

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


class _Helpers:
    """Threads that are kept, since a new one takes longer to reach a core than many a kernel runs.

    Work goes only to idle ones. Behind a busy one it would keep its arrays, even once cancelled.
    """

    def __init__(self, count: int) -> None:
        self._count, self._pool = count, ThreadPoolExecutor(count, HELPER_NAME)
        self._busy: set[Future[None]] = set()

    def start(self, work: Callable[[], None], most: int) -> list[Future[None]]:
        self._busy -= {helper for helper in [*self._busy] if helper.done()}
        idle = range(min(most, self._count - len(self._busy)))
        self._busy.update(started := [self._pool.submit(copy_context().run, work) for _ in idle])
        return started


@cache
def _helpers(process: int, count: int) -> _Helpers:
    """A forked child has none of its parent's threads."""
    return _Helpers(count)


def map_threads(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    n_jobs: int | None = None,
    progress: str | None = None,
) -> list[Result]:
    """Apply ``function`` to ``items`` on threads, in order. ``progress`` names a bar for long work.

    The caller works too, and waits for no helper that has yet to begin. So short work costs little
    more than a loop, and nested calls share the cores. An error drops the items not started, and
    Ctrl-C also those of nested calls.
    """
    items, n_threads, enclosing = list(items), thread_count(n_jobs), _enclosing_errors.get()
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}
    helpers: list[Future[None]] = []
    queue = track(enumerate(items), progress or "", len(items), show=progress is not None)
    lock = threading.Lock()

    def work(before_each: Callable[[], None] = lambda: None) -> None:
        _enclosing_errors.set((*enclosing, errors))
        place = _INTERRUPT
        try:
            while not errors:
                if enclosing and any(_INTERRUPT in outer for outer in enclosing):
                    raise KeyboardInterrupt
                before_each()
                with lock:
                    if (task := next(queue, None)) is None:
                        return
                place, item = task
                results[place] = function(item)
        except BaseException as error:
            errors[place if isinstance(error, Exception) else _INTERRUPT] = error

    def recruit() -> None:
        if (wanted := min(len(items), n_threads) - 1 - len(helpers)) > 0:
            helpers.extend(_helpers(os.getpid(), n_threads - 1).start(work, wanted))

    try:
        copy_context().run(work, recruit)
        if begun := [helper for helper in helpers if not helper.cancel()]:
            wait(begun)
    except KeyboardInterrupt as error:
        errors[_INTERRUPT] = error
    with lock:  # A traceback would keep the bar on the screen.
        queue.close()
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
