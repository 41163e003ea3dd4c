"""A fitted factor model as plain data, and its predictions."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import blocks
from bayes_fmri.models.calibration.units import UsualExamples
from bayes_fmri.models.factors.link import TargetLink
from bayes_fmri.models.factors.loadings import Loadings, Statistics
from bayes_fmri.models.factors.pooling import TargetPrior
from bayes_fmri.models.factors.problem import Voxels
from bayes_fmri.models.factors.readout import (
    DomainReadouts,
    Filters,
    OwnEffect,
    Readout,
    factor_covariance,
)
from bayes_fmri.models.factors.refits import usual_switches
from bayes_fmri.models.factors.targets import Classes, Numbers

_CHUNK_VALUES = 400_000


@dataclass
class Group:
    """Domains that were solved together, and so have their factors in common."""

    factors: Array  # (n_factors,) the model's number for each; the target's come first
    link: TargetLink
    moment: Array  # (n_factors, n_factors) summed over labelled rows
    count: float  # of those rows
    stimuli: list[tuple[Any, int]]  # the (stimulus, showing) pairs that the group has seen
    scores: Array  # (n_stimuli, n_factors) their factor values, which a new domain can be tied to


@dataclass
class VoxelSet:
    """One set of voxels and its loadings. ``moment`` and ``count`` are as in ``Group``."""

    group: int
    factors: Array  # its group's, then any that it brought when it was added
    voxels: Voxels
    loadings: Loadings
    statistics: Statistics
    moment: Array
    count: float
    between: float  # the variance of its domains' offsets, relative to that within a domain
    population: Array  # (n_voxels + n_targets,) a typical domain's mean row and mean code
    usual: UsualExamples | None

    @property
    def noise(self) -> Array:
        """Each voxel's noise variance where it is present, standardised."""
        return np.asarray(self.voxels.present / self.loadings.precision)


@dataclass
class Domain:
    """What is a domain's own. Rows and targets are standardised."""

    space: int
    switches: Array  # (n_factors,)
    scale: float  # what its rows are divided by: 1 unless its units are plainly not the others'
    count: int
    mean: Array  # (n_voxels,)
    centre: Array  # (n_factors,) its mean factor values
    level: float = 0.0  # its mean of a continuous target, shrunk towards zero
    labelled: int = 0  # the number of its targets
    total: float = 0.0  # their sum
    inflation: float = 1.0  # see ``Confidence``
    own: OwnEffect | None = None  # of its rows less the population's, if target loadings depart
    gain: float = 1.0  # its own factor on ``Confidence.gain``


@dataclass
class Confidence:
    """What ``count`` left-out rows showed.

    ``inflation`` is the squared error of a number's predictions, over what the model expected.
    Class probabilities get the weight ``1 / inflation``, and the class priors the rest.
    """

    gain: float = 1.0  # the factor on predictions of a number, or on classes' log likelihoods
    inflation: float = 1.0
    own_variance: float = 0.0  # see ``DomainReadouts.likelihood``
    count: int = 0


class DomainConfidence(NamedTuple):
    """What turns evidence into predictions, (n_domains,) each. See ``Confidence``."""

    level: Array
    gain: Array
    inflation: Array
    n_rows: Array


@dataclass
class FactorModel:
    """Everything that a fit learns."""

    target: Classes | Numbers
    n_targets: int
    merged: bool  # the domains were taken as one, since the target is constant within most
    target_prior: TargetPrior | None = None
    groups: list[Group] = field(default_factory=list)
    spaces: list[VoxelSet] = field(default_factory=list)
    domains: list[Domain] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)  # factors that stand for untied domains' own
    known: Confidence = field(default_factory=Confidence)  # for domains that the model has seen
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
        return Readout.expected(own.loadings, covariance, self.n_targets, own.voxels.present)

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
        gaps = np.array([domain.mean for domain in domains])
        gaps -= usual_mean
        codes = np.array([domain.centre for domain in domains])[:, :n_targets] - usual_code
        counts, levels = np.array([(domain.count, domain.level) for domain in domains]).T
        squares = np.maximum(np.einsum("dv,dv->d", gaps, gaps) / gaps.shape[1], levels**2)
        between = np.maximum(space.between, plain_excess(squares, counts))
        trust = 1 - 1 / (1 + counts * between)[:, None]
        gaps *= trust
        return np.add(gaps, usual_mean, out=gaps), usual_code + trust * codes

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
        missing = np.isnan(rows[0])
        readout = readout.without(missing[columns]) if missing.any() else readout
        views, means = self.views(domains, readout, voxels)
        # The filters take the input's units, which saves a standardised copy of the rows.
        filters = Filters(*(np.zeros((*each.shape[:-1], len(missing))) for each in views.filters))
        for raw, standard in zip(filters, views.filters, strict=True):
            raw[..., columns] = standard / sd
        rows = np.where(missing, 0, rows) if missing.any() else rows
        chunks = blocks(len(rows), max(_CHUNK_VALUES // len(missing), 16))
        found = [filters.apply(rows[at].astype(float, copy=False), domain[at]) for at in chunks]
        origins = views.filters.apply(means, np.arange(len(means))).take(domain, axis=0)
        return views, trust[:, None] * (np.concatenate(found) / units[:, None] - origins)


def plain_excess(square: Array | float, count: Array | int) -> Array:
    """The part of a mean's ``square`` that ``count`` rows of variance 1 cannot explain.

    It lets a domain be further from the rest than those in the fit were from each other.
    """
    return np.asarray(square - 4 / np.maximum(count, 1))
