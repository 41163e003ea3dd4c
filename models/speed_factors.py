"""Time and memory of the factor models: ``python -m models.speed_factors [name]``."""

import contextlib
import io
import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bayes_fmri.models import SparseFactorClassifier, SparseFactorRegressor
from benchmarks.harness import peak_megabytes, report, seconds
from models.factors_planted_data import match, plant, stack, support_f1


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
    times["mofapy2"] = seconds(lambda: results.update(mofapy2=fit_mofa(in_order)), 1, warm=False)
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
    for n_voxels, tied in [(5000, False), (15_000, False), (50_000, False), (50_000, True)]:
        switches = np.ones((10, 8), bool)
        data = plant(0, 200, n_voxels, switches=switches, n_test=1, dtype=np.float32)
        model = SparseFactorRegressor()
        fit = partial(model.fit, data.X, data.y, stimuli=data.stimuli if tied else None)
        size = sum(own.nbytes for own in data.X.values()) / 1e6
        peak, time = peak_megabytes(fit), seconds(fit, 1, warm=False)
        rows.append(
            {
                "voxels": n_voxels,
                "stimulus ids": "yes" if tied else "no",
                "factors": model.n_factors_,
                "fit s": time,
                "s per 10,000 voxels": time / n_voxels * 1e4,
                "predict s": seconds(partial(model.predict, data.X), 1, warm=False),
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


def interfaces():
    rows = []
    for shape in [(3, 20, 50), (20, 60, 1000), (20, 60, 10_000), (500, 8, 200), (2, 20_000, 100)]:
        X, y = common_voxels(*shape)
        old = X.index != "s0"
        model = SparseFactorRegressor().fit(X[old], y[old])
        pipeline = make_pipeline(StandardScaler(), SparseFactorRegressor()).set_output(
            transform="pandas"
        )
        calls = {
            "fit": partial(SparseFactorRegressor().fit, X, y),
            "fit, 10 classes": partial(
                SparseFactorClassifier().fit, X, pd.qcut(y, 10, labels=False)
            ),
            "predict": partial(model.predict, X),
            "partial_fit": partial(model.partial_fit, X[~old], y[~old]),
            "Pipeline, 2 folds": partial(
                cross_val_score, pipeline, X, y, groups=X.index, cv=GroupKFold(2)
            ),
        }
        times = {name: seconds(call, 1, warm=False) for name, call in calls.items()}
        label = " x ".join(f"{size:,}" for size in shape)
        rows.append(
            {"subjects x trials x voxels": label, **times, "peak MB": peak_megabytes(calls["fit"])}
        )
    report("Common voxels, seconds", rows)


def samplers():
    data = plant(0, 100, 30, switches=np.ones((2, 3), bool), density=0.25)
    model = SparseFactorRegressor().fit(data.X, data.y, stimuli=data.stimuli)
    rows = [{"method": "fast path", "seconds": model.fit_seconds_}]
    for sampler in ("nutpie", "numpyro"):
        call = partial(model.sample, sampler=sampler, chains=2, random_state=0)
        with warnings.catch_warnings(action="ignore"):
            rows.append({"method": sampler, "seconds": seconds(call, 1, warm=False)})
    report("2 subjects x 100 x 30: 2 chains of 1,000 draws, compilation included", rows)


if __name__ == "__main__":
    SparseFactorRegressor().fit(*common_voxels(2, 20, 20))  # Loads the compiled kernels.
    for study in (against_mofa, scaling, interfaces, samplers):
        if study.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            study()
