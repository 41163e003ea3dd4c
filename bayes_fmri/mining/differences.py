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
    person: str = "subject",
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
    person, within : str
        The metadata columns that name people and sites. If there is no ``subject`` column each
        scan is a person, and if there is no ``site`` column there is one site.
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
        size of the difference.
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
    pooled = design.pool(counter.group_units(members)) / design.pool(totals[:, None])
    kinds = np.where(group_sizes(members) > 2, 0, 1)
    regions = named_groups(members, scans.regions)
    if static:
        pairs = np.column_stack(
            pair_columns(np.arange(count_pairs(scans.n_regions)), scans.n_regions)
        )
        correlations = np.array(
            map_threads(partial(whole_scan_correlations, scans), range(len(scans)), n_jobs)
        )
        weighted = design.pool(np.nan_to_num(correlations) * totals[:, None])
        pooled = np.hstack([pooled, weighted / design.pool(totals[:, None])])
        kinds = np.concatenate([kinds, np.full(len(pairs), 2)])
        regions = np.concatenate([regions, named_groups(pairs, scans.regions)])

    table = pd.DataFrame(
        {
            "kind": np.array(["group", "dynamic pair", "static pair"], dtype=object)[kinds],
            "regions": regions,
            "size": np.fromiter(map(len, regions), dtype=np.int64),
            f"mean_{levels[0]}": pooled[design.first].mean(axis=0),
            f"mean_{levels[1]}": pooled[~design.first].mean(axis=0),
        }
        | design.test(pooled, n_permutations, np.random.default_rng(random_state))
    )
    table = table.iloc[np.lexsort((-table["difference"].abs(), kinds))].reset_index(drop=True)
    table.attrs = {"n_regions": scans.n_regions, "paired": design.paired}
    return table


def _column(scans: Scans, name: str) -> pd.Series:
    if not isinstance(scans, Scans) or name not in scans.metadata:
        present = list(scans.metadata) if isinstance(scans, Scans) else []
        raise ValueError(f"The scans' metadata has no column {name!r}, only {present}.")
    return scans.metadata[name]


def _two_levels(scans: Scans, by: str, levels: Sequence[Hashable] | None) -> list[Hashable]:
    present = sorted(_column(scans, by).dropna().unique().tolist())
    chosen = present if levels is None else list(levels)
    if len(chosen) != 2 or len(set(chosen) & set(present)) != 2:
        raise ValueError(f"levels must name two of the labels in {by!r}, which are {present[:10]}.")
    return chosen


def _codes(scans: Scans, name: str | None, usual: str, otherwise: Array) -> Array:
    """A metadata column as integers. Only a column with its ``usual`` name may be absent."""
    if name is None or (name == usual and name not in scans.metadata):
        return otherwise
    if _column(scans, name).isna().any():
        raise ValueError(f"The metadata column {name!r} has missing values.")
    return pd.factorize(_column(scans, name))[0]  # type: ignore[no-any-return]


class _Design(NamedTuple):
    """A row for each person and label. Labels are exchangeable within a stratum."""

    scans: sparse.csr_array  # (rows, scans) ones
    first: Array  # (rows,) whether the row has the first label
    strata: Array  # (rows,) ascending: the person if paired, else the site
    paired: bool

    @classmethod
    def of(
        cls, scans: Scans, usable: Array, by: str, levels: list[Hashable], person: str,
        within: str | None,
    ) -> "_Design":  # fmt: skip
        """Find the design from the metadata of the ``usable`` scans."""
        table = pd.DataFrame(
            {
                "site": _codes(scans, within, "site", np.zeros(len(scans), dtype=int)),
                "person": _codes(scans, person, "subject", np.arange(len(scans))),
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
                f"No {within} has both labels of {by!r}, so their effects cannot be told apart. "
                "Pass within=None to compare the sites themselves."
            )
        if len(rows) - strata.max() - 2 < 1:
            raise ValueError(f"There are too few people to compare the labels of {by!r}.")
        entries = np.ones(len(table)), (grouped.ngroup().to_numpy(), table.index.to_numpy())
        pooling = sparse.csr_array(entries, shape=(len(rows), len(scans)))
        return cls(pooling, rows["first"].to_numpy(), strata, paired)

    def pool(self, values: Array) -> Array:
        """Sum (scans, columns) values to (rows, columns)."""
        return self.scans @ values  # type: ignore[no-any-return]

    def _centred(self, values: Array) -> Array:
        counts = np.bincount(self.strata)
        means = np.add.reduceat(values, counts.cumsum() - counts, axis=0) / counts[:, None]
        return values - means[self.strata]

    def test(
        self, values: Array, n_permutations: int, rng: np.random.Generator
    ) -> dict[str, Array]:
        """Regress each column on the label and the strata; paired, that is the paired t-test."""
        label, centred = self._centred(self.first[:, None] * 1.0)[:, 0], self._centred(values)
        spread = np.linalg.norm(centred, axis=0)
        spread[spread <= 1e-12] = np.inf
        difference = label @ centred / (label @ label)
        centred /= spread * np.linalg.norm(label)
        # t rises with this partial correlation, so the maxima can be taken on that.
        partial_r = (label @ centred).clip(-1, 1)
        order = np.argsort(self.strata + rng.random((n_permutations, len(label))), axis=1)
        shuffled, maxima = label[order], np.zeros(n_permutations)
        for part in blocks(centred.shape[1], 2**22 // n_permutations):
            maxima = np.maximum(maxima, np.abs(shuffled @ centred[:, part]).max(axis=1))
        with np.errstate(divide="ignore"):
            t = partial_r * np.sqrt((len(label) - self.strata.max() - 2) / (1 - partial_r**2))
        return {
            "difference": difference,
            "t": t,
            "p_corrected": corrected_p(abs(partial_r), maxima),
        }
