"""Family-wise p-values for a contrast of maps, by flipping or permuting whole units."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from scipy import linalg
from scipy.special import betainccinv, digamma, gammaln

from bayes_fmri._runtime import kernels
from bayes_fmri._runtime.arrays import Array, Seed, evenly
from bayes_fmri._runtime.lanes import LANES
from bayes_fmri._runtime.progress import track
from bayes_fmri.data.graph import Graph
from bayes_fmri.data.groupings import permute
from bayes_fmri.data.labels import combine, encode
from bayes_fmri.inference.clusters import Neighbours, corrected_p
from bayes_fmri.inference.refits import Draws, UnitDesign, refit, remove_nuisance, to_tiles

_CHOICES = {"control": ("fwe", "tfce"), "alternative": ("two-sided", "greater", "less")}
_DRAWS_AT_ONCE = {"fwe": 500, "tfce": 25}
_ARTEFACT_CHANCE = 1e-5  # How seldom normal noise gives a value that is taken for an artefact.
_SAMPLED_TILES, _CAUTION = 64, 4.0


@dataclass(frozen=True, eq=False)
class PermutationMaps:
    """The result of `permutation_maps`. Maps are NaN at features that could not be tested.

    Attributes
    ----------
    t : ndarray of shape (n_features,)
        Student's or Welch's t; for several contrasts at once, the square root of F.
    score : ndarray of shape (n_features,)
        What was compared with ``maxima``: t in the direction of the alternative, or its TFCE.
    p_corrected : ndarray of shape (n_features,)
        The share of draws, the data among them, whose largest score reaches the feature's.
    maxima : ndarray of shape (n_permutations,)
    scheme : {"sign flips", "permutations"}

    Examples
    --------
    >>> permutation_maps(np.random.default_rng(0).normal(size=(8, 5)), n_permutations=19).scheme
    'sign flips'
    """

    t: Array
    score: Array
    p_corrected: Array
    maxima: Array
    scheme: str


def permutation_maps(
    maps: Any,
    design: Any = None,
    contrast: Any = None,
    *,
    control: str = "fwe",
    graph: Graph | None = None,
    alternative: str = "two-sided",
    variances: Any = None,
    variance_groups: Any = None,
    blocks: Any = None,
    robust: bool = False,
    alpha: float = 0.05,
    term: str = "the contrast",
    n_permutations: int = 4999,
    random_state: Seed = None,
    n_jobs: int | None = None,
) -> PermutationMaps:
    """Test a contrast at every feature, holding the chance of any false finding in the map.

    Parameters
    ----------
    maps : array of shape (n_units, n_features)
        One map for each independent unit, such as a person. NaN is missing.
    design : array of shape (n_units, n_columns), optional
        The whole design, with its intercept. By default, the mean is tested.
    contrast : array of shape (n_columns,) or (n_contrasts, n_columns)
        Several rows are tested together, in any direction. The rest of the design is nuisance.
    control : {"fwe", "tfce"}
        Each feature alone, or with threshold-free cluster enhancement.
    graph : Graph
        Which features touch, for "tfce". Its weights are ignored.
    alternative : {"two-sided", "greater", "less"}
    variances : array of shape (n_units, n_features) or (n_units,), optional
        The maps' first-level variances. Precise units then weigh more.
    variance_groups : array of shape (n_units,), optional
        Groups of units that may differ in variance.
    blocks : array of shape (n_units,), optional
        Units change places only within a block, such as a site.
    robust : bool
        Replace a value that lies far from all others by its fit under the null hypothesis, so
        that one artefact cannot hide an effect.
    alpha : float
        The error rate that is wanted. Too few units or permutations to reach it are refused.
    term : str
        What to call the contrast in messages.
    n_permutations : int
    random_state : int or Generator, optional
    n_jobs : int, optional
        Threads; by default every core. The result does not depend on it.

    Examples
    --------
    >>> maps = np.random.default_rng(0).normal(size=(20, 500))
    >>> maps[:, :3] += 2
    >>> np.flatnonzero(permutation_maps(maps, random_state=0).p_corrected <= 0.05).tolist()
    [0, 1, 2]
    """
    maps = np.asarray(maps)
    if maps.ndim != 2 or not maps.size:
        raise ValueError(f"maps must have a row per unit and a column per feature: {maps.shape}.")
    n_units, n_features = maps.shape
    _check_settings({"control": control, "alternative": alternative}, alpha, n_permutations)
    if control == "tfce" and (graph is None or len(graph) != n_features):
        raise ValueError(
            f"control='tfce' needs graph= with a node for each of the {n_features} features, such "
            f"as Graph.from_mask(mask), not {graph!r}."
        )
    groups, blocks = (
        _codes(labels, name, n_units)
        for labels, name in ((variance_groups, "variance_groups"), (blocks, "blocks"))
    )
    model = _partition(design, contrast, groups, term)
    is_joint = len(model.columns) > model.n_nuisance + 1
    two_sided = alternative == "two-sided" and not is_joint
    direction = np.float32(-1 if alternative == "less" and not is_joint else 1)
    random = np.random.default_rng(random_state)
    draws = _draw(model, blocks, two_sided, n_permutations, random, alpha, term)
    draws.signs[:] *= direction
    tiles, roots = _residuals(model, maps, variances, robust)

    def fit(part: slice, unsigned: bool, n_tiles: int) -> Array:
        some = Draws(draws.orders[part], draws.signs[part], draws.permuted)
        out = np.full((len(some.signs), n_tiles, LANES), -np.inf, np.float32)
        refit(model, tiles, roots, some, unsigned, out)
        return out.reshape(len(out), -1)

    near = Neighbours.from_adjacency(graph.adjacency) if graph and control == "tfce" else None

    def scores(t: Array) -> Array:
        if near is None:
            return np.abs(t) if two_sided else t
        t = np.where(t > -np.inf, t, 0)[:n_features]
        return near.tfce(t) + near.tfce(-t) if two_sided else near.tfce(t)

    def largest(part: slice) -> Array:
        if near is None:
            return np.asarray(fit(part, two_sided or is_joint, 1).max(axis=1))
        found = fit(part, is_joint, len(tiles))[:, :n_features]
        found[found == -np.inf] = 0
        return np.array([near.largest_tfce(*[t, -t][: 1 + two_sided]) for t in found])

    parts = kernels.blocks(n_permutations, _DRAWS_AT_ONCE[control])
    rounds = kernels.blocks(len(parts), 4 * kernels.thread_count(n_jobs))
    found = (kernels.map_threads(largest, parts[one], n_jobs) for one in track(rounds, "Permuting"))
    maxima = np.concatenate([part for one in found for part in one])[:n_permutations]
    t = fit(slice(-1, None), is_joint, len(tiles))[0, :n_features].astype(np.float64)
    tested = (t > -np.inf) & tiles.any(axis=1).ravel()[:n_features]
    t, score = (np.where(tested, one, np.nan) for one in (t, scores(t)))
    p_corrected = np.where(tested, corrected_p(score, maxima), np.nan)
    scheme = "permutations" if draws.permuted else "sign flips"
    return PermutationMaps(direction * t, score, p_corrected, maxima, scheme)


def _check_settings(choices: dict[str, str], alpha: float, n_permutations: int) -> None:
    for name, value in choices.items():
        if value not in _CHOICES[name]:
            raise ValueError(f"{name}={value!r} is not one of {_CHOICES[name]}.")
    if not 0 < alpha < 1:
        raise ValueError(f"alpha={alpha!r} must be in (0, 1).")
    if not isinstance(n_permutations, Integral) or 1 / max(n_permutations + 1, 1) > alpha:
        raise ValueError(
            f"n_permutations={n_permutations!r} must be a whole number, and at least "
            f"{np.ceil(1 / alpha) - 1:.0f} for a p-value to reach {alpha}."
        )


def _codes(labels: Any, name: str, n_units: int) -> Array:
    if labels is None:
        return np.zeros(n_units, np.intp)
    if np.shape(labels) != (n_units,):
        raise ValueError(f"{name} has shape {np.shape(labels)}, but there are {n_units} maps.")
    return encode(np.asarray(labels), name)[1].astype(np.intp)


def _partition(design: Any, contrast: Any, groups: Array, term: str) -> UnitDesign:
    """Split the design into what the null hypothesis allows and what the contrast adds."""
    n_units = len(groups)
    design = np.ones(n_units) if design is None else np.asarray(design, np.float64)
    design = design[:, None] if design.ndim == 1 else design
    contrast = np.atleast_2d(np.asarray(1 if contrast is None else contrast, np.float64))
    if design.shape != (n_units, contrast.shape[1]) or contrast.ndim != 2:
        raise ValueError(
            f"The design has shape {design.shape}. It needs a row for each of the {n_units} maps, "
            f"and a column for each of the contrast's {contrast.shape[1]} weights."
        )
    if not (np.isfinite(design).all() and np.isfinite(contrast).all() and contrast.any()):
        raise ValueError(f"To test {term}, the design and weights must be finite and not all zero.")
    sizes = np.linalg.norm(design, axis=0) + ~design.any(axis=0)
    design, contrast = design / sizes, contrast / sizes
    contrast /= np.linalg.norm(contrast, axis=1, keepdims=True).clip(1e-300)
    estimators = contrast @ np.linalg.pinv(design, 1e-10)
    if not np.allclose(estimators @ design, contrast, atol=1e-6):
        raise ValueError(f"The design cannot estimate {term}: other columns can stand in for it.")
    tested, whole = linalg.orth(estimators.T, 1e-10), linalg.orth(design, 1e-10)
    tested[:, -1] *= np.sign(tested[:, -1] @ estimators[estimators.any(axis=1).argmax()]) or 1
    nuisance = whole @ linalg.null_space(tested.T @ whole)
    spare = np.bincount(groups, 1 - np.sum(whole**2, axis=1))
    if ((spare < 0.1) & (np.bincount(groups, np.sum(tested**2, axis=1)) > 1e-9)).any():
        where = " in each variance group" if groups.any() else ""
        raise ValueError(f"There are too few units{where} to test {term}: none shows its noise.")
    columns = np.ascontiguousarray(np.hstack([nuisance, tested]).T, np.float32)
    return UnitDesign(columns, nuisance.shape[1], groups)


def _has_intercept(model: UnitDesign) -> bool:
    """Whether adding a constant to every map leaves the null hypothesis true."""
    sums = model.columns[: model.n_nuisance].sum(axis=1, dtype=np.float64)
    return bool(abs(sums @ sums / len(model.groups) - 1) < 1e-6)


def _draw(
    model: UnitDesign,
    blocks: Array,
    two_sided: bool,
    count: int,
    random: Any,
    alpha: float,
    term: str,
) -> Draws:
    """``count`` draws, then the data as they are."""
    tested = model.columns[model.n_nuisance :].round(5) + 0.0
    same = np.arange(len(blocks))
    cells = combine(blocks, np.unique(tested, axis=1, return_inverse=True)[1].ravel())
    # Groups that differ in variance are not exchangeable, even under Welch's t.
    permuted = _has_intercept(model) and cells.max() > blocks.max() and not model.groups.any()
    if permuted:
        log_ways = gammaln(np.bincount(blocks) + 1).sum() - gammaln(np.bincount(cells) + 1).sum()
        up, down = (side[np.lexsort((side, blocks))] for side in (tested[0], -tested[0]))
        mirrored = np.allclose(up, down, atol=1e-4)
    else:
        log_ways, mirrored = tested.any(axis=0).sum() * np.log(2), True
    ways = round(np.exp(min(log_ways, 50))) // (1 + (two_sided and mirrored))
    if 1 / max(ways, 1) > alpha:
        raise ValueError(
            f"There are too few units to test {term} by permutation: the {len(same)} units allow "
            f"{ways} distinct {'orders' if permuted else 'sign flips'}, so no p-value could fall "
            f"below {1 / max(ways, 1):.2g}, and alpha is {alpha}."
        )
    orders = np.tile(same.astype(np.uint32), (count + 1, 1))
    signs = np.ones(orders.shape, np.float32)
    if permuted:
        orders[:-1] = [permute(same, blocks, same, random) for _ in range(count)]
    else:
        signs[:-1] = random.choice([-1, 1], (count, len(same)))
    return Draws(orders, signs, bool(permuted))


def _residuals(model: UnitDesign, maps: Array, variances: Any, robust: bool) -> tuple[Array, Array]:
    """Tiles of the null model's weighted residuals, and of the square roots of the weights."""
    if np.isinf(maps).any():
        raise ValueError("maps holds infinity. Replace it, with NaN if the value is missing.")
    present = ~np.isnan(maps)
    if variances is not None:
        variances = np.asarray(variances)
        if variances.shape not in (maps.shape, maps.shape[:1]) or (variances < 0).any():
            raise ValueError(f"variances must have shape {maps.shape}, and none can be negative.")
        variances = np.broadcast_to(variances.reshape(len(maps), -1), maps.shape)
        # First-level programs write a variance of 0 outside a person's mask.
        present &= np.isfinite(variances) & (variances > 0)
    if _has_intercept(model):  # Single precision is then spent on the differences.
        maps = maps - np.fmin.reduce(maps, where=present, initial=np.inf, dtype=np.float64)
    values, roots = (
        to_tiles(maps if present.all() else np.where(present, maps, 0)),
        to_tiles(present),
    )
    if variances is not None:
        # A moment estimate of the variance between units, made under the null hypothesis so
        # that no sign flip could change it.
        weights = to_tiles(1 / np.where(present, variances, np.inf))
        squares = remove_nuisance(model, values * np.sqrt(weights), np.sqrt(weights))
        counts, total = (one.sum(axis=1, keepdims=True) for one in (roots, weights))
        excess = (squares / (counts - model.n_nuisance).clip(1) - 1).clip(0)
        roots = np.sqrt(weights / (1 + weights / total.clip(1e-37) * excess * counts))
        values *= roots
    trust = _trust(model, values, roots)
    left = _left(model, values, roots, trust)
    if robust and len(some := np.flatnonzero((far := _is_far(model, left)).any(axis=(1, 2)))):
        # A few units' large effect is far from the null hypothesis too, but not from the design.
        far = far[some] & _is_far(model.whole(), _left(model.whole(), values[some], roots[some]))
        left[some] = _left(model, values[some], roots[some], trust * ~far)
    return left, roots


def _trust(model: UnitDesign, values: Array, roots: Array) -> Array:
    """One over the SD of each unit's group in the whole map, relative to the median unit's.

    An unweighted null fit would take from a small, variable group the very error that its flips
    must show. The fewer its degrees of freedom, the more of a difference it is left with.
    """
    if not model.groups.any():
        return np.ones((len(model.groups), 1), np.float32)
    some, whole = evenly(np.arange(len(values)), _SAMPLED_TILES), model.whole()
    members = np.equal.outer(np.unique(model.groups), model.groups)
    squares = np.hstack([*(members @ _left(whole, values[some], roots[some]) ** 2)])
    logs = np.log(squares[:, (squares > 0).all(axis=0)])
    df = np.maximum(members @ whole.spare(), 0.5)
    logs = logs.sum(axis=1) / max(logs.shape[1], 1) - digamma(df / 2) + np.log1p(_CAUTION / df)
    trust = np.exp((np.median(logs[model.groups]) - logs[model.groups]) / 2)
    return np.asarray(trust.clip(1e-2, 1e2)[:, None], np.float32)


def _left(model: UnitDesign, values: Array, roots: Array, trust: Array | None = None) -> Array:
    """Residuals of a fit of the nuisance in which units also count by their ``trust`` squared."""
    if trust is None or (trust == 1).all():
        remove_nuisance(model, left := values.copy(), roots)
        return left
    remove_nuisance(model, left := values * trust, roots * trust)
    return np.asarray(left / np.where(trust > 0, trust, 1))


def _is_far(model: UnitDesign, residuals: Array) -> Array:
    """Where a unit holds too much of its group's squares, which normal noise shares as a beta."""
    spare, members = model.spare(), np.equal.outer(np.unique(model.groups), model.groups)
    df = (members @ spare - 1)[model.groups]
    most = np.where(df > 2, spare * betainccinv(0.5, np.maximum(df, 2) / 2, _ARTEFACT_CHANCE), 2)
    squares = residuals**2  # In a large group, what holds under a tenth of them hides nothing.
    limits = members.T * np.maximum(most, 0.1)[:, None]
    return np.asarray(squares > limits.astype(np.float32) @ (members.astype(np.float32) @ squares))
