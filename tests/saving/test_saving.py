"""What `save` and `load` promise, beyond giving the same results."""

import json
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from bayes_fmri import load, read_trials
from bayes_fmri.evaluation import RegionAverager
from bayes_fmri.io import saving
from bayes_fmri.models import DomainMixture, HierarchicalGNB
from tests.io import builders as make
from tests.saving import kinds
from tests.saving.first_files import FOLDER, KINDS, examples, fitted, outputs


@pytest.fixture
def path(tmp_path):
    fitted("gnb").save(tmp_path / "model.nc")
    return tmp_path / "model.nc"


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_files_still_open(kind):
    folder = FOLDER / "format_1"
    estimator, (X, y) = load(folder / f"{kind}.nc"), KINDS[kind][1]()
    with np.load(folder / "expected.npz") as expected:
        np.testing.assert_allclose(outputs(estimator, X), expected[kind], rtol=1e-4, atol=1e-6)
    if hasattr(estimator, "partial_fit"):
        new = (X[:8] * 1.1).rename(index={"s1": "s5"})
        estimator.partial_fit(new) if y is None else estimator.partial_fit(new, np.asarray(y)[:8])
        with np.load(folder / "updated.npz") as expected:
            found, before = outputs(estimator, new), expected[kind]
        if getattr(estimator, "tempering_", None):  # It calibrates again, by today's method.
            assert found.argmax(axis=1).tolist() == before.argmax(axis=1).tolist()
        else:  # HierarchicalNormal fits again with heavy tails, which format 1 lacked.
            np.testing.assert_allclose(found, before, atol=0.05 if kind == "normal" else 1e-3)


def test_every_public_estimator_has_a_committed_file():
    from bayes_fmri import evaluation, mining, models

    public = {getattr(each, name) for each in (evaluation, mining, models) for name in each.__all__}
    saved = {type(kind.build()) for kind in kinds.KINDS.values()}
    assert {kind for kind in public if hasattr(kind, "save")} == saved


@pytest.mark.parametrize(
    "value",
    [
        [None, float("inf"), 2**80, b"\0\xff", (1, "a"), np.float32(0.1), range(3)],
        {"type": "tuple", "value": [1]},
        {("a", 1): {2}, 3: np.str_("é")},
        np.arange(6, dtype=">i2").reshape(2, 3),
        np.array(["=a", "顔\n"]),
        np.arange(100_000),
        pd.Series([0.3, 0.7], ["face", "house"], name="prior"),
        pd.Series([1, None], dtype="Int64").array,
        pd.Categorical(["u", "v"], ["v", "u"], ordered=True),
    ],
)
def test_parameters_come_back_as_they_were(tmp_path, value):
    RegionAverager(value).save(tmp_path / "model.nc")
    found = load(tmp_path / "model.nc").labels
    assert (type(found), repr(found)) == (type(value), repr(value))


@pytest.mark.parametrize("make_generator", [np.random.default_rng, np.random.RandomState])
def test_a_generator_goes_on_where_it_was(tmp_path, make_generator):
    generator = make_generator(3)
    generator.random(5)
    DomainMixture(random_state=generator).save(tmp_path / "model.nc")
    assert load(tmp_path / "model.nc").random_state.random() == generator.random()


@pytest.mark.parametrize("as_days", [np.asarray, lambda days: days.date, lambda days: [*days]])
def test_domains_may_be_dates(tmp_path, as_days):
    X, y = map(np.asarray, examples())
    days = np.asarray(as_days(pd.to_datetime(np.arange(len(X)) * 2 // len(X), unit="D")))
    (model := HierarchicalGNB().fit(X, y, domains=days)).save(tmp_path / "model.nc")
    found = load(tmp_path / "model.nc").predict_proba(X, domains=days)
    np.testing.assert_array_equal(found, model.predict_proba(X, domains=days))


@pytest.mark.parametrize(
    "labels", [["=1+1", "../a/b"], ["007", "7.0"], ["", "a\0顔"], [-1, 2], [False, True]]
)
def test_labels_come_back_unchanged(tmp_path, labels):
    X, y = examples()
    y = np.array(labels, dtype=object)[(y == "face").astype(int)]
    model = HierarchicalGNB().fit(X.rename(index={"s1": "/ \t=x"}), y)
    model.save(tmp_path / "model.nc")
    loaded = load(tmp_path / "model.nc")
    assert [(type(c), c) for c in loaded.classes_.tolist()] == [
        (type(c), c) for c in sorted(labels)
    ]
    xr.testing.assert_identical(loaded.theta_, model.theta_)


def test_a_loaded_model_refuses_another_mask_of_equal_size(tmp_path):
    bold = make.nifti(make.bold_array())
    trials = read_trials(bold, make.events(), mask=make.mask())
    HierarchicalGNB().fit(trials.X, trials.y).save(tmp_path / "model.nc")
    model = load(tmp_path / "model.nc")
    assert model.predict(read_trials(bold, make.events(), like=model).X).tolist() == list(trials.y)
    np.testing.assert_array_equal(model.space_.mask_image().get_fdata(), make.mask_array())

    shifted = read_trials(bold, make.events(), mask=np.roll(make.mask_array(), -1, axis=0)).X
    moved = make.nifti(make.bold_array(), affine=make.AFFINE * [-1, 1, 1, 1])
    flipped = read_trials(moved, make.events(), mask=make.mask_array()).X
    later = read_trials(bold, make.events(), mask=make.mask(), window=(6, 10)).X
    for X in (shifted, flipped, later):
        assert X.shape == trials.X.shape
        with pytest.raises(ValueError, match=r"mask|space|preprocessing"):
            model.predict(X)
    shifted.attrs.clear()  # As after a step of a Pipeline: the voxels' names still tell.
    with pytest.raises(ValueError, match="feature names"):
        model.predict(shifted)
    with pytest.raises(ValueError, match="another space than the fitted model"):
        read_trials(moved, make.events(), like=model)


def test_a_tables_own_space_attribute_is_kept(path):
    X, y = examples()
    X.attrs["space"] = "MNI"
    HierarchicalGNB().fit(X, y).save(path)
    assert load(path).space_ == "MNI"


def test_a_model_of_cifti_data_keeps_its_grayordinates(tmp_path):
    image = make.dense_series(make.bold_array(shape=(40,)).T)
    trials = read_trials(image, make.events())
    HierarchicalGNB().fit(trials.X, trials.y).save(tmp_path / "model.nc")
    model = load(tmp_path / "model.nc")
    assert model.space_ == trials.space
    assert model.space_.to_image(model.mu_).header.get_axis(1) == make.brain_models()


def test_xarray_reads_what_was_learnt_by_label(path):
    X, y = examples()
    with xr.open_datatree(path, engine="h5netcdf") as saved:
        assert saved.attrs["format_version"] == saving.FORMAT_VERSION
        assert json.loads(saved.attrs["parameters"])["method"] == "marginal"
        mean = saved["statistics/mean"].sel(domain="s2", condition="face", feature="c")
        assert mean == pytest.approx(X[y == "face"].loc["s2", "c"].mean())
        xr.testing.assert_equal(saved["means/theta"], load(path).theta_)
        assert saved["prior/varies"].dtype == bool


def test_a_value_that_is_no_plain_data_leaves_the_old_file(path):
    before = path.read_bytes()
    with pytest.raises(TypeError, match=r"Cannot save .*print"):
        HierarchicalGNB(priors=print).save(path)
    with pytest.raises(TypeError, match="an estimator of bayes_fmri"):
        type("HierarchicalGNB", (HierarchicalGNB,), {})().save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


FILL_THE_DISK = """
import errno, gc, resource, sys
from pathlib import Path
from bayes_fmri import load

path = Path(sys.argv[1])
model, size = load(path), path.stat().st_size
for room in [*range(0, size, size // int(sys.argv[2])), size - 1]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    try:
        model.save(path)
    except OSError as error:
        assert error.errno == errno.EFBIG
    else:
        sys.exit(f"{size} bytes went into {room}")
    gc.collect()
"""


@pytest.mark.parametrize("is_large", [False, True])
def test_a_full_disk_is_an_error_and_leaves_the_old_file(path, is_large):
    if is_large:  # With this many variables, HDF5 reads back some of what it has written.
        model = kinds.fitted("factor_own_voxels")
        model.model_.groups *= 60
        model.save(path)
    before, steps = path.read_bytes(), "1" if is_large else "20"
    run = subprocess.run([sys.executable, "-c", FILL_THE_DISK, path, steps], capture_output=True)
    assert (run.returncode, run.stderr) == (0, b"")
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_newer_format_is_refused(path):
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = saving.FORMAT_VERSION + 1
    with pytest.raises(ValueError, match=r"model.nc: it was saved by a newer version"):
        load(path)


def test_damaged_and_foreign_files_are_refused(path):
    content = bytearray(path.read_bytes())
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(ValueError, match=r"model.nc: truncated"):
        load(path)
    model = fitted("gnb")
    for part in (
        model.statistics_.means,
        np.float64(model.tempering_.level),
        np.bytes_("face\0house"),
    ):
        damaged = content.copy()
        damaged[content.index(part.tobytes())] ^= 1
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"model.nc: truncated, damaged"):
            load(path)
    xr.Dataset({"a": ("x", [1])}).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match=r"model.nc: .*not a saved bayes_fmri model"):
        load(path)


def test_an_array_of_absurd_size_is_refused(path):
    with h5py.File(path, "r+") as file:
        del file["statistics/mean"]
        file.create_dataset("statistics/mean", (10**6, 10**6), float, chunks=(1, 100))
    with pytest.raises(ValueError, match=r"model.nc: .*claims shape"):
        load(path)


@pytest.mark.parametrize("name", ["fractions.Fraction", "FixedPrior", "load"])
def test_only_the_packages_estimators_are_built(path, name):
    with h5py.File(path, "r+") as file:
        file.attrs["estimator"] = name
    with pytest.raises(ValueError, match="no estimator of this version"):
        load(path)
