"""A classifier on one grid of domains and classes: learning it, and its evidence."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Protocol, Self

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.domains import Label, match_domains
from bayes_fmri.data.labels import check_spelling
from bayes_fmri.models.calibration.adaptation import Adaptation
from bayes_fmri.models.calibration.calibrator import Calibration, class_priors
from bayes_fmri.models.calibration.units import UsualExamples
from bayes_fmri.models.estimators.base import HierarchicalModel
from bayes_fmri.models.hierarchy.batch import Batch, Examples
from bayes_fmri.models.hierarchy.statistics import CellStatistics


class Decoder(Protocol):
    """What a classifier learns from examples, beyond their statistics."""

    @property
    def calibration(self) -> Calibration:
        """What turns its scores into probabilities."""

    def widened(self, covariates: Array, classes: Array, change: float) -> Self:
        """For more covariates or classes, given (n_now, n_before) matrices that place the old,
        and for common units that were divided by ``change``."""


class GridClassifier(HierarchicalModel):
    """Keeps the class priors, the range of the examples and a decoder in step with the means."""

    priors: Any
    classes_: Array
    decoder_: Decoder | None
    usual_examples_: UsualExamples | None
    adaptation_: Adaptation | None = None

    def _learn_decoder(self, batches: Iterable[Batch], earlier: Any) -> Decoder | None:
        """Learn from examples on the fit's grid, beside what an ``earlier`` decoder holds."""
        raise NotImplementedError

    def _log_likelihood(self, examples: Examples, new: list[Label], posterior: Any) -> Array:
        """For each example and each class that has examples. ``new`` follows the fitted domains."""
        raise NotImplementedError

    def _signatures(
        self, domains: Array, new: list[Label]
    ) -> list[tuple[Array, Array, Array, float]]:
        """Each domain's class means, their weights, the covariates' slopes and the sharpness."""
        mean, spread, noise, slopes = self.means_fit_.predictive(new, self.n_jobs)
        sharpness = (
            np.exp(self.decoder_.calibration.level) if self.decoder_ else len(noise) ** -0.5 / 2
        )
        found = []
        for means, spreads in zip(np.nan_to_num(mean[domains]), spread[domains], strict=True):
            precision = 1 / np.where(noise > 0, noise * spreads.min(axis=0), np.inf)
            found.append(
                (means, sharpness * np.nan_to_num(precision) * means, slopes, float(sharpness))
            )
        return found

    def _add(self, batch: Batch, classes: Any) -> None:
        if (statistics := self._merge_batch(batch)) is not None:
            self._update(statistics, batch, classes)
            if self.adaptation_ and batch.design:  # Labels tell the offsets better.
                self.adaptation_ = self.adaptation_.without(self.adaptation_.find(batch.design))

    def _start(self, statistics: CellStatistics, batches: Iterable[Batch], classes: Any) -> None:
        """Fit afresh. ``batches`` lie on the grid of the statistics, and are read once."""
        self.batches_, self.hidden_dims_ = [], []
        self.classes_, self.usual_examples_ = statistics.conditions, None
        self._set_classes(statistics.conditions, statistics.cell_counts.sum(axis=0), classes)
        self._fit_statistics(statistics)

        def measured() -> Iterator[Batch]:
            for batch in batches:
                if self.usual_examples_ is None and self._learns_scales:
                    varying = np.flatnonzero(statistics.pooled.total_squares)
                    self.usual_examples_ = UsualExamples.learn(*self._in_range(batch), varying)
                elif self.usual_examples_ is not None:
                    self.usual_examples_ = self.usual_examples_.widened(*self._in_range(batch))
                yield batch

        self.decoder_ = self._learn_decoder(measured(), None)

    def _update(self, statistics: CellStatistics, batch: Batch, classes: Any) -> None:
        before, names, units = self.statistics_, self.means_fit_.basis.names, self.domain_units_
        self._set_classes(statistics.conditions, statistics.cell_counts.sum(axis=0), classes)
        self._fit_statistics(statistics)
        batch = self._place(batch)
        # The common units are the majority's, which the new domains may have become.
        kept = match_domains(statistics.effects, statistics.domains, before.domains)
        change = float(np.median(self.domain_units_[kept] / units))
        if self.usual_examples_ is not None:
            self.usual_examples_ = self.usual_examples_.widened(*self._in_range(batch), change)
        earlier = self.decoder_ and self.decoder_.widened(
            np.equal.outer(np.array(self.means_fit_.basis.names, str), np.array(names, str)),
            np.equal.outer(statistics.conditions, before.conditions),
            change,
        )
        self.decoder_ = self._learn_decoder([batch], earlier)

    def _in_range(self, batch: Batch) -> tuple[Array, Array, Array]:
        return batch.values, self.domain_units_[batch.domains.codes], batch.condition_codes

    def _set_classes(self, conditions: Array, counts: Array, declared: Any = None) -> None:
        """Set ``classes_`` and ``class_prior_``, which is the same for all domains."""
        lists = [self.classes_, conditions]
        if declared is not None:
            lists.append(np.asarray(declared))
            if len(set(lists[-1].tolist())) < len(lists[-1]):
                raise ValueError(
                    "classes repeats a label. If these are subjects, pass them as domains=."
                )
            check_spelling(self.classes_.tolist(), lists[-1].tolist(), "class", strict=False)
        self.classes_ = np.unique(np.concatenate(lists))
        counts = np.bincount(np.searchsorted(self.classes_, conditions), counts, len(self.classes_))
        self.class_prior_ = class_priors(self.priors, self.classes_, counts)

    def _evidence(self, batch: Batch, posterior: Any) -> Array:
        """Log likelihoods of ``classes_``."""
        if self.adaptation_ and batch.design:
            places = self.adaptation_.find(batch.design)
            batch = replace(batch, values=self.adaptation_.apply(batch.values, places))
        if posterior is not None:
            from bayes_fmri.inference.results import get_group

            source = get_group(posterior, "posterior").attrs.get("fitted_to", "")
            if not self.statistics_.fingerprint().startswith(source):
                raise ValueError(
                    "posterior was drawn from a fit to other examples. Sample again after every "
                    "fit or partial_fit."
                )
        domains, new = self._locate(batch)
        scales = self.domain_units_, self.domain_noise_
        units, noise = (np.concatenate([scale, [1.0] * len(new)])[domains] for scale in scales)
        trust = np.ones(len(domains))
        if self.usual_examples_ is not None:
            units, trust = self.usual_examples_.judge(batch.values, units)
        covariates = self._standard_covariates(batch)
        examples = Examples(batch.values, domains, batch.condition_codes, covariates, units, noise)
        scores = np.full((len(domains), len(self.classes_)), -np.inf)
        seen = np.searchsorted(self.classes_, self.statistics_.conditions)
        scores[:, seen] = trust[:, None] * self._log_likelihood(examples, new, posterior)
        return scores
