import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from polars.testing import assert_frame_equal

from marginal_abuse.audit import audit
from marginal_abuse.data import Annotations, filter_raters, load, simulate


def test_the_queue_puts_thin_ties_before_huge_ties_and_sure_items(from_matrix):
    matrix = np.full((4, 5000), -1)
    matrix[0, :5], matrix[1], matrix[2, :2], matrix[3, :5] = (
        1,
        [0, 1] * 2500,
        [0, 1],
        [0, 0, 0, 1, 1],
    )
    items = audit(from_matrix(matrix), methods=()).items
    assert items["item"].to_list()[:2] == ["2", "3"]
    assert items["priority"][2] < items["priority"][1] / 10
    assert items.row(0, named=True)["label"] == "1"
    assert items.select("n_votes", "n_agreeing").row(1) == (5, 3)


def test_the_queue_leads_with_wrong_labels_and_ignores_flagged_votes():
    crowd = simulate(n_spammers=6)
    items = audit(crowd.annotations, methods=()).items
    truth = dict(zip(crowd.annotations.items["item"], map(str, crowd.truth), strict=True))
    wrong = (items["label"] != items["item"].replace_strict(truth)).to_numpy()
    assert wrong[:200].mean() > 5 * wrong.mean()
    assert items["n_flagged"][:200].mean() > 1.5 * items["n_flagged"].mean()


def test_filter_costs_are_those_of_the_filter_on_the_training_split(caplog):
    votes = simulate(n_items=600, n_raters=120, votes_per_item=2, skew=1.5).annotations
    votes = votes.with_items(
        votes.items.with_columns(split=np.array(["train", "train", "test"] * 200))
    )
    costs = audit(votes, methods=()).summary["filters"]["costs"]
    assert "The rater filter" not in caplog.text
    training = votes.select_split("train")
    before = dict(zip(training.items["item"], training.positive_share() >= 0.5, strict=True))
    possible = [cost for cost in costs if cost["raters_kept"]]
    assert {cost["kind"] for cost in possible} == {"min_rater_votes", "top_raters"}
    for cost in possible:
        name = "top_k" if cost["kind"] == "top_raters" else "min_votes"
        kept = filter_raters(training, **{name: cost["value"]})
        after = zip(kept.items["item"], kept.positive_share() >= 0.5, strict=True)
        assert cost["raters_kept"] == kept.n_raters
        assert cost["votes_lost"] == training.n_votes - kept.n_votes
        assert cost["items_lost"] == training.n_items - kept.n_items
        assert cost["labels_changed"] == sum(before[item] != label for item, label in after)


@pytest.mark.parametrize("seed", range(3))
def test_renaming_the_raters_changes_nothing(seed):
    votes = simulate(n_items=500, n_raters=15, n_spammers=2, seed=seed).annotations
    names = [f"x{n}" for n in np.random.default_rng(seed).permutation(votes.n_raters)]
    indices = (votes.item_index, votes.rater_index, votes.label_index)
    renamed = Annotations.build(votes.items, names, votes.classes, *indices)
    first, second = audit(votes, methods=()), audit(renamed, methods=())
    back = second.raters["rater"].replace_strict(names, list(votes.raters))
    assert_frame_equal(first.raters.sort("rater"), second.raters.with_columns(back).sort("rater"))
    assert_frame_equal(first.items, second.items)


# The garbage collector may come upon another test's open file at any moment, and warn of it here.
@pytest.mark.filterwarnings("error", "default::ResourceWarning", "default::pytest.PytestWarning")
@given(
    matrix=arrays(np.int64, array_shapes(min_dims=2, max_dims=2), elements=st.integers(-1, 2)),
    classes=st.sampled_from(["a", "01", "abc"]),
    copies=st.sampled_from([1, 40]),
    ordered=st.booleans(),
)
def test_any_small_table_gives_strict_json_and_a_row_for_everything(
    from_matrix, matrix, classes, copies, ordered
):
    matrix = np.tile(np.minimum(matrix, len(classes) - 1), (copies, 1))
    matrix[:, 0] = matrix[:, 0].clip(0)
    votes = from_matrix(matrix, classes=tuple(classes), ordered=ordered)
    result = audit(votes, methods=["majority"])
    assert json.loads(json.dumps(result.summary, allow_nan=False))["n_votes"] == (matrix >= 0).sum()
    assert (len(result.raters), len(result.items)) == (votes.n_raters, votes.n_items)
    assert result.items["doubt"].is_between(0, 1).all()
    assert result.raters["skill"].null_count() == 0


def test_no_table_of_rater_pairs_is_built(from_matrix):
    votes = from_matrix(np.random.default_rng(0).integers(2, size=(35, 5000)))
    tracemalloc.start()
    result = audit(votes, methods=())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result.summary["votes_per_item"]["max"] == 5000
    assert peak < 5000 * 5000 * 4


def test_md_agreement_is_described_as_its_files_are(real_data):
    train, _, test = audit(load("md_agreement"), methods=()).summary["splits"]
    assert (train["n_items"], train["n_votes"], train["n_raters"]) == (6592, 32960, 670)
    assert train["n_one_class_raters"] == 87
    assert (test["n_raters"], test["n_unseen_raters"]) == (246, 148)


@pytest.mark.parametrize(
    ("n_items", "share", "level", "headline"),
    [
        (5, 0.05, "note", "Too few votes differ to measure agreement"),
        (500, 0.05, "problem", "Raters agree on the usual answer, but rarely on the exceptions"),
        (500, 0.5, "problem", "Raters barely agree"),
    ],
)
def test_a_low_alpha_is_called_what_it_is(from_matrix, n_items, share, level, headline):
    matrix = np.random.default_rng(0).permutation(4 * n_items) < share * 4 * n_items
    findings = audit(from_matrix(matrix.reshape(-1, 4)), methods=()).summary["findings"]
    [found] = [finding for finding in findings if finding["topic"] == "agreement"]
    assert (found["level"], found["headline"]) == (level, headline)


def test_one_rater_is_not_plural(from_matrix, tmp_path):
    result = audit(from_matrix([[0], [1]]), [], out=tmp_path)
    assert "2 votes by 1 rater on 2 items" in repr(result)
    assert "1 raters" not in (tmp_path / "report.html").read_text()
