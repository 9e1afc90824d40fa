"""How often `--rater_groups` claims a gap, and how well `evaluate` finds a model's worth in raters.

gaps
    First, POPQUORN's backgrounds are shuffled among its raters, so that any gap is false. The last
    of those rows compares agreement with a scorer, as `evaluate` does. Then simulated crowds vote
    on 1,500 items, with no gap between two groups of raters or with a known one. A false claim
    should be made in at most 5% of tries; in 200, the standard error is 1.5 points.

worth
    Each simulated item has five votes, and the model is the mean of some further raters' votes, so
    its true worth is known. Each end of the interval should miss in 2.5% of tries; in 2,000, the
    standard error is 0.35 points.
"""

import logging
from dataclasses import replace

import numpy as np
import polars as pl
from scipy.special import expit

from benchmarks.audit import from_matrix
from benchmarks.harness import command_line, print_shares
from marginal_abuse.audit.results import compare_backgrounds
from marginal_abuse.data import load
from marginal_abuse.evaluation import Predictions
from marginal_abuse.evaluation.raters import survey_equivalence
from marginal_abuse.stats.rater_groups import RaterGroups

# Raters, the size of the smaller group, how much stricter it is, and how the crowd is awkward.
CROWDS = {
    "No gap": (100, 20, 0, ""),
    "No gap, 3% of votes are positive": (100, 20, 0, "rare"),
    "No gap, the group gets worse texts": (100, 20, 0, "worse texts"),
    "No gap, the groups share 2% of the items": (100, 20, 0, "apart"),
    "No gap, five raters who vary twice as much": (100, 5, 0, "varied"),
    "No gap, one of five casts most of their votes": (100, 5, 0, "busy"),
    "A gap of 11 points, 20 raters of 100": (100, 20, 0.7, ""),
    "A gap of 11 points, 5 raters of 20": (20, 5, 0.7, ""),
}
# The model's true worth, test items, copies of each text, and the typical item's log-odds.
MODELS = {
    "Worth 1, 1,000 items": (1, 1000, 1, -1),
    "Worth 3, 1,000 items": (3, 1000, 1, -1),
    "Worth 2, 200 items": (2, 200, 1, -1),
    "Worth 2, 1,000 items, 5% of votes are positive": (2, 1000, 1, -4.4),
    "Worth 2, 100 texts with ten copies each": (2, 1000, 10, -1),
}


def claimed(groups):
    return any(row["differs"] for rows in groups.values() for row in rows.values())


def shuffled(seed, votes, columns, model=None):
    facts = votes.backgrounds.select("rater", pl.col(columns).shuffle(seed))
    if model is None:
        return {"A gap is claimed": claimed(compare_backgrounds(votes, facts))}
    agrees = (model[votes.item_index] == votes.label_index) * 1.0
    return {"A gap is claimed": claimed(RaterGroups(votes, {None: agrees}, {}).by(facts))}


def crowd(seed, n_raters, size, gap, twist):
    random = np.random.default_rng(seed)
    member = np.arange(n_raters) < size
    severity = 1.5 * random.normal(size=(1500, 1)) - (4.6 if twist == "rare" else 1.3)
    lean = random.normal(0, 0.5, n_raters) * (1 + member * (twist == "varied")) + gap * member
    chance = np.full((1500, n_raters), 5 / n_raters)
    if twist == "worse texts":
        chance *= np.where(member, 2 * expit(severity + 1.3), 1)
    elif twist == "apart":
        theirs = (np.arange(1500) < 300)[:, None]
        chance *= np.where(theirs == member, np.where(member, 5, 1.25), 0)
        chance[-30:] = 0.05
    elif twist == "busy":
        chance[:, 0], chance[:, 1:size] = 0.8, 0.01
    cast = random.random(chance.shape) < chance
    labels = np.where(cast, random.random(cast.shape) < expit(severity + lean), -1)
    facts = pl.DataFrame({"rater": [f"{n:03}" for n in range(n_raters)], "g": member.astype(str)})
    groups = compare_backgrounds(from_matrix(labels[cast.any(axis=1)]), facts)
    row = groups["g"].get("True", {"gap": None})
    truth = (expit(severity + lean[~member] + gap) - expit(severity + lean[~member])).mean()
    missed = row["gap"] is not None and not row["gap_low"] <= truth <= row["gap_high"]
    return {"A gap is claimed": claimed(groups), "The interval misses": missed}


def panel_model(random, worth, n_items, copies, centre):
    """Five votes an item, and a model whose score is the mean of `worth` further raters' votes."""
    chances = expit(2 * random.normal(size=(n_items // copies, 1)) + centre)
    scores = (random.random((len(chances), worth)) < chances).mean(axis=1).repeat(copies)
    votes = random.random((n_items, 5)) < chances.repeat(copies, axis=0)
    table = {
        "item": np.arange(n_items).astype(str),
        "score": (scores * worth + 0.5) / (worth + 1),
        "votes": votes.astype(int).tolist(),
        "unit": (np.arange(n_items) // copies).astype(str),
    }
    return Predictions(pl.DataFrame(table))


def estimated_worth(seed, *settings):
    random = np.random.default_rng(seed)
    found = survey_equivalence(*(panel_model(random, *settings) for _ in range(2)), 0.95)
    low, value, high = (np.inf if found[k] is None else found[k] for k in ("low", "value", "high"))
    return {
        "Within half a rater": abs(value - settings[0]) <= 0.5,
        "The interval is too high": low > settings[0],
        "The interval is too low": high < settings[0],
    }


def gaps(tries: int = 200):
    """How often a gap between groups of raters is claimed, and how often its interval misses."""
    logging.disable(logging.WARNING)
    binary, grades = load("popquorn", positive=[3, 4, 5]), load("popquorn")
    tested = binary.select_items(np.arange(binary.n_items) % 7 == 0)
    real = {
        "Race, 3 to 5 is positive": (binary, ["race"]),
        "Race, five grades": (grades, ["race"]),
        "Race, the grades as classes": (replace(grades, ordered=False), ["race"]),
        "All five backgrounds at once": (binary, binary.backgrounds.columns[1:]),
        "Race, agreement with the vote on 215 items": (tested, ["race"], tested.majority()),
    }
    print_shares("Shuffled among POPQUORN's raters", shuffled, real, tries)
    print_shares("Simulated crowd", crowd, CROWDS, tries)


def worth(tries: int = 2000):
    """How often a model's worth in raters is found, and how often its interval misses."""
    print_shares("Simulated model", estimated_worth, MODELS, tries)


EXPERIMENTS = [gaps, worth]

if __name__ == "__main__":
    command_line(*EXPERIMENTS)
