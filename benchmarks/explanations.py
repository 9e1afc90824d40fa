"""How much a flag rests on the words that `Scorer.explain` names, and what explaining costs.

    python -m benchmarks.explanations MODEL md_agreement --texts 200

It takes test texts that the model flags. From each it removes the named words, and then as many
random words, and scores the whole text again. A named word that occurs twice counts as two, and a
random word is whatever lies between spaces. Times are CPU time on one thread.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", RAYON_NUM_THREADS="1", POLARS_MAX_THREADS="1")

import argparse
import re
import time

import numpy as np
import polars as pl

from marginal_abuse.data import load_questions
from marginal_abuse.serving import Scorer
from marginal_abuse.tasks import dotted

SHORT = 6  # in a text of fewer words, a random one is often the insult
LONG = 20_000  # characters, about the most that the server takes by default


def without(text, spans):
    """Return a text less these spans, each with the space before it."""
    for start, end in sorted(spans, reverse=True):
        text = text[:start].removesuffix(" ") + text[end:]
    return text


def random_spans(text, n_words, random):
    words = [word.span() for word in re.finditer(r"\S+", text)]
    return [words[k] for k in random.permutation(len(words))[:n_words]]


def ratio(ours, theirs, random):
    """Return the ratio of two mean falls in words, with a bootstrap interval of its inverse."""
    samples = random.integers(len(ours), size=(2000, len(ours)))
    low, high = np.quantile(theirs[samples].mean(1) / ours[samples].mean(1), [0.025, 0.975])
    share = f"random words give {low:.0%} to {high:.0%} of the fall"  # their fall may be 0 or less
    return f"{ours.mean() / theirs.mean():.1f} (at 95% confidence, {share})"


def timed(method, items, scorer):
    """Return what a method of the scorer gives for the items, and its seconds."""
    began = time.process_time()
    table = method(items["text"], items if scorer.context else None)
    return table, time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="The folder that `build`, `export` or `fit` wrote.")
    parser.add_argument("data", help="A data set. One with no test split is taken whole.")
    parser.add_argument("--texts", type=int, default=200, help="The most flagged texts to explain.")
    parser.add_argument("--draws", type=int, default=5, help="Draws of random words for each text.")
    parser.add_argument("--backend", default="auto")
    options = parser.parse_args()
    scorer = Scorer.load(options.model, backend=options.backend)
    items = load_questions(options.data, context=scorer.context).items
    if "split" in items and (items["split"] == "test").any():
        items = items.filter(split="test")
    items = items.with_columns(pl.col("text").fill_null(""))
    items = items.sample(min(len(items), 5 * options.texts), shuffle=True, seed=0)
    table, _ = timed(scorer.table, items, scorer)
    flags = table.select(pl.any_horizontal(pl.col("^.*flagged$")).fill_null(False)).to_series()
    if not flags.any():
        raise SystemExit("The model flags none of the test texts.")
    flagged = items.filter(flags).head(options.texts)
    _, scoring = timed(scorer.table, flagged, scorer)
    explained, explaining = timed(scorer.explain, flagged, scorer)
    rows = explained.to_dicts()
    decisions = [row.get("reason_decision", "") for row in rows]

    def judged(spans):
        """Return the texts' [probabilities, flags], once each has lost its list of spans."""
        texts = pl.Series([*map(without, flagged["text"], spans)])
        table, _ = timed(scorer.table, flagged.with_columns(text=texts), scorer)
        return [
            [table[dotted(name, column)][k] for k, name in enumerate(decisions)]
            for column in ("probability", "flagged")
        ]

    random = np.random.default_rng(0)
    named = [[(span["start"], span["end"]) for span in row["reason_spans"]] for row in rows]
    pairs = [*zip(flagged["text"], named, strict=True)]
    drawn = [[random_spans(t, len(s), random) for t, s in pairs] for _ in range(options.draws)]
    before = np.array(judged([[]] * len(rows)))
    falls = before - judged(named), before - np.mean([*map(judged, drawn)], axis=0)
    print(f"{len(rows)} flagged texts, {scorer.backend} backend, {flags.mean():.0%} flagged.")
    n_words = np.array([len(text.split()) for text in flagged["text"]])
    n_named = np.mean([*map(len, named)])
    print(f"The median text has {np.median(n_words):g} words. On average, {n_named:.1f} are named.")
    for title, (fall, lifted) in zip(("Named", "Random"), falls, strict=True):
        print(f"{title} words: a fall of {fall.mean():.3f}, and {lifted.mean():.0%} of flags go.")
    ours, theirs = falls[0][0], falls[1][0]
    print(f"Ratio of the falls: {ratio(ours, theirs, random)}.")
    if (longer := n_words >= SHORT).any():
        own = ratio(ours[longer], theirs[longer], random)
        print(f"In the {longer.sum()} texts of {SHORT} words or more: {own}.")
    best = before[0].mean() / theirs.mean()
    print(f"If the named words took every probability to 0, it would be {best:.1f}.")
    each = 1000 * explaining / len(rows)
    print(f"Explaining a flagged text: {each:.0f} ms, {explaining / scoring:.0f} times scoring it.")

    filler = " ".join(items.filter(~flags)["text"])[:LONG]
    long = flagged.head(1).with_columns(text=pl.lit(filler + " ") + pl.col("text"))
    _, scoring = timed(scorer.table, long, scorer)
    _, explaining = timed(lambda *given: scorer.explain(*given, decisions[0]), long, scorer)
    print(
        f"Explaining {len(long['text'][0]):,} characters: {1000 * explaining:.0f} ms, "
        f"{explaining / scoring:.1f} times scoring them."
    )


if __name__ == "__main__":
    main()
