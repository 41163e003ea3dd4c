"""From the files of the Haxby slice to leave-one-run-out accuracy, beside scikit-learn."""

from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression

from bayes_fmri import cross_validate, read_trials
from bayes_fmri.models import HierarchicalGNB, HierarchicalLDA
from benchmarks.datasets import data_folder
from benchmarks.harness import report

READINGS = {
    "window=(0, 22.5)": {"window": (0, 22.5)},
    "defaults": {},
    'estimate="glm"': {"estimate": "glm"},
}
OTHERS = {
    "HierarchicalGNB": HierarchicalGNB(),
    "logistic, C = 1": LogisticRegression(),
    "Ledoit-Wolf LDA": LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto"),
}

if __name__ == "__main__":
    folder = data_folder() / "haxby_slice"
    rows = []
    for name, options in READINGS.items():
        trials = read_trials(folder, mask=folder / "mask.nii.gz", **options)
        result = cross_validate(
            HierarchicalLDA(),
            trials.X,
            trials.y,
            leave_out="run",
            baselines=OTHERS,
            n_permutations=0 if rows else 10,
        )
        accuracy = result.table["accuracy"].rename({"model": "HierarchicalLDA"})
        rows.append({"reading": name, **accuracy})
        if len(result.null_scores):
            print(f"With labels shuffled within runs: {result.null_scores.mean():.3f}")
    report("Leave-one-run-out accuracy, 8 classes", rows)
