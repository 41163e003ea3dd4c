"""The log likelihood of each trial or person under a draw, for ``az.loo``.

A trial's own factor values would fit it whatever the model, and so would a person's offset. Both
are integrated out, given everything else in the draw. The result is the density of the features
given the target, as for the other families, so ``az.compare`` can rank them all.

The integrals are Gaussian. For other noise, expectation propagation (Minka 2001) replaces each
value's likelihood by the Gaussian *site* that leaves its mean's posterior moments as they are.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.labels import combine
from bayes_fmri.models.factors.algebra import multiply_by, pivot_from, products_by, sum_by
from bayes_fmri.models.factors.draws import DrawLayout
from bayes_fmri.models.factors.trials import TrialRows

_PASSES = 3
_NODES, _NODE_WEIGHTS = (each[:, None, None] for each in np.polynomial.hermite_e.hermegauss(7))

# Each row's part of its set's log integral, and what gives the posterior moments of its means.
_Integral: TypeAlias = tuple[Array, Callable[[], tuple[Array, Array]]]


class Gaussians(NamedTuple):
    """Functions ``exp(linear @ z - z @ precision @ z / 2)``; a site's z is a single number."""

    linear: Array
    precision: Array

    def times(self, other: "Gaussians") -> "Gaussians":
        """The product."""
        return Gaussians(self.linear + other.linear, self.precision + other.precision)

    def solved(self) -> tuple[Array, Array, Array]:
        """The mean, the covariance and the log integral, less the standard normal's."""
        negated = self.precision.copy()
        log_determinant = pivot_from(negated, 0)
        mean = -np.einsum("njk,nk->nj", negated, self.linear)
        return mean, -negated, (np.sum(self.linear * mean, axis=1) - log_determinant) / 2

    def at(self, values: Array) -> Array:
        """The logarithm of sites."""
        return np.asarray(values * (self.linear - self.precision * values / 2))


class DrawLikelihood:
    """``trials`` under one ``draw`` of the explicit model, each divided by its domain's scale.

    Sites are functions of a value's mean less its drawn offset and its target's effect.
    """

    def __init__(self, layout: DrawLayout, trials: TrialRows, draw: Mapping[str, Array]) -> None:
        self.trials, self.prior, self.sigma = trials, layout.priors, draw["sigma"]
        n_targets, n_free = layout.model.n_targets, trials.switches.shape[1]
        self.loadings = draw["loadings"][n_targets:] * trials.switches[:, :, None]
        self.signal = self._signal(draw["scores"][trials.unit] if n_free else trials.switches)
        offsets = draw.get("offset_standardized", np.zeros((1, 1)))
        self.offsets = draw["mu"] + self.prior.tau * offsets.T
        self.own, self.present = trials.domain % len(self.offsets), ~np.isnan(trials.values)
        self.base = self.offsets[self.own] + trials.codes @ draw["loadings"][:n_targets]
        weights = draw.get("relative_weights", np.empty((len(layout.model.groups), n_targets, 0)))
        weights = (weights[trials.group] * trials.labelled[:, None, None])[trials.unit]
        linear = (trials.whitened[trials.unit, None] @ weights)[:, 0]
        self.given_code = Gaussians(linear, np.eye(n_free) + weights.mT @ weights)

    def log_densities(self, sets: Array | None, logp: Callable[[Array], Array] | None) -> Array:
        """The joint log density of each of the ``sets`` of rows, or of each row.

        ``logp`` gives every value's log density about a mean. Without it the noise is normal.
        """
        integrate = self._by_trial if sets is None else partial(self._by_set, sets)
        scales = self.trials.scales
        if logp is None:
            gaps = np.where(self.present, self.trials.values / scales - self.base, 0.0)
            found = integrate(Gaussians(gaps / self.sigma**2, self.present / self.sigma**2))[0]
            rest = -(np.log(2 * np.pi * (scales * self.sigma) ** 2) + (gaps / self.sigma) ** 2) / 2
        else:
            blank = Gaussians(0 * self.base, 0 * self.base)
            sites = self._refined(blank, self.signal, self.sigma**2 / 4, logp)[0]
            for _ in range(_PASSES):
                found, moments = integrate(sites)
                sites, rest = self._refined(sites, *moments(), logp)
        found = found + np.sum(rest, axis=1, where=self.present)
        return np.asarray(found if sets is None else np.bincount(sets, found))

    def _refined(
        self, sites: Gaussians, mean: Array, variance: Array, logp: Callable[[Array], Array]
    ) -> tuple[Gaussians, Array]:
        """Better sites, and the log of each likelihood over its old site, on average."""
        sd = np.sqrt(variance)
        points = mean + sd * _NODES
        logs = np.array([logp(self.trials.scales * (self.base + each)) for each in points])
        logs = np.where(self.present, logs - sites.at(points), 0.0)
        top = logs.max(axis=0)
        weights = np.exp(logs - top) * _NODE_WEIGHTS / _NODE_WEIGHTS.sum()
        total, first, second = (np.sum(weights * _NODES**power, axis=0) for power in range(3))
        shift = first / total
        spread = np.maximum(second / total - shift**2, 0.05)
        # An outlier's site would have a negative precision, and the posterior might not exist.
        step = np.maximum((1 / spread - 1) / variance, -sites.precision)
        change = Gaussians(step * (mean + sd * shift) + shift / sd, step)
        return sites.times(change), top + np.log(total)

    def _by_trial(self, sites: Gaussians) -> _Integral:
        """The offset adds to each value's noise, which leaves the row's factors."""
        rows = np.arange(len(self.own))
        mean, variance, _ = self._offsets_without(sites, rows, rows)
        slope, shrink = sites.linear - sites.precision * mean, 1 / (1 + sites.precision * variance)
        scores, spread, found = self._scores(sites, slope * shrink, sites.precision * shrink)
        found += np.sum(sites.at(mean) + (np.log(shrink) + variance * shrink * slope**2) / 2, 1)
        return found, lambda: (
            shrink * (self._signal(scores) + mean + variance * sites.linear),
            shrink * (variance + shrink * self._variance(spread)),
        )

    def _by_set(self, sets: Array, sites: Gaussians) -> _Integral:
        """Integrate out the rows' factors, each domain's offset, and what those offsets share."""
        cells = combine(sets, self.own)
        first = np.unique(cells, return_index=True)[1]
        mean, variance, shared = self._offsets_without(sites, cells, sets[first])
        slope = sites.linear - sites.precision * mean[cells]
        scores, spread, found = self._scores(sites, slope, sites.precision)
        found += sites.at(mean[cells]).sum(axis=1)

        filters, identity = self.loadings * sites.precision[:, None], np.eye(len(self.sigma))
        each, gains = np.repeat(cells, filters.shape[1]), spread @ filters
        flat_gains = gains.reshape(-1, len(identity))
        taken = products_by(each, filters.reshape(flat_gains.shape), flat_gains, len(first))
        diagonal = sum_by(cells, sites.precision, len(first)) + 1 / variance
        linear = sum_by(cells, slope - sites.precision * self._signal(scores), len(first))
        offsets, errors, logs = Gaussians(linear, diagonal[:, None] * identity - taken).solved()
        found[first] += logs - np.log(variance).sum(axis=1) / 2
        if shared.any():
            roots, owner, n_sets = np.sqrt(shared) / variance, sets[first], sets.max() + 1
            reach = errors * roots[:, None]
            precision = (shared / variance)[:, None] * identity - roots[:, :, None] * reach
            linear, precision = (_sums(owner, x, n_sets) for x in (offsets * roots, precision))
            common, doubt, logs = Gaussians(linear, precision + identity).solved()
            found[np.unique(sets, return_index=True)[1]] += logs
            offsets += np.einsum("cvw,cw->cv", reach, common[owner])
            errors += reach @ doubt[owner] @ reach.mT

        def moments() -> tuple[Array, Array]:
            moved = multiply_by(each, errors, flat_gains).reshape(gains.shape)
            signal = self._signal(scores - np.einsum("nkv,nv->nk", gains, offsets[cells]))
            own = np.einsum("cvv->cv", errors)[cells] - 2 * np.sum(self.loadings * moved, axis=1)
            return (mean + offsets)[cells] + signal, own + self._variance(spread + moved @ gains.mT)

        return found, moments

    def _signal(self, scores: Array) -> Array:
        return np.asarray(np.einsum("nk,nkv->nv", scores, self.loadings))

    def _variance(self, covariance: Array) -> Array:
        return np.asarray(np.einsum("nkv,nkv->nv", covariance @ self.loadings, self.loadings))

    def _message(self, linear: Array, precision: Array) -> Gaussians:
        """What sites say of their row's factors."""
        square = self.loadings * precision[:, None] @ self.loadings.mT
        return Gaussians(np.einsum("nkv,nv->nk", self.loadings, linear), square)

    def _scores(self, sites: Gaussians, linear: Array, precision: Array) -> tuple[Array, ...]:
        """Solve for each row's factors, given its code and its unit's other rows' ``sites``."""
        prior, unit, n_units = self.given_code, self.trials.unit, len(self.trials.group)
        if np.bincount(unit).max() > 1:
            others = (_sums(unit, part, n_units)[unit] - part for part in self._message(*sites))
            prior = prior.times(Gaussians(*others))
        mean, covariance, logs = prior.times(self._message(linear, precision)).solved()
        return mean, covariance, logs - prior.solved()[2]

    def _offsets_without(self, sites: Gaussians, cells: Array, sets: Array) -> tuple[Array, ...]:
        """Each cell's offset less the drawn one, given all rows but those of the cell's set.

        A cell is a set's rows in one domain. Return the mean, the cell's own variance, and the
        variance that it shares with its set's other cells.
        """
        prior, gaps, own = self.prior, self.offsets - self.prior.centre, np.empty(len(sets), int)
        own[cells], sizes = self.own, np.bincount(sets)[sets, None]
        between = prior.width**2 - prior.tau**2 / len(gaps)
        share = between / (prior.tau**2 + (len(gaps) - sizes) * between)
        outside = gaps.sum(axis=0) - sum_by(sets, gaps[own], len(sets))[sets]
        variance = prior.tau**2 * (1 + share * (sizes == 1))
        linear, precision = (
            sum_by(self.own, each, len(gaps))[own] - sum_by(cells, each, len(own))
            for each in (sites.linear - sites.precision * self.signal, sites.precision)
        )
        precision += 1 / variance
        mean = ((share * outside - gaps[own]) / variance + linear) / precision
        return mean, 1 / precision, prior.tau**2 * share * (sizes > 1)


def _sums(groups: Array, values: Array, n_groups: int) -> Array:
    flat = values.reshape(len(groups), values[0].size)
    return sum_by(groups, flat, n_groups).reshape(n_groups, *values.shape[1:])
