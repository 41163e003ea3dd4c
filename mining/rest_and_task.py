"""Two rest runs against each other, and rest against task, in the data of Song et al. (2023)."""

import matplotlib.pyplot as plt

from bayes_fmri import Scans, mining, plotting
from benchmarks.datasets import load_scans
from benchmarks.harness import report

SETTINGS = {"window": 30, "step": 5, "threshold": 0.7}
KINDS = {"static pair": 2, "dynamic pair": 2, "group": 3}


def retest(first, second):
    """The median over features of the correlation between people's two runs."""
    pairs = mining.mine_groups(first, **SETTINGS, min_support=150, max_size=2)
    triples = mining.mine_groups(first, **SETTINGS, min_support=150, min_size=3)
    features = mining.TransientFeatures(**SETTINGS, features=("pairs", "intervals", "static"))
    r = mining.retest_correlation(features.fit_transform(first), features.transform(second))
    rows = [
        (f"{kind}, frequent pairs", r[[f"{kind}({a}, {b})" for a, b in pairs["regions"]]])
        for kind in ("static", "pair", "occupancy", "count", "longest_duration")
    ]
    supports = (mining.group_support(run, triples, **SETTINGS) for run in (first, second))
    rows.append(("support, frequent triples", mining.retest_correlation(*supports)))
    return [{"feature": name, "number": len(r), "median r": r.median()} for name, r in rows]


def significance(runs):
    for null in "stationary", "gaussian", "shuffled_windows":
        row = {"null": null}
        for name, scans in runs.items():
            groups = mining.mine_groups(
                scans, **SETTINGS, min_support=150, null=null, random_state=0
            )
            row[name] = f"{(groups[f'p_{null}'] <= 0.05).sum()} of {len(groups)}"
            row[f"{name} support / expected"] = groups["support"].sum() / groups["expected"].sum()
        yield row


def rest_against_task(rest, task):
    both = Scans.concatenate([rest, task])
    levels = both.metadata["condition"].unique()
    return mining.compare_support(
        both, "condition", **SETTINGS, min_support=20, levels=levels, random_state=0
    )


if __name__ == "__main__":
    runs = {run: load_scans("song_rest_task", run) for run in ("rest1", "rest2")}
    tasks = [load_scans("song_rest_task", run) for run in ("gradCPTface", "gradCPTscene")]
    found = [mining.mine_groups(scans, **SETTINGS, min_support=150) for scans in runs.values()]
    report("Groups of rest1 and rest2", mining.group_overlap(*found))
    report("Test-retest correlation over 27 people", retest(*runs.values()))
    report("Groups significant at 5%", list(significance(runs)))

    tables = list(map(rest_against_task, runs.values(), tasks))
    tables.append(rest_against_task(*runs.values()))
    names = ("rest1 - face", "rest2 - scene", "rest1 - rest2")
    curves, rows = {}, []
    for kind, size in KINDS.items():
        own = [table[table["kind"] == kind] for table in tables]
        curves[kind] = mining.top_overlap(*own[:2], size)[:60]
        counts = [f"{(table['p_corrected'] <= 0.05).sum()} of {len(table)}" for table in own]
        shared = {"top 20 shared": curves[kind]["overlap"][19]}
        rows.append({"kind": kind} | dict(zip(names, counts, strict=True)) | shared)
    report("Differences significant at 5%, family-wise", rows)

    figure, axes = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
    ranked = [
        mining.mine_groups(scans, **SETTINGS, min_support=1, max_size=3) for scans in runs.values()
    ]
    sizes = {"pairs": 2, "triples": 3}
    plotting.plot_overlap(
        {k: mining.top_overlap(*ranked, n)[:60] for k, n in sizes.items()}, ax=axes[0]
    )
    plotting.plot_overlap(curves, ax=axes[1])
    axes[0].set_title("Support: rest1 and rest2", pad=26)
    axes[1].set_title("Rest minus task: two independent contrasts", pad=26)
    figure.savefig("docs/figures/mining_overlap.png", dpi=80)
