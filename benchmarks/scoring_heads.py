"""What thousands of rater heads add to the time of scoring.

    python -m benchmarks.scoring_heads tests/compatibility/v1/bundle  # a tiny encoder

The bundle's head is replaced by random ones, pooled by their mean. The texts are simulated.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", RAYON_NUM_THREADS="1", POLARS_MAX_THREADS="1")

import argparse
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from marginal_abuse.data import simulate
from marginal_abuse.serving import Scorer
from marginal_abuse.serving.bundle import Bundle
from marginal_abuse.tasks.pooling import Pooling

FEW, MANY, ROUNDS = 12, 7700, 3


def with_heads(bundle, n_heads, backend):
    head, random = bundle.heads[""], np.random.default_rng(0)
    weight = random.normal(scale=0.1, size=(n_heads, head.weight.shape[1]))
    pooling = Pooling("mean", random.random(n_heads))
    head = replace(head, weight=weight, bias=random.normal(size=n_heads), pooling=pooling)
    bundle = replace(bundle, heads={"": head}, int8=None)
    return Scorer(bundle, backend)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("bundle", type=Path, help="A bundle with one yes/no question.")
    parser.add_argument("--texts", type=int, default=4000)
    parser.add_argument("--backend", default="auto")
    options = parser.parse_args()
    texts = simulate(n_items=options.texts).annotations.items["text"].to_list()
    bundle, seconds = Bundle.read(options.bundle), Counter()
    scorers = {n_heads: with_heads(bundle, n_heads, options.backend) for n_heads in (FEW, MANY)}
    for scorer in scorers.values():
        scorer.table(texts[:64])  # warm up
    for n_heads, scorer in [*scorers.items()] * ROUNDS:
        began = time.process_time()
        scorer.table(texts)
        seconds[n_heads] += (time.process_time() - began) / ROUNDS
    for n_heads, own in seconds.items():
        print(f"{n_heads:5,} heads, {scorers[n_heads].backend}: {len(texts) / own:,.0f} texts/s")
    print(f"{MANY:,} heads take {seconds[MANY] / seconds[FEW]:.2f} times as long as {FEW}.")


if __name__ == "__main__":
    main()
