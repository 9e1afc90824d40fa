"""Accuracy of each aggregator against known truth.

    python benchmarks/aggregate_accuracy.py $MARGINAL_ABUSE_DATA/gold   # public sets, expert truth
    python benchmarks/aggregate_accuracy.py                             # simulated crowds

A gold folder holds one folder a set, with label.csv (item, worker, label) and truth.csv (item,
truth). A tie among k classes earns 1/k.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl

from marginal_abuse.aggregation import get_aggregator
from marginal_abuse.data.annotations import Annotations

METHODS = ["majority", "dawid_skene", "snorkel", "flyingsquid", "bayesian"]
# kind, classes, items, raters, votes an item, the rate of each class over that of the one before
CROWDS = {
    "10 classes, spammers": ("spammers", 10, 700, 44, 4, 1.0),
    "20 classes, 3 votes": ("spammers", 20, 2000, 60, 3, 0.9),
    "5 ordinal grades": ("ordinal", 5, 2500, 170, 6, 1.0),
    "4 ordinal grades, skewed": ("ordinal", 4, 3000, 300, 5, 0.4),
    "4 classes, confused pairs": ("pairs", 4, 600, 27, 9, 1.0),
    "6 classes, own habits": ("habits", 6, 3000, 30, 4, 0.8),
    "5 classes, misleading items": ("misleading", 5, 2000, 100, 5, 0.6),
    "3 classes, skewed, 3 votes": ("habits", 3, 3000, 400, 3, 0.25),
    '3 classes, one is "unsure"': ("unsure", 3, 3000, 50, 5, 0.3),
    "4 classes, hard items look alike": ("hard", 4, 3000, 200, 5, 0.4),
    "4 classes, busy raters with one answer": ("busy", 4, 3000, 300, 5, 0.7),
    "3 classes, a bias that all share": ("shared", 3, 2000, 60, 7, 1.0),
    "4 classes, raters in two camps": ("camps", 4, 3000, 60, 5, 0.5),
    "3 classes, 200 items, 3 votes": ("spammers", 3, 200, 60, 3, 0.5),
    "2 classes, 5% positive": ("habits", 2, 5000, 100, 5, 0.05),
    "2 classes, misleading items": ("misleading", 2, 3000, 100, 5, 0.3),
}


def read_gold(folder):
    """A set's votes, and each item's true class, or -1 where that is unknown."""
    votes = pl.read_csv(folder / "label.csv").unique(["item", "worker"], keep="first")
    annotations = to_annotations(*votes.to_numpy().T, votes["label"].max() + 1)
    truth = dict(pl.read_csv(folder / "truth.csv").iter_rows())
    return annotations, np.array([truth.get(int(item), -1) for item in annotations.items["item"]])


def simulate_crowd(kind, n_classes, n_items, n_raters, n_votes, decay, seed):
    """Votes from raters of very unequal volume who err as `kind` says, and the truth."""
    rng = np.random.default_rng(seed)
    rates = decay ** np.arange(n_classes)
    rates[-1] *= kind != "unsure"
    truth = rng.choice(n_classes, n_items, p=rates / rates.sum())
    volume = rng.normal(0, 1.3, n_raters)
    raters = np.argsort(-volume - rng.gumbel(size=(n_items, n_raters)))[:, :n_votes].ravel()
    items = np.repeat(np.arange(n_items), n_votes)
    right = np.eye(n_classes)[truth[items]]
    guess = rng.dirichlet(np.ones(n_classes), n_raters)[raters]
    skill = rng.beta(4, 2, n_raters)[raters, None]
    if kind == "ordinal":  # an item lies between grades; a rater has an offset and a spread
        seen = (truth + rng.normal(0, 0.25, n_items))[items] + rng.normal(0, 0.5, n_raters)[raters]
        spread = rng.lognormal(-0.2, 0.7, n_raters)[raters, None]
        logits = -(((np.arange(n_classes) - seen[:, None]) / spread) ** 2) / 2
    else:
        if kind == "spammers":
            skill = skill * (rng.random(n_raters) > 0.25)[raters, None]
        elif kind == "pairs":  # the whole crowd takes some odd classes for the one before
            slip = (rng.beta(2, 3, n_items) * (truth % 2))[items, None]
            right = (1 - slip) * right + slip * np.roll(right, -1, axis=1)
        elif kind == "habits":  # each rater has a confusion matrix of their own
            alpha = 1.5 / (n_classes - 1) + 4 * np.eye(n_classes)
            own = np.stack([rng.dirichlet(row, n_raters) for row in alpha], axis=1)
            right, skill = own[raters, truth[items]], 1.0
        elif kind == "misleading":  # a hard item draws its raters to one wrong class
            lure = np.eye(n_classes)[(truth + rng.integers(1, n_classes, n_items)) % n_classes]
            slip = rng.beta(0.6, 2.5, n_items)[items, None]
            right = (1 - slip) * right + slip * lure[items]
        elif kind in ("unsure", "hard"):  # on a hard item, raters guess or pick the last class
            slip = rng.beta(0.5, 1.5, n_items)[items, None]
            right = (1 - slip) * right + slip * (np.eye(n_classes)[-1] + 2 / n_classes) / 3
            skill = np.sqrt(skill)
        elif kind == "busy":  # half of the busiest raters give nearly every item the same class
            lazy = ((volume > 1.5) & (rng.random(n_raters) < 0.5))[raters, None]
            habit = np.eye(n_classes)[rng.integers(0, 2, n_raters)][raters]
            guess, skill = np.where(lazy, habit, guess), np.where(lazy, 0.1, skill)
        elif kind == "shared":  # everyone takes the second class for the first half of the time
            right[truth[items] == 1, :2], skill = 0.5, np.sqrt(skill)
        elif kind == "camps":  # a third of the raters read some of the first class as the second
            moved = (rng.random(n_raters) < 1 / 3)[raters] & (rng.random(n_items) < 0.4)[items]
            right[moved & (truth[items] == 0)], skill = np.eye(n_classes)[1], np.sqrt(skill)
        logits = np.log(skill * right + (1 - skill) * guess + 1e-12)
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return to_annotations(items, raters, labels, n_classes), truth


def to_annotations(items, raters, labels, n_classes):
    ids, items = np.unique(items, return_inverse=True)
    names, classes = ([str(n) for n in range(size)] for size in (raters.max() + 1, n_classes))
    table = pl.DataFrame({"item": ids.astype(str)})
    return Annotations.build(table, names, classes, items, raters, labels)


def accuracy(aggregator, annotations, truth):
    probabilities = aggregator.fit(annotations).predict_proba(annotations)[truth >= 0]
    leads = probabilities >= probabilities.max(axis=1, keepdims=True) - 1e-12
    return (leads[np.arange(len(leads)), truth[truth >= 0]] / leads.sum(axis=1)).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("gold", nargs="?", type=Path, help="without it, crowds are simulated")
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12])
    options = parser.parse_args()
    if options.gold:
        folders = sorted(path.parent for path in options.gold.glob("*/truth.csv"))
        sets = {folder.name: [read_gold(folder)] for folder in folders}
    else:
        sets = {
            name: [simulate_crowd(*shape, seed) for seed in options.seeds]
            for name, shape in CROWDS.items()
        }

    def show(name, scores):
        print(f"| {name} |", " | ".join(f"{score:.4f}" for score in scores), "|", flush=True)

    print("| Set |", " | ".join(options.methods), "|\n|" + " --- |" * (len(options.methods) + 1))
    rows = {}
    for name, draws in sets.items():
        aggregators = map(get_aggregator, options.methods)
        rows[name] = [np.mean([accuracy(one, *draw) for draw in draws]) for one in aggregators]
        show(name, rows[name])
    binary = [row for name, row in rows.items() if sets[name][0][0].is_binary]
    show(f"Mean of the {len(binary)} binary sets", np.mean(binary, axis=0))
    show(f"Mean of all {len(rows)}", np.mean(list(rows.values()), axis=0))


if __name__ == "__main__":
    main()
