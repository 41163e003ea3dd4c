"""The fast paths against NUTS on the explicit models. Arguments choose among the models."""

import sys
import time

import numpy as np

from bayes_fmri import Graph, compare_map_mcmc
from bayes_fmri.inference import diagnose
from bayes_fmri.models import DomainMixture, HierarchicalLDA, HierarchicalNormal
from benchmarks.harness import report
from benchmarks.spatial import Brain, trials
from models.mixture_planted_data import plant

SETTINGS = {"draws": 1000, "tune": 300, "chains": 4, "log_likelihood": False, "random_state": 0}


def lda():
    data = plant((10,), 19, smoothness=0.7)
    return HierarchicalLDA(), (data.X, data.y, data.subject), range(5)


def mixture():
    data = plant((4, 4), 40, pattern=0.8, seed=3)
    return DomainMixture(random_state=0), (data.X, data.y, data.subject), range(5)


def spatial():
    brain, rng = Brain.ball(8), np.random.default_rng(0)
    theta = 0.6 * brain.fields(rng, (1,), 9) + 0.4 * brain.fields(rng, (6, 1), 9)
    X, _, subject = trials(theta, brain.fields(rng, (3, 6, 1), 0))
    return HierarchicalNormal(spatial=Graph.from_mask(brain.image)), (X, subject), None


if __name__ == "__main__":
    studies = {study.__name__: study for study in (lda, mixture, spatial)}
    for name in sys.argv[1:] or studies:
        (model, examples, features), started = studies[name](), time.process_time()
        result = model.fit(*examples).sample(
            *examples, features=features, marginalize=False, **SETTINGS
        )
        seconds, comparison = time.process_time() - started, compare_map_mcmc(model, result)
        title = f"{name}, {comparison.sampler}: {seconds:.0f} CPU s"
        report(f"{title}, {comparison.divergences} divergences", comparison.table.reset_index())
        print(diagnose(result).round(3))
