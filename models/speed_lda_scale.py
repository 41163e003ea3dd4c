"""``HierarchicalLDA`` at other sizes: ``python -m models.speed_lda_scale [part ...]``."""

import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bayes_fmri.data import simulate_study
from bayes_fmri.models import HierarchicalLDA
from benchmarks.harness import peak_megabytes, report, seconds
from models.speed_lda import once


def noise(n_examples, n_features, n_subjects, n_classes=2):
    """Single-precision examples with a weak effect, their classes and their subjects."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_examples, n_features), np.float32)
    y = np.arange(n_examples) % n_classes
    X[:, :10] += 0.5 * (y[:, None] == np.arange(10) % n_classes)
    return X, y, np.arange(n_examples) * n_subjects // n_examples


def shapes():
    rows = []
    for shape in [
        (100, 50, 5),
        (800, 500, 20),
        (8000, 500, 20),
        (100_000, 100, 20),
        (200, 20_000, 1),
        (500, 500, 500),
        (600, 600, 10, 30),
    ]:
        X, y, subject = noise(*shape)
        model = HierarchicalLDA()
        fit = partial(model.fit, X, y, subject)
        repeats = 7 if X.size < 10**6 and len(shape) == 3 else 1
        row = {
            "examples": len(X),
            "features": shape[1],
            "subjects": shape[2],
            "classes": y.max() + 1,
        }
        row |= {"fit, s": seconds(fit, repeats), "peak, MB": peak_megabytes(fit)}
        row["predict one, ms"] = 1e3 * seconds(partial(model.predict, X[:1], subject[:1]))
        # scikit-learn's shrinkage LDA is not tuned, and holds a square matrix per class.
        peer = LinearDiscriminantAnalysis("lsqr", "auto")
        feasible = shape[1] <= 1000
        row["Ledoit-Wolf LDA, s"] = once(partial(peer.fit, X, y)) if feasible else np.nan
        search = LogisticRegressionCV()
        row["LogisticRegressionCV, s"] = seconds(partial(search.fit, X, y), repeats, warm=False)
        rows.append(row | {"ratio": row["LogisticRegressionCV, s"] / row["fit, s"]})
    report("Shapes", rows)


def memory():
    X, y, subject = noise(2000, 100_000, 40)
    model = HierarchicalLDA()
    peak = peak_megabytes(partial(model.fit, X, y, subject))
    size = X.nbytes / 1e6
    row = {"input, MB": size, "peak beyond the input, MB": peak, "times the input": peak / size}
    report("2,000 examples x 100,000 features", [row | {"fit, s": model.fit_seconds_}])


def subjects():
    rows = []
    for n_subjects in (250, 500, 1000, 2000):
        X, y, subject = noise(20 * n_subjects, 200, n_subjects)
        table = pd.DataFrame({"study": subject % 20, "subject": subject})
        elapsed = seconds(partial(HierarchicalLDA("study/subject").fit, X, y, table), repeats=2)
        rows.append(
            {"subjects": n_subjects, "fit, s": elapsed, "ms each": 1e3 * elapsed / n_subjects}
        )
    report("Subjects in 20 studies (20 examples each, 200 features)", rows)


def interfaces():
    study = simulate_study(20, voxel_size=8, random_state=0)
    X, y, model = study.X, study.y, HierarchicalLDA()
    scaler = StandardScaler().set_output(transform="pandas")
    calls = {
        "fit, arrays": partial(
            model.fit, X.to_numpy(), y.to_numpy(), study.domains["subject"].values
        ),
        "fit, DataFrame": partial(model.fit, X, y),
        "fit, Pipeline": partial(make_pipeline(scaler, HierarchicalLDA()).fit, X, y),
        "cross_val_score, 5 folds": partial(cross_val_score, model, X, y),
        "predict_proba": partial(model.predict_proba, X),
        "4,000 exact draws of 20 features": partial(model.sample, features=slice(20)),
    }
    rows = [{"call": name, "s": seconds(call, repeats=1)} for name, call in calls.items()]
    report(f"Interfaces ({len(X)} examples x {X.shape[1]:,} features)", rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # The peer's own deprecation and convergence notices.
    parts = {part.__name__: part for part in (shapes, memory, subjects, interfaces)}
    for name in sys.argv[1:] or parts:
        parts[name]()
