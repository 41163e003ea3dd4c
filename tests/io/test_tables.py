"""A table as people save it reads like a clean one, or is refused with the cause."""

import csv

import numpy as np
import pandas as pd
import pytest

from bayes_fmri import read_scans, read_trials
from bayes_fmri.io import read_tsv, write_tsv
from tests.io import builders as make

SERIES = pd.DataFrame(
    np.random.default_rng(0).standard_normal((7, 3)).round(4), columns=["V1", "Area 4", "55b"]
)
SERIES.iloc[2, 1] = np.nan
PEOPLE = pd.DataFrame(
    {"participant_id": ["010", "007"], "age": [9.5, 11.25], "site": ["NA", "Zürich"]}
)
EVENTS = make.events().assign(onset=lambda table: table["onset"] + 0.25)


def tsv(table, **options):
    defaults = {"sep": "\t", "index": False, "na_rep": "n/a", "lineterminator": "\n"}
    return table.to_csv(**defaults | options)


FORMS = {
    "clean": tsv,
    "commas": lambda table: tsv(table, sep=",", na_rep=""),
    "semicolons and decimal commas": lambda table: tsv(table, sep=";", decimal=","),
    "tabs and decimal commas": lambda table: tsv(table, decimal=","),
    "quoted decimal commas": lambda table: tsv(table, sep=",", decimal=","),
    "pipes": lambda table: tsv(table, sep="|"),
    "spaces": lambda table: tsv(table, sep=" "),
    "all quoted": lambda table: tsv(table, sep=",", quoting=csv.QUOTE_ALL),
    "spaces after commas": lambda table: tsv(table, sep=",").replace(",", " , "),
    "BOM and CRLF": lambda table: "\ufeff" + tsv(table, lineterminator="\r\n"),
    "upper case": lambda table: tsv(table.rename(columns=str.upper)),
    "blank rows": lambda table: "\n" + tsv(table).replace("\n", "\n\n") + "\t\t\n",
    "title": lambda table: "Exported on Monday, 3 May\n\n" + tsv(table),
    "title with a comma": lambda table: "Monday, 3 May\n" + tsv(table, sep=","),
    "padded title": lambda table: "My study;;\n;;\n" + tsv(table, sep=";"),
    "comments": lambda table: "# made by a script\n#" + tsv(table) + "# the end\n",
    "index column": lambda table: tsv(table, index=True),
    "index saved twice": lambda table: tsv(table.reset_index(names="Unnamed: 0"), index=True),
    "row names from R": lambda table: tsv(table, index=True, index_label=False),
    "trailing separators": lambda table: tsv(table).replace("\n", "\t\n"),
    "no last newline": lambda table: tsv(table).rstrip(),
}


@pytest.fixture(params=FORMS)
def saved(request, tmp_path):
    def save(table):
        path = tmp_path / "table.txt"
        path.write_bytes(FORMS[request.param](table).encode())
        return path

    return save


@pytest.mark.parametrize(
    "series",
    [SERIES.fillna(0.5), pd.concat([SERIES] * 5, ignore_index=True)],
    ids=["complete", "with gaps"],
)
def test_time_series(saved, series):
    scans = read_scans(saved(series))
    np.testing.assert_array_equal(scans[0], series)
    assert [region.upper() for region in scans.regions] == ["V1", "AREA 4", "55B"]


def test_events(saved):
    trials = read_trials(make.nifti(make.bold_array()), saved(EVENTS))
    assert trials.table["onset"].tolist() == EVENTS["onset"].tolist()
    assert trials.y.tolist() == EVENTS["trial_type"].tolist()


def test_participants(saved, tmp_path):
    paths = make.region_tables(tmp_path, ["007", "010"], n_volumes=5)
    metadata = read_scans(paths, participants=saved(PEOPLE)).metadata.rename(columns=str.lower)
    assert metadata[["subject", "age", "site"]].to_numpy().tolist() == [
        ["sub-007", 11.25, "Zürich"],
        ["sub-010", 9.5, "NA"],
    ]


def series_from(tmp_path, text, **options):
    (tmp_path / "a.csv").write_text(text)
    return read_scans(tmp_path / "a.csv", **options)


@pytest.mark.parametrize(
    "text",
    [
        tsv(SERIES.set_axis(np.arange(7) * 0.72).rename_axis("Time (s)"), index=True),
        tsv(SERIES.set_axis(pd.date_range("2020", periods=7)).rename_axis("date"), index=True),
        tsv(SERIES.T, index=True),
        tsv(SERIES.T, index=True, header=False),
        tsv(SERIES.T.rename_axis("ROI").add_prefix("t"), index=True),
        tsv(SERIES.set_axis([2001, 2002, 2101], axis="columns")),
    ],
)
def test_names_show_which_way_round_a_table_is(tmp_path, text):
    np.testing.assert_array_equal(series_from(tmp_path, text)[0], SERIES)


@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize("index", [False, True])
def test_the_orientation_of_a_table_without_names_is_never_guessed(tmp_path, header, index):
    text = tsv(pd.DataFrame(SERIES.to_numpy()), header=header, index=index)
    with pytest.raises(ValueError, match=r"a.csv: this 7 x 3 table.*orientation="):
        series_from(tmp_path, text)
    scans = series_from(tmp_path, text, orientation="regions-by-time")
    np.testing.assert_array_equal(scans[0], SERIES.T)


@pytest.mark.parametrize("empty", [0, 1])
def test_an_empty_column_of_a_bare_table_keeps_its_place(tmp_path, empty):
    table = SERIES.copy()
    table.iloc[:, empty] = np.nan
    text = tsv(table, sep=",", na_rep="", header=False)
    np.testing.assert_array_equal(
        series_from(tmp_path, text, orientation="time-by-regions")[0], table
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n1,234;2\n900;3\n", "decimals or thousands"),
        ("a;b\n1.234;2,5\n900;3\n", "decimals or thousands"),
        ("a,b\n1.5,2\n,\n3,4\n", "line 3 has separators but no values"),
        ("a,b,c\n1.5,2,3\n3,4\n5,6,7\n", "line 3 has 2 cells"),
        ("a,b\n#DIV/0!,2.5\n3,4\n5,6\n", "line 2 has '#DIV/0!'"),
        ("about 1.5,2.5,1\n3,4.5,1\n5,6,1\n", "line 1 has 'about 1.5'"),
        ("a,a\n1.5,2\n3,4\n", "'a' appears twice"),
        ("a,b\n1.5,inf\n3,4\n", "infinite"),
        ('a,b\n1,"2\n3,4\n5,6\n7,8\n', "quote is left open"),
        ("a,b\n" + "1.5,2\n" * 20 + "3\n4,5\n", "line 22 has 1 cells"),
        ("a b\n" + "1.5 2\n" * 20 + "3 \n4 5\n", "line 22 has 1 cells"),
        ("a,b\n" + "1.5,2\n" * 20 + ",\n4,5\n", "line 22 has separators"),
        ("a,b\n", "fewer than two rows"),
        ("", "empty"),
    ],
)
def test_ambiguous_tables_are_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"a.csv: .*{message}"):
        series_from(tmp_path, text, orientation="time-by-regions")


def test_other_encodings_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text(tsv(SERIES), encoding="utf-16")
    with pytest.raises(ValueError, match=r"a.csv: this is not UTF-8"):
        read_scans(tmp_path / "a.csv")


def test_written_labels_come_back_unchanged_and_are_no_formulas(tmp_path):
    labels = [
        "=1+1",
        "+cmd",
        "-2+3",
        "@SUM(A1)",
        " =1",
        "'=1",
        "'tis",
        "\t=1",
        "a\tb",
        "a\nb",
        "a\rb",
    ]
    labels += ['say "hi"', "007", "-1", "NA", "n/a", "None", "../up", "顔", ""]
    table = pd.DataFrame({"label": labels, "=header": -0.1}, pd.Index(labels, name="subject"))
    table["known"] = [np.nan, *[True] * (len(labels) - 1)]
    write_tsv(table, tmp_path / "a.tsv")
    pd.testing.assert_frame_equal(read_tsv(tmp_path / "a.tsv"), table.reset_index())
    with (tmp_path / "a.tsv").open(newline="", encoding="utf-8") as file:
        cells = {cell for row in csv.reader(file, delimiter="\t") for cell in row}
    assert {cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))} == {"-1", "-0.1"}
