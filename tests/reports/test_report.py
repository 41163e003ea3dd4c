"""A report says what was run and no more, and shows users' text as text."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline

from bayes_fmri import Scans, cross_validate, read_maps
from bayes_fmri.data import simulate_study
from bayes_fmri.mining import lamina, mine_groups, static_correlation
from bayes_fmri.models import HierarchicalGNB, HierarchicalLDA, HierarchicalNormal
from bayes_fmri.reports import report
from bayes_fmri.reports.connectivity import _mean_correlation
from bayes_fmri.reports.study import _map_names
from tests.reports.reading import Parsed, read_page

AWKWARD = ['<b onclick="x">&amp;', r"$\frac{$ {{ 7 * 7 }}"]


@pytest.fixture(scope="module")
def study():
    return simulate_study(4, n_runs=2, conditions=AWKWARD, voxel_size=30, effect=2, random_state=0)


@pytest.fixture(scope="module")
def scans():
    series = np.random.default_rng(0).normal(size=(3, 120, 4))
    series[:, :60, 1:3] = 3 * series[:, :60, :1] + series[:, :60, 1:3]
    return Scans(list(series), tr=2.0, regions=[*AWKWARD, "c", "d"])


def test_users_text_stays_text_on_the_page_and_in_a_notebook(study, tmp_path):
    X = study.X.rename(index=lambda name: f"{AWKWARD[1]}{name}", level="subject")
    model = HierarchicalLDA().fit(X, study.y.to_numpy())
    scores = cross_validate(model, X, study.y.to_numpy(), baselines={AWKWARD[1]: GaussianNB()})
    contrast = model.contrast({AWKWARD[0]: 1, AWKWARD[1]: -1})
    own = pd.DataFrame({AWKWARD[0]: AWKWARD}, AWKWARD)
    page = report(study, model, scores, contrast, own, "<i>note", title="</title><i>\udcff")
    page.save(tmp_path / "page.html")
    text = read_page(tmp_path / "page.html").text
    assert all(words in text for words in (*AWKWARD, "<i>note", "</title><i>"))
    ((tag, frame),) = Parsed(page._repr_html_()).tags
    assert tag == "iframe" and "scripts" not in frame["sandbox"]
    assert "<i>note" in read_page(frame["srcdoc"]).text
    assert page.files["contrast-01_clusters.tsv"].query("peak == 1")["size"].sum() == int(
        contrast["discovery"].sum()
    )


def test_the_methods_describe_the_estimator_that_was_scored(study):
    pipeline = make_pipeline(PCA(3), GaussianNB())
    scores = cross_validate(pipeline, study.X, study.y, leave_out="subject", n_permutations=2)
    page = report(scores)
    for words in ("GaussianNB()", "PCA(n_components=3)", "each subject", "2 reruns"):
        assert words in page.methods
    assert "hierarchical" not in page.methods and page.references == []


def test_the_methods_count_only_the_labels_that_shaped_the_analysis():
    person = np.arange(40)
    labels = {"subject": person, "family": person // 2, "language": np.tile(["en", "de"], 20)}
    X = np.random.default_rng(0).normal(size=(40, 3))
    scores = cross_validate(GaussianNB(), X, person // 2 % 2, domains=pd.DataFrame(labels))
    assert "came from 40 subjects and 20 levels of family." in report(scores).methods


def test_no_one_chance_level_is_drawn_for_people_who_did_other_conditions(study):
    first = study.X.index.get_level_values("subject") <= "sub-02"
    for y, has_line in ((study.y, True), (study.y.mask(first, study.y + "'"), False)):
        page = report(cross_validate(GaussianNB(), study.X, y))
        assert ("The dotted line is chance" in page.to_html()) == has_line


def test_a_published_estimator_is_not_called_calibrated():
    assert "calibrated" in report(HierarchicalGNB()).methods
    page = report(HierarchicalGNB(method="peb"))
    assert "calibrated" not in page.methods and "empirical Bayes" in page.methods
    assert [work[:8] for work in page.references] == ["Rustandi"]


def test_the_methods_follow_the_population_model():
    rng, people = np.random.default_rng(0), pd.DataFrame({"subject": range(12)})
    effects, people["group"] = rng.normal(size=(12, 5)), list("ab") * 6
    for formula in ("1", "group"):
        methods = report(HierarchicalNormal(formula=formula).fit(effects, people)).methods
        assert "heavy tails between people" in methods
        assert ("their own variance" in methods) == (formula == "group")
    rows = rng.normal(size=(36, 5)), np.arange(36) // 3
    assert "heavy tails" not in report(HierarchicalNormal(prior="flat").fit(*rows)).methods
    assert "| subject" not in report(HierarchicalNormal(method="pooled").fit(*rows)).methods


def test_the_methods_say_what_lda_tunes():
    for shrinkage in ("auto", 0.5):
        methods = report(HierarchicalLDA(shrinkage=shrinkage)).methods
        assert "F statistic" in methods and ("how far" in methods) == (shrinkage == "auto")


def test_classes_coded_as_floats_get_a_confusion_matrix(study):
    scores = cross_validate(GaussianNB(), study.X, 1.0 * (study.y == AWKWARD[0]))
    assert list(report(scores).files) == ["confusion.png"]


@pytest.mark.parametrize("shape", [(12,), (12, 3)])
def test_a_table_or_a_single_outcome_is_reported_by_name(shape):
    y = np.random.default_rng(0).normal(5, size=shape)
    y = y if y.ndim == 1 else pd.DataFrame(y, columns=[*AWKWARD, "flat"]).assign(flat=0.0)
    model = HierarchicalNormal().fit(y, np.arange(12))
    page = report(model, model.contrast(threshold=1, alternative="greater", fdr=0.1))
    assert f"rate of 0.1 (above 1): {len(shape)} for mean" in repr(page)
    assert (AWKWARD[0] in read_page(page.to_html()).text) == (len(shape) == 2)


@pytest.mark.parametrize("stem", ["sub-{}_cope", "site{}_cope"])
def test_a_map_of_odd_size_can_be_traced_to_its_file(stem, tmp_path):
    for number in (1, 2):
        image = nib.Nifti1Image(np.full((2, 2, 2), float(number)), np.eye(4))
        image.to_filename(tmp_path / f"{stem.format(number)}.nii")
    expected = [stem.format(number).removesuffix("_cope") for number in (1, 2)]
    assert _map_names(read_maps(tmp_path / "*.nii")) == expected


def test_mining_is_described_by_its_own_settings(scans):
    groups = mine_groups(scans, "40s", 4, 0.6, 0.25, max_size=3, null="gaussian", n_surrogates=19)
    page = report(scans, groups, lamina(scans, 15, "-1sd"))
    for words in (
        "Windows of 40 s were moved in steps of 4 volumes",
        "r of at least 0.6",
        "25% of the windows",
        "max_size = 3",
        "19 surrogates",
        "at least 15 volumes had a Pearson r of at most its whole-scan r - 1 SD",
    ):
        assert words in page.methods
    assert "heavy tails" not in page.methods
    assert " + ".join([*AWKWARD, "c"]) in read_page(page.to_html()).text


def test_a_search_that_finds_nothing_still_has_a_page(scans):
    page = report(scans, mine_groups(scans, threshold=0.9999), lamina(scans, 100, 0.9999))
    assert "0 groups" in repr(page) and "0 intervals" in repr(page)
    assert "not tested" in page.methods


def test_a_scans_mean_correlation_is_that_of_its_pairs(scans):
    pairs = static_correlation(scans[0]).to_numpy()[np.triu_indices(4, 1)]
    with_gaps = np.column_stack([scans[0], np.ones(120), np.full(120, np.nan)])
    assert _mean_correlation(with_gaps) == pytest.approx(pairs.mean())


def test_what_cannot_be_reported_is_named(study):
    model = HierarchicalGNB().fit(study.X, study.y)
    with pytest.raises(TypeError, match="cannot show a ndarray"):
        report(np.ones(3))
    with pytest.raises(ValueError, match="one model, not 2"):
        report(model, HierarchicalLDA())
    with pytest.raises(ValueError, match="the mask's 8 features"):
        report(model, mask=np.ones((2, 2, 2)))
