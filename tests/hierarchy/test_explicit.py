"""The explicit model: its density, what a user may change, and what PyMC and ArviZ make of it."""

from functools import partial

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from bayes_fmri import compare_map_mcmc
from bayes_fmri.inference.results import get_group
from bayes_fmri.models import HierarchicalGNB, HierarchicalNormal
from tests.hierarchy import naive
from tests.inference.densities import assert_pymc_predicts_from, compile_densities, log_densities


@pytest.fixture(scope="module")
def study():
    X, y, table = naive.make_rows(0, "nested", missing=True)
    data = 50 + 7 * X, y, table
    return HierarchicalGNB(effects="study/subject", covariates="age").fit(*data), data


@pytest.fixture(scope="module")
def drawn(study):
    model, data = study
    return model.sample(*data, draws=100, chains=1, posterior_predictive=True, random_state=0)


def means_of(draw, y, table):
    labels = [f"{a}/{b}" for a, b in zip(table["study"], table["subject"], strict=True)]
    age = (table["age"] - table["age"].mean()).to_numpy()[:, None]
    theta = draw["theta"].sel(domain=labels).values[np.arange(len(y)), y]
    return theta + age * draw["beta"].values


def test_the_explicit_density_is_the_stated_one(study, drawn):
    model, (X, y, table) = study
    draw, prior = drawn.posterior.isel(chain=0, draw=3), model.means_fit_.system.prior
    found = log_densities(model.to_pymc(X, y, table), draw)
    sigma, spread = draw["sigma"].values, 2.5 * np.nanstd(X, axis=0, ddof=1)
    ratio = stats.lognorm(prior.spread[:, None] / 2, 0, sigma * np.exp(prior.location[:, None] / 2))
    expected = {
        "sigma": stats.invgamma.logpdf(sigma**2, 0.5, 0, prior.noise_guess / 2) + np.log(2 * sigma),
        "tau": ratio.logpdf(draw["tau"]),
        "mu": stats.norm.logpdf(draw["mu"], np.nanmean(X, axis=0), spread),
        "beta": stats.norm.logpdf(draw["beta"], 0, spread / table["age"].std(ddof=0)),
        "observed": drawn.log_likelihood["observed"][0, 3],
    }
    for name, values in expected.items():
        assert_allclose(found[name], values, rtol=1e-6, err_msg=name)


def test_priors_and_likelihoods_are_the_users(study, drawn):
    model, (X, y, table) = study
    draw = (
        get_group(drawn, "posterior")
        .isel(chain=0, draw=3)
        .assign(nu=lambda own: 3 + 0 * own["sigma"])
    )
    mean, sigma = means_of(draw, y, table), draw["sigma"].values
    kept = ~np.isnan(X).all(axis=1)
    priors = {"tau": pm.HalfNormal.dist(2.0), "nu": pm.Exponential.dist(0.2)}
    found = log_densities(model.to_pymc(X, y, table, priors=priors, likelihood="student_t"), draw)
    assert_allclose(found["tau"], stats.halfnorm.logpdf(draw["tau"], 0, 2))
    assert_allclose(found["nu"], stats.expon.logpdf(3, 0, 5))
    assert_allclose(found["observed"], np.nansum(stats.t.logpdf(X, 3, mean, sigma), axis=1)[kept])
    found = log_densities(model.to_pymc(X, y, table, likelihood=pm.Laplace.dist), draw)
    expected = np.nansum(stats.laplace.logpdf(X, mean, sigma), axis=1)
    assert_allclose(found["observed"], expected[kept])
    skewed = partial(pm.SkewNormal.dist, alpha=2)  # Its first parameter is not the location.
    found = log_densities(model.to_pymc(X, y, table, likelihood=skewed), draw)
    expected = np.nansum(stats.skewnorm.logpdf(X, 2, mean, sigma), axis=1)
    assert_allclose(found["observed"], expected[kept], 1e-5)


def test_shares_at_their_bounds_get_the_mass_beyond():
    subject = np.repeat(np.arange(4), 10)
    shares = np.clip(np.random.default_rng(0).normal(0.4, 0.5, 40), 0, 1)
    model = HierarchicalNormal().fit(shares, subject)
    draw = model.sample(draws=1, chains=1, random_state=0).posterior.isel(chain=0, draw=0)
    normal = stats.norm(draw["theta"].values[subject], float(draw["sigma"]))
    expected = np.select(
        [shares == 0, shares == 1], [normal.logcdf(0), normal.logsf(1)], normal.logpdf(shares)
    )
    found = log_densities(model.to_pymc(shares, subject, likelihood="bounded"), draw)
    assert_allclose(found["observed"], expected)
    with pytest.raises(ValueError, match="between 0 and 1"):
        model.to_pymc(100 * shares, subject, likelihood="bounded")


@pytest.mark.parametrize("method", ["marginal", "peb", "direct", "individual", "pooled"])
def test_draws_hold_every_variable_of_the_explicit_model(method):
    X, y, subject = naive.simulate(0, n_trials=30, tau=1.0, n_features=2)
    model = HierarchicalGNB(method).fit(X, y, subject)
    result = model.sample(X, y, subject, draws=1, chains=1, random_state=0)
    found = log_densities(model.to_pymc(X, y, subject), result.posterior.isel(chain=0, draw=0))
    assert_allclose(found["observed"], result.log_likelihood["observed"][0, 0])


def test_pymc_predicts_from_our_draws(study, drawn):
    model, data = study
    assert_pymc_predicts_from(drawn, model.to_pymc(*data))


def test_the_prior_needs_no_examples_and_is_on_their_scale(study):
    model, (X, *_) = study
    explicit = model.to_pymc(marginalize=False)
    assert not explicit.observed_RVs
    theta = pm.draw(explicit["theta"], 200, random_seed=0, mode="FAST_COMPILE")
    assert 1 < np.median(abs(theta - np.nanmean(X))) / np.nanstd(X) < 5


def test_a_person_is_scored_with_their_own_effects_integrated_out(study):
    model, (X, y, table) = study
    result = model.sample(X, y, table, log_likelihood="subject", draws=2, chains=1, random_state=0)
    draw, scores = result.posterior.isel(chain=0, draw=1), result.log_likelihood["observed"][0, 1]
    tau, age = draw["tau"], (table["age"] - table["age"].mean()).to_numpy()
    for (site, person), rows in table.groupby(["study", "subject"]).indices.items():
        own = draw.sel(study_level=site)
        mean = own["mu"] + tau.sel(effect="study") * own["study_standardized"]
        mean += tau.sel(effect="study:condition") * own["study_condition_standardized"]
        mean, expected = mean.values[y] + np.outer(age, own["beta"]), 0.0
        for f, values in enumerate(X.T):
            at = rows[~np.isnan(values[rows])]
            offset, deviation = tau.sel(effect=["subject", "subject:condition"]).values[:, f] ** 2
            covariance = offset + deviation * np.equal.outer(y[at], y[at])
            covariance += float(draw["sigma"][f]) ** 2 * np.eye(len(at))
            if len(at):
                expected += stats.multivariate_normal.logpdf(values[at], mean[at, f], covariance)
        assert float(scores.sel(subject=f"{site}/{person}")) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:The chains may not")
def test_a_person_with_heavy_tails_is_scored_as_by_quadrature():
    rng, subject = np.random.default_rng(0), np.repeat(np.arange(8), 12)
    values = rng.normal(size=8)[subject] + rng.standard_t(3, 96)
    options = {"likelihood": "student_t", "log_likelihood": "subject", "random_state": 0}
    model = HierarchicalNormal().fit(values, subject)
    result = model.sample(values, subject, draws=1, tune=30, chains=1, **options)
    nu, mu, tau, sigma = (result.posterior[name].item() for name in ("nu", "mu", "tau", "sigma"))
    z = np.linspace(-6, 6, 601)
    each = stats.t.pdf(values[:, None], nu, mu + tau * z, sigma).reshape(8, 12, -1)
    expected = np.log(np.trapezoid(each.prod(axis=1) * stats.norm.pdf(z), z))
    assert_allclose(result.log_likelihood["observed"][0, 0], expected, atol=0.1)


@pytest.mark.parametrize(
    "formula", ["x + (1 + x | subject) + (1 + x | item)", "cue + (1 + x + cue | subject)"]
)
def test_with_random_slopes_the_explicit_model_gives_the_draws_own_means(formula):
    X, table = naive.make_slopes(0)
    model = HierarchicalNormal(formula=formula).fit(X, table)
    result = model.sample(
        X, table, features=[0], log_likelihood="subject", draws=1, chains=1, random_state=0
    )
    draw = get_group(result, "posterior").isel(chain=0, draw=0)
    explicit = model.to_pymc(X, table, features=[0])
    values = {variable: draw[variable.name].values for variable in explicit.free_RVs}
    for name in ("theta", "slopes", "correlation"):
        assert_allclose(
            explicit[name].eval(values, mode="FAST_COMPILE", on_unused_input="ignore"), draw[name]
        )

    density = compile_densities(explicit)

    def person_given(effects):
        own = draw.assign(
            {name: draw[name] * 0 + z for name, z in zip(names, effects, strict=True)}
        )
        return float(density(own)["observed"][is_first].sum()) - effects @ effects / 2

    # The integrand is Gaussian in a person's standardised effects, so differences integrate it.
    names = [name for name in draw.data_vars if name.endswith("subject_standardized")]
    is_first, steps = (
        (table["subject"] == draw["subject_level"].values[0]).to_numpy(),
        np.eye(len(names)),
    )
    base, single = person_given(0 * steps[0]), np.array([person_given(step) for step in steps])
    both = np.array([[person_given(a + b) for a in steps] for b in steps])
    curvature = single + single[:, None] - both - base
    slope = single - base + curvature.diagonal() / 2
    expected = (
        base + (slope @ np.linalg.solve(curvature, slope) - np.linalg.slogdet(curvature)[1]) / 2
    )
    # Each effect's chance of being an outlier, one in 200, is left out here.
    assert float(result.log_likelihood["observed"][0, 0, 0]) == pytest.approx(expected, abs=0.02)


def test_features_sampled_apart_agree_with_exact_draws_whatever_their_units():
    X, y, subject = naive.simulate(0, n_subjects=8, n_features=3)
    X = X * [1e-6, 1, 1e4] + [0, 300, 0]
    model, options = HierarchicalGNB().fit(X, y, subject), {"log_prior": True, "random_state": 0}
    settings = {"sampler": "nutpie", "draws": 500, "tune": 400, "chains": 2}
    nuts = model.sample(X, y, subject, marginalize=False, **settings, **options)
    naive.assert_same_posterior(model.sample(random_state=0), nuts, ["theta", "mu", "tau", "sigma"])
    assert set(nuts.log_prior.data_vars) == {"sigma", "tau", "mu"}
    draw = nuts.posterior.isel(chain=1, draw=5)
    expected = stats.norm.logpdf(X, draw["theta"].values[subject, y], draw["sigma"])
    assert_allclose(nuts.log_likelihood["observed"][1, 5], np.nansum(expected, axis=1))
    assert "prior on tau / sigma" in str(compare_map_mcmc(model, nuts))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priors": {"tua": pm.HalfNormal.dist()}}, r"\['tua'\].*'sigma', 'tau', 'mu', 'beta'"),
        ({"priors": {"nu": pm.HalfNormal.dist()}}, r"\['nu'\]"),
        ({"priors": {"tau": 0.5}}, r"\.dist\(\)"),
        ({"priors": {"sigma": pm.HalfNormal.dist(np.ones(17))}}, r"shape \(17,\)"),
        ({"priors": {"tau": pm.Normal.dist(1, 1)}}, "negative values"),
        ({"likelihood": pm.Laplace.dist, "sampler": "gibbs"}, "Student t noise"),
        ({"likelihood": "t"}, "student_t"),
        ({"likelihood": pm.StudentT.dist}, "'nu'"),
        ({"likelihood": "student_t", "random_seed": 0}, "random_state= for random_seed="),
        ({"likelihood": "student_t", "sampler": "exact"}, "as fitted"),
        ({"likelihood": "student_t", "marginalize": True}, "explicit model"),
        ({"log_likelihood": "run", "draws": 2}, "domain types"),
    ],
)
def test_bad_choices_are_refused_by_name(study, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        study[0].sample(*study[1], **options)
