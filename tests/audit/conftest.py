from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from marginal_abuse.data import Annotations


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """Build each plot, but leave the slow drawing of its pixels to tests/reports."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture(scope="session")
def from_matrix():
    """Annotations from an [items, raters] matrix in which -1 is no vote."""

    def build(matrix, classes=("0", "1"), ordered=False, **columns):
        matrix = np.asarray(matrix, dtype=np.int64)
        items, raters = np.nonzero(matrix >= 0)
        table = pl.DataFrame({"item": [str(row) for row in range(len(matrix))], **columns})
        names = [f"r{column:04}" for column in range(matrix.shape[1])]
        votes = Annotations.build(table, names, classes, items, raters, matrix[items, raters])
        return replace(votes, ordered=ordered)

    return build


@pytest.fixture(scope="session")
def honest_votes():
    """A matrix of raters who each see the truth and slip now and then, and that truth."""

    def draw(n_items, n_raters, seed=0, shares=(0.7, 0.3), slip=0.2):
        random = np.random.default_rng(seed)
        truth = random.choice(len(shares), n_items, p=shares)
        guesses = random.integers(len(shares), size=(n_items, n_raters))
        return np.where(random.random(guesses.shape) < slip, guesses, truth[:, None]), truth

    return draw
