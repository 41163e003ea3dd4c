"""Heavy tails between people, and draws and PyMC forms that are those of ``contrast``'s model."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from bayes_fmri import Graph, compare_map_mcmc, load
from bayes_fmri.models import HierarchicalGNB, HierarchicalNormal


def study(kind, width=6, size=30.0):
    """A model, the arguments of its fit and a contrast. The first unit has an artefact."""
    rng, hit = np.random.default_rng(0), size * (np.arange(width) % 10 == 0)
    n_rows = 6 if kind in ("slopes", "runs") else 1
    unit, x = np.repeat(np.arange(16), n_rows), rng.normal(size=16 * n_rows)
    table = pd.DataFrame({"x": x, "group": np.where(unit % 8 < 5, "a", "b")})
    own = rng.normal(size=(16, width)) * np.where(np.arange(16) % 8 < 5, 1, 2)[:, None]
    own[0] += hit
    X, sigma = own[unit], None
    formula, contrast = ("group", "group") if "groups" in kind else (None, None)
    if kind == "slopes":
        X = X * x[:, None] + rng.normal(size=(16, width))[unit]
        formula, contrast = "group * x + (1 + x | subject)", "group[b]:x"
    if n_rows > 1:
        X = X + rng.normal(size=X.shape)
    if "sigma" in kind:
        sigma = rng.lognormal(-0.5, 0.3, X.shape)
        X = np.where(rng.random(X.shape) < 0.05, np.nan, X + sigma * rng.normal(size=X.shape))
    if "rows" not in kind:
        table["run" if kind == "runs" else "subject"] = unit
    labels = table.assign(subject=1) if kind == "runs" else table
    labels = labels if formula else labels.drop(columns=["x", "group"])
    return (
        HierarchicalNormal(formula=formula),
        (X, labels if labels.size else None, sigma),
        contrast,
    )


KINDS = ["people", "rows", "runs", "sigma", "sigma rows", "groups", "groups rows", "slopes"]


def drawn(posterior, contrast):
    posterior = posterior["posterior"]
    name = {"group": "group[b]"}.get(contrast, contrast)
    return posterior["beta"].sel(covariate=name) if contrast else posterior["mu"]


@pytest.mark.parametrize("kind", KINDS)
def test_draws_estimates_and_files_agree_with_the_contrast(kind, tmp_path):
    model, data, contrast = study(kind, 70)
    maps = model.fit(*data).contrast(contrast)
    posterior = model.sample(features=range(9), draws=2000, chains=2, random_state=0)
    draws, some = (
        drawn(posterior, contrast).stack(all=("chain", "draw")),
        maps.isel(feature=slice(9)),
    )
    assert_allclose((draws.mean("all") - some["mean"]) / some["sd"], 0, atol=0.1)
    assert_allclose(draws.std("all"), some["sd"], rtol=0.1)
    table = compare_map_mcmc(model, posterior).table
    assert table.loc["beta" if contrast else "mu", "max_abs_diff"] < 0.15
    assert ("tau_ratio" in table.index) == bool(contrast)
    assert posterior["posterior"]["theta"].shape[2:] == (len(model.theta_), 9)
    model.save(tmp_path / "model.nc")
    assert load(tmp_path / "model.nc").contrast(contrast).equals(maps)


def test_draws_of_sites_leave_out_the_rows_within_them():
    rng, site = np.random.default_rng(0), np.arange(60) % 5
    y = 3 * rng.normal(size=5)[site] + rng.normal(size=60)
    model = HierarchicalNormal(effects="site").fit(y, {"site": site})
    table = compare_map_mcmc(model, model.sample(y, {"site": site}, random_state=0)).table
    assert table.loc["theta", "parameters"] == 5
    assert table.loc["theta", "max_abs_diff"] < 0.2


@pytest.mark.parametrize("kind", ["sigma", "slopes"])
def test_spatial_draws_and_the_adaptive_model_agree_with_the_contrast(kind):
    model, data, contrast = study(kind, 60)
    model.set_params(spatial=Graph.from_coords(np.arange(60.0))).fit(*data)
    maps, name = model.contrast(contrast).isel(feature=slice(5)), "beta" if contrast else "mu"
    posterior = model.sample(features=range(5), random_state=0)
    stated = pm.draw(
        model.to_pymc(adaptive=True, features=range(5))[name], 4000, 0, mode="FAST_COMPILE"
    )
    for draws in (drawn(posterior, contrast).values, stated[:, -1] if contrast else stated):
        assert_allclose(
            (draws.reshape(-1, 5).mean(axis=0) - maps["mean"]) / maps["sd"], 0, atol=0.1
        )
        assert_allclose(draws.reshape(-1, 5).std(axis=0), maps["sd"], rtol=0.1)
    table = compare_map_mcmc(model, posterior).table
    assert table.loc[name, "sd_ratio"] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("kind", ["sigma rows", "slopes"])
def test_the_marginal_pymc_model_has_the_fits_mode(kind):
    model, data, _ = study(kind, 2)
    marginal, fit = model.fit(*data).to_pymc(), model._of_units_.means_fit_
    sizes = [marginal.initial_point()[v.name].size // 2 for v in marginal.value_vars]
    names = [v.name for v in marginal.value_vars if "noise" not in v.name]
    sizes = [size for size, v in zip(sizes, marginal.value_vars, strict=True) if v.name in names]
    point = dict(zip(names, np.split(fit.solution.log_ratios, np.cumsum(sizes)), strict=False))
    point["noise_log__"] = np.log(fit.solution.noise / fit.system.prior.noise_guess)
    point = {name: point[name].reshape(v.shape) for name, v in marginal.initial_point().items()}
    assert_allclose(marginal.compile_dlogp(mode="FAST_COMPILE")(point), 0, atol=0.02)


def test_the_explicit_model_has_a_tau_per_group_and_a_mixture_of_normal_and_t():
    model, (X, labels, _), _ = study("groups", 3)
    explicit = model.fit(X[:, 0], labels).to_pymc(X[:, 0], labels)
    tails, z = model.means_fit_.system.tails, np.linspace(-40, 5, 16)
    density = pm.logp(explicit["subject_standardized"], z).eval(mode="FAST_COMPILE")
    wide = stats.t.pdf(z, 2, scale=2 * tails.reach)
    assert_allclose(np.exp(density), (1 - tails.shares) * stats.norm.pdf(z) + tails.shares * wide)
    given = {"subject_standardized": z, "mu": 0.0, "tau": 2.0, "tau_ratio": np.array([3.0])}
    theta = explicit["theta"].eval({explicit[n]: v for n, v in given.items()}, mode="FAST_COMPILE")
    assert_allclose(theta, z * np.where(labels["group"] == "a", 2, 6))


@pytest.mark.parametrize("kind", KINDS)
def test_an_artefact_moves_no_mean_and_widens_no_interval(kind):
    (model, clean, contrast), spoilt = study(kind, 1500, 0.0), study(kind, 1500)[1]
    before, after = (model.fit(*data).contrast(contrast) for data in (clean, spoilt))
    assert 0.92 < np.mean(abs(after["probability"] - 0.5) < 0.475) < 0.975
    before, after = (one.isel(feature=slice(0, None, 10)) for one in (before, after))
    assert abs((after["mean"] - before["mean"]).mean()) < 0.1 * before["sd"].mean()
    assert after["sd"].mean() < 1.2 * before["sd"].mean()


@pytest.mark.parametrize("spatial", [None, Graph.from_coords(np.arange(300.0))])
def test_an_artefact_neither_makes_nor_hides_an_effect(spatial):
    rng, (person, y) = np.random.default_rng(0), np.indices((14, 2)).reshape(2, -1)
    X = rng.normal(size=(28, 300)) + 2.5 * np.outer(y, np.arange(300) < 60)
    X[1, 30:90] -= 40
    model = HierarchicalGNB(spatial=spatial).fit(X, y, person)
    for control in ("fdr", "fwe"):
        found = model.contrast("1 - 0", control=control, n_permutations=199, random_state=0)
        clean, hidden, made = found["discovery"].values[:90].reshape(3, -1).sum(axis=1)
        assert hidden > 0.7 * clean > 10
        assert made <= 2


@pytest.mark.parametrize("kind", ["lognormal", "rare events"])
def test_the_tail_of_a_skewed_population_is_part_of_its_mean(kind):
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(30, 500)) if kind == "lognormal" else rng.random((30, 500)) < 0.05
    assert HierarchicalNormal().fit(1.0 * X).mu_.mean() == pytest.approx(X.mean(), rel=0.03)


def test_each_feature_of_a_map_may_lean_its_own_way():
    sides = (-1) ** np.arange(400)
    X = np.random.default_rng(0).lognormal(size=(50, 400))
    assert (HierarchicalNormal().fit(X * sides).mu_ * sides).mean() == pytest.approx(X.mean(), 0.02)


@pytest.mark.parametrize("n_features", [1, 20])
@pytest.mark.parametrize("kind", ["lognormal", "either side", "rare events"])
def test_so_it_is_with_a_few_features(kind, n_features):
    rng, shape = np.random.default_rng(0), (200, n_features)
    X = 1.0 * (rng.random(shape) < 0.03) if kind == "rare events" else rng.lognormal(size=shape)
    X *= (-1) ** np.arange(n_features) if kind == "either side" else 1
    assert_allclose(HierarchicalNormal().fit(X, np.arange(200)).mu_, X.mean(axis=0), rtol=1e-3)


def test_an_artefact_in_a_single_feature_is_no_skew():
    values = np.append(np.random.default_rng(0).normal(size=39), 40)
    model = HierarchicalNormal().fit(values, np.arange(40))
    assert model.mu_.item() == pytest.approx(values[:-1].mean(), abs=0.05)


def test_an_outlier_keeps_their_own_mean_and_student_t_people_their_coverage():
    rng, person = np.random.default_rng(0), np.repeat(np.arange(20), 10)
    own = rng.standard_t(3, (20, 1500))
    own[0, :100] = 50
    model = HierarchicalNormal().fit(own[person] + rng.normal(size=(200, 1500)), person)
    assert_allclose(model.theta_[0, :100], 50, atol=1.3)
    assert_allclose(model.predict([0, 99])[0], model.theta_[0], atol=1e-6)
    maps = model.contrast().isel(feature=slice(100, None))
    assert 0.93 < np.mean(abs(maps["probability"] - 0.5) < 0.475) < 0.97
    assert maps["mean"].std() < stats.tstd(own[:, 100:].mean(axis=0))


@pytest.mark.parametrize("spatial", [None, Graph.from_mask(np.ones((3, 3, 3), bool))])
@pytest.mark.parametrize("sigma", [None, 0.5])
def test_a_voxel_without_values_or_with_one_is_not_known_exactly(spatial, sigma):
    rng = np.random.default_rng(0)
    X, table = rng.normal(size=(12, 27)), {"subject": np.arange(12), "age": rng.normal(size=12)}
    X[:, 0], X[1:, 1] = np.nan, np.nan
    model = HierarchicalNormal(formula="age", spatial=spatial).fit(X, table, sigma)
    maps = model.contrast("age")
    assert np.isnan(maps["mean"][0])
    assert not (maps["sd"] == 0).any()
    for predicted in model.predict(table, return_std=True):
        assert np.isnan(predicted[:, 0]).all()
        assert np.isnan(predicted[1:, 1]).all() == (spatial is None)  # One value has no slope.
        assert np.isfinite(predicted[:, 2:]).all()


def test_known_errors_let_no_single_voxel_set_the_design():
    model, (X, table, _), contrast = study("slopes", size=0.0)
    sigma = np.random.default_rng(1).uniform(0.5, 1.5, X.shape)
    X[1:, 0] = np.nan
    found = []
    for unit in (1, 1e-6, 3e6):
        model.fit(X * unit, table, sigma * unit)
        maps = model.contrast(contrast, control="fwe", n_permutations=19, random_state=0)
        found.append(np.array([model.mu_ / unit, maps["mean"] / unit, maps["t"]])[:, 1:])
    assert np.isfinite(found).all()
    assert_allclose(found[1:], [found[0]] * 2, atol=1e-3)
