"""The factor models against their peers on real data: ``python -m models.factors_real [name]``."""

import sys
from copy import copy
from itertools import product

import numpy as np
import pandas as pd
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC

from bayes_fmri.models import SparseFactorClassifier, SparseFactorRegressor
from benchmarks.datasets import load_arrays
from benchmarks.harness import report

TOGETHER, ALONE = "factors, all subjects", "factors, subject alone"
FINGER_PEERS = {
    ALONE: SparseFactorClassifier(),
    "linear SVC": SVC(kernel="linear"),
    "linear SVC, standardised": make_pipeline(StandardScaler(), SVC(kernel="linear")),
    "LinearSVC, standardised": make_pipeline(StandardScaler(), LinearSVC(random_state=0)),
}


def paired(title, scores, by):
    """Report each method's mean over the units ``by``, and the first one's lead over it."""
    means = pd.DataFrame(scores).groupby(by).mean()
    leads = means.rsub(means.iloc[:, 0], axis=0)
    table = {"score": means.mean(), "lead of the first": leads.mean(), "SE of lead": leads.sem()}
    report(title, pd.DataFrame(table).round(3).rename_axis("method").reset_index())


def finger_subjects():
    data = load_arrays("fingers")
    names = [key[2:] for key in data if key.startswith("X_")]
    return ({name: data[f"{kind}_{name}"] for name in names} for kind in ("X", "y", "run"))


def rows_of(mapping, chosen):
    return {name: mapping[name][rows] for name, rows in chosen.items()}


def fingers():
    """Leave one run out of every subject at once."""
    X, y, run = finger_subjects()
    scores, confidence = [], []
    for turn in range(max(len(set(own)) for own in run.values())):
        test = {name: np.unique(own, return_inverse=True)[1] == turn for name, own in run.items()}
        train = {name: ~rows for name, rows in test.items()}
        model = SparseFactorClassifier().fit(rows_of(X, train), rows_of(y, train))
        for name in (name for name in X if test[name].any()):
            own, held = train[name], {name: test[name]}
            found = {TOGETHER: model.score(rows_of(X, held), rows_of(y, held))}
            for label, peer in FINGER_PEERS.items():
                found[label] = peer.fit(X[name][own], y[name][own]).score(
                    X[name][~own], y[name][~own]
                )
            scores.append(found | {"subject": name})
            confidence.append(model.predict_proba(rows_of(X, held))[name].max(axis=1).mean())
    paired("fingers, leave one run out: accuracy", scores, "subject")
    print(f"\nMean confidence {np.mean(confidence):.3f}")


def few_runs():
    """Train on one or two consecutive runs of a subject and all runs of the others."""
    X, y, run = finger_subjects()
    peers = {name: FINGER_PEERS[name] for name in (ALONE, "linear SVC, standardised")}
    scores = {1: [], 2: []}
    for name in X:
        others = {other: slice(None) for other in X if other != name}
        cohort = SparseFactorClassifier().fit(rows_of(X, others), rows_of(y, others))
        runs = np.unique(run[name])
        for n_runs, first in product((1, 2), (0, 4)):
            own = np.isin(run[name], np.roll(runs, -first)[:n_runs])
            train, test = {name: own}, {name: ~own}
            added = copy(cohort).partial_fit(rows_of(X, train), rows_of(y, train))
            found = {
                "factors, added by partial_fit": added.score(rows_of(X, test), rows_of(y, test))
            }
            joint = SparseFactorClassifier().fit(
                rows_of(X, others | train), rows_of(y, others | train)
            )
            found = {TOGETHER: joint.score(rows_of(X, test), rows_of(y, test))} | found
            for label, peer in peers.items():
                found[label] = peer.fit(X[name][own], y[name][own]).score(
                    X[name][~own], y[name][~own]
                )
            scores[n_runs].append(found | {"subject": name})
    for n_runs, found in scores.items():
        paired(f"fingers, {n_runs} training run(s): accuracy", found, "subject")


def pain():
    """Predict each subject's ratings from the other subjects. Peers are tuned on inner folds."""
    data = load_arrays("pain_trials")
    X, y, subject = data["X"].astype(float), data["rating"], data["subject"]
    grids = {
        "ridge": (
            make_pipeline(StandardScaler(), Ridge()),
            {"ridge__alpha": np.logspace(1, 4.5, 8)},
        ),
        "PLS": (PLSRegression(), {"n_components": range(1, 7)}),
    }
    predicted = pd.DataFrame(np.nan, range(len(y)), ["factors", *grids])
    covered = np.zeros(len(y), bool)
    for name in np.unique(subject):
        test, train = subject == name, subject != name
        model = SparseFactorRegressor().fit(X[train], y[train], subject[train])
        predicted.loc[test, "factors"] = model.predict(X[test], subject[test])
        lower, upper = model.predict_interval(X[test], subject[test]).T
        covered[test] = (lower < y[test]) & (y[test] < upper)
        for label, grid in grids.items():
            search = GridSearchCV(*grid, cv=GroupKFold(5), scoring="neg_mean_squared_error")
            search.fit(X[train], y[train], groups=subject[train])
            predicted.loc[test, label] = search.predict(X[test])
    explained = 1 - predicted.sub(y, axis=0) ** 2 / y.var()
    lead = (
        explained.rsub(explained["factors"], axis=0).groupby(subject).sum()
        * len(set(subject))
        / len(y)
    )
    truth = pd.Series(y)
    table = {
        "R2": explained.mean(),
        "SE of the factors' lead": lead.sem(),
        "r": predicted.corrwith(truth),
        "r within subjects": predicted.groupby(subject)
        .apply(lambda own: own.corrwith(truth))
        .mean(),
    }
    report("pain_trials, rating", pd.DataFrame(table).round(3).rename_axis("method").reset_index())
    print(f"\n90% intervals cover {covered.mean():.3f}")


if __name__ == "__main__":
    for study in (fingers, few_runs, pain):
        if study.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            study()
