import numpy as np
import pytest
from scipy import stats

from bayes_fmri.models import SparseFactorClassifier, SparseFactorRegressor
from bayes_fmri.models.factors import solver
from bayes_fmri.models.factors.link import fit_link
from bayes_fmri.models.factors.loadings import Statistics, initial_loadings, update_loadings
from bayes_fmri.models.factors.problem import FactorProblem, make_block
from bayes_fmri.models.factors.readout import DomainReadouts, OwnEffect, Readout
from bayes_fmri.models.factors.starts import starting_states
from models.factors_planted_data import plant, stack
from tests.factors import naive


def test_the_loadings_objective_is_the_evidence_lower_bound():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(40, 4)) @ (np.eye(4) + 0.2)
    factors -= factors.mean(axis=0)
    truth = rng.normal(size=(4, 25)) * (rng.random((4, 25)) < 0.3) * [[1], [1], [1], [0]]
    rows = (factors @ truth + rng.normal(size=(40, 25))) * rng.uniform(0.5, 3, 25)
    block = make_block(rows, np.zeros(40, int), np.arange(40), np.ones(1))
    statistics = Statistics(factors.T @ block.data, factors.T @ factors, block.squares, block.dof)
    loadings, objectives = initial_loadings(block, np.zeros((4, 25))), []
    for _ in range(6):
        loadings, objective = update_loadings(loadings, statistics, n_targets=1, rounds=2)
        assert objective == pytest.approx(naive.loadings_bound(loadings, block.data, factors, 1))
        objectives.append(objective)
    assert (np.diff(objectives) > 0).all()
    assert loadings.active.tolist() == [True, True, True, False]


def test_the_readout_is_dense_gaussian_conditioning():
    rng = np.random.default_rng(1)
    loadings, noise = rng.normal(size=(5, 12)), rng.uniform(0.5, 2, 12)
    covariance, switches = np.cov(rng.normal(size=(5, 20))), np.array([1, 1, 1, 0, 1], bool)
    codes, own_rows, rows = (rng.normal(size=shape) for shape in [(9, 2), (9, 12), (3, 12)])
    readout = Readout(loadings, noise, covariance, 2).without(np.arange(12) == 11)
    # The second domain has every factor on, and no rows of its own.
    own, domain = OwnEffect.of(codes, own_rows, np.zeros(9, int), 2), np.array([0, 1, 0])
    switches, code_means = np.array([switches, [True] * 5]), rng.normal(size=(2, 2))
    views = DomainReadouts(readout, switches, code_means, own)
    means, covariances = views.factors(views.filters.apply(rows, domain), domain, own_variance=0.3)

    slopes, centred = np.linalg.solve(covariance[:2, :2], covariance[:2]), codes - codes.mean(0)
    on, ridge = loadings * switches[:, :, None], centred.T @ centred + np.eye(2) / 0.3
    on[0, :2] += np.linalg.solve(ridge, centred.T @ (own_rows - centred @ slopes @ on[0]))
    for row, d, found in zip(rows, domain, means, strict=True):
        row = row + code_means[d] @ slopes @ on[d]
        mean, spread = naive.condition(on[d, :, :11], noise[:11], covariance, row[:11])
        np.testing.assert_allclose(found, mean, atol=1e-10)
        np.testing.assert_allclose(covariances[d], spread, atol=1e-10)


@pytest.mark.parametrize("n", [100, 400])
def test_stand_in_rows_take_the_same_steps_as_the_real_ones(n):
    rng, domain = np.random.default_rng(0), np.resize([0, 1, 2, 1, 0, 1], n)
    factors = rng.normal(size=(n, 3))
    codes = factors[:, :2] + rng.normal(size=(n, 2)) + rng.normal(size=(3, 2))[domain]
    rows = factors @ rng.normal(size=(3, 12)) + rng.normal(size=(n, 12))
    block = make_block(np.c_[rows, rows[:, 0]], domain, np.arange(n), np.ones(3))
    problem = FactorProblem([block], codes, [0 * codes])
    assert len(problem.compressed.pattern) < n / 5
    real = short = starting_states(problem, 5, None, 1)[0]
    real.switches[1, 2] = not problem.compressed.keeps_domains_apart
    assert real.switches.all() == (n == 100)
    for _ in range(4):
        real, short = solver.ascend(problem, real), solver.ascend(problem.compressed, short)
    assert short.objective == pytest.approx(real.objective, rel=1e-9)
    np.testing.assert_allclose(short.loadings[0].mean, real.loadings[0].mean, atol=1e-7)
    np.testing.assert_allclose(short.centres, real.centres, atol=1e-7)


def test_the_link_is_a_ridge_regression_with_its_evidence():
    rng, relevance = np.random.default_rng(0), np.array([1.0, 4.0, 9.0])
    codes, factors = np.hsplit(rng.normal(size=(20, 5)) @ (np.eye(5) + 0.3), [2])
    both = np.hstack([codes, factors])
    link, objective = fit_link(both.T @ both, 20, relevance, rounds=0)
    ridge = np.linalg.solve(factors.T @ factors + np.diag(relevance), factors.T @ codes)
    np.testing.assert_allclose(link.weights, ridge.T)
    rows = np.eye(20) + factors / relevance @ factors.T
    evidence = stats.matrix_normal(rowcov=rows, colcov=link.noise).logpdf(codes)
    prior = -(np.linalg.slogdet(link.noise)[1] + np.trace(np.linalg.inv(link.noise))) / 2
    rest = 20 * np.log(2 * np.pi) - np.square(factors).sum() / 2
    assert objective == pytest.approx(evidence + prior + rest)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", ["tied", "untied", "common"])
def test_no_step_lowers_the_objective(form, seed, monkeypatch):
    """Every step is watched, also those of the start that loses and of rejected moves."""
    gains, made, ascend = [], {}, solver.ascend

    def watched(problem, state, *args, **options):
        after = ascend(problem, state, *args, **options)
        if id(state) in made:  # Not a start or a proposal.
            gains.append((after.objective - state.objective) / abs(state.objective))
        made[id(after)] = after
        return after

    monkeypatch.setattr(solver, "ascend", watched)
    data = plant(seed, 40, 50, tied=form == "tied", common_voxels=form == "common", density=0.2)
    rng = np.random.default_rng(seed)
    y = {key: np.where(rng.random(40) < 0.3, np.nan, own) for key, own in data.y.items()}
    kind = SparseFactorClassifier if seed else SparseFactorRegressor
    if seed:
        y = {key: np.clip(own, -1, 1).round() for key, own in y.items()}
    model = kind(effects="study/subject", tol=2e-6)
    if form == "common":
        model.fit(*stack(data.X, y))
    else:
        partly = {
            key: np.where(ids % 4 == d, np.nan, ids)
            for d, (key, ids) in enumerate(data.stimuli.items())
        }
        model.fit(data.X, y, stimuli=partly if form == "tied" else None)
    assert len(gains) > 15
    assert min(gains) > -1e-11
    assert (np.diff(model.objective_) > -1e-7).all()
