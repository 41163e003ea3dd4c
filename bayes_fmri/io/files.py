"""What every reader shares: lists of files, errors that name the file, and joblib."""

import errno
import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import joblib

from bayes_fmri._runtime.blas import one_blas_thread
from bayes_fmri._runtime.kernels import thread_count
from bayes_fmri._runtime.progress import track

PathLike: TypeAlias = str | os.PathLike[str]
Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_COMPRESSION = 1032  # The limit of the deflate format.
# Each file in flight holds a whole run in memory, and a disk feeds few readers.
_DEFAULT_READERS = 4
_TOPICS = ("Files", "Labels", "Timing", "Confounds", "Left out", "Missing", "Respelt", "Unusable")


class FileError(ValueError):
    """A file cannot be used. The message names the file and the cause."""


class Summary(Counter[tuple[str, str]]):
    """What a reading found, used and left out: a count for each (topic, phrase)."""

    def as_dict(self) -> dict[str, list[str]]:
        """The counted phrases of each topic."""
        topics: dict[str, list[str]] = {topic: [] for topic in _TOPICS}
        for (topic, phrase), count in (+self).items():
            topics[topic].append(f"{count:,} {phrase.replace('(s)', 's' * (int(count) != 1))}")
        return {topic: phrases for topic, phrases in topics.items() if phrases}

    def __str__(self) -> str:
        topics = self.as_dict().items()
        return "\n".join(f"  {name}: {'; '.join(abridged(own, 6))}" for name, own in topics)


def abridged(items: list[Any], most: int) -> list[Any]:
    """The first ``most`` items, and then how many more there are."""
    return items if len(items) <= most else [*items[:most], f"and {len(items) - most:,} more"]


def is_path(source: Any) -> bool:
    """Whether ``source`` names a file, as opposed to holding data."""
    return isinstance(source, (str, Path, os.PathLike))


def name_of(source: Any, role: str) -> str:
    """What to call ``source`` in a message: its path, or else its role."""
    return os.fspath(source) if is_path(source) else role


@contextmanager
def naming(name: PathLike) -> Iterator[None]:
    """Put the file's name in front of any ``ValueError`` raised inside."""
    try:
        yield
    except FileError:
        raise
    except ValueError as error:
        raise FileError(f"{name}: {error}") from None


@contextmanager
def decoding(name: PathLike, kind: str) -> Iterator[None]:
    """Report whatever a format's library raises as a damaged file."""
    try:
        yield
    except (FileError, FileNotFoundError, IsADirectoryError, PermissionError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise FileError(f"{name}: truncated, damaged or not {kind} ({cause}).") from error


def as_list(sources: Any) -> list[Any]:
    """One source or many as a list, with paths checked and wildcards expanded."""
    single = is_path(sources) or isinstance(sources, Mapping) or not isinstance(sources, Iterable)
    if single or getattr(sources, "ndim", 1) > 1:
        sources = [sources]
    listed: list[Any] = []
    for source in sources:
        listed += _matching_paths(source) if is_path(source) else [source]
    if not listed:
        raise ValueError("The list of files is empty. Did a wildcard match nothing?")
    return listed


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """Sort so that ``beta_2`` comes before ``beta_10``."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def downloaded(path: Path) -> Path:
    """The path, unless it is a link to nothing, as in a DataLad data set that is partly fetched."""
    if not path.exists():
        raise FileError(f"{path}: this is a link to a file that is not here. Fetch it first.")
    return path


def _matching_paths(source: PathLike) -> list[Path]:
    path = Path(os.path.abspath(Path(source).expanduser()))  # noqa: PTH100 (keeps annex links)
    if path.exists():
        return [path]
    if matches := glob.glob(str(path), recursive=True):  # noqa: PTH207 (absolute pattern)
        return in_natural_order(downloaded(Path(match)) for match in matches)
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(source))


def map_files(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    description: str,
    n_jobs: int | None,
    tiny: bool = False,
) -> Iterator[Result]:
    """Yield ``function(item)`` in order, on threads or on the joblib backend in force.

    The work on ``tiny`` files is mostly Python's, which threads only slow down.
    """
    if n_jobs is None:
        readers = 1 if tiny else min(thread_count(None), _DEFAULT_READERS)
        n_jobs = max(joblib.effective_n_jobs(None), readers)
    if len(items) == 1:
        n_jobs = 1  # joblib polls its threads every 10 ms, which is longer than a small file takes.
    parallel = joblib.Parallel(n_jobs, prefer="threads", return_as="generator")
    # joblib scatters arguments to one Dask worker, where they die with it. What is bound into
    # the function stays with the scheduler, which can then run the task again elsewhere.
    tasks = (joblib.delayed(partial(function, item))() for item in items)
    # The files run in parallel, and BLAS threads that spin between products would take their cores.
    with nullcontext() if n_jobs == 1 else one_blas_thread():
        yield from track(parallel(tasks), description, total=len(items))
