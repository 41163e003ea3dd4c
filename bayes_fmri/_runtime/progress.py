"""Progress bars that appear only when work turns out to be long."""

import time
from collections.abc import Generator, Iterable, Sized
from itertools import chain
from typing import TypeVar

Item = TypeVar("Item")

_QUIET_SECONDS = 2.0


def track(
    items: Iterable[Item], description: str, total: int | None = None, show: bool = True
) -> Generator[Item, None, None]:
    """Yield ``items``, with a bar on standard error once two seconds have passed."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    started = time.monotonic()
    remaining = iter(items)
    for done, item in enumerate(remaining):
        if show and time.monotonic() - started > _QUIET_SECONDS:
            from rich import console, progress

            screen = console.Console(stderr=True)
            screen.quiet = not (screen.is_terminal or screen.is_jupyter)  # Logs get no blank line.
            yield from progress.track(
                chain([item], remaining),
                description,
                total=total,
                completed=done,
                console=screen,
                transient=True,
                disable=screen.quiet,
            )
            return
        yield item
