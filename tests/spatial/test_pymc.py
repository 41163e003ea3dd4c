from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
import pytest
from scipy.stats import multivariate_normal, norm

from bayes_fmri import Graph, Parcels, compare_map_mcmc
from bayes_fmri.inference.results import get_group
from bayes_fmri.models import HierarchicalNormal
from bayes_fmri.models.spatial import basis
from bayes_fmri.models.spatial.solver import CellMaps, Term
from bayes_fmri.models.spatial.spectra import SAMPLED
from benchmarks.spatial import Brain, trials
from tests.inference.densities import assert_pymc_predicts_from, log_densities
from tests.spatial import naive

pytestmark = pytest.mark.filterwarnings("ignore:Numba will use object mode")


def fitted(brain, spatial, noise_fwhm, n_trials=3):
    rng = np.random.default_rng(0)
    theta = 0.6 * brain.fields(rng, (1,), 9) + 0.5 * brain.fields(rng, (5, 1), 9)
    X, _, subject = trials(theta, brain.fields(rng, (n_trials, 5, 1), noise_fwhm))
    return HierarchicalNormal(spatial=spatial).fit(X, subject), X, subject


def with_level_of(X, covariance, scale):
    """With a level whose SD is 2.5 times the data's."""
    rest = np.eye(len(scale)) - np.outer(1 / scale, 1 / scale) / (scale**-2).sum()
    variance = max(X.var(axis=0, ddof=1).mean(), (scale**2).mean()) + X.mean(axis=0).var()
    return rest @ covariance @ rest + 2.5**2 * variance / np.outer(scale, scale)


@pytest.mark.parametrize("kind", ["small graph", "large graph", "parcels"])
def test_the_explicit_density_is_that_of_the_dense_model(kind, monkeypatch):
    brain = Brain.ball(4)
    graph = Graph.from_mask(brain.image)
    if kind == "large graph":
        monkeypatch.setattr("bayes_fmri.models.spatial.solver.make_basis", basis.ChebyshevBasis)
    spatial = Parcels.from_labels(graph.voxels[:, 0]) if kind == "parcels" else graph
    model, X, subject = fitted(brain, spatial, 5)
    fields, rng = model.spatial_.fields, np.random.default_rng(1)
    # Every kind of field, whatever was learnt.
    fields.spectra.strengths[:, 4:] = [[3, 1, 0], [2, 0, 1]]
    result = model.sample(X, subject, draws=1, chains=1, random_state=0)
    logs = rng.standard_normal((2, 4))
    draw = get_group(result, "posterior").isel(chain=0, draw=0)
    draw = draw.assign({name: ("term", own) for name, own in zip(SAMPLED, logs.T, strict=True)})
    found = log_densities(model.to_pymc(X, subject), draw)

    fields.spectra.strengths[:, :4] = logs
    terms, _, _ = naive.covariances(replace(fields, spectra=replace(fields.spectra)))
    terms[0], means = with_level_of(X, terms[0], fields.scale), (X.mean(), 0)
    for name, mean, own in zip(("mean_maps", "subject_maps"), means, terms, strict=True):
        dense = multivariate_normal(mean + 0 * own[0], own * np.outer(fields.scale, fields.scale))
        np.testing.assert_allclose(found[name], dense.logpdf(draw[name]), rtol=1e-4)
    expected = norm(fields.prior.mean[:, 3], fields.prior.sd[:, 3]).logpdf(logs[:, 3])
    np.testing.assert_allclose(found["log_kappa"], expected)


def test_samplers_see_the_same_density():
    brain = Brain.ball(3)
    model, X, subject = fitted(brain, Graph.from_mask(brain.image), 5)
    explicit, rng = model.to_pymc(X, subject), np.random.default_rng(0)
    maps = explicit["subject_maps"]
    transform, inputs = explicit.rvs_to_transforms[maps], rng.gamma(1, size=(2, 5, 19))
    seen = pt.as_tensor(np.eye(19)[:, None].repeat(5, axis=1))
    images = transform.backward(seen, *inputs)
    outputs = [images, transform.forward(images, *inputs), transform.log_jac_det(seen, *inputs)]
    images, again, log_det = (one.eval(mode="FAST_COMPILE") for one in outputs)
    np.testing.assert_allclose(again, seen.data, atol=1e-10)
    steps = images - transform.backward(pt.zeros((5, 19)), *inputs).eval(mode="FAST_COMPILE")
    np.testing.assert_allclose(log_det, np.linalg.slogdet(steps.transpose(1, 0, 2))[1])


def test_scattered_features_keep_their_own_noise():
    brain, features = Brain.ball(5), [3, 4, 40, 77]
    model, X, subject = fitted(brain, Graph.from_mask(brain.image), 6, n_trials=6)
    fields = model.spatial_.fields
    options = {"draws": 100, "chains": 1, "posterior_predictive": True, "random_state": 0}
    result = model.sample(X, subject, features=features, **options)
    explicit, draw = (
        model.to_pymc(X, subject, features=features),
        result.posterior.isel(chain=0, draw=0),
    )
    noise = naive.covariances(fields)[1] * np.outer(fields.scale, fields.scale)
    # Checks are of the stationary maps: the adaptive theta's weights were fitted to these rows.
    gaps = X[:, features] - draw["mean_maps"].values - draw["subject_maps"].values[subject]
    frozen = multivariate_normal(cov=noise[np.ix_(features, features)]).logpdf(gaps)
    # Each is scored with the noise SDs of the others, which hardly differ where all are alike.
    np.testing.assert_allclose(log_densities(explicit, draw)["observed"], frozen, atol=0.3)
    np.testing.assert_allclose(result.log_likelihood["observed"][0, 0], frozen, atol=0.3)
    assert_pymc_predicts_from(result, explicit)


def test_the_default_sampler_says_that_it_held_the_variances_fixed():
    brain = Brain.ball(3)
    model, *_ = fitted(brain, Graph.from_mask(brain.image), 5)
    comparison = compare_map_mcmc(model, model.sample(draws=50, random_state=0))
    assert set(comparison.table["mean_abs_diff"].dropna().index) == {"mu", "theta"}
    assert "conditional" in str(comparison) and "variances and ranges" in str(comparison)


def test_prior_draws_have_the_dense_covariance():
    import pymc as pm

    brain = Brain.ball(3)
    model, X, subject = fitted(brain, Graph.from_mask(brain.image), 5)
    fields = model.spatial_.fields
    pymc_model = pm.do(
        model.to_pymc(X, subject, marginalize=False),
        {name: model.spatial_.estimate(name) for name in SAMPLED},
    )
    variables = [pymc_model[name] for name in ("mu", "theta", "observed")]
    mu, theta, observed = pm.draw(variables, 300, random_seed=0, mode="FAST_COMPILE")
    (population, deviation), noise, _ = naive.covariances(fields)
    population = with_level_of(X, population, fields.scale)
    parts = mu - X.mean(), theta - mu[:, None], observed - theta[:, subject]
    for draws, covariance in zip(parts, (population, deviation, noise), strict=True):
        white = np.linalg.solve(
            np.linalg.cholesky(covariance), (draws / fields.scale).reshape(-1, 19).T
        )
        assert np.abs(np.cov(white) - np.eye(19)).max() < 6 / np.sqrt(white.shape[1])


def test_the_marginal_model_is_the_dense_objective():
    brain = Brain.ball(4)
    model, X, subject = fitted(brain, Graph.from_mask(brain.image), 5)
    fields = model.spatial_.fields
    means = np.array([X[subject == one].mean(axis=0, dtype=float) for one in range(5)])
    cells = CellMaps(means, np.full(5, 3.0), fields.scale)
    terms = [Term("mean", np.ones((5, 1))), Term("subject", np.eye(5))]
    logp, gaps = model.to_pymc().compile_logp(mode="FAST_COMPILE"), []
    for shift in np.random.default_rng(0).standard_normal((3, 2, 4)):
        strengths = fields.spectra.strengths + np.pad(shift, ((0, 0), (0, 3)))
        ours = logp(dict(zip(SAMPLED, strengths.T, strict=False)))
        gaps.append(ours - naive.log_posterior(fields, cells, terms, strengths))
    assert np.ptp(gaps) < 1e-5


@pytest.mark.filterwarnings("ignore:The chains may not")
def test_nuts_agrees_with_the_fast_path_on_280_voxels():
    brain = Brain.ball(8)
    model, X, subject = fitted(brain, Graph.from_mask(brain.image), 0)
    options = {"draws": 400, "tune": 400, "chains": 2, "random_state": 0}
    posterior = model.sample(X, subject, log_prior=True, **options)
    assert posterior.posterior.attrs["sampler"] == "nutpie"
    assert posterior.log_prior["log_kappa"].std() > 0
    table = compare_map_mcmc(model, posterior).table
    assert (table.loc[["mu", "theta"], "mean_abs_diff"] < 0.1).all()
    assert table.loc[["mu", "theta"], "sd_ratio"].between(0.9, 1.05).all()
    assert (table.loc[list(SAMPLED), "coverage"] == 1).all()
    assert posterior.log_likelihood["observed"].shape == (2, 400, 15)


def test_missing_values_add_nothing_to_a_trials_likelihood():
    brain, features = Brain.ball(4), [0, 3, 4, 9]
    model, X, subject = fitted(brain, Graph.from_mask(brain.image), 5, n_trials=6)
    X[subject == 1, 3] = X[0, 9] = np.nan
    options = {"features": features, "draws": 1, "chains": 1, "random_state": 0}
    result = model.fit(X, subject).sample(X, subject, **options)
    draw = get_group(result, "posterior").isel(chain=0, draw=0)
    scores = get_group(result, "log_likelihood")["observed"].values[0, 0]
    explicit = model.to_pymc(X, subject, features=features)
    fields = model.spatial_.fields
    covariance = naive.covariances(fields)[1] * np.outer(fields.scale, fields.scale)
    gaps = X[:, features] - draw["mean_maps"].values - draw["subject_maps"].values[subject]
    dense = [
        multivariate_normal.logpdf(gap[at], cov=covariance[np.ix_(*[np.array(features)[at]] * 2)])
        for gap, at in zip(gaps, ~np.isnan(gaps), strict=True)
    ]
    # Each trial has the others' noise SDs, which are nearly the fitted ones.
    np.testing.assert_allclose(scores, dense, atol=0.5)
    np.testing.assert_allclose(log_densities(explicit, draw)["observed"], scores, atol=0.2)
