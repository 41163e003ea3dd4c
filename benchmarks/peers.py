"""Peers whose settings are spelt differently by the supported versions of scikit-learn."""

from sklearn.linear_model import LogisticRegression


def logistic_strength(C):
    """Settings for ``LogisticRegression``, which takes ``alpha = 1 / C`` from version 1.10."""
    return {"alpha": 1 / C} if "alpha" in LogisticRegression().get_params() else {"C": C}
