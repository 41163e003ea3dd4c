import math

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

from bayes_fmri import Scans
from bayes_fmri.data import simulate_scans
from bayes_fmri.mining import (
    group_overlap,
    group_support,
    mine_groups,
    region_participation,
    retest_correlation,
    stationary_surrogates,
    top_overlap,
)
from bayes_fmri.mining.surrogates import Autoregression
from mining.stationary_series import stationary_series
from tests.mining.series import awkward_scans


def table_of(*groups, n_regions=8):
    table = pd.DataFrame({"regions": list(groups)})
    table.attrs["n_regions"] = n_regions
    return table


def at_most_nominal(rejections, level):
    return np.mean(rejections) <= level + 3 * math.sqrt(level * (1 - level) / len(rejections))


def rejections(null, heavy_tails, n_scans, repeats):
    rng, least = np.random.default_rng(0), []
    for _ in range(repeats):
        scans = [stationary_series("AR(1)", 300, 5, heavy_tails, rng) for _ in range(n_scans)]
        groups = mine_groups(
            scans, 30, 5, 0.7, 2, null=null, n_surrogates=9, random_state=rng, n_jobs=1
        )
        least.append(groups[f"p_{null}"].min())
    return np.array(least) <= 0.1


@pytest.mark.parametrize("heavy_tails", [False, True])
def test_the_default_test_holds_its_family_wise_rate(heavy_tails):
    assert at_most_nominal(rejections("stationary", heavy_tails, 4, 40), 0.1)


def test_the_null_expects_all_the_support_of_a_band_passed_heavy_tailed_cohort():
    """A shortfall in each scan adds up, so a large cohort shows it where a rate would not."""
    rng = np.random.default_rng(0)
    scans = [stationary_series("band-passed", 200, 6, True, rng) for _ in range(400)]
    groups = mine_groups(scans, 30, 5, 0.6, 1, 2, null=True, n_surrogates=3, random_state=0)
    by_scan = group_support(scans, groups, 30, 5, 0.6).sum(axis=1)
    error = stats.sem(by_scan) * len(scans)
    assert abs(groups["support"].sum() - groups["expected"].sum()) < 2 * error


def test_phase_surrogates_alone_fail_on_heavy_tails():
    assert not at_most_nominal(rejections("gaussian", True, 4, 40), 0.1)


def test_planted_groups_are_significant_and_threads_change_nothing():
    scans = simulate_scans(8, groups=[(0, 1, 2)], n_regions=6, random_state=0).scans
    scans = Scans(
        [np.where(np.arange(400)[:, None] == 7, np.nan, x) for x in scans], censor=[[99]] * 8
    )
    options = {
        "threshold": 0.9,
        "min_support": 3,
        "null": True,
        "n_surrogates": 19,
        "random_state": 0,
    }
    groups = mine_groups(scans, **options, n_jobs=1)
    significant = groups[groups["p_stationary"] <= 0.05]
    assert set(significant["regions"]) == {(0, 1), (0, 2), (1, 2), (0, 1, 2)}
    assert (significant["support"] > 2 * significant["expected"]).all()
    pd.testing.assert_frame_equal(mine_groups(scans, **options, n_jobs=3), groups)


def test_surrogates_keep_what_they_claim():
    rng = np.random.default_rng(0)
    values, censor = stationary_series("AR(1)", 4000, 3, True, rng), np.zeros(4000, dtype=bool)
    phases = stationary_surrogates(values, rng)[0]
    np.testing.assert_allclose(np.cov(phases.T), np.cov(values.T))
    model = Autoregression.fit(values, censor, 30)
    # Yule-Walker for the true autocorrelation, with as much white noise added.
    lagged = 0.6 ** np.arange(9)
    expected = np.linalg.solve(linalg.toeplitz(lagged[:-1]) + np.eye(8), lagged[1:])
    np.testing.assert_allclose(-model.polynomial[1:], expected, atol=4 / math.sqrt(4000))
    shuffled = model.reshuffle(rng)
    assert abs(stats.kurtosis(phases)).max() < 0.5 < 1 < stats.kurtosis(shuffled).min()


def test_the_thesis_null_matches_shuffling_the_windows():
    scans, rng = awkward_scans(0, "clean", n_regions=3), np.random.default_rng(0)
    groups = mine_groups(
        scans, 5, 5, 0.1, 1, null="shuffled_windows", n_surrogates=2000, random_state=0
    )
    (triple,) = groups[groups["size"] == 3].itertuples()
    windows = np.arange(groups.attrs["n_windows"]) < groups["support"].to_numpy()[:3, None]
    draws = rng.permuted(np.tile(windows, (2000, 1, 1)), axis=2).all(axis=1).sum(axis=1)
    rate = np.mean(draws >= triple.support)
    assert abs(triple.p_shuffled_windows - rate) < 4 * math.sqrt(2 * max(rate, 1e-3) / 2000)
    assert abs(triple.expected - draws.mean()) < 4 * stats.sem(draws)
    assert (groups.loc[groups["size"] == 2, "p_shuffled_windows"] == 1).all()


def test_overlap_matches_scipy_and_survives_huge_universes():
    first = table_of((0, 1), (0, 2), (1, 2), (0, 1, 2), (3, 4, 5))
    second = table_of((1, 0), (4, 5), (0, 2), (6, 7), (1, 2, 3))
    overlap = group_overlap(first, second)
    assert overlap[["size", "n_first", "n_second", "shared"]].to_numpy().tolist() == [
        [2, 3, 4, 2],
        [3, 2, 1, 0],
    ]
    np.testing.assert_allclose(overlap["p_value"], [stats.hypergeom.sf(1, 28, 3, 4), 1])
    large = table_of(tuple(range(20)), n_regions=400)
    assert group_overlap(large, large)["p_value"][0] * math.comb(400, 20) == pytest.approx(1)

    curve = top_overlap(first, second, size=2)
    np.testing.assert_allclose(curve["overlap"], [1, 1 / 2, 2 / 3])
    np.testing.assert_allclose(curve["chance"], np.array([1, 2, 3]) / 28)
    assert region_participation(first).loc[[0, 5]].to_numpy().tolist() == [[2 / 3, 0.5], [0, 0.5]]


def test_anticorrelated_groups_agree_only_if_their_camps_do():
    first = table_of((0, 1, 2), (0, 1, 2), (0, 1, 3)).assign(opposed=[(2,), (1, 2), (3,)])
    second = table_of((2, 0, 1), (0, 3, 1)).assign(opposed=[(0, 1), (1,)])
    assert group_overlap(first, second).iloc[0, 1:5].tolist() == [3, 2, 1, 6 / (56 * 3)]
    assert top_overlap(first, second)["overlap"].tolist() == [1, 0.5]


def test_retest_matches_people_by_label():
    first, second = (simulate_scans(8, random_state=seed).scans for seed in (0, 1))
    groups = [(0, 1), (0, 1, 2)]
    a, b = group_support(first, groups), group_support(second, groups)
    expected = [stats.pearsonr(a.iloc[1:, column], b.iloc[1:, column])[0] for column in (0, 1)]
    np.testing.assert_allclose(retest_correlation(a, b.iloc[:0:-1, ::-1]), expected)


def test_retest_keeps_apart_the_people_of_sites_that_number_them_alike():
    index = pd.MultiIndex.from_product([["A", "B"], [1, 2, 3]], names=["site", "subject"])
    first, second = (
        pd.DataFrame(np.random.default_rng(seed).random((6, 1)), index) for seed in (0, 1)
    )
    assert retest_correlation(first, second[::-1])[0] == pytest.approx(first[0].corr(second[0]))
