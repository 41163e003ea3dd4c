"""Which connections differ between populations or conditions, or follow a number."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import fields
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_fmri._runtime.arrays import Array, Seed
from bayes_fmri._runtime.blas import one_blas_thread
from bayes_fmri._runtime.kernels import map_threads
from bayes_fmri._runtime.memory import require_memory
from bayes_fmri._runtime.progress import track
from bayes_fmri.data.arguments import check_count
from bayes_fmri.data.scans import Scans, as_scans
from bayes_fmri.mining.cohort import Cohort, Who, read_outcome
from bayes_fmri.mining.comparison import Correction, adjusted_slopes, permutation_test, ranked_table
from bayes_fmri.mining.correlation import whole_scan_correlations
from bayes_fmri.mining.counting import SupportCounter, SupportRule
from bayes_fmri.mining.pairs import (
    all_pairs,
    as_members,
    count_pairs,
    group_columns,
    group_sizes,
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
    neighbouring_lengths,
    neighbouring_thresholds,
)

_KINDS = np.array(["group", "dynamic pair", "static pair"], dtype=object)
_GROUPS = 1000


def compare_support(
    scans: Scans,
    by: str,
    window: Length = AUTO,
    step: Length = 5,
    threshold: Thresholds = RISE,
    min_support: int | float | None = None,
    max_size: int | None = 3,
    *,
    levels: Sequence[Hashable] | None = None,
    covariates: str | Sequence[str] = (),
    person: str | None = None,
    within: str | None = "site",
    effects: str | None = None,
    groups: Any = None,
    static: bool = True,
    control: str = "fwe",
    edge_threshold: float = 3.0,
    max_global_corr: float | None = None,
    measure: str = "windows",
    n_surrogates: int = N_SURROGATES,
    n_permutations: int = 999,
    random_state: Seed = None,
    n_jobs: int | None = None,
    **search: Any,
) -> pd.DataFrame:
    """Test groups, dynamic pairs and static pairs against a label or a number.

    A group or dynamic pair is tested on its excess: its support less that of stationary surrogates
    with the scan's own static correlations, spectrum, length and gaps. Every pair is tested, and
    the 1,000 groups of highest support in all the scans, blind to ``by``.

    Parameters
    ----------
    scans : Scans
    by, levels, covariates, person, within, effects, control, edge_threshold, n_permutations
        As in ``compare_networks``. A network is made of pairs, so "tfce" and "nbs" test no groups.
    window, step, threshold, max_size, max_global_corr, measure, n_jobs
        As in ``mine_groups``. By default each scan sets its own window, and each pair its own
        threshold.
    groups : a table with ``regions``, or a list of groups and pairs, optional
        Test these in place of a search.
    static : bool
        Also test every pair's whole-scan correlation.
    n_surrogates : int
        Surrogates for each scan.
    random_state : int or Generator, optional
    min_support, **search
        Options of the search in ``mine_groups``, such as ``top_k`` or ``output``. With any, the
        groups and dynamic pairs are those that it finds.

    Returns
    -------
    DataFrame
        The columns of ``compare_networks`` with ``kind`` ("group", "dynamic pair" or "static
        pair"), ``size`` and ``explained``. Means are of the support (a fraction of the scan) or of
        r. ``difference`` is the transient part of the difference in support, and ``explained`` the
        part that stationary series give too. Where a region is flat or missing, that part of the
        scan is left out of the rows with that region.

    Examples
    --------
    >>> from bayes_fmri.data import simulate_scans
    >>> scans = simulate_scans(30, diagnosis_effect=1, same_static=True, random_state=0).scans
    >>> table = compare_support(scans, "diagnosis", random_state=0)
    >>> set(table.query("p_corrected < 0.05")["kind"]) <= {"group", "dynamic pair"}
    True
    """
    correction = Correction(control, edge_threshold, n_permutations, random_state, n_jobs)
    check_count("n_surrogates", n_surrogates, 1)
    if unknown := sorted(search.keys() - {field.name for field in fields(Query)}):
        raise TypeError(f"compare_support got an unexpected keyword argument {unknown[0]!r}.")
    scans = as_scans(scans)
    levels, known = read_outcome(scans.metadata, by, levels)
    scans = scans[known]
    rule = SupportRule(window, step, threshold, max_global_corr, measure, n_jobs)
    counter = rule.checked_counter(scans)
    totals, who = counter.totals(), Who(person, within, effects)
    cohort = Cohort.read(scans.metadata, totals > 0, by, levels, covariates, who)

    if groups is not None:
        members = as_members(groups, scans, counter.opposed)
    else:
        members = _search(counter, min_support, max_size if control == "fwe" else 2, search)
    members = members if control == "fwe" else members[group_sizes(members) == 2]
    pairs = all_pairs(scans.n_regions)[: None if static else 0]
    tested, raw = (
        cohort.pool(values, totals) for values in _measure(counter, members, static, n_surrogates)
    )
    rows, dynamic = stacked(members, pairs), slice(len(members))
    kinds = np.concatenate([group_sizes(members) == 2, np.full(len(pairs), 2)])
    # Dynamic and static pairs are two networks.
    edges = rows[:, :2] % scans.n_regions + scans.n_regions * (kinds[:, None] == 2)
    results = permutation_test(cohort, tested, edges, kinds, correction)
    explained = np.full(len(rows), np.nan)
    explained[dynamic] = adjusted_slopes(cohort, raw - tested[:, dynamic], n_jobs)
    tested[:, dynamic] = raw
    columns = {"kind": _KINDS[kinds]} | group_columns(rows, scans.regions, counter.opposed)
    columns |= cohort.means(tested) | {"explained": explained} | results
    return ranked_table(cohort, columns, scans.regions)


def _search(
    counter: SupportCounter, min_support: float | None, max_size: int | None, search: dict[str, Any]
) -> Array:
    query = Query(min_support=min_support, max_size=max_size, **search)
    query.check_reachable(counter)
    if min_support is not None or search:
        return find_groups(counter, query).members
    pairs = all_pairs(counter.windowed.scans.n_regions, counter.opposed)
    if max_size == 2:
        return pairs
    query = Query(min_size=3, max_size=max_size, top_k=_GROUPS)
    return stacked(find_groups(counter, query).members, pairs)


@one_blas_thread()
def _measure(
    counter: SupportCounter, members: Array, static: bool, n_surrogates: int
) -> tuple[Array, Array]:
    """For each scan, the excess of ``members`` followed by any static pairs; and their support."""
    scans, n_dynamic = counter.windowed.scans, len(members)
    width = n_dynamic + static * count_pairs(scans.n_regions)
    require_memory(
        24 * len(scans) * width,
        f"Comparing {width:,} pairs and groups in {len(scans):,} scans",
        "Pass fewer regions, raise min_support, or set top_k.",
    )
    tested, raw = (np.full((len(scans), n), np.nan, np.float32) for n in (width, n_dynamic))

    def fill_dynamic(scan: int, observed: Array, expected: Array) -> None:
        raw[scan], tested[scan, :n_dynamic] = observed, observed - expected

    def fill_static(scan: int) -> None:
        tested[scan, n_dynamic:] = whole_scan_correlations(scans[scan], scans.censor[scan])

    counter.map_fractions(fill_dynamic, members, n_surrogates)
    map_threads(fill_static, range(len(scans) if static else 0), counter.windowed.threads)
    return tested, raw


def compare_networks(
    connectomes: ArrayLike | pd.DataFrame,
    by: str,
    metadata: pd.DataFrame | Mapping[str, Any] | None = None,
    *,
    regions: Iterable[Hashable] | None = None,
    levels: Sequence[Hashable] | None = None,
    covariates: str | Sequence[str] = (),
    person: str | None = None,
    within: str | None = "site",
    effects: str | None = None,
    control: str = "tfce",
    edge_threshold: float = 3.0,
    n_permutations: int = 999,
    random_state: Seed = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Find the networks of edges that differ between two labels, or follow a number.

    The unit is the person, whose scans are pooled. If ``by`` mostly varies within people, the
    test permutes it within each person; otherwise it permutes people within each site.

    Parameters
    ----------
    connectomes : array of shape (n_scans, n_regions, n_regions), or DataFrame
        Symmetric matrices of any measure, with NaN where it is missing; or one kind of pair from
        ``TransientFeatures``, whose index is the metadata.
    by : str
        A metadata column: two labels, or numbers. Scans without a value are left out.
    metadata : DataFrame or mapping of columns
        A row per scan.
    regions : sequence of length n_regions, optional
        Names for the result.
    levels : pair of labels, optional
        The difference is the first minus the second. By default, the two labels in sorted order.
    covariates : str or sequence of str
        Metadata columns to adjust for, such as age, sex and head motion.
    person : str, optional
        The column that names people, if it has none of the usual names. Without one, each scan
        is a person.
    within : str or None
        The column within whose levels people are permuted. The default stands for all columns
        with a usual name for a study, site or scanner.
    effects : str, optional
        Needed if a person's label recurs at another site: ``"site/subject"`` if those are
        different people, and ``"subject"`` if they are one.
    control : {"tfce", "nbs", "fwe"}
        Threshold-free cluster enhancement, the network-based statistic, or each edge alone. A
        network is edges of one sign that are joined by regions.
    edge_threshold : float
        The t that an edge must exceed to be in a network of "nbs".
    n_permutations : int
    random_state : int or Generator, optional
    n_jobs : int, optional

    Returns
    -------
    DataFrame
        A row per pair, the strongest evidence first: ``regions``, each label's ``mean_<label>``,
        the adjusted ``difference`` (for numbers, ``mean`` and ``slope``), ``t`` and ``p_corrected``
        (two-sided, family-wise over all rows). "nbs" adds ``network``, from 1, and 0 outside any.
        ``attrs["design"]`` says what was permuted.

    Examples
    --------
    >>> noise = np.random.default_rng(0).standard_normal((20, 5, 5))
    >>> compare_networks(noise + noise.mT, "age", {"age": range(20)}).shape
    (10, 5)
    """
    correction = Correction(control, edge_threshold, n_permutations, random_state, n_jobs)
    values, n_regions = _edge_values(connectomes)
    if metadata is None and isinstance(connectomes, pd.DataFrame):
        metadata = connectomes.index.to_frame(index=False)
    about = Scans(np.empty((len(values), 0, n_regions)), None, regions, metadata)
    levels, known = read_outcome(about.metadata, by, levels)
    known, who = known & ~np.isnan(values).all(axis=1), Who(person, within, effects)
    cohort = Cohort.read(about.metadata, known, by, levels, covariates, who)
    pooled, edges = cohort.pool(values, np.ones(len(values))), all_pairs(n_regions)
    columns = {"regions": named_groups(edges, about.regions)} | cohort.means(pooled)
    columns |= permutation_test(cohort, pooled, edges, np.zeros(len(edges), np.intp), correction)
    return ranked_table(cohort, columns, about.regions)


def _edge_values(connectomes: Any) -> tuple[Array, int]:
    """(scans, pairs) values, and the number of regions."""
    values = np.asarray(connectomes, dtype=np.float64)
    if isinstance(connectomes, pd.DataFrame):
        n_regions = math.isqrt(2 * values.shape[1]) + 1
        kinds = {str(name).partition("(")[0] for name in connectomes}
        if count_pairs(n_regions) != values.shape[1] or len(kinds) > 1:
            raise ValueError("A table must hold one kind of pair from TransientFeatures, in full.")
    elif values.ndim != 3 or not 1 < values.shape[1] == values.shape[2]:
        raise ValueError(
            f"connectomes has shape {values.shape}, and must be (scans, regions, regions). If the "
            "scans come last, as in the Brain Connectivity Toolbox, use np.moveaxis(x, -1, 0)."
        )
    else:
        n_regions = values.shape[1]
        first, second = np.triu_indices(n_regions, 1)
        values, lower = values[:, first, second], values[:, second, first]
        rounding = 1e-5 * np.abs(values).max(initial=0, where=np.isfinite(values))
        if not np.allclose(values, lower, atol=rounding, rtol=1e-3, equal_nan=True):
            raise ValueError("The matrices must be symmetric. Average each with its transpose.")
    return np.where(np.isfinite(values), values, np.nan), n_regions


def compare_across_settings(
    scans: Scans,
    by: str,
    window: Length = AUTO,
    step: Length = 5,
    threshold: Thresholds = RISE,
    *,
    alpha: float = 0.05,
    progress: bool = True,
    **options: Any,
) -> pd.DataFrame:
    """Which dynamic findings of ``compare_support`` survive neighbouring windows and thresholds.

    It repeats the test of the same pairs and groups with windows 1.5 times shorter and longer, and
    thresholds 0.1 (or 0.5 SD) lower and higher. Each repeat is corrected on its own, so this
    checks findings and is no way to make more.

    Parameters
    ----------
    scans, by, window, step, threshold, **options
        As in ``compare_support``.
    alpha : float
        The family-wise level of a finding.
    progress : bool
        Show a bar if it takes long.

    Returns
    -------
    DataFrame
        The findings at the given settings: ``kind``, ``regions``, ``t``, a column of corrected
        p-values for each of the nine settings, and ``survives``, the share of the eight neighbours
        with a finding of the same sign.

    Examples
    --------
    >>> from bayes_fmri.data import simulate_scans
    >>> design = {"groups": [(0, 1)], "diagnosis_effect": 1, "smoothing": 1, "random_state": 0}
    >>> scans = simulate_scans(16, 300, 3, **design).scans
    >>> found = compare_across_settings(scans, "diagnosis", max_size=2, random_state=0)
    >>> found["regions"].tolist()
    [(0, 1)]
    """
    table = compare_support(scans, by, window, step, threshold, **options)
    table = table[table["kind"] != "static pair"]
    key = [name for name in ("kind", "regions", "opposed") if name in table]
    found = table.loc[table["p_corrected"] <= alpha, [*key, "t"]].reset_index(drop=True)
    grid = list(product(neighbouring_lengths(window), neighbouring_thresholds(threshold)))
    survived = np.zeros(len(found))
    for place, (length, level) in enumerate(track(grid, "Neighbouring settings", show=progress)):
        other, is_neighbour = table, place != len(grid) // 2
        if is_neighbour and len(found):
            other = compare_support(scans, by, length, step, level, **options | {"groups": table})
        other = found[key].merge(other, on=key)
        found[f"{length}, {level}"] = other["p_corrected"]
        survived += is_neighbour & (other["p_corrected"] <= alpha) & (other["t"] * found["t"] > 0)
    return found.assign(survives=survived / (len(grid) - 1))
