"""Table 4.1 of Atluri (2014): planted groups, found by TS-Apriori and by three rivals."""

import numpy as np
import pandas as pd
from mlxtend.frequent_patterns import apriori

from bayes_fmri.data import simulate_scans
from bayes_fmri.mining import group_overlap, group_support, mine_groups
from benchmarks.datasets import load_scans
from benchmarks.harness import report
from mining import rivals

REPEATS = 20
PLANTED = [{0, 1, 2, 3}, {4, 5}, {6, 7}, {8, 9}]


def score(groups):
    found = [set(group) for group in groups]
    spurious = [not any(group <= planted for planted in PLANTED) for group in found]
    return {
        "recoverability": np.mean(
            [any(planted <= group for group in found) for planted in PLANTED]
        ),
        "spuriousness": np.mean(spurious or [0]),
    }


def methods(values):
    yield "TS-Apriori", mine_groups(values, 30, 1, 0.8, 60, output="maximal")["regions"]
    yield "k-means, k = 4", rivals.kmeans_groups(values, 4)
    for quantile in 0.5, 0.6, 0.7:
        yield f"Apriori on values, q = {quantile}", rivals.thresholded_groups(values, quantile, 60)
    for k in 2, 4, 6, 7, 8:
        transactions = rivals.window_clusters([values], k, 30, 1)
        yield f"Apriori on window clusters, k = {k}", rivals.maximal_itemsets(transactions, 60)


def planted():
    scans = simulate_scans(REPEATS, random_state=0).scans
    rows = pd.DataFrame(
        {"method": name} | score(found) for x in scans for name, found in methods(x)
    )
    rows["perfect"] = (rows["recoverability"] == 1) & (rows["spuriousness"] == 0)
    return rows.groupby("method", sort=False).mean().reset_index()


def real(top=20):
    """Each method's strongest triples in one rest run, judged on the other."""
    runs = [list(load_scans("song_rest_task", run).regress_global()) for run in ("rest1", "rest2")]

    def by_clusters(series, k):
        transactions = pd.DataFrame(rivals.window_clusters(series, k, 30, 10))
        itemsets = apriori(transactions, 20 / len(transactions), max_len=3, low_memory=True)
        triples = itemsets[itemsets["itemsets"].map(len) == 3].nlargest(top, "support")
        return pd.DataFrame({"regions": triples["itemsets"].map(tuple)})

    found = {
        "TS-Apriori": [mine_groups(x, 30, 10, 0.5, None, 3, min_size=3, top_k=top) for x in runs]
    }
    for k in 6, 17:  # 17 of 25 is the share of clusters that does best on planted groups.
        found[f"Apriori on window clusters, k = {k}"] = [by_clusters(x, k) for x in runs]
    return [
        {
            "method": name,
            "triples": len(first),
            "also top in rest2": group_overlap(first, second, 25)["shared"].sum(),
            "shared with TS-Apriori": group_overlap(first, found["TS-Apriori"][0], 25)[
                "shared"
            ].sum(),
            "rest2 windows with all r >= 0.5": (
                group_support(runs[1], first, 30, 10, 0.5, fraction=True).mean(axis=None)
            ),
        }
        for name, (first, second) in found.items()
    ]


if __name__ == "__main__":
    report(f"Planted groups, mean of {REPEATS} data sets", planted())
    report("The top triples of song_rest_task rest1", real())
