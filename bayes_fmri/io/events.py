"""BIDS events, and the weights that turn a run's volumes into one example per event."""

from typing import Any

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.io.cleaning import Preprocessing
from bayes_fmri.io.tables import find_column, number_columns, read_table

# The response to a brief event is near its peak from 4 to 8 s after it.
_DELAY, _SHORTEST_WINDOW = 4.0, 4.0
_TOLERANCE = 1e-3  # Seconds: onsets are rounded to milliseconds.


def read_events(source: Any) -> pd.DataFrame:
    """An events table with numeric ``onset`` and ``duration``, indexed by line."""
    table = read_table(source)
    timing = {name: find_column(table, name) for name in ("onset", "duration")}
    if lacking := [name for name, column in timing.items() if column is None]:
        raise ValueError(f"there is no {lacking[0]!r} column; the columns are {list(table)}.")
    if table.empty:
        raise ValueError("there are no events in it.")
    if any(name != column for name, column in timing.items()):
        table = table.rename(columns={column: name for name, column in timing.items()})
    onset, duration = number_columns(table, ["onset", "duration"]).T
    for row in np.flatnonzero(~np.isfinite(onset))[:1]:
        what = "an n/a" if np.isnan(onset[row]) else "an infinite"
        raise ValueError(f"line {table.index[row]} has {what} onset. Correct or delete the row.")
    for row in np.flatnonzero((duration < 0) | np.isinf(duration))[:1]:
        raise ValueError(f"line {table.index[row]} has a duration of {duration[row]:g} s.")
    table["onset"], table["duration"] = onset, duration
    return table


def windows(events: pd.DataFrame, settings: Preprocessing) -> tuple[Array, Array]:
    """When the response to each event starts and stops, in seconds."""
    onset = events["onset"].to_numpy()
    if settings.window is not None:
        return onset + settings.window[0], onset + settings.window[1]
    return onset + _DELAY, onset + _DELAY + np.fmax(events["duration"].to_numpy(), _SHORTEST_WINDOW)


def recorded(
    events: pd.DataFrame,
    chosen: Array,
    times: Array,
    tr: float,
    settings: Preprocessing,
    drop: bool,
) -> Array:
    """The ``chosen`` events whose response mostly lies in the run. Unless ``drop``, all must."""
    start, stop = windows(events, settings)
    end = times[-1] + tr
    share = (np.minimum(stop, end) - np.maximum(start, min(times[0], 0))) / (stop - start)
    inside: Array = chosen & (share >= 0.5 - _TOLERANCE) & (events["onset"].to_numpy() < end)
    if not drop and (inside != chosen).any():
        row = int(np.argmax(inside != chosen))
        where = "before the start" if start[row] < 0 else "past the end"
        raise ValueError(
            f"the event on line {events.index[row]} (onset {events['onset'].iloc[row]:g} s, "
            f"response from {start[row]:g} to {stop[row]:g} s) is {where} of the run, whose "
            f"{len(times)} volumes last {end:g} s. Check the TR and that onsets are seconds from "
            "the run's start, or pass drop_unrecorded=True to leave such events out."
        )
    return inside


def in_window(events: pd.DataFrame, times: Array, settings: Preprocessing) -> Array:
    """(events, volumes): whether each volume lies in each event's half-open window."""
    start, stop = windows(events, settings)
    inside: Array = (times >= start[:, None] - _TOLERANCE) & (times < stop[:, None] - _TOLERANCE)
    return inside


def trial_weights(
    events: pd.DataFrame,
    chosen: Array,
    times: Array,
    kept: Array,
    basis: Array,
    settings: Preprocessing,
) -> Array:
    """(chosen events, volumes) weights whose product with a cleaned run gives the examples."""
    if settings.estimate == "window":
        inside = in_window(events, times, settings)[chosen] & kept
        return np.asarray(inside / inside.sum(axis=1, keepdims=True))
    weights = np.zeros((chosen.sum(), len(times)))
    responses, basis = _responses(events, times, settings.hrf)[kept], basis[kept]
    # Taking the nuisance out of both sides gives the coefficients of the joint model.
    responses -= basis @ (basis.T @ responses)
    weights[:, kept] = _glm_weights(responses, chosen, separately=settings.estimate == "lss")
    return weights


def _responses(events: pd.DataFrame, times: Array, hrf: str) -> Array:
    """(volumes, events): the response that each event is expected to cause."""
    from nilearn.glm.first_level import compute_regressor

    # BIDS writes an impulse as a duration of 0, and an unknown duration as n/a.
    timing = events[["onset", "duration"]].fillna(0.0).to_numpy()
    responses = np.zeros((len(times), len(events)))
    for event, (onset, duration) in enumerate(timing):
        if times[0] - 24 <= onset < times[-1]:  # nilearn models nothing outside this span.
            responses[:, [event]] = compute_regressor(([onset], [duration], [1.0]), hrf, times)[0]
    return responses


def _glm_weights(responses: Array, chosen: Array, separately: bool) -> Array:
    """Rows of the least-squares solution. No design uses a label, so none can leak one."""
    from nilearn.glm import OLSModel

    if separately:
        total = responses.sum(axis=1)
        designs = [np.column_stack([own, total - own]) for own in responses.T[chosen]]
        models = [(OLSModel(design), design, [0]) for design in designs]
    else:
        models = [(OLSModel(responses), responses, np.flatnonzero(chosen).tolist())]
    for model, design, rows in models:
        if not np.allclose(
            (model.calc_beta[rows] @ design), np.eye(design.shape[1])[rows], atol=1e-4
        ):
            raise ValueError(
                f"the {len(chosen)} events cannot be told apart in {len(responses)} volumes: some "
                "coincide, or they are too many. Use estimate='lss' or estimate='window'."
            )
    return np.concatenate([model.calc_beta[rows] for model, _, rows in models])
