"""Autism against control in ABIDE, from transient features, static correlation and head motion."""

import argparse

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold

from bayes_fmri.mining import TransientFeatures, compare_support
from bayes_fmri.models import HierarchicalGNB, HierarchicalLDA
from benchmarks.datasets import load_scans
from benchmarks.harness import report

SETTINGS = {"window": "60s", "step": 4, "threshold": 0.5}
FEATURES = {
    "static correlation": {"features": "static"},
    "pair support": {"features": "pairs"},
    "1,000 learnt groups": {"features": "groups", "n_groups": 1000},
    "LAMINA occupancy at 0.7": {"features": "occupancy", "threshold": 0.7},
}


def logistic(train, y, test):
    """Ridge logistic regression, solved exactly in the span of the training rows."""
    centre = train.to_numpy().mean(axis=0)
    train, test = train.to_numpy() - centre, test.to_numpy() - centre
    values, vectors = np.linalg.eigh((train @ train.T).astype(np.float64))
    kept = values > 1e-6 * values.max()
    roots, vectors = np.sqrt(values[kept]), vectors[:, kept]
    model = LogisticRegression(max_iter=1000).fit(vectors * roots, y)
    return model.predict_proba(test @ train.T @ vectors / roots)[:, 1]


def hierarchical(model):
    return lambda train, y, test: model(effects="site").fit(train, y).predict_proba(test)[:, 1]


MODELS = {
    "logistic": logistic,
    "HierarchicalGNB": hierarchical(HierarchicalGNB),
    "HierarchicalLDA": hierarchical(HierarchicalLDA),
}


def held_out(scans, y, folds, options):
    """Each model's probability for each scan. Whatever is learnt is learnt inside the fold."""
    predicted = pd.DataFrame(0.0, index=range(len(y)), columns=list(MODELS))
    transformer, table = TransientFeatures(**SETTINGS | options), None
    for train, test in folds:
        if table is None or not transformer.row_wise:
            table = transformer.fit(scans[train]).transform(scans).astype(np.float32)
        known, unseen = table.iloc[train], table.iloc[test]
        for name, model in MODELS.items():
            predicted.loc[test, name] = model(known, y[train], unseen)
    return predicted


def gain(y, scores, reference):
    """The AUC minus the reference's, with a standard error from resampling people."""
    samples = np.random.default_rng(0).integers(len(y), size=(200, len(y)))
    gains = [roc_auc_score(y[s], scores[s]) - roc_auc_score(y[s], reference[s]) for s in samples]
    return f"{roc_auc_score(y, scores) - roc_auc_score(y, reference):+.3f} ± {np.std(gains):.3f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, help="use every nth region, for speed")
    scans = load_scans("abide_cc400")
    scans = scans.select(scans.regions[:: parser.parse_args().every])
    metadata = scans.metadata
    y = (metadata["diagnosis"] == "ASD").to_numpy()
    strata = metadata["site"] + metadata["diagnosis"]
    folds = list(StratifiedKFold(5, shuffle=True, random_state=0).split(y, strata))
    results = {name: held_out(scans, y, folds, features) for name, features in FEATURES.items()}
    static = results["static correlation"]
    results["mean of static and pair support"] = (static + results["pair support"]) / 2
    rows = [{"features": "head motion", "logistic": roc_auc_score(y, metadata["mean_fd"])}]
    for name, predicted in results.items():
        lda, reference = (table["HierarchicalLDA"].to_numpy() for table in (predicted, static))
        rows.append(
            {"features": name}
            | {model: roc_auc_score(y, scores) for model, scores in predicted.items()}
            | {"LDA gain over static": gain(y, lda, reference)}
            | {
                "LDA rank r with motion": metadata["mean_fd"].corr(
                    pd.Series(lda), method="spearman"
                )
            }
        )
    report("AUC over five folds stratified by site and diagnosis", rows)

    table = compare_support(scans, "diagnosis", **SETTINGS, top_k=20_000, random_state=0)
    counts = (table["p_corrected"] <= 0.05).groupby(table["kind"]).agg(["size", "sum"])
    report(
        "Differences significant at 5%, family-wise",
        counts.set_axis(["tested", "significant"], axis=1).reset_index(),
    )
