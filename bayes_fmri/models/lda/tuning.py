"""Choosing the shrinkage and the calibration, by refitting everything without some examples.

Each fold's inner products are found once, and a Cholesky factor then scores a candidate.
"""

from bisect import bisect
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.blas import one_blas_thread
from bayes_fmri._runtime.kernels import map_threads, thread_count
from bayes_fmri.models.calibration.calibrator import Calibration, ClassScores
from bayes_fmri.models.calibration.folds import Fold
from bayes_fmri.models.hierarchy.batch import Batch, Examples
from bayes_fmri.models.hierarchy.design import type_codes
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.lda.borrowing import Pool
from bayes_fmri.models.lda.covariance import Covariance, Metric
from bayes_fmri.models.lda.fold_scores import FoldProducts, FoldScores
from bayes_fmri.models.lda.means import MeansSource
from bayes_fmri.models.lda.refits import Refit, merge_alike, refit_features, refit_products
from bayes_fmri.models.lda.relevance import F_WEIGHTS
from bayes_fmri.models.lda.residuals import MOST_RANK, centre_rows
from bayes_fmri.models.lda.rules import noisy_lengths

# Candidates for log(shrinkage odds / (features / examples)), and the SD of their prior about zero.
_LOG_ODDS = np.arange(-3.0, 5.0)
_PRIOR_SD = 1.25
# The prior's centre for a target that other studies have shaped.
_IF_BORROWED = 1.0
# A handful of parameters is settled by this many left-out examples, from three folds or more.
_FOLDS, _ENOUGH = 5, 700
# Where folds are a small cost, there are twice as many.
_SMALL_SIZE, _SMALL_RANK = 1_000_000, 256
# BLAS threads do little for factorisations of these sizes, so folds run side by side.
_THREADED_RANKS, _THREADED_SIZE = range(150, 2000), 2**23


class Tuning(NamedTuple):
    """What the left-out examples decided."""

    shrinkage: float
    calibration: Calibration
    distance: float  # an example's usual squared distance from its mean
    loss: float
    f_weight: float = F_WEIGHTS[0]
    metric: Metric | None = None
    scale: Array | None = None  # that which the metric follows


class _LeftOut(NamedTuple):
    """The scored examples of all folds."""

    rows: Array
    is_new: Array  # (n_examples, n_types)
    log_priors: Array
    classes: Array
    covariates: Array


def tune(
    source: MeansSource,
    batch: Batch,
    examples: Examples,
    plain: Array | None,
    earlier: Covariance | None,
    shrinkage: float | None,
    pool: Pool | None = None,
) -> Tuning:
    """Tune on ``batch``, which lies on the system's grid and is among its examples.

    What a ``pool`` of other studies lends takes the place of the features' own F statistics.
    """
    system, n_rows = source.system, len(batch.values)
    n_features = max(int(np.count_nonzero(system.prior.varying)), 1)
    metric, scale = (earlier.metric, earlier.scale) if earlier and earlier.metric else (None, None)
    n_examples = n_rows + (earlier.n_examples if earlier else 0)
    penalties = _penalties(n_examples, n_features, bool(pool or metric))
    penalties = penalties if shrinkage is None else {shrinkage: 0.0}

    is_whole = system.statistics.cell_counts.sum() <= n_rows and not (earlier or source.spatial)
    shared = plain if is_whole and n_rows <= MOST_RANK and not pool else None
    shape = n_rows, n_features if shared is None else n_rows
    is_small = np.prod(shape) <= _SMALL_SIZE and (shared is not None or min(shape) <= _SMALL_RANK)
    folds, left_out = _plan(system, batch, examples, bool(is_small))
    if left_out is None:
        best = min(penalties, key=penalties.__getitem__)
        guess = Calibration.guess(best / n_features, len(system.statistics.effects.types))
        return Tuning(best, guess, n_features / best, 0.0, metric=metric, scale=scale)
    source, batch, examples = merge_alike(source, batch, examples)

    log_odds, rows = 0.0, [fold.rows for fold in folds]
    if pool:
        means, every = source.fit(), np.arange(n_rows)
        origins = means.population.mean(axis=0)[None], np.zeros_like(every)
        scale, dtype = pool.scale_for(means.noise), pool.axes.dtype
        values, _ = centre_rows(examples, every, origins, means.slopes, scale, dtype, source.n_jobs)
        metric, log_odds = pool.choose(values, examples.classes, folds)
    if shared is None:
        refits = refit_features(source, batch, examples, rows, plain, scale)
    else:
        refits = refit_products(source, batch, examples, rows, shared)
    products = _products(refits, folds, shape, earlier, metric, source.n_jobs)
    n_jobs = source.n_jobs if min(shape) >= _THREADED_RANKS.start else 1
    found = _choose(products, left_out, penalties, bool(metric), n_jobs)
    return found._replace(loss=found.loss - log_odds, metric=metric, scale=scale)


def _penalties(n_examples: int, n_features: int, borrows: bool) -> dict[float, float]:
    """The negative log prior of each candidate shrinkage, ascending."""
    rank = min(n_examples, MOST_RANK) if n_features > MOST_RANK else n_examples
    odds = np.exp(_LOG_ODDS) * n_features / rank
    penalties = ((_LOG_ODDS - borrows * _IF_BORROWED) / _PRIOR_SD) ** 2 / 2
    return dict(zip((odds / (1 + odds)).tolist(), penalties.tolist(), strict=True))


def _plan(
    system: System, batch: Batch, examples: Examples, thorough: bool
) -> tuple[list[Fold], _LeftOut | None]:
    """The folds that keep an example of each class, and what is known of the scored examples."""
    statistics, domains, classes = system.statistics, examples.domains, examples.classes
    levels = np.array([*type_codes(statistics).values()], np.intp)
    levels = levels.reshape(-1, len(statistics.domains))
    # Domains are left out of the batch, not of the statistics, so it needs several of its own.
    folds, parts, several = [], [], bool(np.ptp(domains))
    for fold in batch.planner(system.prior.varying).plan(
        2 * _FOLDS if thorough and not several else _FOLDS,
        has_others=several,
        enough=np.inf if thorough else _ENOUGH,
        swap=thorough,
        levels=list(levels[:, domains]),
    ):
        counts, rows = statistics.cell_counts.copy(), fold.scored
        np.subtract.at(counts, (domains[fold.rows], classes[fold.rows]), 1)
        if (totals := np.maximum(counts, 0).sum(axis=0)).all():
            is_new = np.empty((len(rows), len(levels)), bool)
            for column, level in enumerate(levels):
                is_new[:, column] = ~np.isin(level[domains[rows]], level[(counts > 0).any(axis=1)])
            log_priors = np.tile(np.log(totals / totals.sum()), (len(rows), 1))
            parts.append((rows, is_new, log_priors, classes[rows], examples.covariates[rows]))
            folds.append(fold)
    return folds, _LeftOut(*map(np.concatenate, zip(*parts, strict=True))) if parts else None


def _products(
    refits: Iterator[list[Refit]],
    folds: list[Fold],
    shape: tuple[int, int],
    earlier: Covariance | None,
    metric: Metric | None,
    n_jobs: int | None,
) -> list[tuple[FoldProducts, ...]]:
    """For each candidate weight of the F statistics, every fold's."""

    def of_fold(task: tuple[list[Refit], Fold]) -> list[FoldProducts]:
        own, fold = task
        kept = np.delete(np.arange(shape[0]), fold.rows)
        return FoldProducts.of_each(own, kept, fold.scored, earlier, metric, n_jobs)

    tasks, found = zip(refits, folds, strict=True), []
    is_threaded = min(shape) in _THREADED_RANKS and shape[0] * shape[1] <= _THREADED_SIZE
    with one_blas_thread() if is_threaded else nullcontext():
        # Refits are large, so only those being scored are held.
        while some := list(islice(tasks, thread_count(n_jobs) if is_threaded else 1)):
            found += map_threads(of_fold, some, n_jobs)
            some.clear()
    return list(zip(*found, strict=True))


@one_blas_thread()
def _choose(
    products: list[tuple[FoldProducts, ...]],
    left_out: _LeftOut,
    penalties: dict[float, float],
    borrows: bool,
    n_jobs: int | None,
) -> Tuning:
    rows, is_new, log_priors, classes, covariates = left_out
    candidates, weight = [*penalties], len(np.unique(rows)) / len(rows)

    @cache
    def attempt(index: int, kind: int) -> Tuning:
        shrinkage, folds = candidates[index], products[kind]
        parts = map_threads(lambda fold: fold.score(shrinkage), folds, n_jobs)
        found = FoldScores(*map(np.concatenate, zip(*parts, strict=True)))
        distance = float(found.distance.sum()) / len(rows)
        bias, own_bias = distance / 2 * np.concatenate([fold.variances for fold in folds], axis=1)
        population, sizes = found.population + bias, np.concatenate([fold.sizes for fold in folds])
        own = found.own + own_bias - population
        lengths = noisy_lengths(found.lengths, bias, borrows)
        scores = ClassScores(
            population, own, bias, is_new, sizes.astype(float), covariates, lengths
        )
        calibration, loss = Calibration.learn(scores, classes, log_priors, weight)
        f_weight = 0.0 if borrows else F_WEIGHTS[kind]
        return Tuning(shrinkage, calibration, distance, loss + penalties[shrinkage], f_weight)

    # The loss is smooth in the shrinkage, so walk downhill: from the prior's mode or, if the noise
    # looks white, from a step or two above it.
    mode, guess = int(np.argmin([*penalties.values()])), products[-1][0].ledoit_wolf()
    best, kind = min(max(bisect(candidates, guess) - 1, mode), mode + 2), 0
    for other in range(len(products)):
        if attempt(best, other).loss <= attempt(best, kind).loss:
            start, kind = best, other
            for step in (1, -1):
                while (
                    0 <= best + step < len(candidates)
                    and step * (best - start) >= 0
                    and attempt(best + step, kind).loss < attempt(best, kind).loss
                ):
                    best += step
    return attempt(best, kind)
