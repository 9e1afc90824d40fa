"""`aggregate` against its peers, as whole processes from CSV to CSV, on simulated votes.

    python benchmarks/aggregate_speed.py                  # 1.9 million votes; peers need 6 GB
    python benchmarks/aggregate_speed.py --items 20000    # a quick check

Every process gets one thread. Ratios are of CPU time, which other work disturbs least.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

METHODS = ["snorkel", "flyingsquid", "bayesian"]
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"], "1")
ROOM = {"MARGINAL_ABUSE_MEMORY_GB": "16"}  # the largest table is past the default limit on rows

# The table is written by another process, because a child's peak memory starts at its parent's.
WRITE = """
import sys, polars as pl
from marginal_abuse.data import simulate
votes = simulate(n_items=int(sys.argv[2]), n_raters=int(sys.argv[3]), prevalence=0.1).annotations
rater = pl.Series(votes.raters).gather(votes.rater_index)
table = pl.DataFrame({"item": votes.item_index, "rater": rater, "label": votes.label_index})
table.write_csv(sys.argv[1])
"""
SNORKEL = """
import sys, numpy as np, pandas as pd
from snorkel.labeling.model import LabelModel
votes = pd.read_csv(sys.argv[1])
(rows, items), (columns, raters) = pd.factorize(votes["item"]), pd.factorize(votes["rater"])
matrix = np.full((len(items), len(raters)), -1)
matrix[rows, columns] = votes["label"]
model = LabelModel(cardinality=2, verbose=False)
model.fit(matrix, class_balance=[0.9, 0.1], seed=0, progress_bar=False)
pd.DataFrame(model.predict_proba(matrix), index=items).to_csv(sys.argv[2])
"""
CROWD_KIT = """
import sys, pandas as pd
from crowdkit.aggregation import DawidSkene
votes = pd.read_csv(sys.argv[1]).rename(columns={"item": "task", "rater": "worker"})
DawidSkene().fit_predict_proba(votes).to_csv(sys.argv[2])
"""


class Cost(NamedTuple):
    cpu: float
    wall: float
    gigabytes: float


def measure(*args):
    """Run Python with these arguments, and return what it cost."""
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        command = [sys.executable, *map(str, args)]
        child = subprocess.Popen(
            command, env=os.environ | ONE_THREAD | ROOM, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            log.seek(0)
            sys.exit(f"A process ended with status {child.returncode}:\n{log.read()}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(usage.ru_utime + usage.ru_stime, time.perf_counter() - start, peak / 1e9)


def show(name, cost, note=""):
    figures = f"{cost.cpu:6.1f} s CPU {cost.wall:6.1f} s wall {cost.gigabytes:5.2f} GB"
    print(f"  {name:<22}{figures}  {note}", flush=True)
    return cost


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--items", type=int, default=380_000, help="each has five votes")
    n_items = parser.parse_args().items
    with tempfile.TemporaryDirectory() as folder:
        votes, out = Path(folder, "votes.csv"), Path(folder, "labels.csv")

        def prepare(n_items, n_raters):
            measure("-c", WRITE, votes, n_items, n_raters)
            print(f"{5 * n_items:,} votes, {n_raters:,} raters")

        def ours(*args):
            return measure("-m", "marginal_abuse", "aggregate", votes, "--out", out, *args)

        prepare(n_items, 248)
        package = show("snorkel package", measure("-c", SNORKEL, votes, out))
        crowd_kit = show("crowd-kit Dawid-Skene", measure("-c", CROWD_KIT, votes, out))
        show("--help", ours("--help"))
        show("majority", ours())
        base = {}
        for method in METHODS:
            base[method] = cost = ours("--method", method)
            name, peer = ("crowd-kit", crowd_kit) if method == "bayesian" else ("snorkel", package)
            show(method, cost, f"{peer.cpu / cost.cpu:.1f}× as fast as the {name} package")

        for size, n_raters in ((10 * n_items, 248), (n_items, 8000)):
            prepare(size, n_raters)
            for method in METHODS:
                cost, first = ours("--method", method), base[method]
                time_ratio, memory_ratio = cost.cpu / first.cpu, cost.gigabytes / first.gigabytes
                show(method, cost, f"{time_ratio:.1f}× the time, {memory_ratio:.1f}× the memory")


if __name__ == "__main__":
    main()
