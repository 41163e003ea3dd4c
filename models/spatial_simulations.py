"""Spatial priors against the non-spatial model and smoothing, where the truth is known."""

from itertools import product

import numpy as np
import pandas as pd

from bayes_fmri import Graph, Parcels
from bayes_fmri.models import HierarchicalGNB, HierarchicalNormal
from benchmarks.harness import report
from benchmarks.spatial import Brain, trials

SUBJECTS, REPEATS, SEEDS = 10, 4, 5
POPULATION_SD, SUBJECT_SD = 0.4, 0.25


def simulate(brain, rng, draw_effects, noise_fwhm):
    mu = POPULATION_SD * draw_effects((2,))
    theta = mu + SUBJECT_SD * draw_effects((SUBJECTS, 2))
    return mu, theta, brain.fields(rng, (REPEATS, SUBJECTS, 2), noise_fwhm)


def squared_errors(brain, effect_fwhm, noise_fwhm, seed):
    rng, graph = np.random.default_rng(seed), Graph.from_mask(brain.image)
    mu, theta, noise = simulate(
        brain, rng, lambda shape: brain.fields(rng, shape, effect_fwhm), noise_fwhm
    )
    priors = {"GMRF": graph, "non-spatial": None, "parcels": Parcels.from_clustering(graph, 200)}
    fits = {
        name: HierarchicalGNB(spatial=it).fit(*trials(theta, noise)) for name, it in priors.items()
    }
    for maps, truth, repeats in (
        ("mu", mu, (theta + noise).mean(axis=0)),
        ("theta", theta, theta + noise),
    ):
        estimates = {name: getattr(fit, f"{maps}_").values for name, fit in fits.items()}
        estimates["smoothing"] = brain.smooth_by_cross_validation(repeats)
        errors = {name: np.mean((values - truth) ** 2) for name, values in estimates.items()}
        yield {"effect FWHM": effect_fwhm, "noise FWHM": noise_fwhm, "maps": maps, **errors}


def coverage(brain):
    graph = Graph.from_mask(brain.image)
    eigenvalues, vectors = np.linalg.eigh(graph.laplacian().toarray())
    for (order, kappa), noise_fwhm in product([(1, 0.1), (2, 0.2), (3, 0.5)], (0, 6)):
        root = (kappa + eigenvalues) ** (-order / 2)
        root = (root / np.sqrt(np.mean(root**2)))[:, None] * vectors.T
        covered, learnt = [], []
        for seed in range(2 * SEEDS):
            rng = np.random.default_rng(seed)
            mu, theta, noise = simulate(
                brain,
                rng,
                lambda shape, rng=rng, root=root: rng.standard_normal((*shape, len(root))) @ root,
                noise_fwhm,
            )
            model = HierarchicalGNB(spatial=graph).fit(*trials(theta, noise))
            contrast = model.contrast([1, -1])
            score = abs(contrast["mean"] - (mu[0] - mu[1])) / contrast["sd"]
            own = abs(model.theta_ - theta) / model.spatial_.population("theta_sd").reshape(
                theta.shape
            )
            covered.append([float((values < 1.96).mean()) for values in (score, own)])
            learnt.append(model.spatial_.strengths.loc["subject:condition", ["order", "kappa"]])
        yield {
            "order": order,
            "kappa": kappa,
            "noise FWHM": noise_fwhm,
            "contrast covered": np.mean(covered, axis=0)[0],
            "theta covered": np.mean(covered, axis=0)[1],
            **pd.DataFrame(learnt).astype(float).median().add_prefix("median learnt "),
        }


def discoveries(brain, case, seed, with_prior=True, n_classes=1):
    """How many voxels are discovered around one active region, and the share that is not active.

    The region is a smooth bump or has a sharp edge. In the uneven case, subjects differ eight
    times more in another region than elsewhere.
    """
    rng, graph = np.random.default_rng(seed), Graph.from_mask(brain.image)
    places = graph.voxels - graph.voxels.mean(axis=0)
    right, left = (np.linalg.norm(places / places.max() - [x, 0, 0], axis=1) for x in (0.5, -0.5))
    bump = 0.6 + 0.6 * np.cos(np.pi * np.minimum(right / 0.6, 1))
    mu = np.outer([1, -0.5, 0][:n_classes], 0.6 * (right < 0.4) if case == "sharp" else bump)
    spread = np.where(left < 0.5, 1.2, 0.15) if case == "uneven" else SUBJECT_SD
    theta = mu + spread * brain.fields(rng, (14, n_classes), 10)
    noise = brain.fields(rng, (6, 14, n_classes), 0 if case == "sharp" else 6)
    (X, y, subject), spatial = trials(theta, noise), graph if with_prior else None
    if n_classes == 1:
        result = HierarchicalNormal(spatial=spatial).fit(X, subject).contrast()
    else:
        result = HierarchicalGNB(spatial=spatial).fit(X, y, subject).contrast("0 - 1")
    active = mu[0, result["discovery"]] > 0
    return len(active), np.sum(~active) / max(len(active), 1)


def false_discovery_rates(brain):
    for case, prior in product(("smooth", "uneven", "sharp"), ("GMRF", "non-spatial")):
        runs = [discoveries(brain, case, seed, prior == "GMRF") for seed in range(8 * SEEDS)]
        table = pd.DataFrame(runs, columns=["found", "false share"])
        yield {"case": case, "prior": prior, **table.mean(), "error": table["false share"].sem()}


if __name__ == "__main__":
    ball = Brain.ball(22)
    rows = pd.DataFrame(
        row
        for effect, noise, seed in product((12, 0), (0, 6), range(SEEDS))
        for row in squared_errors(ball, effect, noise, seed)
    )
    means = rows.groupby(["effect FWHM", "noise FWHM", "maps"], sort=False).mean().reset_index()
    report(f"Mean squared error, {ball.n_voxels:,} voxels of 3 mm", means)
    ball = Brain.ball(16)
    report(
        f"95% intervals on effects from the prior, {ball.n_voxels:,} voxels", list(coverage(ball))
    )
    report("Discoveries at an FDR of 0.05", list(false_discovery_rates(ball)))
