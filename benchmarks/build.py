"""What `build` gives with its defaults on public data, and what that costs.

    python -m benchmarks.build quality md_agreement --items 1500 --draws "[3,4]"
    python -m benchmarks.build quality md_agreement --minutes 60
    python -m benchmarks.build germs

`build` plans by the clock, so run this on an idle machine. Each build starts with an empty cache of
features and with its encoders downloaded. A result that is already in --out is printed again.
"""

import json
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.metrics import average_precision_score, precision_score, recall_score

from benchmarks.harness import PROGRAM, command_line, measure, print_table, remembered, vote_table
from marginal_abuse.data import load
from marginal_abuse.serving import Scorer
from marginal_abuse.stats.metrics import cross_entropy, js_distance

ACTIONS = [
    {"name": "precision 80", "precision": 0.8},
    {"name": "precision 70", "precision": 0.7},
    {"name": "recall 90", "recall": 0.9},
]
POWERS, FLOORS = (1, 1.25, 1.5, 2, 3), np.arange(0, 0.55, 0.05)


def sample(name, items, draw):
    """Return (so many random training items, or all that are not tested; the test items)."""
    votes = load(name)
    test = votes.select_split("test")
    if items is None:
        return votes.select_items((votes.items["split"] != "test").to_numpy()), test
    train = votes.select_split("train")
    return train.select_items(np.random.default_rng(draw).permutation(train.n_items) < items), test


def figures(test, scores):
    """Return the PR AUC against the majority, and the cross-entropy against the votes' shares."""
    return {
        "PR AUC": average_precision_score(test.majority(), scores),
        "cross-entropy": cross_entropy(test.positive_share(), np.asarray(scores)),
    }


def with_mean(rows):
    """Return the draws' rows and, if there are several, the mean of the figures that all have."""
    keys = [key for key in rows[0] if all(isinstance(row.get(key), float) for row in rows)]
    mean = {"draw": "mean"} | {key: np.mean([row[key] for row in rows]) for key in keys}
    return [*rows, mean] if len(rows) > 1 else rows


def measured_build(labels, out, *flags):
    """Run the command, and return what it shipped and what that cost."""
    with tempfile.TemporaryDirectory() as cache:
        command = [*PROGRAM, "build", labels, "--out", out, *flags]
        cost = measure(command, {"MARGINAL_ABUSE_CACHE": cache})
    out.with_suffix(".log").write_text(cost.output)
    built = json.loads((out / "build.json").read_text())
    return {
        "model": f"{built['encoder']} ({built['kind']}, {built['speed']['backend']})",
        "minutes": cost.seconds / 60,
        "CPU minutes": cost.cpu_seconds / 60,
        "peak GB": cost.gigabytes,
    }


def tested_build(train, test, out, minutes):
    """Build from `train`, and return the bundle's figures on `test`, which `build` never sees."""
    out.parent.mkdir(parents=True, exist_ok=True)
    labels, actions = out.with_suffix(".csv"), out.with_suffix(".yaml")
    items = train.items.select("text", item=pl.concat_str("split", "item", separator="-"))
    vote_table(train, items).write_csv(labels)
    actions.write_text(json.dumps(ACTIONS))
    row = measured_build(labels, out, "--actions", actions, "--minutes", minutes)
    scorer = Scorer.load(out)
    scores = scorer.table(test.items["text"])
    row |= figures(test, scores["score"])
    for action in scorer.bundle.actions:
        if action["threshold"] is not None:
            pair = test.majority(), scores["probability"] >= action["threshold"]
            row[action["name"]] = f"{precision_score(*pair):.1%}, {recall_score(*pair):.1%}"
    return row


def quality(
    name: str,
    items: int | None = None,
    draws: tuple[int, ...] = (0,),
    minutes: float = 20,
    out: Path = Path("runs/builds"),
):
    """Build from a yes/no set, and measure the bundle on the published test split.

    Each action's cell has its precision and recall there, if it got a threshold.

    Args:
        name: A named set.
        items: How many random training items to build from. By default, all but the test split.
        draws: The seeds that draw those items.
        minutes: The time that `build` is given.
        out: Where the builds are kept.
    """
    rows = []
    for draw in draws:
        folder = out / f"{name}-{items or 'all'}-{draw}-{minutes:.0f}"
        build = partial(tested_build, *sample(name, items, draw), folder, minutes)
        rows.append({"draw": draw} | remembered(folder.with_suffix(".json"), build))
    print_table(with_mean(rows))


def decoded(shares, power, floor):
    """Return distributions that are sharpened by `power`, with shares under `floor` set to 0."""
    sharp = shares**power / (shares**power).sum(axis=1, keepdims=True)
    sharp[sharp < np.minimum(floor, sharp.max(axis=1, keepdims=True))] = 0
    return sharp / sharp.sum(axis=1, keepdims=True)


def distributions(run, split):
    """Return (predicted, raters') shares over the five grades, and over grade 0 and the rest."""
    table = pl.read_parquet(run / split / "predictions.parquet")
    grades = [table.select(f"^{prefix}_.*$").to_numpy() for prefix in ("p", "share")]
    return grades, [np.column_stack([each[:, 0], each[:, 1:].sum(axis=1)]) for each in grades]


def germs(out: Path = Path("runs/builds")):
    """Build from GerMS, and give the score of GermEval 2024's second subtask. Lower is better.

    That is the mean of two Jensen-Shannon distances in base 2 to the raters' shares: over the five
    grades, and over grade 0 against the rest. Most items are unanimous, so it rewards exact zeros.
    Each of the two distributions is therefore decoded, with the power and the floor that do best
    on the build's out-of-fold predictions.

    Args:
        out: Where the build is kept.
    """
    run = out / "germs"
    print_table([remembered(out / "germs.json", partial(measured_build, "germs", run))])
    splits = {split: distributions(run, split) for split in ("val", "test")}
    chosen = [
        min(product(POWERS, FLOORS), key=lambda way: js_distance(true, decoded(ours, *way)))
        for ours, true in splits["val"]
    ]
    print("\nThe chosen powers and floors:", np.round(chosen, 2).tolist())
    answers = {
        "Always grade 0": lambda ours, k: np.eye(ours.shape[1])[[0] * len(ours)],
        "The model's probabilities": lambda ours, k: ours,
        "Those, decoded": lambda ours, k: decoded(ours, *chosen[k]),
    }

    def score(answer, pairs):
        return np.mean([js_distance(true, answer(ours, k)) for k, (ours, true) in enumerate(pairs)])

    print_table(
        {"answer": name} | {split: score(answer, pairs) for split, pairs in splits.items()}
        for name, answer in answers.items()
    )


EXPERIMENTS = [quality, germs]

if __name__ == "__main__":
    command_line(*EXPERIMENTS)
