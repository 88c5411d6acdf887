"""Texts, conversations and pairs as people save them."""

import gzip
import io
import json
import re
import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from workbooks import workbook

from fsdbench.datasets.readers.interface import ReadOptions
from fsdbench.datasets.readers.texts import Chat, Pair, read_texts, texts_of
from fsdbench.estimators import FsdError

TEXTS = ["PK was his name, they said", '"Go home" she said', "Nobody came to the café"]
CHINESE = ["这家餐厅很好吃", "服务太慢了", "下次还会再来"]
DATES = ["2024-05-01 10:30:00 UTC", "May 2, 2024", "2024年5月3日"]
TABLE = pd.DataFrame({"blurb": TEXTS, "stars": [1, 5, 3]})
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": " Why?\n"}
ANSWER = {"role": "assistant", "content": "Because."}
SHAREGPT = [{"from": "human", "value": " Why?\n"}, {"from": "gpt", "value": "Because."}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "2"}


@pytest.fixture
def read(tmp_path):
    def call(name, content, **options):
        content = saved(content) if isinstance(content, openpyxl.Workbook) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_texts(tmp_path / name, ReadOptions(**options))

    return call


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def rows(**columns):
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def saved(book):
    book.save(file := io.BytesIO())
    return file.getvalue()


def parquet(records):
    pyarrow.parquet.write_table(pa.Table.from_struct_array(pa.array(records)), file := io.BytesIO())
    return file.getvalue()


def flat(records):
    cells = [
        {k: json.dumps(v) if isinstance(v, list) else v for k, v in r.items()} for r in records
    ]
    return pd.DataFrame(cells)


def excel(records):
    flat(records).to_excel(file := io.BytesIO(), index=False)
    return file.getvalue()


FORMS = {
    "a.jsonl": lambda records: lines(*records),
    "a.json": json.dumps,
    "indented": lambda records: json.dumps(records, indent=2, ensure_ascii=False),
    "a.parquet": parquet,
    "a.csv": lambda records: flat(records).to_csv(index=False),
    "pandas.csv": lambda records: pd.DataFrame(records).to_csv(),
    "a.tsv": lambda records: flat(records).to_csv(index=False, sep="\t"),
    "a.xlsx": excel,
}
RECORDS = {
    "messages": (
        rows(id=["chat-1", "chat-2"], messages=[[USER, ANSWER], [SYSTEM, USER, ANSWER]]),
        [Chat([USER, ANSWER]), Chat([SYSTEM, USER, ANSWER])],
    ),
    "messages beside a prompt and a text": (
        rows(prompt=["Why?"], text=["<s>Why?"], messages=[[USER, ANSWER]]),
        [Chat([USER, ANSWER])],
    ),
    "sharegpt": (
        rows(source=TEXTS[:2], conversations=[SHAREGPT] * 2, system=["Be brief.", None]),
        [Chat([SYSTEM, USER, ANSWER]), Chat([USER, ANSWER])],
    ),
    "tools": (
        rows(messages=[[USER, CALLING | {"content": None}, RESULT]], tools=['[{"name": "add"}]']),
        [Chat([USER, CALLING, RESULT], [{"name": "add"}])],
    ),
    "sharegpt's tools": (
        rows(
            conversations=[
                [
                    SHAREGPT[0],
                    {"from": "function_call", "value": json.dumps(CALL["function"])},
                    {"from": "observation", "value": "2"},
                ]
            ]
        ),
        [Chat([USER, CALLING, RESULT])],
    ),
    "contents in parts": (
        rows(messages=[[USER | {"content": [{"type": "text", "text": " Why?\n"}]}]]),
        [Chat([USER])],
    ),
    "alpaca": (
        rows(instruction=["Add.", "Hi."], input=["1, 2", ""], output=["3", "Ho."], text=TEXTS[:2]),
        [Pair("Add.\n\n1, 2", "3", True), Pair("Hi.", "Ho.", True)],
    ),
    "alpaca with history": (
        rows(
            instruction=[" Why?\n"] * 2,
            output=["Because."] * 2,
            history=[[[" Why?\n", "Because."]], []],
        ),
        [Chat([USER, ANSWER] * 2), Chat([USER, ANSWER])],
    ),
    "dolly": (
        rows(instruction=["Who?"], context=["Al did."], response=["Al"], category=["qa"]),
        [Pair("Who?\n\nAl did.", "Al", True)],
    ),
    "prompt and completion": (
        rows(prompt=["The sky is"], completion=[" blue"], system=["Be brief."]),
        [Pair("The sky is", " blue", True, "Be brief.")],
    ),
    "conversational prompt": (
        rows(prompt=[[USER, ANSWER, USER]], completion=[[ANSWER]], system=["Be brief."]),
        [Chat([SYSTEM, USER, ANSWER, USER, ANSWER], None, 4)],
    ),
    "source and target": (
        rows(id=["a-1"], source=["Good day"], target=["Guten Tag"]),
        [Pair("Good day", "Guten Tag", True)],
    ),
    "two inputs": (
        rows(hypothesis=["It is wet."], premise=["It rains."], label=[0]),
        [Pair("It rains.", "It is wet.", False)],
    ),
    "an origin and a class": (rows(source=TEXTS[::-1], target=["a", "b", "c"], text=TEXTS), TEXTS),
    "chinese beside a date": (rows(when=DATES, id=["a b c"] * 3, remark=CHINESE), CHINESE),
    "a review beside its class": (rows(review=TEXTS, sentiment=["good", "bad", "so-so"]), TEXTS),
    "prompts": (rows(prompt=TEXTS), TEXTS),
    "texts that look like JSON": (
        rows(text=(looks := ['Send\n{"a": 1}\n', json.dumps([USER]), '{"b": 2}'])),
        looks,
    ),
    "token ids and a class": (rows(input_ids=[[5]], labels=[1]), rows(input_ids=[[5]], labels=[1])),
    "token ids": (
        rows(input_ids=[[5, 6], [7]], position_ids=[[0, 0], [0]], completion_mask=[[0, 1], [1]]),
        rows(input_ids=[[5, 6], [7]], position_ids=[[0, 0], [0]], completion_mask=[[0, 1], [1]]),
    ),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("kind", RECORDS)
def test_each_kind_of_record_in_each_form(read, kind, name):
    records, examples = RECORDS[kind]
    found = read(name, FORMS[name](records))
    assert (found.examples, found.numbers) == (examples, list(range(len(examples))))


@pytest.mark.parametrize("kind", RECORDS)
@pytest.mark.parametrize("form", [iter, pd.DataFrame])
def test_each_kind_of_record_from_memory(kind, form):
    records, examples = RECORDS[kind]
    assert texts_of(form(records), ReadOptions()).examples == examples


def test_bare_values_and_a_dataset(read):
    from datasets import Dataset  # noqa: TID251

    for values, examples in ((TEXTS, TEXTS), ([[USER], [USER]], [Chat([USER])] * 2)):
        assert texts_of(values, ReadOptions()).examples == examples
        assert read("a.json", json.dumps(values)).examples == examples
        assert read("a.jsonl", lines(*values)).examples == examples
    other = CALLING | {"tool_calls": [CALL | {"function": {"name": "f", "arguments": {"b": 2}}}]}
    data = Dataset.from_list(rows(messages=[[USER, CALLING], [USER, other]]))
    assert texts_of(data, ReadOptions()).examples == [Chat([USER, CALLING]), Chat([USER, other])]
    with pytest.raises(FsdError, match="one str"):
        texts_of(TEXTS[0], ReadOptions())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\n".join(TEXTS)),
        ("a.txt", "\r\n\r\n".join(TEXTS).encode("utf-16")),
        ("a.txt", json.dumps(TEXTS, indent=1)),
        ("a", json.dumps(TEXTS)),
        ("a.csv", TABLE.to_csv(index=False)),
        ("a.csv", TABLE.to_csv(index=False, sep=";")),
        ("a.csv", TABLE.to_csv(quoting=1).replace('","', '", "')),
        ("a.CSV.gz", gzip.compress(TABLE.to_csv(header=False).encode(), mtime=0)),
        ("a.csv", TABLE.assign(stars=[None, 5, 3]).to_csv(header=False)),
        ("a.tsv", TABLE.to_csv(index=False, sep="\t")),
        ("a.tsv", "".join(f"{text}\t1\n" for text in TEXTS)),
    ],
)
def test_each_form_gives_the_texts(read, name, content):
    assert read(name, content).examples == TEXTS


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")), max_size=5))
def test_every_character_is_kept(tmp_path_factory, texts):
    texts = ["A first one.", *filter(str.strip, texts)]
    frame = pd.DataFrame({"text": texts, "label": 1})
    for name, content in (
        ("any.csv", frame.to_csv(index=False, lineterminator="\r\n")),
        ("any.json", json.dumps(texts, ensure_ascii=False)),
    ):
        (path := tmp_path_factory.getbasetemp() / name).write_bytes(content.encode())
        assert read_texts(path, ReadOptions()).examples == texts


@pytest.mark.parametrize(
    "texts",
    [
        ['{"a": 1}', "is what it sent.", "Then it stopped."],
        ["It sent", '{"a": 1}'],
        ["[1, 2]", "are the pages."],
        ['{"a": 1} is what it sent.', "Then it stopped."],
        ['["sic" he wrote', "and left."],
        ["[1] A footnote."],
    ],
)
def test_prose_may_look_like_json(read, texts):
    assert read("prose", "\n".join(texts)).examples == texts


def test_a_long_cell(read):
    texts = ["word, " * 25_000, "short"]
    assert read("a.csv", pd.DataFrame({"text": texts}).to_csv(index=False)).examples == texts


@pytest.mark.parametrize("name", FORMS)
def test_an_empty_text_keeps_its_number_and_drops_its_class(read, name):
    records = rows(text=["one\ntwo", "", " ", "PAR1 four"], y=["a", "", "c", "d"])
    found = read(name, FORMS[name](records), target="last")
    assert (found.examples, found.numbers) == (["one\ntwo", "PAR1 four"], [0, 3])
    assert found.classes == ["a", "d"]


def test_a_translation_goes_in_the_files_order_unless_asked(read):
    content = parquet(rows(translation=[{"de": "Ja", "en": "Yes"}]))
    assert read("a", content).examples == [Pair("Ja", "Yes", True)]
    assert read("a", content, columns=["en,de"]).examples == [Pair("Yes", "Ja", True)]


@pytest.mark.skipif(not hasattr(pa, "json_"), reason="pyarrow 19 brought the JSON type")
def test_parquets_json_type(read):
    contents = pa.array([json.dumps(USER["content"])], pa.json_())
    for messages in (
        pa.array([json.dumps(USER)], pa.json_()),
        pa.StructArray.from_arrays([pa.array(["user"]), contents], ["role", "content"]),
    ):
        table = pa.table({"messages": pa.ListArray.from_arrays([0, 1], messages)})
        pyarrow.parquet.write_table(table, file := io.BytesIO())
        assert read("a", file.getvalue()).examples == [Chat([USER])]


def test_pandas_index_is_not_the_last_column(read):
    assert read("a", TABLE.set_axis([7, 2, 4]).to_parquet(), target="last").classes == [1, 5, 3]


def test_what_was_passed_over_is_reported(read):
    notes = read("a.jsonl", lines(*RECORDS["alpaca"][0])).notes
    assert "Did not use 'text' (--array, --columns)." in notes


PREFERENCES = lines({"prompt": [USER], "chosen": [ANSWER], "rejected": [ANSWER]})
WHOLE = lines({"prompt": "Why?", "chosen": [USER, ANSWER], "rejected": [USER, ANSWER]})
SHEETS = workbook(Notes=[["Ours"]], Data=[["text", "de"], ["Yes", "Ja"]])
AB = ["a b c", "d e f"]


@pytest.mark.parametrize(
    ("name", "content", "words", "options", "examples"),
    [
        ("a.jsonl", lines({"source": "a b c", "n": 1}), "--array", {"array": "source"}, AB[:1]),
        ("a.jsonl", lines({"id": "a b c", "x": None}), "null", {"array": "id"}, AB[:1]),
        ("a.jsonl", lines({"ref": "doc-1", "n": 1}), "--array", {"array": "ref"}, ["doc-1"]),
        (
            "a.jsonl",
            lines({"x": "a b c", "y": "d e f"}),
            "--columns",
            {"columns": ["y,x"]},
            [Pair("d e f", "a b c", True)],
        ),
        (
            "a.jsonl",
            lines({"note": "a b c", "talk": [USER]}),
            "--array",
            {"array": "talk"},
            [Chat([USER])],
        ),
        (
            "a.jsonl",
            lines(USER, ANSWER),
            "one message",
            {"array": "content"},
            [" Why?\n", "Because."],
        ),
        (
            "a.jsonl",
            PREFERENCES,
            "--columns prompt,chosen",
            {"columns": ["prompt,chosen"]},
            [Chat([USER, ANSWER], None, 1)],
        ),
        ("a.jsonl", WHOLE, "--array chosen", {"array": "chosen"}, [Chat([USER, ANSWER])]),
        (
            "a.jsonl",
            lines({"question": "a", "context": "b", "answer": "c"}),
            "--columns question,answer",
            {"columns": ["question,answer"]},
            [Pair("a", "c", True)],
        ),
        ("a.csv", "blurb,mood\na b c,glad\nd e f,glad\n", "--header", {"header": True}, AB),
        (
            "a.csv",
            "Great,none\nd e f,1\n",
            "--header",
            {"header": False, "array": "1"},
            ["Great", "d e f"],
        ),
        ("a.csv", "How was it?,2024\na b c,1\nd e f,2\n", "--header", {"header": True}, AB),
        ("a.csv", "Ours,\nblurb,n\na b c,1\n", "--skip-rows", {"skip_rows": 1}, AB[:1]),
        (
            "a.json",
            json.dumps(rows(smiles=["C1CC1"], name=["a b"])),
            "--array",
            {"array": "smiles"},
            ["C1CC1"],
        ),
        (
            "a.json",
            json.dumps(rows(source=["go", "go"], target=AB)),
            "--columns",
            {"columns": ["source,target"]},
            [Pair("go", text, True) for text in AB],
        ),
        (
            "a.json",
            json.dumps(rows(said=[*CHINESE, CHINESE[0]], shop=[*AB, *AB])),
            "--array",
            {"array": "said"},
            [*CHINESE, CHINESE[0]],
        ),
        ("a.csv", "a b c,\nd e f,1\n", "--header", {"header": False}, AB),
        ("a.csv", "0,1\na b c,1\nd e f,0\n", "--header", {"header": True}, AB),
        ("a.csv", "What did you think of it?\na b c\nd e f\n", "--header", {"header": True}, AB),
        (
            "a.csv",
            "Why?,question\nSo.,answer\n",
            "--header",
            {"header": False, "array": "1"},
            ["Why?", "So."],
        ),
        ("a.csv", "Reviews,\ntext,label\na b c,1\n", "--skip-rows 1", {"skip_rows": 1}, AB[:1]),
        (
            "a.csv",
            "text\na, b\n",
            "--delimiter none",
            {"delimiter": "none", "skip_rows": 1},
            ["a, b"],
        ),
        (
            "a.txt",
            "1\ta b c\n0\td e f\n",
            "--delimiter tab",
            {"delimiter": "tab", "header": False},
            AB,
        ),
        ("a.txt", "id,text\n1,a b c\n", "--delimiter ','", {"delimiter": ","}, AB[:1]),
        ("a.txt", "a\tb\nc\td\n", "--delimiter none", {"delimiter": "none"}, ["a\tb", "c\td"]),
        (
            "a.txt",
            "[1]\n[2]\nSo.",
            "line 3 .*--delimiter none",
            {"delimiter": "none"},
            ["[1]", "[2]", "So."],
        ),
        ("a.txt", "\n".join(CHINESE).encode("gbk"), "gbk", {"encoding": "gbk"}, CHINESE),
        ("a.xlsx", SHEETS, "--array", {"array": "Data"}, ["Yes"]),
        ("a.xlsx", SHEETS, "--columns", {"array": "Data", "columns": ["de"]}, ["Ja"]),
    ],
)
def test_what_is_ambiguous_is_refused_until_a_flag_settles_it(
    read, name, content, words, options, examples
):
    with pytest.raises(FsdError, match=words):
        read(name, content)
    assert read(name, content, **options).examples == examples


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "Reviews\nx;y\na b c;1\nd e f;0\n", "line 2 has 2 cells"),
        ("a.csv", "text,n\na b,1\nc d,2\nTotal,3\n", "line 4 looks like a total"),
        ("a.jsonl", lines({"input_ids": [1, 2], "labels": [1, None]}), "holds a null"),
        ("a.csv", "text,text\na,b\n", "two columns of one name"),
        ("a.csv", "text,y\na,1\ntext,y\nb,0\n", "line 3 repeats the header"),
        ("a.csv", 'y,text\n1,"a b\n0,c d\n', "line 2: a quotation mark"),
        ("a.csv", 'y,text\n1,"a b\n0,"c d"\n', "line 2: a quotation mark"),
        ("a.tsv", 'y\ttext\n1\t"a b\n0\tc d"\n', "line 2: a quotation mark"),
        ("a.tsv", 'y\ttext\n1\t"a ""b"""\n0\t"c d\n', "line 3: a quotation mark"),
        ("a.jsonl", lines({"id": "a", "text": None}, {"id": "b", "text": "c"}), "line 1: 'text'"),
        ("a.parquet", parquet(rows(id=["a", "b"], blurb=[None, "c d"])), "row 1: 'blurb'"),
        ("a.json", '[\n"a",\n"b \\ud83d"\n]', "line 3: '\\ud83d' is a lone surrogate"),
        ("a.json", '["a", 5]', "line 1, record 2: 'text' holds '5'"),
        ("a.json", '[\n"a",\n"b" "c"\n]', "line 3 is not valid JSON"),
        ("a.jsonl", lines([USER], [USER | {"content": "\udc00"}]), "line 2: '\\udc00'"),
        ("a.jsonl", lines([USER], [USER | {"role": "judge"}]), "line 2: message 1 has the role"),
        ("a.jsonl", lines([USER], [USER, {"role": "assistant"}]), "line 2: message 2 has no text"),
        ("a.jsonl", lines({"messages": [USER | {"content": [{"type": "image"}]}]}), "an image"),
        ("a.jsonl", lines({"messages": [SYSTEM], "system": "Go on."}), "differ"),
        ("a.jsonl", lines({"messages": [USER]}, {"text": "a"}), "line 2: 'messages' is missing"),
        ("a.jsonl", lines({"prompt": "a", "completion": None}), "line 1: 'completion' is missing"),
        ("a.jsonl", lines({"input_ids": [1, 2], "attention_mask": [1]}), "as long as its ids"),
        ("a.xlsx", workbook(A=[["text"], ["a"], ["=A2"]]), "line 3: 'text' holds a formula"),
        ("a.arrow", b"ARROW1\0\0", "Arrow"),
    ],
)
def test_a_fault_is_named(read, name, content, words):
    with pytest.raises(FsdError, match=re.escape(words)):
        read(name, content)


def test_one_side_of_a_preference_needs_its_prompt_once(read):
    with pytest.raises(FsdError, match="--columns prompt,chosen"):
        read("a.jsonl", PREFERENCES, array="chosen")
    with pytest.raises(FsdError, match="--array chosen"):
        read("a.jsonl", WHOLE, columns=["prompt,chosen"])


def test_a_formatted_cell_far_away_costs_nothing(read):
    book = workbook(Data=[["text"], *([text] for text in TEXTS)])
    book["Data"]["Z100000"].number_format = "0.00"
    tracemalloc.start()
    try:
        assert read("a.xlsx", saved(book)).examples == TEXTS
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_a_formula_gives_its_calculated_text(read):
    content = saved(workbook(A=[["text"], ["a_x000D_b"], ["=A2"], ["=A9"]]))
    with (
        zipfile.ZipFile(io.BytesIO(content)) as old,
        zipfile.ZipFile(file := io.BytesIO(), "w") as new,
    ):
        for name in old.namelist():
            part = re.sub(
                rb"><f>A2</f><v ?(/|></v)>", b' t="str"><f>A2</f><v>c</v>', old.read(name)
            )
            new.writestr(name, re.sub(rb"><f>A9", b' t="str"><f>A9', part))
    assert read("a.xlsx", file.getvalue()).examples == ["a\rb", "c"]


def test_token_ids_in_arrays(read):
    np.savez(file := io.BytesIO(), input_ids=[[5, 0]], attention_mask=[[True, False]], labels=[1])
    assert read("a.npz", file.getvalue()).examples == [
        {"input_ids": [5, 0], "attention_mask": [1, 0], "labels": 1}
    ]


def test_western_text_in_cp1252_needs_no_flag(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("\n".join(TEXTS).encode("cp1252"))
    assert read_texts(path, ReadOptions()).examples == TEXTS


def test_a_short_first_text_beside_a_label_is_no_header(tmp_path):
    (path := tmp_path / "a.tsv").write_text("hide new secrets\t0\nso it goes\t1\nno wit\t0\n")
    assert read_texts(path, ReadOptions()).examples == ["hide new secrets", "so it goes", "no wit"]
