"""Time and memory on thousands of series and on a thousand scans, and of each option."""

import time
from functools import partial

import numpy as np

from bayes_fmri.data import simulate_scans
from bayes_fmri.mining import TransientFeatures, compare_support, group_support, lamina, mine_groups
from benchmarks.datasets import load_scans
from benchmarks.harness import peak_megabytes, report, seconds


def measure(name, function):
    """One run gives both figures, so the time includes the cost of tracing memory."""
    start = time.perf_counter()
    megabytes = peak_megabytes(function)
    return {"call": name, "seconds": time.perf_counter() - start, "peak (MB)": megabytes}


def large_inputs():
    wide = simulate_scans(1, 1200, 5000, smoothing=2, random_state=0).scans
    yield measure("mine_groups, 5,000 series x 1,200", partial(mine_groups, wide))
    yield measure("lamina, 5,000 series x 1,200", partial(lamina, wide))
    # Fifty distinct scans, repeated, are as much work as a thousand and far quicker to make.
    distinct = simulate_scans(50, 1200, 400, smoothing=3, random_state=0).scans
    for count in 100, 1000:
        scans = distinct[np.arange(count) % 50]
        yield measure(f"mine_groups, {count:,} scans of 1,200 x 400", partial(mine_groups, scans))
    yield measure("lamina, 100 of them", partial(lamina, scans[:100]))


def interfaces():
    cni = load_scans("cni_aal")
    groups = mine_groups(cni, min_support=250)

    calls = {
        "closed groups": partial(mine_groups, cni, min_support=250, output="closed"),
        "maximal groups": partial(mine_groups, cni, min_support=250, output="maximal"),
        "summary of ten": partial(mine_groups, cni, min_support=250, output="summary"),
        "top 100 triples and larger": partial(mine_groups, cni, top_k=100, min_size=3),
        "support as time": partial(mine_groups, cni, min_support=0.2, measure="time"),
        "all three filters": partial(
            mine_groups, cni, max_static_corr=0.6, max_pair_support=0.5, max_global_corr=0.6
        ),
        "group_support of 61,238 groups": partial(group_support, cni, groups),
        "lamina, all pairs": partial(lamina, cni),
        "anticorrelated groups": partial(mine_groups, cni, threshold=-0.5, top_k=100),
        "compare_support, 999 permutations": partial(compare_support, cni, "diagnosis"),
        "TransientFeatures.fit_transform": partial(TransientFeatures().fit_transform, cni),
        "the same with n_surrogates=0": partial(
            TransientFeatures(n_surrogates=0).fit_transform, cni
        ),
    }
    for name, call in calls.items():
        yield {"call": name, "seconds": seconds(call, 1)}
    test = partial(mine_groups, cni, top_k=1000, null=True, n_surrogates=19)
    yield {
        "call": "stationary test, top 1,000, 19 surrogates",
        "seconds": seconds(test, 1, warm=False),
    }


if __name__ == "__main__":
    report("cni_aal (200 scans, 116 regions)", list(interfaces()))
    report("Large inputs (default settings)", list(large_inputs()))
