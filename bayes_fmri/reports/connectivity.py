"""Mined groups and intervals, beside the static correlations that could explain them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import evenly
from bayes_fmri.data.scans import Scans
from bayes_fmri.mining.correlation import static_correlation
from bayes_fmri.mining.search import DEFAULT_SUPPORT
from bayes_fmri.mining.settings import check_thresholds, read_length
from bayes_fmri.reports import figures
from bayes_fmri.reports.page import (
    CONNECTIVITY,
    DESIGN,
    DIAGNOSTICS,
    METHODS,
    MODEL,
    SUMMARY,
    Heading,
    Listing,
    Page,
    as_text,
    listed,
)

_MOST_GROUPS, _MOST_SCANS, _MOST_REGIONS = 15, 100, 500
_FILTERS = (
    *("max_size", "top_k", "containing", "max_gap"),
    *("max_static_corr", "max_pair_support", "max_global_corr"),
)
_PHASES = "surrogates with randomised phases (Prichard and Theiler 1994)"
_NULLS = {
    "p_stationary": f"{_PHASES}, adjusted for heavy tails and corrected for the whole search",
    "p_gaussian": f"{_PHASES}, corrected for the whole search",
    "p_shuffled_windows": "shuffles of the windows, a liberal test with no correction",
}


def group_names(groups: pd.DataFrame) -> list[str]:
    """``a + b``, or for two opposed camps ``a + b against c``."""
    camps = groups["opposed"] if "opposed" in groups else [()] * len(groups)
    return [
        " + ".join(map(str, regions[: len(regions) - len(camp)]))
        + (" against " + " + ".join(map(str, camp)) if camp else "")
        for regions, camp in zip(groups["regions"], camps, strict=True)
    ]


def add_groups(page: Page, groups: pd.DataFrame, scans: Scans | None) -> None:
    """What ``mine_groups`` found."""
    settings, n_windows = groups.attrs["settings"], groups.attrs["n_windows"]
    test = next((name for name in _NULLS if name in groups), None)
    largest = f" of up to {groups['size'].max()} regions" * bool(len(groups))
    page.add(SUMMARY, f"{len(groups):,} groups{largest} were found in {n_windows:,} windows.")
    page.add(DESIGN, "The scans were mined together, whoever gave them. No window spans two.")
    page.add(MODEL, words := " ".join(_group_methods(settings)).strip())
    page.add(METHODS, words)
    if test:
        page.add(SUMMARY, f"Of these, {(groups[test] <= 0.05).sum():,} beat the null at p ≤ 0.05.")
        page.add(METHODS, f"Support was compared with {settings['n_surrogates']} {_NULLS[test]}.")
    else:
        page.add(SUMMARY, "They were not tested against surrogates: steady correlation counts too.")
        page.add(METHODS, "Support was not tested against a null model.")
    if groups.empty:
        return

    larger = groups[groups["size"] > 2]
    top = (larger if len(larger) else groups).head(_MOST_GROUPS)
    caption = f"The best-supported {'groups of three or more' if len(larger) else 'pairs'}."
    # Long names are shortened, so only the numbers may tell two groups apart.
    names = [f"{row}: {name}" for row, name in zip(top.index, group_names(top), strict=True)]
    fractions = pd.Series(top["fraction"].to_numpy(), names)
    expected = top["expected"] * top["fraction"] / top["support"] if test else None
    caption += " A mark is the support that the surrogates give." * bool(test)
    picture = figures.bars(
        fractions.rename(f"fraction of {settings['measure']}"), caption, expected
    )
    page.add(CONNECTIVITY, Heading("Groups"), picture, file="groups.png")
    if test:
        top = groups.assign(excess=groups["expected"] - groups["support"])
        top = top.nsmallest(_MOST_GROUPS, [test, "excess"]).drop(columns="excess")
        caption = "The groups that most exceed their surrogates."
    table = top.drop(columns="opposed", errors="ignore").assign(regions=group_names(top))
    if scans is not None:
        static = _static(scans, list(dict.fromkeys(r for own in top["regions"] for r in own)))
        weakest = [static.loc[[*own], [*own]].abs().min(axis=None) for own in top["regions"]]
        table["static |r|"] = weakest
        caption += " Static |r| is that of a group's weakest pair over whole scans"
        caption += f" (in {_MOST_SCANS} of them)." if len(scans) > _MOST_SCANS else "."
    page.add(CONNECTIVITY, Listing(caption, table.rename_axis("group")))
    sizes = groups.groupby("size")["fraction"].agg(groups="size", highest_fraction="max")
    page.add(CONNECTIVITY, Listing("Groups by their number of regions.", sizes))
    if scans is not None and scans.n_regions <= _MOST_REGIONS and (groups["size"] == 2).any():
        page.add(CONNECTIVITY, _pair_matrix(groups[groups["size"] == 2], scans))


def add_intervals(page: Page, intervals: pd.DataFrame) -> None:
    """What ``lamina`` or ``correlated_intervals`` found."""
    settings, lengths = intervals.attrs["settings"], intervals["stop"] - intervals["start"]
    kind = "disjoint maximal intervals of greatest total length (LAMINA; Atluri 2014)"
    kind = kind if settings["disjoint"] else "maximal intervals (Atluri 2014)"
    least, rule = _length(settings["min_length"]), _rule(settings["threshold"], settings["below"])
    page.add(SUMMARY, f"{len(intervals):,} intervals of at least {least} were found.")
    page.add(
        METHODS,
        f"For pairs of regions, the {kind} were found in which every stretch of at least {least} "
        f"had {rule}.",
        _filters(settings),
    )
    if len(intervals):
        pairs = lengths.groupby([intervals["region_a"], intervals["region_b"]], sort=False)
        table = pairs.agg(intervals="size", volumes="sum", longest="max")
        page.add(
            CONNECTIVITY,
            Heading("Intervals"),
            Listing("Pairs, by their intervals' total length.", table.nlargest(10, "volumes")),
            figures.histogram(lengths, "volumes", "The lengths of all intervals."),
        )


def add_scan_checks(page: Page, scans: Scans) -> None:
    """Censoring, and the signal that all regions share: both move the support of every group."""
    some = evenly(np.arange(len(scans)), 10 * _MOST_SCANS)
    shared = [_mean_correlation(scans[int(n)][~scans.censor[n]]) for n in some]
    caption = "A scan in which all regions move together, as with motion, supports every group."
    page.add(DIAGNOSTICS, figures.histogram(shared, "a scan's mean r over all pairs", caption))
    if any(censored := [mask.mean() for mask in scans.censor]):
        caption = "No window holds a censored volume."
        page.add(DIAGNOSTICS, figures.histogram(censored, "share of a scan censored", caption))


def _mean_correlation(values: Any) -> float:
    """From the variance of the sum of the z-scored regions, without forming the pairs."""
    values = values[:, np.ptp(values, axis=0) > 0] if len(values) else values[:, :0]
    if (n := values.shape[1]) < 2:
        return np.nan
    total = (values - values.mean(axis=0)) @ (1 / values.std(axis=0))
    return float((total.var() - n) / (n * n - n))


def _static(scans: Scans, regions: list[Any]) -> pd.DataFrame:
    return static_correlation(scans[evenly(np.arange(len(scans)), _MOST_SCANS)].select(regions))


def _pair_matrix(pairs: pd.DataFrame, scans: Scans) -> Any:
    first, second = (scans.columns(pair[end] for pair in pairs["regions"]) for end in (0, 1))
    matrix, names = np.zeros((scans.n_regions,) * 2), pd.Index(scans.regions, name="region")
    matrix[first, second] = matrix[second, first] = pairs["fraction"]
    caption = "The support of each pair that was found, as a fraction."
    return figures.matrix(pd.DataFrame(matrix, names, names), caption, None)


def _group_methods(settings: Mapping[str, Any]) -> list[str]:
    window, step = _length(settings["window"]), _length(settings["step"])
    needs_none = settings["top_k"] and settings["output"] in ("all", "closed")
    least = settings["min_support"] or (None if needs_none else DEFAULT_SUPPORT)
    unit = "windows" if settings["measure"] == "windows" else "volumes"
    rule = _rule(settings["threshold"], None)
    if check_thresholds(settings["threshold"])[1]:
        rule += " between two camps of regions, and as much of the other sign within each"
    kind = {"all": "groups", "summary": "a summary of the groups"}.get(
        settings["output"], f"{settings['output']} groups"
    )
    words = [
        f"An exact search (TS-Apriori; Atluri 2014) listed {kind} of {settings['min_size']} or "
        f"more regions. Windows of {window} were moved in steps of {step}, and a window supported "
        f"a group if each of its pairs had {rule}."
    ]
    if least:
        share = f"{100 * least:g}% of the" if isinstance(least, float) else f"{least:,}"
        words.append(f"A group needed the support of {share} {unit}.")
    return [*words, _filters(settings)]


def _filters(settings: Mapping[str, Any]) -> str:
    given = [f"{name} = {settings[name]}" for name in _FILTERS if settings.get(name) is not None]
    return f"The search was run with {listed(given)}." if given else ""


def _length(length: Any) -> str:
    amount, unit = read_length(length)
    return f"{as_text(amount)} " + {"": "volumes", "s": "s", "df": "independent volumes"}[unit]


def _rule(threshold: Any, below: bool | None) -> str:
    levels, is_negative = check_thresholds(threshold)
    below = is_negative if below is None else below
    values = [-level.value if is_negative else level.value for level in levels]
    bounds = [
        f"its whole-scan r {'+' if value >= 0 else '-'} {abs(value):g} SD"
        if level.relative
        else f"{value:g}"
        for level, value in zip(levels, values, strict=True)
    ]
    graded = " (support was the mean over these)" * (len(levels) > 1)
    return f"a Pearson r of at {'most' if below else 'least'} {listed(bounds)}{graded}"
