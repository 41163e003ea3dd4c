"""Files as real tools wrote them."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nilearn import signal
from nilearn.maskers import NiftiLabelsMasker
from scipy.io import loadmat

from bayes_fmri import read_scans, read_trials
from tests.io import builders as make


def test_tables_with_headers(real_data):
    for name, shape in {"xcpd.tsv": (225, 360), "OHSU_0050142_rois_cc400.1D": (78, 392)}.items():
        scans = read_scans(real_data / "formats" / name)
        expected = pd.read_csv(real_data / "formats" / name, sep="\t")
        assert scans[0].shape == shape
        np.testing.assert_allclose(scans[0], expected, rtol=1e-12)
        assert list(scans.regions) == [name.lstrip("#") for name in expected]


def test_tables_without_headers(real_data):
    text, matlab = (real_data / "formats" / n for n in ("timeseries_ho.csv", "BOLD_rsfMRI.mat"))
    for path, expected in {
        text: np.loadtxt(text, delimiter=","),
        matlab: loadmat(matlab)["tc"],
    }.items():
        with pytest.raises(ValueError, match="orientation="):
            read_scans(path)
        np.testing.assert_array_equal(
            read_scans(path, orientation="regions-by-time")[0], expected.T
        )


def test_gifti(real_data):
    path = real_data / "formats/task.func.gii"
    np.testing.assert_array_equal(read_scans(path)[0], nib.load(path).agg_data().T)
    with pytest.raises(ValueError, match="Pass tr="):
        read_trials(path, make.events()[:1])
    assert read_trials(path, make.events()[:1], tr=2).X.shape == (1, 642)


@pytest.mark.parametrize(
    ("study", "label", "count"),
    [
        ("ds003", None, 64),
        ("ds005", None, 86),
        ("ds005", "parametric gain", 86),
        ("ds000140", "temperature", 10),
    ],
)
def test_events(real_data, study, label, count):
    (path,) = (real_data / "formats/events").glob(f"{study}_*")
    bold = make.nifti(np.random.default_rng(0).standard_normal((2, 1, 1, 620)))
    trials = read_trials(bold, path, label=label)
    expected = pd.read_csv(path, sep="\t").dropna(subset=label or "trial_type")
    assert len(trials) == count
    assert trials.y.tolist() == expected[label or "trial_type"].tolist()
    assert trials.table["onset"].tolist() == expected["onset"].tolist()
    if study == "ds000140":
        with pytest.raises(ValueError, match=r"label=; the choices are \['temperature'"):
            read_trials(bold, path)


def test_confounds(real_data, tmp_path):
    values = np.random.default_rng(0).standard_normal((30, 3))
    series = make.write_table(pd.DataFrame(values, columns=list("abc")), tmp_path / "a.tsv")
    paths = list((real_data / "formats/confounds").glob("*.tsv"))
    assert len(paths) == 3
    for path in paths:
        table = pd.read_csv(path, sep="\t")
        limit = table["framewise_displacement"].quantile(0.8)
        scans = read_scans(
            series, confounds=path, confound_columns="trans_?_derivative1", max_fd=limit
        )
        unsteady = table.filter(like="non_steady").any(axis=1)
        kept = ~((table["framewise_displacement"] > limit) | unsteady).to_numpy()
        np.testing.assert_array_equal(scans.censor[0], ~kept)
        regressors = table.filter(regex="^trans_._derivative1$").bfill()[kept]
        expected = signal.clean(values[kept], detrend=False, standardize=None, confounds=regressors)
        np.testing.assert_allclose(scans[0][kept], expected, atol=1e-10)
        assert np.isfinite(read_scans(series, confounds=path)[0]).all()


def test_the_aal_atlas(real_data):
    atlas, labels = real_data / "aal_atlas/aal.nii.gz", real_data / "aal_atlas/labels.csv"
    affine = np.array([[6, 0, 0, -90], [0, 6, 0, -125], [0, 0, 6, -71], [0, 0, 0, 1.0]])
    bold = make.nifti(make.bold_array(shape=(31, 37, 31))[..., :3], affine=affine)
    scans = read_scans(bold, atlas=atlas, atlas_labels=labels)
    assert list(scans.regions) == pd.read_csv(labels)["name"].tolist()
    expected = NiftiLabelsMasker(atlas, standardize=None, reports=False).fit_transform(bold)
    np.testing.assert_allclose(scans[0], expected, rtol=1e-5)
