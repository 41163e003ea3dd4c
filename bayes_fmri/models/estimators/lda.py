"""Hierarchical linear discriminant analysis."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from sklearn.utils.validation import check_is_fitted

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.domains import Label, domain_names
from bayes_fmri.models.estimators.own_voxels import OwnVoxelsClassifier
from bayes_fmri.models.estimators.signatures import weights_image
from bayes_fmri.models.hierarchy.batch import Batch, Examples
from bayes_fmri.models.hierarchy.design import Design
from bayes_fmri.models.hierarchy.prior import Prior
from bayes_fmri.models.hierarchy.protocols import THETA, MeansFit, Predictive
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.hierarchy.system_fit import SystemFit
from bayes_fmri.models.lda.borrowing import Loan, pools
from bayes_fmri.models.lda.decoder import LinearDecoder
from bayes_fmri.models.lda.fit import CorrelatedFit
from bayes_fmri.models.lda.geometry import share_geometry
from bayes_fmri.models.lda.means import Means, MeansSource, separable_components
from bayes_fmri.models.lda.rules import Rules

if TYPE_CHECKING:
    import xarray as xr


class HierarchicalLDA(OwnVoxelsClassifier):
    """Linear discriminant analysis whose class means, per subject, borrow from the others.

    The noise is correlated between features. Its shrinkage, the weight of a subject's own trials
    and the sharpness of the probabilities are all chosen on left-out training examples.

    Parameters
    ----------
    effects : str, optional
        The domain types: ``"subject"``, ``"study/subject"`` (nested), ``"study + subject"``
        (crossed). Names are columns of ``domains`` or levels of X's index.
    covariates : str or list of str, optional
        Columns or index levels to adjust for, such as age, sex or motion.
    spatial : Graph or Parcels, optional
        Share across neighbouring features.
    shrinkage : "auto" or float in (0, 1]
        The weight of the diagonal in the covariance.
    priors : "uniform", array-like or mapping, optional
        Class probabilities; by default their frequencies, within the studies that ran each class.
    n_jobs : int, optional
        Threads for the passes over the data; by default every core. Matrix products use the
        threads of NumPy's BLAS.

    Attributes
    ----------
    weights_, patterns_ : xarray.DataArray with dims (condition, feature)
        The population's decoder, and the activation patterns that it detects. Their posterior
        SDs are ``weights_sd_`` and ``patterns_sd_``. For a mapping, each is a dict by key.
    intercept_ : xarray.DataArray with dims (condition,)
    shrinkage_ : float
    borrows_ : dict of study to bool
    theta_, mu_, tau_, sigma_, beta_, variance_shares_ : xarray.DataArray
    classes_, class_prior_ : ndarray of shape (n_classes,)
    domain_units_ : ndarray of shape (n_domains,)
        One, except for a domain whose values are in other units and were divided by this.
    decoder_ : LinearDecoder
        The covariance and the calibration.
    statistics_ : CellStatistics

    Examples
    --------
    >>> from bayes_fmri.data import simulate_study
    >>> study = simulate_study(4, voxel_size=24, random_state=0)
    >>> model = HierarchicalLDA().fit(study.X, study.y)
    >>> model.predict_proba(study.X[:3]).shape
    (3, 2)
    >>> model.weights_.dims
    ('condition', 'feature')
    """

    decoder_: LinearDecoder
    _has_parts = True

    def __init__(
        self,
        effects: str | None = None,
        *,
        covariates: str | Sequence[str] | None = None,
        spatial: Any = None,
        shrinkage: str | float = "auto",
        priors: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.effects = effects
        self.covariates = covariates
        self.spatial = spatial
        self.shrinkage = shrinkage
        self.priors = priors
        self.n_jobs = n_jobs

    @property
    def shrinkage_(self) -> Any:
        """The weight of the diagonal, or of what was borrowed, in the covariance.

        A dict by study or by subject where these have a covariance each.
        """
        check_is_fitted(self)
        if models := self.subjects_ or (self.parts_ and self._by_study()):
            return {key: model.shrinkage_ for key, model in models.items()}
        return self.decoder_.covariance.shrinkage

    @property
    def borrows_(self) -> dict[Any, bool]:
        """Whether each study's left-out examples spoke for borrowing from other conditions."""
        check_is_fitted(self)
        return {
            name: bool(own.decoder_.covariance.metric) for name, own in self._by_study().items()
        }

    @property
    def weights_(self) -> Any:
        """Log odds per unit of each feature, for an example of usual size from a new domain.

        A feature may get weight only because it cancels noise in others: to see where the classes
        differ, read ``patterns_``.
        """
        return self._maps(lambda one: one._weights(one.decoder_.rules, -1, True))

    @property
    def weights_sd_(self) -> Any:
        """The posterior SD of ``weights_``, given the shrinkage and the calibration."""

        def deviations(one: HierarchicalLDA) -> Array:
            found = one.decoder_.weight_deviations(one._pattern_deviations())
            return np.asarray(one._sharpness(is_new=True) * found)

        return self._maps(deviations)

    @property
    def intercept_(self) -> Any:
        """What ``weights_ @ x`` lacks of each class's log odds, at the mean of any covariates."""

        def intercepts(one: HierarchicalLDA) -> Array:
            rules = one.decoder_.rules
            at_origin = one._sharpness(is_new=True) * rules.intercepts[-1]
            return np.asarray(at_origin - one._weights(rules, -1, True) @ rules.origins[-1])

        def with_priors(found: Any) -> Any:
            prior = self.class_prior_[np.searchsorted(self.classes_, found["condition"])]
            return found + np.log(prior)

        found = self._maps(intercepts, THETA[1:2])
        return (
            {k: with_priors(v) for k, v in found.items()} if self.subjects_ else with_priors(found)
        )

    @property
    def patterns_(self) -> Any:
        """The class means about their average: up to a factor, the covariance times the weights."""
        return self._maps(lambda one: one.decoder_.rules.patterns.copy())

    @property
    def patterns_sd_(self) -> Any:
        """The posterior SD of ``patterns_``."""
        return self._maps(HierarchicalLDA._pattern_deviations)

    def weights_image(self) -> Any:
        """``weights_`` as an image, whose dot product with an example's gives its log odds."""
        spaces = {key: own.space_ for key, own in (self.subjects_ or {}).items()}
        return weights_image(self.weights_, spaces or self.space_)

    def domain_weights(self, domain: Any) -> "xr.DataArray":
        """Like ``weights_``, for one fitted domain, named as in ``theta_``."""
        check_is_fitted(self)
        for part in self.parts_ or ():
            if domain in domain_names(part.statistics_.domains):
                return cast("xr.DataArray", part.domain_weights(domain))
        names = list(domain_names(self.statistics_.domains))
        if domain not in names:
            raise ValueError(f"{domain!r} is not a fitted domain. They begin {names[:5]}.")
        position = names.index(domain)
        weights = self._weights(self._rules(np.array([position]), [], None), position, False)
        return self._axes().label(weights / self.domain_units_[position], THETA[1:])

    def _by_study(self) -> dict[Any, Any]:
        return {name: self.study(name) for name in (self.studies_.names if self.studies_ else ())}

    def _maps(self, compute: Callable[[Any], Array], dims: tuple[str, ...] = THETA[1:]) -> Any:
        """Label what ``compute`` gives for each grid of means."""
        import xarray as xr

        check_is_fitted(self)
        if self.subjects_:
            return {key: own._maps(compute, dims) for key, own in self._together().items()}
        maps = [one._axes().label(compute(one), dims) for one in self.parts_ or [self]]
        joined = xr.concat(maps, "condition").sortby("condition")
        if (repeats := joined.indexes["condition"].duplicated()).any():
            name = joined["condition"][repeats][0].item()
            raise AttributeError(f"Several studies have their own {name!r}. Ask model.study(name).")
        return joined

    def _pattern_deviations(self) -> Array:
        fit, n_conditions = self.means_fit_, len(self.statistics_.conditions)
        contrasts = np.eye(n_conditions, n_conditions + len(fit.basis.names))
        contrasts[:, :n_conditions] -= 1 / n_conditions
        return np.array([fit.contrast(weights, 0.0, self.n_jobs).sd for weights in contrasts])

    def _sharpness(self, is_new: bool) -> Array:
        calibration = self.decoder_.calibration
        return calibration.sharpness(np.full(len(calibration.new_steps), is_new))

    def _weights(self, rules: Rules, domain: int, is_new: bool) -> Array:
        weights = rules.weights[rules.find(np.array(domain))]
        return np.asarray(self._sharpness(is_new) * weights * self.decoder_.covariance.scale)

    def _source(self) -> MeansSource:
        spatial = None if self.spatial is None else self.spatial_
        return MeansSource(cast(SystemFit, self.means_fit_).system, spatial, self.n_jobs)

    def _fit_means(self, statistics: CellStatistics, known_noise: Array | None) -> MeansFit:
        if self.spatial is not None:
            return super()._fit_means(statistics, known_noise)
        return CorrelatedFit(self._build_system(statistics), self.n_jobs)

    def _build_system(self, statistics: CellStatistics) -> System:
        """While the covariance stays as it is, so does the prior on the variance ratios."""
        size = statistics.cell_counts.sum(), len(statistics.conditions)
        components = separable_components(statistics)
        if hasattr(self, "decoder_") and self.decoder_.is_current(*size):
            earlier, basis = self._source().system, statistics.basis()
            if components == earlier.design.components:
                design = Design.build(statistics, len(basis.names), components)
                shape = len(components), design.n_fixed
                prior = Prior.build("empirical", statistics.pooled, shape, None)
                prior = replace(prior, location=earlier.prior.location, spread=earlier.prior.spread)
                return System(statistics, basis, design, prior)
        return System.build(statistics, "empirical", components=components)

    def _check_settings(self, statistics: CellStatistics) -> None:
        super()._check_settings(statistics)
        value = self.shrinkage
        if not (0 < float(value) <= 1 if isinstance(value, Real) else value == "auto"):
            raise ValueError(f"shrinkage={value!r} must be 'auto' or a number in (0, 1].")

    def _borrow(self, parts: list[Any], started: dict[int, Batch]) -> None:
        decoders = [part.decoder_ for part in parts] if started else []
        loans = [Loan.of(own.covariance, own.rules.patterns) for own in decoders]
        for (index, batch), pool in zip(started.items(), pools(loans, [*started]), strict=True):
            parts[index].decoder_ = parts[index]._learn_decoder(
                [batch], None, (decoders[index], pool)
            )

    def _together(self) -> dict[Any, Any]:
        models = {key: copy(own) for key, own in (self.subjects_ or {}).items()}
        alike: dict[tuple[Any, ...], list[Any]] = {}
        for own in (own for own in models.values() if not own.parts_):
            alike.setdefault(tuple(own.classes_.tolist()), []).append(own)
        for group in alike.values():
            counts = [own.statistics_.cell_counts.sum(axis=0) for own in group]
            shared = share_geometry([own.decoder_ for own in group], counts)
            for own, decoder in zip(group, shared, strict=True):
                own.decoder_ = decoder
        return models

    def _whole(self) -> Any:
        """Draws across studies are correlated as the largest one's noise is."""
        whole, covariances = super()._whole(), [p.decoder_.covariance for p in self.parts_ or ()]
        if isinstance(whole.means_fit_, CorrelatedFit):
            largest = max(covariances, key=lambda covariance: covariance.n_examples)
            whole.means_fit_ = replace(whole.means_fit_, covariance=largest)
        return whole

    def _signatures(
        self, domains: Array, new: list[Label]
    ) -> list[tuple[Array, Array, Array, float]]:
        means, n_fitted = self.decoder_.choose(self._source()).fit(new), len(self.domain_units_)
        rules = self.decoder_.rules_for(means, domains)
        return [
            (
                means.cells[d],
                self._weights(rules, d, is_new),
                means.slopes,
                float(self._sharpness(is_new)),
            )
            for d, is_new in zip(domains, domains >= n_fitted, strict=True)
        ]

    def _learn_decoder(
        self, batches: Iterable[Batch], earlier: Any, offer: Any = None
    ) -> LinearDecoder:
        batch = Batch.join(list(batches)).in_units(self.domain_units_)
        shrinkage = None if self.shrinkage == "auto" else float(self.shrinkage)
        decoder = LinearDecoder.learn(self._source(), batch, earlier, shrinkage, offer)
        if isinstance(self.means_fit_, CorrelatedFit):
            self.means_fit_ = replace(self.means_fit_, covariance=decoder.covariance)
        return decoder

    def _log_likelihood(self, examples: Examples, new: list[Label], posterior: Any) -> Array:
        statistics = self.statistics_
        is_new = np.zeros((len(statistics.domains) + len(new), len(statistics.effects.types)), bool)
        for row, levels in enumerate(statistics.effects.among(new, statistics.domains)):
            is_new[len(statistics.domains) + row] = [level is None for level in levels]
        is_new = is_new[examples.domains]
        domains = np.where(is_new.all(axis=1) & is_new.any(axis=1), -1, examples.domains)
        rules = self._rules(np.unique(domains[domains >= 0]), new, posterior)
        return self.decoder_.log_likelihood(
            rules, examples._replace(domains=domains), is_new, self.n_jobs
        )

    def _rules(self, domains: Array, new: list[Label], posterior: Any) -> Rules:
        """Rules that cover ``domains``: positions among the fitted domains, then the new ones."""
        decoder = self.decoder_
        if posterior is None and np.isin(domains, decoder.rules.domains).all():
            return decoder.rules
        means = decoder.choose(self._source()).fit(new)
        if posterior is not None:
            means = self._means_from_draws(means, posterior, new)
        return decoder.rules_for(means, domains)

    def _means_from_draws(self, means: Means, posterior: Any, new: list[Label]) -> Means:
        from bayes_fmri.inference.results import get_group
        from bayes_fmri.models.hierarchy.sampled import predictive_from_draws

        fast = Predictive(means.cells, np.ones(means.cells.shape), means.noise, means.slopes)
        fit = getattr(self.means_fit_, "marginal", self.means_fit_)
        drawn = predictive_from_draws(fast, posterior, fit, self._axes(), new)
        population = self._axes().label(means.population.copy(), THETA[1:])
        mu = get_group(posterior, "posterior")["mu"].mean(("chain", "draw"))
        population.loc[{"feature": mu["feature"]}] = mu
        return replace(means, population=population.values, cells=drawn.mean, slopes=drawn.slopes)
