"""A file at a time gives what all at once give, also on a Dask cluster that loses a worker."""

import os
import shutil
import signal
import threading

import joblib
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from bayes_fmri import read_scans, read_trials
from bayes_fmri.io import fit_files, transform_files
from bayes_fmri.mining import ShortScanWarning, TransientFeatures
from bayes_fmri.models import HierarchicalGNB, HierarchicalLDA, SparseFactorClassifier
from benchmarks.harness import peak_megabytes
from tests.io import builders as make


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return make.fmriprep(tmp_path_factory.mktemp("cohort"), [f"{n:02}" for n in range(8)])


def test_fit_files_equals_fit(cohort):
    trials = read_trials(cohort)
    whole, streamed = (
        HierarchicalGNB().fit(trials.X, trials.y),
        fit_files(HierarchicalGNB(), cohort),
    )
    xr.testing.assert_allclose(streamed.theta_, whole.theta_, atol=1e-6)
    xr.testing.assert_allclose(
        streamed.contrast("face - house"), whole.contrast("face - house"), atol=1e-6
    )
    np.testing.assert_array_equal(streamed.predict(trials.X), whole.predict(trials.X))
    assert streamed.space_ == trials.space


def test_beta_images_whose_subjects_are_interleaved(tmp_path):
    betas = np.random.default_rng(0).standard_normal((150, 2, 2, 2)).astype(np.float32)
    paths = [make.write(make.nifti(beta), tmp_path / f"{n}.nii") for n, beta in enumerate(betas)]
    table = pd.DataFrame({"trial_type": list("ab") * 75, "subject": list("xyz") * 50})
    whole = HierarchicalGNB().fit(betas.reshape(150, -1), table["trial_type"], table["subject"])
    np.testing.assert_allclose(
        fit_files(HierarchicalGNB(), paths, table).theta_, whole.theta_, atol=1e-6
    )


@pytest.mark.parametrize(("budget", "tolerance"), [(2**26, 1e-5), (0, 0.05)])
def test_a_diagnosis_is_calibrated_on_everyone(monkeypatch, budget, tolerance):
    monkeypatch.setattr("bayes_fmri.io.cohort._KEPT_VALUES", budget)
    rng, person = np.random.default_rng(0), np.arange(25).repeat(64)
    betas = rng.normal(size=(25, 3, 3, 3, 64)) + rng.normal(size=(25, 3, 3, 3, 1))
    betas[1::2] += 0.7  # Five people, evenly spaced, would all be controls.
    images = list(map(make.nifti, betas))
    table = pd.DataFrame({"subject": person, "trial_type": np.array(["well", "ill"])[person % 2]})
    trials = read_trials(images, table)
    new = trials.X.rename(index=lambda one: one + 100, level="subject")
    whole = HierarchicalGNB().fit(trials.X, trials.y).predict_proba(new)
    streamed = fit_files(HierarchicalGNB(), images, table).predict_proba(new)
    assert abs(streamed - whole).mean() < tolerance


def test_ids_that_repeat_across_studies_are_not_merged(tmp_path):
    folders = [make.fmriprep(tmp_path / study, runs=[1], seed=ord(study)) for study in "ab"]
    with pytest.raises(ValueError, match="repeats across 'study'"):
        fit_files(HierarchicalGNB(), folders)
    assert fit_files(HierarchicalGNB(effects="study/subject"), folders).theta_.sizes["domain"] == 4


def test_a_model_that_needs_all_trials_is_refused(cohort):
    with pytest.raises(TypeError, match="needs all trials at once"):
        fit_files(SparseFactorClassifier(), cohort)


@pytest.mark.parametrize("budget", [2**26, 0])
def test_lda_takes_a_file_at_a_time(cohort, monkeypatch, budget):
    monkeypatch.setattr("bayes_fmri.io.cohort._KEPT_VALUES", budget)
    trials = read_trials(cohort)
    whole, streamed = (
        HierarchicalLDA().fit(trials.X, trials.y),
        fit_files(HierarchicalLDA(), cohort),
    )
    xr.testing.assert_allclose(streamed.patterns_, whole.patterns_, atol=1e-5)
    assert streamed.decoder_.covariance.n_examples == len(trials.y) * (8 if budget else 5) / 8
    gaps = streamed.predict_proba(trials.X) - whole.predict_proba(trials.X)
    assert abs(gaps).max() < (1e-3 if budget else 0.2)


def test_a_hundred_subjects_take_the_memory_of_a_few(tmp_path):
    values = np.tile(make.bold_array(shape=(16, 16, 16)), 5)
    first = make.write(make.nifti(values), tmp_path / "sub-0_bold.nii")
    for subject in range(1, 100):
        os.link(first, tmp_path / f"sub-{subject}_bold.nii")
    mask = np.zeros((16, 16, 16), bool)
    mask[:5] = True

    def fit(files):
        return fit_files(HierarchicalGNB(), files, make.events(), mask=mask, n_jobs=2)

    fit(tmp_path / "sub-?_bold.nii")  # Compiling is no part of the fit's memory.
    assert peak_megabytes(lambda: fit(tmp_path)) < 6 * values.nbytes / 1e6
    shutil.rmtree(tmp_path)


def test_transform_files_equals_transform(tmp_path):
    paths = make.region_tables(tmp_path, ["02", "03"])
    paths.insert(0, make.region_tables(tmp_path, ["01"], regions="ACD")[0])
    paths.insert(0, make.region_tables(tmp_path, ["00"], n_volumes=10)[0])
    with pytest.warns(ShortScanWarning):
        expected = TransientFeatures(features="pairs").fit_transform(read_scans(paths))
    with pytest.warns(ShortScanWarning):
        found = transform_files(TransientFeatures(features="pairs"), paths)
    pd.testing.assert_frame_equal(found, expected)


def test_groups_are_learnt_first(tmp_path):
    paths = make.region_tables(tmp_path)
    with pytest.raises(ValueError, match="Fit the transformer first"):
        transform_files(TransientFeatures(), paths)
    transformer = TransientFeatures().fit(read_scans(paths[:2]))
    expected = transformer.transform(read_scans(paths))
    pd.testing.assert_frame_equal(transform_files(transformer, paths), expected)


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="kills a process by signal")
def test_dask_equals_local_with_a_worker_killed_midway(cohort, tmp_path):
    distributed = pytest.importorskip("distributed")
    local = fit_files(HierarchicalGNB(), cohort)
    tables = make.region_tables(tmp_path)
    features = transform_files(TransientFeatures(features="pairs"), tables)
    killed, finished = threading.Event(), []

    class KillABusyWorker(distributed.SchedulerPlugin):
        def transition(self, key, start, finish, *_, **__):
            finished.extend([key] if finish == "memory" else [])
            busy = [w for w in cluster.scheduler.workers.values() if w.processing]
            if len(finished) >= 3 and busy and not killed.is_set():
                killed.set()
                os.kill(busy[0].pid, signal.SIGKILL)

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster),
        joblib.parallel_config(backend="dask"),
    ):
        cluster.scheduler.add_plugin(KillABusyWorker())
        remote = fit_files(HierarchicalGNB(), cohort)
        assert killed.is_set()
        remote_features = transform_files(TransientFeatures(features="pairs"), tables)
    xr.testing.assert_identical(remote.theta_, local.theta_)
    np.testing.assert_equal(vars(remote.tempering_), vars(local.tempering_))
    pd.testing.assert_frame_equal(remote_features, features)
