"""What was not measured is missing, and never a value."""

import pickle

import numpy as np
import pandas as pd
import pytest
from nilearn.glm.first_level import compute_regressor

from bayes_fmri import load, read_scans, read_trials
from bayes_fmri.models import HierarchicalGNB
from tests.io import builders as make

EVERYWHERE = np.ones(make.SHAPE, bool)


@pytest.mark.parametrize("fill", [0, -9999])
@pytest.mark.parametrize("stacked", [False, True])
def test_maps_are_missing_outside_their_field_of_view(fill, stacked):
    maps = np.random.default_rng(0).normal(2, 1, (*make.SHAPE, 2)).astype(np.float32)
    expected = maps.copy()
    maps[:, :, :2, 0] = maps[:2, :, :, 0] = fill
    expected[maps == fill] = np.nan
    images = make.nifti(maps) if stacked else [make.nifti(maps[..., n]) for n in (0, 1)]
    voxels = read_trials(images, ["a", "b"], mask=EVERYWHERE)
    np.testing.assert_array_equal(voxels.X, expected.reshape(-1, 2).T)
    regions = read_trials(images, ["a", "b"], atlas=make.atlas_array()).X.iloc[0]
    means = [np.nanmean(expected[make.atlas_array() == n, 0]) for n in (7, 12)]
    np.testing.assert_allclose(regions, [np.nan, *means], rtol=1e-6)


def test_a_lone_zero_is_a_value_and_thresholded_maps_can_keep_theirs():
    values = np.ones(make.SHAPE, np.int16)
    values[2, 2, 2] = values[0] = 0
    X = read_trials([make.nifti(values)], ["a"], mask=EVERYWHERE).X.iloc[0]
    assert (X["2_2_2"], X.isna().sum()) == (0, 24)
    kept = read_trials([make.nifti(values)], ["a"], keep_zeros=True).X.iloc[0]
    np.testing.assert_array_equal(kept, values.ravel())


@pytest.mark.parametrize("keep_zeros", [False, True])
def test_new_images_have_their_zeros_read_as_the_models_were(keep_zeros, tmp_path):
    values = np.random.default_rng(0).normal(size=(*make.SHAPE, 8))
    values[0, ..., :2] = 0
    trials = read_trials(make.nifti(values), [*"ab"] * 4, keep_zeros=keep_zeros)
    HierarchicalGNB().fit(trials.X, trials.y).save(tmp_path / "model.nc")
    again = read_trials(make.nifti(values), trials.y.tolist(), like=load(tmp_path / "model.nc")).X
    np.testing.assert_array_equal(again, trials.X)
    assert again.isna().any(axis=None) != keep_zeros


@pytest.mark.parametrize("fill", [0, -9999])
def test_runs_are_missing_outside_their_field_of_view(fill):
    values = make.bold_array()
    values[:, :, :2], values[3, 3, 3, :5] = fill, 0
    image, inside = make.nifti(values), values[..., -1] != fill
    X = read_trials(image, make.events(), mask=EVERYWHERE).X
    np.testing.assert_array_equal(X.notna().all(), inside.ravel())
    assert "60 features in some trials" in str(read_trials(image, make.events(), mask=EVERYWHERE))
    means = [values[inside & (make.atlas_array() == n)].mean(axis=0) for n in (3, 7, 12)]
    scans = read_scans(image, atlas=make.atlas_array())
    np.testing.assert_allclose(scans[0].T, means, rtol=1e-5)


def test_a_surface_keeps_its_wall_but_not_what_only_some_images_cover():
    values = [make.bold_array(seed, (6,)).T * [0, seed, 1, 1, 1, 1] for seed in (0, 1)]
    images = [make.surface_series(one) for one in values]
    X = read_trials(images, make.events()).X
    assert (X.shape[1], X.isna().sum().sum(), X["vertex_0"].any()) == (5, 0, False)
    masked = read_trials(images, make.events(), mask=np.ones(6, bool)).X
    assert masked.isna().sum().tolist() == [16, 8, 0, 0, 0, 0]


def test_zeros_and_codes_in_a_table_of_series(tmp_path):
    table = make.confounds().iloc[:, :3].assign(empty=0)
    table.iloc[4, 1] = -9999
    scans = read_scans(make.write_table(table, tmp_path / "a.tsv"))
    np.testing.assert_array_equal(scans[0], table.replace([0, -9999], np.nan))


def people_with(tmp_path, cells, as_file=True):
    ids = [f"{number:02}" for number in range(len(cells))]
    people = pd.DataFrame({"participant_id": ids, "value": cells})
    people = make.write_table(people, tmp_path / "people.tsv") if as_file else people
    return read_scans(make.region_tables(tmp_path, ids, n_volumes=4), participants=people)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([101, -9999, 95], [101, np.nan, 95]),
        ([0.5, -999.0, -0.2], [0.5, np.nan, -0.2]),
        ([3, 999, 777, 5], [3, np.nan, np.nan, 5]),
        ([640, 999, 777, 512], [640, 999, 777, 512]),
        ([-450, -999, -700], [-450, -999, -700]),
        (["R", "-9999", "L"], ["R", np.nan, "L"]),
        (["1.5", "#DIV/0!", "2", "#VALUE!"], [1.5, np.nan, 2, np.nan]),
        (["31", "-", "28", "?", "40"], [31, np.nan, 28, np.nan, 40]),
        (["48\N{NBSP}226", "910"], [48226.0, 910]),
        (["1,250,300", "0.5"], [1250300, 0.5]),
        (["1,250", "0,5"], [1.25, 0.5]),
        (["York", "YORK", "York", "Leeds"], ["York", "York", "York", "Leeds"]),
        (["M", "f", "F", "F"], ["M", "F", "F", "F"]),
        (["1", "2", "1", "2", "1", "none of them", "none of them"], None),
    ],
)
@pytest.mark.parametrize("as_file", [True, False])
def test_the_cells_of_a_participants_table(tmp_path, cells, expected, as_file):
    found = people_with(tmp_path, cells, as_file).metadata["value"]
    expected = pd.Series(expected or cells, name="value")
    pd.testing.assert_series_equal(found, expected, check_dtype=expected.dtype.kind == "f")


def test_text_among_numbers_names_its_line_when_it_is_used(tmp_path):
    scans = pickle.loads(pickle.dumps(people_with(tmp_path, ["9", "ca. 10", "11.5"])))
    assert scans.metadata["value"].tolist() == [9, "ca. 10", 11.5]
    assert "'ca. 10' (line 3 of" in str(scans)
    with pytest.raises(ValueError, match=r"'ca. 10' \(line 3 of .*people.tsv"):
        scans.metadata["value"].astype(float)


@pytest.mark.parametrize(
    "cells",
    [
        ["48,226", "51,310"],
        ["1,250", "2500", "0.5"],
        ["1,234,567", "2,345,678"],
        [">89", "71", "64"],
    ],
)
def test_numbers_that_could_mean_two_things_are_not_guessed(tmp_path, cells):
    with pytest.raises(ValueError, match="line 2 of"):
        people_with(tmp_path, cells).metadata["value"].astype(float)


def betas_with(tmp_path, label=None, **columns):
    table = make.write_table(
        pd.DataFrame({"trial_type": list("abab")} | columns), tmp_path / "t.tsv"
    )
    return read_trials(make.nifti(make.bold_array()[..., :4]), table, label=label)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"run": [1, 1, None, 2]}, "line 4 of .*t.tsv has no run"),
        ({"run": [1, 1, -9999, 2]}, "line 4 of .* has no run"),
        ({"run": [1, 1, "NA", 2]}, "line 4 of .* has no run"),
        ({"run": [1, "tbc", 2, 2]}, "line 3 of .* has 'tbc' as its run"),
        ({"participant": ["a", None, "b", "b"]}, "line 3 of .* has no subject"),
        ({"subject": [None] * 4}, "line 2 of .* has no subject"),
        ({"site": ["a", "a", "b", "#REF!"]}, "line 5 of .* has no site"),
        ({"subject": list("xxyy"), "ses": [1, None, 1, 2]}, "line 3 of .* has no session"),
        ({"label": "score", "score": [1.5, "#DIV/0!", 2, 3]}, "line 3 of .*'#DIV/0!'"),
        ({"label": "score", "score": [1.5, 2, 3, "late"]}, "line 5 of .*'late'"),
    ],
)
def test_a_label_table_that_lacks_what_it_needs(tmp_path, columns, message):
    with pytest.raises(ValueError, match=message):
        betas_with(tmp_path, **columns)


def test_a_label_table_is_read_as_it_was_meant(tmp_path):
    ids = {"site": ["York", "YORK", "York", "Hull"], "subject": ["S1", "s1", "999", "999"]}
    trials = betas_with(tmp_path, "score", score=[4, 6, -9999, 5], rt=[1, "#DIV/0!", 2, 3], **ids)
    assert trials.y.tolist() == [4, 6, 5]
    assert betas_with(tmp_path, run=["01", "1", "run-2", "2"]).domains["run"].nunique() == 2
    assert trials.X.index.droplevel("trial").tolist() == [("York", "S1")] * 2 + [("Hull", "999")]
    np.testing.assert_array_equal(trials.table["rt"], [1, np.nan, 3])


@pytest.mark.parametrize("estimate", ["glm", "lss", "window"])
@pytest.mark.parametrize("written", [np.nan, -9999, 0])
@pytest.mark.parametrize("whole_run", [False, True])
def test_an_untimed_trial_is_on_the_scale_of_the_timed(estimate, written, whole_run):
    timed, times = make.events().assign(duration=1.0), make.TR * np.arange(make.N_VOLUMES)
    response = compute_regressor((timed["onset"], timed["duration"], np.ones(8)), "glover", times)
    runs = [make.nifti(np.float32(100 + response[0].reshape(1, 1, 1, -1))) for _ in range(2)]
    untimed = timed.copy()
    untimed.loc[slice(None) if whole_run else 3, "duration"] = written
    X = read_trials(runs, [timed, untimed], estimate=estimate).X.to_numpy()
    np.testing.assert_allclose(X[8:], X[:8], rtol=0.15 if written == 0 else 1e-4)


@pytest.mark.parametrize("estimate", ["window", "glm"])
def test_rows_that_are_no_trials_need_no_onset(estimate):
    other = pd.DataFrame({"onset": [np.nan, -9999], "duration": [-1, 1], "trial_type": "missed"})
    options = {"conditions": ["face", "house"], "estimate": estimate}
    image = make.nifti(make.bold_array())
    found = read_trials(image, pd.concat([make.events(), other]), **options)
    pd.testing.assert_frame_equal(found.X, read_trials(image, make.events(), **options).X)


@pytest.mark.parametrize(
    "pattern", ["*events.tsv", "*confounds*", "*mask.nii.gz", "*bold.json", "*bold.nii.gz"]
)
def test_a_dangling_link_is_an_error(tmp_path, pattern):
    folder = make.fmriprep(tmp_path, ["01"], [1])
    make.write_table(make.events(), tmp_path / "task-view_events.tsv")
    path = next(tmp_path.rglob(f"sub-{pattern}"))
    path.unlink()
    path.symlink_to("../annex/never-fetched")
    with pytest.raises(ValueError, match=f"{path.name}: this is a link to a file that is not"):
        read_trials(folder)
