"""Time the readers, the file-at-a-time fit, saving and the command line, beside their peers."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import joblib
import nibabel as nib
import numpy as np
import pandas as pd
from nibabel import cifti2
from nilearn import signal
from nilearn.glm.first_level import FirstLevelModel
from nilearn.maskers import NiftiLabelsMasker, NiftiMasker

from bayes_fmri import load, read_scans, read_trials
from bayes_fmri.io import fit_files, transform_files
from bayes_fmri.mining import TransientFeatures
from bayes_fmri.models import HierarchicalGNB
from benchmarks.harness import peak_megabytes, report, seconds

TR = 2.0
RANDOM = np.random.default_rng(0)


def once(function):
    return seconds(function, repeats=1, warm=False)


def brain(shape):
    """An ellipsoid that fills a quarter of the grid, as a brain does in MNI space."""
    axes = np.ogrid[tuple(slice(-1, 1, length * 1j) for length in shape)]
    return nib.Nifti1Image(np.uint8(sum(axis**2 for axis in axes) < 0.63), np.eye(4))


def events_for(n_volumes):
    onsets = np.arange(0, TR * n_volumes - 12, 12.0)
    labels = np.resize(["face", "house"], len(onsets))
    return pd.DataFrame({"onset": onsets, "duration": 2.0, "trial_type": labels})


def write_runs(folder, n_subjects, shape, n_volumes, extension=".nii.gz"):
    """Subjects share three files of noise through hard links, which spares the disk."""
    folder.mkdir()
    paths = [folder / f"sub-{n:03}_task-a_bold{extension}" for n in range(n_subjects)]
    for number, path in enumerate(paths):
        if number >= 3:
            os.link(paths[number % 3], path)
        else:
            values = 500 + 5 * RANDOM.standard_normal((n_volumes, *shape[::-1]), np.float32).T
            image = nib.Nifti1Image(values, np.eye(4))
            image.header["pixdim"][4] = TR
            nib.save(image, path)
    events_for(n_volumes).to_csv(folder / "task-a_events.tsv", sep="\t", index=False)
    nib.save(brain(shape), folder / "mask.nii.gz")
    return paths


def row(case, peer_name, ours, peer, timer=seconds):
    our_time, peer_time = timer(ours), timer(peer)
    return {
        "case": case,
        "bayes_fmri (s)": our_time,
        "peer": peer_name,
        "peer (s)": peer_time,
        "ratio": peer_time / our_time,
    }


def cohort(scratch):
    shape, n_volumes = (37, 44, 37), 100
    paths = write_runs(scratch / "cohort", 100, shape, n_volumes)
    mask = scratch / "cohort/mask.nii.gz"
    masker = NiftiMasker(mask, standardize=None, reports=False).fit()

    def fit(files=paths, **options):
        return fit_files(HierarchicalGNB(), files, mask=mask, **options)

    def mask_alone(path):
        masker.transform(path)

    fit(paths[:6])
    threaded = joblib.Parallel(-1, prefer="threads")
    timings = {
        "fit_files": once(fit),
        "fit_files, n_jobs=1": once(lambda: fit(n_jobs=1)),
        "NiftiMasker alone": once(lambda: list(map(mask_alone, paths))),
        "NiftiMasker alone, on threads": once(
            lambda: threaded(map(joblib.delayed(mask_alone), paths))
        ),
    }
    title = f"A GNB over 100 subjects: {n_volumes} volumes, {masker.n_elements_:,} voxels, gzipped"
    report(title, [{"method": name, "seconds": time} for name, time in timings.items()])
    subject = 4e-6 * np.prod(shape) * n_volumes
    peaks = {
        "fit_files, 10 subjects": peak_megabytes(lambda: fit(paths[:10])),
        "fit_files, 100 subjects": peak_megabytes(fit),
        "NiftiMasker, 1 subject": peak_megabytes(lambda: mask_alone(paths[0])),
    }
    rows = [
        {"method": n, "peak (MB)": mb, "subjects' images": mb / subject} for n, mb in peaks.items()
    ]
    report("Its memory", rows)
    return fit(paths[:30])


def trial_rows(scratch):
    sizes = {
        "12 small runs": (12, (40, 20, 1), 120, ".nii.gz"),
        "2 runs at 3 mm": (2, (61, 73, 61), 60, ".nii.gz"),
        "2 runs at 2 mm, uncompressed": (2, (91, 109, 91), 60, ".nii"),
        "1 run of 3,000 volumes": (1, (16, 16, 16), 3000, ".nii"),
    }
    for number, (case, size) in enumerate(sizes.items()):
        paths = write_runs(scratch / f"runs{number}", *size)
        mask = brain(size[1]) if size[1][2] > 1 else nib.Nifti1Image(np.ones(size[1]), np.eye(4))
        masker = NiftiMasker(mask, detrend=True, standardize="zscore_sample", reports=False).fit()
        yield row(
            case,
            "NiftiMasker",
            lambda paths=paths, mask=mask: read_trials(paths, mask=mask),
            lambda paths=paths, masker=masker: [masker.transform(path) for path in paths],
            lambda function: seconds(function, repeats=1),
        )
    path, mask = scratch / "cohort/sub-000_task-a_bold.nii.gz", brain((37, 44, 37))
    events = events_for(100)
    events["trial_type"] = [f"t{trial:02}" for trial in range(len(events))]

    def first_level():
        masker = NiftiMasker(mask, standardize=None, reports=False).fit()
        model = FirstLevelModel(TR, mask_img=masker, noise_model="ols", reports=False).fit(
            path, events
        )
        return [model.compute_contrast(t, output_type="effect_size") for t in events["trial_type"]]

    yield row(
        "1 run, a GLM estimate per trial",
        "FirstLevelModel",
        lambda: read_trials(path, events, mask=mask, estimate="glm"),
        first_level,
        lambda function: seconds(function, repeats=1),
    )
    betas = [scratch / f"beta_{number}.nii.gz" for number in range(200)]
    nib.save(nib.load(path).slicer[..., 0], betas[0])
    for beta in betas[1:]:
        os.link(betas[0], beta)
    masker = NiftiMasker(mask, standardize=None, reports=False).fit()
    labels = ["a", "b"] * 100
    yield row(
        "200 beta images",
        "NiftiMasker",
        lambda: read_trials(betas, labels, mask=mask),
        lambda: masker.transform(betas),
        once,
    )
    axis = cifti2.BrainModelAxis.from_surface(np.arange(91282), 91282, "CortexLeft")
    values = RANDOM.standard_normal((300, len(axis)), np.float32)
    dense = scratch / "dense.dtseries.nii"
    nib.save(cifti2.Cifti2Image(values, (cifti2.SeriesAxis(0, TR, 300), axis)), dense)
    yield row(
        "1 CIFTI run, 91,282 x 300",
        "nibabel and signal.clean",
        lambda: read_trials(dense, events_for(300)),
        lambda: signal.clean(nib.load(dense).get_fdata(dtype=np.float32)),
        lambda function: seconds(function, repeats=1),
    )


def scan_rows(scratch):
    for count, shape in {200: (200, 100), 20: (1200, 400)}.items():
        paths = [scratch / f"sub-{count}x{n}_timeseries.tsv" for n in range(count)]
        table = pd.DataFrame(RANDOM.standard_normal(shape)).add_prefix("region")
        table.to_csv(paths[0], sep="\t", index=False, float_format="%.6f")
        for path in paths[1:]:
            os.link(paths[0], path)
        yield row(
            f"{count} tables of {shape[0]} x {shape[1]}",
            "pandas.read_csv",
            lambda paths=paths: read_scans(paths),
            lambda paths=paths: [pd.read_csv(path, sep="\t").to_numpy() for path in paths],
            lambda function: seconds(function, repeats=2, warm=False),
        )
    transformer = TransientFeatures(features="pairs")
    transform_files(transformer, paths[:2])
    yield row(
        "the same, mined a file at a time",
        "read_scans, then transform",
        lambda: transform_files(transformer, paths),
        lambda: transformer.transform(read_scans(paths)),
        once,
    )
    runs = sorted(scratch.glob("cohort/*bold.nii.gz"))[:6]
    inside = np.asarray(brain((37, 44, 37)).dataobj)
    atlas = nib.Nifti1Image(np.int16(inside * RANDOM.integers(1, 201, inside.shape)), np.eye(4))
    masker = NiftiLabelsMasker(atlas, standardize=None, reports=False).fit()
    yield row(
        "6 runs with a 200-region atlas",
        "NiftiLabelsMasker",
        lambda: read_scans(runs, atlas=atlas),
        lambda: [masker.transform(run) for run in runs],
        once,
    )


def saving_rows(model, scratch):
    saved, pickled = scratch / "model.nc", scratch / "model.pickle"

    def dump():
        with pickled.open("wb") as file:
            pickle.dump(model, file)
            os.fsync(file.fileno())

    yield row("save a GNB of 30 subjects", "pickle", lambda: model.save(saved), dump)
    yield row("load it", "pickle", lambda: load(saved), lambda: pickle.loads(pickled.read_bytes()))


def command_rows(scratch):
    runs, mask = scratch / "cohort/sub-00?_*bold.nii.gz", scratch / "cohort/mask.nii.gz"
    commands = {
        "--help": ["--help"],
        "decode, 10 subjects": ["decode", runs, "--mask", mask, "--model", "gnb", "--folds", "5"],
        "predict, 10 subjects": ["predict", scratch / "decode/model.nc", runs],
        "mine, 200 tables": ["mine", scratch / "sub-200x*.tsv"],
    }
    for name, arguments in commands.items():
        output = [] if name == "--help" else ["--output", scratch / arguments[0]]
        command = [Path(sys.executable).with_name("bayes-fmri"), *arguments, *output]
        time = once(
            lambda command=command: subprocess.run(command, check=True, capture_output=True)
        )
        yield {"command": name, "seconds": time}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        model = cohort(scratch)
        report("read_trials", trial_rows(scratch))
        report("read_scans", scan_rows(scratch))
        report("Saving", saving_rows(model, scratch))
        report("The command line, start-up included", command_rows(scratch))
