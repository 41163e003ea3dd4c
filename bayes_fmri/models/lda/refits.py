"""The model without each fold's examples, fitted in the cheaper of two equivalent ways."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import blocks
from bayes_fmri.data.domains import Domains, Effects
from bayes_fmri.models.hierarchy.batch import Batch, Examples
from bayes_fmri.models.hierarchy.design import Design
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.lda.covariance import cholesky
from bayes_fmri.models.lda.means import Means, MeansSource
from bayes_fmri.models.lda.relevance import F_WEIGHTS, between_classes, extra_weight, feature_scale
from bayes_fmri.models.lda.residuals import centre_rows


class Refit(NamedTuple):
    """All examples, and the means and feature scale of those that a fold keeps."""

    examples: Examples
    means: Means
    scale: Array


def merge_alike(
    source: MeansSource, batch: Batch, examples: Examples
) -> tuple[MeansSource, Batch, Examples]:
    """The same model with domains as one where no effect tells them apart, which is quicker."""
    system, domains = source.system, batch.domains
    effects = Effects(tuple(dict.fromkeys(each.columns for each in system.design.components)))
    levels = domains.effects.levels(domains.labels, effects.columns)
    places = {level: place for place, level in enumerate(dict.fromkeys(levels))}
    is_whole = system.statistics.cell_counts.sum() <= len(batch.values)
    if len(places) == len(levels) or source.spatial or not is_whole:
        return source, batch, examples
    codes = np.array([places[level] for level in levels])[domains.codes]
    batch = replace(batch, domains=Domains(effects, [*places], codes), design=None)
    statistics = CellStatistics.from_batch(batch, n_jobs=source.n_jobs)
    design = Design.build(statistics, system.design.n_covariates, system.design.components)
    source = replace(source, system=replace(system, statistics=statistics, design=design))
    return source, batch, examples._replace(domains=codes)


def refit_features(
    source: MeansSource,
    batch: Batch,
    examples: Examples,
    folds: list[Array],
    plain: Array | None,
    fixed: Array | None = None,
) -> Iterator[list[Refit]]:
    """Refit feature by feature. ``folds`` holds the rows that each one leaves out.

    Each gets a refit for each of ``F_WEIGHTS``, or one with a ``fixed`` scale, which must not
    depend on the classes' means.
    """
    for rows in folds:
        means = source.without(batch, rows)
        n_examples = source.system.statistics.cell_counts.sum() - len(rows)
        scales = (feature_scale(means, n_examples, plain, weight) for weight in F_WEIGHTS)
        yield [Refit(examples, means, scale) for scale in (scales if fixed is None else [fixed])]


def refit_products(
    source: MeansSource,
    batch: Batch,
    examples: Examples,
    folds: list[Array],
    plain: Array,
) -> Iterator[list[Refit]]:
    """Refit from the examples' inner products, for very many features and all the examples.

    Folds differ in scale only at their upweighted features, so one product over all features serves
    them all. Its Cholesky factor is a rotated copy of the data, with one column per example.
    """
    system, n_examples, n_used = source.system, len(batch.values), np.count_nonzero(plain)
    # Means are linear in the examples, so fitting the identity matrix gives each example's weight.
    identity = replace(batch, values=np.eye(n_examples))
    prior = system.prior.select(np.full(n_examples, plain.argmax()))
    statistics = CellStatistics.from_batch(identity, n_jobs=source.n_jobs)
    linear = replace(
        system, statistics=statistics, prior=replace(prior, centre=np.zeros(n_examples))
    )
    maps = [replace(source, system=linear).without(identity, rows) for rows in folds]

    def scaled(features: slice | Array, scale: Array) -> Array:
        part = examples._replace(
            values=examples.values[:, features], covariates=np.empty((n_examples, 0))
        )
        origins = system.prior.centre[None, features].copy(), np.zeros(n_examples, np.intp)
        rows, slopes = np.arange(n_examples), np.empty((0, len(scale)))
        return centre_rows(part, rows, origins, slopes, scale, np.dtype(np.float32), 1)[0]

    weights = np.concatenate([means.population for means in maps]).astype(np.float32)
    products, populations = np.zeros((n_examples, n_examples)), np.empty((len(weights), len(plain)))
    for block in blocks(len(plain), 4096):
        values = scaled(block, plain[block])
        products += values @ values.T
        populations[:, block] = weights @ values

    def rotate(means: Means, products: Array) -> Refit:
        # Centred examples are singular, to within single-precision rounding.
        rotated = cholesky(products, 1e-6 * float(np.linalg.norm(products)))
        means = replace(
            means,
            population=means.population @ rotated,
            cells=means.cells @ rotated,
            slopes=means.slopes @ rotated,
            slope_shift=means.slope_shift @ rotated,
            noise=np.full(n_examples, n_used / n_examples),
        )
        return Refit(examples._replace(values=rotated), means, np.ones(n_examples))

    for means, population in zip(maps, np.split(populations, len(maps)), strict=True):
        extra = np.zeros(len(plain))
        extra[plain > 0] = extra_weight(
            between_classes(population, means.population_variance)[plain > 0]
        )
        upweighted = np.flatnonzero(extra)
        values = scaled(upweighted, plain[upweighted] * np.sqrt(extra[upweighted]))
        added, share = values @ values.T, extra.sum() / n_used
        yield [rotate(means, (products + w * added) / (1 + w * share)) for w in F_WEIGHTS]
