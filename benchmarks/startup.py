"""Time and memory from launching `fit` to the end of its first step, at the paper's size.

    python -m benchmarks.startup

380,000 simulated training texts, with five votes each, are read from a CSV file, aggregated and
tokenised. The second run finds the cache that the first one left.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl
from lightning import Callback

from marginal_abuse.data import simulate


class ReportFirstStep(Callback):
    def on_train_batch_end(self, *args):
        peak = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]
        print(f"first step {time.time()} {peak}", file=sys.stderr, flush=True)
        os._exit(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="dawid_skene")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        votes = simulate(n_items=400_000, n_raters=248, prevalence=0.093).annotations
        splits = pl.Series(["train"] * 380_000 + ["val", "test"] * 10_000)
        items = votes.items.select("item", "text", split=splits)[votes.item_index]
        items.with_columns(rater=votes.rater_index, label=votes.label_index).write_csv(
            f"{folder}/a.csv"
        )
        command = [
            sys.executable,
            "main.py",
            "fit",
            f"--config=configs/method/{options.method}.yaml",
        ]
        command += [f"--data.source.path={folder}/a.csv", f"--model.encoder={options.encoder}"]
        command += [
            "--trainer.callbacks+=benchmarks.startup.ReportFirstStep",
            "--trainer.devices=1",
        ]
        for name in ("first", "second"):
            start = time.time()
            log = subprocess.run(
                [*command, f"--trainer.default_root_dir={folder}/{name}"],
                env={**os.environ, "MARGINAL_ABUSE_CACHE": f"{folder}/cache"},
                capture_output=True,
                text=True,
                check=True,
            ).stderr
            end, peak = map(float, re.search(r"first step (\S+) (\S+)", log).groups())
            reused = ", ".join(sorted(set(re.findall(r"Reusing cached (\w+)", log)))) or "nothing"
            print(f"{name} run: {end - start:.1f} s, {peak / 2**20:.2f} GB, reused {reused}")


if __name__ == "__main__":
    main()
