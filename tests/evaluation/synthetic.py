"""Simulated predictions, as `validate`, `test` and `predict` store them."""

import numpy as np
import polars as pl

from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.tasks import Binary, Classes, Grades, dotted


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
    """A run folder after `validate` and `test`. Ids that the test items have too get a `v`."""
    val = predictions(seed=1) if val is None else val
    test = predictions(seed=2) if test is None else test
    if set(val.table["item"]) & set(test.table["item"]):
        val = val.with_columns(item="v" + val.table["item"])
    val.save(run / "val" / "predictions.parquet")
    test.save(run / "test" / "predictions.parquet")
    return run


def _sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


SEVERITY, TOPIC = Grades(("none", "low", "high")), Classes(("faith", "race", "sex"))


def answers(task, n_items=600, seed=0, noise=0.8, shift=-1.0):
    """The columns of one question of any kind, on which five raters vote."""
    if isinstance(task, Binary):
        return predictions(n_items, seed, noise, shift).table.drop("item", "text", "forum", "about")
    rng = np.random.default_rng(seed)
    shape = (n_items, 1 if task.ordered else task.n_logits)
    logits = 2.5 * rng.normal(size=shape) + shift + 1 - 1.5 * np.arange(task.n_logits)
    below = task.link(logits).cumsum(axis=1)[:, None, :-1]
    votes = (rng.random((n_items, 5, 1)) > below).sum(axis=2)
    shares = np.eye(len(task.classes))[votes].mean(axis=1)
    return pl.DataFrame(
        {
            **task.columns(task.link(logits + noise * rng.normal(size=shape))),
            "label": task.decide(shares),
            **{f"share_{name}": shares[:, k] for k, name in enumerate(task.classes)},
            "n_votes": np.full(n_items, 5),
            "raters": [[f"r{rater}" for rater in range(5)]] * n_items,
            "votes": votes.tolist(),
        }
    )


def asked(tasks, n_items=600, seed=0, noise=0.8, shifts=None, skipped=None, **metadata):
    """Predictions for these questions. `skipped` gives the share of items that lack an answer."""
    table = predictions(n_items, seed).table.select("item", "text", "forum", "about")
    for number, (name, task) in enumerate(tasks.items()):
        own = answers(task, n_items, 100 * seed + number, noise, (shifts or {}).get(name, -1.0))
        kept = pl.int_range(n_items) >= n_items * (skipped or {}).get(name, 0)
        votes = pl.col("^(label|soft_label|share_.*|n_votes|raters|votes)$")
        own = own.with_columns(pl.when(kept).then(votes))
        table = table.hstack(own.rename({column: dotted(name, column) for column in own.columns}))
    questions = {name: task.state() for name, task in tasks.items()}
    about = {"weights": "abc", "method": "majority", "questions": questions}
    return Predictions(table, about | metadata)
