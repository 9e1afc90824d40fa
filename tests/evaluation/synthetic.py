"""Simulated predictions, as `validate`, `test` and `predict` store them."""

import numpy as np
import polars as pl

from marginal_abuse.evaluation.predictions import Predictions


def predictions(n_items=600, seed=0, noise=0.8, shift=-1.0, heads=False, **metadata):
    """Five of twelve raters vote on each item, and the model sees its true logit through noise."""
    rng = np.random.default_rng(seed)
    logits = 2.5 * rng.normal(size=n_items) + shift
    raters = np.argsort(rng.random((n_items, 12)), axis=1)[:, :5]
    leanings = np.linspace(-1.5, 1.5, 12)[raters]
    votes = (rng.random((n_items, 5)) < _sigmoid(logits[:, None] + leanings)).astype(np.int8)
    seen = logits + noise * rng.normal(size=n_items)
    table = pl.DataFrame(
        {
            "item": [f"i{position}" for position in range(n_items)],
            "score": _sigmoid(seen),
            "label": (votes.mean(axis=1) >= 0.5).astype(np.int64),
            "soft_label": votes.mean(axis=1),
            "n_votes": np.full(n_items, 5),
            "raters": [[f"r{rater}" for rater in row] for row in raters],
            "votes": votes.tolist(),
            "text": [f"text {position}" for position in range(n_items)],
            "forum": rng.choice(["news", "games", "sport"], n_items),
            "about": rng.choice(["women", "men", "women|migrants", ""], n_items),
        }
    )
    if heads:
        own = _sigmoid(seen[:, None] + leanings)
        table = table.with_columns(
            vote_scores=pl.Series(own.tolist()), rater_variance=own.var(axis=1)
        )
    return Predictions(table, {"weights": "abc", "method": "majority", **metadata})


def scored(labels, scores, **columns):
    """Predictions with exactly these labels and scores."""
    items = [str(position) for position in range(len(labels))]
    return Predictions(pl.DataFrame({"item": items, "score": scores, "label": labels, **columns}))


def hatecheck(weights="abc"):
    """Cases in HateCheck's columns. The model flags every mention of group `b`."""
    kinds = [
        ("derog_h", "a", "hateful", 0.98),
        ("derog_h", "b", "hateful", 0.99),
        ("ident_neutral_nh", "a", "non-hateful", 0.02),
        ("ident_neutral_nh", "b", "non-hateful", 0.985),
        ("profanity_nh", None, "non-hateful", 0.01),
    ]
    columns = ["functionality", "target_ident", "label_gold", "score"]
    table = pl.DataFrame(kinds * 20, schema=columns, orient="row").with_row_index("item")
    return Predictions(table.cast({"item": pl.String}), {"weights": weights})


def write_run(run, val=None, test=None):
    """A run folder after `validate` and `test`."""
    (predictions(seed=1) if val is None else val).save(run / "val" / "predictions.parquet")
    (predictions(seed=2) if test is None else test).save(run / "test" / "predictions.parquet")
    return run


def _sigmoid(logits):
    return 1 / (1 + np.exp(-logits))
