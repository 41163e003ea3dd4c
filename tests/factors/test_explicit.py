"""The explicit PyMC model, and the workflow on its draws."""

import warnings
from dataclasses import replace
from functools import partial

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats
from sklearn.exceptions import ConvergenceWarning

from bayes_fmri import compare_map_mcmc
from bayes_fmri.models import HierarchicalGNB, SparseFactorClassifier, SparseFactorRegressor
from bayes_fmri.models.estimators.factor_sampling import _sampling
from bayes_fmri.models.factors import pointwise
from models.factors_planted_data import as_table, plant, stack, study
from models.factors_sampling import fresh_scores, left_out, prior_studies
from tests.factors import naive
from tests.inference.densities import assert_calibrated

pytestmark = pytest.mark.usefixtures("uncompiled")
UNIT_FIELDS = ("group", "labelled", "whitened")
X, Y = study(60, 40)
TRAIN = as_table(X[:20, :12], Y[:20, :12])


@pytest.fixture(scope="module")
def model():
    return SparseFactorClassifier().fit(*TRAIN)


@pytest.fixture(scope="module")
def posterior(model, uncompiled):
    checks = dict.fromkeys(["log_prior", "prior_predictive", "posterior_predictive"], True)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # Short chains.
        return model.sample(*TRAIN, draws=200, tune=200, chains=2, random_state=0, **checks)


@pytest.fixture(scope="module")
def awkward(uncompiled):
    """A few rows with stimulus ids, gaps and missing targets, and arbitrary parameters."""
    switches = np.array([[1, 1, 1], [1, 1, 0], [1, 1, 1]], bool)
    keys, rng = [("A", name) for name in "abc"], np.random.default_rng(0)
    data = plant(
        1, 80, 12, switches=switches, keys=keys, common_voxels=True, density=0.6, noise=0.5
    )
    (rows, y, domains), ids = stack(data.X, data.y), np.concatenate([*data.stimuli.values()])
    fitted = SparseFactorRegressor().fit(rows, y, domains, ids)
    few = (ids < 4) & (np.arange(240) // 80 + 1 != ids)
    rows[rng.random(rows.shape) < 0.1], y[ids == 2] = np.nan, np.nan
    some = rows[few], y[few], domains["subject"][few], ids[few]
    source = _sampling(fitted, some, features=range(4))
    assert len(source.data.group) == 4 and not source.data.switches.all()
    shapes = {v.name: source.model.named_vars_to_dims[v.name] for v in source.model.free_RVs}
    draw = {
        name: rng.normal(size=[len(source.model.coords[dim]) for dim in dims])
        for name, dims in shapes.items()
    }
    draw["offset_standardized"] -= draw["offset_standardized"].mean(axis=1, keepdims=True)
    return source, draw | {"sigma": np.exp(draw["sigma"] / 3)}


def test_the_explicit_model_is_the_one_in_the_manual(awkward):
    source, draw = awkward
    trials, prior = source.data, source.layout.priors
    model = pm.model.transform.conditioning.remove_value_transforms(source.model)
    names = ["observed", "code", "loadings", "sigma"]
    logps = model.logp([model[name] for name in names], sum=False)
    found = model.compile_fn(
        logps, inputs=model.value_vars, mode="FAST_COMPILE", on_unused_input="ignore"
    )(draw)

    factors = np.hstack([trials.codes, draw["scores"][trials.unit] * trials.switches])
    mean = (draw["mu"] + prior.tau * draw["offset_standardized"].T)[trials.domain]
    values = stats.norm.logpdf(trials.values, mean + factors @ draw["loadings"], draw["sigma"])
    codes = stats.norm.logpdf(trials.whitened, draw["scores"] @ draw["relative_weights"][0].T)
    parts = stats.norm.pdf(draw["loadings"][..., None], 0, draw["sigma"][:, None] * prior.widths)
    loadings = np.log(parts[..., 0] * (1 - prior.density) + parts[..., 1] * prior.density)
    fit, sd = source.layout.model.spaces[0].loadings.prior, source.layout.sd
    precision = (sd / draw["sigma"]) ** 2
    noise = stats.gamma.logpdf(precision, fit.noise_shape, scale=1 / fit.noise_rate[:4])
    noise += np.log(2 * precision / draw["sigma"])
    expected = [np.nansum(values, axis=1), codes[trials.labelled], loadings, noise]
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


@pytest.mark.parametrize("sets", [None, [0, 1, 2], [0, 1, 0]])
def test_log_likelihoods_are_dense_gaussian_conditionals(awkward, sets):
    source, draw = awkward
    trials, rows = source.data, np.arange(len(source.data.unit))
    if sets == [0, 1, 0]:  # A person with two sessions, which no stimuli may tie.
        units = {name: getattr(trials, name)[trials.unit] for name in UNIT_FIELDS}
        draw = draw | {"scores": draw["scores"][trials.unit]}
        trials = replace(trials, unit=rows, **units)
    sets = sets and np.array(sets)[trials.domain]
    members = rows[:, None] if sets is None else [rows[sets == each] for each in np.unique(sets)]
    dense = [naive.left_out_density(trials, source.layout.priors, draw, at) for at in members]
    under = pointwise.DrawLikelihood(source.layout, trials, draw)
    np.testing.assert_allclose(under.log_densities(sets, None), dense)
    by_sites = under.log_densities(
        sets, partial(stats.norm.logpdf, trials.values, scale=draw["sigma"])
    )
    np.testing.assert_allclose(by_sites, dense, atol=1e-3)


@pytest.mark.parametrize("by", [None, "subject"])
def test_a_student_t_log_likelihood_is_the_integral_over_factors_and_offset(uncompiled, by):
    """On two voxels with one factor, where a grid can do both."""
    rows, y = study(6, 10, n_voxels=6, tails=3)
    train = as_table(rows, y)
    source = _sampling(
        SparseFactorClassifier(max_factors=1).fit(*train),
        (*train, None, None),
        features=[0, 1],
        priors={"loadings": pm.Laplace.dist(0, 1.0)},
        likelihood="student_t",
    )
    assert "the priors on sigma, relative_weights" in source.held_fixed(False)
    draw = source.layout.start | {"sigma": np.ones(2), "nu": np.full(2, 3.0)}
    draw["scores"] = (source.data.values - draw["mu"]).mean(axis=1, keepdims=True)
    draw["scores"] /= draw["loadings"][1].mean()
    dims = source.model.named_vars_to_dims
    draws = xr.Dataset({rv.name: (dims[rv.name], draw[rv.name]) for rv in source.model.free_RVs})
    found = source.log_likelihood(draws.expand_dims(chain=[0], draw=[0]), by).values[0, 0]
    errors = found - naive.student_t_densities(source.data, source.layout.priors, draw, bool(by))
    assert abs(errors.mean()) < 0.05 and errors.std() < 0.1


def test_the_fast_path_lies_inside_the_explicit_posterior(model, posterior):
    comparison = compare_map_mcmc(model, posterior)
    assert (comparison.table["mean_abs_diff"] < 0.4).all()
    assert 0.8 < comparison.table.loc["loadings", "sd_ratio"] < 1.25
    assert "the number of factors" in comparison.held_fixed


def test_loo_agrees_with_fresh_trials_and_fresh_people(model, posterior):
    source, draws = _sampling(model, (*TRAIN, None, None)), posterior["posterior"]
    by_person = posterior.copy()
    by_person["log_likelihood"] = source.log_likelihood(draws, "subject").to_dataset(
        name="observed"
    )
    for result, fresh, is_new in [(posterior, np.s_[:20, 12:], 0), (by_person, np.s_[20:, :12], 1)]:
        ours, theirs = (
            left_out(result)[0],
            fresh_scores(model, posterior, X[fresh], Y[fresh], is_new),
        )
        assert abs(ours.mean() - theirs.mean()) < 2 * np.hypot(stats.sem(ours), stats.sem(theirs))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_draws_are_calibrated_on_a_study_from_the_prior():
    """Each voxel is a replicate, but for the free factor's loadings, which share their scale."""
    model, (_, y, subject), [(truth, rows)] = prior_studies(n_voxels=80, n_studies=1)
    options = {"draws": 198, "tune": 150, "chains": 1, "log_likelihood": False, "random_state": 0}
    draws = model.sample(rows, y, subject, **options)["posterior"]
    for name, at in {"sigma": (), "offset_standardized": (..., 0)}.items():
        assert_calibrated(draws[name].values[0, ::2][at], truth[name][at], name)
    assert_calibrated(draws["loadings"].values[0, ::2, 0], truth["loadings"][0], "loadings")


def test_az_compare_prefers_factors_to_independent_features(posterior):
    independent = HierarchicalGNB().fit(*TRAIN).sample(*TRAIN, draws=200, chains=2, random_state=0)
    table = az.compare({"independent": independent, "factors": posterior})
    assert (
        table.index[0] == "factors" and abs(table["elpd_diff"].iloc[1]) > 4 * table["dse"].iloc[1]
    )


def test_predictive_draws_come_from_the_posterior_and_the_prior(posterior):
    values = TRAIN[0].to_numpy()
    copies = np.concatenate(posterior["posterior_predictive"]["observed"].values)
    assert 0.8 < np.std(copies.mean(axis=0) - values) < 1.1  # The noise's SD is 1.
    ratio = posterior["prior_predictive"]["observed"].std("trial").median() / values.std()
    assert 0.5 < ratio < 2
    assert set(posterior["log_prior"].data_vars) == {"sigma", "loadings", "relative_weights"}


def test_the_model_is_built_without_data_or_without_factors(model):
    prior = model.to_pymc(marginalize=False, likelihood="student_t")
    assert not prior.observed_RVs and prior.named_vars_to_dims["loadings"] == ("factor", "feature")
    plain = SparseFactorClassifier(max_factors=0).fit(*TRAIN).to_pymc(*TRAIN)
    assert {v.name for v in plain.free_RVs} == {"sigma", "loadings", "mu", "offset_standardized"}


def test_requests_that_cannot_be_met_are_refused_before_sampling(model):
    for data, options, message in [
        ((), {"likelihood": "student_t"}, "needs the examples"),
        (TRAIN, {"likelihood": "student_t", "marginalize": True}, "Only a normal"),
        (TRAIN, {"log_likelihood": "run"}, r"are \['subject'\]"),
        (TRAIN, {"log_likelihood": True, "marginalize": True}, "marginalize=False"),
        (TRAIN, {"priors": {"tau": pm.HalfNormal.dist()}}, "takes priors for"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.sample(*data, **options)
    with pytest.raises(TypeError, match="mean_hook"):
        model.to_pymc(*TRAIN, mean_hook=abs)
    own = dict(enumerate(X[:2])), dict(enumerate(Y[:2]))
    with pytest.raises(ValueError, match="no loadings yet"):
        SparseFactorClassifier().fit(*own).sample(*own, log_likelihood="subject")


def test_a_person_leaves_with_all_their_sessions(uncompiled):
    labels = {"participant_id": np.arange(240) // 24, "session": np.arange(240) // 12 % 2}
    data = TRAIN[0].to_numpy(), TRAIN[1], labels
    model = SparseFactorClassifier(max_factors=0, effects="participant_id/session").fit(*data)
    source = _sampling(model, (*data, None))
    dims, start = source.model.named_vars_to_dims, source.layout.start
    draws = xr.Dataset({rv.name: (dims[rv.name], start[rv.name]) for rv in source.model.free_RVs})
    found = source.log_likelihood(draws.expand_dims(chain=[0], draw=[0]), "subject")
    assert found["subject"].values.tolist() == [*range(10)] and np.isfinite(found).all()
