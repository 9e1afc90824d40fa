"""Every row is read, whatever it holds and wherever a block of bytes ends."""

import csv
import gzip
import io
import json
import zipfile
from datetime import timedelta
from unittest.mock import Mock

import chardet
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from marginal_abuse.data import load, load_texts, stream_texts
from marginal_abuse.data.readers import cells, formats
from marginal_abuse.data.readers.files import item_column, read_table
from marginal_abuse.errors import UserError

PIECES = [
    "text",
    "id",
    "User",
    "Post",
    "Vote",
    " | ",
    ",",
    ";",
    "\t",
    '"',
    "\n",
    " ",
    "é",
    "{",
    "7",
]
TEXTS = st.lists(st.lists(st.sampled_from(PIECES), max_size=6).map("".join), min_size=1, max_size=9)


@pytest.fixture(params=[16, 2**20], ids=["small blocks", "one block"])
def blocks(request, monkeypatch):
    monkeypatch.setattr(formats, "BLOCK_BYTES", request.param)


def streamed(path, **options):
    return pl.concat(stream_texts(path, **options))


@settings(max_examples=200)
@given(
    texts=TEXTS,
    kind=st.sampled_from([",", ";", "\t", "|", "one column", "jsonl", "json", "parquet"]),
    ending=st.sampled_from(["\n", "\r\n"]),
    block=st.sampled_from([24, 2**20]),
)
def test_streaming_and_loading_give_each_row(tmp_path_factory, texts, kind, ending, block):
    path = tmp_path_factory.getbasetemp() / "texts"
    rows = [(str(number), text) for number, text in enumerate(texts, 1)]
    frame = pl.DataFrame(rows, schema=["id", "text"], orient="row")
    if kind in ("jsonl", "json", "parquet"):
        getattr(frame, "write_" + kind.replace("jsonl", "ndjson"))(path)
    else:
        table = [row[kind == "one column" :] for row in [("id", "text"), *rows]]
        with path.open("w", encoding="utf-8", newline=ending) as file:
            csv.writer(file, delimiter=kind[-1].replace("n", ","), lineterminator="\n").writerows(
                table
            )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "BLOCK_BYTES", block)
        assert streamed(path).rows() == load_texts(path).rows() == rows


@pytest.mark.usefixtures("blocks")
@pytest.mark.parametrize(
    "texts",
    [
        ['"so" she said', "plain", '"whole"'],
        ["plain", '"never closed', "next"],
        ['"opens here', "between", 'closes here"', "after"],
        ["plain", '"last line'],
    ],
)
def test_unquoted_tsv_keeps_its_quotes_and_rows(tmp_path, texts):
    path = tmp_path / "texts.tsv"
    path.write_text("id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts)))
    assert streamed(path)["text"].to_list() == texts


@pytest.mark.parametrize(
    "above",
    ["", "Batch 4\n", "Labels\n\n", "Batch 4,\n,\n", "Exported 1 May, by the tool\n", "sep=,\n"],
)
def test_a_title_is_skipped_and_no_text_is_the_header(tmp_path, above):
    texts = ["hello", "Home | User | Post | Vote | Help", "text", "bye"]
    body = "".join(f"{n},{text}\n" for n, text in enumerate(texts))
    (path := tmp_path / "texts.csv").write_text(f"{above}id,text\n{body}")
    assert streamed(path)["text"].to_list() == texts


@pytest.mark.parametrize("header", ["id,body", "number,words"])
def test_an_absent_column_is_called_absent(tmp_path, header):
    rows = '1,"so, Post"\n2,Home | User | Post | Vote\n3,comment\n4,"a ""b"""\n'
    (path := tmp_path / "texts.csv").write_text(f"{header}\n{rows}")
    names = ", ".join(map(repr, header.split(",")))
    for read in (streamed, load_texts):
        with pytest.raises(UserError, match=f"no column 'comment_text'.*columns are {names}"):
            read(path, text="comment_text")


@pytest.mark.usefixtures("blocks")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_unicode_is_read_even_if_the_first_accent_comes_late(tmp_path, encoding):
    texts = ["plain words"] * 50 + ["naïve 🤡"]
    (path := tmp_path / "texts").write_bytes("\n".join(["text", *texts]).encode(encoding))
    assert streamed(path)["text"].to_list() == texts


def test_a_guessed_encoding_is_named_and_a_given_one_is_used(tmp_path, cli):
    (path := tmp_path / "votes.csv").write_bytes("item,rater,label\nżółw,a,1\n".encode("cp1250"))
    assert "is not UTF-8, and is read as" in cli("aggregate", path).err
    assert load(path, encoding="cp1250").items["item"].to_list() == ["żółw"]
    for wrong, message in (("utf-8", "--encoding"), ("cp9", "no encoding"), ("hex", "no encoding")):
        with pytest.raises(UserError, match=message):
            load(path, encoding=wrong)


@pytest.mark.parametrize("kind", ["csv", "ndjson", "parquet"])
def test_batches_of_long_texts_have_fewer_rows(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(formats, "BLOCK_BYTES", 10_000)
    monkeypatch.setattr(formats, "BATCH_BYTES", 10_000)
    texts = ["x" * 1000] * 100  # Parquet stores this once
    getattr(pl.DataFrame({"text": texts}), f"write_{kind}")(path := tmp_path / "texts")
    batches = list(stream_texts(path))
    assert max(map(len, batches)) < 40
    assert pl.concat(batches).rows() == [(str(n), text) for n, text in enumerate(texts, 1)]


def test_an_error_in_a_later_batch_names_its_row(tmp_path):
    texts = ["x" * 2**19] * 5 + ["x" * 2**21]
    pl.DataFrame({"text": texts}).write_ndjson(path := tmp_path / "texts")
    with pytest.raises(UserError, match="In row 6, the 'text' cell is past the limit"):
        streamed(path)


def test_a_record_with_its_votes_inside_is_one_row(tmp_path):
    votes = [{"rater": "a", "label": 1}, {"rater": "b", "label": 0}]
    records = [{"id": n, "text": "hi", "votes": votes[:n]} for n in range(3)]
    (path := tmp_path / "texts").write_text(json.dumps(records))
    assert streamed(path)["item"].to_list() == ["0", "1", "2"]


@pytest.mark.parametrize("what", ["rows", "cells", "bytes"])
@pytest.mark.parametrize("kind", ["csv", "ndjson", "parquet"])
def test_size_limits_grow_with_the_memory_allowed(tmp_path, monkeypatch, what, kind):
    frame = pl.DataFrame({"item": range(100), "rater": "a", "label": 1})
    getattr(frame, f"write_{kind}")(buffer := io.BytesIO())
    (path := tmp_path / "votes").write_bytes(gzip.compress(buffer.getvalue()))
    monkeypatch.setitem(cells.SIZE_LIMITS, what, 50)
    with pytest.raises(UserError, match=f"limit of 50 {what}.*MARGINAL_ABUSE_MEMORY_GB"):
        load(path)
    monkeypatch.setenv("MARGINAL_ABUSE_MEMORY_GB", "400")
    assert load(path).n_votes == 100


@pytest.mark.parametrize("far", ['<c r="XFD1048576"><v>1</v></c>', '<c r="XFD1048576" s="0"/>'])
def test_a_far_cell_in_a_workbook_is_refused_unless_it_is_empty(tmp_path, far):
    pl.DataFrame({"item": ["a"], "rater": ["b"], "label": [1]}).write_excel(plain := io.BytesIO())
    row = f'<row r="1048576">{far}</row></sheetData>'.encode()
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path := tmp_path / "far.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"</sheetData>", row))
    if "<v>" in far:
        with pytest.raises(UserError, match="cells in a workbook"):
            load(path)
    else:
        assert load(path).n_votes == 1


def test_a_plain_table_is_read_from_a_file_or_a_frame(tmp_path):
    (path := tmp_path / "scores.csv").write_text("Vendor scores\n\nComment ID;score\n007;0,5\n;\n")
    table = read_table(path)
    assert (table.rows(), item_column(table)) == ([("007", "0,5")], "Comment ID")
    assert read_table(pl.DataFrame({"id": [7], "score": [0.5]})).rows() == [("7", "0.5")]


@pytest.mark.usefixtures("blocks")
def test_a_stray_carriage_return_does_not_unquote_a_lone_column(tmp_path):
    (path := tmp_path / "texts.csv").write_bytes(b'text\nx\ry\n"a ""b"""\n')
    assert streamed(path)["text"].to_list() == ["x\ry", 'a "b"']


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_encoding_that_shows_only_after_the_first_block_is_detected(tmp_path, cli, pack):
    late = "naïve café, déjà vu"
    rows = [f"{n},r,1,{'plain words ' * 100}" for n in range(4000)]
    content = "\n".join(["item,rater,label,text", *rows, f'last,r,0,"{late}"']).encode("cp1252")
    assert content[: formats.BLOCK_BYTES].isascii()
    (path := tmp_path / "votes.csv").write_bytes(pack(content))
    assert streamed(path)["text"][-1] == streamed(path, encoding="cp1252")["text"][-1] == late
    assert "is not UTF-8, and is read as Windows-1252" in cli("aggregate", path).err


@pytest.mark.parametrize(("last", "n_calls"), [("plain", 0), ("naïve", 1)])
def test_the_detector_gets_one_block_at_most(tmp_path, monkeypatch, last, n_calls):
    monkeypatch.setattr(formats, "BLOCK_BYTES", 64)
    monkeypatch.setattr(chardet, "detect", detect := Mock(wraps=chardet.detect))
    texts = ["plain words"] * 50 + [last] * 50
    (path := tmp_path / "texts").write_bytes("\n".join(["text", *texts]).encode())
    assert streamed(path)["text"].to_list() == texts
    assert detect.call_count == n_calls


def test_regular_quoting_never_takes_the_slow_parser(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "BLOCK_BYTES", 256)  # so that some blocks end inside a cell
    monkeypatch.delattr(formats._CsvParser, "_by_csv")
    frame = pl.DataFrame({"item": map(str, range(200)), "text": 'Well, "so"\nshe said é'})
    frame.write_csv(path := tmp_path / "texts.csv")
    assert streamed(path).equals(frame)


def test_a_frames_durations_bytes_and_gaps_become_strings():
    frame = pl.DataFrame(
        {"n": [7.0, None], "took": [timedelta(seconds=5), None], "b": [b"x", b"y"]}
    )
    assert read_table(frame).rows() == [("7", "0:00:05", "x"), (None, None, "y")]


def test_the_limit_on_rows_does_not_hold_for_a_stream(tmp_path, monkeypatch):
    monkeypatch.setitem(cells.SIZE_LIMITS, "rows", 50)
    pl.DataFrame({"text": ["hi"] * 100}).write_csv(path := tmp_path / "texts.csv")
    assert len(pl.concat(stream_texts(source=path))) == 100
    with pytest.raises(UserError, match="limit of 50 rows"):
        load_texts(path)
