"""A gain of any size, in one domain or in all, at fit or at predict."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss

from bayes_fmri import Graph, models

PERSON, Y, TRIAL = np.indices((12, 2, 10)).reshape(3, -1)
OLD = PERSON < 8
DECODERS = {
    "gnb": models.HierarchicalGNB,
    "lda": models.HierarchicalLDA,
    "mixture": models.DomainMixture,
    "factors": models.SparseFactorClassifier,
    "spatial": lambda: models.HierarchicalGNB(spatial=Graph.from_coords(np.arange(60)[:, None])),
}


def maps(baseline):
    rng = np.random.default_rng(0)
    X = baseline + rng.normal(size=(len(Y), 60)) + 0.3 * rng.normal(size=(2, 60))[Y]
    return X + 0.3 * rng.normal(size=(12, 60))[PERSON]


def loss(model, X):
    return log_loss(Y[~OLD], model.predict_proba(X[~OLD], PERSON[~OLD]))


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("baseline", [0, 100])
def test_a_gain_does_no_harm(name, baseline):
    X = maps(baseline)
    clean = DECODERS[name]().fit(X[OLD], Y[OLD], PERSON[OLD])
    limit = loss(clean, X) + 0.07
    for gain in (0.01, 1.03, 1.5, 2.9, 100):
        assert loss(clean, gain * X) < limit, gain
        scaled = X * np.where(PERSON == 0, gain, 1)[:, None]
        assert loss(DECODERS[name]().fit(scaled[OLD], Y[OLD], PERSON[OLD]), X) < limit, gain
    # One newcomer's gain is 0.4% from the common one, which is within the spread of the trials.
    X *= np.random.default_rng(1).lognormal(0, 0.2, 12)[PERSON, None]
    assert loss(DECODERS[name]().fit(X[OLD], Y[OLD], PERSON[OLD]), X) < limit + 0.03


@pytest.mark.parametrize("name", ["gnb", "lda", "factors"])
def test_values_that_no_gain_explains_get_no_confidence(name):
    X = maps(100)
    model = DECODERS[name]().fit(X[OLD], Y[OLD], PERSON[OLD])
    assert model.predict_proba(X[~OLD] - 100, PERSON[~OLD]).max() < 0.75


@pytest.mark.parametrize("name", ["gnb", "lda"])
def test_the_first_subject_of_a_stream_may_be_the_odd_one(name):
    X, model = maps(100), DECODERS[name]()
    for person in range(8):
        rows = person == PERSON
        model.partial_fit(X[rows] * (1 if person else 0.01), Y[rows], domains=PERSON[rows])
    assert_allclose(model.domain_units_, [0.01] + [1] * 7, rtol=0.01)
    assert model.score(X[~OLD], Y[~OLD], domains=PERSON[~OLD]) > 0.85


def test_numbers_are_predicted_alike_from_maps_in_other_units():
    rng = np.random.default_rng(0)
    rating = rng.normal(size=len(Y))
    X = maps(0) + 0.3 * np.outer(rating, rng.normal(size=60))
    model = models.SparseFactorRegressor().fit(X[OLD], rating[OLD], PERSON[OLD])
    expected, found = (model.predict(gain * X[~OLD], PERSON[~OLD]) for gain in (1, 100))
    assert np.std(found - expected) < 0.2 * np.std(expected)


def test_a_group_difference_in_level_is_neither_removed_nor_made():
    rng, patient = np.random.default_rng(0), np.arange(40) % 2
    X = (100 + rng.normal(size=(40, 200))) * rng.lognormal(0, 0.05, (40, 1))
    found = [
        models.HierarchicalGNB().fit(X * factor[:, None], patient, np.arange(40)).contrast([-1, 1])
        for factor in (np.ones(40), 1 + 0.2 * patient)
    ]
    assert not found[0]["discovery"].any() and found[1]["discovery"].all()


@pytest.mark.parametrize("name", ["gnb", "lda", "mixture", "factors"])
def test_the_units_of_a_column_and_the_form_of_the_priors_do_not_matter(name):
    X, units = maps(1), np.random.default_rng(0).lognormal(0, 4, 60)
    found = [
        DECODERS[name]().set_params(priors=priors).fit(X[OLD] * unit, Y[OLD], PERSON[OLD])
        for unit, priors in ((1, "uniform"), (units, {1: 0.5, 0: 0.5}))
    ]
    expected = found[0].predict_proba(X, PERSON)
    assert_allclose(found[1].predict_proba(X * units, PERSON), expected, atol=1e-3)


@pytest.mark.parametrize("baseline", [0, 2, 100])
@pytest.mark.parametrize("rows", [slice(None), TRIAL == 0])
def test_a_partial_field_of_view_is_no_gain_and_hides_none(baseline, rows):
    for width, left in [(20, 0.0), (40, 1e-7), (40, 0.02), (50, 0.0), (40, np.nan)]:
        X = maps(baseline)
        X[PERSON < 2, :width] *= left
        gain = 1 if left > 1e-3 else 100  # Or the rest of the map would be an artefact.
        X[PERSON == 1] *= gain
        units = models.HierarchicalGNB().fit(X[rows], Y[rows], PERSON[rows]).domain_units_
        assert_allclose(units, [1, gain] + [1] * 10, rtol=0.3 if baseline < 100 else 0.02)


@pytest.mark.parametrize("seed", range(5))
def test_an_artefact_in_a_third_of_a_map_is_not_a_gain(seed):
    rng = np.random.default_rng(seed)
    X = 0.5 + rng.normal(size=(20, 300))
    X[0, :100] += 30
    X[1] *= 30
    units = models.HierarchicalNormal().fit(X, domains=np.arange(20)).domain_units_
    assert units[0] == 1 and 20 < units[1] < 45
