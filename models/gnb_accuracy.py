"""The hierarchical naive Bayes decoders, their baselines and a linear peer on real data."""

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bayes_fmri import cross_validate, learning_curve
from bayes_fmri.models import HierarchicalGNB
from benchmarks.datasets import load_arrays
from benchmarks.harness import report
from benchmarks.peers import logistic_strength

RIVALS = {
    **{
        f"{method}, {variance} variance": HierarchicalGNB(method=method, variance=variance)
        for method in ("peb", "direct")
        for variance in ("known", "unknown")
    },
    "individual": "individual",
    "pooled": "pooled",
}
LOGISTIC = {
    "logistic": make_pipeline(StandardScaler(), LogisticRegression(**logistic_strength(0.01)))
}


def with_errors(table, name):
    cells = table[name].map("{:.3f}".format) + " ± " + table[f"{name}_se"].map("{:.3f}".format)
    return cells.where(table[name].notna(), "")


def pain_trials():
    data = load_arrays("pain_trials")
    kept = data["y"] != "mid"
    X, y, subject, run = (data[name][kept] for name in ("X", "y", "subject", "run"))
    curve = learning_curve(
        HierarchicalGNB(),
        X,
        y,
        domains=subject,
        runs=run,
        n_trials=[0, 1, 4, 8],
        baselines=RIVALS | LOGISTIC,
    )
    for name in ("accuracy", "log_loss", "gain"):
        wide = with_errors(curve.table, name).unstack(sort=False).add_prefix("n = ")
        report(f"pain_trials, high against low: {name}", wide.reset_index())
    print("\nTrials per class really used:", curve.trials_used.round(2).to_dict())
    return curve


def mdtb_cerebellum():
    data = load_arrays("mdtb_cerebellum")
    second_half = data["run"] == data["run"].max()
    tests = [second_half & (data["subject"] == name) for name in np.unique(data["subject"])]
    table = cross_validate(
        HierarchicalGNB(),
        data["X"],
        data["y"],
        domains=data["subject"],
        cv=[(~test, test) for test in tests],
        baselines=RIVALS,
    ).table
    names = ("accuracy", "log_loss", "calibration_error")
    columns = pd.DataFrame({name: with_errors(table, name) for name in names})
    report("mdtb_cerebellum, 29 conditions", columns.reset_index())


if __name__ == "__main__":
    pain_trials().plot(["accuracy", "log_loss"]).savefig("docs/figures/gnb_pain.png", dpi=90)
    mdtb_cerebellum()
