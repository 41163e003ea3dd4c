"""The low-rank and shared-product shortcuts against dense computations."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from bayes_fmri.models import HierarchicalLDA
from bayes_fmri.models.lda import relevance, residuals, tuning
from bayes_fmri.models.lda.covariance import NoiseRoot
from bayes_fmri.models.lda.refits import refit_features
from tests.lda.naive import dense_covariance, dense_means, simulate


@pytest.mark.parametrize("shape", [(70, 200), (200, 12), (3, 5)])
@pytest.mark.parametrize("shrinkage", [0.02, 0.7, 1.0])
def test_the_covariance_is_the_dense_one(shape, shrinkage):
    rng = np.random.default_rng(0)
    rows, vectors = rng.normal(size=shape), rng.normal(size=(4, shape[1]))
    dense = (1 - shrinkage) * rows.T @ rows + shrinkage * np.eye(shape[1])
    covariance = NoiseRoot(rows.copy()).to_covariance(np.ones(shape[1]), shrinkage, len(rows))
    assert_allclose(covariance.solve(vectors), np.linalg.solve(dense, vectors.T).T, atol=1e-8)
    deviations = np.sqrt(np.diag(dense))
    expected = (dense / np.outer(deviations, deviations))[np.ix_([2, 0], [2, 0])]
    assert_allclose(covariance.correlation(np.array([2, 0])), expected, atol=1e-10)


def test_collinear_features_in_single_precision():
    rows = np.random.default_rng(0).normal(size=(400, 20)).astype(np.float32) / 20
    rows = np.hstack([rows, rows @ rows[:20]])
    found = NoiseRoot(rows).to_covariance(np.ones(40), 0.1, 400).solve(np.eye(40))
    assert_allclose(found, np.linalg.inv(0.9 * rows.T @ rows + 0.1 * np.eye(40)), atol=1e-3)


def test_no_example_is_kept():
    rows = np.random.default_rng(0).normal(size=(70, 500))
    loadings = NoiseRoot(rows.copy()).to_covariance(np.ones(500), 0.5, 70).loadings
    assert np.abs(np.corrcoef(rows, loadings)[:70, 70:]).max() < 0.8


@pytest.mark.parametrize("n_features", [8, 300])
@pytest.mark.parametrize("n_missing", [0, 2, 150])
def test_probabilities_are_those_of_dense_gaussians(n_features, n_missing):
    study = simulate(6, (4, 5, 6), n_features, effect=4)
    model = HierarchicalLDA().fit(study.X, study.y, study.subject)
    decoder, prior = model.decoder_, model.means_fit_.system.prior
    ratios = np.exp(prior.location + np.minimum(prior.spread**2 / 2, 1))
    mu, theta = dense_means(study.X, study.y, study.subject, ratios)
    scale, own_weight = decoder.covariance.scale, decoder.calibration.own_weight

    X = np.random.default_rng(1).normal(size=(5, n_features)) + theta[2, 0]
    seen = np.arange(n_features) >= min(n_missing, n_features - 2)
    full = dense_covariance(decoder.covariance)
    centred = (X - theta[2].mean(axis=0)) * scale
    population, own = ((means - means.mean(axis=0)) * scale for means in (mu, theta[2]))
    blend = (1 - own_weight) * population + own_weight * own

    def squared(vectors, features):
        inverse = np.linalg.inv(full[np.ix_(features, features)])
        return np.einsum("...f,...f", vectors[..., features] @ inverse, vectors[..., features])

    every = np.ones(n_features, bool)
    constant = squared(blend, every) - (1 - own_weight) * squared(population, every)
    constant -= own_weight * squared(own, every)
    means = model._source().fit()
    scores = (constant - squared(centred[:, None] - blend, seen)) / 2
    shared = (1 - own_weight + decoder.calibration.bias_weight) * means.population_variance
    scores += decoder.distance / 2 * (shared + own_weight * means.cell_variance[2])
    lengths = squared(population, every) / 2
    noisy = min(decoder.distance / 2 * means.population_variance.mean() / lengths.mean(), 1)
    scores += decoder.calibration.length_weight * noisy**2 * lengths
    sizes = (centred[:, seen] ** 2).mean(axis=1) * n_features
    scores *= decoder.calibration.sharpness(np.zeros((5, 1)), sizes)[:, None]
    found = model.predict_proba(np.where(seen, X, np.nan), [2] * 5)
    assert_allclose(found, softmax(scores + np.log(model.class_prior_), axis=1), atol=1e-3)


def test_patterns_are_the_covariance_times_the_weights():
    study = simulate(per_class=(6, 6, 6), n_features=300)
    model = HierarchicalLDA().fit(study.X, study.y, study.subject)
    covariance = model.decoder_.covariance
    dense = dense_covariance(covariance) / np.outer(covariance.scale, covariance.scale)
    ratio = model.weights_.values @ dense / model.patterns_.values
    assert ratio[0, 0] > 0
    assert_allclose(ratio, ratio[0, 0], rtol=1e-6)
    assert model.weights_.dims == model.domain_weights(3).dims == ("condition", "feature")
    with pytest.raises(ValueError, match="not a fitted domain"):
        model.domain_weights("3")


def test_weights_are_the_slopes_of_the_log_odds():
    study = simulate()
    model = HierarchicalLDA().fit(study.X, study.y, study.subject)
    light = replace(model.decoder_.calibration, tail=0.0)
    model.decoder_ = replace(model.decoder_, calibration=light)
    for domain, weights in ((3, model.domain_weights(3)), (99, model.weights_)):
        odds = np.diff(model.predict_log_proba(study.X[:9], [domain] * 9)).ravel()
        assert_allclose(
            np.diff(odds), np.diff(study.X[:9] @ np.diff(weights, axis=0)[0]), atol=1e-8
        )


def test_shared_products_tune_as_refitting_every_feature_does(monkeypatch):
    study = simulate(6, (8, 12), relevance.MANY + 500, effect=12, deviation=0.05)
    age = np.random.default_rng(0).normal(size=len(study.y))
    data = study.X + age[:, None], study.y, {"subject": study.subject, "age": age}
    shared = HierarchicalLDA(covariates="age").fit(*data)
    monkeypatch.setattr(tuning, "refit_products", refit_features)
    direct = HierarchicalLDA(covariates="age").fit(*data)
    assert shared.shrinkage_ == direct.shrinkage_
    for name, value in vars(direct.decoder_.calibration).items():
        assert_allclose(getattr(shared.decoder_.calibration, name), value, rtol=0.02, atol=0.02)


def test_people_of_one_example_count_as_noise():
    study = simulate(4, (15, 25), 50, effect=3)
    labels = {"site": study.subject, "subject": np.arange(160)}
    nested, sites = (HierarchicalLDA(e).fit(*study[:2], labels) for e in ("site/subject", "site"))
    assert nested.tau_["effect"].values.tolist() == ["site", "site:condition"]
    assert_allclose(nested.patterns_, sites.patterns_, atol=1e-8)
    found, expected = (model.predict_proba(study.X, labels) for model in (nested, sites))
    assert np.abs(found - expected).mean() < 0.03
    assert len(nested.partial_fit(study.X[::-1], study.y[::-1], domains=labels).tau_) == 4


def test_pooled_residuals_keep_most_of_the_gain_from_correlations(monkeypatch):
    study = simulate(20, (25, 25), 200, effect=3)
    train, test = study.rows(slice(600)), study.rows(slice(600, None))
    diagonal, exact = (HierarchicalLDA(shrinkage=s).fit(*train) for s in (1, "auto"))
    for module in (residuals, tuning):
        monkeypatch.setattr(module, "MOST_RANK", 100)
    pooled = HierarchicalLDA().fit(*train)
    assert len(pooled.decoder_.covariance.loadings) == 100
    low, high, found = (m.score(*test[:2], domains=test[2]) for m in (diagonal, exact, pooled))
    assert found - low > 0.6 * (high - low) > 0.05
