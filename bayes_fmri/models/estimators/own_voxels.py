"""Classifying subjects who each have their own voxels, with a model for each."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from bayes_fmri.data.labels import check_spelling
from bayes_fmri.data.mappings import check_keys, is_mapping
from bayes_fmri.models.calibration.studies import comparable_counts
from bayes_fmri.models.estimators.classifier import HierarchicalClassifier
from bayes_fmri.models.estimators.fitting import fitting, unfitted


def blank_subject(model: Any) -> Any:
    """An unfitted copy for one subject, which leaves the class priors to ``model``."""
    return unfitted(model).set_params(effects=None, priors=None)


_NO_JOINT_POSTERIOR = "Each subject has its own posterior: use model.subjects_[key]."


class OwnVoxelsClassifier(HierarchicalClassifier):
    """A classifier that also takes mappings from subject to a table, and then returns mappings."""

    subjects_: dict[Any, Any] | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.dict = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return bool(self.subjects_) or super().__sklearn_is_fitted__()

    def __getattr__(self, name: str) -> Any:
        if self.subjects_ and name in ("statistics_", "means_fit_", "decoder_"):
            raise AttributeError("Each subject has its own voxels, so ask model.subjects_[key].")
        return super().__getattr__(name)

    def fit(self, X: Any, y: Any, domains: Any = None) -> Self:
        """Fit by the fast path.

        Parameters
        ----------
        X : array-like of shape (n_examples, n_features), or a mapping of those
            NaN marks a missing value. A DataFrame's index may carry the domains. A mapping has a
            table with its own voxels for each subject.
        y : array-like of shape (n_examples,), or a mapping of those
        domains : array-like of shape (n_examples,) or DataFrame, optional
            Each example's subject, or a table with the columns that ``effects`` and
            ``covariates`` name.
        """
        if not is_mapping(X):
            return super().fit(X, y, domains)
        with fitting(self, afresh=True):
            return self._add_subjects(X, y, None, domains)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, domains: Any = None) -> Self:
        """Add examples, of known or new domains, studies and classes, without the earlier ones.

        A batch that the model already holds is skipped with a warning. ``classes`` may list
        classes that have no examples yet; they get probability zero until they do.
        """
        if not self._is_mapping(X):
            return super().partial_fit(X, y, classes, domains)
        with fitting(self, afresh=False):
            return self._add_subjects(X, y, classes, domains)

    def adapt(self, X: Any, domains: Any = None) -> Self:
        """As ``HierarchicalGNB.adapt``."""
        if not self._is_mapping(X):
            return super().adapt(X, domains)
        found = self._each(X, domains, lambda own, key: own.adapt(X[key]))
        adapted = copy(self)
        adapted.subjects_ = (self.subjects_ or {}) | found
        return adapted

    def score(self, X: Any, y: Any, sample_weight: Any = None, domains: Any = None) -> float:
        """Accuracy."""
        if not self._is_mapping(X):
            return super().score(X, y, sample_weight, domains)
        check_keys(X, domains, y=y)
        found = self.predict(X, domains)
        hits = np.concatenate([found[key] == np.ravel(y[key]) for key in X])
        weights = sample_weight and np.concatenate([sample_weight[key] for key in X])
        return float(np.average(hits, weights=weights))

    def summary(self) -> Any:
        """What was fitted, and the typical size of each source of variation."""
        if not self.subjects_:
            return super().summary()
        shapes = {
            k: (m.statistics_.cell_counts.sum(), m.n_features_in_)
            for k, m in self.subjects_.items()
        }
        rows = {
            str(key): f"{n:.0f} examples, {width} features" for key, (n, width) in shapes.items()
        }
        return pd.Series(rows, name="fit")

    def _predict(self, X: Any, domains: Any, posterior: Any, finish: Callable[[Any], Any]) -> Any:
        if not self._is_mapping(X):
            return super()._predict(X, domains, posterior, finish)
        if posterior is not None:
            raise ValueError(_NO_JOINT_POSTERIOR)

        together = self._together()

        def predict(own: Any, key: Any) -> Any:
            found = together[key]._scores(own._read_unlabelled(X[key], None), None)
            scores = np.full((len(found), len(self.classes_)), -np.inf)
            columns = np.searchsorted(self.classes_, own.classes_)
            with np.errstate(divide="ignore"):
                scores[:, columns] = found + np.log(self.class_prior_[columns] / own.class_prior_)
            return finish(scores)

        return self._each(X, domains, predict)

    def _read_optional(self, X: Any, y: Any, domains: Any) -> Any:
        if self.subjects_:
            raise ValueError(_NO_JOINT_POSTERIOR)
        return super()._read_optional(X, y, domains)

    def _together(self) -> dict[Any, Any]:
        """Each subject's model, after what it borrows from the others."""
        raise NotImplementedError

    def _add_subjects(self, X: Mapping[Any, Any], y: Any, classes: Any, domains: Any) -> Self:
        check_keys(X, domains, y=y)
        if self.spatial is not None:
            raise ValueError("spatial= describes one set of voxels, and X has one for each key.")
        known = self.subjects_ or {}
        check_spelling(filter(np.isscalar, known), filter(np.isscalar, X), "subject")
        self.subjects_ = {key: blank_subject(self) for key in X} | known
        found = self._each(X, domains, lambda own, key: copy(own).partial_fit(X[key], y[key]))
        self.subjects_ = subjects = self.subjects_ | found
        shown = np.concatenate([own.classes_ for own in subjects.values()])
        if len({own.classes_.dtype.kind in "OUS" for own in subjects.values()}) > 1:
            raise ValueError("The class labels in y mix text and numbers. Use one or the other.")
        names = np.unique(shown)
        counts = np.zeros((len(subjects), len(names)))
        for row, own in zip(counts, subjects.values(), strict=True):
            row[names.searchsorted(own.classes_)] = own.statistics_.cell_counts.sum(axis=0)
        self.classes_ = getattr(self, "classes_", names)
        self._set_classes(names, comparable_counts(counts, counts > 0), classes)
        return self

    def _is_mapping(self, X: Any) -> bool:
        return is_mapping(X, bool(self.subjects_) if self.__sklearn_is_fitted__() else None)

    def _each(self, X: Any, domains: Any, call: Callable[[Any, Any], Any]) -> dict[Any, Any]:
        check_is_fitted(self)
        check_keys(X, domains)
        found, subjects = {}, self.subjects_ or {}
        for key in X:
            if key not in subjects:
                raise ValueError(
                    f"The model has not been fitted to subject {key!r}. Add it with partial_fit."
                )
            try:
                found[key] = call(subjects[key], key)
            except ValueError as error:
                raise ValueError(f"For subject {key!r}: {error}") from None
        return found
