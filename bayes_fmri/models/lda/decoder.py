"""The fitted decoder: a covariance, a calibration, and the rules that follow from the means."""

from dataclasses import dataclass, replace

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.hierarchy.batch import Batch
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.lda.calibration import Calibration
from bayes_fmri.models.lda.covariance import Covariance, Spectrum
from bayes_fmri.models.lda.means import Means
from bayes_fmri.models.lda.residuals import Examples, noise_rows
from bayes_fmri.models.lda.rules import Rules
from bayes_fmri.models.lda.tuning import Tuning, tune

# New examples enter the covariance once it lacks a fifth of all, and retune it at one half.
_ABSORB_GROWTH, _RETUNE_GROWTH = 1.25, 2.0
# Examples in another memory order are copied once, rather than in every fold, up to this size.
_LARGEST_COPY = 2**28


@dataclass(frozen=True)
class Decoder:
    """What ``HierarchicalLDA`` learns beyond the statistics.

    Attributes
    ----------
    covariance : Covariance
    calibration : Calibration
    rules : Rules
        Ready for the domains of the latest examples, and for a wholly new one.
    patterns : ndarray of shape (n_conditions, n_features)
    n_tuned : int
        How many examples the covariance held when it was tuned.
    """

    covariance: Covariance
    calibration: Calibration
    rules: Rules
    patterns: Array
    n_tuned: int

    @classmethod
    def learn(
        cls,
        system: System,
        batch: Batch,
        earlier: "Decoder | None",
        shrinkage: float | None,
        n_jobs: int | None,
    ) -> "Decoder":
        """Learn from ``batch``, which lies on the system's grid and is among its examples."""
        n_examples = system.statistics.cell_counts.sum()
        retune = (
            earlier is None
            or earlier.covariance.n_examples + len(batch.values) >= _RETUNE_GROWTH * earlier.n_tuned
            or len(earlier.patterns) != len(batch.conditions)
        )
        if batch.values.nbytes <= _LARGEST_COPY:
            batch = replace(batch, values=np.ascontiguousarray(batch.values))
        covariates = system.basis.standardize(batch.covariates)
        examples = Examples(batch.values, batch.domains.codes, batch.condition_codes, covariates)
        covariance = earlier.covariance if earlier else None
        n_held = len(batch.values) + (covariance.n_examples if covariance else 0)
        if earlier is None or retune:
            tuning, n_tuned = tune(system, batch, examples, covariance, shrinkage, n_jobs), n_held
        else:
            tuning = Tuning(earlier.covariance.shrinkage, earlier.calibration)
            n_tuned = earlier.n_tuned

        means = Means.fit(system, n_jobs)
        if covariance is None or retune or n_examples > _ABSORB_GROWTH * covariance.n_examples:
            scale, rows = means.feature_scale(n_examples), np.arange(len(batch.values))
            spectrum = Spectrum(noise_rows(examples, rows, means, scale, covariance, n_jobs))
            covariance = spectrum.to_covariance(scale, tuning.shrinkage, n_held)
        domains = np.unique(examples.domains) if earlier else np.arange(len(means.cells))
        rules = Rules.build(means, domains, covariance, tuning.calibration)
        return cls(covariance, tuning.calibration, rules, means.patterns(), n_tuned)
