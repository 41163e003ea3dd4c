"""The commands give what the library gives, keep earlier results, and fail in one line."""

import json
import shutil
import subprocess
import sys

import h5py
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from bayes_fmri import cross_validate, load, read_scans, read_trials
from bayes_fmri.cli import app
from bayes_fmri.io import read_tsv
from bayes_fmri.mining import TransientFeatures, lamina, mine_groups
from bayes_fmri.models import HierarchicalGNB, HierarchicalLDA
from tests.io import builders as make
from tests.reports.reading import read_page

LABELS = {"face": "=$\\a$+1", "house": "../house"}


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    folder = make.fmriprep(root / "raw")
    for path in root.rglob("*events.tsv"):
        make.write_table(make.events().replace(LABELS), path)
    run("decode", folder, "--model", "gnb", "--window", 4, 9, "--seed", 5, "-o", root / "decoded")
    return folder, root / "decoded"


def test_decode_writes_what_the_library_computes(study):
    folder, output = study
    trials = read_trials(folder, window=(4, 9))
    expected = cross_validate(HierarchicalGNB(), trials.X, trials.y).table.loc["model", "log_loss"]
    assert read_tsv(output / "scores.tsv")["log_loss"][0] == pytest.approx(expected)
    contrast = HierarchicalGNB().fit(trials.X, trials.y).contrast([1, -1])
    np.testing.assert_allclose(
        nib.load(output / "contrast-01_mean.nii.gz").get_fdata(),
        trials.to_image(contrast["mean"]).get_fdata(),
    )
    record = json.loads((output / "record.json").read_text())
    assert (record["seed"], record["settings"]["window"], len(record["inputs"])) == (5, [4, 9], 4)
    assert record["found"] == trials.summary.as_dict()
    assert record["found"]["Timing"] == ["4 runs at a TR of 2 s, first volume at 0 s"]
    assert record["versions"]["nibabel"] == nib.__version__
    assert {*record["outputs"], "record.json"} == {path.name for path in output.iterdir()}
    assert {"confusion.png", "contrast-01.png", "model.nc"} <= set(record["outputs"])


def test_decode_reports_its_run_beside_a_baseline(study):
    page, scores = read_page(study[1] / "report.html"), read_tsv(study[1] / "scores.tsv")
    assert scores["method"].tolist() == ["model", "pooled"]
    assert len(read_tsv(study[1] / "predictions.tsv")) == 4 * len(make.events())
    for words in (
        f"accuracy is {scores['balanced_accuracy'][0]:.3f}",
        f"{scores['balanced_accuracy'][1]:.3f} for plain naive Bayes",
        "4 runs at a TR of 2 s",
        "from 4 to 9 s after its onset",
        "confounds (trans_x, ",
        "came from 2 subjects",
        *LABELS.values(),
    ):
        assert words in page.text


def test_predict_adapts_on_request(study, tmp_path):
    folder, output = study
    assert "Adapting" in run(
        "predict", output / "model.nc", folder, "--adapt", "-o", tmp_path / "out"
    )
    model = load(output / "model.nc")
    X = read_trials(folder, like=model).X
    found = read_tsv(tmp_path / "out" / "predictions.tsv")["probability"]
    np.testing.assert_allclose(found, model.adapt(X).predict_proba(X).max(axis=1), rtol=1e-5)
    assert json.loads((tmp_path / "out" / "record.json").read_text())["settings"]["adapt"]


def test_labels_stay_text(study):
    _, output = study
    assert read_tsv(output / "conditions.tsv")["label"].tolist() == sorted(LABELS.values())
    assert set(read_tsv(output / "predictions.tsv")["predicted"]) == set(LABELS.values())
    assert not any("\t=" in path.read_text() for path in output.glob("*.tsv"))
    assert not list(output.parent.rglob("*house*"))


def test_predict_reads_new_runs_as_the_model_did(study, tmp_path):
    folder = make.fmriprep(tmp_path / "new", ["09"], seed=100)
    for path in tmp_path.rglob("*events.tsv"):
        make.write_table(make.events().drop(columns="trial_type"), path)
    run("predict", study[1] / "model.nc", folder, "-o", tmp_path / "out")
    table, model = read_tsv(tmp_path / "out/predictions.tsv"), load(study[1] / "model.nc")
    assert table["predicted"].tolist() == make.events().replace(LABELS)["trial_type"].tolist() * 2
    expected = model.predict_proba(read_trials(folder, like=model).X)
    np.testing.assert_allclose(
        read_tsv(tmp_path / "out/probabilities.tsv")["probability"], expected.T.ravel()
    )


def test_predict_asks_whether_another_study_has_the_same_people(study, tmp_path):
    folder, model = make.fmriprep(tmp_path / "other", ["01"], [1], seed=100), study[1] / "model.nc"
    assert "--subjects new" in run("predict", model, folder, "-o", tmp_path / "out", code=1)
    X = read_trials(folder, like=load(model)).X.reset_index(drop=True)
    for choice, label in {"new": "sub-77", "same": "sub-01"}.items():
        run("predict", model, folder, "--subjects", choice, "-o", tmp_path / choice)
        written = read_tsv(tmp_path / choice / "predictions.tsv")
        expected = load(model).predict_proba(X, domains=[label] * len(X)).max(axis=1)
        np.testing.assert_allclose(written["probability"], expected, rtol=1e-12)
        assert set(written["subject"]) == {"sub-01"}


def test_predict_scores_only_what_did_not_train_the_model(study, tmp_path):
    folder, model = study[0], study[1] / "model.nc"
    printed = run("predict", model, folder, "-o", tmp_path / "old")
    assert "training images" in printed and "Accuracy" not in printed
    assert not (tmp_path / "old/confusion.png").exists()
    moved = shutil.copy(model, tmp_path)
    assert "may be on training data" in run("predict", moved, folder, "-o", tmp_path / "moved")


def test_predict_scores_only_the_classes_of_the_model(study, tmp_path):
    folder = make.fmriprep(tmp_path / "new", ["09"], seed=100)
    for path in tmp_path.rglob("*events.tsv"):
        make.write_table(make.events().replace(LABELS | {"house": "chair"}), path)
    printed = run("predict", study[1] / "model.nc", folder, "-o", tmp_path / "out")
    assert "Accuracy 1.000, on held-out trials" in printed
    assert "Not scoring 8 trials whose trial_type" in printed


@pytest.mark.parametrize("digits", [0, 2])
def test_a_continuous_label_is_regressed(tmp_path, digits):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"run": np.arange(48) // 12, "pain": random.uniform(0, 100, 48).round(digits)}
    )
    betas = random.normal(size=(3, 3, 3, 48)) + table["pain"].to_numpy() / 25
    image = make.write(make.nifti(betas, tr=None), tmp_path / "betas.nii")
    files = [image, "--events", make.write_table(table, tmp_path / "labels.tsv"), "--label", "pain"]
    run("decode", *files, "-o", tmp_path / "out")
    assert read_tsv(tmp_path / "out/scores.tsv")["correlation"][0] > 0.9
    weights, model = nib.load(tmp_path / "out/weights.nii.gz"), load(tmp_path / "out/model.nc")
    predicted = np.tensordot(weights.get_fdata(), betas, 3) + float(model.intercept_)
    assert np.corrcoef(predicted, table["pain"])[0, 1] > 0.9
    run("predict", tmp_path / "out/model.nc", *files, "-o", tmp_path / "again")
    assert read_tsv(tmp_path / "again/predictions.tsv")["predicted"].corr(table["pain"]) > 0.9


def test_decode_streams_surfaces_given_by_a_shell_wildcard(tmp_path):
    names = [f"sub-{subject}_task-a" for subject in range(3)]
    series = [make.dense_series(make.bold_array(seed, (40,)).T) for seed in range(3)]
    runs = [
        make.write(s, tmp_path / f"{n}_bold.dtseries.nii")
        for s, n in zip(series, names, strict=True)
    ]
    events = [make.write_table(make.events(), tmp_path / f"e/{n}_events.tsv") for n in names]
    run("decode", *runs, "--events", *events, "--stream", "-o", tmp_path / "out")
    image = nib.load(tmp_path / "out/contrast-01_mean.dscalar.nii")
    assert set(np.argsort(image.get_fdata()[0])[-2:]) == {0, 1}
    text = read_page(tmp_path / "out/report.html").text
    assert "grayordinate_1" in text and "cross-validated" not in text


def test_mine_writes_what_the_library_computes(tmp_path):
    paths = make.region_tables(tmp_path, regions=["=A", "B", "C", "D"])
    options = "--window 40s --step 5 --min-support 0.1 --min-length 20 --features pairs --tr 2"
    run("mine", tmp_path, *options.split(), "-o", tmp_path / "out")
    scans = read_scans(paths)
    record = json.loads((tmp_path / "out/record.json").read_text())
    assert record["found"]["Timing"] == ["3 scans at a TR of 2 s"]
    groups = mine_groups(scans, window=20, min_support=0.1)
    assert read_tsv(tmp_path / "out/groups.tsv")["support"].tolist() == groups["support"].tolist()
    members = read_tsv(tmp_path / "out/members.tsv").groupby("group")["region"].agg(tuple)
    assert members.tolist() == groups["regions"].tolist()
    intervals = read_tsv(tmp_path / "out/intervals.tsv")
    assert intervals["stop"].tolist() == lamina(scans, 20)["stop"].tolist()
    features = TransientFeatures(window=20, features="pairs").fit_transform(scans)
    np.testing.assert_allclose(read_tsv(tmp_path / "out/features.tsv")[features.columns], features)
    text = read_page(tmp_path / "out/report.html").text
    assert f"{len(groups)} groups of up to " in text and "Windows of 40 s" in text


def test_mine_finds_anticorrelated_groups(tmp_path):
    paths = make.region_tables(tmp_path)
    run("mine", tmp_path, "--threshold", "-0.5sd", "--min-support", 1, "-o", tmp_path / "out")
    groups = mine_groups(read_scans(paths), threshold="-0.5sd", min_support=1)
    members = read_tsv(tmp_path / "out/members.tsv").query("opposed")
    assert members.groupby("group")["region"].agg(tuple).tolist() == groups["opposed"].tolist()
    assert read_tsv(tmp_path / "out/groups.tsv")["regions"].str.contains(" against ").all()


def test_a_warning_reaches_the_page_and_the_record(tmp_path):
    make.region_tables(tmp_path)
    make.region_tables(tmp_path, ["04"], n_volumes=20)
    run("mine", tmp_path, "-o", tmp_path / "out")
    (warning,) = json.loads((tmp_path / "out/record.json").read_text())["warnings"]
    assert warning in read_page(tmp_path / "out/report.html").text


def test_results_are_replaced_only_on_request_and_only_by_a_finished_job(tmp_path):
    make.region_tables(tmp_path)
    output = tmp_path / "out"
    run("mine", tmp_path, "--min-length", 20, "-o", output)
    (output / "notes.txt").write_text("mine")
    before = {path.name: path.read_bytes() for path in output.iterdir()}
    assert "--overwrite" in run("mine", tmp_path, "-o", output, code=1)
    run("mine", tmp_path, "--min-length", "soon", "-o", output, "--overwrite", code=1)
    assert {path.name: path.read_bytes() for path in output.iterdir()} == before
    run("mine", tmp_path, "-o", output, "--overwrite")
    assert {path.name for path in output.iterdir()} == set(before) - {"intervals.tsv"}


@pytest.fixture
def bad_files(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bold = make.write(make.nifti(make.bold_array()), tmp_path / "bold.nii")
    make.write(make.nifti(make.bold_array(), tr=None), tmp_path / "no_tr.nii")
    make.write(make.nifti(make.mask_array(), affine=np.eye(4)), tmp_path / "other.nii")
    (tmp_path / "cut.nii").write_bytes(bold.read_bytes()[:1000])
    tables = {
        "events": make.events(),
        "late": make.events().replace({2.0: 900.0}),
        "gap": make.events().replace({2.0: np.nan}),
        "unnamed": make.events().rename(columns={"trial_type": "kind"}),
        "short": make.confounds()[1:],
        "twice": pd.DataFrame({"participant_id": ["01", "01"], "age": 3}),
        "others": pd.DataFrame({"participant_id": ["02", "03"], "age": 3}),
    }
    for name, table in tables.items():
        make.write_table(table, tmp_path / f"{name}.tsv")
    make.region_tables(tmp_path, ["01"])
    np.save("bare.npy", np.eye(5))
    (tmp_path / "newer.nc").write_bytes((study[1] / "model.nc").read_bytes())
    with h5py.File("newer.nc", "r+") as file:
        file.attrs["format_version"] = 99


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("decode cut.nii --events events.tsv", ["cut.nii", "truncated"]),
        ("decode absent.nii", ["absent.nii", "No such file"]),
        ("decode bold.nii --events events.tsv --mask other.nii", ["other.nii", "another space"]),
        ("decode bold.nii --events late.tsv", ["late.tsv", "past the end", "--drop-unrecorded "]),
        ("decode bold.nii --events gap.tsv", ["gap.tsv", "n/a onset"]),
        ("decode bold.nii --events unnamed.tsv", ["unnamed.tsv", "--label"]),
        ("decode bold.nii --events events.tsv --confounds short.tsv", ["short.tsv", "59 rows"]),
        ("decode no_tr.nii --events events.tsv", ["no_tr.nii", "TR is missing", "--tr"]),
        ("decode bold.nii --events events.tsv --tr 3", ["bold.nii", "--override-tr"]),
        ("decode bold.nii --events events.tsv --contrast face-horse", ["horse"]),
        ("decode bold.nii --events events.tsv --start-time -50", ["past the end"]),
        ("decode bold.nii --events events.tsv --anatomy late.tsv", ["late.tsv", "image"]),
        ("decode bold.nii --leave-out none --permutations 9", ["--leave-out none does not"]),
        ("decode bold.nii --select rest", ["KEY=VALUE"]),
        ("predict newer.nc bold.nii", ["newer.nc", "newer version"]),
        ("predict events.tsv bold.nii", ["events.tsv", "not a saved"]),
        ("mine . --participants twice.tsv", ["twice.tsv", "duplicate id"]),
        ("mine . --participants others.tsv", ["sub-01", "no row"]),
        ("mine bare.npy", ["bare.npy", "--orientation time-by-regions"]),
        ("mine . --window 60s", ["TR"]),
        ("mine . --window 2.5", ["window"]),
        ("mine . --min-support lots", ["min"]),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(bad_files, tmp_path, command, words):
    message = run(*command.split(), "-o", "out", code=1).splitlines()[-1]
    assert message.startswith("Error: ")
    assert [word for word in words if word not in message] == []
    assert not (tmp_path / "out").exists()


def test_help_needs_no_heavy_import():
    script = "import sys, bayes_fmri.cli; assert not {'numpy', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert all(command in run("--help") for command in ("decode", "predict", "mine", "demo"))
    assert "[patient]" in run("maps", "--help")


def test_haxby_by_one_command(real_data, tmp_path):
    folder = real_data / "haxby_slice"
    trials = read_trials(folder, mask=folder / "mask.nii.gz", window=(0, 22.5))
    model = HierarchicalLDA().fit(trials.X, trials.y)
    contrast = model.contrast("face - house")

    options = ["--mask", folder / "mask.nii.gz", "--window", 0, 22.5, "--contrast", "face - house"]
    run("decode", folder, *options, "-o", tmp_path)
    assert read_tsv(tmp_path / "scores.tsv")["accuracy"][0] >= 0.77
    np.testing.assert_allclose(
        nib.load(tmp_path / "contrast-01_probability.nii.gz").get_fdata(),
        trials.to_image(contrast["probability"]).get_fdata(),
        atol=1e-6,
    )
    for name, values in {"weights": model.weights_, "patterns": model.patterns_}.items():
        written = nib.load(tmp_path / f"{name}.nii.gz").get_fdata()
        np.testing.assert_allclose(written, trials.to_image(values).get_fdata(), atol=1e-6)
