"""Adapting gains what centring gains, without its loss where a batch is mostly of one class."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.base import is_classifier
from sklearn.linear_model import LogisticRegression

from bayes_fmri import cross_validate, learning_curve, load
from bayes_fmri.models import DomainMixture, HierarchicalLDA
from tests.contract.estimators import SETTINGS, make
from tests.saving.test_round_trip import differences

PATTERNS = 0.45 * np.random.default_rng(0).normal(size=(3, 24))


def rows(n_people, classes, seed, offset=0.8, strength=1.0):
    rng = np.random.default_rng(seed)
    person, y = np.repeat(np.arange(n_people), len(classes)), np.tile(classes, n_people)
    y = (y + person) % 3
    X = strength * PATTERNS[y] + offset * rng.normal(size=(n_people, 24))[person]
    index = pd.Index(person + 1000 * seed, name="subject")
    return pd.DataFrame(X + rng.normal(size=X.shape), index), y


@cache
def fitted(name):
    return make(name).fit(*rows(20, [0, 1, 2] * 6, 0))


@pytest.mark.parametrize("name", ["gnb", "lda", "mixture", "factor-classifier"])
def test_it_matches_centring_and_survives_unbalanced_batches(name):
    model, (X, y) = fitted(name), rows(40, [0, 1, 2] * 6, 1)
    centred = X - X.groupby("subject").transform("mean") + rows(20, [0, 1, 2] * 6, 0)[0].mean()
    adapted = model.adapt(X).score(X, y)
    assert adapted > max(model.score(centred, y) - 0.015, model.score(X, y) + 0.04)
    for classes in ([0] * 5, [0] * 4 + [1], [0]):
        X, y = rows(100, classes, 2)
        assert model.adapt(X).score(X, y) > model.score(X, y) - 0.02


@pytest.mark.parametrize("name", SETTINGS)
def test_it_undoes_an_offset_and_a_scale_and_leaves_the_rest(name, tmp_path):
    model, (X, y) = fitted(name), rows(6, [0, 1, 2] * 12, 1, offset=0.0)
    moved, first = 3 * X + 3 * np.cos(np.arange(24)), X.index == 1000
    moved.iloc[0, :5] = np.nan
    before = model.predict(moved)
    adapted = model.adapt(moved[~first])
    np.testing.assert_array_equal(model.predict(moved), before)
    np.testing.assert_array_equal(adapted.predict(moved)[first], before[first])
    adapted = adapted.adapt(moved[first])
    assert adapted.score(moved, y) > model.score(X, y) - (0.06 if is_classifier(model) else 0.1)
    adapted.save(tmp_path / "model.nc")
    loaded = load(tmp_path / "model.nc")
    assert differences(loaded, adapted) == []
    if name != "gnb-peb":  # Labels replace what was guessed.
        plain = make(name).fit(*rows(20, [0, 1, 2] * 6, 0))
        for one in (loaded, plain):
            one.partial_fit(X[first], y[first])
        np.testing.assert_allclose(loaded.predict(X[first]), plain.predict(X[first]))


@pytest.mark.parametrize("name", ["lda", "factor-classifier"])
def test_a_diagnosis_is_adapted_by_site(name):
    rng, person = np.random.default_rng(0), np.arange(200)
    y, site = person % 2, person // 40
    X = PATTERNS[y] + 0.3 * rng.normal(size=(5, 24))[site] + rng.normal(size=(200, 24))
    X[site == 4] += PATTERNS[1] - PATTERNS[0]
    X = pd.DataFrame(X, pd.MultiIndex.from_arrays([site, person], names=["site", "subject"]))
    model, test = make(name).fit(X[:160], y[:160]), (X[160:], y[160:])
    assert model.adapt(test[0]).score(*test) > max(model.score(*test) + 0.1, 0.8)


def test_evaluation_adapts_says_so_and_centres_the_peers():
    X, y = rows(8, [0, 1, 2] * 6, 0, offset=1.5)
    options = {"baselines": {"logistic": LogisticRegression()}, "cv": 2, "progress": False}
    plain, adapted = (cross_validate(HierarchicalLDA(), X, y, adapt=a, **options) for a in (0, 1))
    assert (adapted.table["accuracy"] > plain.table["accuracy"] + 0.05).all()
    assert "adapted" in repr(adapted)
    assert "adapted" not in repr(plain)
    train, test = adapted.folds[0]
    model = HierarchicalLDA().fit(X.iloc[train], y[train]).adapt(X.iloc[test])
    found = adapted.predictions.query("method == 'model' and fold == 0")["predicted"]
    np.testing.assert_array_equal(found, model.predict(X.iloc[test]))
    curve = learning_curve(make("gnb"), X[:54], y[:54], n_trials=[0], adapt=True, progress=False)
    assert "adapted" in repr(curve)


def test_noise_stays_at_chance():
    X, _ = rows(30, [0] * 12, 0)
    X, y = X - PATTERNS[np.repeat(np.arange(30) % 3, 12)], np.tile([0, 1], 180)
    found = cross_validate(HierarchicalLDA(), X, y, adapt=True, progress=False).table.loc["model"]
    assert abs(found["accuracy"] - 0.5) < 3 * 0.5 / 360**0.5
    assert found["log_loss"] < np.log(2) + 0.03


@pytest.mark.parametrize(("offset", "strength"), [(0.3, 0.4), (0.8, 0.6)])
def test_weak_classes_tell_sessions_from_runs_of_one_class_as_long(offset, strength):
    session, gains = [0, 1, 2] * 6, []
    for seed in (0, 10, 20):
        train, y = rows(20, session, seed, offset, strength)
        model = HierarchicalLDA().fit(train, y)
        X, y = rows(30, [0] * len(session), seed + 2, offset, strength)
        assert model.adapt(X).score(X, y) > model.score(X, y) - 0.02
        X, y = rows(30, session, seed + 1, offset, strength)
        centred = X - X.groupby("subject").transform("mean") + train.mean()
        gains.append([model.adapt(X).score(X, y), model.score(centred, y)])
        gains[-1] -= np.array(model.score(X, y))
    adapted, centred = np.mean(gains, axis=0)
    assert adapted > centred / 2


@pytest.mark.parametrize("name", ["lda", "factor-classifier"])
def test_many_batches_do_not_multiply_the_error_of_a_small_training_set(name):
    """At least half of what centring gains is left, whichever three people trained the model."""
    for seed in range(0, 60, 10):
        train, y = rows(3, [0, 1, 2] * 2, seed)
        model, (X, y) = make(name).fit(train, y), rows(60, [0, 1, 2] * 2, seed + 1)
        centred = X - X.groupby("subject").transform("mean") + train.mean()
        assert model.adapt(X).score(X, y) > (model.score(centred, y) + model.score(X, y)) / 2


@pytest.mark.parametrize("baseline", [0.0, 0.7])
def test_new_people_are_adapted_to_their_own_cluster(baseline):
    rng = np.random.default_rng(0)
    means = 0.5 * rng.normal(size=(3, 2, 40)) + baseline * rng.normal(size=(3, 1, 40))

    def people(first, classes):
        person = np.repeat(np.arange(18), len(classes))
        y = (np.tile(classes, 18) + person) % 2
        X = means[person % 3, y] + 0.3 * rng.normal(size=(18, 40))[person]
        index = pd.Index(first + person, name="subject")
        return pd.DataFrame(X + rng.normal(size=X.shape), index), y

    model = DomainMixture().fit(*people(0, [0, 1] * 8))
    assert model.n_clusters_ == 3
    for X, y in (people(100, [0, 1] * 8), people(100, [0] * 6)):
        assert model.adapt(X).score(X, y) > model.score(X, y) - 0.01


def test_a_site_is_not_moved_to_one_cluster():
    rng, person = np.random.default_rng(0), np.arange(180)
    y, cluster, site = person % 2, person // 2 % 2, person // 60
    X = PATTERNS[y] + 1.5 * rng.normal(size=(2, 24))[cluster] + rng.normal(size=(180, 24))
    X = pd.DataFrame(X, pd.MultiIndex.from_arrays([site, person], names=["site", "subject"]))
    model = DomainMixture().fit(X[:120], y[:120])
    assert model.n_clusters_ == 2
    assert abs(model.adapt(X[120:]).adaptation_.offsets).mean() < 0.25


def test_sessions_and_single_classes_may_come_together():
    model, parts = fitted("lda"), (rows(30, [0, 1, 2] * 6, 1), rows(10, [0] * 18, 2))
    adapted = model.adapt(pd.concat(X for X, _ in parts))
    assert adapted.score(*parts[0]) > model.score(*parts[0]) + 0.04
    assert adapted.score(*parts[1]) > model.score(*parts[1]) - 0.02


def test_a_long_run_of_one_condition_is_not_taken_for_a_session():
    model, (X, y) = fitted("lda"), rows(30, [0] * 60, 3)
    assert model.adapt(X).score(X, y) > model.score(X, y) - 0.02
