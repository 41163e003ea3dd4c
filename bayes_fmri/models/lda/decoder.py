"""The fitted decoder: a covariance, a calibration, and the rules that follow from the means."""

from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.blas import one_blas_thread
from bayes_fmri.models.calibration.calibrator import Calibration, ClassScores
from bayes_fmri.models.hierarchy.batch import Batch, Examples
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.lda.borrowing import Pool
from bayes_fmri.models.lda.covariance import Covariance, NoiseRoot
from bayes_fmri.models.lda.means import Means, MeansSource
from bayes_fmri.models.lda.refits import merge_alike
from bayes_fmri.models.lda.relevance import extra_weight, feature_scale, plain_scale
from bayes_fmri.models.lda.residuals import noise_rows
from bayes_fmri.models.lda.rules import Rules
from bayes_fmri.models.lda.tuning import Tuning, tune

# New examples enter the covariance once it lacks a fifth of all; doubling it retunes the decoder.
_ABSORB_GROWTH, _RETUNE_GROWTH = 1.25, 2.0
# Examples in another memory order are copied once, rather than in every fold, up to this size.
_LARGEST_COPY = 2**28
# Up to this many values, NumPy's and SciPy's BLAS threads only get in each other's way.
_UNTHREADED_SIZE = 2**20


@dataclass(frozen=True)
class LinearDecoder:
    """What ``HierarchicalLDA`` learns beyond the statistics.

    Attributes
    ----------
    covariance : Covariance
    calibration : Calibration
    distance : float
        An example's usual squared distance from its mean.
    slope_shift : ndarray of shape (n_covariates, n_features)
    is_spatial : bool
        Whether the spatial prior's means predicted left-out examples better than the plain ones.
    n_tuned : int
        How many examples the covariance held when the decoder was tuned.
    rules : Rules
        Ready for a wholly new domain, and for those of the latest examples that have several.
    loss : float
        Of the left-out examples when it was tuned.
    f_weight : float
        How far features are weighted by their F statistics.
    """

    covariance: Covariance
    calibration: Calibration
    distance: float
    slope_shift: Array
    is_spatial: bool
    n_tuned: int
    rules: Rules
    loss: float = 0.0
    f_weight: float = 1.0

    @classmethod
    def learn(
        cls,
        source: MeansSource,
        batch: Batch,
        earlier: "LinearDecoder | None",
        shrinkage: float | None,
        offer: "tuple[LinearDecoder, Pool] | None" = None,
    ) -> "LinearDecoder":
        """Learn from ``batch``, which lies on the source's grid and is among its examples.

        An ``offer`` holds the decoder of this batch alone, and other studies. It is kept unless
        borrowing from them is more probable, given the left-out examples.
        """
        system, n_examples = source.system, source.system.statistics.cell_counts.sum()
        if earlier and earlier.is_current(n_examples, len(batch.conditions)):
            means = earlier.choose(source).fit()
            rules = earlier.rules_for(means, np.intersect1d(_repeated(system), batch.domains.codes))
            return replace(earlier, rules=rules, slope_shift=means.slope_shift)

        if batch.values.nbytes <= _LARGEST_COPY:
            batch = replace(batch, values=np.ascontiguousarray(batch.values))
        with one_blas_thread() if batch.values.size <= _UNTHREADED_SIZE else nullcontext():
            return cls._learn(source, batch, earlier, shrinkage, offer)

    @classmethod
    def _learn(
        cls,
        source: MeansSource,
        batch: Batch,
        earlier: "LinearDecoder | None",
        shrinkage: float | None,
        offer: "tuple[LinearDecoder, Pool] | None",
    ) -> "LinearDecoder":
        system, held = source.system, earlier.covariance if earlier else None
        covariates = system.basis.standardize(batch.covariates)
        ones, codes = np.ones(len(covariates)), (batch.domains.codes, batch.condition_codes)
        examples = Examples(batch.values, *codes, covariates, ones, ones)
        plain = plain_scale(system)
        n_held = n_tuned = len(batch.values) + (held.n_examples if held else 0)
        if offer:
            source = offer[0].choose(source)
            tuning = tune(source, batch, examples, plain, None, shrinkage, offer[1])
            if tuning.metric is None or tuning.loss > offer[0].loss:
                return offer[0]
        elif earlier and earlier._is_tuned(n_held, len(batch.conditions)):
            source, n_tuned, tuning = earlier.choose(source), earlier.n_tuned, earlier._tuning()
        else:
            sources = [replace(source, spatial=None), *([source] if source.spatial else [])]
            tunings = [tune(one, batch, examples, plain, held, shrinkage) for one in sources]
            tuning, source = min(zip(tunings, sources, strict=True), key=lambda pair: pair[0].loss)
        shrinkage, calibration, distance, loss, f_weight, metric, scale = tuning

        # Only domains of one example are merged, and those get no rule of their own.
        source, _, examples = merge_alike(source, batch, examples)
        means, rows = source.fit(), np.arange(len(batch.values))
        if scale is None:
            scale = feature_scale(means, system.statistics.cell_counts.sum(), plain, f_weight)
        scatter = NoiseRoot(noise_rows(examples, rows, means, scale, held, source.n_jobs, metric))
        covariance = replace(scatter.to_covariance(scale, shrinkage, n_held), metric=metric)
        rules = Rules.build(means, _repeated(system), covariance, calibration, distance)
        shift, is_spatial = means.slope_shift, source.spatial is not None
        return cls(
            covariance, calibration, distance, shift, is_spatial, n_tuned, rules, loss, f_weight
        )

    def _is_tuned(self, n_examples: int, n_conditions: int) -> bool:
        has_doubled = n_examples >= _RETUNE_GROWTH * self.n_tuned
        return not has_doubled and self.rules.n_conditions == n_conditions

    def _tuning(self) -> Tuning:
        own = self.covariance
        chosen = own.shrinkage, self.calibration, self.distance, self.loss, self.f_weight
        return Tuning(*chosen, own.metric, own.scale if own.metric else None)

    def widened(self, covariates: Array, classes: Array, change: float) -> "LinearDecoder":
        """As ``Calibration.widened``, and for common units that were divided by ``change``."""
        covariance = self.covariance
        if change != 1:
            covariance = replace(covariance, scale=covariance.scale * change)
        calibration = self.calibration.widened(covariates, classes)
        return replace(self, covariance=covariance, calibration=calibration)

    def weight_deviations(self, pattern_sd: Array) -> Array:
        """The SDs of the population's weights before the sharpness, to first order.

        They come from the errors of the patterns, which the F statistics enlarge, of the
        covariance and of the features' SDs.
        """
        covariance, patterns, weights = self.covariance, self.rules.patterns, self.rules.weights[-1]
        (variances, precisions), scale = covariance.diagonals(), covariance.scale
        errors = (pattern_sd * scale) ** 2
        squares, noise = np.sum(patterns**2, axis=0) + 1e-300, np.sum(pattern_sd**2, axis=0)
        extra = self.f_weight * extra_weight(
            squares / np.where(noise > 0, noise, np.inf), len(scale)
        )
        share, own = extra / (1 + extra), patterns**2 / squares / (1 - 1 / len(patterns))
        of_means = errors / variances * (1 + 4 * share * (1 + share) * own)
        lengths = np.einsum("kf,kf->k", patterns * scale, weights)[:, None]
        of_noise = (1 - covariance.shrinkage) ** 2 * lengths * precisions + 2 * weights**2
        return np.asarray(scale * np.sqrt(of_means * precisions + of_noise / covariance.n_examples))

    def rules_for(self, means: Means, domains: Array) -> Rules:
        """The rules of some ``domains`` on the grid of ``means``."""
        return Rules.build(means, domains, self.covariance, self.calibration, self.distance)

    def log_likelihood(
        self, rules: Rules, examples: Examples, is_new: Array, n_jobs: int | None
    ) -> Array:
        """Calibrated, of shape (n_examples, n_conditions). The rules hold the own weight."""
        scores, sizes = rules.score(examples.less(self.slope_shift), self.covariance, n_jobs)
        return self.calibration.temper(
            ClassScores(scores, novelty=is_new, sizes=sizes, covariates=examples.covariates)
        )

    def is_current(self, n_examples: float, n_conditions: int) -> bool:
        """Whether the covariance and tuning can stay as they are for a model of this size."""
        grown = n_examples > _ABSORB_GROWTH * self.covariance.n_examples
        return not grown and self.rules.n_conditions == n_conditions

    def choose(self, source: MeansSource) -> MeansSource:
        """``source``, with its spatial prior only if the decoder uses that."""
        return source if self.is_spatial else replace(source, spatial=None)


def _repeated(system: System) -> Array:
    """The domains that may be expected to give further examples: those that gave several."""
    return np.flatnonzero(system.statistics.cell_counts.sum(axis=1) > 1)
