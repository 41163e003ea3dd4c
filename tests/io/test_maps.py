"""Effect maps are read with no label, and with the right variances."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from bayes_fmri import read_maps

NAMES = {
    "bids": ("sub-{0}/sub-{0}_contrast-a_stat-effect_statmap", "effect", "variance"),
    "fsl": ("sub-{0}/stats/cope1", "cope", "varcope"),
    "nilearn": ("sub-{0}_effect_size", "size", "variance"),
}


def save(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.Nifti1Image(value * np.ones((3, 4, 2), np.float32), np.eye(4)).to_filename(path)
    return path


def write_maps(folder, kind="bids"):
    """Person n has the effect n and the variance n squared, but 0 in one plane."""
    name, effect, variance = NAMES[kind]
    for n in (1, 2, 10):
        path = save(folder / f"{name.format(n)}.nii.gz", n)
        squares = n**2 * (np.arange(2) < n)
        save(path.with_name(path.name.replace(effect, variance)), squares.astype(np.float32))


@pytest.mark.parametrize("kind", NAMES)
def test_variances_are_found_beside_the_maps_and_rows_by_subject(tmp_path, kind):
    write_maps(tmp_path, kind)
    given = {"bids": "", "fsl": "*/stats/*cope1.nii.gz", "nilearn": "*.nii.gz"}[kind]
    table = pd.DataFrame({"participant_id": ["sub-10", "sub-2", "sub-1"], "age": [50, 42, 41]})
    maps = read_maps(tmp_path / given, table)
    assert maps.table["age"].tolist() == [41, 42, 50]
    assert maps.X.isna().sum(axis=1).tolist() == [12, 0, 0]
    assert maps.X.mean(axis=1).tolist() == [1, 2, 10]
    assert maps.X.attrs["space"] == maps.space
    np.testing.assert_array_equal(maps.sigma, maps.X)
    assert read_maps(tmp_path / given, variances=None).sigma is None


def test_a_stack_needs_no_table(tmp_path):
    values = 1 + np.random.default_rng(0).random((3, 4, 2, 5), np.float32)
    maps = read_maps(
        nib.Nifti1Image(values, np.eye(4)), variances=nib.Nifti1Image(values**2, np.eye(4))
    )
    np.testing.assert_allclose(maps.to_image(maps.sigma).get_fdata(), values, rtol=1e-6)
    assert maps.table.shape == (5, 0)


def test_variances_that_do_not_belong_are_refused(tmp_path):
    write_maps(tmp_path)
    variances = sorted(
        tmp_path.rglob("*variance*"), key=lambda path: len(path.name) + int(path.name[4]) / 10
    )
    assert read_maps(tmp_path, variances=variances).sigma.max(axis=1).tolist() == [1, 2, 10]
    with pytest.raises(ValueError, match="another subject"):
        read_maps(tmp_path, variances=variances[::-1])
    with pytest.raises(ValueError, match="2 variance images for 3"):
        read_maps(tmp_path, variances=variances[:2])
    save(variances[1], -1)
    with pytest.raises(ValueError, match=r"sub-2.*negative"):
        read_maps(tmp_path)
    variances[1].unlink()
    with pytest.raises(ValueError, match=r"sub-2.*no variance map"):
        read_maps(tmp_path)


@pytest.mark.parametrize(
    "folder", ["sub-{}_run-{}.feat", "sub-{}/run{}.feat", "sub-{}/ses-1/func/run{}.feat"]
)
def test_the_runs_of_one_person_are_known_by_their_folders(tmp_path, folder):
    for study, person, run in np.ndindex(2, 2, 2):
        save(tmp_path / "ab"[study] / folder.format(person, run) / "stats/cope1.nii.gz", 1)
    index = read_maps(tmp_path / "**/cope1.nii.gz").X.index
    assert index.get_level_values("subject").tolist() == ["sub-0", "sub-0", "sub-1", "sub-1"] * 2
    assert index.get_level_values("study").tolist() == list("aaaabbbb")


def test_the_contrasts_of_a_folder_are_not_mixed(tmp_path):
    for person, number in np.ndindex(2, 2):
        save(tmp_path / f"sub-{person}_contrast-c{number}_stat-effect_statmap.nii.gz", 1 + number)
    with pytest.raises(ValueError, match=r"differ in contrast.*select="):
        read_maps(tmp_path)
    assert read_maps(tmp_path, select={"contrast": "c1"}).X.mean(axis=1).tolist() == [2, 2]


def test_a_row_per_person_serves_all_of_their_maps(tmp_path):
    for person, visit in np.ndindex(2, 2):
        save(tmp_path / f"sub-{person}_ses-{visit}_stat-effect_statmap.nii.gz", 1)
    table = pd.DataFrame({"participant_id": ["sub-1", "sub-7", "sub-0"], "age": [31, 37, 30]})
    maps = read_maps(tmp_path, table)
    assert maps.table["age"].tolist() == [30, 30, 31, 31]
    assert maps.summary.as_dict()["Left out"] == ["1 row for other images"]
    with pytest.raises(ValueError, match="1 rows for 2"):
        read_maps(tmp_path, table.iloc[[0, 0, 2]])


@pytest.mark.parametrize(
    "name", ["sub-{}_cope{}.nii", "sub-{}/con_000{}.nii", "sub-{}_contrast-c{}_statmap.nii"]
)
def test_the_contrasts_that_a_wildcard_finds_are_not_mixed(tmp_path, name):
    paths = [tmp_path / name.format(*numbers) for numbers in np.ndindex(3, 2)]
    for path in paths:
        save(path, 1)
    with pytest.raises(ValueError, match="may be different contrasts"):
        read_maps(tmp_path / "**/*.nii")
    assert len(read_maps(paths[::2]).X) == 3
    table = pd.DataFrame({"file": paths, "cue": ["face", "house"] * 3})
    assert read_maps(paths, table).table["cue"].tolist() == [*table["cue"]]


@pytest.mark.parametrize(
    "name",
    [
        "sub-{}_sess{}_cope.nii",
        "sub-{}_dir-d{}_cope.nii",
        "pt{}{}_run1.nii",
        "{1}/{0}.nii",
        "group{1}_0{0}.nii",
        "author{0}_20{0}{1}.nii",
    ],
)
def test_plain_runs_and_one_map_a_person_need_no_table(tmp_path, name):
    for numbers in np.ndindex(3, 2):
        save(tmp_path / name.format(*numbers), 1)
    assert len(read_maps(tmp_path / "**/*.nii").X) == 6


@pytest.mark.parametrize(
    "name",
    [
        "S0{}/run{}.feat/stats/cope1.nii",
        "subj_{}_day{}.nii",
        "10030{}/run{}.feat/stats/cope1.nii",
        "AB0{}_ses-{}_cope.nii",
        "AB{}_t{}.nii",
        "0{}/dose{}/cope.nii",
        "week{1}/10030{0}.nii",
    ],
)
def test_maps_that_may_share_a_person_are_not_taken_for_different_people(tmp_path, name):
    paths = [tmp_path / name.format(*numbers) for numbers in np.ndindex(3, 2)]
    for path in paths:
        save(path, 1)
    with pytest.raises(ValueError, match="may be one person's"):
        read_maps(paths)
    assert len(read_maps(paths[::2]).X) == 3
    table = pd.DataFrame({"file": paths, "subject": ["x1", "x1", "x2", "x2", "x3", "x3"]})
    assert read_maps(paths, table).X.index.get_level_values("subject").tolist() == [
        *table["subject"]
    ]
