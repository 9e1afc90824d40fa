"""Grades, several questions and context, from a file to `Questions`."""

import io
import json
import sys
from dataclasses import asdict

import numpy as np
import polars as pl
import pytest

from marginal_abuse.data import (
    Source,
    assign_splits,
    load,
    load_questions,
    load_texts,
    simulate,
    storable,
    stream_texts,
)
from marginal_abuse.errors import UserError

POLICY = """item,rater,post,reply,hate,threat,severity,kinds
1,a,cats are best,so you say,no,none,low,
1,b,cats are best,so you say,no,,low,insult
2,a,who wants cake,so you say,yes,veiled,high,insult|threat
2,b,who wants cake,so you say,yes,open,medium,threat
3,a,,go away now,no,,medium,
"""
SCALE = ["low", "medium", "high"]


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "policy.csv").write_text(POLICY)
    return tmp_path / "policy.csv"


def cast(votes):
    """Each vote's class, by item and rater."""
    return {task + worker: label for task, worker, label in votes.to_crowdkit().to_numpy()}


def graded(*labels):
    return pl.DataFrame(
        {"item": "x", "rater": [f"r{n}" for n in range(len(labels))], "label": labels}
    )


def test_grades_keep_their_order_and_the_median_is_the_label():
    votes = load(
        graded("None", "strong", " mild", "unsure"),
        grades="[none,mild,strong,worst]",
        skip="unsure",
    )
    assert votes.ordered
    assert votes.classes == ("none", "mild", "strong", "worst")
    assert votes.class_counts().tolist() == [[1, 1, 1, 0]]
    assert votes.majority().tolist() == [1]
    assert load(graded("1.0", "-1", "0"), grades=[1, 0, -1]).label_index.tolist() == [0, 2, 1]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"grades": "[low,high]"}, "'medium' is not one of the grades"),
        ({"grades": "[low,medium,high,LOW]"}, "different labels"),
        ({"grades": "low"}, "different labels"),
        ({"grades": SCALE, "positive": "high"}, "not both"),
        ({"grades": SCALE, "skip": "low"}, "both `grades` and `skip`"),
    ],
)
def test_bad_grades_are_refused(fields, cause):
    with pytest.raises(UserError, match=cause):
        load(graded(*SCALE), **fields)


@pytest.mark.parametrize(
    ("labels", "advice"),
    [
        (["high", "None", "low", "medium"], "[None,low,medium,high]"),
        (["10", "2", "-1"], "[-1,2,10]"),
        (["2-Mid", "0-No", "1-Low"], "[0-No,1-Low,2-Mid]"),
        (["agree", "strongly agree", "disagree"], "[disagree,agree,strongly agree]"),
        (["hate", "none", "spam"], None),
        (["0", "1"], None),
    ],
)
def test_grades_are_suggested_for_a_scale(labels, advice, caplog):
    assert not load(graded(*labels)).ordered
    assert f"--grades '{advice}'" in caplog.text if advice else "--grades" not in caplog.text


def test_shared_settings_go_to_the_questions_that_they_fit(policy, caplog):
    asked = load_questions(
        policy, text="reply", label="[hate,threat,severity]", positive="[veiled,open]", grades=SCALE
    )
    assert cast(asked.votes["hate"]) == {"1a": "0", "1b": "0", "2a": "1", "2b": "1", "3a": "0"}
    assert cast(asked.votes["threat"]) == {"1a": "0", "2a": "1", "2b": "1"}
    assert asked.votes["severity"].classes == tuple(SCALE)
    assert asked.rows["threat"].tolist() == [0, 1]
    assert asked.items.columns == ["item", "text", "post"]  # `hate` never differs within an item
    assert "WARNING" not in caplog.text
    with pytest.raises(UserError, match="'vieled' never occurs"):
        load_questions(policy, label="[hate,threat]", positive="vieled", text="reply")


def test_each_of_several_questions_equals_itself_read_alone(policy):
    own = {
        "hate": {},
        "menace": {"label": "threat", "negative": "none"},
        "severity": {"grades": SCALE},
    }
    asked = load_questions(policy, questions=own, text="reply")
    assert list(asked.votes) == list(own)
    for name, fields in own.items():
        alone = load(policy, text="reply", **{"label": name} | fields)
        assert asked.votes[name].fingerprint == alone.fingerprint
        assert (
            load(policy, questions=own, text="reply", label=name).fingerprint == alone.fingerprint
        )


@pytest.mark.parametrize(
    "config",
    [
        "data: {source: {path: PATH, questions: QUESTIONS}}",
        "data: {source: {path: PATH}, questions: QUESTIONS}",
        "{data: {source: {path: PATH}}, questions: QUESTIONS}",
    ],
)
def test_a_config_holds_questions_as_typed(config, policy, tmp_path):
    asked = "{no: {label: hate, positive: [no]}, severity: {grades: [low, medium, high]}}"
    (tmp_path / "c.yaml").write_text(
        config.replace("PATH", str(policy)).replace("QUESTIONS", asked)
    )
    source = Source.of(tmp_path / "c.yaml")
    assert (
        source
        == Source(str(policy), questions=asked)
        == Source(**json.loads(json.dumps(asdict(source))))
    )
    assert load_questions(source, text="reply").votes["no"].majority().tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"questions": "{a: {label: hate}, a: {label: threat}}"}, "Two questions are named 'a'"),
        ({"questions": [{"name": "hate"}, {"name": "Hate"}]}, "Two questions are named"),
        ({"label": "[hate,hate]"}, "Two questions are named 'hate'"),
        ({"label": "[hate,sexual]"}, "Question 'sexual'.*no column"),
        ({"label": "[hate,severity]", "skip": SCALE}, "Question 'severity'.*no votes"),
        ({"questions": "{hate: {positve: yes}}"}, "'positve'"),
        ({"questions": "{hate: yes}"}, "not a name with settings"),
        ({"questions": "{hate: "}, "not valid YAML"),
        ({"questions": "{hate: {}, threat: {}}", "label": "kinds"}, "'kinds' is not one of them"),
        ({"label": "kinds", "options": "[insult,spam]"}, "Question 'spam'.*never occurs"),
        ({"label": "hate", "text": "reply", "context": "[post,title,forum]"}, "'title', 'forum'"),
        ({"label": "hate", "text": "reply", "context": "reply"}, "cannot be `context` too"),
        (
            {"label": "hate", "text": "reply", "context": "severity"},
            "'2' has more than one 'severity'",
        ),
    ],
)
def test_bad_questions_and_context_are_refused(policy, fields, cause):
    with pytest.raises(UserError, match=cause):
        load_questions(policy, **{"text": "reply"} | fields)


def test_standard_input_serves_every_question(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(POLICY.encode())))
    asked = load_questions("-", label=["hate", "threat"], text="reply")
    assert [own.n_votes for own in asked.votes.values()] == [5, 3]


def test_several_questions_in_other_layouts():
    votes = {"rater": ["a", "b"], "rude": [1, 0], "spam": [0, None]}
    objects = [dict(zip(votes, vote, strict=True)) for vote in zip(*votes.values(), strict=True)]
    pairs = {"coder_1": "a", "coder_2": "b", "rude_1": 1, "rude_2": 0, "spam_1": 0, "spam_2": None}
    for record, fields in [
        ({"votes": objects}, {"label": "[rude,spam]"}),
        (votes, {"label": "[rude,spam]"}),
        (pairs, {"label": "[rude_*,spam_*]", "rater": "coder_*"}),
    ]:
        asked = load_questions([{"id": "x"} | record], **fields)
        found = {name: cast(own) for name, own in asked.votes.items()}
        assert found == {"rude": {"xa": "1", "xb": "0"}, "spam": {"xa": "0"}}
        assert asked.items.columns == ["item"]


@pytest.mark.parametrize(
    "cells",
    [
        {"label": ["1|3", "", "3"]},
        {"label": ["1,3", None, "3"]},
        {"label": ["3; 1", "", "3"]},
        {"label": ["['1', '3']", "[]", "['3']"]},
        {"label": [["1", "3"], [], ["3"]]},
        {"label.1": [1, 0, 0], "label.3": [1, 0, 1]},
    ],
)
def test_a_tick_any_answer_becomes_a_question_for_each_option(cells):
    table = pl.DataFrame({"item": "x", "rater": ["a", "b", "c"]} | cells)
    asked = load_questions(table, label="label", options="all")
    found = {name: own.label_index.tolist() for name, own in asked.votes.items()}
    assert found == {"1": [1, 0, 0], "3": [1, 0, 1]}


def test_options_beside_other_questions_are_named_after_theirs(policy):
    asked = load_questions(policy, text="reply", questions="{hate: {}, kinds: {options: all}}")
    assert list(asked.votes) == ["hate", "kinds_insult", "kinds_threat"]
    with pytest.raises(UserError, match="--options all"):
        load([{"item": "x", "rater": "a", "label": ["insult", "threat"]}])


def test_context_is_kept_and_tells_items_apart(policy):
    votes = load(policy, label="hate", text="reply", context="POST")
    assert votes.context == ("post",)
    assert votes.items["post"].to_list() == ["cats are best", "who wants cake", ""]
    assert votes.fingerprint != load(policy, label="hate", text="reply").fingerprint
    assert load(policy, item="none", label="hate", text="reply", context="post").n_items == 3
    assert load(graded("1").with_columns(text=pl.lit("hi"), post=None), context="post").context


def test_texts_come_with_their_context_as_in_training(tmp_path):
    records = [
        {"id": "1", "text": ["hello", "how are you"], "body": "fine thanks"},
        {"id": "2", "body": "go away"},
    ]
    votes = load([r | {"rater": "a", "label": 1} for r in records], context="text")
    expected = [("1", "fine thanks", "hello\nhow are you"), ("2", "go away", "")]
    assert votes.items.select("item", "text", *votes.context).rows() == expected
    assert load_texts(records, context=list(votes.context)).rows() == expected
    assert pl.concat(stream_texts(records, context=list(votes.context))).rows() == expected
    for read in (load_texts, lambda *given, **fields: list(stream_texts(*given, **fields))):
        with pytest.raises(UserError, match="no column 'post' for `context`"):
            read(records[1:], context="post")

    pl.DataFrame({"id": ["x"], "post": ["any cake"], "comment": ["no cake"]}).write_csv(
        tmp_path / "t.csv"
    )
    joined = load(graded("1"), texts=tmp_path / "t.csv", context="post")
    assert joined.items.rows() == [("x", "no cake", "any cake")]


def test_gold_has_a_column_for_each_question(policy, tmp_path):
    gold = tmp_path / "gold.csv"
    gold.write_text("item,Severity,hate\n1,high,\n3,,yes\n")
    fields = {"text": "reply", "grades": SCALE, "gold": gold}
    asked = load_questions(policy, label="[hate,threat,severity]", **fields)
    assert asked.votes["severity"].items["gold"].to_list() == [2, None, None]
    assert asked.votes["hate"].items["gold"].to_list() == [None, None, 1]
    assert not asked.votes["threat"].has_gold
    assert load(policy, label="severity", **fields).items["gold"].to_list() == [2, None, None]
    with pytest.raises(UserError, match="named after one of them"):
        load_questions(asked, gold={"1": "yes"})
    gold.write_text("item,label\n")
    with pytest.raises(UserError, match="holds no labels"):
        load(policy, label="severity", **fields)


@pytest.mark.parametrize("kinds", [{"grades": 5}, {"questions": 4, "context": 1}])
def test_votes_in_memory_are_stored_whole(kinds, tmp_path):
    made = simulate(60, **kinds).questions
    gold = pl.DataFrame(
        {"item": ["3", "7"], "severity" if len(made.votes) > 1 else "label": [2, 0]}
    )
    made = assign_splits(load_questions(made, gold=gold), Source())
    again = load_questions(storable(made, tmp_path))
    assert again.fingerprint == made.fingerprint
    assert again.first.context == made.first.context
    assert np.array_equal(again.gold_items(), made.gold_items())


def test_germs_has_its_published_test_split(real_data):
    votes = load("germs")
    assert votes.ordered
    sizes = [(part.n_items, part.n_votes) for part in map(votes.select_split, ("train", "test"))]
    assert sizes == [(5998, 29170), (1986, 9534)]


def test_popquorn_is_graded_unless_it_is_cut(real_data):
    assert load("popquorn").classes == tuple("12345")
    assert load("popquorn", positive=[3, 4, 5]).is_binary


def test_convabuse_is_split_by_conversation_whatever_is_asked(real_data):
    sources = [
        Source("convabuse_full"),
        Source.of("configs/data/convabuse_context.yaml", label="sexist"),
    ]
    whole, one = (assign_splits(load_questions(source), source) for source in sources)
    assert (len(whole.votes), whole.n_items) == (13, 4185)
    assert whole.votes["severity"].classes == ("1", "0", "-1", "-2", "-3")
    assert one.only.context == ("prev_agent", "prev_user", "agent")
    assert whole.items["item", "split"].equals(one.items["item", "split"])
    assert whole.items.n_unique(["conv_id", "split"]) == whole.items["conv_id"].n_unique()
    assert 0.13 < (whole.items["split"] == "test").mean() < 0.17
