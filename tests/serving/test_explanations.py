"""The search is checked on a stand-in whose insults are known, and the plumbing on real bundles."""

import asyncio
import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from marginal_abuse.errors import UserError
from marginal_abuse.serving import Scorer, score
from marginal_abuse.tasks.kinds import sigmoid

RELEASED = Path(__file__).parents[1] / "compatibility"
INSULTS = {
    "idiot": 20,
    "moron": 20,
    "fool": 5,
    "silly": -1,
    "дурак": 9,
    "笨蛋": 9,
    "โง่": 9,
    "🖕": 9,
}
FILLER = "The council met again on Tuesday to talk about the new bridge. "
TEXT = "you are a fool"


class Lexicon:
    """Gives a text the log odds of its worst insult, so that a second one adds nothing."""

    explain = Scorer.explain
    context = action_thresholds = ()
    bundle = SimpleNamespace(max_length=16)

    def __init__(self, threshold=0.5, reads=None):
        self.decisions, self.thresholds, self.reads, self.seen = [""], {"": threshold}, reads, []

    def table_of(self, rows):
        texts = [text for (text,) in rows]
        self.seen += texts
        letters = [re.sub(r"[ .*\u200b]", "", text[: self.reads].lower()) for text in texts]
        logits = [max([-4, *(v for k, v in INSULTS.items() if k in text)]) for text in letters]
        cut = [len(text) > (self.reads or np.inf) for text in texts]
        return pl.DataFrame({"probability": sigmoid(np.array(logits)), "truncated": cut})


def named(text, row):
    return [text[span["start"] : span["end"]] for span in row["reason_spans"]]


def removed(text, row):
    for span in sorted(row["reason_spans"], key=lambda span: -span["start"]):
        text = text[: span["start"]].removesuffix(" ") + text[span["end"] :]
    return text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("🙂 İ say, you are an idiot!", ["idiot"]),
        ("Only a moron would say so. What an idiot you are, you fool", ["moron", "idiot", "fool"]),
        ("Idiot, idiot, you IDIOT, such an idiot", ["Idiot", "idiot", "IDIOT", "idiot"]),
        ("you are an i d i o t my friend", ["i d i o t"]),
        ("you are an i..d..i..o..t, friend", ["i..d..i..o..t"]),
        ("such an i.d.i.o.t, and a mo\u200br*on.", ["i.d.i.o.t", "mo\u200br*on"]),
        ("ну ты и дурак, конечно", ["дурак"]),
        ("你是一个笨蛋，真的", ["笨蛋"]),
        ("well then🖕🏽bye", ["🖕🏽"]),
        (FILLER * 30 + "An idiot. " + FILLER * 30 + "A moron. " + FILLER, ["idiot", "moron"]),
        ((FILLER * 3 + "Idiot. ") * 9, ["Idiot"] * 9),
    ],
    ids=range(11),
)
def test_the_insults_are_named_and_nothing_else(text, words):
    (row,) = Lexicon().explain([text]).to_dicts()
    assert sorted(named(text, row)) == sorted(words)
    assert sorted(row["reason"].lower().split(", ")) == sorted({*map(str.lower, words)})


def test_the_search_ends_once_the_flag_is_gone():
    assert Lexicon(0.5).explain(["a silly idiot"])["reason"].to_list() == ["idiot"]
    assert Lexicon(0.1).explain(["a silly idiot"])["reason"].to_list() == ["idiot, silly"]


def test_a_script_with_no_spaces_gets_a_short_run():
    text = "วันนี้อากาศดีมากแต่คุณโง่จริงๆนะครับ"
    (row,) = Lexicon().explain([text]).to_dicts()
    assert 0 < len(row["reason"]) < 10
    assert "โง่" not in removed(text, row)


def test_only_flags_are_explained_unless_a_decision_is_named_or_there_is_no_threshold():
    texts = ["you fool", "good day", "", None, "?!"]
    strict = Lexicon(0.999)
    assert strict.explain(texts)["reason"].to_list() == [None] * 5
    assert len(strict.seen) == 5
    for table in (strict.explain(texts, decision=""), Lexicon(None).explain(texts)):
        assert table["reason"].to_list() == ["fool", "", "", "", ""]
    with pytest.raises(UserError, match="no decision 'threat'"):
        strict.explain(texts, decision="threat")


def test_words_that_the_model_never_read_are_not_named():
    text = "You fool. " + FILLER * 2 + "Idiot. " + FILLER * 20 + "Moron."
    assert Lexicon(reads=100).explain([text])["reason"].to_list() == ["fool"]


@pytest.mark.parametrize("filler", [FILLER, "a ", "x", "!", "字", "e\u0301\u0301", "\n"])
def test_a_long_text_costs_one_more_reading_and_a_fixed_amount(filler):
    scorer, padding = Lexicon(), filler * (50_000 // len(filler))
    text = f"{padding}, you idiot, {padding}"
    assert scorer.explain([text])["reason"].to_list() == ["idiot"]
    assert sum(map(len, scorer.seen)) < 2 * len(text) + 50 * 450


@settings(max_examples=50)
@given(st.text(st.characters() | st.sampled_from(" .a\ud83d"), max_size=200))
def test_positions_hold_whatever_is_around_the_word(around):
    text = f"{around}\n\nidiot\n\n{around}"
    (row,) = Lexicon().explain([text]).to_dicts()
    assert "idiot" in named(text, row)


@pytest.mark.parametrize("backend", ["torch", "onnx", "int8"])
def test_removing_the_words_lowers_the_probability_on_every_backend(exported, stored, backend):
    scorer = Scorer.load(exported[1], backend=backend, threshold=0)
    texts = stored(exported[0])["text"].to_list()[:4]
    table = scorer.explain(texts)
    assert table.drop("reason", "reason_spans").equals(scorer.table(texts))
    after = scorer.probabilities(map(removed, texts, table.to_dicts()))
    assert (after < table["probability"].to_numpy()).all()
    assert scorer.explain([]).schema == table.schema


def test_the_decision_is_that_of_the_action_or_the_first_flag(monkeypatch):
    scorer = Scorer.load(RELEASED / "v2" / "bundle", threshold=1)

    async def explain():  # as in a notebook, whose event loop is running
        return scorer.explain([TEXT], iter(["what a day"])).row(0, named=True)

    assert asyncio.run(explain())["reason_decision"] is None
    scorer.threshold = {"severity.at_least_2": 0, "target.is_person": 0}
    assert asyncio.run(explain())["reason_decision"] == "severity.at_least_2"
    actions = [{"name": "review", "decision": "target.is_person", "threshold": 0}]
    monkeypatch.setattr(Scorer, "action_thresholds", actions)
    row = asyncio.run(explain())
    assert (row["action"], row["reason_decision"]) == ("review", "target.is_person")
    after = scorer.table([removed(TEXT, row)], ["what a day"])
    assert after["target.is_person.probability"][0] < row["target.is_person.probability"]


def test_the_command_adds_the_reason_and_keeps_it_text(cli, exported, stored, tmp_path):
    texts = [re.sub(r"(\w+)", r"@\1", text) for text in stored(exported[0])["text"][:3]] + [""]
    pl.DataFrame({"text": texts}).write_csv(path := tmp_path / "texts.csv")
    table = score(exported[1], path, explain=True, threshold=0)
    result = cli("score", exported[1], path, "--explain", "--threshold=0")
    found = pl.read_csv(result.out.encode())
    assert table["reason"].str.starts_with("@").any()
    assert found["reason"].to_list() == [reason and f"'{reason}" for reason in table["reason"]]
    assert [*map(json.loads, found["reason_spans"])] == table["reason_spans"].to_list()
    out = tmp_path / "scores.parquet"
    assert cli("score", exported[1], path, "--explain", "--threshold=0", "--out", out).status == 0
    assert pl.read_parquet(out).equals(table)
