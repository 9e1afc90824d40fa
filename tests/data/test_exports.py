"""The quirks of what labelling tools write, on invented rows."""

import csv
import io
import json

import polars as pl
import pytest

from marginal_abuse.data import load, load_texts
from marginal_abuse.errors import UserError

SPLIT = [("1", "a", "1"), ("1", "b", "0")]
SPAN = {"start": 0, "end": 2, "text": "hi", "labels": ["slur"]}


@pytest.fixture
def read(tmp_path):
    def read(rows, kind="json", **fields):
        out = io.StringIO()
        if kind == "json":
            json.dump(rows, out)
        else:
            writer = csv.DictWriter(out, list({name: None for row in rows for name in row}))
            writer.writeheader()
            writer.writerows(
                {n: json.dumps(v) if isinstance(v, list | dict) else v for n, v in row.items()}
                for row in rows
            )
        (path := tmp_path / "export").write_text(out.getvalue())
        return load(path, **fields)

    return read


def triples(found):
    votes = zip(found.item_index, found.rater_index, found.label_index, strict=True)
    items = found.items["item"].to_list()
    return sorted((items[i], found.raters[r], found.classes[k]) for i, r, k in votes)


def studio(rater, **more):
    row = {"id": 1, "annotator": rater, "annotation_id": ord(rater), "lead_time": 2.5}
    return row | {"text": "hi there", **more}


@pytest.mark.parametrize("kind", ["json", "csv"])
@pytest.mark.parametrize(
    "beside",
    [
        lambda rater: {"agreement": 50.0, "history": [{"action": "submitted", "by": rater}]},
        lambda rater: {"label": [SPAN | {"end": ord(rater)}]},
        lambda rater: {"ID": "uploaded", "label": "gold"},
    ],
    ids=["enterprise", "spans", "uploaded"],
)
def test_label_studio_tables_find_the_question(read, kind, beside):
    rows = [studio(r, rude=answer, **beside(r)) for r, answer in (("a", "yes"), ("b", "no"))]
    assert triples(read(rows, kind)) == SPLIT


def test_a_question_on_which_all_agree_is_unpacked_too(read):
    both = {"choices": ["threat", "insult"]}
    rows = [studio("a", sure="yes", kind=both), studio("b", sure="no", kind=both)]
    assert read(rows, "csv", label="kind", positive="insult").label_index.tolist() == [1, 1]


def test_a_rare_note_is_not_the_question_when_raters_agree(read):
    rows = [studio(rater, rude="yes", note="hard" * (rater == "a")) for rater in "abc"]
    with pytest.raises(UserError, match=r"'rude', 'note'"):
        read(rows, "csv")


def test_a_database_table_is_not_taken_for_label_studio(read):
    rows = [
        {"id": 7, "post_id": 1, "annotator": "a", "harm": 1},
        {"id": 8, "post_id": 1, "annotator": "b", "harm": 0},
    ]
    assert triples(read(rows, "csv", label="harm")) == SPLIT
    rows = [row | {"annotation_id": row["id"]} for row in rows]
    assert triples(read(rows, "csv", label="harm")) == SPLIT


def test_label_studio_annotations_rejected_in_review_are_no_votes(read):
    def done(rater, answer, action):
        result = [{"from_name": "rude", "value": {"choices": [answer]}}]
        return {"completed_by": rater, "result": result, "last_action": action}

    given = [done("a", "yes", "accepted"), done("b", "no", None), done("c", "no", "rejected")]
    found = read([{"id": 1, "data": {"text": "hi"}, "annotations": given}])
    assert (triples(found), found.report.dropped) == (SPLIT, {"rejected": 1})


@pytest.mark.parametrize(
    "both",
    [
        "threat|insult",
        "threat\ninsult",
        "['threat', 'insult']",
        '["threat","insult"]',
        "['threat' 'insult']",
    ],
)
def test_several_choices_in_a_cell_are_positive_if_any_is(read, both):
    rows = [{"item": 1, "rater": "a", "label": both}, {"item": 1, "rater": "b", "label": "fine"}]
    assert triples(read(rows, "csv", positive="insult")) == SPLIT
    assert triples(read(rows, "csv", positive=[both])) == SPLIT


def test_an_empty_list_is_no_vote(read):
    rows = [{"item": 1, "rater": "a", "label": ["insult"]}, {"item": 1, "rater": "b", "label": []}]
    for kind in ("csv", "json"):
        found = read(rows, kind, positive="insult")
        assert (triples(found), found.report.dropped) == (SPLIT[:1], {"no label": 1})


def test_a_label_that_may_be_a_list_is_not_guessed_at(read):
    labels = {"a": "insult", "b": "fine", "c": "threat, insult"}
    rows = [{"item": 1, "rater": rater, "label": label} for rater, label in labels.items()]
    with pytest.raises(UserError, match="'threat, insult'"):
        read(rows, "csv", positive="insult")
    assert triples(read(rows, "csv", positive=["insult", labels["c"]])) == [*SPLIT, ("1", "c", "1")]
    rows.append({"item": 1, "rater": "d", "label": "threat"})  # so it is an option of its own
    assert triples(read(rows, "csv", positive="insult"))[2:] == [("1", "c", "1"), ("1", "d", "0")]


def turk(rater, **answers):
    named = {f"Answer.{name.replace('_', '.')}": value for name, value in answers.items()}
    return {"HITId": 1, "WorkerId": rater, "Input.text": "hi", **named}


def test_mturk_unticked_boxes_are_votes(read):
    rows = [turk("a", kind_insult="true", kind_threat="false")]
    rows.append(turk("b", kind_insult="false", kind_threat="false"))
    assert triples(read(rows, "csv", positive="insult")) == SPLIT


def test_mturk_separate_questions_stay_separate(read):
    rows = [turk("a", rude="true", spam="false"), turk("b", rude="false", spam="false")]
    with pytest.raises(UserError, match=r"Answer\.rude.*Answer\.spam"):
        read(rows, "csv")
    assert triples(read(rows, "csv", label="rude")) == SPLIT


def test_mturk_empty_comment_boxes_are_no_question(read):
    rows = [turk("a", rude="yes", comment="{}"), turk("b", rude="no", comment="{}")]
    assert triples(read(rows, "csv")) == SPLIT


def task(rater, answer, **more):
    return {"_input_hash": 1, "_annotator_id": rater, "text": "hi", "answer": answer, **more}


def test_accepting_a_prodigy_span_task_is_not_a_positive_vote(read):
    rows = [task("a", "accept", spans=[SPAN]), task("b", "accept")]
    assert triples(read([row | {"_view_id": "spans_manual"} for row in rows])) == SPLIT


def test_prodigy_keeps_the_uploaded_fields(read):
    own = {"post_id": "p", "split": "dev", "label": "RUDE", "_timestamp": 5}
    found = read([task("a", "accept", **own), task("b", "reject", **own)], item="post_id")
    assert found.items.rows(named=True) == [{"item": "p", "split": "val", "text": "hi"}]


def test_an_export_with_no_rater_ids_says_what_to_do(read):
    with pytest.raises(UserError, match="`rater` to none"):
        read([task(None, "accept")])
    assert triples(read([task(None, "accept")], rater="none")) == [("1", "all", "1")]


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize("item", ["1", None])
def test_argilla_1_counts_only_submitted_answers(read, by_column, item):
    given = {"user_id": [*"abc"], "value": ["yes", "no", "no"]}
    given["status"] = ["submitted", "submitted", "discarded"]
    record = {"text": "1", "rude": given if by_column else pl.DataFrame(given).to_dicts()}
    found = read([record | {"rude-suggestion": "no", "external_id": item, "metadata": "{}"}])
    assert (triples(found), found.report.dropped) == (SPLIT, {"discarded": 1})


@pytest.mark.parametrize(
    "cell", ["[1 0]", "[1. 0.]", "['yes'\n 'no']", "[array(['yes'], dtype=object) array(['no'])]"]
)
def test_argilla_lists_as_numpy_prints_them(read, cell):
    row = {"id": 1, "rude.responses": cell, "rude.responses.users": "['a' 'b']"}
    assert triples(read([row], "csv")) == SPLIT


def test_class_numbers_of_a_hugging_face_file_have_their_names(tmp_path, cli):
    import datasets

    data = datasets.Dataset.from_dict({"item": [1, 1], "rater": ["a", "b"], "label": [0, 1]})
    data = data.cast_column("label", datasets.ClassLabel(names=["rude", "fine"]))
    data.to_parquet(path := tmp_path / "votes.parquet")
    assert triples(load(path, positive="rude")) == triples(load(data, positive="rude")) == SPLIT
    assert "0 is 'rude', 1 is 'fine'" in cli("aggregate", path).err


def test_split_files_name_their_columns_once_and_as_written(tmp_path, cli):
    record = {"1": {"text": "hi", "annotators": "a,b", "annotations": "1,0"}}
    for split in ("train", "dev", "test"):
        (tmp_path / f"{split}.json").write_text(json.dumps(record))
    err = cli("aggregate", tmp_path).err
    assert err.count("Columns") == err.count("label 'annotations'") == 1
    assert load_texts(tmp_path).columns == ["item", "split", "text"]
