"""When a run's volumes were acquired."""

import math
from typing import Any

import numpy as np
import pandas as pd

from bayes_fmri.io.bids import sidecar
from bayes_fmri.io.files import is_path
from bayes_fmri.io.images import Image

_LONGEST_TR = 50.0  # Beyond this a value is in milliseconds; sparse designs reach about 20 s.


def run_timing(
    source: Any, image: Image | None, tr: float | None, override: bool
) -> tuple[float | None, float]:
    """The TR (None if nothing states it) and the time of the first volume, in seconds.

    The header, the sidecar and ``tr`` must agree. Where the first two differ, ``tr`` may side
    with either; with ``override`` it need side with neither.
    """
    metadata = sidecar(source) if is_path(source) else {}
    stated = {}
    if image is not None and image.tr is not None:
        stated["the header"] = image.tr
    if metadata.get("RepetitionTime") is not None:
        stated["the sidecar"] = _seconds(metadata, "RepetitionTime")
    start = image.start if image is not None else 0.0
    if metadata.get("StartTime") is not None:
        start = _seconds(metadata, "StartTime")
    claims = " and ".join(f"{where} says {value:g} s" for where, value in stated.items())
    if tr is None:
        if not all(_same(value, min(stated.values())) for value in stated.values()):
            raise ValueError(f"contradictory TR: {claims}. Pass the right one as tr=.")
        tr = stated.get("the sidecar", stated.get("the header"))
    elif stated and not override and not any(_same(tr, value) for value in stated.values()):
        raise ValueError(
            f"contradictory TR: tr={tr:g} was given, but {claims}. If the file is wrong, add "
            "override_tr=True."
        )
    if tr is not None and not 0 < tr < _LONGEST_TR:
        raise ValueError(
            f"a TR of {tr:g} s is not plausible. Pass tr= in seconds, with override_tr=True if "
            "the file says otherwise."
        )
    return tr, start


def per_file(value: Any, files: list[Any]) -> list[Any]:
    """A TR for each file, from one for all or a sequence."""
    values = [value] * len(files) if np.ndim(value) == 0 else list(value)
    if len(values) != len(files):
        raise ValueError(f"tr has {len(values)} values for {len(files)} files.")
    return [None if pd.isna(seconds) else float(seconds) for seconds in values]


def _same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-3)


def _seconds(metadata: dict[str, Any], key: str) -> float:
    try:
        seconds = float(metadata[key])
    except (TypeError, ValueError):
        seconds = math.nan
    if not math.isfinite(seconds):
        raise ValueError(f"the sidecar's {key} is {metadata[key]!r}, not a number of seconds.")
    return seconds
