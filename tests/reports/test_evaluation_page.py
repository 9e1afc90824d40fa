import re
from collections import Counter
from dataclasses import replace

import polars as pl
import pytest

from marginal_abuse.evaluation import Assessment, Target
from marginal_abuse.evaluation.render import render_markdown
from marginal_abuse.reports.page import page_environment
from marginal_abuse.tasks import Binary, Classes
from tests.evaluation.synthetic import SEVERITY, asked, hatecheck, predictions, scored, write_run

MARKUP = "<img src=x onerror=alert(1)>[red]$\\frac$\x1b[2J"


def test_the_first_screen_gives_the_verdict_and_users_text_stays_text(cli, open_page, tmp_path):
    test = predictions(seed=2, heads=True)
    table = test.table.with_columns(
        pl.col("about").replace("men", MARKUP), text=pl.col("text") + MARKUP, gold="label"
    )
    write_run(tmp_path, test=replace(test, table=table))
    hatecheck().save(tmp_path / "predict" / "predictions.parquet")
    predictions(seed=2, noise=3).table["item", "score"].write_csv(tmp_path / "<b>.csv")
    flags = "--target_precision 0.5 --prevalence 0.1 --groups about --slices text"
    result = cli("evaluate", tmp_path, *flags.split(), "--against", tmp_path / "<b>.csv")
    assert "[red]" in result.out
    assert "\x1b" not in result.out
    for width in (390, 1280):
        page = open_page(tmp_path / "evaluation" / "report.html", width=width)
        verdict = page.locator(".verdict.good").first
        assert "Fit to ship for 50% precision at 10% prevalence." in verdict.inner_text()
        box = verdict.bounding_box()
        assert box["y"] + box["height"] < 800
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4
    assert MARKUP[:28] in page.inner_text("#groups-1")
    for name in ("groups-1", "hatecheck-groups", "hatecheck-functionalities"):
        assert "Overall AUC" in page.inner_text(f"#{name} thead")
    assert "(none)" in page.inner_text("#hatecheck-groups")
    assert "The largest 300 of 600 rows" in page.inner_text("main")
    assert "text 0" not in page.inner_text("#slices-1")
    assert "Better than <b>.csv" in page.inner_text("main")
    assert "Always answering no" in page.inner_text("#by-rater thead")
    for name in ("#false-positives", "#false-negatives", "#changed-1"):
        assert "text" not in page.inner_text(name)
        page.click(f"{name} summary")
        assert MARKUP[:28] in page.inner_text(name)
        assert " of 5" in page.inner_text(f"{name} tbody")
    assert "Variance across rater heads" in page.inner_text("#doubt")


@pytest.mark.parametrize("labels", [[0, 0, 0], [0, 0, 1]])
def test_a_declined_target_gets_a_page_with_the_reason(cli, open_page, tmp_path, labels):
    few = replace(scored(labels, [0.1, 0.1, 0.9]), metadata={"simulated": True})
    write_run(tmp_path, few, few)
    assert cli("evaluate", tmp_path, "--target_precision", 0.9, "--out", tmp_path).status == 0
    page = open_page(tmp_path / "report.html")
    assert "at least 31" in page.inner_text(".verdict.warn")
    assert "The data is simulated" in page.inner_text("main")


def test_several_questions_open_with_one_table_and_keep_their_details_closed(
    cli, open_page, tmp_path
):
    tasks = {
        "severity": SEVERITY,
        MARKUP: Classes(("a", MARKUP)),
        "threat": Binary(),
        "none": SEVERITY,
    }
    odd = {"shifts": {"threat": -9}, "skipped": {"none": 1}}
    write_run(tmp_path, *(asked(tasks, 300, seed, **odd) for seed in (1, 2)))
    result = cli("evaluate", tmp_path, "--target_recall", 0.7, "--groups", "about")
    assert (result.status, "\x1b" in result.out) == (0, False)
    assert re.search(r"threat +too few to judge", result.out)
    for width in (390, 1280):
        page = open_page(tmp_path / "evaluation" / "report.html", width=width)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("table:visible").count() == 1
    assert page.locator("#overview tbody tr").count() == 7 + 1
    assert MARKUP[:28] in page.inner_text("#overview")
    ids = page.evaluate("[...document.querySelectorAll('[id]')].map(each => each.id)")
    assert len(ids) == len(set(ids))
    page.click("#overview a >> nth=1")
    assert "Fit to ship for 70% recall" in page.inner_text("#view-2")
    assert page.locator("#view-2-groups-1").is_visible()
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4


def test_the_overview_keeps_its_last_column_beside_experts_and_a_rival(cli, open_page, tmp_path):
    tasks = {"severity_of_the_personal_attack": SEVERITY, "threat": Binary()}
    test = asked(tasks, 150, 2)
    gold = {f"{name}.gold": test.table[f"{name}.label"] for name in tasks}
    write_run(tmp_path, asked(tasks, 80, 1), test.with_columns(**gold))
    asked(tasks, 150, 2, noise=3).table.select(r"^item|.*\.(score|p_.*)$").write_csv(
        theirs := tmp_path / "theirs.csv"
    )
    cli("evaluate", tmp_path, "--target_recall", 0.9, "--against", theirs)
    page = open_page(tmp_path / "evaluation" / "report.html", width=1024)
    for words in ("by the experts", "Gain over theirs", "too few positives", "Recall"):
        assert words in page.inner_text("#overview")
    box = page.locator("#overview").bounding_box()
    assert box["width"] <= page.locator(".scroll").first.bounding_box()["width"]


def test_the_card_escapes_names_and_holds_no_texts_raters_or_backgrounds():
    tasks = {"*bold*|<b>": Classes(("a", "[b](c)")), "threat": Binary()}
    people = pl.DataFrame({"rater": [f"r{n}" for n in range(12)], "forum": ["day", "night"] * 6})
    result = Assessment(
        *(asked(tasks, 100, seed) for seed in (1, 2)), groups=["about", "forum"], backgrounds=people
    ).result()
    record = {"simulated": True, "frozen": False, "encoder": "scratch", "checks": {}, "int8": None}
    record["training"] = {"n_items": 1200, "n_votes": 6000, "n_raters": 12}
    tokenizer = {"normalising": 1, "sentences": True}
    bundle = {"max_length": 128, "context": ["post"], "tokenizer": tokenizer}
    card = render_markdown("card.md", result=result, record=record, bundle=bundle)
    assert r"| \*bold\*\|\<b\>.is\_\[b\](c) | " in card
    assert "threat: Fairness by about" in card
    assert "trained on 1,200 items" in card
    assert "highest score of itself and of its sentences" in card
    assert not re.search(r"<b>|\[b\]|forum|night|\br\d+\b|text \d", card)


def test_the_opening_counts_posts_and_follows_its_sliders(open_page, tmp_path):
    tasks = {"hate": Binary(), MARKUP: Binary(), "spam": Binary()}
    val, test = (asked(tasks, 300, seed, skipped={"hate": 0.2}) for seed in (1, 2))
    actions = [
        {"name": "remove", "decision": "hate", "precision": 0.7},
        {"name": MARKUP, "decision": MARKUP, "precision": 0.7},
        {"name": "review", "decision": "hate", "recall": 0.9},
        {"name": "review", "decision": MARKUP, "recall": 0.9},
    ]
    result = Assessment(val, test, Target(actions=actions), prevalence=0.1, slices=()).result()
    page = page_environment().from_string(
        '{% extends "base.html" %}{% import "actions.html" as acting %}'
        "{% block content %}{{ acting.opening(result) }}{% endblock %}"
    )
    (tmp_path / "page.html").write_text(html := page.render(result=result), encoding="utf-8")
    assert "text 1" not in html
    rows = test.table.to_dicts()
    abusive = [1 in (row["hate.label"], row[f"{MARKUP}.label"]) for row in rows]

    def sentence(thresholds):
        posts = Counter()
        for row, bad in zip(rows, abusive, strict=True):
            name = "allow"
            for action, least in reversed([*zip(actions, thresholds, strict=True)]):
                decision = action["decision"]
                if result.calibrators[decision](row[f"{decision}.score"]) >= least:
                    name = action["name"]
            weight = (100 if bad else 900) / abusive.count(bad)
            posts.update({name: weight, (name, bad): weight})
        keys = "remove", ("remove", False), MARKUP, (MARKUP, False), "review", ("allow", True)
        return [f"{posts[key]:.0f}" for key in keys]

    shipped = [action["threshold"] for action in result.actions]
    assert re.findall(r"(\d+)</b>", html) == sentence(shipped)  # without JavaScript
    page = open_page(tmp_path / "page.html")
    counts, sliders = page.locator("#posts b"), page.locator("#posts input:visible")
    assert "10% of posts are abusive" in page.inner_text("#posts")
    assert "no label for, which holds for up to 60 of them" in page.inner_text("#posts")
    assert sliders.count() == 2
    sliders.first.fill("0.8")
    page.select_option("#posts select", index=1)
    sliders.last.fill("0.3")
    sliders.last.press("ArrowRight")
    assert counts.all_inner_texts() == sentence([0.8, *shipped[1:3], 0.301]) != sentence(shipped)
    assert "0.301, moved from the " in page.inner_text("#posts")
    page.click("#posts button")
    assert counts.all_inner_texts() == sentence(shipped)
    assert "moved from" not in page.inner_text("#posts")
