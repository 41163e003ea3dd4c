"""The one fold planner and dependence test."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

from bayes_fmri.data import StudyDesign
from bayes_fmri.data.labels import is_nested
from bayes_fmri.models import HierarchicalGNB, HierarchicalLDA, SparseFactorClassifier
from bayes_fmri.models.calibration.folds import FoldPlanner

PERSON, SESSION, RUN, TRIAL = np.indices((8, 2, 4, 6)).reshape(4, -1)
VISIT = 2 * PERSON + SESSION
NOISE = np.random.default_rng(0).normal(size=(len(PERSON), 100))


def planner(y, domains=PERSON, values=NOISE, **labels):
    design = StudyDesign.read(y=y, domains=labels, effects="subject") if labels else None
    return FoldPlanner.read(values, np.arange(values.shape[1]), domains, y, design)


@pytest.mark.parametrize(
    ("y", "kept_whole"),
    [
        (TRIAL % 2, 4 * VISIT + RUN),
        (RUN % 2, 4 * VISIT + RUN),
        ((PERSON + SESSION) % 2, PERSON),
        (PERSON % 2, PERSON),
        (PERSON // 2 % 2, PERSON // 2),
    ],
)
def test_what_shares_noise_leaves_together_and_the_classes_stay_balanced(y, kept_whole):
    labels = {"subject": PERSON, "visit": SESSION, "Run": RUN, "family": PERSON // 2}
    folds = list(planner(y, **labels).plan(2, has_others=True))
    assert sorted(np.concatenate([fold.rows for fold in folds])) == list(range(len(y)))
    for fold in folds:
        assert is_nested(kept_whole, np.isin(np.arange(len(y)), fold.rows))
        assert y[fold.rows].mean() == 0.5


def test_independent_examples_are_dealt_alike_in_any_order():
    y, order = TRIAL % 2, np.random.default_rng(1).permutation(len(TRIAL))
    shuffled = planner(y[order], PERSON[order], NOISE[order])
    assert shuffled.n_independent == len(y) and not shuffled.is_serial.any()
    assert (shuffled.parts(5) == planner(y).parts(5)[order]).all()


def test_unlabelled_blocks_and_drift_are_found():
    rng, block = np.random.default_rng(1), 4 * VISIT + RUN
    order = rng.permutation(len(block))
    values = (NOISE + rng.normal(size=(64, 100))[block])[order]
    assert is_nested(block[order], planner(RUN[order] % 2, PERSON[order], values).parts(4))
    drifting = planner(TRIAL % 2, values=NOISE + np.cumsum(0.2 * NOISE[::-1], axis=0))
    assert drifting.is_serial.all()
    assert np.count_nonzero(np.diff(drifting.parts(4)[PERSON == 0])) == 3


@pytest.mark.parametrize("kind", [HierarchicalGNB, HierarchicalLDA, SparseFactorClassifier])
@pytest.mark.parametrize("level", ["subject", "session", "site"])
def test_the_noise_of_units_with_one_label_earns_no_confidence(kind, level):
    rng = np.random.default_rng(0)
    person, session, _ = np.indices((48, 2, 6)).reshape(3, -1)
    y = (person + session * (level == "session")) % 2
    X = rng.normal(size=(len(y), 60)) + rng.normal(size=(48, 60))[person]
    X += 0.7 * rng.normal(size=(48, 2, 60))[person, session]
    labels = pd.DataFrame({"site": person // 2 % 2, "participant": person, "ses": session})
    model, old = kind(effects="site" if level == "site" else None), person < 16
    model.fit(X[old], y[old], labels[old])
    assert log_loss(y[~old], model.predict_proba(X[~old], labels[~old])) < np.log(2) + 0.08


@pytest.mark.parametrize("n_runs", [2, 3, 8])
@pytest.mark.parametrize("by_class", [False, True])
def test_unlabelled_runs_with_one_trial_of_each_class_stay_whole(n_runs, by_class):
    rng, (run, y) = np.random.default_rng(0), np.indices((n_runs, 5)).reshape(2, -1)
    values = rng.normal(size=(len(y), 200)) + rng.normal(size=(n_runs, 200))[run]
    order = np.argsort(y, kind="stable") if by_class else slice(None)
    assert is_nested(run[order], planner(y[order], 0 * y, values[order]).parts(10))


def test_two_unlabelled_runs_give_sharp_probabilities():
    rng, (run, y) = np.random.default_rng(0), np.indices((12, 5)).reshape(2, -1)
    X = rng.normal(size=(60, 300)) + rng.normal(size=(12, 300))[run]
    X += 0.5 * rng.normal(size=(5, 300))[y]
    model = HierarchicalLDA().fit(X[:10], y[:10])
    assert log_loss(y[10:], model.predict_proba(X[10:])) < 0.7
