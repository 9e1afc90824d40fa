"""`suggest`, from the command line to the answers that come back."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from marginal_abuse.data import Questions, Source, assign_splits, load, load_questions, simulate
from marginal_abuse.files import temporary_database
from marginal_abuse.labelling import suggest
from marginal_abuse.labelling.pool import Pool, SimilarityFilter
from marginal_abuse.labelling.suggestions import Priorities, choose
from marginal_abuse.serving import Scorer
from marginal_abuse.tasks import Binary

QUICK = ("--encoder", "scratch", "--positive", "toxic")


def gibberish(n, seed=0):
    letters = np.random.default_rng(seed).choice([*"abcdefghijklmnop"], (n, 24))
    return ["".join(row) for row in letters]


def old_votes():
    votes = simulate(n_items=120, n_raters=5, votes_per_item=1, prevalence=0.4).annotations
    return pl.DataFrame(
        {
            "post_no": votes.items["item"],
            "coder": pl.Series(votes.raters).gather(votes.rater_index),
            "verdict": pl.Series(["fine", "toxic"]).gather(votes.label_index),
            "words": "@you " + votes.items["text"] + " " + pl.Series(gibberish(120, 1)),
        }
    )


OLD = old_votes()
NAMES = {"item": "post_no", "rater": "coder", "label": "verdict", "text": "words"}
USUAL = OLD.rename({theirs: ours for ours, theirs in NAMES.items()})
# Their ids start at 0 again, as in a second export.
UNLABELLED = pl.DataFrame({"post_no": range(60), "words": [f'={t}, "é"\nx' for t in gibberish(60)]})


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "labels").mkdir()
    USUAL.write_csv("labels/first.csv")
    UNLABELLED.rename({"post_no": "id", "words": "text"}).write_csv("new.csv")


def chosen(chances, n, labels=USUAL, **options):
    """What `choose` makes of new texts whose chances of yes are given. The old ones are clear."""
    split = assign_splits(load_questions(labels, positive="toxic"), Source())
    known = dict(zip(split.items["text"], split.first.positive_share(), strict=True)) | chances

    def answer(texts):
        return {"": Binary().expand(np.array([known[text] for text in texts["text"]]))}

    texts = pl.DataFrame({"item": "", "text": list(chances)})
    held_out = {"test_fraction": options.setdefault("test_share", 0), "val_fraction": 0}
    with temporary_database() as database:
        pool = Pool(database, ["item", "text"])
        pool.add([texts], split.items, (), None, Source(**held_out), 0)
        return choose(split, answer, answer(split.select_split("train").items), pool, n, **options)


def test_doubtful_texts_that_lean_to_yes_come_first_and_near_copies_are_passed_over():
    a, b, c, d = gibberish(4)
    copy, old = f"@bob {a.upper()}!! http://t.co/1", USUAL["text"][0] + "!"
    table = chosen({d: 0.01, c: 1 / 3, copy: 0.6, b: 0.5, a: 2 / 3, old: 0.6}, 3)
    assert table["text", "priority"].rows() == [(a, 1), (b, 0.8438), (c, 0.5)]


def test_no_model_has_a_say_in_the_test_items():
    texts, rng = gibberish(300), np.random.default_rng(0)
    first, second = (
        chosen(dict(zip(texts, rng.random(300), strict=True)), 40, test_share=0.25) for _ in "ab"
    )
    assert first.filter(kind="test")["text"].equals(second.filter(kind="test")["text"])
    assert set(first.filter(kind="new")["text"]) != set(second.filter(kind="new")["text"])
    assert (first["kind"] == "test").to_numpy().reshape(10, 4).sum(axis=1).tolist() == [1] * 10
    assert first["priority"].is_sorted(descending=True)
    # A later round's test items were out of this round's reach too.
    later = chosen(dict.fromkeys(texts, 0.5), 200, test_share=0.25).filter(kind="test")
    assert not set(later["text"]) & set(first.filter(kind="new")["text"])


def test_each_round_ranks_a_fresh_sample():
    chances = dict.fromkeys(gibberish(300), 0.5)
    first, second = (set(chosen(chances, 30, old, sample=30)["text"]) for old in (USUAL, USUAL[1:]))
    assert len(first) == len(second) == 30
    assert len(first & second) < 10


def test_a_vote_that_the_model_doubts_is_asked_again_before_a_settled_one():
    rows = [("doubted", "a", 1), ("agreed", "a", 0), *(("settled", r, 0) for r in "abcde")]
    votes = Questions.of(load(pl.DataFrame(rows, ["item", "rater", "label"], orient="row")))
    found = Priorities(votes, [""]).of_labelled({"": np.tile([0.9, 0.1], (3, 1))})
    assert votes.items["item"][np.argsort(-found)].to_list() == ["doubted", "agreed", "settled"]


def test_doubt_about_a_rare_class_counts_for_more():
    labels = ["a"] * 10 + ["b"] * 10 + ["c"]
    votes = Questions.of(load(pl.DataFrame({"item": range(21), "rater": "r", "label": labels})))
    chances = np.array([[0.5, 0.5, 0], [0.5, 0, 0.5], [1, 0, 0]])
    common, rare, sure = Priorities(votes, [""]).of_new({"": chances})
    assert rare > common > sure == 0


@given(st.lists(st.text(max_size=30), min_size=1, max_size=6))
def test_any_text_is_admitted_at_most_once(texts):
    inputs, known = [(text,) for text in texts * 2], SimilarityFilter([])
    admitted = known.admit(inputs, 99)
    assert admitted[0] == 0
    assert max(admitted) < len(texts)
    assert known.admit(inputs, 99) == []


def test_near_copies_are_passed_over_whatever_their_script_or_spacing():
    known = SimilarityFilter([("go away",), ("你好",)])
    copies = [("G O  A W A Y",), ("ｇｏ ａｗａｙ",), ("你好！",), ("come here",)]
    assert known.admit(copies, 9) == [3]


def test_the_same_reply_to_another_post_is_no_copy():
    known = SimilarityFilter([("yes, do it", "shall I bake a cake?")])
    assert known.admit([("Yes do it", "shall I bake a cake"), ("yes, do it", "hit him?")], 9) == [1]


def from_a_spreadsheet(names):
    """Two columns are added to the list, and it is saved beside the first labels."""
    asked = pl.read_csv("next.csv", infer_schema=False)
    added = {names["rater"]: pl.lit("zoe"), names["label"]: pl.lit("toxic")}
    asked.with_columns(**added).write_csv("labels/second.csv")
    return []


def pasted_under_the_first_labels(names):
    """Only the first file's own columns are kept."""
    asked = pl.read_csv("next.csv", infer_schema=False)
    rows = asked.select("item", rater=pl.lit("zoe"), label=pl.lit("toxic"), text="text")
    with Path("labels/first.csv").open("a", encoding="utf-8") as file:
        file.write(rows.write_csv(include_header=False))
    return ["next.csv"]


def from_label_studio(names):
    choice = {"from_name": names["label"], "type": "choices", "value": {"choices": ["toxic"]}}
    tasks = json.loads(Path("next.json").read_bytes())
    assert all(task["data"][names["text"]] for task in tasks)
    for number, task in enumerate(tasks):
        task |= {"id": number, "annotations": [{"completed_by": 7, "result": [choice]}]}
    Path("labels/export.json").write_text(json.dumps(tasks))
    return []


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    "answered", [from_a_spreadsheet, pasted_under_the_first_labels, from_label_studio]
)
def test_the_answers_join_the_labels_with_no_glue(cli, answered, named):
    fields = NAMES if named else {}
    if named:
        OLD.write_csv("labels/first.csv")
        UNLABELLED.write_csv("new.csv")
    out = "next.json" if answered is from_label_studio else "next.csv"
    args = ["suggest", "labels", *QUICK, "--unlabelled", "new.csv"]
    args += [f"--{role}={name}" for role, name in fields.items()]
    result = cli(*args, "--n", 70, "--test_share", 0.1, "--out", out)
    assert result.status == 0, result.err
    asked = pl.read_json(out).unnest("data") if "json" in out else pl.read_csv(out)
    assert set(asked["kind"]) == {"new", "again", "test"}

    source = Source("labels", positive="toxic", **fields)
    before = assign_splits(load(source), source)
    lists = answered(fields or {role: role for role in NAMES})
    source = Source.of(source, suggestions=next(iter(lists), None))
    after = assign_splits(load(source), source)
    expected = dict(before.items["item", "split"].rows())
    for item, kind in asked["item", "kind"].rows():
        assert expected.get(item) == ("train" if kind == "again" else None)
        expected[item] = "test" if kind == "test" else "train"
    assert dict(after.items["item", "split"].rows()) == expected
    assert after.n_votes == before.n_votes + 70
    assert set(after.items["text"]) <= {*OLD["words"], *UNLABELLED["words"]}

    more = pl.DataFrame({"text": [*UNLABELLED["words"], *gibberish(20, 2)]})
    more.write_csv("new.csv")
    result = cli(*args, "--n", 10, *(f"--suggestions={name}" for name in lists))
    second = pl.read_csv(result.out.encode(), infer_schema=False).filter(pl.col("kind") != "again")
    assert (
        set()
        < set(second["text"].str.strip_prefix("'"))
        <= {*more["text"]} - {*after.items["text"]}
    )


def test_the_order_of_the_rows_changes_nothing():
    first, second = (
        suggest(old, new, n=30, positive="toxic", encoder="scratch", **NAMES).table
        for old, new in ((OLD, UNLABELLED), (OLD.reverse(), UNLABELLED.reverse()))
    )
    assert first.equals(second)
    assert first.columns == ["item", "kind", "priority", "text"]


def test_a_group_stays_on_its_side_of_the_split():
    old = USUAL.with_columns(thread=pl.row_index() % 20)
    new = pl.DataFrame({"text": gibberish(200)}).with_columns(thread=pl.row_index() % 50)
    source = Source(positive="toxic", group="thread")
    sides = dict(assign_splits(load(old, group="thread"), source).items["thread", "split"].rows())
    table = suggest(old, new, n=90, encoder="scratch", positive="toxic", group="thread").table
    for thread, kind in table["thread", "kind"].rows():
        side = "test" if kind == "test" else "train"
        assert sides.setdefault(thread, side) == side


def test_several_questions_with_context_from_the_quick_model_a_run_and_a_bundle(cli):
    data = "simulated:n_items=150,n_raters=4,votes_per_item=2,questions=3,context=1"
    new = pl.DataFrame({"text": gibberish(30), "post": gibberish(30, 1)})
    new.write_csv("new.csv")
    fit = ["--model.encoder=scratch", "--model.frozen=true", "--trainer.default_root_dir=run"]
    fit += ["--data.source.context=post"]
    assert cli("fit", f"--data.source.path={data}", *fit).status == 0
    assert cli("export", "run", "--out", "bundle").status == 0
    ours, theirs = (Scorer.load(folder).distributions(new) for folder in ("run", "bundle"))
    assert [own.shape for own in ours.values()] == [(30, 2), (30, 4), (30, 3)]
    for name in ours:
        assert ours[name] == pytest.approx(theirs[name], abs=1e-3)
    for model in (
        ["--encoder=scratch", "--context=post"],
        ["--run=run"],
        ["--run=bundle", "--unseen"],
    ):
        result = cli("suggest", data, "--unlabelled=new.csv", "--n=20", "--out=next.jsonl", *model)
        assert result.status == 0, result.err
        table = pl.read_ndjson("next.jsonl")
        assert (len(table), table.columns[3:]) == (20, ["text", "post"])
    result = cli("suggest", data, "--n=5", "--run=bundle")
    assert (result.status, "--unseen" in result.err) == (2, True)
    USUAL.with_columns(post=pl.lit("a post")).write_csv("other.csv")
    result = cli("suggest", "other.csv", "--positive=toxic", "--n=5", "--run=run")
    assert (result.status, "The model answers rude" in result.err) == (2, True)


def test_no_vote_is_asked_for_that_a_warm_start_would_not_train_on(cli):
    """Another seed draws other splits, but a warm start keeps the earlier one."""
    USUAL[:90].write_csv("earlier.csv")
    fit = ["--model.encoder=scratch", "--model.frozen=true", "--data.source.positive=toxic"]
    fit += ["--split_seed=1"]
    assert cli("fit", "--data.source.path=earlier.csv", *fit, "--trainer.default_root_dir=run").out

    def training(labels, seed=0):
        split = assign_splits(load(labels, positive="toxic"), Source(split_seed=seed))
        return set(split.select_split("train").items["item"])

    held_out = set(USUAL["item"][:90]) - training(USUAL[:90], seed=1)
    assert held_out & training(USUAL)
    for labels in (USUAL, USUAL.with_columns(pl.col("text") + ".")):
        table = suggest(labels, n=120, run="run", positive="toxic").table
        assert set(table["item"]) == training(labels) - held_out
    only = USUAL.filter(pl.col("item").is_in(held_out))
    assert set(suggest(only, n=120, run="run", positive="toxic").table["item"]) == training(only)


def test_a_run_is_followed_with_the_pooling_that_it_was_scored_with(cli):
    fit = ["--model=MultiLabel", "--model.encoder=scratch", "--model.frozen=true"]
    fit += ["--data.source.path=labels", "--data.source.positive=toxic"]
    assert cli("fit", *fit, "--trainer.default_root_dir=run").status == 0
    for command in ("validate", "test"):
        assert cli(command, "--ckpt_path=run/best.ckpt", "--model.pooling=vote").status == 0
    texts = pl.DataFrame({"text": simulate(n_items=60, seed=5).annotations.items["text"]})
    table = suggest(USUAL, texts, n=150, run="run", test_share=0, positive="toxic").table
    shares = np.linspace(0, 1, 6)  # of the five raters' heads that say yes
    priorities = set(table.filter(kind="new")["priority"])
    assert set() < priorities <= set((27 / 4 * shares**2 * (1 - shares)).round(4))


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("{0}\n{1}, post\n", []),
        ("Text\r\n{0}\r\n{1}, post\r\n", []),
        ("id\ttext\n901\t{0}\n902\t{1}, post\n", []),
        ("New this week\n\nid\tComment\n901\t{0}\n902\t{1}, post\n", []),
        ("id;text\n901;{0}\n902;{1}, post\n", []),
        ("id\twords\n901\t{0}\n902\t{1}, post\n", ["--unlabelled_text=words"]),
    ],
)
def test_a_txt_file_is_a_list_of_texts_or_a_table_as_spreadsheets_save_it(cli, content, options):
    first, second = gibberish(2, 7)
    Path("new.txt").write_text(content.format(first, second))
    result = cli("suggest", "labels", "--unlabelled=new.txt", "--n=120", *QUICK, *options)
    table = pl.read_csv(result.out.encode(), infer_schema=False).filter(pl.col("kind") != "again")
    assert set(table["text"]) == {first, f"{second}, post"}


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--n=0"], "at least 1"),
        (["--test_share=1.5"], "from 0 to 1"),
        (["--out=next.xlsx"], "must end in"),
        (["--unlabelled=new.csv", "--out=new.csv"], "overwrite"),
        (["--unlabelled=absent.csv"], "absent.csv"),
        (["--unlabelled=labels/first.csv"], "120 are labelled already"),
        (["--unlabelled=new.csv", "--unlabelled_text=body"], "'body'"),
        (["--run=labels"], "neither a run nor a bundle"),
    ],
)
def test_mistakes_are_named(cli, args, cause):
    result = cli("suggest", "labels", "--positive=toxic", "--n=5", *args)
    assert result.status == 2
    assert cause in result.err
