"""Each backend against transformers' text-classification pipeline, on a run's test texts.

    marginal-abuse export RUN --out BUNDLE --int8
    python -m benchmarks.scoring_speed RUN BUNDLE  # a BERT-like encoder, one head

The pipeline gets the same weights, batch size and length limit. Everything has one thread, and
the contestants take turns on each block of texts, so that other work disturbs them alike.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", RAYON_NUM_THREADS="1", POLARS_MAX_THREADS="1")

import argparse
import time
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import torch
from sklearn.metrics import average_precision_score

from benchmarks.disguises import reading
from benchmarks.stock_pipeline import stock_pipeline
from marginal_abuse.encoding.tokenizer import read_windows
from marginal_abuse.serving import Scorer
from marginal_abuse.serving.bundle import GRAPHS, Bundle

BLOCK, BATCH_SIZE = 512, 32


def contestants(folder):
    pipeline = stock_pipeline(folder)

    def presorted(texts):
        order = np.argsort([*map(len, texts)])
        return np.array(pipeline([texts[i] for i in order], batch_size=BATCH_SIZE))[order.argsort()]

    found = {"pipeline": lambda texts: pipeline(texts, batch_size=BATCH_SIZE), "sorted": presorted}
    for name in ("torch", *(name for name, file in GRAPHS.items() if (folder / file).exists())):
        scorer = Scorer.load(folder, backend=name, batch_size=BATCH_SIZE, long_texts="truncate")
        scorer = reading(scorer, sentences=False)  # as the pipeline reads
        found[name] = lambda texts, scorer=scorer: scorer.table(texts)["score"].to_numpy()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("bundle", type=Path)
    parser.add_argument(
        "--texts", type=int, default=1024, help="How many texts the pipeline and torch score."
    )
    options = parser.parse_args()
    table = pl.read_parquet(options.run / "test" / "predictions.parquet")
    texts, scorers = table["text"].fill_null("").to_list(), contestants(options.bundle)
    timed = texts[: options.texts]

    seconds, scores = Counter(), defaultdict(list)
    for score in scorers.values():
        score(texts[:BATCH_SIZE])  # warm up
    for start in range(0, len(timed), BLOCK):
        for name, score in scorers.items():
            began = time.process_time()
            scores[name].extend(score(timed[start : start + BLOCK]))
            seconds[name] += time.process_time() - began
    bundle, began = Bundle.read(options.bundle), time.process_time()
    list(
        read_windows(
            replace(bundle.tokenizer, sentences=False), timed, None, bundle.max_length, True
        )
    )
    tokenising = time.process_time() - began

    processor = torch.cpu.get_capabilities().get("cpu_name", "")
    print(f"{len(timed):,} test texts, batch size {BATCH_SIZE}, one thread, CPU time, {processor}")
    print(f"{'':10}{'texts/s':>9}{'ratio':>8}  largest difference from the checkpoint")
    for name, own in seconds.items():
        difference = np.abs(scores[name] - table["score"].to_numpy()[: len(timed)]).max()
        print(
            f"{name:10}{len(timed) / own:9.1f}{seconds['pipeline'] / own:7.2f}×  {difference:.1e}"
        )
    print("`sorted` is the pipeline, given the texts in order of length.")

    default = Scorer.load(options.bundle).backend
    whole = [*scores[default], *scorers[default](texts[len(timed) :])]
    before, after = (average_precision_score(table["label"], s) for s in (table["score"], whole))
    print(
        f"The default is {default}. Tokenising takes {tokenising / seconds[default]:.1%} of its "
        f"time. On all {len(texts):,} test texts its PR AUC is {after:.4f}, and the checkpoint's "
        f"{before:.4f} ({after - before:+.4f})."
    )


if __name__ == "__main__":
    main()
