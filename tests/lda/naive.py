"""Simulated studies with correlated noise, and dense twins of the decoder's algebra."""

from typing import NamedTuple

import numpy as np


class Study(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    subject: np.ndarray
    theta: np.ndarray
    covariance: np.ndarray | None

    def rows(self, chosen):
        return self.X[chosen], self.y[chosen], self.subject[chosen]


def simulate(
    n_subjects=10,
    per_class=(10, 10),
    n_features=30,
    effect=2.0,
    offset=0.5,
    deviation=0.2,
    rank=3,
    seed=0,
):
    """Trials in random order; two class means are about ``effect`` noise SDs apart."""
    rng = np.random.default_rng(seed)
    loadings, n_classes = rng.normal(size=(rank, n_features)), len(per_class)

    def noise(*shape):
        return rng.normal(size=(*shape, n_features)) + rng.normal(size=(*shape, rank)) @ loadings

    mu = rng.normal(size=(n_classes, n_features)) * effect / np.sqrt(2 * n_features)
    theta = mu + offset * noise(n_subjects, 1) + deviation * noise(n_subjects, n_classes)
    y = np.tile(np.repeat(np.arange(n_classes), per_class), n_subjects)
    subject = np.repeat(np.arange(n_subjects), sum(per_class))
    order = rng.permutation(len(y))
    y, subject = y[order], subject[order]
    covariance = np.eye(n_features) + loadings.T @ loadings if n_features <= 1000 else None
    return Study(theta[subject, y] + noise(len(y)), y, subject, theta, covariance)


def oracle_accuracy(study, rows):
    """The accuracy of the rule that knows the true means and covariance."""
    X, y, subject = study.rows(rows)
    gaps = X[:, None] - study.theta[subject]
    distances = np.einsum("nkf,nkf->nk", gaps @ np.linalg.inv(study.covariance), gaps)
    return np.mean(distances.argmin(axis=1) == y)


def dense_covariance(covariance):
    """The matrix that a ``Covariance`` stands for."""
    scatter = covariance.loadings.T @ covariance.loadings
    return (1 - covariance.shrinkage) * scatter + covariance.shrinkage * np.eye(len(scatter))


def dense_means(X, y, subject, ratios):
    """Population and subject means by generalised least squares over all examples."""
    n_subjects, classes = subject.max() + 1, np.eye(y.max() + 1)[y]
    offsets = np.eye(n_subjects)[subject]
    deviations = np.einsum("ns,nk->nsk", offsets, classes).reshape(len(y), -1)
    precision = np.linalg.inv(
        np.eye(len(y)) + ratios[0] * offsets @ offsets.T + ratios[1] * deviations @ deviations.T
    )
    mu = np.linalg.solve(classes.T @ precision @ classes, classes.T @ precision @ X)
    errors = precision @ (X - mu[y])
    own = (ratios[1] * deviations.T @ errors).reshape(n_subjects, len(mu), -1)
    return mu, mu + ratios[0] * (offsets.T @ errors)[:, None] + own
