import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

from bayes_fmri.models import HierarchicalGNB, HierarchicalNormal
from bayes_fmri.plotting import plot_shrinkage, plot_variance_shares
from tests.hierarchy import naive
from tests.hierarchy.test_published import SCHOOLS


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize("method", ["marginal", "peb", "individual"])
def test_shrinkage_shows_own_means_and_estimates(method):
    X, y, subject = naive.simulate(0)
    model = HierarchicalGNB(method).fit(X, np.array(["$a_", "b$"])[y], subject)
    figure = plot_shrinkage(model, feature=3)
    figure.canvas.draw()
    _, own, shrunk = figure.axes[0].collections
    cells = X[:, 3].reshape(8, -1, 2).mean(axis=1)
    order = np.argsort(cells @ [1, -1])
    assert_allclose(own.get_offsets()[:, 0], (cells @ [1, -1])[order])
    assert_allclose(shrunk.get_offsets()[:, 0], (model.theta_.values[..., 3] @ [1, -1])[order])


def test_shrinkage_of_one_feature():
    ax = plot_shrinkage(HierarchicalNormal().fit(**SCHOOLS)).axes[0]
    assert_allclose(ax.collections[1].get_offsets()[:, 0], sorted(SCHOOLS["y"]))


def test_variance_shares_stack_to_one():
    X, y, table = naive.make_rows(0)
    ax = plot_variance_shares(HierarchicalGNB(effects="study/subject").fit(X, y, table)).axes[0]
    assert [patch.get_label() for patch in ax.patches][:2] == ["common", "study"]
    assert_allclose(ax.patches[-1].get_data().values, 1)
