"""Spatial priors on mdtb_cerebellum: subject maps and decoding."""

import nibabel
import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

from bayes_fmri import Graph, Parcels
from bayes_fmri.models import HierarchicalGNB, HierarchicalLDA
from benchmarks.datasets import data_folder, load_arrays
from benchmarks.harness import report
from benchmarks.spatial import WIDTHS, Brain

FOLDS = 4


def load():
    """Maps of shape (half, subject, condition, voxel), and the mask."""
    data = load_arrays("mdtb_cerebellum")
    order = np.lexsort((data["y"], data["subject"], data["run"]))
    mask = nibabel.load(data_folder() / "mdtb_cerebellum" / "mask.nii.gz")
    return data["X"][order].reshape(2, 24, 29, -1), mask


def rows(maps, chosen):
    """X, y and domains of the (half, subject) pairs marked in ``chosen``."""
    half, subject, condition = (index[chosen].ravel() for index in np.indices(maps.shape[:3]))
    domains = pd.DataFrame({"subject": subject, "run": half})
    return maps[chosen].reshape(-1, maps.shape[-1]), condition, domains


def folds():
    """Every subject's half 1 and the other subjects' half 2 train; the rest test."""
    for fold in range(FOLDS):
        test = np.zeros((2, 24), dtype=bool)
        test[1, fold::FOLDS] = True
        yield ~test, test


def map_scores(name, predicted, held_out):
    each = [
        np.corrcoef(a.ravel(), b.ravel())[0, 1] for a, b in zip(predicted, held_out, strict=True)
    ]
    explained = 1 - np.mean((predicted - held_out) ** 2) / held_out.var()
    return {"maps": name, "R2": float(explained), "correlation": np.mean(each)}


def half_one_alone(maps, brain, priors):
    first = np.arange(2)[:, None].repeat(24, axis=1) == 0
    for name, spatial in priors.items():
        theta = HierarchicalGNB(spatial=spatial).fit(*rows(maps, first)).theta_.values
        yield map_scores(name, theta, maps[1])
    smoothed = [map_scores(f"smoothing, {w} mm", brain.smooth(maps[0], w), maps[1]) for w in WIDTHS]
    for score in ("R2", "correlation"):  # The peer may pick its width on the test half.
        yield max(smoothed, key=lambda row: row[score])


def with_other_subjects(maps, model, priors):
    for name, spatial in priors.items():
        scores, theta = [], np.empty(maps.shape[1:])
        for train, test in folds():
            X, y, domains = rows(maps, test)
            fitted = model(spatial=spatial).fit(*rows(maps, train))
            proba = fitted.predict_proba(X, domains)
            scores.append([np.mean(proba.argmax(axis=1) == y), log_loss(y, proba)])
            theta[test[1]] = fitted.theta_.values[test[1]]
        accuracy, loss = np.mean(scores, axis=0)
        yield map_scores(name, theta, maps[1]) | {"accuracy": accuracy, "log loss": loss}


if __name__ == "__main__":
    maps, mask = load()
    graph = Graph.from_mask(mask)
    priors = {"non-spatial": None, "GMRF": graph, "parcels": Parcels.from_clustering(graph, 200)}
    brain = Brain(mask.get_fdata(), 3)
    report("Half 2 from half 1 alone", list(half_one_alone(maps, brain, priors)))
    del priors["parcels"]
    for model in (HierarchicalGNB, HierarchicalLDA):
        title = f"{model.__name__}: half 2 from half 1 and both halves of other subjects"
        report(title, list(with_other_subjects(maps, model, priors)))
