"""Files of every released format give what they gave when they were saved."""

import json
import tarfile

import numpy as np
import pytest

from bayes_fmri import load
from bayes_fmri.io.saving import FORMAT_VERSION
from tests.saving.kinds import KINDS, learn, record
from tests.saving.make_saved_files import FOLDER
from tests.saving.test_round_trip import differences

REFITTED_FACTORS = ("own_voxels", "stimuli", "one_domain", "between_people", "missing")


@pytest.fixture(scope="module", params=range(1, FORMAT_VERSION + 1), ids="format_{}".format)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(f"format_{request.param}", numbered=False)
    with tarfile.open(FOLDER / f"format_{request.param}.tar.xz") as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


@pytest.fixture(scope="module")
def latest():
    """What each kind gives when it is fitted by today's methods."""
    with tarfile.open(FOLDER / f"format_{FORMAT_VERSION}.tar.xz") as archive:
        records = (member for member in archive if member.name.endswith(".json"))
        return {member.name[:-5]: json.load(archive.extractfile(member)) for member in records}


def is_learnt_again(kind, name, expected):
    """A further batch is calibrated, rescaled and given loadings by today's methods."""
    whole = kind.endswith("_units") or kind.removeprefix("factor_") in REFITTED_FACTORS
    whole |= kind.startswith("normal") and kind not in ("normal_flat", "normal_schools")
    calibrated = name.endswith(("/predict_proba", "/predict", "/weights_"))
    is_decoder = kind.startswith(("gnb", "lda", "mixture"))
    return name.startswith("updated") and expected.size and (whole or (is_decoder and calibrated))


def gains_a_slope(kind, name):
    """A further batch is fitted with the terms that the design calls for."""
    return kind == "normal_covariates" and name.startswith(("updated/tau_", "updated/variance_"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_committed_file_gives_what_it_gave(folder, latest, kind):
    model = load(folder / f"{kind}.nc")
    if folder.name != f"format_{FORMAT_VERSION}":
        model.save(folder / "converted.nc")
        assert differences(load(folder / "converted.nc"), model) == []
    found = record(model, kind)
    recorded = json.loads((folder / f"{kind}.json").read_text())
    for name, values in recorded.items():
        expected = np.array(values)
        if folder.name == "format_1" and "/contrast/" in name and not name.endswith("/coords"):
            # A contrast is not saved: today's method computes it from the saved statistics.
            if name.endswith("/mean"):
                now, sd = (np.array(latest[kind][name[:-4] + own]) for own in ("mean", "sd"))
                assert not (np.abs(found[name] - now) > 0.4 * sd + 1e-9).any(), name
        elif folder.name == "format_1" and name == "updated/coclustering_":
            # A further batch clusters everyone again, under today's prior.
            np.testing.assert_allclose(found[name], latest[kind][name], 0, 0.01, err_msg=name)
        elif (folder.name, kind, name) == ("format_1", "normal_covariates", "saved/predict"):
            # The SD of a prediction now holds the slopes' error too.
            np.testing.assert_allclose(found[name][0], expected[0], 0, 1e-5)
            np.testing.assert_allclose(found[name][1], expected[1], 0.06)
        elif folder.name == "format_1" and gains_a_slope(kind, name):
            assert "|" in found["updated/tau_/coords"].item()
        elif folder.name == "format_1" and is_learnt_again(kind, name, expected):
            if expected.dtype.kind == "f":
                size = max(np.nanmax(np.abs(expected)), 1)
                assert np.nanmean(np.abs(found[name] - expected)) < 0.06 * size, name
            else:
                assert np.mean(found[name] == expected) > 0.9, name
        elif expected.dtype.kind == "f" and expected.size:
            # Another machine rounds otherwise, and a further fit starts a search from there.
            tolerance = 1e-3 if name.startswith("updated") else 1e-5
            size = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(found[name], expected, 0, tolerance * size, err_msg=name)
        else:
            assert found[name].tolist() == values, name


def test_a_file_knows_the_batches_that_it_holds(folder):
    kind = next(name for name in KINDS if name.startswith("gnb") and len(KINDS[name].batches) > 1)
    model = load(folder / f"{kind}.nc")
    held = model.summary()["examples"]
    assert learn(model, kind, KINDS[kind].batches[-1]).summary()["examples"] == held
