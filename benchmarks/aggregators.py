"""How accurate each aggregator is: against experts, on simulated crowds, and with few votes.

experts
    The share of labels that match the experts', on nine public sets without texts. Crowd workers
    labelled them, and Li, Rubinstein and Cohn collected them (yuan-li/truth-inference-at-scale on
    GitHub). A tie among k classes earns 1/k. The form of `bayesian` was chosen on these sets, so
    its figures are optimistic, and differences under 0.01 mean little.

simulated
    The same share on simulated crowds, as a mean over seeds. `simulate_crowd` says how each kind of
    crowd errs. The same kinds, with other seeds, helped to choose the form of `bayesian`.

with_text
    Each item of a public set keeps one, two or three random votes, and the majority of its other
    votes judges them; a tie there is positive. The score is PR AUC, as a mean over seeds, and for
    grades also over "at least this grade". "Shuffled texts" is `with_text` after the texts are
    dealt out to the wrong items. "Overturned" is the share of items on which it overturns the kept
    votes. It was designed on these sets, with another seed.

    CROWDLAB needs `pip install cleanlab`, and gets the out-of-fold predictions that `with_text`
    made. It takes no grades, and refuses data with one vote an item.
"""

import logging
import os
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.metrics import average_precision_score

from benchmarks.harness import command_line, print_table, vote_matrix, vote_turns
from marginal_abuse.aggregation import get_aggregator, hard_labels
from marginal_abuse.aggregation.base import overturned
from marginal_abuse.data import Annotations, load
from marginal_abuse.labelling import WithText
from marginal_abuse.tasks import Task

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
SETS = {
    "POPQUORN": ("popquorn", {"positive": [3, 4, 5]}),
    "MD-Agreement": ("md_agreement", {}),
    "HS-Brexit": ("hs_brexit", {}),
    "ConvAbuse": ("convabuse", {}),
    "POPQUORN, five grades": ("popquorn", {"grades": [1, 2, 3, 4, 5]}),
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


def print_accuracies(sets, methods):
    """Print each set's mean over its draws of (votes, truth), and then the means over the sets."""
    rows = {
        name: [np.mean([accuracy(get_aggregator(m), *draw) for draw in draws]) for m in methods]
        for name, draws in sets.items()
    }
    binary = [row for name, row in rows.items() if sets[name][0][0].is_binary]
    rows |= {
        f"Mean of the {len(binary)} binary sets": np.mean(binary, axis=0),
        f"Mean of all {len(rows)}": np.mean([*rows.values()], axis=0),
    }
    print_table(
        [{"Set": name} | dict(zip(methods, row, strict=True)) for name, row in rows.items()], ".4f"
    )


def crowdlab(votes, guesses):
    """CROWDLAB's probabilities. For yes/no, the quality of its label gives both of them."""
    if not (find_spec("cleanlab") and votes.is_binary and votes.n_votes > votes.n_items):
        return None
    from cleanlab.multiannotator import get_label_quality_multiannotator

    with warnings.catch_warnings(action="ignore"):
        found = get_label_quality_multiannotator(
            vote_matrix(votes), guesses, return_detailed_quality=False, return_annotator_stats=False
        )["label_quality"]
    quality = found["consensus_quality_score"].to_numpy()
    positive = np.where(found["consensus_label"] == 1, quality, 1 - quality)
    return np.c_[1 - positive, positive]


def few_votes(votes, n_votes, seed):
    """Return each method's PR AUC when an item keeps so many votes, or None if it cannot run."""
    kept = votes.select_votes(vote_turns(votes, np.random.default_rng(seed)) < n_votes)
    others = votes.class_counts() - kept.class_counts()
    judged = others.sum(axis=1) > 0
    truth = hard_labels(others[judged].astype(float), ordered=True)

    def pr_auc(probabilities):
        pairs = (
            (decision.labels(truth), decision.scores(probabilities[judged]))
            for decision in Task.of(votes).decisions
        )
        return np.mean([average_precision_score(*pair) for pair in pairs])

    shuffled = kept.with_items(kept.items.with_columns(pl.col("text").shuffle(seed)))
    model = WithText().fit(kept)
    labels = {
        "majority": kept.class_shares(),
        "bayesian": model.crowd.predict_proba(kept),
        "CROWDLAB": crowdlab(kept, model.guesses(kept)),
        "with_text": model.predict_proba(kept),
        "Shuffled texts": WithText().fit(shuffled).predict_proba(shuffled),
    }
    areas = {name: None if each is None else pr_auc(each) for name, each in labels.items()}
    return areas | {"Overturned": overturned(kept, labels["with_text"]).mean()}


def experts(
    folder: Path | None = None,
    methods: tuple[str, ...] = ("majority", "dawid_skene", "snorkel", "flyingsquid", "bayesian"),
):
    """Accuracy against the experts' labels on public sets.

    Args:
        folder: It holds a folder for each set, with label.csv (item, worker, label) and truth.csv
            (item, truth). By default, $MARGINAL_ABUSE_DATA/gold.
        methods: The aggregators to compare.
    """
    folder = folder or Path(os.environ.get("MARGINAL_ABUSE_DATA", ""), "gold")
    sets = {
        path.parent.name: [read_gold(path.parent)] for path in sorted(folder.glob("*/truth.csv"))
    }
    if not sets:
        raise SystemExit(f"No folder in {folder} has a truth.csv. Give --folder.")
    print_accuracies(sets, methods)


def simulated(
    methods: tuple[str, ...] = ("majority", "dawid_skene", "bayesian"),
    seeds: tuple[int, ...] = (10, 11, 12),
):
    """Accuracy on simulated crowds."""
    sets = {name: [simulate_crowd(*shape, s) for s in seeds] for name, shape in CROWDS.items()}
    print_accuracies(sets, methods)


def with_text(sets: tuple[str, ...] = tuple(SETS), seeds: tuple[int, ...] = (1, 2, 3)):
    """`with_text` against the vote, `bayesian` and cleanlab's CROWDLAB, with few votes an item."""
    logging.disable(logging.WARNING)

    def rows(name):
        path, settings = SETS[name]
        votes = load(path, **settings)
        for n_votes in range(1, min(4, int(np.median(votes.votes_per_item())))):
            means = pl.DataFrame([few_votes(votes, n_votes, seed) for seed in seeds]).mean()
            yield {"Set": name, "Votes kept": n_votes} | means.row(0, named=True)

    print_table(row for name in sets for row in rows(name))


EXPERIMENTS = [experts, simulated, with_text]

if __name__ == "__main__":
    command_line(*EXPERIMENTS)
