"""Folders and names as each release of the pipelines writes them, and the account of a reading."""

import os
from collections import Counter

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from bayes_fmri import read_scans, read_trials
from bayes_fmri.io.plan import plan_trials
from tests.io import builders as make

STEM = "sub-01/func/sub-01_task-x"
PREPROCESSED = f"{STEM}_space-MNI_desc-preproc_bold.nii.gz"
SERIES = make.confounds().iloc[:, :3]


@pytest.mark.parametrize(
    ("raw", "derived"),
    [
        ("", "derivatives/fmriprep/fmriprep"),
        ("", "derivatives/fmriprep-20.2/out/fmriprep"),
        ("", "derivatives/preprocessed"),
        ("", "derivatives"),
        ("rawdata", "derivatives/fmriprep"),
        ("sourcedata/raw", "derivatives/fmriprep"),
        ("fmriprep/sourcedata/raw", "fmriprep"),
    ],
)
def test_preprocessed_runs_stand_for_raw_ones_and_find_their_events(tmp_path, raw, derived):
    make.run(tmp_path / raw / f"{STEM}_bold.nii.gz", 1)
    make.run(tmp_path / raw / "sub-02/func/sub-02_task-x_bold.nii.gz", 1)
    make.write_table(make.events(), tmp_path / raw / "task-x_events.tsv")
    expected = read_trials(make.run(tmp_path / derived / PREPROCESSED, 2)).X
    for folder in (tmp_path / raw / "sub-01", tmp_path / derived, tmp_path / raw):
        np.testing.assert_array_equal((found := read_trials(folder)).X, expected)
    assert "1 raw run with no preprocessed one" in str(found)


def test_raw_runs_do_not_stand_in_for_a_folder_that_is_not_mounted(tmp_path):
    make.run(tmp_path / f"{STEM}_bold.nii")
    (tmp_path / "derivatives").mkdir()
    (tmp_path / "derivatives/fmriprep").symlink_to(tmp_path / "archive")
    with pytest.raises(ValueError, match="fmriprep: this is a link"):
        read_trials(tmp_path, make.events())
    (tmp_path / "derivatives/fmriprep").unlink()
    (tmp_path / "derivatives/fmriprep").mkdir()
    (tmp_path / ".gitmodules").touch()
    with pytest.raises(ValueError, match="fmriprep: it is empty"):
        read_trials(tmp_path, make.events())


@pytest.mark.parametrize("link", ["{}/elsewhere", "file://{}/elsewhere", "../../elsewhere"])
def test_dataset_links_are_followed_through_each_pipeline(tmp_path, link):
    make.write_table(make.events(), tmp_path / "elsewhere" / f"{STEM}_events.tsv")
    make.run(tmp_path / "a/prep" / PREPROCESSED)
    links = {"ds001": link.format(tmp_path), "templateflow": "https://example.org/templates"}
    make.write_json(tmp_path / "a/prep/dataset_description.json", DatasetLinks=links)
    make.run(tmp_path / "post" / PREPROCESSED.replace("preproc", "denoised"))
    links = {"preprocessed": "../a/prep", "raw": "../not-mounted"}
    make.write_json(tmp_path / "post/dataset_description.json", DatasetLinks=links)
    assert len(read_trials(tmp_path / "a/prep")) == len(read_trials(tmp_path / "post")) == 8


EARLY = dict(zip(make.MOTION, ["X", "Y", "Z", "RotX", "RotY", "RotZ"], strict=True))
EARLY |= {"csf": "CSF", "white_matter": "WhiteMatter", "global_signal": "GlobalSignal"}
EARLY |= {"a_comp_cor_00": "aCompCor00", "a_comp_cor_01": "aCompCor01"}
EARLY |= {"framewise_displacement": "FramewiseDisplacement", "std_dvars": "stdDVARS"}
RELEASES = {
    "1.1": ("bold_space-MNI_preproc", "bold_space-MNI_brainmask", "bold_confounds", EARLY),
    "1.2": (
        "space-MNI_desc-preproc_bold",
        "space-MNI_desc-brain_mask",
        "desc-confounds_regressors",
        {},
    ),
    "20.2": (
        "space-MNI_res-2_desc-preproc_bold",
        "space-MNI_res-2_desc-brain_mask",
        "desc-confounds_timeseries",
        {},
    ),
}


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("columns", [None, ["trans_x", "rot_?", "a_comp_cor_*"]])
def test_each_release_of_fmriprep(tmp_path, release, columns):
    run, mask, confounds, names = RELEASES[release]
    stem = f"{tmp_path}/derivatives/fmriprep/{STEM}"
    make.run(tmp_path / f"{stem}_{run}.nii.gz")
    make.write(make.mask(), tmp_path / f"{stem}_{mask}.nii.gz")
    make.write_table(make.confounds().rename(columns=names), tmp_path / f"{stem}_{confounds}.tsv")
    make.write_table(make.events(), tmp_path / f"{STEM}_events.tsv")
    options = {"confound_columns": columns, "max_fd": 0.5, "global_signal": True}
    given = {"mask": make.mask(), "confounds": make.confounds()}
    expected = read_trials(make.nifti(make.bold_array()), make.events(), **given, **options)
    np.testing.assert_allclose(read_trials(tmp_path, **options).X, expected.X, atol=1e-5)


@pytest.mark.parametrize(
    "name",
    ["bold_space-fsaverage5.{}", "space-fsaverage5_hemi-{}", "hemi-{}_space-fsaverage5_bold"],
)
def test_each_releases_surfaces(tmp_path, name):
    for side in "LR":
        image = make.surface_series(make.bold_array(shape=(10,)).T)
        make.write(image, tmp_path / f"{STEM}_{name.format(side)}.func.gii")
    assert read_trials(tmp_path, make.events(), select={"hemi": "L"}).X.shape == (8, 10)


@pytest.mark.parametrize(
    ("series", "motion"),
    [
        ("space-MNI_atlas-A_desc-timeseries_bold", "space-MNI_desc-framewisedisplacement_bold"),
        ("space-MNI_atlas-A_timeseries", "desc-framewisedisplacement_motion"),
        ("space-fsLR_atlas-A_den-91k_timeseries", "desc-filtered_motion"),
        ("space-fsLR_seg-A_stat-mean_timeseries", "motion"),
    ],
)
def test_each_release_of_xcpd(tmp_path, series, motion):
    stem = f"{tmp_path}/derivatives/xcp_d/{STEM}"
    make.run(tmp_path / "derivatives/fmriprep" / PREPROCESSED)
    make.write_table(SERIES, tmp_path / f"{stem}_{series}.tsv")
    moved = make.confounds()[["framewise_displacement"]]
    if motion == "motion":
        moved = moved.add_suffix("_filtered").assign(framewise_displacement=0.9)
    make.write_table(moved, tmp_path / f"{stem}_{motion}.tsv")
    scans = read_scans(tmp_path, max_fd=0.5)
    np.testing.assert_array_equal(scans[0], SERIES)
    assert np.flatnonzero(scans.censor[0]).tolist() == [10, 30]


@pytest.mark.parametrize(
    "name",
    [
        "bold_space-MNI_variant-smoothAROMAnonaggr_preproc",
        "space-MNI_desc-smoothAROMAnonaggr_bold",
        "space-MNI_desc-nonaggrDenoised_bold",
    ],
)
def test_confounds_censor_what_aroma_cleaned_but_are_not_regressed(tmp_path, name):
    path = make.run(tmp_path / f"{STEM}_{name}.nii.gz")
    make.write_table(make.confounds(), tmp_path / f"{STEM}_desc-confounds_timeseries.tsv")
    scans = read_scans(tmp_path, atlas=make.atlas_array(), max_fd=0.5)
    untouched = read_scans(path, atlas=make.atlas_array(), confounds=None)
    np.testing.assert_array_equal(scans[0], untouched[0])
    assert np.flatnonzero(scans.censor[0]).tolist() == [10, 30]
    assert "none removed, as they are denoised already" in str(read_trials(path, make.events()))
    assert "less csf" in str(read_trials(path, make.events(), confound_columns="csf"))


def framed(values, code):
    image = make.nifti(values)
    image.set_sform(make.AFFINE, code)
    return image


@pytest.mark.parametrize(
    ("name", "code", "atlas_name", "atlas_code", "fits"),
    [
        ("sub-01_bold", "scanner", "atlas", "mni", False),
        ("sub-01_desc-preproc_bold", "aligned", "atlas", "mni", False),
        ("sub-01_space-T1w_bold", "aligned", "tpl-MNI152Lin_dseg", "aligned", False),
        ("sub-01_space-T1w_bold", "aligned", "Schaefer_FSLMNI152_2mm", "aligned", False),
        ("sub-01_space-T1w_bold", "aligned", "sub-02_space-T1w_dseg", "aligned", False),
        ("sub-01_space-MNI_bold", "mni", "sub-01_space-T1w_dseg", "aligned", False),
        ("sub-01_space-T1w_bold", "aligned", "sub-01_space-T1w_dseg", "aligned", True),
        ("sub-01_space-MNI_bold", "scanner", "atlas", "mni", True),
        ("warped", "aligned", "atlas", "mni", True),
    ],
)
def test_an_atlas_lies_only_on_its_own_space(tmp_path, name, code, atlas_name, atlas_code, fits):
    run = make.write(framed(make.bold_array(), code), tmp_path / f"{name}.nii")
    atlas = make.write(framed(make.atlas_array(), atlas_code), tmp_path / f"{atlas_name}.nii")
    for read in (read_scans, lambda *run, atlas: read_trials(run, make.events(), atlas=atlas)):
        assert len(read(run, atlas=make.atlas_array()))
        if fits:
            assert len(read(run, atlas=atlas))
        else:
            with pytest.raises(ValueError, match=r"own space|template's space"):
                read(run, atlas=atlas)


@pytest.mark.parametrize(
    ("run", "events"),
    [
        ("sub-01_task-x_run-{run}_bold.nii", "ev/sub-01_task-x_run-0{run}_{label}.txt"),
        ("run{run}.nii", "ev/{label}_run_{run}.txt"),
        ("run{run}/filtered_func_data.nii", "run{run}/ev/{label}.txt"),
        ("run{run}.feat/filtered_func_data.nii", "ev/run{run}_{label}.txt"),
        ("run{run}.feat/filtered_func_data.nii", "run{run}.feat/ev/{label}.txt"),
    ],
)
def test_fsl_files_are_gathered_by_run_and_named_by_condition(tmp_path, run, events):
    runs = [make.run(tmp_path / run.format(run=number), number) for number in (1, 2)]
    tables = [make.events().assign(onset=lambda t, n=n: t["onset"] + n) for n in (1, 2, 3)]
    for number, table in enumerate(tables, 1):
        for label in ("face", "house", "error"):
            (path := tmp_path / events.format(run=number, label=label)).parent.mkdir(
                parents=True, exist_ok=True
            )
            rows = table[table["trial_type"] == label].assign(trial_type=1).to_numpy()
            np.savetxt(path, rows if len(rows) or number == 2 else [[0, 0, 0]])
    found, expected = read_trials(runs, tmp_path / "**/*.txt"), read_trials(runs, tables[:2])
    pd.testing.assert_frame_equal(found.X, expected.X)
    assert found.y.equals(expected.y)
    nested = [[tmp_path / events.format(run=number, label="*")] for number in (1, 2)]
    assert read_trials([nib.load(path) for path in runs], nested).y.tolist() == found.y.tolist()
    with pytest.raises(ValueError, match="do not say which are its own"):
        read_trials(runs, tmp_path / events.format(run=1, label="*"))


def test_printing_says_what_was_found_used_and_left_out(tmp_path, monkeypatch):
    folder = make.fmriprep(tmp_path, start_time=1.0)
    monkeypatch.chdir(tmp_path)
    make.run(folder / "sub-01/ses-a/func/sub-01_ses-a_task-rest_space-MNI_desc-preproc_bold.nii")
    assert str(read_trials(tmp_path, conditions=["face"], max_fd=0.5)).splitlines()[1:] == [
        f"  Files: 4 space-MNI desc-preproc files under {folder.relative_to(tmp_path)}",
        "  Labels: 4 events tables",
        "  Timing: 4 runs at a TR of 2 s, first volume at 1 s (StartTime)",
        f"  Confounds: 4 runs less {', '.join(make.MOTION)}, csf, white_matter",
        "  Left out: 1 run of task-rest, which has no events; 8 censored volumes; "
        "16 rows of other conditions",
    ]
    people = pd.DataFrame({"participant_id": [1, 2, 3], "iq": [99, -9999, 120]})
    scans = read_scans(make.region_tables(tmp_path / "t", ["01", "02"]), participants=people, tr=2)
    for phrase in (
        "2 scans at a TR of 2 s",
        "1 participant with no scan",
        "iq with the code -9999",
    ):
        assert phrase in str(scans)


@pytest.mark.parametrize("name", ["{0}/func/{0}_task-x", "{0}_task-x", "study_{0}"])
def test_planning_lists_each_folder_once(tmp_path, monkeypatch, name):
    for number in range(5):
        stem = name.format(f"sub-{number}")
        make.run(tmp_path / f"{stem}_bold.nii")
        make.write_table(make.events(), tmp_path / f"{stem}_events.tsv")
    listed, scandir = Counter(), os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.update([folder]) or scandir(folder))
    assert len(plan_trials(tmp_path, mask=make.mask()).parts) == 5
    assert set(listed.values()) == {1}
