from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

from marginal_abuse.aggregation import Bayesian, LabelModel, MajorityVote, aggregate, hard_labels
from marginal_abuse.aggregation.bayesian import RaterPrior, weighted_vote
from marginal_abuse.errors import UserError


def coins(*accuracies):
    return [[[one, 1 - one], [1 - one, one]] for one in accuracies]


def subtype_weight(votes):
    return Bayesian().fit(votes).shares[1].sum()


def labels_of(aggregator, votes):
    return hard_labels(aggregator.fit(votes).predict_proba(votes), votes.ordered)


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
    assert (found == truth).mean() > (voted == truth).mean() + 0.03


def test_raters_who_only_flag_or_only_clear_leave_the_vote_alone(votes_of):
    rows = [(item, rater, 1) for item in range(3) for rater in "ab"]
    rows += [(item, rater, 0) for item in range(3, 12) for rater in "cd"]
    votes = votes_of([*rows, (10, "a", 1), (11, "b", 1)])
    assert_allclose(Bayesian().fit(votes).predict_proba(votes), votes.class_shares())


def test_no_class_swallows_the_other_when_habits_explain_the_votes(crowd_of):
    clears, flags = [[0.98, 0.02]] * 2, [[0.25, 0.75], [0.15, 0.85]]
    votes, _ = crowd_of([clears] * 40 + [flags] * 160, [0.3, 0.7], 2000, 3)
    result = aggregate(Bayesian(), votes)
    assert (hard_labels(result.probabilities) == votes.majority()).all()
    assert [alarm.kind for alarm in result.alarms] == ["fallback"]


def test_single_votes_are_taken_as_they_are(crowd_of):
    votes, _ = crowd_of(coins(0.9, 0.8, 0.6), [0.8, 0.2], 300, 1)
    assert_allclose(Bayesian().fit(votes).predict_proba(votes), votes.class_shares())


@pytest.mark.parametrize("seed", range(2))
def test_raters_with_a_favourite_class_do_not_take_over(seed, crowd_of):
    random = np.random.default_rng(seed)
    skill = np.repeat([0.75, 0], [16, 14])[:, None, None]
    favourites = random.dirichlet(np.full(8, 0.2), (30, 1))
    votes, truth = crowd_of(skill * np.eye(8) + (1 - skill) * favourites, [1 / 8] * 8, 600, 4, seed)
    found, voted = (labels_of(one, votes) == truth for one in (Bayesian(), MajorityVote()))
    assert found.mean() > voted.mean() + 0.1


def test_a_spare_class_does_not_become_the_hard_items(votes_of):
    """Raters answer "unsure" more often on hard items, though no item truly is "unsure"."""
    random = np.random.default_rng(0)
    truth, hard = (random.random(2000) < 0.8).astype(int), random.beta(0.7, 2, (2000, 1))
    logits = np.eye(3)[truth] * 5 * (1 - hard) ** 2 + np.eye(3)[2] * (4 * hard - 3)
    matrix = (logits[:, None] + random.gumbel(size=(2000, 5, 3))).argmax(axis=2)
    votes = votes_of(((*at, vote) for at, vote in np.ndenumerate(matrix)), ("no", "yes", "unsure"))
    found, voted = (labels_of(one, votes) == truth for one in (Bayesian(), MajorityVote()))
    assert found.mean() > voted.mean() - 0.01


def test_the_prior_finds_each_raters_skill_and_habit():
    rows = [[[90, 10], [10, 90]], [[50, 50], [50, 50]], [[97, 3], [97, 3]]]
    counts, prior = 100.0 * np.array(rows)[:, :, None], RaterPrior(3, 2)
    for _ in range(30):
        found = prior.update(counts)
    assert_allclose(found, counts / 10_000, atol=0.01)


def test_the_weighted_vote_breaks_a_tie_for_the_better_rater(votes_of):
    rows = [(item, rater, item % 3) for item in range(30) for rater in "ab"]
    rows += [(item, "c", 0) for item in range(30)]
    votes = votes_of([*rows, (30, "a", 0), (30, "c", 2), (31, "a", 0), (31, "b", 2)], tuple("xyz"))
    assert weighted_vote(votes)[30].round().tolist() == [1, 0, 0]
    spread = votes_of([(0, "a", 0), (0, "b", 1), (0, "c", 2)], tuple("xyz"))
    assert weighted_vote(replace(spread, ordered=True)).round().tolist() == [[0, 1, 0]]


def test_a_model_stored_without_a_vote_weight_gives_the_vote_none(small):
    model = Bayesian().fit(small)
    state = model.state()
    assert state["init_args"].pop("vote_weight") == 0
    assert_allclose(LabelModel.from_state(state).predict_proba(small), model.predict_proba(small))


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
