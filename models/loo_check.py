"""Does ``az.loo`` foretell the score on fresh trials of the same people, and on new people?"""

import warnings

import arviz as az
import numpy as np
from scipy import special, stats

from bayes_fmri import Graph
from bayes_fmri.models import DomainMixture, HierarchicalGNB, HierarchicalLDA
from benchmarks.harness import report
from benchmarks.spatial import Brain
from models.mixture_planted_data import plant

GRAPH = Graph.from_mask(Brain.ball(3).image)
MODELS = {
    "HierarchicalGNB": HierarchicalGNB(),
    "HierarchicalLDA": HierarchicalLDA(),
    "DomainMixture": DomainMixture(),
    "spatial=": HierarchicalGNB(spatial=GRAPH),
}
NOISE = {"independent": {}, "smooth": {"smoothness": 0.7}}
N_PEOPLE = 10


def noise_correlation(model):
    features = np.arange(model.n_features_in_)
    if isinstance(model, HierarchicalLDA):
        return model.decoder_.covariance.correlation(features)
    if model.spatial is None:
        return np.eye(len(features))
    fields = model.spatial_.fields
    root = fields.noise_root(features) * (fields.scale / model.sigma_.values)[:, None]
    return root @ root.T


def fresh_score(model, posterior, X, y, subject):
    """The mean log predictive density of new trials, under the noise model as it was fitted."""
    theta, sigma = (np.concatenate(posterior[name].values) for name in ("theta", "sigma"))
    units = model.domain_units_[subject, None]
    sd = sigma[:, None] * units * np.sqrt(model.domain_noise_[subject, None])
    standard = (X - units * theta[:, subject, y]) / sd
    densities = stats.multivariate_normal.logpdf(standard, cov=noise_correlation(model))
    densities -= np.log(sd).sum(axis=2)
    return (special.logsumexp(densities, axis=0) - np.log(len(theta))).mean()


def new_person_score(model, posterior, X, y):
    """The log predictive density of a new person's trials, from their dense covariance.

    ``X`` may hold several people with the same ``y``, along a first axis.
    """
    draws = {name: np.concatenate(values.values)[::5] for name, values in posterior.items()}
    correlation, size = noise_correlation(model), X.shape[-1]
    between, each = (np.eye(len(y)), np.ones((len(y), len(y))), y == y[:, None]), []
    for at, (mu, sigma, tau) in enumerate(
        zip(*map(draws.get, ("mu", "sigma", "tau")), strict=True)
    ):
        within = [correlation * np.outer(sd, sd) for sd in (sigma, *tau[:2])]
        if model.spatial is not None:
            within[1:] = field_covariances(model.spatial_.fields)[-2:]
        means, weights = mu[None], np.ones(1)
        if "weights" in draws:
            means = mu + tau[2] * draws["cluster_standardized"][at][:, None]
            means += tau[3] * draws["cluster_condition_standardized"][at]
            weights = draws["weights"][at]
        normal = stats.Covariance.from_cholesky(
            np.linalg.cholesky(sum(map(np.kron, between, within)))
        )
        gaps = (X[..., None, :, :] - means[:, y]).reshape(-1, len(y) * size)
        densities = stats.multivariate_normal.logpdf(gaps, cov=normal).reshape(-1, len(weights))
        each.append(special.logsumexp(densities, axis=1, b=weights))
    return special.logsumexp(each, axis=0, b=1 / len(each)).mean()


def field_covariances(fields):
    features = np.arange(len(fields.scale))
    roots = (
        fields.scale[:, None] * fields.root(features, lambda at, t=t: fields.spectra(at)[0][:, t])
        for t in range(len(fields.spectra.strengths))
    )
    return [root @ root.T for root in roots]


def loo_less_fresh(model, settings, seed):
    """By trial and by person: LOO less the fresh score, and LOO's standard error."""
    spread = np.exp(np.random.default_rng(0).normal(0, 0.3, len(GRAPH)))
    data = plant((100, 100), len(GRAPH), **settings, seed=seed)
    first = np.r_[: N_PEOPLE // 2, 100 : 100 + N_PEOPLE // 2]
    is_seen = np.isin(data.subject, first)
    examples = data.X[is_seen] * spread, data.y[is_seen], data.subject[is_seen]
    model.fit(*examples)
    for by in (True, "subject"):
        result = model.sample(*examples, log_likelihood=by, draws=200, random_state=0)
        if by is True:
            X, y, subject = data.draw(40)
            at = np.isin(subject, first)
            fresh = X[at] * spread, y[at], np.searchsorted(first, subject[at])
            score = is_seen.sum() * fresh_score(model, result.posterior, *fresh)
        else:
            X = (data.X[~is_seen] * spread).reshape(200 - N_PEOPLE, -1, len(GRAPH))
            score = N_PEOPLE * new_person_score(model, result.posterior, X, data.y[: X.shape[1]])
        loo = az.loo(result)
        yield loo.elpd - score, loo.se


def rows(n_trials, n_seeds):
    for noise, settings in NOISE.items():
        for name, model in MODELS.items():
            own = settings | {"n_trials": n_trials}
            found = np.array([[*loo_less_fresh(model, own, seed)] for seed in range(n_seeds)])
            row = {"noise": noise, "model": name}
            for by, (gaps, errors) in zip(
                ("trial", "person"), found.transpose(1, 2, 0), strict=True
            ):
                row[f"by {by}"] = f"{gaps.mean():+.0f} ± {stats.sem(gaps):.0f}"
                row[f"LOO's SE by {by}"] = errors.mean()
            yield row


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Estimated shape")
    report("LOO less the fresh score: 120 trials of 10 people at 19 features", list(rows(6, 12)))
    report("The same with 40 trials", list(rows(2, 8)))
