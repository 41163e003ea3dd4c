import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

from tests.contract.estimators import accuracy, outputs

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def refit_on_arrays(case, convert):
    labels = case.X.index.to_frame(index=False)
    model = case.new().fit(convert(case.X.to_numpy()), case.y.to_numpy(), domains=labels)
    return outputs(model, convert(case.X_test.to_numpy()), domains=case.subject_test)


@pytest.mark.parametrize(
    ("convert", "tolerance"),
    [
        pytest.param(np.asfortranarray, 1e-5, id="column-major"),
        pytest.param(lambda X: X * 1e-10, 1e-4, id="times 1e-10"),
        pytest.param(lambda X: X * 1e10, 1e-4, id="times 1e10"),
        pytest.param(lambda X: (X * 1e-10).astype("f4"), 1e-3, id="float32 times 1e-10"),
        pytest.param(lambda X: (X * 1e10).astype("f4"), 1e-3, id="float32 times 1e10"),
        pytest.param(lambda X: (X + 1e4).astype("f4"), 0.02, id="float32 near 10,000"),
        pytest.param(lambda X: (X * 1000).round().astype("i2"), 0.02, id="int16"),
        pytest.param(lambda X: np.c_[X, np.full((len(X), 3), [0, 0.1, 1e4])], 1e-4, id="constant"),
    ],
)
def test_the_same_information_gives_the_same_predictions(case, convert, tolerance):
    np.testing.assert_allclose(refit_on_arrays(case, convert), case.expected, atol=tolerance)


def test_read_only_memory_maps(case, tmp_path):
    def mapped(X):
        np.save(tmp_path / f"{len(X)}.npy", X)
        return np.load(tmp_path / f"{len(X)}.npy", mmap_mode="r")

    np.testing.assert_allclose(refit_on_arrays(case, mapped), case.expected, atol=1e-5)


def test_shuffled_rows(case):
    order = np.random.default_rng(0).permutation(len(case.X))
    model = case.new().fit(case.X.iloc[order], case.y.iloc[order])
    np.testing.assert_allclose(outputs(model, case.X_test[::-1])[::-1], case.expected, atol=1e-4)


@pytest.mark.parametrize("n_subjects", [1, 2])
def test_one_or_two_subjects(case, n_subjects):
    chosen = ["sub-01", "sub-02"][:n_subjects]
    model = case.new().fit(case.X.loc[chosen], case.y.loc[chosen])
    assert accuracy(model, case.X_test.loc[chosen], case.y_test.loc[chosen]) > 0.75


@pytest.mark.parametrize("scarcity", ["one trial per class", "a class missing"])
def test_a_subject_with_next_to_nothing(case, scarcity):
    repeated = pd.DataFrame({"subject": case.subject, "y": case.y.to_numpy()}).duplicated()
    dropped = repeated if scarcity == "one trial per class" else case.y == case.y.iloc[0]
    keep = (case.subject != "sub-02") | ~dropped.to_numpy()
    assert accuracy(case.new().fit(case.X[keep], case.y[keep]), case.X_test, case.y_test) > 0.8


def test_one_trial_per_class_from_everyone(case):
    if getattr(case.model, "method", None) == "peb":
        pytest.skip("the published estimators are undefined here, and say so")
    keep = ~pd.DataFrame({"subject": case.subject, "y": case.y.to_numpy()}).duplicated().to_numpy()
    assert accuracy(case.new().fit(case.X[keep], case.y[keep]), case.X_test, case.y_test) > 0.7


def test_a_voxel_missing_for_a_whole_subject(case):
    X, X_test = case.X.copy(), case.X_test.copy()
    X.iloc[case.subject == "sub-02", 3] = X_test.iloc[case.subject_test == "sub-02", 3] = np.nan
    found = outputs(case.new().fit(X, case.y), X_test)
    assert np.abs(found - case.expected).mean() < 0.02


def test_infinities_lengths_and_missing_labels_are_named(case):
    infinite = case.X.copy()
    infinite.iloc[4, 2] = np.inf
    with pytest.raises(ValueError, match=r"(?i)infinit"):
        case.new().fit(infinite, case.y)
    with pytest.raises(ValueError, match=r"(?i)infinit"):
        case.model.predict(infinite)
    for short in ({"y": case.y[1:]}, {"y": case.y, "domains": case.subject[1:]}):
        with pytest.raises(ValueError, match=r"99.*100|100.*99"):
            case.new().fit(case.X.to_numpy(), **short)
    gap = np.arange(len(case.y)) == 5
    learns_from_unlabelled_rows = type(case.model).__name__.startswith("SparseFactor")
    with pytest.raises(ValueError, match=r"missing|NaN"):
        case.new().fit(case.X, case.y.mask(gap | learns_from_unlabelled_rows))
    with pytest.raises(ValueError, match=r"missing|NaN"):
        case.new().fit(case.X.to_numpy(), case.y, domains=np.where(gap, None, case.subject))


def test_changed_features_are_named(case):
    model = case.new().fit(case.X.add_prefix("v"), case.y)
    for changed in (case.X_test.add_prefix("w"), case.X_test.add_prefix("v").iloc[:, ::-1]):
        with pytest.raises(ValueError, match=r"(?i)feature names|column"):
            model.predict(changed)
    with pytest.raises(ValueError, match="features"):
        case.model.predict(case.X_test.iloc[:, 1:])


def test_domains_are_required_and_matched_by_value(case):
    X = case.X_test.to_numpy()
    with pytest.raises(ValueError, match="domains="):
        case.model.predict(X)
    with pytest.raises(ValueError, match="strings"):
        case.model.predict(X, domains=np.ones(len(X), int))
    with pytest.raises(ValueError, match="sub-01"):
        case.model.predict(X, domains=["sub-1"] * len(X))
    last = case.subject_test == "sub-05"
    found = outputs(case.model, X[last], domains=case.subject_test[last])
    np.testing.assert_allclose(found, case.expected[last], atol=1e-6)


def test_a_repeated_batch_is_not_counted_twice(case):
    if not hasattr(case.model, "partial_fit"):
        pytest.skip("no partial_fit")
    late = case.subject == "sub-05"
    model = case.new().fit(case.X[~late], case.y[~late]).partial_fit(case.X[late], case.y[late])
    once = outputs(model, case.X_test)
    assert accuracy(model, case.X_test, case.y_test) > 0.9
    with warnings.catch_warnings(action="ignore"), suppress(ValueError):
        model.partial_fit(case.X[late], case.y[late])
    np.testing.assert_array_equal(outputs(model, case.X_test), once)


def test_inputs_are_left_as_they_were(case):
    X = case.X.to_numpy(copy=True)
    case.new().fit(X, case.y, domains=case.subject).predict(X, domains=case.subject)
    np.testing.assert_array_equal(X, case.X)
