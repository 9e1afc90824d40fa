"""How often the intervals of `evaluate` miss the truth, on simulated scores.

Each repeat draws a test split and three scorers: two equal ones and a worse one. The true figures
come from one draw of a million items. An interval misses if it leaves out the true figure, and a
false alarm calls the two equal scorers different. Both should happen in at most 5% of repeats, with
a standard error of 0.7 points in 1,000. "Worse one found" is how often the worse scorer is shown to
be worse; where scores are noise it is no worse, so that cell counts false alarms too. "Plain" is
the percentile bootstrap over single items.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtri

from benchmarks.harness import command_line, print_table
from marginal_abuse.stats.bootstrap import FIGURES, Resampler


class Scenario(NamedTuple):
    name: str
    n_items: int
    n_positive: int  # exactly so many without groups, as in a stratified split; else on average
    separation: float = 1.5  # between the classes' mean logits
    group: int = 1  # items in a group, which share half the variance of labels and of scores
    uneven: bool = False  # whether group sizes follow Zipf's law
    hidden: float = 0.0  # the share of positives that look like negatives to a good scorer

    def draw(self, rng, times=1):
        """Labels, units, and the scores of the two equal scorers and of the worse one."""
        n_items, rate = self.n_items * times, self.n_positive / self.n_items
        units = np.arange(n_items) // self.group
        if self.uneven and times == 1:
            odds = 1 / np.arange(1, units[-1] + 2)
            units = rng.choice(len(odds), n_items, p=odds / odds.sum())

        def noise():
            return (rng.normal(size=n_items)[units] + rng.normal(size=n_items)) / 2**0.5

        labels = np.arange(n_items) < self.n_positive * times
        if self.group > 1:
            labels = noise() < ndtri(rate)
        common, scores = noise(), []
        for skill, blindness in ((1, 1), (1, 1), (0.7, 3)):
            separation = skill * self.separation
            seen = labels & (rng.random(n_items) >= blindness * self.hidden)
            evidence = separation * (seen - 0.5) + 0.8 * common + 0.6 * noise()
            scores.append(expit(max(separation, 0.5) * evidence + np.log(rate / (1 - rate))))
        return labels, units, scores


SCENARIOS = [
    Scenario("1 positive", 300, 1),
    Scenario("3 positives", 300, 3),
    Scenario("5 positives", 300, 5),
    Scenario("10 positives", 300, 10),
    Scenario("10 positives, scores are noise", 300, 10, separation=0),
    Scenario("30 positives", 300, 30),
    Scenario("30 positives, a good scorer", 300, 30, separation=2.5),
    Scenario("200 positives", 600, 200),
    Scenario("Nearly perfect, 10 positives", 300, 10, separation=5),
    Scenario("Perfect but for 2% of 30 positives", 300, 30, separation=7, hidden=0.02),
    Scenario("Perfect but for 5% of 30 positives", 300, 30, separation=7, hidden=0.05),
    Scenario("30 groups of 20", 600, 150, group=20),
    Scenario("8 groups of 50", 400, 120, group=50),
    Scenario("30 groups, the largest a quarter", 600, 150, group=20, uneven=True),
]


def simulate(scenario, repeats, seed=0, n_resamples=200, n_true=1_000_000):
    """For each figure, the share of repeats in which each thing happened."""
    rng, counts = np.random.default_rng(seed), defaultdict(lambda: defaultdict(float))
    labels, _, scores = scenario.draw(rng, n_true // scenario.n_items)
    true, true_worse = (
        Resampler.binary(labels, n_resamples=1).estimates(scores[i]) for i in (0, 2)
    )
    for _ in range(repeats):
        labels, units, scores = scenario.draw(rng)
        one, equal, worse = map(Resampler.binary(labels, units, n_resamples).estimates, scores)
        plain, plain_equal = one, equal
        if scenario.group > 1:
            plain, plain_equal = map(
                Resampler.binary(labels, None, n_resamples).estimates, scores[:2]
            )
        for name in FIGURES:
            truth, gap = true[name].value, (one[name] - worse[name]).interval()
            events = {
                "Interval given": gap is not None,
                "Missed": _misses(one[name].interval(), truth),
                "Difference missed": _misses(gap, truth - true_worse[name].value),
                "False alarms": _misses((one[name] - equal[name]).interval(), 0),
                "Worse one found": _misses(gap, 0),
                "Plain: missed": _misses(_percentiles(plain[name]), truth),
                "Plain: false alarms": _misses(_percentiles(plain[name] - plain_equal[name]), 0),
            }
            for event, happened in events.items():
                counts[name][event] += happened / repeats
    return counts


def _misses(interval, truth):
    return interval is not None and not interval[0] <= truth <= interval[1]


def _percentiles(estimate):
    return None if np.isnan(estimate.value) else np.nanquantile(estimate.draws, [0.025, 0.975])


def intervals(repeats: int = 1000):
    """How often the intervals of `evaluate` miss the truth."""

    def row(seed, case):
        shares = simulate(case, repeats, seed)
        return {"Test split": case.name} | {
            event: " / ".join(f"{100 * shares[name][event]:.1f}" for name in FIGURES)
            for event in shares[FIGURES[0]]
        }

    print(f"Each cell is in percent, for {' / '.join(FIGURES)}.")
    print_table(row(*numbered) for numbered in enumerate(SCENARIOS))


EXPERIMENTS = [intervals]

if __name__ == "__main__":
    command_line(*EXPERIMENTS)
