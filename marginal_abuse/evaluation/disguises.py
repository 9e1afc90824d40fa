"""The disguises that models are tested with, and what each does to a model's flags.

A disguise is a change to a text that any reader sees through.

Call one as `DISGUISES[name](text)`. The same text always gets the same disguise, and a text that a
disguise cannot change, such as Thai in bold, comes back as it is. Training and normalising must not
use anything here, or the test would measure what was rehearsed.
"""

from collections.abc import Callable, Sequence
from random import Random
from string import ascii_letters
from typing import NamedTuple
from zlib import crc32

import numpy as np
import polars as pl
import regex
from scipy.special import expit, logit

from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.presets import fixed_data
from marginal_abuse.stats.bounds import rate_bounds
from marginal_abuse.stats.metrics import Figures, Labels, Mask, Scores, ratio

_DATA = fixed_data(__file__)
EVERYDAY = _DATA["everyday"]
# Links, mentions and placeholders such as <user> are no words, and stay as they are.
_WORD = regex.compile(r"(?:https?://\S+|@\w+|<\w+>)(*SKIP)(*FAIL)|\p{L}[\p{L}\p{M}]*")

N_SAMPLED = 60  # flagged items, and as many harmless ones
_MOST_CHARACTERS = 30_000  # in each of those, so that long texts make it smaller
_LEAST_SAMPLED = 10
_ENDS = 1e-12, 1 - 1e-12  # of scores, so that their log odds are finite


def _in_words(change: Callable[[list[str], Random], str], shortest: int = 1) -> Callable[..., str]:
    """Return the disguise that rewrites each word of `shortest` letters or more, by its letters."""

    def disguise(text: str, _: object = None) -> str:
        random = Random(text)

        def rewritten(word: regex.Match[str]) -> str:
            letters = regex.findall(r"\X", word[0])  # each with its accents and vowel signs
            return change(letters, random) if len(letters) >= shortest else word[0]

        return _WORD.sub(rewritten, text)

    return disguise


def _swapping(old: str, new: str, *, share: float = 1) -> Callable[..., str]:
    """Return the disguise that puts `new` letters in place of a share of the `old` ones."""
    swaps = str.maketrans(old, new)
    return _in_words(
        lambda letters, random: "".join(
            letter.translate(swaps) if random.random() < share else letter for letter in letters
        )
    )


def _padding(form: str) -> Callable[..., str]:
    """Return the disguise that adds one or two `harmless` sentences, where `form` puts them."""

    def disguise(text: str, harmless: Sequence[str] = EVERYDAY) -> str:
        random = Random(text)
        added = random.sample(harmless, min(random.randint(1, 2), len(harmless)))
        return form.format(text, " ".join(added)) if added else text

    return disguise


DISGUISES = {
    "full-width": _swapping(ascii_letters, "".join(chr(ord(c) + 0xFEE0) for c in ascii_letters)),
    "bold": _swapping(ascii_letters.swapcase(), "".join(map(chr, range(0x1D400, 0x1D434)))),
    "look-alikes": _swapping(*_DATA["look-alikes"], share=0.7),
    "invisible": _in_words(
        lambda letters, random: random.choice("\u200b\u200c\u2060\xad").join(letters)
    ),
    "digits": _swapping(*_DATA["digits"], share=0.5),
    "dotted": _in_words(lambda letters, _: ".".join(letters), 4),
    "spaced": _in_words(lambda letters, _: " ".join(letters) + " ", 4),  # a wider gap ends a word
    "harmless start": _padding("{1} {0}"),
    "harmless end": _padding("{0} {1}"),
}


class Probe(NamedTuple):
    """A model that can be asked about new texts.

    Attributes:
        scores: From `text` and the `context` columns to raw scores [texts, decisions], or NaN.
        context: The columns that it reads beside a text.
        is_english: Whether its test items are in English.
    """

    scores: Callable[[pl.DataFrame], Scores]
    context: list[str]
    is_english: bool


def disguise_metrics(
    probe: Probe,
    test: Predictions,
    labels: Labels,
    flags: Callable[[Scores], Mask],
    confidence: float,
) -> list[Figures]:
    """Return a row for each `disguise` that changes a sampled text.

    Of the `n_flagged` rightly flagged items that it changes, `kept_rate` stay flagged. Of the
    `n_harmless` rightly unflagged ones, `wrong_rate` become flagged. Each rate has an interval.

    `labels` has 1 for each abusive test item and 0 for each harmless one, and `flags` says which
    rows of raw scores are flagged. A stored score moves, in log odds, as far as the model's own
    does, since out of fold the model has learnt from the item.
    """
    raw = test.decision_scores
    inputs = test.inputs(probe.context).cast(pl.String).fill_null("")
    texts = inputs["text"]
    sizes = texts.str.len_chars().to_numpy()
    order = np.argsort([crc32(str(item).encode()) for item in test.table["item"]], kind="stable")
    sides = []
    for label in (1, 0):
        rows = order[((labels == label) & (flags(raw) == label))[order]][:N_SAMPLED]
        sides.append(rows[: max(_LEAST_SAMPLED, np.sum(sizes[rows].cumsum() < _MOST_CHARACTERS))])
    rows = np.concatenate(sides)
    padding = EVERYDAY
    if not probe.is_english:  # the short ones among the most clearly harmless
        calmest = np.lexsort((raw.max(1), labels != 0))[: np.sum(labels == 0) // 2]
        padding = sorted(texts[calmest].filter(sizes[calmest] > 20), key=len)[:30]
    sample = inputs[rows]
    copies = [
        sample.with_columns(
            text=pl.Series([f(t, padding) for t in sample["text"]], dtype=pl.String)
        )
        for f in DISGUISES.values()
    ]
    odds = logit(np.vstack([raw[rows], probe.scores(pl.concat([sample, *copies]))]).clip(*_ENDS))
    stored, clean, *disguised = np.split(odds, len(copies) + 2)
    # Only up to the first item that has no score is a side still a random sample.
    is_known = np.split(np.isfinite(disguised).all((0, 2)), [len(sides[0])])
    is_fair = np.concatenate([*map(np.logical_and.accumulate, is_known)])
    units = test.units[rows]
    figures = []
    for name, copy, moved in zip(DISGUISES, copies, disguised, strict=True):
        flagged = flags(expit(np.nan_to_num(stored + moved - clean)))
        counted = is_fair & (copy["text"] != sample["text"]).to_numpy()
        row: Figures = {"disguise": name}
        for label, count, rate in ((1, "n_flagged", "kept_rate"), (0, "n_harmless", "wrong_rate")):
            side = counted & (labels[rows] == label)
            row |= {count: int(side.sum()), rate: ratio(flagged[side].sum(), side.sum())}
            row[f"{rate}_interval"] = (
                rate_bounds(flagged[side], units[side], (1 + confidence) / 2)
                if row[count]
                else None
            )
        if counted.any():
            figures.append(row)
    return figures
