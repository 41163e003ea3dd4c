"""Permutation maps against dense fits, peers and null data."""

import numpy as np
import pytest
from nibabel import Nifti1Image
from scipy import ndimage, stats

from bayes_fmri import Graph
from bayes_fmri.inference import cluster_table, permutation_maps
from bayes_fmri.inference.clusters import Neighbours

GRID = Graph.from_mask(np.ones((7, 6, 5)))


def smooth_noise(rng, n):
    return ndimage.gaussian_filter(rng.normal(size=(n, 7, 6, 5)), (0, 1, 1, 1)).reshape(n, -1)


def two_groups(n_first, n):
    group = (np.arange(n) < n_first).astype(int)
    return group, np.c_[np.ones(n), group]


@pytest.mark.parametrize("scale", [1e-10, 1, 1e10])
def test_statistics_are_students_welchs_and_fishers(scale):
    rng, (group, design) = np.random.default_rng(0), two_groups(6, 18)
    X = scale * (1e6 + rng.normal(size=(18, 70)) * (1 + group[:, None]))
    for groups in (None, group):
        found = permutation_maps(X, design, [0, 1], variance_groups=groups, n_permutations=19)
        expected = stats.ttest_ind(X[:6], X[6:], equal_var=groups is None).statistic
        np.testing.assert_allclose(found.t, expected, atol=1e-4)
        assert found.scheme == ("permutations" if groups is None else "sign flips")
    cells = np.eye(3).repeat(6, axis=0)
    found = permutation_maps(X, cells, [[1, -1, 0], [0, 1, -1], [1, 0, -1]], n_permutations=19)
    expected = stats.f_oneway(*np.split(X / scale - 1e6, 3)).statistic
    np.testing.assert_allclose(found.t**2, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("contrast", [[1, 0, 0], [0, 1, -2]])
def test_a_covariate_is_adjusted_for_and_missing_values_cost_degrees_of_freedom(contrast):
    rng = np.random.default_rng(1)
    design = np.c_[np.ones(20), rng.normal(size=(20, 2)) + 1]
    X = design @ rng.normal(size=(3, 40)) / 3 + rng.normal(size=(20, 40))
    X[:, 10:][rng.random((20, 30)) < 0.2] = np.nan
    X[3:, 38], X[:, 39] = np.nan, 0
    found = permutation_maps(X, design, contrast, alternative="less", n_permutations=19)
    for feature, y in enumerate(X.T[:38]):
        own, y = design[~np.isnan(y)], y[~np.isnan(y)]
        beta, (squares,), *_ = np.linalg.lstsq(own, y)
        spread = contrast @ np.linalg.inv(own.T @ own) @ contrast * squares / (len(y) - 3)
        t = contrast @ beta / np.sqrt(spread)
        expected = np.sign(t) * stats.t.isf(stats.t.sf(abs(t), len(y) - 3), 17)
        assert found.t[feature] == pytest.approx(expected, rel=0.01, abs=1e-4)
    np.testing.assert_array_equal(found.score, -found.t)
    assert np.isnan(found.p_corrected[38:]).all()


@pytest.mark.parametrize("alternative", ["two-sided", "greater", "less"])
@pytest.mark.parametrize("kind", ["samples", "independent"])
def test_p_values_are_those_of_a_full_enumeration(alternative, kind):
    X = np.random.default_rng(2).normal(size=(9, 5))
    X[:4] += np.linspace(-2, 2, 5)
    if kind == "samples":
        every = 1 - 2 * np.indices([2] * 9).reshape(9, -1).T
        t, arguments = stats.ttest_1samp(every[..., None] * X, 0, axis=1).statistic, ()
    else:
        every = np.argsort(np.indices([2] * 9).reshape(9, -1).T, stable=True)
        every = every[np.indices([2] * 9).reshape(9, -1).sum(axis=0) == 5]
        t = stats.ttest_ind(X[every[:, :4]], X[every[:, 4:]], axis=1).statistic
        arguments = two_groups(4, 9)[1], [0, 1]
    t = {"two-sided": abs(t), "greater": t, "less": -t}[alternative]
    expected = (t.max(axis=1)[:, None] >= t[0] - 1e-9).mean(axis=0)
    found = permutation_maps(X, *arguments, alternative=alternative, random_state=0)
    errors = np.sqrt(expected * (1 - expected) / 4999)
    assert (abs(found.p_corrected - expected) <= 4 * errors + 1e-3).all()


def test_tfce_is_the_integral_of_cluster_sizes():
    X = smooth_noise(np.random.default_rng(3), 12)
    found = permutation_maps(X, control="tfce", graph=GRID, n_permutations=19)
    t, expected = found.t.reshape(7, 6, 5), np.zeros((7, 6, 5))
    for side in (t, -t):
        levels = np.unique(side.clip(0))
        for low, high in zip(np.r_[0, levels], levels, strict=False):
            labels = ndimage.label(side >= high)[0]
            expected += (
                (labels > 0) * np.bincount(labels.ravel())[labels] ** 0.5 * (high**3 - low**3)
            )
    np.testing.assert_allclose(found.score, expected.ravel() / 3, rtol=1e-6)


def test_skipping_the_weaker_sign_leaves_the_largest_tfce_exact():
    near = Neighbours.from_adjacency(GRID.adjacency)
    for shift, t in zip(
        np.linspace(-1, 1, 41), smooth_noise(np.random.default_rng(3), 41), strict=True
    ):
        t = (t + shift**3).astype(np.float32)
        assert near.largest_tfce(t, -t) == (near.tfce(t) + near.tfce(-t)).max()


def test_tfce_equals_the_tfce_package():
    tfce = pytest.importorskip("tfce")
    X = smooth_noise(np.random.default_rng(3), 12)
    found = permutation_maps(X, control="tfce", graph=GRID, n_permutations=19)
    expected = tfce.tfce(found.t.reshape(7, 6, 5), connectivity=6).ravel()
    np.testing.assert_allclose(found.score, abs(expected), rtol=1e-5)


@pytest.mark.parametrize("design", ["variable patients", "sites", "gaps and variances"])
def test_null_maps_seldom_have_a_finding(design):
    rng, (group, columns), found = np.random.default_rng(4), two_groups(7, 28), []
    site = np.arange(28) < 10
    for _ in range(150):
        X, options = rng.normal(size=(28, 64)), {}
        if design == "variable patients":
            X, options = 5 + X * (1 + 2 * group[:, None]), {"variance_groups": group}
        elif design == "sites":
            X, options = X + 3 * rng.normal(size=64) * site[:, None], {"blocks": site}
        else:
            options = {"variances": rng.lognormal(0, 1.5, X.shape)}
            X = np.where(rng.random(X.shape) < 0.1, np.nan, X * np.sqrt(0.3 + options["variances"]))
        maps = permutation_maps(X, columns, [0, 1], n_permutations=39, random_state=rng, **options)
        found.append(np.nanmin(maps.p_corrected) <= 0.05)
    assert stats.binomtest(sum(found), 150, 0.05).pvalue > 0.002


def test_a_small_variable_group_keeps_its_own_error_under_the_null_hypothesis():
    rng, (group, design), found = np.random.default_rng(0), two_groups(4, 16), 0
    for _ in range(400):  # An unweighted null fit finds something in 11%.
        X = rng.normal(size=(16, 320)) * (1 + group[:, None] * rng.lognormal(0, 0.5, 320))
        options = {"variance_groups": group, "n_permutations": 19, "random_state": rng}
        found += permutation_maps(X, design, [0, 1], n_jobs=1, **options).p_corrected.min() <= 0.05
    assert stats.binomtest(found, 400, 0.05).pvalue > 0.01


def test_an_artefact_is_replaced_and_a_few_units_large_effect_is_not():
    X = np.random.default_rng(0).normal(size=(40, 50)) + 1
    X[0, :10], X[:2, 10:20] = -40, X[:2, 10:20] + 40
    options = {"robust": True, "n_permutations": 19}
    cleaned = np.vstack([0 * X[0], X[1:]])
    expected = stats.ttest_1samp(np.c_[cleaned[:, :10], X[:, 20:]], 0).statistic
    found = permutation_maps(np.c_[X[:, :10], X[:, 20:]], **options).t
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    found = permutation_maps(X[:, 10:20], two_groups(2, 40)[1], [0, 1], **options).t
    np.testing.assert_allclose(found, stats.ttest_ind(X[:2], X[2:]).statistic[10:20], rtol=1e-3)


def test_variances_and_tfce_add_power_and_sparse_features_take_none():
    rng = np.random.default_rng(5)
    variances = rng.lognormal(0, 2, (20, 210))
    X = 0.5 + rng.normal(size=(20, 210)) * np.sqrt(variances)

    def hits(X, **options):
        found = permutation_maps(X, n_permutations=199, random_state=0, **options)
        return np.sum(found.p_corrected <= 0.05)

    assert hits(X, variances=variances) > 5 * max(hits(X), 1)
    X = 0.6 + rng.normal(size=(20, 210))
    assert hits(X, control="tfce", graph=GRID) > 3 * hits(X)
    sparse = np.where(np.arange(20)[:, None] < 3, rng.normal(size=(20, 100)), np.nan)
    assert hits(np.hstack([X, sparse])) > 0.7 * hits(X) > 0


def test_threads_do_not_change_the_result():
    X, options = smooth_noise(np.random.default_rng(6), 8), {"control": "tfce", "graph": GRID}
    one, two = (
        permutation_maps(X, n_permutations=260, random_state=0, n_jobs=n, **options) for n in (1, 2)
    )
    np.testing.assert_array_equal(one.maxima, two.maxima)
    assert len(one.maxima) == 260


@pytest.mark.parametrize(
    ("n", "options", "message"),
    [
        (5, {}, "too few units to test age.*16 distinct sign flips"),
        (6, {"design": two_groups(3, 6)[1], "contrast": [0, 1]}, "age.*10 distinct orders"),
        (9, {"design": np.ones((9, 2)), "contrast": [0, 1]}, "cannot estimate age"),
        (9, {"design": np.eye(9), "contrast": np.ones(9)}, "too few units to test age"),
        (9, {"design": np.ones((8, 1))}, "a row for each of the 9 maps"),
        (9, {"control": "tfce"}, "needs graph="),
        (9, {"control": "tfce", "graph": GRID}, "each of the 4 features"),
        (9, {"control": "cluster"}, "is not one of"),
        (9, {"n_permutations": 10}, "at least 19"),
        (7, {"alpha": 0.01}, "64 distinct sign flips.*alpha is 0.01"),
        (20, {"alpha": 0.01, "n_permutations": 98}, "at least 99"),
        (9, {"variances": -np.ones(9)}, "negative"),
        (9, {"blocks": [0, 1]}, "blocks has shape"),
    ],
)
def test_bad_input_is_named(n, options, message):
    with pytest.raises(ValueError, match=message):
        permutation_maps(np.random.default_rng(0).normal(size=(n, 4)), term="age", **options)


def test_clusters_and_peaks_are_nilearns():
    from nilearn.reporting import get_clusters_table

    affine = np.array([[-3, 0, 0, 20], [0, 2, 0, -7], [0, 0, 4, 1], [0, 0, 0, 1.0]])
    graph = Graph.from_mask(Nifti1Image(np.ones((7, 6, 5)), affine))
    t = smooth_noise(np.random.default_rng(7), 1)[0] * 10
    table = cluster_table(t, abs(t) > 1.5, graph, columns={"twice": 2 * t})
    expected = get_clusters_table(graph.to_image(t), 1.5, two_sided=True)
    expected = expected[expected["Cluster Size (mm3)"] != ""].sort_values("Peak Stat")
    found = table.query("peak == 1").sort_values("statistic")
    assert len(found) > 2
    np.testing.assert_allclose(found[["x", "y", "z"]], expected[["X", "Y", "Z"]])
    np.testing.assert_allclose(found["volume"], expected["Cluster Size (mm3)"].astype(float))
    np.testing.assert_allclose(table["twice"], 2 * table["statistic"])
    assert table["size"].is_monotonic_decreasing
    assert list(cluster_table(t, t > 99, graph, columns={"twice": t})) == list(table)


def test_peaks_keep_their_distance():
    t, line = np.array([5, 3, 4.5, 3, 3, 3, 4, 3]), Graph.from_mask(np.ones(8))
    assert cluster_table(t, t > 0, line, min_distance=3)["feature"].tolist() == [0, 6]
    assert cluster_table(t, t > 0, line, min_distance=2, n_peaks=2)["feature"].tolist() == [0, 2]
