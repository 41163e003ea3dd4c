import numpy as np
import pytest
from scipy.special import expit

from bayes_fmri.models import SparseFactorClassifier, SparseFactorRegressor
from models.factors_planted import FORMS, recover
from models.factors_planted_data import match, plant, stack

THREE = np.ones((3, 3), bool)


@pytest.mark.parametrize("form", FORMS)
def test_planted_structure_is_recovered(form):
    for seed in range(4):
        found = recover(form, seed, n_voxels=700)
        assert found["count right"] and found["sharing right"] in (True, None), seed
        assert found["F1"] >= 0.9 and 0.85 <= found["coverage"] <= 0.95, seed


def test_subjects_who_saw_different_parts_of_the_stimuli():
    data = plant(0, 240, 300)
    kept = {key: ids % 4 != d for d, (key, ids) in enumerate(data.stimuli.items())}
    X, y, stimuli = (
        {k: v[kept[k]] for k, v in each.items()} for each in (data.X, data.y, data.stimuli)
    )
    table = SparseFactorRegressor().fit(X, y, stimuli=stimuli).sharing_
    assert table["scope"].value_counts().to_dict() == {"common": 4, "study": 2, "subject": 2}
    assert set(table["owner"].dropna()) == {"A", "B", "A/s1", "B/s4"}


def test_crossed_types_name_a_person_who_is_in_two_studies():
    keys = [("A", "ann"), ("A", "bo"), ("B", "ann"), ("B", "cy")]
    switches = np.array([[1, 1, 1, 0], [1, 0, 1, 1], [1, 1, 0, 0], [1, 0, 0, 1]], bool)
    data = plant(0, 150, 200, switches=switches, keys=keys, density=0.1)
    model = SparseFactorRegressor(effects="study + subject").fit(
        data.X, data.y, stimuli=data.stimuli
    )
    found = set(zip(model.sharing_["scope"], model.sharing_["owner"], strict=True))
    assert found == {("common", None), ("subject", "ann"), ("study", "A"), ("partial", None)}


@pytest.mark.parametrize("noise", [0.1, 2.0])
def test_transform_recovers_the_factors_at_any_noise_level(noise):
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(4, 400)) * (rng.random((4, 400)) < 0.1)
    factors = rng.normal(size=(400, 4))
    X = factors @ loadings + noise * rng.normal(size=(400, 400))
    model = SparseFactorRegressor().fit(X[:200], factors[:200, 0] + 0.3 * rng.normal(size=200))
    assert model.n_factors_ == 4
    assert match(factors[200:].T, model.transform(X[200:]).T)[2].min() > 0.85
    assert match(loadings, model.loadings_.values)[2].min() > 0.95


def test_class_probabilities_approach_the_true_ones():
    rng = np.random.default_rng(0)
    effect = np.r_[np.full(20, 0.25), np.zeros(80)]
    nuisance = rng.normal(size=(2, 100)) * (rng.random((2, 100)) < 0.4)
    y = rng.choice([-1, 1], 1600)
    X = y[:, None] * effect + rng.normal(size=(1600, 2)) @ nuisance + rng.normal(size=(1600, 100))
    truth = expit(2 * X[800:] @ np.linalg.solve(nuisance.T @ nuisance + np.eye(100), effect))
    model = SparseFactorClassifier().fit(X[:800], y[:800])
    assert np.abs(model.predict_proba(X[800:])[:, 1] - truth).mean() < 0.04
    assert model.get_feature_names_out().tolist() == ["target 1", "factor 1", "factor 2"]
    assert ((model.inclusion_.sel(factor="target 1") > 0.5) == (effect > 0)).mean() > 0.95


def test_unlabelled_rows_improve_predictions():
    gains = []
    for seed in range(10):
        data = plant(seed, 300, 300, switches=THREE[:1], noise=2.5, density=0.1)
        X, y, test = data.X["s1"], data.y["s1"], (data.X_test["s1"], data.y_test["s1"])
        with_them = SparseFactorRegressor().fit(X, np.where(np.arange(300) < 25, y, np.nan))
        gains.append(
            with_them.score(*test) - SparseFactorRegressor().fit(X[:25], y[:25]).score(*test)
        )
    assert np.mean(gains) > 3 * np.std(gains, ddof=1) / np.sqrt(10) > 0


def test_stimuli_give_a_subject_without_targets_a_decoder():
    data = plant(0, 100, 200, switches=THREE, density=0.1)
    model = SparseFactorRegressor().fit(data.X, data.y | {"s3": None}, stimuli=data.stimuli)
    assert model.score({"s3": data.X_test["s3"]}, {"s3": data.y_test["s3"]}) > 0.7


def test_intervals_for_an_unseen_subject_include_the_spread_between_subjects():
    keys = [("A", f"s{d}") for d in range(60)]
    data = plant(
        0,
        20,
        60,
        switches=np.ones((60, 3), bool),
        keys=keys,
        tied=False,
        common_voxels=True,
        density=0.3,
        n_test=1,
    )
    X, y, domains = stack(data.X, data.y)
    y = y + np.repeat(np.random.default_rng(0).normal(size=60), 20)
    subject, train = domains["subject"], np.arange(1200) < 600
    model = SparseFactorRegressor().fit(X[train], y[train], subject[train])
    lower, upper = model.predict_interval(X[~train], subject[~train]).T
    covered = ((lower < y[~train]) & (y[~train] < upper)).reshape(30, 20).mean(axis=1)
    assert abs(covered.mean() - 0.9) < 3 * np.sqrt(2) * covered.std(ddof=1) / np.sqrt(30)
    assert (upper - lower).mean() > 1.3 * np.diff(
        model.predict_interval(X[train], subject[train])
    ).mean()


def test_subjects_with_their_own_class_patterns_on_common_voxels():
    rng = np.random.default_rng(0)
    subject, y = np.repeat(np.arange(8), 60), np.tile([0, 1, 2], 160)
    X = 0.3 * rng.normal(size=(8, 3, 150))[subject, y] + rng.normal(size=(480, 150))
    train = np.arange(480) % 60 < 30
    model = SparseFactorClassifier().fit(
        X[train & (subject < 7)], y[train & (subject < 7)], subject[train & (subject < 7)]
    )
    model.partial_fit(X[train & (subject == 7)], y[train & (subject == 7)], domains=[7] * 30)
    right = model.predict(X[~train], subject[~train]) == y[~train]
    assert right[:-30].mean() > 0.85 and right[-30:].mean() > 0.75


def test_single_precision_blocks_on_threads_match_one_thread():
    data = plant(0, 60, 9000, switches=THREE[:2], n_test=50, dtype=np.float32)
    one, two = (SparseFactorRegressor(n_jobs=n).fit(data.X, data.y) for n in (1, 2))
    assert one.n_factors_ == 3 and one.score(data.X_test, data.y_test) > 0.75
    np.testing.assert_allclose(
        one.predict(data.X_test)["s2"], two.predict(data.X_test)["s2"], atol=1e-4
    )
