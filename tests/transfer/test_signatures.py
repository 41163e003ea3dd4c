"""Weights give the predictions and their SDs the spread; own voxels share a geometry."""

import numpy as np
import pytest
from sklearn.base import is_classifier

from bayes_fmri import cross_validate, load, read_trials
from bayes_fmri.models import HierarchicalLDA
from tests.contract.estimators import make
from tests.io import builders
from tests.saving.test_round_trip import differences
from tests.transfer.test_adapt import PATTERNS, fitted, rows

LINEAR = ["lda", "factor-classifier", "factor-regressor"]


@pytest.mark.parametrize("name", LINEAR)
def test_weights_give_the_predictions(name):
    model, (X, _) = fitted(name), rows(10, [0, 1, 2], 1, offset=0.5)
    found = X.to_numpy() @ model.weights_.values.T + model.intercept_.values
    if is_classifier(model):
        np.testing.assert_array_equal(found.argmax(axis=1), model.predict(X))
        assert (
            np.corrcoef(model.patterns_.values.ravel(), (PATTERNS - PATTERNS.mean(0)).ravel())[0, 1]
            > 0.9
        )
    else:
        np.testing.assert_allclose(found, model.predict(X), atol=1e-5)


@pytest.mark.parametrize("name", LINEAR)
def test_sds_are_the_spread_over_new_data(name):
    fits = [make(name).fit(*rows(8, [0, 1, 2] * 8, seed, offset=0.3)) for seed in range(8)]
    for kind in ("patterns", "weights"):
        maps, sds = (np.array([getattr(m, f"{kind}{end}") for m in fits]) for end in ("_", "_sd_"))
        # The SDs are given the calibration, which sets the weights' overall size.
        sizes = np.sqrt(np.mean(maps.reshape(8, -1) ** 2, axis=1)).reshape(
            8, *[1] * (maps.ndim - 1)
        )
        ratio = np.mean((maps / sizes).var(axis=0, ddof=1)) / np.mean((sds / sizes) ** 2)
        assert 0.6 < ratio**0.5 < 1.6


@pytest.mark.parametrize("name", ["lda", "factor-classifier"])
def test_the_image_of_an_atlas_gives_the_same_product(name, tmp_path):
    folder = builders.fmriprep(tmp_path / "study")
    voxels = read_trials(folder)
    atlas = voxels.to_image(1 + np.sqrt(np.arange(voxels.X.shape[1])).astype(int))
    trials = read_trials(folder, atlas=atlas)
    model = make(name).fit(trials.X, trials.y)
    image = trials.to_image(trials.X.iloc[0]).get_fdata()
    found = np.tensordot(image, model.weights_image().get_fdata(), 3)
    np.testing.assert_allclose(found, model.weights_.values @ trials.X.iloc[0], rtol=1e-3)
    with pytest.raises(ValueError, match="no mask"):
        fitted(name).weights_image()


def own_voxels(n_runs, seed):
    """Six classes on a line, as neighbouring fingers are, in each subject's own voxels."""
    noise, y = np.random.default_rng(seed + 100), np.tile(np.arange(6), n_runs)
    X = {}
    for subject in range(6):
        axes = np.random.default_rng(subject).normal(size=(2, 150 + 10 * subject))
        means = 0.25 * np.column_stack([np.cos(y * 0.9), np.sin(y * 0.9)]) @ axes
        X[f"s{subject}"] = means + noise.normal(size=means.shape)
    return X, dict.fromkeys(X, y)


def test_own_voxels_gain_from_a_shared_geometry(tmp_path):
    (X, y), test = own_voxels(3, 0), own_voxels(40, 1)
    model = HierarchicalLDA().fit(X, y)
    alone = np.mean([HierarchicalLDA().fit(X[k], y[k]).score(test[0][k], test[1][k]) for k in X])
    assert model.score(*test) > alone + 0.02
    assert model.weights_["s1"].shape == (6, 160)
    first, last = ({k: X[k] for k in keys} for keys in (list(X)[:5], ["s5"]))
    HierarchicalLDA().fit(first, {k: y[k] for k in first}).save(tmp_path / "model.nc")
    joined = load(tmp_path / "model.nc").partial_fit(last, {"s5": y["s5"]})
    np.testing.assert_allclose(joined.predict_proba(X)["s5"], model.predict_proba(X)["s5"])
    moved = {key: values + 2 * X[key][0] for key, values in test[0].items()}
    adapted = model.adapt(moved)
    assert adapted.score(moved, test[1]) > alone
    adapted.save(tmp_path / "model.nc")
    assert differences(load(tmp_path / "model.nc"), adapted) == []
    runs = dict.fromkeys(X, np.repeat(range(3), 6))
    found = cross_validate(
        HierarchicalLDA(), X, y, runs=runs, baselines="individual", progress=False
    )
    assert found.table.loc["individual", "gain"] > 0


def test_own_voxels_have_common_class_priors():
    rng = np.random.default_rng(0)
    y = {"s1": np.repeat([0, 1], [30, 10]), "s2": np.repeat([0, 1], [10, 30])}
    y["s3"] = np.tile([0, 1, 2], 10)
    X = {key: rng.normal(size=(len(own), 12)) for key, own in y.items()}
    model = HierarchicalLDA().fit(X, y)
    np.testing.assert_allclose(model.class_prior_, 1 / 3)
    found = model.predict_proba({key: rng.normal(size=(200, 12)) for key in ("s1", "s2")})
    for own in found.values():
        np.testing.assert_allclose(own.mean(axis=0), [0.5, 0.5, 0], atol=0.05)
    with pytest.raises(ValueError, match="S1"):
        model.partial_fit({"S1": X["s1"]}, {"S1": y["s1"]})


def test_mappings_that_do_not_fit_are_refused():
    X, y = own_voxels(2, 0)
    model = HierarchicalLDA().fit({"s0": X["s0"]}, {"s0": y["s0"]})
    for call, message in [
        (lambda: model.predict(X["s0"]), "fitted on a mapping"),
        (lambda: model.predict({"s1": X["s1"]}), "not been fitted to subject 's1'"),
        (lambda: model.predict({"s0": X["s1"]}), "For subject 's0'.*features"),
        (lambda: model.fit(X, y["s0"]), "y must be one too"),
        (lambda: fitted("lda").predict(X), "fitted on one table"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_sampling_own_voxels_points_to_each_subjects_model():
    rng = np.random.default_rng(0)
    X = {"a": rng.normal(size=(12, 4)), "b": rng.normal(size=(12, 6))}
    y = dict.fromkeys(X, np.arange(12) % 2)
    model = HierarchicalLDA().fit(X, y)
    for call in (model.sample, model.to_pymc):
        with pytest.raises(ValueError, match=r"subjects_\[key\]"):
            call(X, y)
