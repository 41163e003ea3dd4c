"""Draws and PyMC models with correlated features."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from bayes_fmri import compare_map_mcmc
from bayes_fmri.inference.results import count_divergences, get_group
from bayes_fmri.inference.summaries import summarize
from bayes_fmri.models import HierarchicalGNB, HierarchicalLDA
from models.mixture_planted_data import plant
from tests.inference.densities import assert_pymc_predicts_from, log_densities
from tests.lda.naive import simulate

FEATURES = [0, 1, 2]


@pytest.fixture(scope="module")
def study():
    return simulate(10, (8, 8), 12, deviation=0.4, rank=1, seed=3)


@pytest.fixture(scope="module")
def model(study):
    return HierarchicalLDA().fit(*study[:3])


def draws_of(model, **options):
    return get_group(model.sample(features=FEATURES, random_state=0, **options), "posterior")


def assert_same_means(first, second):
    for name in ("mu", "theta", "sigma", "tau"):
        a, b = (summarize(draws[name]) for draws in (first, second))
        errors = (a["mean"] - b["mean"]) / np.hypot(a["mcse_mean"], b["mcse_mean"])
        assert np.abs(errors).max() < 4.5
        assert a["r_hat"].max() < 1.01


def test_estimates_are_those_of_the_shared_hierarchy(study, model):
    naive = HierarchicalGNB().fit(*study[:3])
    for name in ("theta_", "mu_", "tau_", "sigma_", "variance_shares_"):
        assert_allclose(getattr(model, name), getattr(naive, name))
    assert model.contrast("1 - 0").equals(naive.contrast("1 - 0"))
    assert_same_means(draws_of(model), draws_of(naive))


def test_draws_are_correlated_as_the_noise_is(study, model):
    deviations = np.sqrt(np.diag(study.covariance))
    truth = (study.covariance / np.outer(deviations, deviations))[:3, :3]
    fitted = model.decoder_.covariance.correlation(np.array(FEATURES))
    assert np.abs(truth - np.eye(3)).max() > 0.3
    assert_allclose(fitted, truth, atol=0.2)
    contrast = draws_of(model)["mu"].diff("condition").values.reshape(-1, 3)
    assert_allclose(np.corrcoef(contrast.T), fitted, atol=0.07)


@pytest.mark.filterwarnings("ignore:The chains may not")
def test_nuts_on_the_explicit_model_agrees_with_the_fast_path(study, model):
    options = {"draws": 400, "tune": 200, "chains": 1, "random_state": 0}
    result = model.sample(*study[:3], features=FEATURES, marginalize=False, **options)
    table = compare_map_mcmc(model, result).table.loc[["mu", "theta"]]
    assert count_divergences(result) == 0 and (table["min_ess"] > 100).all()
    assert (table["mean_abs_diff"] < 0.25).all() and table["sd_ratio"].between(0.85, 1.2).all()
    for subjects in (study.subject, study.subject + 100):
        fast, sampled = (model.predict_proba(study.X, subjects, p) for p in (None, result))
        assert 0 < np.abs(fast - sampled).mean() < 0.03


def test_an_example_is_scored_with_the_correlation_of_the_others(study):
    X = study.X.copy()
    X[0, 1] = np.nan
    age = np.random.default_rng(0).normal(size=len(X))
    data = X, study.y, {"subject": study.subject, "age": age}
    model = HierarchicalLDA(covariates="age").fit(*data)
    fitted = model.decoder_.covariance.correlation(np.array(FEATURES))
    X, ratios = X[:, FEATURES], np.exp(model.means_fit_.system.prior.location)
    same = np.equal.outer(study.subject, study.subject)
    between = np.eye(len(X)) + same * (ratios[0] + ratios[1] * np.equal.outer(study.y, study.y))
    fixed = np.column_stack([np.eye(2)[study.y], age])

    def precision(kept):
        inverse, own = np.linalg.inv(between[np.ix_(kept, kept)]), fixed[kept]
        return inverse - inverse @ own @ np.linalg.solve(own.T @ inverse @ own, own.T @ inverse)

    filled, weights = X.copy(), precision(np.ones(len(X), bool))[0]
    filled[0, 1] = -weights[1:] @ X[1:, 1] / weights[0]  # Its prediction from the rest.

    def scatter(kept):
        return filled[kept].T @ precision(kept) @ filled[kept]

    options = {"draws": 200, "chains": 1, "posterior_predictive": True, "random_state": 0}
    result = model.sample(*data, features=FEATURES, **options)
    draw = get_group(result, "posterior").isel(chain=0, draw=7).assign(nu=4.0)
    gaps = X - draw["theta"].values[study.subject, study.y]
    gaps -= np.outer(age - age.mean(), draw["beta"])
    normal, heavy = (
        log_densities(model.to_pymc(*data, features=FEATURES, likelihood=kind), draw)["observed"]
        for kind in ("normal", "student_t")
    )
    scores = get_group(result, "log_likelihood")["observed"].values[0]
    other = get_group(result, "posterior").isel(chain=0, draw=8)
    other = log_densities(model.to_pymc(*data, features=FEATURES), other)["observed"]
    assert_allclose(normal - other, scores[7] - scores[8], atol=1e-9)
    full, pairs = scatter(np.ones(len(X), bool)), np.triu_indices(3, 1)
    size = np.sqrt(np.outer(full.diagonal(), full.diagonal()))
    kept = np.linalg.lstsq((full / size)[pairs][:, None], fitted[pairs])[0][0]
    for row, at in [(0, [0, 2]), (1, FEATURES), (50, FEATURES)]:
        shrunk = kept * scatter(np.arange(len(X)) != row) / size + (1 - kept) * np.eye(3)
        sd = draw["sigma"].values / np.sqrt(shrunk.diagonal())
        covariance, gap = (shrunk * np.outer(sd, sd))[np.ix_(at, at)], gaps[row, at]
        assert_allclose(normal[row], stats.multivariate_normal.logpdf(gap, cov=covariance), 1e-5)
        assert_allclose(heavy[row], stats.multivariate_t.logpdf(gap, shape=covariance, df=4), 1e-5)
    copies = get_group(result, "posterior_predictive")["observed"].values[0]
    noise = (copies - copies.mean(axis=0)).reshape(-1, 3)
    assert_allclose(np.corrcoef(noise.T), fitted, atol=0.03)
    assert_pymc_predicts_from(result, model.to_pymc(*data, features=FEATURES))


@pytest.mark.filterwarnings("ignore:Estimated shape")
def test_loo_agrees_with_refitting_in_smooth_noise():
    import arviz as az

    data = plant((6,), 12, 4, smoothness=0.8)
    X, y, subject = data.X, data.y, data.subject
    model, refitted = HierarchicalLDA(shrinkage=0.05), []
    result = model.fit(X, y, subject).sample(X, y, subject, draws=250, random_state=0)
    for row in range(0, len(y), 2):
        kept = np.arange(len(y)) != row
        model.fit(X[kept], y[kept], subject[kept])
        draws = model.sample(draws=200, chains=1, random_state=0).posterior.isel(chain=0)
        sigma = draws["sigma"].values
        gaps = (X[row] - draws["theta"].values[:, subject[row], y[row]]) / sigma
        correlation = model.decoder_.covariance.correlation(np.arange(12))
        each = stats.multivariate_normal.logpdf(gaps, cov=correlation) - np.log(sigma).sum(axis=1)
        refitted.append(special.logsumexp(each, b=1 / 200))
    loo = az.loo(result, pointwise=True)
    scores = np.ravel(loo.elpd_i if hasattr(loo, "elpd_i") else loo.loo_i)[::2]
    assert abs(scores.mean() - np.mean(refitted)) < stats.sem(scores)


@pytest.mark.filterwarnings("ignore:Estimated shape")
def test_loo_does_not_reward_a_correlation_that_is_only_noise():
    import arviz as az

    rng, y, person = np.random.default_rng(0), np.arange(120) % 2, np.arange(120) // 12
    X = 0.3 * rng.normal(size=(10, 64))[person] + rng.normal(size=(120, 64))
    options = {"features": range(20), "draws": 250, "random_state": 0}
    results = {
        type(model).__name__: model.fit(X, y, person).sample(X, y, person, **options)
        for model in (HierarchicalLDA(shrinkage=0.3), HierarchicalGNB())
    }
    assert az.compare(results).index[0] == "HierarchicalGNB"


def test_the_explicit_model_draws_correlated_effects_and_noise(study, model):
    explicit = model.to_pymc(*study[:3], features=FEATURES, marginalize=False)
    means = explicit["theta"][study.subject, study.y]
    variables = [
        explicit["subject_standardized"],
        (explicit["observed"] - means) / explicit["sigma"],
    ]
    correlation = model.decoder_.covariance.correlation(np.array(FEATURES))
    for draws in pm.draw(variables, 300, random_seed=0, mode="FAST_COMPILE"):
        assert_allclose(np.cov(draws.reshape(-1, 3).T), correlation, atol=0.08)
