"""Time of the spatial models: against SpaceNet, against conjugate gradients, and by interface.

Name parts to run only those: ``python -m models.speed_spatial spacenet interfaces``.
"""

import sys
import time
import tracemalloc
import warnings
from functools import partial

import numpy as np
from nilearn.datasets import load_mni152_brain_mask
from nilearn.decoding import SpaceNetClassifier
from scipy import sparse
from scipy.sparse.linalg import cg
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from bayes_fmri import Graph, Parcels, cross_validate
from bayes_fmri.data import simulate_study
from bayes_fmri.models import HierarchicalGNB, HierarchicalLDA, HierarchicalNormal
from benchmarks.harness import peak_megabytes, report, seconds
from benchmarks.spatial import Brain, trials
from models.spatial_cerebellum import load, rows

STUDIES = {
    "small": {"n_subjects": 8},
    "usual": {"n_subjects": 16, "voxel_size": 8},
    "ten times": {"n_subjects": 16, "voxel_size": 3.7, "n_trials": 2},
}


def timed(function):
    start = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start


def mni(size):
    return Brain(load_mni152_brain_mask(resolution=size).get_fdata(), size)


def race(name, mask, train, test):
    """Fit and predict for new subjects. Our time includes building the graph."""
    (X, y, subject), (X_new, y_new, subject_new) = train, test
    images, new_images = (Graph.from_mask(mask).to_image(values) for values in (X, X_new))
    with warnings.catch_warnings(action="ignore"):
        peer = SpaceNetClassifier(penalty="graph-net", mask=mask, n_jobs=-1)
        guess, peer_time = timed(lambda: peer.fit(images, y).predict(new_images))
    row = {"problem": name, "SpaceNet (s)": peer_time, "its accuracy": np.mean(guess == y_new)}
    # Its masker standardises the test images among themselves; our models see one at a time.
    odds = (X_new - X.mean(axis=0)) / X.std(axis=0, ddof=1) @ peer.coef_.ravel() + peer.intercept_
    row["with training scales"] = np.mean((odds > 0) == y_new)
    for label, model in (("GNB", HierarchicalGNB), ("LDA", HierarchicalLDA)):
        guess, own = timed(
            lambda model=model: (
                model(spatial=Graph.from_mask(mask)).fit(X, y, subject).predict(X_new, subject_new)
            )
        )
        row |= {f"{label} (s)": own, f"{label} ratio": peer_time / own}
        row[f"{label} accuracy"] = np.mean(guess == y_new)
    return row


def spacenet():
    (maps, mask), held_out = load(), np.tile(np.arange(24) >= 16, (2, 1))
    pair = np.random.default_rng(0).choice(29, 2, replace=False)
    problem = rows(maps[:, :, pair], ~held_out), rows(maps[:, :, pair], held_out)
    result = race("mdtb_cerebellum, {} against {}".format(*pair), mask, *problem)
    report("Against graph-net SpaceNetClassifier on both cores, 64 training examples", [result])


def whole_brain():
    results = []
    for size, unequal in ((4, True), (3, False)):
        brain, rng = mni(size), np.random.default_rng(0)
        theta = 0.4 * brain.fields(rng, (2,), 12) + 0.25 * brain.fields(rng, (20, 2), 12)
        X, y, subject = trials(theta, brain.fields(rng, (4, 20, 2), 6))
        if unequal:
            kept = rng.random(len(X)) < 0.8
            X, y, subject = X[kept], y[kept], subject[kept]
        graph = Graph.from_mask(brain.image)
        matrix = (sparse.eye_array(len(graph)) + 30 * graph.laplacian()).tocsr()
        jacobi, target = sparse.diags_array(1 / matrix.diagonal()), rng.standard_normal(len(graph))
        solves = []
        for threads in (1, None):  # The yardstick gets whichever is faster.
            with threadpool_limits(threads):
                solves.append(seconds(partial(cg, matrix, target, rtol=1e-8, M=jacobi), 2, False))
        solve = min(solves)
        tracemalloc.start()
        model, fit = timed(
            lambda g=graph, data=(X, y, subject): HierarchicalGNB(spatial=g).fit(*data)
        )
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        results.append(
            {
                "voxels": f"{len(graph):,}" + ", unequal counts" * unequal,
                "one solve (s)": solve,
                "fit (s)": fit,
                "in solves": fit / solve,
                "fit per voxel (us)": 1e6 * fit / len(graph),
                "peak MB": peak,
                "contrast (s)": timed(lambda m=model: m.contrast([1, -1]))[1],
                "32 draws (s)": timed(lambda m=model: m.spatial_.draw([1, -1], 32))[1],
            }
        )
    report("HierarchicalGNB on the MNI mask: 20 subjects, 2 classes, 4 trials of each", results)


def jobs(study, spatial):
    X, y = study.X, study.y
    decoder = partial(HierarchicalGNB, spatial=spatial)
    model = decoder().fit(X, y)
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), decoder())
    return {
        "HierarchicalNormal.fit, theta_": lambda: HierarchicalNormal(spatial=spatial).fit(X).theta_,
        "HierarchicalGNB.fit": lambda: decoder().fit(X, y),
        "HierarchicalLDA.fit": lambda: HierarchicalLDA(spatial=spatial).fit(X, y),
        "predict": lambda: model.predict(X),
        "contrast": lambda: model.contrast("{} - {}".format(*model.classes_)),
        "cross_validate a Pipeline, 2 folds": lambda: cross_validate(pipeline, X, y, cv=2),
        "500 draws at 10 voxels": lambda: model.sample(features=range(10), draws=500, chains=1),
    }


def interfaces():
    results, group_maps = [], []
    for name, settings in STUDIES.items():
        study = simulate_study(**settings, random_state=0)
        graph, size = Graph.from_mask(study.mask), "{}, {:,} x {:,}".format(name, *study.X.shape)
        own, plain = jobs(study, graph), jobs(study, None)
        parcels = HierarchicalGNB(spatial=Parcels.from_clustering(graph, 100))
        own["fit with 100 learnt parcels"] = partial(parcels.fit, study.X, study.y)
        plain["fit with 100 learnt parcels"] = plain["HierarchicalGNB.fit"]
        for job, run in own.items():
            peak = peak_megabytes(run)  # This also loads the job's kernels.
            row = {"study": size, "job": job, "seconds": timed(run)[1], "peak MB": peak}
            results.append(row | {"non-spatial (s)": seconds(plain[job], 1, name == "small")})
        ours = next(row["seconds"] for row in results if row["study"] == size)
        brain = Brain(study.mask.get_fdata(), study.mask.affine[0, 0])
        peer = timed(partial(smooth_subjects, brain, study.X))[1]
        group_maps.append(
            {"study": size, "ours (s)": ours, "smoothing (s)": peer, "ratio": peer / ours}
        )
    report("By interface", results)
    report(
        "Subject maps: HierarchicalNormal against smoothing at a cross-validated width", group_maps
    )


def smooth_subjects(brain, X):
    n_subjects = len(X.index.unique("subject"))
    repeats = X.to_numpy().reshape(n_subjects, -1, X.shape[1]).swapaxes(0, 1)
    return brain.smooth_by_cross_validation(repeats)


if __name__ == "__main__":
    warm_up = simulate_study(4, voxel_size=10, random_state=0)
    for estimator in (HierarchicalGNB, HierarchicalLDA):
        fitted = estimator(spatial=Graph.from_mask(warm_up.mask)).fit(warm_up.X, warm_up.y)
        fitted.predict(warm_up.X), fitted.contrast([1, -1])
    parts = {part.__name__: part for part in (spacenet, whole_brain, interfaces)}
    for part in sys.argv[1:] or parts:
        parts[part]()
