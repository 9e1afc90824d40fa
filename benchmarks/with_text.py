"""`with_text` against the vote, `bayesian` and cleanlab's CROWDLAB, with few votes an item.

    pip install cleanlab            # without it, the CROWDLAB column is left empty
    python benchmarks/with_text.py

Each item keeps one, two or three random votes, and the majority of its other votes judges them; a
tie there is positive. The score is PR AUC, as the mean over seeds. For grades it is the mean over
"at least this grade". CROWDLAB gets the out-of-fold predictions that `with_text` made. It takes
no grades, and refuses data with one vote an item.
"""

import argparse
import logging
import warnings
from importlib.util import find_spec

import numpy as np
import polars as pl
from sklearn.metrics import average_precision_score

from marginal_abuse.aggregation import hard_labels
from marginal_abuse.aggregation.base import overturned
from marginal_abuse.data import load
from marginal_abuse.labelling import WithText
from marginal_abuse.tasks import Task

SETS = {
    "POPQUORN": ("popquorn", {"positive": [3, 4, 5]}),
    "MD-Agreement": ("md_agreement", {}),
    "HS-Brexit": ("hs_brexit", {}),
    "ConvAbuse": ("convabuse", {}),
    "POPQUORN, five grades": ("popquorn", {"grades": [1, 2, 3, 4, 5]}),
}
COLUMNS = ["majority", "bayesian", "CROWDLAB", "with_text", "Shuffled texts", "Overturned"]


def keep_votes(votes, n_votes, seed):
    order = np.lexsort((np.random.default_rng(seed).random(votes.n_votes), votes.item_index))
    rank = np.argsort(order) - np.searchsorted(votes.item_index, votes.item_index)
    return votes.select_votes(rank < n_votes)


def crowdlab(votes, guesses):
    """CROWDLAB's probabilities. For yes/no, the quality of its label gives both of them."""
    if not (find_spec("cleanlab") and votes.is_binary and votes.n_votes > votes.n_items):
        return None
    from cleanlab.multiannotator import get_label_quality_multiannotator

    matrix = np.full((votes.n_items, votes.n_raters), np.nan)
    matrix[votes.item_index, votes.rater_index] = votes.label_index
    with warnings.catch_warnings(action="ignore"):
        found = get_label_quality_multiannotator(
            matrix, guesses, return_detailed_quality=False, return_annotator_stats=False
        )["label_quality"]
    quality = found["consensus_quality_score"].to_numpy()
    positive = np.where(found["consensus_label"] == 1, quality, 1 - quality)
    return np.c_[1 - positive, positive]


def trial(votes, n_votes, seed):
    """One value for each of `COLUMNS`."""
    kept = keep_votes(votes, n_votes, seed)
    others = votes.class_counts() - kept.class_counts()
    judged = others.sum(axis=1) > 0
    truth = hard_labels(others[judged].astype(float), ordered=True)

    def score(probabilities):
        if probabilities is None:
            return np.nan
        decisions = Task.of(votes).decisions
        pairs = (
            (decision.labels(truth), decision.scores(probabilities[judged]))
            for decision in decisions
        )
        return np.mean([average_precision_score(*pair) for pair in pairs])

    shuffled = kept.with_items(kept.items.with_columns(pl.col("text").shuffle(seed)))
    model = WithText().fit(kept)
    found = model.predict_proba(kept)
    each = [
        kept.class_shares(),
        model.crowd.predict_proba(kept),
        crowdlab(kept, model.guesses(kept)),
        found,
        WithText().fit(shuffled).predict_proba(shuffled),
    ]
    return [*map(score, each), overturned(kept, found).mean()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| Set | Votes kept |", " | ".join(COLUMNS), "|\n| --- |" + " ---: |" * 7)
    for name in options.sets:
        path, settings = SETS[name]
        votes = load(path, **settings)
        for n_votes in range(1, min(4, int(np.median(votes.votes_per_item())))):
            *scores, changed = np.mean([trial(votes, n_votes, s) for s in options.seeds], axis=0)
            cells = ["–" if np.isnan(score) else f"{score:.3f}" for score in scores]
            print(f"| {name} | {n_votes} |", " | ".join(cells), f"| {changed:.1%} |", flush=True)


if __name__ == "__main__":
    main()
