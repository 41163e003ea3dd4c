"""The base of the hierarchical estimators: from statistics to a fit of the means."""

import warnings
from typing import Any

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.estimators.attributes import FittedAttributes
from bayes_fmri.models.estimators.contrasts import Contrasts
from bayes_fmri.models.estimators.reading import Reading
from bayes_fmri.models.hierarchy import published
from bayes_fmri.models.hierarchy.design import Component
from bayes_fmri.models.hierarchy.identifiability import check_identifiable
from bayes_fmri.models.hierarchy.marginal import MarginalFit
from bayes_fmri.models.hierarchy.prior import FixedPrior
from bayes_fmri.models.hierarchy.propriety import check_proper
from bayes_fmri.models.hierarchy.protocols import MeansFit
from bayes_fmri.models.hierarchy.scales import (
    domain_noise,
    domain_units,
    in_common_units,
    typical_variance,
)
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.hierarchy.terms import choose_components


class HierarchicalModel(Reading, FittedAttributes, Contrasts):
    """Holds ``CellStatistics`` and one ``MeansFit``, from which its results follow.

    Subclasses say how their arguments become a ``Batch``.
    """

    domain_noise_: Array
    method: str = "marginal"
    variance: str = "auto"
    prior: str | FixedPrior = "empirical"
    spatial: Any = None
    _weighs_noise = False  # Whether a noisy domain counts for less.

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "means_fit_")

    @property
    def _learns_scales(self) -> bool:
        return self.method == "marginal" and self.prior == "empirical"

    def _fit_statistics(self, statistics: CellStatistics) -> None:
        self._check_settings(statistics)
        self.statistics_ = statistics
        self.domain_units_ = self.domain_noise_ = np.ones(len(statistics.domains))
        if self._learns_scales and not statistics.n_weighted:
            self.domain_units_ = domain_units(statistics)
            if self._weighs_noise:
                self.domain_noise_ = domain_noise(statistics, self.domain_units_)
        has_prior = statistics.n_weighted and self.method == "marginal"
        typical = typical_variance(statistics) if has_prior else None
        statistics, known_noise = in_common_units(
            statistics, self.domain_units_, self.domain_noise_, typical
        )
        if self.method == "marginal":
            self._check_identifiable(statistics)
            if self.variance == "known" and known_noise is None:
                known_noise = published.median_variance(statistics).mean(axis=0)
        self.means_fit_ = self._fit_means(statistics, known_noise)

    def _check_identifiable(self, statistics: CellStatistics) -> None:
        try:
            check_identifiable(statistics)
            statistics.basis(strict=True)
            if statistics.formula:
                choose_components(statistics, strict=True)
        except ValueError as problem:
            if not self.batches_:
                raise
            # Later batches may settle it, and refusing this one would lose it.
            warnings.warn(f"So far: {problem}", stacklevel=2)

    def _fit_means(self, statistics: CellStatistics, known_noise: Array | None) -> MeansFit:
        if self.method != "marginal":
            is_known = self.variance != "unknown"
            return published.PublishedFit.fit(
                statistics, self.method, known_noise, is_known, self.n_jobs
            )
        system = System.build(statistics, self.prior, known_noise, self._components(statistics))
        check_proper(system, for_sampling=False)
        fit = MarginalFit.at_mode(system, self.n_jobs)
        if self.spatial is None:
            return fit
        from bayes_fmri.models.spatial.fit import SpatialFit

        return SpatialFit.build(fit, self.n_jobs)

    def _components(self, statistics: CellStatistics) -> list[Component] | None:
        """The random effects to fit; by default each domain type's offsets and deviations."""
        return None

    def _check_settings(self, statistics: CellStatistics) -> None:
        choices = {
            "method": (self.method, ("marginal", *published.METHODS)),
            "variance": (self.variance, ("auto", "known", "unknown")),
            "prior": (
                "flat" if isinstance(self.prior, FixedPrior) else self.prior,
                ("empirical", "flat"),
            ),
        }
        for name, (value, allowed) in choices.items():
            if not isinstance(value, str) or value not in allowed:
                raise ValueError(f"{name}={value!r} is not one of {allowed}.")
        if self.method != "marginal" and isinstance(self.prior, FixedPrior):
            raise ValueError(f"method={self.method!r} has its own flat prior and takes no other.")
        if self.spatial is not None and (self.method, self.prior) != ("marginal", "empirical"):
            raise ValueError("spatial= needs the default method='marginal' and prior='empirical'.")
        if self.variance == "unknown" and statistics.n_weighted:
            raise ValueError("sigma= makes the variance known, but variance='unknown'. Drop one.")
