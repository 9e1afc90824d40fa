import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from sklearn.calibration import _sigmoid_calibration, calibration_curve

from marginal_abuse.errors import UserError
from marginal_abuse.stats.calibration import Calibrator
from marginal_abuse.stats.metrics import reliability
from tests.evaluation.synthetic import predictions


def test_the_fit_equals_scikit_learns_platt_scaling():
    run = predictions()
    found = Calibrator.fit(run.labels, run.scores)
    slope, intercept = _sigmoid_calibration(logit(run.scores), run.labels)
    assert (found.slope, found.intercept) == pytest.approx((-slope, -intercept), abs=1e-3)


def test_an_overconfident_model_gets_its_true_probabilities_back():
    rng = np.random.default_rng(0)
    truth = expit(rng.normal(size=20_000))
    scores = expit(3 * logit(truth) + 2)
    calibrator = Calibrator.fit((rng.random(len(truth)) < truth).astype(int), scores)
    assert np.abs(calibrator(scores) - truth).max() < 0.02


def test_scores_of_exactly_0_and_1_do_not_flatten_the_rest():
    scores = np.repeat([0, 0.2, 0.4, 0.6, 0.8, 1], 100)
    rates = np.repeat([0.05, 0.2, 0.4, 0.6, 0.8, 0.95], 100)
    labels = (np.tile(np.arange(100) / 100, 6) < rates).astype(int)
    assert np.abs(Calibrator.fit(labels, scores)(scores) - rates).max() < 0.05


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 20)), min_size=1, max_size=20))
def test_any_fit_is_monotone_and_survives_storage(rows):
    labels, scores = np.array(rows).T
    calibrator = Calibrator.fit(labels, scores / 20)
    calibrated = calibrator(np.linspace(0, 1, 101))
    assert (np.diff(calibrated) >= 0).all()
    assert 0 <= calibrated[0] < calibrated[-1] <= 1
    assert Calibrator.from_state(json.loads(json.dumps(calibrator.state()))) == calibrator


@pytest.mark.parametrize(
    "change", [{"slope": -1}, {"slope": None}, {"intercept": float("nan")}, {"format_version": 9}]
)
def test_a_damaged_state_is_refused(change):
    with pytest.raises(UserError, match="calibrator"):
        Calibrator.from_state(Calibrator().state() | change)


def test_reliability_equals_scikit_learns():
    run = predictions()
    found = reliability(run.labels, run.scores)
    rates, means = calibration_curve(run.labels, run.scores, n_bins=10)
    assert [row["positive_rate"] for row in found["bins"]] == pytest.approx(rates)
    counts = [row["n_items"] for row in found["bins"]]
    assert found["ece"] == pytest.approx(np.average(np.abs(rates - means), weights=counts))
