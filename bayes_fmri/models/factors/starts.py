"""Starting points: principal components above the noise, rotated to be sparse."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import REORDER, kernel, map_threads
from bayes_fmri.models.factors.algebra import leading_directions
from bayes_fmri.models.factors.ascent import State
from bayes_fmri.models.factors.link import TargetLink, blank_link
from bayes_fmri.models.factors.loadings import initial_loadings
from bayes_fmri.models.factors.problem import Block, FactorProblem

# Components below the noise edge that get a chance, since a sparse factor can hide there.
_SPARES = 2
_ROTATION_VOXELS, _ROTATION_ROUNDS = 4000, 10


@dataclass
class _Sketch:
    """A block in an orthonormal basis of rows that spans the given factors and the top components.

    ``basis`` is (n_rows, rank), and ``data`` and ``given`` are the coordinates in it.
    """

    basis: Array
    data: Array
    given: Array
    gram: Array


@dataclass
class _Components:
    """Unit-variance ``scores``, (n_rows, n), their ``loadings``, and how many clear the noise."""

    scores: Array
    loadings: Array
    n_clear: int


def starting_states(
    problem: FactorProblem, max_factors: int, link: TargetLink | None, n_jobs: int | None
) -> list[State]:
    """Return starts in which the target acts on the voxels directly, and through free factors.

    Coordinate ascent does not get from one to the other. With a ``link``, the given factors are
    those of an earlier fit, and only the first applies.
    """

    def sketch(b: int) -> _Sketch:
        block = problem.blocks[b]
        given = problem.given[block.units]
        return _sketch(block, block.centred(given), max_factors)

    sketches = map_threads(sketch, range(len(problem.blocks)), n_jobs)
    states = [_start(problem, sketches, max_factors, link, direct=True)]
    if link is None and max_factors and not np.isnan(problem.known).all():
        states.append(_start(problem, sketches, max_factors, link, direct=False))
    return states


def _sketch(block: Block, given: Array, max_factors: int) -> _Sketch:
    leading = leading_directions(block.data, max_factors + given.shape[1] + 5)
    basis = np.linalg.qr(np.hstack([given, leading]))[0]
    data = basis.astype(block.data.dtype).T @ block.data
    return _Sketch(basis, data, basis.T @ given, (data @ data.T).astype(float))


def _start(
    problem: FactorProblem,
    sketches: list[_Sketch],
    max_factors: int,
    link: TargetLink | None,
    direct: bool,
) -> State:
    effects, parts = [], []
    for block, sketch in zip(problem.blocks, sketches, strict=True):
        given = sketch.given if direct else np.zeros_like(sketch.given)
        ridge = 1e-3 * np.eye(problem.n_given)
        solution = np.linalg.solve(given.T @ given + ridge, given.T)
        effects.append(solution.astype(sketch.data.dtype) @ sketch.data)
        most = min(max_factors, max(block.dof - problem.n_given, 0) * 2 // 3)
        parts.append(_components(block, sketch, given @ solution, most))
    free, n_clear = _combine(problem, parts, max_factors)
    free[:n_clear] = _varimax(free[:n_clear]).astype(free.dtype) @ free[:n_clear]
    edges = np.cumsum([block.data.shape[1] for block in problem.blocks])[:-1]
    loadings = [
        initial_loadings(block, np.vstack([effect, own]))
        for block, effect, own in zip(
            problem.blocks, effects, np.split(free, edges, axis=1), strict=True
        )
    ]
    shape = (problem.n_domains, problem.n_given + len(free))
    n_free = shape[1] - problem.n_targets
    link = blank_link(problem.n_targets, n_free) if link is None else link.padded(n_free)
    return State(loadings, link, np.ones(shape, bool), np.zeros(shape))


def _components(block: Block, sketch: _Sketch, explained: Array, most: int) -> _Components:
    """Find the components of what the projector ``explained`` leaves."""
    rest = np.eye(len(explained)) - explained
    values, vectors = np.linalg.eigh(rest @ sketch.gram @ rest)
    values, vectors = values[::-1], vectors[:, ::-1]
    n_voxels = block.data.shape[1]
    most = min(most, n_voxels - 1, int(np.sum(values > 1e-6 * block.dof)))
    # White noise of n rows and p columns has no eigenvalue far above (sqrt n + sqrt p)^2.
    rows = np.maximum(block.dof - np.trace(explained) - np.arange(most), 1)
    columns = n_voxels - np.arange(most)
    left = block.squares.sum() - np.sum(explained * sketch.gram) - np.cumsum(values) + values
    reach = (1 + np.sqrt(columns / rows)) ** 2
    clear = values[:most] > left[:most] / columns * reach
    if block.dof > n_voxels:
        # Many rows resolve the voxels' unequal noise, so judge a component by its own voxels'.
        squares = np.square(vectors[:, :most].T @ sketch.data)
        noise = block.squares - np.square(explained @ sketch.data).sum(axis=0)
        noise = np.sum(squares * (noise - np.cumsum(squares, axis=0) + squares), axis=1)
        clear &= np.logical_and.accumulate(values[:most] ** 2 > noise * reach)
    n_clear = int(np.max(np.flatnonzero(clear), initial=-1)) + 1
    vectors = vectors[:, : min(n_clear + _SPARES, most)]
    root = np.sqrt(max(block.dof, 1))
    loadings = (vectors.T / root).astype(sketch.data.dtype) @ sketch.data
    return _Components(sketch.basis @ vectors * root, loadings, n_clear)


def _combine(
    problem: FactorProblem, parts: list[_Components], max_factors: int
) -> tuple[Array, int]:
    """Merge the blocks' components into loadings, (n, all voxels), strongest first.

    A factor in m blocks gives their scores' correlation matrix an eigenvalue near m, and m - 1
    near zero. Each correlation is taken over the units that both blocks have.
    """
    if len(parts) == 1:
        return parts[0].loadings, parts[0].n_clear
    edges = np.cumsum([0, *(part.scores.shape[1] for part in parts)])
    scores, present = np.zeros((2, problem.n_units, edges[-1]))
    for b, (block, part) in enumerate(zip(problem.blocks, parts, strict=True)):
        scores[block.units, edges[b] : edges[b + 1]] = part.scores
        present[block.units, edges[b] : edges[b + 1]] = 1
    squares = np.square(scores).T @ present
    correlation = scores.T @ scores / np.sqrt((squares + 1) * (squares.T + 1))
    # A component at the noise level counts only if other blocks have it too.
    weight = np.concatenate(
        [np.where(np.arange(len(part.loadings)) < part.n_clear, 1.0, 0.4) for part in parts]
    )
    values, vectors = np.linalg.eigh(correlation * np.outer(weight, weight))
    mixing = (vectors * np.sqrt(np.abs(values)))[:, values > 0.4]
    overlap = linalg.block_diag(*(part.loadings @ part.loadings.T for part in parts))
    mixing = mixing @ np.linalg.eigh(mixing.T @ overlap @ mixing)[1][:, ::-1][:, :max_factors]
    mixing = mixing.astype(np.result_type(*(part.loadings for part in parts)))
    free = [mixing[edges[b] : edges[b + 1]].T @ part.loadings for b, part in enumerate(parts)]
    return np.hstack(free), mixing.shape[1]


def _varimax(loadings: Array) -> Array:
    """Return the rotation, (n, n), that maximises the variance of the squared loadings."""
    rotation = np.eye(len(loadings))
    if len(loadings) > 1:
        _rotate_pairs(np.ascontiguousarray(strongest_voxels(loadings)), rotation)
    return rotation


@kernel(unroll=True, fastmath=REORDER)
def _rotate_pairs(loadings: Array, rotation: Array) -> None:
    """Turn each pair of rows to its best angle (Kaiser 1958), until a round gains little."""
    gained = 0.0
    for _ in range(_ROTATION_ROUNDS):
        gain = 0.0
        for j in range(len(loadings)):
            for k in range(j):
                first, second, real, imaginary = loadings[j], loadings[k], 0.0, 0.0
                for v in range(len(first)):
                    gap, product = first[v] ** 2 - second[v] ** 2, 2 * first[v] * second[v]
                    real += gap * gap - product * product
                    imaginary += 2 * gap * product
                gain += np.sqrt(real**2 + imaginary**2) - real
                angle = np.arctan2(imaginary, real) / 4
                cos, sin = np.cos(angle), np.sin(angle)
                for matrix in (loadings, rotation):
                    for v in range(matrix.shape[1]):
                        a, b = matrix[j, v], matrix[k, v]
                        matrix[j, v], matrix[k, v] = cos * a + sin * b, cos * b - sin * a
        gained += gain
        if gain <= 0.01 * gained:
            break


def strongest_voxels(loadings: Array) -> Array:
    """Keep the columns that decide a rotation, so that its cost does not grow with the voxels."""
    if loadings.shape[1] <= _ROTATION_VOXELS:
        return loadings.astype(float)
    order = np.argsort(-np.square(loadings).sum(axis=0))
    strong = order[: max(len(order) // 3, _ROTATION_VOXELS)]
    return loadings.take(strong[:: -(-len(strong) // _ROTATION_VOXELS)], axis=1).astype(float)
