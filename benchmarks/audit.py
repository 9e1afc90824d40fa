"""How often `audit`'s verdicts on raters are right.

verdicts
    First, four simulated raters who toss a coin, with up to 1,100 votes each, join three real votes
    on each of up to 1,500 items of a public set. Then come simulated crowds of 260 raters with 50
    votes each, of whom some ignore the item. Last come panels of six simulated raters who differ in
    strictness and noise, and share one view or have two. A panel gets five times as many tries.

strictness
    Simulated raters grade on a scale of five, with equal cut-points. They differ in their noise,
    and in how severe their items are. In each crowd one rater is strict, one is lenient and one
    votes without regard to the item. Its twin is the same crowd without those three faults. Where
    most items have the lowest grade, noise can only raise a grade, so a noisy rater's true shift is
    above 0.
"""

import logging
from dataclasses import replace

import numpy as np
import polars as pl

from benchmarks.harness import command_line, print_shares
from marginal_abuse.audit.camps import find_camps
from marginal_abuse.audit.raters import rater_table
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
EVEN, SKEWED = [-1.5, -0.5, 0.5, 1.5], [0.8, 1.4, 2.0, 2.6]
# Items, raters, votes an item, cut-points, and the planted raters' shift in steps between cuts.
GRADERS = {
    "10 raters, a whole grade off": (600, 10, 4, EVEN, 1.0),
    "10 raters, half a grade off": (600, 10, 4, EVEN, 0.5),
    "10 raters, a whole grade off, mostly the lowest grade": (600, 10, 4, SKEWED, 1.0),
    "5 raters in pairs, a whole grade off": (600, 5, 2, EVEN, 1.0),
    "100 raters with 30 votes each, a whole grade off": (750, 100, 4, EVEN, 1.0),
}


def from_matrix(labels, n_classes=2):
    """Return the votes of an array [items, raters], in which -1 is no vote."""
    items, raters = np.nonzero(labels >= 0)
    table = pl.DataFrame({"item": np.arange(len(labels)).astype(str)})
    names, classes = [f"{n:03}" for n in range(labels.shape[1])], [*map(str, range(n_classes))]
    votes = Annotations.build(table, names, classes, items, raters, labels[items, raters])
    return replace(votes, ordered=n_classes > 2)


def with_coins(seed, real):
    """Three real votes on each of up to 1,500 items, and four raters who toss a coin."""
    random = np.random.default_rng([seed, 1])
    real = subsample(real, min(1, 1500 / real.n_items), 3, seed)
    labels = np.full((real.n_items, real.n_raters + 4), -1)
    labels[real.item_index, real.rater_index] = real.label_index
    for column in labels.T[-4:]:
        tosses = random.integers(real.n_classes, size=1100)
        column[random.permutation(real.n_items)[: len(tosses)]] = tosses
    votes = from_matrix(labels, real.n_classes)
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
    votes = from_matrix(np.where(random.random(felt.shape).argsort(axis=0) < 50, felt > 0.9, -1))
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
    votes = from_matrix(np.searchsorted(cuts, felt + random.normal(0, 0.6, 6)), len(cuts) + 1)
    return {"Groups reported": find_camps(votes).any()}


def judged_graders(seed, n_items, n_raters, size, cuts, shift):
    """Return the table of raters. 0, 1 and 2 are the planted ones, unless the shift is 0."""
    random = np.random.default_rng(seed)
    severity = random.normal(0, 1.2, n_items)
    # Raters get unequal work: some see far more severe items than others do.
    taste = severity[:, None] * random.normal(0, 0.4, n_raters)
    raters = (taste + random.gumbel(size=taste.shape)).argsort()[:, -size:].ravel()
    items = np.arange(n_items).repeat(size)
    level = np.zeros(n_raters)
    level[:2] = np.array([1, -1]) * shift * (cuts[1] - cuts[0])
    noise = random.normal(size=len(items)) * random.uniform(0.4, 0.8, n_raters)[raters]
    labels = np.searchsorted(cuts, severity[items] + level[raters] + noise)
    if shift:
        labels = np.where(raters == 2, random.permutation(labels), labels)
    table = pl.DataFrame({"item": np.arange(n_items).astype(str)})
    names = [f"{rater:03}" for rater in range(n_raters)]
    votes = Annotations.build(table, names, "abcde", items, raters, labels)
    votes = replace(votes, ordered=True)
    named = pl.col("verdict").is_in(["strict", "lenient"])
    return rater_table(votes, find_camps(votes)).with_columns(named=named)


def graders(seed, *settings):
    planted, twin = judged_graders(seed, *settings), judged_graders(seed, *settings[:-1], 0)
    return {
        "Strict found": planted["verdict"][0] == "strict",
        "Lenient found": planted["verdict"][1] == "lenient",
        "Spammer flagged": planted["flagged"][2],
        "Strict or lenient rater flagged": planted["flagged"][:2].mean(),
        "Ordinary rater named": planted["named"][3:].mean(),
        "Twin crowd with anyone named or flagged": (twin["named"] | twin["flagged"]).any(),
        "Interval holds 0 in twin crowds": (twin["shift_low"] * twin["shift_high"] <= 0).mean(),
        "Groups reported": planted["group"].count() > 0,
    }


def verdicts(tries: int = 20):
    """How often coin-flip raters are flagged, poor ones cleared, and groups seen wrongly."""
    logging.disable(logging.WARNING)
    real = {name: [load(path, **fields)] for name, (path, fields) in REAL.items()}
    print_shares("Real votes", with_coins, real, tries)
    crowds = {f"{share:.0%}": [share] for share in (0, 0.1, 0.3)}
    print_shares("Raters who ignore the item", crowd, crowds, tries)
    print_shares("Six raters", panel, PANELS, 5 * tries)


def strictness(tries: int = 40):
    """How often strict and lenient raters are found on a scale, and how often wrongly."""
    print_shares("Crowd", graders, GRADERS, tries)


EXPERIMENTS = [verdicts, strictness]

if __name__ == "__main__":
    command_line(*EXPERIMENTS)
