import pytest

from bayes_fmri.data import simulate_study
from tests.evaluation.doubles import Spy


@pytest.fixture(scope="session")
def study():
    return simulate_study(4, n_runs=3, n_trials=3, voxel_size=28, effect=2, random_state=0)


@pytest.fixture
def log():
    Spy.log.clear()
    return Spy.log
