"""Refusing a request that cannot fit in memory, before anything is allocated."""

import psutil


def require_memory(n_bytes: float, what: str, way_out: str) -> None:
    """Raise ``MemoryError`` naming ``what``, its size and ``way_out`` if it will not fit."""
    available = psutil.virtual_memory().available
    if n_bytes > available:
        raise MemoryError(
            f"{what} would take {n_bytes / 1e9:,.1f} GB, and {available / 1e9:,.1f} GB are free. "
            f"{way_out}"
        )
