"""How far two sets of mined groups agree, and which regions they hold."""

import math
from collections.abc import Hashable

import numpy as np
import pandas as pd
from scipy import special

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.arguments import check_count
from bayes_fmri.data.roles import PLACES, id_key, named
from bayes_fmri.mining.correlation import unit_columns


def group_overlap(
    first: pd.DataFrame, second: pd.DataFrame, n_regions: int | None = None
) -> pd.DataFrame:
    """How many groups of each size two tables share, against random draws from all possible.

    Parameters
    ----------
    first, second : DataFrame
        From ``mine_groups``.
    n_regions : int, optional
        The regions searched; by default, what the tables recorded.

    Returns
    -------
    DataFrame
        A row per ``size``: ``n_first``, ``n_second``, ``shared``, ``expected`` and the
        hypergeometric ``p_value``.

    Examples
    --------
    >>> first = pd.DataFrame({"regions": [("A", "B"), ("A", "C"), ("B", "D")]})
    >>> second = pd.DataFrame({"regions": [("A", "C"), ("A", "B"), ("C", "D")]})
    >>> group_overlap(first, second, n_regions=10).round(3)
       size  n_first  n_second  shared  expected  p_value
    0     2        3         3       2       0.2    0.009
    """
    n_regions = _regions_searched(first, second, n_regions)
    rows = []
    for size in sorted({*map(len, first["regions"]), *map(len, second["regions"])}):
        a, b = set(_of_size(first, size)), set(_of_size(second, size))
        possible, shared = _possible(first, n_regions, size), len(a & b)
        p_value = _hypergeometric_tail(shared, possible, len(a), len(b))
        rows.append((size, len(a), len(b), shared, len(a) * len(b) / possible, p_value))
    columns = ["size", "n_first", "n_second", "shared", "expected", "p_value"]
    return pd.DataFrame(rows, columns=columns)


def top_overlap(
    first: pd.DataFrame, second: pd.DataFrame, size: int = 3, n_regions: int | None = None
) -> pd.DataFrame:
    """The share of the first k groups of one size that two rankings have in common.

    Parameters
    ----------
    first, second : DataFrame
        In rank order, as from ``mine_groups``, or one ``kind`` from ``compare_support``.
    size : int
    n_regions : int, optional

    Returns
    -------
    DataFrame
        ``k``, ``overlap`` and the overlap expected by ``chance``, ``k / C(n_regions, size)``.

    Examples
    --------
    >>> first = pd.DataFrame({"regions": [("A", "B"), ("A", "C"), ("B", "D")]})
    >>> second = pd.DataFrame({"regions": [("A", "C"), ("A", "B"), ("C", "D")]})
    >>> top_overlap(first, second, size=2, n_regions=10)["overlap"].round(2).tolist()
    [0.0, 1.0, 0.67]
    """
    n_regions = _regions_searched(first, second, n_regions)
    a, b = _of_size(first, size), _of_size(second, size)
    if len(set(a)) < len(a) or len(set(b)) < len(b):
        raise ValueError("A ranking lists a group twice. From compare_support, pass one kind.")
    k = np.arange(1, min(len(a), len(b)) + 1)
    rank = {group: place for place, group in enumerate(b)}
    joins = [max(place, rank[group]) for place, group in enumerate(a) if group in rank]
    shared = np.bincount(np.array(joins, dtype=np.int64), minlength=len(k)).cumsum()[: len(k)]
    chance = k * (1 / _possible(first, n_regions, size))
    return pd.DataFrame({"k": k, "overlap": shared / k, "chance": chance})


def retest_correlation(
    first: pd.DataFrame, second: pd.DataFrame, person: str | None = None
) -> pd.Series:
    """For each group, the correlation over people between their support in two sessions.

    Parameters
    ----------
    first, second : DataFrame of shape (n_scans, n_groups)
        From ``group_support`` or ``TransientFeatures``. A person's scans are averaged.
    person : str, optional
        The index level by which people are matched, if it has none of the usual names. Those not
        in both tables are left out. Where labels repeat across the sites or studies of a table,
        they are matched within those.

    Returns
    -------
    Series of length n_groups
        Pearson r; NaN where everyone has the same support.

    Examples
    --------
    >>> first = pd.DataFrame({"AB": [1, 2, 3, 4]}, pd.Index([1, 2, 3, 4], name="subject"))
    >>> second = pd.DataFrame({"AB": [4, 2, 3, 1]}, pd.Index([4, 3, 2, 1], name="subject"))
    >>> retest_correlation(first, second).round(2).tolist()
    [0.8]
    """
    if set(first.columns) != set(second.columns):
        raise ValueError("The two tables must have the same groups as columns.")
    sites = named(set(first.index.names) & set(second.index.names) - {person}, *PLACES)
    keys = []
    for table in first, second:
        level = person or next(iter(named(table.index.names, "subject")), "subject")
        if level not in table.index.names:
            raise ValueError(
                f"People are matched by the index level {level!r}, which a table lacks."
            )
        keys.append(table.index.to_frame()[[*sites, level]].map(id_key).to_numpy().T)
    if all(len(set(zip(*key, strict=True))) == len(set(key[-1])) for key in keys):
        keys = [key[-1:] for key in keys]
    a, b = (t.groupby([*key]).mean().dropna() for t, key in zip((first, second), keys, strict=True))
    people = a.index.intersection(b.index)
    if len(people) < 3:
        raise ValueError(f"Only {len(people)} people are in both tables; a correlation needs 3.")
    units_a = unit_columns(a.loc[people].to_numpy())
    units_b = unit_columns(b.loc[people].to_numpy()[:, b.columns.get_indexer(a.columns)])
    return pd.Series((units_a * units_b).sum(axis=0), index=first.columns, name="retest_r")


def region_participation(groups: pd.DataFrame) -> pd.DataFrame:
    """The fraction of the groups of each size that hold each region.

    Returns
    -------
    DataFrame of shape (regions in any group, sizes)

    Examples
    --------
    >>> groups = pd.DataFrame({"regions": [("A", "B"), ("A", "C")]})
    >>> region_participation(groups)[2].to_dict()
    {'A': 1.0, 'B': 0.5, 'C': 0.5}
    """
    sizes = groups["regions"].map(len).rename("size")
    members = pd.DataFrame({"region": groups["regions"], "size": sizes}).explode("region")
    counts = members.groupby(["region", "size"]).size().unstack(fill_value=0)
    return counts / sizes.value_counts().sort_index()


def _of_size(groups: pd.DataFrame, size: int) -> list[frozenset[Hashable]]:
    """Each group as the set of its two camps, of which one is empty unless it is ``opposed``."""
    both = zip(groups["regions"], groups.get("opposed", [()] * len(groups)), strict=True)
    sets = ((frozenset(group), frozenset(camp)) for group, camp in both if len(group) == size)
    return [frozenset([group - camp, camp]) for group, camp in sets]


def _possible(groups: pd.DataFrame, n_regions: int, size: int) -> int:
    return math.comb(n_regions, size) * ((1 << size - 1) - 1 if "opposed" in groups else 1)


def _regions_searched(first: pd.DataFrame, second: pd.DataFrame, n_regions: int | None) -> int:
    recorded = {table.attrs["n_regions"] for table in (first, second) if "n_regions" in table.attrs}
    if n_regions is None and len(recorded) != 1:
        raise ValueError("Pass n_regions: the tables do not record one number of regions searched.")
    seen = set().union(*first["regions"], *second["regions"])
    if n_regions is None and len(seen) > max(recorded):
        raise ValueError("The two tables name different regions, so they cannot be compared.")
    return check_count("n_regions", recorded.pop() if n_regions is None else n_regions, len(seen))


def _hypergeometric_tail(shared: int, possible: int, n_first: int, n_second: int) -> float:
    """P(overlap >= shared), from ratios of successive terms.

    SciPy's distribution overflows once the possible groups outnumber a 64-bit integer.
    """
    least, most = max(0, n_first + n_second - possible), min(n_first, n_second)
    overlap = np.arange(least, most, dtype=np.float64)
    outside = float(min(possible - n_first - n_second, 10**300)) + overlap + 1
    ratios = (n_first - overlap) * (n_second - overlap) / (overlap + 1) / outside
    terms: Array = np.concatenate([[0], np.log(ratios).cumsum()])
    return float(np.exp(special.logsumexp(terms[shared - least :]) - special.logsumexp(terms)))
