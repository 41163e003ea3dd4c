"""Population maps under the prior whose amplitude varies from place to place."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.ndimage import gaussian_filter

from bayes_fmri import Graph, Parcels, load
from bayes_fmri.models import HierarchicalGNB, HierarchicalNormal
from bayes_fmri.models.hierarchy.marginal import MarginalFit
from bayes_fmri.models.spatial.adaptive import AdaptiveMap
from bayes_fmri.models.spatial.basis import ChebyshevBasis, EigenBasis
from bayes_fmri.models.spatial.estimates import estimate_contrasts, unit_errors
from benchmarks.spatial import Brain
from models import spatial_groups

GRID = np.indices((16, 16)).reshape(2, -1).T.astype(float)
GRAPH, RADIUS = Graph.from_coords(GRID), np.linalg.norm(GRID - 8, axis=1)
BUMP = 0.8 * np.exp(-(RADIUS**2) / 18)


def error(estimate):
    return float(np.mean((np.asarray(estimate) - BUMP) ** 2))


def fitted_map(basis_of=EigenBasis):
    rng = np.random.default_rng(0)
    scale = rng.uniform(0.8, 1.2, 256)
    estimate, *errors = 0.2 * scale * rng.normal(size=(11, 256))
    basis = basis_of(GRAPH, scale)
    return AdaptiveMap.fit(basis, 8.0, scale, BUMP + estimate, 0.2 * scale, np.array(errors))


@pytest.mark.parametrize("shape", ["disc", "bump"])
def test_intervals_hold_at_a_focal_effect(shape):
    table = pd.DataFrame(spatial_groups.planted(shape, seed) for seed in range(5)).mean()
    assert table["covered at the peak"] > 0.85
    assert table["false share"] < 0.08
    assert table["error over the mean's"] < 0.25
    assert table["found"] >= table["found by t tests"]


def test_an_empty_map_in_smooth_noise_shrinks_to_zero_and_has_no_discovery():
    brain = Brain.ball(8)
    graph, rng = Graph.from_mask(brain.image), np.random.default_rng(0)
    maps = [brain.fields(rng, (10,), 7) + 0.5 * rng.normal(size=(10, 1)) for _ in range(12)]
    table = pd.DataFrame(spatial_groups.flipped(it, graph, 0) for it in maps).mean()
    assert table["maps with a discovery"] <= 2 / 12
    assert table["error over the mean's"] < 0.4


def test_summaries_are_those_of_the_mixture_of_student_ts():
    posterior = fitted_map()
    means = posterior.gains @ posterior.parts * posterior.scale
    scales = np.sqrt(posterior.gains @ posterior.noise) * posterior.scale
    each = stats.t(posterior.freedom[:, None], means, scales)
    mean, second, above = (
        (posterior.weights * it).sum(axis=0) for it in (means, each.var() + means**2, each.sf(0.2))
    )
    np.testing.assert_allclose(posterior.mean, mean, atol=1e-10)
    expected = np.sqrt(second - mean**2), above, 1 - above
    np.testing.assert_allclose(posterior.summarize(0.2), expected, atol=1e-4)


def test_sparse_products_give_what_eigenvectors_give():
    exact, sparse = fitted_map(), fitted_map(lambda *given: ChebyshevBasis(*given, 1))
    sd = exact.summarize(0)[0]
    assert abs((sparse.mean - exact.mean) / sd).max() < 0.02
    np.testing.assert_allclose(sparse.summarize(0)[0], sd, rtol=0.02)


def test_error_maps_are_the_terms_of_the_sandwich_estimator():
    rng, person = np.random.default_rng(0), np.repeat(np.arange(8), 10)
    rating = rng.normal(size=(8, 10))
    rating = (rating - rating.mean(axis=1, keepdims=True)).ravel()
    X = rng.normal(size=(80, 256)) + rng.normal(size=(8, 256))[person] * rating[:, None]
    table = pd.DataFrame({"subject": person, "rating": rating})
    system = HierarchicalNormal(covariates="rating", spatial=GRAPH).fit(X, table).spatial_.system
    residuals = X - np.outer(rating, rating @ X / (rating @ rating))
    expected = (rating[:, None] * residuals).reshape(8, 10, -1).sum(axis=1) / (rating @ rating)
    fixed = MarginalFit.at_centre(system).solution.fixed
    found = unit_errors(system, fixed, np.array([0, system.basis.scale[0]]), np.arange(256))
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("n_people", [1, 2])
def test_too_few_people_take_the_error_spectrum_from_their_trials(n_people):
    X = BUMP + np.random.default_rng(0).normal(size=(24, 256))
    result = HierarchicalNormal(spatial=GRAPH).fit(X, np.arange(24) % n_people).contrast()
    assert error(result["mean"]) < 0.4 * error(X.mean(axis=0))
    assert np.mean(abs(result["mean"] - BUMP) < 1.96 * result["sd"]) > 0.9


@pytest.mark.parametrize("spatial", [GRAPH, Parcels.from_labels(RADIUS.astype(int))])
def test_gaps_and_variance_maps_are_weighed(spatial):
    rng = np.random.default_rng(0)
    sigma = rng.lognormal(-0.5, 0.8, (16, 256))
    X = BUMP + rng.normal(size=sigma.shape) * np.hypot(0.3, sigma)
    X[rng.random(X.shape) < 0.1] = np.nan
    weighed, unweighed, plain = (
        HierarchicalNormal(spatial=it).fit(X, np.arange(16), sigma=known)
        for it, known in [(spatial, sigma), (spatial, None), (None, sigma)]
    )
    result = weighed.contrast()
    assert error(result["mean"]) < 0.7 * error(unweighed.contrast()["mean"])
    assert error(result["mean"]) < 0.4 * error(plain.mu_)
    assert error(weighed.theta_.mean("domain")) < 0.7 * error(plain.mu_)
    assert np.mean(abs(result["mean"] - BUMP) < 1.96 * result["sd"]) > 0.9


def test_gaps_cost_a_decoder_with_a_covariate_little():
    rng, (person, y, _) = np.random.default_rng(0), np.indices((8, 2, 6)).reshape(3, -1)
    table = pd.DataFrame({"subject": person, "motion": rng.normal(size=96)})
    X = 100 + 3 * rng.normal(size=(8, 256))[person] + rng.normal(size=(96, 256))
    X += np.outer(y + table["motion"], BUMP)
    gappy = np.where(rng.random(X.shape) < 0.1, np.nan, X)
    whole, model = (
        HierarchicalGNB(covariates="motion", spatial=GRAPH).fit(it, y, table) for it in (X, gappy)
    )
    for contrast in ("1 - 0", "motion"):
        assert error(model.contrast(contrast)["mean"]) < 2 * error(whole.contrast(contrast)["mean"])
    assert float(abs(model.theta_ - whole.theta_).mean()) < 0.15
    assert np.mean(model.predict(X, table) == y) > 0.95


def test_class_means_and_slopes_agree_with_their_contrasts():
    rng, (person, y, _) = np.random.default_rng(0), np.indices((8, 2, 3)).reshape(3, -1)
    table = pd.DataFrame({"subject": person, "motion": rng.normal(size=48)})
    X = rng.normal(500, 100, 256) + np.outer(y, BUMP) + rng.normal(size=(48, 256))
    model = HierarchicalGNB(covariates="motion", spatial=GRAPH).fit(X, y, table)
    mu, beta = model.mu_.values, model.beta_.values
    np.testing.assert_allclose(mu[1] - mu[0], model.contrast("1 - 0")["mean"], atol=1e-3)
    plain = HierarchicalGNB(covariates="motion").fit(X, y, table).contrast([0.5, 0.5])
    np.testing.assert_allclose(mu.mean(axis=0), plain["mean"], atol=0.05)
    np.testing.assert_allclose(beta[0], model.contrast("motion")["mean"])


def smooth_maps(rng, count):
    maps = gaussian_filter(rng.normal(size=(count, 16, 16)), 1.5, axes=(1, 2), mode="wrap")
    return maps.reshape(count, -1) / maps.std()


def slopes_differ(rng):
    person, rating = np.repeat(np.arange(16), 20), rng.normal(size=320)
    X = rng.normal(size=(320, 256)) + 0.5 * smooth_maps(rng, 16)[person] * rating[:, None]
    return X, pd.DataFrame({"subject": person, "x": rating}), "x"


def a_small_group_varies_more(rng):
    group = np.repeat([0, 1], [40, 10])
    X = smooth_maps(rng, 50) * np.where(group, 1.2, 0.3)[:, None]
    return X, pd.DataFrame({"subject": np.arange(50), "x": np.array(["a", "b"])[group]}), "x"


def sites_differ(rng):
    site, age = np.arange(40) % 2, rng.normal(size=40)
    X = 0.7 * smooth_maps(rng, 40) + rng.normal(size=(2, 256))[site]
    return X, pd.DataFrame({"site": site, "x": age}), "x + (1 | site)"


@pytest.mark.parametrize("design", [slopes_differ, a_small_group_varies_more, sites_differ])
def test_the_terms_of_the_design_bear_on_spatial_contrasts(design):
    rng, rows = np.random.default_rng(0), []
    for _ in range(3):
        X, table, formula = design(rng)
        x = table["x"].to_numpy()
        name, x = ("x[b]", x == "b") if x.dtype == object else ("x", x)
        model = HierarchicalNormal(formula=formula, spatial=GRAPH)
        null, found = (
            model.fit(X + size * np.outer(x, BUMP), table).contrast(name) for size in (0, 2)
        )
        covered = abs(found["mean"] - 2 * BUMP) < 1.96 * found["sd"]
        rows.append(
            [null["discovery"].any(), covered.mean(), found["discovery"][RADIUS < 2].mean()]
        )
    any_false, covered, power = np.array(rows, float).mean(axis=0)
    assert any_false <= 1 / 3
    assert covered > 0.9
    assert power > 0.6


def test_a_stated_random_slope_is_fitted_saved_and_kept_from_pymc(tmp_path):
    X, table, _ = slopes_differ(np.random.default_rng(0))
    X += np.outer(table["x"], BUMP)
    stated, chosen = (
        HierarchicalNormal(formula=formula, spatial=GRAPH).fit(X, table)
        for formula in ("x + (1 + x | subject)", "x")
    )
    stated.save(tmp_path / "model.nc")
    for model in (stated, load(tmp_path / "model.nc")):
        assert model.formula_ == chosen.formula_
        np.testing.assert_allclose(model.contrast("x")["sd"], chosen.contrast("x")["sd"], rtol=1e-3)
    with pytest.raises(ValueError, match="no random slope"):
        stated.to_pymc(features=[0])


def test_a_new_site_is_less_certain_than_those_in_hand():
    X, table, formula = sites_differ(np.random.default_rng(0))
    model = HierarchicalNormal(formula=formula, spatial=GRAPH).fit(X + 20 * BUMP, table)
    here, new = (float(model.contrast(new_sites=it)["sd"].median()) for it in (False, True))
    assert new > 1.5 * here


@pytest.mark.parametrize("smoothing", [0, 0.8])
def test_each_persons_intervals_hold_where_people_differ_most(smoothing):
    table = pd.DataFrame(spatial_groups.people("bump", k, smoothing, 1) for k in range(2)).mean()
    assert table["peak"] > max(0.85, table["stationary peak"] + 0.05)
    assert 0.92 < table["whole map"] < 0.97
    assert table["squared error"] < table["stationary squared error"]


@pytest.mark.parametrize("n_people", [1, 6])
def test_predictions_are_the_adaptive_maps(n_people):
    X, person = BUMP + np.random.default_rng(0).normal(size=(24, 256)), np.arange(24) % n_people
    model = HierarchicalNormal(spatial=GRAPH).fit(X, person)
    np.testing.assert_allclose(model.predict([0, 9]), [model.theta_[0], model.mu_], atol=1e-6)
    np.testing.assert_allclose(model.mu_sd_, model.contrast()["sd"])
    if n_people == 1:
        assert float((model.theta_sd_ / model.mu_sd_).median()) == pytest.approx(1, abs=0.1)


def test_each_term_has_its_own_amplitude_in_an_unbalanced_design():
    """Offsets are large everywhere, and people's class effects differ only at the bump."""
    rng, (person, y, _) = np.random.default_rng(0), np.indices((10, 2, 8)).reshape(3, -1)
    effects = BUMP * rng.normal(1, 1.5, (10, 1)) * (RADIUS < 4)
    theta = 3 * rng.normal(size=(10, 1, 256)) + effects[:, None] * [[0], [1]]
    kept = rng.random(len(y)) < 0.8
    X = theta[person, y] + rng.normal(size=(len(y), 256))
    model = HierarchicalGNB(spatial=GRAPH).fit(X[kept], y[kept], person[kept])
    fit, adaptive = model.spatial_, model.theta_.values - theta
    stationary = fit.estimate("theta").reshape(theta.shape) - theta
    assert np.mean(np.diff(adaptive, axis=1) ** 2) < 0.8 * np.mean(np.diff(stationary, axis=1) ** 2)
    covered = abs(adaptive) < 1.96 * fit.population("theta_sd").reshape(theta.shape)
    assert 0.93 < covered.mean() < 0.98
    assert covered[..., RADIUS < 2].mean() > 0.9


@pytest.mark.parametrize("is_between", [False, True])
def test_classes_judged_together_agree_with_each_one_alone(is_between):
    rng, (person, y, _) = np.random.default_rng(0), np.indices((12, 4, 2)).reshape(3, -1)
    y = person % 4 if is_between else y
    X = rng.normal(size=(96, 256)) + rng.normal(size=(12, 4, 256))[person, y] * (1 + y[:, None] / 2)
    system, live = HierarchicalGNB().fit(X, y, person).means_fit_.system, np.arange(256)
    rows = np.eye(4) - 0.25
    for row, together in zip(rows, estimate_contrasts(system, rows, live, False, 1), strict=True):
        (alone,) = estimate_contrasts(system, row[None], live, False, 1)
        assert abs((together.mean - alone.mean) / alone.standard_error).max() < 0.1
        np.testing.assert_allclose(together.standard_error, alone.standard_error, rtol=0.05)
        np.testing.assert_allclose(together.errors, alone.errors)
