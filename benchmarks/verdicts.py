"""How often `compare` confirms a gain that is not there, finds one that is, and picks well.

Heads are really trained, on frozen MiniLM features of MD-Agreement, and judged by the code that
`compare` uses.

alarms
    The heads are logistic regressions on the features' principal components. First, three equal
    methods each learn from one random vote an item, so any `switch` is a false alarm. Then one is
    replaced by a better method, which has all five votes and twice the features. Each study is
    judged on one split with three seeds, and on three folds. Groups are simulated, as near copies
    of a text. With "fixed votes", a method gets the same votes under every seed, and a group shares
    one vote. In 200 studies, a true 5% would show as 2% to 8%.

regret
    The default study's six methods are trained, frozen, on random samples of 1,500 items, and
    `compare` recommends one by three folds. All are then scored on the other 9,253 items. A
    choice's regret is the PR AUC that it loses there against the best of the six.
"""

import logging

import numpy as np
import polars as pl
import torch
from scipy import special, stats
from sklearn.decomposition import PCA
from sklearn.preprocessing import scale

from benchmarks.harness import command_line, print_table
from marginal_abuse import aggregation, models
from marginal_abuse.data import Source, assign_splits, load
from marginal_abuse.data.splits import split_units
from marginal_abuse.encoding.features import TextFeatures
from marginal_abuse.encoding.tokenizer import Tokens, Window
from marginal_abuse.models.checkpoint import Crowd, TrainingSpec
from marginal_abuse.stats.bootstrap import Resampler
from marginal_abuse.stats.metrics import aucs, cross_entropy
from marginal_abuse.study.statistics import GainEstimator, best_of, decide
from marginal_abuse.tasks.windows import WHOLE
from marginal_abuse.training.batches import Batches, Split
from marginal_abuse.training.frozen import solve

RESAMPLES = 200
METHODS = {
    "majority": (models.Baseline, None),
    "majority_soft": (models.Baseline, aggregation.MajorityVote),
    "dawid_skene": (models.Baseline, aggregation.DawidSkene),
    "bayesian": (models.Baseline, aggregation.Bayesian),
    "multi_label": (models.MultiLabel, None),
    "shared_rater": (models.SharedRater, None),
}
# Items, their positives (None for the data's own rate), the size of a group, and `fixed`.
CASES = {
    "1,000 items": (1000, None, 1),
    "60 groups of 20": (1200, None, 20),
    "67 positives, 10 on one split": (600, 67, 1),
    "20 positives, 3 on one split": (400, 20, 1),
    "1,000 items, fixed votes": (1000, None, 1, True),
    "60 groups of 20, fixed votes": (1200, None, 20, True),
}


def md_agreement():
    """Return the votes with no splits, each item's features, and their encoder."""
    logging.disable(logging.WARNING)
    votes = assign_splits(load("md_agreement"), Source(split="none"))
    votes = votes.with_items(votes.items.drop("split").with_columns(row=np.arange(votes.n_items)))
    reader = TextFeatures.load()
    return votes, reader.cached(Split.of(votes).inputs()), reader.encoder


def area(labels, scores):
    return aucs(labels, scores)["pr_auc"]


def verdict(labels, units, scores, folds=None, validation=None, deterministic=False):
    """`scores` holds each method's [seeds, items], the baseline's first."""
    resampler = Resampler.binary(labels, units, n_resamples=RESAMPLES)
    estimator = GainEstimator(resampler, folds, deterministic)
    rivals = {name: estimator.estimates(own)["pr_auc"] for name, own in scores.items()}
    figures = {name: method.estimate.value for name, method in rivals.items()}
    baseline, n = next(iter(scores)), len(labels)
    picked = validation and best_of(validation, "pr_auc", but=baseline)
    gains = estimator.gains(rivals.pop(baseline), rivals, 1, picked)
    return decide(baseline, "pr_auc", figures, gains, n, validation, n)


def hold_out(rng, units, labels, pool, share):
    """Some of the pool's units, with each class in proportion."""
    held = np.zeros(len(units), dtype=bool)
    for label in (0, 1):
        own = rng.permutation(np.unique(units[pool & (labels == label)]))
        held |= np.isin(units, own[: max(1, round(share * len(own)))])
    return held


def logistic(x, targets, train, val):
    """A head with the ridge that the validation items prefer, as `--model.frozen` makes one.

    A few Newton steps on a few principal components are quick enough for thousands of studies.
    """
    x = np.column_stack([np.ones(len(x)), x])
    seen, weights, scores = x[train], np.zeros(x.shape[1]), []
    for strength in (500, 50):
        ridge = np.diag([0.01] + [strength] * (x.shape[1] - 1))
        for _ in range(4):
            p = special.expit(seen @ weights)
            curvature = (seen.T * (p * (1 - p))) @ seen + ridge
            weights += np.linalg.solve(curvature, seen.T @ (targets[train] - p) - ridge @ weights)
        scores.append(special.expit(x @ weights))
    return min(scores, key=lambda own: cross_entropy(targets[val], own[val]))


def one_study(rng, x, shares, n_items, n_positive, size, fixed=False):
    """Return the better method's gain, and whether each design switched.

    A method keeps its votes through the folds, so its luck in one fold returns in the others.
    With `fixed` it keeps them through the seeds too, and a group shares one vote.
    """
    truth = shares >= 0.5
    rows = rng.choice(len(x), n_items // size, replace=False)
    if n_positive:
        counts = ((truth, n_positive), (~truth, n_items - n_positive))
        rows = np.concatenate([rng.choice(np.flatnonzero(c), n, replace=False) for c, n in counts])
    units = np.repeat(np.arange(len(rows)), size)  # a group holds near copies of one text
    labels, shares = truth[rows][units].astype(int), shares[rows][units]
    x = x[rows][units] + (size > 1) * rng.normal(0, 0.3, (len(units), x.shape[1])) * x.std(axis=0)

    def targets(name):
        luck = rng.random(len(rows))[units] if fixed else rng.random(len(units))
        return shares if name == "better" else (luck < shares).astype(int)

    test = hold_out(rng, units, labels, np.ones(len(units), dtype=bool), 0.15)
    val = hold_out(rng, units, labels, ~test, 0.15 / 0.85)
    folds = (rng.permutation(len(rows)) % 3)[units]
    inner = [hold_out(rng, units, labels, folds != k, 0.15) for k in range(3)]
    split, validation, folded = {}, {}, {}
    for name in ("majority", "equal", "equal too", "better"):
        read = x if name == "better" else x[:, : x.shape[1] // 2]
        seeds = range(1 if fixed else 3)
        runs = np.resize(
            [logistic(read, targets(name), ~test & ~val, val) for _ in seeds], (3, len(x))
        )
        split[name] = runs[:, test]
        validation[name] = np.mean([area(labels[val], run[val]) for run in runs])
        own = targets(name)
        runs = [logistic(read, own, (folds != k) & ~inner[k], inner[k]) for k in range(3)]
        folded[name] = np.choose(folds, runs)[None]
    gain = area(labels, folded["better"][0]) - area(labels, folded["majority"][0])
    outcomes = {"Gain in PR AUC": gain}
    for question, last in (("False alarms", "equal too"), ("Confirmed", "better")):
        one, led, many = (
            {name: found[name] for name in ("majority", "equal", last)}
            for found in (split, validation, folded)
        )
        for design, found in (
            ("one split", verdict(labels[test], units[test], one, validation=led)),
            ("folds", verdict(labels, units, many, folds)),
        ):
            counts = last != "better" or found.recommended == "better"
            outcomes[f"{question}: {design}"] = found.decision == "switch" and counts
    return outcomes


def trained(split, features, encoder, method):
    """The method's frozen head, as a function from features to scores."""
    kind, aggregator = METHODS[method]
    train, val = (split.select_split(name) for name in ("train", "val"))
    targets = train.majority().astype(float)
    if aggregator:
        targets = aggregation.aggregate(aggregator(), train).probabilities[:, 1]
    parts = Split.of(train, targets={"": targets}), Split.of(val)
    spec, model = TrainingSpec({"": Crowd.of(train)}, None, {}, {}), kind(frozen=True)
    torch.manual_seed(0)
    model.build(spec, encoder)
    batches = []
    for part in parts:  # features stand for the tokens, of which each item has one row
        tokens = Tokens.of(Window(k, [0], 0, False, False, WHOLE) for k in range(len(part.items)))
        batches.append(Batches(part, tokens, spec, 32, 1, features[part.items["row"]]))
    solve(model, *batches)
    with torch.no_grad():
        return model.pool()(model.head_logits(torch.from_numpy(features)).numpy())


def one_sample(votes, features, encoder, seed):
    """Return the recommended method, and each method's PR AUC on the items outside the sample."""
    source, truth = Source(), votes.majority()
    inside = np.random.default_rng(seed).permutation(votes.n_items) < 1500
    sample = votes.select_items(inside)
    rows, units = sample.items["row"].to_numpy(), split_units(sample.items, source)
    split = assign_splits(sample, source)
    folds = [assign_splits(sample, source, (k, 3)) for k in range(3)]
    tested = [part.select_split("test").items["row"].to_numpy() for part in folds]
    fold = np.argmax([np.isin(rows, own) for own in tested], axis=0)
    areas, scores = {}, {}
    for method in METHODS:
        final, *runs = (trained(part, features, encoder, method) for part in (split, *folds))
        areas[method] = area(truth[~inside], final[~inside])
        scores[method] = np.choose(fold, [run[rows] for run in runs])[None]
    return verdict(truth[rows], units, scores, fold, deterministic=True).recommended, areas


def alarms(studies: int = 200):
    """How often a gain is confirmed, when there is none and when there is one."""
    votes, features, _ = md_agreement()
    x = PCA(48, random_state=0).fit_transform(scale(features.astype(np.float64)))

    def row(seed, name):
        rng, shares = np.random.default_rng(seed), votes.positive_share()
        outcomes = pl.DataFrame([one_study(rng, x, shares, *CASES[name]) for _ in range(studies)])
        return {"Data": name} | outcomes.mean().row(0, named=True)

    print_table(row(*numbered) for numbered in enumerate(CASES))


def regret(samples: int = 6):
    """The PR AUC that the recommended method loses against the best one."""
    data = md_agreement()
    results = [one_sample(*data, seed) for seed in range(samples)]
    print_table([{"Recommended": choice, **areas} for choice, areas in results], ".4f")
    rows = []
    for name, fixed in (("The recommended method", None), ("Always majority vote", "majority")):
        lost = [max(areas.values()) - areas[fixed or choice] for choice, areas in results]
        rows.append({"Choice": name, "Regret": np.mean(lost), "Standard error": stats.sem(lost)})
    print_table(rows, ".4f")


EXPERIMENTS = [alarms, regret]

if __name__ == "__main__":
    command_line(*EXPERIMENTS)
