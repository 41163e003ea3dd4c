"""Each person's log likelihood, against dense densities, quadrature and refitting."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from bayes_fmri import Graph
from bayes_fmri.inference.choices import DEFAULT_CHOICES
from bayes_fmri.models import DomainMixture, HierarchicalGNB, HierarchicalLDA, HierarchicalNormal
from bayes_fmri.models.estimators.sampling import _sampling
from bayes_fmri.models.hierarchy.effects import Units
from bayes_fmri.models.hierarchy.prior import FixedPrior
from bayes_fmri.models.hierarchy.protocols import Rows
from bayes_fmri.models.hierarchy.unit_density import UnitDensity
from benchmarks.spatial import Brain
from models.loo_check import new_person_score
from models.mixture_planted_data import plant
from tests.spatial import naive

ONE_DRAW = {"log_likelihood": "subject", "draws": 1, "chains": 1, "random_state": 0}


def as_rows(values):
    ones = np.ones((len(values), 1))
    return Rows(values, *[np.zeros(len(values), int)] * 2, ones[:, :0], ones, ones, ones[:, 0])


def test_correlated_effects_and_noise_with_gaps_have_the_dense_density():
    data = plant((6,), 4, 3, smoothness=0.8)
    X, y, subject = data.X, data.y, data.subject
    X[0, 1] = X[2, 3] = np.nan
    model = HierarchicalLDA().fit(X, y, subject)
    draws = model.sample(draws=1, chains=1, random_state=0).posterior
    source = _sampling(model, model._read_optional(X, y, subject), False)
    posterior, rows = source.posterior.under(DEFAULT_CHOICES), source.rows
    units = Units.of(model.statistics_, "subject", rows)
    flat = {name: values.values[0] for name, values in draws.items()}
    found = posterior.log_likelihood_by(units, flat, rows, False)[0]
    for person, correlation in enumerate(posterior.correlations_without(units, rows)):
        own = y[subject == person]
        between = np.eye(len(own)), np.ones((len(own), len(own))), np.equal.outer(own, own)
        covariance = sum(
            np.kron(trials, correlation * np.outer(sd, sd))
            for trials, sd in zip(between, [*flat["sigma"], *flat["tau"][0]], strict=True)
        )
        gaps = (X[subject == person] - flat["mu"][0, own]).ravel()
        at = ~np.isnan(gaps)
        expected = stats.multivariate_normal.logpdf(gaps[at], cov=covariance[np.ix_(at, at)])
        assert found[person] == pytest.approx(expected)


def test_a_multivariate_t_is_integrated_as_by_quadrature():
    rng, correlation = np.random.default_rng(0), np.array([[1, 0.7], [0.7, 1]])
    noise, root = stats.multivariate_t(shape=correlation, df=4), np.array([[0.8, 0], [0.3, 0.5]])
    values = noise.rvs(12, rng) + np.array([0.5, -0.5])
    density = UnitDensity(
        as_rows(values), np.ones((12, 1)), correlation, np.ones((1, 2)), root[None, None]
    )
    z = np.stack(np.meshgrid(*[np.linspace(-5, 5, 101)] * 2), axis=-1).reshape(-1, 2)
    each = noise.logpdf(values[:, None] - z @ root.T).sum(axis=0) + stats.norm.logpdf(z).sum(axis=1)
    found = density.log_density(np.zeros((1, 12, 2)), nu=np.array([[4.0]]))
    assert_allclose(found, special.logsumexp(each, b=0.01), atol=0.1)


@pytest.mark.parametrize("shares", [[0, 0, 0.1, 0.3], [0, 0, 0, 0], [1, 0.8, np.nan, 1], [0.5]])
def test_bounded_shares_are_integrated_as_by_quadrature(shares):
    values, z = np.array(shares, float)[:, None], np.linspace(-8, 8, 1601)
    noise = stats.norm(0.2 + 0.3 * z, 0.25)
    each = np.select([values == 0, values == 1], [noise.cdf(0), noise.sf(1)], noise.pdf(values))
    expected = np.log(np.trapezoid(np.nanprod(each, axis=0) * stats.norm.pdf(z), z))
    sigma, root = np.array([[0.25]]), np.full((1, 1, 1, 1), 0.3)
    density = UnitDensity(as_rows(values), np.ones(values.shape), np.eye(1), sigma, root)
    found = density.log_density(np.full((1, 1, 1), 0.2), is_bounded=True)
    assert_allclose(found, expected, atol=0.05)


@pytest.mark.parametrize("effects", [(0.5, -0.3), (12.0, 0.0), (-30.0, 9.0)])
def test_outlying_effects_are_integrated_as_by_quadrature(effects):
    rng, design = np.random.default_rng(0), np.column_stack([np.ones(10), np.linspace(-1, 2, 10)])
    values = (design @ effects + rng.normal(size=10))[:, None]
    z = np.stack(np.meshgrid(*(own + np.linspace(-3, 3, 121) for own in effects))).reshape(2, -1)
    prior = 0.95 * stats.norm.pdf(z) + 0.05 * stats.t.pdf(z, 2, scale=2 * 1.2)
    each = stats.norm.logpdf(values - design @ z).sum(axis=0) + np.log(prior).sum(axis=0)
    density = UnitDensity(
        as_rows(values), design, np.eye(1), np.ones((1, 1)), np.eye(2)[None, None]
    )
    found = density.log_density(np.zeros((1, 1, 1)), outliers=(np.full(2, 0.05), np.full(2, 1.2)))
    assert_allclose(found, special.logsumexp(each, b=0.05**2), atol=0.3)


def test_an_outlying_person_is_scored_under_the_heavy_tails_that_were_fitted():
    rng, subject = np.random.default_rng(0), np.repeat(np.arange(15), 6)
    X = (rng.normal(size=(15, 30)) * np.where(np.arange(15) == 0, 0, 1)[:, None])[subject]
    X += rng.normal(size=X.shape)
    X[subject == 0, 0] += 25
    result = HierarchicalNormal().fit(X, subject).sample(X, subject, features=[0], **ONE_DRAW)
    first, *others = result.log_likelihood["observed"].values.ravel()
    assert 5 < np.median(others) - first < 20  # A normal would charge some 300.


def test_outliers_stay_finite_where_one_trial_cannot_tell_two_effects_apart():
    values, design, root = np.array([[40.0]]), np.ones((1, 2)), np.eye(2)[None, None]
    density = UnitDensity(as_rows(values), design, np.eye(1), np.full((1, 1), 0.1), root)
    found = density.log_density(np.zeros((1, 1, 1)), outliers=(np.full(2, 0.05), np.ones(2)))
    assert_allclose(found, np.log(2 * 0.05 * stats.t.pdf(40, 2, scale=2)), atol=1)


@pytest.mark.parametrize("method", ["pooled", "peb"])
def test_the_published_estimators_score_a_new_person_under_any_name(method):
    data = plant((6,), 2, 3)
    examples = data.X, data.y, {"participant_id": data.subject}
    result = HierarchicalGNB(method).fit(*examples).sample(*examples, **ONE_DRAW)
    draw, expected = result.posterior.isel(chain=0, draw=0), 0.0
    for c, f in np.ndindex(2, 2):
        values, tau = data.X[(data.subject == 4) & (data.y == c), f], draw.get("tau")
        covariance = float(draw["sigma"][c, f]) ** 2 * np.eye(3)
        covariance += float(tau[c, f]) ** 2 if method == "peb" else 0
        mean = np.full(3, draw["mu"][c, f])
        expected += stats.multivariate_normal.logpdf(values, mean, covariance)
    assert result.log_likelihood["observed"][0, 0, 4].item() == pytest.approx(expected)


def test_a_persons_smooth_maps_have_the_dense_density():
    graph, features = Graph.from_mask(Brain.ball(3).image), [1, 4, 5, 9, 12]
    data = plant((5,), len(graph), 3, smoothness=0.8)
    model = HierarchicalGNB(spatial=graph).fit(data.X, data.y, data.subject)
    result = model.sample(data.X, data.y, data.subject, features=features, **ONE_DRAW)
    source = _sampling(model, model._read_optional(data.X, data.y, data.subject), False)
    shift = replace(source.posterior, features=np.array(features))._left_out_scale(
        source.rows._replace(values=data.X[:, features]), data.subject
    )[2]
    fields, y = model.spatial_.fields, data.y[data.subject == 2]
    (*_, offset, deviation), noise, _ = naive.covariances(fields)
    sd, between = shift * fields.scale[features], (np.eye(6), np.ones((6, 6)), y == y[:, None])
    covariance = sum(
        np.kron(trials, own[np.ix_(features, features)] * np.outer(sd, sd))
        for trials, own in zip(between, (noise, offset, deviation), strict=True)
    )
    gaps = data.X[data.subject == 2][:, features] - result.posterior["mu"].values[0, 0, y]
    expected = stats.multivariate_normal.logpdf(gaps.ravel(), cov=covariance)
    assert result.log_likelihood["observed"][0, 0, 2].item() == pytest.approx(expected, abs=1e-3)


@pytest.mark.filterwarnings("ignore:Estimated shape")
def test_loo_by_person_agrees_with_refitting_lda():
    import arviz as az

    data = plant((8,), 10, 4, smoothness=0.8)
    X, y, subject, model = data.X, data.y, data.subject, HierarchicalLDA(shrinkage=0.05)
    options = {"draws": 200, "chains": 1, "random_state": 0}
    result = model.fit(X, y, subject).sample(X, y, subject, log_likelihood="subject", **options)
    loo, refitted = az.loo(result, pointwise=True), []
    for own in subject == np.arange(8)[:, None]:
        draws = model.fit(X[~own], y[~own], subject[~own]).sample(**options).posterior
        refitted.append(new_person_score(model, draws, X[own], y[own]))
    scores = np.ravel(loo.elpd_i if hasattr(loo, "elpd_i") else loo.loo_i)
    assert abs(scores.mean() - np.mean(refitted)) < stats.sem(scores)
    assert np.corrcoef(scores, refitted)[0, 1] > 0.8


@pytest.mark.parametrize("effects", ["site/subject", "site + subject", None])
def test_a_site_takes_its_people_with_it_however_their_nesting_was_stated(effects):
    rng, subject = np.random.default_rng(0), np.repeat(np.arange(12), 3)
    values = rng.normal(size=36) + 2 * rng.normal(size=12)[subject]
    examples = values, {"subject": subject, "site": subject // 3}
    model = HierarchicalNormal(effects=effects, prior=FixedPrior()).fit(*examples)  # No outliers.
    result = model.sample(*examples, **ONE_DRAW | {"log_likelihood": "site"})
    draw = result.posterior.isel(chain=0, draw=0)
    tau, same = draw["tau"].to_series(), np.equal.outer(subject[:9], subject[:9])
    covariance = (
        draw["sigma"].item() ** 2 * np.eye(9) + tau["subject"] ** 2 * same + tau["site"] ** 2
    )
    expected = stats.multivariate_normal.logpdf(values[:9] - draw["mu"].item(), cov=covariance)
    assert result.log_likelihood["observed"][0, 0, 0].item() == pytest.approx(expected)


@pytest.mark.parametrize("labels", [["subject", "group"], ["group"]])
def test_one_map_a_person_is_not_predicted_from_that_persons_own_effect(labels):
    table = {"subject": np.arange(30), "group": np.repeat(["a", "b"], 15)}
    examples = np.random.default_rng(0).normal(size=30), {name: table[name] for name in labels}
    model = HierarchicalNormal(formula="group").fit(*examples)
    scores = model.sample(*examples, draws=50, random_state=0).log_likelihood["observed"]
    assert scores["trial"].values.tolist() == [*range(30)]
    assert scores.mean().item() == pytest.approx(stats.norm.logpdf(examples[0]).mean(), abs=0.1)


def elpd(result):
    import arviz as az

    loo = az.loo(result)
    return loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo


def one_example_a_class(n_features):
    """Twenty people, of whom the first lacks a class."""
    rng = np.random.default_rng(0)
    subject, y = np.divmod(np.arange(1, 40), 2)
    X = rng.normal(size=(20, n_features))[subject] + rng.normal(size=(39, n_features))
    return X, y, subject


def test_one_of_a_persons_few_examples_is_predicted_from_their_others():
    X, y, subject = (part[::-1] for part in one_example_a_class(3))
    model = HierarchicalGNB().fit(X, y, subject)
    result = model.sample(X, y, subject, **ONE_DRAW | {"log_likelihood": True})
    mu, sigma, tau = (result.posterior[name].values[0, 0] for name in ("mu", "sigma", "tau"))
    gaps, variance = X - mu[y], sigma**2 + (tau**2).sum(axis=0)
    other = (np.equal.outer(subject, subject) & np.not_equal.outer(y, y)).astype(float)
    share = other.sum(axis=1, keepdims=True) * tau[0] ** 2 / variance
    expected = stats.norm.logpdf(gaps, share * (other @ gaps), np.sqrt(variance * (1 - share**2)))
    assert_allclose(result.log_likelihood["observed"].values[0, 0], expected.sum(axis=1))


@pytest.mark.filterwarnings("ignore:Estimated shape")
@pytest.mark.parametrize("by", [True, "subject"])
@pytest.mark.parametrize("kind", ["lda", "spatial", "mixture"])
def test_loo_does_not_beat_the_true_density_with_one_example_a_class(kind, by):
    X, y, subject = one_example_a_class(10)
    covariance = np.eye(39) + np.equal.outer(subject, subject)
    precision = np.linalg.inv(covariance)
    sd = precision.diagonal()[:, None] ** -0.5
    true = stats.norm.logpdf(precision @ X * sd**2, scale=sd).sum()
    if by == "subject":
        true = stats.multivariate_normal.logpdf(X.T, cov=covariance).sum()
    if kind == "mixture":
        X = X + 3 * np.random.default_rng(3).normal(size=(2, 10))[subject % 2]
    line = Graph.from_coords(np.arange(10)[:, None] * [1, 0, 0])
    models = HierarchicalLDA(), HierarchicalGNB(spatial=line), DomainMixture()
    model = models[["lda", "spatial", "mixture"].index(kind)].fit(X, y, subject)
    result = model.sample(X, y, subject, log_likelihood=by, draws=100, random_state=0)
    assert true - 65 < elpd(result) < true


@pytest.mark.filterwarnings("ignore:Estimated shape")
@pytest.mark.parametrize("by", [True, "subject"])
def test_ldas_loo_hardly_depends_on_the_draws(by):
    examples = one_example_a_class(10)
    model = HierarchicalLDA().fit(*examples)
    results = (
        model.sample(*examples, log_likelihood=by, draws=100, random_state=k) for k in (0, 1)
    )
    first, second = map(elpd, results)
    assert first == pytest.approx(second, abs=2)


def test_a_person_who_lacks_the_chosen_features_is_not_scored():
    data = plant((5,), 2, 3)
    data.X[data.subject == 1, 0] = np.nan
    examples = data.X, data.y, data.subject
    result = HierarchicalGNB().fit(*examples).sample(*examples, features=[0], **ONE_DRAW)
    assert result.log_likelihood["subject"].values.tolist() == [0, 2, 3, 4]


@pytest.mark.parametrize("by", [True, "subject"])
def test_a_few_gaps_hardly_move_the_scores_of_people_with_large_offsets(by):
    rng, subject, y = np.random.default_rng(0), np.repeat(np.arange(12), 10), np.arange(120) % 2
    X = rng.normal(size=(120, 4)) + rng.normal(size=(120, 1))
    X += 20 * rng.normal(size=(12, 4))[subject]
    scores = []
    for values in X, np.where(rng.random(X.shape) < 0.02, np.nan, X):
        model = HierarchicalLDA().fit(values, y, subject)
        result = model.sample(values, y, subject, log_likelihood=by, draws=50, random_state=0)
        each = result.log_likelihood["observed"].values.reshape(200, -1)
        scores.append(
            -special.logsumexp(-each, axis=0, b=1 / 200).sum() / np.isfinite(values).sum()
        )
    assert scores[1] == pytest.approx(scores[0], abs=0.05)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("marginal", {"log_likelihood": "site"}, "not one of the domain types"),
        ("marginal", {"mean_hook": abs}, "mean_hook"),
        ("individual", {}, "nothing of a new subject"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_sampling(method, options, message, monkeypatch):
    monkeypatch.delattr("bayes_fmri.inference.sampling.sample")
    data = plant((4,), 2, 3)
    model = HierarchicalGNB(method).fit(data.X, data.y, data.subject)
    with pytest.raises(ValueError, match=message):
        model.sample(data.X, data.y, data.subject, **ONE_DRAW | options)
