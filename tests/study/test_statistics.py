import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from marginal_abuse.stats.bootstrap import Resampler
from marginal_abuse.study.statistics import GainEstimator, Spread, spread, t_test

# Table 4 of Shin and Schoenauer Sebag (2022): the mean and deviation of ROC AUC, then of PR AUC.
PAPER = {
    "Majority vote": [(0.9824, 0.0014), (0.6889, 0.0048)],
    "Snorkel": [(0.9798, 0.0008), (0.6751, 0.0033)],
    "FlyingSquid": [(0.9803, 0.0015), (0.6580, 0.0021)],
    "Dawid-Skene": [(0.9793, 0.0006), (0.6894, 0.0053)],
    "Multi-label": [(0.9840, 0.0011), (0.6826, 0.0097)],
    "Multi-task": [(0.9850, 0.0010), (0.6825, 0.0036)],
}


def test_the_t_test_gives_exactly_the_papers_four_stars():
    starred = {
        (method, metric)
        for method, row in PAPER.items()
        for column, metric in enumerate(["ROC AUC", "PR AUC"])
        if t_test(Spread(*row[column], 3), Spread(*PAPER["Majority vote"][column], 3)) < 0.05
    }
    assert starred == {
        ("Snorkel", "ROC AUC"),
        ("Snorkel", "PR AUC"),
        ("FlyingSquid", "PR AUC"),
        ("Dawid-Skene", "ROC AUC"),
    }


def test_the_t_test_agrees_with_scipy():
    a, b = (np.random.default_rng(n).normal(n, n, n) for n in (5, 2))
    assert t_test(spread(a), spread(b)) == pytest.approx(stats.ttest_ind(a, b).pvalue)


def simulate(rng, gains, n_items=300, folded=True, seed_noise=0.0, unit_size=1, n_resamples=100):
    """Each method's PR AUC. Runs differ in skill and in scale, and a unit's items are all alike."""
    units = np.arange(n_items) // unit_size
    labels = (rng.random(n_items) < 0.3)[units].astype(int)
    run = (units % 3)[None] if folded else np.arange(3)[:, None]
    estimator = GainEstimator(
        Resampler.binary(labels, units, n_resamples=n_resamples), run[0] if folded else None
    )
    difficulty, scored = rng.normal(size=n_items)[units], []
    for gain in (0, *gains):
        skill = 1.3 + gain + seed_noise * rng.normal(size=3)[run]
        logits = skill * labels + difficulty + 0.4 * rng.normal(size=n_items)[units]
        scored.append(estimator.estimates(expit(logits + rng.normal(size=3)[run]))["pr_auc"])
    return estimator, scored


def gains(estimator, scored, picked=None):
    return list(estimator.gains(scored[0], dict(enumerate(scored[1:])), 1, picked).values())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"seed_noise": 0.4},
        {"unit_size": 10},
        {"n_items": 30},
        {"folded": False, "seed_noise": 0.4},
    ],
    ids=str,
)
def test_the_best_of_equal_methods_is_rarely_confirmed(settings):
    rng = np.random.default_rng(0)
    studies = [gains(*simulate(rng, [0, 0], **settings)) for _ in range(60)]
    alarms = sum(any((gain.low or 0) > 0 for gain in study) for study in studies)
    assert alarms <= stats.binom.ppf(0.95, len(studies), 0.05)


@pytest.mark.parametrize("folded", [True, False])
def test_a_planted_gain_is_found(folded):
    rng = np.random.default_rng(0)
    studies = [gains(*simulate(rng, [0, 0.3], 2000, folded, 0.03)) for _ in range(10)]
    assert sum(gain.low > 0 for _, gain in studies) >= 9


def test_with_no_luck_in_the_items_seeds_are_compared_by_the_paired_t_test():
    estimator, scored = simulate(np.random.default_rng(0), [0.5], folded=False, seed_noise=0.1)
    for found in scored:
        vars(found.estimate).update(draws=np.zeros(9), influence=0.0)
    [gain] = gains(estimator, scored)
    paired = stats.ttest_rel(scored[1].parts, scored[0].parts)
    assert (gain.low, gain.high, gain.p) == pytest.approx(
        (*paired.confidence_interval(), paired.pvalue)
    )


def test_only_a_method_picked_on_the_same_items_pays_for_its_rivals():
    estimator, scored = simulate(np.random.default_rng(0), [0] * 5, 2000, n_resamples=1000)
    picked, unpicked = (gains(estimator, scored, position)[0] for position in (0, None))
    # Dunnett's table has 2.51 for five comparisons, where one has 1.96.
    ratio = (unpicked.high - unpicked.low) / (picked.high - picked.low)
    assert ratio == pytest.approx(2.51 / 1.96, rel=0.06)


def test_an_erratic_method_widens_its_own_interval_and_not_the_others():
    estimator, scored = simulate(np.random.default_rng(0), [0] * 5, 1000)
    before = gains(estimator, scored)
    scored[-1].parts[0] -= 0.4
    first, *_, last = (
        (now.high - now.low) / (then.high - then.low)
        for now, then in zip(gains(estimator, scored), before, strict=True)
    )
    assert first < 1.5 < 3 < last


def test_one_seed_or_three_positives_give_no_interval():
    scores = np.random.default_rng(0).random((2, 3, 100))
    for n_positive, n_seeds, deterministic, told in (
        (30, 1, False, False),
        (30, 1, True, True),
        (3, 3, False, False),
    ):
        labels = np.arange(100) < n_positive
        estimator = GainEstimator(
            Resampler.binary(labels, n_resamples=50), deterministic=deterministic
        )
        [gain] = gains(estimator, [estimator.estimates(own[:n_seeds])["pr_auc"] for own in scores])
        assert (gain.low is not None) == told
