"""How often `audit` flags coin-flip raters, clears poor ones, and sees groups that are not there.

    python benchmarks/audit_verdicts.py [TRIES]

The first table adds simulated coin-flip raters to real votes, and needs the public data sets. The
other two are simulated throughout.
"""

import argparse
import logging
from dataclasses import replace

import numpy as np
import polars as pl

from marginal_abuse.audit.camps import find_camps
from marginal_abuse.audit.verdicts import judge_raters
from marginal_abuse.data import Annotations, load, subsample

REAL = {
    "POPQUORN, 3 to 5 is positive": ("popquorn", {"positive": [3, 4, 5]}),
    "POPQUORN, five grades": ("popquorn", {}),
    "MD-Agreement": ("md_agreement", {}),
    "HS-Brexit": ("hs_brexit", {}),
}
SEVERITIES = {
    "a bell curve": lambda random, n: random.normal(size=n),
    "a long tail": lambda random, n: random.exponential(size=n) - 1,
    "two clusters": lambda random, n: 2.2 * (random.random(n) < 0.2) + random.normal(-0.4, 0.6, n),
}
# Items, severity, cut-points, and the share of the impression that each half has to itself.
PANELS = {
    **{f"One view, severity has {name}": (1200, name, [0.7], 0) for name in SEVERITIES},
    "One view, 10,000 items, a long tail": (10_000, "a long tail", [0.7], 0),
    "One view, 10,000 items, two clusters": (10_000, "two clusters", [0.7], 0),
    "One view, four grades": (1200, "a bell curve", [0.2, 0.9, 1.6], 0),
    "Two views that correlate at 0.6": (1200, "a bell curve", [0.7], 0.4),
}


def build(labels, n_classes=2):
    items, raters = np.nonzero(labels >= 0)
    table = pl.DataFrame({"item": np.arange(len(labels)).astype(str)})
    names, classes = [f"{n:03}" for n in range(labels.shape[1])], [*map(str, range(n_classes))]
    votes = Annotations.build(table, names, classes, items, raters, labels[items, raters])
    return replace(votes, ordered=n_classes > 2)


def with_coins(seed, real, n_votes):
    """Three real votes on each of up to 1,500 items, and four raters who toss a coin."""
    random = np.random.default_rng([seed, 1])
    real = subsample(real, min(1, 1500 / real.n_items), 3, seed)
    labels = np.full((real.n_items, real.n_raters + 4), -1)
    labels[real.item_index, real.rater_index] = real.label_index
    for column in labels.T[-4:]:
        column[random.permutation(real.n_items)[:n_votes]] = random.integers(
            real.n_classes, size=n_votes
        )
    votes = build(labels, real.n_classes)
    flagged = judge_raters(votes, find_camps(votes))["flagged"].to_numpy()
    return {
        "Coins flagged": flagged[-4:].mean(),
        "Tries with a real rater flagged": flagged[:-4].any(),
    }


def crowd(seed, share_random):
    """260 raters with 50 votes each, who differ in strictness and noise. Some ignore the item."""
    random = np.random.default_rng(seed)
    blind = np.arange(260) < 260 * share_random
    felt = random.normal(size=(1500, 1)) * ~blind + random.normal(0, 0.5, 260)
    felt += random.normal(size=felt.shape) * np.where(blind, 1.4, random.uniform(0.7, 1.3, 260))
    votes = build(np.where(random.random(felt.shape).argsort(axis=0) < 50, felt > 0.9, -1))
    judged = judge_raters(votes, find_camps(votes))
    cleared = (judged["verdict"] == "consistent").to_numpy()
    return {
        "Honest raters cleared": cleared[~blind].mean(),
        "Cleared raters who ignore the item": blind[cleared].mean(),
        "Tries with an honest rater flagged": judged["flagged"].to_numpy()[~blind].any(),
    }


def panel(seed, n_items, severity, cuts, own):
    """Six raters who see every item, and differ widely in strictness and noise."""
    random = np.random.default_rng(seed)
    shared, *views = (SEVERITIES[severity](random, n_items) for _ in range(3))
    felt = np.sqrt(1 - own) * shared[:, None] + np.sqrt(own) * np.repeat(views, 3, axis=0).T
    felt += random.logistic(size=felt.shape) * random.uniform(0.2, 0.4, 6)
    votes = build(np.searchsorted(cuts, felt + random.normal(0, 0.6, 6)), len(cuts) + 1)
    return {"Groups reported": find_camps(votes).any()}


def print_table(title, measure, cases, n_tries):
    for number, (name, settings) in enumerate(cases.items()):
        means = pl.DataFrame([measure(seed, *settings) for seed in range(n_tries)]).mean()
        if number == 0:
            print(f"\n| {title} | {' | '.join(means.columns)} |")
            print("| --- " * (1 + means.width) + "|")
        print(f"| {name} | " + " | ".join(f"{share:.1%}" for share in means.row(0)) + " |")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("n_tries", nargs="?", type=int, default=20, help="Tries of each crowd.")
    n_tries = parser.parse_args().n_tries
    coins = {name: (load(path, **fields), 1100) for name, (path, fields) in REAL.items()}
    print_table("Real votes", with_coins, coins, n_tries)
    crowds = {f"{share:.0%}": (share,) for share in (0, 0.1, 0.3)}
    print_table("Raters who ignore the item", crowd, crowds, n_tries)
    print_table("Six raters", panel, PANELS, 5 * n_tries)
