"""Confounds, censoring, and the cleaning of a run's time series."""

import fnmatch
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.linalg

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.arguments import check_choice
from bayes_fmri.io import bids
from bayes_fmri.io.files import FileError, Summary, is_path, name_of, naming
from bayes_fmri.io.layout import Layout
from bayes_fmri.io.pairing import pair
from bayes_fmri.io.tables import are_codes, column_key, find_column, number_columns, read_table

_MOTION = ("trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z")
_TISSUE = ("csf", "white_matter")
_DISPLACEMENT = "framewise_displacement"
_UNSTEADY = ("non_steady_state_outlier", "NonSteadyStateOutlier")


@dataclass(frozen=True)
class Preprocessing:
    """How runs become examples. `read_trials` describes each field.

    It travels with the features into a fitted model, so new data can be read in the same way.

    Examples
    --------
    >>> settings = Preprocessing(window=(0, 8), confound_columns="trans_*")
    >>> settings.estimate, settings.confound_columns
    ('window', ('trans_*',))
    """

    estimate: str = "window"
    window: tuple[float, float] | None = None
    hrf: str = "glover"
    detrend: bool = True
    standardize: bool = True
    high_pass: float | None = None
    confound_columns: tuple[str, ...] | None = None
    global_signal: bool = False
    max_fd: float | None = None
    #: Whether a table of confounds was regressed out. Set by the reader.
    has_confounds: bool = False

    def __post_init__(self) -> None:
        check_choice("estimate", self.estimate, ("window", "glm", "lss"))
        check_choice("hrf", self.hrf, ("glover", "spm"))
        if self.window is not None:
            if np.shape(self.window) != (2,) or not self.window[0] < self.window[1]:
                raise ValueError(
                    f"window is (start, stop) in seconds after onset, not {self.window!r}."
                )
            if self.estimate != "window":
                raise ValueError(f"window has no meaning with estimate={self.estimate!r}.")
            object.__setattr__(self, "window", tuple(map(float, self.window)))
        if (columns := self.confound_columns) is not None:
            columns = (columns,) if isinstance(columns, str) else tuple(columns)
            object.__setattr__(self, "confound_columns", columns)
        for name in ("high_pass", "max_fd"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} must be positive or None, not {value!r}.")


@dataclass(frozen=True)
class Nuisance:
    """What is taken out of one run."""

    #: (volumes, columns) to regress out.
    regressors: Array
    #: True for each volume to leave out.
    censored: Array
    #: Whether the global signal is wanted and must be computed from the run itself.
    needs_global_signal: bool


def find_confounds(runs: list[Any], given: Any, layout: Layout) -> list[Any]:
    """Each run's confounds table: those given, fMRIPrep's for ``"auto"``, or None."""
    if given is None or given is False:
        return [None] * len(runs)
    if not is_auto(given):
        return pair(runs, given, "confounds", bids.CONFOUNDS)
    found = [layout.companion(run, bids.CONFOUNDS) for run in runs]
    if any(found) and not all(found):
        raise FileError(
            f"{name_of(runs[found.index(None)], 'An image')}: it has no confounds file, though "
            "other runs do. Restore the file, or pass confounds=None to clean all runs without."
        )
    return found


def is_auto(confounds: Any) -> bool:
    """Whether the confounds are to be found by name."""
    return isinstance(confounds, str) and confounds == "auto"


def find_motion(run: Any, confounds: Any, layout: Layout) -> Path | None:
    """The table of a run's displacement, if it is not its confounds. XCP-D's may be filtered."""
    motion = (
        layout.companion(run, bids.MOTION)
        if confounds is None or bids.is_postprocessed(run)
        else None
    )
    return motion or (layout.companion(run, bids.CONFOUNDS) if confounds is None else None)


def read_nuisance(
    confounds: Any,
    n_volumes: int,
    settings: Preprocessing,
    run: str,
    summary: Summary,
    displacement: Any = None,
) -> Nuisance:
    """Read what to regress out and censor. ``displacement`` overrides the confounds' column."""
    columns: list[str] = []
    regressors = np.empty((n_volumes, 0))
    censored = np.zeros(n_volumes, dtype=bool)
    needs_global_signal = settings.global_signal
    table = None
    if confounds is not None:
        with naming(name_of(confounds, f"The confounds of {run}")):
            table = _volume_table(confounds, n_volumes, run)
            columns = _regressor_names(table, settings.confound_columns, confounds, run)
            if settings.global_signal and (column := find_column(table, "global_signal")):
                columns, needs_global_signal = list(dict.fromkeys([*columns, column])), False
            regressors = _complete(table, columns)
            unsteady = [name for name in table if name.startswith(_UNSTEADY)]
            censored = _complete(table, unsteady).any(axis=1)
    elif settings.confound_columns:
        raise FileError(f"{run}: confound_columns needs a confounds table; pass confounds=.")
    if settings.max_fd is not None:
        source = confounds if displacement is None else displacement
        if source is None:
            raise FileError(f"{run}: max_fd needs a table with a {_DISPLACEMENT} column.")
        with naming(name_of(source, f"The displacement of {run}")):
            table = table if displacement is None else _volume_table(source, n_volumes, run)
            censored = censored | (_displacement(table) > settings.max_fd)
    names = [*columns[:8], *[f"{len(columns) - 8} more"] * (len(columns) > 8)]
    names += ["the mean of the features"] * needs_global_signal
    why = ", as they are denoised already" * bids.is_denoised(run)
    summary[
        "Confounds",
        f"run(s) less {', '.join(names)}" if names else f"run(s) with none removed{why}",
    ] += 1
    return Nuisance(regressors, censored, needs_global_signal)


def find_outliers(run: Any, layout: Layout) -> Path | None:
    """The table in which XCP-D flags the volumes that it removed or interpolated."""
    return layout.companion(run, bids.OUTLIERS) if bids.is_postprocessed(run) else None


def read_outliers(path: Path | None, n_volumes: int, run: str) -> Array:
    """XCP-D's flag for each volume that was acquired. The run may lack the flagged ones."""
    if path is None:
        return np.zeros(n_volumes, dtype=bool)
    with naming(path):
        table = read_table(path, numbers=True)
        if (column := find_column(table, "denoising", _DISPLACEMENT)) is None:
            raise ValueError(f"it has no {_DISPLACEMENT} column that flags volumes.")
        flags: Array = _complete(table, [column])[:, 0] != 0
        if n_volumes not in (len(flags), len(flags) - flags.sum()):
            raise ValueError(
                f"it has {len(flags)} rows and flags {flags.sum()}, but {run} has {n_volumes} "
                "volumes."
            )
    return flags


def _volume_table(source: Any, n_volumes: int, run: str) -> pd.DataFrame:
    table = read_table(source, numbers=True)
    if len(table) != n_volumes:
        raise ValueError(
            f"these confounds have {len(table)} rows, but {run} has {n_volumes} volumes."
        )
    return table


def _regressor_names(
    table: pd.DataFrame, patterns: tuple[str, ...] | None, source: Any, run: str
) -> list[str]:
    # Before 1.2, fMRIPrep wrote X for trans_x, RotX for rot_x and aCompCor00 for a_comp_cor_00.
    keys = {re.sub("^([xyz])$", r"trans\1", column_key(name)): name for name in table.columns}
    if patterns is None:
        # Only fMRIPrep's whole table has too many columns. A selection from it is meant as it is.
        is_named = is_path(source) and bids.modern_name(source.name).endswith(bids.CONFOUNDS)
        has_motion = all(column_key(name) in keys for name in _MOTION)
        if not (has_motion and (is_named or "stddvars" in keys)):
            return list(table.columns)
        # They were estimated before the denoising, and would bring its noise back.
        usual = () if bids.is_denoised(run) else map(column_key, _MOTION + _TISSUE)
        return [keys[key] for key in usual if key in keys]
    names = []
    for pattern in patterns:
        exact = find_column(table, pattern)
        matches = [exact] if exact else fnmatch.filter(table.columns, pattern)
        if not (matches := matches or [keys[k] for k in fnmatch.filter(keys, column_key(pattern))]):
            raise ValueError(
                f"no column matches {pattern!r}; the columns begin {list(table.columns[:8])}."
            )
        names += matches
    return list(dict.fromkeys(names))


def _complete(table: pd.DataFrame, names: list[str]) -> Array:
    values = number_columns(table, names)
    values[are_codes(values)] = np.nan
    # A difference between volumes has no first value; nilearn repeats the second there.
    if len(values) > 1:
        values[0] = np.where(np.isnan(values[0]), values[1], values[0])
    for row, column in np.argwhere(~np.isfinite(values))[:1]:
        raise ValueError(
            f"line {table.index[row]} has no value under {names[column]!r}. Only a first row may "
            "be n/a; choose other columns with confound_columns=."
        )
    return values


def _displacement(table: pd.DataFrame) -> Array:
    column = find_column(table, f"{_DISPLACEMENT}_filtered", _DISPLACEMENT, "fd")
    if column is None and table.shape[1] != 1:
        raise ValueError(f"max_fd needs a {_DISPLACEMENT} column, and there is none.")
    column = column or table.columns[0]
    millimetres = _complete(table, [column])[:, 0]
    if np.isnan(number_columns(table.iloc[:1], [column])).all():
        millimetres[0] = 0
    return millimetres


def with_global_signal(nuisance: Nuisance, series: Array, sizes: Array | None = None) -> Nuisance:
    """Add the mean over complete features, weighted by their ``sizes``, if it is still needed."""
    if not nuisance.needs_global_signal:
        return nuisance
    complete = np.isfinite(series[~nuisance.censored]).all(axis=0)
    weights = (complete * (1.0 if sizes is None else sizes)).astype(series.dtype)
    changes = series - series[np.argmin(nuisance.censored)]
    changes[:, ~complete] = 0
    regressors = np.column_stack([nuisance.regressors, np.nan_to_num(changes @ weights)])
    return Nuisance(regressors, nuisance.censored, False)


def nuisance_basis(
    regressors: Array, kept: Array, times: Array | None, settings: Preprocessing
) -> Array:
    """Span confounds and drift with (volumes, rank) columns, orthonormal over ``kept`` volumes.

    The first column is the constant.
    """
    clock = np.arange(len(kept)) if times is None else times - times[0]
    columns = [regressors, clock] if settings.detrend else [regressors]
    if settings.high_pass:
        if times is None:
            raise ValueError("the TR is missing, and high_pass needs it. Pass tr= in seconds.")
        if settings.high_pass * (tr := clock[-1] / (len(clock) - 1)) >= 0.5:
            raise ValueError(f"high_pass={settings.high_pass:g} Hz leaves nothing at TR {tr:g} s.")
        # nilearn's cosines, at times that may be uneven.
        orders = np.arange(1, int(2 * len(clock) * settings.high_pass * tr + 1e-9) + 1)
        columns.append(np.cos(np.outer(clock / tr + 0.5, np.pi * orders / len(clock))))
    design = np.column_stack(columns).astype(np.float64)
    if kept.sum() < design.shape[1] + 2:
        raise ValueError(
            f"{kept.sum()} uncensored volumes are too few to remove the mean and "
            f"{design.shape[1]} confounds and trends. Raise max_fd, choose fewer "
            "confound_columns, or leave the run out."
        )
    design = design[:, np.ptp(design[kept], axis=0) > 0]
    if design.size:
        design = (design - design[kept].mean(axis=0)) / design[kept].std(axis=0)
        orthonormal = scipy.linalg.orth(design[kept], rcond=1e-10)
        design = design @ np.linalg.lstsq(design[kept], orthonormal)[0]
    return np.column_stack([np.full(len(kept), kept.sum() ** -0.5), design])


def clean(series: Array, basis: Array, kept: Array, settings: Preprocessing) -> Array:
    """(volumes, features) ``series`` less their fit to ``basis`` over the ``kept`` volumes.

    Equal to ``nilearn.signal.clean``, but censored volumes keep their place.
    """
    rows = slice(None) if kept.all() else kept
    basis = basis.astype(series.dtype)
    # Subtracting one volume keeps flat series exactly flat, and float32 precise.
    level = series[np.argmax(kept)]
    residuals: Array = series - level
    coefficients = basis[rows].T @ residuals[rows]
    residuals -= np.matmul(basis, coefficients, out=np.empty_like(residuals))
    if settings.standardize:
        variance = np.einsum("tf,tf->f", residuals[rows], residuals[rows]) / (kept.sum() - 1)
        # Where the confounds explain everything, what is left is rounding, not to be magnified.
        size = np.abs(level) + np.abs(coefficients).max(axis=0)
        is_flat = variance <= (4 * np.finfo(series.dtype).eps * size) ** 2
        residuals /= np.sqrt(np.where(is_flat, np.inf, variance))
    elif not settings.detrend:
        residuals += level + basis[0, 0] * coefficients[0]
    return residuals
