"""What the regressor and the classifier have in common."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import TransformerMixin, is_regressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.estimator import Estimator
from bayes_fmri.data.domains import Label, Origin, check_origins, domain_names, match_domains
from bayes_fmri.data.features import feature_names, select_features
from bayes_fmri.data.groupings import Target
from bayes_fmri.data.labels import combine
from bayes_fmri.models.estimators.fitting import fitting
from bayes_fmri.models.factors import sharing
from bayes_fmri.models.factors.draws import DrawLayout
from bayes_fmri.models.factors.fitting import fit_model
from bayes_fmri.models.factors.inputs import Tables, joined, read_examples
from bayes_fmri.models.factors.model import Domain, DomainConfidence, FactorModel
from bayes_fmri.models.factors.readout import DomainReadouts, Readout
from bayes_fmri.models.factors.solver import AscentSettings
from bayes_fmri.models.factors.summary import SUMMARY_VOXELS, Scatter, summarize
from bayes_fmri.models.factors.targets import Classes, Numbers, labelled_values
from bayes_fmri.models.factors.updating import update_model

# Readouts with their projections of some rows, each row's domain, and those domains.
_Finish: TypeAlias = Callable[[Iterator[tuple[DomainReadouts, Array]], Array, list[Domain]], Array]


class SparseFactorModel(TransformerMixin, Estimator):  # type: ignore[misc]
    """The base of ``SparseFactorRegressor`` and ``SparseFactorClassifier``."""

    origins_: tuple[Origin, ...] = ()

    def __init__(
        self,
        max_factors: int = 40,
        *,
        effects: str | None = None,
        max_iter: int = 500,
        tol: float = 2e-5,
        n_jobs: int | None = None,
    ) -> None:
        self.max_factors = max_factors
        self.effects = effects
        self.max_iter = max_iter
        self.tol = tol
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any, domains: Any = None, stimuli: Any = None) -> Self:
        """Fit the factors, their loadings and the target.

        Parameters
        ----------
        X : array-like, (n_rows, n_features), or a mapping of those
            A mapping has a table with its own voxels for each subject, or for each
            ``(study, subject)``.
        y : array-like, (n_rows,), or a mapping of those
            NaN or None marks a row without a target; in a mapping, None also marks a subject.
        domains : array-like or DataFrame, optional
            Each row's domain, unless ``X`` is a mapping or has the domains in its index.
        stimuli : array-like, (n_rows,), or a mapping of those, optional
            Stimulus ids. The n-th showing of a stimulus has the same factor values in every
            domain. A missing id ties its row to nothing.
        """
        return self._fit(X, y, domains, stimuli, None)

    def partial_fit(self, X: Any, y: Any, *, domains: Any = None, stimuli: Any = None) -> Self:
        """Add domains or rows without the earlier data. Other domains' predictions do not change.

        A new domain with its own voxels gets its own loadings and factors, under the prior learnt
        from the others and tied to any of their ``stimuli``. A domain on common voxels gets its
        offset. More rows for a domain that has its voxels to itself update its loadings.
        """
        if not hasattr(self, "model_"):
            return self.fit(X, y, domains, stimuli)
        examples, positions = self._read(X, y, domains, stimuli)
        digests = examples.digests()
        repeated = [label for label, digest in digests.items() if digest in self.batches_]
        if repeated:
            message = f"These rows of {domain_names(repeated)} are already in the model"
            if len(repeated) < len(digests):
                raise ValueError(f"{message}. Pass only the new domains or rows.")
            warnings.warn(f"{message}, which is left as it was.", stacklevel=2)
            return self
        with fitting(self, afresh=False):
            self.model_: FactorModel = update_model(
                self.model_, examples, positions, self._settings()
            )
            new = [label for label, at in zip(examples.labels, positions, strict=True) if at < 0]
            self.domains_: list[Label] = self.domains_ + new
            self.columns_: dict[Label, Any] = self.columns_ | examples.columns
            self.batches_: list[str] = [*self.batches_, *digests.values()]
            if self.origins_:
                self.origins_ = check_origins([*self.origins_, *examples.origins])
            self.summary_: Scatter | None = None
            self._note(examples, positions)
            return self._finish(new)

    def transform(self, X: Any, domains: Any = None) -> Any:
        """Return the factors' posterior means, (n_rows, n_factors_), or a mapping of those."""
        check_is_fitted(self)
        model, active = self.model_, self._active()

        def scores(found: Iterator[Any], domain: Array, domains: list[Domain]) -> Array:
            views, projection = next(found)
            mean = views.factors(projection, domain, model.known.own_variance)[0]
            full = np.zeros((len(mean), model.n_factors))
            switches = np.array([each.switches for each in domains])
            full[:, model.spaces[domains[0].space].factors] = mean * switches[domain]
            return full[:, active]

        return self._infer(X, domains, None, scores)

    def fit_transform(self, X: Any, y: Any, domains: Any = None, stimuli: Any = None) -> Any:
        """Fit, then ``transform`` the same rows without their targets."""
        return self.fit(X, y, domains, stimuli).transform(X, domains)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Name the columns of ``transform``."""
        check_is_fitted(self)
        return sharing.factor_names(self.model_)[self._active()].astype(object)

    def covariance(self, domain: Any = None, *, posterior: Any = None) -> pd.DataFrame:
        """Return the covariance between voxels that the model implies within ``domain``.

        By default the domain is a new one on the common voxels. With a ``posterior`` the result
        is the mean over its draws, on its features.
        """
        check_is_fitted(self)
        if domain is None and not (self.own_voxels_ and len(self.domains_) > 1):
            own = self.model_.new_domain()
        else:
            label = domain if isinstance(domain, tuple) else (domain,)
            if label not in self.domains_:
                raise ValueError(f"domain={domain!r} is not among {domain_names(self.domains_)}.")
            own = self.model_.domains[self.domains_.index(label)]
        return self._layout().covariance(own, posterior)

    @property
    def n_factors_(self) -> int:
        return len(self._active())

    @property
    def n_unlabelled_(self) -> int:
        return sum(domain.count - domain.labelled for domain in self.model_.domains)

    @property
    def objective_(self) -> Array:
        return np.array(self.model_.objective)

    @property
    def sharing_(self) -> pd.DataFrame:
        return sharing.sharing_table(self.model_, self.effects_, self.domains_)

    @property
    def variance_explained_(self) -> pd.DataFrame:
        return pd.DataFrame(
            sharing.variance_shares(self.model_)[:, self._active()],
            index=pd.Index(domain_names(self.domains_), name="domain"),
            columns=pd.Index(self.get_feature_names_out(), name="factor"),
        )

    @property
    def loadings_(self) -> Any:
        return self._maps("loadings")

    @property
    def loadings_sd_(self) -> Any:
        return self._maps("loadings_sd")

    @property
    def inclusion_(self) -> Any:
        return self._maps("inclusion")

    def to_pymc(
        self, X: Any = None, y: Any = None, domains: Any = None, stimuli: Any = None, **options: Any
    ) -> Any:
        """Return the same model in PyMC.

        With the examples it is the explicit model, in which every row has its factor values.
        Without, those are integrated out. The number of factors, their switches and the default
        priors stay as fitted.

        Parameters
        ----------
        X, y, domains, stimuli : optional
            The training data. A model with more than 600 voxels in all needs them, and so does
            one that ``partial_fit`` has changed.
        features : array-like, slice or a mapping of those, optional
            The voxels to keep, by name, number or mask.
        marginalize : bool, optional
            True integrates the factor values out although there are examples, which suits
            thousands of rows. False without examples gives the explicit model's prior.
        priors : mapping, optional
            Distributions for ``"loadings"``, ``"sigma"``, ``"relative_weights"`` or ``"nu"``,
            such as ``pm.Laplace.dist(0, 0.5)``.
        likelihood : {"normal", "student_t", "bounded"} or callable
            Of the features. Any but the first needs the explicit model.

        Returns
        -------
        pymc.Model
        """
        from bayes_fmri.models.estimators import factor_sampling

        return factor_sampling.to_pymc(self, (X, y, domains, stimuli), **options)

    def sample(
        self, X: Any = None, y: Any = None, domains: Any = None, stimuli: Any = None, **options: Any
    ) -> Any:
        """Sample ``to_pymc`` by NUTS, and align the draws' order and signs with the fast path.

        Parameters
        ----------
        X, y, domains, stimuli, features, marginalize, priors, likelihood : optional
            See ``to_pymc``.
        **options
            As for ``HierarchicalGNB.sample``, with ``sampler="numpyro"`` and ``tune=500``.

        Returns
        -------
        DataTree, or InferenceData with PyMC 5
            Draws of ``loadings``, ``inclusion`` (factor, feature), ``sigma`` (feature) and
            ``weights`` (group, target, factor), among others. With the examples it has their
            log likelihood, for ``az.loo``.
        """
        from bayes_fmri.models.estimators import factor_sampling

        return factor_sampling.sample(self, (X, y, domains, stimuli), **options)

    def map_estimates(self, posterior: xr.Dataset) -> xr.Dataset:
        """Return the fast path's values under the posterior's names, for ``compare_map_mcmc``."""
        return self._layout().estimates()

    def _fit(self, X: Any, y: Any, domains: Any, stimuli: Any, classes: Any) -> Self:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        settings = self._settings()
        with fitting(self, afresh=True):
            examples = read_examples(self, X, y, domains, stimuli, reset=True)
            values, domain = labelled_values(examples.tables)
            merged = examples.keys is None and len(examples.labels) > 1
            merged = merged and _belongs_to_domains(values, domain, is_regressor(self))
            if merged:
                examples, domain = _as_one_domain(examples), np.zeros_like(domain)
            self.model_ = fit_model(
                examples, self._learn_target(values, domain, classes), merged, settings
            )
            self.own_voxels_ = examples.keys is not None
            self.effects_, self.domains_ = examples.effects, examples.labels
            self.columns_, self.summary_ = examples.columns, None
            self.origins_ = check_origins(examples.origins if self.effects is None else [])
            self.batches_ = [*examples.digests().values()]
            voxels = [np.arange(len(space.voxels.sd)) for space in self.model_.spaces]
            positions = np.arange(len(self.domains_))
            if sum(map(len, voxels)) <= SUMMARY_VOXELS:
                self.summary_ = summarize(self.model_, examples.tables, positions, voxels)
            self._note(examples, positions)
            return self._finish(self.domains_)

    def _finish(self, added: list[Label]) -> Self:
        model = self.model_
        self.n_iter_ = len(model.objective)
        if not model.converged:
            message = f"The ascent had not settled after max_iter={self.max_iter} steps."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        domains = dict(zip(self.domains_, model.domains, strict=True))
        blind = [label for label in added if model.spaces[domains[label].space].count < 2]
        if blind:
            warnings.warn(
                f"{domain_names(blind)} have fewer than two targets, of their own or through "
                "stimuli, so their predictions are at chance.",
                stacklevel=4,
            )
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.dict = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _learn_target(self, values: Array, domain: Array, classes: Any) -> Classes | Numbers:
        raise NotImplementedError

    def _as_adapted(self, examples: Tables, positions: Array) -> Tables:
        """Rows to predict, less what ``adapt`` has learnt of their domains."""
        raise NotImplementedError

    def _note(self, examples: Tables, positions: Array) -> None:
        """Record what else a subclass learns from training rows."""

    def _settings(self) -> AscentSettings:
        limits: dict[str, tuple[Any, int]] = {
            "max_factors": (Integral, 0),
            "max_iter": (Integral, 1),
            "tol": (Real, 0),
        }
        for name, (kind, least) in limits.items():
            value: Any = getattr(self, name)
            if not isinstance(value, kind) or not value >= least:
                noun = "an integer" if kind is Integral else "a number"
                raise ValueError(f"{name}={value!r} must be {noun} of at least {least}.")
        return AscentSettings(self.max_factors, self.max_iter, self.tol, self.n_jobs)

    def _read(
        self, X: Any, y: Any, domains: Any, stimuli: Any, known_only: bool = False
    ) -> tuple[Tables, Array]:
        """Read a later call's input, and find its domains in the model (-1 if new)."""
        examples = read_examples(self, X, y, domains, stimuli, reset=False)
        if self.model_.merged:
            return _as_one_domain(examples), np.zeros(1, int)
        if self.origins_:
            check_origins([*self.origins_, *examples.origins])
        positions = match_domains(self.effects_, self.domains_, examples.labels)
        if known_only and (positions < 0).any():
            raise ValueError(
                f"The model has not been fitted to {examples.describe(int(positions.argmin()))}. "
                "Add it with partial_fit first."
            )
        return examples, positions

    def _infer(self, X: Any, domains: Any, posterior: Any, finish: _Finish) -> Any:
        """Apply ``finish`` to the rows as the fast path reads them, or as each draw does."""
        examples, positions = self._read(X, None, domains, None, known_only=self.own_voxels_)
        model, examples = self.model_, self._as_adapted(examples, positions)
        choices = [*model.domains, model.new_domain()] if (positions < 0).any() else model.domains
        readouts: dict[int, tuple[list[Readout], Array | slice]] = {}

        def infer(rows: Array, domain: Array) -> Array:
            position = positions[domain] % len(choices)
            shown = np.bincount(position) > 0
            domain = (np.cumsum(shown) - 1)[position]
            own = [choices[at] for at in np.flatnonzero(shown).tolist()]
            if (space := own[0].space) not in readouts:
                readouts[space] = (
                    ([model.readout(space)], slice(None))
                    if posterior is None
                    else self._layout().readouts(space, posterior)
                )
            each, voxels = readouts[space]
            return finish((model.project(rows, domain, own, r, voxels) for r in each), domain, own)

        results = []
        for table in examples.tables:
            parts = table.by_gaps()
            found = np.concatenate([infer(table.rows[at], table.domain[at]) for at in parts])
            results.append(found[np.argsort(np.r_[tuple(parts)])] if parts[1:] else found)
        return examples.like_input(results)

    def _predict(
        self,
        X: Any,
        domains: Any,
        posterior: Any,
        finish: Callable[[Array, Array, DomainConfidence], Array],
    ) -> Any:
        """Apply ``finish`` to the evidence, (n_draws, n_rows, ...), and the rows' domains."""
        check_is_fitted(self)
        model = self.model_

        def predict(found: Iterator[Any], domain: Array, domains: list[Domain]) -> Array:
            evidence = [
                model.target.evidence(views.likelihood(rows, domain, model.known.own_variance))
                for views, rows in found
            ]
            return finish(np.array(evidence), domain, model.confidence(domains))

        return self._infer(X, domains, posterior, predict)

    def _score(self, metric: Any, predicted: Any, y: Any, weights: Any) -> float:
        if isinstance(predicted, Mapping):
            if not isinstance(y, Mapping) or set(y) != set(predicted):
                raise ValueError(f"y must be a mapping with the keys of X, {[*predicted]}.")
            y, weights, predicted = (
                None if each is None else joined([np.asarray(each[key]) for key in predicted])
                for each in (y, weights, predicted)
            )
        y = np.ravel(y)
        labelled = pd.notna(y)
        weights = None if weights is None else np.asarray(weights)[labelled]
        return float(metric(joined([y[labelled]]), predicted[labelled], sample_weight=weights))

    def _active(self) -> Array:
        return np.flatnonzero(self.model_.activity().any(axis=0))

    def _keys(self) -> list[Any]:
        return [label[0] if len(label) == 1 else label for label in self.domains_]

    def _layout(self, features: Any = None) -> DrawLayout:
        holders = [self.columns_[label] for label in self.domains_] if self.own_voxels_ else [self]
        names = [feature_names(holder) for holder in holders]
        if isinstance(features, Mapping) and set(features) != set(self._keys()):
            raise ValueError(f"features must have the keys {self._keys()}, not {[*features]}.")
        wanted = [features[k] if isinstance(features, Mapping) else features for k in self._keys()]
        chosen = [select_features(*pair) for pair in zip(names, wanted, strict=False)]
        return DrawLayout(self.model_, names, chosen, domain_names(self.domains_), self.own_voxels_)

    def _maps(self, name: str) -> Any:
        layout, active = self._layout(), self._active()
        maps = [layout.map(s, name)[active] for s in range(len(self.model_.spaces))]
        return dict(zip(self._keys(), maps, strict=True)) if self.own_voxels_ else maps[0]


def _belongs_to_domains(values: Array, domain: Array, is_number: bool) -> bool:
    """Whether most rows' domains have a single target, or the target hardly varies within them."""
    kinds = pd.factorize(values)[0]
    cells = combine(domain, kinds)
    is_single = np.bincount(cells)[cells] == np.bincount(domain)[domain]
    is_number &= values.dtype.kind in "iuf"
    target = Target(values if is_number else kinds, is_number)
    return bool(is_single.mean() > 0.5) or target.hardly_varies_within(combine(domain))


def _as_one_domain(examples: Tables) -> Tables:
    """Merge the domains. Each is still left out whole."""
    (table,) = examples.tables
    merged = table.domain if len(examples.labels) < len(table.rows) else None
    table = replace(table, domain=np.zeros_like(table.domain), stimuli=None, merged=merged)
    return replace(examples, tables=[table], labels=[()], origins=[])
