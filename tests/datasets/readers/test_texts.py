"""Files of text as people save them."""

import gzip

import pandas as pd
import pytest

from fsdbench.datasets.readers.reading import ReadOptions
from fsdbench.datasets.readers.texts import read_texts
from fsdbench.estimators import FsdError

TEXTS = ["PK was his name, they said", '"Go home" she said', "Nobody came to the café"]
TABLE = pd.DataFrame({"review": TEXTS, "stars": [1, 5, 3]})


def read(path, content, **options):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_texts(path, ReadOptions(**options))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\n".join(TEXTS)),
        ("a.txt", "\r\n".join(TEXTS).encode("cp1252")),
        ("a.csv", TABLE.to_csv(index=False)),
        ("a.csv", TABLE.to_csv(index=False, sep=";")),
        ("a.csv", TABLE.to_csv(quoting=1).replace('","', '", "')),
        ("a.CSV.gz", gzip.compress(TABLE.to_csv(header=False).encode(), mtime=0)),
        ("a.tsv", TABLE.to_csv(index=False, sep="\t")),
        ("a.tsv", "".join(f"{text}\t1\n" for text in TEXTS)),
    ],
)
def test_each_form_gives_the_texts(tmp_path, name, content):
    assert read(tmp_path / name, content).texts == TEXTS


def test_a_quoted_text_keeps_its_tabs_and_lines_and_an_empty_one_drops_its_class(tmp_path):
    table = pd.DataFrame({"text": ["one\ttwo\nthree", " ", "PAR1 four"], "y": [0, 1, 2]})
    found = read(tmp_path / "a.tsv", table.to_csv(sep="\t", index=False), target="last")
    assert (found.texts, found.classes) == (["one\ttwo\nthree", "PAR1 four"], ["0", "2"])


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "Reviews,\ntext,label\na b c,1\n", "above its header"),
        ("a.csv", "Reviews\nx;y\na b c;1\nd e f;0\n", "number of cells"),
        ("a.csv", "text,text\na,b\n", "two columns of one name"),
        ("a.csv", "x,y\na b c,d e f\ng h i,j k l\n", "--array"),
        ("a.jsonl", '{"input_ids": [1, 2], "attention_mask": [1]}\n', "as long as its ids"),
        ("a.arrow", b"ARROW1\0\0", "Arrow"),
    ],
)
def test_what_is_unclear_is_named(tmp_path, name, content, words):
    with pytest.raises(FsdError, match=words):
        read(tmp_path / name, content)
