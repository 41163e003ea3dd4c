"""Confounds, censoring, and the cleaning of a run's time series."""

import fnmatch
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.linalg

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.io import bids
from bayes_fmri.io.files import FileError, is_path, name_of, naming
from bayes_fmri.io.plain_numbers import read_plain_numbers
from bayes_fmri.io.tables import (
    find_column,
    is_number,
    number_columns,
    read_table,
    read_text,
    split_cells,
    table_from,
)

_MOTION = ("trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z")
_TISSUE = ("csf", "white_matter")
_DISPLACEMENT = "framewise_displacement"
_UNSTEADY = ("non_steady_state_outlier", "NonSteadyStateOutlier")
_ESTIMATES = ("window", "glm", "lss")


@dataclass(frozen=True)
class Preprocessing:
    """How runs become examples. `read_trials` describes each field.

    It travels with the features into a fitted model, so new data can be read in the same way.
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
        if self.estimate not in _ESTIMATES:
            raise ValueError(f"estimate must be one of {_ESTIMATES}, not {self.estimate!r}.")
        if self.hrf not in ("glover", "spm"):
            raise ValueError(f"hrf must be 'glover' or 'spm', not {self.hrf!r}.")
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


def find_confounds(runs: list[Any], given: Any) -> list[Any]:
    """Each run's confounds table: those given, fMRIPrep's for ``"auto"``, or None."""
    if given is None or given is False:
        return [None] * len(runs)
    if not is_auto(given):
        return bids.pair(runs, given, "confounds")
    found = [bids.beside(run, bids.CONFOUNDS) for run in runs]
    if any(found) and not all(found):
        raise FileError(
            f"{name_of(runs[found.index(None)], 'An image')}: it has no confounds file, though "
            "other runs do. Restore the file, or pass confounds=None to clean all runs without."
        )
    return found


def is_auto(confounds: Any) -> bool:
    """Whether the confounds are to be found by name."""
    return isinstance(confounds, str) and confounds == "auto"


def read_nuisance(
    confounds: Any, n_volumes: int, settings: Preprocessing, run: str, displacement: Any = None
) -> Nuisance:
    """Read what to regress out and censor. ``displacement`` overrides the confounds' column."""
    regressors = np.empty((n_volumes, 0))
    censored = np.zeros(n_volumes, dtype=bool)
    needs_global_signal = settings.global_signal
    table = None
    if confounds is not None:
        with naming(name_of(confounds, f"The confounds of {run}")):
            table = _volume_table(confounds, n_volumes, run)
            columns = _regressor_names(table, settings.confound_columns, confounds)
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
    return Nuisance(regressors, censored, needs_global_signal)


def read_outliers(run: Any, n_volumes: int) -> Array:
    """XCP-D's flag for each volume that was acquired. The run may lack the flagged ones."""
    if (path := bids.outliers(run)) is None:
        return np.zeros(n_volumes, dtype=bool)
    with naming(path):
        table = read_table(path)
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
    if not is_path(source):
        table = read_table(source)
    elif (table := _fmriprep_table(Path(source))) is None:
        cells = split_cells(read_text(source))
        if all(map(is_number, cells.text[0])):
            table = pd.DataFrame(cells.text, index=cells.lines, dtype=object).rename(columns=str)
        else:
            table = table_from(cells)
    if len(table) != n_volumes:
        raise ValueError(
            f"these confounds have {len(table)} rows, but {run} has {n_volumes} volumes."
        )
    return table


def _fmriprep_table(path: Path) -> pd.DataFrame | None:
    """fMRIPrep writes hundreds of columns, which would take longer cell by cell than the image."""
    plain = read_plain_numbers(path, lambda _: True) if path.name.endswith(bids.CONFOUNDS) else None
    if plain is None or plain.header is None:
        return None
    columns = pd.Index(plain.header, object)
    if columns.has_duplicates or not all(map(str.isidentifier, columns)):
        return None
    return pd.DataFrame(plain.values, plain.first_line + np.arange(len(plain.values)), columns)


def _regressor_names(
    table: pd.DataFrame, patterns: tuple[str, ...] | None, source: Any
) -> list[str]:
    if patterns is None:
        # fMRIPrep called the translations X, Y and Z in early versions.
        motion = [find_column(table, name, name.removeprefix("trans_")) for name in _MOTION]
        # Only fMRIPrep's whole table has too many columns. A selection from it is meant as it is.
        is_whole = find_column(table, "std_dvars") or name_of(source, "").endswith(bids.CONFOUNDS)
        if all(motion) and is_whole:
            return list(filter(None, motion + [find_column(table, name) for name in _TISSUE]))
        return list(table.columns)
    names = []
    for pattern in patterns:
        exact = find_column(table, pattern)
        if not (matches := [exact] if exact else fnmatch.filter(table.columns, pattern)):
            raise ValueError(
                f"no column matches {pattern!r}; the columns begin {list(table.columns[:8])}."
            )
        names += matches
    return list(dict.fromkeys(names))


def _complete(table: pd.DataFrame, names: list[str]) -> Array:
    values = number_columns(table, names)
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
    column = find_column(table, _DISPLACEMENT, "fd")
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
    regressors: Array, kept: Array, tr: float | None, settings: Preprocessing
) -> Array:
    """Span confounds and drift with (volumes, rank) columns, orthonormal over ``kept`` volumes.

    The first column is the constant.
    """
    volumes = np.arange(len(kept))
    columns = [regressors, volumes] if settings.detrend else [regressors]
    if settings.high_pass:
        from nilearn.signal import create_cosine_drift

        if tr is None:
            raise ValueError("the TR is missing, and high_pass needs it. Pass tr= in seconds.")
        if settings.high_pass * tr >= 0.5:
            raise ValueError(f"high_pass={settings.high_pass:g} Hz leaves nothing at TR {tr:g} s.")
        columns.append(create_cosine_drift(settings.high_pass, volumes * tr)[:, :-1])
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
        residuals /= np.sqrt(np.where(variance > 0, variance, 1))
    elif not settings.detrend:
        residuals += level + basis[0, 0] * coefficients[0]
    return residuals
