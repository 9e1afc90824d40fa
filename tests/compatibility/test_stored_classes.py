"""A checkpoint of version 3 and a bundle of version 4 open whole.

v4 holds a tiny model on simulated data. Its question `named` has a harmless class, and `unnamed`
has the same classes with none. scores.csv is what `score` gave for v3-runs/texts.csv.
"""

from pathlib import Path

import polars as pl
from polars.testing import assert_frame_equal

from marginal_abuse.serving import Scorer, score

STORED = Path(__file__).parent / "v4"
TEXTS = STORED.parent / "v3-runs/texts.csv"


def test_the_bundle_and_the_checkpoint_give_the_stored_scores():
    stored = pl.read_csv(STORED / "scores.csv").drop("item")
    assert_frame_equal(score(STORED / "bundle", TEXTS)[stored.columns], stored, abs_tol=1e-5)
    raw = Scorer.load(STORED / "best.ckpt").predict(pl.read_csv(TEXTS))
    columns = pl.col(r"^\w+\.(score|predicted|p_.*)$")
    assert_frame_equal(raw.select(columns), stored.select(columns), abs_tol=1e-5)
