import subprocess
import sys
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.model_selection import cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline

from bayes_fmri import Scans, load
from bayes_fmri.data import simulate_scans
from bayes_fmri.mining import (
    ShortScanWarning,
    TransientFeatures,
    group_correlation,
    group_support,
    lamina,
    mine_groups,
    stationary_surrogates,
)
from bayes_fmri.mining.surrogates import Spectrum
from mining.confounds import CHANGES, changed
from mining.stationary_series import stationary_series
from tests.mining import naive
from tests.mining.series import awkward_scans

EVERYTHING = ("pairs", "groups", "intervals", "static", "tangent")
RAW = {"window": 30, "threshold": 0.7, "n_surrogates": 0}


@pytest.fixture
def scans():
    simulated = simulate_scans(24, 200, n_sites=3, diagnosis_effect=0.6, random_state=0).scans
    return Scans(simulated.series, 2.0, list("abcdefghij"), simulated.metadata)


def test_raw_features_equal_the_miners_results(scans):
    transformer = TransientFeatures(features=EVERYTHING, n_groups=7, min_length=20, **RAW)
    table = transformer.fit_transform(scans)
    groups = mine_groups(scans, top_k=7, min_size=3)
    assert transformer.groups_["regions"].tolist() == groups["regions"].tolist()
    assert table.shape == (24, 7 + 7 * 45)
    assert list(table) == list(transformer.get_feature_names_out())
    np.testing.assert_allclose(
        table.filter(like="group("), group_support(scans, groups, fraction=True)
    )
    np.testing.assert_allclose(
        table[["pair(b, e)"]], group_support(scans, ("b", "e"), fraction=True)
    )
    summary = lamina(scans, 20, summary=True)
    for kind in summary.columns[3:]:
        np.testing.assert_allclose(table.filter(like=f"{kind}(").to_numpy().ravel(), summary[kind])
    np.testing.assert_allclose(table["static(a, c)"], [np.corrcoef(x.T)[0, 2] for x in scans])


def test_labels_ride_in_the_index_and_never_reach_a_column(scans):
    table = TransientFeatures().fit_transform(scans, scans.metadata["diagnosis"])
    assert table.index.to_frame(index=False).equals(scans.metadata)
    unlabelled = TransientFeatures().fit_transform(Scans(scans.series, regions=scans.regions))
    pd.testing.assert_frame_equal(table.reset_index(drop=True), unlabelled.reset_index(drop=True))


@pytest.mark.parametrize("threshold", [0.4, "1sd", -0.3, "-1sd"])
@pytest.mark.parametrize("hazard", ["clean", "censored"])
def test_a_feature_is_the_miners_result_less_that_of_the_surrogates(hazard, threshold):
    scan = awkward_scans(0, hazard, lengths=(90,))
    spectrum = Spectrum.fit(scan[0], scan.censor[0])
    rng = np.random.default_rng(spectrum.seed)
    copies = [scan, *(scan.with_series([spectrum.draw(rng)]) for _ in range(3))]
    kinds = ("pairs", "groups", "occupancy", "longest_duration")
    transformer = TransientFeatures(12, 2, threshold, features=kinds, n_groups=2, n_surrogates=3)
    table, groups = transformer.fit_transform(scan), transformer.groups_

    def mined(copy):
        windows = naive.Windows.relative(copy, 12, 2, threshold, like=scan)
        camps = groups.get("opposed", [()] * 2)
        pairs = [(pair, pair[1:] * ("opposed" in groups)) for pair in combinations(range(6), 2)]
        groups_and_pairs = [*pairs, *zip(groups["regions"], camps, strict=True)]
        correlations = naive.window_correlations(copy, 12, 2)
        supports = [windows.share(*each, correlations) for each in groups_and_pairs]
        spans = [windows.lamina(*pair) for pair, _ in pairs]
        starts = [at for at in range(90 - 11) if not copy.censor[0][at : at + 12].any()]
        usable = len({time for start in starts for time in range(start, start + 12)})
        return [
            *supports,
            *(sum(s) / usable for s in spans),
            *(max(s, default=0) / 12 for s in spans),
        ]

    own, *others = map(mined, copies)
    np.testing.assert_allclose(table.iloc[0], own - np.mean(others, axis=0), atol=1e-12)


def test_features_depend_on_no_other_scan_unit_or_censored_value(scans):
    scans = Scans(scans.series[:3], censor=[[50, 51]] * 3)
    transformer = TransientFeatures(features=("pairs", "intervals"), n_surrogates=2)
    changed = scans[2] * np.arange(1, 11) * 1e-6 + 5
    changed[50] = 1e9
    alone = transformer.fit_transform(scans[2:].with_series([changed]))
    np.testing.assert_allclose(alone.iloc[0], transformer.transform(scans).iloc[2], atol=1e-12)


@pytest.mark.parametrize("change", list(CHANGES)[1:])
def test_stationary_scans_have_no_excess_whatever_their_gaps_length_and_spectrum(change):
    rng = np.random.default_rng(0)
    series = [stationary_series("AR(1)", 200, 8, False, rng) for _ in range(60)]
    transformer = TransientFeatures(features=("pairs", "intervals"), n_surrogates=2, n_jobs=1)
    table = transformer.fit_transform(changed(series, change, rng)).to_numpy()
    by_kind = table.reshape(60, 5, -1).mean(axis=2)
    assert (abs(by_kind.mean(axis=0)) < 3 * stats.sem(by_kind)).all()


def test_filled_gaps_leave_the_surrogates_as_rough_as_the_data():
    rng = np.random.default_rng(0)
    values = stationary_series("AR(1)", 3000, 4, False, rng)
    scan = Scans(values, censor=[np.arange(3000) % 12 < 4])
    drawn = stationary_surrogates(scan, rng)[0]
    assert np.corrcoef(drawn[1:].ravel(), drawn[:-1].ravel())[0, 1] == pytest.approx(0.6, abs=0.03)


def test_the_default_window_lasts_as_long_at_any_tr():
    values = stationary_series("moving average", 6000, 5, False, np.random.default_rng(0))
    bartlett = 1 + 2 * np.sum((1 - np.arange(1, 11) / 11) ** 2)
    for every in 1, 2:
        curve = group_correlation(values[::every], (0, 1), "auto", 1000)
        assert every * curve["stop"][0] == pytest.approx(10 * bartlett, rel=0.1)


def test_tangent_features_are_nilearns_at_the_training_scans(scans):
    from nilearn.connectome import ConnectivityMeasure

    series = [stats.zscore(values) for values in scans]
    expected = ConnectivityMeasure(kind="tangent").fit(series[:8]).transform(series[8:])
    transformer = TransientFeatures(features="tangent").fit(scans[:8])
    found = transformer.transform(scans[8:])
    np.testing.assert_allclose(found, expected[:, *np.triu_indices(10, 1)], atol=1e-8)
    assert not transformer.row_wise


def test_tangent_features_do_not_tell_a_scans_length():
    rng, short = np.random.default_rng(0), np.arange(240) % 2
    mixing = rng.standard_normal((12, 12))
    series = [rng.standard_normal((25 if each else 100, 12)) @ mixing for each in short]
    transformer = TransientFeatures(features="tangent", n_jobs=1).fit(series[:160])

    def shift():
        table = transformer.transform(series[160:]).to_numpy()
        return np.mean(stats.ttest_ind(table[::2], table[1::2]).statistic ** 2)

    assert shift() < 2.5  # 1 from these scans' noise, and 0.5 from that of the trend.
    transformer.length_trend_[:] = 0
    assert shift() > 2.5


def test_saved_transformer_matches_regions_by_name_one_scan_at_a_time(scans, tmp_path):
    transformer = TransientFeatures("60s", features=EVERYTHING, n_surrogates=2).fit(scans)
    transformer.save(tmp_path / "features.nc")
    loaded, reordered = load(tmp_path / "features.nc"), scans.select(scans.regions[::-1])
    rows = pd.concat([loaded.transform(reordered[[scan]]) for scan in range(3)])
    pd.testing.assert_frame_equal(rows, transformer.transform(scans[:3]))
    with pytest.raises(ValueError, match="different regions"):
        loaded.transform(scans.select("abc"))


def test_a_short_scan_has_missing_features(scans):
    transformer = TransientFeatures(features=EVERYTHING)
    with pytest.warns(ShortScanWarning, match="Scan 1 is too short"):
        table = transformer.fit_transform([scans[0], scans[1][:19]])
    assert table.iloc[0].notna().all() and table.iloc[1].isna().all()
    with pytest.raises(ValueError, match="No scan has a usable window"):
        transformer.fit([scans[1][:19]])
    with pytest.raises(ValueError, match="features must be one of"):
        TransientFeatures(features="diagnosis").fit(scans)


def test_features_feed_a_multi_site_model(scans):
    from bayes_fmri.models import HierarchicalGNB

    pipeline = make_pipeline(TransientFeatures(n_groups=10, **RAW), HierarchicalGNB(effects="site"))
    diagnosis = scans.metadata["diagnosis"]
    assert cross_val_score(pipeline, scans, diagnosis, cv=3).mean() > 0.85
    # The true diagnosis is still in the index, so a leak would score on these too.
    noise = np.random.default_rng(0).standard_normal((60, 100, 4))
    labels = np.arange(60) % 2
    blind = Scans(noise, metadata={"site": np.arange(60) % 3, "diagnosis": labels})
    pipeline.set_params(transientfeatures__threshold=0.1)
    assert cross_val_score(pipeline, blind, labels, cv=3).mean() < 0.5 + 3 * 0.5 / 60**0.5


def test_default_features_decode_what_static_correlation_cannot():
    scans = simulate_scans(40, diagnosis_effect=1, same_static=True, random_state=0).scans

    def accuracy(features):
        table = TransientFeatures(features=features, n_groups=10, n_jobs=1).fit_transform(scans)
        return cross_val_score(GaussianNB(), table, scans.metadata["diagnosis"]).mean()

    assert accuracy(("pairs", "groups")) > 0.85 > 0.5 + 3 * 0.5 / 40**0.5 > accuracy("static")


def test_cross_validation_and_mining_import_no_heavy_library():
    code = (
        "import sys; from bayes_fmri import cross_validate; "
        "assert not {'numba', 'sklearn.linear_model'} & set(sys.modules); "
        "from bayes_fmri.mining import *; "
        "assert not {'pymc', 'jax', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_negative_threshold_saved_in_format_1_is_still_a_floor():
    loaded = load(Path(__file__).parent / "saved/negative_threshold_format_1.nc")
    scan = Scans(np.random.default_rng(0).standard_normal((60, 2)))
    windows = naive.window_correlations(scan, 12, 2)
    spans = naive.longest_disjoint(naive.maximal_intervals(*scan[0].T, 12, -0.2))
    expected = naive.support(windows, (0, 1), -0.2) / len(windows), np.diff(spans).sum() / 60
    np.testing.assert_allclose(loaded.transform(scan).iloc[0], expected)
