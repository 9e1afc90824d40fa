"""`probabilities` and `flags`, on the released bundles: one yes/no question, and a mix of kinds."""

from pathlib import Path

import numpy as np
import pytest

from marginal_abuse.errors import UserError
from marginal_abuse.serving import Scorer
from marginal_abuse.tasks import dotted

RELEASED = Path(__file__).parent.parent / "compatibility"
TEXTS = ["you are a fool", "", "have a good day", "so rude " * 40]


@pytest.fixture(params=["v1", "v2"])
def loaded(request):
    scorer = Scorer.load(RELEASED / request.param / "bundle")
    return scorer, TEXTS[::-1] if scorer.context else None


def test_they_are_the_tables_columns_in_the_order_of_the_thresholds(loaded):
    scorer, contexts = loaded
    table, probabilities = scorer.table(TEXTS, contexts), scorer.probabilities(TEXTS, contexts)
    names = [dotted(name, "probability") for name in scorer.thresholds]
    assert np.array_equal(probabilities, table[names].to_numpy().squeeze())

    middles = np.median(probabilities, axis=0)
    scorer.threshold = dict(zip(scorer.thresholds, np.atleast_1d(middles), strict=True))
    flags = scorer.flags(TEXTS, contexts)
    assert (flags.dtype, flags.mean()) == (bool, 0.5)
    assert np.array_equal(flags, probabilities >= middles)
    assert scorer.flags([], contexts and []).shape == (0, *flags.shape[1:])


def test_a_missing_threshold_is_not_taken_for_no(loaded):
    scorer, contexts = loaded
    scorer.threshold = {[*scorer.thresholds][-1]: None}
    with pytest.raises(UserError, match="no threshold"):
        scorer.flags(TEXTS, contexts)
    assert len(scorer.probabilities(TEXTS, contexts)) == len(TEXTS)
