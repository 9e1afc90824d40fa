"""The test disguises, and what an evaluation makes of them."""

import unicodedata

import pytest

from marginal_abuse.evaluation.disguises import DISGUISES, EVERYDAY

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
