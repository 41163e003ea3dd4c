"""Checks of the factor model's draws: ``python -m models.factors_sampling [name]``.

The names are ``loo``, ``heavy_tails`` and ``calibration``. ``graph`` draws the manual's figure.
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
from scipy import special, stats

from bayes_fmri.models import HierarchicalGNB, SparseFactorClassifier, SparseFactorRegressor
from benchmarks.harness import report
from models.factors_planted_data import as_table, study

OPTIONS = {"draws": 500, "chains": 2, "random_state": 0, "progress": False}
NAMES = ["sigma", "loadings", "mu", "offset_standardized", "relative_weights"]


def fresh_scores(model, posterior, X, y, is_new):
    """The log predictive density of each fresh row or, if the subjects are new, of all their rows.

    Dense Gaussians throughout, to be independent of the library's log likelihood.
    """
    fit, n_voxels = model.model_, X.shape[2]
    codes, tau = fit.target.codes[y], model._layout().priors.tau
    names = ["loadings", "sigma", "weights", "mu", "offset_standardized"]
    draws, found = [np.concatenate(posterior["posterior"][n].values)[::4] for n in names], []
    for loadings, sigma, weights, mu, offsets in zip(*draws, strict=True):
        weights = weights[0, :, 1:]
        slopes = weights / (weights @ weights.T + fit.groups[0].link.noise)
        rest = np.eye(weights.shape[1]) - weights.T @ slopes
        gaps = X - mu - codes @ (loadings[:1] + slopes @ loadings[1:])
        covariance = loadings[1:].T @ rest @ loadings[1:] + np.diag(sigma**2)
        if is_new:
            between = np.kron(
                np.ones((X.shape[1],) * 2), np.diag(tau**2 * (1 + 1 / offsets.shape[1]))
            )
            covariance = np.kron(np.eye(X.shape[1]), covariance) + between
            gaps = gaps.reshape(len(X), -1)
        else:
            gaps = (gaps - (tau * offsets.T)[:, None]).reshape(-1, n_voxels)
        found.append(stats.multivariate_normal(cov=covariance).logpdf(gaps))
    return special.logsumexp(found, axis=0) - np.log(len(found))


def fresh_people_under_t(model, posterior, X, y, step=2):
    """The log predictive density of each new person under Student t noise, by brute force.

    The two factors are summed on a grid. Each draw gets one offset, from normal theory, and its
    importance weight.
    """
    fit, rng, found = model.model_, np.random.default_rng(0), []
    codes, tau = fit.target.codes[y], model._layout().priors.tau
    grid = np.stack(np.meshgrid(*[np.linspace(-3.6, 3.6, 17)] * 2), -1).reshape(-1, 2)
    names = ["loadings", "sigma", "nu", "weights", "mu", "offset_standardized"]
    draws = [np.concatenate(posterior["posterior"][name].values)[::step] for name in names]
    for loadings, sigma, nu, weights, mu, offsets in zip(*draws, strict=True):
        misses = (codes - grid @ weights[0, 0, 1:]) ** 2 / fit.groups[0].link.noise[0, 0]
        chances = special.log_softmax(-(misses + np.square(grid).sum(axis=1)) / 2, axis=2)
        gaps, between = X - mu - codes @ loadings[:1], tau**2 * (1 + 1 / offsets.shape[1])
        within = (loadings[1:].T @ loadings[1:] + np.diag(2 * sigma**2)) / X.shape[1]
        gain = np.linalg.solve(within + np.diag(between), np.diag(between))
        proposal = stats.multivariate_normal(cov=np.diag(between) - between[:, None] * gain)
        steps = proposal.rvs(len(X), rng).reshape(len(X), -1)
        own = np.clip(gaps, -6, 6).mean(axis=1) @ gain + steps
        errors = ((gaps - own[:, None])[:, :, None] - grid @ loadings[1:]) / sigma
        values = chances - np.log1p(errors**2 / nu) @ (nu + 1) / 2
        values += stats.t.logpdf(0, nu, scale=sigma).sum()
        ratios = stats.norm.logpdf(own, 0, np.sqrt(between)).sum(axis=1) - proposal.logpdf(steps)
        found.append(special.logsumexp(values, axis=2).sum(axis=1) + ratios)
    return special.logsumexp(found, axis=0) - np.log(len(found))


def left_out(posterior):
    """ArviZ's leave-one-out log density of each trial or person, and the largest Pareto k."""
    with warnings.catch_warnings(action="ignore"):
        loo = az.loo(posterior, pointwise=True)
    values = loo.elpd_i if hasattr(loo, "elpd_i") else loo.loo_i
    return values.values, float(loo.pareto_k.max())


def compared(name, ours, k, theirs, is_paired=False):
    error = stats.sem(ours - theirs) if is_paired else np.hypot(*map(stats.sem, (ours, theirs)))
    found = {"LOO": f"{ours.mean():.2f}", "direct": f"{theirs.mean():.2f}"}
    return {"left out": name, **found, "SE of difference": error, "largest k": k}


def people(X, y, score, n_refits, **options):
    """LOO by person for the first 30, against the other people and against refitting."""

    def sampled(rows, by):
        train = as_table(X[rows], y[rows])
        model = SparseFactorClassifier(max_factors=2).fit(*train)
        return model, model.sample(*train, log_likelihood=by, **options, **OPTIONS)

    fit = sampled(range(30), "subject")
    ours, k = left_out(fit[1])
    refitted = [
        score(*sampled(np.delete(range(30), one), False), X[[one]], y[[one]])
        for one in range(n_refits)
    ]
    return [
        compared("a person; fresh people", ours, k, score(*fit, X[30:], y[30:])),
        compared("a person; refitting", ours[:n_refits], k, np.ravel(refitted), True),
    ]


def loo():
    """Normal noise."""
    X, y = study(130, 60)
    train = as_table(X[:30, :12], y[:30, :12])
    model = SparseFactorClassifier().fit(*train)
    draws = model.sample(*train, **OPTIONS)
    fresh = fresh_scores(model, draws, X[:30, 12:], y[:30, 12:], False)
    rows = people(X[:, :12], y[:, :12], partial(fresh_scores, is_new=True), 4)
    report("Mean log density", [compared("a trial; fresh trials", *left_out(draws), fresh), *rows])
    independent = HierarchicalGNB().fit(*train).sample(*train, **OPTIONS)
    print(az.compare({"factors": draws, "naive Bayes": independent}))


def heavy_tails():
    """Student t noise with 3 degrees of freedom."""
    rows = people(*study(90, 12, tails=3), fresh_people_under_t, 3, likelihood="student_t")
    report("Mean log density under Student t noise", rows)


def prior_studies(n_voxels, n_studies):
    """A small fit with one free factor, its input, and truths from its prior with their data.

    The targets and subjects stay those of the fit.
    """
    rng, subject = np.random.default_rng(0), np.repeat(range(3), 15)
    factor, offsets = rng.normal(size=(45, 1)), rng.normal(size=(3, n_voxels))
    X = factor * np.resize([2, 2, 1.5, 0, 0], n_voxels) + offsets[subject]
    data = X + rng.normal(size=X.shape), factor[:, 0] + rng.normal(size=45), subject
    fit = SparseFactorRegressor(max_factors=1).fit(*data)
    model, priors = fit.to_pymc(*data), fit._layout().priors
    codes = model.rvs_to_values[model["code"]].data[:, 0]
    scale = np.sqrt(fit.model_.groups[0].link.noise[0, 0])
    # The targets are given, so the weight comes from its prior given them.
    weights = priors.weight_sd.item() * rng.normal(size=20_000)
    chances = special.softmax(stats.norm.logpdf(codes[:, None], 0, np.hypot(1, weights)).sum(0))
    draw = model.compile_fn([model[name] for name in NAMES[:-1]], inputs=[], random_seed=0)
    studies = []
    for weight in rng.choice(weights, n_studies, p=chances):
        truth = dict(zip(NAMES, [*draw({}), np.full((1, 1, 1), weight)], strict=True))
        scores = (weight * codes + np.hypot(1, weight) * rng.normal(size=45)) / (1 + weight**2)
        mean = truth["mu"] + (priors.tau * truth["offset_standardized"].T)[subject]
        mean = mean + np.c_[scale * codes, scores] @ truth["loadings"]
        studies.append((truth, rng.normal(mean, truth["sigma"])))
    return fit, data, studies


def calibration(n_studies=300, n_ranks=19, step=40):
    """Rank the truth among the posterior's draws, for quantities free of the factor's sign."""
    import nutpie

    fit, data, studies = prior_studies(5, n_studies)
    with fit.to_pymc(*data) as model:  # The sampler is compiled once, so the values must be data.
        model.rvs_to_values[model["observed"]] = pm.Data("values", data[0])
    compiled = nutpie.compile_pymc_model(model)

    def summarise(draw):
        loadings, weight = draw["loadings"], draw["relative_weights"][..., 0, 0, 0]
        return {
            "noise SD": draw["sigma"][..., 0],
            "mean": draw["mu"][..., 1],
            "offset": draw["offset_standardized"][..., 2, 0],
            "target's loading": loadings[..., 0, 3],
            "product of two loadings": loadings[..., 1, 0] * loadings[..., 1, 1],
            "weight times loading": weight * loadings[..., 1, 2],
        }

    ranks = []
    settings = {"draws": step * n_ranks, "tune": 300, "chains": 1, "progress_bar": False}
    for seed, (truth, values) in enumerate(studies):
        drawn = nutpie.sample(compiled.with_data(values=values), seed=seed, **settings)["posterior"]
        drawn = summarise({name: drawn[name].values[0, ::step] for name in NAMES})
        ranks.append({name: np.sum(drawn[name] < true) for name, true in summarise(truth).items()})
    rows = [
        {
            "quantity": name,
            "inside the 90% interval": np.mean((own > 0) & (own < n_ranks)),
            "p of uniform ranks": stats.chisquare(np.bincount(own // 2, minlength=10)).pvalue,
        }
        for name, own in pd.DataFrame(ranks).items()
    ]
    report(f"Simulation-based calibration, {n_studies} studies", rows)


def graph():
    data = as_table(*study(4, 20))
    model = SparseFactorClassifier().fit(*data).to_pymc(*data)
    Path("docs/figures/model_factors.svg").write_bytes(pm.model_to_graphviz(model).pipe("svg"))


if __name__ == "__main__":
    checks = {each.__name__: each for each in (loo, heavy_tails, calibration)}
    for name in sys.argv[1:] or checks:
        (checks | {"graph": graph})[name]()
