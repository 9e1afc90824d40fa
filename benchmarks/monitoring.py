"""Whether `monitor`'s intervals hold, what its sample saves, when it alarms, and its memory.

The first two experiments take builds from MD-Agreement and from ConvAbuse. They replay traffic from
those sets' test splits, whose raters' majority is the truth, and call the estimator and the test
for changes directly.

intervals
    Traffic is 30,000 texts, with abuse at the set's own share or at 3%. Each repeat draws 300
    labels as `monitor` does, and ppi-python estimates the share from the same ones. Precision and
    recall show their worst threshold. "Random labels" is the size of a plain random sample that has
    the same squared error for the share, or as narrow an exact interval. The sampling weights were
    chosen on the validation splits.

alarms
    A week of a set's texts is the reference, and a month follows. On its last days, some or all of
    the texts come from the other set.

memory
    `monitor` reads distinct simulated texts with a tiny model, as a whole process.
"""

import logging
import tempfile
from datetime import date, timedelta
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
from ppi_py import ppi_mean_ci

from benchmarks.harness import PROGRAM, TINY_BUNDLE, command_line, measure, print_table
from marginal_abuse.building.checks import Scale
from marginal_abuse.building.drift import changes, split_reference
from marginal_abuse.building.traffic import Traffic
from marginal_abuse.data import load_questions, simulate
from marginal_abuse.files import temporary_database
from marginal_abuse.serving import Scorer
from marginal_abuse.stats.bounds import clopper_pearson
from marginal_abuse.stats.prevalence import WeightedSample, chances_among

SETS = "md_agreement", "convabuse"
N_TEXTS = 30_000  # so that 300 labels are a negligible part of them
N_LABELS = 300
N_DAYS = 37
# The share of the other set's texts, and the number of last days that have them.
CHANGES = [(0, 0), (1, 30), (1, 1), (0.2, 7)]


def scored(scorer, name):
    """Return a set's test texts, with their `label` and the model's columns."""
    votes = load_questions(name).select_split("test").first
    table = scorer.table(votes.items["text"])
    return table.with_columns(votes.items["text"], label=votes.majority())


def replay(scorer, table, share, repeats, rng):
    """Return one row of figures for traffic with this share of abuse, or with the set's own."""
    labels = table["label"].to_numpy()
    odds = np.where(labels, 1, (1 / share - 1) / (1 / labels.mean() - 1)) if share else None
    rows = rng.choice(len(table), N_TEXTS, p=share and odds / odds.sum())
    labels, scores = labels[rows] * 1.0, table["probability"].to_numpy()[rows]
    scale = Scale.of(scorer, "")
    bins = scale.count(scores, np.ones(N_TEXTS))
    weights = scale.weights()[bins]
    flags = [bins >= cut for cut in scale.cuts]
    true = [labels.mean(), *(x for f in flags for x in (labels[f].mean(), f[labels == 1].mean()))]
    ours, theirs = [], []
    for _ in range(repeats):
        priorities = rng.random(N_TEXTS) / weights
        order = priorities.argsort()
        drawn = order[:N_LABELS]
        chances = chances_among(weights[drawn], priorities[order], N_LABELS)
        facts = bins[drawn], np.ones(N_LABELS), chances, labels[drawn]
        sample = WeightedSample(np.array(scale.sizes), scale.middles, scale.cuts, *facts)
        prevalence, live = sample.estimates()
        ours.append([prevalence, *(estimate for each in live for estimate in each.values())])
        theirs.append(ppi_mean_ci(labels[drawn], scores[drawn], scores, 0.05, w=1 / chances))
    value, low, high = np.array(ours, float).transpose(2, 0, 1)
    held = ((low <= true) & (true <= high)).mean(axis=0)
    ppi = np.reshape(theirs, (-1, 2))
    sizes, width = np.arange(50, 3000), (high - low)[:, 0].mean()
    exact = np.diff(clopper_pearson(sizes * true[0], sizes, 0.975), axis=0)
    return {
        "Abuse": true[0],
        "Holds: share": held[0],
        "Holds: precision": held[1::2].min(),
        "Holds: recall": held[2::2].min(),
        "Holds: ppi-python's": ((ppi[:, 0] <= true[0]) & (true[0] <= ppi[:, 1])).mean(),
        "Random labels: same error": round(labels.var() / np.mean((value[:, 0] - true[0]) ** 2)),
        "Random labels: same width": sizes[np.abs(exact - width).argmin()],
        "Width": width,
        "Estimate less ppi-python's": np.mean(value[:, 0] - ppi.mean(axis=1)),
    }


def alarm_rates(scorer, own, other, repeats, rng):
    """Yield a row for each kind of month, in which the set `own` may give way to `other`."""
    tables = [scored(scorer, name) for name in (own, other)]
    known = pl.concat(tables).unique("text")
    scorer.table = lambda texts, _: texts.to_frame().join(known, "text", maintain_order="left")
    # Each text is a day of its own, so that its marks can be summed into any traffic.
    texts = pl.concat(tables)["text"]
    days = [str(date(2000, 1, 1) + timedelta(k)) for k in range(len(texts))]
    with temporary_database() as database:
        traffic = Traffic(database, pl.DataFrame({"text": texts, "day": days}), None)
        marks = pl.DataFrame(traffic.check(scorer, "", 1).marks)
    is_own = (marks.drop_in_place("day") < days[len(tables[0])]).to_numpy()
    counts = marks.to_numpy().astype(float)

    def raises_alarm(daily, chances):
        sums = (rng.multinomial(daily, chances) @ counts).astype(int)
        month = pl.DataFrame(sums, marks.columns, orient="row")
        month = month.with_columns(day=pl.Series(days[:N_DAYS]))
        return any(change.alarm for change in changes(*split_reference(month)))

    for daily, (mixed, n_days) in product((20, 200, 20_000), CHANGES):
        share = mixed * (np.arange(N_DAYS) >= N_DAYS - n_days)[:, None]
        chances = np.where(is_own, (1 - share) / is_own.sum(), share / (~is_own).sum())
        yield {
            "Traffic and model": own,
            "Texts a day": daily,
            "Other texts": f"{mixed:.0%} for {n_days} days",
            "Alarms": np.mean([raises_alarm(daily, chances) for _ in range(repeats)]),
        }


def intervals(md_agreement: Path, convabuse: Path, repeats: int = 1000):
    """How often the intervals hold, and what the sample saves, given a build from each set."""
    logging.disable(logging.WARNING)
    scorers = dict(zip(SETS, map(Scorer.load, (md_agreement, convabuse)), strict=True))
    rng = np.random.default_rng(0)

    def rows(name, model):
        table = scored(scorers[model], name)
        for share in (None, 0.03):
            figures = replay(scorers[model], table, share, repeats, rng)
            yield {"Traffic": name, "Model": model, **figures}

    print_table((row for pair in product(SETS, SETS) for row in rows(*pair)), ".1%")


def alarms(md_agreement: Path, convabuse: Path, repeats: int = 200):
    """How often a month of traffic raises an alarm, given a build from each set."""
    logging.disable(logging.WARNING)
    rng = np.random.default_rng(0)
    for model, names in ((md_agreement, SETS), (convabuse, SETS[::-1])):
        print_table(alarm_rates(Scorer.load(model), *names, repeats, rng), ".1%")


def memory(sizes: tuple[int, ...] = (100_000, 300_000, 1_000_000)):
    """The CPU time and peak memory of `monitor` on so many texts."""
    texts = simulate(n_items=5000).annotations.items["text"]

    def row(size):
        table = pl.DataFrame({"text": texts.sample(size, with_replacement=True, seed=0)})
        table = table.with_row_index("id").with_columns(
            pl.format("{} {}", "text", "id"), created_at=1_800_000_000 + pl.col("id") * 2
        )
        with tempfile.TemporaryDirectory() as folder:
            table.write_csv(path := Path(folder, "texts.csv"))
            cost = measure([*PROGRAM, "monitor", TINY_BUNDLE, path, "--out", Path(folder, "out")])
        return {"Texts": f"{size:,}", "CPU seconds": cost.cpu_seconds, "MB": 1000 * cost.gigabytes}

    print_table(map(row, sizes), ".0f")


EXPERIMENTS = [intervals, alarms, memory]

if __name__ == "__main__":
    command_line(*EXPERIMENTS)
