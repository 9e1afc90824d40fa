"""`budget`: at equal cost, more items or more votes for each?"""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.data import Questions, Source, load_questions
from marginal_abuse.data.annotations import has_text
from marginal_abuse.data.marks import NEW
from marginal_abuse.data.placing import first_votes, marked
from marginal_abuse.data.splits import item_units
from marginal_abuse.data.tables import input_files
from marginal_abuse.encoding import SMALL_ENCODER
from marginal_abuse.errors import UserError, listed
from marginal_abuse.files import refuse_overwriting, replacing_files, write_json
from marginal_abuse.labelling.advisers import frozen_features
from marginal_abuse.labelling.curves import Learner
from marginal_abuse.labelling.extrapolation import doubling
from marginal_abuse.labelling.head import Features
from marginal_abuse.labelling.judging import Judge, estimate
from marginal_abuse.labelling.plans import Prices, plans_for
from marginal_abuse.labelling.verdicts import Json, for_testing, for_training
from marginal_abuse.reports.budget import write_budget_page
from marginal_abuse.reports.budget_sentences import with_sentences

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_FILES = ("budget.json", "report.html")
_FEWEST_UNITS = 100
_MOST_DRAWS = 100


@dataclass(frozen=True, eq=False)
class Budget:
    """What to spend on.

    Attributes:
        summary: What budget.json holds.
    """

    summary: Json

    @property
    def table(self) -> pl.DataFrame:
        """The chart's points: `votes_per_item`, `n_items`, `cost`, `pr_auc`, `low` and `high`."""
        return pl.DataFrame(self.summary["points"])

    def __repr__(self) -> str:
        return "\n".join(
            self.summary[part]["sentence"] for part in ("training", "testing", "doubling")
        )


def budget(
    labels: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    vote_cost: float = 1.0,
    item_cost: float = 0.0,
    draws: int | None = None,
    encoder: str | None = None,
    seed: int = 0,
    **fields: Any,
) -> Budget:
    """Find out whether more items or more votes for each give more, at equal cost.

    Args:
        labels: The votes so far: a path, a `Source`, a frame, or anything else that `load` takes.
        out: The folder for budget.json and report.html.
        vote_cost: What it costs to have one rater label one item, in any currency.
        item_cost: What an item costs apart from its votes, such as finding or translating it.
        draws: How often each purchase is replayed. By default 5 to 10, and more for fewer items.
        encoder: The quick model's frozen encoder; all-MiniLM-L6-v2 by default.
        seed: Decides the draws.
        **fields: Fields of `Source`, such as `positive="toxic"`.
    """
    source, prices = Source.of(labels, **fields), Prices(vote_cost, item_cost)
    if seed < 0 or not (draws is None or 2 <= draws <= _MOST_DRAWS):
        raise UserError(f"`draws` must be from 2 to {_MOST_DRAWS}, and `seed` 0 or more.")
    if out is not None:
        refuse_overwriting(input_files(source), [Path(out, name) for name in _FILES])
        if Path(out).is_file():
            raise UserError(f"{out} is a file. `out` is the folder to write the report in.")
    questions = _fair_sample(load_questions(labels, **fields))
    units = item_units(questions, source)
    if (n_units := len(np.unique(units))) < _FEWEST_UNITS:
        raise UserError(
            f"A learning curve needs at least {_FEWEST_UNITS} items, and these labels have "
            f"{n_units}. Equal texts count as one item, and so do the items of a group."
        )
    judge, encoder = Judge(questions, units, seed), encoder or SMALL_ENCODER
    features = frozen_features(questions, encoder)[0]
    found = weigh(questions, features, units, judge, prices, draws, seed, source.test_fraction)
    summary = with_sentences({"format_version": FORMAT_VERSION, "encoder": encoder, **found})
    if out is not None:
        with replacing_files(Path(out)) as folder:
            write_json(folder / _FILES[0], summary)
            write_budget_page(summary, folder / _FILES[1])
    return Budget(summary)


def weigh(
    labels: Questions,
    features: Features,
    units: NDArray[np.int64],
    judge: Judge,
    prices: Prices,
    draws: int | None = None,
    seed: int = 0,
    test_share: float = 0,
) -> Json:
    """The figures of budget.json, from features and units that have a row for each item."""
    if unjudged := [name for name in labels.votes if name not in judge.views]:
        logger.warning(f"Left out, as nearly all items have the same answer: {listed(unjudged)}.")
    draws = draws or int(np.clip(round(20_000 / labels.n_items), 5, 10))
    plans, learner = plans_for(labels, prices), Learner(labels, features, units, judge, draws, seed)
    points, chance = learner.curves(plans), judge.chance()
    learns = estimate(points[-1].pr_auc - chance)["low"] > 0
    tests = [(plan, [plan.bought(labels, own) for own in learner.seeds]) for plan in plans]
    rows = []
    for point in points:
        figure = estimate(point.pr_auc)
        bought = {"votes_per_item": point.plan.votes_per_item, "n_items": round(point.n_items)}
        rows.append({**bought, "cost": point.cost, "pr_auc": figure.pop("value"), **figure})
    return {
        "simulated": labels.first.report.simulated,
        "n_items": labels.n_items,
        "votes_per_item": plans[-1].votes_per_item,
        "vote_cost": prices.vote,
        "item_cost": prices.item,
        "cost": labels.n_items * plans[-1].cost_per_item,
        "draws": draws,
        "seed": seed,
        "judged": {name: [view.title for view in own] for name, own in judge.views.items()},
        "left_out": unjudged,
        "chance": float(chance[0, 0]),
        "learns": learns,
        "training": for_training(points, learns),
        "testing": for_testing(points, tests, judge, test_share or Source.test_fraction, learns),
        "doubling": (learns and doubling(points, seed)) or {"extrapolated": True, "ways": {}},
        "points": rows,
    }


def _fair_sample(labels: Questions) -> Questions:
    """The items with texts, less what a model picked, which no random purchase would bring."""
    if "text" not in labels.items.columns:
        raise UserError("The labels have no texts. Name them with --text or --texts.")
    blank = ~has_text(labels.items)
    if blank.all():
        raise UserError("All of the texts are empty. Name the right column with --text.")
    if blank.any():
        logger.warning(f"{blank.sum():,} items have no text to learn from, and are left out.")
        labels = labels.select_items(~blank)
    if (picked := marked(labels.items, NEW)).all():
        raise UserError("A model picked all of these items. Give the earlier labels too.")
    fair = first_votes(labels.select_items(~picked))
    if n_left := labels.n_votes - fair.n_votes:
        logger.info(
            f"{n_left:,} votes that `suggest` asked for as `new` or `again` are left out, because "
            "they are no random sample."
        )
    return fair
