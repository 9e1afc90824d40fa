import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

from marginal_abuse.aggregation import Bayesian, LabelModel, MajorityVote, hard_labels
from marginal_abuse.errors import UserError


def coins(*accuracies):
    return [[[one, 1 - one], [1 - one, one]] for one in accuracies]


def subtype_weight(votes):
    return Bayesian().fit(votes).shares[1].sum()


def test_five_right_answers_do_not_make_a_rater_perfect(crowd_of, votes_of):
    crowd, truth = crowd_of(coins(*[0.75] * 8), [0.5, 0.5], 500, 5)
    rows = [*np.c_[crowd.item_index, crowd.rater_index, crowd.label_index]]
    votes = votes_of(rows + [(item, "new", truth[item]) for item in range(5)])
    table = Bayesian().fit(votes).rater_table(votes)
    assert 0.75 < table.filter(pl.col("rater") == "new")["accuracy"].item() < 0.87


def test_subtypes_count_only_when_raters_err_on_the_same_items(crowd_of, votes_of):
    crowd, truth = crowd_of(coins(*[0.9] * 9), [0.5, 0.5], 2000, 9)
    assert subtype_weight(crowd) < 0.1
    random = np.random.default_rng(0)
    matrix = crowd.label_index.reshape(-1, 9).copy()
    matrix[:600] = random.random((600, 9)) < 0.4 + 0.2 * truth[:600, None]  # hard items
    votes = votes_of((*at, vote) for at, vote in np.ndenumerate(matrix))
    assert subtype_weight(votes) > 0.9


def test_learns_a_bias_that_the_whole_crowd_shares(crowd_of):
    confusion = [[[0.9, 0.05, 0.05], [0.5, 0.45, 0.05], [0.1, 0.1, 0.8]]] * 60
    votes, truth = crowd_of(confusion, [1 / 3] * 3, 2000, 7)
    found, voted = (
        hard_labels(a.fit(votes).predict_proba(votes)) for a in (Bayesian(), MajorityVote())
    )
    assert (found == truth).mean() > (voted == truth).mean() + 0.05


def test_gold_stays_fixed_against_unanimous_votes(small):
    row = int(np.argmax(small.positive_share()))
    model = Bayesian(gold={small.items["item"][row]: "0"}).fit(small)
    assert LabelModel.from_state(model.state()).predict_proba(small)[row].tolist() == [1, 0]


def test_gold_teaches_the_model_that_the_majority_is_wrong(crowd_of):
    votes, truth = crowd_of(coins(0.9, 0.9, 0.2, 0.2, 0.2), [0.5, 0.5], 600, 5)
    gold = {str(item): str(truth[item]) for item in range(300)}
    without, taught = (Bayesian(one).fit(votes).predict_proba(votes) for one in (None, gold))
    assert (hard_labels(without) == truth)[300:].mean() < 0.2
    assert (hard_labels(taught) == truth)[300:].mean() > 0.9


def test_gold_names_its_split_where_ids_restart(votes_of, tmp_path):
    votes = votes_of((item, rater, 0) for item in range(2) for rater in "ab")
    votes = votes.with_items(pl.DataFrame({"item": ["1", "1"], "split": ["train", "val"]}))
    with pytest.raises(UserError, match="more than one split"):
        Bayesian(gold={"1": "1"}).fit(votes)
    path = tmp_path / "gold.csv"
    path.write_text("item,split,label\n1,dev,1\n")
    probabilities = Bayesian(gold=str(path)).fit(votes).predict_proba(votes)
    assert probabilities[0, 1] < 1
    assert_allclose(probabilities[1], [0, 1])
