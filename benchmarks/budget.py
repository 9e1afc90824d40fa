"""How far `budget` can be trusted.

doubling
    `budget` sees 40% of a public set's items, with two votes each, and forecasts the gain in PR AUC
    from twice the items and from twice the votes. The whole set then measures both gains: from half
    of the items to all, and from two votes to four where the items have that many.

coverage
    Simulated sets have 500 items with two votes each: plain, with few positives, or in groups of
    five. `budget` compares two plans on each, for training and for testing. The true difference is
    taken to be the mean over the sets, and each 95% interval either holds it or not.
"""

from collections import Counter

import numpy as np
import polars as pl
from scipy.special import expit

from benchmarks.harness import command_line, print_table
from marginal_abuse.data import Annotations, Questions, Source, load_questions
from marginal_abuse.data.splits import split_units
from marginal_abuse.encoding import SMALL_ENCODER
from marginal_abuse.labelling import curves
from marginal_abuse.labelling.curves import Judge, Learner, Plan, Prices, Tradeoffs
from marginal_abuse.labelling.head import frozen_features

DRAWS = 5
# The shift of the logits, and the number of items in a group.
CASES = {"plain": (-1, 1), "few positives": (-4.5, 1), "groups": (-1, 5)}


def doubled(name):
    """Yield a row for each thing that the set can double: the gain, forecast and measured."""
    labels = load_questions(name)
    features = frozen_features(labels, SMALL_ENCODER)[0]
    units, counts = split_units(labels.items, Source()), labels.first.votes_per_item()
    two, four = (Plan(limit, counts, Prices()) for limit in (2, 4))

    seen = np.random.default_rng(0).permutation(labels.n_items) < 0.4 * labels.n_items
    part, own = labels.select_items(seen), np.unique(units[seen], return_inverse=True)[1]
    bought = two.bought(part, 0)
    learner = Learner(bought, features[seen], Judge(part, own, 0), DRAWS)
    ways = curves.doubling(learner.curves(curves.plans_for(bought, Prices())), 0).ways

    learner = Learner(labels, features, Judge(labels, units, 0), DRAWS)
    half = labels.n_items // 2  # of which a model trains on four fifths
    now = learner.point(two, half).pr_auc
    for way, plan, size in (("items", two, 2 * half), ("votes", four, half)):
        if way == "items" or four.votes_per_item > 3.9:
            forecast = shown(ways[way].gain, ways[way].low, ways[way].high)
            measured = shown(**vars(curves.interval(learner.point(plan, size).pr_auc - now)))
            yield {"Set": name, "Twice the": way, "Forecast": forecast, "Measured": measured}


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


def covered(name, n_sets):
    """Yield a row for training and one for testing: how many intervals held, and the answers."""
    results = [Tradeoffs(*simulated(s, *CASES[name]), Prices(), DRAWS) for s in range(n_sets)]
    for purpose in ("training", "testing"):
        answers = [getattr(result, purpose) for result in results]
        gains = pl.DataFrame([answer.plans[1].gain for answer in answers])
        truth = gains["value"].mean()
        held = ((gains["low"] <= truth) & (truth <= gains["high"])).sum()
        tally = Counter(answer.decision for answer in answers)
        yield {
            "Sets": name,
            "For": purpose,
            "Mean difference": truth,
            "Intervals that hold it": f"{held} of {n_sets}",
            "Answers": ", ".join(f"{n} {decision}" for decision, n in tally.most_common()),
        }


def doubling(sets: tuple[str, ...] = ("md_agreement", "convabuse", "hs_brexit", "popquorn")):
    """Forecasts from a part of each public set, against what the whole set measures."""
    print_table(row for name in sets for row in doubled(name))


def coverage(tries: int = 20):
    """How often the intervals hold, on so many simulated sets of each kind."""
    print_table(row for name in CASES for row in covered(name, tries))


EXPERIMENTS = [doubling, coverage]

if __name__ == "__main__":
    command_line(*EXPERIMENTS)
