"""Searchlights against the estimators themselves, peers, and noise."""

import numpy as np
import pandas as pd
import pytest
from nibabel import Nifti1Image
from scipy import stats
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.naive_bayes import GaussianNB

from bayes_fmri import Graph, cross_validate, group_accuracy, searchlight
from bayes_fmri.evaluation import crossnobis
from bayes_fmri.evaluation.local_decoders import LocalLDA
from bayes_fmri.evaluation.neighbourhoods import Neighbourhoods
from bayes_fmri.models import HierarchicalGNB, HierarchicalLDA
from bayes_fmri.models.calibration.calibrator import Calibration
from bayes_fmri.models.hierarchy.batch import Examples
from bayes_fmri.models.lda.covariance import NoiseRoot
from bayes_fmri.models.lda.means import Means
from bayes_fmri.models.lda.rules import Rules

BOX = np.ones((5, 4, 4))
NEAR = cdist(np.argwhere(BOX), np.argwhere(BOX)) <= 1.5


def study(seed, people=4, runs=3, classes=3, repeats=3, effect=0.4, features=80):
    """Noise at the level of the person, the run, the run's condition and the trial."""
    rng = np.random.default_rng(seed)
    subject, run, y, _ = np.indices((people, runs, classes, repeats)).reshape(4, -1)
    X = rng.normal(size=(len(y), features)) + 0.5 * rng.normal(size=(people, features))[subject]
    X += 0.5 * rng.normal(size=(people, runs, features))[subject, run]
    X += 0.5 * rng.normal(size=(people, runs, classes, features))[subject, run, y]
    patterns = rng.normal(size=(classes, features)) + rng.normal(size=(people, classes, features))
    X += effect * patterns[subject, y]
    index = pd.MultiIndex.from_arrays([subject, run], names=["subject", "run"])
    return pd.DataFrame(X, index), y


def awkward(seed):
    """Unequal classes, a flat feature, gaps, and a person who lacks a class."""
    X, y = study(seed)
    rng, subject = np.random.default_rng(seed), X.index.get_level_values("subject")
    X = X.mask(rng.random(X.shape) < 0.01) * 1e3 + 1e6
    X.loc[subject == 2, :20], X[40] = np.nan, 3.0
    kept = (rng.random(len(y)) < 0.85) & ~((subject == 1) & (y == 0))
    return X[kept], y[kept]


@pytest.mark.parametrize("leave_out", ["run", "subject"])
@pytest.mark.parametrize("method", ["marginal", "pooled", "peb"])
def test_naive_bayes_predicts_as_it_does_with_the_other_features_missing(method, leave_out):
    X, y = awkward(0)
    estimator = HierarchicalGNB(method, priors="uniform")
    result = searchlight(estimator, X, y, mask=BOX, radius=1.5, leave_out=leave_out)
    for fold, (train, test) in enumerate(result.folds[::2]):
        model, found = clone(estimator).fit(X.iloc[train], y[train]), result.predicted
        found = found[result.held_out.folds == 2 * fold]
        model.usual_examples_ = None  # An example's gain is judged once, from all its features.
        for centre in range(0, 80, 7):
            inside = X.iloc[test] * np.where(NEAR[centre], 1, np.nan)
            has_data = inside.drop(columns=40).notna().any(axis=1).to_numpy()
            np.testing.assert_array_equal(found[:, centre] >= 0, has_data)
            np.testing.assert_array_equal(found[has_data, centre], model.predict(inside)[has_data])


@pytest.mark.parametrize("first", [0, 2])
def test_people_fitted_separately_get_their_own_naive_bayes(first):
    X, y = (one[first:-1] for one in study(0, people=2))
    result = searchlight(HierarchicalGNB(), X, y, mask=BOX, radius=1.5, separately=True)
    train, test = (rows[X.index.codes[0][rows] == 0] for rows in result.folds[1])
    model = HierarchicalGNB(priors="uniform").fit(X.iloc[train], y[train])
    model.usual_examples_, found = None, result.predicted[np.isin(result.held_out.rows, test)]
    for centre in range(0, 80, 4):
        inside = X.iloc[test] * np.where(NEAR[centre], 1, np.nan)
        np.testing.assert_array_equal(found[:, centre], model.predict(inside))


@pytest.mark.parametrize("estimator", [HierarchicalGNB(), HierarchicalLDA()])
def test_studies_that_ran_different_conditions_choose_among_their_own(estimator):
    X, y = study(0, classes=4, effect=1)
    first = X.index.codes[0] < 2
    X, y = X[first == (y < 2)], y[first == (y < 2)]
    labels, atlas = pd.DataFrame({"study": y // 2}), 1 + np.indices(BOX.shape)[0]
    result = searchlight(estimator, X, y, domains=labels, mask=BOX, atlas=atlas)
    assert (result.predicted // 2 == y[result.held_out.rows, None] // 2).all()
    assert result.neighbourhoods.regions.tolist() == (np.arange(80) // 16).tolist()
    assert result.accuracy.min() > 0.9


def test_a_diagnosis_is_scored_between_people():
    rng, group = np.random.default_rng(0), np.arange(60) < 20
    X = rng.normal(size=(60, 40)) + 1.5 * np.outer(group, np.arange(40) < 5)
    result = searchlight(HierarchicalGNB(), X, group, mask=np.ones(40), radius=2)
    inference = group_accuracy(result, n_permutations=499)
    assert {1, 2, 3} <= set(np.flatnonzero(inference["discovery"])) <= set(range(7))
    np.testing.assert_allclose(inference["mean"], result.accuracy)
    assert inference["prevalence"].isnull().all()


@pytest.mark.parametrize(("radius", "rows"), [(1.5, slice(None)), (4, slice(27))])
def test_lda_predicts_by_the_estimators_rules_on_the_spheres_features(radius, rows):
    X, y = (one[rows] for one in study(1))
    X = X.mask(np.random.default_rng(1).random(X.shape) < 0.02)
    X, y = X[4:], y[4:]
    result = searchlight(HierarchicalLDA(), X, y, mask=BOX, radius=radius)
    (train, test), n_equal = result.folds[0], 0
    whole = LocalLDA().fit(X.iloc[train], y[train])
    domains, ones = X.index.codes[0][test].astype(np.intp), np.ones(len(test))
    for centre in range(0, 80, 5):
        inside = np.flatnonzero(cdist(np.argwhere(BOX), np.argwhere(BOX))[centre] <= radius)
        own = {k: v if "variance" in k else v[..., inside] for k, v in vars(whole.means_).items()}
        covariance = NoiseRoot(whole.residuals_[:, inside].copy()).to_covariance(
            whole.scale_[inside], len(inside) / (len(inside) + len(train)), len(train)
        )
        rules = Rules.build(
            Means(**own), np.unique(domains), covariance, Calibration(0.0), len(inside)
        )
        values = np.ascontiguousarray(X.to_numpy()[test][:, inside])
        examples = Examples(values, domains, 0 * domains, np.empty((len(test), 0)), ones, ones)
        same = (
            rules.score(examples, covariance, 1)[0].argmax(1)
            == result.predicted[: len(test), centre]
        )
        complete = ~np.isnan(values).any(axis=1)
        assert same[complete].all()
        n_equal += same.sum()
    assert n_equal > 0.97 * 16 * len(test)


def test_any_estimator_gives_what_cross_validate_gives_on_each_region():
    X, y = study(2)
    kept = ~((X.index.codes[0] == 1) & (y == 0)) & (np.arange(len(y)) % 7 > 0)
    X, y, atlas = X[kept], y[kept], np.arange(80) // 30
    result = searchlight(GaussianNB(), X, y, atlas=atlas)
    assert result.accuracy["region"].values.tolist() == [1, 2]
    expected = cross_validate(GaussianNB(), X.loc[:, atlas == 2], y)
    assert result.accuracy.sel(region=2) == pytest.approx(
        expected.table["balanced_accuracy"].item()
    )
    counts = pd.crosstab(*expected.predictions[["truth", "predicted"]].to_numpy().T)
    np.testing.assert_array_equal(result.confusion(2), counts)
    assert result.confusion(2, subject=1).loc[0].sum() == 0
    np.testing.assert_allclose(
        result.per_subject.sel(region=2)[[0, 2, 3]],
        expected.per_subject["balanced_accuracy"].iloc[[0, 2, 3]],
    )
    maps, single = group_accuracy(result, control=None).sel(region=2), group_accuracy(expected)
    assert [single[name] for name in maps] == pytest.approx(
        [float(maps[n]) for n in maps], nan_ok=True
    )


def test_spheres_are_nilearns_on_an_oblique_grid_with_a_lone_voxel():
    from nilearn.decoding import SearchLight

    affine = np.array([[2, 0.5, 0, 0], [0, -3, 0, 5], [0.3, 0, 2.5, 0], [0, 0, 0, 1]])
    inside = np.zeros((7, 3, 2))
    inside[:3], inside[6, 0, 0] = 1, 1
    mask, (X, y) = Nifti1Image(inside, affine), study(3, people=1, features=19)
    result = searchlight(GaussianNB(), X, y, mask=mask, radius=4, n_jobs=2)
    images = Graph.from_mask(mask).to_image(X.to_numpy())
    peer = SearchLight(mask, radius=4, estimator=GaussianNB(), cv=result.folds, scoring="accuracy")
    np.testing.assert_allclose(
        result.to_image().get_fdata(), peer.fit(images, y).scores_, atol=1e-6
    )


def test_the_radius_holds_on_uneven_points_and_does_not_jump_a_fold():
    def members(graph, radius):
        where = Neighbourhoods.read(np.empty((0, len(graph))), graph, radius, None)
        return where.members(slice(None)).toarray() > 0

    points = np.random.default_rng(0).normal(size=(80, 3)) ** 3
    found = members(Graph.from_coords(points, radius=100).subgraph(range(10, 80)), 3)
    np.testing.assert_array_equal(
        found, np.linalg.norm(points[10:, None] - points[10:], axis=2) <= 3
    )
    # Two banks, 2 mm apart, that meet 9 mm down.
    banks = [(0, depth) for depth in range(10)] + [(2, depth) for depth in range(9, -1, -1)]
    vertices = [(x, y, z) for x, z in banks for y in (0, 1)]
    strip = Graph.from_mesh(vertices, np.arange(38)[:, None] + np.arange(3))
    assert np.flatnonzero(members(strip, 3)[0]).tolist() == [0, 1, 2, 3, 4, 5, 6]


def test_sums_slide_through_a_large_mask_and_along_a_surface():
    rng = np.random.default_rng(4)
    ring = Graph.from_adjacency(np.roll(np.eye(9), 1, 0) + np.roll(np.eye(9), -1, 0))
    members = Neighbourhoods.read(np.empty((0, 9)), ring, 2.5, None).members(slice(1, 2))
    assert members.indices.tolist() == [0, 1, 2, 3, 8]
    mask = rng.random((36, 34, 32)) < 0.9
    where = Neighbourhoods.read(np.empty((0, mask.sum())), mask, 2, None)
    values = rng.integers(100, size=mask.sum())
    assert len(where.changes) > 1
    for part, span, steps, fresh in where.changes:
        sums = pd.Series(steps @ values[span]).groupby(fresh.cumsum()).cumsum()
        np.testing.assert_array_equal(sums, where.members(part) @ values)


@pytest.mark.parametrize("estimator", [HierarchicalGNB(), HierarchicalLDA()])
def test_a_planted_region_and_its_prevalence_are_recovered(estimator):
    X, y = study(5, people=12, runs=8, classes=2, repeats=2, effect=0, features=60)
    rng, subject = np.random.default_rng(5), X.index.codes[0]
    own = rng.choice([-3, 3], (12, 6)) * (np.arange(12) < 9)[:, None]
    X.iloc[:, 20:26] += own[subject] * y[:, None]
    X.loc[subject == 0, 50:] = np.nan
    result = searchlight(estimator, X, y, mask=np.ones(60), radius=3, separately=True)
    assert result.per_subject.isnull().sum("subject").values.tolist() == [0] * 53 + [1] * 7
    for control in ("fwe", "tfce"):
        group = group_accuracy(result, control=control, n_permutations=499)
        assert {22, 23} <= set(np.flatnonzero(group["discovery"])) <= set(range(15, 31))
    assert group["prevalence_low"][22] < 0.75 < group["prevalence_high"][22]
    assert group["prevalence"][22] == pytest.approx(0.75, abs=0.1)
    assert group["prevalence"][35:].median() == 0
    if isinstance(estimator, HierarchicalGNB):
        assert len(result.plot(group, bg_img=None, display_mode="z", cut_coords=[0]).texts) == 3


@pytest.mark.parametrize("leave_out", ["run", "subject"])
def test_intervals_cover_chance_although_people_train_each_other(leave_out):
    X, y = study(6, people=10, runs=8, classes=2, effect=0, features=3000)
    result = searchlight(
        HierarchicalGNB(), X, y, atlas=1 + np.arange(3000) // 6, leave_out=leave_out
    )
    group = group_accuracy(result, n_permutations=499)
    assert 0.93 < ((group["low"] < 0.5) & (group["high"] > 0.5)).mean() < 0.998
    assert group["n_significant"].mean() < 0.05 * 10
    assert not group["discovery"].any()


@pytest.mark.parametrize("shared", ["family", "stimulus", "site"])
def test_intervals_cover_chance_when_people_share_noise_that_goes_with_the_class(shared):
    rng, rows = np.random.default_rng(0), np.arange(96)
    person, group, y = {
        "family": (rows, rows // 6, rows // 6 % 2),
        "stimulus": (rows // 12, rows % 12, rows % 2),
        # People of the commoner class have one scan, and the others four.
        "site": (np.where(rows % 24 < 16, rows, rows // 4 * 4), rows // 48, rows % 24 < 16),
    }[shared]
    y = y ^ (group == 1) if shared == "site" else y
    X = rng.normal(size=(96, 900)) + 3 * rng.normal(size=(16, 900))[group]
    labels, atlas = pd.DataFrame({"subject": person, shared: group}), 1 + np.arange(900) // 3
    result = searchlight(HierarchicalGNB(), X, y, domains=labels, atlas=atlas, cv=2)
    group = group_accuracy(result, n_permutations=199)
    assert ((group["low"] < 0.5) & (group["high"] > 0.5)).mean() > 0.9
    np.testing.assert_allclose(group["mean"], result.accuracy)
    assert not group["discovery"].any()


def test_a_persons_own_test_has_the_variance_of_a_shuffle():
    X, y = study(7, people=1, runs=2, classes=4)
    result = searchlight(GaussianNB(), X, y, atlas=np.ones(80))
    held_out, predicted = result.held_out, result.predicted[:, 0]
    traces = []
    for fold in (0, 1):
        truth, own = held_out.truth[held_out.folds == fold], predicted[held_out.folds == fold]

        def hits(order, truth=truth, own=own):
            return np.sum(order[truth] == own)

        test = stats.permutation_test([np.arange(4)], hits, permutation_type="pairings")
        traces.append(
            [test.statistic - test.null_distribution.mean(), test.null_distribution.var()]
        )
    excess, variance = np.sum(traces, axis=0)
    assert held_out.z_scores(result.predicted, 0 * y).item() == pytest.approx(
        excess / variance**0.5
    )


@pytest.mark.parametrize("whiten", [False, True])
def test_distances_are_rsatoolboxs(whiten):
    rsatoolbox = pytest.importorskip("rsatoolbox")
    X, y = (one[1:] for one in study(8, people=2, classes=4))
    found = crossnobis(X, y, atlas=1 + (np.arange(80) >= 10), whiten=whiten)
    own, y = X.loc[0], y[: len(X.loc[0])]
    for region, columns in ((1, slice(10)), (2, slice(10, None))):
        part, noise = own.iloc[:, columns], None
        if whiten:
            residuals = part - part.groupby([part.index, y]).transform("mean")
            covariance = residuals.T.to_numpy() @ residuals.to_numpy() / (len(y) - 12)
            share = len(covariance) / (len(covariance) + len(y) - 12)
            noise = np.linalg.inv((1 - share) * covariance + share * np.diag(np.diag(covariance)))
        labels = {"condition": y, "run": own.index.to_numpy()}
        dataset = rsatoolbox.data.Dataset(part.to_numpy(), obs_descriptors=labels)
        expected = rsatoolbox.rdm.calc_rdm(dataset, "crossnobis", "condition", noise, "run")
        ours = rsatoolbox.rdm.RDMs(found.sel(region=region).values)
        np.testing.assert_allclose(ours.get_matrices()[0], expected.get_matrices()[0])


@pytest.mark.parametrize("repeats", [1, 3])
def test_distances_between_conditions_that_do_not_differ_average_zero(repeats):
    X, y = study(9, people=4, runs=2, repeats=repeats, effect=0, features=1200)
    X.iloc[0, 0] = np.nan
    found = crossnobis(X[:-repeats], y[:-repeats], atlas=1 + np.arange(1200) // 12)
    assert found[-1, 0].isnull().values.tolist() == [False, True, True]
    assert stats.ttest_1samp(found.mean("pair").values.ravel(), 0).pvalue > 0.005


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": BOX, "radius": 0.5}, "must reach the next voxel"),
        ({"mask": BOX[1:]}, "mask has 64 voxels but X has 80"),
        ({}, "mask="),
        ({"mask": BOX, "atlas": BOX[1:]}, "not the mask's"),
        ({"atlas": [1, 2]}, "atlas has 2 labels"),
        ({"mask": BOX, "separately": True, "leave_out": "subject"}, "subject 0 with fewer"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        searchlight(HierarchicalGNB(), *study(0), **options)


def test_what_cannot_be_inferred_is_named():
    with pytest.raises(TypeError, match="needs a classifier"):
        searchlight(Ridge(), *study(0), mask=BOX)
    with pytest.raises(ValueError, match="spatial= spans the whole map"):
        searchlight(HierarchicalGNB(spatial=Graph.from_mask(BOX)), *study(0), mask=BOX)
    result = searchlight(HierarchicalGNB(), *study(0, classes=2), mask=BOX, radius=1)
    with pytest.raises(ValueError, match="too few units to test accuracy over people"):
        group_accuracy(result)
    assert group_accuracy(result, control=None)["prevalence"].isnull().all()


@pytest.mark.parametrize("effect", [0, 0.3, 1.5])
def test_one_estimate_a_run_gives_distances_in_units_of_the_noise(effect):
    rng, (runs, y) = np.random.default_rng(0), np.indices((8, 10)).reshape(2, -1)
    noise = rng.normal(size=(80, 400)) + rng.normal(size=(8, 400))[runs]
    X = 3 * (noise + effect * rng.normal(size=(10, 400))[y])
    found = crossnobis(X, y, runs=runs, atlas=1 + np.arange(400) // 5)
    # Inverting an estimated covariance adds about a tenth here.
    assert found.mean().item() == pytest.approx(2.2 * effect**2, rel=0.05, abs=0.02)


def test_a_stray_repeat_does_not_swamp_crossnobis():
    rng, (runs, y) = np.random.default_rng(0), np.indices((6, 4)).reshape(2, -1)
    runs, y = np.append(runs, 0), np.append(y, 0)
    X = rng.normal(size=(len(y), 100)) + rng.normal(size=(4, 100))[y]
    plain, repeated = (
        crossnobis(X[:n], y[:n], runs=runs[:n], atlas=np.ones(100)) for n in (24, 25)
    )
    np.testing.assert_allclose(repeated, plain, rtol=0.2)
