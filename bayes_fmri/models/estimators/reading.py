"""From an estimator's arguments to a ``Batch``, its statistics and its place in a fit."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.estimator import Estimator
from bayes_fmri.data.design import StudyDesign
from bayes_fmri.data.domains import Label, check_origins, domain_names, match_domains
from bayes_fmri.data.features import check_features
from bayes_fmri.data.groupings import Target
from bayes_fmri.models.hierarchy.batch import Batch, read_covariates
from bayes_fmri.models.hierarchy.protocols import MeansFit
from bayes_fmri.models.hierarchy.scales import domain_units
from bayes_fmri.models.hierarchy.statistics import CellStatistics


class Reading(Estimator):
    """The part of ``HierarchicalModel`` that takes in examples."""

    statistics_: CellStatistics
    means_fit_: MeansFit
    batches_: list[str]
    effects: str | None
    covariates: str | Sequence[str] | None
    spatial: Any
    n_jobs: int | None
    _keeps_rows = False  # Whether rows are kept as the units where no person or run is named.

    def _read_values(self, X: Any, *, reset: bool) -> Array:
        values = check_features(self, X, reset=reset)
        # After the first fit, scikit-learn itself compares columns that have names.
        if self.spatial is not None and (reset or not hasattr(self, "feature_names_in_")):
            from bayes_fmri.models.spatial.alignment import check_alignment

            check_alignment(self.spatial, X, values.shape[1])
        return values

    def _read_labels(
        self, values: Array, X: Any, domains: Any, *, reset: bool, target: Target | None = None
    ) -> Batch:
        names, codes = self._covariate_names(), np.zeros(len(values), np.intp)
        effects = self.effects if reset else self.statistics_.effects
        design = StudyDesign.read(
            X, target, domains, effects=effects, variables=names, n_rows=len(values)
        )
        covariates = read_covariates(design, names)
        return Batch(values, design.domains, np.zeros(1, int), codes, *covariates, design=design)

    def _covariate_names(self) -> list[str]:
        names = [] if self.covariates is None else self.covariates
        return [names] if isinstance(names, str) else list(names)

    def _summarize(self, batch: Batch) -> CellStatistics:
        statistics = CellStatistics.from_batch(batch, n_jobs=self.n_jobs)
        if not statistics.counts.any():
            raise ValueError("Every value is missing (NaN), so there is nothing to fit.")
        names = getattr(self, "feature_names_in_", None)
        origins = check_origins(
            batch.design.origins if batch.design and self.effects is None else []
        )
        statistics = replace(statistics, feature_names=names, space=self.space_, origins=origins)
        if (finer := batch.by_unit(self._keeps_rows)) is not None:
            statistics = replace(
                statistics, finer=CellStatistics.from_batch(finer, n_jobs=self.n_jobs)
            )
        if self.spatial is None:
            return statistics
        from bayes_fmri.models.spatial.residuals import NoiseBands

        # Parcels that were learnt from the first batch serve the later ones.
        structure, joint = self.spatial, statistics
        if self.__sklearn_is_fitted__():
            structure = self.spatial_.structure
            joint = CellStatistics.merge([replace(self.statistics_, bands=None), statistics])
        units = np.ones(len(joint.domains)) if joint.n_weighted else domain_units(joint)
        units = units[match_domains(joint.effects, joint.domains, statistics.domains)]
        means = (statistics.means / units[:, None, None]).reshape(-1, statistics.n_features)
        values = batch.in_units(units).values
        bands = NoiseBands.measure(structure, values, batch.cells, means, self.n_jobs)
        return replace(statistics, bands=bands)

    def _describe(self, statistics: CellStatistics) -> None:
        """Take the features' names and space from statistics that were made elsewhere."""
        if not isinstance(statistics, CellStatistics):
            raise TypeError(f"Expected what summarize() returns, not {type(statistics).__name__}.")
        self.n_features_in_, self.space_ = statistics.n_features, statistics.space
        if statistics.feature_names is not None:
            self.feature_names_in_ = statistics.feature_names

    def _merge_batch(self, batch: Batch) -> CellStatistics | None:
        """The statistics with ``batch`` added, or None if it has been added before."""
        addition = self._summarize(batch)
        seen = self.batches_ or [self.statistics_.fingerprint()]
        if (fingerprint := addition.fingerprint()).startswith(tuple(seen)):
            warnings.warn(
                "The model already holds exactly these examples, so they were not added again.",
                stacklevel=3,
            )
            return None
        self.batches_ = [*seen, fingerprint]
        return CellStatistics.merge([self.statistics_, addition])

    def _locate(self, batch: Batch) -> tuple[Array, list[Label]]:
        """Each example's row of the predictive, and the new domains that follow the fitted ones."""
        statistics, seen = self.statistics_, batch.domains.labels
        positions = match_domains(statistics.effects, statistics.domains, seen)
        if statistics.origins and batch.design:
            check_origins([*statistics.origins, *batch.design.origins])
        unseen = np.flatnonzero(positions < 0)
        new, places = statistics.effects.distinct_new([seen[i] for i in unseen], statistics.domains)
        positions[unseen] = len(statistics.domains) + places
        return positions[batch.domains.codes], new

    def _standard_covariates(self, batch: Batch) -> Array:
        moments = self.statistics_.covariates
        return self.means_fit_.basis.standardize(
            batch.covariates_for(moments.keys if moments else [])
        )

    def _place(self, batch: Batch) -> Batch:
        """Examples of fitted domains and classes, on the grid of the statistics."""
        statistics, (domains, new) = self.statistics_, self._locate(batch)
        unknown = [c for c in batch.conditions.tolist() if c not in statistics.conditions.tolist()]
        if new or unknown:
            raise ValueError(
                f"The model was not fitted on {[*domain_names(new), *unknown]}. Pass the examples "
                "that it was fitted on, or add these with partial_fit."
            )
        keys = statistics.covariates.keys if statistics.covariates else []
        return replace(
            batch,
            domains=replace(batch.domains, labels=statistics.domains, codes=domains),
            conditions=statistics.conditions,
            condition_codes=np.searchsorted(statistics.conditions, batch.conditions)[
                batch.condition_codes
            ],
            covariate_keys=keys,
            covariates=batch.covariates_for(keys),
        )
