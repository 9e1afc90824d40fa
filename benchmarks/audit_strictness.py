"""How often `audit` finds strict and lenient raters on a scale, and how often it is wrong.

    python benchmarks/audit_strictness.py [CROWDS]

Each simulated crowd has ordinary raters with equal cut-points and unequal noise. In a planted
crowd, one more rater is strict, one is lenient and one votes without regard to the item.
"""

import argparse
from dataclasses import replace

import numpy as np
import polars as pl

from marginal_abuse.audit.camps import find_camps
from marginal_abuse.audit.raters import rater_table
from marginal_abuse.data import Annotations

EVEN, SKEWED = [-1.5, -0.5, 0.5, 1.5], [0.8, 1.4, 2.0, 2.6]
# Items, raters, votes an item, cut-points, and the planted raters' shift in steps between cuts.
CROWDS = {
    "10 raters, a whole grade off": (600, 10, 4, EVEN, 1.0),
    "10 raters, half a grade off": (600, 10, 4, EVEN, 0.5),
    "10 raters, a whole grade off, mostly the lowest grade": (600, 10, 4, SKEWED, 1.0),
    "5 raters in pairs, a whole grade off": (600, 5, 2, EVEN, 1.0),
    "100 raters with 30 votes each, a whole grade off": (750, 100, 4, EVEN, 1.0),
}


def crowd(seed, n_items, n_raters, size, cuts, shift):
    """Raters 0, 1 and 2 are the planted ones, unless the shift is 0."""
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
    return replace(votes, ordered=True)


def verdicts(*settings):
    votes = crowd(*settings)
    table = rater_table(votes, find_camps(votes))
    return table.with_columns(named=pl.col("verdict").is_in(["strict", "lenient"]))


def measure(seed, *settings):
    planted, equal = verdicts(seed, *settings), verdicts(seed, *settings[:-1], 0)
    return {
        "Strict found": planted["verdict"][0] == "strict",
        "Lenient found": planted["verdict"][1] == "lenient",
        "Spammer flagged": planted["flagged"][2],
        "Strict or lenient rater flagged": planted["flagged"][:2].mean(),
        "Ordinary rater named": planted["named"][3:].mean(),
        "Equal crowd with anyone named or flagged": (equal["named"] | equal["flagged"]).any(),
        "Interval holds 0 in equal crowds": (equal["shift_low"] * equal["shift_high"] <= 0).mean(),
        "Groups reported": planted["group"].count() > 0,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "n_crowds", nargs="?", type=int, default=50, help="Simulated crowds of each kind."
    )
    n_crowds = parser.parse_args().n_crowds
    for number, (name, settings) in enumerate(CROWDS.items()):
        means = pl.DataFrame([measure(seed, *settings) for seed in range(n_crowds)]).mean()
        if number == 0:
            print("| Crowd | " + " | ".join(means.columns) + " |\n" + "| --- " * 9 + "|")
        print(f"| {name} | " + " | ".join(f"{share:.1%}" for share in means.row(0)) + " |")
