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

_LEAST_ROWS = 20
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
    grown = _with_copies(problem, state, np.zeros(1, int))
    if best.domain is not None:
        grown.switches[:, -1] = np.arange(problem.n_domains) == best.domain
    chosen = best.loadings[best.loadings != 0]
    for b, (block, loadings) in enumerate(zip(problem.blocks, grown.loadings, strict=True)):
        prior = loadings.prior
        loadings.mean[-1] = best.loadings / np.sqrt(loadings.precision) if b == best.block else 0
        loadings.variance[-1] = 0
        prior.spike[-1] = spike_share(block.data.shape[1]) / max(block.dof, 1)
        prior.slab[-1], prior.density[-1] = np.mean(chosen**2), len(chosen) / len(best.loadings)
    yield grown


def free_target(problem: FactorProblem, state: State) -> Iterator[State]:
    """Propose to pass the target's own loadings to new free factors."""
    supported = np.any([each.supported[: problem.n_targets] for each in state.loadings], axis=0)
    columns = np.flatnonzero(supported)
    if len(columns):
        grown = _with_copies(problem, state, columns)
        for loadings in grown.loadings:
            loadings.mean[columns], loadings.variance[columns] = 0, 0
            loadings.prior.pooled[columns] = False
        yield grown


def _with_copies(problem: FactorProblem, state: State, columns: Array) -> State:
    """Add a free factor with a copy of the loadings of each of ``columns``."""
    n_factors, extra = state.switches.shape[1], [(0, 0), (0, len(columns))]
    loadings = [each.select(np.append(np.arange(n_factors), columns)) for each in state.loadings]
    for each in loadings:
        each.prior.pooled[n_factors:] = False
    link = state.link.padded(n_factors + len(columns) - problem.n_targets)
    if problem.n_given == problem.n_targets:
        link.relevance[-len(columns) :] = 1
    switches = np.pad(state.switches, extra, constant_values=True)
    return State(loadings, link, switches, np.pad(state.centres, extra))


def _search(problem: FactorProblem, state: State, b: int) -> list[_Candidate]:
    block, loadings, span = problem.blocks[b], state.loadings[b], problem.spans[b]
    if block.dof < max(_LEAST_ROWS, 3 * loadings.active.sum()):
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
    gain[(size < 3) | (size > _MOST_DENSITY * n_voxels)] = -np.inf
    best = np.argmax(gain)
    return float(gain[best]), kept[best] / norm[best] * np.sqrt(variance[best] - 1)
