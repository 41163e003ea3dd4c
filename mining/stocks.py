"""The stock market case of Atluri (2014, section 4.5), on weekly closes from 2000 to 2009."""

import pandas as pd

from bayes_fmri.mining import group_support, mine_groups, static_correlation
from bayes_fmri.plotting import plot_group_correlation
from benchmarks.datasets import data_folder
from benchmarks.harness import report

INSURERS = ["AIG", "CB", "HIG"]
FILTERS = {"max_static_corr": 0.6, "max_global_corr": 0.6}


def counts(name, prices, step):
    groups = mine_groups(prices, 30, step, 0.8, 80, **FILTERS)
    return {
        "stocks": f"{prices.shape[1]}, {name}",
        "step": step,
        "windows": len(range(0, len(prices) - 29, step)),
        "kept": groups.attrs["n_windows"],
        "pairs": (groups["size"] == 2).sum(),
        "triples": (groups["size"] == 3).sum(),
        "larger": (groups["size"] > 3).sum(),
        "support of AIG, CB, HIG": group_support(
            prices, INSURERS, 30, step, 0.8, max_global_corr=0.6
        ).iloc[0, 0],
    }


if __name__ == "__main__":
    (path,) = (data_folder() / "sp500").glob("*.csv.gz")
    prices = pd.read_csv(path, index_col="date")
    complete = prices.dropna(axis=1)
    rows = [
        counts("complete", complete, 2),
        counts("gaps too", prices, 2),
        counts("complete", complete, 1),
    ]
    report("Groups of stocks (window 30, threshold 0.8, support 80)", rows)
    triples = mine_groups(complete, 30, 2, 0.8, min_size=3, top_k=3, **FILTERS)
    report("The strongest triples", triples)
    report("Whole-series r", static_correlation(prices[INSURERS]).reset_index())
    ax = plot_group_correlation(complete, INSURERS, 30, 1, 0.8)
    ax.set_xlabel("Weeks since January 2000")
    ax.figure.savefig("docs/figures/mining_stocks.png", dpi=80)
