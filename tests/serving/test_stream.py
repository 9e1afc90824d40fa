import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from marginal_abuse.data import load_texts, stream
from marginal_abuse.data.stream import stream_texts
from marginal_abuse.errors import UserError


def streamed(path, **options):
    return pl.concat(stream_texts(path, **options))["text"].to_list()


def write_bare(path, texts):
    path.write_text("id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts)))
    return path


@pytest.mark.parametrize("block", [1, 20, 2**22])
@pytest.mark.parametrize(
    "texts",
    [
        ['"so" she said', "plain", '"whole"'],
        ["plain", '"never closed', "next"],
        ['"opens here', "between", 'closes here"', "after"],
        ["plain", '"last line'],
    ],
)
def test_unquoted_tsv_keeps_its_quotes_and_rows(tmp_path, monkeypatch, texts, block):
    monkeypatch.setattr(stream, "_BATCH_SIZE", block)
    assert streamed(write_bare(tmp_path / "texts.tsv", texts)) == texts


@pytest.mark.parametrize("block", [1, 20, 2**22])
def test_quoted_tsv_is_unquoted(tmp_path, monkeypatch, block):
    monkeypatch.setattr(stream, "_BATCH_SIZE", block)
    texts = ['"so" she said', "plain", "two\nlines", "a\ttab"]
    pl.DataFrame({"id": [*"abcd"], "text": texts}).write_csv(tmp_path / "t.tsv", separator="\t")
    assert streamed(tmp_path / "t.tsv") == texts


@settings(max_examples=60)
@given(st.lists(st.text('a"', min_size=1, max_size=4), min_size=1, max_size=4))
def test_tsv_streams_as_it_loads(tmp_path_factory, texts):
    path = write_bare(tmp_path_factory.mktemp("tsv") / "texts.tsv", texts)
    assert streamed(path) == load_texts(path)["text"].fill_null("").to_list()


@pytest.mark.parametrize("kind", ["csv", "ndjson", "parquet"])
def test_batches_of_long_texts_have_fewer_rows(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(stream, "_BATCH_SIZE", 20_000)
    texts = [f"{n} " + "x" * 1000 for n in range(100)]
    getattr(pl.DataFrame({"text": texts}), f"write_{kind}")(path := tmp_path / "texts")
    batches = list(stream_texts(path))
    assert max(map(len, batches)) < 40
    assert pl.concat(batches).rows() == [(str(n), text) for n, text in enumerate(texts, 1)]


def test_an_error_in_a_later_batch_says_where_that_starts(tmp_path):
    pl.DataFrame({"text": ["a", "b", "c", "x" * 2**21]}).write_ndjson(path := tmp_path / "texts")
    with pytest.raises(UserError, match="Counting from row 3: In row 2"):
        streamed(path, rows=2)
