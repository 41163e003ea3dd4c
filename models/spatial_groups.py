"""Population maps under ``spatial=``: planted effects, real maps, and real maps made null.

Name parts to run only those: ``random_signs``, ``peaks``, ``own_maps``, ``prediction``.
"""

import sys

import nibabel
import numpy as np
import pandas as pd
from scipy import ndimage, stats

from bayes_fmri import Graph
from bayes_fmri.models import HierarchicalNormal
from benchmarks.datasets import data_folder, load_arrays
from benchmarks.harness import report
from benchmarks.spatial import Brain
from models import spatial_cerebellum

GRID = np.indices((24, 24)).reshape(2, -1).T.astype(float)
RADIUS = np.linalg.norm(GRID - 12, axis=1)
SHAPES = {
    "disc": 0.8 * (RADIUS <= 3),
    "weak disc": 0.35 * (RADIUS <= 4),
    "bump": 0.8 * np.exp(-(RADIUS**2) / 8),
    "narrow bump": 0.8 * np.exp(-(RADIUS**2) / 6),
    "faint disc": 0.2 * (RADIUS <= 4),
    "empty": 0 * RADIUS,
}
WIDTHS = (0, 4, 6, 8, 10, 12, 16, 20, 24, 32, 48)
FLIPS = 60


def t_test(maps):
    """The discoveries of a one-sided t test at each voxel."""
    p_values = stats.ttest_1samp(maps, 0, alternative="greater").pvalue
    return stats.false_discovery_control(np.nan_to_num(p_values, nan=1)) <= 0.05


def group_map(model):
    result = model.contrast(alternative="greater")
    return (result[name].to_numpy() for name in ("mean", "sd", "discovery"))


def planted_study(shape, seed, smoothing, spread=0.0):
    """Twelve people with six trials each, whose effects' sizes have an SD of ``spread``."""
    rng, person = np.random.default_rng(seed), np.repeat(np.arange(12), 6)
    noise = rng.normal(size=(84, 24, 24))
    smooth = ndimage.gaussian_filter(noise, (0, smoothing, smoothing), mode="wrap")
    own, noise = np.split(smooth.reshape(84, -1) * noise.std() / smooth.std(), [12])
    theta = SHAPES[shape] * rng.normal(1, spread, (12, 1)) + 0.3 * own
    X = theta[person] + noise
    return HierarchicalNormal(spatial=Graph.from_coords(GRID)).fit(X, person), X, theta


def planted(shape, seed, smoothing=0.0):
    (model, X, _), truth = planted_study(shape, seed, smoothing), SHAPES[shape]
    mean, sd, found = group_map(model)
    covered = abs(mean - truth) < 1.96 * sd
    return {
        "covered at the peak": covered[truth >= 0.7 * truth.max()].mean(),
        "covered among the found": covered[found].mean() if found.any() else np.nan,
        "error over the mean's": np.mean((mean - truth) ** 2) / np.mean((X.mean(0) - truth) ** 2),
        "found": found.sum(),
        "false share": (found & (truth < 0.01)).sum() / max(found.sum(), 1),
        "found by t tests": t_test(X.reshape(12, 6, -1).mean(axis=1)).sum(),
    }


def people(shape, seed, smoothing, spread):
    """Each person's own map, under the adaptive priors and under the stationary ones."""
    (model, _, theta), truth = planted_study(shape, seed, smoothing, spread), SHAPES[shape]
    row, peak = {}, truth >= 0.7 * truth.max()
    for name, estimate in (
        ("", model.spatial_.population),
        ("stationary ", model.spatial_.estimate),
    ):
        errors = estimate("theta") - theta
        covered = abs(errors) < 1.96 * estimate("theta_sd")
        row |= {f"{name}peak": covered[:, peak].mean(), f"{name}whole map": covered.mean()}
        row[f"{name}squared error"] = np.mean(errors**2)
    return row


def emotion():
    mask = nibabel.load(data_folder() / "emotion_regulation" / "mask.nii.gz")
    return load_arrays("emotion_regulation")["X"], mask


def ten_predict_the_rest(maps, mask, seed):
    """Squared errors, and how often the others' mean is within what both sides' SDs allow."""
    ten, rest = np.split(np.random.default_rng(seed).permutation(maps), [10])
    brain, target = Brain(mask.get_fdata(), np.array(mask.header.get_zooms())), rest.mean(axis=0)
    model = HierarchicalNormal(spatial=Graph.from_mask(mask)).fit(ten, np.arange(10))
    result = model.contrast(alternative="greater")
    estimates = {"adaptive": result["mean"].to_numpy(), "zeros": 0}
    estimates["stationary"] = model.spatial_.estimate("mu")[0]
    estimates |= {f"{width} mm": brain.smooth(ten.mean(axis=0), width) for width in WIDTHS}
    allowed = 1.96 * np.hypot(result["sd"].to_numpy(), stats.sem(rest))
    return {name: np.mean((values - target) ** 2) for name, values in estimates.items()} | {
        "covered": np.mean(abs(estimates["adaptive"] - target) <= allowed),
        "found": int(result["discovery"].sum()),
        "found by t tests": t_test(ten).sum(),
    }


def flipped(maps, graph, seed):
    """Ten people's maps with random signs, so that every population effect is null."""
    rng = np.random.default_rng(seed)
    maps = rng.permutation(maps)[:10] * rng.choice([-1, 1], (10, 1))
    mean, sd, found = group_map(HierarchicalNormal(spatial=graph).fit(maps, np.arange(10)))
    return {
        "maps with a discovery": found.any(),
        "by t tests": t_test(maps).any(),
        "covered": np.mean(abs(mean) <= 1.96 * sd),
        "error over the mean's": np.mean(mean**2) / np.mean(maps.mean(axis=0) ** 2),
    }


def averaged(name, rows):
    return {"case": name, **pd.DataFrame(rows).astype(float).mean()}


def random_signs():
    maps, mask = spatial_cerebellum.load()
    maps, graph = maps.mean(axis=0), Graph.from_mask(mask)
    pairs = [np.random.default_rng(seed).choice(29, 2, replace=False) for seed in range(FLIPS)]
    nulls = [flipped(maps[:, a] - maps[:, b], graph, k) for k, (a, b) in enumerate(pairs)]
    rows, (maps, mask) = [averaged("cerebellum", nulls)], emotion()
    graph = Graph.from_mask(mask)
    slab = np.flatnonzero(abs(graph.voxels[:, 2] - 21) <= 1)
    nulls = [flipped(maps[:, slab], graph.subgraph(slab), seed) for seed in range(FLIPS)]
    report("Random signs", [*rows, averaged("emotion, 3 slices", nulls)])


def peaks():
    rows = [
        averaged(f"{shape}, noise SD {width} voxels", [planted(shape, k, width) for k in range(30)])
        for width in (0, 0.8)
        for shape in SHAPES
    ]
    report("Planted effects on 24 x 24 voxels", rows)


def own_maps():
    rows = [
        averaged(
            f"{shape}, spread {spread}, noise SD {width} voxels",
            [people(shape, k, width, spread) for k in range(15)],
        )
        for width in (0, 0.8)
        for shape, spread in (("bump", 0), ("bump", 1), ("empty", 0))
    ]
    report("Coverage of each person's map", rows)


def prediction():
    splits = [ten_predict_the_rest(*emotion(), seed) for seed in range(100, 108)]
    rows = [averaged(number, [row]) for number, row in enumerate(splits)]
    report("emotion_regulation: ten people predict twenty", [*rows, averaged("mean", splits)])


if __name__ == "__main__":
    for part in (random_signs, peaks, own_maps, prediction):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
