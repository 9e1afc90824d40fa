"""Any votes, written in any layout, read back as the same votes."""

import csv
import gzip
import io
import json

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from marginal_abuse.data import load
from marginal_abuse.errors import UserError

TEXTS = {"007": 'a "b", c; d', "7": "NA", "12e45": "zwölf\nlines\tand tabs", "-3": "=1+1"}
VOTES = st.dictionaries(
    st.tuples(st.sampled_from(sorted(TEXTS)), st.sampled_from(["1e3", "1000", "Zoë"])),
    st.sampled_from(["yes", "no"]),
    min_size=1,
).map(lambda votes: [(item, rater, label) for (item, rater), label in votes.items()])


def table(header, rows, sep=",", end="\n"):
    out = io.StringIO()
    csv.writer(out, delimiter=sep, lineterminator=end).writerows([header, *rows])
    return out.getvalue()


def long(votes, header=("item", "rater", "label", "text"), **how):
    return table(header, [(*vote, TEXTS[vote[0]]) for vote in votes], **how)


def by_item(votes, record):
    return [record(i, [(r, v) for j, r, v in votes if j == i]) for i in TEXTS]


def lines(records):
    return "\n".join(map(json.dumps, records))


def wide(votes):
    raters = ["1e3", "1000", "Zoë"]
    rows = by_item(votes, lambda i, given: [i, TEXTS[i], *map(dict(given).get, raters)])
    return table(["id", "text", *raters], rows)


def studio_task(item, given):
    def done(rater, label, **more):
        result = {"from_name": "abuse", "value": {"choices": [label]}}
        return {"completed_by": {"id": rater}, "result": [result], **more}

    answers = [*(done(*vote) for vote in given), done("x", "yes", was_cancelled=True)]
    return {"id": item, "data": {"text": TEXTS[item]}, "annotations": answers}


def argilla_flat(item, given):
    return {
        "id": item,
        "text": TEXTS[item],
        "abuse.responses": [*dict(given).values(), "yes"],
        "abuse.responses.users": [*dict(given), "x"],
        "abuse.responses.status": ["submitted"] * len(given) + ["draft"],
    }


def as_json(record):
    return lambda votes: json.dumps(by_item(votes, record))


def with_status(header, good, bad, **how):
    def write(votes):
        rows = [(*vote, TEXTS[vote[0]], good) for vote in votes]
        return table(header.split(), [*rows, ("7", "x", "yes", "NA", bad)], **how)

    return write


STUDIO = ["id", "annotator", "abuse", "text", "annotation_id"]
WRITERS = {
    "csv": long,
    "tsv": lambda votes: long(votes, sep="\t"),
    "spreadsheet": lambda votes: (
        (
            "Batch 4;;;\n;;;\n"
            + long(votes, (" ITEM", "Worker ID", "Label", "Text"), sep=";")
            + ";;;"
        )
        .replace("\n", "\r\n")
        .encode("cp1252")
    ),
    "old mac": lambda votes: long(votes).replace("\n", "\r"),
    "utf-16": lambda votes: long(votes, sep="\t").encode("utf-16"),
    "gzip with mark": lambda votes: gzip.compress(long(votes).encode("utf-8-sig")),
    "joined files": lambda votes: long(votes[:1]) + long(votes[1:]),
    "trailing cells": lambda votes: table(
        ["item", "rater", "label", "text"], [(*vote, TEXTS[vote[0]], "") for vote in votes]
    ),
    "wide": wide,
    "jsonl": lambda votes: lines(
        {"item": i, "rater": r, "label": v, "text": TEXTS[i]} for i, r, v in votes
    ),
    "nested": as_json(
        lambda i, given: {
            "id": i,
            "text": TEXTS[i],
            "label": "gold",
            "votes": [{"id": 1, "rater": r, "label": v} for r, v in given],
        }
    ),
    "by rater": as_json(lambda i, given: {"id": i, "text": TEXTS[i], "labels": dict(given)}),
    "parallel": as_json(
        lambda i, given: {
            "id": i,
            "text": TEXTS[i],
            "raters": [*dict(given)],
            "labels": [*dict(given).values()],
        }
    ),
    "lewidi": lambda votes: json.dumps(
        dict(
            by_item(
                votes,
                lambda i, given: (
                    i,
                    {
                        "text": TEXTS[i],
                        "annotators": ",".join(dict(given)),
                        "annotations": ",".join(dict(given).values()),
                        "hard_label": "1",
                    },
                ),
            )
        )
    ),
    "label studio": as_json(studio_task),
    "label studio csv": lambda votes: table(
        STUDIO, [*((*vote, TEXTS[vote[0]], 1) for vote in votes), ("9", "", "", "new", "")]
    ),
    "label studio min": lambda votes: json.dumps(
        [dict(zip(STUDIO, (*vote, TEXTS[vote[0]], 1), strict=True)) for vote in votes]
    ),
    "mturk": with_status(
        "HITId WorkerId Answer.abuse Input.post AssignmentStatus Approve", "Approved", "Rejected"
    ),
    "toloka": with_status(
        "INPUT:id ASSIGNMENT:worker_id OUTPUT:result INPUT:text ASSIGNMENT:status",
        "APPROVED",
        "EXPIRED",
        sep="\t",
    ),
    "appen": with_status("_unit_id _worker_id is_it_rude text _tainted", "false", "true"),
    "prodigy": lambda votes: lines(
        {"_input_hash": i, "_session_id": r, "text": TEXTS[i], "accept": [v], "answer": answer}
        for answer, given in (("accept", votes), ("reject", [("7", "x", "yes")]))
        for i, r, v in given
    ),
    "argilla": as_json(
        lambda i, given: {
            "id": i,
            "fields": {"text": TEXTS[i]},
            "responses": {"abuse": [{"user_id": r, "value": v} for r, v in given]},
        }
    ),
    "argilla flat": as_json(argilla_flat),
    "argilla csv": lambda votes: table(
        list(argilla_flat("7", [])), [list(row.values()) for row in by_item(votes, argilla_flat)]
    ),
}


def triples(annotations):
    return sorted(annotations.to_crowdkit().itertuples(index=False, name=None))


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("layouts") / "export"

    def read(content, **fields):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(path, **fields)

    return read


@pytest.mark.parametrize("layout", WRITERS)
@settings(max_examples=6)
@given(votes=VOTES)
def test_votes_survive_every_layout(read, layout, votes):
    found = read(WRITERS[layout](votes), **({"raters": "1*,Z*"} if layout == "wide" else {}))
    assert triples(found) == sorted((i, r, str(int(v == "yes"))) for i, r, v in votes)
    assert dict(found.items.select("item", "text").rows()) == {i: TEXTS[i] for i, _, _ in votes}
    assert found.fingerprint == read(long(votes[::-1])).fingerprint


@pytest.mark.parametrize("layout", WRITERS)
def test_a_layout_gives_the_subject_that_its_question_names_and_none_of_its_own(read, layout):
    content = WRITERS[layout]([("007", "1e3", "yes"), ("7", "1e3", "no"), ("7", "Zoë", "yes")])
    assert read(content, **({"raters": "1*,Z*"} if layout == "wide" else {})).report.subject is None
    if isinstance(content, str) and "abuse" in content:
        assert read(content.replace("abuse", "spam")).report.subject == "spam"


@pytest.mark.parametrize(
    ("column", "labels", "positive", "subject"),
    [
        ("is_spam", "0 1", None, "spam"),
        ("isSpam", "no yes", None, "spam"),
        ("Is this comment spam?", "no yes", None, "spam"),
        ("label", "ham spam", "spam", "spam"),
        ("hate_speech", "0 1", None, "hate"),
        ("Self-harm", "none mild severe", "mild,severe", "self_harm"),
        ("sexual_abuse", "0 1", None, "sexual_abuse"),
        ("is_spam", "0 1", "0", "not_spam"),
        ("not_spam", "0 1", "0", "spam"),
        ("abuse_type", "none spam", "spam", "spam"),
        ("label", "ham scam spam", "scam,spam", "scam_spam"),
        ("label", "ham spam", None, "spam"),
        ("Was this message sent in bulk to sell things, as spam is?", "no yes", None, "spam"),
        ("sex_harassment", "0 1", None, "sex_harassment"),
        ("is_shilling", "no yes", None, "shilling"),
        ("label", "fine shilling", "shilling", "shilling"),
        ("is_kind", "0 1", "0", None),
        ("hard_label", "0 1", None, None),
        ("perceived_toxicity", "0 1", None, None),
        ("Bewertung", "ok toxisch", "toxisch", None),
        ("triage", "fine toxic", "toxic", None),
        ("outcome", "approved takedown", "takedown", None),
        ("harassment", "0 1", None, None),
        ("Is it hateful or abusive?", "no yes", None, None),
        ("label", "fine insult threat", "insult,threat", None),
        ("label", "0 1", None, None),
        ("class", "fine hate offensive", "hate,offensive", None),
        ("rating", "fine toxic", "toxic", None),
        ("is_abusive", "no yes", None, None),
        ("rater_2", "0 1", None, None),
        ("Would most people want to leave the discussion?", "0 1", None, None),
    ],
)
def test_the_subject_follows_the_column_and_the_positive_labels(column, labels, positive, subject):
    frame = pl.DataFrame({column: labels.split()}).with_row_index("item")
    assert load(frame, label=column, rater="none", positive=positive).report.subject == subject


def test_frames_and_binary_files(read):
    import datasets

    votes = [("007", "a", "yes"), ("7", "a", "no"), ("7", "b", "yes")]
    expected = read(long(votes))
    frame = pl.read_csv(long(votes).encode(), infer_schema=False)
    for data in (frame, frame.lazy(), frame.to_pandas(), frame.to_dicts()):
        assert load(data).fingerprint == expected.fingerprint
    for write in (frame.write_parquet, frame.write_excel):
        write(buffer := io.BytesIO())
        assert read(buffer.getvalue()).fingerprint == expected.fingerprint
    assert triples(load(expected.to_crowdkit())) == triples(expected)
    dataset = datasets.Dataset.from_polars(frame)
    assert load(dataset).fingerprint == expected.fingerprint
    both = load(datasets.DatasetDict(train=dataset, validation=dataset))
    assert both.items["split"].to_list() == ["train", "train", "val", "val"]


def test_several_questions_are_named_and_label_picks_one(read):
    task = studio_task("7", [("a", "yes")])
    kinds = {"from_name": "kind", "value": {"choices": ["insult", "threat"]}}
    task["annotations"][0]["result"].append(kinds)
    with pytest.raises(UserError, match=r"abuse.*kind"):
        read(json.dumps([task]))
    assert triples(read(json.dumps([task]), label="kind", positive="threat")) == [("7", "a", "1")]
    with pytest.raises(UserError, match="several choices"):
        read(json.dumps([task]), label="kind")


def test_mturk_form_with_radio_buttons(read):
    rows = [
        ("h", rater, json.dumps([{"rude": {"yes": rude, "no": not rude}}]))
        for rater, rude in (("a", True), ("b", False))
    ]
    found = read(table(["HITId", "WorkerId", "Answer.taskAnswers"], rows))
    assert triples(found) == [("h", "a", "1"), ("h", "b", "0")]


def test_toloka_inputs_are_the_item_and_controls_are_counted(read):
    header = ["INPUT:a", "INPUT:b", "OUTPUT:r", "GOLDEN:r", "ASSIGNMENT:worker_id"]
    rows = [("x", "y", 1, "", "w"), ("",) * 5, ("x", "z", 0, "", "w"), ("c", "c", 1, 1, "w")]
    found = read(table(header, rows, sep="\t"))
    assert triples(found) == [("x | y", "w", "1"), ("x | z", "w", "0")]
    assert found.report.dropped == {"control item": 1}


def test_prodigy_binary_reject_is_a_vote(read):
    answers = zip("abc", ("accept", "reject", "ignore"), strict=True)
    found = read(lines({"_input_hash": -1, "_annotator_id": r, "answer": a} for r, a in answers))
    assert triples(found) == [("-1", "a", "1"), ("-1", "b", "0")]


@pytest.mark.parametrize("texts", [['"a" and "b"', "c"], ['"opens', 'closes"'], ['5" nail', "c"]])
def test_quotes_in_unquoted_tsv_are_text(read, texts):
    rows = "".join(f"{n}\tr\t1\t{text}\n" for n, text in enumerate(texts))
    assert read("item\trater\tlabel\ttext\n" + rows).items["text"].to_list() == texts
