import gzip
import json
import subprocess
import sys

import polars as pl
import pytest
from jsonargparse import ArgumentParser

from marginal_abuse.cli.options import CommandParser
from marginal_abuse.data import Source, load, load_texts, stream_texts
from marginal_abuse.data.readers.cells import MOST_CELL_BYTES
from marginal_abuse.errors import UserError

HEAD = "item,rater,label\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(content, name="votes.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write


def parsed(*args):
    def command(data: str, **source):
        return Source.of(data, **source)

    return command(**CommandParser("x", command).keywords(args))


@pytest.mark.parametrize(
    ("content", "fields", "message"),
    [
        ("", {}, "votes.csv: It is empty"),
        (HEAD, {}, "no rows"),
        (HEAD + "a,r,1\nb,r,1,extra\n", {}, "Line 3 has 4 cells"),
        (HEAD + 'a,r,1\nb,r,"1\n', {}, "line 3 is cut short"),
        (HEAD + "a,r,rude\n", {"positive": "rud"}, "never occurs.*'rude'"),
        (HEAD + "a,r,rude\nb,r,okk\n", {"positive": "rude", "negative": "ok"}, "'okk'"),
        (HEAD + "a,r,1\na,r,1\n", {"repeats": "error"}, "'r' answered item 'a'"),
        (HEAD + "a,r,1\n", {"label": "vote"}, "no column 'vote'"),
        ("item,coder,judge,label\na,b,c,1\n", {}, "'coder', 'judge'"),
        ("item,rater,label,text\np,a,1,x\np,b,1,y\n", {}, "'p' has more than one text"),
        ("id,r1,r1\na,1,0\n", {"raters": "r*"}, "More than one column is named 'r1'"),
        ("item,rater,label,split\na,r,1,train\nb,r,1,tset\n", {}, "'tset'"),
        ('{"1": {"annotators": "a,b", "annotations": "1"}}', {}, "2 raters but 1 labels"),
        ('[{"item": 1},\n{"item"', {}, "not valid JSON at line 2"),
        ('// batch 4\n{"item": 1}\n{"item": 2}', {}, "not valid JSON at line 1"),
        ("[" * 100_000, {}, "nested more deeply"),
        (HEAD + "a,r," + "x" * (MOST_CELL_BYTES + 1), {}, "past the limit"),
        (gzip.compress(HEAD.encode(), mtime=0)[:-9], {}, "Cannot read"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", {}, "not CSV"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_names_its_cause(write, content, fields, message):
    with pytest.raises(UserError, match=message):
        load(write(content), **fields)


@pytest.mark.parametrize(
    "limit", ["votes.MOST_RATERS", "labels.MOST_CLASSES", "readers.cells.MOST_COLUMNS"]
)
def test_limits_are_enforced(write, monkeypatch, limit):
    monkeypatch.setattr(f"marginal_abuse.data.{limit}", 2)
    with pytest.raises(UserError, match="limit"):
        load(write(HEAD + "a,r,x\na,s,y\na,t,z\n"))


def test_repeats_and_dropped_rows_add_up(write):
    path = write(HEAD + "a,r,1\na,r,1.0\na,r,0\na,s,0\na,s,1\nb,r,NA\nb,,1\n,r,1\nb,s,?\n")
    merged = load(path, skip="?")
    assert merged.class_counts().tolist() == [[0, 1]]
    assert merged.report.dropped == {
        "no item id": 1,
        "no label": 1,
        "no rater id": 1,
        "repeated vote": 2,
        "skipped label": 1,
        "tied repeats": 2,
    }
    assert merged.report.repeats.rows() == [("r", 1, 0), ("s", 1, 0)]
    assert load(path, skip="?", repeats="last").label_index.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("typed", "label"),
    [("[-1,-2]", "-1.0"), ("[yes]", "Yes"), ("[no]", "NO"), ("[007]", "007"), ("rude", " Rude")],
)
def test_positive_values_survive_both_parsers(write, typed, label):
    path = write(f"{HEAD}a,r,{label}\nb,r,other\n")
    nested = ArgumentParser()
    nested.add_argument("--source", type=Source)
    given = nested.parse_args([f"--source.path={path}", f"--source.positive={typed}"])
    for source in (parsed(path, "--positive", typed), Source(**given.source.as_dict())):
        assert load(source).label_index.tolist() == [1, 0]


def test_split_files_restart_ids_and_keep_item_columns(write, tmp_path):
    for name in ("x_train.csv", "x_dev.csv"):
        write(f"item,rater,label,text,topic,seconds\n1,a,1,{name},t,3\n1,b,0,{name},t,4\n", name)
    assert load(tmp_path).items.rows() == [
        ("1", "train", "x_train.csv", "t"),
        ("1", "val", "x_dev.csv", "t"),
    ]


@pytest.mark.parametrize(
    ("config", "name", "content"),
    [
        ("gab_hate", "GabHateCorpus_annotations.tsv", "ID\tAnnotator\tText\tHate\n1\t4\ta b\t1\n"),
        (
            "edos",
            "edos_labelled_individual_annotations.csv",
            "rewire_id,text,annotator,label_sexist,split\n1,a b,4,sexist,dev\n",
        ),
        ("jigsaw_bias", "toxicity_individual_annotations.csv", "id,worker,toxic,insult\n1,4,1,0\n"),
        ("measuring_hate_speech", "measuring-hate-speech.parquet", None),
        (
            "hatexplain",
            "dataset.json",
            json.dumps(
                {
                    "1": {
                        "post_id": "1",
                        "post_tokens": ["a", "b"],
                        "rationales": [[0, 1]],
                        "annotators": [
                            {"label": "offensive", "annotator_id": 4, "target": ["None"]}
                        ],
                    }
                }
            ),
        ),
    ],
)
def test_configs_of_well_known_sets(write, config, name, content):
    write("id,comment_text,split\n2,c,test\n1,a b,train\n", "all_data.csv")
    if content:
        write(content, name)
    else:
        row = {"comment_id": 1, "annotator_id": 4, "text": "a b", "hatespeech": 2.0}
        pl.DataFrame([row]).write_parquet(name)
    found = load(parsed(f"configs/data/{config}.yaml"))
    assert found.items.select("item", "text").rows() == [("1", "a b")]
    assert (found.raters, found.label_index.tolist()) == (("4",), [1])


@pytest.mark.parametrize("kind", ["csv", "ndjson", "json", "parquet"])
def test_texts_keep_their_rows_and_order(tmp_path, kind):
    rows = [("b", "one\ntwo"), ("007", ""), ("a", "NA")]
    frame = pl.DataFrame(rows, schema=["id", "text"], orient="row")
    getattr(frame, f"write_{kind}")(path := tmp_path / "texts")
    assert load_texts(path).rows() == rows
    assert pl.concat(stream_texts(path)).rows() == rows


def test_texts_without_ids_are_numbered(write):
    path = write("text\nhi, you\n\nhi, you\n")
    expected = [("1", "hi, you"), ("2", ""), ("3", "hi, you")]
    assert load_texts(path).rows() == pl.concat(stream_texts(path)).rows() == expected


@pytest.mark.parametrize(
    ("name", "items", "votes"),
    [
        ("md_agreement", 10_753, 53_764),
        ("convabuse", 4050, 12_168),
        ("toxic_spans", 16_100, 59_214),
    ],
)
def test_named_sets(real_data, name, items, votes):
    found = load(name)
    assert (found.n_items, found.n_votes, found.is_binary) == (items, votes, True)


def test_hatecheck_by_name_and_by_path(real_data):
    path = real_data / "hatecheck" / "test_suite_annotations.csv"
    found = load(parsed(str(path), "--raters", "label_[0-9]*", "--positive", "hateful"))
    assert (found.n_items, found.n_votes) == (3728, 18_640)
    assert (found.positive_share() >= 0.5).sum() == 2563
    assert found.fingerprint == load("hatecheck").fingerprint
    assert load_texts("hatecheck")["target_ident"].null_count() == 292


def test_a_plain_file_needs_no_heavy_import(write):
    code = (
        f"import sys; from marginal_abuse.data import load; load({write(HEAD + 'a,r,1')!r});"
        "assert not {'pandas', 'pyarrow', 'pooch', 'scipy', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_number_is_one_label_however_it_is_written(write):
    spellings = ["1", "1.0", '"1,0"', "1E+00", "１", " TRUE", "#DIV/0!"]
    found = load(write(HEAD + "".join(f"a,{n},{label}\n" for n, label in enumerate(spellings))))
    assert found.class_counts().tolist() == [[0, 6]]
    assert found.report.dropped == {"no label": 1}


def test_a_folder_of_votes_and_texts_says_what_to_do(write, tmp_path):
    write(HEAD + "a,r,1\n")
    texts = write("item,text\na,hi\n", "comments.csv")
    with pytest.raises(UserError, match=r"comments\.csv.*give it as --texts"):
        load(tmp_path)
    assert load(tmp_path, texts=texts).items.rows() == [("a", "hi")]


def test_a_wide_sheet_with_spaced_headers_and_totals(write):
    path = write("ID,Text,Label 1,Label 2\na,hi,1,1\nb,ho,1,0\nTotal:,,2,1\n")
    found = load(path, raters="label_[0-9]*")
    assert found.class_counts().tolist() == [[0, 2], [1, 1]]
    assert found.report.dropped == {"in a totals row": 2}
    assert load(write("id,text,r1\ntotal,hi,1\n"), raters="r*").n_votes == 1


def test_texts_that_differ_only_in_spaces_are_one_text(write):
    path = write("item,rater,label,text\na,r,1,x\u00a0y\na,s,1,x y\n")
    assert load(path).items["text"].to_list() == ["x y"]


@pytest.mark.parametrize("as_frame", [False, True])
def test_a_folders_table_of_texts_is_no_votes_when_it_is_the_gold_too(tmp_path, as_frame):
    (tmp_path / "votes.csv").write_text("item,rater,label\n1,a,1\n1,b,0\n2,a,0\n2,b,0\n")
    (items := tmp_path / "items.csv").write_text("item,text,label\n1,you fool,1\n2,hello,0\n")
    votes = load(tmp_path, texts=items, gold=pl.read_csv(items) if as_frame else items)
    assert (votes.n_votes, votes.items["text"].to_list()) == (4, ["you fool", "hello"])


@pytest.mark.parametrize("other", ["a.csv", "z.csv"])
def test_each_file_in_a_folder_of_texts_may_have_its_own_id_column(write, tmp_path, other):
    votes = write("key,rater,label\na,r,1\nb,r,0\n")
    (tmp_path / "texts").mkdir()
    write("key,id,text\na,7,hi\n", "texts/m.csv")
    write("id,text\nb,ho\n", f"texts/{other}")
    items = load(votes, item="key", texts="texts").items
    assert items["item", "text"].rows() == [("a", "hi"), ("b", "ho")]
    write("text\nho\n", f"texts/{other}")
    with pytest.raises(UserError, match=f"{other}: Both files need an item id"):
        load(votes, item="key", texts="texts")


def test_both_files_need_an_item_id_to_join_on(write):
    with pytest.raises(UserError, match=r"texts\.csv: Both files need an item id.*'text'"):
        load(write(HEAD + "a,r,1\n"), texts=write("text\nhi\n", "texts.csv"))
    with pytest.raises(UserError, match="the other one has none"):
        load_texts(write("topic\nx\n"), texts=write("id,text\na,hi\n", "texts.csv"))


def test_one_key_cannot_be_added_to_a_value_that_is_no_mapping(write, cli):
    result = cli("aggregate", write(HEAD + "a,r,1\n"), "--prior", "0.3", "--prior.hate", "0.1")
    assert result.status == 2
    assert "Give --prior or --prior.hate, but not both." in result.err
