"""How often the precision bound holds for the flags of `score`, when many texts are long.

    python benchmarks/long_texts.py [--repeats 1000]

A tiny model is trained on simulated short texts. A simulated population stands for live traffic:
half of its texts are several harmless ones in a row, and some of those have an abusive one among
them. Each repeat draws validation and test items from the population and chooses a threshold, as
`evaluate` does. The true precision is that of the bundle's flags on the whole population.

The second row of each pair chooses the threshold on each text's start, as a checkpoint reads it.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from marginal_abuse import training
from marginal_abuse.data import simulate
from marginal_abuse.evaluation import Target
from marginal_abuse.serving import Scorer, score
from marginal_abuse.shipping import evaluate, export
from marginal_abuse.stats.bounds import bounded_metrics
from marginal_abuse.stats.calibration import Calibrator
from marginal_abuse.stats.thresholds import choose_threshold

N_POPULATION, N_SPLIT = 10_000, 1000


def population(random):
    crowd = simulate(n_items=N_POPULATION, prevalence=0.35, seed=1).annotations
    texts, labels = crowd.items["text"].to_list(), crowd.majority()
    harmless = [text for text, label in zip(texts, labels, strict=True) if not label]
    for row in range(0, N_POPULATION, 2):
        parts = [harmless[k] for k in random.integers(len(harmless), size=random.integers(2, 6))]
        parts.insert(random.integers(len(parts) + 1), texts[row])
        texts[row] = " ".join(parts)
    table = pl.DataFrame({"text": texts, "label": labels, "rater": "majority"})
    return table.with_columns(item=pl.format("live-{}", pl.int_range(N_POPULATION)))


def scores_of(folder, items):
    """Return the labels, the scores of each text's start, those of `evaluate` and of `score`."""
    settings = {"model.max_length": 40, "trainer.max_epochs": 3}
    run = training.fit(
        "simulated:n_items=2000,prevalence=0.35",
        out=folder / "run",
        encoder="scratch",
        settings=settings | {"trainer.enable_progress_bar": False},
    )

    def scored(split, rows):
        rows.with_columns(split=pl.lit(split)).write_parquet(path := folder / f"{split}.parquet")
        command = training.test if split == "test" else training.validate
        return command(
            run, out=run.path / split, settings={"data.source.path": str(path)}
        ).predictions

    # One whole pass, to check that the repeats flag the texts that an exported bundle flags.
    validation = scored("val", items[:N_SPLIT])
    test = scored("test", items[N_SPLIT:])
    evaluation = evaluate(run, target_precision=0.6)
    live = items.join(test.table.select("item"), on="item", maintain_order="right")
    found = score(export(run, folder / "bundle"), live["item", "text"])
    calibrator, value = chosen(validation.labels, validation.scores, Target(precision=0.6))
    assert np.isclose(value, evaluation.threshold)
    assert np.array_equal(calibrator(found["score"]) >= value, found["flagged"])
    cut = Scorer.load(run, long_texts="truncate").predict(live)["score"].to_numpy()
    return test.labels, cut, test.scores, found["score"].to_numpy()


def chosen(labels, scores, target):
    calibrator = Calibrator.fit(labels, scores)
    return calibrator, choose_threshold(labels, calibrator(scores), target, None).value


def failures(labels, judged, served, target, repeats):
    """Shares of repeats: a threshold is given, the truth misses the target, or the test's bound."""
    random, given, missed, failed = np.random.default_rng(0), 0, 0, 0
    for _ in range(repeats):
        val, test = random.integers(len(labels), size=(2, N_SPLIT))
        calibrator, value = chosen(labels[val], judged[val], target)
        if value is None:
            continue
        truth = labels[calibrator(served) >= value].mean()
        flagged = calibrator(judged[test]) >= value
        bound = bounded_metrics(labels[test], flagged, target.confidence, None, None)
        given += 1
        missed += truth < target.precision
        failed += truth < (bound["precision_lower"] or 0)
    return given / repeats, missed / repeats, failed / max(given, 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=1000)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as scratch:
        labels, cut, whole, served = scores_of(Path(scratch), population(np.random.default_rng(0)))
    print("| Target | Chosen on | Threshold given | Target missed | Test bound failed |")
    print("| --- " * 5 + "|")
    for precision in (0.6, 0.7, 0.8):
        for name, judged in (("whole texts", whole), ("their starts", cut)):
            shares = failures(labels, judged, served, Target(precision=precision), repeats)
            print(f"| {precision} | {name} | " + " | ".join(f"{s:.1%}" for s in shares) + " |")
