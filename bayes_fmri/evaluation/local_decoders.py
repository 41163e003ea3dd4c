"""The hierarchical decoders' predictions in every neighbourhood, from one fit to all features.

Means, variances and whatever the features share are learnt once. Naive Bayes then only has to sum
its terms over each neighbourhood, and the LDA to solve each neighbourhood's own covariance. A
prediction is a position among the fit's conditions, or -1 for an example with no data there.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.blas import one_blas_thread
from bayes_fmri._runtime.kernels import REORDER, blocks, kernel, map_threads
from bayes_fmri._runtime.lanes import LANES, load, splat, store, where_above
from bayes_fmri._runtime.lines import vector_tables
from bayes_fmri.data.domains import Label
from bayes_fmri.evaluation.neighbourhoods import Neighbourhoods
from bayes_fmri.models.calibration.calibrator import Calibration
from bayes_fmri.models.estimators.gnb import HierarchicalGNB
from bayes_fmri.models.estimators.lda import HierarchicalLDA
from bayes_fmri.models.hierarchy.batch import Batch, Examples
from bayes_fmri.models.hierarchy.scoring import TRIAL_DF
from bayes_fmri.models.lda.relevance import feature_scale
from bayes_fmri.models.lda.residuals import noise_rows

_SOLVED_AT_ONCE = 512
#: The starts, features and signs of a matrix of ``Neighbourhoods.changes``, and its fresh rows.
_Steps: TypeAlias = tuple[Array, Array, Array, Array]


class _Local:
    """An estimator that reads and places the examples that it is asked about, then holds them."""

    statistics_: Any
    _has_parts = False

    def _log_likelihood(self, examples: Examples, new: list[Label], posterior: Any) -> Array:
        self.examples_, self.new_ = examples, new
        return np.zeros((len(examples.values), len(self.statistics_.conditions)))


def as_local(estimator: Any) -> Any:
    """The estimator's local twin, or None if its settings tie a prediction to other features."""
    twin = {HierarchicalGNB: LocalGNB, HierarchicalLDA: LocalLDA}.get(type(estimator))
    settings = estimator.get_params(deep=False)
    if twin is None or settings["covariates"] is not None:
        return None
    # Scores are balanced, and a class prior would need each neighbourhood's own calibration.
    is_balanced = settings["priors"] is None or str(settings["priors"]) == "uniform"
    return twin(**settings | {"priors": "uniform"}) if is_balanced else None


class _Tile(NamedTuple):
    """LANES examples, from a few domains, over a span of features. All are in noise SDs."""

    values: Array  # (n_features, LANES) zero where missing
    present: Array  # (n_features, LANES)
    in_domain: Array  # (n_domains, LANES)
    cells: Array  # (n_conditions, 3, n_domains, n_features) mean, precision and log spread
    population: Array  # (n_conditions, n_features)
    centred: Array  # (n_features, LANES) the values less their domain's offset
    common: Array  # (n_features, LANES) the classes' mean precision; zero where missing
    own_weight: Array  # (LANES,)
    barred: Array  # (n_conditions, LANES) 1 for a class that the example cannot be given


class LocalGNB(_Local, HierarchicalGNB):
    """``HierarchicalGNB``, as it would predict with every other feature missing."""

    def _learn_decoder(self, *arguments: Any) -> Any:
        """With one domain and equal classes the nearest mean wins, whatever the calibration."""
        counts = self.statistics_.counts
        if len(counts) == 1 and (counts == counts[:, :1]).all():
            return None
        return super()._learn_decoder(*arguments)

    def predict_locally(self, where: Neighbourhoods, barred: Array, out: Array) -> None:
        """Fill (n_examples, n_neighbourhoods) ``out`` for the examples last asked about."""
        examples, fit = self.examples_, self.means_fit_
        predictive = fit.predictive(self.new_, self.n_jobs)
        counts = np.pad(self.statistics_.cell_counts, ((0, len(self.new_)), (0, 0)))
        counts = counts[examples.domains]
        if self.method == "individual":
            barred = barred | (counts == 0)
        weights, freedom, population = np.ones(len(counts)), 1e7, predictive.mean[0]
        if self.tempering_ is not None:
            weights[counts.any(axis=1)] = self.tempering_.own_weight
            freedom, population = TRIAL_DF, fit.population  # type: ignore[attr-defined]
        with np.errstate(divide="ignore"):
            scale = np.where(predictive.noise > 0, predictive.noise**-0.5, 0.0)
        origin = np.nan_to_num(population).mean(axis=0)
        population = ((np.nan_to_num(population) - origin) * scale).astype(np.float32)

        def tile(rows: Array, span: slice) -> _Tile:
            domains, first, places = np.unique(examples.domains[rows], True, True)
            cells = np.empty((len(population), 3, len(domains), span.stop - span.start), np.float32)
            means, precisions, logs = cells.transpose(1, 2, 0, 3)
            spread = predictive.spread[domains, :, span].astype(np.float32)
            spread += (examples.noise[rows[first], None, None] - 1).astype(np.float32)
            unused = ~(np.isfinite(spread) & (scale[span] > 0))
            np.multiply(predictive.mean[domains, :, span] - origin[span], scale[span], out=means)
            spread[unused], means[unused] = 1, 0
            np.divide(~unused, spread, out=precisions)
            np.log(spread, out=logs)
            offsets, common = cells[:, :2].mean(axis=0)[:, places]
            values = examples.values[rows, span] / examples.units[rows, None] - origin[span]
            present = ~np.isnan(values) & (common > 0)
            values = np.where(present, values * scale[span], 0)
            in_domain = places == np.arange(len(domains))[:, None]
            parts = values.T, present.T, in_domain, cells, population[:, span], (values - offsets).T
            lanes = (common * present).T, weights[rows], barred[rows].T
            return _Tile(*(np.ascontiguousarray(part, np.float32) for part in (*parts, *lanes)))

        def fill(task: tuple[Array, tuple[slice, slice, Any, Array]]) -> None:
            rows, (part, span, matrix, fresh) = task
            steps = matrix.indptr, matrix.indices, matrix.data, fresh
            found = _likeliest(
                tile(np.pad(rows, (0, LANES - len(rows)), "edge"), span), steps, freedom
            )
            out[rows, part] = found.T[: len(rows)]

        order = np.argsort(examples.domains, kind="stable")
        tasks = [(order[some], one) for some in blocks(len(order), LANES) for one in where.changes]
        map_threads(fill, tasks, self.n_jobs)


@kernel(inline="always")
def _next_sum(before: Any, terms: Array, steps: _Steps, place: int) -> Any:
    """The sum of (n_features, LANES) ``terms`` over a neighbourhood, from that ``before`` it."""
    starts, features, signs, fresh = steps
    total = splat(0) if fresh[place] else before
    change = splat(0)
    for at in range(np.uint32(starts[place]), np.uint32(starts[place + 1])):
        change = change + splat(signs[at]) * load(terms, features[at] * LANES)
    return total + change


@kernel()
def _slide(terms: Array, steps: _Steps, sums: Array) -> None:
    """Sum ``terms`` over each neighbourhood."""
    total = splat(0)
    for place in range(len(steps[3])):
        total = _next_sum(total, terms, steps, place)
        store(sums, place * LANES, total)


@kernel(inline="always")
def _by_lane(cells: Array, in_domain: Array, feature: int) -> Any:
    """Each example's own domain's entry of (n_domains, n_features) ``cells``."""
    found = splat(0)
    for domain in range(len(in_domain)):
        found = found + load(in_domain, domain * LANES) * splat(cells[domain, np.uint64(feature)])
    return found


@kernel()
def _likeliest(tile: _Tile, steps: _Steps, freedom: float) -> Array:
    """The class of highest ``student_scores``, blended by the own weight, in each neighbourhood."""
    values, present, in_domain, cells, population, centred, common, own_weight, barred = tile
    terms, best = vector_tables(3, len(values)), vector_tables(5, len(steps[3]))
    own_terms, shared_terms, log_terms = terms[0], terms[1], terms[2]
    best_own, best_shared, best_logs, counts, found = best[0], best[1], best[2], best[3], best[4]
    best[:], found[:] = 0, -1
    _slide(present, steps, counts)
    weight, zero = load(own_weight, 0), splat(0)
    # A sum that no class's score depends on is skipped.
    is_blended, is_uneven = (own_weight != 1).any(), (cells[1:, 2] != cells[:-1, 2]).any()
    for c in range(len(barred)):
        means, precisions, log_spreads = cells[c, 0], cells[c, 1], cells[c, 2]
        for f in range(len(values)):
            at = f * LANES
            gap = load(values, at) - _by_lane(means, in_domain, f)
            store(own_terms, at, load(present, at) * _by_lane(precisions, in_domain, f) * gap * gap)
            if is_blended:
                gap = load(centred, at) - splat(population[c, f])
                store(shared_terms, at, load(common, at) * gap * gap)
            if is_uneven:
                store(log_terms, at, load(present, at) * _by_lane(log_spreads, in_domain, f))
        own = shared = logs = zero
        allowed = splat(1) - load(barred, c * LANES)
        for place in range(len(steps[3])):
            at = place * LANES
            own = _next_sum(own, own_terms, steps, place)
            lead, count = weight * _log_ratio(load(best_own, at), own, freedom), load(counts, at)
            if is_blended:
                shared = _next_sum(shared, shared_terms, steps, place)
                ratio = _log_ratio(load(best_shared, at), shared, freedom)
                lead = lead + (splat(1) - weight) * ratio
            lead = (splat(freedom) + count) * lead
            if is_uneven:
                logs = _next_sum(logs, log_terms, steps, place)
                lead = lead + weight * (load(best_logs, at) - logs)
            # The first class that is allowed leads by default.
            lead = where_above(zero, load(found, at), count, lead) * count * allowed
            _store_where(lead, found, at, splat(c))
            _store_where(lead, best_own, at, own)
            if is_blended:
                _store_where(lead, best_shared, at, shared)
            if is_uneven:
                _store_where(lead, best_logs, at, logs)
    return best[4:].reshape(-1, LANES)


@kernel(inline="always")
def _store_where(lead: Any, array: Array, at: int, value: Any) -> None:
    store(array, at, where_above(lead, splat(0), value, load(array, at)))


@kernel(inline="always")
def _log_ratio(first: Any, second: Any, freedom: float) -> Any:
    """log((freedom + first) / (freedom + second)), by a series that is exact for close rivals."""
    u = (first - second) / (splat(2 * freedom) + first + second)
    v = u * u
    series = splat(2 / 5) + v * (splat(2 / 7) + v * splat(2 / 9))
    return u * (splat(2) + v * (splat(2 / 3) + v * series))


class _Discriminant(NamedTuple):
    """What the LDA needs of some scaled features. The last rule is the population's."""

    residuals: Array  # (n_features, n_residuals) the R of ``Covariance``, transposed
    patterns: Array  # (n_features, n_rules * n_conditions) class means about their average
    values: Array  # (n_examples, n_features) about the average of their rule's means
    rules: Array  # (n_examples,)
    variances: Array  # (n_rules, n_conditions) of the means, blended
    barred: Array  # (n_examples, n_conditions)
    own_weight: float


class LocalLDA(_Local, HierarchicalLDA):
    """``HierarchicalLDA`` with a covariance for each neighbourhood, and its tuning at the prior."""

    def _learn_decoder(self, batches: Any, *_: Any) -> Any:
        batch = Batch.join(list(batches)).in_units(self.domain_units_)
        self.means_, self.n_examples_ = self._source().fit(), len(batch.values)
        self.scale_ = feature_scale(self.means_, self.n_examples_, None)
        ones, codes = np.ones(self.n_examples_), (batch.domains.codes, batch.condition_codes)
        examples = Examples(batch.values, *codes, batch.covariates, ones, ones)
        rows = np.arange(self.n_examples_)
        self.residuals_ = noise_rows(examples, rows, self.means_, self.scale_, None, self.n_jobs)

    @one_blas_thread()
    def predict_locally(self, where: Neighbourhoods, barred: Array, out: Array) -> None:
        """Fill (n_examples, n_neighbourhoods) ``out`` for the examples last asked about."""
        examples, weight = self.examples_, Calibration(0.0).own_weight
        means = self._source().fit(self.new_) if self.new_ else self.means_
        domains, rules = np.unique(examples.domains, return_inverse=True)
        variances = weight * means.cell_variance[domains] + (1 - weight) * means.population_variance

        def fill(part: slice) -> None:
            members = where.members(part)
            features = np.flatnonzero((members.sum(axis=0) > 0) & (self.scale_ > 0))
            members, scale = members[:, features], self.scale_[features]
            cells = np.vstack(
                [means.cells[..., features][domains], [means.population[:, features]]]
            )
            origins = cells.mean(axis=1)
            patterns = ((cells - origins[:, None]) * scale).reshape(len(cells) * len(barred.T), -1)
            values = examples.values[:, features] / examples.units[:, None]
            values = ((values - origins[rules]) * scale).astype(np.float32)
            residuals, patterns = [
                np.ascontiguousarray(one.T, np.float32)
                for one in (self.residuals_[:, features], patterns)
            ]
            sizes = np.diff(members.indptr)
            shrinkages = sizes / (sizes + self.n_examples_)
            if self.shrinkage != "auto":
                shrinkages[:] = self.shrinkage

            def predict(rows: Array, places: Array, kept: Any) -> None:
                own = values[rows], rules[rows], variances, barred[rows], weight
                found = _discriminate(
                    _Discriminant(residuals, patterns, *own),
                    kept.indptr,
                    kept.indices,
                    shrinkages[places],
                )
                out[rows[:, None], part.start + places] = found.T

            predict(np.arange(len(values)), np.arange(len(sizes)), members)
            # Integrating out a missing feature is leaving it out of the neighbourhood.
            gaps = np.isnan(values)
            alike: dict[bytes, list[Any]] = {}
            for row in np.flatnonzero(gaps.any(axis=1)):
                alike.setdefault(gaps[row].tobytes(), []).append(row)
            for rows in alike.values():
                places = np.flatnonzero(members @ gaps[rows[0]].astype(float))
                kept = members[places].multiply(~gaps[rows[0]]).tocsr()
                kept.eliminate_zeros()
                predict(np.array(rows), places, kept)

        size = _SOLVED_AT_ONCE if where.regions is None else 1
        map_threads(fill, blocks(len(where), size), self.n_jobs)


@kernel(fastmath=REORDER)
def _discriminate(model: _Discriminant, starts: Array, members: Array, shrinkages: Array) -> Array:
    """The class of highest score under each neighbourhood's ``Rules``."""
    n_examples, n_conditions = model.barred.shape
    found = np.full((len(shrinkages), n_examples), -1, np.int32)
    weight, last = np.float32(model.own_weight), len(model.variances) * n_conditions
    for place in range(len(shrinkages)):
        features = members[starts[place] : starts[place + 1]]
        if not len(features):
            continue
        patterns = _rows(model.patterns, features)
        weights = _solve(_rows(model.residuals, features), patterns, np.float32(shrinkages[place]))
        intercepts, x = np.zeros(len(weights), np.float32), np.empty(len(features), np.float32)
        for rule in range(len(weights)):
            for f in range(len(features)):
                intercepts[rule] -= weights[rule, f] * patterns[f, rule] / 2
        for rule in range(last):
            shared = last + rule % n_conditions
            intercepts[rule] = weight * intercepts[rule] + (1 - weight) * intercepts[shared]
            intercepts[rule] += len(features) / 2 * model.variances.flat[rule]
            for f in range(len(features)):
                weights[rule, f] = weight * weights[rule, f] + (1 - weight) * weights[shared, f]
        for row in range(n_examples):
            for f in range(len(features)):
                x[f] = model.values[row, features[f]]
            best = np.float32(-np.inf)
            for c in range(n_conditions):
                rule = model.rules[row] * n_conditions + c
                score = intercepts[rule]
                for f in range(len(features)):
                    score += x[f] * weights[rule, f]
                if score > best and not model.barred[row, c]:
                    best, found[place, row] = score, c
    return found


@kernel()
def _rows(matrix: Array, rows: Array) -> Array:
    taken = np.empty((len(rows), matrix.shape[1]), np.float32)
    for row in range(len(rows)):
        source = matrix[rows[row]]
        for column in range(len(source)):
            taken[row, column] = source[column]
    return taken


@kernel()
def _solve(residuals: Array, patterns: Array, shrinkage: Any) -> Array:
    """The inverse covariance times ``patterns``, transposed; by Woodbury's identity if quicker."""
    is_wide = len(residuals) > 1.5 * residuals.shape[1]
    products = residuals.T @ residuals if is_wide else residuals @ residuals.T
    products *= np.float32(1) - shrinkage
    for f in range(len(products)):
        products[f, f] += shrinkage
    if not is_wide:
        return np.ascontiguousarray(np.linalg.solve(products.T, patterns).T)
    shared = np.linalg.solve(products.T, residuals.T @ patterns).T @ residuals.T
    return np.ascontiguousarray((patterns.T - (np.float32(1) - shrinkage) * shared) / shrinkage)
