"""HierarchicalGNB against scikit-learn's GaussianNB: time and memory, usual and odd shapes."""

import subprocess
import sys

import numpy as np
import pandas as pd
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline

from bayes_fmri.models import HierarchicalGNB
from benchmarks.harness import peak_megabytes, report, seconds

FIRST_FIT = """
import numpy as np
from bayes_fmri.models import HierarchicalGNB
X = np.random.default_rng(0).normal(size=(120, 300))
HierarchicalGNB().fit(X, np.arange(120) % 2, domains=np.arange(120) // 20)
"""


def make_study(n_subjects, n_trials, n_features, n_classes=2):
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(n_subjects), n_trials)
    y = np.arange(len(subject)) % n_classes
    X = rng.standard_normal((len(y), n_features), np.float32)
    effect = 0.05 * rng.standard_normal((n_classes, n_features), np.float32)
    for rows in np.split(np.arange(len(y)), n_subjects):
        own = 0.2 * rng.standard_normal((n_classes + 1, n_features), np.float32)
        X[rows] += (effect + own[1:] + 2 * own[0])[y[rows]]
    return X, y, subject


def race(name, X, y, domains, wrap=lambda model: model, **settings):
    ours, peer = wrap(HierarchicalGNB(**settings)), wrap(GaussianNB())
    given = {} if domains is None else {"domains": domains}
    fit = seconds(lambda: ours.fit(X, y, **given), repeats=2)
    predict = seconds(lambda: ours.predict_proba(X, **given), repeats=2)
    peer_fit = seconds(lambda: peer.fit(X, y), repeats=2, warm=False)
    peer_predict = seconds(lambda: peer.predict_proba(X), repeats=1, warm=False)
    extra = peak_megabytes(lambda: wrap(HierarchicalGNB(**settings)).fit(X, y, **given))
    return {
        "input": name,
        "fit, s": fit,
        "times faster": peer_fit / fit,
        "predict_proba, s": predict,
        "times faster ": peer_predict / predict,
        "extra memory / input": extra * 1e6 / np.asarray(X).nbytes,
    }


def large_inputs():
    yield race("20 subjects x 100 trials x 100,000", *make_study(20, 100, 100_000))
    X, y, subject = make_study(20, 100, 10_000)
    yield race("20 x 100 x 10,000", X, y, subject)
    yield race("the same, Fortran order", np.asfortranarray(X), y, subject)
    table = pd.DataFrame(X, index=pd.Index(subject, name="subject"))
    yield race("the same, DataFrame in a Pipeline", table, y, None, make_pipeline)
    yield race("10 x 300 x 10,000, 30 classes", *make_study(10, 300, 10_000, 30))
    for n_subjects in (100, 1000):
        X, y, subject = make_study(n_subjects, 8, 2000)
        domains = pd.DataFrame({"study": subject % 20, "subject": subject})
        name = f"{n_subjects:,} subjects in 20 studies x 8 x 2,000"
        yield race(name, X, y, domains, effects="study/subject")


def small_input():
    X, y, subject = make_study(6, 20, 300)
    ours = seconds(lambda: HierarchicalGNB().fit(X, y, domains=subject), repeats=100)
    masks = [subject == label for label in range(6)]
    peer = seconds(lambda: [GaussianNB().fit(X[rows], y[rows]) for rows in masks], repeats=100)
    cold = seconds(lambda: subprocess.run([sys.executable, "-c", FIRST_FIT], check=True))
    return [
        {"fit, ms": 1e3 * ours, "GaussianNB per subject, ms": 1e3 * peer, "import and fit, s": cold}
    ]


if __name__ == "__main__":
    report("6 subjects x 20 trials x 300 features", small_input())
    report("Against one pooled GaussianNB (float32)", list(large_inputs()))
