"""Each shortcut of the solver against the long way round."""

import numpy as np
import pytest

from bayes_fmri.models import HierarchicalGNB
from bayes_fmri.models.hierarchy.batch import Examples
from bayes_fmri.models.hierarchy.elimination import assemble
from bayes_fmri.models.hierarchy.marginal import MarginalFit
from bayes_fmri.models.hierarchy.modes import climb
from bayes_fmri.models.hierarchy.population import Estimand
from bayes_fmri.models.hierarchy.protocols import Predictive
from bayes_fmri.models.hierarchy.scoring import distances
from bayes_fmri.models.hierarchy.system import System
from tests.hierarchy import naive

EFFECTS = {"nested": "study/subject", "crossed": "study + subject"}


@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize("design", EFFECTS)
def test_one_factorisation_for_all_features_gives_the_dense_conditional(design, missing):
    X, y, table = naive.make_rows(0, design, n_classes=3, missing=missing)
    model = HierarchicalGNB(effects=EFFECTS[design], prior="flat")
    fit = model.fit(X, y, table[["study", "subject"]]).means_fit_
    taus = dict(zip(fit.effect_names, (0.3, 0.5, 0.9, 0.4), strict=True))
    shared = MarginalFit.at_ratios(fit.system, 2 * np.log([*taus.values()])).predictive([])
    domains = [
        fit.statistics.domains.index(row)
        for row in table[["study", "subject"]].itertuples(index=False)
    ]
    same, rows = naive.indicators(table, y, taus), np.arange(len(y))
    for feature, x in enumerate(X.T):
        _, mean, variance = naive.conditional(x, np.eye(3)[y], same, taus, np.ones(len(y)), rows)
        np.testing.assert_allclose(shared.mean[domains, y, feature], mean, rtol=1e-9)
        np.testing.assert_allclose(shared.spread[domains, y, feature], 1 + variance, rtol=1e-9)


def test_the_order_for_many_classes_has_less_fill_and_the_same_solution(monkeypatch):
    X, y, table = naive.make_rows(0, n_classes=6, missing=True)
    fit = HierarchicalGNB(effects="study/subject", covariates="age").fit(X, y, table).means_fit_
    assert len(fit.system.reordered().pattern.rows) < len(fit.system.pattern.rows)
    assert fit.system.reordered().pattern.first_mean < fit.system.pattern.first_mean
    monkeypatch.setattr(System, "reordered", lambda system: system)
    by_type = MarginalFit.at_mode(fit.system.learn())
    monkeypatch.undo()
    by_size = MarginalFit.at_mode(fit.system.learn())
    for ours, theirs in zip(by_size.solution, by_type.solution, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-8)


def test_distances_by_blocks_and_in_fours_are_plain_sums():
    rng = np.random.default_rng(0)
    domains = rng.permutation(np.repeat([0, 1, 3], [1, 4, 7]))
    X, population = rng.normal(size=(12, 4501)), rng.normal(size=(9, 4501))
    X[[2, 5, 5], [7, 600, 4500]] = np.nan
    mean, spread = rng.normal(size=(4, 9, 4501)), rng.uniform(1, 50, (4, 9, 4501))
    noise, slopes = rng.uniform(0.5, 2, 4501), rng.normal(size=(1, 4501))
    z, units = rng.normal(size=(12, 1)), rng.uniform(1, 2, 12)
    examples = Examples(X, domains, 0 * domains, z, units, 1.0 + domains)
    found = distances(examples, Predictive(mean, spread, noise, slopes), population, 1)

    values = (X / units[:, None] - z @ slopes)[:, None]
    mean, spread = mean[domains], spread[domains] + domains[:, None, None] + 0 * values
    centre = population + (mean - population).mean(axis=1, keepdims=True)
    common = (1 / spread).mean(axis=1, keepdims=True) / noise
    own = (values - mean) ** 2 / spread / noise
    expected = own, (values - centre) ** 2 * common, np.log(spread), spread > 0
    np.testing.assert_allclose(found, np.nansum(expected, axis=3), rtol=1e-10)


def test_a_wholly_new_domain_equals_a_row_of_empty_cells():
    X, y, table = naive.make_rows(1, missing=True)
    fit = HierarchicalGNB(effects="study/subject", covariates="age").fit(X, y, table).means_fit_
    new = [(7, 70)]
    solved = MarginalFit.at_ratios(fit.system.with_empty(new), fit.solution.log_ratios)
    for ours, theirs in zip(fit.predictive(new), solved.predictive([]), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9)


def test_a_large_fit_stops_near_the_mode():
    fit = HierarchicalGNB().fit(*naive.simulate(0, 50, 8, 6000)).means_fit_
    system, prior = fit.system, fit.system.prior
    normal = assemble(system.pattern, system.equations, 0, 500)
    search = prior.search(1)._replace(tolerance=1e-12)
    mode, covariance, _ = climb(system.pattern, normal, search, prior.fixed_precision[:500], 1e-8)
    gaps = np.abs(fit.solution.log_ratios[:, :500] - mode).T / np.sqrt(covariance.diagonal(0, 1, 2))
    assert np.median(gaps) < 0.05
    assert gaps.max() < 0.5


def test_one_line_of_nodes_is_enough_for_a_contrast():
    model = HierarchicalGNB().fit(*naive.simulate(0, n_features=300))
    fit, weights = model.means_fit_, np.array([[-1.0, 1.0]])
    system = Estimand(fit.statistics, fit.basis, weights).system("empirical", None)
    posterior = MarginalFit.at_centre(system).posterior(np.arange(4), model._axes(slice(4)), 1)
    drawn = weights[0] @ posterior.exact_draws(200_000, np.random.default_rng(0))["mu"]
    effect = model.contrast("1 - 0").isel(feature=slice(4))
    np.testing.assert_allclose(effect["sd"], drawn.std(axis=0), rtol=0.01)
    np.testing.assert_allclose(effect["probability"], (drawn > 0).mean(axis=0), atol=0.005)
