"""Why a text was flagged: the few words whose removal lowers its probability most.

Words are cut out of the original text, which is then scored again (occlusion). So this needs
nothing of a backend, and no map from tokens back to characters. The search is a coroutine, so that
a server can put its work in the queue. `Scorer` imports this module, so a `scorer` is untyped.
"""

from collections.abc import Awaitable, Callable, Container, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import polars as pl
import regex
from numpy.typing import ArrayLike

from marginal_abuse.errors import UserError, listed
from marginal_abuse.tasks import dotted
from marginal_abuse.tasks.kinds import Floats

Row = tuple[str, ...]
"""A text, and then the cells of its context."""
Result = dict[str, Any]
"""A row of `Scorer.table`."""

_WORDS_TRIED = (20, 10, 10)  # for the first word to name, the second and the third
_WEIGHT_ALONE = 0.25  # of a word's log odds by itself, beside the fall from removing it
_LEAST_SHARE = 0.1  # of the whole fall in log odds, that a word must add to be named
_LEAST_FALL = 0.01  # in log odds, so that rounding names no word
_PASSAGES_KEPT = 3
_CONTEXT_KEPT = 4000  # characters at its end, since it is tokenised again for each variant
_COLUMNS = {
    "reason": pl.String,
    "reason_spans": pl.List(pl.Struct({"start": pl.Int64, "end": pl.Int64})),
    "reason_decision": pl.String,
}

# Passages cover a text. All but the last have from 100 to 150 characters.
_PASSAGE = regex.compile(
    r"""  .{1,150} \Z
        | .{98,148} \p{STerm} (?<!\b\w.) \s    # to the end of a sentence,
        | .{99,149} (?<!\b\w) \s               # or of a word, but not of a spaced letter,
        | .{100,150} (?<!\u200d) (?![\p{M}\p{Emoji_Modifier}\u200d])    # or of a character
        | .{150}""",
    regex.S | regex.X,
)
# A word, with the space before it. A script that has no spaces is cut into short runs.
_WORD = regex.compile(
    r"""(?V1)(?(DEFINE)
        (?<syllable> [\p{Hiragana}\p{Katakana}ー\p{LineBreak=ComplexContext}])  # Thai and its kin
        (?<letter> [\w$@\#--\p{Han}\p{Hiragana}\p{Katakana}ー\p{LineBreak=ComplexContext}])
        (?<lone> (?&letter) \p{M}*+ (?!(?&letter)|['’]\w))
        (?<joint> [*!%&\p{Cf}--\p{Bidi_Control}]+ | [\p{P}\p{Sm}\p{Sc}\p{Sk}--,，、]))
    [ ]? (?<word>
          (?: (?=\p{Han}) \X ){1,2}
        | (?: (?=(?&syllable)) \X ){1,4}
        | (?&lone) (?: (?: \.?\p{Zs} | \p{P} ) (?&lone) ){2,}    # i d i o t
        | (?&lone) (?<gap>[\p{Zs}\p{P}\p{Sm}]{1,3}) (?&lone) (?: \g<gap> (?&lone) ){2,}  # i - d - i
        | (?&letter)+ (?: (?&joint) (?&letter)+ )*               # idiot, id.iot, i**ot
        | (?=\p{So}) \X                                          # an emoji
    )""",
    regex.X,
)


def variants(row: Row, texts: Sequence[str]) -> list[Row]:
    """Return a row for each of the texts, with the context of `row`."""
    context = [cell[-_CONTEXT_KEPT:] for cell in row[1:]]
    return [(text, *context) for text in texts]


def explained(scorer: Any, rows: Sequence[Row], decision: str | None) -> pl.DataFrame:
    """Return the table that `Scorer.explain` describes."""
    if decision not in (None, *scorer.decisions):
        raise UserError(f"There is no decision {decision!r}, only {listed(scorer.decisions, 30)}.")

    async def score(rows: list[Row]) -> list[Result]:
        return scorer.table_of(rows).to_dicts()

    table = scorer.table_of(rows)
    reasons = []
    for row, result in zip(rows, table.iter_rows(named=True), strict=True):
        try:  # `score` never waits, so this needs no event loop, and works inside one
            reason(scorer, row, result, score, decision).send(None)
        except StopIteration as finished:
            reasons.append(finished.value)
    return table.hstack(pl.DataFrame(reasons, _columns(scorer)))


async def reason(
    scorer: Any,
    row: Row,
    result: Result,
    score: Callable[[list[Row]], Awaitable[list[Result]]],
    decision: str | None = None,
) -> Result:
    """Return the values that `Scorer.explain` adds to the `result` of one row.

    `score` gives the results of other rows. `decision` is as in `Scorer.explain`.
    """
    name = _flagging(scorer, result) if decision is None else decision
    if name is None:
        return dict.fromkeys(_columns(scorer))

    column = dotted(name, "probability")

    async def log_odds(texts: Sequence[str]) -> Floats:
        return logit([each[column] for each in await score(variants(row, texts))])

    passages = list(_PASSAGE.finditer(row[0]))
    kept = [passage[0] for passage in passages]
    if result["truncated"]:  # the model's tokens lie within these, and it cuts each variant too
        kept = kept[: scorer.bundle.max_length // 16 + 1]
    elif len(kept) > _PASSAGES_KEPT:
        highest = np.argsort(await log_odds(kept))[-_PASSAGES_KEPT:]
        kept = [kept[k] for k in sorted(highest)]
    enough = logit(min(scorer.thresholds[name] or 1, result[column] / 2))
    words = await _words(kept, log_odds, enough)
    spans = [
        {"start": match.start("word"), "end": match.end()}
        for passage in passages
        for match in _WORD.finditer(row[0], *passage.span())
        if match["word"].lower() in words
    ]
    return dict(zip(_columns(scorer), (", ".join(words.values()), spans, name), strict=False))


def logit(probabilities: ArrayLike) -> Floats:
    """Return finite log odds. Unlike a probability near 1, they show a fall."""
    p = np.clip(probabilities, 1e-15, 1 - 1e-15)
    return np.log(p / (1 - p))


def _columns(scorer: Any) -> dict[str, Any]:
    """Return the type of each column that explaining adds. A lone decision goes unnamed."""
    return dict([*_COLUMNS.items()][: 2 if scorer.decisions == [""] else 3])


def _flagging(scorer: Any, result: Result) -> str | None:
    """Return the decision behind a result's action, or else its first flag, or else None.

    With no threshold at all, it is the most probable decision.
    """
    probabilities = {name: result[dotted(name, "probability")] for name in scorer.decisions}
    actions = [(action["decision"], action["threshold"]) for action in scorer.action_thresholds]
    thresholds = [pair for pair in (*actions, *scorer.thresholds.items()) if pair[1] is not None]
    if not thresholds:
        return max(probabilities, key=probabilities.__getitem__)
    return next((name for name, least in thresholds if probabilities[name] >= least), None)


async def _words(
    passages: list[str], log_odds: Callable[[Sequence[str]], Awaitable[Floats]], enough: Floats
) -> dict[str, str]:
    """Return the words to name, as they are spelt, by their lower case.

    Words are removed greedily, each wherever it occurs, until the log odds are below `enough`. A
    word's score by itself counts too, since removing one of two insults shows hardly any fall. In
    the end, words that add little to the fall are dropped.
    """

    def without(words: Container[str]) -> str:
        return "".join(
            _WORD.sub(lambda match: "" if match["word"].lower() in words else match[0], passage)
            for passage in passages
        )

    spelt = {m["word"].lower(): m["word"] for passage in passages for m in _WORD.finditer(passage)}
    alone = dict(zip(spelt, await log_odds([*spelt.values()]), strict=True))
    ranked = sorted(alone, key=alone.__getitem__, reverse=True)
    chosen: list[str] = []
    for n_tried in _WORDS_TRIED[: len(ranked)]:
        tried = ranked[:n_tried]
        left = await log_odds([without([*chosen, word]) for word in tried])
        order = np.argsort(left - [_WEIGHT_ALONE * alone[word] for word in tried], stable=True)
        best, *ranked = [tried[k] for k in order]
        chosen.append(best)
        if left[order[0]] < enough:
            break
    subsets = [words for n in range(len(chosen) + 1) for words in combinations(chosen, n)]
    left = await log_odds([*map(without, subsets)])
    price = max(_LEAST_SHARE * (left[0] - left.min()), _LEAST_FALL)
    named = subsets[np.argmin(left + [price * len(words) for words in subsets])]
    return {word: spelt[word] for word in named}
