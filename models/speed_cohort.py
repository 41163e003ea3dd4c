"""Time and memory of the file-at-a-time fit over 100 subjects, and of saving its model."""

import os
import pickle
import tempfile
from functools import partial
from pathlib import Path

import joblib
import numpy as np
from nilearn.maskers import NiftiMasker

from bayes_fmri import load
from bayes_fmri.io import fit_files
from bayes_fmri.models import HierarchicalGNB
from benchmarks.harness import peak_megabytes, report, seconds
from models.noise_files import GRID_5MM, write_runs

N_VOLUMES = 100


def cohort(scratch):
    paths = write_runs(scratch / "cohort", 100, GRID_5MM, N_VOLUMES)
    mask = scratch / "cohort/mask.nii.gz"
    masker = NiftiMasker(mask, standardize=None, reports=False).fit()

    def fit(files=paths, **options):
        return fit_files(HierarchicalGNB(), files, mask=mask, **options)

    def mask_alone(path):
        masker.transform(path)

    model = fit(paths[:30])
    threaded = joblib.Parallel(-1, prefer="threads")
    calls = {
        "fit_files": fit,
        "fit_files, n_jobs=1": partial(fit, n_jobs=1),
        "NiftiMasker alone": lambda: list(map(mask_alone, paths)),
        "NiftiMasker alone, on threads": lambda: threaded(map(joblib.delayed(mask_alone), paths)),
    }
    report(
        f"A GNB over 100 subjects: {N_VOLUMES} volumes, {masker.n_elements_:,} voxels, gzipped",
        [{"method": name, "seconds": seconds(call, 1, warm=False)} for name, call in calls.items()],
    )
    subject = 4e-6 * np.prod(GRID_5MM) * N_VOLUMES
    peaks = {
        "fit_files, 10 subjects": peak_megabytes(partial(fit, paths[:10])),
        "fit_files, 100 subjects": peak_megabytes(fit),
        "NiftiMasker, 1 subject": peak_megabytes(partial(mask_alone, paths[0])),
    }
    rows = [
        {"method": name, "peak (MB)": peak, "in subjects' images": peak / subject}
        for name, peak in peaks.items()
    ]
    report("Its memory", rows)
    return model


def saving_rows(model, scratch):
    saved, pickled = scratch / "model.nc", scratch / "model.pickle"

    def dump():
        with pickled.open("wb") as file:
            pickle.dump(model, file)
            os.fsync(file.fileno())

    calls = {
        "save": (partial(model.save, saved), dump),
        "load": (partial(load, saved), lambda: pickle.loads(pickled.read_bytes())),
    }
    for name, (ours, peer) in calls.items():
        yield {"call": name, "seconds": seconds(ours, 5), "pickle (s)": seconds(peer, 5)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = cohort(Path(folder))
        report("Saving a GNB of 30 subjects", saving_rows(model, Path(folder)))
