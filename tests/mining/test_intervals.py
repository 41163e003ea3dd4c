from itertools import combinations

import numpy as np
import pytest

from bayes_fmri import Scans
from bayes_fmri.mining import ShortScanWarning, correlated_intervals, lamina
from bayes_fmri.mining import pairs as pair_tools
from benchmarks.datasets import load_scans
from tests.mining import naive
from tests.mining.series import HAZARDS, awkward_scans


def rows(table):
    return list(table.itertuples(index=False, name=None))


def spans(table):
    return list(zip(table["start"], table["stop"], strict=True))


def twin_tables(scans, length, threshold, below=False, max_global_corr=None):
    windows = naive.window_correlations(scans, length, 1, max_global_corr)
    maximal, disjoint = [], []
    for scan, values in enumerate(scans):
        usable = {start for own, start, _ in windows if own == scan}
        for a, b in combinations(range(scans.n_regions), 2):
            found = naive.maximal_intervals(*values.T[[a, b]], length, threshold, below, usable)
            maximal += [(scan, a, b, *span) for span in found]
            disjoint += [(scan, a, b, *span) for span in naive.longest_disjoint(found)]
    return maximal, disjoint


def test_reference_counts(real_data):
    first_scan = load_scans("song_rest_task", "rest1")[0]
    assert len(correlated_intervals(first_scan, 25, 0.7)) == 625
    assert sum(stop - start for start, stop in spans(lamina(first_scan, 25, 0.7))) == 9584


@pytest.mark.parametrize("hazard", HAZARDS)
@pytest.mark.parametrize(
    ("length", "threshold", "options"),
    [
        (4, 0.3, {}),
        (9, 0.0, {}),
        (8, 0.5, {"below": True}),
        (6, -0.2, {"below": True}),
        (7, 0.2, {"max_global_corr": 0.5}),
    ],
)
def test_intervals_equal_the_twin(hazard, length, threshold, options):
    scans = awkward_scans(length, hazard, n_regions=5, lengths=(48, 30))
    maximal, disjoint = twin_tables(scans, length, threshold, **options)
    assert len(disjoint) < len(maximal)
    assert rows(correlated_intervals(scans, length, threshold, **options)) == maximal
    assert rows(lamina(scans, length, threshold, **options)) == disjoint


def test_long_intervals_a_hair_from_the_threshold():
    rng = np.random.default_rng(3)
    a = rng.standard_normal(40) + 6 * (np.arange(40) >= 20)
    b = a - 6 * (np.arange(40) >= 20) + 1e-3 * np.arange(40) ** 2 * (np.arange(40) < 20)
    critical = min(naive.correlation(a[i:j], b[i:j]) for i in range(33) for j in range(i + 9, 41))
    for threshold in critical - 1e-12, critical + 1e-12:
        found = spans(correlated_intervals(np.column_stack([a, b]), 9, threshold, below=False))
        assert found == naive.maximal_intervals(a, b, 9, threshold)
        assert (found == [(0, 40)]) == (threshold < critical)


@pytest.mark.parametrize("jump", [0, 1e3, 1e7])
def test_long_runs_far_from_the_first_value(jump):
    """Past a large jump, float32 has few digits left for the series themselves."""
    rng = np.random.default_rng(4)
    values = (rng.standard_normal((70, 2)) + 2 * rng.standard_normal((70, 1))).cumsum(axis=0)
    values[1:] += jump
    values[40:, 0] += 4
    expected = naive.maximal_intervals(*values.T, 6, 0.2)
    assert max(stop - start for start, stop in expected) > 20
    assert spans(correlated_intervals(values, 6, 0.2)) == expected


def test_the_whole_series_can_be_an_interval():
    values = np.tile(np.random.default_rng(0).standard_normal((300, 1)), 2)
    assert spans(lamina(values, 25, 1.0)) == spans(lamina(values, 300, 0.9)) == [(0, 300)]


def test_chosen_pairs_tiles_and_threads_change_nothing(monkeypatch):
    names = [f"r{number:02d}" for number in range(70)]
    scans = Scans(awkward_scans(0, "gaps", n_regions=70).series, regions=names)
    everything = lamina(scans, 10, 0.5, n_jobs=1, max_global_corr=0.5)
    summary = lamina(scans, 10, 0.5, n_jobs=1, max_global_corr=0.5, summary=True)
    monkeypatch.setattr(pair_tools, "TASK_SIZE", 20_000)
    assert lamina(scans, 10, 0.5, n_jobs=3, max_global_corr=0.5).equals(everything)
    for chosen in [("r68", "r03")], list(zip(names[:35], names[:34:-1], strict=True)):
        wanted = {tuple(sorted(pair)) for pair in chosen}
        for full in everything, summary:
            table = lamina(
                scans, 10, 0.5, pairs=chosen, max_global_corr=0.5, summary=full is summary
            )
            assert rows(table) == [row for row in rows(full) if row[1:3] in wanted]


@pytest.mark.parametrize("miner", [lamina, correlated_intervals])
def test_summaries_follow_from_the_intervals(miner):
    scans = awkward_scans(1, "clean", n_regions=4)
    table, summary = miner(scans, 12, 0.6), miner(scans, 12, 0.6, summary=True)
    assert len(summary) == 3 * 6 and (summary["count"] == 0).any()
    for scan, a, b, *values in rows(summary):
        own = [row[3:] for row in rows(table) if row[:3] == (scan, a, b)]
        durations = [stop - start for start, stop in own] or [0]
        occupancy = len({time for span in own for time in range(*span)}) / len(scans[scan])
        assert values == pytest.approx([occupancy, len(own), np.mean(durations), max(durations)])
    in_seconds = miner(Scans(scans.series, tr=2.5), "30s", 0.6, summary=True)
    np.testing.assert_allclose(in_seconds["longest_duration"], 2.5 * summary["longest_duration"])


def test_a_short_dip_is_bridged_but_a_censored_or_missing_volume_is_not():
    values = np.tile(np.random.default_rng(0).standard_normal((100, 1)), 2)
    values[50:53, 1] = 1e3, -1e3, 1e3
    values[50:53, 0] = -values[50:53, 1]
    apart = [(0, 50), (53, 100)]
    assert spans(lamina(values, 10, 0.9)) == spans(lamina(values, 10, 0.9, max_gap=2)) == apart
    assert spans(lamina(values, 10, 0.9, max_gap=3)) == [(0, 100)]
    assert spans(lamina(Scans(values, censor=[[51]]), 10, 0.9, max_gap=30)) == apart
    values[51, 0] = np.nan
    assert spans(lamina(values, 10, 0.9, max_gap=30)) == apart


def test_bridging_joins_what_the_plain_search_leaves_close():
    scans = awkward_scans(2, "clean")
    expected = []
    for *key, start, stop in rows(correlated_intervals(scans, 8, 0.6)):
        if expected and list(expected[-1][:3]) == key and start - expected[-1][4] <= 2:
            start = expected.pop()[3]
        expected.append((*key, start, stop))
    assert rows(lamina(scans, 8, 0.6, max_gap=2)) == expected


def test_a_group_stands_for_the_pairs_within_it():
    scans = awkward_scans(0, "clean")
    expected = lamina(scans, 10, 0.5, pairs=[(0, 2), (0, 5), (2, 5), (1, 3)])
    assert rows(lamina(scans, 10, 0.5, pairs=[(5, 0, 2), (1, 3)])) == rows(expected)


def test_a_short_scan_has_missing_summaries():
    with pytest.warns(ShortScanWarning, match="shorter than the min_length of 50"):
        summary = lamina(awkward_scans(0, "clean"), 50, pairs=(0, 1), summary=True)
    assert summary["occupancy"].isna().tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_length": 100}, "No scan has a usable window"),
        ({"min_length": 2}, "min_length must be"),
        ({"threshold": -2}, "threshold is a correlation"),
        ({"max_gap": -1}, "max_gap must be"),
        ({"pairs": []}, "pairs is empty"),
        ({"pairs": ("a", "b")}, "no region 'a'"),
    ],
)
def test_bad_arguments_name_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        lamina(awkward_scans(0, "clean"), **options)
