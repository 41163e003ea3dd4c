"""Joint fits of 2, 20 and 200 studies, and ``adapt``: ``python -m models.speed_transfer``."""

from functools import partial

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from benchmarks.harness import peak_megabytes, report, seconds
from models.transfer import JOINT, task_studies


def peer(X, y):
    for rows in X.groupby("study").indices.values():
        LinearDiscriminantAnalysis("lsqr", "auto").fit(X.to_numpy()[rows], y[rows])


def timings(X, y):
    model, once = clone(JOINT), partial(seconds, repeats=1, warm=False)
    calls = {
        "joint fit, s": partial(model.fit, X, y),
        "Ledoit-Wolf LDA, s": partial(peer, X, y),
        "adapt, s": partial(model.adapt, X),
        "predict, s": partial(model.predict, X),
    }
    if (n_studies := len(X.index.unique("study"))) > 20:  # The peer would only repeat itself.
        del calls["Ledoit-Wolf LDA, s"]
    return {"studies": n_studies} | {k: once(v) for k, v in calls.items()}


if __name__ == "__main__":
    X, y, half = task_studies()
    X, y = X[half], y[half]
    few = X.index.isin(["ds001", "ds107"], level="study")
    many = pd.concat(X.rename(f"{i}{{}}".format, level="study") for i in range(10))
    labels = np.concatenate([np.char.add(y, str(i)) for i in range(10)])
    print("Peak MB of 20 studies:", round(peak_megabytes(partial(clone(JOINT).fit, X, y))))
    report("Studies", [timings(*data) for data in ((X[few], y[few]), (X, y), (many, labels))])
