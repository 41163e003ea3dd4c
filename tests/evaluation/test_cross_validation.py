from itertools import product

import numpy as np
import pandas as pd
import pytest
from joblib import parallel_config
from sklearn import metrics
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    GroupKFold,
    LeaveOneGroupOut,
    cross_val_predict,
)
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from bayes_fmri import cross_validate
from bayes_fmri._runtime import kernels
from bayes_fmri.evaluation import FisherMedianSelector, TrialNormalizer, parallel
from bayes_fmri.models import HierarchicalGNB
from models.null_designs import NeighboursClassifier
from tests.evaluation.doubles import Nearest, Spy

PERSON, SESSION, RUN, _ = np.indices((8, 2, 2, 3)).reshape(4, -1)


def levels(table, name):
    return set(table.index.get_level_values(name))


@pytest.fixture(scope="module")
def clinics():
    """Features reveal the site and nothing else; diagnoses are skewed by site."""
    random = np.random.default_rng(0)
    site = np.repeat([0, 1, 2, 3], 50)
    y = (np.tile(np.arange(50), 4) < np.array([8, 15, 35, 42])[site]).astype(int)
    table = pd.DataFrame({"subject": range(200), "site": site, "age": random.normal(size=200)})
    return random.normal(size=(200, 4)) + 4 * np.eye(4)[site], y, table


def test_scores_match_scikit_learn_on_a_pipeline(study):
    pipeline = make_pipeline(TrialNormalizer(), FisherMedianSelector(5), GaussianNB())
    result = cross_validate(pipeline, study.X, study.y, within=False)
    by_run = {"groups": study.domains["run"], "cv": LeaveOneGroupOut()}
    p = cross_val_predict(pipeline, study.X, study.y, method="predict_proba", **by_run)
    p, truth = p.astype(float), (study.y == "house").to_numpy()
    correct = pd.Series(p.argmax(axis=1) == truth)
    per_subject = correct.groupby(study.domains["subject"]).mean()
    gaps = (p.max(axis=1) - correct).groupby(np.minimum(p.max(axis=1) * 10 // 1, 9)).sum()
    expected = {
        "accuracy": correct.mean(),
        "accuracy_se": per_subject.sem(),
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, p.argmax(axis=1)),
        "auc": metrics.roc_auc_score(truth, p[:, 1]),
        "log_loss": -np.log(p[range(len(p)), truth * 1]).mean(),
        "calibration_error": gaps.abs().sum() / len(p),
    }
    assert result.table.loc["model", [*expected]].to_dict() == pytest.approx(expected)
    assert result.per_subject["accuracy"].to_dict() == pytest.approx(per_subject.to_dict())
    assert "leaving out each run" in repr(result)


@pytest.mark.parametrize("leave_out", ["run", "subject"])
@pytest.mark.parametrize("metric", ["auc", "balanced_accuracy", "correlation", "r2"])
def test_scores_within_strata_and_their_errors_match_a_brute_force_jackknife(metric, leave_out):
    random, person = np.random.default_rng(0), np.repeat(range(12), 6)
    y = random.normal(size=72) + person % 3
    X, labels = random.normal(size=(72, 2)) + y[:, None], {"subject": person, "run": [1, 2] * 36}
    if metric in ("auc", "balanced_accuracy"):
        estimator, y = KNeighborsClassifier(3), y > 1  # Its scores tie.
    else:
        estimator = Ridge()
    if leave_out == "subject":  # Several people now share a stratum.
        y, labels = y[person * 6], {"subject": person, "site": person // 6}
    result = cross_validate(estimator, X, y, domains=labels, leave_out=leave_out, cv=2)
    table = result.predictions.reset_index()
    keys = ["fold", "subject" if leave_out == "run" else "site"]

    def score(rows):
        if metric in ("correlation", "r2"):
            both = rows[["truth", "predicted"]]
            both = (both - both.groupby([rows[key] for key in keys]).transform("mean")).T.values
            return metrics.r2_score(*both) if metric == "r2" else np.corrcoef(both)[0, 1]
        parts = [part for _, part in rows.groupby(keys) if part["truth"].nunique() == 2]
        found = [
            metrics.roc_auc_score(part["truth"], part["score"].rank())
            if metric == "auc"
            else metrics.balanced_accuracy_score(part["truth"], part["predicted"])
            for part in parts
        ]
        return np.average(found, weights=[*map(len, parts)]) if parts else np.nan

    without = [score(table[table["subject"] != one]) for one in range(12)]
    expected = [score(table), np.sqrt(11) * np.std(without)]
    assert result.table.loc["model", [metric, f"{metric}_se"]].tolist() == pytest.approx(expected)
    if leave_out == "run":
        own = [score(table[table["subject"] == one]) for one in range(12)]
        np.testing.assert_allclose(result.per_subject[metric], own)


def test_pooled_regression_scores_and_paired_gain(study):
    y = study.X.iloc[:, :9].sum(axis=1).to_numpy(float)
    X, options = study.X.to_numpy(float), {"domains": study.domains, "within": False}
    result = cross_validate(Ridge(), X, y, baselines={"stiff": Ridge(1e4)}, **options)
    ours, stiff = (cross_val_predict(Ridge(a), X, y, cv=result.folds) for a in (1, 1e4))
    assert result.table.loc["model", ["r2", "correlation", "rmse"]].tolist() == pytest.approx(
        [metrics.r2_score(y, ours), np.corrcoef(y, ours)[0, 1], np.sqrt(np.mean((y - ours) ** 2))]
    )
    gain = metrics.r2_score(y, ours) - metrics.r2_score(y, stiff)
    assert result.table.loc["stiff", "gain"] == pytest.approx(gain)


def test_selection_inside_folds_finds_nothing_in_noise():
    X, y = np.random.default_rng(0).normal(size=(80, 3000)), np.arange(80) % 2
    honest = cross_validate(make_pipeline(FisherMedianSelector(30), GaussianNB()), X, y)
    leaky = cross_validate(GaussianNB(), FisherMedianSelector(30).fit_transform(X, y), y)
    assert abs(honest.table.loc["model", "accuracy"] - 0.5) < 3 * 0.5 / np.sqrt(80)
    assert leaky.table.loc["model", "accuracy"] > 0.8


@pytest.mark.parametrize("searched", [False, True])
def test_domains_survive_a_scikit_learn_step(study, log, searched):
    estimator = make_pipeline(StandardScaler(), Spy())
    if searched:
        estimator = GridSearchCV(estimator, {"standardscaler__with_std": [True]}, cv=GroupKFold(2))
    person = study.domains["subject"].rename("person")
    cross_validate(estimator, study.X.to_numpy(), study.y, domains=person, runs=study.domains.run)
    assert len(log) == (9 if searched else 3)
    for train, test, effects in log:
        assert effects == "person"
        assert levels(train, "person") == levels(test, "person") == set(person)
        assert not levels(train, "run") & levels(test, "run")


@pytest.mark.parametrize("leave_out", [None, "run", "trial"])
@pytest.mark.parametrize("y", [PERSON % 2, (PERSON + SESSION) % 2], ids=["groups", "crossover"])
def test_whole_people_leave_if_they_have_one_target_or_one_session_of_each(y, leave_out):
    labels = {"subject": PERSON, "session": SESSION, "run": RUN}
    result = cross_validate(
        Spy(), np.zeros((len(y), 1)), y, domains=labels, effects="subject", leave_out=leave_out
    )
    assert not any(set(PERSON[train]) & set(PERSON[test]) for train, test in result.folds)
    assert result.table.loc["model", "accuracy"] == 0.5


def test_training_keeps_the_shares_of_the_classes_whoever_leaves():
    y, people = np.arange(15) % 2, np.arange(15)
    for leave_out, counts in {None: {(6, 5), (7, 6)}, "subject": {(6, 5), (7, 6)}}.items():
        result = cross_validate(Spy(), np.zeros((15, 1)), y, domains=people, leave_out=leave_out)
        assert {tuple(np.bincount(y[train])) for train, _ in result.folds} <= counts
        assert sorted(result.predictions["row"]) == [*people]


def test_blocks_of_one_run_leave_in_one_piece_with_a_gap_and_stimuli_leave_whole():
    y, X = np.repeat([0, 1] * 8, 6), np.zeros((96, 1))
    for train, test in cross_validate(Spy(), X, y, runs=0 * y).folds:
        assert np.ptp(test) == len(test) - 1 and np.abs(train - test[:, None]).min() == 10
    labels = {"run": np.arange(96) // 24, "stimulus": y * 6 + np.arange(96) % 6}
    result = cross_validate(Spy(), X, y, domains=labels)
    for (train, test), values in product(result.folds, labels.values()):
        assert not set(values[train]) & set(values[test])
    assert sorted(result.predictions["row"]) == [*range(96)]


def test_a_search_keeps_the_people_of_a_crossover_whole(log):
    search = GridSearchCV(Spy("subject"), {"effects": ["subject"]}, cv=GroupKFold(3))
    labels = {"subject": PERSON, "session": SESSION, "run": RUN}
    cross_validate(
        search,
        np.zeros((len(RUN), 1)),
        (PERSON + SESSION) % 2,
        domains=labels,
        effects="subject",
        cv=2,
    )
    assert len(log) == 2 * (3 + 1)
    assert not any(levels(train, "subject") & levels(test, "subject") for train, test, _ in log)


def test_what_everyones_first_session_shares_does_not_score_below_chance():
    labels, X = {"subject": PERSON, "session": SESSION}, SESSION[:, None]
    result = cross_validate(NeighboursClassifier(), X, (PERSON + SESSION) % 2, domains=labels)
    assert result.predictions["p_truth"].to_numpy() == pytest.approx(0.5)


def test_people_can_still_be_identified_from_their_other_runs():
    X, labels = np.eye(8)[PERSON], {"subject": PERSON, "run": RUN}
    result = cross_validate(Nearest(), X, "subject", domains=labels, leave_out="run")
    assert result.table.loc["model", "accuracy"] == 1
    with pytest.raises(ValueError, match="constant within each subject, and there are too few"):
        cross_validate(Nearest(), X, "subject", domains=labels)


@pytest.mark.parametrize("target", ["age", "diagnosis"])
@pytest.mark.parametrize("person", ["subject", "participant_id"])
def test_a_target_that_hardly_changes_between_visits_cannot_be_read_off_the_person(person, target):
    random, people = np.random.default_rng(0), np.repeat(range(60), 2)
    index = pd.MultiIndex.from_arrays([people, np.tile([1, 2], 60)], names=[person, "run"])
    X = pd.DataFrame(random.normal(size=(60, 20))[people], index)
    if target == "age":
        y = random.normal(50, 10, 60)[people] + np.tile([0, 2], 60)
        assert cross_validate(KNeighborsRegressor(1), X, y).table.loc["model", "r2"] < 0
    else:
        y = (people % 2 == 1) ^ (np.arange(120) == 1)  # One person converts.
        assert cross_validate(KNeighborsClassifier(1), X, y).table.loc["model", "accuracy"] < 0.7


def test_one_person_without_runs_is_split_by_session():
    labels = pd.DataFrame({"subject": 1, "session": np.repeat([1, 2, 3], 4)})
    result = cross_validate(Spy(), np.zeros((12, 1)), np.arange(12) % 2, domains=labels)
    assert [set(labels["session"][test]) for _, test in result.folds] == [{1}, {2}, {3}]


def test_a_confound_baseline_leaves_the_model_as_it_is(clinics, log):
    X, y, table = clinics
    cross_validate(Spy(), X, y, domains=table["site"], confounds="site")
    assert {effects for _, _, effects in log} == {"site"}


def test_probabilities_that_round_to_one_still_rank():
    random, y = np.random.default_rng(0), np.arange(100) % 2
    X = np.tile(random.normal(size=(100, 1)) + 1.5 * y[:, None], 5000)
    result = cross_validate(GaussianNB(), X, y)
    assert result.predictions["p_predicted"].median() == 1
    expected = metrics.roc_auc_score(y, X[:, 0])
    assert result.table.loc["model", "auc"] == pytest.approx(expected, abs=0.02)


def test_someone_in_two_studies_is_kept_out_of_training(log):
    table = pd.DataFrame(
        {"study": np.repeat(list("aabb"), 4), "subject": np.repeat([1, 2, 2, 3], 4)}
    )
    data = {"X": np.zeros((16, 1)), "y": np.arange(16) % 2, "domains": table, "leave_out": "study"}
    with pytest.raises(ValueError, match="repeats across 'study'"):
        cross_validate(Spy(), **data)
    cross_validate(Spy("study + subject"), **data)
    cross_validate(Spy(), effects="study/subject", **data)
    assert [levels(train, "subject") for train, _, _ in log] == [{3}, {1}, {2, 3}, {1, 2}]


def test_site_differences_are_exposed(clinics):
    X, y, table = clinics
    options = {"domains": table, "confounds": ["site", "age"]}
    assert (cross_validate(GaussianNB(), X, y, within=False, **options).table["auc"] > 0.7).all()
    usual = cross_validate(GaussianNB(), X, y, **options)
    assert (abs(usual.table["auc"] - 0.5) < 3 * usual.table["auc_se"]).all()
    assert "each site's commonest class has an accuracy of 0.770" in repr(usual)
    assert repr(usual.study_design) in repr(usual)

    within = cross_validate(GaussianNB(), X, y, domains=table, within="site")
    row = within.table.loc["model"]
    assert abs(row["auc"] - 0.5) < 3 * row["auc_se"]
    assert row["auc"] == pytest.approx(within.scores_by("site")["auc"].mean())

    by_site = cross_validate(RidgeClassifier(), X, y, domains=table, leave_out="site", metric="auc")
    assert [set(table["site"][test]) for _, test in by_site.folds] == [{0}, {1}, {2}, {3}]
    with pytest.warns(UserWarning, match="wholly confounded with site"):
        cross_validate(GaussianNB(), X, table["site"] > 1, domains=table)
    with pytest.raises(ValueError, match="wholly confounded with site"):
        cross_validate(GaussianNB(), X, table["site"] > 2, domains=table)
    assert cross_validate(GaussianNB(), X, "site", domains=table).table["accuracy"].item() > 0.9


def test_a_real_effect_gets_the_smallest_p_value_on_any_number_of_workers(study):
    options = {"n_permutations": 9, "metric": "log_loss"}
    X = study.X.to_numpy()
    serial = cross_validate(GaussianNB(), X, study.y, domains=study.domains, **options)
    with parallel_config("threading"):
        pooled = cross_validate(
            GaussianNB(), X, study.y, domains=study.domains, n_jobs=2, **options
        )
    assert serial.p_value == 0.1
    np.testing.assert_array_equal(serial.null_scores, pooled.null_scores)


@pytest.mark.parametrize(
    ("estimator", "threads"),
    [
        (make_pipeline(StandardScaler(), GaussianNB()), 2),
        (HierarchicalGNB(), 2),
        (LinearSVC(dual=True, max_iter=10_000, C=0.01, random_state=0), None),  # One generator.
        (Nearest(), None),
    ],
)
def test_folds_run_on_threads_only_where_that_changes_nothing(
    study, monkeypatch, estimator, threads
):
    used, map_threads = [], kernels.map_threads

    def spy(function, items, n_threads=None, label=None):
        used.extend([n_threads] if label else [])
        return map_threads(function, items, n_threads, label)

    monkeypatch.setattr(
        parallel, "side_by_side", lambda n_fits, n_bytes: 1 + bool(n_bytes and n_fits)
    )
    monkeypatch.setattr(kernels, "map_threads", spy)
    X, options = study.X.to_numpy(), {"domains": study.domains, "n_permutations": 2}
    one, other = (cross_validate(estimator, X, study.y, n_jobs=n, **options) for n in (1, None))
    assert used == ([threads] * 2 if threads else [])
    pd.testing.assert_frame_equal(one.predictions, other.predictions, check_exact=True)
    np.testing.assert_array_equal(one.null_scores, other.null_scores)


@pytest.mark.parametrize(
    "estimator",
    [
        DummyClassifier(strategy="constant", constant="house"),
        FixedThresholdClassifier(GaussianNB(), threshold=0.0, pos_label="house"),
    ],
)
def test_settings_may_name_a_class_and_overrule_the_probabilities(study, estimator):
    assert set(cross_validate(estimator, study.X, study.y).predictions["predicted"]) == {"house"}


def test_a_class_or_a_whole_study_is_refused_with_the_fix(study):
    with pytest.raises(TypeError, match=r"not its class: GaussianNB\(\)"):
        cross_validate(GaussianNB, study.X, study.y)
    with pytest.raises(TypeError, match=r"its \.X"):
        cross_validate(GaussianNB(), study, study.y)


def test_names_stay_text_in_html(study):
    result = cross_validate(GaussianNB(), study.X, study.y, baselines={"<b>x": GaussianNB()})
    assert "&lt;b&gt;x" in result._repr_html_()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": [0, 1]}, "lengths differ"),
        ({"y": ["a", None] * 36}, "missing"),
        ({"y": np.linspace(0, 1, 72)}, "continuous"),
        ({"runs": [1, 2]}, "lengths differ"),
        ({"runs": [1, np.nan] * 36}, "'run' labels are missing"),
        ({"leave_out": "site"}, "'site' is not among"),
        ({"confounds": "age"}, "'age' is not among"),
        ({"cv": 1}, "cv must be a whole number of at least 2, not 1"),
        ({"cv": "loo"}, "cv must be a whole number"),
        ({"cv": [(range(40), range(30, 72))]}, "same rows"),
        ({"baselines": ["svm"]}, "Unknown baseline"),
        ({"metric": "f1"}, "metric='f1'"),
    ],
)
def test_bad_input_is_named(study, change, message):
    with pytest.raises(ValueError, match=message):
        cross_validate(GaussianNB(), **{"X": study.X, "y": study.y, **change})
