"""Studies that ran different conditions: each keeps to its own, and borrows only what helps."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

from bayes_fmri import load, models
from bayes_fmri.models import HierarchicalGNB, HierarchicalLDA
from bayes_fmri.models.lda import borrowing
from bayes_fmri.models.lda.covariance import Metric, NoiseRoot
from tests.saving.test_round_trip import differences
from tests.transfer.studies import join, make_study, people

NESTED = {"effects": "study/subject"}
CLASSIFIERS = ["HierarchicalGNB", "HierarchicalLDA", "DomainMixture", "SparseFactorClassifier"]


def lenders(**options):
    return join(*(make_study(name, 14, "abcdef", **options) for name in "PQR"))


@cache
def fitted():
    small = make_study("small", 83)
    train = join(lenders(), people(small, 0, 3))
    return HierarchicalLDA(**NESTED).fit(*train), train, people(small, 3, 83)


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize("conditions", ["cde", "ab"])
def test_a_study_predicts_among_its_own_conditions(name, conditions, tmp_path):
    first = make_study("A", 5, "abc", own=False, n_features=12)
    second = make_study("B", 6, conditions, own=False, n_features=12)
    model = getattr(models, name)(**NESTED).fit(*join(first, people(second, 0, 4)))
    model.save(tmp_path / "model.nc")
    loaded = load(tmp_path / "model.nc")
    assert differences(loaded, model) == []
    chances = loaded.predict_proba(second[0])
    np.testing.assert_allclose(chances.sum(axis=1), 1)
    assert ((chances > 0) == np.isin(model.classes_, list(conditions))).all()
    elsewhere = model.predict_proba(second[0].rename({"B": "C"}, level="study"))
    assert (elsewhere > 0).all()


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize("others", [[], ["xy"]])
def test_a_condition_that_few_studies_ran_is_not_rare_in_those(name, others):
    def study(label, n_people, conditions):
        return make_study(label, n_people, conditions, own=False, n_features=12, effect=0.0)

    small, rest = study("B", 30, "abc"), [study(own, 4, own) for own in others]
    train = join(study("A", 30, "ab"), people(small, 0, 4), *rest)
    model, X = getattr(models, name)(**NESTED).fit(*train), people(small, 4, 30)[0]
    for one in (model, model.adapt(X)):
        np.testing.assert_allclose(one.predict_proba(X).mean(axis=0)[:3], 1 / 3, atol=0.06)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_any_site_can_meet_any_diagnosis(name):
    rng, site = np.random.default_rng(0), np.repeat(["a", "b", "c"], 30)
    y = np.where(np.arange(90) % 2, "control", np.where(site == "a", "adhd", "autism"))
    table = pd.DataFrame({"site": site, "subject": np.arange(90)})
    X = rng.normal(size=(90, 12))
    model = getattr(models, name)(effects="site").fit(X, y, domains=table)
    assert (model.predict_proba(X, table) > 0).all()


@pytest.mark.parametrize("n_features", [60, 1100])
def test_related_studies_help_a_small_one(n_features):
    options = {"n_features": n_features, "effect": 0.5 * (60 / n_features) ** 0.3}
    small = make_study("small", 83, **options)
    train, test = people(small, 0, 3), people(small, 3, 83)
    joint = HierarchicalLDA(**NESTED).fit(*join(lenders(**options), train))
    assert joint.borrows_["small"]
    assert joint.score(*test) > HierarchicalLDA(**NESTED).fit(*train).score(*test) + 0.05


@pytest.mark.parametrize("odds", [0.25, 2.0])  # The second stands for 24 lenders.
def test_unrelated_studies_do_no_harm(odds, monkeypatch):
    monkeypatch.setattr(borrowing, "_ODDS_PER_LENDER", odds)
    study = make_study("other", 90, brain=1)
    train, test = people(study, 0, 10), people(study, 10, 90)
    joint, alone = (
        HierarchicalLDA(**NESTED).fit(*rows) for rows in (join(lenders(), train), train)
    )
    assert joint.score(*test) > alone.score(*test) - 0.02


def test_noise_stays_at_chance_beside_studies_with_signal():
    study = make_study("noise", 86, effect=0.0)
    model = HierarchicalLDA(**NESTED).fit(*join(lenders(), people(study, 0, 6))).study("noise")
    X, y = people(study, 6, 86)
    assert abs(model.score(X, y) - 0.25) < 3 * (0.25 * 0.75 / len(y)) ** 0.5
    assert log_loss(y, model.predict_proba(X)) < np.log(4) + 0.05


@pytest.mark.parametrize("decoder", [HierarchicalGNB, HierarchicalLDA])
@pytest.mark.parametrize("earlier", ["P", "PQR"])
def test_a_new_study_joins_a_saved_model(decoder, earlier, tmp_path):
    old, small = join(*(make_study(name, 8) for name in earlier)), make_study("small", 20)
    first = decoder(**NESTED).fit(*old)
    first.save(tmp_path / "model.nc")
    joined = load(tmp_path / "model.nc").partial_fit(*people(small, 0, 4))
    # Earlier studies that have borrowed from each other lend a little differently.
    tolerance = 0.25 if len(earlier) > 1 and decoder is HierarchicalLDA else 1e-6
    together = decoder(**NESTED).fit(*join(old, people(small, 0, 4)))
    np.testing.assert_allclose(
        joined.predict_proba(small[0]), together.predict_proba(small[0]), atol=tolerance
    )
    np.testing.assert_array_equal(joined.predict(old[0]), first.predict(old[0]))
    joined.partial_fit(*people(small, 4, 20)).save(tmp_path / "model.nc")
    assert differences(load(tmp_path / "model.nc"), joined) == []
    assert joined.study("small").statistics_.cell_counts.sum() == len(small[1])


def test_only_cells_with_examples_are_held_until_all_are_asked_for():
    model, (X, _), _ = fitted()
    assert sum(part.statistics_.cell_counts.size for part in model.parts_) == len(X) / 2
    contrast = model.contrast("small_a - small_b")
    assert contrast.equals(model.study("small").contrast("small_a - small_b"))
    assert model.weights_.sizes["condition"] == 22
    assert "study small" in model.summary()
    assert "whole_" not in vars(model)
    assert model.theta_.shape == (45, 22, 60)


def test_scales_and_bad_rows_of_other_studies_do_not_matter():
    model, (X, y), test = fitted()
    X, study = X.copy(), X.index.get_level_values("study")
    X[study == "P"] *= 1e4
    X[study == "small"] *= 1e-3
    X.iloc[200], X.iloc[201], X.iloc[400] = 0.0, X.iloc[203], 30 * X.iloc[400]
    odd = HierarchicalLDA(**NESTED).fit(*join((X, y), make_study("two", 2)))
    assert odd.score(test[0] * 1e-3, test[1]) > model.score(*test) - 0.04


def test_far_outlying_rows_of_its_own_do_not_ruin_a_study():
    X, y = fitted()[1]
    X, test = X.copy(), people(make_study("P", 14, "abcdef"), 10, 14)
    kept = ~X.index.isin(test[0].index)
    clean = HierarchicalLDA(**NESTED).fit(X[kept], y[kept]).score(*test)
    X.iloc[[3, 40, 77]] *= 20
    assert HierarchicalLDA(**NESTED).fit(X[kept], y[kept]).score(*test) > clean - 0.07


def test_a_shared_name_need_not_mean_the_same():
    studies = [make_study(name, 28, "abc", own=False, effect=1.0) for name in "PQ"]
    train = [people(study, 0, 8) for study in studies]
    joint = HierarchicalLDA(**NESTED).fit(*join(*train))
    for study, own in zip(studies, train, strict=True):
        test = people(study, 8, 28)
        assert joint.score(*test) > HierarchicalLDA(**NESTED).fit(*own).score(*test) - 0.05


@pytest.mark.parametrize("rank", [5, 20])
def test_a_borrowed_covariance_is_the_dense_one(rank):
    rng = np.random.default_rng(0)
    axes, rows = np.linalg.qr(rng.normal(size=(20, rank)))[0].T, rng.normal(size=(12, 20))
    metric = Metric(axes, np.eye(rank) + rng.normal(size=(rank, rank)) / 9, 0.7)
    matrix = axes.T @ metric.root @ axes + 0.7 * (np.eye(20) - axes.T @ axes)
    dense = 0.6 * rows.T @ rows + 0.4 * np.linalg.inv(matrix @ matrix.T)
    covariance = NoiseRoot(metric.apply(rows)).to_covariance(np.ones(20), 0.4, 12)
    covariance, inverse, some = replace(covariance, metric=metric), np.linalg.inv(dense), [2, 3, 7]
    np.testing.assert_allclose(covariance.solve(np.eye(20)), inverse, atol=1e-9)
    np.testing.assert_allclose(covariance.diagonals(), [np.diag(dense), np.diag(inverse)])
    sd = np.sqrt(np.diag(dense))[some]
    np.testing.assert_allclose(
        covariance.correlation(some) * sd * sd[:, None], dense[some][:, some]
    )
    rest, x = np.setdiff1d(range(20), some), rng.normal(size=20)
    hidden = covariance.hidden_distances((x @ inverse)[None, some], np.array(some))
    assert x @ inverse @ x - hidden[0] == pytest.approx(
        x[rest] @ np.linalg.solve(dense[rest][:, rest], x[rest])
    )


def test_covariates_gaps_priors_and_a_study_of_one_person():
    X, y = join(make_study("P", 8), make_study("Q", 8, "abc"), make_study("one", 1, "ab"))
    table = X.index.to_frame(index=False)
    table["sex"] = np.where((table["subject"] % 2 == 1) & (table["study"] == "P"), "M", "F")
    X = X.mask(np.random.default_rng(0).random(X.shape) < 0.02)
    priors = dict.fromkeys(y.unique(), 1 / 8) | {"Q_a": 0.0}
    model = HierarchicalLDA(**NESTED, covariates="sex", priors=priors).fit(X, y, table)
    for one in (model, model.adapt(X, table)):
        np.testing.assert_allclose(one.predict_proba(X, table).sum(axis=1), 1)
        assert "Q_a" not in one.predict(X, table)
    assert model.beta_.shape == (1, 60)
    assert np.isfinite(model.weights_sd_).all()
    assert model.sample(features=[0, 1], draws=5)["posterior"]["mu"].shape[2] == 9


def test_studies_beyond_the_largest_share_one_pool(monkeypatch):
    monkeypatch.setattr(borrowing, "_MOST_LENDERS", 2)
    rng = np.random.default_rng(0)
    loans = [
        borrowing.Loan(rng.normal(size=(9, 4)), rng.normal(size=(n, 4)), np.ones(4), n)
        for n in (2, 5, 3, 7)
    ]
    found = list(borrowing.pools(loans, range(4)))
    assert [len(pool.signal) for pool in found] == [12, 7, 12, 5]
    assert found[0] is found[2]
