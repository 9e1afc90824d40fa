"""No two people become one rater, no column is guessed wrongly, and a row may hold many votes."""

import io
import json
import zipfile

import polars as pl
import pytest

from marginal_abuse.data import Source, assign_splits, load, load_texts
from marginal_abuse.errors import UserError


@pytest.fixture
def read(tmp_path):
    """Load one file, or a folder of the files in a dict."""

    def read(content, **fields):
        files = content if isinstance(content, dict) else {"votes.csv": content}
        for name, text in files.items():
            (tmp_path / name).write_text(text.replace(" / ", "\n") + "\n", encoding="utf-8")
        return load(tmp_path if files is content else tmp_path / "votes.csv", **fields)

    return read


def counts(found):
    return dict(zip(found.items["item"], map(tuple, found.class_counts().tolist()), strict=True))


def texts(found):
    return found.items["text"].to_list()


REUSED = {"a.csv": "item,rater,label / x,1,1 / y,1,0", "b.csv": "Item;Rater;Label / x;1;0 / y;1;0"}
UNNAMED = {"ann.csv": "id,label / x,1 / y,0", "val.csv": "id,label / x,0 / y,0"}


def test_files_that_reuse_rater_ids_are_refused_until_the_user_settles_it(read):
    with pytest.raises(UserError, match=r"'1' gave item 'x'.*'a', 'b'.*--rater_scope file"):
        read(REUSED)
    apart = read(REUSED, rater_scope="file")
    assert (apart.raters, counts(apart)) == (("a/1", "b/1"), {"x": (1, 1), "y": (2, 0)})
    assert counts(read(REUSED, rater_scope="all")) == {"y": (1, 0)}
    assert counts(read(REUSED, repeats="last")) == {"x": (1, 0), "y": (1, 0)}


def test_overlapping_exports_that_agree_are_one_rater(read):
    files = {"may.csv": "item,rater,label / x,r,1", "june.csv": "item,rater,label / x,r,1 / y,r,0"}
    assert counts(read(files)) == {"x": (0, 1), "y": (1, 0)}


def test_a_file_for_each_rater_in_a_folder_an_archive_or_a_workbook(read, tmp_path):
    import xlsxwriter

    found = read(UNNAMED, rater="file")
    assert (found.raters, counts(found)) == (("ann", "val"), {"x": (1, 1), "y": (2, 0)})
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name in UNNAMED:
            archive.write(tmp_path / name, f"export/{name}")
    with xlsxwriter.Workbook(tmp_path / "all.xlsx") as book:
        for name in UNNAMED:
            pl.read_csv(tmp_path / name).write_excel(book, name.removesuffix(".csv"))
    for name in ("all.zip", "all.xlsx"):
        assert load(tmp_path / name, rater="file").fingerprint == found.fingerprint


def test_unknown_raters_in_several_files_are_asked_about(read):
    with pytest.raises(UserError, match="--rater file"):
        read({"a.csv": "id,label / x,1", "b.csv": "id,label / x,0"}, rater="none")


def test_every_vote_of_unknown_people_counts_whatever_the_row_order(read):
    rows = ["x,1", "x,1", "x,0", "y,0"]
    found = read(" / ".join(["id,label", *rows]), rater="none")
    assert counts(found) == {"x": (1, 2), "y": (1, 0)}
    assert (
        found.fingerprint == read(" / ".join(["id,label", *rows[::-1]]), rater="none").fingerprint
    )


def test_columns_filled_by_several_people(read):
    sheet = "text,seat_1,seat_2 / go away,1,1 / hello,0, / go away,0,1"
    with pytest.raises(UserError, match=r"'seat_1' gave item 'go away'.*--rater none"):
        read(sheet, raters="seat_*")
    assert counts(read(sheet, raters="seat_*", rater="none")) == {
        "go away": (1, 3),
        "hello": (1, 0),
    }


def test_raters_beside_their_labels_are_paired_by_number(read):
    sheet = "id,Who 10,Vote 2,Who 2,Vote 10 / x,p,1,q,0 / y,q,,,1 / z,,,,"
    found = read(sheet, rater="who_*", label="vote_*")
    assert sorted(found.to_crowdkit().itertuples(index=False, name=None)) == [
        ("x", "p", "0"),
        ("x", "q", "1"),
        ("y", "q", "1"),
    ]
    assert found.report.dropped == {"not rated": 1}
    with pytest.raises(UserError, match="'vote_gold' has no partner"):
        read("id,who_1,vote_1,vote_gold / x,p,1,1", rater="who_*", label="vote_*")


def test_ids_that_hold_only_within_their_column(read):
    sheet, globs = "id,who_1,vote_1,who_2,vote_2 / x,A,1,A,0", {"rater": "who_*", "label": "vote_*"}
    with pytest.raises(UserError, match="--rater_scope column"):
        read(sheet, **globs)
    assert read(sheet, rater_scope="column", **globs).raters == ("who_1/A", "who_2/A")


def test_a_page_of_numbered_items_with_a_column_for_each_option(read, tmp_path):
    answers = ",".join(f"Answer.q{n}.{option}" for n in (1, 2) for option in ("yes", "no"))
    head = f"HITId,WorkerId,Input.text1,Input.text2,{answers}"
    rows = "H,a,go away,hello,true,false,false,true / H,b,go away,hello,true,false,true,false"
    found = read(f"{head} / {rows}", text="Input.text*", label="Answer.q*")
    assert counts(found) == {"go away": (0, 2), "hello": (1, 1)}
    items = load_texts(tmp_path / "votes.csv", text="Input.text*", label="Answer.q*")["item"]
    assert items.to_list() == ["go away", "hello"]


@pytest.mark.parametrize(
    "import_ids", ['"{""ImportId"":""startDate""}",,"{""ImportId"":""r""}",, / ', ""]
)
@pytest.mark.parametrize(("real", "preview"), [("IP Address", "Survey Preview"), ("0", "1")])
def test_a_qualtrics_survey(read, import_ids, real, preview):
    head = "StartDate,Status,ResponseId,Q1,Q2 / Start Date,Response Type,Response ID,go away,hello"
    rows = f"d,{preview},R0,no,yes / d,{real},R1,yes,no / d,{real},R2,yes,"
    found = read(f"{head} / {import_ids}{rows}", items="Q*")
    assert (found.raters, counts(found)) == (("R1", "R2"), {"Q1": (0, 2), "Q2": (1, 0)})
    assert texts(found) == ["go away", "hello"]


def test_a_form_whose_rows_are_unnamed_raters(read):
    found = read("Timestamp,Rude? go away,Rude? hello / t,yes,no / t,no,no", items="Rude*")
    assert (found.raters, texts(found)) == (("row 1", "row 2"), ["Rude? hello", "Rude? go away"])


@pytest.mark.parametrize(
    ("head", "rude", "fine"),
    [
        ("tone.rude,tone.fine", "1,0", "0,1"),
        ("tone_rude,tone_fine", "TRUE,FALSE", "FALSE,TRUE"),
        ("tone:::rude,tone:::fine", "true,", ",true"),
        ("Tone [rude],Tone [fine]", "x,", ",fine"),
    ],
)
def test_a_column_for_each_option_is_one_answer(read, head, rude, fine):
    sheet = f"id,rater,{head} / x,a,{rude} / x,b,{fine} / x,c,{fine} / x,d,{fine} / x,e,,"
    found = read(sheet, label="tone", positive="rude")
    assert (counts(found), found.items.columns) == ({"x": (3, 1)}, ["item"])


def test_a_named_question_is_not_replaced_by_the_flags_that_start_with_its_name(read):
    head = "INPUT:text,ASSIGNMENT:worker_id,OUTPUT:hate,OUTPUT:hate_race,OUTPUT:hate_sex"
    found = read(f"{head} / go away,a,1,0,0 / go away,b,1,0,1 / hi,a,0,0,0", label="hate")
    assert counts(found) == {"go away": (0, 2), "hi": (1, 0)}


@pytest.mark.parametrize("way", ["python", "flag", "config", "fit"])
def test_an_item_in_two_columns(read, tmp_path, cli, way):
    read("thread,turn,rater,label / a,1,r,1 / a,2,r,0 / b,1,r,0", item=["thread", "turn"])
    path, config = tmp_path / "votes.csv", tmp_path / "data.yaml"
    config.write_text(f"data:\n  source:\n    path: {path}\n    item: [thread, turn]\n")
    if way == "fit":
        from jsonargparse import ArgumentParser

        (parser := ArgumentParser()).add_argument("--source", type=Source)
        given = parser.parse_args([f"--source.path={path}", "--source.item=[thread,turn]"])
        found = load(Source(**given.source.as_dict())).items["item"]
    elif way == "python":
        found = load(path, item=("thread", "turn")).items["item"]
    else:
        args = [config] if way == "config" else [path, "--item", "[thread,turn]"]
        found = pl.read_csv(io.StringIO(cli("aggregate", *args).out))["item"]
    assert found.to_list() == ["a | 1", "a | 2", "b | 1"]


def test_a_spreadsheet_error_is_no_id(read):
    found = read("item,rater,label / #DIV/0!,a,1 / #N/A,a,0 / #1,#REF!,1 / #1,a,1 / NA,a,0")
    assert counts(found) == {"#1": (0, 1), "NA": (1, 0)}
    assert found.report.dropped == {"no item id": 2, "no rater id": 1}


@pytest.mark.parametrize(
    ("sheet", "message"),
    [
        (
            "id,rater,label,tweet,words / 1,a,1,B7,what a silly remark",
            r"'tweet' \(such as 'B7'.*'words'",
        ),
        ("id,rater,label,content,words / 1,a,1,image,what a silly remark", "'content'.*'words'"),
        ("id,rater,label,post,reply / 1,a,1,I baked a cake,how dull", "'post'.*'reply'"),
        ("id,rater,label,post,comment / 1,a,1,I baked a cake,how dull", "'post'.*'comment'"),
        (
            "post_id,rater,label,post,comment / 1,a,1,a cake,how dull / 1,b,1,a cake,how dull / "
            "1,c,0,a cake,well done / 1,d,0,a cake,well done",
            "'post'.*'comment'",
        ),
        ("id,user,label / 1,op7,1 / 1,op7,0 / 2,op9,0 / 2,op9,0", "never differs within an item"),
        ("id,user,label / 1,you are a slow old toaster,1", "holds sentences"),
        ("id,username,label" + "".join(f" / {n},op{n},1" for n in range(20)), "more than one item"),
    ],
)
def test_a_guess_that_the_values_do_not_bear_out_is_a_question(read, sheet, message):
    with pytest.raises(UserError, match=message):
        read(sheet)


@pytest.mark.parametrize(
    ("sheet", "text"),
    [
        (
            "id,user,label,text,comment / 1,a,1,go away now,hard to say / 1,b,1,go away now,",
            "go away now",
        ),
        ("id,rater,label,tweet,comment / 1,a,1,go away,so rude / 1,b,0,go away,a joke", "go away"),
        ("id,rater,label,comment_text,parent_text / 1,a,1,go away,I baked a cake", "go away"),
        ("id,rater,label,message,title / 1,a,1,你真是个大笨蛋,the evening news", "你真是个大笨蛋"),
        ("id,annotator,label,text / 1,Ana de la Cruz,1,hi / 1,Jo van der Berg,0,hi", "hi"),
    ],
)
def test_a_guess_that_looks_the_part_is_taken(read, sheet, text):
    assert texts(read(sheet)) == [text]


def test_codes_may_be_ids_but_are_no_texts(read):
    assert read("tweet,rater,label / 5512,a,1").items.rows(named=True) == [{"item": "5512"}]


def test_the_columns_taken_are_shown_with_an_example(read, tmp_path, cli):
    found = read("post_id,worker,vote,body / p1,w1,yes,go away / p1,w2,no,go away")
    assert found.report.columns["text"] == ("'body'", "go away")
    assert cli("audit", tmp_path / "votes.csv", "--out", tmp_path / "audit").status == 0
    assert "columns-table" in (tmp_path / "audit" / "report.html").read_text()
    assert "rater is from 'worker', such as 'w1'" in cli("aggregate", tmp_path / "votes.csv").err


def test_argilla_1_can_be_split_by_its_metadata(read):
    def record(number, answers):
        votes = [{"user_id": "u", "value": value, "status": "submitted"} for value in answers]
        fields = {"prompt": f"text {number}", "rude": votes, "rude-suggestion": None}
        metadata = json.dumps({"thread": number // 2})
        return json.dumps(fields | {"external_id": None, "metadata": metadata})

    lines = [record(0, []), *(record(n, ["yes" if n % 2 else "no"]) for n in range(2, 14))]
    found = read("\n".join(lines), group="metadata.thread")
    items = assign_splits(found, Source(group="metadata.thread")).items
    assert items.columns == ["item", "text", "metadata.thread", "split"]
    assert items.select("metadata.thread", "split").n_unique() == 6


def test_a_list_of_votes_by_unknown_people_is_not_one_answer(read):
    records = [{"id": "x", "labels": [1, 0, 1]}, {"id": "y", "labels": [0, 1]}]
    assert counts(read(json.dumps(records), rater="none")) == {"x": (1, 2), "y": (1, 1)}


def test_pages_with_different_inputs_are_different_items(read):
    sheet = "HITId,WorkerId,Input.t1,Answer.q1 / H,a,go away,1 / G,b,hello,0"
    with pytest.raises(UserError, match="--item HITId"):
        read(sheet, items="Answer.q*")
    assert texts(read(sheet, items="Answer.q*", item="HITId", text="Input.t*")) == [
        "hello",
        "go away",
    ]


def test_a_lone_glob_for_the_label_is_not_guessed_at(read):
    with pytest.raises(UserError, match="--raters or --items"):
        read("id,rude_1,rude_2 / x,1,0", label="rude_*", rater="none")


def test_a_record_whose_votes_lack_raters_is_not_called_unrated(read):
    records = [{"id": 1, "votes": [{"rater": "a", "label": 1}]}, {"id": 2, "votes": [1, 0]}]
    with pytest.raises(UserError, match="'votes' does not hold votes with their"):
        read(json.dumps(records))
