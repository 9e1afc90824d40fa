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
    assert err.count("Columns") == err.count("label is from 'annotations'") == 1
    assert load_texts(tmp_path).columns == ["item", "split", "text"]


def annotation(rater, value=None, **more):
    result = [{"from_name": "kind", "value": value}] if value else []
    return {"completed_by": rater, "result": result, **more}


def studio_forms(values):
    """The same annotations as Label Studio's JSON, and as the rows of its CSV and JSON-MIN."""
    given = dict(zip("abcdefgh", values, strict=False))
    task = {"id": 1, "data": {"text": "hi"}, "annotations": [annotation(*v) for v in given.items()]}

    def shown(value):
        if "taxonomy" in value:
            return [value]
        return value["choices"][0] if len(value["choices"]) == 1 else value

    rows = [studio(rater, **{"kind": shown(v)} if v else {}) for rater, v in given.items()]
    return [([task], "json"), (rows, "csv"), (rows, "json")]


@pytest.mark.parametrize(
    ("ticked", "fields", "expected"),
    [
        ([["insult", "spam"], ["spam"], ["spam"], []], {}, [3, 1]),
        ([["insult"], ["insult"], []], {}, [1, 2]),
        ([["insult"], ["spam"], [], [], []], {"negative": "spam"}, [4, 1]),
        ([["insult"], ["fine"], []], {}, [1, 1]),  # radio buttons, and one left untouched
        ([["insult"], ["fine"], []], {"negative": ["fine", "(none)"]}, [2, 1]),
        ([["insult"], [], []], {"skip": "(none)"}, [0, 1]),
    ],
)
def test_nothing_ticked_is_a_negative_vote_among_check_boxes(read, ticked, fields, expected):
    for rows, kind in studio_forms([{"choices": some} if some else None for some in ticked]):
        assert read(rows, kind, positive="insult", **fields).class_counts().tolist() == [expected]


def test_a_scale_that_few_answer_is_no_set_of_check_boxes(read):
    answers = [{"choices": ["mild"]}, {"choices": ["severe"]}, None, None, None]
    for rows, kind in studio_forms(answers):
        assert read(rows, kind, grades=["mild", "severe"]).class_counts().tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("positive", "expected"),
    [("/Insult", "1100"), ("Quoted/Insult", "0010"), ("veiled", "0100"), ("Quoted", "0011")],
)
def test_a_taxonomy_node_stands_for_all_below_it(read, positive, expected):
    paths = [["Insult"], ["Insult", "Veiled"], ["Quoted", "Insult"], ["Quoted", "Joke"]]
    for rows, kind in studio_forms([{"taxonomy": [path]} for path in paths]):
        assert "".join(map(str, read(rows, kind, positive=positive).label_index)) == expected
        with pytest.raises(UserError, match="'/Insult', '/Quoted/Insult'"):
            read(rows, kind, positive="Insult")


@pytest.mark.parametrize("kind", ["json", "csv"])
def test_only_the_newest_step_of_a_history_rejects(read, kind):
    def history(*actions):
        return [{"action": action, "created_at": f"2024-0{month}"} for month, action in actions]

    rows = [
        studio("a", rude="yes", history=[{"action": "updated"}, {"action": "rejected"}]),
        studio("b", rude="no", history=history((1, "rejected"), (2, "accepted"))),
        studio("c", rude="no", history=history((1, "submitted"), (2, "rejected"))),
    ]
    assert triples(read(rows, kind)) == SPLIT


def test_an_upload_that_has_a_questions_name_is_the_text(read):
    rows = [studio(r, rude=v, text=f"note by {r}", _data_text="go") for r, v in ("a1", "b0")]
    found = read(rows, "csv")
    assert (triples(found), found.items["text"].to_list()) == (SPLIT, ["go"])


def test_label_studios_storage_has_a_file_for_each_annotation(tmp_path):
    task = {"id": 1, "data": {"text": "hi"}}
    for number, (rater, ticked) in enumerate([("a", {"choices": ["insult"]}), ("b", None)]):
        record = annotation({"id": rater}, ticked, id=number, task=task, was_cancelled=False)
        (tmp_path / str(number)).write_text(json.dumps(record, indent=1))
    assert triples(load(tmp_path, positive="insult")) == SPLIT


def test_a_prodigy_review_holds_the_raters_votes(read):
    versions = [task("a", "accept", sessions=["a", "c"]), task("b", "reject", sessions=["b"])]
    review = task("lead", "reject", _view_id="review", versions=versions)
    assert triples(read([review])) == [*SPLIT, ("1", "c", "1")]


def test_two_texts_with_one_prodigy_hash_are_two_items(read):
    rows = [task("a", "accept"), task("a", "reject", text="ho"), task("b", "reject")]
    assert triples(read(rows)) == triples(read(rows[::-1])) == [*SPLIT, ("1 (2)", "a", "0")]


def test_a_toloka_check_box_group_is_the_options_that_are_true(read):
    given = {"a": {"insult": True, "spam": False}, "b": {"insult": False}, "c": {}}
    rows = [{"INPUT:id": 1, "OUTPUT:kind": v, "ASSIGNMENT:worker_id": r} for r, v in given.items()]
    assert triples(read(rows, "csv", positive="insult")) == [*SPLIT, ("1", "c", "0")]


@pytest.mark.parametrize(
    "options",
    [
        ("Rude (e.g. slurs)", "Rude (e.g. none)"),
        ("1.5", "1.0"),
        ("Bad. Very", "Bad. Not"),
        ("a.com", "b"),
    ],
)
def test_an_mturk_option_may_hold_dots(read, options):
    rows = [
        turk(rater) | {f"Answer.tone.{name}": str(name == chosen).lower() for name in options}
        for rater, chosen in zip("ab", options, strict=True)
    ]
    assert triples(read(rows, "csv", positive=[options[0]])) == SPLIT


def test_argilla_without_statuses_says_how_to_export_them(tmp_path, cli):
    record = {"id": 1, "fields": {"text": "hi"}, "responses": {"q": [{"user_id": 1, "value": 1}]}}
    (path := tmp_path / "export.json").write_text(json.dumps([record]))
    assert "flatten=True" in cli("aggregate", path).err


def test_the_wording_row_of_a_qualtrics_survey_is_never_a_vote(read):
    header = ["StartDate", "ResponseId", "post_id", "Q1"]
    rows = [("Start Date", "Response ID", "post_id", "Rude?"), ("d", "a", 1, 1), ("d", "b", 1, 0)]
    rows = [dict(zip(header, row, strict=True)) for row in rows]
    assert triples(read(rows, "csv", label="Q1")) == SPLIT
