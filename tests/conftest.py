import os

import pytest

from benchmarks import datasets

os.environ.setdefault("MPLBACKEND", "Agg")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data; skips the test when there is none."""
    if not os.environ.get("BAYES_FMRI_DATA"):
        pytest.skip("needs the public data sets: set BAYES_FMRI_DATA (see docs/data.md)")
    return datasets.data_folder()
