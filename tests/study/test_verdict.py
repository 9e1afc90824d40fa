import pytest

from marginal_abuse.study.verdict import decide, headline


def row(val, gain=None, margin=0.01):
    ends = (None, None) if margin is None or gain is None else (gain - margin, gain + margin)
    return {
        "val": {"pr_auc": {"mean": val}},
        "test": {"pr_auc": {"mean": 0.7 + (gain or 0)}},
        "versus_baseline": {"pr_auc": {"value": gain, "low": ends[0], "high": ends[1]}},
    }


@pytest.mark.parametrize(
    ("others", "recommended", "words"),
    [
        ({"a": row(0.8, 0.05)}, "a", "Switch to a"),
        ({"a": row(0.8, 0.005)}, "majority", "could be luck"),
        ({"a": row(0.8, -0.05)}, "majority", "no better on the test items"),
        ({"a": row(0.8, 0.05, margin=None)}, "majority", "one seed cannot tell"),
        ({"a": row(0.7, 0.05)}, "majority", "no other method did better"),
        # The test split never chooses: b wins there, and is not recommended.
        ({"a": row(0.8, 0.0), "b": row(0.75, 0.2)}, "majority", "a led on validation"),
        ({"a": row(0.8, 0.05), "b": row(0.75, 0.2)}, "a", "Switch to a"),
        ({}, None, "No verdict"),
    ],
)
def test_validation_chooses_and_the_test_split_only_confirms(others, recommended, words):
    verdict = decide(others | {"majority": row(0.7)}, "majority", "pr_auc")
    assert verdict["recommended"] == recommended
    assert words in verdict["sentence"]


def test_several_data_sets_share_one_sentence():
    verdicts = {
        name: decide({"majority": row(0.7), "a": row(0.8, gain)}, "majority", "pr_auc")
        for name, gain in (("x", 0.0), ("y", 0.1), ("z", 0.0))
    }
    assert headline(verdicts) == "Keep majority vote on x and z; switch to a on y."
