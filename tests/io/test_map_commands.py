"""The commands for group maps and searchlights give what the library gives."""

import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from bayes_fmri import Graph, group_accuracy, load, read_maps, read_trials, searchlight
from bayes_fmri.cli import app
from bayes_fmri.io import read_tsv
from bayes_fmri.models import HierarchicalGNB, HierarchicalNormal
from tests.reports.reading import read_page

AFFINE = np.diag([3.0, 3, 3, 1])
SHAPE = 7, 6, 5


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def save(values, path):
    nib.Nifti1Image(values.astype(np.float32), AFFINE).to_filename(path)


def volume(path):
    return nib.load(path).get_fdata()


@pytest.fixture(scope="module")
def effects(tmp_path_factory):
    """Sixteen people, whose maps follow their age around the voxel (2, 2, 2)."""
    folder, rng = tmp_path_factory.mktemp("effects"), np.random.default_rng(0)
    table = pd.DataFrame({"participant_id": [f"sub-{n:02}" for n in range(16)]})
    table = table.assign(age=rng.normal(40, 10, 16), group=list("abcd") * 4)
    for name, age, _ in table.to_numpy():
        variance = rng.uniform(0.5, 1, SHAPE)
        values = rng.normal(size=SHAPE) * variance**0.5
        values[1:4, 1:4, 1:4] += 0.3 * (age - 40)
        save(values, folder / f"{name}_stat-effect_statmap.nii.gz")
        save(variance, folder / f"{name}_stat-variance_statmap.nii.gz")
    table[::-1].to_csv(folder / "people.tsv", sep="\t", index=False)
    return folder


def test_a_single_map_is_no_group(effects, tmp_path):
    one = effects / "sub-00_stat-effect_statmap.nii.gz"
    assert "too few" in run("maps", one, "--variances", "none", "-o", tmp_path, code=1)


def test_p_values_are_one_outside_the_mask(effects, tmp_path):
    save(inside := np.indices(SHAPE)[0] < 5, mask := tmp_path / "mask.nii")
    run("maps", effects, "--mask", mask, "--keep-zeros", "-o", tmp_path / "out")
    assert (volume(tmp_path / "out/contrast-01_q_value.nii.gz")[~inside] == 1).all()
    assert not volume(tmp_path / "out/contrast-01_mean.nii.gz")[~inside].any()


def test_maps_writes_what_the_library_computes(effects, tmp_path):
    model = "--table", effects / "people.tsv", "--formula", "age + group"
    test = "--contrast", "age", "--contrast", "group", "--control", "tfce", "--permutations", 199
    run("maps", effects, *model, *test, "-o", tmp_path)
    maps = read_maps(effects, effects / "people.tsv")
    fitted = HierarchicalNormal(formula="age + group").fit(maps.X, maps.table, sigma=maps.sigma)
    graph = Graph.from_mask(maps.space.mask_image())
    found = fitted.contrast("age", control="tfce", graph=graph, n_permutations=199, random_state=0)
    for name in ("mean", "p_corrected"):
        expected = maps.to_image(found[name]).get_fdata()
        np.testing.assert_allclose(volume(tmp_path / f"contrast-01_{name}.nii.gz"), expected)
    peak = read_tsv(tmp_path / "contrast-01_clusters.tsv").iloc[0]
    assert 24 <= peak["size"] <= 35
    assert peak[["x", "y", "z"]].between(3, 9).all()
    assert read_tsv(tmp_path / "contrasts.tsv")["discoveries"].tolist()[1] == 0
    record = json.loads((tmp_path / "record.json").read_text())
    assert (record["formula"], len(record["inputs"])) == (fitted.formula_, 32)
    assert load(tmp_path / "model.nc").formula_ == fitted.formula_
    text = read_page(tmp_path / "report.html").text
    for words in (fitted.formula_, "199 permutations", "Smith SM", "variances were taken as known"):
        assert words in text
    assert "Benjamini" not in text


def test_maps_needs_only_the_maps(effects, tmp_path):
    run("maps", effects / "*effect*.nii.gz", "--variances", "none", "-o", tmp_path)
    maps = np.array([volume(path) for path in effects.glob("*-effect_*")])
    gaps = volume(tmp_path / "contrast-01_mean.nii.gz") - maps.mean(axis=0)
    assert (np.abs(gaps) < 0.05 * maps.std(axis=0, ddof=1)).all()  # Heavy tails reweigh a little.


def test_maps_names_an_unknown_column_and_writes_nothing(effects, tmp_path):
    model = "--table", effects / "people.tsv", "--formula", "height"
    assert "height" in run("maps", effects, *model, "-o", tmp_path / "out", code=1)
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def betas(tmp_path_factory):
    """Eight people with six runs of two conditions, which differ around the voxel (2, 2, 2)."""
    folder, rng = tmp_path_factory.mktemp("betas"), np.random.default_rng(1)
    subject, runs, y = np.indices((8, 6, 2)).reshape(3, -1)
    values = rng.normal(size=(*SHAPE, len(y)))
    values[1:4, 1:4, 1:4] += y
    save(values, folder / "betas.nii.gz")
    save(1 + (np.indices(SHAPE)[0] > 3), folder / "atlas.nii.gz")
    table = {"subject": subject, "run": runs, "trial_type": np.array(["=a", "../b"])[y]}
    pd.DataFrame(table).to_csv(folder / "labels.tsv", sep="\t", index=False)
    return folder / "betas.nii.gz", "--events", folder / "labels.tsv"


def test_searchlight_writes_what_the_library_computes(betas, tmp_path):
    run("searchlight", *betas, "--radius", 5, "--separately", "-o", tmp_path)
    trials = read_trials(*betas[::2])
    result = searchlight(HierarchicalGNB(), trials.X, trials.y, radius=5, separately=True)
    for name, values in {
        "accuracy": None,
        "accuracy_by_subject": result.per_subject,
        "group_p_corrected": group_accuracy(result)["p_corrected"],
    }.items():
        expected = result.to_image(values).get_fdata()
        np.testing.assert_allclose(volume(tmp_path / f"{name}.nii.gz"), expected)
    assert read_tsv(tmp_path / "clusters.tsv").iloc[0][["x", "y", "z"]].between(3, 9).all()
    text = read_page(tmp_path / "report.html").text
    assert "radius 5 mm" in text and "each person separately" in text
    assert "borrowed" not in text and "calibrated" not in text


def test_searchlight_decodes_in_regions(betas, tmp_path):
    run("searchlight", *betas, "--atlas", betas[0].with_name("atlas.nii.gz"), "-o", tmp_path)
    assert read_tsv(tmp_path / "regions.tsv")["discovery"].tolist() == [True, False]
    assert read_tsv(tmp_path / "confusion.tsv").groupby("region")["count"].sum().eq(96).all()
    assert "--radius 2.0" in run("searchlight", *betas, "--radius", 2, "-o", tmp_path / "b", code=1)


def test_the_baseline_of_decode_takes_the_models_domain_types(betas, tmp_path):
    options = "--model", "gnb", "--effects", "subject + run", "--folds", 2
    run("decode", *betas, *options, "-o", tmp_path)
    assert read_tsv(tmp_path / "scores.tsv")["accuracy"].gt(0.8).tolist() == [True, True]


def test_results_outlive_a_failure_to_draw(betas, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("no fonts")

    monkeypatch.setattr("bayes_fmri.reports.page.Picture.of", fail)
    decode = "decode", *betas, "--model", "gnb", "--leave-out", "none"
    for arguments, kept in (
        (decode, {"model.nc", "contrast-01_clusters.tsv"}),
        (("predict", tmp_path / "decode" / "model.nc", *betas), {"predictions.tsv"}),
        (("searchlight", *betas, "--radius", 5), {"accuracy.nii.gz", "clusters.tsv"}),
    ):
        output = tmp_path / arguments[0]
        assert "no fonts" in run(*arguments, "-o", output)
        assert kept <= {path.name for path in output.iterdir()}
        assert "no fonts" in json.loads((output / "record.json").read_text())["warnings"][-1]
