"""How often ``contrast`` discovers anything in real data whose subjects' signs are flipped."""

import numpy as np

from bayes_fmri.models import HierarchicalGNB, HierarchicalNormal
from benchmarks.datasets import load_arrays
from benchmarks.harness import report

N_FLIPS = 200


def null_summaries(data, rng):
    """Contrasts of two random conditions, swapped in a random half of the subjects."""
    subject = np.unique(data["subject"], return_inverse=True)[1]
    first, second, *others = rng.permutation(np.unique(data["y"]))[:5]
    flipped = (rng.random(subject.max() + 1) < 0.5)[subject]
    y = data["y"].copy()
    y[flipped & (data["y"] == first)], y[flipped & (data["y"] == second)] = second, first
    X = data["X"][:, rng.integers(4) :: 4]
    for name, classes in (("2 classes", []), ("5 classes", others)):
        rows = np.isin(y, [first, second, *classes])
        model = HierarchicalGNB().fit(X[rows], y[rows], subject[rows])
        yield f"HierarchicalGNB, {name}", model.contrast({first: 1, second: -1})
    order = np.lexsort((data["run"], subject))
    a, b = (order[y[order] == label] for label in (first, second))
    yield "HierarchicalNormal", HierarchicalNormal().fit(X[a] - X[b], subject[a]).contrast()


if __name__ == "__main__":
    data, rng, results = load_arrays("mdtb_cerebellum"), np.random.default_rng(0), {}
    for _ in range(N_FLIPS):
        for name, summary in null_summaries(data, rng):
            outcome = summary["discovery"].any(), (summary["probability"] > 0.975).mean()
            results.setdefault(name, []).append(outcome)
    rows = []
    for name, outcomes in results.items():
        found, tail = np.mean(outcomes, axis=0)
        error = np.sqrt(found * (1 - found) / N_FLIPS)
        rows.append({"model": name, "any discovery": found, "SE": error, "P > 0.975": tail})
    report(f"{N_FLIPS} sign flips, every fourth voxel, false discovery rate 0.05", rows)
