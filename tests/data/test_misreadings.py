"""Files that are easy to misread are read right, or refused with advice that leads there.

In a table written here, ` / ` ends a row. A result is {item: its number of votes for each class}.
"""

import csv
import io
import json
import re
import shlex

import polars as pl
import pytest

from marginal_abuse.data import load, load_questions, load_texts, stream_texts
from marginal_abuse.data.readers.cells import SIZE_LIMITS
from marginal_abuse.errors import UserError


@pytest.fixture
def write(tmp_path):
    """Write one table, or a folder of those in a dict, and return the path."""

    def write(content):
        files = content if isinstance(content, dict) else {"votes.csv": content}
        for name, text in files.items():
            (tmp_path / name).write_text(text.replace(" / ", "\n") + "\n", encoding="utf-8")
        return tmp_path if files is content else tmp_path / "votes.csv"

    return write


@pytest.fixture
def aggregate(cli):
    """Run `aggregate` with flags as a shell would split them. Return its result, or its error."""

    def aggregate(path, flags=""):
        result = cli("aggregate", path, *shlex.split(flags))
        if result.status:
            assert result.status == 2
            return result.err.rpartition("error: ")[2]
        return {
            row["item"]: tuple(
                round(float(row[name]) * int(row["n_votes"])) for name in row if name[:2] == "p_"
            )
            for row in csv.DictReader(io.StringIO(result.out))
        }

    return aggregate


def advice(error):
    """The flags with a list that an error offers."""
    return " ".join(re.findall(r"--\w+ '\[.*?\]'", error))


def counts(votes):
    return dict(zip(votes.items["item"], map(tuple, votes.class_counts().tolist()), strict=True))


def one_item(*labels):
    rows = (f'x,r{n},"{label}"' for n, label in enumerate(labels))
    return " / ".join(["item,rater,label", *rows])


# Labels that are left over


@pytest.mark.parametrize(
    ("labels", "flags", "expected"),
    [
        (["toxic", "very toxic", "unsure", "?", "fine"], "--positive toxic", (1, 2)),
        (["Toxic", "Not toxic", "Can't tell", "Mildly toxic"], "--positive toxic", (1, 2)),
        (["hate", "fine, I think", "ok", "x"], "--positive hate --skip x", (2, 1)),
        (["1", "0", "?"], "--positive 1", (1, 1)),
        (["1", "0", "?"], "", (1, 1)),
        (["insult", "threat", "don't know", "fine"], "--negative fine", (1, 2)),
    ],
)
def test_left_over_labels_are_asked_about(write, aggregate, labels, flags, expected):
    path = write(one_item(*labels))
    assert aggregate(path, f"{flags} {advice(aggregate(path, flags))}") == {"x": expected}


@pytest.mark.parametrize(
    ("labels", "flags", "expected"),
    [
        (["toxic", "fine", "FINE "], "--positive toxic", (2, 1)),
        (["1", "2", "3"], "--positive 3", (2, 1)),
        (["0-none", "1-low", "2-high"], "--positive 2-high", (2, 1)),
        (["insult|spam", "spam", "joke"], "--positive insult", (2, 1)),
        (["insult#spam", "spam#joke", "spam", "joke"], "--positive insult", (3, 1)),
        (["#metoo", "C#"], "--positive C#", (1, 1)),
        (["insult", "threat", "fine"], "--negative fine", (1, 2)),
        (["toxic", "spam", "fine"], "--positive toxic --doubts ignore", (2, 1)),
    ],
)
def test_labels_that_plainly_are_the_other_side(write, aggregate, labels, flags, expected):
    assert aggregate(write(one_item(*labels)), flags) == {"x": expected}


@pytest.mark.parametrize("mark", "#|")
def test_joined_choices_are_no_class_of_their_own(write, aggregate, mark):
    path = write(one_item(f"insult{mark}spam", "spam", "insult"))
    assert "--options all" in aggregate(path)
    votes = load_questions(path, options="all").votes
    assert {name: counts(votes[name])["x"] for name in votes} == {"insult": (1, 2), "spam": (1, 2)}


@pytest.mark.parametrize(
    ("labels", "stray"), [(["1", "0"], "o"), (["yes", "no"], "yse"), (["1", "0"] * 30, "11")]
)
def test_a_typo_beside_yes_and_no_is_no_class(write, aggregate, labels, stray):
    path = write(one_item(*labels, stray))
    half = len(labels) // 2
    assert aggregate(path, advice(aggregate(path))) == {"x": (half, half)}
    assert sorted(aggregate(path, f"--harmless {labels[1]}")["x"]) == [1, half, half]


@pytest.mark.parametrize("label", ["C#", "#C"])
def test_a_hash_at_either_end_joins_nothing(write, aggregate, label):
    assert aggregate(write(one_item("C", label, label, "")), "--positive C") == {"x": (2, 1)}


def test_votes_that_show_a_scale_are_not_read_as_classes(write, aggregate):
    def sheet(*patterns):
        rows = (f"{n},{votes}" for n, votes in enumerate(patterns * 10))
        return write(" / ".join(["id,r1,r2,r3", *rows]))

    path = sheet("1,1,2", "2,3,3", "3,4,5", "4,5,5")
    assert advice(aggregate(path, "--raters r*")) == "--grades '[1,2,3,4,5]'"
    assert load(path, raters="r*", grades="[1,2,3,4,5]").ordered
    assert not load(path, raters="r*", harmless="1").ordered
    assert not load(sheet("0,0,1", "1,1,2", "2,2,0"), raters="r*").ordered  # codes of classes


# Folders

HEAD = "item,rater,label,text"
PUBLISHED = {
    "train.csv": f"{HEAD} / 1,a,1,go away",
    "dev.csv": f"{HEAD} / 1,a,0,nice shed",
    "test.csv": f"{HEAD} / 1,a,0,good day",
}


@pytest.mark.parametrize("name", ["next.csv", "latest.csv", "contest.csv", "pilot_test.csv"])
def test_a_further_file_beside_split_files_is_read(write, name):
    votes = load(write(PUBLISHED | {name: f"{HEAD} / 2,a,1,you clown / 1,b,1,good day"}))
    assert votes.items["split", "text"].with_columns(n=votes.votes_per_item()).rows() == [
        ("train", "go away", 1),
        ("train", "you clown", 1),
        ("val", "nice shed", 1),
        ("test", "good day", 2),
    ]


@pytest.mark.parametrize("name", ["pilot_test.csv", "test.csv", "val.csv"])
def test_names_give_no_splits_without_a_training_file(write, name):
    votes = load(write({"batch.csv": f"{HEAD} / 1,a,1,go", name: f"{HEAD} / 1,b,0,go / 2,b,0,hi"}))
    assert (counts(votes), "split" in votes.items) == ({"1": (1, 1), "2": (1, 0)}, False)


def test_files_that_hold_no_votes_may_lie_beside_split_files(write):
    others = {
        "unlabelled.csv": "id,text / 9,not yet rated",
        "raters.csv": "rater,age / a,30",
        "dataset_info.json": '{"description": "Posts", "version": {"major": 1}}',
        "gold.csv": "item,split,label / 1,test,0",
    }
    folder = write(PUBLISHED | others)
    assert load(folder, gold=folder / "gold.csv").items["gold"].to_list() == [None, None, 0]


def test_subfolders_are_read_unless_they_are_ours(write, aggregate, cli, tmp_path):
    for name in ("may", ".backup", "posts"):
        (tmp_path / name).mkdir()
    files = {"a.csv": "1,a,1 / 1,b,1", "may/a.csv": "2,a,0 / 2,b,1", ".backup/a.csv": "3,a,0"}
    write({name: f"item,rater,label / {rows}" for name, rows in files.items()})
    write({"posts/all.csv": "item,text / 1,go away / 2,daft shed"})
    texts = ["--texts", tmp_path / "posts"]
    cli("audit", tmp_path, *texts, "--methods", "majority", "--out", tmp_path / "audit")
    assert (tmp_path / "audit" / "items.csv").exists()
    assert aggregate(tmp_path, shlex.join(map(str, texts))) == {"1": (0, 2), "2": (1, 1)}


def test_a_copy_of_the_other_files_adds_no_unknown_raters(write, aggregate):
    files = {"train.csv": "x,1", "test.csv": "y,0", "all.csv": "x,1 / y,0"}
    path = write({name: f"id,label / {rows}" for name, rows in files.items()})
    assert "only repeats the others" in aggregate(path, "--rater none")
    assert aggregate(path, "--rater none --rater_scope all") == {"x": (0, 2), "y": (2, 0)}


def test_an_id_that_only_numbers_the_votes(write, aggregate):
    rows = "1,a,1,go away / 2,b,0,go away / 3,a,0,good day / 4,b,0,good day"
    assert len(aggregate(write(f"{HEAD} / {rows}"))) == 4
    path = write(f"id,rater,label,text / {rows}")
    assert "give --item none" in aggregate(path)
    assert aggregate(path, "--item none") == {"go away": (1, 1), "good day": (2, 0)}
    assert len(aggregate(path, "--doubts ignore")) == 4
    path = write("id,rater,label,text / 1,a,1,go away / 2,b,0, / 3,a,0, / 4,b,0,")
    assert len(aggregate(path)) == 4


def test_a_file_with_its_own_ids_for_the_same_texts(write, aggregate):
    path = write(
        {
            "ann.csv": "id,text,label / 1,go away,1 / 2,hello,0 / 3,you clown,1",
            "bob.csv": "id,text,label / 7,go away,1 / 8,hello,0 / 9,you clown,0",
        }
    )
    assert "give --item none" in aggregate(path, "--rater file")
    expected = {"go away": (0, 2), "hello": (2, 0), "you clown": (1, 1)}
    assert aggregate(path, "--rater file --item none") == expected


# Several votes in a row


@pytest.mark.parametrize(
    ("first", "second", "flags"),
    [
        ("[1, 0, 1]", "[0, 1]", ""),
        ("[1 0 1]", "[0 1]", ""),
        ("1,0,1", "0,1", ""),
        ("1 0 1", "0 1", ""),
        ("1|0|1", "0|1", "--positive 1"),
        ("[True, False, True]", "[False, True]", ""),
        ("(1, 0, 1)", "(0, 1)", ""),
        ("[1, None, 0, 1]", "[0, 1]", ""),
        ("toxic;toxic;ok", "ok;toxic", "--positive toxic"),
        ("toxic, not toxic, toxic", "not toxic, toxic", "--positive toxic"),
        ("['toxic', 'ok', 'toxic']", "['ok', 'toxic']", "--positive toxic"),
        ("[toxic, ok, toxic]", "[ok, toxic]", "--positive toxic"),
    ],
)
def test_votes_as_a_list_in_one_cell(write, aggregate, first, second, flags):
    path = write(f'id,labels / x,"{first}" / y,"{second}"')
    assert aggregate(path, f"--rater none {flags}") == {"x": (1, 2), "y": (1, 1)}


@pytest.mark.parametrize("positive", [None, "1"])
def test_a_list_of_raters_beside_a_list_of_votes(write, positive):
    path = write("""id,annotator,label / x,"['a', 'b', 'c']","[1, 0, 1]" / y,"['a']",[0]""")
    votes = load(path, positive=positive)
    assert (counts(votes), votes.raters) == ({"x": (1, 2), "y": (1, 0)}, ("a", "b", "c"))


def test_a_decimal_comma_makes_no_list(write, aggregate):
    assert aggregate(write("id;label / x;0,0 / x;1,0 / x;1,0"), "--rater none") == {"x": (1, 2)}


DAVIDSON = (
    ",count,hate_speech,offensive_language,neither,class,tweet / 0,3,0,0,3,2,good day / "
    "1,3,0,3,0,1,go away / 2,6,4,1,1,0,you clown / 3,3,0,1,2,2,daft shed"
)
COUNTED = {"good day": (3, 0), "go away": (0, 3), "you clown": (1, 5), "daft shed": (2, 1)}
PIVOT = "text,ok,bad / good day,3, / go away,,3 / you clown,1,2 / daft shed,2,1 / Grand Total,6,6"


@pytest.mark.parametrize(
    "flags",
    ["", "--rater none --label hate_speech", "--raters hate_speech,offensive_language,neither"],
)
def test_counts_are_no_labels_and_no_raters(write, aggregate, flags):
    path = write(DAVIDSON)
    assert aggregate(path, advice(aggregate(path, flags)) + " --negative neither") == COUNTED


def test_counts_with_gaps_and_a_total(write, aggregate):
    path = write(PIVOT)
    flags = advice(aggregate(path, "--rater none --label bad"))
    assert aggregate(path, f"{flags} --positive bad") == COUNTED | {"you clown": (1, 2)}


def test_counts_by_a_pattern(write, aggregate):
    path = write("id,n_mild,n_none,n_raters / x,2.0,1.0,3 / y,0,0,0 / z,0,4,4")
    flags = advice(aggregate(path, "--counts n_*"))
    assert aggregate(path, f"{flags} --grades n_none,n_mild") == {"x": (1, 2), "z": (4, 0)}


def test_the_total_of_counts_is_no_class(write, aggregate):
    path = write("id,ok_votes,bad_votes,total_votes / x,1,2,3 / y,3,0,3")
    flags = advice(aggregate(path, "--counts *_votes"))
    assert aggregate(path, f"{flags} --positive bad_votes") == {"x": (1, 2), "y": (3, 0)}


def test_counted_items_have_the_same_ids_as_texts(write):
    path = write("text,no,yes / go away,1,2 / hello,3,0")
    assert counts(load(path, counts=["yes", "no"])) == {"go away": (1, 2), "hello": (3, 0)}
    assert load_texts(path, counts=["yes", "no"]).rows() == [("go away",) * 2, ("hello",) * 2]


def test_no_made_up_rater_of_counts_is_better_than_another():
    table = pl.DataFrame({"id": range(600), "no": 1, "yes": 2})
    votes = load(table, counts="no,yes")
    dealt = votes.dealt_at_random().to_crowdkit()
    shares = dealt.groupby("worker")["label"].agg(lambda given: (given == "1").mean())
    assert shares.tolist() == pytest.approx([2 / 3] * 3, abs=0.07)
    assert load(table.reverse(), counts="no,yes").fingerprint == votes.fingerprint


def test_answers_to_suggest_may_lie_beside_counts(write):
    answers = f"{HEAD} / 2,a,no,hi / 2,b,no,hi"
    files = {"a.csv": "item,text,no,yes / 1,go,1,2", "next.csv": answers}
    assert counts(load(write(files), counts="no,yes")) == {"1": (1, 2), "2": (2, 0)}


@pytest.mark.parametrize(
    ("row", "flags", "cause"),
    [
        ("x,0.4,0.6", "--counts a,b", "'a' holds more than whole numbers"),
        ("x,1,-1", "--counts a,b", "'b' holds more than whole numbers"),
        ("x,1,2", "--counts a,c", "No column matches"),
        ("x,1,2", "--counts a,b --rater id", "Give only one of"),
        ("x,1,900000000", "--counts a,b", "limit of 2,000,000 votes"),
    ],
)
def test_bad_counts_are_refused(write, aggregate, row, flags, cause):
    assert cause in aggregate(write(f"id,a,b / {row}"), flags)


@pytest.mark.parametrize(
    "sheet",
    [
        "id,r1,r2,total / x,1,1,2 / y,0,0,0 / z,1,0,1 / w,0,1,1",
        "id,r1,r2,total / x,3,2,5 / y,0,1,1 / z,2,2,4 / w,1,0,1",
        "id,r1,r2,total / x,3,,3 / y,,2,2 / z,2,,2 / w,,3,3",
    ],
)
def test_raters_beside_their_sum_are_no_counts(write, sheet):
    assert load(write(sheet), raters="r*").raters == ("r1", "r2")


def test_a_column_for_each_question_and_seat(write):
    path = write("id,rude_1,rude_2,spam_1,spam_2 / x,1,0,0,0 / y,0,,1,1")
    with pytest.raises(UserError, match="add --rater none"):
        load_questions(path, label="rude_*,spam_*")
    votes = load_questions(path, label="rude_*,spam_*", rater="none").votes
    assert counts(votes["rude"]) == {"x": (1, 1), "y": (1, 0)}
    assert counts(votes["spam"]) == {"x": (2, 0), "y": (0, 2)}


@pytest.mark.parametrize(
    "head", ["rude_a,rude_b,spam_a,spam_b", "Rude (Ann),Rude (Bo),Spam (Ann),Spam (Bo)"]
)
def test_two_questions_are_not_twice_the_raters(write, aggregate, head):
    teams = write("id,day_1,day_2,night_1,night_2 / x,1,0,0,0")
    assert aggregate(teams, "--raters *") == {"x": (3, 1)}
    path = write(f"id,{head} / x,1,0,0,0 / y,0,0,1,1")
    label = shlex.split(advice(aggregate(path, "--raters *")))[1]
    rude, spam = load_questions(path, label=label, rater="none").votes.values()
    assert (counts(rude), counts(spam)) == ({"x": (1, 1), "y": (2, 0)}, {"x": (2, 0), "y": (0, 2)})
    assert aggregate(path, f"--raters '{head}'") == {"x": (3, 1), "y": (2, 2)}


@pytest.mark.parametrize("cells", [("1,1", "1,0"), ("{1,1}", "{1,0}")])
def test_lists_of_two_votes(write, aggregate, cells):
    path = write('id,label / x,"{}" / y,"{}"'.format(*cells))
    assert aggregate(path, "--rater none") == {"x": (0, 2), "y": (1, 1)}


@pytest.mark.parametrize(
    "cells",
    [
        ["[1 2 0]", "[3 0 0]", "[0 0 3]", "[1 1 1]"],
        ["[1 0 0]", "[0 1 0]", "[0 0 1]", "[0 1 0]"],
        ["[0.5 0.5]", "[0.4 0.6]", "[0.333 0.666]", "[1 0]"],
    ],
)
def test_lists_of_counts_or_shares_are_no_votes(write, aggregate, cells):
    path = write(" / ".join(["id,label", *(f"{n},{cell}" for n, cell in enumerate(cells))]))
    assert "all add up to the same" in aggregate(path, "--rater none")


# Rows and columns that are computed from the votes

VOTES = {"x": (1, 2), "y": (3, 0), "z": (0, 3)}


@pytest.mark.parametrize(
    "below",
    [
        "TOTAL,,2,2,1",
        "Grand Total:,,2,2,1 / Mean,,0.67,0.67,0.33 / Std. Dev.,,0.58,0.58,0.58",
        ",Average (n=3),67%,67%,33%",
        'Summe,,2,2,1 / Mittelwert,,"0,67","0,67","0,33"',
        "Majority,,1,1,0",
        "Total toxic,of all three,2,2,1",
    ],
)
def test_rows_of_totals_and_means_are_no_items(write, aggregate, below):
    path = write(f"id,text,r1,r2,r3 / x,go,1,1,0 / y,hi,0,0,0 / z,mean,1,1,1 / {below}")
    assert aggregate(path, "--raters r*") == VOTES


@pytest.mark.parametrize(
    "below", ["AVG,0.67,0,1", "Total,2,0,3 / N,3,3,3", "Majority vote,yes,no,yes"]
)
def test_rows_of_totals_and_means_are_no_raters(write, aggregate, below):
    path = write(f"rater,x,y,z / a,yes,no,yes / b,yes,no,yes / c,no,no,yes / {below}")
    assert aggregate(path, "--items x,y,z") == VOTES


def test_each_raters_file_may_end_in_a_total(write, aggregate):
    sheets = {"a.csv": "id,label / x,1 / y,1 / Total,2", "b.csv": "id,label / x,1 / y,0 / Total,1"}
    assert aggregate(write(sheets), "--rater file") == {"x": (0, 2), "y": (1, 1)}


def test_a_name_alone_makes_no_summary(write, aggregate):
    path = write("text,r1,r2,r_final / go,1,1,0 / hi,0,0,1 / ho,0,0,1 / mean,1,1,0")
    assert aggregate(path, "--raters r*")["mean"] == (1, 2)
    path = write("rater,x,y,z / AB,1,0,1 / CD,0,0,1 / SD,1,0,1")
    assert aggregate(path, "--items x,y,z") == VOTES
    path = write("id,r1,r2 / p1,1,1 / n1,0,0")
    assert aggregate(path, "--raters r*") == {"p1": (0, 2), "n1": (2, 0)}
    path = write("Rude? you total clown,Rude? go away / 1,1 / 0,0")
    assert len(aggregate(path, "--items Rude*")) == 2


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("r_majority", "1 0 1"),
        ("r Mean", "0.67 0 1"),
        ("rTotal", "2 0 3"),
        ("r_sum", "2 0 3"),
        ("r_gold", "1 0 1"),
        ("rating (consensus)", "toxic ok toxic"),
        ("r_SD", "0.58 0 0"),
    ],
)
def test_a_column_of_majorities_or_means_is_no_rater(write, aggregate, name, cells):
    path = write(
        f"id,r1,r2,r3,{name}" + " / x,1,1,0,{} / y,0,0,0,{} / z,1,1,1,{}".format(*cells.split())
    )
    assert aggregate(path, advice(aggregate(path, "--raters r*"))) == VOTES


def test_naming_the_columns_makes_a_rater_of_a_summary(write, aggregate):
    path = write("id,r1,r2,r_maj / x,1,1,1 / y,0,0,0")
    assert aggregate(path, "--raters r1,r2,r_maj") == {"x": (0, 3), "y": (3, 0)}


# Headers and ids


@pytest.mark.parametrize(
    "sheet",
    [
        "1\tr1\ttoxic\tYou are a soggy turnip / 2\tr1\tok\tWhat a lovely shed / 1\tr2\ttoxic\t",
        "p1,ann,1 / p2,ann,0 / p1,bob,1",
        "You are a soggy turnip,1 / What a lovely shed,0",
        "1,1,0 / 0,0,0 / 1,1,1",
    ],
)
def test_a_file_with_no_header_is_named_as_such(write, aggregate, sheet):
    assert "no header" in aggregate(write(sheet))


def test_columns_that_pandas_numbered_have_a_header(write, aggregate):
    path = write("0,1,2 / x,a,1 / x,b,0")
    assert aggregate(path, "--item 0 --rater 1 --label 2") == {"x": (1, 1)}


def test_a_forms_questions_are_a_header(write):
    names = {
        "item": "Which post did you read?",
        "rater": "What is your name?",
        "label": "Is the post rude?",
    }
    assert counts(load(write(",".join(names.values()) + " / x,ann,yes"), **names)) == {"x": (0, 1)}


def test_rows_with_no_ids_are_numbered(write, aggregate):
    path = write("c1,c2 / 1,0 / 0,0")
    assert "--item none" in aggregate(path, "--raters c*")
    assert aggregate(path, "--raters c* --item none") == {"1": (1, 1), "2": (2, 0)}
    path.unlink()
    folder = write({"a.csv": "label / 1 / 0", "b.csv": "label / 0 / 0"})
    assert aggregate(folder, "--rater file --item none") == {"1": (1, 1), "2": (2, 0)}


def test_an_id_that_is_the_author(write, aggregate):
    path = write("id,topic,r1,r2 / u,cars,1,1 / u,pets,0,0")
    assert "--item id,topic" in aggregate(path, "--raters r*")
    assert aggregate(path, "--raters r* --item id,topic") == {
        "u | cars": (0, 2),
        "u | pets": (2, 0),
    }


def test_two_texts_are_shown_where_they_differ(write, aggregate):
    start = "and so on " * 20
    error = aggregate(write(f"{HEAD} / x,a,1,{start}isn’t / x,b,1,{start}isnâ€™t"))
    assert "isn’t'" in error
    assert "isnâ€™t'" in error


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("texts.csv", "```csv / id,text / 1,go away / 2,hello / ```"),
        ("texts.csv", "``` / text / go away / hello / ``` / "),
        ("texts.txt", "```text / go away / hello / ```"),
    ],
)
def test_a_markdown_fence_is_no_text(write, name, content):
    path = write({name: content}) / name
    assert pl.concat(stream_texts(path, lines=True)).rows() == [("1", "go away"), ("2", "hello")]


# Questions that a rater left empty


def studio(answers, form):
    """A Label Studio export, in which each of `answers` is a dict of one rater's choices."""
    if form == "rows":
        ours = {"id": 1, "text": "hi", "lead_time": 1}
        return [ours | {"annotator": n, "annotation_id": n} | a for n, a in enumerate(answers)]
    annotations = [
        {"completed_by": n, "result": [{"from_name": q, "value": {"choices": a[q]}} for q in a]}
        for n, a in enumerate(answers)
    ]
    return [{"id": 1, "data": {"text": "hi"}, "annotations": annotations}]


@pytest.mark.parametrize("form", ["tasks", "rows"])
@pytest.mark.parametrize(
    ("targets", "fields", "expected"),
    [
        ([["group"], ["person"]], {}, (1, 1)),
        ([["group"], ["person"]], {"negative": ["person", "(none)"]}, (13, 1)),
        ([["group"], ["person"]] * 6 + [None], {}, (6, 6)),
        ([["group", "person"], ["person"]] * 6 + [None], {}, (7, 6)),
    ],
)
def test_a_follow_up_that_raters_never_saw_gives_no_votes(write, form, targets, fields, expected):
    answers = [{"rude": ["yes"]} | ({"target": some} if some else {}) for some in targets]
    path = write(json.dumps(studio(answers + [{"rude": ["no"]}] * 12, form)))
    assert counts(load(path, label="target", positive="group", **fields)) == {"1": expected}


def test_check_boxes_beside_an_unrelated_question_were_seen(write):
    answers = [{"sure": [sure]} for sure in ("yes", "no") * 6] + [
        {"sure": ["yes"], "kind": ["slur"]}
    ]
    path = write(json.dumps(studio(answers, "tasks")))
    assert counts(load(path, label="kind", positive="slur")) == {"1": (12, 1)}


def test_mturk_check_boxes_in_one_column(write, aggregate):
    head = "HITId,WorkerId,Input.text,Answer.harm,Answer.note"
    path = write(f"{head} / H,a,go,slur|spam,hard / H,b,go,, / H,c,go,spam,")
    assert aggregate(path, "--label harm --positive slur") == {"H": (2, 1)}


# Settings that multiply the size


def test_many_options_are_refused_before_they_fill_the_memory(write, aggregate, monkeypatch):
    monkeypatch.setitem(SIZE_LIMITS, "answers (rows × questions)", 8)
    path = write(one_item("a|b", "b", "c"))
    assert "limit of 8 answers" in aggregate(path, "--options all")
    assert list(load_questions(path, options="a,b").votes) == ["a", "b"]


@pytest.mark.parametrize(
    "settings",
    [
        "n_items=20000000",
        "n_items=1000000,questions=12",
        "n_items=100000,n_raters=1000,votes_per_item=1000",
        "n_items=100000,n_raters=1000000,votes_per_item=21",
    ],
)
def test_the_simulator_keeps_to_the_limits(aggregate, settings):
    assert "MARGINAL_ABUSE_MEMORY_GB" in aggregate(f"simulated:{settings}")


@pytest.mark.parametrize(
    "text",
    [
        "Labels: /  / ```csv / id,label / x,1 / y,0 / ``` /  / Ask for more, or other, labels!",
        '```json / {"id": "x", "label": 1} / {"id": "y", "label": 0} / ```',
        '```json / [{"id": "x", "label": 1}, {"id": "y", "label": 0}] / ```',
        'id,label,text / x,1,go away / y,0,"see: / ``` / code / ``` /  / It works."',
    ],
)
def test_a_fenced_answer_is_read_without_its_fences_and_remarks(write, aggregate, text):
    assert aggregate(write(text), "--rater none") == {"x": (0, 1), "y": (1, 0)}


def test_a_bare_label_beside_numbered_ones_is_their_majority(write, aggregate):
    path = write("id,label1,label2,label3,label / x,1,1,0,1 / y,0,0,0,0 / z,1,1,1,1")
    assert aggregate(path, advice(aggregate(path, "--raters label*"))) == VOTES


def test_short_texts_with_no_header(write, aggregate):
    assert "no header" in aggregate(write("you daft turnip,bad / what a day,ok / go on then,bad"))


def test_one_label_an_item_needs_no_rater_unless_votes_may_be_lost():
    labels = ["fine", "toxic"] * 10
    table = pl.DataFrame({"text": [f"some words {i}" for i in range(20)], "label": labels})
    lone = load(table.with_columns(site=pl.lit("forum")), positive="toxic")
    assert lone.fingerprint == load(table, positive="toxic", rater="none").fingerprint
    assert (lone.n_items, lone.n_votes) == (20, 20)
    wide = table.with_columns(ann=pl.col("label"), bob=pl.col("label").reverse())
    unnamed = pl.concat([table.with_columns(who=pl.lit(name)) for name in ("ann", "bob")])
    for doubtful in (wide, unnamed):
        with pytest.raises(UserError, match="which column holds the rater"):
            load(doubtful, positive="toxic")
