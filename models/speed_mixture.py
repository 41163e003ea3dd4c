"""DomainMixture's time and memory, beside a mixture from scikit-learn with a GNB per cluster."""

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.mixture import BayesianGaussianMixture
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline

from bayes_fmri.models import DomainMixture
from benchmarks.harness import peak_megabytes, report, seconds
from benchmarks.naive_bayes import calibrated_naive_bayes, naive_bayes_by_group
from models.mixture_planted_data import plant

INPUTS = {
    "6 subjects x 20 trials x 300": ((3, 3), 300, 10),
    "24 x 40 x 5,000": ((12, 8, 4), 5000, 20),
    "24 x 40 x 5,000, one cluster": ((24,), 5000, 20),
    "24 x 40 x 50,000": ((12, 8, 4), 50_000, 20),
    "24 x 60 x 2,000, 30 classes": ((12, 8, 4), 2000, 2, 30),
    "240 x 8 x 1,000": ((120, 80, 40), 1000, 4),
    "1,000 x 8 x 1,000": ((500, 300, 200), 1000, 4),
}


def make_study(sizes, n_features, n_trials, n_classes=2):
    data = plant(sizes, n_features, n_trials, n_classes=n_classes)
    data.X = data.X.astype(np.float32)
    return data


def peer_clusters(data):
    """Each example's cluster, by a Dirichlet-process mixture on five principal components."""
    means = pd.DataFrame(data.X).groupby([data.subject, data.y]).mean().to_numpy()
    scores = PCA(5, random_state=0).fit_transform(means.reshape(len(data.labels), -1))
    mixture = BayesianGaussianMixture(
        n_components=min(8, len(scores)), covariance_type="tied", max_iter=500, random_state=0
    )
    return mixture.fit_predict(scores)[data.subject]


def race(name, data):
    X, y, subject, model = data.X, data.y, data.subject, DomainMixture()
    fit = seconds(lambda: model.fit(X, y, domains=subject), repeats=3)
    clustering, clusters = seconds(lambda: peer_clusters(data), 3, False), peer_clusters(data)
    by_cluster = clustering + seconds(lambda: naive_bayes_by_group(X, y, clusters), 3, False)
    by_subject = seconds(lambda: calibrated_naive_bayes(X, y, subject), 2, False)
    return {
        "input": name,
        "fit, s": fit,
        "x clusters and subjects": (by_cluster + by_subject) / fit,
        "x clusters": by_cluster / fit,
        "predict known, s": seconds(lambda: model.predict_proba(X, domains=subject), 1, False),
        "predict new, s": seconds(lambda: model.predict_proba(X, domains=-1 - subject), 1, False),
        "peak MB": peak_megabytes(lambda: DomainMixture().fit(X, y, domains=subject)),
        "input MB": X.nbytes / 1e6,
    }


def interfaces(data):
    X, y, last = (
        pd.DataFrame(data.X, pd.Index(data.subject, name="subject")),
        data.y,
        data.subject == 0,
    )
    model, folds = DomainMixture().fit(X, y), StratifiedKFold(5, shuffle=True, random_state=0)
    earlier = [DomainMixture().fit(X[~last], y[~last]) for _ in range(2)]
    jobs = {
        "partial_fit of a subject": lambda: earlier.pop().partial_fit(X[last], y[last]),
        "5 folds of a Pipeline": lambda: cross_val_score(make_pipeline(model), X, y, cv=folds),
        "4,000 exact draws of 20 features": lambda: model.sample(features=np.arange(20)),
    }
    return [{"job": name, "s": seconds(job, repeats=1)} for name, job in jobs.items()]


if __name__ == "__main__":
    report("Fit and predict", [race(name, make_study(*shape)) for name, shape in INPUTS.items()])
    report("24 x 40 x 5,000", interfaces(make_study(*INPUTS["24 x 40 x 5,000"])))
