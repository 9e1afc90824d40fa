"""A bundle of version 5 gives the actions that it gave. The data is simulated.

v5 holds v2's model, with actions on three of its decisions. scores.parquet is what `score` gave for
the texts of v2/test/predictions.parquet.
"""

from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from marginal_abuse import UserError
from marginal_abuse.serving import Scorer, score

STORED = Path(__file__).parent / "v5"
TEXTS = pl.read_parquet(STORED.parent / "v2/test/predictions.parquet")["item", "text", "post"]


def test_the_bundle_gives_the_stored_actions():
    stored = pl.read_parquet(STORED / "scores.parquet")
    assert set(stored["action"]) == {"remove", "review", "allow"}
    assert_frame_equal(score(STORED / "bundle", TEXTS)[stored.columns], stored, abs_tol=1e-5)


def test_a_threshold_flags_no_decision_that_has_no_action():
    scorer = Scorer.load(STORED / "bundle", threshold=0)
    table = score(scorer, TEXTS)
    assert table["severity.at_least_2.flagged"].all()
    assert table["severity.at_least_3.flagged"].is_null().all()
    with pytest.raises(UserError, match=r"no threshold named 'severity\.at_least_3'"):
        scorer.threshold = {"severity.at_least_3": 0.5}


def test_an_earlier_bundle_gains_no_column():
    assert "action" not in score(STORED.parent / "v2/bundle", TEXTS)
