"""Replay a labelling campaign on public data. Prints the savings in docs/labelling.md.

    python -m benchmarks.suggest md_agreement
    python -m benchmarks.suggest convabuse
    python -m benchmarks.suggest convabuse --seeds 0 1 2 --fine_tune

A random quarter of the items is the test set, judged by all of its votes. Each way of choosing
starts from the same random tenth of the budget, and buys another tenth in each round. Buying a
vote reveals one of the item's real votes. A request for which none is left is still paid for.
"""

import argparse
import json
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from scipy import stats

from marginal_abuse.data import Questions, Source, load
from marginal_abuse.data.annotations import text_inputs
from marginal_abuse.data.splits import split_units, with_unique_ids
from marginal_abuse.encoding import SMALL_ENCODER
from marginal_abuse.files import temporary_database
from marginal_abuse.labelling.head import frozen_features
from marginal_abuse.labelling.pool import Pool
from marginal_abuse.labelling.suggestions import choose, quick_model
from marginal_abuse.stats.metrics import aucs

BUDGETS = {"md_agreement": 5000, "convabuse": 2000}  # the votes that random choice gets
WAYS = ("suggest", "activelab")
TENTHS = 6  # of that budget, which these ways get
STEPS = 120  # of fine-tuning, whatever the number of items


class Campaign:
    """One seed's test set, and the order in which items and their votes would turn up."""

    def __init__(self, votes, features, seed):
        rng = np.random.default_rng(seed)
        self.votes, self.features, self.seed = votes, features, seed
        self.units = split_units(votes.items, Source())  # equal texts stay together
        self.tested = (rng.random(self.units.max() + 1) < 0.25)[self.units]
        self.arrivals = rng.permutation(np.flatnonzero(~self.tested))
        order = np.lexsort((rng.random(votes.n_votes), votes.item_index))
        self.turns = np.argsort(order) - np.searchsorted(votes.item_index, votes.item_index)
        self.rows = {text: row for row, text in enumerate(text_inputs(votes.items, ()))}

    def at_random(self, n_votes):
        """How many votes are bought on each item."""
        return np.bincount(self.arrivals[:n_votes], minlength=self.votes.n_items)

    def labels(self, bought):
        return self.votes.select_votes(self.turns < bought[self.votes.item_index])

    def model(self, bought):
        def encode(inputs):
            return self.features[[self.rows[text] for text in inputs]]

        has = bought > 0
        return quick_model(
            Questions.of(self.labels(bought)), self.features[has], self.units[has], encode
        )

    def pr_auc(self, model):
        predict, _ = model
        scores = predict(self.votes.items.filter(self.tested))[""][:, 1]
        return aucs(self.votes.majority()[self.tested], scores)["pr_auc"]

    def suggest(self, bought, model, n):
        """As `suggest --test_share 0` chooses, with the features looked up."""
        labels = Questions.of(self.labels(bought))
        waiting = self.votes.items.filter(~self.tested & (bought == 0))
        with temporary_database() as database:
            pool = Pool(database, ["item", "text"])
            pool.add(
                [waiting],
                labels.items,
                (),
                None,
                Source(val_fraction=0, test_fraction=0),
                self.seed,
            )
            table = choose(labels, *model, pool, n, test_share=0)
        return np.flatnonzero(self.votes.items["item"].is_in(table["item"].implode()))

    def activelab(self, bought, model, n):
        from cleanlab.multiannotator import get_active_learning_scores

        labels, waiting = self.labels(bought), np.flatnonzero(~self.tested & (bought == 0))
        matrix = np.full((labels.n_items, labels.n_raters), np.nan)
        matrix[labels.item_index, labels.rater_index] = labels.label_index
        predict, out_of_fold = model
        unlabelled = predict(self.votes.items[waiting])[""]
        with redirect_stdout(None):  # it lists every rater who shares no item
            scores = get_active_learning_scores(matrix, out_of_fold[""], unlabelled)
        rows = np.append(np.flatnonzero(bought), waiting)
        return rows[np.argsort(np.concatenate(scores), kind="stable")[:n]]

    def replay(self, way, step):
        """The PR AUC after each tenth of the budget, and what was bought in the end."""
        bought, curve = self.at_random(step), []
        while True:
            curve.append(self.pr_auc(model := self.model(bought)))
            if len(curve) == TENTHS:
                return curve, bought
            bought[way(bought, model, step)] += 1

    def fine_tuned(self, bought):
        """The test PR AUC of MiniLM after its last step, so validation chooses nothing."""
        from marginal_abuse import training

        unused = self.arrivals[bought[self.arrivals] == 0][-100:]
        splits = np.where(self.tested, "test", "train")
        splits[unused] = "val"
        kept = self.labels(np.where(splits == "train", bought, self.votes.n_raters))
        ids = dict(zip(self.votes.items["item"], splits.tolist(), strict=True))
        kept = kept.with_items(kept.items.with_columns(split=pl.col("item").replace_strict(ids)))
        trainer = {"max_steps": STEPS, "val_check_interval": STEPS, "enable_progress_bar": False}
        settings = {f"trainer.{name}": value for name, value in trainer.items()}
        settings["trainer.check_val_every_n_epoch"] = None
        with tempfile.TemporaryDirectory() as folder:
            options = {"encoder": SMALL_ENCODER, "seed": self.seed, "settings": settings}
            run = training.fit(
                kept, "majority_soft", out=Path(folder, "run"), score=["test"], **options
            )
            return json.loads(run.metrics("test").read_text())["pr_auc"]


def gain(differences):
    half = stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    return f"{np.mean(differences):+.3f} ± {half:.3f}"


def frozen(campaigns, budget, ways):
    step, tenths = budget // 10, [*range(1, TENTHS + 1), 10]
    random = np.array(
        [[c.pr_auc(c.model(c.at_random(step * t))) for t in tenths] for c in campaigns]
    )
    print("votes    ", *(f"{step * t:5}" for t in tenths))
    print("random   ", *(f"{value:.3f}" for value in random.mean(axis=0)), flush=True)
    for name in ways:
        curves, bought = zip(*(c.replay(getattr(c, name), step) for c in campaigns), strict=True)
        curves, goal = np.array(curves), random[:, -1]
        reached = np.flatnonzero(curves.mean(axis=0) >= goal.mean())
        print(f"{name:9}", *(f"{value:.3f}" for value in curves.mean(axis=0)))
        print(
            f"  reaches random choice's {goal.mean():.3f} with",
            f"{reached[0] + 1}0% of its votes;" if len(reached) else f"more than {TENTHS}0%;",
            f"at {TENTHS}0% it leads by {gain(curves[:, -1] - goal)},",
            f"and in {(curves[:, -1] >= goal).sum()} of {len(goal)} seeds;",
            f"{1 - np.count_nonzero(bought) / np.sum(bought):.0%} of the votes are further votes",
            flush=True,
        )


def fine_tuned(campaigns, budget):
    found = []
    for each in campaigns:
        bought = (each.at_random(budget), each.replay(each.suggest, budget // 10)[1])
        found.append([each.fine_tuned(own) for own in bought])
        print(f"seed {each.seed}: random, suggest", np.round(found[-1], 3), flush=True)
    random, suggested = np.transpose(found)
    print(f"random, {budget} votes: {random.mean():.3f}")
    print(f"suggest, {TENTHS}0% of them: {suggested.mean():.3f}, {gain(suggested - random)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=BUDGETS)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--fine_tune", action="store_true", help="Judge by fine-tuning MiniLM.")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    options = parser.parse_args()
    votes = replace(load(options.data), context=())
    items = with_unique_ids(votes.items).select("item", "text", split=pl.lit("train"))
    votes = votes.with_items(items)
    features = frozen_features(Questions.of(votes), SMALL_ENCODER)[0]
    campaigns = [Campaign(votes, features, seed) for seed in options.seeds]
    if options.fine_tune:
        fine_tuned(campaigns, BUDGETS[options.data])
    else:
        frozen(campaigns, BUDGETS[options.data], options.ways)
    print(f"{time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    main()
