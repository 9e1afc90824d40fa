import pytest
from scipy import stats

from marginal_abuse.study.statistics import Gain, decide


def verdict(gains, margin=0.02, validation=None, metric="pr_auc"):
    def gain(value):
        if margin is None:
            return Gain(value)
        return Gain(
            value, value - margin, value + margin, 2 * stats.norm.sf(1.96 * abs(value) / margin)
        )

    sign = -1 if metric == "cross_entropy" else 1
    figures = {"majority": 0.7} | {name: 0.7 + sign * value for name, value in gains.items()}
    validation = validation and {"majority": 0.7} | validation
    found = {name: gain(value) for name, value in gains.items()}
    return decide("majority", metric, figures, found, 1000, validation, 1000)


@pytest.mark.parametrize("metric", ["pr_auc", "cross_entropy"])
@pytest.mark.parametrize(
    ("gains", "margin", "recommended", "sureness", "decision"),
    [
        ({"a": 0.01, "b": 0.05}, 0.02, "b", "confirmed", "switch"),
        ({"a": 0.015}, 0.02, "a", "likely", "keep"),
        ({"a": 0.042}, 0.11, "a", "too little data to tell", "keep"),
        ({"a": 0.3}, None, "a", "too little data to tell", "keep"),
        ({"a": 0.001, "b": -0.1}, 0.002, "majority", "no difference that matters", "keep"),
        ({"a": -0.002, "b": -0.1}, 0.02, "majority", "too little data to tell", "keep"),
        ({"a": -0.04, "b": -0.1}, 0.06, "majority", "likely", "keep"),
        ({"a": -0.03, "b": -0.1}, 0.02, "majority", "confirmed", "keep"),
        ({}, 0.02, None, None, "unknown"),
    ],
)
def test_the_best_bet_is_recommended_however_sure_it_is(
    gains, margin, recommended, sureness, decision, metric
):
    found = verdict(gains, margin, metric=metric)
    assert (found.recommended, found.sureness, found.decision) == (
        recommended,
        sureness,
        decision,
    )
    assert found.gain == (recommended and gains.get(recommended, 0))


@pytest.mark.parametrize(
    ("gains", "validation", "recommended"),
    [
        ({"a": 0.005, "b": 0.015}, {"a": 0.8, "b": 0.75}, "a"),
        ({"a": 0.03, "b": 0.2}, {"a": 0.8, "b": 0.75}, "a"),
        ({"a": 0.005, "b": 0.2}, {"a": 0.8, "b": 0.75}, "b"),  # its gain alone is confirmed
        ({"a": 0.015}, {"a": 0.695}, "a"),
        ({"a": 0.005}, {"a": 0.6}, "majority"),
    ],
)
def test_on_one_split_the_validation_items_pick_the_rival(gains, validation, recommended):
    assert verdict(gains, validation=validation).recommended == recommended


def test_an_open_question_says_how_many_more_items_would_settle_it():
    # To halve the interval takes four times the items.
    assert verdict({"a": 0.02}, margin=0.04).more_items == 3000
    assert verdict({"a": 0.05}, margin=0.04).more_items is None


def test_data_sets_with_the_same_verdict_share_a_clause(lab):
    data = [{"name": name, "path": f"simulated:n_items={900 + i}"} for i, name in enumerate("xy")]
    lab.configure({"majority": 3.0, "worse": 0.3}, data=data)
    said = lab.compare().out
    assert lab.summary()["verdict"] == "Use majority vote on x and y (confirmed)."
    assert said.count("Keep majority vote: it beats every other method") == 2
