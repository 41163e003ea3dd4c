"""Data on which a factor model could be sure and wrong."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

from bayes_fmri.models import SparseFactorClassifier, SparseFactorRegressor
from models.factors_planted import null_losses, twelve_trials
from models.factors_planted_data import as_table, plant, stack, study


def shared_noise(rng, n_rows, n_voxels=200, n_factors=6):
    factors = rng.normal(size=(n_rows, n_factors)) @ rng.normal(size=(n_factors, n_voxels))
    return 0.6 * factors + rng.normal(size=(n_rows, n_voxels))


def test_a_label_per_subject_is_not_learnt_from_the_subjects_offsets():
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(120), 8)
    X, y = rng.normal(size=(120, 100))[subject] + rng.normal(size=(960, 100)), subject % 2
    train = subject < 20
    model = SparseFactorClassifier().fit(X[train], y[train], subject[train])
    assert log_loss(y[~train], model.predict_proba(X[~train], subject[~train])) < np.log(2) + 0.1


def test_shuffled_volumes_of_blocks_do_not_make_it_overconfident():
    rng, block = np.random.default_rng(0), np.repeat(np.arange(3 * 32), 8)
    y, subject, held_out = block % 2, block // 32, block % 32 >= 8
    X = rng.normal(size=(len(y), 150)) + 0.6 * rng.normal(size=(3 * 32, 150))[block]
    train = rng.permutation(np.flatnonzero(~held_out))
    model = SparseFactorClassifier().fit(X[train], y[train], subject[train])
    chances = model.predict_proba(X[held_out], subject[held_out])
    assert log_loss(y[held_out], chances) < np.log(2) + 0.1


@pytest.mark.parametrize("n_rows", [4, 8, 16])
@pytest.mark.parametrize("cohort", [False, True])
def test_a_few_trials_of_correlated_noise_earn_no_confidence(n_rows, cohort):
    rng, y, losses = np.random.default_rng(0), np.arange(200) % 4, []
    for seed in range(3):
        model, X = SparseFactorClassifier(), shared_noise(np.random.default_rng(seed), 200)
        if cohort:
            model.fit(
                {"s1": shared_noise(rng, 200) + 0.5 * rng.normal(size=(4, 200))[y]}, {"s1": y}
            )
        model.partial_fit({"s2": X[:n_rows]}, {"s2": y[:n_rows]})
        losses.append(log_loss(y[20:], model.predict_proba({"s2": X[20:]})["s2"]))
    assert np.mean(losses) < np.log(4) + 0.15


def test_twenty_null_rows_earn_no_confidence():
    assert null_losses(n_voxels=30, n_seeds=30).mean() < np.log(2) + 0.02


def fit_with_gaps(gaps, seed):
    """The first 80 voxels lack most values. Return what a fit says of one factor's loadings."""
    rng, subject, model = np.random.default_rng(seed), np.arange(400) % 8, SparseFactorRegressor()
    truth, factors = (
        rng.normal(size=(2, 200)) * (rng.random((2, 200)) < 0.4),
        rng.normal(size=(400, 2)),
    )
    X, y = factors @ truth + rng.normal(size=(400, 200)), factors[:, 0]
    if gaps == "in later rows":
        X[100:, :80] = np.nan
        model.fit(X[:100], y[:100]).partial_fit(X[100:], y[100:])
    else:
        X[:, :80][rng.random((400, 80)) < 0.7 if gaps == "scattered" else subject > 1] = np.nan
        model.fit(X, y, subject)
    k = np.abs(model.loadings_.values @ truth[1]).argmax()
    found, sd = model.loadings_.values[k], model.loadings_sd_.values[k]
    errors = (found * np.sign(found @ truth[1]) - truth[1]) / sd
    noise = np.diag(model.covariance()) - np.square(truth).sum(axis=0)
    return truth[1], errors, model.inclusion_.values[k], noise


@pytest.mark.parametrize("gaps", ["scattered", "by subject", "in later rows"])
def test_the_loadings_of_voxels_with_gaps_are_as_sure_as_their_values_allow(gaps):
    found = np.array([fit_with_gaps(gaps, seed) for seed in range(4)])
    for truth, errors, inclusion, noise in np.split(found.swapaxes(0, 1), [80], axis=2):
        assert 0.7 < np.sqrt(np.mean(errors[abs(truth) > 0.5] ** 2)) < 1.5
        assert np.mean(truth[inclusion > 0.9] == 0) < 0.05
        assert noise[truth == 0].mean() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("n_rows", [3, 16])
def test_a_subject_with_few_trials_does_not_borrow_the_cohorts_precision(n_rows):
    found = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        y = rng.normal(size=300)
        X = [shared_noise(rng, 300) + 0.15 * np.outer(y, rng.normal(size=200)) for _ in range(2)]
        model = SparseFactorRegressor().fit({"s1": X[0]}, {"s1": y})
        model.partial_fit({"s2": X[1][:n_rows]}, {"s2": y[:n_rows]})
        lower, upper = model.predict_interval({"s2": X[1][20:]})["s2"].T
        score = model.score({"s2": X[1][20:]}, {"s2": y[20:]})
        found.append([score, np.mean((lower < y[20:]) & (y[20:] < upper))])
    assert (np.mean(found, axis=0) > [-0.3, 0.8]).all()


@pytest.mark.parametrize("by_subject", [False, True])
def test_gaps_in_training_neither_make_factors_nor_stretch_predictions(by_subject):
    keys, rng = [("A", f"s{d}") for d in range(8)], np.random.default_rng(0)
    switches = np.ones((8, 3), bool)
    data = plant(
        0, 50, 200, switches=switches, keys=keys, tied=False, common_voxels=True, density=0.2
    )
    for rows in data.X.values():
        rows += np.where(rng.random(200 if by_subject else rows.shape) < 0.3, np.nan, 0)
    model = SparseFactorRegressor().fit(*stack(data.X, data.y))
    X, y, domains = stack(data.X_test, data.y_test)
    assert model.n_factors_ == 3
    assert np.polyfit(model.predict(X, domains), y, 1)[0] == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("common_voxels", [False, True])
def test_stimulus_ids_are_set_aside_if_they_cost_accuracy(common_voxels):
    rng = np.random.default_rng(0)
    y, loadings = rng.normal(size=80), rng.normal(size=(6, 5, 60)) * [[0.4], [1], [1], [1], [1]]
    X = {
        ("A", f"s{d}"): np.c_[y, rng.normal(size=(80, 4))] @ loadings[0 if common_voxels else d]
        + rng.normal(size=(80, 60))
        for d in range(6)
    }
    data, stimuli = (X, dict.fromkeys(X, y), None), dict.fromkeys(X, np.arange(80))
    if common_voxels:
        data, stimuli = stack(*data[:2]), np.tile(np.arange(80), 6)
    with pytest.warns(UserWarning, match="stimulus ids were set aside"):
        model = SparseFactorRegressor(max_factors=6).fit(*data, stimuli=stimuli)
    untied = SparseFactorRegressor(max_factors=6).fit(*data)
    pd.testing.assert_frame_equal(model.variance_explained_, untied.variance_explained_)


def test_stimulus_ids_that_fit_common_voxels_are_kept():
    data = plant(0, 60, 100, switches=np.ones((4, 3), bool), common_voxels=True, density=0.2)
    stimuli = np.concatenate(list(data.stimuli.values()))
    model = SparseFactorRegressor().fit(*stack(data.X, data.y), stimuli=stimuli)
    assert len(model.model_.groups[0].stimuli) == 60


def test_many_rows_do_not_turn_single_voxels_into_factors():
    data = plant(0, 3000, 40, switches=np.ones((1, 4), bool), density=0.3)
    model = SparseFactorRegressor().fit(data.X, data.y)
    assert model.n_factors_ == 4 and model.n_iter_ < 40


def test_a_few_voxels_get_time_to_lose_their_spare_factors():
    for seed in range(5):
        model = SparseFactorClassifier().fit(*as_table(*study(20, 12, n_voxels=8, seed=seed)))
        assert model.sharing_.index.str.startswith("factor").sum() == 2


@pytest.mark.parametrize(("noise", "signal"), [(0, 0.15), (1.5, 0.15), (0.6, 0.5)])
def test_intervals_from_twelve_trials_cover(noise, signal):
    covered = twelve_trials(noise, signal, n_seeds=12)["covered"]
    assert 0.9 - 2 * covered.sem() < covered.mean() < 0.97 + 2 * covered.sem()
