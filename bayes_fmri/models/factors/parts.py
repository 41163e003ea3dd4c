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
from bayes_fmri.models.factors.gaps import filled
from bayes_fmri.models.factors.inputs import Table, Tables, Ties
from bayes_fmri.models.factors.problem import Block, FactorProblem, make_block, some_voxels
from bayes_fmri.models.factors.solver import AscentSettings
from bayes_fmri.models.factors.targets import Classes, Numbers

# Rows that share one of more values than this were given it together, as a block's volumes are.
_MOST_RATINGS = 11


@dataclass
class Part:
    """A table on its way through the fit.

    Attributes
    ----------
    block : Block
    scales, levels : ndarray, (n_domains,)
    codes : ndarray, (n_rows, n_targets)
        Less their domain's level; NaN for rows without a target.
    kinds : ndarray of int, (n_rows,)
        Each row's class; all zero for a number.
    table : Table
    usual : UsualExamples or None
    """

    block: Block
    scales: Array
    levels: Array
    codes: Array
    kinds: Array
    table: Table
    usual: UsualExamples | None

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
    examples: Tables,
    tables: range | list[int],
    ties: Ties,
    target: Classes | Numbers,
    settings: AscentSettings,
) -> list[Part]:
    """Standardise the numbered ``tables`` and code their targets."""
    size = sum(examples.tables[t].rows.size for t in tables)
    require_memory(6.0 * size, "The standardised copy of X", "Fit fewer voxels or subjects.")

    def one(t: int) -> Part:
        table = filled(examples.tables[t])
        domain = table.domain - table.domain.min()
        codes = levelled_codes(target, table, 0.0)
        kinds = target.kinds(codes)
        scales = _domain_units(table, domain, kinds, is_within=True)
        if table.merged is not None:
            units = _domain_units(table, table.merged, kinds, is_within=False)[table.merged, None]
            table = table if (units == 1).all() else replace(table, rows=table.rows / units)
        block = make_block(table.rows, domain, ties.units[t], scales)
        if not block.data.shape[1]:
            raise ValueError(
                f"No feature varies within {examples.describe(table.domain[0])}, which has "
                f"{len(table.rows)} sample(s). It needs at least two rows that differ."
            )
        labelled = ~np.isnan(codes[:, 0])
        counts = np.bincount(domain, labelled)
        between = target.between if isinstance(target, Numbers) else 0.0
        levels = np.bincount(domain, np.nan_to_num(codes[:, 0])) * between / (1 + counts * between)
        varying = np.flatnonzero(block.voxels.varying)
        usual = UsualExamples.learn(table.rows, scales[domain], kinds, varying)
        codes -= levels[domain, None]
        return Part(block, scales, levels, codes, kinds, examples.tables[t], usual)

    return map_threads(one, tables, settings.n_jobs if size > 1e6 else 1)


def levelled_codes(target: Classes | Numbers, table: Table, levels: Array | float) -> Array:
    """Code a table's targets, less each row's level."""
    y = np.full(len(table.rows), np.nan) if table.y is None else table.y
    return np.asarray(target.encode(y) - np.reshape(levels, (-1, 1)))


def _domain_units(table: Table, domain: Array, kinds: Array, is_within: bool) -> Array:
    """What to divide each ``domain`` by. ``kinds`` are the rows' classes."""
    if not domain.any():
        return np.ones(1)
    some, grid = some_voxels(table.rows), (domain.max() + 1, kinds.max() + 1)
    some, cells = some[:, np.ptp(some, axis=0) > 0], domain * grid[1] + kinds
    counts = np.bincount(cells, minlength=grid[0] * grid[1]).astype(float)[:, None]
    means = sum_by(cells, some, len(counts)) / np.maximum(counts, 1)
    moments = counts, means, sum_by(cells, (some - means[cells]) ** 2, len(counts))
    counts, means, squares = (array.reshape(*grid, array.shape[1]) for array in moments)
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
