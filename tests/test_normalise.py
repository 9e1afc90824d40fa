"""Stored models rely on these results: one that changes needs a new version of the normalising."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from marginal_abuse.evaluation.disguises import DISGUISES
from marginal_abuse.normalise import lexicon_of, normalise
from marginal_abuse.text import SENTENCE

COMMONEST = "the of and in to was he is as for on with that it his by at you are be no so me go off"
OTHERS = "all will such people kill hell stupid idiot loser hate cop oh atheist per cent percent"
# Fillers give the other words the ranks that they have in a real vocabulary.
FILLERS = [f"zz{a}{b}" for a in "bcdfghjklmnpq" for b in "bcdfghjklmnpq"]
LEXICON = lexicon_of([*COMMONEST.split(), *FILLERS, *OTHERS.split()])


@pytest.mark.parametrize(
    ("disguised", "plain"),
    [
        ("ｙｏｕ ｉｄｉｏｔ", "you idiot"),
        ("𝐲𝐨𝐮 𝓲𝓭𝓲𝓸𝓽", "you idiot"),
        ("ⓨⓞⓤ 🅸🅳🅸🅾🆃", "you idiot"),
        ("ʏᴏᴜ ɪᴅɪᴏᴛ", "you idiot"),
        ("you 🇮🇩🇮🇴🇹", "you idiot"),
        ("уоu іdіоt", "you idiot"),
        ("yοu ιdιοt", "you idiot"),
        ("you are a сор", "you are a cop"),
        ("ты идиoт", "ты идиот"),  # a Latin o
        ("you i\u200bd\xadi\u2060o\u200dt\u202e", "you idiot"),
        ("you i̶d̶i̶o̶t̶", "you idiot"),
        ("y0u 4r3 4 5tup1d 1d10t", "you are a stupid idiot"),
        ("I w1ll k1ll 4ll p30p1e", "I will kill all people"),
        ("$tup!d l0$er", "stupid loser"),
        ("you i.d.i.o.t", "you idiot"),
        ("I h-a-t-e you", "I hate you"),
        ("you are a s t u p i d i d i o t", "you are a stupid idiot"),
        ("you are a d o l t", "you are a dolt"),  # which the lexicon lacks
        ("l a w l e s s  c o v i d19", "lawless  covid19"),
        ("5tup1d 1d10t5 in 51 covid19 w4rd5", "stupid idiots in 51 covid19 wards"),
        ("вот cука", "вот сука"),  # a Latin c
        ("иди0тка", "идиотка"),
        ("YOU W4NKER", "YOU WANKER"),
        ("you i  d  i  o  t", "you idiot"),
        ("you i - d - i - o - t,ok", "you idiot,ok"),
        ("you i/d/i/o/t", "you idiot"),
        ("you 1.d.1.o.t", "you idiot"),
        ("you stu pid id.iot", "you stupid idiot"),
        ("you id.i.ot", "you idiot"),
        ("st-u-pid pe op le are d*o*lt*s", "stupid people are dolts"),
        ("you_1d10t |oser", "you_idiot loser"),
        ("k i l l 2015", "kill 2015"),
        ("l0ser 70", "loser 70"),  # one disguised word does not make a number one
    ],
)
def test_a_disguise_is_undone(disguised, plain):
    assert normalise(disguised, LEXICON) == plain


@pytest.mark.parametrize(
    "text",
    [
        "Привет! Я и ты в саду. Это сор, а не оса.",
        "OK, а он сор",
        "ok он",
        "x+y+z=w #Tech4Good #DPA4PPE",
        "Καλημέρα, το νερό και ο ΤΟΜ με iPhone",
        "مرحبا بالعالم ١٢٣ می\u200cخواهم",
        "น้ำ สวัสดีครับ",
        "हिन्दी क्\u200dष",
        "Tiếng Việt, Straße, Ça alors, İstanbul, it´s",
        "👨\u200d👩\u200d👧 ❤️ 1️⃣ 🇺🇸🇫🇷 🏳️\u200d🌈 ‼️ 👍🏽",
        "The U.S.A. at 3 p.m., e.g. on 1.5.2024",
        "B2B, mp3, 4x4, H1N1, COVID19, R2D2, A4, 5G, Win10, 1080p",
        "$100 or 50k by the 1st, 10am, in the 2020s: 10², 1½, 5μg",
        "see https://t.co/a1b3c4 or mail a.b.c.d@example.org, @us3r",
        "Is it A$5 or US$15? №5 at pic.twitter.com/a1B5sT0x",
        "Το Facebook και το Twitter",
        "he is a theist, and five per cent are",
        "so-so, a go-to cop | yes|no|off, snake_case_name",
    ],
)
def test_real_writing_stays_as_it_is(text):
    assert normalise(text, LEXICON) == text


@pytest.mark.parametrize(
    "sentences",
    [
        ["Nice day.", " You idiot"],
        ["Nice day.", "You idiot"],
        ["nice day", "\ryou idiot"],
        ["今天天气很好！", "你是傻逼。", "再见"],
        ["Ask Mrs. Butt or Philip K. Dick.", " Take plan B.", "\nThen go"],
        ["see example.org/a?b=1.5 on Amazon.com"],
    ],
)
def test_sentences_are_found_in_normalised_text(sentences):
    plain = [normalise(sentence, LEXICON) for sentence in sentences]
    assert SENTENCE.findall("".join(plain)) == [sentence.strip() for sentence in plain]


@given(
    st.lists(st.sampled_from(["stupid", "idiot", "people", "hate", "loser"]), min_size=3),
    st.sampled_from([name for name in DISGUISES if "harmless" not in name]),
)
def test_the_evaluations_disguises_of_known_words_are_undone(words, name):
    assert normalise(DISGUISES[name](" ".join(words)), LEXICON).split() == words


@given(st.text() | st.text("aIо1.- @$!'\u0301\u200b"))
def test_any_text_comes_out_composed_and_with_no_zero_width_space(text):
    plain = normalise(text, LEXICON)
    assert "\u200b" not in plain
    assert unicodedata.is_normalized("NFC", plain) or "\u0301" in text
