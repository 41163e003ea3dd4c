"""Turning tables into the solver's blocks and problems."""

from dataclasses import dataclass, replace

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import map_threads
from bayes_fmri._runtime.memory import require_memory
from bayes_fmri.data.groupings import Target
from bayes_fmri.data.labels import combine
from bayes_fmri.models.calibration.folds import FoldPlanner
from bayes_fmri.models.calibration.units import UsualExamples, domain_units
from bayes_fmri.models.factors.algebra import sum_by
from bayes_fmri.models.factors.gaps import fill_gaps
from bayes_fmri.models.factors.inputs import Table, Tables, Ties
from bayes_fmri.models.factors.problem import Block, FactorProblem, make_block, some_voxels
from bayes_fmri.models.factors.targets import Classes, Numbers

# Rows that share one of more values than this were given it together, as a block's volumes are.
_MOST_RATINGS = 11


@dataclass
class Part:
    """A table on its way through the fit."""

    block: Block
    scales: Array  # (n_domains,)
    levels: Array  # (n_domains,)
    codes: Array  # (n_rows, n_targets) less their domain's level; NaN without a target
    kinds: Array  # (n_rows,) each row's class; all zero for a number
    table: Table
    usual: UsualExamples | None
    reweighted: Array | None  # what takes the place of ``block.data`` once the factors are found

    def planner(self) -> tuple[FoldPlanner, Array]:
        """What makes folds of the labelled rows, and their numbers."""
        rows, table = np.flatnonzero(~np.isnan(self.codes[:, 0])), self.table
        kinds, numbers = self.kinds[rows], self.codes[rows, 0]
        domains, design, units = self.block.domain[rows], table.design, None
        target = Target(kinds, False) if kinds.any() else Target(numbers, True)
        if table.merged is not None:  # In the order of their targets, to keep the folds alike.
            domains = table.merged[rows]
            kinds = kinds if kinds.any() else np.unique(numbers, return_inverse=True)[1]
        elif target.is_continuous and len(np.unique(numbers)) > _MOST_RATINGS:
            tied = combine(domains, np.unique(numbers, return_inverse=True)[1])
            units = tied if 2 * (tied.max() + 1) <= len(rows) else None
        if design is not None:
            labels = {name: values[rows] for name, values in design.labels.items()}
            design = replace(design, labels=labels, n_rows=len(rows), target=target)
        data = self.block.data if len(rows) == len(self.codes) else self.block.data[rows]
        return FoldPlanner.read(data, np.arange(data.shape[1]), domains, kinds, design, units), rows


def prepare(
    examples: Tables, ties: Ties, target: Classes | Numbers, n_jobs: int | None
) -> list[Part]:
    """Standardise the tables and code their targets."""
    size = sum(table.rows.size for table in examples.tables)
    require_memory(6.0 * size, "The standardised copy of X", "Fit fewer voxels or subjects.")

    def one(t: int) -> Part:
        table, reweighted = examples.tables[t], None
        rows, domain = table.rows, table.domain - table.domain.min()
        codes = levelled_codes(target, table, 0.0)
        kinds = target.kinds(codes)
        scales = _domain_units(rows, domain, kinds, is_within=True)
        if table.merged is not None:
            units = _domain_units(rows, table.merged, kinds, is_within=False)[table.merged, None]
            rows = rows if (units == 1).all() else rows / units
        gaps = fill_gaps(rows, domain, scales) if table.has_gaps else None
        block = make_block(gaps.filled if gaps else rows, domain, ties.units[t], scales)
        if not block.data.shape[1]:
            raise ValueError(
                f"No feature varies within {examples.describe(table.domain[0])}, which has "
                f"{len(rows)} sample(s). It needs at least two rows that differ."
            )
        varying = np.flatnonzero(block.voxels.varying)
        if gaps:
            change = block.voxels.standardise(gaps.reweighted - gaps.filled) / scales[domain, None]
            reweighted = (block.data + change).astype(block.data.dtype)
            block.voxels.present = gaps.present[varying]
        counts = np.bincount(domain, ~np.isnan(codes[:, 0]))
        between = target.between if isinstance(target, Numbers) else 0.0
        levels = np.bincount(domain, np.nan_to_num(codes[:, 0])) * between / (1 + counts * between)
        usual = UsualExamples.learn(rows, scales[domain], kinds, varying)
        codes -= levels[domain, None]
        return Part(block, scales, levels, codes, kinds, table, usual, reweighted)

    return map_threads(one, range(len(examples.tables)), n_jobs if size > 1e6 else 1)


def levelled_codes(target: Classes | Numbers, table: Table, levels: Array | float) -> Array:
    """Code a table's targets, less each row's level."""
    y = np.full(len(table.rows), np.nan) if table.y is None else table.y
    return np.asarray(target.encode(y) - np.reshape(levels, (-1, 1)))


def cell_moments(values: Array, cells: Array, n_cells: int) -> Array:
    """Each cell's counts, means and sums of squares, (3, n_cells, n_features), without NaN."""
    present = ~np.isnan(values)
    counts = sum_by(cells, present, n_cells)
    means = sum_by(cells, np.where(present, values, 0), n_cells) / np.maximum(counts, 1)
    gaps = np.where(present, values - means.take(cells, axis=0), 0)
    return np.array([counts, means, sum_by(cells, gaps * gaps, n_cells)])


def _domain_units(rows: Array, domain: Array, kinds: Array, is_within: bool) -> Array:
    """What to divide each ``domain`` by. ``kinds`` are the rows' classes."""
    if not domain.any():
        return np.ones(1)
    some, grid = some_voxels(rows), (domain.max() + 1, kinds.max() + 1)
    moments = cell_moments(some, domain * grid[1] + kinds, grid[0] * grid[1])
    varies = np.fmax.reduce(some) > np.fmin.reduce(some)
    counts, means, squares = moments[..., varies].reshape(3, *grid, varies.sum())
    return domain_units(counts, means, squares, is_within)


def make_problem(
    parts: list[Part], tables: Array | list[int], known: Array, deviations: list[Array]
) -> FactorProblem:
    """Join ``tables`` into a problem. Its units are theirs, in order."""
    used = np.zeros(len(known), bool)
    for t in tables:
        used[parts[t].block.units] = True
    numbers = np.cumsum(used) - 1
    blocks = [replace(parts[t].block, units=numbers[parts[t].block.units]) for t in tables]
    return FactorProblem(blocks, known[used], [deviations[t] for t in tables])
