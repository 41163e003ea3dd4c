from types import SimpleNamespace

import pytest

from tests.contract.estimators import SETTINGS, make, outputs, split


@pytest.fixture(scope="session", params=SETTINGS)
def case(request):
    """One estimator's data, its fit on clean input, and that fit's test outputs."""
    X, y, X_test, y_test = split(make(request.param))
    model = make(request.param).fit(X, y)
    return SimpleNamespace(
        new=lambda: make(request.param),
        model=model,
        X=X,
        y=y,
        X_test=X_test,
        y_test=y_test,
        subject=X.index.get_level_values("subject").to_numpy(),
        subject_test=X_test.index.get_level_values("subject").to_numpy(),
        expected=outputs(model, X_test),
    )
