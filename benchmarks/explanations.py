"""How much a flag rests on the words that `Scorer.explain` names, and what explaining costs.

It takes test texts that the model flags. From each it removes the named words, and then as many
random words, and scores the whole text again. A named word that occurs twice counts as two, and a
random word is whatever lies between spaces. The long text is a flagged one after 20,000 characters
of unflagged ones. Times are CPU time on one thread.
"""

import re
import time
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import command_line, print_table, restart_on_one_thread
from marginal_abuse.data import load_questions
from marginal_abuse.serving import Scorer
from marginal_abuse.tasks import dotted

LONG = 20_000  # characters, about the most that the server takes by default


def without(text, spans):
    """Return a text less these spans, each with the space before it."""
    for start, end in sorted(spans, reverse=True):
        text = text[:start].removesuffix(" ") + text[end:]
    return text


def random_spans(text, n_words, random):
    words = [word.span() for word in re.finditer(r"\S+", text)]
    return [words[k] for k in random.permutation(len(words))[:n_words]]


def explanations(model: Path, data: str, texts: int = 200, draws: int = 5):
    """How far a flag's probability falls without the named words, and without random ones.

    Args:
        model: The folder that `build`, `export` or `fit` wrote.
        data: A data set. One with no test split is taken whole.
        texts: The most flagged texts to explain. They are sought among five times as many.
        draws: Draws of random words for each text.
    """
    restart_on_one_thread()
    scorer = Scorer.load(model)

    def timed(method, items):
        """Return what a method of the scorer gives for the items, and its milliseconds a text."""
        began = time.process_time()
        table = method(items["text"], items if scorer.context else None)
        return table, 1000 * (time.process_time() - began) / len(items)

    items = load_questions(data, context=scorer.context).items
    if "split" in items and (items["split"] == "test").any():
        items = items.filter(split="test")
    items = items.with_columns(pl.col("text").fill_null(""))
    items = items.sample(min(len(items), 5 * texts), shuffle=True, seed=0)
    table, _ = timed(scorer.table, items)
    flags = table.select(pl.any_horizontal(pl.col("^.*flagged$")).fill_null(False)).to_series()
    if not flags.any():
        raise SystemExit("The model flags none of the test texts.")
    flagged = items.filter(flags).head(texts)
    explained, explaining = timed(scorer.explain, flagged)
    rows = explained.to_dicts()
    decisions = [row.get("reason_decision", "") for row in rows]

    def judged(spans):
        """Return the texts' mean probability and share of flags, once each has lost its spans."""
        shorter = pl.Series([*map(without, flagged["text"], spans)])
        table, _ = timed(scorer.table, flagged.with_columns(text=shorter))
        return [
            np.mean([table[dotted(name, column)][k] for k, name in enumerate(decisions)])
            for column in ("probability", "flagged")
        ]

    random = np.random.default_rng(0)
    named = [[(span["start"], span["end"]) for span in row["reason_spans"]] for row in rows]
    pairs = [*zip(flagged["text"], named, strict=True)]
    drawn = [[random_spans(t, len(s), random) for t, s in pairs] for _ in range(draws)]
    before = np.array(judged([[]] * len(rows)))
    falls = {"Named": before - judged(named), "Random": before - np.mean([*map(judged, drawn)], 0)}
    n_words = np.median([len(text.split()) for text in flagged["text"]])
    print(f"{len(rows)} flagged texts, with a median of {n_words:g} words.")
    print_table(
        {"Words removed": name, "Fall in probability": fall, "Flags that go": f"{lifted:.0%}"}
        for name, (fall, lifted) in falls.items()
    )

    filler = " ".join(items.filter(~flags)["text"])[:LONG]
    long = flagged.head(1).with_columns(text=pl.lit(filler + " ") + pl.col("text"))
    _, explaining_long = timed(partial(scorer.explain, decision=decisions[0]), long)
    costs = [
        {
            "Text": name,
            "ms to explain": ms,
            "Times as long as scoring": ms / timed(scorer.table, some)[1],
        }
        for name, some, ms in (("Flagged", flagged, explaining), ("Long", long, explaining_long))
    ]
    print_table(costs, ".1f")


EXPERIMENTS = [explanations]

if __name__ == "__main__":
    command_line(*EXPERIMENTS)
