"""How far `budget` can be trusted. Prints the checks in docs/labelling.md.

python -m benchmarks.budget doubling    # forecasts from a part of public data, against the rest
python -m benchmarks.budget coverage    # intervals on simulated data
"""

import argparse
import time

import numpy as np
import polars as pl
from scipy.special import expit

from marginal_abuse.data import Annotations, Questions, Source, load_questions
from marginal_abuse.data.splits import split_units
from marginal_abuse.encoding import SMALL_ENCODER
from marginal_abuse.labelling.curves import (
    Judge,
    Learner,
    Plan,
    Prices,
    Tradeoffs,
    doubling,
    interval,
    plans_for,
)
from marginal_abuse.labelling.head import frozen_features

DRAWS = 5
# The shift of the logits, and the number of items in a group.
CASES = {"plain": (-1, 1), "few positives": (-4.5, 1), "groups": (-1, 5)}


def check_doubling(options):
    """`budget` sees 40% of the items with two votes each. The whole set then doubles either."""
    for name in ("md_agreement", "convabuse", "hs_brexit", "popquorn"):
        labels = load_questions(name)
        features = frozen_features(labels, SMALL_ENCODER)[0]
        units, counts = split_units(labels.items, Source()), labels.first.votes_per_item()
        two, four = (Plan(limit, counts, Prices()) for limit in (2, 4))

        seen = np.random.default_rng(0).permutation(labels.n_items) < 0.4 * labels.n_items
        part, own = labels.select_items(seen), np.unique(units[seen], return_inverse=True)[1]
        bought = two.bought(part, 0)
        learner = Learner(bought, features[seen], Judge(part, own, 0), DRAWS)
        ways = doubling(learner.curves(plans_for(bought, Prices())), 0).ways

        learner = Learner(labels, features, Judge(labels, units, 0), DRAWS)
        half = labels.n_items // 2  # of which a model trains on four fifths
        now = learner.point(two, half).pr_auc
        for way, plan, size in (("items", two, 2 * half), ("votes", four, half)):
            if way == "items" or four.votes_per_item > 3.9:
                forecast = shown(ways[way].gain, ways[way].low, ways[way].high)
                measured = shown(**vars(interval(learner.point(plan, size).pr_auc - now)))
                print(f"{name}, twice the {way}: forecast {forecast}, measured {measured}")


def shown(value, low, high):
    return f"{value:+.3f} ({low:+.3f} to {high:+.3f})"


def simulated(seed, shift, group, n_items=500):
    """Two votes an item, which miss a tenth of the positives. A group's items share their class."""
    rng, units = np.random.default_rng(seed), np.arange(n_items) // group
    features = rng.normal(size=(n_items, 20)) + 2 * rng.normal(size=(n_items, 20))[units]
    truth = rng.random(n_items)[units] < expit(1.3 * features[:, 0] + shift)
    rows, raters = np.divmod(np.arange(2 * n_items), 2)
    votes = truth[rows] ^ (rng.random(len(rows)) < np.where(truth[rows], 0.1, truth.mean() / 10))
    items = pl.DataFrame({"item": map(str, range(n_items))})
    labels = Questions.of(Annotations.build(items, "ab", "01", rows, raters, votes))
    return labels, features.astype(np.float32), Judge(labels, units, seed)


def check_coverage(options):
    """The truth is the mean over the data sets."""
    for name, case in CASES.items():
        found = [Tradeoffs(*simulated(s, *case), Prices(), DRAWS) for s in range(options.sets)]
        for part in ("training", "testing"):
            gains = pl.DataFrame([getattr(each, part).plans[1].gain for each in found])
            truth = gains["value"].mean()
            held = ((gains["low"] <= truth) & (truth <= gains["high"])).sum()
            decisions = [getattr(each, part).decision for each in found]
            tally = {decision: decisions.count(decision) for decision in sorted(set(decisions))}
            print(
                f"{name}, {part}: {truth:+.3f} held by {held} of {len(found)}; {tally}", flush=True
            )


def main():
    checks = {"doubling": check_doubling, "coverage": check_coverage}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--sets", type=int, default=20, help="Simulated data sets of each kind.")
    options = parser.parse_args()
    checks[options.check](options)
    print(f"{time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    main()
