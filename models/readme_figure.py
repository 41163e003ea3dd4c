"""The README's picture, by the README's example."""

from bayes_fmri import learning_curve
from bayes_fmri.data import simulate_study
from bayes_fmri.models import HierarchicalLDA

if __name__ == "__main__":
    study = simulate_study(random_state=0)
    curve = learning_curve(HierarchicalLDA(), study.X, study.y, cv=2, incremental=True)
    print(curve)
    curve.plot().savefig("docs/figures/learning_curve.png", dpi=90)
