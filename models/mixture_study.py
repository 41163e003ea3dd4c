"""DomainMixture on planted clusters and on real data, against HierarchicalGNB."""

import sys

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

from bayes_fmri.models import DomainMixture, HierarchicalGNB
from bayes_fmri.plotting import plot_coclustering
from benchmarks.datasets import load_arrays
from benchmarks.harness import report
from models import decoder_tasks
from models.mixture_planted_data import plant

# Seeds below this were used while the method was designed.
FIRST_SEED = 100
VARIATION = {
    "100 independent features": {},
    "10 independent features": {"n_features": 10},
    "3,000 smooth voxels": {"n_features": 3000, "smoothness": 10},
    "a global signal": {"n_features": 1000, "sources": (0.2,)},
    "29 sources, power law": {"n_features": 1000, "sources": 0.2 / np.arange(1, 30)},
    "unequal noise": {"n_features": 1000, "loudness": 0.25},
    "log-normal gains": {"n_features": 1000, "gain": 0.4, "common": 0.5},
}
RATED = [
    {},
    {"n_features": 10},
    {"n_features": 400, "smoothness": 10},
    {"n_features": 200, "sources": (0.2,)},
    {"gain": 0.4, "common": 0.5},
]
DECODING = {
    "one population": {"sizes": (30,), "pattern": 0.15},
    "3 clusters of patterns": {"sizes": (12, 10, 8), "pattern": 0.2, "n_features": 200},
    "3 clusters, baselines too": {"sizes": (12, 10, 8), "pattern": 0.2, "baseline": 0.3},
    "2 clusters, 2,000 smooth voxels": {
        "sizes": (15, 15),
        "pattern": 0.25,
        "baseline": 0.25,
        "n_features": 2000,
        "smoothness": 10,
    },
}


def recovery(n_seeds=5):
    for name, settings in VARIATION.items():
        row = {"variation": name}
        for sizes in ((24,), (12, 8, 4)):
            right = 0
            for seed in FIRST_SEED + np.arange(n_seeds):
                data = plant(sizes, **settings, seed=seed)
                model = DomainMixture().fit(data.X, data.y, domains=data.subject)
                right += np.array_equal(model.labels_, data.labels)
            row[f"{len(sizes)} planted"] = right
        yield row


def chinese_restaurant(n_subjects, rng):
    """Sizes of two or more clusters, from the default prior."""
    labels = [0]
    for _ in range(n_subjects - 1):
        labels.append(rng.choice([*labels, max(labels) + 1]))
    return np.bincount(labels) if any(labels) else chinese_restaurant(n_subjects, rng)


def rated_pairs(n_subjects, settings, patterns, first_seed=FIRST_SEED):
    """A row for each pair in a data set of each strength of cluster; zero is one population."""
    tables, pairs = [], np.triu_indices(n_subjects, 1)
    for seed, pattern in enumerate(patterns, first_seed):
        sizes = chinese_restaurant(n_subjects, np.random.default_rng(seed))
        data = plant(sizes if pattern else (n_subjects,), **settings, pattern=pattern, seed=seed)
        model = DomainMixture().fit(data.X, data.y, domains=data.subject)
        columns = {
            "rating": model.coclustering_.values[pairs],
            "together": np.equal.outer(data.labels, data.labels)[pairs],
            "split": model.n_clusters_ > 1,
        }
        tables.append(pd.DataFrame(columns).assign(planted=pattern > 0))
    return pd.concat(tables)


def reliability():
    patterns = [*np.geomspace(0.1, 0.6, 24), *np.zeros(12)]
    for n_subjects in (3, 6, 20):
        pairs = pd.concat(
            rated_pairs(n_subjects, settings, patterns, FIRST_SEED * (1 + index))
            for index, settings in enumerate(RATED)
        )
        null, planted = (group for _, group in pairs.groupby("planted"))
        bins = planted.groupby(pd.cut(planted["rating"], [-1, 0.1, 0.5, 0.9, 1]), observed=False)
        yield {
            "subjects": n_subjects,
            **{f"rated to {edge.right}": share for edge, share in bins["together"].mean().items()},
            "one population: split": null["split"].mean(),
            "one population: rating": null["rating"].mean(),
        }


def scores(chances, truth):
    return {
        "accuracy": np.mean(chances.argmax(axis=1) == truth),
        "confidence": chances.max(axis=1).mean(),
        "log loss": log_loss(truth, chances, labels=np.arange(chances.shape[1])),
    }


def compared(mixture, plain):
    """Means over units, as mixture / GNB, and the paired gain in accuracy."""
    mixture, plain = pd.DataFrame(mixture), pd.DataFrame(plain)
    gain = mixture["accuracy"] - plain["accuracy"]
    row = {name: f"{mixture[name].mean():.3f} / {plain[name].mean():.3f}" for name in mixture}
    return row | {"gain": f"{gain.mean():+.3f} ± {gain.sem():.3f}"}


def planted_decoding(n_seeds=5):
    for name, settings in DECODING.items():
        found = {"known": ([], []), "new": ([], [])}
        for seed in FIRST_SEED + np.arange(n_seeds):
            data = plant(**settings, n_trials=4, common=0.03, own=0.05, seed=seed)
            X, y, subject = data.draw(20)
            train, new = data.subject % 5 > 0, subject % 5 == 0
            for index, kind in enumerate((DomainMixture, HierarchicalGNB)):
                model = kind().fit(data.X[train], data.y[train], domains=data.subject[train])
                chances = model.predict_proba(X, domains=subject)
                for who, rows in (("known", ~new), ("new", new)):
                    found[who][index].append(scores(chances[rows], y[rows]))
        for who, pair in found.items():
            yield {"data": name, "subjects": who, **compared(*pair)}


def pain_trials():
    """Six folds, each of which tests whole runs of some subjects."""
    task, data = decoder_tasks.pain_trials(), load_arrays("pain_trials")
    run = np.unique(data["run"][data["y"] != "mid"], return_inverse=True)[1]
    fold = (run + np.unique(task.units, return_inverse=True)[1]) % 6
    task.splits = [(fold != k, fold == k) for k in range(6)]
    return task


def real_decoding():
    for load in (pain_trials, decoder_tasks.mdtb_cerebellum):
        task = load()
        classes, truth = np.unique(task.y, return_inverse=True)
        chances, n_clusters = np.full((2, len(truth), len(classes)), np.nan), []
        for train, test in task.splits:
            for index, kind in enumerate((DomainMixture, HierarchicalGNB)):
                model = kind().fit(task.X[train], task.y[train], domains=task.units[train])
                chances[index, test] = model.predict_proba(task.X[test], domains=task.units[test])
                n_clusters += [model.n_clusters_] if kind is DomainMixture else []
        tested = ~np.isnan(chances[0, :, 0])
        units = [tested & (task.units == unit) for unit in np.unique(task.units)]
        pair = ([scores(own[rows], truth[rows]) for rows in units] for own in chances)
        clusters = f"{min(n_clusters)} to {max(n_clusters)}"
        yield {"data": load.__name__, "clusters": clusters, **compared(*pair)}


def figure():
    task = decoder_tasks.pain_trials()
    model = DomainMixture().fit(task.X, task.y, domains=task.units)
    plot_coclustering(model).savefig("docs/figures/mixture_pain.png", dpi=75)
    return model.summary().rename("value").rename_axis("fit").reset_index()


PARTS = {
    "recovery": ("Partitions recovered exactly, of 5", recovery),
    "pairs": ("Share of pairs that are in one cluster", reliability),
    "planted": ("Planted data: DomainMixture / HierarchicalGNB", planted_decoding),
    "real": ("Real data: DomainMixture / HierarchicalGNB", real_decoding),
    "figure": ("All of pain_trials, high and low", figure),
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        title, rows = PARTS[part]
        report(title, rows())
