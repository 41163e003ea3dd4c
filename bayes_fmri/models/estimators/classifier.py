"""The base of the hierarchical classifiers: scikit-learn's protocol, and reading the classes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import special
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted, column_or_1d

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.groupings import Target
from bayes_fmri.data.labels import check_row_order, encode
from bayes_fmri.models.estimators import sampling
from bayes_fmri.models.estimators.fitting import fitting, unfitted
from bayes_fmri.models.estimators.parts import PartsClassifier, studies_in
from bayes_fmri.models.hierarchy.batch import Batch
from bayes_fmri.models.hierarchy.statistics import CellStatistics


class HierarchicalClassifier(ClassifierMixin, PartsClassifier):  # type: ignore[misc]
    """Subclasses supply ``_learn_decoder`` and ``_log_likelihood``."""

    def fit(self, X: Any, y: Any, domains: Any = None) -> Self:
        """Fit by the fast path.

        Parameters
        ----------
        X : array-like of shape (n_examples, n_features)
            NaN marks a missing value. A DataFrame's index may carry the domains.
        y : array-like of shape (n_examples,)
        domains : array-like of shape (n_examples,) or DataFrame, optional
            Each example's subject, or a table with the columns that ``effects`` and
            ``covariates`` name.
        """
        with fitting(self, afresh=True):
            batch = self._read_labelled(X, y, domains, reset=True)
            if len(batch.conditions) < 2:
                raise ValueError(f"y has only one class, {batch.conditions.tolist()[0]!r}.")
            self._learn(batch, None)
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, domains: Any = None) -> Self:
        """Add examples, of known or new domains, studies and classes, without the earlier ones.

        A batch that the model already holds is skipped with a warning. ``classes`` may list
        classes that have no examples yet; they get probability zero until they do.
        """
        is_first = not self.__sklearn_is_fitted__()
        with fitting(self, afresh=is_first):
            self._learn(self._read_labelled(X, y, domains, reset=is_first), classes)
        return self

    def summarize(self, X: Any, y: Any, domains: Any = None) -> CellStatistics:
        """Reduce examples to statistics for ``CellStatistics.merge`` and ``fit_statistics``."""
        model = unfitted(self)
        return model._summarize(model._read_labelled(X, y, domains, reset=True))

    def fit_statistics(
        self, statistics: CellStatistics, calibration: Iterable[tuple[Any, ...]]
    ) -> Self:
        """Fit from merged statistics, for data that do not fit in memory together.

        Parameters
        ----------
        statistics : CellStatistics
        calibration : iterable of (X, y) or (X, y, domains)
            Some of the summarised examples, a few domains' worth, read one batch at a time.
            Probabilities are calibrated by leaving them out.
        """
        with fitting(self, afresh=True):
            self._describe(statistics)
            self._start(statistics, self._read_summarized(calibration), None)
            self._set_studies(studies_in(statistics))
        return self

    def predict_log_proba(self, X: Any, domains: Any = None, posterior: Any = None) -> Any:
        """The logarithm of ``predict_proba``."""
        return self._predict(X, domains, posterior, partial(special.log_softmax, axis=1))

    def predict_proba(self, X: Any, domains: Any = None, posterior: Any = None) -> Any:
        """Class probabilities of shape (n_examples, n_classes), for known or new domains.

        With ``posterior``, a result of ``sample``, the sampled features use their draws in place
        of the fast path's estimates.
        """
        return self._predict(X, domains, posterior, partial(special.softmax, axis=1))

    def predict(self, X: Any, domains: Any = None, posterior: Any = None) -> Any:
        """The most probable class of each example."""
        return self._predict(X, domains, posterior, lambda found: self.classes_[found.argmax(1)])

    def score(self, X: Any, y: Any, sample_weight: Any = None, domains: Any = None) -> float:
        """Accuracy."""
        from sklearn.metrics import accuracy_score  # Slower to import than a fit is to run.

        return float(accuracy_score(y, self.predict(X, domains), sample_weight=sample_weight))

    def to_pymc(self, X: Any = None, y: Any = None, domains: Any = None, **options: Any) -> Any:
        """State the fitted model in PyMC.

        Parameters
        ----------
        X, y, domains : optional
            The examples, as for ``fit``. With them the model is the explicit one.
        features : names, column numbers or a mask, optional
        marginalize : bool, optional
            False keeps every mean; without examples that is the prior. By default the means are
            integrated out, unless examples or a change to the model are given.
        priors : mapping, optional
            Such as ``{"tau": pm.HalfNormal.dist(0.5)}``, in the data's units.
        likelihood : {"normal", "student_t", "bounded"} or callable
        mean_hook : callable, optional
            Called inside the explicit model with the trials' mean, a tensor of shape
            (trial, feature); returns the mean to use. It may create variables.

        Returns
        -------
        pymc.Model
        """
        return sampling.to_pymc(self, self._read_optional(X, y, domains), **options)

    def sample(self, X: Any = None, y: Any = None, domains: Any = None, **options: Any) -> Any:
        """Draw from the posterior.

        Parameters
        ----------
        X, y, domains : optional
            The examples, as for ``fit``, to get the pointwise log likelihood and predictive draws.
        **options
            ``sampler`` (``"exact"``, ``"gibbs"``, ``"nutpie"``, ``"numpyro"`` or ``"pymc"``; by
            default one that suits),
            ``features`` (names, column numbers or a mask), ``draws=1000``, ``tune=1000``,
            ``chains=4``, ``random_state``, ``progress=True``, ``log_likelihood`` (on when
            examples are given), ``posterior_predictive=False``, ``prior_predictive=False``,
            ``log_prior=False``, and options for NUTS such as ``target_accept``. ``log_likelihood``
            may name a domain type, to score whole people. With ``priors``, ``likelihood`` or
            ``mean_hook``, as for ``to_pymc``, it needs the examples.

        Returns
        -------
        xarray.DataTree, or arviz.InferenceData with PyMC 5
            Variables and coords are those of the fitted attributes.
        """
        return sampling.sample(self, self._read_optional(X, y, domains), **options)

    def _predict(self, X: Any, domains: Any, posterior: Any, finish: Callable[[Array], Any]) -> Any:
        return finish(self._scores(self._read_unlabelled(X, domains), posterior))

    def _read_labelled(self, X: Any, y: Any, domains: Any, *, reset: bool) -> Batch:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        values = self._read_values(X, reset=reset)
        conditions, codes = read_classes(X, y, len(values))
        batch = self._read_labels(values, X, domains, reset=reset, target=Target(codes, False))
        return replace(batch, conditions=conditions, condition_codes=codes)

    def _read_optional(self, X: Any, y: Any, domains: Any) -> Batch | None:
        check_is_fitted(self)
        return None if X is None else self._read_labelled(X, y, domains, reset=False)

    def _read_summarized(self, calibration: Iterable[tuple[Any, ...]]) -> Iterator[Batch]:
        """Read each batch in its turn, and put it on the grid."""
        fullest, batch = self.statistics_.counts.sum(axis=(0, 1)).argmax(), None
        counts = self.statistics_.flat()[0][:, fullest]
        for X, y, domains in ((*given, None)[:3] for given in calibration):
            batch = self._place(self._read_labelled(X, y, domains, reset=False))
            present = ~np.isnan(batch.values[:, fullest])
            if (np.bincount(batch.cells, present, len(counts)) > counts).any():
                raise ValueError("The calibration examples must be among the summarised ones.")
            yield batch
        if batch is None:
            raise ValueError("calibration is empty. Pass the examples of a few training domains.")


def read_classes(X: Any, y: Any, n_examples: int) -> tuple[Array, Array]:
    """The sorted classes, and each example's position among them."""
    check_row_order(X, y, "y")
    if isinstance(y, list | tuple) and any(label != label for label in y if np.isscalar(label)):
        y = np.array(y, object)  # NumPy would turn NaN among strings into "nan".
    labels = np.asarray(y)
    if labels.ndim != 1:
        labels = column_or_1d(labels, warn=True)
    if len(labels) != n_examples:
        raise ValueError(
            f"y has {len(labels)} labels for {n_examples} examples: the lengths differ."
        )
    classes, codes = encode(labels, "class labels in y")
    if classes.dtype == object and not isinstance(classes[0], str):
        classes = np.array(classes.tolist())
    if classes.dtype.kind == "f" and np.isinf(classes).any():
        raise ValueError("Input y contains infinity.")
    if classes.dtype.kind not in "USOiub" and (classes.dtype.kind != "f" or (classes % 1).any()):
        raise ValueError("Unknown label type: y is continuous, and a classifier needs classes.")
    return classes, codes
