import numpy as np
import pytest

from bayes_fmri import load
from bayes_fmri.models import DomainMixture, HierarchicalGNB
from models.mixture_planted_data import plant
from tests.mixture import naive

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def both(data):
    return (
        kind().fit(data.X, data.y, domains=data.subject)
        for kind in (DomainMixture, HierarchicalGNB)
    )


def test_one_cluster_is_the_plain_hierarchy():
    data = plant((12,), pattern=0.15, loudness=0.2)
    mixture, plain = both(data)
    assert mixture.n_clusters_ == 1
    np.testing.assert_array_equal(mixture.theta_, plain.theta_)
    for subject in (data.subject, data.subject + 6):
        found, expected = (m.predict_proba(data.X, domains=subject) for m in (mixture, plain))
        np.testing.assert_allclose(found, expected, atol=1e-9)


def test_means_match_a_dense_computation_given_the_partition():
    data = plant((4, 4, 3), 300, np.random.default_rng(0).integers(4, 7, (11, 2)))
    model = DomainMixture().fit(data.X, data.y, domains=data.subject)
    assert model.partitions_.probabilities[0] > 0.999
    tau, sigma = model.tau_[:, 0].to_series(), float(model.sigma_[0])
    expected = naive.cell_means(data.X[:, 0], data.y, data.subject, data.labels, tau, sigma)
    np.testing.assert_allclose(model.theta_[..., 0], expected, atol=1e-3)


def test_borrowing_helps_known_and_new_subjects_and_stays_calibrated():
    scores = []
    for seed in range(3):
        data = plant((12, 12), 100, 4, common=0, pattern=0.2, baseline=0.3, own=0.05, seed=seed)
        X, y, subject = data.draw(20)
        # Under other labels, the same subjects count as new.
        chances = [m.predict_proba(X, domains=subject + k) for m in both(data) for k in (0, 100)]
        scores.append([[np.mean(p.argmax(axis=1) == y), p.max(axis=1).mean()] for p in chances])
    accuracy, confidence = np.mean(scores, axis=0).T
    assert (accuracy[:2] > accuracy[2:] + 0.03).all()
    np.testing.assert_allclose(confidence[:2], accuracy[:2], atol=0.06)


def test_a_subject_who_could_be_in_either_cluster_gets_even_odds():
    data, rng = plant((6, 6), 50, 10, common=0, pattern=0, own=0.05), np.random.default_rng(0)
    effect = rng.normal(size=50)
    X = data.X + np.outer((2 * data.labels - 1)[data.subject] * (data.y - 0.5), effect)
    model = DomainMixture().fit(X, data.y, domains=data.subject)
    examples = np.tile(effect / 2, (3, 1))
    first, last, new = model.predict_proba(examples, domains=[0, 11, 99])[:, 1]
    assert first < 0.05 and last > 0.95 and abs(new - 0.5) < 0.15
    one_each = rng.normal(size=(2, 50)) + np.outer([-0.5, 0.5], effect)
    model.partial_fit(one_each, [0, 1], domains=[99, 99])
    assert model.coclustering_.sel(domain=99, other_domain=11) > 0.95
    assert model.predict_proba(examples[:1], domains=[99])[0, 1] > 0.9


def test_partial_fit_gives_the_clusters_and_means_of_a_joint_fit(tmp_path):
    data = plant((6, 6))
    joint = DomainMixture().fit(data.X, data.y, domains=data.subject)
    model = DomainMixture()
    for rows in (data.subject < 5, data.subject >= 5):
        model.partial_fit(data.X[rows], data.y[rows], domains=data.subject[rows])
    np.testing.assert_allclose(model.coclustering_, joint.coclustering_, atol=1e-6)
    np.testing.assert_allclose(model.theta_, joint.theta_, atol=1e-6)

    model.save(tmp_path / "model.nc")
    found, expected = (
        m.predict_proba(data.X, domains=data.subject + 6)
        for m in (load(tmp_path / "model.nc"), model)
    )
    np.testing.assert_array_equal(found, expected)


def test_contrasts_are_about_the_average_subject():
    mixture, plain = both(plant((9, 3)))
    assert mixture.n_clusters_ == 2
    assert mixture.contrast([1, -1]).identical(plain.contrast([1, -1]))
