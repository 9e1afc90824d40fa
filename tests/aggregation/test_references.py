"""Agreement with other implementations, worked examples and expert truth."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks.aggregators import CROWDS, accuracy, read_gold, simulate_crowd
from marginal_abuse.aggregation import (
    ConfusionModel,
    CrowdKit,
    DawidSkene,
    FlyingSquid,
    Snorkel,
    get_aggregator,
    hard_labels,
)
from marginal_abuse.data import simulate

pytestmark = pytest.mark.filterwarnings("ignore:::crowdkit.*")


def in_our_order(frame, votes):
    return frame.loc[votes.items["item"].to_list(), list(votes.classes)].to_numpy()


def test_snorkel_agrees_with_the_package_on_dense_votes():
    from snorkel.labeling.model import LabelModel

    votes = simulate(n_items=5000, n_raters=6, votes_per_item=6, prevalence=0.3).annotations
    matrix = votes.label_index.reshape(-1, 6)
    package = LabelModel(cardinality=2, verbose=False)
    package.fit(matrix, class_balance=[0.7, 0.3], n_epochs=1500, seed=0, progress_bar=False)
    ours = Snorkel(prior=0.3).fit(votes)
    assert_allclose(ours.confusion, package.get_conditional_probs()[:, 1:].mT, atol=0.005)
    assert np.abs(ours.predict_proba(votes) - package.predict_proba(matrix)).mean() < 0.002


def test_flyingsquid_is_the_triplet_formula_for_three_raters():
    votes = simulate(n_items=20_000, n_raters=3, votes_per_item=3, prevalence=0.2).annotations
    cov = np.cov(votes.label_index.reshape(-1, 3).T)
    expected = [
        np.sqrt(cov[a, b] * cov[a, c] / cov[b, c] / (0.2 * 0.8))
        for a, b, c in ((0, 1, 2), (1, 0, 2), (2, 0, 1))
    ]
    table = FlyingSquid(prior=0.2).fit(votes).rater_table(votes)
    assert_allclose(table["sensitivity"] + table["specificity"] - 1, expected, atol=0.002)


def test_dawid_skene_is_crowdkits_with_columns_in_class_order(votes_of):
    from crowdkit.aggregation import DawidSkene as Reference

    crowd = simulate(n_items=200, n_raters=8, skew=0).annotations
    rows = [(0, "a", 1), *np.c_[crowd.item_index + 1, crowd.rater_index, crowd.label_index]]
    votes = votes_of(rows)  # the first label is 1, so crowd-kit's columns are [1, 0]
    reference = Reference(n_iter=4, tol=-np.inf).fit_predict_proba(votes.to_crowdkit())
    assert list(reference.columns) == ["1", "0"]
    # Scoring with the fitted matrices is one more E step.
    ours = DawidSkene(n_iter=3).fit(votes).predict_proba(votes)
    assert_allclose(ours, in_our_order(reference, votes), atol=1e-6)


def test_crowdkit_still_asks_its_private_objective_which_we_replace(monkeypatch):
    log_joint, calls = ConfusionModel.log_joint, []
    monkeypatch.setattr(ConfusionModel, "log_joint", lambda *a: calls.append(a) or log_joint(*a))
    DawidSkene(n_iter=2).fit(simulate(n_items=100).annotations)
    assert len(calls) == 2


def test_dawid_skene_goes_on_where_crowdkit_stops_early():
    from crowdkit.aggregation import DawidSkene as Reference

    votes = simulate(
        n_items=600, n_raters=15, prevalence=0.3, sensitivity=0.6, specificity=0.95
    ).annotations
    frame, early = votes.to_crowdkit(), Reference()
    stopped = in_our_order(early.fit_predict_proba(frame), votes)
    assert early.loss_history_[-1] < early.loss_history_[-2]
    settled = in_our_order(Reference(n_iter=50, tol=-np.inf).fit_predict_proba(frame), votes)
    ours = DawidSkene().fit(votes).predict_proba(votes)
    assert np.abs(ours - settled).mean() < np.abs(stopped - settled).mean() / 3


@pytest.mark.parametrize(
    ("name", "reference"), [("glad", "GLAD"), ("mace", "MACE"), ("one_coin", "OneCoinDawidSkene")]
)
def test_adapter_gives_crowdkits_own_probabilities(name, reference):
    from crowdkit import aggregation

    votes = simulate(n_items=60, n_raters=7, skew=0).annotations
    expected = getattr(aggregation, reference)(n_iter=2).fit_predict_proba(votes.to_crowdkit())
    ours = get_aggregator(name, n_iter=2).fit(votes).predict_proba(votes)
    assert_allclose(ours, in_our_order(expected, votes), atol=1e-6)


def test_wawa_runs_with_current_scikit_learn(votes_of):
    labels = {"a": [1, 1, 0, 0], "b": [1, 1, 0, 1], "c": [1, 0, 1, 0]}
    votes = votes_of((item, rater, row[item]) for rater, row in labels.items() for item in range(4))
    # The raters agree with the vote 4, 3 and 2 times, and those are their weights.
    assert_allclose(
        CrowdKit("wawa").fit(votes).predict_proba(votes)[:, 1], [1, 7 / 9, 2 / 9, 3 / 9]
    )


def test_accuracy_against_expert_truth(real_data):
    sets = [read_gold(path.parent) for path in real_data.glob("gold/*/truth.csv")]
    binary = [one for one in sets if one[0].is_binary]
    assert (len(sets), len(binary)) == (9, 6)

    def scores(method, chosen):
        return np.array([accuracy(get_aggregator(method), *one) for one in chosen])

    assert scores("majority", binary).mean() == pytest.approx(0.8304, abs=5e-5)
    for method in ("dawid_skene", "snorkel", "flyingsquid"):
        assert scores(method, binary).mean() >= 0.85, method
    bayesian = scores("bayesian", sets)
    assert bayesian.mean() >= 0.87
    assert (bayesian >= scores("majority", sets) - 0.01).all()


@pytest.mark.parametrize("name", ["10 classes, spammers", "4 ordinal grades, skewed"])
def test_bayesian_beats_dawid_skene_when_raters_have_few_votes_a_class(name):
    votes, truth = simulate_crowd(*CROWDS[name], seed=5)
    models = (get_aggregator(method).fit(votes) for method in ("dawid_skene", "bayesian"))
    plain, bayesian = ((hard_labels(one.predict_proba(votes)) == truth).mean() for one in models)
    assert bayesian > plain + 0.02
