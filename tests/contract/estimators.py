"""The estimators under contract, and the small study they are all tried on."""

from functools import cache

import numpy as np
from sklearn.base import is_classifier

from bayes_fmri import models
from bayes_fmri.data import simulate_study

SETTINGS = {
    "gnb": ("HierarchicalGNB", {}),
    "gnb-peb": ("HierarchicalGNB", {"method": "peb"}),
    "lda": ("HierarchicalLDA", {}),
    "mixture": ("DomainMixture", {}),
    "factor-classifier": ("SparseFactorClassifier", {}),
    "factor-regressor": ("SparseFactorRegressor", {}),
}


def make(name):
    kind, settings = SETTINGS[name]
    estimator = getattr(models, kind)(**settings)
    return estimator.set_params(random_state=0) if hasattr(estimator, "random_state") else estimator


@cache
def study():
    return simulate_study(5, n_runs=3, n_trials=5, voxel_size=32, effect=2.2, random_state=1)


def split(estimator):
    """Two runs to train on and one to test on, with classes as numbers for a regressor."""
    X, y = study().X.astype(float), study().y
    y = y if is_classifier(estimator) else (y == "house").astype(float)
    test = X.index.get_level_values("run") == 3
    return X[~test], y[~test], X[test], y[test]


def outputs(estimator, X, **domains):
    """Finite probabilities that sum to one, or finite predictions."""
    if not is_classifier(estimator):
        found = estimator.predict(X, **domains)
    else:
        found = estimator.predict_proba(X, **domains)
        np.testing.assert_allclose(found.sum(axis=1), 1, rtol=1e-5)
    assert np.isfinite(found).all()
    return found


def accuracy(estimator, X, y):
    found = outputs(estimator, X)
    predicted = estimator.classes_[found.argmax(axis=1)] if found.ndim == 2 else found > 0.5
    return np.mean(predicted == y)
