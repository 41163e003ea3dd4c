"""A fitted factor model as plain data, and its predictions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import blocks
from bayes_fmri.models.calibration.units import UsualExamples
from bayes_fmri.models.factors.algebra import distinct_rows, split_by
from bayes_fmri.models.factors.inputs import Table
from bayes_fmri.models.factors.link import TargetLink
from bayes_fmri.models.factors.loadings import Loadings, Statistics
from bayes_fmri.models.factors.pooling import TargetPrior
from bayes_fmri.models.factors.problem import Voxels, standardised
from bayes_fmri.models.factors.readout import (
    DomainReadouts,
    OwnEffect,
    Readout,
    factor_covariance,
    shrink_means,
)
from bayes_fmri.models.factors.refits import usual_switches
from bayes_fmri.models.factors.targets import Classes, Numbers

_CHUNK_VALUES = 100_000


@dataclass
class Group:
    """Domains that were solved together, and so have their factors in common.

    Attributes
    ----------
    factors : ndarray of int
        The model's number for each of the group's factors; the target's come first.
    link : TargetLink
    moment, count : ndarray and float
        The factors' second moment summed over labelled rows, and the number of those.
    stimuli : list of tuple
        The (stimulus, showing) pairs that the group has seen.
    scores : ndarray, (n_stimuli, n_factors)
        Their factor values, which a new domain can be tied to.
    """

    factors: Array
    link: TargetLink
    moment: Array
    count: float
    stimuli: list[tuple[Any, int]]
    scores: Array


@dataclass
class VoxelSet:
    """One set of voxels and its loadings.

    Attributes
    ----------
    group : int
    factors : ndarray of int
        Its group's factors, then any that it brought when it was added.
    voxels, loadings, statistics
    moment, count : ndarray and float
        As in ``Group``, for this space's link.
    between : float
        Variance of its domains' offsets, relative to the variance within a domain.
    population : ndarray, (n_voxels + n_targets,)
        The standardised mean row and the mean target code of a typical domain.
    usual : UsualExamples or None
    """

    group: int
    factors: Array
    voxels: Voxels
    loadings: Loadings
    statistics: Statistics
    moment: Array
    count: float
    between: float
    population: Array
    usual: UsualExamples | None


@dataclass
class Domain:
    """What is a domain's own.

    Attributes
    ----------
    space : int
    switches : ndarray of bool, (n_factors,)
    scale : float
        What its rows are divided by: 1 unless its units are plainly not the others'.
    count : int
    mean, centre : ndarray, (n_voxels,) and (n_factors,)
        Its mean row, standardised, and its mean factor values.
    level : float
        Its mean of a continuous target, in standard units and shrunk towards zero.
    labelled, total : int and float
        The number and the sum of its targets.
    inflation : float
        See ``Confidence``.
    own : OwnEffect, or None unless its target loadings depart from common ones
        Of its rows less the population's mean row.
    gain : float
        Its own factor on ``Confidence.gain``.
    """

    space: int
    switches: Array
    scale: float
    count: int
    mean: Array
    centre: Array
    level: float = 0.0
    labelled: int = 0
    total: float = 0.0
    inflation: float = 1.0
    own: OwnEffect | None = None
    gain: float = 1.0


@dataclass
class Confidence:
    """What left-out rows showed.

    Attributes
    ----------
    gain : float
        The factor on predictions of a number, or on the log likelihoods of classes.
    inflation : float
        Squared error of a number's predictions, over what the model expected. Class
        probabilities get the weight ``1 / inflation``, and the class priors the rest.
    own_variance : float
        See ``DomainReadouts.likelihood``.
    count : int
    """

    gain: float = 1.0
    inflation: float = 1.0
    own_variance: float = 0.0
    count: int = 0


class DomainConfidence(NamedTuple):
    """What turns evidence into predictions, (n_domains,) each. See ``Confidence``."""

    level: Array
    gain: Array
    inflation: Array
    n_rows: Array


@dataclass
class FactorModel:
    """Everything that a fit learns.

    Attributes
    ----------
    target : Classes or Numbers
    n_targets : int
    merged : bool
        The domains were taken as one, since the target is constant within most of them.
    target_prior : TargetPrior
    groups, spaces, domains : list
    slots : list of int
        The factors that stand for unrelated ones of several untied domains.
    known, unseen : Calibration
        For rows of domains that the model has seen, and of others.
    objective : list of float
    converged : bool
    """

    target: Classes | Numbers
    n_targets: int
    merged: bool
    target_prior: TargetPrior | None = None
    groups: list[Group] = field(default_factory=list)
    spaces: list[VoxelSet] = field(default_factory=list)
    domains: list[Domain] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    known: Confidence = field(default_factory=Confidence)
    unseen: Confidence = field(default_factory=Confidence)
    objective: list[float] = field(default_factory=list)
    converged: bool = True

    @property
    def n_factors(self) -> int:
        """How many factors have a number, the target's and those that are off included."""
        return max((int(space.factors.max()) + 1 for space in self.spaces), default=self.n_targets)

    def activity(self, every: bool = False) -> Array:
        """Whether each factor is on in each domain, (n_domains, n_factors).

        With ``every``, loadings that do not rise above the noise count too.
        """
        on = np.zeros((len(self.domains), self.n_factors), bool)
        for row, domain in zip(on, self.domains, strict=True):
            space = self.spaces[domain.space]
            row[space.factors] = domain.switches & (every | space.loadings.supported)
        return on

    def readout(self, space: int) -> Readout:
        """The fast path's readout of a space."""
        own = self.spaces[space]
        covariance = factor_covariance(own.moment, own.count, self.n_targets)
        return Readout.expected(own.loadings, covariance, self.n_targets)

    def new_domain(self) -> Domain:
        """A domain on the common voxels of which nothing has been seen."""
        space = self.spaces[0]
        switches = usual_switches(np.array([domain.switches for domain in self.domains]))
        mean, centre = np.zeros(len(space.voxels.sd)), np.zeros(len(switches))
        return Domain(0, switches, 1.0, 0, mean, centre, inflation=self.unseen.inflation)

    def anchors(self, domains: list[Domain]) -> tuple[Array, Array]:
        """The mean rows and mean codes of one space's ``domains``, shrunk to the population's."""
        space, n_targets = self.spaces[domains[0].space], self.n_targets
        usual_mean, usual_code = space.population[:-n_targets], space.population[-n_targets:]
        gaps = np.array([domain.mean for domain in domains]) - usual_mean
        codes = np.array([domain.centre for domain in domains])[:, :n_targets] - usual_code
        counts, levels = np.array([(domain.count, domain.level) for domain in domains]).T
        squares = np.maximum(np.einsum("dv,dv->d", gaps, gaps) / gaps.shape[1], levels**2)
        between = np.maximum(space.between, plain_excess(squares, counts))
        trust = 1 - 1 / (1 + counts * between)[:, None]
        return usual_mean + trust * gaps, usual_code + trust * codes

    def confidence(self, domains: list[Domain]) -> DomainConfidence:
        """How far to trust the evidence about rows of ``domains``."""
        found = np.array([(d.level, d.gain, d.inflation, d.labelled, d.count) for d in domains])
        level, gain, inflation, labelled, count = found.T
        shared = np.where(count, self.known.count, self.unseen.count)
        n_rows = np.where(gain == 1, shared, labelled - 1)  # Or it was calibrated on its own.
        gain = gain * np.where(count, self.known.gain, self.unseen.gain)
        return DomainConfidence(level, gain, inflation, n_rows)

    def views(
        self, domains: list[Domain], readout: Readout, voxels: Array | slice = slice(None)
    ) -> tuple[DomainReadouts, Array]:
        """Fit a ``readout`` of some ``voxels`` to ``domains``; return their mean rows too."""
        (means, code_means), own = self.anchors(domains), None
        if any(domain.own for domain in domains):
            size = self.n_targets + 1
            own = OwnEffect(
                *(np.zeros((len(domains), size, n)) for n in (size, readout.noise.size))
            )
            for d, domain in enumerate(domains):
                if domain.own:
                    own.square[d], own.cross[d] = domain.own.square, domain.own.cross[:, voxels]
        switches = np.array([domain.switches for domain in domains])
        return DomainReadouts(readout, switches, code_means, own), means[:, voxels]

    def project(
        self,
        rows: Array,
        domain: Array,
        domains: list[Domain],
        readout: Readout,
        voxels: Array | slice = slice(None),
    ) -> tuple[DomainReadouts, Array]:
        """Filter ``rows`` of ``domains[domain]``, which must all lack the same voxels, if any."""
        space = self.spaces[domains[0].space]
        units, trust = np.array([each.scale for each in domains])[domain], np.ones(len(rows))
        if space.usual is not None:
            units, trust = space.usual.judge(rows, units)
        columns, sd = np.flatnonzero(space.voxels.varying)[voxels], space.voxels.sd[voxels]
        missing = np.isnan(rows[0, columns])
        views, means = self.views(
            domains, readout.without(missing) if missing.any() else readout, voxels
        )
        projections = [
            views.project(
                standardised(rows[at], domain[at], units[at], means, columns, sd), domain[at]
            )
            for at in blocks(len(rows), max(_CHUNK_VALUES // len(columns), 16))
        ]
        return views, trust[:, None] * np.concatenate(projections)


def plain_excess(square: Array | float, count: Array | int) -> Array:
    """The part of a mean's ``square`` that ``count`` rows of variance 1 cannot explain.

    It lets a domain be further from the rest than those in the fit were from each other.
    """
    return np.asarray(square - 4 / np.maximum(count, 1))


def population(means: Array, code_means: Array, counts: Array, between: float) -> Array:
    """See ``VoxelSet.population``."""
    return shrink_means(np.hstack([means, code_means]), counts, between)[1]


def by_gaps(table: Table, compute: Callable[[Array, Array], Array]) -> Array:
    """Apply ``compute`` to rows that lack the same voxels, and their domains; keep their order."""
    if not table.has_gaps:
        return compute(table.rows, table.domain)
    parts = split_by(distinct_rows(np.isnan(table.rows))[1])
    results = np.concatenate([compute(table.rows[at], table.domain[at]) for at in parts])
    return results[np.argsort(np.concatenate(parts))]
