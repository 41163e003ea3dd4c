"""Subject maps from one example per cell, where the split between noise and signal is assumed."""

from itertools import product

import numpy as np
import pandas as pd

from bayes_fmri import Graph
from bayes_fmri.models import HierarchicalGNB
from benchmarks.datasets import load_arrays
from benchmarks.harness import report
from benchmarks.spatial import Brain, trials

SEEDS = 5


def errors(graph, X, y, subject, error_of):
    fits = {"GMRF": HierarchicalGNB(spatial=graph), "non-spatial": HierarchicalGNB()}
    return {name: error_of(fit.fit(X, y, subject).theta_.values) for name, fit in fits.items()}


def simulated(subject_sd, noise_fwhm, seed):
    """The error is against the true means."""
    brain, rng = Brain.ball(16), np.random.default_rng(seed)
    theta = 0.4 * brain.fields(rng, (2,), 12) + subject_sd * brain.fields(rng, (10, 2), 12)
    data = trials(theta, brain.fields(rng, (1, 10, 2), noise_fwhm))
    return errors(Graph.from_mask(brain.image), *data, lambda maps: np.mean((maps - theta) ** 2))


def pain(seed):
    """One trial per subject and heat level; the error is against the means of other runs."""
    data = load_arrays("pain_trials")
    X, labels = data["X"], pd.DataFrame({name: data[name] for name in ("subject", "y", "run")})
    chosen = labels.groupby(["subject", "y"]).sample(1, random_state=seed)
    visits = pd.MultiIndex.from_frame(labels[["subject", "run"]])
    others = labels[~visits.isin(visits[chosen.index])]
    means = pd.DataFrame(X[others.index]).groupby([others["subject"].values, others["y"].values])
    cells = pd.MultiIndex.from_product([np.unique(labels["subject"]), np.unique(labels["y"])])
    target = means.mean().reindex(cells).to_numpy()
    return errors(
        Graph.from_adjacency(data["adjacency"]),
        X[chosen.index],
        chosen["y"].to_numpy(),
        chosen["subject"].to_numpy(),
        lambda maps: np.nanmean((maps.reshape(target.shape) - target) ** 2),
    )


if __name__ == "__main__":
    runs = {"pain_trials": [pain(seed) for seed in range(SEEDS)]}
    for fwhm, sd in product((0, 6), (0.25, 0.6, 1.5)):
        name = f"subject SD {sd}, noise FWHM {fwhm} mm"
        runs[name] = [simulated(sd, fwhm, seed) for seed in range(SEEDS)]
    rows = [{"data": name, **pd.DataFrame(found).mean()} for name, found in runs.items()]
    report("Mean squared error of subject maps", rows)
