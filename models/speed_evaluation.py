"""Time of evaluation, feature transformers and diagnostics, beside what they replace."""

import subprocess
import sys
from functools import partial

import arviz as az
import numpy as np
from scipy import stats
from sklearn import model_selection
from sklearn.feature_selection import SelectKBest
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline

from bayes_fmri import compare_map_mcmc, cross_validate, learning_curve
from bayes_fmri.data import simulate_scans, simulate_study
from bayes_fmri.evaluation import FisherMedianSelector, TrialNormalizer
from bayes_fmri.inference import diagnose
from bayes_fmri.mining import TransientFeatures
from bayes_fmri.models import HierarchicalGNB
from benchmarks.harness import peak_megabytes, report, seconds

STUDIES = {
    "small": {"n_subjects": 6, "voxel_size": 17},
    "usual": {"n_subjects": 20, "n_trials": 6, "voxel_size": 8},
    "ten times": {"n_subjects": 20, "n_trials": 6, "voxel_size": 3.7},
    "many rows": {"n_subjects": 200, "n_trials": 12, "voxel_size": 30},
}
FIRST_RUN = """
import numpy as np
from sklearn.naive_bayes import GaussianNB
from {} import cross_validate
X, y = np.random.default_rng(0).normal(size=(200, 300)), np.arange(200) % 2
print({}(cross_validate(GaussianNB(), X, y)))
"""


def best_seconds(*functions):
    """In turns, for about two seconds. Ours, which comes first, may have to compile."""
    functions[0]()
    times = [[seconds(function, 1, warm=False) for function in functions]]
    for _ in range(min(int(2 / sum(times[0])), 8)):
        times.append([seconds(function, 1, warm=False) for function in functions])
    return np.min(times, axis=0)


def race(job, size, ours, peer_name, peer):
    ours_seconds, peer_seconds = best_seconds(ours, peer)
    return {
        "job": job,
        "size": size,
        "ours (s)": ours_seconds,
        "peak MB": peak_megabytes(ours),
        "peer": peer_name,
        "peer (s)": peer_seconds,
        "ratio": peer_seconds / ours_seconds,
    }


def numpy_separability(X, y):
    groups = [X[y == label] for label in np.unique(y)]
    medians = np.array([np.median(group, axis=0) for group in groups])
    spread = sum(len(group) * stats.median_abs_deviation(group) for group in groups)
    return [len(group) for group in groups] @ abs(medians - np.median(medians, axis=0)) / spread


def decoding(study):
    X, y, size = study.X, study.y, "{:,} x {:,}".format(*study.X.shape)
    values, labels = X.to_numpy(), y.factorize()[0]
    by_run = {"groups": study.domains["run"], "cv": model_selection.LeaveOneGroupOut()}
    scoring = ["accuracy", "balanced_accuracy", "roc_auc", "neg_log_loss"]
    selecting = make_pipeline(SelectKBest(k=50), GaussianNB())
    for name, estimator, given in (
        ("GaussianNB", GaussianNB(), values),
        ("SelectKBest and GaussianNB", selecting, values),
        ("HierarchicalGNB", HierarchicalGNB(), X),  # Its domains travel in the index.
    ):
        ours = partial(cross_validate, estimator, X, y)
        peer = partial(
            model_selection.cross_validate, estimator, given, labels, scoring=scoring, **by_run
        )
        row = race(f"cross_validate, {name}", size, ours, "scikit-learn's", peer)
        yield row | {"to its n_jobs=2": seconds(partial(peer, n_jobs=2), 1) / row["ours (s)"]}
    yield race(
        "FisherMedianSelector.fit",
        size,
        lambda: FisherMedianSelector().fit(values, labels),
        "NumPy and SciPy medians",
        lambda: numpy_separability(values, labels),
    )
    yield race(
        "TrialNormalizer",
        size,
        lambda: TrialNormalizer().fit_transform(values),
        "scipy.stats.zscore",
        lambda: stats.zscore(values, axis=1),
    )


def repeated_fits():
    study = simulate_study(6, voxel_size=8, random_state=0)
    size = "{:,} x {:,}".format(*study.X.shape)
    yield race(
        "learning_curve, incremental",
        size,
        lambda: learning_curve(HierarchicalGNB(), study.X, study.y, cv=2, incremental=True),
        "ours, refitting",
        lambda: learning_curve(HierarchicalGNB(), study.X, study.y, cv=2),
    )
    by_run = {"groups": study.domains["run"], "cv": model_selection.LeaveOneGroupOut()}
    peer = make_pipeline(SelectKBest(k=100), GaussianNB())
    yield race(
        "20 permutations, SelectKBest and GaussianNB",
        size,
        lambda: cross_validate(peer, study.X, study.y, n_permutations=20),
        "permutation_test_score",
        lambda: model_selection.permutation_test_score(
            peer, study.X, study.y, n_permutations=20, **by_run
        ),
    )


def scans_pipeline():
    scans, _ = simulate_scans(40, n_regions=40, diagnosis_effect=0.3, random_state=0)
    pipeline = make_pipeline(TransientFeatures(features="pairs"), GaussianNB())
    y = scans.metadata["diagnosis"]
    yield race(
        "4 permutations, Scans through TransientFeatures",
        "40 scans x 40 regions",
        lambda: cross_validate(pipeline, scans, y, n_permutations=4),
        "permutation_test_score",
        lambda: model_selection.permutation_test_score(pipeline, scans, y, n_permutations=4),
    )


def diagnostics():
    for n_features in (6, 60):
        study = simulate_study(8, voxel_size=8, random_state=0)
        model = HierarchicalGNB().fit(study.X, study.y)
        posterior = model.sample(sampler="exact", features=range(n_features), draws=500, chains=4)
        size = f"{diagnose(posterior)['parameters'].sum():,} x 2,000 draws"
        yield race(
            "compare_map_mcmc",
            size,
            lambda model=model, posterior=posterior: compare_map_mcmc(model, posterior),
            "az.summary",
            lambda posterior=posterior: az.summary(posterior),
        )


def cold():
    def fresh(module, table=""):
        command = [sys.executable, "-c", FIRST_RUN.format(module, table)]
        return seconds(partial(subprocess.run, command, check=True, capture_output=True), 2)

    ours = fresh("bayes_fmri")
    for name, table in ("a dict", ""), ("a DataFrame", "__import__('pandas').DataFrame"):
        peer = fresh("sklearn.model_selection", table)
        yield {"scikit-learn's as": name, "ours (s)": ours, "peer (s)": peer, "ratio": peer / ours}


if __name__ == "__main__":
    for name, settings in STUDIES.items():
        report(f"Decoding, {name}", decoding(simulate_study(random_state=0, **settings)))
    report("Repeated fits", [*repeated_fits(), *scans_pipeline()])
    report("Diagnostics", diagnostics())
    report("A new process: import and cross-validate GaussianNB on 200 x 300", cold())
