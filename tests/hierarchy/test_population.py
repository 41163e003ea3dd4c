"""Contrasts in ordinary group designs: error rates, sites, peers' values, and maps by unit."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import softmax

from bayes_fmri import Graph, load
from bayes_fmri.models import HierarchicalGNB, HierarchicalLDA, HierarchicalNormal
from models.maps_designs import DESIGNS
from tests.hierarchy import naive
from tests.hierarchy.reference.export import table as reference_table


@pytest.mark.parametrize("design", DESIGNS, ids=lambda design: design.__name__)
def test_intervals_hold_and_power_is_the_valid_tests(design):
    effect = np.repeat([1.3, 0.0], [300, 1200])
    model, contrast, p_peer = design(np.random.default_rng(0), 9, effect)
    maps = model.contrast(contrast)
    assert 0.93 < np.mean(abs(maps["probability"][300:] - 0.5) < 0.475) < 0.97
    found, by_peer = maps["discovery"].values, stats.false_discovery_control(p_peer) <= 0.05
    assert stats.binomtest(found[300:].sum(), found.sum(), 0.05, "greater").pvalue > 0.01
    assert found[:300].sum() > by_peer[:300].sum() - 2 * np.sqrt((found != by_peer).sum())


def test_a_contrast_speaks_of_the_sites_in_hand_unless_asked():
    rng = np.random.default_rng(0)
    site, y = np.repeat([0, 1, 2], [40, 80, 120]), np.arange(240) % 2
    offset, own = rng.normal(size=(2, 3, 1500))
    X = rng.normal(size=(240, 1500)) + offset[site] + own[site] * (y[:, None] - 0.5)
    model = HierarchicalGNB(effects="site").fit(X, y, {"site": site})
    for new_sites, truth in {False: own[site].mean(axis=0), True: 0}.items():
        maps = model.contrast("1 - 0", new_sites=new_sites)
        assert 0.92 < np.mean(abs(maps["mean"] - truth) < 1.96 * maps["sd"]) < 0.995
        assert (float(maps["sd"].median()) > 0.5) == new_sites


def test_runs_stay_the_units_through_batches_and_files_until_others_come(tmp_path):
    X, y, run = naive.simulate(0, n_features=30)
    labels, first = pd.DataFrame({"subject": "a", "run": run}), run < 3
    whole = HierarchicalLDA().fit(X, y, labels)
    assert whole.theta_.shape == (1, 2, 30)
    assert whole.formula_ == "condition + (1 | run) + (1 | run:condition)"
    HierarchicalLDA().fit(X[first], y[first], labels[first]).save(tmp_path / "model.nc")
    model = load(tmp_path / "model.nc").partial_fit(X[~first], y[~first], domains=labels[~first])
    as_people = HierarchicalLDA().fit(X, y, run).contrast("1 - 0")
    for one in (whole, model):
        assert_allclose(one.contrast("1 - 0")["sd"], as_people["sd"], rtol=1e-5)
    model.partial_fit(X + 1, y, domains=labels.assign(subject="b"))
    assert model.formula_ == "condition + (1 | subject) + (1 | subject:condition)"


def test_other_classes_do_not_enter_a_contrast():
    X, y, table = naive.make_rows(0, "single", n_classes=4, n_features=6)
    models = [
        HierarchicalGNB().fit(X[rows], y[rows], table["subject"][rows]) for rows in (y < 9, y < 2)
    ]
    assert_allclose(*(model.contrast("1 - 0")["sd"] for model in models))


def test_a_whole_factor_is_calibrated_within_and_between_people():
    rng = np.random.default_rng(0)
    subject, y, _ = np.indices((24, 3, 2)).reshape(3, -1)
    group = np.array(list("abcc"))[subject % 4]
    X = rng.normal(size=(144, 1500)) + 0.6 * rng.normal(size=(24, 3, 1500))[subject, y]
    X += rng.normal(size=(24, 1500))[subject] * np.where(group == "a", 2, 0.5)[:, None]
    model = HierarchicalGNB(covariates="group").fit(X, y, {"subject": subject, "group": group})
    for term in ("condition", "group"):
        assert 0.03 < float((model.contrast(term)["tail"] < 0.05).mean()) < 0.07


def test_permutations_test_the_two_stage_statistics():
    X, table = naive.make_slopes(0, 240, 20)
    model = HierarchicalNormal(formula="group * x").fit(X, table)
    people = table.groupby("subject").indices.values()
    own = np.array([np.polyfit(table["x"].values[rows], X[rows], 1) for rows in people])
    options = {"control": "fwe", "n_permutations": 99, "random_state": 0}
    welch = stats.ttest_ind(own[1::2], own[::2], equal_var=False).statistic
    assert_allclose(model.contrast("group[patient]:x", **options)["t"], welch[0], rtol=1e-3)
    assert_allclose(model.contrast("group[patient]", **options)["t"], welch[1], rtol=1e-3)
    at_mean = own[:, 1] + table["x"].mean() * own[:, 0]
    welch = stats.ttest_ind(at_mean[1::2], at_mean[::2], equal_var=False).statistic
    assert_allclose(model.contrast("group", **options)["t"], welch, rtol=1e-3)
    X[:, 0] = 3.0
    assert np.isnan(model.fit(X, table).contrast("x", **options)["p_corrected"][0])

    X, y, subject = naive.simulate(0, n_subjects=10)
    X[:5, 0], X[(subject == 9) & (y == 0)] = np.nan, np.nan
    cells = pd.DataFrame(X).groupby([y, subject]).mean()
    paired = stats.ttest_rel(cells.loc[1], cells.loc[0], nan_policy="omit").statistic
    found = HierarchicalLDA().fit(X, y, subject).contrast("1 - 0", **options)
    assert_allclose(found["t"], paired, rtol=1e-3)


def test_family_wise_maps_find_a_blob_and_name_what_they_lack():
    X = np.random.default_rng(0).normal(size=(16, 200))
    X[:, 50:70] += 1.1
    model, graph = HierarchicalNormal().fit(X), Graph.from_coords(np.arange(200.0)[:, None])
    options = {"graph": graph, "n_permutations": 199, "random_state": 0}
    alone, enhanced = (model.contrast(control=c, **options)["discovery"] for c in ("fwe", "tfce"))
    assert 0 < alone[50:70].sum() < enhanced[50:70].sum() >= enhanced.sum() - 2
    with pytest.raises(ValueError, match="too few units to test 'mean'"):
        HierarchicalNormal().fit(X[:4]).contrast(control="fwe")
    with pytest.raises(ValueError, match="too few units to test 'True - False'"):
        HierarchicalGNB().fit(X, np.arange(16) < 8).contrast("True - False", control="fwe")


def test_flat_fits_are_those_of_lmertest_and_metafor(real_data):
    reference = pd.read_csv(Path(__file__).parent / "reference" / "reference.csv")
    for (name, formula, term), peer in reference.groupby(["data", "formula", "term"]):
        table, sigma = reference_table(name), None
        if name == "pain21":
            table["study"], sigma = table.index, table.filter(regex=r"^v\d").to_numpy() ** 0.5
        model = HierarchicalNormal(formula=formula, prior="flat")
        model.fit(table[peer["feature"]].to_numpy(), table.filter(regex=r"^(?![xv]\d)"), sigma)
        if term == "Intercept":
            mean, sd = model.mu_, model.mu_sd_
        else:
            mean, sd = (one.sel(covariate=term) for one in (model.beta_, model.beta_sd_))
        assert_allclose((mean - peer["estimate"].values) / sd, 0, atol=1e-3, err_msg=formula)
        assert_allclose(sd, peer["se"], rtol=1e-3, err_msg=formula)


def test_maps_that_are_centred_per_person_are_no_surer():
    X, y, subject = naive.simulate(0, n_features=100, tau=1.0)
    centred = X - pd.DataFrame(X).groupby(subject).transform("mean").to_numpy()
    found = [HierarchicalGNB().fit(one, y, subject).contrast("1 - 0") for one in (X, centred)]
    assert_allclose(found[0]["sd"], found[1]["sd"], rtol=1e-3)


@pytest.mark.parametrize("factor", [1e-2, 1e-4])
def test_one_collapsed_standard_error_makes_no_discovery(factor, tmp_path):
    rng = np.random.default_rng(0)
    errors = np.ones((20, 600))
    errors[0, :200] = factor
    maps = rng.normal(size=errors.shape) + errors * rng.normal(size=errors.shape)
    model = HierarchicalNormal().fit(maps, np.arange(20), sigma=errors)
    found = model.contrast()
    assert np.mean(abs(found["mean"] / found["sd"])[:200] > 2) < 0.09
    assert not found["discovery"].any()
    model.save(tmp_path / "model.nc")
    np.testing.assert_allclose(load(tmp_path / "model.nc").contrast()["sd"], found["sd"])


@pytest.mark.parametrize(("n_people", "n_collapsed"), [(6, 1), (20, 3)])
def test_collapsed_errors_among_few_people_keep_the_error_rate(n_people, n_collapsed):
    rng, errors = np.random.default_rng(2), np.ones((n_people, 6000))
    errors[:n_collapsed, :2000] = 1e-3
    maps = rng.normal(size=errors.shape) + errors * rng.normal(size=errors.shape)
    found = HierarchicalNormal().fit(maps, np.arange(n_people), sigma=errors).contrast()
    assert np.mean(abs(found["probability"].values[:2000] - 0.5) > 0.475) < 0.07


def test_five_people_reach_an_alpha_of_a_tenth():
    model = HierarchicalNormal().fit(np.random.default_rng(0).normal(20, 1, (5, 3)), np.arange(5))
    assert model.contrast(control="fwe", alpha=0.1, random_state=0)["discovery"].any()
    with pytest.raises(ValueError, match="too few units"):
        model.contrast(control="fwe")


@pytest.mark.parametrize("prior", ["empirical", "flat"])
def test_a_level_that_a_feature_lacks_has_no_slope(prior):
    rng, group = np.random.default_rng(0), np.repeat(["a", "b", "c"], 8)
    X, table = rng.normal(size=(24, 4)), {"group": group, "age": rng.normal(size=24)}
    X[group == "c", 0] = X[group == "a", 1] = X[::3, 2] = np.nan
    model = HierarchicalNormal(formula="group + age", prior=prior).fit(X, table)
    expected = {"group[b]": [0, 1, 0, 0], "group[c]": [1, 1, 0, 0], "age": [0, 0, 0, 0]}
    for name, absent in expected.items():
        for values in (
            model.beta_.loc[name],
            model.beta_sd_.loc[name],
            model.contrast(name)["mean"],
        ):
            assert values.isnull().values.tolist() == absent


@pytest.mark.filterwarnings("error")
def test_three_groups_variances_are_integrated_as_on_a_dense_grid():
    rng, group = np.random.default_rng(4), np.repeat(["a", "b", "c"], 8)
    X = rng.normal(size=(24, 4))
    model = HierarchicalNormal(formula="group").fit(X, {"group": group})
    prior = model._unit_system_.prior
    logs = np.stack(np.meshgrid(*[np.linspace(-10, 18, 29)] * 3), axis=-1).reshape(-1, 3, 1)
    log_prior = stats.t.logpdf(logs[..., 0], 4, prior.location, prior.spread).sum(axis=1)
    variances, squares = 1 + np.exp(logs), 8 * X.reshape(3, 8, 4).var(axis=1)
    total, df = prior.noise_squares + (squares / variances).sum(axis=1), prior.noise_df + 21
    log_weights = log_prior[:, None] - 3.5 * np.log(variances).sum(axis=1) - df / 2 * np.log(total)
    variance = softmax(log_weights, axis=0) * variances[:, :2].sum(axis=1) / 8 * total / (df - 2)
    assert_allclose(model.contrast("group[b]")["sd"], variance.sum(axis=0) ** 0.5, rtol=0.02)


@pytest.mark.parametrize("prior", ["empirical", "flat"])
def test_what_needs_a_level_that_a_voxel_lacks_is_nan_there(prior):
    group = np.repeat(["a", "b", "c"], 20)
    table = {"subject": np.arange(60) // 2, "group": group}
    maps = np.random.default_rng(0).normal(np.repeat([0, 5, 10], 20), 0.3, (3, 60)).T
    maps[group == "c", 0] = maps[group == "a", 1] = np.nan
    model = HierarchicalNormal(formula="group", prior=prior).fit(maps, table)
    assert_allclose(model.beta_, [[5, np.nan, 5], [np.nan, np.nan, 10]], atol=0.3)
    for values in model.mu_, model.mu_sd_, model.theta_[0], model.contrast("group")["f"]:
        assert np.isnan(values).values.tolist() == [True, True, False]
    mean, sd = model.predict({"subject": [99], "group": ["c"]}, return_std=True)
    assert_allclose([mean[0], sd[0]], [[np.nan, 10, 10], [np.nan, 0.3, 0.3]], atol=0.15)


def test_a_new_person_is_predicted_with_the_spread_of_their_own_group():
    group = np.repeat(["control", "patient"], [40, 20])
    maps = (
        np.random.default_rng(0).normal(size=(60, 50)) * np.where(group == "patient", 3, 1)[:, None]
    )
    model = HierarchicalNormal(formula="group").fit(maps, {"subject": range(60), "group": group})
    sd = model.predict({"subject": [98, 99], "group": ["patient", "control"]}, return_std=True)[1]
    assert_allclose(sd.mean(axis=1), [3, 1], rtol=0.1)
