import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from marginal_abuse.evaluation.metrics import compute_metrics
from marginal_abuse.stats.bootstrap import resample_weights
from marginal_abuse.stats.metrics import Ranking
from tests.evaluation.synthetic import scored

ROWS = st.lists(st.tuples(st.integers(0, 1), st.integers(0, 10), st.integers(0, 3)), max_size=30)


def columns(rows):
    """Labels of both classes, scores with many ties, and weights."""
    labels, scores, weights = np.array([(0, 5, 1), (1, 5, 1), *rows]).T
    return labels, scores / 10, weights


@given(ROWS)
def test_metrics_equal_scikit_learns(rows):
    labels, scores, _ = columns(rows)
    found = compute_metrics(scored(labels, scores))
    assert found["roc_auc"] == pytest.approx(reference.roc_auc_score(labels, scores))
    assert found["pr_auc"] == pytest.approx(reference.average_precision_score(labels, scores))
    assert found["f1"] == pytest.approx(reference.f1_score(labels, scores >= 0.5))
    assert found["accuracy"] == pytest.approx(reference.accuracy_score(labels, scores >= 0.5))
    assert found["cross_entropy"] == pytest.approx(reference.log_loss(labels, scores))


@given(ROWS)
def test_weights_equal_repeating_the_items(rows):
    labels, scores, weights = columns(rows)
    found = Ranking(labels, scores).aucs(weights[None].astype(float))
    repeated = labels.repeat(weights), scores.repeat(weights)
    assert found["roc_auc"][0] == pytest.approx(reference.roc_auc_score(*repeated))
    assert found["pr_auc"][0] == pytest.approx(reference.average_precision_score(*repeated))


def test_cross_entropy_is_against_the_share_of_votes():
    found = compute_metrics(scored([1], [0.8], soft_label=[0.6]))
    assert found["cross_entropy"] == pytest.approx(-0.6 * np.log(0.8) - 0.4 * np.log(0.2))


@pytest.mark.parametrize("label", [0, 1])
def test_one_class_has_no_auc(label):
    found = compute_metrics(scored([label, label], [0.2, 0.7]))
    assert (found["roc_auc"], found["pr_auc"]) == (None, None)


@pytest.mark.parametrize("scores", [[1e-12, 2e-12], [1 - 2e-12, 1 - 1e-12]])
def test_extreme_scores_keep_their_order(scores):
    assert compute_metrics(scored([0, 1], scores))["roc_auc"] == 1


def test_each_resample_draws_as_many_items_as_there_are():
    weights = np.vstack(list(resample_weights(np.arange(3000), 200)))
    assert weights.shape == (200, 3000)
    assert (weights.sum(axis=1) == 3000).all()
    assert (weights == 0).mean() == pytest.approx(np.exp(-1), abs=0.005)


def test_the_calibrator_needs_numpy_alone_and_evaluation_no_torch():
    code = """
import sys
import marginal_abuse.stats.calibration
assert not {"scipy", "polars", "sklearn", "matplotlib"} & set(sys.modules)
import marginal_abuse.shipping
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
