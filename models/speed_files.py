"""Time and peak memory of the readers, beside nilearn, nibabel, pandas and pybids."""

import os
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel import cifti2
from nilearn import signal
from nilearn.glm.first_level import FirstLevelModel, first_level_from_bids
from nilearn.maskers import NiftiLabelsMasker, NiftiMasker

from bayes_fmri import read_scans, read_trials
from bayes_fmri.io import transform_files
from bayes_fmri.mining import TransientFeatures
from benchmarks.harness import peak_megabytes, report, seconds
from models.noise_files import (
    GRID_5MM,
    RANDOM,
    TR,
    brain,
    events_for,
    write_cohort,
    write_runs,
    write_tables,
)


def row(case, peer_name, ours, peer):
    """The run that traces our memory also warms our side; the peer gets a second try instead."""
    peak, our_time = peak_megabytes(ours), seconds(ours, 2, warm=False)
    peer_time = seconds(peer, 2, warm=False)
    return {
        "input": case,
        "seconds": our_time,
        "peak (MB)": peak,
        "peer": peer_name,
        "peer (s)": peer_time,
        "ratio": peer_time / our_time,
    }


def each(function, paths):
    return lambda: [function(path) for path in paths]


def run_rows(scratch):
    sizes = {
        "12 runs of 800 voxels": (12, (40, 20, 1), 120, ".nii.gz"),
        "120 such runs": (120, (40, 20, 1), 120, ".nii.gz"),
        "2 runs at 3 mm": (2, (61, 73, 61), 60, ".nii.gz"),
        "2 runs at 2 mm, uncompressed": (2, (91, 109, 91), 60, ".nii"),
        "1 run of 3,000 volumes": (1, (16, 16, 16), 3000, ".nii"),
    }
    for number, (case, size) in enumerate(sizes.items()):
        paths, mask = write_runs(scratch / f"runs{number}", *size), brain(size[1])
        masker = NiftiMasker(mask, detrend=True, standardize="zscore_sample", reports=False).fit()
        ours = partial(read_trials, paths, mask=mask)
        yield row(case, "NiftiMasker", ours, each(masker.transform, paths))


def confounds_row(scratch):
    paths, mask = write_runs(scratch / "fmriprep", 12, (40, 20, 1), 300), brain((40, 20, 1))
    motion = [f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"]
    names = motion + [f"a_comp_cor_{number:02}" for number in range(294)]
    tables = {
        path: path.with_name(path.name.replace("bold.nii.gz", "desc-confounds_timeseries.tsv"))
        for path in paths
    }
    for table in tables.values():
        pd.DataFrame(RANDOM.standard_normal((300, 300)), columns=names).to_csv(
            table, sep="\t", index=False, float_format="%.10f"
        )
    masker = NiftiMasker(mask, detrend=True, standardize="zscore_sample", reports=False).fit()
    return row(
        "12 small runs with 300 columns of confounds",
        "pandas and NiftiMasker",
        partial(read_trials, paths, mask=mask),
        each(lambda run: masker.transform(run, pd.read_csv(tables[run], sep="\t")[motion]), paths),
    )


def other_trial_rows(scratch, run):
    mask, events = brain(GRID_5MM), events_for(100)
    events["trial_type"] = [f"t{trial:02}" for trial in range(len(events))]
    masker = NiftiMasker(mask, standardize=None, reports=False).fit()

    def first_level():
        model = FirstLevelModel(TR, mask_img=masker, noise_model="ols", reports=False)
        model.fit(run, events)
        return [model.compute_contrast(t, output_type="effect_size") for t in events["trial_type"]]

    ours = partial(read_trials, run, events, mask=mask, estimate="glm")
    yield row("1 run, a GLM estimate per trial", "FirstLevelModel", ours, first_level)

    betas = [scratch / f"beta_{number}.nii.gz" for number in range(200)]
    nib.save(nib.load(run).slicer[..., 0], betas[0])
    for beta in betas[1:]:
        os.link(betas[0], beta)
    ours = partial(read_trials, betas, ["a", "b"] * 100, mask=mask)
    yield row("200 beta images", "NiftiMasker", ours, partial(masker.transform, betas))

    axis = cifti2.BrainModelAxis.from_surface(np.arange(91282), 91282, "CortexLeft")
    values = RANDOM.standard_normal((300, len(axis)), np.float32)
    dense = scratch / "dense.dtseries.nii"
    nib.save(cifti2.Cifti2Image(values, (cifti2.SeriesAxis(0, TR, 300), axis)), dense)
    yield row(
        "1 CIFTI run, 91,282 x 300",
        "nibabel and signal.clean",
        partial(read_trials, dense, events_for(300)),
        lambda: signal.clean(nib.load(dense).get_fdata(dtype=np.float32)),
    )


def scan_rows(scratch):
    runs = write_runs(scratch / "runs", 6, GRID_5MM, 100)
    inside = np.asarray(brain(GRID_5MM).dataobj)
    atlas = nib.Nifti1Image(np.int16(inside * RANDOM.integers(1, 201, inside.shape)), np.eye(4))
    masker = NiftiLabelsMasker(atlas, standardize=None, reports=False).fit()
    ours = partial(read_scans, runs, atlas=atlas)
    yield row(
        "6 runs with a 200-region atlas", "NiftiLabelsMasker", ours, each(masker.transform, runs)
    )
    sizes = (20, 200, 100), (200, 200, 100), (2000, 100, 12), (2, 50_000, 25), (20, 1200, 400)
    for number, size in enumerate(sizes):
        paths = write_tables(scratch / f"tables{number}", *size)
        yield row(
            "{:,} tables of {:,} x {}".format(*size),
            "pandas.read_csv",
            partial(read_scans, paths),
            each(lambda path: pd.read_csv(path, sep="\t").to_numpy(), paths),
        )
    transformer = TransientFeatures(features="pairs")
    transform_files(transformer, (paths := paths[:6])[:2])
    yield row(
        "6 of those, mined by transform_files",
        "read_scans, then transform",
        partial(transform_files, transformer, paths),
        lambda: transformer.transform(read_scans(paths)),
    )


def look_up_with_pybids(folder):
    from bids import BIDSLayout

    layout = BIDSLayout(folder, validate=False, derivatives=True)
    for run in layout.get(desc="preproc", suffix="bold", extension=".nii.gz"):
        own = {key: run.entities[key] for key in ("subject", "task")}
        assert run.get_metadata() and layout.get(suffix="events", **own)
        assert layout.get(desc="confounds", **own)


def look_up_with_nilearn(folder):
    first_level_from_bids(folder, "a", "MNI", derivatives_folder="derivatives/fmriprep", verbose=0)


def folder_rows(scratch):
    """Ours also checks every header and table and reads the voxels. The peers do neither."""
    peers = {"nilearn": look_up_with_nilearn}
    peers |= {"pybids": look_up_with_pybids} if find_spec("bids") else {}
    for count in (5, 50, 500):
        write_cohort(folder := scratch / f"cohort{count}", count)
        ours = seconds(partial(read_trials, folder, mask=brain((4, 4, 1))), 1, warm=count == 5)
        times = {"subjects": count, "seconds": ours, "ms per subject": 1000 * ours / count}
        for name, peer in peers.items() if count < 500 else ():
            times[f"{name} (s)"] = seconds(partial(peer, folder), 1, warm=count == 5)
        yield times


def trial_rows(scratch):
    (run,) = write_runs(scratch / "one", 1, GRID_5MM, 100)
    return [*run_rows(scratch), confounds_row(scratch), *other_trial_rows(scratch, run)]


if __name__ == "__main__":
    tables = {"read_trials": trial_rows, "read_scans": scan_rows, "folders": folder_rows}
    for title in sys.argv[1:] or tables:
        with tempfile.TemporaryDirectory() as folder:
            report(title, list(tables[title](Path(folder))))
