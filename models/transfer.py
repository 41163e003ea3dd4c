"""One study helping another, adapting without labels, and subjects with their own voxels.

    python -m models.transfer [studies] [batches] [weak_classes] [fingers] [few_subjects] [tangent]

Every model runs with its default settings.
"""

import sys
from itertools import product

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold

from bayes_fmri.mining import TransientFeatures
from bayes_fmri.models import HierarchicalLDA
from benchmarks.datasets import load_arrays, load_scans
from benchmarks.harness import report
from models.tuned_peers import ledoit_wolf_scores, row_space

JOINT = HierarchicalLDA(effects="study/subject")


def task_studies():
    """Maps indexed by study and subject, their contrasts, and the half of each map's person."""
    data = load_arrays("task_studies")
    labels = pd.DataFrame({name: data[name] for name in ("study", "subject")})
    half = labels.groupby("study")["subject"].rank("dense").to_numpy() % 2 == 0
    return pd.DataFrame(data["X"], pd.MultiIndex.from_frame(labels)), data["y"], half


def centred(X):
    return X - X.groupby(X.index.names).transform("mean")


def with_error(hits):
    """The mean over studies of accuracy, and its standard error over each one's people."""
    people = hits.groupby(["study", "subject"]).mean().groupby("study")
    error = np.sqrt((people.sem() ** 2).sum()) / people.ngroups
    return f"{hits.groupby('study').mean().mean():.3f} ± {error:.3f}"


def studies():
    X, y, half = task_studies()
    study, found = X.index.get_level_values("study"), {}
    old, rng = ~study.isin(study.unique()[::4]), np.random.default_rng(0)
    peer = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.5)

    shuffled = pd.Series(y, X.index).groupby(X.index.names).transform(rng.permutation).to_numpy()

    def note(name, rows, predicted, truth=y):
        found.setdefault(name, np.zeros(len(y)))[rows] = predicted == truth[rows]

    for train, test in ((half, ~half), (~half, half)):
        joint = clone(JOINT).fit(X[train], y[train])
        note("joint", test, joint.predict(X[test]))
        note("joint, adapted", test, joint.adapt(X[test]).predict(X[test]))
        null = clone(JOINT).fit(X[train], shuffled[train])
        note("joint, labels shuffled", test, null.predict(X[test]), shuffled)
        shift = X[train].groupby("study").mean().loc[study[test]].to_numpy()
        note("joint, test people centred", test, joint.predict(centred(X[test]) + shift))
        for name in study.unique():
            own, new = train & (study == name), test & (study == name)
            alone = clone(JOINT).fit(X[own], y[own])
            note("alone", new, alone.predict(X[new]))
            note("alone, adapted", new, alone.adapt(X[new]).predict(X[new]))
            for label, prepare in (("", lambda rows: rows), (", centred", centred)):
                predicted = peer.fit(prepare(X[own]), y[own]).predict(prepare(X[new]))
                note(f"shrinkage LDA alone{label}", new, predicted)
        joined = clone(JOINT).fit(X[train & old], y[train & old])
        joined.partial_fit(X[train & ~old], y[train & ~old])
        note("joined later", test & ~old, joined.predict(X[test & ~old]))
    hits = pd.DataFrame(found, X.index)
    later = hits.pop("joined later")[~old]
    rows = [
        {
            "method": name,
            "both ways": with_error(own),
            "tested on odd people": with_error(own[half]),
        }
        for name, own in hits.items()
    ]
    report("task_studies", rows)
    print(
        "\nJoined later:", with_error(later), "in the joint fit:", with_error(hits["joint"][~old])
    )
    gains = (hits["joint"] - hits["alone"]).groupby(["study", "subject"]).mean().groupby("study")
    table = (
        hits[["shrinkage LDA alone", "alone", "joint", "joint, adapted"]].groupby("study").mean()
    )
    report("By study", table.assign(gain=gains.mean(), error=gains.sem()).round(3).reset_index())


def each_way(model, X, ids, training):
    """Predictions of the batches ``ids``, which are in ascending order."""
    shifted = centred(pd.DataFrame(X, pd.Index(ids, name="subject"))).to_numpy()
    singly = ((X[ids == one], ids[ids == one]) for one in np.unique(ids))
    return {
        "as fitted": model.predict(X, ids),
        "adapted together": model.adapt(X, ids).predict(X, ids),
        "adapted singly": np.concatenate([model.adapt(*own).predict(*own) for own in singly]),
        "centred": model.predict(shifted + training.mean(axis=0), ids),
    }


def batches():
    """Adapt to a batch of each new person's rows, and predict that batch."""
    rng, rows = np.random.default_rng(0), []
    for name, n_folds, size in (("pain_trials", 5, 10), ("mdtb_cerebellum", 2, 2)):
        data = load_arrays(name)
        X, y, subject = (data[key][data["y"] != "mid"] for key in ("X", "y", "subject"))
        X, person = X[:, :: 1 + X.shape[1] // 1100], np.unique(subject, return_inverse=True)[1]
        hits = {}
        for fold in range(n_folds):
            train = person % n_folds != fold
            model = HierarchicalLDA().fit(X[train], y[train], domains=person[train])
            chosen = {}
            for one in np.unique(person[~train]):
                chosen.setdefault("all classes", []).append(np.flatnonzero(person == one))
                for label in rng.permutation(np.unique(y))[:6]:
                    own, other = (
                        rng.permutation(np.flatnonzero((person == one) & ((y == label) == is_own)))
                        for is_own in (True, False)
                    )
                    kinds = {"one class": own[:size], "one example": own[:1]}
                    if len(own) >= 8:
                        kinds["80% of one class"] = np.r_[own[:8], other[:2]]
                    for kind, batch in kinds.items():
                        chosen.setdefault(kind, []).append(batch)
            for kind, some in chosen.items():
                test = np.concatenate(some)
                ids = 1000 + np.repeat(range(len(some)), [len(batch) for batch in some])
                for method, predicted in each_way(model, X[test], ids, X[train]).items():
                    hits.setdefault(kind, {}).setdefault(method, []).extend(predicted == y[test])
        rows += [{"data": name, "batch": k, **pd.DataFrame(v).mean()} for k, v in hits.items()]
    report("Batches", rows)


def weak_classes():
    """Twenty people of 24 trials train. Twenty more give a session, or as many of one class."""
    person, trial = np.indices((20, 24)).reshape(2, -1)
    hits = []
    for n_classes, offset, seed in product((2, 6), (0.3, 0.8), range(6)):
        rng = np.random.default_rng(seed)
        patterns = 0.16 * rng.normal(size=(n_classes, 30))
        classes = np.array([trial, trial, person]) % n_classes
        X = patterns[classes] + rng.normal(size=(3, 480, 30))
        X += offset * rng.normal(size=(3, 20, 30))[:, person]
        model = HierarchicalLDA().fit(X[0], classes[0], person)
        for kind, new, y in zip(("session", "one class"), X[1:], classes[1:], strict=True):
            found = each_way(model, new, 100 + person, X[0])
            scores = {method: np.mean(own == y) for method, own in found.items()}
            hits.append({"classes": n_classes, "offset": offset, "batch": kind, **scores})
    table = pd.DataFrame(hits).groupby(["classes", "offset", "batch"], sort=False).mean()
    report("Weak classes", table.reset_index())


def fingers():
    data, rows = load_arrays("fingers"), []
    keys = [name[2:] for name in data if name.startswith("X_")]
    runs = {key: np.unique(data[f"run_{key}"], return_inverse=True)[1] for key in keys}

    def take(name, chosen, is_train):
        kept = {key: np.isin(runs[key], chosen) == is_train for key in keys}
        return {key: data[f"{name}_{key}"][kept[key]] for key in keys if kept[key].any()}

    designs = {
        "two": [(run, (run + 1) % 7) for run in range(7)],
        "all but one": [np.delete(range(8), run) for run in range(8)],
    }
    for name, splits in designs.items():
        hits = []
        for chosen in splits:
            model = HierarchicalLDA().fit(take("X", chosen, True), take("y", chosen, True))
            X, y = take("X", chosen, False), take("y", chosen, False)
            for key, predicted in model.predict(X).items():
                alone = model.subjects_[key].predict(X[key])
                hits.append((key, np.mean(alone == y[key]), np.mean(predicted == y[key])))
        table = pd.DataFrame(hits, columns=["key", "alone", "joint"]).groupby("key").mean()
        gain = table["joint"] - table["alone"]
        rows.append({"runs": name, **table.mean(), "gain": gain.mean(), "error": gain.sem()})
    report("fingers", rows)


def few_subjects():
    """Each pair of subjects of the cerebellum trains a decoder for the other 22."""
    data, hits = load_arrays("mdtb_cerebellum"), []
    X, y, person = data["X"], data["y"], np.unique(data["subject"], return_inverse=True)[1]
    for train in (person // 2 == pair for pair in range(12)):
        model = HierarchicalLDA().fit(X[train], y[train], person[train])
        found = {"HierarchicalLDA": model.predict(X[~train], person[~train])}
        # scikit-learn's LDA with a shrinkage of one half, in the span of the training rows.
        fit, held = row_space(X[train], X[~train], False)
        peer = LinearDiscriminantAnalysis("lsqr", 0.5 / (0.5 + 0.5 * X.shape[1] / fit.shape[1]))
        found["shrinkage LDA"] = peer.fit(fit, y[train]).predict(held)
        found["Ledoit-Wolf LDA"] = model.classes_[
            ledoit_wolf_scores(X[train], y[train], X[~train]).argmax(axis=1)
        ]
        hits.append({name: np.mean(own == y[~train]) for name, own in found.items()})
    report("Two subjects", pd.DataFrame(hits).agg(["mean", "sem"]).T.reset_index())


def tangent():
    """Autism from tangent features, whose reference comes from 30 scans and no label."""
    scans = load_scans("abide_cc400")
    reference = TransientFeatures(features="tangent").fit(scans[:: len(scans) // 30])
    X, about = reference.transform(scans).to_numpy(np.float32), scans.metadata
    y, areas = about["diagnosis"].to_numpy(str), []
    for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(X, about["site"] + y):
        model = HierarchicalLDA("site").fit(X[train], y[train], about[["site"]].iloc[train])
        ours = model.predict_proba(X[test], about[["site"]].iloc[test])[:, 1]
        fit, held = row_space(np.nan_to_num(X[train]), np.nan_to_num(X[test]), False)
        size = np.sqrt(np.nanvar(X[train], axis=0).sum())
        peer = LogisticRegression().fit(size * fit, y[train]).decision_function(size * held)
        areas.append([roc_auc_score(y[test], scores) for scores in (ours, peer)])
    table = pd.DataFrame(areas, columns=["HierarchicalLDA", "logistic, C = 1"])
    table["gain"] = -np.diff(areas)
    report("Tangent features, AUC", table.agg(["mean", "sem"]).T.reset_index())


if __name__ == "__main__":
    parts = studies, batches, weak_classes, fingers, few_subjects, tangent
    parts = {part.__name__: part for part in parts}
    for name in sys.argv[1:] or parts:
        parts[name]()
