"""Time and memory of the factor models: ``python -m models.speed_factors [name]``."""

import contextlib
import io
import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.decomposition import FactorAnalysis
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bayes_fmri import compare_map_mcmc
from bayes_fmri.models import SparseFactorClassifier, SparseFactorRegressor
from benchmarks.harness import peak_megabytes, report, seconds
from models.factors_planted_data import match, plant, stack, support_f1

# Small, usual, ten times the voxels, many tiny subjects, and long scans.
SHAPES = [(3, 20, 50), (20, 60, 1000), (20, 60, 10_000), (500, 8, 200), (2, 20_000, 100)]
once = partial(seconds, repeats=1, warm=False)


def fit_mofa(views):
    """Return mofapy2's loadings and inclusion probabilities, (factor, all voxels)."""
    from mofapy2.run.entry_point import entry_point

    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        mofa = entry_point()
        mofa.set_data_options(use_float32=True)
        mofa.set_data_matrix([[view] for view in views], likelihoods=["gaussian"] * len(views))
        mofa.set_model_options(factors=15)
        mofa.set_train_options(convergence_mode="fast", dropR2=0.001, seed=0)
        mofa.build()
        mofa.run()
    weights = mofa.model.nodes["W"].getExpectations()
    return [np.vstack([view[name] for view in weights]).T for name in ("E", "EB")]


def against_mofa():
    data = plant(0, 400, 5000, n_test=1)
    in_order = [rows[np.argsort(data.stimuli[key])] for key, rows in data.X.items()]
    model, results = SparseFactorRegressor(max_factors=15), {}
    times = {"bayes_fmri": seconds(lambda: model.fit(data.X, data.y, stimuli=data.stimuli))}
    results["bayes_fmri"] = [
        np.hstack([*maps.values()]) for maps in (model.loadings_, model.inclusion_)
    ]
    times["mofapy2"] = once(lambda: results.update(mofapy2=fit_mofa(in_order)))
    truth, rows = np.hstack([*data.loadings.values()]), []
    for name, (loadings, inclusion) in results.items():
        # mofapy2 switches a factor off in a view through its slab's variance, not its inclusion.
        inclusion = inclusion * (np.abs(loadings) > 0.05)
        rows.append(
            {
                "method": name,
                "seconds": times[name],
                "times ours": times[name] / times["bayes_fmri"],
                "factors": len(loadings),
                "support F1": support_f1(truth, loadings, inclusion, 3 / np.sqrt(400)),
                "lowest cosine": f"{match(truth, loadings)[2].min():.4f}",
            }
        )
    report("4 domains of 400 x 5,000, 8 planted factors, 15 to start", rows)


def scaling():
    rows = []
    for n_voxels, tied in [(500, False), (5000, False), (5000, True), (50_000, False)]:
        switches = np.ones((10, 8), bool)
        data = plant(0, 200, n_voxels, switches=switches, n_test=1, dtype=np.float32)
        model = SparseFactorRegressor()
        fit = partial(model.fit, data.X, data.y, stimuli=data.stimuli if tied else None)
        size = sum(own.nbytes for own in data.X.values()) / 1e6
        peak, time = peak_megabytes(fit), once(fit)
        rows.append(
            {
                "voxels": n_voxels,
                "stimulus ids": "yes" if tied else "no",
                "factors": model.n_factors_,
                "fit s": time,
                "s per 10,000 voxels": time / n_voxels * 1e4,
                "predict s": once(partial(model.predict, data.X)),
                "input MB": size,
                "input + peak, in inputs": 1 + peak / size,
            }
        )
    report("10 subjects x 200 trials, float32", rows)


def common_voxels(n_subjects, n_rows, n_voxels):
    keys = [("A", f"s{d}") for d in range(n_subjects)]
    switches = np.ones((n_subjects, 5), bool)
    data = plant(
        0,
        n_rows,
        n_voxels,
        switches=switches,
        keys=keys,
        tied=False,
        common_voxels=True,
        density=0.2,
        n_test=1,
    )
    X, y, domains = stack(data.X, data.y)
    return pd.DataFrame(X, pd.Index(domains["subject"], name="subject")), y


def peer():
    """scikit-learn's nearest, which is told the number of factors and ignores subjects."""
    return make_pipeline(StandardScaler(), FactorAnalysis(5, rotation="varimax"), RidgeCV())


def interfaces():
    ours, against = [], []
    for shape in SHAPES:
        X, y = common_voxels(*shape)
        label = {"subjects x trials x voxels": " x ".join(f"{size:,}" for size in shape)}
        old, classes = X.index != "s0", pd.qcut(y, 10, labels=False)
        pipeline = make_pipeline(
            StandardScaler().set_output(transform="pandas"), SparseFactorRegressor()
        )
        model, theirs = SparseFactorRegressor().fit(X[old], y[old]), peer()
        folds = {"X": X, "y": y, "groups": X.index, "cv": GroupKFold(2)}
        calls = {
            "fit": partial(SparseFactorRegressor().fit, X, y),
            "fit, 10 classes": partial(SparseFactorClassifier().fit, X, classes),
            "predict": partial(model.predict, X),
            "partial_fit": partial(model.partial_fit, X[~old], y[~old]),
            "Pipeline, 2 folds": partial(cross_val_score, pipeline, **folds),
        }
        peers = {
            "fit": partial(theirs.fit, X, y),
            "predict": partial(theirs.predict, X),
            "Pipeline, 2 folds": partial(cross_val_score, peer(), **folds),
        }
        quick = {"predict", *(calls if X.size < 1e6 else ())} - {"partial_fit"}
        timers = {name: partial(seconds, repeats=7) if name in quick else once for name in calls}
        times = {name: timers[name](call) for name, call in calls.items()}
        ours.append(label | times | {"peak MB": peak_megabytes(calls["fit"])})
        ratios = {name: timers[name](call) / times[name] for name, call in peers.items()}
        against.append(label | ratios | {"its peak MB": peak_megabytes(peers["fit"])})
    report("Common voxels, seconds", ours)
    report("scikit-learn's FactorAnalysis and RidgeCV, times as long as ours", against)


class SubjectCentring(TransformerMixin, BaseEstimator):
    """Subtract each subject's training mean."""

    def fit(self, X, y=None):
        self.means_ = X.groupby("subject").mean()
        return self

    def transform(self, X):
        return X - self.means_.reindex(X.index, fill_value=0.0).to_numpy()


def same_job():
    """The peer again, now with an offset per subject and a choice among three factor counts."""
    rows = []
    for shape in (SHAPES[0], *SHAPES[3:]):
        X, y = common_voxels(*shape)
        pipeline = make_pipeline(SubjectCentring(), *peer().named_steps.values())
        counts, folds = (
            {"factoranalysis__n_components": [2, 5, 10]},
            KFold(3, shuffle=True, random_state=0),
        )
        theirs, ours = GridSearchCV(pipeline, counts, cv=folds), SparseFactorRegressor()
        fit = once(partial(theirs.fit, X, y)) / seconds(partial(ours.fit, X, y))
        predict = seconds(partial(theirs.predict, X), 9) / seconds(partial(ours.predict, X), 9)
        rows.append({"shape": str(shape), "fit": fit, "predict": predict})
    report("The peer with offsets and tuning, times as long as ours", rows)


def samplers():
    data = plant(0, 100, 30, switches=np.ones((2, 3), bool), density=0.25)
    model = SparseFactorRegressor().fit(data.X, data.y, stimuli=data.stimuli)
    rows, options = [], {"chains": 2, "draws": 300, "tune": 200}
    for name, rows_too in {
        "marginal": (),
        "explicit": (data.X, data.y, None, data.stimuli),
    }.items():
        with warnings.catch_warnings(action="ignore"):
            posterior = model.sample(*rows_too, **options, log_likelihood=False, random_state=0)
        comparison = compare_map_mcmc(model, posterior)
        in_slab = posterior["posterior"]["inclusion"].mean(["chain", "draw"]) > 0.9
        sd_ratio = comparison.details["loadings"]["sd_ratio"].where(in_slab).median()
        rows.append(
            {
                "model": name,
                "seconds": comparison.mcmc_seconds,
                "times the fit": comparison.mcmc_seconds / comparison.map_seconds,
                "lowest ESS": comparison.table["min_ess"].min(),
                "divergences": comparison.divergences,
                "fast SD over sampled, large loadings": float(sd_ratio),
            }
        )
    report("2 subjects x 100 x 30: 2 chains of 300 draws, compilation included", rows)


if __name__ == "__main__":
    SparseFactorRegressor().fit(*common_voxels(2, 20, 20))  # Loads the compiled kernels.
    for study in (against_mofa, scaling, interfaces, same_job, samplers):
        if study.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            study()
