"""What holds for every aggregator."""

import doctest
import inspect
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from marginal_abuse.aggregation import (
    Bayesian,
    CrowdKit,
    DawidSkene,
    FlyingSquid,
    LabelModel,
    MajorityVote,
    Snorkel,
    aggregate,
    flyingsquid,
    get_aggregator,
    hard_labels,
    snorkel,
)
from marginal_abuse.data import simulate
from marginal_abuse.errors import UserError

OWN = ["snorkel", "flyingsquid", "bayesian"]
LEARNT = ["dawid_skene", *OWN]
ALL = ["majority", *LEARNT, "wawa"]


def fit_predict(method, votes, **settings):
    return get_aggregator(method, **settings).fit(votes).predict_proba(votes)


@pytest.mark.parametrize(
    "cls", [MajorityVote, DawidSkene, Snorkel, FlyingSquid, Bayesian, CrowdKit]
)
def test_docstring_example_runs(cls):
    (example,) = doctest.DocTestFinder(recurse=False).find(cls, globs={cls.__name__: cls})
    failed, tried = doctest.DocTestRunner().run(example)
    assert (failed, tried > 0) == (0, True)
    assert vars(cls()).keys() == inspect.signature(cls).parameters.keys()


def test_ties_are_positive_whatever_the_rounding():
    probabilities = np.array([[0.5, 0.5], [0.5 + 1e-16, 0.5 - 1e-16], [0.501, 0.499]])
    assert hard_labels(probabilities).tolist() == [1, 1, 0]
    assert hard_labels(np.array([[0.4, 0.4, 0.2]])).tolist() == [1]


def test_majority_vote_worked_example(votes_of):
    votes = votes_of([(1, "a", 1), (1, "b", 0), (2, "a", 0), (2, "b", 0), (2, "c", 1)])
    model = MajorityVote().fit(votes)
    assert_allclose(model.predict_proba(votes)[:, 1], [1 / 2, 1 / 3])
    assert model.rater_table(votes).rows() == [
        ("a", 2, 1.0, 1.0, 1.0),
        ("b", 2, 0.5, 0.0, 1.0),
        ("c", 1, 0.0, None, 0.0),
    ]


@pytest.mark.parametrize("method", LEARNT)
def test_recovers_rater_accuracies_at_ten_percent_prevalence(method):
    crowd = simulate(n_items=20_000, n_raters=15, prevalence=0.1, n_spammers=2, skew=0, seed=1)
    table = get_aggregator(method).fit(crowd.annotations).rater_table(crowd.annotations)
    assert (table["sensitivity"] - crowd.raters["sensitivity"]).abs().mean() < 0.04
    assert (table["specificity"] - crowd.raters["specificity"]).abs().mean() < 0.01


@pytest.mark.parametrize("method", LEARNT)
def test_beats_the_vote_on_four_classes(method, crowd_of):
    skill = np.linspace(0, 0.9, 12)[:, None, None]
    votes, truth = crowd_of(skill * np.eye(4) + (1 - skill) / 4, [0.4, 0.3, 0.2, 0.1], 3000, 5)
    voted, found = (hard_labels(fit_predict(name, votes)) == truth for name in ("majority", method))
    assert found.mean() > voted.mean() + 0.04


@pytest.mark.parametrize("method", LEARNT)
def test_finds_the_rater_who_answers_backwards(method, crowd_of):
    skill = np.array([0.85] * 6 + [0.1])[:, None, None]
    votes, _ = crowd_of(skill * np.eye(2) + (1 - skill) * (1 - np.eye(2)), [0.6, 0.4], 3000, 5)
    accuracy = get_aggregator(method).fit(votes).rater_table(votes)["accuracy"]
    assert_allclose(accuracy, skill.ravel(), atol=0.04)


@pytest.mark.parametrize("method", ALL)
def test_row_order_and_ids_change_nothing(method, small, votes_of):
    random = np.random.default_rng(0)
    items, raters = random.permutation(small.n_items), random.permutation(small.n_raters)
    rows = np.c_[items[small.item_index], raters[small.rater_index], small.label_index]
    renamed = votes_of(random.permutation(rows))
    assert_allclose(fit_predict(method, renamed)[items], fit_predict(method, small), atol=1e-8)


@pytest.mark.parametrize("method", ALL)
def test_stored_model_scores_new_items_and_unseen_raters(method, small, votes_of):
    model = get_aggregator(method).fit(small)
    state = model.state()
    assert json.loads(json.dumps(state, allow_nan=False)) == state
    restored = LabelModel.from_state(state)
    assert_array_equal(restored.predict_proba(small), model.predict_proba(small))

    batch = small.select_items(np.arange(small.n_items) < 2)
    assert_allclose(restored.predict_proba(batch), model.predict_proba(small)[:2])
    strangers = votes_of([(item, rater, item) for item in (0, 1) for rater in "xyz"])
    assert hard_labels(restored.predict_proba(strangers)).tolist() == [0, 1]
    assert restored.rater_table(strangers)["rater"].to_list() == ["x", "y", "z"]


@pytest.mark.parametrize("method", LEARNT)
def test_other_classes_are_refused(method, small):
    with pytest.raises(UserError, match="fitted on the classes '0', '1'"):
        get_aggregator(method).fit(small).predict_proba(replace(small, classes=("a", "b")))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "Upgrade"),
        ({"class_path": "antigravity.Model"}, "no marginal_abuse plug-in"),
        ({"class_path": "subprocess.Popen"}, "not a subclass"),
        ({"init_args": {"other": 1}}, "damaged"),
    ],
)
def test_bad_state_is_refused(change, message, small):
    with pytest.raises(UserError, match=message):
        LabelModel.from_state(Snorkel().fit(small).state() | change)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("method", ALL)
@given(n_classes=st.integers(1, 4), data=st.data())
def test_any_votes_give_probabilities(method, votes_of, n_classes, data):
    pairs = st.tuples(st.integers(0, 5), st.integers(0, 3))
    cells = data.draw(st.dictionaries(pairs, st.integers(0, n_classes - 1), min_size=1))
    votes = votes_of([(*pair, label) for pair, label in cells.items()], tuple("0123"[:n_classes]))
    settings = {"n_iter": 3} if method == "dawid_skene" else {}
    if method == "flyingsquid" and votes.n_raters < 3:
        with pytest.raises(UserError, match="at least three raters"):
            aggregate(get_aggregator(method), votes)
        return
    result = aggregate(get_aggregator(method, **settings), votes)
    assert_allclose(result.probabilities.sum(axis=1), 1)
    assert result.model.rater_table(votes)["accuracy"].is_between(0, 1 + 1e-9).all()


@pytest.mark.parametrize("method", LEARNT)
def test_unanimous_votes_of_one_class_stay(method, votes_of):
    for label in (0, 1):
        votes = votes_of([(item, rater, label) for item in range(20) for rater in "abc"])
        assert (hard_labels(fit_predict(method, votes)) == label).all()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("method", LEARNT)
def test_dense_correlated_heads_some_constant(method, votes_of):
    random = np.random.default_rng(0)
    score = random.normal(size=200)
    heads = score[:, None] > random.normal(0, 0.5, 150)
    heads[:, :20], heads[:, 20:25] = False, True
    votes = votes_of((*pair, int(vote)) for pair, vote in np.ndenumerate(heads))
    labels = hard_labels(aggregate(get_aggregator(method), votes).probabilities)
    assert (labels == (score > 0))[np.abs(score) > 0.5].all()


@pytest.mark.parametrize("method", ["snorkel", "flyingsquid"])
def test_the_path_for_many_raters_gives_the_same_result(method, monkeypatch):
    votes = simulate(n_items=2000, n_raters=150).annotations
    expected = fit_predict(method, votes)
    monkeypatch.setattr(snorkel, "NARROW", 0)
    monkeypatch.setattr(flyingsquid, "NARROW", 0)
    monkeypatch.setattr(flyingsquid, "BLOCK_CELLS", 1000)
    assert_allclose(fit_predict(method, votes), expected, atol=1e-9)


@pytest.mark.parametrize("cls", [Snorkel, FlyingSquid])
def test_prior_is_the_given_rate_or_the_votes(cls, small):
    assert_allclose(cls(prior=0.1).fit(small).prior, [0.9, 0.1])
    assert_allclose(cls(prior=[0.7, 0.3]).fit(small).prior, [0.7, 0.3])
    assert cls().fit(small).prior[1] == pytest.approx((small.positive_share() > 0.5).mean(), 0.01)
    for prior in (0, 1.0, -0.1, "a", [0.5, 0.9], [], float("nan")):
        with pytest.raises(UserError, match="`prior` must be"):
            cls(prior=prior)
    with pytest.raises(UserError, match="has 3 values"):
        cls(prior=[0.2, 0.3, 0.5]).fit(small)


@pytest.mark.parametrize("method", [*LEARNT, "mace"])
def test_too_many_classes_are_refused_before_memory_fills(method, small):
    with pytest.raises(UserError, match="5,000 classes"):
        get_aggregator(method).fit(replace(small, classes=tuple(map(str, range(5000)))))


def test_own_models_load_no_heavy_library():
    code = (
        "import sys; from marginal_abuse.cli import main\n"
        f"for method in {OWN}: assert not main(['aggregate', 'simulated', '--method', method])\n"
        "heavy = {'torch', 'crowdkit', 'pandas', 'sklearn', 'scipy.stats'} & set(sys.modules)\n"
        "assert not heavy, heavy"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
