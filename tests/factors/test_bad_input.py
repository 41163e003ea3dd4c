import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import ConvergenceWarning

from bayes_fmri.models import SparseFactorClassifier, SparseFactorRegressor
from bayes_fmri.plotting import plot_factor_sharing
from models.factors_planted_data import plant

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def data():
    return plant(0, 60, 80, switches=np.ones((2, 3), bool), density=0.2)


@pytest.fixture(scope="module")
def model(data):
    return SparseFactorRegressor().fit(data.X, data.y)


def class_patterns(seed, voxels=(120, 90, 150)):
    """Three classes in subjects with their own voxels: 30 rows to train on, then 60 to test."""
    rng, codes = np.random.default_rng(seed), np.tile([0, 1, 2], 30)
    rows = {
        f"s{d}": 0.4 * rng.normal(size=(3, n))[codes] + rng.normal(size=(90, n))
        for d, n in enumerate(voxels)
    }
    return rows, np.array(["a", "b", "c"], object)[codes]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", [(30, 500), (200, 20), (100, 100)])
def test_pure_noise_has_no_factors_and_chance_predictions(shape, seed):
    rng = np.random.default_rng(seed)
    X, X_test = ({key: rng.normal(size=shape) for key in "ab"} for _ in range(2))
    y = {key: np.arange(shape[0]) % 2 for key in X}
    stimuli = {key: np.arange(shape[0]) for key in X} if seed % 2 else None
    classifier = SparseFactorClassifier().fit(X, y, stimuli=stimuli)
    assert classifier.n_factors_ == 0 and classifier.sharing_.empty
    assert classifier.transform(X_test)["a"].shape == (shape[0], 0)
    assert np.abs(classifier.predict_proba(X_test)["a"] - 0.5).mean() < 0.1
    regressor = SparseFactorRegressor().fit(X["a"], rng.normal(size=shape[0]))
    assert regressor.n_factors_ == 0 and regressor.predict(X_test["a"]).std() < 0.35


def test_constant_voxels_change_nothing(data, model):
    def padded(X):
        return {key: np.c_[np.full((len(rows), 2), [0, 1e4 / 3]), rows] for key, rows in X.items()}

    found = SparseFactorRegressor().fit(padded(data.X), data.y)
    np.testing.assert_allclose(
        found.predict(padded(data.X_test))["s1"], model.predict(data.X_test)["s1"]
    )
    assert not found.loadings_["s1"][:, :2].any() and not found.inclusion_["s1"][:, :2].any()


def test_duplicated_voxels_and_a_subject_in_other_units(data, model):
    def altered(X):
        return {"s1": np.c_[X["s1"], X["s1"][:, :5]], "s2": 1000 * X["s2"]}

    found = SparseFactorRegressor().fit(altered(data.X), data.y)
    assert (
        found.score(altered(data.X_test), data.y_test)
        > model.score(data.X_test, data.y_test) - 0.03
    )


def test_a_subject_lacking_a_class_and_missing_labels():
    rows, labels = class_patterns(0)
    X, y = {key: own[:30] for key, own in rows.items()}, dict.fromkeys(rows, labels[:30])
    X["s0"], y["s0"] = X["s0"][y["s0"] != "c"], y["s0"][y["s0"] != "c"]
    y["s1"] = [*y["s1"][:24], *[None, np.nan] * 3]
    model = SparseFactorClassifier().fit(X, y)
    assert model.classes_.tolist() == ["a", "b", "c"]
    right = {
        k: v == labels[30:] for k, v in model.predict({k: v[30:] for k, v in rows.items()}).items()
    }
    assert right["s0"][labels[30:] != "c"].mean() > 0.8
    assert right["s1"].mean() > 0.85 and right["s2"].mean() > 0.85


def test_a_subject_with_no_targets_is_at_chance_and_named():
    rows, labels = class_patterns(0)
    with pytest.warns(UserWarning, match=r"\['s2'\].*chance"):
        model = SparseFactorClassifier().fit(rows, {"s0": labels, "s1": labels, "s2": None})
    np.testing.assert_allclose(model.predict_proba(rows)["s2"], 1 / 3, atol=1e-6)


def test_missing_voxels_widen_the_interval(data, model):
    rows = data.X_test["s1"].copy()
    rows[:100, 8:] = np.nan
    widths = np.diff(model.predict_interval({"s1": rows})["s1"]).ravel()
    assert widths[0] > 1.2 * widths[-1]
    np.testing.assert_allclose(
        model.predict({"s1": rows})["s1"][100:], model.predict(data.X_test)["s1"][100:]
    )


def test_one_row_per_subject_is_read_as_one_domain(data):
    X, y = data.X["s1"], data.y["s1"]
    model = SparseFactorRegressor().fit(X, y, domains=np.arange(60))
    found = model.predict(data.X_test["s1"], domains=np.arange(100, 300))
    np.testing.assert_allclose(found, SparseFactorRegressor().fit(X, y).predict(data.X_test["s1"]))
    assert set(model.sharing_["scope"]) == {"common"}


def test_errors_name_the_subject(data, model):
    short = {"s2": data.X["s2"][:, 1:]}
    for call in (
        model.predict,
        model.transform,
        lambda X: model.partial_fit(X, {"s2": data.y["s2"]}),
    ):
        with pytest.raises(ValueError, match=r"subject 's2'.*79 features.*80"):
            call(short)
    with pytest.raises(ValueError, match=r"subject 's9'.*partial_fit"):
        model.predict({"s9": data.X["s1"]})
    with pytest.raises(ValueError, match="looks like the known 's1'"):
        model.predict({"s01": data.X["s1"]})
    fit = SparseFactorRegressor().fit
    with pytest.raises(ValueError, match=r"y lacks \['s2'\] and X lacks \['s3'\]"):
        fit(data.X, {"s1": data.y["s1"], "s3": data.y["s2"]})
    with pytest.raises(ValueError, match=r"stimuli lacks \['s2'\]"):
        fit(data.X, data.y, stimuli={"s1": data.stimuli["s1"]})
    with pytest.raises(ValueError, match=r"subject 's2'.*59 values for 60 rows"):
        fit(data.X, data.y | {"s2": data.y["s2"][1:]})
    with pytest.raises(ValueError, match=r"subject 's2'.*infinity"):
        fit(data.X | {"s2": data.X["s2"] * np.inf}, data.y)
    with pytest.raises(ValueError, match="varies within subject 's2'"):
        fit(data.X | {"s2": np.ones((60, 5))}, data.y)


def test_other_mistakes_are_named(data, model):
    X, y = data.X["s1"], data.y["s1"]
    with pytest.raises(ValueError, match="fitted on a mapping"):
        model.predict(X)
    with pytest.raises(ValueError, match="y must be one too"):
        SparseFactorRegressor().fit(data.X, y)
    with pytest.raises(ValueError, match="Every value of y is missing"):
        SparseFactorRegressor().fit(X, y * np.nan)
    with pytest.raises(ValueError, match="SparseFactorClassifier"):
        SparseFactorRegressor().fit(X, ["low", "high"] * 30)
    with pytest.raises(ValueError, match="max_factors=-1"):
        SparseFactorRegressor(max_factors=-1).fit(X, y)
    with pytest.raises(ValueError, match="prob=90"):
        model.predict_interval(data.X, prob=90)
    with pytest.raises(ValueError, match="mix text and numbers"):
        SparseFactorRegressor().fit(
            data.X, data.y, stimuli=data.stimuli | {"s2": data.stimuli["s2"].astype(str)}
        )
    with pytest.warns(UserWarning, match="No stimulus id"):
        SparseFactorRegressor().fit(
            data.X, data.y, stimuli=data.stimuli | {"s2": data.stimuli["s2"] + 60}
        )
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        SparseFactorRegressor(max_iter=1).fit(X, y)


def test_named_voxels_label_the_maps_and_must_not_be_reordered(data):
    X = {key: pd.DataFrame(rows).add_prefix(key) for key, rows in data.X.items()}
    model = SparseFactorRegressor().fit(X, data.y)
    assert model.loadings_["s2"]["feature"].values.tolist() == X["s2"].columns.tolist()
    with pytest.raises(ValueError, match=r"(?s)subject 's1'.*same order"):
        model.predict({"s1": X["s1"].iloc[:, ::-1]})


def test_the_plot_shows_the_table_and_keeps_labels_as_text():
    keys = [("$\\bad{$", "s1"), ("$\\bad{$", "s2"), ("B", "s3"), ("B", "s4")]
    data = plant(0, 120, 200, keys=keys, density=0.1)
    model = SparseFactorRegressor().fit(data.X, data.y, stimuli=data.stimuli)
    figure = plot_factor_sharing(model)
    figure.canvas.draw()
    scopes = [label.get_text().split(": ")[1] for label in figure.axes[0].get_yticklabels()]
    assert scopes[:4] == ["common"] * 4 and "study $\\bad{$" in scopes
    assert figure.axes[0].collections[0].get_array().count() == data.switches.sum()
    nothing = SparseFactorRegressor(max_factors=0).fit(
        np.random.default_rng(0).normal(size=(30, 9)), np.arange(30)
    )
    assert "No factors" in plot_factor_sharing(nothing).axes[0].texts[0].get_text()


def test_missing_targets_are_counted_however_they_are_marked(data):
    X, y, missing = data.X["s1"], data.y["s1"], np.arange(60) < 7
    masked = SparseFactorRegressor().fit(X, np.ma.array(np.where(missing, -999, y), mask=missing))
    plain = SparseFactorRegressor().fit(X, np.where(missing, np.nan, y))
    assert masked.n_unlabelled_ == plain.n_unlabelled_ == 7
    np.testing.assert_array_equal(masked.predict(X), plain.predict(X))


def test_a_refused_refit_keeps_the_earlier_fit(data):
    X, y = data.X["s1"], data.y["s1"]
    model = SparseFactorRegressor().fit(X, y)
    before = model.predict(X)
    with pytest.raises(ValueError, match="lengths differ"):
        model.fit(X[:, :5], y[1:])
    np.testing.assert_array_equal(model.predict(X), before)


def test_a_subject_label_from_another_study_is_not_taken_for_the_known_subject(data):
    def frame(study):
        index = pd.MultiIndex.from_product([[study], ["s1", "s2"], range(30)])
        return pd.DataFrame(data.X["s1"], index.set_names(["study", "subject", "trial"]))

    model = SparseFactorRegressor().fit(frame("A"), data.y["s1"])
    with pytest.raises(ValueError, match="repeats across 'study'"):
        model.predict(frame("B"))
