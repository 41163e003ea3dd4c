"""Running folds in turn or on joblib's workers, under one progress bar."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from joblib import Parallel, delayed

from bayes_fmri._runtime.progress import track

Result = TypeVar("Result")


def run_all(
    function: Callable[[Any], Result],
    items: Sequence[Any],
    description: str,
    n_jobs: int | None,
    progress: bool,
) -> list[Result]:
    """Apply ``function`` to each item, in order."""
    results = Parallel(n_jobs, return_as="generator")(delayed(function)(item) for item in items)
    return list(track(results, description, len(items), progress))
