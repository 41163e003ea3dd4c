"""Simulation-based calibration: draw the truth from the prior, and rank it among 99 draws."""

import numpy as np
import pytest

from bayes_fmri import Graph
from bayes_fmri.models import DomainMixture, FixedPrior, HierarchicalGNB, HierarchicalNormal
from bayes_fmri.models.lda.posterior import CorrelatedPosterior
from benchmarks.spatial import Brain, trials
from tests.inference.densities import assert_calibrated
from tests.spatial import naive

SUBJECT, Y = np.repeat(np.arange(4), [1, 3, 4, 8]), np.arange(16) % 2
OPTIONS = {"draws": 99, "chains": 1, "random_state": 1}


def simulate(noise_df, spread, root):
    """A fit and the truth. Each feature is a replicate, and ``root`` correlates them."""
    rng, size = np.random.default_rng(0), len(root)

    def normal(*shape):
        return rng.normal(size=(*shape, size)) @ root.T

    sigma = np.sqrt(noise_df / rng.chisquare(noise_df, size))
    tau = sigma * np.exp(rng.normal(np.log(0.5), spread, (2, size)) / 2)
    mu, offsets = 1.0 + 2.0 * sigma * normal(2), normal(4, 1)
    theta = mu + tau[0] * offsets + tau[1] * normal(4, 2)
    prior = FixedPrior(1.0, noise_df, 0.5, spread, mean=1.0, mean_ratio=4.0)
    model = HierarchicalGNB(prior=prior).fit(theta[SUBJECT, Y] + sigma * normal(16), Y, SUBJECT)
    truths = {"sigma": sigma, "tau": tau, "mu": mu, "theta": theta}
    return model, truths | {"subject_standardized": offsets[:, 0]}


def test_the_hierarchy():
    model, truths = simulate(5.0, 1.5, np.eye(1000))
    draws = model.sample(**OPTIONS).posterior
    for name, truth in truths.items():
        assert_calibrated(draws[name].values[0], truth, name)


@pytest.mark.parametrize(("noise_df", "spread"), [(5.0, 1.5), (500.0, 0.1)])
def test_correlated_features(noise_df, spread):
    correlation = np.kron(np.eye(300), [[1, 0.8], [0.8, 1]])
    model, truths = simulate(noise_df, spread, np.linalg.cholesky(correlation))
    fit, axes = model.means_fit_, model._axes(np.arange(600))
    posterior = CorrelatedPosterior(fit.system, axes, fit.dims, 1, correlation)
    drawn = posterior.exact_draws(99, np.random.default_rng(1))
    for name, truth in truths.items():
        draws = drawn[name].reshape(99, *truth.shape)
        assert_calibrated(draws[..., 1::2], truth[..., 1::2], name)
        if spread < 1 and name in ("mu", "theta"):  # With like variances, the joint law is exact.
            assert_calibrated(np.diff(draws)[..., ::2], np.diff(truth)[..., ::2], name)


def test_the_mixture_with_its_partition_and_priors_learnt():
    rng, subject, y = np.random.default_rng(0), np.arange(56) // 8, np.arange(56) % 2
    draws, truths, chances, shared = [], [], [], []
    for _ in range(40):
        labels = rng.choice(7, 7, p=rng.dirichlet(np.full(7, 1 / 7)))
        tau = 0.4 * np.exp(rng.normal(0, 0.3, (4, 40)))
        tau[2:] *= 2.0 ** rng.integers(6, size=(2, 1))  # As the prior's separations rise.
        a, b, g, h = (own * rng.normal(size=(7, 1 + k % 2, 40)) for k, own in enumerate(tau))
        theta = a + b + (g + h)[labels]
        X = theta[subject, y] + rng.normal(size=(56, 40))
        model = DomainMixture(random_state=0).fit(X, y, subject)
        options = OPTIONS | {"features": range(8), "random_state": rng}
        drawn = model.sample(**options).posterior
        draws.append(np.hstack([drawn["theta"].values[0], drawn["mu"].values[0, :, None]]))
        mu = (g + h)[labels[:1]] * (labels == labels[0]).all()  # A lone cluster is the population.
        truths.append(np.vstack([theta, mu])[..., :8])
        chances.append(model.coclustering_.values[0, 1:])
        shared.append(labels[1:] == labels[0])
    assert_calibrated(np.concatenate(draws, axis=-1), np.concatenate(truths, axis=-1))
    chances, shared = np.ravel(chances), np.ravel(shared)
    assert shared[chances > 0.9].mean() > 0.9 and shared[chances < 0.1].mean() < 0.1


def test_the_spatial_model_with_its_strengths_learnt():
    brain, rng, voxels = Brain.ball(5), np.random.default_rng(0), [0, 25, 40, 55, 80]
    theta = 0.6 * brain.fields(rng, (1,), 9) + 0.5 * brain.fields(rng, (5, 1), 9)
    X, _, subject = trials(theta, brain.fields(rng, (3, 5, 1), 5))
    model = HierarchicalNormal(spatial=Graph.from_mask(brain.image)).fit(X, subject)
    terms, noise, _ = naive.covariances(model.spatial_.fields)
    roots, draws, truths = np.linalg.cholesky([*terms, noise]).mT, [], []
    for _ in range(40):
        mu, own, X = (
            rng.normal(size=(n, len(r))) @ r for n, r in zip((1, 5, 15), roots, strict=True)
        )
        model.fit(X + mu + own[subject], subject)
        drawn = model.sample(**OPTIONS | {"features": voxels, "random_state": rng}).posterior
        draws.append(np.hstack([drawn["theta"].values[0], drawn["mu"].values[0, :, None]]))
        truths.append(np.vstack([mu + own, mu])[:, voxels])
    assert_calibrated(np.concatenate(draws, axis=-1), np.concatenate(truths, axis=-1))
