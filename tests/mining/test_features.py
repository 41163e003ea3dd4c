import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import cross_val_score, cross_validate
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline

from bayes_fmri import Scans, load
from bayes_fmri.data import simulate_scans
from bayes_fmri.mining import (
    ShortScanWarning,
    TransientFeatures,
    group_support,
    lamina,
    mine_groups,
    windows,
)

EVERYTHING = ("pairs", "groups", "intervals", "static")


@pytest.fixture
def scans():
    simulated = simulate_scans(24, 200, n_sites=3, diagnosis_effect=0.6, random_state=0).scans
    return Scans(simulated.series, 2.0, list("abcdefghij"), simulated.metadata)


def test_features_equal_the_miners_results(scans):
    transformer = TransientFeatures(features=EVERYTHING, n_groups=7, min_length=20)
    table = transformer.fit_transform(scans)
    groups = mine_groups(scans, top_k=7, min_size=3)
    assert transformer.groups_["regions"].tolist() == groups["regions"].tolist()
    assert table.shape == (24, 7 + 6 * 45)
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


def test_folds_learn_from_training_scans_and_pass_over_each_scan_once(scans, monkeypatch):
    calls, original = [], windows.window_pass
    monkeypatch.setattr(windows, "window_pass", lambda *given: calls.append(1) or original(*given))
    pipeline = make_pipeline(TransientFeatures(n_groups=20), GaussianNB())
    folds = cross_validate(
        pipeline,
        scans,
        scans.metadata["diagnosis"],
        cv=3,
        return_estimator=True,
        return_indices=True,
    )
    assert len(calls) == len(scans)
    for fitted, train in zip(folds["estimator"], folds["indices"]["train"], strict=True):
        expected = mine_groups(scans[train], top_k=20, min_size=3)
        pd.testing.assert_frame_equal(fitted[0].groups_, expected.drop(columns="support"))


def test_remembered_work_never_goes_stale(scans):
    transformer = TransientFeatures(features=EVERYTHING)
    transformer.fit_transform(scans)
    scans[0][:, 1] = scans[0][:, 0]
    scans.censor[1][50] = True
    for changes in {}, {"threshold": 0.5}, {"max_gap": 9}, {"step": 3}, {"max_global_corr": 0.1}:
        transformer.set_params(**changes)
        fresh = Scans(scans.series, 2.0, scans.regions, scans.metadata, scans.censor)
        assert transformer.fit_transform(scans).equals(clone(transformer).fit_transform(fresh))


def test_saved_transformer_matches_regions_by_name_one_scan_at_a_time(scans, tmp_path):
    transformer = TransientFeatures("60s", features=EVERYTHING).fit(scans)
    transformer.save(tmp_path / "features.nc")
    loaded, reordered = load(tmp_path / "features.nc"), scans.select(scans.regions[::-1])
    rows = pd.concat([loaded.transform(reordered[[scan]]) for scan in range(3)])
    pd.testing.assert_frame_equal(rows, transformer.transform(scans[:3]))
    with pytest.raises(ValueError, match="different regions"):
        loaded.transform(scans.select("abc"))


def test_a_short_scan_has_missing_features(scans):
    transformer = TransientFeatures(features=EVERYTHING)
    with pytest.warns(ShortScanWarning, match="Scan 1 is too short"):
        table = transformer.fit_transform([scans[0], scans[1][:29]])
    assert table.iloc[0].notna().all() and table.iloc[1].isna().all()
    with pytest.raises(ValueError, match="No scan has a usable window"):
        transformer.fit([scans[1][:29]])
    with pytest.raises(ValueError, match="features must be one of"):
        TransientFeatures(features="diagnosis").fit(scans)


def test_features_feed_a_multi_site_model(scans):
    from bayes_fmri.models import HierarchicalGNB

    pipeline = make_pipeline(TransientFeatures(n_groups=10), HierarchicalGNB(effects="site"))
    diagnosis = scans.metadata["diagnosis"]
    assert cross_val_score(pipeline, scans, diagnosis, cv=3).mean() > 0.85
    # The true diagnosis is still in the index, so a leak would score on these too.
    noise = np.random.default_rng(0).standard_normal((60, 100, 4))
    labels = np.arange(60) % 2
    blind = Scans(noise, metadata={"site": np.arange(60) % 3, "diagnosis": labels})
    pipeline.set_params(transientfeatures__threshold=0.1)
    assert cross_val_score(pipeline, blind, labels, cv=3).mean() < 0.5 + 3 * 0.5 / 60**0.5


def test_mining_imports_no_heavy_library():
    code = (
        "import sys; from bayes_fmri.mining import *; "
        "assert not {'pymc', 'jax', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
