"""How labels are read: who is who, what varies within what, and what a permutation moves."""

import numpy as np
import pandas as pd
import pytest

from bayes_fmri import read_scans
from bayes_fmri.data import StudyDesign
from bayes_fmri.data.labels import is_nested
from bayes_fmri.data.roles import id_key, is_amount, role_of
from bayes_fmri.models import HierarchicalNormal

PERSON, SESSION, RUN, TRIAL = np.indices((8, 2, 4, 6)).reshape(4, -1)


def read(y=None, effects=None, **labels):
    index = pd.MultiIndex.from_frame(pd.DataFrame(labels))
    return StudyDesign.read(pd.DataFrame(index=index), y, effects=effects)


@pytest.mark.parametrize(
    ("names", "role"),
    [
        (["Subject", "participant_id", "SUB_ID", "subj", "Patient ID", "subjects"], "subject"),
        (["SITE_ID", "Centre", "center_name"], "site"),
        (["ses", "Visit", "session_id"], "session"),
        (["RUN", "run_number", "chunks"], "run"),
        (["patient", "subtype", "runtime"], None),
    ],
)
def test_usual_names(names, role):
    assert [role_of(name) for name in names] == [role] * len(names)


def test_ids_match_across_spellings_and_no_further():
    assert {id_key(label) for label in ("sub-01", "SUB_1", "001", 1, 1.0)} == {"1"}
    assert len({id_key(label) for label in ("1", "10", "s1", "sub-a1", "1-1", "11")}) == 6


@pytest.mark.parametrize("names", [("subject", "session", "run"), ("Participant", "day", "RUN")])
@pytest.mark.parametrize(
    ("y", "moved", "within"),
    [
        (PERSON % 2, PERSON, 0 * PERSON),
        ((PERSON + SESSION) % 2, PERSON * 2 + SESSION, PERSON),
        ((PERSON + SESSION + RUN) % 2, (PERSON * 2 + SESSION) * 4 + RUN, PERSON),
        (TRIAL % 2, np.arange(len(RUN)), PERSON * 4 + RUN),
    ],
)
def test_permutations_move_whole_units_within_blocks(names, y, moved, within):
    design = read(y, **dict(zip(names, (PERSON, SESSION, RUN), strict=True)))
    donors = design.permutation(np.random.default_rng(0))
    assert is_nested(moved, design.unit.codes) and is_nested(design.unit.codes, moved)
    assert sorted(donors) == list(range(len(y))) and (y[donors] != y).any()
    assert is_nested(moved, moved[donors]) and (within[donors] == within).all()


def test_blocks_of_one_run_are_units_and_rows_sorted_by_class_are_not():
    blocks = np.repeat([0, 1, 1, 0, 1, 0, 0, 1], 6)
    order = np.random.default_rng(0).permutation(48)
    design = read(blocks[order], run=0 * order, onset=2.5 * order)
    assert design.unit.name == "stretch" and design.unit.n_groups == 6
    assert is_nested(design.unit.codes, blocks[order][design.permutation(np.random.default_rng(0))])
    assert read(blocks, run=0 * order, trial=np.arange(48) // 2).unit.n_groups == 6
    assert read(blocks[order], run=0 * order, trial=order).unit.n_groups == 6
    assert read(np.sort(blocks), run=0 * order).unit.name == "row"
    assert read(blocks[order], run=0 * order).unit.name == "row"


def test_a_label_of_unknown_name_is_used_as_the_design_implies():
    assert read(TRIAL % 2, mouse=PERSON, run=RUN).effects.columns == ("mouse",)
    assert read(PERSON // 2 % 2, subject=PERSON, family=PERSON // 2).unit.name == "family"
    assert read(TRIAL % 2, subject=PERSON, picture=TRIAL).unit.name == "picture"
    person, batch = np.arange(80), np.arange(80) // 40
    y = (person % 8 == 0) ^ batch
    blocks = read(y, subject=person, wave=batch, hand=person // 8 % 2).blocks
    assert [one.name for one in blocks] == ["wave"]


def test_a_table_of_phenotypes_makes_no_blocks():
    rng, ill = np.random.default_rng(0), np.arange(80) % 2
    about = {f"answer{number}": rng.integers(4, size=80) for number in range(40)}
    about["Medication"] = ill * (rng.random(80) < 0.7)
    about["ADOS_TOTAL"] = rng.integers(20, size=80) + 10 * ill
    design = read(ill, subject=np.arange(80), **about)
    assert (design.unit.name, design.blocks) == ("subject", [])


def test_scores_of_unknown_name_describe_people_and_families_still_gather_them():
    rng, person = np.random.default_rng(0), np.arange(80)
    ill = person // 2 % 2
    module = np.where(ill * (rng.random(80) < 0.7), rng.integers(3, 5, 80), np.nan)
    assert read(ill, subject=person, ADOS_MODULE=module).unit.name == "subject"
    scores = {name: rng.poisson(4 + 18 * ill) for name in ("BDI", "HAMD", "STAI")}
    assert [one.name for one in read(ill, subject=person, **scores).groupings] == ["subject"]
    text = (person // 2).astype(str)
    for name, values in {"family": person // 2, "Home_ID": person // 2, "home": text}.items():
        units = read(ill, subject=person, **scores, **{name: values}).units
        assert [one.name for one in units] == [name]


def test_an_index_without_a_name_counts_unless_it_numbers_the_rows():
    def domains(index):
        return len(StudyDesign.read(pd.DataFrame(index=index), TRIAL % 2).domains.labels)

    assert domains(PERSON) == domains([f"s{person}" for person in PERSON[::-1]]) == 8
    resampled = np.sort(np.random.default_rng(0).integers(len(RUN), size=len(RUN)))
    assert domains(np.arange(len(RUN)) % 48) == domains(resampled) == 1


def test_the_target_under_another_name_is_no_grouping():
    design = read(TRIAL % 2, run=RUN, emotion=np.array(["sad", "glad"])[TRIAL % 2])
    assert design.effects.types == () and "make no groups: emotion" in repr(design)


def test_what_is_ambiguous_is_refused_by_name():
    with pytest.raises(ValueError, match=r"\['mouse', 'day'\] group the rows"):
        read(mouse=PERSON, day=SESSION)
    with pytest.raises(ValueError, match="repeats across 'SITE_ID'"):
        read(participant_id=PERSON % 4, SITE_ID=PERSON // 4)
    with pytest.raises(ValueError, match="'sub-01' and 'sub-1' look like one"):
        read(subject=["sub-01", "sub-1", "sub-02"])
    with pytest.raises(ValueError, match="'YORK' and 'York' look like one"):
        read(subject=[1, 2], site=["York", "YORK"])
    two = read(effects="study/subject", study=["a", "b"], participant_id=["sub-01", "sub-1"])
    assert two.subjects.tolist() == [0, 1]


def test_print_shows_how_it_was_read():
    design = read((PERSON + SESSION) % 2, SITE=PERSON // 4, sub=PERSON, ses=SESSION, age=PERSON)
    assert design.table.loc["session"].tolist() == ["ses", 16, "subject", "constant"]
    assert "exchangeable by session, within site and subject" in str(design)
    assert "make no groups: age" in str(design)


def test_stray_text_in_a_numeric_column_is_refused_with_its_line(tmp_path):
    path, rng = tmp_path / "people.tsv", np.random.default_rng(0)
    path.write_text("subject\tage\n" + "".join(f"s{n}\t{20 + n}\n" for n in range(9)) + "s9\t3l\n")
    for n in range(10):
        np.savetxt(tmp_path / f"sub-s{n}_timeseries.tsv", rng.normal(size=(20, 3)), header="a b c")
    people = read_scans(sorted(tmp_path.glob("sub-*")), participants=path).metadata
    with pytest.raises(ValueError, match=r"3l.*line 11"):
        HierarchicalNormal(covariates="age").fit(np.arange(10.0), people[["subject", "age"]])


def test_scores_are_amounts_and_diagnoses_are_codes():
    names = "Age", "bdi_total", "pain ratings", "diagnosis", "smoking_status"
    assert {role_of(name) for name in names} == {"trait"}
    assert [is_amount(name) for name in names] == [True, True, True, False, False]
