"""A whole Python process that imports and makes one small call, beside the peer's."""

import os
import subprocess
import sys
import tempfile

from benchmarks.harness import report, seconds

DATA = """
import numpy as np
rng = np.random.default_rng(0)
X, y, subject = rng.normal(size=(120, 300)), np.arange(120) % 2, np.arange(120) // 20
series = rng.normal(size=(200, 20)) + rng.normal(size=(200, 1))
"""
NAIVE_BAYES = "from sklearn.naive_bayes import GaussianNB; GaussianNB().fit(X, y).predict(X)"
LOGISTIC = "from sklearn.linear_model import LogisticRegressionCV as M; M().fit(X, y).predict(X)"


def decoder(name, arguments=""):
    return (
        f"from bayes_fmri import Graph; from bayes_fmri.models import {name}\n"
        f"model = {name}({arguments}).fit(X, y, domains=subject)\n"
        "model.predict(X, domains=subject)\n"
    )


CALLS = {
    "HierarchicalLDA: the README's fit and contrast": (
        "from bayes_fmri.data import simulate_study\n"
        "from bayes_fmri.models import HierarchicalLDA\n"
        "study = simulate_study(random_state=0)\n"
        "HierarchicalLDA().fit(study.X, study.y).contrast('face - house')",
        "",
    ),
    "HierarchicalGNB": (decoder("HierarchicalGNB"), NAIVE_BAYES),
    "HierarchicalGNB, spatial": (
        decoder("HierarchicalGNB", "spatial=Graph.from_coords(np.argwhere(np.ones((10, 6, 5))))"),
        "",
    ),
    "DomainMixture": (decoder("DomainMixture"), ""),
    "SparseFactorClassifier": (decoder("SparseFactorClassifier"), LOGISTIC),
    "mine_groups": (
        "from bayes_fmri.mining import mine_groups\n"
        "mine_groups(series, window=30, step=5, threshold=0.7)",
        "",
    ),
    "lamina": (
        "from bayes_fmri.mining import lamina; lamina(series, min_length=25, threshold=0.7)",
        "",
    ),
}


def process(code, **environment):
    command = [sys.executable, "-W", "ignore", "-c", DATA + code]
    return lambda: subprocess.run(command, env=os.environ | environment, check=True)


def race(name, ours, peer):
    with tempfile.TemporaryDirectory() as cache:
        run = process(ours, NUMBA_CACHE_DIR=cache)
        first, later = seconds(run, 1, warm=False), seconds(run, 1, warm=False)
    return {
        "call": name,
        "first ever, s": first,
        "later, s": later,
        "scikit-learn, s": seconds(process(peer), 1, warm=False) if peer else float("nan"),
    }


if __name__ == "__main__":
    report("A fresh process", [race(name, *code) for name, code in CALLS.items()])
