"""Reference values: coagulation times (Box, Hunter and Hunter) and eight schools (Rubin 1981)."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn.naive_bayes import GaussianNB

from bayes_fmri.models import HierarchicalGNB, HierarchicalNormal
from tests.hierarchy.naive import make_rows, simulate

TIMES = [62, 60, 63, 59, 63, 67, 71, 64, 65, 66, 68, 66, 71, 67, 68, 68]
TIMES += [56, 62, 60, 61, 63, 64, 63, 59]
DIET = np.repeat(list("ABCD"), [4, 6, 6, 8])
SCHOOLS = {
    "y": [28, 8, -3, 7, -1, 1, 18, 12],
    "domains": list("ABCDEFGH"),
    "sigma": [15, 10, 16, 11, 9, 11, 10, 18],
}
DRAWS = ("chain", "draw")


@pytest.mark.parametrize(
    ("method", "variance", "theta", "noise"),
    [
        ("peb", "known", [61.2741, 65.8743, 67.7487, 61.1436], 5.0952),
        ("peb", "unknown", [61.2364, 65.8921, 67.7842, 61.1231], 4.3344),
        ("direct", "known", [61.1022, 65.9542, 67.9084, 61.0520], 5.0952),
        ("direct", "unknown", [61.0862, 65.9614, 67.9228, 61.0437], 4.3111),
    ],
)
def test_coagulation_estimates(method, variance, theta, noise):
    model = HierarchicalNormal(method, variance=variance).fit(TIMES, DIET)
    assert_allclose(model.theta_, theta, atol=5e-5)
    assert_allclose(model.sigma_**2, noise, atol=5e-5)
    assert not model.collapsed_


def test_coagulation_posterior():
    model = HierarchicalNormal(prior="flat").fit(TIMES, DIET)
    draws = model.sample(draws=25_000, random_state=0).posterior
    assert_allclose(draws["theta"].mean(DRAWS), [61.244, 65.887, 67.772, 61.134], atol=0.016)
    assert_allclose(draws["sigma"].mean(), 2.465, atol=0.006)
    assert_allclose(draws["tau"].median(), 5.05, atol=0.06)
    assert np.isinf(model.contrast()["sd"])  # Four domains are too few for mu to have an SD.


def test_eight_schools():
    model = HierarchicalNormal(prior="flat").fit(**SCHOOLS)
    assert_allclose(model.theta_, 7.686, atol=5e-4)
    draws = model.sample(draws=25_000, random_state=0).posterior
    means = [11.400, 7.895, 6.131, 7.645, 5.126, 6.139, 10.667, 8.457]
    sds = [8.341, 6.275, 7.765, 6.546, 6.357, 6.710, 6.786, 7.888]
    assert_allclose(draws["theta"].mean(DRAWS), means, atol=0.1)
    assert_allclose(draws["theta"].std(DRAWS), sds, atol=0.1)
    assert_allclose(draws["tau"].mean(), 6.575, atol=0.07)


def test_direct_collapses_on_eight_schools():
    model = HierarchicalNormal("direct").fit(**SCHOOLS)
    assert_allclose(model.theta_, 7.686, atol=5e-4)
    assert model.collapsed_


@pytest.mark.parametrize(("method", "power"), [("peb", 0), ("direct", 1)])
def test_each_estimator_is_sampled_under_its_own_prior(method, power):
    y, se = np.array(SCHOOLS["y"]), np.array(SCHOOLS["sigma"])
    tau = np.linspace(0, 3000, 600_001)[1:, None]
    weights = 1 / (se**2 + tau**2)
    mu = (weights * y).sum(axis=1) / weights.sum(axis=1)
    density = np.exp(0.5 * (np.log(weights) - weights * (y - mu[:, None]) ** 2).sum(axis=1))
    density *= tau[:, 0] ** power / np.sqrt(weights.sum(axis=1))
    density /= density.sum()
    summary = HierarchicalNormal(method).fit(**SCHOOLS).contrast()
    assert_allclose(summary["mean"], density @ mu, rtol=1e-4)
    variance = density @ (1 / weights.sum(axis=1) + (mu - density @ mu) ** 2)
    assert_allclose(summary["sd"], np.sqrt(variance), rtol=3e-3)
    above = density @ special.ndtr(mu * np.sqrt(weights.sum(axis=1)))
    assert_allclose(summary["probability"], above, rtol=1e-4)


def test_baselines_equal_scikit_learn():
    X, y, table = make_rows(0, n_features=5)
    X, y, subject = np.tile(X, (2, 1)), np.tile(y, 2), np.tile(table["subject"], 2)
    X += np.random.default_rng(1).normal(size=X.shape)
    pooled = HierarchicalGNB("pooled").fit(X, y, subject).predict_proba(X, subject)
    assert_allclose(pooled, GaussianNB(var_smoothing=0).fit(X, y).predict_proba(X), atol=1e-10)
    individual = HierarchicalGNB("individual").fit(X, y, subject)
    for label in np.unique(subject):
        own = subject == label
        peer = GaussianNB(var_smoothing=0).fit(X[own], y[own])
        ours = individual.predict_proba(X[own], subject[own])
        assert_allclose(ours[:, peer.classes_], peer.predict_proba(X[own]), atol=1e-10)
    with pytest.raises(ValueError, match="new domain 99"):
        individual.predict(X[:1], [99])


@pytest.mark.parametrize("method", ["peb", "direct"])
def test_classifier_plugs_in_each_class_fitted_alone(method):
    X, y, subject = simulate(0, tau=1.5, n_features=4)
    kept = (subject != 3) | (y == 0)
    X, y, subject = X[kept], y[kept], subject[kept]
    model = HierarchicalGNB(method, variance="unknown", priors="uniform").fit(X, y, subject)
    alone = HierarchicalNormal(method, variance="unknown").fit(X[y == 1], subject[y == 1])
    assert_allclose(model.theta_.sel(condition=1, domain=alone.theta_.domain), alone.theta_)
    assert_allclose(model.theta_.sel(condition=1, domain=3), alone.mu_)
    scores = stats.norm.logpdf(X[:, None], model.theta_.values[subject], model.sigma_).sum(axis=2)
    assert_allclose(model.predict_proba(X, subject), special.softmax(scores, axis=1), atol=1e-10)


def test_too_few_domains_pull_nothing_and_single_examples_are_undefined():
    for method, size in (("peb", 4), ("direct", 16)):
        model = HierarchicalNormal(method).fit(TIMES[:size], DIET[:size])
        assert_allclose(model.theta_, [61, 66, 68][: len(model.theta_)])
        with pytest.raises(ValueError, match="improper"):
            model.sample()
        with pytest.raises(ValueError, match="undefined"):
            HierarchicalNormal(method).fit(SCHOOLS["y"], SCHOOLS["domains"])
    with pytest.raises(ValueError, match=r"improper.*three"):
        HierarchicalNormal(prior="flat").fit(TIMES[:10], DIET[:10])
