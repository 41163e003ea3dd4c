"""The scikit-learn face of sparse factor regression."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import log_softmax, stdtrit
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.design import StudyDesign
from bayes_fmri.data.features import feature_names
from bayes_fmri.models.calibration.adaptation import Adaptation, learn_shifts, levels_of
from bayes_fmri.models.calibration.studies import Studies
from bayes_fmri.models.estimators.factor_base import SparseFactorModel
from bayes_fmri.models.estimators.signatures import weights_image
from bayes_fmri.models.factors.inputs import Table, Tables, joined
from bayes_fmri.models.factors.maps import linear_maps, signature
from bayes_fmri.models.factors.model import Domain, DomainConfidence
from bayes_fmri.models.factors.targets import Classes, Numbers


class SparseFactorDecoder(SparseFactorModel):
    """The factor models as linear decoders: their maps, and adapting without labels."""

    studies_: Studies | None = None
    adaptations_: dict[int, Adaptation] | None = None  # By set of voxels.

    @property
    def weights_(self) -> Any:
        """The prediction, or each class's log odds, per unit of each feature."""
        return self._linear("weights")

    @property
    def weights_sd_(self) -> Any:
        """The posterior SD of ``weights_`` that the loadings' uncertainty implies."""
        return self._linear("weights_sd")

    @property
    def intercept_(self) -> Any:
        """What ``weights_ @ x`` lacks of the prediction."""
        return self._linear("intercept")

    @property
    def patterns_(self) -> Any:
        """Each feature's change per unit of the target, or the class means about their average."""
        return self._linear("patterns")

    @property
    def patterns_sd_(self) -> Any:
        """The posterior SD of ``patterns_``."""
        return self._linear("patterns_sd")

    def weights_image(self) -> Any:
        """``weights_`` as an image, whose dot product with an example's image is its prediction."""
        weights = self.weights_
        if not self.own_voxels_:
            return weights_image(weights, self.space_)
        spaces = [self.columns_[label].space_ for label in self.domains_]
        return weights_image(weights, dict(zip(self._keys(), spaces, strict=True)))

    def adapt(self, X: Any, domains: Any = None) -> Self:
        """Return a copy that has learnt each domain's offset and scale from rows without targets.

        The rows may have any mixture of targets, and may be those to predict. Where the target
        belongs to the person, as a diagnosis does, it is their site that is adapted to.
        """
        check_is_fitted(self)
        examples, positions = self._read(X, None, domains, None, self.own_voxels_)
        model, adaptations = self.model_, dict(self.adaptations_ or {})
        for table, possible in zip(examples.tables, self._possible(examples), strict=True):
            design, is_personal = _design(table), model.merged
            columns = () if self.own_voxels_ else design.effects.columns
            if is_personal and design.site_columns:
                columns, is_personal = design.site_columns, False
            labels, codes = levels_of(design, columns)
            batches, gains = [], []
            for code, first in enumerate(np.unique(codes, return_index=True)[1]):
                position, rows = positions[table.domain[first]], table.rows[codes == code]
                domain = model.domains[position] if position >= 0 else model.new_domain()
                gain, usual = 1.0, model.spaces[domain.space].usual
                if usual is not None:
                    units = usual.judge(rows, np.full(len(rows), domain.scale))[0]
                    gain = float(np.median(units)) / domain.scale
                batches.append(
                    (rows / gain, signature(model, domain, possible[first] * self._shares()))
                )
                gains.append(gain)
            offsets, scales = learn_shifts(batches, is_personal, model.spaces[domain.space].count)
            found = Adaptation(columns, labels, offsets, scales * gains)
            adaptations[domain.space] = found.after(adaptations.get(domain.space))
        adapted = copy(self)
        adapted.adaptations_ = adaptations
        return adapted

    def _possible(self, examples: Tables) -> list[Array]:
        """For each table, whether each row's study can give each class."""
        return [np.ones((len(table.rows), 1), bool) for table in examples.tables]

    def _shares(self) -> Array:
        """The classes' usual shares."""
        return np.ones(1)

    def _as_adapted(self, examples: Tables, positions: Array) -> Tables:
        if not self.adaptations_:
            return examples
        tables = []
        for table in examples.tables:
            if own := self.adaptations_.get(self._space_of(table, positions)):
                table = replace(table, rows=own.apply(table.rows, own.find(_design(table))))
            tables.append(table)
        return replace(examples, tables=tables)

    def _space_of(self, table: Table, positions: Array) -> int:
        return int(positions[table.domain[0]]) if self.own_voxels_ else 0

    def _note(self, examples: Tables, positions: Array) -> None:
        """Labels have now told these domains' offsets."""
        adaptations = dict(self.adaptations_ or {})
        for table in examples.tables if adaptations else ():
            if own := adaptations.get(space := self._space_of(table, positions)):
                adaptations[space] = own.without(own.find(_design(table)))
        self.adaptations_ = adaptations or None

    def _linear(self, name: str) -> Any:
        """For a new domain on the common voxels, or a dict for the keys of a mapping."""
        check_is_fitted(self)
        model = self.model_

        def labelled(domain: Domain, holder: Any) -> xr.DataArray:
            values, coords = getattr(linear_maps(model, domain), name), {}
            if isinstance(model.target, Classes):
                coords["condition"] = model.target.classes
            if values.ndim == 2:
                coords["feature"] = feature_names(holder)
            return xr.DataArray(
                values if "condition" in coords else values[0], coords, list(coords)
            )

        if not self.own_voxels_:
            return labelled(model.new_domain() if model.domains[1:] else model.domains[0], self)
        parts = zip(self._keys(), model.domains, self.domains_, strict=True)
        return {key: labelled(domain, self.columns_[label]) for key, domain, label in parts}


class SparseFactorRegressor(RegressorMixin, SparseFactorDecoder):  # type: ignore[misc]
    """Predict a number from voxels through sparse latent factors, across domains.

    Each row is ``x = offset + loadings @ factors + noise``, and the target is linear in the
    factors. ``X`` is one table, whose domains share their voxels and loadings, or a mapping from
    subject to a table with its own voxels. Rows whose target is NaN help to fit the factors.

    Parameters
    ----------
    max_factors : int
        The most free factors of any set of tied domains. Those the data do not support are dropped.
    effects : str, optional
        The domain types, such as ``"study/subject"``. For a mapping they name the parts of its
        keys. By default ``"subject"``, or ``"study/subject"`` for keys that are pairs.
    max_iter : int
        The most steps of coordinate ascent.
    tol : float
        The ascent stops when a step gains less than this many nats per value of ``X``. Small
        data, and fits with many factors, stop somewhat sooner.
    n_jobs : int, optional
        Threads; every core by default.

    Attributes
    ----------
    n_factors_ : int
        The factors that are on in some domain.
    sharing_ : DataFrame
        A row per factor: ``scope`` (``"common"``, a domain type such as ``"study"`` or
        ``"subject"``, ``"partial"``, or ``"unidentified"`` if nothing ties the domains), ``owner``,
        ``n_domains``, ``variance_share`` and ``domains``.
    variance_explained_ : DataFrame, (domain, factor)
        Each factor's share of the average voxel's variance; 0 where it is off.
    loadings_, loadings_sd_, inclusion_ : DataArray, (factor, feature), or a dict of them by key
        Posterior means and SDs in the input's units, and each loading's probability of the slab.
    weights_, patterns_ : DataArray, (feature,), or a dict of them by key
        The decoder for a new domain, with ``intercept_``, and the activation that it detects. Their
        posterior SDs are ``weights_sd_`` and ``patterns_sd_``. A classifier has a row per class.
    n_unlabelled_ : int
        The training rows whose target was missing.
    objective_ : ndarray
        The evidence lower bound after each step.
    n_iter_ : int
    fit_seconds_ : float

    Examples
    --------
    >>> import numpy as np
    >>> from bayes_fmri.models import SparseFactorRegressor
    >>> rng = np.random.default_rng(0)
    >>> factor = rng.normal(size=100)
    >>> X = np.outer(factor, [2] * 5 + [0] * 15) + rng.normal(size=(100, 20))
    >>> model = SparseFactorRegressor().fit(X, factor + rng.normal(size=100))
    >>> model.n_factors_, int((model.inclusion_ > 0.9).sum())
    (1, 5)
    >>> model.predict_interval(X[:3]).shape
    (3, 2)
    """

    def predict(self, X: Any, domains: Any = None, *, posterior: Any = None) -> Any:
        """Predict the target.

        Parameters
        ----------
        X : array-like, (n_rows, n_features), or a mapping of those
        domains : array-like or DataFrame, optional
            As in ``fit``. With common voxels they may be new.
        posterior : DataTree or InferenceData, optional
            From ``sample``; predictions then average over its draws.

        Returns
        -------
        ndarray, (n_rows,), or a mapping of those
        """
        return self._predict(X, domains, posterior, lambda *found: self._moments(*found)[:, 0])

    def predict_interval(
        self, X: Any, domains: Any = None, *, prob: float = 0.9, posterior: Any = None
    ) -> Any:
        """Return central predictive intervals with probability ``prob``.

        The other parameters are those of ``predict``.

        Returns
        -------
        ndarray, (n_rows, 2), or a mapping of those
            Lower and upper ends.
        """
        if not 0 < prob < 1:
            raise ValueError(f"prob={prob} must be between 0 and 1.")

        def interval(evidence: Array, domain: Array, confidence: DomainConfidence) -> Array:
            mean, sd = np.hsplit(self._moments(evidence, domain, confidence), 2)
            reach = stdtrit(np.maximum(confidence.n_rows, 3), 0.5 + prob / 2)[domain, None]
            return np.asarray(mean + sd * reach * [-1, 1])

        return self._predict(X, domains, posterior, interval)

    def score(self, X: Any, y: Any, sample_weight: Any = None, domains: Any = None) -> float:
        """Return R^2 over the rows that have a target."""
        from sklearn.metrics import r2_score

        return self._score(r2_score, self.predict(X, domains), y, sample_weight)

    def _moments(self, evidence: Array, domain: Array, confidence: DomainConfidence) -> Array:
        """Return the predictive mean and SD, (n_rows, 2), from evidence per draw."""
        target = self.model_.target
        assert isinstance(target, Numbers)
        mean = confidence.level[domain] + confidence.gain[domain] * evidence[..., 0].mean(axis=0)
        within, across = evidence[..., 1].mean(axis=0), evidence[..., 0].var(axis=0)
        variance = confidence.inflation[domain] * (within + across)
        return np.column_stack([target.centre + target.sd * mean, target.sd * np.sqrt(variance)])

    def _learn_target(self, values: Array, domain: Array, classes: Any) -> Numbers:
        return Numbers.learn(values, domain)


class SparseFactorClassifier(ClassifierMixin, SparseFactorDecoder):  # type: ignore[misc]
    """Classify rows through sparse latent factors, across domains.

    The model, the inputs and the attributes are those of ``SparseFactorRegressor``, with C classes
    coded as C - 1 target factors. Rows whose label is None or NaN help to fit the factors.

    Parameters
    ----------
    max_factors, effects, max_iter, tol, n_jobs
        See ``SparseFactorRegressor``.
    priors : "uniform", array-like or mapping, optional
        Class probabilities for every domain; by default the training rows' shares, within the
        studies that ran each class.

    Attributes
    ----------
    classes_ : ndarray, (n_classes,)

    Examples
    --------
    Two subjects with their own voxels:

    >>> import numpy as np
    >>> from bayes_fmri.models import SparseFactorClassifier
    >>> rng, y = np.random.default_rng(0), np.tile(["face", "house"], 20)
    >>> effect = 2.0 * (y == "face")[:, None]
    >>> X = {"ann": effect + rng.normal(size=(40, 12)), "bo": effect + rng.normal(size=(40, 9))}
    >>> model = SparseFactorClassifier().fit(X, {"ann": y, "bo": y})
    >>> model.predict({"bo": X["bo"][:2]})["bo"].tolist()
    ['face', 'house']
    """

    def __init__(
        self,
        max_factors: int = 40,
        *,
        effects: str | None = None,
        priors: Any = None,
        max_iter: int = 500,
        tol: float = 2e-5,
        n_jobs: int | None = None,
    ) -> None:
        super().__init__(max_factors, effects=effects, max_iter=max_iter, tol=tol, n_jobs=n_jobs)
        self.priors = priors

    @property
    def classes_(self) -> Array:
        return self._classes().classes

    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, domains: Any = None, stimuli: Any = None
    ) -> Self:
        """Add domains or rows, as in ``SparseFactorRegressor.partial_fit``.

        ``classes`` lists every class, for a first call whose rows lack some.
        """
        if not hasattr(self, "model_"):
            return self._fit(X, y, domains, stimuli, classes)
        if classes is not None and set(classes) != set(self.classes_):
            raise ValueError(f"classes={classes!r} differs from the model's {self.classes_!r}.")
        return super().partial_fit(X, y, domains=domains, stimuli=stimuli)

    def predict_log_proba(self, X: Any, domains: Any = None, *, posterior: Any = None) -> Any:
        """Return the logarithm of ``predict_proba``."""
        found = self._predict(X, domains, posterior, self._log_probabilities)
        if not self.studies_ or self.studies_.possible(self.classes_).all():
            return found
        examples = self._read(X, None, domains, None)[0]
        pairs = zip(
            self._possible(examples), found.values() if examples.keys else [found], strict=True
        )
        return examples.like_input([log_softmax(np.where(*pair, -np.inf), 1) for pair in pairs])

    def predict_proba(self, X: Any, domains: Any = None, *, posterior: Any = None) -> Any:
        """Return class probabilities, (n_rows, n_classes), or a mapping of those.

        The parameters are those of ``SparseFactorRegressor.predict``.
        """
        return _each(np.exp, self.predict_log_proba(X, domains, posterior=posterior))

    def predict(self, X: Any, domains: Any = None, *, posterior: Any = None) -> Any:
        """Return the most probable classes, (n_rows,), or a mapping of those."""
        scores = self.predict_log_proba(X, domains, posterior=posterior)
        return _each(lambda own: self.classes_[own.argmax(axis=1)], scores)

    def score(self, X: Any, y: Any, sample_weight: Any = None, domains: Any = None) -> float:
        """Return the accuracy over the rows that have a label."""
        from sklearn.metrics import accuracy_score

        return self._score(accuracy_score, self.predict(X, domains), y, sample_weight)

    def _note(self, examples: Tables, positions: Array) -> None:
        super()._note(examples, positions)
        is_first = not hasattr(self, "n_iter_")
        if not (is_first or self.studies_):
            return
        y = joined([np.full(len(t.rows), None) if t.y is None else t.y for t in examples.tables])
        design, target = _joint_design(examples), self._classes()
        self.studies_ = Studies.read(design, y, self.studies_)
        if is_first and self.studies_ and self.priors is None:
            members = np.eye(len(target.classes))[target.kinds(target.encode(y))]
            counts = self.studies_.class_counts(
                design, target.classes, members * pd.notna(y)[:, None]
            )
            if counts.all():
                self.model_.target = replace(target, prior=counts / counts.sum())

    def _shares(self) -> Array:
        return self._classes().prior if self.priors is None else self._classes().shares

    def _possible(self, examples: Tables) -> list[Array]:
        design, studies = _joint_design(examples), self.studies_
        possible = np.ones((design.n_rows, len(self.classes_)), bool)
        if studies:
            possible = studies.possible(self.classes_)[studies.find(design, design.n_rows)]
        return np.split(possible, np.cumsum([len(table.rows) for table in examples.tables])[:-1])

    def _log_probabilities(
        self, evidence: Array, domain: Array, confidence: DomainConfidence
    ) -> Array:
        prior, doubt = self._classes().prior, 1 - 1 / confidence.inflation[domain, None]
        with np.errstate(divide="ignore"):
            scores = log_softmax(evidence * confidence.gain[domain, None] + np.log(prior), axis=-1)
            scores = np.logaddexp.reduce(scores, axis=0) - np.log(len(scores))
            return np.asarray(np.logaddexp(scores + np.log1p(-doubt), np.log(doubt * prior)))

    def _classes(self) -> Classes:
        assert isinstance(self.model_.target, Classes)
        return self.model_.target

    def _learn_target(self, values: Array, domain: Array, classes: Any) -> Classes:
        return Classes.learn(values, classes, self.priors)


def _design(table: Table) -> StudyDesign:
    return table.design or StudyDesign({}, len(table.rows))


def _joint_design(examples: Tables) -> StudyDesign:
    """The labels of all rows, which for a mapping are its keys."""
    if examples.keys is None:
        return _design(examples.tables[0])
    keys = pd.DataFrame(examples.labels, columns=list(examples.effects.columns))
    rows = np.concatenate([table.domain for table in examples.tables])
    labels = {str(name): column.to_numpy()[rows] for name, column in keys.items()}
    return StudyDesign(labels, len(rows), examples.effects)


def _each(function: Any, result: Any) -> Any:
    if isinstance(result, Mapping):
        return {key: function(value) for key, value in result.items()}
    return function(result)
