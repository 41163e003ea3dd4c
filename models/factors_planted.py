"""Recovery of planted factors over ten seeds: ``python -m models.factors_planted``."""

from copy import copy

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

from bayes_fmri.models import SparseFactorClassifier, SparseFactorRegressor
from benchmarks.harness import report
from models.factors_planted_data import SCOPES, match, plant, stack, support_f1

FORMS = ["own voxels, stimulus ids", "common voxels", "own voxels, targets only"]


def recover(form, seed, n_rows=200, n_voxels=1000):
    """Fit four subjects in two studies, and score the fit against what was planted."""
    tied, common, untied = (form == each for each in FORMS)
    data = plant(seed, n_rows, n_voxels, tied=tied, common_voxels=common, n_test=500)
    model = SparseFactorRegressor(effects="study/subject")
    X_test, y_test, domains = stack(data.X_test, data.y_test)
    truths = list(data.loadings.values())
    if common:
        model.fit(*stack(data.X, data.y))
        interval = model.predict_interval(X_test, domains)
        truth = np.sum(truths, axis=0) / data.switches.sum(axis=0)[:, None]
        maps = [(truth, model.loadings_.values, model.inclusion_.values)]
    else:
        model.fit(data.X, data.y, stimuli=data.stimuli if tied else None)
        interval = np.vstack(list(model.predict_interval(data.X_test).values()))
        maps = [
            (data.loadings[k], model.loadings_[k].values, model.inclusion_[k].values)
            for k in data.X
        ]
    on = model.variance_explained_.to_numpy() > 0
    if untied:  # Nothing says which of two subjects' factors are the same.
        count_right, sharing_right = (on.sum(axis=1) == data.switches.sum(axis=1)).all(), None
    else:
        maps = [tuple(np.hstack(parts) for parts in zip(*maps, strict=True))]
        order = match(*maps[0][:2])[1]
        count_right = model.n_factors_ == len(SCOPES)
        sharing_right = np.array_equal(on[:, order], data.switches)
        sharing_right &= model.sharing_["scope"].iloc[order].tolist() == SCOPES
    return {
        "count right": bool(count_right),
        "sharing right": sharing_right,
        "F1": np.mean([support_f1(*each, noise_level=3 / np.sqrt(n_rows)) for each in maps]),
        "coverage": np.mean((interval[:, 0] < y_test) & (y_test < interval[:, 1])),
        "R2": 1 - np.mean((interval.mean(axis=1) - y_test) ** 2) / y_test.var(),
        "least step": np.diff(model.objective_).min(),
    }


def recovery():
    rows = []
    for form in FORMS:
        found = pd.DataFrame([recover(form, seed) for seed in range(10)])
        sharing = found["sharing right"].dropna()
        rows.append(
            {
                "data": form,
                "count right": f"{found['count right'].sum()} of 10",
                "sharing right": f"{sharing.sum()} of 10" if len(sharing) else "not identified",
                "lowest F1": found["F1"].min(),
                "90% coverage": f"{found['coverage'].min():.3f} to {found['coverage'].max():.3f}",
                "mean R2": found["R2"].mean(),
                "objective fell": "yes" if (found["least step"] < 0).any() else "never",
            }
        )
    report("Planted factors", rows)


def unlabelled_rows():
    rows = []
    for n_unlabelled in (0, 50, 300):
        scores = []
        for seed in range(10):
            data = plant(seed, 325, 300, switches=np.ones((1, 3), bool), noise=2.5, density=0.1)
            y = np.where(np.arange(325) < 25, data.y["s1"], np.nan)
            used = slice(25 + n_unlabelled)
            model = SparseFactorRegressor().fit(data.X["s1"][used], y[used])
            scores.append(model.score(data.X_test["s1"], data.y_test["s1"]))
        rows.append(
            {"unlabelled rows": n_unlabelled, "R2": np.mean(scores), "SE": pd.Series(scores).sem()}
        )
    report("25 labelled rows and more without a target", rows)


def twelve_trials(noise, signal, n_seeds=60, cohort=False):
    """Fit 12 trials of 200 voxels with six dense noise factors, alone or after another subject."""

    def subject(seed):
        rng = np.random.default_rng(seed)
        y, shared = rng.normal(size=300), rng.normal(size=(300, 6)) @ rng.normal(size=(6, 200))
        return noise * shared + signal * np.outer(y, rng.normal(size=200)) + rng.normal(
            size=(300, 200)
        ), y

    before, found = SparseFactorRegressor(), []
    if cohort:
        before.fit(*({"old": each} for each in subject(n_seeds)))
    for X, y in map(subject, range(n_seeds)):
        model = copy(before).partial_fit({"new": X[:12]}, {"new": y[:12]})
        lower, upper = model.predict_interval({"new": X[12:]})["new"].T
        covered = np.mean((lower < y[12:]) & (y[12:] < upper))
        found.append({"covered": covered, "R2": model.score({"new": X[12:]}, {"new": y[12:]})})
    return pd.DataFrame(found)


def few_trials():
    rows = []
    for noise, signal in [(0, 0.15), (0.6, 0), (0.6, 0.15), (1.5, 0.15), (0.6, 0.5), (1.5, 0.5)]:
        rows.append({"shared noise": str(noise), "signal": str(signal)})
        for name, cohort in {"alone": False, "added": True}.items():
            for column, values in twelve_trials(noise, signal, cohort=cohort).items():
                rows[-1][f"{name}: {column}"] = f"{values.mean():.3f} ± {values.sem():.3f}"
    report("90% intervals from 12 trials", rows)
    scores = []
    for seed in range(10):
        data = plant(seed, 100, 300, switches=np.ones((3, 3), bool), density=0.1)
        inputs = {"X": data.X, "y": data.y, "stimuli": data.stimuli}
        new = {name: {"s3": each.pop("s3")[:12]} for name, each in inputs.items()}
        model = SparseFactorRegressor().fit(**inputs).partial_fit(**new)
        scores.append(model.score({"s3": data.X_test["s3"]}, {"s3": data.y_test["s3"]}))
    print(f"\nTied by stimuli: R2 {np.mean(scores):.2f} ± {pd.Series(scores).sem():.2f}")


def null_losses(n_voxels, n_seeds):
    """The log loss of new rows after 20 of two classes, with six shared noise factors."""
    y, losses = np.arange(220) % 2, []
    for rng in map(np.random.default_rng, range(n_seeds)):
        X = 0.6 * rng.normal(size=(220, 6)) @ rng.normal(size=(6, n_voxels))
        X += rng.normal(size=X.shape)
        chances = SparseFactorClassifier().fit(X[:20], y[:20]).predict_proba(X[20:])
        losses.append(log_loss(y[20:], chances))
    return pd.Series(losses)


if __name__ == "__main__":
    recovery()
    unlabelled_rows()
    few_trials()
    for n_voxels in (30, 200):
        losses = null_losses(n_voxels, 100)
        print(f"Log loss on noise, {n_voxels} voxels: {losses.mean():.3f} ± {losses.sem():.3f}")
