import numpy as np
import polars as pl
import pytest

from marginal_abuse.data import Annotations, simulate


@pytest.fixture(scope="session")
def votes_of():
    """Build annotations from (item, rater, class position) rows."""

    def build(rows, classes=("0", "1")):
        items, raters, labels = zip(*rows, strict=True)
        ids, items = np.unique(list(map(str, items)), return_inverse=True)
        names, raters = np.unique(list(map(str, raters)), return_inverse=True)
        table = pl.DataFrame({"item": ids.tolist()})
        return Annotations.build(table, names.tolist(), classes, items, raters, np.array(labels))

    return build


@pytest.fixture(scope="session")
def crowd_of(votes_of):
    """Draw votes from [raters, class, vote] confusion matrices. Gives annotations and truth."""

    def draw(confusion, prior, n_items, n_votes, seed=0):
        random = np.random.default_rng(seed)
        truth = random.choice(len(prior), n_items, p=prior)
        raters = random.random((n_items, len(confusion))).argsort()[:, :n_votes].ravel()
        items = np.arange(n_items).repeat(n_votes)
        chances = np.asarray(confusion)[raters, truth[items]].cumsum(axis=1)
        labels = (random.random((len(items), 1)) > chances).sum(axis=1)
        rows = zip(items, (f"r{rater:04}" for rater in raters), labels, strict=True)
        return votes_of(rows, tuple(map(str, range(len(prior))))), truth

    return draw


@pytest.fixture(scope="session")
def small():
    return simulate(n_items=300, n_raters=12, n_spammers=2).annotations
