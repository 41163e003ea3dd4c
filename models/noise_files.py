"""Images and tables of noise, for the scripts that time the readers and the command line."""

import json
import os

import nibabel as nib
import numpy as np
import pandas as pd

TR = 2.0
RANDOM = np.random.default_rng(0)
GRID_5MM = (37, 44, 37)


def brain(shape):
    """An ellipsoid that fills a quarter of the grid, as a brain does in MNI space."""
    if shape[2] == 1:
        return nib.Nifti1Image(np.ones(shape, np.uint8), np.eye(4))
    axes = np.ogrid[tuple(slice(-1, 1, length * 1j) for length in shape)]
    return nib.Nifti1Image(np.uint8(sum(axis**2 for axis in axes) < 0.63), np.eye(4))


def events_for(n_volumes):
    onsets = np.arange(0, TR * n_volumes - 12, 12.0)
    labels = np.resize(["face", "house"], len(onsets))
    return pd.DataFrame({"onset": onsets, "duration": 2.0, "trial_type": labels})


def _write_linked(paths, write):
    """All share three files through hard links, which spares the disk."""
    paths[0].parent.mkdir()
    for number, path in enumerate(paths):
        if number < 3:
            write(path)
        else:
            os.link(paths[number % 3], path)
    return paths


def write_runs(folder, n_subjects, shape, n_volumes, extension=".nii.gz"):
    """A run per subject, with their events and ``mask.nii.gz``."""

    def write(path):
        values = 500 + 5 * RANDOM.standard_normal((n_volumes, *shape[::-1]), np.float32).T
        image = nib.Nifti1Image(values, np.eye(4))
        image.header["pixdim"][4] = TR
        nib.save(image, path)

    paths = [folder / f"sub-{n:03}_task-a_bold{extension}" for n in range(n_subjects)]
    _write_linked(paths, write)
    events_for(n_volumes).to_csv(folder / "task-a_events.tsv", sep="\t", index=False)
    nib.save(brain(shape), folder / "mask.nii.gz")
    return paths


def write_maps(path, n_maps, shape):
    inside = np.asarray(brain(shape).dataobj, bool)
    values = RANDOM.standard_normal((*shape, n_maps), np.float32) * inside[..., None]
    values[tuple(slice(side // 2, side // 2 + 4) for side in shape)] += 1.5
    nib.save(nib.Nifti1Image(values, np.eye(4)), path)
    return path


def write_cohort(folder, n_subjects):
    """A raw data set and its fMRIPrep folder, with a tiny run per subject. Returns the second."""
    derived = folder / "derivatives/fmriprep"
    derived.mkdir(parents=True)
    for dataset, kind in {folder: "raw", derived: "derivative"}.items():
        about = {"Name": "noise", "BIDSVersion": "1.9.0", "DatasetType": kind}
        about["GeneratedBy"] = [{"Name": "fMRIPrep"}]
        (dataset / "dataset_description.json").write_text(json.dumps(about))
    (run,) = write_runs(folder / "code", 1, (4, 4, 1), 60)
    motion = [f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"]
    confounds = pd.DataFrame(RANDOM.standard_normal((60, 6)), columns=motion)
    confounds.to_csv(folder / "code/confounds.tsv", sep="\t", index=False)
    timing = {"RepetitionTime": TR, "SliceTimingCorrected": True, "StartTime": 1}
    (folder / "code/bold.json").write_text(json.dumps(timing))
    files = {
        (folder, "bold.nii.gz"): run.name,
        (folder, "events.tsv"): "task-a_events.tsv",
        (derived, "space-MNI_desc-preproc_bold.nii.gz"): run.name,
        (derived, "space-MNI_desc-preproc_bold.json"): "bold.json",
        (derived, "desc-confounds_timeseries.tsv"): "confounds.tsv",
    }
    for (dataset, ending), original in files.items():
        for number in range(n_subjects):
            path = dataset / f"sub-{number:04}/func/sub-{number:04}_task-a_{ending}"
            path.parent.mkdir(parents=True, exist_ok=True)
            os.link(folder / "code" / original, path)
    return derived


def write_tables(folder, n_subjects, n_volumes, n_regions):
    """A table of region series per subject. The first four regions move together."""

    def write(path):
        values = RANDOM.standard_normal((n_volumes, n_regions))
        values[:, 1:4] += values[:, :1] * 2
        table = pd.DataFrame(values).add_prefix("region")
        table.to_csv(path, sep="\t", index=False, float_format="%.6f")

    return _write_linked([folder / f"sub-{n}_timeseries.tsv" for n in range(n_subjects)], write)
