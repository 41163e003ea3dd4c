import numpy as np
import pytest
from scipy.optimize import minimize

from bayes_fmri import Graph, Parcels
from bayes_fmri.models.spatial import basis, chebyshev
from bayes_fmri.models.spatial.residuals import NoiseBands
from tests.spatial import naive

# Two pieces and a lone voxel.
MASK = np.ones((6, 4, 3), dtype=bool)
MASK[3] = MASK[4, 0, 0] = MASK[5, 1, 0] = MASK[5, 0, 1] = False
BALANCED = np.full((3, 2), 4)
UNBALANCED = np.array([[4, 1], [2, 0], [7, 3]])
ONE_ODD = np.array([[2, 2], [2, 2], [2, 2], [1, 1]])
PARCELS = Parcels.from_labels(np.minimum(np.arange(MASK.sum()) // 7, 5))


@pytest.fixture(params=["eigen", "chebyshev", "parcels"])
def structure(request, monkeypatch):
    if request.param == "chebyshev":
        monkeypatch.setattr("bayes_fmri.models.spatial.solver.make_basis", basis.ChebyshevBasis)
    return PARCELS if request.param == "parcels" else Graph.from_mask(MASK)


@pytest.mark.parametrize("counts", [BALANCED, UNBALANCED, ONE_ODD])
@pytest.mark.parametrize("noise_width", [0.0, 0.7])
def test_means_and_sds_match_dense_algebra(structure, counts, noise_width):
    posterior, cells, terms = naive.problem(MASK, counts, structure, noise_width)
    mean, covariance = naive.moments(posterior, cells, terms)
    # The mean map and the class maps are identified only in sum, so compare sums.
    design = np.hstack([term.design for term in terms])
    contrast = np.eye(len(mean))[1] - np.eye(len(mean))[2]
    sums = np.vstack([design, contrast])
    np.testing.assert_allclose(sums @ posterior.effects, sums @ mean, atol=2e-4)
    variances = np.einsum("se,efgf,sg->sf", sums, covariance, sums)
    np.testing.assert_allclose(posterior.sd(sums), np.sqrt(variances), rtol=5e-3)
    average = np.einsum("se,eg,sg->s", sums, posterior.mean_covariance, sums)
    np.testing.assert_allclose(average, (variances / cells.scale**2).mean(axis=1), rtol=1e-3)


@pytest.mark.parametrize("noise_width", [0.0, 0.7])
def test_strengths_maximise_the_dense_objective(structure, noise_width):
    posterior, cells, terms = naive.problem(MASK, np.full((3, 1), 4), structure, noise_width)
    learnt = posterior.spectra.strengths

    def loss(logs):
        strengths = np.column_stack([logs.reshape(-1, 4), learnt[:, 4:]])
        return -naive.log_posterior(posterior, cells, terms, strengths)

    start = learnt[:, :4].ravel()
    best = minimize(loss, start, method="L-BFGS-B", options={"eps": 1e-4, "maxfun": 60})
    assert loss(start) - best.fun < 0.01
    assert loss(start + 0.3) - loss(start) > 0.05


@pytest.mark.parametrize("route", ["few features", "whole maps", "perturbed"])
def test_draws_have_the_dense_mean_and_covariance(structure, route, monkeypatch):
    posterior, cells, terms = naive.problem(MASK, UNBALANCED, structure, 0.7)
    mean, covariance = naive.moments(posterior, cells, terms)
    sums = np.hstack([term.design for term in terms])[[0, 1, 4]]
    features, rng = np.array([0, 1, 13, 50]), np.random.default_rng(1)
    if route == "whole maps":
        monkeypatch.setattr("bayes_fmri.models.spatial.solver.FEW_FEATURES", 0)
    if route == "perturbed":
        strengths = posterior.spectra.strengths
        draws = np.array(
            [sums @ posterior.draw_at(strengths, rng)[:, features] for _ in range(100)]
        )
    else:
        draws = posterior.draw(sums, 3000, features, rng)
    expected = np.einsum("se,efgh,tg->sfth", sums, covariance, sums)[:, features][..., features]
    errors = (draws - sums @ mean[:, features]).reshape(len(draws), -1)
    white = np.linalg.solve(np.linalg.cholesky(expected.reshape(12, 12)), errors.T)
    assert np.abs(white.mean(axis=1)).max() < 4 / np.sqrt(len(draws))
    gap = (white @ white.T / len(draws) - np.eye(12)) / np.sqrt(1 + np.eye(12))
    assert np.abs(gap).max() < 4.5 / np.sqrt(len(draws))


def test_sparse_route_agrees_with_the_exact_one_on_a_larger_graph(monkeypatch):
    mask = np.ones((12, 10, 9), dtype=bool)
    fast, _, terms = naive.problem(mask, BALANCED, noise_width=0.7)
    assert isinstance(fast.basis, basis.ChebyshevBasis)
    monkeypatch.setattr(basis, "DENSE_LIMIT", 2000)
    exact = naive.problem(mask, BALANCED, noise_width=0.7)[0]
    weights = np.hstack([term.design for term in terms])[:1]
    sd = exact.sd(weights)
    assert np.abs(weights @ (fast.effects - exact.effects) / sd).max() < 0.1
    assert np.abs(fast.sd(weights) / sd - 1).mean() < 0.02


def test_noise_bands_merge_to_those_of_all_rows():
    graph, rng = Graph.from_mask(MASK), np.random.default_rng(0)
    rows = rng.standard_normal((9, len(graph))) + 100

    def measure(part):
        return NoiseBands.measure(graph, part, np.zeros(len(part), int), part.mean(axis=0)[None])

    gap = np.sqrt(4 * 5 / 9) * (rows[:4].mean(axis=0) - rows[4:].mean(axis=0))
    merged, whole = measure(rows[:4]).plus(measure(rows[4:]), gap[None]), measure(rows)
    np.testing.assert_allclose(merged.squares, whole.squares, atol=1e-12)
    assert merged.level == pytest.approx(whole.level)


def test_a_series_that_cannot_converge_is_an_error():
    with pytest.raises(RuntimeError, match="did not converge"):
        chebyshev.expand(lambda points: 1 / (1e-9 + points[:, None]), 12.0, 1e-8)
