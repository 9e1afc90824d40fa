"""Whether a model learns abuse that lies past its length limit, in simulated texts.

    python -m benchmarks.past_the_limit [--items 1500] [--seeds 3]

Each text follows several harmless ones, without the punctuation that would part their sentences.
A tiny model is fine-tuned, or frozen. The cells are the test PR AUC for each seed.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from marginal_abuse import training
from marginal_abuse.data import simulate
from marginal_abuse.evaluation import Predictions, compute_metrics

READINGS = {
    "They fit": (256, "windows"),
    "Past the limit": (40, "windows"),
    "Past the limit, and only the start is read": (40, "truncate"),
}


def buried(n_items, seed):
    """Return a table of votes on texts that each begin with four harmless ones."""
    crowd = simulate(n_items=n_items, prevalence=0.3, seed=seed).annotations
    texts = crowd.items["text"].str.replace_all("[.!?]", "").to_numpy()
    harmless = texts[crowd.class_shares()[:, 0] == 1]
    random = np.random.default_rng(seed)
    long = [" ".join([*random.choice(harmless, 4), text]) for text in texts]
    items = crowd.items.select("item", text=pl.Series(long))
    return items[crowd.item_index].with_columns(rater=crowd.voters(), label=crowd.label_index)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--items", type=int, default=1500)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--encoder", default="scratch")
    parser.add_argument("--frozen", action="store_true")
    args = parser.parse_args()
    for name, (max_length, long_texts) in READINGS.items():
        figures = []
        for seed in range(args.seeds):
            settings = {"model.max_length": max_length, "model.frozen": args.frozen}
            with tempfile.TemporaryDirectory() as folder:
                run = training.fit(
                    buried(args.items, seed),
                    out=Path(folder) / "run",
                    encoder=args.encoder,
                    score=["test"],
                    long_texts=long_texts,
                    settings=settings | {"trainer.enable_progress_bar": False},
                )
                figures.append(compute_metrics(Predictions.load(run.predictions("test")))["pr_auc"])
        print(f"| {name} | " + ", ".join(f"{figure:.3f}" for figure in figures) + " |", flush=True)


if __name__ == "__main__":
    main()
