"""Estimators that reveal what evaluation gave them."""

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin

from bayes_fmri._runtime.estimator import Estimator


class Spy(ClassifierMixin, Estimator):
    """Logs the training and test tables of every prediction."""

    log = []  # noqa: RUF012

    def __init__(self, effects=None):
        self.effects = effects

    def fit(self, X, y):
        self.classes_, self.seen_ = np.unique(y), X.assign(y=y)
        return self

    def predict(self, X):
        Spy.log.append((self.seen_, X, self.effects))
        return np.full(len(X), self.classes_[0])


class Nearest(ClassifierMixin, BaseEstimator):
    """One nearest neighbour with no validation: quick, and it exploits any leak."""

    def fit(self, X, y):
        self.classes_, self.X_, self.y_ = np.unique(y), X, y
        return self

    def predict(self, X):
        return self.y_[((X[:, None] - self.X_) ** 2).sum(axis=2).argmin(axis=1)]
