"""Whether methods differ by more than the luck of the test items and of training, and which to use.

The items' share of the luck comes from the shared bootstrap. This adds what is a study's own:

- Each fold's model has a scale of its own, so the folds are pooled as ranks within a fold.
- The folds' training items overlap, which ties their errors together in a way that resampling
  the test items cannot see. So the items' variance counts `_OVERLAP` times.
- Training is noisy. Methods share each seed and fold, so the noise is the spread of their paired
  differences. Three runs of two methods may agree by chance, so it is taken to be at least the
  median over all pairs of methods. A mean would let one erratic method blur every comparison.
- A method that is picked for looking best has had several chances. The interval allows for them
  (Dunnett's correction), counting methods that rise and fall together as fewer.

`benchmarks/verdicts.py` measures the result.
"""

import statistics
from dataclasses import astuple, dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from marginal_abuse.stats.bootstrap import Estimate, Resampler, satterthwaite
from marginal_abuse.stats.metrics import Scores

ALPHA = 0.05
SIGNS = {"pr_auc": 1, "roc_auc": 1, "cross_entropy": -1}  # which way is better
SMALLEST_USEFUL_GAIN = {"pr_auc": 0.01, "roc_auc": 0.005, "cross_entropy": 0.005}
CONFIRMED = "confirmed"
LIKELY = "likely"
NO_DIFFERENCE = "no difference that matters"
TOO_LITTLE = "too little data to tell"
_LIKELY_P = 0.4  # two-sided: luck alone gives such a lead in one study of five
_OVERLAP = 4 / 3  # in simulated linear models, the variance was 1.1 to 1.5 times the resamples'


@dataclass
class Spread:
    """A figure's mean and sample standard deviation over `n` seeds or folds."""

    mean: float
    sd: float | None
    n: int


def spread(values: Any) -> Spread:
    """Return the spread of those values that are neither None nor NaN."""
    finite = [value for value in values if value is not None and np.isfinite(value)]
    sd = statistics.stdev(finite) if len(finite) > 1 else None
    return Spread(statistics.fmean(finite or [np.nan]), sd, len(finite))


def t_test(a: Spread, b: Spread) -> float | None:
    """Return the p-value of Student's two-sided test over seeds, or None if they do not vary.

    Shin and Schoenauer Sebag (2022) use this test. It takes the test items as given.
    """
    if a.sd is None or b.sd is None or a.sd + b.sd < 1e-10:
        return None
    return float(stats.ttest_ind_from_stats(*astuple(a), *astuple(b)).pvalue)


class MethodEstimate(NamedTuple):
    """One method's figure on all the items, and in each seed or fold (NaN where it has none)."""

    estimate: Estimate
    parts: Scores


@dataclass
class Gain:
    """By how much a method is better, with a 95% interval if the runs and items allow one.

    `low` and `high` are the interval's ends, and `p` is two-sided. All three allow for trying
    several methods.

    `training_share` is the part of the variance that comes from training, not from the items.
    `t_test_p` is that of `t_test`, which no verdict uses.
    """

    value: float
    low: float | None = None
    high: float | None = None
    p: float | None = None
    training_share: float | None = None
    t_test_p: float | None = None


class GainEstimator:
    """Estimates methods' figures on some items, and their gains over each other.

    Args:
        resampler: The items, with their labels.
        folds: The fold whose model scored each item. None if every model scored every item.
        deterministic: Whether training draws no random numbers, so that one run tells all.
    """

    def __init__(
        self, resampler: Resampler, folds: Any = None, deterministic: bool = False
    ) -> None:
        self._resampler = resampler
        self._deterministic = deterministic
        self._folds = [] if folds is None else [np.asarray(folds) == k for k in np.unique(folds)]

    def estimates(self, scores: Scores) -> dict[str, MethodEstimate]:
        """Return one method's estimate of each metric in `SIGNS`, by the metric's name.

        `scores` are its probabilities of yes, as [seeds, items, decisions]. A seed with any NaN is
        skipped.
        """
        scores = np.atleast_3d(scores)
        resampler = self._resampler
        complete = scores[~np.isnan(scores).any(axis=(1, 2))]
        estimates = resampler.estimates(complete)
        if self._folds:
            ranks = np.empty_like(complete)
            for fold in self._folds:
                ranks[:, fold] = (stats.rankdata(complete[:, fold], axis=1) - 0.5) / fold.sum()
            estimates = resampler.estimates(ranks) | {"cross_entropy": estimates["cross_entropy"]}
            parts = [resampler.within(fold).estimates(complete) for fold in self._folds]
        else:
            quick = replace(resampler, n_resamples=1)
            parts = [{} if np.isnan(run).any() else quick.estimates(run) for run in scores]
        return {
            name: MethodEstimate(
                estimates[name], np.array([part[name].value if part else np.nan for part in parts])
            )
            for name in SIGNS
        }

    def gains(
        self,
        baseline: MethodEstimate,
        rivals: dict[str, MethodEstimate],
        sign: int,
        picked: str | None = None,
    ) -> dict[str, Gain]:
        """Return each rival's gain over the baseline in one metric, by the rival's name.

        Args:
            baseline: The baseline's estimate.
            rivals: Each other method's, by its name.
            sign: 1 if more of the metric is better, and -1 if less is.
            picked: The rival that was chosen on other items, if any. It has had only one chance, so
                its interval is not widened.
        """
        pairs = combinations([baseline, *rivals.values()], 2)
        variances = [v for a, b in pairs if (v := self._training_variance(a, b)) is not None]
        floor = max(float(np.median(variances or 0)), 0)
        draws = [rival.estimate.draws - baseline.estimate.draws for rival in rivals.values()]
        chances = _effective_comparisons(np.array(draws), floor)
        gains = {}
        for name, rival in rivals.items():
            n_chances = 1 if name == picked else chances
            gains[name] = self.gain(rival, baseline, sign, n_chances, floor, len(rivals))
            if not self._folds:
                gains[name].t_test_p = t_test(spread(rival.parts), spread(baseline.parts))
        return gains

    def gain(
        self,
        a: MethodEstimate,
        b: MethodEstimate,
        sign: int,
        chances: float,
        floor: float = 0,
        n_rivals: int = 1,
    ) -> Gain:
        """Return the gain of `a` over `b`, with an interval that allows for `chances` comparisons.

        `floor` is the least variance that training adds, as `n_rivals` methods show it.

        `sign` is 1 if more of the metric is better, and -1 if less is.
        """
        gap = a.estimate - b.estimate
        noise = self._training_variance(a, b)
        value = sign * gap.value + 0.0  # never -0.0
        if gap.error is None or (noise is None and not self._deterministic):
            return Gain(value)
        items = gap.error**2 * (_OVERLAP if self._folds else 1)
        training = max(noise or 0, floor)
        variance = items + training
        if not variance:
            return Gain(value, value, value, 1.0)
        df_training = n_rivals * max(spread(a.parts - b.parts).n - 1, 1)
        df = satterthwaite([items, training], [gap.df, df_training])
        if self._folds and not self._deterministic:
            df = min(df, 3 * df_training)  # a few folds cannot show that training adds no noise
        gap = replace(gap, value=value, error=variance**0.5, df=df)
        low, high = gap.interval(1 - ALPHA / chances) or (None, None)
        return Gain(value, low, high, gap.p and min(1.0, chances * gap.p), training / variance)

    def _training_variance(self, a: MethodEstimate, b: MethodEstimate) -> float | None:
        """Return the variance that training adds to a mean difference. It may come out negative.

        It is None if the two share fewer than two seeds or folds.
        """
        differences = spread(a.parts - b.parts)
        if differences.sd is None:
            return None
        variance = differences.sd**2 / differences.n
        if self._folds:  # folds also differ in their test items, and that luck is counted already
            variance -= float(np.nanvar(a.estimate.draws - b.estimate.draws, ddof=1))
        return variance


def _effective_comparisons(gaps: Scores, training_variance: float) -> float:
    """Return how many independent comparisons `gaps[rivals, resamples]` are worth (Dunnett).

    `gaps` are each rival's differences from the baseline in the bootstrap, and `training_variance`
    is what training adds to each. The result is from 1 to the number of rivals.
    """
    gaps, n_rivals = gaps[:, np.isfinite(gaps).all(axis=0)], len(gaps)
    if min(gaps.shape) < 2:
        return n_rivals
    # Half of a pair's training noise is the baseline's, which all pairs share.
    covariance = np.cov(gaps) + (training_variance + 1e-18) * (1 + np.eye(n_rivals)) / 2
    scale = np.sqrt(np.diag(covariance))
    errors = np.random.default_rng(0).multivariate_normal(
        np.zeros(n_rivals), covariance / np.outer(scale, scale), 20_000, check_valid="ignore"
    )
    largest = np.quantile(np.abs(errors).max(axis=1), 1 - ALPHA)
    return float(np.clip(ALPHA / (2 * stats.norm.sf(largest)), 1, n_rivals))


def best_of(figures: dict[str, float], metric: str, but: str | None = None) -> str:
    """Return the method with the best figure. A tie goes to the first, which is the baseline.

    `figures` holds each method's value of `metric`. The method named by `but` is passed over.
    """
    return max((m for m in figures if m != but), key=lambda m: SIGNS[metric] * figures[m])


@dataclass
class Verdict:
    """Which method is expected to be best, and separately, how sure that is.

    The fields are keys of a verdict in summary.json, which docs/outputs.md describes. With too
    few finished runs for a verdict, they have their defaults.

    Attributes:
        decision: `switch` if a gain over the baseline is confirmed, `unknown` if there is no
            verdict, or else `keep`.
        recommended: The method to use.
        sureness: `CONFIRMED`, `LIKELY`, `NO_DIFFERENCE` or `TOO_LITTLE`.
        leader: The method with the best figure: on validation items, if those choose.
        rival: The strongest method apart from the baseline.
        gain: The recommended method's gain over the baseline, which is 0 for the baseline itself.
        low: The low end of its interval.
        high: The high end.
        more_items: How many more items would settle an open question.
    """

    decision: str = "unknown"
    recommended: str | None = None
    sureness: str | None = None
    leader: str | None = None
    rival: str | None = None
    gain: float | None = None
    low: float | None = None
    high: float | None = None
    more_items: int | None = None


def decide(
    baseline: str,
    metric: str,
    figures: dict[str, float],
    gains: dict[str, Gain],
    n_items: int,
    validation: dict[str, float] | None = None,
    n_validation: int = 0,
) -> Verdict:
    """Return the verdict that some methods' figures support.

    Args:
        baseline: The method that the others must beat.
        metric: The figure that decides.
        figures: Each method's figure on the items that judge.
        gains: Each other method's gain over the baseline on those items.
        n_items: How many they are.
        validation: Each method's figure on validation items, if those choose the leader.
        n_validation: How many they are.
    """
    if not gains:
        return Verdict()
    rival = best_of(validation or figures, metric, but=baseline)
    confirmed = [method for method in gains if (gains[method].low or 0) > 0]
    # Any other method has had to clear a wider interval, which allows for picking it.
    if confirmed and rival not in confirmed:
        rival = max(confirmed, key=lambda method: gains[method].value)
    highest = max(np.inf if gain.high is None else gain.high for gain in gains.values())
    lead = gains[rival].value * n_items
    if validation:  # every item that the models did not train on has a say
        lead += SIGNS[metric] * (validation[rival] - validation[baseline]) * n_validation

    recommended = rival
    more_items = None
    if confirmed:
        sureness = CONFIRMED
    elif highest < SMALLEST_USEFUL_GAIN[metric]:
        recommended = baseline
        sureness = CONFIRMED if highest < 0 else NO_DIFFERENCE
    else:
        likely = _leans(gains[rival], +1)
        if lead <= 0:
            recommended = baseline
            likely = all(_leans(gain, -1) for gain in gains.values())
        sureness = LIKELY if likely else TOO_LITTLE
        more_items = _more_items(gains[rival], metric, n_items)
    gain = gains.get(recommended, Gain(0.0, 0.0, 0.0))
    return Verdict(
        "switch" if confirmed else "keep",
        recommended,
        sureness,
        best_of(validation or figures, metric),
        rival,
        gain.value,
        gain.low,
        gain.high,
        more_items,
    )


def _leans(gain: Gain, side: int) -> bool:
    """Return whether a gain likely lies on this side of zero: +1 for above, -1 for below."""
    return gain.p is not None and gain.p <= _LIKELY_P and gain.value * side > 0


def _more_items(gain: Gain, metric: str, n_items: int) -> int | None:
    """Return how many more items would confirm the gain, or show that it is too small to matter.

    The gain was measured on `n_items`. None means that it has no interval, or needs no more.
    """
    if gain.high is None:
        return None
    room = max(gain.value, SMALLEST_USEFUL_GAIN[metric] - gain.value)
    more = n_items * (((gain.high - gain.value) / room) ** 2 - 1)
    return max(10, int(float(f"{more:.1g}"))) if more > 0 else None
