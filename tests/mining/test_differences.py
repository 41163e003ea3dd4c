from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import sparse, stats
from scipy.sparse.csgraph import connected_components

from bayes_fmri import Scans
from bayes_fmri.data import simulate_scans
from bayes_fmri.inference.clusters import Neighbours
from bayes_fmri.mining import (
    TransientFeatures,
    compare_across_settings,
    compare_networks,
    compare_support,
    group_support,
    mine_groups,
    split_blocks,
)
from mining.stationary_series import stationary_series
from tests.mining.test_statistics import at_most_nominal


def relabelled(scans, **columns):
    return Scans(scans.series, tr=scans.tr, metadata=scans.metadata.assign(**columns))


def test_differences_match_t_tests_and_find_the_planted_group():
    scans = simulate_scans(24, diagnosis_effect=1, same_static=True, random_state=0).scans
    table = compare_support(scans, "diagnosis", 30, 5, 0.9, n_permutations=4999, random_state=0)
    assert table["p_corrected"].is_monotonic_increasing
    found = table[table["p_corrected"] < 0.05]
    assert set(found["kind"]) == {"group", "dynamic pair"}
    assert all(max(group) < 4 for group in found["regions"])
    best = table[table["kind"] == "dynamic pair"].iloc[0]
    assert best["p_corrected"] < 0.01 and best["difference"] > 0
    features = TransientFeatures(30, threshold=0.9, features="pairs").fit_transform(scans)
    excess = features[f"pair{best['regions']}"].to_numpy()
    assert best["t"] == pytest.approx(stats.ttest_ind(excess[::2], excess[1::2]).statistic)
    support = group_support(scans, best["regions"], threshold=0.9, fraction=True)
    assert best["mean_control"] == pytest.approx(support.to_numpy()[::2].mean())

    paired = relabelled(scans, subject=np.arange(24) // 2)
    options = {"levels": ["patient", "control"], "groups": best["regions"], "static": False}
    table = compare_support(paired, "diagnosis", 30, threshold=0.9, **options)
    assert table.attrs["paired"]
    assert table["t"].item() == pytest.approx(stats.ttest_rel(excess[1::2], excess[::2]).statistic)
    with pytest.warns(UserWarning, match="1 of 12 people have only one value"):
        compare_support(paired[1:], "diagnosis", **options)


def test_site_imbalance_and_repeated_scans_make_no_difference():
    rejected, naive = [], []
    for seed in range(12):
        people = simulate_scans(
            24, 150, 5, groups=[], n_sites=2, site_effect=1.5, random_state=seed
        ).scans
        ill = np.where(people.metadata["site"] == "site-1", np.arange(24) > 1, np.arange(24) < 4)
        scans = relabelled(people, diagnosis=ill)[np.repeat(np.arange(24), 2)]
        for results, within in (rejected, "site"), (naive, None):
            table = compare_support(
                scans,
                "diagnosis",
                within=within,
                n_surrogates=1,
                n_permutations=99,
                random_state=0,
                n_jobs=1,
            )
            results.append(table["p_corrected"].min() <= 0.05)
    assert at_most_nominal(rejected, 0.05) and not at_most_nominal(naive, 0.05)


def test_sites_and_people_are_found_under_their_usual_names():
    scans = simulate_scans(12, n_sites=2, diagnosis_effect=0.5, random_state=0).scans
    about = scans.metadata.assign(subject=scans.metadata.groupby("site").cumcount() // 4)
    about["subject"] = about["subject"].astype(str) + about["diagnosis"]

    def compare(metadata, **options):
        renamed = Scans(scans.series, scans.tr, metadata=metadata)
        return compare_support(renamed, "diagnosis", n_permutations=19, random_state=0, **options)

    expected = compare(about, effects="site/subject")
    for names in {"site": "SITE_ID", "subject": "participant_id"}, {"site": "study"}:
        effects = "/".join(names.get(name, name) for name in ("site", "subject"))
        pd.testing.assert_frame_equal(
            compare(about.rename(columns=names), effects=effects), expected
        )
    apart = about.assign(subject=about["site"] + about["subject"])
    renamed = apart.rename(columns={"site": "place", "subject": "who"})
    pd.testing.assert_frame_equal(compare(renamed, person="who", within="place"), expected)
    for options in {}, {"within": None}:
        with pytest.raises(ValueError, match="repeats across 'site'"):
            compare(about, **options)


@pytest.mark.parametrize(
    ("place", "options"),
    [
        ("scanner", {}),
        ("site", {"effects": "site + subject"}),
        ("site", {"person": "subject", "within": None}),
    ],
)
def test_someone_scanned_at_two_places_counts_once(place, options):
    noise = np.random.default_rng(0).standard_normal((24, 5, 5))
    about = pd.DataFrame({"subject": np.arange(24) // 2, place: [1, 2] * 12})
    about["ill"] = about["subject"] < 6
    twice = compare_networks(noise + noise.mT, "ill", about, random_state=0, **options)
    means = (noise + noise.mT).reshape(12, 2, 5, 5).mean(axis=1)
    once = compare_networks(means, "ill", about[::2].drop(columns=place), random_state=0)
    pd.testing.assert_frame_equal(twice, once)
    assert compare_networks(noise + noise.mT, place, about, **options).attrs["paired"]


@pytest.mark.parametrize("gap", ["volumes", "region", "stretch"])
def test_missing_values_in_one_group_do_not_pass_for_fewer_episodes(gap):
    scans = simulate_scans(40, 300, 4, groups=[(0, 1)], smoothing=3, random_state=0).scans
    rng, series = np.random.default_rng(0), [values.copy() for values in scans]
    blank = [(rng.random(300) < 0.04) & (scan < 20) for scan in range(40)]
    for values, volumes in zip(series[:20], blank, strict=False):
        if gap == "stretch":
            values[:100, 0] = np.nan
        else:
            values[volumes, : 1 if gap == "region" else None] = np.nan
    gaps = Scans(series, metadata={"gaps": np.arange(40) < 20})
    table = compare_support(gaps, "gaps", groups=[(0, 1)], static=False, random_state=0)
    assert abs(table["t"][0]) < 2.5 and table["mean_True"][0] > 0.2
    if gap == "volumes":
        pd.testing.assert_frame_equal(mine_groups(gaps), mine_groups(Scans(series, censor=blank)))


def test_a_region_that_some_scans_lack_makes_no_difference():
    scans = simulate_scans(20, random_state=0).scans
    series = [values.copy() for values in scans]
    lacking = np.flatnonzero(scans.metadata["diagnosis"] == "patient")[:6]
    for scan, value in zip(lacking, [np.nan, 0] * 3, strict=True):
        series[scan][:, 0] = value
    gaps = Scans(series, scans.tr, metadata=scans.metadata)
    tables = [
        compare_support(each, "diagnosis", 30, threshold=0.7, max_size=2, n_permutations=19)
        .set_index(["kind", "regions"])
        .drop(columns="p_corrected")
        for each in (gaps, scans[np.setdiff1d(np.arange(20), lacking)], scans)
    ]
    for (kind, regions), values in tables[0].iterrows():
        expected = tables[1 if 0 in regions else 2].loc[[(kind, regions)]].iloc[0]
        # A scan's surrogates are seeded by all of its regions.
        same = slice(None if 0 in regions or kind == "static pair" else 3)
        np.testing.assert_allclose(values[same], expected[same], rtol=1e-5, atol=1e-7)


def test_blocks_with_numbered_conditions_and_with_no_volumes():
    scans = simulate_scans(4, 200, random_state=0).scans
    events = pd.DataFrame({"onset": [100], "duration": 150, "trial_type": 1})
    assert "mean_1" in compare_support(split_blocks(scans, events), "trial_type", n_permutations=9)
    for wrong in events.assign(duration=0), events.assign(onset=100_000):
        with pytest.raises(ValueError, match="all would count as rest"):
            split_blocks(scans, wrong)


def test_task_blocks_are_compared_within_person():
    series = np.random.default_rng(0).standard_normal((12, 160, 4))
    series[:, 40:120, 1] += 3 * series[:, 40:120, 0]
    pieces = split_blocks(Scans(series, tr=2), pd.DataFrame({"onset": [80], "duration": [160]}))
    table = compare_support(pieces, "trial_type", levels=["task", "rest"], random_state=0)
    assert table.attrs["paired"]
    assert table.loc[0, ["kind", "regions"]].tolist() == ["static pair", (0, 1)]
    assert table["difference"][0] == pytest.approx(0.9**0.5, abs=0.1)
    assert table["p_corrected"][0] < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "group"}, "'group' is not among"),
        ({"by": "subject"}, "two of the labels"),
        ({"by": "diagnosis", "within": "diagnosis"}, "cannot be told apart"),
        ({"by": "diagnosis", "within": "scanner"}, "'scanner' is not among"),
    ],
)
def test_bad_designs_name_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        compare_support(simulate_scans(8, n_sites=2, random_state=0).scans, **options)


def test_a_static_difference_is_not_called_dynamic():
    rng = np.random.default_rng(0)
    series = [stationary_series("AR(1)", 200, 4, False, rng) for _ in range(40)]
    for values in series[::2]:
        values[:, 1] += values[:, 0]
    scans = Scans(series, metadata={"group": ["a", "b"] * 20})
    for threshold in 0.7, "1.5sd":
        table = compare_support(scans, "group", threshold=threshold, random_state=0, n_jobs=1)
        assert set(table.loc[table["p_corrected"] < 0.05, "kind"]) == {"static pair"}
        dynamic = table[table["kind"] != "static pair"]
        parts = dynamic["difference"] + dynamic["explained"]
        np.testing.assert_allclose(parts, dynamic["mean_a"] - dynamic["mean_b"], atol=1e-6)


def test_a_transient_difference_is_found_and_survives_neighbouring_settings():
    scans = simulate_scans(
        30, 400, 6, groups=[(0, 1)], diagnosis_effect=1, same_static=True, random_state=0
    ).scans
    options = {"n_surrogates": 3, "n_permutations": 99, "random_state": 0, "n_jobs": 1}
    table = compare_across_settings(scans, "diagnosis", 30, **options)
    assert (table["kind"][0], table["regions"][0]) == ("dynamic pair", (0, 1))
    stricter = compare_support(scans, "diagnosis", 45, threshold="2sd", **options)
    row = stricter[(stricter["regions"] == (0, 1)) & (stricter["kind"] == "dynamic pair")]
    assert table["45, 2sd"][0] == row["p_corrected"].item()
    assert table["survives"][0] == ((table.iloc[0, 3:-1] <= 0.05).sum() - 1) / 8 > 0.5


def test_anticorrelated_episodes_are_compared():
    scans = simulate_scans(
        30, 400, 4, groups=[(0, 1)], diagnosis_effect=1, same_static=True, random_state=0
    ).scans
    scans = scans.with_series(values * [1, -1, 1, 1] for values in scans)
    best = compare_support(scans, "diagnosis", 30, threshold=-0.9, random_state=0).iloc[0]
    assert best[["kind", "regions", "opposed", "p_corrected"]].tolist() == [
        "dynamic pair",
        (0, 1),
        (1,),
        0.001,
    ]


def connectomes(n_scans, n_regions, rng):
    noise = rng.standard_normal((n_scans, n_regions, n_regions))
    return (noise + noise.mT) / 2**0.5


@pytest.mark.parametrize("paired", [False, True])
def test_slopes_with_covariates_and_gaps_are_those_of_least_squares(paired):
    rng = np.random.default_rng(0)
    about = pd.DataFrame({"score": rng.normal(size=60), "sex": rng.choice([*"FM"], 60)})
    about = about.assign(motion=about["score"] + rng.normal(size=60), site=np.arange(60) // 30)
    about["subject"] = np.arange(60) // (3 if paired else 1)
    matrices = connectomes(60, 3, rng)
    matrices[[1, 7, 40], 0, 1] = matrices[[1, 7, 40], 1, 0] = np.nan
    table = compare_networks(
        matrices, "score", about, covariates=["motion", "sex"], n_permutations=9
    )
    nuisance = f"motion + sex + C({'subject' if paired else 'site'})"
    assert table.attrs["paired"] == paired
    for row in table.itertuples():
        data = about.assign(edge=matrices[:, *row.regions]).dropna()
        fit = smf.ols(f"edge ~ score + {nuisance}", data).fit()
        assert row.slope == pytest.approx(fit.params["score"])
        products = np.prod(
            [smf.ols(f"{n} ~ {nuisance}", data).fit().resid for n in ("edge", "score")], 0
        )
        score = products.sum() / np.linalg.norm(products)
        assert row.t == pytest.approx(score * np.sqrt(fit.df_resid / (len(data) - score**2)))


def test_a_few_repeat_visits_leave_a_number_between_people():
    rng = np.random.default_rng(0)
    about = {"subject": np.arange(24) % 20, "score": rng.normal(size=24)}
    matrices = connectomes(24, 2, rng)
    table = compare_networks(matrices, "score", about, n_permutations=9)
    means = pd.DataFrame(about).assign(edge=matrices[:, 0, 1]).groupby("subject").mean()
    assert table["slope"][0] == pytest.approx(np.polyfit(means["score"], means["edge"], 1)[0])


def test_a_few_changed_diagnoses_leave_it_between_people_but_dropouts_do_not():
    matrices, people = connectomes(30, 2, np.random.default_rng(0)), np.arange(30) % 24
    converted = {"subject": people, "y": (people % 2 == 1) ^ (np.arange(30) > 27)}
    assert not compare_networks(matrices, "y", converted, n_permutations=9).attrs["paired"]
    with pytest.warns(UserWarning, match="18 of 24 people have only one value"):
        table = compare_networks(matrices, "y", {"subject": people, "y": np.arange(30) > 23})
    assert table.attrs["paired"]


def test_columns_that_were_not_named_are_not_adjusted_for():
    rng, ill = np.random.default_rng(0), np.arange(80) % 2
    matrices = connectomes(80, 3, rng) + 1.5 * ill[:, None, None]
    about = pd.DataFrame(rng.integers(4, size=(80, 40))).add_prefix("answer").assign(y=ill)
    about["medication"] = ill * (rng.random(80) < 0.6)
    about["symptoms"] = rng.integers(20, size=80) + 10 * ill
    plain, found = (
        compare_networks(matrices, "y", one, random_state=0) for one in (about[["y"]], about)
    )
    pd.testing.assert_frame_equal(
        *(t.set_index("regions").sort_index() for t in (plain, found)), atol=0.01
    )


@pytest.mark.parametrize(("n_swapped", "difference"), [(5, 0), (1, -4.5)])
def test_a_crossover_is_adjusted_for_its_order(n_swapped, difference):
    person, visit = np.indices((20, 2)).reshape(2, -1)
    matrices = connectomes(40, 2, np.random.default_rng(0)) / 10 + 5 * visit[:, None, None]
    about = {"subject": person, "visit": visit, "y": visit ^ (person < n_swapped)}
    table = compare_networks(matrices, "y", about, n_permutations=9)
    assert table["difference"][0] == pytest.approx(difference, abs=0.2)


def test_rounding_is_no_asymmetry():
    matrices = connectomes(8, 3, np.random.default_rng(0))
    matrices[0, [0, 1], [1, 0]] = 1e-8, -1e-8
    assert len(compare_networks(matrices, "y", {"y": range(8)}, n_permutations=9)) == 3


def test_a_misspelt_argument_is_refused_also_without_a_search():
    with pytest.raises(TypeError, match="'covariate'"):
        compare_support(simulate_scans(4).scans, "diagnosis", groups=[(0, 1)], covariate="age")


def rejects(matrices, about, **options):
    options = {"control": "fwe", "n_permutations": 19, "random_state": 0, "n_jobs": 1} | options
    return compare_networks(matrices, "y", about, **options)["p_corrected"].min() <= 0.05


def test_covariates_and_families_make_no_difference():
    rng, results = np.random.default_rng(0), []
    for _ in range(30):
        motion, family = rng.normal(size=48), np.arange(48) // 4
        moved = connectomes(48, 5, rng) + motion[:, None, None]
        about = {"y": motion + rng.normal(size=48), "motion": motion}
        alike = connectomes(48, 5, rng) + 2 * connectomes(12, 5, rng)[family]
        results.append([
            rejects(moved, about, covariates="motion", control="tfce"),
            rejects(alike, {"y": family % 2, "family": family}),
            rejects(alike, {"y": (family % 2 == 1) ^ (np.arange(48) % 9 == 0), "family": family}),
            rejects(moved, about, control="tfce"),
            rejects(alike, {"y": family % 2}),
        ])  # fmt: skip
    assert [at_most_nominal(each, 0.05) for each in np.transpose(results)] == [1, 1, 1, 0, 0]


def test_a_small_noisy_group_own_slopes_and_a_new_scanner_make_no_difference():
    rng, results = np.random.default_rng(0), []
    few, person, visit = np.arange(48) < 8, np.arange(48) // 6, np.arange(48) % 6
    scanner = (visit > 2) * (person < 6)
    for _ in range(30):
        noise = connectomes(48, 20, rng)
        slopes = connectomes(8, 20, rng)[person] * visit[:, None, None]
        moved = {"subject": person, "y": visit > 2, "scanner": scanner}
        results.append([
            rejects(noise * (1 + 2 * few[:, None, None]), {"y": few}),
            rejects(noise + slopes, {"subject": person, "y": visit}),
            rejects(noise + 5 * scanner[:, None, None], moved),
        ])  # fmt: skip
    assert all(at_most_nominal(each, 0.05) for each in np.transpose(results))


@pytest.mark.parametrize("control", ["fwe", "tfce", "nbs"])
@pytest.mark.parametrize("people", [np.arange(48), np.arange(24) % 12])
def test_a_noisier_and_skewed_group_makes_no_difference(people, control):
    """The support in few windows: a rare count, less its mean."""
    rng, found = np.random.default_rng(0), []
    windows = np.where(np.arange(len(people)) < 12, 8, 40)[:, None]
    for _ in range(40):
        table = pd.DataFrame(rng.binomial(windows, 0.07, (len(people), 190)) / windows - 0.07)
        about = {"y": windows[:, 0], "subject": people}
        found.append(rejects(table.add_prefix("pair("), about, control=control))
    assert at_most_nominal(found, 0.05)


def components(edges, chosen):
    """The size of each chosen edge's component."""
    graph = sparse.coo_array((np.ones(chosen.sum()), edges[chosen].T), (edges.max() + 1,) * 2)
    labels = connected_components(graph, directed=False)[1][edges[:, 0]]
    return np.bincount(labels, chosen)[labels] * chosen


def test_tfce_is_the_integral_over_all_heights():
    rng = np.random.default_rng(0)
    edges = np.column_stack(np.triu_indices(12, 1))[rng.random(66) < 0.5]
    heights = rng.normal(size=len(edges)).round(1)
    levels = np.unique(np.r_[0, heights.clip(0)])
    expected = sum(
        components(edges, heights >= top) ** 0.5 * (top**3 - bottom**3) / 3
        for bottom, top in pairwise(levels)
    )
    touching = (edges[:, None, :, None] == edges[:, None]).any(axis=(2, 3))
    for graph in Neighbours.from_edges(edges), Neighbours.from_adjacency(touching):
        np.testing.assert_allclose(graph.tfce(heights), expected)
        labels = graph.clusters(heights > 0.6)
        sizes = np.bincount(labels)[labels] * (labels > 0)
        np.testing.assert_array_equal(sizes, components(edges, heights > 0.6))


def test_a_network_of_weak_edges_is_found_where_single_edges_are_not():
    matrices = connectomes(40, 30, np.random.default_rng(0))
    matrices[:20, :8, :8] += 0.9
    about = {"y": np.arange(40) // 20}
    tables = {
        control: compare_networks(matrices, "y", about, control=control, random_state=0)
        for control in ("fwe", "tfce", "nbs")
    }
    hits = {k: t.loc[t["p_corrected"] <= 0.05, "regions"].map(max) < 8 for k, t in tables.items()}
    assert hits["fwe"].sum() < min(hits["tfce"].sum(), hits["nbs"].sum())
    assert hits["tfce"].mean() > 0.8
    edges = np.array(tables["nbs"]["regions"].tolist())
    t = stats.ttest_ind(matrices[:20, *edges.T], matrices[20:, *edges.T]).statistic
    sizes = components(edges, t > 3)
    np.testing.assert_array_equal(tables["nbs"]["network"] == 1, sizes == sizes.max())


def test_features_and_scans_give_one_network():
    scans = simulate_scans(16, 200, 6, groups=[(0, 1, 2)], n_sites=2, random_state=0).scans
    options = {"control": "tfce", "n_permutations": 99, "random_state": 0}
    features = TransientFeatures(features="pairs").fit_transform(scans)
    expected = compare_networks(features, "diagnosis", **options).set_index("regions")
    found = compare_support(scans, "diagnosis", static=False, **options).set_index("regions")
    columns = ["difference", "t", "p_corrected"]
    np.testing.assert_allclose(found.loc[expected.index, columns], expected[columns], atol=1e-5)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda x: np.moveaxis(x, 0, -1), {}, "moveaxis"),
        (np.triu, {}, "symmetric"),
        (np.array, {"covariates": "gappy"}, "'gappy' is missing for 1 scans"),
        (np.array, {"covariates": "twin"}, "leave nothing of 'y'"),
        (np.array, {"control": "fdr"}, "control must be one of"),
    ],
)
def test_bad_networks_name_their_cause(change, options, message):
    about = {"y": np.arange(8.0), "twin": 3 - np.arange(8.0), "gappy": [np.nan, *range(7)]}
    with pytest.raises(ValueError, match=message):
        compare_networks(change(connectomes(8, 4, np.random.default_rng(0))), "y", about, **options)
