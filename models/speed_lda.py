"""``HierarchicalLDA`` against a tuned logistic regression: ``python -m models.speed_lda``."""

import copy
import warnings
from functools import partial

from sklearn.linear_model import LogisticRegressionCV

from bayes_fmri.models import HierarchicalLDA
from benchmarks.harness import report, seconds
from models.decoder_tasks import abide_cc400, mdtb_cerebellum


def once(function):
    return seconds(function, repeats=1, warm=False)


def real_data():
    """Against scikit-learn's default search: ten penalties, five folds, warm starts."""
    rows = []
    for load in (mdtb_cerebellum, abide_cc400):
        task = load()
        train, test = task.splits[0]
        X, y, domains = task.X[train], task.y[train], task.domains.iloc[train]
        model = HierarchicalLDA(task.effects)
        ours = seconds(partial(model.fit, X, y, domains), repeats=2)
        peer = once(partial(LogisticRegressionCV().fit, X, y))
        predict = partial(model.predict_proba, task.X[test], task.domains.iloc[test])
        row = {"data": load.__name__, "fit, s": ours, "LogisticRegressionCV, s": peer}
        row |= {"ratio": peer / ours, "predict a fold, s": seconds(predict)}

        # A subject is half of one person's data on the cerebellum, and one scan in ABIDE.
        late = task.units[train] == task.units[train][0]
        model.fit(X[~late], y[~late], domains[~late])
        added = {"X": X[late], "y": y[late], "domains": domains[late]}
        update = seconds(lambda m=model, a=added: copy.copy(m).partial_fit(**a))
        rows.append(row | {"add a subject, s": update, "share of a fit": update / ours})
    report("Real data", rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # The peer's own deprecation and convergence notices.
    real_data()
