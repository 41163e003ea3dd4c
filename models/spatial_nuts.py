"""The spatial fast path against NUTS on the explicit edge-list model, and on the marginal one."""

import numpy as np
import pymc as pm

from bayes_fmri import Graph, compare_map_mcmc
from bayes_fmri.models import HierarchicalNormal
from benchmarks.harness import report
from benchmarks.spatial import Brain, trials

NAMES = ["mu", "theta", "log_smooth_variance", "log_kappa"]

if __name__ == "__main__":
    brain, rng = Brain.ball(8), np.random.default_rng(0)
    theta = 0.6 * brain.fields(rng, (1,), 9) + 0.4 * brain.fields(rng, (6, 1), 9)
    X, _, subject = trials(theta, brain.fields(rng, (3, 6, 1), 0))
    model = HierarchicalNormal(spatial=Graph.from_mask(brain.image)).fit(X, subject)
    runs = {
        f"marginal, {sampler}": model.sample(sampler=sampler, chains=2, random_state=0)
        for sampler in ("nutpie", "numpyro")
    }
    runs["edge list, nutpie"] = pm.sample(
        model=model.to_pymc(X, subject, marginalize=False),
        nuts_sampler="nutpie",
        draws=1000,
        tune=500,
        chains=2,
        random_seed=0,
        progressbar=False,
    )
    for name, posterior in runs.items():
        comparison = compare_map_mcmc(model, posterior, var_names=NAMES)
        title = f"{name}: {brain.n_voxels} voxels, {comparison.divergences} divergences"
        report(f"{title}, {comparison.mcmc_seconds:.0f} s", comparison.table.reset_index())
