"""The exact sufficient statistics that the marginal PyMC model needs.

With the factors integrated out, the units that have the same domains and the same labelling are
draws from one Gaussian. Only their scatter matrix matters, so a square root of it can stand in
for their rows.
"""

from dataclasses import dataclass, replace

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.factors.algebra import distinct_rows, scatter_root, split_by
from bayes_fmri.models.factors.gaps import fill_gaps
from bayes_fmri.models.factors.inputs import Table, Ties, tie_rows, unit_codes
from bayes_fmri.models.factors.model import FactorModel
from bayes_fmri.models.factors.parts import levelled_codes

# Up to this many voxels in all, a fit keeps their scatter matrices, so `sample` needs no rows.
SUMMARY_VOXELS = 600


@dataclass
class View:
    """The stand-in rows of domains that have the same loadings."""

    space: int
    switches: Array  # (n_factors,)
    dof: int
    rows: Array  # (n_rows, n_voxels)
    deviations: Array  # (n_rows, n_targets)
    units: Array  # (n_rows,)


@dataclass
class Scatter:
    """Stand-in units with the same likelihood as the real ones."""

    views: list[View]
    codes: Array  # (n_units, n_targets) zero for unlabelled units
    pattern: Array  # (n_units,)
    members: Array  # (n_patterns, n_views)
    labelled: Array  # (n_patterns,)
    counts: Array  # (n_patterns,) how many real units each stands for

    def on(self, voxels: list[Array]) -> "Scatter":
        """Keep some ``voxels`` of each space."""
        views = [replace(view, rows=view.rows[:, voxels[view.space]]) for view in self.views]
        return replace(self, views=views)


def tied_codes(
    model: FactorModel, tables: list[Table], positions: Array
) -> tuple[Ties, Array, list[Array]]:
    """Tie the rows as the fit did, and return what ``unit_codes`` does with them."""
    if not any(group.stimuli for group in model.groups):
        tables = [replace(table, stimuli=None) for table in tables]
    ties, levels = tie_rows(tables), np.array([each.level for each in model.domains])[positions]
    codes = [levelled_codes(model.target, table, levels[table.domain]) for table in tables]
    return ties, *unit_codes(ties, codes)


def summarize(
    model: FactorModel, tables: list[Table], positions: Array, voxels: list[Array]
) -> Scatter:
    """Compress ``tables``, whose domains are at ``positions`` in the model, on ``voxels``."""
    ties, known, deviations = tied_codes(model, tables, positions)
    views = []
    for table, units, deviation in zip(tables, ties.units, deviations, strict=True):
        domain = table.domain - table.domain.min()
        domains = [
            model.domains[at] for at in positions[table.domain.min() : table.domain.max() + 1]
        ]
        space, kept = model.spaces[domains[0].space], voxels[domains[0].space]
        means, centres, switches, scales = (
            np.array([getattr(each, name) for each in domains])
            for name in ("mean", "centre", "switches", "scale")
        )
        offsets = means[:, kept] - centres @ space.loadings.mean[:, kept]
        columns, sd = np.flatnonzero(space.voxels.varying)[kept], space.voxels.sd[kept]
        rows = fill_gaps(table.rows, domain, scales).reweighted if table.has_gaps else table.rows
        rows = rows[:, columns] / scales[domain, None] / sd - offsets.take(domain, axis=0)
        kinds = np.arange(len(domains)) if ties.keys else distinct_rows(switches)[1]
        for at, size in zip(split_by(kinds[domain]), np.bincount(kinds).tolist(), strict=True):
            on = switches[domain[at[0]]]
            views.append(
                View(domains[0].space, on, len(at) - size, rows[at], deviation[at], units[at])
            )

    row_of = np.full((ties.n_units, len(views)), -1)
    for v, view in enumerate(views):
        row_of[view.units, v] = np.arange(len(view.units))
    flags, pattern = distinct_rows(np.column_stack([row_of >= 0, ~np.isnan(known[:, 0])]))
    pieces: list[list[View]] = [[] for _ in views]
    codes, n_units, n_targets, given = [], 0, model.n_targets, np.nan_to_num(known)
    for members, units in zip(flags[:, :-1], split_by(pattern), strict=True):
        inside = [(v, views[v], row_of[units, v]) for v in np.flatnonzero(members).tolist()]
        columns_of = [np.hstack([view.deviations[at], view.rows[at]]) for _, view, at in inside]
        factor = scatter_root(np.hstack([given[units], *columns_of]))
        edges = np.cumsum([n_targets, *(each.shape[1] for each in columns_of)])[:-1]
        own_codes, *parts = np.hsplit(factor, edges)
        numbers = n_units + np.arange(len(factor))
        for (v, view, _), part in zip(inside, parts, strict=True):
            share = 0 if pieces[v] else view.dof
            rows, deviation = part[:, n_targets:], part[:, :n_targets]
            pieces[v].append(View(view.space, view.switches, share, rows, deviation, numbers))
        codes.append(own_codes)
        n_units += len(factor)
    return Scatter(
        [_stacked(each) for each in pieces],
        np.vstack(codes),
        np.repeat(np.arange(len(codes)), [len(each) for each in codes]),
        flags[:, :-1],
        flags[:, -1],
        np.bincount(pattern),
    )


def _stacked(views: list[View]) -> View:
    arrays = (
        np.concatenate([getattr(view, name) for view in views])
        for name in ("rows", "deviations", "units")
    )
    return View(views[0].space, views[0].switches, sum(view.dof for view in views), *arrays)
