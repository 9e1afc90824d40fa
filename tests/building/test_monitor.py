"""`monitor` through the command line, on stored tiny models and simulated traffic."""

import json
import shutil
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from marginal_abuse import UserError
from marginal_abuse.building import monitor
from marginal_abuse.building.checks import LOT, PRIORITY, WEIGHT, Check
from marginal_abuse.building.drift import changes, mark, split_reference
from marginal_abuse.data import load, simulate
from marginal_abuse.data.suggested_rows import was_suggested
from marginal_abuse.serving import Scorer
from marginal_abuse.shipping import export

STORED = Path(__file__).parent.parent / "compatibility"
MODEL, MIXED = STORED / "v6/bundle", STORED / "v5/bundle"
TEXTS = (
    simulate(n_items=1500, n_raters=8, prevalence=0.4, seed=5)
    .annotations.items["text"]
    .unique()
    .sort()
)


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if "open_page" not in request.fixturenames:  # rendering the chart would take most of the time
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture(scope="module")
def scored():
    """Distinct texts with the model's columns."""
    return Scorer.load(MODEL).table(TEXTS).with_columns(text=TEXTS, id=pl.row_index())


def summary(folder="watch"):
    return json.loads(Path(folder, "monitor.json").read_text())


def sheet(folder="watch"):
    """The list, without the apostrophes that keep a spreadsheet from running `@user`."""
    rows = pl.read_csv(f"{folder}/to_label.csv", infer_schema=False)
    return rows.with_columns(pl.all().str.strip_prefix("'"))


def answered(scored, label, folder="watch"):
    truth = scored.select("text", label=label).unique()
    return sheet(folder).join(truth, "text", maintain_order="left")


def dated(rows, days, start=date(2027, 1, 10)):
    day = pl.Series([start + timedelta(k * days // len(rows)) for k in range(len(rows))])
    return rows.select("text", created_at=day)


def test_a_month_from_traffic_to_answers_and_the_page(cli, scored, open_page):
    flood = scored.filter(flagged=False)[[0] * 1000]
    traffic = pl.concat([scored, flood])
    traffic["id", "text"].write_csv("january.csv")
    first = cli("monitor", MODEL, "january.csv", "--n", 200, "--out", "watch")
    assert first.out.startswith("For january.csv:\nLabel the sample")
    assert summary()["prevalence"] is None
    assert summary()["model"] == Scorer.load(MODEL).model_id
    assert sheet().columns == ["item", "text", "kind", "priority"]
    assert sheet()["text"].n_unique() == 200

    # The flood is abuse that the model misses. A labelling tool keeps only the ids.
    label = pl.col("flagged") | (pl.col("text") == flood["text"][0])
    answered(traffic, label)["item", "label"].reverse().write_csv("answers.csv")
    done = cli("monitor", MODEL, "january.csv", "--labels", "answers.csv", "--out", "watch")
    assert done.status == 0
    assert "Scoring" not in done.err
    n_flagged = scored["flagged"].sum()
    true = {
        "prevalence": (n_flagged + 1001) / len(traffic),
        "precision": 1,
        "recall": n_flagged / (n_flagged + 1001),
    }
    for name, value in true.items():
        found = summary()[name]
        assert found["value"] == pytest.approx(value)
        assert found["low"] <= value <= found["high"] < found["low"] + 0.1
    assert summary()["actions"][0]["share"] == n_flagged / len(traffic)
    page = open_page("watch/report.html")
    assert page.inner_text(".headline") == summary()["verdict"]["headline"]
    assert f"{true['prevalence']:.1%}" in page.inner_text(".verdict")
    assert page.locator("img").count() == 1


def test_what_to_do_follows_the_answers_and_the_traffic(scored):
    def check(rows, label=None, model=MODEL):
        result = monitor(model, rows, out="watch")
        return result if label is None else monitor(labels=answered(scored, label), out="watch")

    rows = scored["text"].to_frame().sample(fraction=1, shuffle=True, seed=0)
    assert check(rows[:500], "flagged").status == "nothing"
    steady = check(rows[500:1000])
    assert (steady.status, steady.summary["alarm"]) == ("nothing", False)
    assert "rests on the answers" in repr(steady)
    worse = scored.filter(flagged=True)["text"].to_frame()
    changed = check(worse)
    assert (changed.status, changed.summary["alarm"]) == ("label", True)
    assert changed.changes[0][:5] == (
        "flags",
        "",
        "",
        scored.join(rows[:500], "text")["flagged"].mean(),
        1,
    )
    missed = check(rows[1000:], ~pl.col("flagged"))
    assert missed.status == "retrain"
    assert "falls short in recall" in repr(missed)
    assert check(rows[:900]).status == "retrain"
    assert check(worse[1:], "flagged").status == "nothing"
    assert check(worse[5:]).status == "nothing"
    other = Scorer.load(MODEL, threshold=0.1)
    assert "now the reference" in repr(check(worse, model=other))


@pytest.mark.parametrize(("missed", "status"), [(False, "nothing"), (True, "retrain")])
def test_each_action_is_held_to_its_own_target_and_questions_may_go_unanswered(missed, status, cli):
    scorer = Scorer.load(MIXED)
    rows = pl.DataFrame({"text": TEXTS[:400], "post": TEXTS[400:800]})
    flags = scorer.table(rows["text"], rows)["rude.flagged"]
    rows.rename({"post": "parent"}).write_parquet("traffic.parquet")
    assert (
        cli(
            "monitor", MIXED, "traffic.parquet", "--context=parent", "--n=999", "--out=watch"
        ).status
        == 0
    )
    assert sheet().columns == ["item", "text", "post", "kind", "priority"]
    assert set(sheet()["kind"]) == {"test"}
    rude = flags | missed
    answers = sheet().join(rows.with_columns(rude=rude, severity=rude.cast(int)), ["text", "post"])
    answers.write_csv("answers.csv")
    assert "'target'" in cli("monitor", "--labels=answers.csv", "--out=watch").err
    assert (
        cli("monitor", "--labels=answers.csv", "--label=rude,severity", "--out=watch").status == 0
    )
    decisions = summary()["decisions"]
    assert summary()["verdict"]["status"] == status
    assert decisions["target.is_person"]["prevalence"] is None
    assert decisions["severity.at_least_1"]["prevalence"]["value"] == rude.mean()
    assert decisions["severity.at_least_2"]["prevalence"] == {"value": 0, "low": 0, "high": 0}
    assert [(each["name"], each["recall"]["value"]) for each in decisions["rude"]["actions"]] == [
        (name, pytest.approx(flags.sum() / rude.sum())) for name in ("remove", "review")
    ]
    assert cli("monitor", "--labels=answers.csv", "--label=rude", "--out=watch").status == 0
    assert summary()["decisions"] == decisions
    assert "There are no answers for 'target.is_person'" in str(summary()["findings"])


def test_a_model_with_no_target_is_held_to_its_recall_at_shipping(cli):
    assert (
        cli(
            "fit",
            "simulated:n_items=300,prevalence=0.4",
            "--encoder=scratch",
            "--frozen",
            "--out=run",
        ).status
        == 0
    )
    shipped = export("run", "bundle").decisions[0].threshold.test["recall"]
    flags = Scorer.load("bundle").flags(TEXTS)
    rows = pl.DataFrame({"text": [*TEXTS.filter(flags)[:20], *TEXTS.filter(~flags)[:80]]})
    monitor("bundle", rows, out="watch")
    result = monitor(labels=rows.with_columns(label=1), out="watch")
    assert result.status == "retrain"
    assert f"It is 20.0%, against {shipped:.0%} when it was shipped" in repr(result)


def test_a_sample_grows_and_skipped_rows_widen_its_intervals(scored):
    def width(answers):
        found = monitor(labels=answers, out="watch").summary["prevalence"]
        return found["high"] - found["low"]

    label = pl.col("flagged") ^ (pl.col("id") % 7 == 0)
    monitor(MODEL, scored["id", "text"], n=100, out="watch")
    first = answered(scored, label)
    assert width(first[20:]) > width(first) + 0.1
    narrow = width(first)
    monitor(n=400, out="watch")
    assert len(sheet()) == 300
    both = pl.concat([first, answered(scored, label)])
    assert width(both) < 0.6 * narrow
    monitor(MODEL, scored["id", "text"].reverse(), n=400, out="again")
    assert sheet("again")["item"].equals(both["item"])


def test_answers_go_to_their_own_sample_and_to_no_other(scored):
    Path("answers").mkdir()
    months = {"october": scored[:900]["id", "text"], "november": scored[500:]["id", "text"]}
    for (month, rows), label in zip(
        months.items(), (pl.col("flagged"), ~pl.col("flagged")), strict=True
    ):
        monitor(MODEL, rows, n=100, out="watch")
        answered(scored, label)[2 * (month == "november") :].write_csv(f"answers/{month}.csv")
    both = monitor(labels="answers", rater="file", out="watch")
    assert (both.summary["check"], both.status) == ("0002.parquet", "retrain")
    with pytest.raises(UserError, match="not the answers to that sample"):
        monitor(MODEL, months["november"], labels="answers/october.csv", out="watch")
    assert monitor(labels="answers/october.csv", out="watch").status == "nothing"
    grown = monitor(n=150, out="watch").summary
    assert (grown["check"], grown["n_answered"], len(sheet())) == ("0001.parquet", 100, 50)
    assert monitor(labels=answered(scored, "flagged"), out="watch").summary["n_answered"] == 150


@pytest.mark.parametrize(
    ("n_texts", "n_answers", "label", "headline", "reason"),
    [
        (600, 1, pl.col("flagged"), "Label more", "may fall short in recall"),
        (600, 300, pl.col("flagged"), "Nothing to do", "holds"),
        (600, 300, pl.col("flagged") & (pl.col("id") % 3 == 0), "Retrain", "too many harmless"),
        (10, 300, pl.lit(False), "Retrain", "too many harmless"),
    ],
)
def test_nothing_to_do_needs_evidence(n_texts, n_answers, label, headline, reason, scored):
    rows = pl.concat([scored.filter(flagged=True)] * 9 + [scored.filter(flagged=False)[:400]])
    monitor(MODEL, rows[: n_texts * 4]["id", "text"], out="watch")
    result = monitor(labels=answered(scored, label)[:n_answers], out="watch")
    assert result.findings[0].headline.startswith(headline)
    assert reason in repr(result)


def test_stray_and_missing_times_hide_no_change(scored):
    strays = dated(scored[:7], 7, date(2026, 9, 1))
    untimed = scored[7:20].select("text", created_at=pl.lit(None, pl.Date))
    first = monitor(MODEL, pl.concat([strays, untimed, dated(scored[20:620], 20)]), out="watch")
    assert (first.summary["n_texts"], first.summary["alarm"]) == (620, False)
    assert monitor(MODEL, scored.filter(flagged=True)[["text"]], out="watch").summary["alarm"]


def test_the_rows_of_the_kind_test_are_a_fair_sample(scored):
    monitor(MODEL, scored["id", "text"], out="watch")
    check = Check.load(Path("watch/checks/0001.parquet"))
    rng = np.random.default_rng(0)
    sheets = []
    for lots in rng.random((60, 2, len(scored))):
        again = check.texts.with_columns(**{PRIORITY: lots[0] / check.texts[WEIGHT], LOT: lots[1]})
        sheets.append(replace(check, texts=again.sort(PRIORITY)).sheet())
    drawn = pl.concat(sheets).join(scored, "text")
    assert drawn["flagged"].mean() > scored["flagged"].mean() + 0.05
    fair = drawn.filter(kind="test")
    for column in ("flagged", "probability"):
        assert fair[column].mean() == pytest.approx(scored[column].mean(), abs=0.006)


@pytest.mark.parametrize("lost", [[], ["kind", "priority"]])
@pytest.mark.parametrize("raters", [["rater"], []])
def test_the_answers_train_beside_earlier_labels_that_use_the_same_ids(lost, raters, scored):
    Path("labels").mkdir()
    old = pl.DataFrame({"item": range(1500)}).with_columns(
        text=pl.format("old text {}", "item"), label=pl.col("item") % 2, rater=pl.lit("ann")
    )
    old["item", "text", "label", *raters].write_csv("labels/old.csv")
    monitor(MODEL, scored["id", "text"], n=50, out="watch")
    answers = answered(scored, pl.col("flagged") * 1)
    if lost and raters:  # as a labelling tool exports them
        answers = answers.with_columns(rater=pl.lit("bob"))
    answers.drop(lost).write_csv("labels/january.csv")
    monitor(labels="labels/january.csv", out="watch")
    items = load("labels").items
    assert len(items) == 1550
    assert {*items.filter(was_suggested(items, "new"))["text"]} == {
        *answers.filter(kind="new")["text"]
    }


def test_a_change_is_dated_whatever_way_the_times_are_written(scored):
    rows = dated(pl.concat([scored[:320], scored.filter(flagged=True)[:80]]), 25)
    times = pl.col("created_at").cast(pl.Datetime) + timedelta(hours=15)
    results = []
    for k, written in enumerate(
        [
            times,
            times.dt.epoch("ms"),
            *map(times.dt.to_string, ["%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p", "%Y%m%d", "%FT%TZ"]),
        ]
    ):
        result = monitor(MODEL, rows.with_columns(written), out=f"watch{k}")
        results.append(result.summary["changes"])
    assert all(found == results[0] for found in results)
    assert (results[0][0]["first_day"], results[0][0]["last_day"]) == ("2027-01-30", "2027-02-03")
    after = monitor(labels=answered(scored, "flagged", "watch0"), out="watch0")
    assert after.status == "label"
    assert "from 2027-01-30 on" in after.findings[0].detail


def marks(rng, days, size, flagged=0.04):
    """Simulated counts of marks: flags, rare languages and many lengths."""
    languages = rng.multinomial(size, [0.97, 0.02, 0.009, 0.001], days).T
    lengths = rng.multinomial(size, [0.1] * 10, days).cumsum(axis=1).T
    return pl.DataFrame(
        {"day": [f"{k:03}" for k in range(days)], "texts": [size] * days}
        | {mark("flags", ""): rng.binomial(size, flagged, days)}
        | {mark("languages", k): counts for k, counts in enumerate(languages)}
        | {mark("lengths", k): counts for k, counts in enumerate(lengths)}
    )


@pytest.mark.parametrize(("days", "size"), [(2, 100), (30, 3), (30, 200)])
def test_steady_traffic_raises_few_alarms(days, size):
    rng = np.random.default_rng(0)
    alarms = [
        any(c.alarm for c in changes(*split_reference(marks(rng, days, size)))) for _ in range(60)
    ]
    assert np.mean(alarms) <= 0.05


@pytest.mark.parametrize(("flagged", "matters"), [(0.045, False), (0.07, True), (0.02, True)])
def test_in_heavy_traffic_only_a_change_that_matters_is_an_alarm(flagged, matters):
    rng = np.random.default_rng(0)
    found = changes(marks(rng, 7, 10**6), marks(rng, 7, 10**6, flagged))
    assert [change.aspect for change in found if change.alarm] == ["flags"] * matters


def test_another_language_is_a_change_and_shorter_texts_are_none():
    english = [
        f"The weather was lovely, so we walked along the river for {k} hours." for k in range(150)
    ]
    german = [
        f"Das Wetter war herrlich, also sind wir {k} Stunden am Fluss spaziert." for k in range(60)
    ]
    short = [f"{word} {k}" for k in range(50) for word in ("ok", "lol", "no", "hi")]

    def alarms(texts):
        found = monitor(MODEL, pl.DataFrame({"text": texts}), out="watch").changes
        return {change.aspect for change in found if change.alarm} & {"languages", "lengths"}

    assert alarms(english) == set()
    assert alarms(english + german) == {"languages"}
    assert alarms(english + short) == {"lengths"}


def test_nothing_that_people_made_is_overwritten(cli, scored):
    scored[:50]["id", "text"].write_csv("a.csv")
    scored[50:99]["id", "text"].write_csv("b.csv")
    assert cli("monitor", MODEL, "a.csv", "--out=watch").status == 0
    answered(scored, "flagged").write_csv("watch/to_label.csv")
    filled = sheet()
    assert cli("monitor", "--labels=watch/to_label.csv", "--out=watch").status == 0
    assert "may hold answers" in cli("monitor", MODEL, "b.csv", "--out=watch").err
    assert sheet().equals(filled)
    shutil.move("watch/to_label.csv", "late.csv")
    assert cli("monitor", MODEL, "b.csv", "--out=watch").status == 0
    assert cli("monitor", "--labels=late.csv", "--out=watch").status == 0
    assert (summary()["traffic"], summary()["n_answered"]) == ("a.csv", 50)
    assert "did not write it" in cli("monitor", MODEL, "a.csv", "--out", MODEL).err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([MODEL], "Give a model and a file of traffic"),
        ([MODEL, "a.csv", "--n=0"], "--n must be from 1"),
        ([MODEL, "a.csv", "--positive=bad"], "give --labels too"),
        ([MODEL, "a.csv", "--time=when"], "no column 'when'"),
        ([MODEL, "a.csv", "--time=hour"], "holds '14:05', which is no date"),
        ([MODEL, "unclear.csv"], "whether the day or the month comes first"),
        ([MODEL, "empty.csv"], "has no texts"),
        ([MIXED, "a.csv"], "'post'"),
        (
            [MODEL, "a.csv", "--threshold=0.3", "--labels=words.csv"],
            "no sample that this model drew",
        ),
        (["--labels=strays.csv"], "not the answers to any sample"),
        (["--labels=words.csv"], "with --positive"),
    ],
)
def test_a_mistake_names_its_cause_and_changes_nothing(arguments, cause, cli, scored):
    scored[:9]["id", "text"].with_columns(hour=pl.lit("14:05")).write_csv("a.csv")
    Path("unclear.csv").write_text("text,date\nhello,01/02/2027\nthere,02/02/2027\n")
    Path("empty.csv").write_text("id,text\n1,\n2, \n")
    Path("strays.csv").write_text("item,text,label\n1,hello,1\n2,there,0\n")
    Path("words.csv").write_text("item,label\n1,toxic\n2,fine\n")
    shutil.copytree(STORED / "monitor", "watch")
    before = {path: path.read_bytes() for path in Path("watch").rglob("*.*")}
    result = cli("monitor", *arguments, "--out=watch")
    assert result.status == 2
    assert cause in result.err
    assert {path: path.read_bytes() for path in Path("watch").rglob("*.*")} == before


def test_texts_and_names_stay_text(cli, open_page):
    texts = ["=1+1", "@you <script>alert(1)</script>", "-", "it's two\nlines"]
    name = "<img src=x onerror=alert(1)>$a$.csv"
    pl.DataFrame({"id": ["=A1", "+2x", "", "+2x"], "text": texts}).write_csv(name)
    assert cli("monitor", MODEL, name, "--out=watch").status == 0
    written = pl.read_csv("watch/to_label.csv", infer_schema=False)
    assert not written.select(pl.any_horizontal(pl.all().str.contains("^[=+@-]")).any()).item()
    assert sheet()["item"].n_unique() == 4
    for columns in (["item"], ["text"], ["item", "text"]):
        monitor(labels=written[columns].with_columns(label=1), out="watch")
        assert summary()["prevalence"] == {"value": 1, "low": 1, "high": 1}
    curly = written.with_columns(pl.col("text").str.replace("t's", "t’s"), label=1, empty=None)
    assert monitor(labels=curly, out="watch").summary["n_answered"] == 4
    assert name in open_page("watch/report.html").inner_text("main")


def test_a_stored_folder_gives_its_figures_again():
    shutil.copytree(STORED / "monitor", "watch")
    before = summary()
    after = monitor(out="watch").summary
    assert after["prevalence"] == pytest.approx(before["prevalence"], abs=0.01)
    assert after["prevalence"]["value"] == pytest.approx(before["prevalence"]["value"])
    assert after["verdict"] == before["verdict"]
