"""Turning tables into the solver's blocks and problems."""

from dataclasses import dataclass, replace

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import map_threads
from bayes_fmri._runtime.memory import require_memory
from bayes_fmri.models.factors.gaps import filled
from bayes_fmri.models.factors.inputs import Examples, Table, Ties
from bayes_fmri.models.factors.problem import Block, Problem, make_block, some_voxels, split_by
from bayes_fmri.models.factors.solver import Settings
from bayes_fmri.models.factors.targets import Classes, Numbers

# A domain whose spread is this many times the typical one, or less than its inverse, is rescaled.
_OTHER_UNITS = 3.0


@dataclass
class Part:
    """A table on its way through the fit.

    Attributes
    ----------
    block : Block
    scales, levels : ndarray, (n_domains,)
    codes : ndarray, (n_rows, n_targets)
        Less their domain's level; NaN for rows without a target.
    runs : ndarray, (n_rows,), or None
    """

    block: Block
    scales: Array
    levels: Array
    codes: Array
    runs: Array | None


def prepare(
    examples: Examples,
    tables: range | list[int],
    ties: Ties,
    target: Classes | Numbers,
    settings: Settings,
) -> list[Part]:
    """Standardise the numbered ``tables`` and code their targets."""
    size = sum(examples.tables[t].rows.size for t in tables)
    require_memory(6.0 * size, "The standardised copy of X", "Fit fewer voxels or subjects.")

    def one(t: int) -> Part:
        table = filled(examples.tables[t])
        domain = table.domain - table.domain.min()
        scales = domain_scales(table.rows, domain)
        block = make_block(table.rows, domain, ties.units[t], scales)
        if not block.data.shape[1]:
            raise ValueError(
                f"No feature varies within {examples.describe(table.domain[0])}, which has "
                f"{len(table.rows)} sample(s). It needs at least two rows that differ."
            )
        codes = levelled_codes(target, table, 0.0)
        labelled = ~np.isnan(codes[:, 0])
        counts = np.bincount(domain, labelled)
        between = target.between if isinstance(target, Numbers) else 0.0
        levels = np.bincount(domain, np.nan_to_num(codes[:, 0])) * between / (1 + counts * between)
        return Part(block, scales, levels, codes - levels[domain, None], table.runs)

    return map_threads(one, tables, settings.n_jobs if size > 1e6 else 1)


def levelled_codes(target: Classes | Numbers, table: Table, levels: Array | float) -> Array:
    """Code a table's targets, less each row's level."""
    y = np.full(len(table.rows), np.nan) if table.y is None else table.y
    return np.asarray(target.encode(y) - np.reshape(levels, (-1, 1)))


def unit_scale(spread: Array, typical: Array) -> float:
    """What to divide a domain by, given its ``spread`` and the ``typical`` one, voxel by voxel."""
    usable = (typical > 0) & np.isfinite(spread)
    ratio = float(np.sqrt(np.mean((spread[usable] / typical[usable]) ** 2))) if usable.any() else 1
    return ratio if ratio > 0 and abs(np.log(ratio)) > np.log(_OTHER_UNITS) else 1.0


def domain_scales(rows: Array, domain: Array) -> Array:
    """Find the domains that are in other units than the rest."""
    scales = np.ones(domain.max() + 1)
    if len(scales) > 1:
        some, parts = some_voxels(rows), enumerate(split_by(domain))
        spreads = {d: some[at].std(axis=0, ddof=1) for d, at in parts if len(at) > 3}
        if spreads:
            typical = np.quantile(list(spreads.values()), 0.5, axis=0, method="lower")
            scales[list(spreads)] = [unit_scale(spread, typical) for spread in spreads.values()]
    return scales


def make_problem(
    parts: list[Part], tables: Array | list[int], known: Array, deviations: list[Array]
) -> Problem:
    """Join ``tables`` into a problem. Its units are theirs, in order."""
    used = np.unique(np.concatenate([parts[t].block.units for t in tables]))
    blocks = [
        replace(parts[t].block, units=used.searchsorted(parts[t].block.units)) for t in tables
    ]
    return Problem(blocks, known[used], [deviations[t] for t in tables])
