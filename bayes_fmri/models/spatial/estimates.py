"""What the mixed model without neighbours says of a contrast, which the adaptive prior starts from.

That model has every term, variance and weight that the design calls for, so none is repeated here.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import blocks
from bayes_fmri.data.roles import PLACES, role_of
from bayes_fmri.models.hierarchy.covariates import group_means
from bayes_fmri.models.hierarchy.marginal import MarginalFit
from bayes_fmri.models.hierarchy.population import Estimand, by_unit
from bayes_fmri.models.hierarchy.quadrature import integrate_each
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.hierarchy.terms import cell_levels, unit_of
from bayes_fmri.models.spatial.cells import at_live

_MOST_ERRORS, _ROWS_AT_ONCE = 32, 15


class Estimates(NamedTuple):
    """A contrast at the live features; NaN where it cannot be estimated."""

    mean: Array
    standard_error: Array
    errors: Array  # (n_maps, n_live) from ``unit_errors``


def estimate_contrasts(
    fitted: System, weights: Array, live: Array, new_sites: bool, n_jobs: int | None
) -> Iterator[Estimates]:
    """Estimate rows of ``weights`` on the class means and slopes, as a model without a graph does.

    They are judged in one model, so they must be about the same classes or slopes.
    """
    comparison = Estimand(by_unit(fitted.statistics), fitted.basis, weights).narrowed()
    system = comparison.system("empirical", fitted.known_noise, n_jobs)
    rows = comparison.on_coefficients(system, new_sites)
    usuals = np.median(system.prior.centre[live]) * weights[:, : fitted.design.n_conditions].sum(1)
    fixed = MarginalFit.at_centre(system).solution.fixed[:, live]
    # Where groups have their own variances, each row depends on them in its own way.
    for some in blocks(len(rows), 1 if system.design.group_names else _ROWS_AT_ONCE):
        found = integrate_each(system, rows[some], usuals[some], n_jobs)
        for row, usual, moments in zip(rows[some], usuals[some], found, strict=True):
            mean, sd, above, _ = (it[live] for it in moments)
            # A Student t's SD exceeds its scale, which shows in the probabilities near the centre.
            central = (abs(above - 0.5) < 0.2) & (abs(above - 0.5) > 0.02) & np.isfinite(sd)
            if central.any():
                sd *= np.median(abs((mean - usual)[central] / ndtri(above[central]) / sd[central]))
            yield Estimates(mean, sd, unit_errors(system, fixed, row[-len(fixed) :], live))


def unit_errors(system: System, fixed: Array, contrast: Array, live: Array) -> Array:
    """What each person's residuals add to the estimate of a contrast; shape (n_maps, n_live).

    These are the terms of a sandwich estimator, so they have the spatial correlation of the
    estimate's error whichever random effects cause it. Many people are added up in a few maps.
    ``contrast`` weighs the ``fixed`` class means and slopes on the standardised covariates.
    """
    statistics, equations, design = system.statistics, system.equations, system.design
    (n_domains, n_conditions), unit = statistics.cell_counts.shape, unit_of(statistics)
    if unit is None:
        return np.zeros((1, len(live)))
    means, slopes = np.split(fixed, [n_conditions])
    counts, covariates = at_live(equations.counts, live), at_live(equations.covariate_means, live)
    trust = counts / (1 + counts * np.exp(system.prior.location[: len(design.components)]).sum())
    typical = np.vecdot(covariates, trust[:, None]) / (trust.sum(axis=1)[:, None] + 1e-300)
    columns = np.hstack([np.tile(np.eye(n_conditions), (n_domains, 1)), typical])
    information = columns.T * trust.mean(axis=1) @ columns
    information[n_conditions:, n_conditions:] += equations.covariate_products[:, :-1, live].mean(2)
    solved = np.linalg.lstsq(information, contrast, rcond=1e-12)[0]

    gaps = equations.means[:, live] - np.tile(means, (n_domains, 1))
    for covariate, slope in zip(covariates.swapaxes(0, 1), slopes, strict=True):
        gaps -= covariate * slope
    for component, levels in zip(design.components, design.levels.T, strict=True):
        if role_of(component.columns[-1]) in PLACES and component.columns != unit:
            gaps -= group_means(gaps * (counts > 0), trust.mean(axis=1), levels)[levels]

    influence, units = trust * (columns @ solved)[:, None], cell_levels(statistics, unit)
    errors, matrix = np.zeros((min(units.max() + 1, _MOST_ERRORS), len(live))), system.basis.matrix
    for number in np.unique(units):
        cells = units == number
        # A person's offset is taken out first, or it would show wherever one class has a gap.
        offset = (trust[cells] * gaps[cells]).sum(axis=0) / (trust[cells].sum(axis=0) + 1e-300)
        reach = influence[cells].sum(axis=0)
        error = (influence[cells] * (gaps[cells] - offset)).sum(axis=0)
        error += (reach if n_conditions == 1 else reach.mean()) * offset
        if (moments := statistics.covariates) is not None:
            along = matrix @ solved[n_conditions:]
            scatter = np.tensordot(along, at_live(moments.scatter[cells].sum(axis=0), live), 1)
            error += along @ moments.cross[cells].sum(axis=0)[:, live]
            error -= (matrix.T @ scatter * slopes).sum(axis=0)
        if tails := system.tails:  # An artefact counts for as little here as in the estimate.
            own = np.unique(system.pattern.terms[cells, : len(design.components)])
            excess = (tails.scales[own][:, live] ** 2 - 1) / tails.reach[own, None] ** 2
            error /= 1 + excess.max(axis=0)
        errors[number % len(errors)] += error
    return errors
