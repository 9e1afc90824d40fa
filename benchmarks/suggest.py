"""How many votes `suggest` saves, in a labelling campaign replayed on public data.

A random quarter of the items is the test set, judged by all of its votes. Each way of choosing
starts from the same random tenth of the budget, buys another tenth in each round, and uses the
quick model. None holds texts back for testing. Random choice buys one vote an item. Buying a vote
reveals one of the item's real votes, and a request for which none is left is still paid for.

The figures are the test PR AUC, as a mean over seeds, and ± is 95% over the seeds. The form of
`suggest`'s priority is the best of three that were tried on these sets with seeds 0 to 4, which
flatters them. Seeds 5 to 9 played no part in that.
"""

import json
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import polars as pl
from scipy import stats

from benchmarks.harness import command_line, print_table, vote_matrix, vote_turns
from marginal_abuse import training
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
TENTHS = 6  # of that budget, which `suggest` and ActiveLab get
STEPS = 120  # of fine-tuning, whatever the number of items


class Campaign:
    """One seed's test set, and the order in which items and their votes would turn up."""

    def __init__(self, votes, features, seed):
        rng = np.random.default_rng(seed)
        self.votes, self.features, self.seed = votes, features, seed
        self.units = split_units(votes.items, Source())  # equal texts stay together
        self.tested = (rng.random(self.units.max() + 1) < 0.25)[self.units]
        self.arrivals = rng.permutation(np.flatnonzero(~self.tested))
        self.turns = vote_turns(votes, rng)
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
            source = Source(val_fraction=0, test_fraction=0)
            pool.add([waiting], labels.items, (), None, source, self.seed)
            table = choose(labels, *model, pool, n, test_share=0)
        return np.flatnonzero(self.votes.items["item"].is_in(table["item"].implode()))

    def activelab(self, bought, model, n):
        from cleanlab.multiannotator import get_active_learning_scores

        labels, waiting = self.labels(bought), np.flatnonzero(~self.tested & (bought == 0))
        predict, out_of_fold = model
        unlabelled = predict(self.votes.items[waiting])[""]
        with redirect_stdout(None):  # it lists every rater who shares no item
            scores = get_active_learning_scores(vote_matrix(labels), out_of_fold[""], unlabelled)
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


def with_quick_model(campaigns, budget):
    """Return a row for each way of choosing: its PR AUC at each share of the budget."""
    step, tenths = budget // 10, [*range(1, TENTHS + 1), 10]

    def cells(curves):
        return {f"{t}0%": value for t, value in zip(tenths, curves.mean(axis=0), strict=False)}

    random = np.array(
        [[c.pr_auc(c.model(c.at_random(step * t))) for t in tenths] for c in campaigns]
    )
    rows = [{"Way": "random", **cells(random)}]
    for way in ["suggest", "activelab"] if find_spec("cleanlab") else ["suggest"]:
        curves = np.array([c.replay(getattr(c, way), step)[0] for c in campaigns])
        lead = gain(curves[:, -1] - random[:, -1])
        rows.append({"Way": way, **cells(curves), f"Lead at {TENTHS}0% over random at 100%": lead})
    return rows


def with_fine_tuning(campaigns, budget):
    """Return a row for random choice with the whole budget, and one for `suggest` with its part."""
    step = budget // 10
    random = np.array([c.fine_tuned(c.at_random(budget)) for c in campaigns])
    ours = np.array([c.fine_tuned(c.replay(c.suggest, step)[1]) for c in campaigns])
    return [
        {"Way": "random", "Votes": budget, "PR AUC": random.mean()},
        {
            "Way": "suggest",
            "Votes": TENTHS * step,
            "PR AUC": ours.mean(),
            "Lead": gain(ours - random),
        },
    ]


def suggest(
    sets: tuple[str, ...] = tuple(BUDGETS),
    seeds: tuple[int, ...] = (0, 1, 2, 3, 4),
    fine_tune: bool = False,
):
    """`suggest` against random choice, and against ActiveLab if cleanlab is installed.

    Args:
        sets: md_agreement, convabuse or both.
        seeds: Each is one campaign.
        fine_tune: Judge the bought votes by fine-tuning MiniLM on them, not by the quick model.
    """
    for name in sets:
        votes = replace(load(name), context=())
        items = with_unique_ids(votes.items).select("item", "text", split=pl.lit("train"))
        votes = votes.with_items(items)
        features = frozen_features(Questions.of(votes), SMALL_ENCODER)[0]
        campaigns = [Campaign(votes, features, seed) for seed in seeds]
        print(f"\n{name}, {BUDGETS[name]:,} votes")
        print_table((with_fine_tuning if fine_tune else with_quick_model)(campaigns, BUDGETS[name]))


EXPERIMENTS = [suggest]

if __name__ == "__main__":
    command_line(*EXPERIMENTS)
