import io
import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from marginal_abuse.errors import UserError
from marginal_abuse.serving import Scorer, score

COLUMNS = ["item", "score", "flagged", "truncated", "probability", "n_windows"]
OFFLINE = """
import sys
def refuse(event, args):
    assert event not in ("socket.connect", "socket.getaddrinfo"), event
sys.addaudithook(refuse)
from marginal_abuse.cli import main
assert main(["score", *sys.argv[1:]]) == 0
print([name for name in ("lightning", "torch", "transformers") if name in sys.modules])
"""


@pytest.fixture
def frame(exported, stored):
    texts = stored(exported[0])["text"].to_list()
    texts = [texts[0], "", " ".join(texts[:9]), None, 'a, "b"\nc', texts[0], texts[1]]
    return pl.DataFrame({"id": ["z", "007", "long", "1e3", "z", "b", "a"], "text": texts})


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize("kind", ["csv", "ndjson", "parquet"])
def test_rows_keep_their_order_and_ids(cli, bundle, frame, tmp_path, monkeypatch, kind, piped):
    getattr(frame, f"write_{kind}")(path := tmp_path / "texts")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    result = cli("score", bundle, "-" if piped else path, "--backend", "onnx")
    found = pl.read_csv(result.out.encode(), schema_overrides={"item": pl.String})
    alone = Scorer.load(bundle, backend="onnx")
    assert found.columns == COLUMNS
    assert found["item"].to_list() == frame["id"].to_list()
    assert np.allclose(
        found["score"], [alone.table([text])["score"][0] for text in frame["text"]], atol=1e-6
    )
    assert found["flagged"].to_list() == (found["probability"] >= alone.threshold).to_list()
    assert "scored in windows" in result.err


def test_each_row_is_scored_whatever_its_text_holds(exported, tmp_path):
    scorer = Scorer.load(exported[1], backend="onnx")
    pieces = st.sampled_from(["text", "id", "User | Post | Vote", ",", ";", "\t", '"', "\n", "é"])

    @settings(max_examples=20)
    @given(st.lists(st.lists(pieces, max_size=4).map("".join), min_size=1, max_size=6))
    def check(texts):
        frame = pl.DataFrame({"id": [f"0{n}" for n in range(len(texts))], "text": texts})
        frame.write_csv(path := tmp_path / "texts.csv")
        for found in (score(scorer, path), score(scorer, frame.to_pandas())):
            assert found["item"].to_list() == frame["id"].to_list()
            assert np.allclose(found["score"], scorer.table(texts)["score"], atol=1e-6)

    check()


def test_a_long_text_gets_its_highest_window_or_is_marked(bundle, frame, caplog, monkeypatch):
    words = [word for word in frame["text"][2].split() if word.isalpha()][:47]
    text, starts = " ".join(words), (0, 11, 22, 33)  # windows hold 14 tokens and share 3
    windows, cutting = (
        Scorer.load(bundle, backend="onnx", long_texts=way) for way in ("windows", "truncate")
    )
    each = windows.table([" ".join(words[at : at + 14]) for at in starts])["score"].to_numpy()
    assert np.ptp(each) > 1e-3
    columns = ["score", "truncated", "n_windows"]
    assert windows.table([text])[columns].row(0) == (pytest.approx(each.max()), False, 4)
    assert cutting.table([text])[columns].row(0) == (pytest.approx(each[0]), True, 1)
    assert not cutting.table([" ".join(words[:14])])["truncated"].item()
    monkeypatch.setattr("marginal_abuse.serving.scorer.logger.handlers", [caplog.handler])
    cutting.probabilities([text])
    assert "1 of 1 texts were truncated" in caplog.text


def test_windows_that_span_chunks_belong_to_their_text(bundle, frame):
    texts = ["short", " ".join([frame["text"][2]] * 20), "", frame["text"][2]]
    small, large = (Scorer.load(bundle, backend="onnx", batch_size=n).table(texts) for n in (1, 64))
    assert small["n_windows"].to_list() == large["n_windows"].to_list()
    assert small["n_windows"].max() > 128
    assert np.allclose(small["score"], large["score"], atol=1e-6)


def test_python_input(bundle):
    scorer = Scorer.load(bundle)
    assert scorer.probabilities([]).shape == (0,)
    assert len(set(scorer.probabilities(iter(["", None, float("nan"), " "])))) == 1
    assert scorer.probabilities(["a \ud83d"]) == scorer.probabilities(["a \ufffd"])
    for wrong in ("a text", [3], pl.DataFrame({"text": ["a"]})):
        with pytest.raises(UserError):
            scorer.probabilities(wrong)


def test_a_header_alone_gives_a_header(cli, bundle, tmp_path):
    (path := tmp_path / "texts.csv").write_text("id,text\n")
    assert cli("score", bundle, path).out == ",".join(COLUMNS) + "\n"


def test_no_file_is_lost(cli, bundle, tmp_path):
    content = "id,text\n" + "1,fine\n" * 5000 + "2,one,too many\n"
    (path := tmp_path / "texts.csv").write_text(content)
    (out := tmp_path / "scores.csv").write_text("earlier")
    assert "Line 5,002" in cli("score", bundle, path, "--out", out).err
    for texts in (path, tmp_path):
        assert "overwrite its input" in cli("score", bundle, texts, "--out", path).err
    assert (path.read_text(), out.read_text()) == (content, "earlier")


def test_onnx_needs_no_torch_and_no_network(bundle):
    command = [sys.executable, "-c", OFFLINE, bundle, "--format", "txt"]
    done = subprocess.run(command, input="one\n\nthree\n", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [line.partition(",")[0] for line in done.stdout.split()] == ["item", "1", "2", "3", "[]"]


def test_torch_needs_no_network(bundle, monkeypatch):
    attempts = []
    monkeypatch.setattr("socket.socket.connect", lambda *args: attempts.append(args))
    monkeypatch.setattr("socket.getaddrinfo", lambda *args, **_: attempts.append(args))
    assert len(Scorer.load(bundle, backend="torch").table(["a text"])) == 1
    assert not attempts


def test_without_onnxruntime_torch_is_used(bundle, monkeypatch):
    monkeypatch.setattr("marginal_abuse.serving.backends.find_spec", lambda name: None)
    assert Scorer.load(bundle).backend == "torch"
    with pytest.raises(UserError, match="needs onnxruntime"):
        Scorer.load(bundle, backend="onnx")


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("bundle.json", "auto"),
        ("head.safetensors", "auto"),
        ("tokenizer/tokenizer.json", "auto"),
        ("model.int8.onnx", "int8"),
        ("model.onnx", "onnx"),
        ("encoder.safetensors", "torch"),
        ("encoder.json", "torch"),
    ],
)
def test_a_damaged_or_missing_file_is_named(bundle, name, backend):
    (bundle / name).write_bytes((bundle / name).read_bytes()[:-9])
    with pytest.raises(UserError, match=f"{name} is damaged"):
        Scorer.load(bundle, backend="auto" if backend == "int8" else backend)  # it is the default
    (bundle / name).unlink()
    with pytest.raises(UserError, match=f"incomplete: it has no {name}"):
        Scorer.load(bundle, backend=backend)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "Upgrade"),
        ({"threshold": 50}, "damaged.*threshold"),
        ({"max_length": 2}, "damaged.*max_length"),
        ({"files": None}, "damaged"),
        ({"pooling": {"kind": "mean", "weights": [1], "bias": 0, "label_model": None}}, "damaged"),
    ],
)
def test_a_newer_or_altered_manifest_is_refused(bundle, change, message):
    path = bundle / "bundle.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        Scorer.load(bundle)


def test_what_is_no_model_is_named(cli, tmp_path):
    (texts := tmp_path / "texts.csv").write_text("text\nhello\n")
    assert "neither a run nor a bundle" in cli("score", tmp_path, texts).err
    assert "There is no folder" in cli("score", texts, tmp_path / "bundle").err
