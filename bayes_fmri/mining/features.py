"""Mined connectivity as a table of features, with a row per scan."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import combinations
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.blas import one_blas_thread
from bayes_fmri._runtime.estimator import Estimator
from bayes_fmri._runtime.kernels import map_threads
from bayes_fmri._runtime.memory import require_memory
from bayes_fmri.data.arguments import check_choice, check_count
from bayes_fmri.data.scans import Scans, ScansLike, as_scans, require_same_regions
from bayes_fmri.mining.correlation import whole_scan_correlations
from bayes_fmri.mining.counting import SupportCounter, SupportRule
from bayes_fmri.mining.intervals import SUMMARIES, IntervalFinder, IntervalRule
from bayes_fmri.mining.pairs import (
    Tile,
    all_pairs,
    count_pairs,
    group_columns,
    named_groups,
    stacked,
)
from bayes_fmri.mining.search import Query, find_groups
from bayes_fmri.mining.settings import (
    AUTO,
    N_SURROGATES,
    RISE,
    Length,
    Thresholds,
    check_thresholds,
)
from bayes_fmri.mining.support import scan_index
from bayes_fmri.mining.tangent import fit_tangent, tangent_vector
from bayes_fmri.mining.windows import report_short_scans, require_windows

_KINDS = ("pairs", "groups", *SUMMARIES, "static", "tangent")


class TransientFeatures(TransformerMixin, Estimator):  # type: ignore[misc]
    """Turn scans into a named table of transient-connectivity features.

    A transient feature is a scan's value less that of stationary surrogates with the scan's own
    spectrum, static correlations, length and gaps, so it is zero on average when nothing is
    transient. The table's index carries the scans' metadata, where models find ``subject`` or
    ``site``. Metadata never becomes a column, and ``y`` is never read.

    Parameters
    ----------
    window, step, threshold, max_global_corr, measure
        As in ``mine_groups``. By default each scan sets its own window, and each pair its own
        threshold.
    features : str or sequence of str
        ``"pairs"``: each pair's support. ``"groups"``: the support of the groups learnt in
        ``fit``. Both are fractions of the scan. ``"occupancy"``, ``"count"``, ``"mean_duration"``
        and ``"longest_duration"``, or ``"intervals"`` for all four: each pair's ``lamina``
        summaries, with ``min_length`` as the unit of time. Two are not transient: ``"static"``,
        each pair's whole-scan correlation (0 if a region is flat), and ``"tangent"``, the same
        in the tangent space at the training scans' geometric mean, less their trend with length.
    n_surrogates : int
        Surrogates for each scan. With 0 nothing is subtracted: the features are those of
        ``group_support`` and ``lamina``, which mostly reflect static correlation if the threshold
        is fixed, and depend on length, gaps and autocorrelation.
    n_groups : int
        Learn this many groups of three or more regions, those of highest support.
    min_support, max_size, max_static_corr, max_pair_support
        Further limits on those groups, as in ``mine_groups``.
    min_length, max_gap : int or str, optional
        As in ``lamina``. ``min_length`` defaults to ``window``; the threshold is the strictest.
    n_jobs : int, optional
        Threads; every core by default.

    Attributes
    ----------
    regions_ : list
        Region names. Scans given to ``transform`` are matched to them by name.
    members_ : array of shape (groups, largest size)
        The learnt groups as column numbers, padded with -1.
    support_ : array of shape (groups,)
        Their support in the training scans, as a fraction.
    whitening_ : array of shape (n_regions, n_regions)
        With ``"tangent"``: the inverse square root of the geometric mean.
    length_trend_ : array of shape (2, n_pairs)
        With ``"tangent"``: the intercept and slope in log length that are subtracted.

    Examples
    --------
    >>> scans = np.random.default_rng(0).standard_normal((4, 100, 3))
    >>> list(TransientFeatures(features="pairs").fit_transform(scans))
    ['pair(0, 1)', 'pair(0, 2)', 'pair(1, 2)']
    """

    def __init__(
        self,
        window: Length = AUTO,
        step: Length = 5,
        threshold: Thresholds = RISE,
        *,
        features: str | Sequence[str] = ("pairs", "groups"),
        n_surrogates: int = N_SURROGATES,
        n_groups: int = 100,
        min_support: int | float | None = None,
        max_size: int | None = None,
        max_static_corr: float | None = None,
        max_pair_support: float | None = None,
        max_global_corr: float | None = None,
        measure: str = "windows",
        min_length: Length | None = None,
        max_gap: Length | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.window = window
        self.step = step
        self.threshold = threshold
        self.features = features
        self.n_surrogates = n_surrogates
        self.n_groups = n_groups
        self.min_support = min_support
        self.max_size = max_size
        self.max_static_corr = max_static_corr
        self.max_pair_support = max_pair_support
        self.max_global_corr = max_global_corr
        self.measure = measure
        self.min_length = min_length
        self.max_gap = max_gap
        self.n_jobs = n_jobs

    def fit(self, X: ScansLike, y: object = None) -> Self:
        """Record the regions of the scans ``X`` and learn any groups and tangent space."""
        scans, kinds = as_scans(X), self._kinds()
        check_count("n_surrogates", self.n_surrogates, 0)
        counter = self._counter(scans)
        only_intervals = set(kinds) <= set(SUMMARIES)
        require_windows((self._finder(scans) if only_intervals else counter).windowed)
        members, units = np.empty((0, 3), dtype=np.int32), np.empty(0)
        if "groups" in kinds:
            query = Query(
                min_support=self.min_support,
                min_size=3,
                max_size=self.max_size,
                top_k=check_count("n_groups", self.n_groups, 1),
                max_static_corr=self.max_static_corr,
                max_pair_support=self.max_pair_support,
            )
            query.check_reachable(counter)
            members, units = find_groups(counter, query)
        if "tangent" in kinds:
            usable = counter.windowed.scans[counter.windowed.counts > 0]
            self.whitening_, self.length_trend_ = fit_tangent(usable)
        self.regions_ = list(scans.regions)
        self.members_ = np.ascontiguousarray(members, dtype=np.int32)
        self.support_ = units / counter.totals().sum()
        return self

    @one_blas_thread()
    def transform(self, X: ScansLike) -> pd.DataFrame:
        """A row of features for each scan; missing for a scan with no usable window."""
        check_is_fitted(self)
        scans, kinds = as_scans(X), self._kinds()
        require_same_regions(self.regions_, scans.regions, "These scans and those of fit")
        scans = scans.select(self.regions_)
        n_pairs = count_pairs(scans.n_regions)
        widths = [len(self.members_) if kind == "groups" else n_pairs for kind in kinds]
        require_memory(
            (8 * len(scans) + 100) * sum(widths),
            f"{sum(widths):,} features of {len(scans):,} scans",
            "Ask for fewer kinds of features, or transform fewer scans at a time.",
        )
        table = np.full((len(scans), sum(widths)), np.nan)
        parts = dict(zip(kinds, np.split(table, np.cumsum(widths)[:-1], axis=1), strict=True))

        reports = []
        if summaries := {kind: parts[kind] for kind in kinds if kind in SUMMARIES}:
            finder = self._finder(scans)
            self._fill_summaries(finder, summaries)
            reports.append(finder.windowed)
        if len(summaries) < len(kinds):
            counter = self._counter(scans)
            self._fill_supports(counter, parts)
            self._fill_static(counter, parts)
            reports.append(counter.windowed)
        report_short_scans(max(reports, key=lambda each: np.count_nonzero(each.counts == 0)))
        return pd.DataFrame(table, index=scan_index(scans), columns=self._columns(), copy=False)

    @property
    def row_wise(self) -> bool:
        """Whether nothing is learnt, so that a scan's features depend on that scan alone."""
        return not {"groups", "tangent"} & set(self._kinds())

    @property
    def groups_(self) -> pd.DataFrame:
        """The learnt groups: ``regions``, ``size`` and ``fraction``."""
        columns = group_columns(self.members_, self.regions_, check_thresholds(self.threshold)[1])
        return pd.DataFrame(columns | {"fraction": self.support_})

    def get_feature_names_out(self, input_features: object = None) -> Array:
        """The names of the columns, such as ``pair(A, B)`` and ``group(A, B, C)``."""
        check_is_fitted(self)
        return np.array(self._columns(), dtype=object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.allow_nan = True
        tags.input_tags.two_d_array = False
        return tags

    def _kinds(self) -> list[str]:
        asked = [self.features] if isinstance(self.features, str) else list(self.features)
        for kind in asked or [""]:
            check_choice("features", kind, (*_KINDS, "intervals"))
        asked += SUMMARIES if "intervals" in asked else ()
        return [kind for kind in _KINDS if kind in asked]

    def _counter(self, scans: Scans) -> SupportCounter:
        return SupportRule(
            self.window, self.step, self.threshold, self.max_global_corr, self.measure, self.n_jobs
        ).counter(scans)

    def _finder(self, scans: Scans) -> IntervalFinder:
        length = self.window if self.min_length is None else self.min_length
        levels, opposed = check_thresholds(self.threshold)
        given = list(self.threshold) if np.ndim(self.threshold) else [self.threshold]  # type: ignore[arg-type]
        strictest: Any = given[levels.index(max(levels))]
        rule = IntervalRule(length, strictest, opposed, True, self.max_gap, self.max_global_corr)
        return rule.finder(scans, self.n_jobs)

    def _fill_supports(self, counter: SupportCounter, parts: dict[str, Array]) -> None:
        members = {"groups": self.members_} if "groups" in parts else {}
        if "pairs" in parts:
            members = {"pairs": all_pairs(len(self.regions_), counter.opposed)} | members
        edges = np.cumsum([0, *map(len, members.values())])

        def fill(scan: int, observed: Array, expected: Array) -> None:
            excess = observed - expected
            excess[np.isnan(excess)] = 0
            for kind, start, stop in zip(members, edges, edges[1:], strict=False):
                parts[kind][scan] = excess[start:stop]

        if members:
            counter.map_fractions(fill, stacked(*members.values()), self.n_surrogates)

    def _fill_summaries(self, finder: IntervalFinder, parts: dict[str, Array]) -> None:
        def fill(scan: int, tile: Tile) -> None:
            draws = self.n_surrogates
            summaries = finder.excess(scan, tile, draws) if draws else finder.summaries(scan, tile)
            for kind, part in parts.items():
                part[scan, tile.pairs] = summaries[SUMMARIES.index(kind)]

        finder.windowed.map_tiles(fill)

    def _fill_static(self, counter: SupportCounter, parts: dict[str, Array]) -> None:
        scans = counter.windowed.scans

        def fill(scan: int) -> None:
            values, censor = scans[scan], scans.censor[scan]
            if "static" in parts:
                parts["static"][scan] = np.nan_to_num(whole_scan_correlations(values, censor))
            if "tangent" in parts:
                parts["tangent"][scan] = tangent_vector(
                    values, censor, self.whitening_, self.length_trend_
                )

        map_threads(fill, np.flatnonzero(counter.windowed.counts).tolist(), self.n_jobs)

    def _columns(self) -> pd.Index:
        regions = tuple(map(str, self.regions_))
        signed = [*regions, *(f"-{name}" for name in regions)]
        groups = [f"group({', '.join(names)})" for names in named_groups(self.members_, signed)]
        first, *others = (
            pd.Index(groups, dtype=str) if kind == "groups" else _pair_names(kind, regions)
            for kind in self._kinds()
        )
        return first.append(others)


@lru_cache(maxsize=len(_KINDS))
def _pair_names(kind: str, regions: tuple[Hashable, ...]) -> pd.Index:
    label = "pair" if kind == "pairs" else kind
    return pd.Index([f"{label}({a}, {b})" for a, b in combinations(regions, 2)], dtype=str)
