"""Finding a factor too sparse, or in too few domains, for the principal components to show."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import map_threads
from bayes_fmri.models.factors.algebra import leading_directions, split_by
from bayes_fmri.models.factors.ascent import State, row_scores
from bayes_fmri.models.factors.loadings import spike_share
from bayes_fmri.models.factors.problem import FactorProblem

_LEAST_ROWS, _LEAST_VOXELS = 20, 3
_STARTS, _DOMAINS = 4, 3
# Denser factors are the principal components' to find.
_MOST_DENSITY = 0.3


@dataclass
class _Candidate:
    """Loadings, in noise SDs, for one ``domain`` of a ``block`` or, if that is None, for all."""

    gain: float
    loadings: Array
    block: int
    domain: int | None


def add_factor(
    problem: FactorProblem, state: State, least: float, n_jobs: int | None
) -> Iterator[State]:
    """Propose the best sparse component of the residuals, if it promises thrice ``least``."""
    searched = map_threads(lambda b: _search(problem, state, b), range(len(problem.blocks)), n_jobs)
    best = max((each for found in searched for each in found), key=lambda c: c.gain, default=None)
    if best is None or best.gain < 3 * least:
        return
    n_factors, chosen = state.switches.shape[1], best.loadings[best.loadings != 0]
    factors = np.append(np.arange(n_factors), 0)  # The new one starts as a copy of the first.
    grown = [each.rescaled(np.ones(len(factors)), factors) for each in state.loadings]
    for b, (block, loadings) in enumerate(zip(problem.blocks, grown, strict=True)):
        prior = loadings.prior
        loadings.mean[-1] = best.loadings / np.sqrt(loadings.precision) if b == best.block else 0
        loadings.variance[-1], prior.pooled[-1] = 0, False
        prior.spike[-1] = spike_share(block.data.shape[1]) / max(block.dof, 1)
        prior.slab[-1], prior.density[-1] = np.mean(chosen**2), len(chosen) / len(best.loadings)
    link = state.link.padded(n_factors + 1 - problem.n_targets)
    if problem.n_given == problem.n_targets:
        link.relevance[-1] = 1
    on = (np.arange(problem.n_domains) == best.domain) | (best.domain is None)
    switches, centres = np.c_[state.switches, on], np.c_[state.centres, np.zeros(len(on))]
    yield State(grown, link, switches, centres)


def _search(problem: FactorProblem, state: State, b: int) -> list[_Candidate]:
    block, loadings, span = problem.blocks[b], state.loadings[b], problem.spans[b]
    is_narrow = _MOST_DENSITY * block.data.shape[1] < _LEAST_VOXELS
    if is_narrow or block.dof < max(_LEAST_ROWS, 3 * loadings.active.sum()):
        return []
    values = row_scores(problem, b, state.scores) * state.switches[span][block.domain]
    residual = block.centred(values).astype(block.data.dtype) @ loadings.mean
    np.subtract(block.data, residual, out=residual)
    residual *= np.sqrt(loadings.precision).astype(residual.dtype)
    # With many more rows than voxels, sparsity shows nothing that the components do not.
    is_long = block.dof > 2 * residual.shape[1]
    found = [] if is_long else [_Candidate(*_sparse_component(residual), b, None)]
    if len(block.means) > 1 and block.counts.max() > _LEAST_ROWS:
        # A domain's own factor leaves some voxels with more than their noise.
        rows = [at for at in split_by(block.domain) if len(at) > _LEAST_ROWS]
        variances = np.array([np.square(residual[at]).mean(axis=0) for at in rows])
        excess = np.square(np.maximum(variances - 1, 0)).sum(axis=1) * [*map(len, rows)]
        for at in (rows[d] for d in np.argsort(-excess)[:_DOMAINS]):
            found.append(_Candidate(*_sparse_component(residual[at]), b, int(block.domain[at[0]])))
    return found


def _sparse_component(residual: Array) -> tuple[float, Array]:
    """Run thresholded power iterations; return the best one's rough evidence and its loadings."""
    n_rows, n_voxels = residual.shape
    scores = leading_directions(residual, _STARTS).T.astype(residual.dtype)
    for threshold in np.sqrt(np.log(n_voxels + 1) * np.array([0.5, 0.8, 1.1, 1.4, 1.6])).tolist():
        standard = scores @ residual
        kept = np.where(np.abs(standard) > threshold, standard, 0)
        scores = kept @ residual.T
        length = np.linalg.norm(scores, axis=1)
        scores /= length[:, None] + 1e-9
    size, norm = np.count_nonzero(kept, axis=1), np.linalg.norm(kept, axis=1) + 1e-9
    variance = np.maximum((length / norm) ** 2 / n_rows, 1)
    gain = n_rows / 2 * (variance - 1 - np.log(variance))
    gain -= size * (1 + np.log(n_voxels / np.maximum(size, 1)))
    gain[(size < _LEAST_VOXELS) | (size > _MOST_DENSITY * n_voxels)] = -np.inf
    best = np.argmax(gain)
    return float(gain[best]), kept[best] / norm[best] * np.sqrt(variance[best] - 1)
