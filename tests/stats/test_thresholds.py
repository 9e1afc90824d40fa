import numpy as np
import pytest
from scipy.stats import binom, binomtest
from sklearn.metrics import f1_score, precision_score, recall_score

from benchmarks.thresholds import Scenario, simulate
from marginal_abuse.evaluation.report import threshold_reason
from marginal_abuse.stats.bounds import bounded_metrics
from marginal_abuse.stats.thresholds import Target, choose_threshold, recall_by_target
from tests.evaluation.synthetic import predictions

REPEATS = 300
MOST_FAILURES = binom.ppf(0.995, REPEATS, 0.2) / REPEATS


def perfect(n_positive, n_negative=200):
    labels = np.repeat([1, 0], [n_positive, n_negative])
    return labels, np.linspace(0.99, 0.01, len(labels))


@pytest.mark.parametrize(
    "goal", [{"precision": 0.8}, {"precision": 0.4, "prevalence": 0.05}, {"recall": 0.8}]
)
def test_the_bounds_hold_at_their_stated_rate(goal):
    scenario = Scenario(Target(**goal, confidence=0.8), 600, 0.37, 2.0)
    given, missed, test_bound_failed, _ = simulate(scenario, REPEATS)
    assert given > 0.9
    assert 0 < missed <= MOST_FAILURES
    assert test_bound_failed <= MOST_FAILURES


@pytest.mark.parametrize("goal", [{"precision": 0.7}, {"recall": 0.8}])
def test_the_bounds_hold_in_groups_of_20(goal):
    scenario = Scenario(Target(**goal), 1000, 0.37, 2.0, group=20, shared=0.8)
    given, missed, test_bound_failed, naive_missed = simulate(scenario, 100)
    assert given > 0.5
    assert max(missed, test_bound_failed) <= binom.ppf(0.995, 100, 0.05) / 100 < naive_missed


@pytest.mark.parametrize("target", [Target(precision=0.9), Target(recall=0.9)])
def test_copies_of_an_item_count_once(target):
    def chosen(n_positive):
        labels, scores = (each.repeat(20) for each in perfect(n_positive))
        return choose_threshold(labels, scores, target, np.arange(len(labels)) // 20)

    reason = threshold_reason(chosen(20), perfect(20)[0].repeat(20), target)
    assert "has 400 among" in reason
    assert "count as 20" in reason
    assert chosen(40).value == choose_threshold(*perfect(40), target).value


def test_the_bound_holds_where_trying_every_threshold_does_not():
    scenario = Scenario(Target(precision=0.505, confidence=0.8), 600, 0.5, 0.0)
    _, missed, _, naive_missed = simulate(scenario, REPEATS)
    assert missed <= MOST_FAILURES < naive_missed


@pytest.mark.parametrize(
    ("target", "needed"), [(Target(precision=0.9), 31), (Target(recall=0.9), 29)]
)
def test_the_positives_said_to_be_needed_are_just_enough(target, needed):
    declined = choose_threshold(*perfect(needed - 1), target)
    assert (declined.value, declined.positives_needed) == (None, needed)
    assert f"at least {needed}" in threshold_reason(declined, perfect(needed - 1)[0], target)
    labels, scores = perfect(needed)
    assert ((scores >= choose_threshold(labels, scores, target).value) == labels).all()


def test_a_few_mistakes_at_the_very_top_do_not_end_the_search():
    labels, scores = perfect(500)
    labels[:3] = 0
    assert (scores >= choose_threshold(labels, scores, Target(precision=0.9)).value).sum() == 500


def test_a_much_repeated_text_near_the_top_does_not_end_the_search():
    # From the top: 70 positives, 50 copies of one, 600 items of which 85% are positive, negatives.
    labels = np.r_[np.ones(120, int), np.arange(600) % 20 < 17, np.zeros(3000, int)]
    scores = np.r_[
        np.linspace(1, 0.999, 70), [0.99] * 50, np.linspace(0.8, 0.6, 600), [0.01] * 3000
    ]
    units = np.r_[:70, [70] * 50, 71:3671]
    threshold = choose_threshold(labels, scores, Target(precision=0.75), units).value
    assert labels[scores >= threshold].sum() == labels.sum()


def test_the_bounds_hold_with_much_repeated_texts():
    scenario = Scenario(Target(precision=0.8), 4000, 0.2, 2.5, shared=1, copies=100)
    given, missed, _, naive_missed = simulate(scenario, 100)
    assert given > 0.8
    assert missed <= 0.08 < naive_missed


def test_a_weak_model_is_told_which_target_it_supports():
    run = predictions(2000, noise=4)
    declined = choose_threshold(run.labels, run.scores, Target(precision=0.95))
    assert (declined.value, declined.positives_needed) == (None, None)
    most, recall = declined.supported
    reason = threshold_reason(declined, run.labels, Target(precision=0.95))
    assert f"support a target of {most}%, which catches {recall:.0%}" in reason
    value = choose_threshold(run.labels, run.scores, Target(precision=most / 100)).value
    assert recall_score(run.labels, run.scores >= value) == pytest.approx(recall)


@pytest.mark.parametrize("precision", [0.9, 0.99])
def test_no_target_is_suggested_that_catches_under_a_tenth(precision):
    # 55 clear positives, and then the other 945 among as many negatives, above 3,000 more.
    labels = np.r_[np.ones(55), np.tile([0, 1], 945), np.zeros(3000)].astype(int)
    scores = np.linspace(0.99, 0.01, len(labels))
    most, recall = choose_threshold(labels, scores, Target(precision)).supported
    assert most < 70
    assert recall > 0.1
    caught = recall_by_target(labels, scores, Target())
    assert caught["30%"] == 1 > caught["50%"] > caught["60%"] > caught["90%"]
    assert caught["50%"] > 0.1 > caught["90%"]


@pytest.mark.parametrize("goal", [{}, {"precision": 0.7}, {"recall": 0.7}])
@pytest.mark.parametrize("group", [1, 5])
def test_no_other_threshold_is_better_in_one_way_and_as_good_in_the_other(goal, group):
    rng = np.random.default_rng(0)
    for separation in np.linspace(2, 9, 30):
        scenario = Scenario(Target(**goal), 500, 0.3, separation, step=0.25, group=group)
        labels, scores = scenario.draw(rng)
        flagged = scores >= choose_threshold(labels, scores, scenario.target, scenario.units).value
        assert labels[scores == scores[flagged].min()].any()
        assert not labels[scores == scores[~flagged].max()].all()


@pytest.mark.parametrize("goal", [{}, {"precision": 0.3}, {"recall": 0.1}])
def test_no_threshold_flags_an_item_that_has_no_score(goal):
    labels, scores = perfect(100)
    labels, scores = np.r_[labels, np.ones(400, int)], np.r_[scores, np.zeros(400)]
    flagged = scores >= choose_threshold(labels, scores, Target(**goal)).value
    assert np.flatnonzero(flagged).tolist() == list(range(100))


def test_the_default_has_the_best_f1_and_sits_between_two_scores():
    run = predictions(80)
    value = choose_threshold(run.labels, run.scores, Target()).value
    best = max(f1_score(run.labels, run.scores >= score) for score in run.scores)
    assert f1_score(run.labels, run.scores >= value) == pytest.approx(best)
    assert value not in run.scores


@pytest.mark.parametrize("counts", [(0, 100), (100, 0)])
@pytest.mark.parametrize("goal", [{}, {"recall": 0.5}, {"precision": 0.5, "prevalence": 0.1}])
def test_one_class_gives_no_threshold(counts, goal):
    assert choose_threshold(*perfect(*counts), Target(**goal)).value is None


def test_bounds_are_scipys_and_prevalence_is_reweighting():
    run = predictions()
    flagged, rate = run.scores >= 0.5, run.labels.mean()
    found = bounded_metrics(run.labels, flagged, 0.95, 0.02)
    exact = binomtest(found["true_positives"], found["n_flagged"]).proportion_ci(0.9)
    assert (found["precision_lower"], found["precision_upper"]) == pytest.approx(exact)
    weights = np.where(run.labels, 0.02 / rate, 0.98 / (1 - rate))
    deployed = found["at_prevalence"]
    assert deployed["precision"] == pytest.approx(
        precision_score(run.labels, flagged, sample_weight=weights)
    )
    assert deployed["flagged_share"] == pytest.approx(np.average(flagged, weights=weights))


def test_a_precision_that_never_gets_near_1_is_shown_where_enough_items_have_it():
    # Every ninth of the top 200 is wrong, as with noisy votes, and then precision falls away.
    chances = np.r_[np.full(200, 8 / 9), np.linspace(0.75, 0, 1300) ** 2]
    labels = np.diff(np.floor(np.cumsum(np.r_[0, chances]))).astype(int)
    scores = chances + np.linspace(0.01, 0.001, len(chances))
    flagged = scores >= choose_threshold(labels, scores, Target(precision=0.8)).value
    assert flagged.sum() > 200
    assert binomtest(labels[flagged].sum(), flagged.sum(), 0.8, "greater").pvalue <= 0.04
