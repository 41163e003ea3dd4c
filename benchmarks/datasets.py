"""The public data sets used by tests and studies, found through ``BAYES_FMRI_DATA``."""

import os
from pathlib import Path

import numpy as np
import pandas as pd


def data_folder():
    """The folder that holds one subfolder per data set."""
    if not os.environ.get("BAYES_FMRI_DATA"):
        raise SystemExit("Set BAYES_FMRI_DATA to the folder of public data (see docs/data.md).")
    return Path(os.environ["BAYES_FMRI_DATA"])


def load_arrays(name, file="*"):
    """The arrays of a data set's one ``.npz`` file, or of the named file."""
    (path,) = (data_folder() / name).glob(f"{file}.npz")
    with np.load(path) as arrays:
        return dict(arrays)


def load_scans(name, file="*"):
    """A time-series data set as ``Scans``, with its per-scan arrays as metadata."""
    from bayes_fmri import Scans

    series, tables = [], []
    for path in sorted((data_folder() / name).glob(f"{file}.npz")):
        arrays = load_arrays(name, path.stem)
        series += np.split(arrays.pop("data"), np.cumsum(arrays.pop("lengths"))[:-1])
        regions = arrays.pop("regions").tolist()
        arrays.pop("region_codes", None)
        tables.append(pd.DataFrame(arrays))
    metadata = pd.concat(tables, ignore_index=True)
    return Scans(series, tr=metadata.pop("tr").to_numpy(float), regions=regions, metadata=metadata)
