import numpy as np
import pytest
import xarray as xr

from bayes_fmri import compare_map_mcmc
from bayes_fmri.inference.summaries import summarize
from bayes_fmri.models import SparseFactorClassifier, SparseFactorRegressor
from models.factors_planted_data import plant
from tests.factors import naive

SWITCHES = np.array([[1, 1, 1], [1, 1, 0]], bool)


@pytest.fixture(scope="module")
def sampled(uncompiled):
    data = plant(0, 150, 40, switches=SWITCHES, density=0.3)
    model = SparseFactorRegressor().fit(data.X, data.y, stimuli=data.stimuli)
    posterior = model.sample(draws=500, tune=300, chains=2, random_state=0)
    return data, model, posterior


def test_the_pymc_likelihood_is_the_dense_gaussian_one():
    """Two subjects who saw overlapping stimuli, some of them without a label."""
    data = plant(1, 60, 8, switches=SWITCHES, density=0.6, noise=0.5)
    labels = np.digitize(data.y["s1"][np.argsort(data.stimuli["s1"])], [-0.5, 0.5]).astype(float)
    labels[::5] = np.nan
    seen = {"s1": np.arange(45), "s2": np.arange(10, 60)}
    X = {key: data.X[key][np.argsort(data.stimuli[key])][ids] for key, ids in seen.items()}
    classifier = SparseFactorClassifier().fit(
        X, {k: labels[v] for k, v in seen.items()}, stimuli=seen
    )
    fitted, pymc_model = classifier.model_, classifier.to_pymc()
    rows = np.full((2, 60, 8), np.nan)
    for own, domain, space, key in zip(rows, fitted.domains, fitted.spaces, X, strict=True):
        offset = domain.mean - domain.centre @ space.loadings.mean
        own[seen[key]] = space.voxels.standardise(X[key]) - offset
    sd = np.concatenate([space.voxels.sd for space in fitted.spaces])

    names = ("likelihood", "loadings", "sigma", "weights")
    outputs = pymc_model.replace_rvs_by_values([pymc_model[name] for name in names])
    evaluate = pymc_model.compile_fn(outputs, inputs=pymc_model.value_vars, mode="FAST_COMPILE")
    rng, gaps = np.random.default_rng(0), []
    shapes = pymc_model.eval_rv_shapes()
    for _ in range(3):
        point = {value.name: rng.normal(size=shapes[value.name]) for value in pymc_model.value_vars}
        likelihood, loadings, sigma, weights = evaluate(point)
        noise = (sigma / sd) ** 2
        dense = naive.tied_log_density(
            np.hsplit(loadings / sd, 2),
            np.split(noise, 2),
            weights[0, :, 2:],
            fitted.groups[0].link.noise,
            fitted.target.encode(labels),
            rows,
        )
        # Each subject's offset takes one degree of freedom from the noise.
        gaps.append(likelihood - dense - np.log(noise).sum() / 2)
    np.testing.assert_allclose(gaps, gaps[0], atol=1e-6)


def test_nuts_agrees_on_predictions_and_covariance(sampled):
    data, model, posterior = sampled
    for key in data.X:
        fast, drawn = (
            model.predict_interval(data.X_test, posterior=p)[key] for p in (None, posterior)
        )
        sd = np.diff(drawn).mean() / (2 * 1.645)
        assert np.sqrt(np.mean((fast - drawn) ** 2)) < 0.15 * sd
        fast, drawn = (model.covariance(key, posterior=p).to_numpy() for p in (None, posterior))
        # The standard error of a covariance from 150 rows.
        error = np.sqrt((np.outer(np.diag(drawn), np.diag(drawn)) + drawn**2) / 150)
        assert np.sqrt(np.mean(((fast - drawn) / error) ** 2)) < 0.3


def test_compare_map_mcmc_finds_the_fast_path_inside_the_posterior(sampled):
    _, model, posterior = sampled
    table = compare_map_mcmc(model, posterior).table
    assert set(table.index) == {"loadings", "sigma", "weights"}
    assert (table["mean_abs_diff"] < 0.4).all() and (table["coverage"] > 0.95).all()
    assert (table["max_r_hat"] < 1.08).all()


def test_the_sds_of_large_loadings_match_the_draws(sampled):
    _, model, posterior = sampled
    draws = posterior["posterior"]["loadings"]
    fast, inclusion = (
        np.hstack([*maps.values()]) for maps in (model.loadings_sd_, model.inclusion_)
    )
    drawn = draws.sel(factor=model.get_feature_names_out()).std(["chain", "draw"]).values
    ratios = fast[inclusion > 0.9] / drawn[inclusion > 0.9]
    assert len(ratios) > 30 and 0.9 < np.median(ratios) < 1.1


def test_alignment_undoes_swapped_and_flipped_factors(sampled):
    _, model, posterior = sampled
    draws = xr.Dataset(
        {name: posterior["posterior"][name] for name in ("loadings", "inclusion", "weights")}
    )
    mixed = draws.copy(deep=True)
    first, second = np.flatnonzero(model._layout().priors.is_on.all(axis=1))[1:]
    order = np.arange(4)
    order[[first, second]] = second, first  # A factor that one subject lacks cannot be swapped.
    for name in mixed:
        values = np.moveaxis(mixed[name].values, mixed[name].get_axis_num("factor"), 1)
        values[1] = values[1, order]
        values[1, 1] *= 1 if name == "inclusion" else -1
    assert summarize(mixed["loadings"])["r_hat"].max() > 1.5
    xr.testing.assert_allclose(model._layout().align(mixed, np.empty(0)), draws)


def test_a_large_model_asks_for_its_rows_and_takes_chosen_features():
    data = plant(0, 40, 700, switches=SWITCHES[:1])
    X, y = data.X["s1"], data.y["s1"]
    model = SparseFactorRegressor().fit(X, y)
    with pytest.raises(ValueError, match=r"sample\(X, y\).*features="):
        model.sample()
    assert model.to_pymc(X, y, features=[5, 699, 3]).coords["feature"] == (5, 699, 3)
