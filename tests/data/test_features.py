import numpy as np
import pandas as pd
import pytest

from bayes_fmri.models import HierarchicalGNB, HierarchicalNormal

X = np.random.default_rng(0).normal(size=(24, 3)) + np.array([0, 50, 100])
SUBJECT = np.arange(24) // 6


def test_parcel_numbers_name_the_features_and_are_no_positions():
    model = HierarchicalNormal().fit(pd.DataFrame(X, columns=[1, 2, 3]), SUBJECT)
    assert float(model.mu_.sel(feature="2")) == pytest.approx(50, abs=1)
    with pytest.raises(KeyError):
        model.mu_.sel(feature=2)
    assert HierarchicalNormal().fit(pd.DataFrame(X), SUBJECT).mu_.sel(feature=2) > 99


def test_columns_numbered_by_position_cannot_be_shuffled_later():
    table = pd.DataFrame(X)
    model = HierarchicalGNB().fit(table, np.arange(24) % 2)
    np.testing.assert_array_equal(
        model.predict(table.set_axis([7, 8, 9], axis=1)), model.predict(X)
    )
    with pytest.raises(ValueError, match="another order"):
        model.predict(table[[2, 0, 1]])
