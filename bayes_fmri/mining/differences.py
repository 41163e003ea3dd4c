"""Ranking connectivity by how much it differs between two populations or conditions."""

import warnings
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from bayes_fmri._runtime.arrays import Array, Seed
from bayes_fmri._runtime.kernels import blocks, map_threads
from bayes_fmri.data.scans import Scans
from bayes_fmri.mining.correlation import whole_scan_correlations
from bayes_fmri.mining.counting import SupportRule
from bayes_fmri.mining.pairs import count_pairs, group_sizes, named_groups, pair_columns
from bayes_fmri.mining.people import PEOPLE, SITES, named_like, repeated_across
from bayes_fmri.mining.search import Query, find_groups
from bayes_fmri.mining.settings import Length, Thresholds, check_count
from bayes_fmri.mining.significance import corrected_p


def compare_support(
    scans: Scans,
    by: str,
    window: Length = 30,
    step: Length = 5,
    threshold: Thresholds = 0.7,
    min_support: int | float | None = None,
    max_size: int | None = 3,
    *,
    levels: Sequence[Hashable] | None = None,
    person: str | None = None,
    within: str | None = "site",
    static: bool = True,
    max_global_corr: float | None = None,
    measure: str = "windows",
    n_permutations: int = 999,
    random_state: Seed = None,
    n_jobs: int | None = None,
    **search: Any,
) -> pd.DataFrame:
    """Rank groups, dynamic pairs and static pairs by their difference between two labels.

    The groups are mined from all the scans, blind to the labels. The unit is the person, whose
    scans with one label are pooled. If people have both labels, the test swaps them within each
    person; otherwise it permutes people within each site.

    Parameters
    ----------
    scans : Scans
    by : str
        The metadata column with the labels, such as a diagnosis or a condition.
    window, step, threshold, min_support, max_size, max_global_corr, measure, n_jobs
        As in ``mine_groups``.
    levels : pair of labels, optional
        The difference is the first minus the second. By default, the two labels in sorted order.
    person : str, optional
        The metadata column that names people: by default ``subject`` or ``participant_id``, in
        any letter case. Without one, each scan is a person.
    within : str or None
        The column within whose levels people are named and permuted. The default stands for the
        columns ``site``, ``site_id`` and ``study``, as far as there are any.
    static : bool
        Also compare every pair's whole-scan correlation.
    n_permutations : int
    random_state : int or Generator, optional
    **search
        Other options of the search in ``mine_groups``, such as ``top_k`` or ``output``.

    Returns
    -------
    DataFrame
        ``kind`` ("group", "dynamic pair" or "static pair"), ``regions``, ``size``, each label's
        ``mean_<label>`` (a fraction of the scan, or r), ``difference`` (adjusted for site), ``t``
        and ``p_corrected`` (two-sided, family-wise over all rows). Each kind is sorted by the
        size of the difference. A scan in which a region is flat or missing throughout is left out
        of the rows with that region.
    """
    check_count("n_permutations", n_permutations, 1)
    query = Query(min_support=min_support, max_size=max_size, **search)
    levels = _two_levels(scans, by, levels)
    scans = scans[scans.metadata[by].isin(levels).to_numpy()]
    rule = SupportRule(window, step, threshold, max_global_corr, measure, n_jobs)
    counter = rule.checked_counter(scans)
    totals = counter.totals()
    design = _Design.of(scans, totals > 0, by, levels, person, within)

    members = find_groups(counter, query).members
    measured = _measured_regions(scans)[:, members].all(axis=2)
    pooled = design.mean(counter.group_units(members), totals[:, None] * measured)
    kinds = np.where(group_sizes(members) > 2, 0, 1)
    regions = named_groups(members, scans.regions)
    if static:
        pairs = np.column_stack(
            pair_columns(np.arange(count_pairs(scans.n_regions)), scans.n_regions)
        )
        correlations = np.array(
            map_threads(partial(whole_scan_correlations, scans), range(len(scans)), n_jobs)
        )
        weights = totals[:, None] * ~np.isnan(correlations)
        pooled = np.hstack([pooled, design.mean(np.nan_to_num(correlations) * weights, weights)])
        kinds = np.concatenate([kinds, np.full(len(pairs), 2)])
        regions = np.concatenate([regions, named_groups(pairs, scans.regions)])

    table = pd.DataFrame(
        {
            "kind": np.array(["group", "dynamic pair", "static pair"], dtype=object)[kinds],
            "regions": regions,
            "size": np.fromiter(map(len, regions), dtype=np.int64),
            f"mean_{levels[0]}": pd.DataFrame(pooled[design.first]).mean().to_numpy(),
            f"mean_{levels[1]}": pd.DataFrame(pooled[~design.first]).mean().to_numpy(),
        }
        | design.test(pooled, n_permutations, np.random.default_rng(random_state))
    )
    table = table.iloc[np.lexsort((-table["difference"].abs(), kinds))].reset_index(drop=True)
    table.attrs = {"n_regions": scans.n_regions, "paired": design.paired}
    return table


def _measured_regions(scans: Scans) -> Array:
    """(scans, regions + 1): whether each region varies. The last column answers for padding."""
    varies = np.ones((len(scans), scans.n_regions + 1), dtype=bool)
    for scan, values in enumerate(scans):
        if len(kept := values[~scans.censor[scan]]):
            varies[scan, :-1] = np.fmax.reduce(kept) > np.fmin.reduce(kept)
    return varies


def _column(scans: Scans, name: str) -> pd.Series:
    if not isinstance(scans, Scans) or name not in scans.metadata:
        present = list(scans.metadata) if isinstance(scans, Scans) else []
        raise ValueError(f"The scans' metadata has no column {name!r}, only {present}.")
    return scans.metadata[name]


def _two_levels(scans: Scans, by: str, levels: Sequence[Hashable] | None) -> list[Hashable]:
    labels = _column(scans, by).dropna().unique().tolist()
    present = sorted(labels, key=lambda label: (isinstance(label, str), label))
    chosen = present if levels is None else list(levels)
    if len(chosen) != 2 or len(set(chosen) & set(present)) != 2:
        raise ValueError(f"levels must name two of the labels in {by!r}, which are {present[:10]}.")
    return chosen


def _codes(scans: Scans, names: list[str]) -> Array:
    """A number for each combination of the metadata columns ``names``."""
    for name in names:
        if _column(scans, name).isna().any():
            raise ValueError(f"The metadata column {name!r} has missing values.")
    return np.asarray(scans.metadata.groupby(names, sort=False, observed=True).ngroup())


class _Design(NamedTuple):
    """A row for each person and label. Labels are exchangeable within a stratum."""

    scans: sparse.csr_array  # (rows, scans) ones
    first: Array  # (rows,) whether the row has the first label
    strata: Array  # (rows,) ascending: the person if paired, else the site
    paired: bool

    @classmethod
    def of(
        cls, scans: Scans, usable: Array, by: str, levels: list[Hashable], person: str | None,
        within: str | None,
    ) -> "_Design":  # fmt: skip
        """Find the design from the metadata of the ``usable`` scans."""
        sites = named_like(scans.metadata, SITES)
        ids = [person] if person else named_like(scans.metadata, PEOPLE)[:1]
        if within != "site":
            if ids and not person and not within and repeated_across(scans.metadata, ids[0], sites):
                raise ValueError(
                    f"The labels in {ids[0]!r} repeat across {sites}. Pass person={ids[0]!r} if "
                    "they are the same people, or else a column that tells them apart."
                )
            sites = [within] if within else []
        table = pd.DataFrame(
            {
                "site": _codes(scans, sites) if sites else 0,
                "person": _codes(scans, ids) if ids else np.arange(len(scans)),
                "first": (scans.metadata[by] == levels[0]).to_numpy(bool),
            }
        )[usable]
        # Sites often number their people alike, so a person is a label within a site.
        people = table.groupby(["site", "person"])
        both = people["first"].transform("nunique") == 2
        paired = bool(both.any())
        if paired and not both.all():
            lone = table[~both].groupby(["site", "person"]).ngroups
            message = (
                f"{lone} of {people.ngroups} people lack one label of {by!r} and are left out."
            )
            warnings.warn(message, stacklevel=3)
        table["stratum"] = people.ngroup() if paired else table["site"]
        table = table[both] if paired else table
        grouped = table.groupby(["stratum", "person", "first"])
        rows = grouped.size().index.to_frame(index=False)
        strata = pd.factorize(rows["stratum"])[0]
        if not (rows.groupby("stratum")["first"].nunique() == 2).any():
            raise ValueError(
                f"No {' and '.join(sites) or 'site'} has both labels of {by!r}, so their effects "
                "cannot be told apart. "
                "Pass within=None to compare the sites themselves."
            )
        if len(rows) - strata.max() - 2 < 1:
            raise ValueError(f"There are too few people to compare the labels of {by!r}.")
        entries = np.ones(len(table)), (grouped.ngroup().to_numpy(), table.index.to_numpy())
        pooling = sparse.csr_array(entries, shape=(len(rows), len(scans)))
        return cls(pooling, rows["first"].to_numpy(), strata, paired)

    def mean(self, sums: Array, weights: Array) -> Array:
        """Pool (scans, columns) ``sums`` to a ratio for each row; NaN where it has no weight."""
        with np.errstate(invalid="ignore"):
            return np.asarray((self.scans @ sums) / (self.scans @ weights))

    def _by_stratum(self, values: Array) -> Array:
        starts = np.flatnonzero(np.diff(self.strata, prepend=-1))
        return np.asarray(np.add.reduceat(values, starts, axis=0, dtype=np.float64))

    def _centred(self, values: Array) -> Array:
        """``values`` less their stratum's mean, and 0 where they are missing."""
        counts = self._by_stratum(~np.isnan(values)).clip(1)
        means = self._by_stratum(np.nan_to_num(values)) / counts
        return np.asarray(np.nan_to_num(values - means[self.strata], copy=False))

    def test(
        self, values: Array, n_permutations: int, rng: np.random.Generator
    ) -> dict[str, Array]:
        """Regress each column on the label and the strata; paired, that is the paired t-test."""
        label, centred = self._centred(self.first[:, None] * 1.0)[:, 0], self._centred(values)
        spread = np.linalg.norm(centred, axis=0)
        spread[spread <= 1e-12] = np.inf
        present = ~np.isnan(values)
        counts, firsts = self._by_stratum(present), self._by_stratum(present & self.first[:, None])
        label_squares = (firsts * (counts - firsts) / counts.clip(1)).sum(axis=0)
        with np.errstate(divide="ignore", invalid="ignore"):
            difference = label @ centred / np.where(label_squares > 0, label_squares, np.nan)
            partial_r = (difference * np.sqrt(label_squares) / spread).clip(-1, 1)
            freedom = (counts - 1).clip(0).sum(axis=0) - 1
            t = partial_r * np.sqrt(freedom / (1 - partial_r**2))
        # On this scale, which no label enters, t rises with the product of a column and the labels.
        centred /= spread * np.linalg.norm(label)
        order = np.argsort(self.strata + rng.random((n_permutations, len(label))), axis=1)
        shuffled, maxima = label[order], np.zeros(n_permutations)
        for part in blocks(centred.shape[1], 2**22 // n_permutations):
            maxima = np.maximum(maxima, np.abs(shuffled @ centred[:, part]).max(axis=1))
        p_values = corrected_p(abs(label @ centred), maxima)
        return {"difference": difference, "t": t, "p_corrected": p_values}
