"""The default classifier's scores, calibration and handling of domains on other scales."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn.metrics import log_loss

from bayes_fmri.models import DomainMixture, HierarchicalGNB, HierarchicalLDA, HierarchicalNormal
from tests.hierarchy import naive


def test_probabilities_are_the_tempered_student_predictive():
    X, y, table = naive.make_rows(0, n_classes=3, n_features=6, missing=True)
    subject = table["subject"].to_numpy()
    model = HierarchicalGNB().fit(X, y, subject)
    predictive = model.means_fit_.predictive([(99,)], None)
    mean, variance = predictive.mean[-1], predictive.spread[-1] * predictive.noise
    scores = np.empty((len(y), 3))
    for row, seen in enumerate(~np.isnan(X)):
        for c in range(3):
            density = stats.multivariate_t(mean[c, seen], np.diag(variance[c, seen]), df=8)
            scores[row, c] = density.logpdf(X[row, seen])
    expected = special.softmax(
        model.tempering_.sharpness(np.ones(1)) * scores + np.log(model.class_prior_), axis=1
    )
    assert_allclose(model.predict_proba(X, np.full(len(y), 99)), expected, atol=1e-10)


@pytest.mark.parametrize("copies", [1, 40])
def test_confidence_matches_accuracy_when_features_are_copies(copies):
    X, y, subject = naive.simulate(0, n_subjects=60, n_trials=60, effect=0.25, tau=0.2)
    X = np.tile(X, copies)
    train = (subject < 30) & (np.arange(len(y)) % 60 < 30)
    model = HierarchicalGNB().fit(X[train], y[train], subject[train])
    for test in (~train & (subject < 30), subject >= 30):
        probabilities = model.predict_proba(X[test], subject[test])
        accuracy = (probabilities.argmax(axis=1) == y[test]).mean()
        assert abs(probabilities.max(axis=1).mean() - accuracy) < 0.05


def test_thousands_of_noise_features_give_no_confidence():
    X, y, subject = naive.simulate(0, n_trials=40, n_features=5000, effect=0.0, tau=0.0)
    train = np.arange(len(y)) % 40 < 20
    model = HierarchicalGNB().fit(X[train], y[train], subject[train])
    assert log_loss(y[~train], model.predict_proba(X[~train], subject[~train])) < np.log(2) + 0.02


@pytest.mark.parametrize("baseline", [0.0, 10_000.0])
@pytest.mark.parametrize("factor", [0.01, 100.0])
def test_a_subject_in_other_units_is_rescaled(factor, baseline):
    X, y, subject = naive.simulate(0, n_features=200, effect=0.15, tau=0.2)
    X += baseline
    clean = HierarchicalGNB().fit(X, y, subject).predict_proba(X, subject)
    X[subject == 2] *= factor
    model = HierarchicalGNB().fit(X, y, subject)
    assert_allclose(model.domain_units_, np.where(np.arange(8) == 2, factor, 1), rtol=0.08)
    assert np.abs(model.predict_proba(X, subject) - clean).mean() < 0.02


def test_an_offset_or_a_missing_class_is_no_change_of_units():
    X, y, subject = naive.simulate(0, n_features=200)
    X += 100 * y[:, None]
    X[subject == 1] += 5000
    kept = (subject != 2) | (y == 0)
    assert (HierarchicalGNB().fit(X[kept], y[kept], subject[kept]).domain_units_ == 1).all()


def test_noisy_subjects_count_for_less():
    X, y, subject = naive.simulate(0, n_trials=60, n_features=50, tau=0.05)
    X[subject < 2] += np.sqrt(3) * np.random.default_rng(1).normal(size=(120, 50))
    model = HierarchicalGNB(prior="empirical").fit(X, y, subject)
    noise = model.domain_noise_ * float((model.sigma_**2).mean())
    assert_allclose(noise, [4, 4, 1, 1, 1, 1, 1, 1], rtol=0.15)
    same = naive.indicators({"subject": subject}, y, model.tau_.effect.values)
    row_noise = model.domain_noise_[subject] * float(model.sigma_[0]) ** 2
    taus, rows = model.tau_[:, 0].to_series(), np.arange(len(y))
    mean = naive.conditional(X[:, 0], np.eye(2)[y], same, taus, row_noise, rows)[1]
    assert_allclose(model.theta_.values[subject, y, 0], mean, atol=1e-3)


def test_rows_of_shares_are_not_taken_for_repeats_of_each_other():
    shares, model = np.random.default_rng(0).dirichlet(np.ones(3), 12), HierarchicalNormal()
    for rows in np.split(shares, range(5, 12)):
        model.partial_fit(rows)
    assert model.summary()["examples"] == 12


def test_partial_fit_reaches_the_batch_estimates_and_survives_a_bad_batch():
    X, y, subject = naive.simulate(0)
    model = HierarchicalNormal()
    for label in range(8):
        model.partial_fit(X[subject == label], subject[subject == label])
    with pytest.raises(ValueError, match="numbers"):
        model.partial_fit(X[:2], ["a", "a"])
    with pytest.warns(UserWarning, match="already holds"):
        model.partial_fit(X[subject == 3][::-1], subject[subject == 3])
    assert_allclose(model.theta_, HierarchicalNormal().fit(X, subject).theta_, atol=1e-9)
    with pytest.raises(ValueError, match="pass them as domains="):
        HierarchicalGNB().partial_fit(X, y, subject)
    classifier = HierarchicalGNB().partial_fit(X, y, classes=[0, 1, 2], domains=subject)
    assert (classifier.predict_proba(X, subject)[:, 2] == 0).all()


def test_notebook_summary_keeps_labels_as_text():
    X, y, subject = naive.simulate(0)
    page = HierarchicalGNB().fit(X, np.array(["<b>", "i"])[y], subject)._repr_html_()
    assert "&lt;b&gt;" in page and "<b>" not in page and "subject levels" in page


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [HierarchicalGNB, HierarchicalLDA, DomainMixture])
def test_the_smallest_inputs_fit_quietly_or_are_refused(kind):
    X, y, subject = naive.simulate(0, n_subjects=10, n_trials=2, n_features=1)
    assert np.isfinite(kind().fit(X[:2], y[:2]).predict_proba(X)).all()
    X[subject == 0] = np.nan
    assert np.isfinite(kind().fit(X, y, subject).predict_proba(X, subject)).all()
    with pytest.raises(ValueError, match="Every value is missing"):
        kind().fit(X[:2], y[:2])


def test_calibration_examples_may_have_a_gap_in_every_feature():
    X, y, subject = naive.simulate(0, n_features=4)
    X[np.arange(len(y)), np.arange(len(y)) // 2 % 4] = np.nan
    whole, model = HierarchicalGNB().fit(X, y, subject), HierarchicalGNB()
    model.fit_statistics(model.summarize(X, y, subject), [(X, y, subject)])
    assert_allclose(model.predict_proba(X, subject), whole.predict_proba(X, subject))
    X[:, 0] = np.nan
    half = model.summarize(X[::3], y[::3], subject[::3])
    with pytest.raises(ValueError, match="among the summarised"):
        model.fit_statistics(half, [(X, y, subject)])


@pytest.mark.parametrize("kind", [HierarchicalGNB, HierarchicalLDA])
def test_shuffled_volumes_of_blocks_do_not_make_it_overconfident(kind):
    rng, block = np.random.default_rng(0), np.repeat(np.arange(6 * 32), 8)
    y, subject, held_out = block % 2, block // 32, block % 32 >= 8
    X = rng.normal(size=(len(y), 300)) + 0.6 * rng.normal(size=(6 * 32, 300))[block]
    X += 0.07 * rng.normal(size=(2, 300))[y]
    train = rng.permutation(np.flatnonzero(~held_out))
    # The subject that sorts first has independent trials.
    rows = np.vstack([X[train], rng.normal(size=(200, 300))])
    model = kind().fit(rows, np.r_[y[train], np.arange(200) % 2], np.r_[subject[train], [-1] * 200])
    chances = model.predict_proba(X[held_out], subject[held_out])
    assert chances.max(axis=1).mean() < np.mean(chances.argmax(axis=1) == y[held_out]) + 0.08
    assert log_loss(y[held_out], chances) < np.log(2) + 0.02
