"""Time both miners beside NumPy baselines and teneto, and check that the answers agree."""

import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import numpy as np

from bayes_fmri.data import simulate_scans
from bayes_fmri.mining import lamina, mine_groups
from benchmarks.datasets import load_scans
from benchmarks.harness import peak_megabytes, report, seconds
from mining.baselines import numpy_groups, numpy_lamina


def race(name, ours, baseline, found):
    fast, slow = seconds(ours, 7), seconds(baseline, 2, warm=False)
    return {
        "input": name,
        "rows": found,
        "NumPy (ms)": 1e3 * slow,
        "ours (ms)": 1e3 * fast,
        "ratio": slow / fast,
        "one thread (ms)": 1e3 * seconds(partial(ours, n_jobs=1), 5),
        "peak (MB)": peak_megabytes(ours),
    }


def race_groups(name, scans, *settings):
    ours, baseline = partial(mine_groups, scans, *settings), partial(numpy_groups, scans, *settings)
    found, expected = (
        set(zip(t["regions"], t["support"], strict=True)) for t in (ours(), baseline())
    )
    assert found == expected, name
    return race(name, ours, baseline, len(found))


def race_lamina(name, values, *settings):
    ours, baseline = partial(lamina, values, *settings), partial(numpy_lamina, values, *settings)
    found = ours().drop(columns="scan")
    assert np.array_equal(found, baseline()), name
    return race(name, ours, baseline, len(found))


def noise(n_scans, n_volumes, n_regions, smoothing):
    simulated = simulate_scans(n_scans, n_volumes, n_regions, smoothing=smoothing, random_state=0)
    return list(simulated.scans)


def race_teneto(values):
    """teneto returns every window's correlation matrix, which is where mining only begins."""
    # teneto 0.5 imports a module that nilearn has since renamed.
    sys.modules.setdefault("nilearn.input_data", import_module("nilearn.maskers"))
    from teneto.timeseries import derive_temporalnetwork

    settings = {"method": "slidingwindow", "windowsize": 25, "dimord": "time,node", "report": False}
    slow = seconds(lambda: derive_temporalnetwork(values, dict(settings)), 1, warm=False)
    ours = {
        "mine_groups, step 1": partial(mine_groups, values, 25, 1),
        "lamina": partial(lamina, values),
    }
    times = {name: seconds(call) for name, call in ours.items()}
    return [
        {"call": name, "teneto (ms)": 1e3 * slow, "ours (ms)": 1e3 * fast, "ratio": slow / fast}
        for name, fast in times.items()
    ]


if __name__ == "__main__":
    cni = list(load_scans("cni_aal"))
    rest = list(load_scans("song_rest_task", "rest1"))
    report(
        "mine_groups (window 30, threshold 0.7)",
        [
            race_groups("cni_aal, step 5, support 250", cni, 30, 5, 0.7, 250),
            race_groups("cni_aal, step 1, support 1,250", cni, 30, 1, 0.7, 1250),
            race_groups("song rest1 (27 x 600 x 25), step 5", rest, 30, 5, 0.7, 150),
            race_groups("one scan, 400 x 10, step 1", noise(1, 400, 10, 11), 30, 1, 0.7, 60),
            race_groups("10 x 1,200 x 400, step 5", noise(10, 1200, 400, 3), 30, 5, 0.7, 10),
            race_groups("2,000 x 130 x 12, step 5", noise(2000, 130, 12, 3), 30, 5, 0.7, 400),
        ],
    )
    usual = noise(1, 1500, 90, 5)[0]
    report(
        "lamina, all pairs (min_length 25, threshold 0.7)",
        [
            race_lamina("1,500 x 90, white", noise(1, 1500, 90, 1)[0], 25, 0.7),
            race_lamina("1,500 x 90, smoothed over 5", usual, 25, 0.7),
            race_lamina("1,500 x 90, smoothed over 11", noise(1, 1500, 90, 11)[0], 25, 0.7),
            race_lamina("song rest1, first scan (600 x 25)", rest[0], 25, 0.7),
            race_lamina("cni_aal, first scan (128 x 116)", cni[0], 25, 0.7),
            race_lamina("1,500 x 285, smoothed over 5", noise(1, 1500, 285, 5)[0], 25, 0.7),
            race_lamina("50,000 x 10, smoothed over 5", noise(1, 50_000, 10, 5)[0], 25, 0.7),
        ],
    )
    if find_spec("teneto"):
        report("Sliding windows of 25 at 1,500 x 90", race_teneto(usual))
