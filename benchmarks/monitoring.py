"""Whether `monitor`'s intervals hold, what its sample saves, when it alarms, and its memory.

    python -m benchmarks.monitoring intervals --models MD CONVABUSE --out runs/monitoring
    python -m benchmarks.monitoring alarms --models MD CONVABUSE --out runs/monitoring
    python -m benchmarks.monitoring memory --out runs/monitoring

Traffic is replayed from the test splits of MD-Agreement and ConvAbuse, whose raters' majority is
the truth. The two models are builds from those sets, and their scores are kept in --out.
"""

import argparse
import logging
import subprocess
import sys
import time
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import psutil
from ppi_py import ppi_mean_ci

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


def scored(scorer, name, out):
    """Return a set's test texts, with their `label` and the model's columns."""
    if not (path := out / f"{name}-{scorer.model_id}.parquet").is_file():
        votes = load_questions(name).select_split("test").first
        table = scorer.table(votes.items["text"])
        table.with_columns(votes.items["text"], label=votes.majority()).write_parquet(path)
    return pl.read_parquet(path)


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
    sizes = np.arange(50, 3000)
    exact = np.diff(clopper_pearson(sizes * true[0], sizes, 0.975), axis=0)
    return {
        "abuse": true[0],
        "holds": held[0],
        "precision": held[1::2].min(),
        "recall": held[2::2].min(),
        "by error": labels.var() / np.mean((value[:, 0] - true[0]) ** 2),
        "by width": sizes[np.abs(exact - (high - low)[:, 0].mean()).argmin()],
        "width": (high - low)[:, 0].mean(),
        "ppi holds": ((ppi[:, 0] <= true[0]) & (true[0] <= ppi[:, 1])).mean(),
        "ppi by error": labels.var() / np.mean((ppi.mean(axis=1) - true[0]) ** 2),
        "less ppi": np.mean(value[:, 0] - ppi.mean(axis=1)),
    }


def intervals(scorers, args):
    rng = np.random.default_rng(0)
    for name in SETS:
        for trained_on, scorer in zip(SETS, scorers, strict=True):
            for share in (None, 0.03):
                figures = replay(scorer, scored(scorer, name, args.out), share, args.repeats, rng)
                shown = ", ".join(f"{key} {value:.4g}" for key, value in figures.items())
                print(f"{name}, model of {trained_on}: {shown}", flush=True)


def alarms(scorers, args):
    """Print how often a month of traffic raises an alarm: steady, or with the other set's texts."""
    rng = np.random.default_rng(0)
    for own, scorer in enumerate(scorers):
        tables = [scored(scorer, name, args.out) for name in (SETS[own], SETS[1 - own])]
        known = pl.concat(tables).unique("text")
        scorer.table = lambda texts, _, known=known: texts.to_frame().join(
            known, "text", maintain_order="left"
        )
        # Each text is a day of its own, so that its marks can be summed into any traffic.
        texts = pl.concat(tables)["text"]
        days = [str(date(2000, 1, 1) + timedelta(k)) for k in range(len(texts))]
        with temporary_database() as database:
            traffic = Traffic(database, pl.DataFrame({"text": texts, "day": days}), None)
            marks = pl.DataFrame(traffic.check(scorer, "", 1).marks)
        is_own = (marks["day"] < days[len(tables[0])]).to_numpy()
        counts = marks.drop("day").to_numpy().astype(float)
        for daily in (20, 200, 20_000):
            for mixed, n_days in ((0, 0), (1, 30), (1, 1), (0.2, 7)):
                raised = []
                for _ in range(args.repeats // 5):
                    share = mixed * (np.arange(37) >= 37 - n_days)[:, None]
                    chances = np.where(is_own, (1 - share) / is_own.sum(), share / (~is_own).sum())
                    sums = (rng.multinomial(daily, chances) @ counts).astype(int)
                    month = pl.DataFrame(sums, marks.drop("day").columns, orient="row")
                    found = changes(*split_reference(month.with_columns(day=pl.Series(days[:37]))))
                    raised.append(any(change.alarm for change in found))
                title = f"{SETS[own]}, {daily} a day, {mixed:.0%} other for {n_days} days"
                print(f"{title}: {np.mean(raised):.1%}", flush=True)


def memory(_, args):
    """Print the command's time and peak memory on distinct simulated texts, with a tiny model."""
    model = Path(__file__).parent.parent / "tests/compatibility/v1/bundle"
    texts = simulate(n_items=5000).annotations.items["text"]
    for size in (100_000, 300_000, 1_000_000):
        rows = pl.DataFrame({"text": texts.sample(size, with_replacement=True, seed=0)})
        rows = rows.with_row_index("id").with_columns(
            pl.format("{} {}", "text", "id"), created_at=1_800_000_000 + pl.col("id") * 2
        )
        rows.write_csv(path := args.out / f"{size}.csv")
        command = ["monitor", model, path, "--out", args.out / f"{size}-{time.time():.0f}"]
        program = [sys.executable, "-m", "marginal_abuse"]
        process = psutil.Popen([*program, *command], stdout=subprocess.DEVNULL)
        peak = 0
        while process.poll() is None:  # the kernel's own peak would count this process too
            peak = max(peak, process.memory_info().rss)
            seconds = sum(process.cpu_times()[:2])
            time.sleep(0.05)
        assert process.returncode == 0
        print(f"{size:,} texts: {peak / 1e6:.0f} MB, {seconds:.0f} s of CPU", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["intervals", "alarms", "memory"])
    parser.add_argument("--models", nargs=2, default=[])
    parser.add_argument("--repeats", type=int, default=1000)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    globals()[args.what]([*map(Scorer.load, args.models)], args)


if __name__ == "__main__":
    main()
