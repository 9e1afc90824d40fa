"""A model that normalises and reads sentences gives the scores that it gave. The data is simulated.

v6/scores.csv is what its bundle gave for some disguised, empty and long texts.
"""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

from marginal_abuse.evaluation.disguises import DISGUISES
from marginal_abuse.serving import Scorer

STORED = Path(__file__).parent / "v6"


@pytest.mark.parametrize("name", ["bundle", "best.ckpt"])
def test_disguised_texts_score_as_they_did(name):
    stored = pl.read_csv(STORED / "scores.csv")
    scores = Scorer.load(STORED / name).predict(stored)
    np.testing.assert_allclose(scores["score"], stored["score"], rtol=1e-4)
    assert scores["n_windows"].equals(stored["n_windows"])


def test_an_earlier_bundle_still_reads_a_text_as_it_is_written():
    tokenizer = Scorer.load(STORED.parent / "v1/bundle").bundle.tokenizer
    text = DISGUISES["bold"]("Nice day. You idiot")
    assert tokenizer.parts(text) == [text]
