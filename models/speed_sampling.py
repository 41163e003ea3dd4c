"""Effective draws per CPU second of the worst parameter, against the textbook PyMC model."""

import time
import warnings
from functools import partial

import nutpie
import pymc as pm

from bayes_fmri.inference.summaries import summarize
from bayes_fmri.models import HierarchicalNormal
from benchmarks.harness import report
from models.speed_gnb import make_study

SETTINGS = {"draws": 500, "tune": 300, "chains": 2}
PRIORS = {"mu": pm.Normal.dist(0, 10), "tau": pm.HalfNormal.dist(1), "sigma": pm.HalfNormal.dist(2)}


def textbook_model(X, subject):
    """Non-centred, with a row per trial."""
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 10, shape=X.shape[1])
        tau = pm.HalfNormal("tau", 1, shape=X.shape[1])
        sigma = pm.HalfNormal("sigma", 2, shape=X.shape[1])
        standard = pm.Normal("standard", shape=(subject.max() + 1, X.shape[1]))
        theta = pm.Deterministic("theta", mu + tau * standard)
        pm.Normal("observed", theta[subject], sigma, observed=X)
    return model


def rate(draw):
    started = time.process_time()
    posterior = draw().posterior
    elapsed = time.process_time() - started
    names = ("theta", "mu", "tau", "sigma")
    worst = min(float(summarize(posterior[name])["ess_bulk"].min()) for name in names)
    return {"CPU s": elapsed, "worst ESS": worst, "per second": worst / elapsed}


def samplers(n_features):
    """Both sides' times include what PyMC compiles. Explicit models have the textbook's priors."""
    X, _, subject = make_study(12, 10, n_features)
    model = HierarchicalNormal().fit(X, subject)
    model.sample(draws=10)

    def textbook():
        compiled = nutpie.compile_pymc_model(textbook_model(X, subject))
        return nutpie.sample(compiled, seed=0, progress_bar=False, **SETTINGS)

    ours = partial(model.sample, log_likelihood=False, random_state=0, progress=False, **SETTINGS)
    rates = {
        "textbook, nutpie": rate(textbook),
        "exact": rate(ours),
        "gibbs": rate(partial(ours, X, subject, sampler="gibbs", priors=PRIORS)),
        "explicit, nutpie": rate(partial(ours, X, subject, sampler="nutpie", priors=PRIORS)),
        "marginal, nutpie": rate(partial(ours, sampler="nutpie")),
    }
    for name, own in rates.items():
        ratio = own["per second"] / rates["textbook, nutpie"]["per second"]
        yield {"features": n_features, "sampler": name} | own | {"times the textbook": ratio}


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The chains may not")
    rows = [row for n_features in (3, 30, 300) for row in samplers(n_features)]
    report("12 subjects x 10 trials, 2 chains of 500", rows)
