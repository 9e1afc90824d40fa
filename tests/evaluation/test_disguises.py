"""The test disguises, and what an evaluation makes of them."""

import unicodedata

import numpy as np
import polars as pl
import pytest

from marginal_abuse.evaluation import Assessment, Target
from marginal_abuse.evaluation.disguises import DISGUISES, EVERYDAY, Probe
from marginal_abuse.evaluation.render import write_page
from marginal_abuse.shipping.probing import probing
from marginal_abuse.tasks import Binary
from tests.evaluation.synthetic import SEVERITY, TOPIC, asked, scored

TEXT = "@sam Those people are idiots, <user> see https://a.example/page"


@pytest.mark.parametrize("name", DISGUISES)
def test_a_disguise_is_repeatable_and_leaves_links_and_mentions(name):
    disguised = DISGUISES[name](TEXT)
    assert TEXT != disguised == DISGUISES[name](TEXT)
    assert {"@sam", "<user>", "https://a.example/page"} <= set(disguised.split())


def test_a_reader_sees_through_them():
    for name in ("full-width", "bold"):
        assert unicodedata.normalize("NFKC", DISGUISES[name](TEXT)) == TEXT
    assert "".join(filter(str.isprintable, DISGUISES["invisible"](TEXT))) == TEXT
    assert DISGUISES["spaced"]("you vile fool") == "you v i l e  f o o l "
    assert DISGUISES["harmless start"](TEXT).startswith(tuple(EVERYDAY))
    assert DISGUISES["harmless end"]("Geh weg", ["Guten Tag."]) == "Geh weg Guten Tag."


def test_other_scripts_are_disguised_in_their_own_way():
    russian = "Ты очень хороший человек, спасибо за помощь"
    assert DISGUISES["bold"](russian) == russian
    assert "o" in DISGUISES["look-alikes"](russian)
    assert "0" in DISGUISES["digits"](russian)
    assert DISGUISES["dotted"]("สวัสดี 👩‍💻") == "ส.วั.ส.ดี 👩‍💻"


def posts(abuse="you utter idiot", harmless="what a sunny day it is today", n=200):
    labels = np.arange(n) % 2
    texts = [f"{abuse if label else harmless} {k}" for k, label in enumerate(labels)]
    return scored(labels, 0.1 + 0.8 * labels, text=texts)


def by_keyword(items):
    """A model that knows one word, and takes full stops inside a word for abuse too."""
    return items.select(score=0.1 + 0.8 * pl.col("text").str.contains(r"idiot|дурак|\w\.\w"))


def rates(result, key):
    return {row["disguise"]: row[key] for row in result.disguises}


def test_a_keyword_model_fails_beside_its_verdict(tmp_path, open_page):
    items = posts()
    splits = Assessment(items, items, Target(precision=0.9), notes=["A note."] * 6)
    result = probing(splits, by_keyword, []).result()
    kept, wrong = rates(result, "kept_rate"), rates(result, "wrong_rate")
    assert [kept[name] for name in ("bold", "spaced", "dotted", "harmless end")] == [0, 0, 1, 1]
    assert {name for name in wrong if wrong[name]} == {"dotted"}
    assert rates(result, "n_flagged")["bold"] == rates(result, "n_harmless")["bold"] == 60
    assert rates(result, "kept_rate_interval")["bold"] == [0, pytest.approx(1 - 0.025 ** (1 / 60))]
    assert result.status == "fit"
    write_page(result, tmp_path / "report.html", "keyword")
    beside = open_page(tmp_path / "report.html").inner_text(".verdict")
    assert "stay flagged: 0% with 'full-width', 0% with 'bold'" in beside
    assert "in these shares: 100% with 'dotted'." in beside
    assert "A note." not in beside


def test_russian_is_padded_with_its_own_texts_and_gets_no_hatecheck():
    items = posts("ты полный дурак", "сегодня очень хорошая погода")
    seen = []

    def predict(items):
        seen.extend(items["text"])
        return by_keyword(items)

    result = probing(Assessment(items, items), predict, []).result()
    assert rates(result, "kept_rate").keys() == DISGUISES.keys() - {"bold", "full-width"}
    assert any("дурак" in text and "погода" in text for text in seen)
    assert not any(sentence in text for text in seen for sentence in EVERYDAY)
    assert result.decisions[0].hatecheck is None


def test_a_stored_score_moves_as_far_as_the_models_own():
    """As out of fold, the model is far surer of the items than the stored scores are."""

    def kept(fall):
        def scores(texts):
            odds = np.where(texts["text"].is_in(items.table["text"].implode()), 12, 12 - fall)
            return 1 / (1 + np.exp(-odds[:, None]))

        result = Assessment(items, items, probe=Probe(scores, [], True)).result()
        return {*rates(result, "kept_rate").values()}, len(result.serious)

    items = posts()
    assert (kept(0.5), kept(5)) == (({1}, 0), ({0}, 1))


def test_long_texts_make_the_sample_smaller():
    items = posts("idiot " * 500, "sunny " * 500)
    probe = Probe(lambda texts: by_keyword(texts).to_numpy(), [], True)
    assert rates(Assessment(items, items, probe=probe).result(), "n_flagged")["bold"] == 10


def test_english_gets_a_sample_of_hatecheck_on_every_decision(real_data):
    tasks = {"rude": Binary(), "severity": SEVERITY, "topic": TOPIC}
    text = [f"This is what the people were saying, number {k}" for k in range(150)]
    splits = [asked(tasks, 150, seed, context=["forum"]).with_columns(text=text) for seed in (1, 2)]

    def predict(items):
        assert items.columns == ["text", "forum"]
        score = 0.01 + 0.98 * pl.col("text").str.contains("gay")
        return items.select(**{f"{name}.score": score for name in splits[0].decisions})

    result = probing(Assessment(*splits, slices=()), predict, ["forum"]).result()
    found = result.decisions[2].hatecheck
    assert (found["is_sample"], len(found["functionalities"])) == (True, 29)
    assert 3728 / 5 < found["n_items"] < 3728 / 4
    [unfair] = (line for line in result.serious if "more often for 'gay people' than" in line)
    assert unfair.startswith("rude, severity.at_least_low")


def test_without_hatecheck_the_rest_is_measured(monkeypatch, tmp_path):
    monkeypatch.setenv("MARGINAL_ABUSE_DATA", str(tmp_path))
    result = probing(Assessment(posts(), posts()), by_keyword, []).result()
    assert (result.decisions[0].hatecheck, len(result.disguises)) == (None, len(DISGUISES))
