"""Files as people save them give the documents of the clean file, or a message that says where the fault is."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os

import pyarrow as pa
import pytest
from pyarrow import parquet

from shardline.model.errors import UserError
from shardline.train.data import readers

from .helpers import corpus_of, data_of, jsonl, texts_in, write

pytestmark = pytest.mark.usefixtures("workspace")
TEXTS = ["NA", "007", "2020-01-01", 'naïve, "文字"\u2028same\x85line', "two\n\nlines\t", "null", "1.50"]
ROWS = [
    {"id": mixed, "text": text} for mixed, text in zip([1, "a", None, [2], {"b": 3}, 1.5, True], TEXTS, strict=True)
]
TABLE = pa.table({"other": range(len(TEXTS)), "text": TEXTS})


def delimited(**options):
    writer = csv.DictWriter(text := io.StringIO(), ["id", "text"], lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue().encode()


def written_by(write_table):
    write_table(sink := io.BytesIO())
    return sink.getvalue()


def arrow(open_writer):
    def write_table(sink):
        with open_writer(sink, TABLE.schema) as writer:
            writer.write_table(TABLE, max_chunksize=3)

    return written_by(write_table)


TEXT_FORMATS = {
    "a.jsonl": jsonl(*ROWS),
    "a.ndjson": jsonl(*ROWS),
    "list.json": json.dumps(ROWS).encode(),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False).encode(),
    "lines.json": jsonl(*ROWS),
    "a.csv": delimited(),
    "a.tsv": delimited(delimiter="\t"),
}
FORMATS = TEXT_FORMATS | {
    "a.parquet": written_by(lambda sink: parquet.write_table(TABLE, sink, row_group_size=2)),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "file.arrow": arrow(pa.ipc.new_file),
}
COMPRESS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}
HABITS = {
    "bom": lambda content: b"\xef\xbb\xbf" + content,
    "crlf": lambda content: content.replace(b"\n", b"\r\n"),
    "blank lines": lambda content: b"\n" + content + b"\n \n",
    "no final newline": lambda content: content.rstrip(b"\n"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_documents(name):
    assert texts_in(corpus_of({name.upper(): FORMATS[name]})) == TEXTS


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_however_it_was_saved(name, habit):
    assert texts_in(corpus_of({name: HABITS[habit](FORMATS[name])})) == TEXTS


@pytest.mark.parametrize("suffix", COMPRESS)
@pytest.mark.parametrize("name", ["a.jsonl", "list.json", "a.csv", "stream.arrow"])
def test_or_compressed(name, suffix):
    packed = COMPRESS[suffix](FORMATS[name])
    assert texts_in(corpus_of({name + suffix.upper(): packed})) == TEXTS
    with pytest.raises(UserError, match=f"{name}{suffix.upper()} cannot be read"):
        corpus_of({name + suffix.upper(): packed[: len(packed) // 2]})


def test_a_text_file_is_one_document_unless_each_line_is():
    clean = "naïve\n\n文字\u2028still the same line\n"
    files = {"A.TXT": b"\xef\xbb\xbf" + clean.replace("\n", "\r\n").encode(), ".DS_Store": b"\xff", "empty.txt": b"\n"}
    assert texts_in(corpus_of(files)) == [clean]
    assert texts_in(corpus_of(per_line=True)) == ["naïve", "文字\u2028still the same line"]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.jsonl", b'{"text": null}\n{"text": "a"}\n\n{"text": " "}\n{}\n{"text": 7}\nnull'),
        ("a.csv", b"text,id\n,1\na,2\n ,3\n,\n\n7,4"),
    ],
)
def test_empty_rows_are_skipped_and_counted(name, content):
    data = data_of({name: content})
    assert texts_in(data.training.sources[0].corpus) == ["a", "7"]
    assert data.describe()[0][2] == "2 documents, 4 tokens, 2 target tokens; 4 empty ones skipped"


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", b"one\n" * 30_000 + "café".encode("latin-1"), r"a\.txt, line 30001 is not UTF-8"),
        ("a.csv", "text\none".encode("utf-16"), r"a\.csv, line 1 is not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"\n', r"a\.jsonl, line 3 is not one JSON object"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b", "id": 1}', r"line 2: there is no field 'text'.* are: 'body', 'id'"),
        ("a.jsonl", b'{"text": ["a"]}', r"line 1: 'text' is \['a'\], which is not text"),
        ("a.jsonl", b'"a"', r"line 1: it is 'a', not an object"),
        ("a.jsonl", b'{"text": "\\ud83d"}', r"line 1: 'text' holds half of a surrogate pair"),
        ("a.jsonl", b'{"\\u001b[2J": 1}', r"The fields are: '\\x1b\[2J'"),
        ("a.jsonl", jsonl({"text": "x" * 2000}), r"line 1 is over the limit"),
        ("a.json", b'[{"text": "a"},\n{"text": b}]', r"a\.json, line 2 is not valid JSON"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', r"a\.json, line 2 is not valid JSON"),
        ("a.json", b'{"data": [{"text": "a"}]}', r"The fields are: 'data'"),
        ("a.csv", b'text,id\n"a\nb",1\nc,d,2', r"a\.csv, line 4 has 3 cells, but the header has 2"),
        ("a.csv", b'text\na\n"b\nc', r"a\.csv, line 3 has a stray or unclosed quote"),
        ("a.csv", b"text;id\na;1", r"The fields are: 'text;id'.*data\.delimiter"),
        ("a.csv", b"text,text\na,b", r"two columns 'text'"),
        ("a.parquet", b"not parquet", r"a\.parquet cannot be read"),
        (
            "a.parquet",
            written_by(lambda sink: parquet.write_table(TABLE.drop("text"), sink)),
            r"row 1: .* are: 'other'",
        ),
        ("a.zip", b"PK", "Unpack it"),
        ("a.txt", b"", "nothing to learn"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named_with_its_place(workspace, monkeypatch, name, content, message):
    monkeypatch.setattr(readers, "MAX_ROW_CHARACTERS", 1000)
    with pytest.raises(UserError, match=message):
        corpus_of({name: content})
    assert not list(workspace.glob("cache/*/*.bin"))


def test_the_delimiter_and_the_field_are_settings():
    assert texts_in(corpus_of({"a.csv": b"id;body\n1;a, b"}, delimiter=";", text_field="body")) == ["a, b"]


def test_globs_and_names_that_look_like_them():
    write({"b[1].txt": b"b", "a.txt": b"a", "c.md": b"c"})
    assert texts_in(corpus_of(path="data/*.txt")) == ["a", "b"]
    assert texts_in(corpus_of(path="data/b[1].txt")) == ["b"]


def test_a_pipe_is_refused_at_once():
    os.mkfifo("pipe")
    with pytest.raises(UserError, match="is a pipe"):
        corpus_of(path="pipe")


def test_a_tsv_whose_quotes_are_text():
    files = {"a.tsv": b'id\ttext\n1\t"Hi\n2\tplain\n3\tend"'}
    with pytest.raises(UserError, match=r"a\.tsv, line 2: .*data\.quoting=false"):
        corpus_of(files)
    assert texts_in(corpus_of(quoting=False)) == ['"Hi', "plain", 'end"']
    assert len(texts_in(corpus_of(quoting=True))) == 1


def test_a_field_of_plain_text_is_refused():
    with pytest.raises(UserError, match="is plain text, which has no fields"):
        corpus_of({"a.jsonlines": jsonl({"body": "a"})}, text_field="body")
