"""The demo with nothing compiled yet, as after installing; and a report beside nilearn's."""

import tempfile
from pathlib import Path

import nibabel as nib
import pandas as pd
from nilearn.glm.second_level import SecondLevelModel

from bayes_fmri import read_maps
from bayes_fmri.models import HierarchicalNormal
from bayes_fmri.reports import report as make_page
from benchmarks.harness import report, seconds
from models.noise_files import GRID_5MM, brain, write_maps
from models.speed_command_line import measure


def time_cold(scratch):
    caches = {"NUMBA_CACHE_DIR": str(scratch / "numba")}
    caches["PYTENSOR_FLAGS"] = f"base_compiledir={scratch / 'pytensor'}"
    report("The demo", [measure("demo, cold", ["demo"], scratch, **caches)])


def time_reports(scratch):
    """The page of a fitted one-sample model, beside nilearn's for the same maps and threshold."""

    def race(shape):
        path, design = write_maps(scratch / "maps.nii", 30, shape), pd.DataFrame({"mean": [1] * 30})
        maps = read_maps(path, mask=brain(shape))
        model = HierarchicalNormal().fit(maps.X, maps.table)
        peer = SecondLevelModel(brain(shape)).fit(nib.load(path), design_matrix=design)
        ours = seconds(lambda: make_page(maps, model, model.contrast()).to_html(), 1)
        theirs = seconds(lambda: peer.generate_report("mean", height_control="fdr", alpha=0.05), 1)
        times = {"report (s)": ours, "nilearn (s)": theirs, "ratio": theirs / ours}
        return {"voxels": maps.X.shape[1], **times}

    report("A report from Python", [*map(race, [(16, 16, 16), GRID_5MM, (80, 94, 80)])])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        time_reports(Path(folder))
        time_cold(Path(folder))
