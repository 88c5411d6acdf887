import gzip
import io

import numpy as np
import pandas as pd
import pytest
import torch
from digits import REAL_DATA, needs_real_data
from hypothesis import given
from hypothesis import strategies as st

from fsdbench.datasets.readers import opening
from fsdbench.datasets.readers.user_data import read_data
from fsdbench.estimators import FsdError

INPUTS = [[5.125, -3.5, 1400.25], [0.5, 0.25, 2210.5], [6.25, 3.0, 13.0], [7.0, -12.75, 4.5]]
LABELS = [3, 7, 9, 7]
FRAME = pd.DataFrame(INPUTS, columns=["a", "Größe", "c d"]).assign(**{"the label": LABELS})
CLEAN = FRAME.to_csv(index=False)
EUROPEAN = FRAME.to_csv(index=False, sep=";", decimal=",")
BARE = FRAME.to_csv(index=False, header=False)
HEADER = CLEAN.splitlines(keepends=True)[0]


@pytest.fixture
def read(tmp_path):
    def call(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_data(path, **options)

    return call


def savetxt(**options):
    np.savetxt(text := io.StringIO(), FRAME.to_numpy(), **options)
    return text.getvalue()


WITH_HEADER = {
    "clean": CLEAN,
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "bars": FRAME.to_csv(index=False, sep="|"),
    "spaces": FRAME.to_csv(index=False, sep=" "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "semicolons": FRAME.to_csv(index=False, sep=";"),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "spaces and decimal commas": FRAME.to_csv(index=False, sep=" ", decimal=","),
    "thousands": CLEAN.replace("1400.25", '"1,400.25"'),
    "european thousands": EUROPEAN.replace("1400,25", "1.400,25").replace("2210", "2\xa0210"),
    "all quoted": FRAME.to_csv(index=False, quoting=1),
    "minus sign": CLEAN.replace("-", "−"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
    "cp1252": EUROPEAN.encode("cp1252"),
    "cp1251": CLEAN.replace("Größe", "Размер").encode("cp1251"),
    "utf-32": CLEAN.encode("utf-32"),
    "shift-jis": CLEAN.replace("Größe", "大きさ、幅").encode("shift-jis"),
    "empty comments": "#\n" + CLEAN + "#\n",
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "gzipped": gzip.compress(CLEAN.encode(), mtime=0),
    "title": "Measurements, May 2024\n\n" + CLEAN,
    "padded title": "Measurements,,,\nYear,2024,,\n,,,\n" + CLEAN,
    "sep line": "sep=;\n" + EUROPEAN,
    "units": HEADER + "cm,cm,kg,kind\n" + BARE,
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "index": FRAME.to_csv(),
    "shuffled index": FRAME.set_axis([40, 2, 17, 2]).to_csv(sep="\t"),
    "index twice": pd.read_csv(io.StringIO(FRAME.to_csv())).to_csv(),
    "row names of R": FRAME.to_csv(sep=" ", index_label=False),
    "header case and spaces": CLEAN.replace("the label", " The_Label "),
    "commented header": savetxt(delimiter=",", header=HEADER.strip()),
    "commented spaced header": savetxt(header="a b c the_label"),
    "numbered features": "0,1,2,the label\n" + BARE,
    "target first": FRAME.iloc[:, [3, 0, 1, 2]].to_csv(index=False),
}
WITHOUT_NAMES = {
    "bare": BARE,
    "savetxt": savetxt(),
    "aligned": FRAME.to_string(index=False, header=False),
    "tabs and spaces": "".join(r.replace(",", " ", 2) for r in BARE.splitlines(True)).replace(
        ",", "\t"
    ),
    "title": "My measurements of May\n" + savetxt(),
    "trailing commas": BARE.replace("\n", ",\n"),
    "pandas' numbers": pd.DataFrame(FRAME.to_numpy()).to_csv(index=False),
    "pandas' numbers and index": pd.DataFrame(FRAME.to_numpy()).to_csv(),
}


@pytest.mark.parametrize(
    ("content", "target"),
    [pytest.param(text, "the label", id=name) for name, text in WITH_HEADER.items()]
    + [pytest.param(text, "last", id=f"no names, {name}") for name, text in WITHOUT_NAMES.items()],
)
def test_however_it_was_saved_it_is_the_clean_table(read, content, target):
    data = read(content, target=target)
    assert (data.inputs.tolist(), data.labels.tolist()) == (INPUTS, LABELS)
    assert (data.inputs.dtype, data.labels.dtype) == (torch.float32, torch.int64)
    assert data.fingerprint == read(CLEAN, target=-1).fingerprint


@given(
    st.lists(
        st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=3, max_size=3),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from(",;\t "),
    st.sampled_from(".,"),
    st.booleans(),
)
def test_any_numbers_come_back_exactly(tmp_path_factory, rows, delimiter, decimal, header):
    rows = [[0.5, -0.5, 0.25], *rows]
    path = tmp_path_factory.getbasetemp() / "any.csv"
    frame = pd.DataFrame(rows, columns=list("abc"))
    frame.to_csv(path, sep=delimiter, decimal=decimal, header=header, index=False)
    assert read_data(path, float64=True).inputs.tolist() == rows


COUNTED = "".join(f"{row},{row**2}.5\n" for row in (3, 1, 0, 2, 4))
SQUARES = [[9.5], [1.5], [0.5], [4.5], [16.5]]


@pytest.mark.parametrize(
    ("content", "message", "options", "inputs"),
    [
        (
            "a;b\n1.234;5\n",
            "line 2: '1.234' could be 1.234 .* or 1234",
            {"decimal": ","},
            [[1234, 5]],
        ),
        ("a;b\n1,125;5\n", "line 2: '1,125' could be", {"decimal": ","}, [[1.125, 5]]),
        ("a\tb\n1,125\t5\n", "'1,125' could be", {"decimal": "."}, [[1125, 5]]),
        ("a;b\n0,5;1.234\n", "'1.234' could be", {"decimal": ","}, [[0.5, 1234]]),
        ("0,1\n5,3\n", "header or data", {"header": False}, [[0, 1], [5, 3]]),
        ("0,1\n5,3\n", "header or data", {"header": True}, [[5, 3]]),
        ("2019,2020,2021\n.5,1,2\n", "header or data", {"header": True}, [[0.5, 1, 2]]),
        ("3,2,iris\n5,3,1\n7,1,2\n", "header or data", {"skip_rows": 1}, [[5, 3, 1], [7, 1, 2]]),
        ("userId,a\n17,2\n9,3\n", "'userId'.* IDs", {"drop": ["userid"]}, [[2], [3]]),
        ("ID,a\n17,2\n9,3\n", "'ID'.* IDs", {"keep": ["id"]}, [[17, 2], [9, 3]]),
        (COUNTED, "column 1 looks like row numbers", {"drop": ["first"]}, SQUARES),
        (",a\n0.5,2\n", "may be an index", {"keep": ["1"]}, [[0.5, 2]]),
        ("a,,b\n5,0,2\n", "column 2 has no name", {"drop": ["2"]}, [[5, 2]]),
        ("a,day,who\n1,2024-05-01,Al\n", "'day'.* holds text", {"drop": ["day,who"]}, [[1]]),
        ("a,who,b\n1,Al,2\n", "'who'.* holds text", {"columns": ["b,a"]}, [[2, 1]]),
        ("a,b\n1,\n2,4\n", "line 2, column 2 .*empty", {"drop": ["b"]}, [[1], [2]]),
        ("a,Label\n1,2\n", "looks like the labels", {"target": "none"}, [[1, 2]]),
        ("a\n1,5\n2,5\n", "decimal commas", {"delimiter": ";"}, [[1.5], [2.5]]),
        ("a,b\n1,5,2,5\n", "decimal commas", {"skip_rows": 1}, [[1, 5, 2, 5]]),
        ("4 3\n" + "7;5;2\n" * 4, "line 1 .* --skip-rows", {"skip_rows": 1}, [[7, 5, 2]] * 4),
        ("a,b\n1,2\n".encode("utf-16-le"), "utf-16-le", {"encoding": "utf-16-le"}, [[1, 2]]),
    ],
)
def test_what_is_ambiguous_is_refused_until_an_option_settles_it(
    read, content, message, options, inputs
):
    with pytest.raises(FsdError, match=message):
        read(content)
    assert read(content, **options).inputs.tolist() == inputs


@pytest.mark.parametrize(
    ("content", "target", "message"),
    [
        ("", None, "is empty"),
        (HEADER, None, "no rows of numbers"),
        ("1,NA,NA\n4,5,6\n7,8,5\n", None, "line 1, column 2: 'NA'"),
        ("1,,\n4,5,6\n7,8,5\n", None, "line 1, column 2: the cell is empty"),
        ("a\tb\tc\n1\t\t3\n\t5\t6\n", None, "line 2, column 2"),
        ("a,b\n1,2\n3,#DIV/0!\n", None, "line 3, column 2"),
        ("a,b\n1,2\n3,1_000\n", None, "'1_000' is not"),
        ("a,b\n1,2\n3,1e99\n", None, "Row 1 .* infinity"),
        ("a;b\n1,5;2.5\n", None, "'2.5' is no number"),
        (CLEAN + "1,2,3\n", None, "line 6 has 3 cells"),
        (CLEAN + "1,5,2,3,4\n", None, "line 6 has 5 cells"),
        (CLEAN + CLEAN, None, "line 6, column 1"),
        (CLEAN + "1,2,3,\n", -1, "line 6, column 4"),
        (CLEAN + "1,2,3,seven\n", -1, "'seven' is text"),
        (CLEAN + "18.875,-13,3628.25,26\n", -1, "line 6 looks like a total"),
        ("y,a\ncat,1\ndog,4\nTotal,5\n", "y", "line 4 looks like a total"),
        ('a,y\n1,"cat\n2,dog\n', "y", "line 2: a quotation mark"),
        ("a,y\n1,cat\n2,Cat\n", "y", "'Cat' and 'cat' one class"),
        ("a,y,y\n1,2,3\n", "y", "2 columns named"),
        (CLEAN, "the lable", "Did you mean 'the label'"),
        (BARE, "label", "no header"),
        (BARE, 0, "count from 1 to 4"),
        (BARE, 3, "--target last, or --target -2"),
        (BARE, 5, "count from 1 to 4"),
        ("y\n1\n2\n", "y", "no columns left"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], None, "truncated"),
        (b"PAR1\x15\x04", None, "damaged"),
    ],
)
def test_a_fault_is_named(read, content, target, message):
    with pytest.raises(FsdError, match=message) as refusal:
        read(content, target=target)
    assert "table.csv" in str(refusal.value)


@pytest.mark.parametrize(("target", "column"), [(1, 0), ("2", 1), (4, 3), (-2, 2), ("GRÖSSE", 1)])
def test_the_target_by_name_or_number(read, target, column):
    data = read(CLEAN, target=target)
    assert data.labels.tolist() == FRAME.iloc[:, column].tolist()
    assert data.inputs.tolist() == np.delete(FRAME.to_numpy(), column, 1).tolist()
    assert f"column {column + 1} ('{FRAME.columns[column]}') of 4" in " ".join(data.notes)


def test_without_a_target_every_column_is_an_input(read):
    data = read(BARE)
    assert (data.inputs.tolist(), data.labels) == (FRAME.to_numpy().tolist(), None)
    assert "no labels" in " ".join(data.notes)


def test_class_names_truth_values_and_the_first_row_of_a_bare_table(read):
    data = read("5.5,True,é\n4.5,FALSE,b\n3.5,true,e\u0301\n", target="last")
    assert (data.inputs.tolist(), data.labels.tolist()) == (
        [[5.5, 1], [4.5, 0], [3.5, 1]],
        [1, 0, 1],
    )
    assert "'b', 'é'" in " ".join(data.notes)


def test_what_was_done_is_reported(read):
    notes = " ".join(read(("Mai\n" + FRAME.to_csv(sep=";", decimal=",")).encode("cp1252")).notes)
    for words in ("cp1252", "'Mai'", "commas as decimal", "unnamed index", "'Größe'"):
        assert words in notes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_classes_are_numbered_alike_in_every_encoding(read, encoding):
    content, options = "a,y\n5,€\n3,é\n8,œ\n9,z\n".encode(encoding), {}
    if encoding == "cp1252":
        with pytest.raises(FsdError, match="--encoding cp1252"):
            read(content, target="y")
        options = {"encoding": encoding}
        assert read("a,y\n5,été\n3,hiver\n".encode(encoding), target="y").labels.tolist() == [1, 0]
    data = read(content, target="y", **options)
    assert (data.classes, data.labels.tolist()) == (["z", "é", "œ", "€"], [3, 1, 2, 0])


@pytest.mark.parametrize("encoding", ["ascii", "no-such-encoding"])
def test_a_wrong_encoding_is_not_replaced_by_another(read, encoding):
    with pytest.raises(FsdError, match=f"table.csv with --encoding {encoding}"):
        read(CLEAN, encoding=encoding)


def test_rows_longer_than_the_csv_modules_limit_for_a_cell(read):
    values = np.random.default_rng(0).random((3, 8000))
    content = pd.DataFrame(values).to_csv(index=False, header=False)
    assert np.array_equal(read(content, float64=True).inputs, values)


def test_a_decimal_mark_is_found_far_down(read):
    assert read("a;b\n" + "1,125;7\n" * 300 + "0,5;7\n").inputs[0].tolist() == [1.125, 7]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_size_limit(read, monkeypatch, pack):
    content = ("a,b\n" + "5,3\n" * 99).encode()
    monkeypatch.setattr(opening, "MAX_TABLE_BYTES", len(content))
    assert len(read(pack(content)).inputs) == 99
    with pytest.raises(FsdError, match="more than 400 bytes"):
        read(pack(content + b"\n"))


@needs_real_data
@pytest.mark.parametrize(
    ("name", "shape", "mean"), [("concrete", (1030, 8), 35.818), ("housing", (506, 13), 22.533)]
)
def test_real_tables(name, shape, mean):
    data = read_data(REAL_DATA / "uci" / f"{name}.txt", target="last")
    assert (data.inputs.shape, float(data.labels.mean())) == (shape, pytest.approx(mean, abs=1e-3))


def test_a_comment_that_could_be_an_example_is_refused(read):
    for content in ("y,a\nred,1.5\n# 3 red,3.5\n", "y,a\n# 3 red,3.5\nred,1.5\n"):
        with pytest.raises(FsdError, match="could be a comment or an example"):
            read(content, target="y")
        assert len(read(content.replace("# ", ""), target="y").inputs) == 2
    assert read("a,b\n1,2\n# 3,4\n# Done\n").inputs.tolist() == [[1, 2]]


def test_a_short_first_row_is_no_title(read):
    with pytest.raises(FsdError, match="line 1 has 2 cells"):
        read("cat,1.5\n" + "dog,2.5,3,4.5\ncat,1,7.5,2\n" * 2, target="first")


@pytest.mark.parametrize("names", ["10,20,50,100", "64,8,32", "5,17", "1.0,3.0,9.0", "0.1,0.5,0.9"])
@pytest.mark.parametrize("count", [2, 50])
def test_round_numbers_above_fractions_may_be_a_header(read, names, count):
    values = np.random.default_rng(0).uniform(0, 120, (count, names.count(",") + 1)).round(3)
    content = f"{names}\n{pd.DataFrame(values).to_csv(index=False, header=False)}"
    with pytest.raises(FsdError, match="--header or --no-header"):
        read(content)
    assert read(content, header=True, float64=True).inputs.tolist() == values.tolist()
    assert len(read(content, header=False).inputs) == count + 1


@pytest.mark.parametrize(
    "names",
    [
        np.linspace(400.5, 700.5, 6),
        [1990, 1995, 2000, 2005, 2010, 2015],
        [2019, 2020, 2021],
        [900.1, 880.7, 811.2, 790.0],
        np.geomspace(0.01, 0.9, 12).round(4),
        [0.1, 0.2, 0.3, 0.4],
    ],
    ids=str,
)
@pytest.mark.parametrize("scale", [1, 3000])
def test_a_header_of_numbers_is_not_taken_for_a_row(read, names, scale):
    values = np.random.default_rng(0).random((40, len(names))) * scale
    if scale > 1 and len(names) == 4 and names[0] > 1:
        values += 10000  # Uneven numbers among the data's own would be a row like any other.
    content = pd.DataFrame(values, columns=names).to_csv(index=False)
    with pytest.raises(FsdError, match="--header or --no-header"):
        read(content)
    np.testing.assert_allclose(read(content, header=True).inputs, values, rtol=1e-6)


@given(seed=st.integers(0, 2**16), rows=st.integers(10, 60), width=st.integers(1, 12))
def test_an_ordinary_first_row_is_a_row(tmp_path_factory, seed, rows, width):
    values = np.random.default_rng(seed).normal(size=(rows, width)) + 5 * np.arange(width)
    np.savetxt(path := tmp_path_factory.mktemp("table") / "plain.csv", values, delimiter=",")
    assert len(read_data(path).inputs) == rows


@pytest.mark.parametrize(
    "form", ["${:.2f}", "{:.0f} €", "-${:,.2f}", "{:.1f}%", "USD {:.2f}", "{:.0f} kg"]
)
def test_amounts_are_not_taken_for_classes(read, form):
    frame = FRAME.assign(**{"the label": [form.format(x) for x in (100.5, 99.25, 1200, 7)]})
    with pytest.raises(FsdError, match="holds amounts such as"):
        read(frame.to_csv(index=False), target="last")


@pytest.mark.parametrize(
    "names", ["c0 c1 c2 c3", "n0144 n0145 n0146 n0147", "<=$50K >$50K >$50K >$50K"]
)
def test_classes_may_have_numbers_in_their_names(read, names):
    content = FRAME.assign(**{"the label": names.split()}).to_csv(index=False)
    assert read(content, target="last").classes == sorted(set(names.split()))
