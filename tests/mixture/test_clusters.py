import numpy as np
import pandas as pd
import pytest
from scipy import linalg
from scipy.cluster.hierarchy import cut_tree, linkage

from bayes_fmri.models import DomainMixture
from bayes_fmri.models.mixture.clustering import ClusterSettings, cluster_domains
from bayes_fmri.models.mixture.evidence import lay_out
from bayes_fmri.models.mixture.moves import best_cut, log_posteriors
from bayes_fmri.models.mixture.partitions import Partitions
from bayes_fmri.models.mixture.residuals import DomainCovariance, Residuals
from bayes_fmri.plotting import plot_coclustering
from models.mixture_planted_data import plant
from models.mixture_study import rated_pairs
from tests.mixture import naive

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SMOOTH = {"n_features": 3000, "smoothness": 10}


def fit(data, **settings):
    return DomainMixture(**settings).fit(data.X, data.y, domains=data.subject)


def evidence(model):
    settings = ClusterSettings(model.concentration, model.max_clusters, n_sweeps=1)
    return cluster_domains(model.means_fit_.plain, settings, np.random.default_rng(0))[1]


@pytest.mark.parametrize("study_sd", [0.0, 1.0, 1000.0])
def test_residuals_match_dense_algebra(study_sd):
    rng = np.random.default_rng(0)
    own, shared = rng.uniform(0.5, 2, 12), study_sd * np.eye(3)[np.arange(12) % 3]
    values = rng.normal(size=(12, 30)) + shared @ rng.normal(size=(3, 30))
    fixed, gram = np.c_[np.ones(12), rng.normal(size=12)], values @ values.T
    contrasts = linalg.null_space(fixed.T)
    covariance = contrasts.T @ (np.diag(own) + shared @ shared.T) @ contrasts
    precision = contrasts @ np.linalg.solve(covariance, contrasts.T)
    product = precision @ gram * 10 / np.trace(precision @ gram)
    found = Residuals.of(gram, DomainCovariance(own, shared), np.c_[fixed, 2 * fixed])
    assert (found.rank, found.squares) == (10, pytest.approx(np.trace(product @ product)))
    dense = precision, product @ precision
    np.testing.assert_allclose([found.precision(), found.sandwich()], dense, atol=1e-6)
    np.testing.assert_allclose(found.diagonals(), np.diagonal(dense, 0, 1, 2), atol=1e-6)


def test_all_52_partitions_of_five_domains_match_a_dense_enumeration():
    data = plant((3, 2), 30, [3, 6, 4, 9, 5], n_classes=3, pattern=0.3, baseline=0.2, seed=1)
    model = fit(data, concentration=2.0)
    noise = model.means_fit_.plain.system.prior.noise_guess
    values = naive.profiles(data.X, data.y, data.subject, noise)
    expected = naive.partition_probabilities(values, evidence(model), 2.0)
    assert len(expected) == len(model.partitions_.labels) == 52
    assert max(expected.values()) < 0.9  # Otherwise most of the comparison would be of zeros.
    wanted = [expected[tuple(labels)] for labels in model.partitions_.labels]
    np.testing.assert_allclose(model.partitions_.probabilities, wanted, rtol=1e-6)
    together = sum(p * np.equal.outer(labels, labels) for labels, p in expected.items())
    np.testing.assert_allclose(model.coclustering_, together, rtol=1e-6)


@pytest.mark.parametrize(("sizes", "max_clusters"), [((3, 2), 20), ((4, 4), 20), ((3, 3, 2), 3)])
def test_the_chain_matches_the_enumeration(sizes, max_clusters):
    model = fit(plant(sizes, 30, pattern=0.35, seed=2), max_clusters=max_clusters)
    target = lay_out(evidence(model), sum(sizes), 1.0, max_clusters)[0]
    rng, start = np.random.default_rng(0), model.labels_.values
    chains = [Partitions.sampled(target, start, 2000, rng).coclustering() for _ in range(12)]
    error = np.std(chains, axis=0, ddof=1) / np.sqrt(len(chains))
    assert error.max() > 1e-3
    assert (np.abs(np.mean(chains, axis=0) - model.coclustering_.values) < 5 * error + 1e-3).all()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="patterns"),
        pytest.param({"pattern": 0, "baseline": 0.5}, id="baselines"),
        pytest.param({"n_classes": 5, "n_trials": 2, "pattern": 0.5}, id="five classes"),
        pytest.param({"n_trials": [2, 30] * 10, "pattern": 0.7}, id="2 or 30 trials"),
        pytest.param(SMOOTH, id="smooth"),
        pytest.param({"n_features": 1000, "sources": (0.2,)}, id="global signal"),
    ],
)
def test_planted_clusters_are_recovered(settings, seed):
    data = plant((10, 6, 4), **settings, seed=seed)
    model = fit(data)
    np.testing.assert_array_equal(model.labels_, data.labels)
    assert np.abs(model.coclustering_ - np.equal.outer(data.labels, data.labels)).mean() < 0.05


@pytest.mark.parametrize("sizes", [(24,), (12, 8, 4)])
def test_log_normal_gains_are_not_clusters(sizes):
    for seed in (0, 2):
        data = plant(sizes, 500, gain=0.4, seed=seed)
        np.testing.assert_array_equal(fit(data).labels_, data.labels)


def test_subjects_who_do_not_respond_are_a_cluster():
    data = plant((24,), common=0.5, pattern=0.0)
    silent = data.subject >= 12
    data.X[silent] = plant((24,), common=0.0, pattern=0.0, seed=1).X[silent]
    np.testing.assert_array_equal(fit(data).labels_, np.arange(24) >= 12)


def test_a_subject_unlike_any_other_stands_alone():
    data = plant((11, 1), pattern=0.6)
    np.testing.assert_array_equal(fit(data).labels_, data.labels)


@pytest.mark.parametrize(
    ("settings", "least"),
    [
        # About 100 independent values cannot rule out faint clusters, nor can one gradient.
        pytest.param({}, 0.7, id="independent"),
        pytest.param(SMOOTH, 0.6, id="smooth"),
        pytest.param({"n_features": 1000, "sources": (0.2,)}, 0.8, id="global signal"),
        pytest.param({"n_features": 1000, "loudness": 0.2}, 0.85, id="unequal noise"),
        pytest.param({"n_features": 1000, "n_trials": [1, 20] * 10}, 0.85, id="1 or 20 trials"),
    ],
)
def test_one_population_is_one_cluster(settings, least):
    models = [fit(plant((20,), **settings, seed=seed)) for seed in range(4)]
    assert [model.n_clusters_ for model in models] == [1] * 4
    assert np.mean([model.coclustering_ for model in models]) > least


def test_faint_clusters_are_not_merged_with_confidence():
    pairs = rated_pairs(20, {}, np.geomspace(0.12, 0.35, 8))
    assert pairs["together"][pairs["rating"] > 0.9].mean() > 0.9
    assert pairs["together"][pairs["rating"] < 0.1].mean() < 0.1


@pytest.mark.parametrize("settings", [{"gain": 0.4, "common": 0.5}, {"sources": (0.2,)}])
def test_among_six_people_a_gain_or_a_global_signal_makes_no_clusters(settings):
    assert rated_pairs(6, settings, np.zeros(10))["split"].mean() <= 0.2


def test_copies_of_a_feature_are_not_more_evidence():
    data = plant((20,), 40)
    once = fit(data)
    data.X = np.tile(data.X, 50)
    copied = fit(data)
    assert copied.n_clusters_ == once.n_clusters_ == 1
    assert max(source.n_effective for source in copied.means_fit_.sources) < 100


def test_subjects_are_clustered_on_what_studies_and_covariates_do_not_explain():
    data, rng = plant((12, 12)), np.random.default_rng(0)
    study, age = data.subject % 4, rng.uniform(20, 70, 24)[data.subject]
    X = data.X + rng.normal(size=(4, 2, 100))[study, data.y] + np.outer(age, rng.normal(size=100))
    table = pd.DataFrame({"study": study, "subject": data.subject, "age": age})
    model = DomainMixture(effects="study/subject", covariates="age").fit(X, data.y, domains=table)
    subjects = [int(name.split("/")[1]) for name in model.labels_["domain"].values]
    np.testing.assert_array_equal(model.labels_, data.labels[subjects])
    for shift in ({"subject": data.subject + 100}, {"study": 9}):
        assert model.score(X, data.y, domains=table.assign(**shift)) > 0.6


def test_missing_voxels_and_classes_do_not_make_clusters():
    data = plant((8, 8), 300, n_classes=3)
    data.X[data.subject % 2 == 0, :100] = np.nan
    kept = (data.subject % 3 > 0) | (data.y > 0)
    model = DomainMixture().fit(data.X[kept], data.y[kept], domains=data.subject[kept])
    np.testing.assert_array_equal(model.labels_, data.labels)


def test_two_domains_keep_the_prior():
    model = fit(plant((1, 1)), concentration=3.0)
    np.testing.assert_allclose(model.coclustering_, [[1, 0.25], [0.25, 1]])
    assert np.isfinite(model.theta_).all()


@pytest.mark.parametrize(
    "setting",
    [{"concentration": 0}, {"concentration": "1"}, {"max_clusters": 0}, {"n_sweeps": 2.5}],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        fit(plant((3,)), **setting)


def test_too_many_domains_are_refused():
    with pytest.raises(ValueError, match="at most 3,000 domains"):
        fit(plant((3001,), 2, 1))


def test_the_plot_puts_clusters_side_by_side_and_keeps_names_as_text():
    data = plant((3, 3), 300)
    names = np.array(["$a", "c^$_$", "e", "b", "d", "f"])
    figure = plot_coclustering(DomainMixture().fit(data.X, data.y, domains=names[data.subject]))
    figure.canvas.draw()
    shown = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert set(shown[:3]) == set(names[:3])
    blocks = np.equal.outer(data.labels, data.labels)
    np.testing.assert_allclose(figure.axes[0].images[0].get_array(), blocks, atol=0.1)


def test_the_best_cut_of_a_tree_is_the_best_of_scipys_cuts():
    model = fit(plant((6, 4, 3), 30, pattern=0.5, seed=2))
    target, trees = lay_out(evidence(model), 13, 1.0, 20)
    tree = linkage(np.sqrt(1 - trees[-1][0][np.triu_indices(13, 1)]), "ward")
    cuts = np.ascontiguousarray(cut_tree(tree, range(2, 9)).T)
    heights = log_posteriors(target, cuts)
    height, labels = best_cut(target, tree, 8)
    assert height == pytest.approx(heights.max())
    np.testing.assert_array_equal(labels, cuts[heights.argmax()])
