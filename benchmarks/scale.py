"""The time and peak memory of whole processes, on large simulated inputs. It needs Linux.

reading
    A process with one thread and 4 GB of address space calls `load` on each file. The last three
    files are past the limits, and should be refused cheaply. The files of 1.9 million votes, other
    than the JSON document, are read three times, and the run with the median time is shown.

aggregating
    `aggregate` and its peers go from CSV to CSV, with one thread, on five votes an item. Then come
    ten times the items, which is past the default limit on rows, and 8,000 raters in place of 248.
    The peers need 6 GB. Ratios are of CPU time, which other work disturbs least.

startup
    From launching `fit` to the end of its first step, at the paper's size: 380,000 training texts
    with five votes each are read from a CSV file, aggregated and tokenised. The second run finds
    the cache that the first one left. Python's bytecode is taken to be on disk, as pip leaves it.

scoring
    `score` reads and writes each format, with a tiny model in ONNX. The texts have five words, or
    200,000.
"""

import gzip
import io
import os
import re
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
from lightning import Callback
from pyarrow.parquet import ParquetWriter

from benchmarks.harness import (
    MINILM,
    ONE_THREAD,
    PROGRAM,
    TINY_BUNDLE,
    command_line,
    measure,
    peak_bytes,
    print_table,
    vote_table,
)
from marginal_abuse.data import simulate

LOAD = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9,) * 2)
from marginal_abuse import UserError
from marginal_abuse.data import load
try:
    votes = load(sys.argv[1], raters="r*" if sys.argv[1].endswith("wide.csv") else None)
    print(f"{votes.n_votes:,} votes")
except UserError as error:
    print("refused:", str(error).partition(": ")[2][:60].replace("\\n", " "))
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


def votes(n=1_900_000):
    row, labels = pl.int_range(n), np.random.default_rng(0).integers(2, size=n)
    return pl.select(item=row // 5, rater=pl.format("r{}", row * 7 % 248), label=labels)


def write_quoted(path):
    text = pl.format('Well, comment {} says "so"\nand goes on for some more words', "item")
    votes().with_columns(text=text).write_csv(path)


def write_most_rows(path):
    votes(7_990_000).with_columns(text=pl.format("{} " + "word " * 8, "item")).write_csv(path)


def write_wide(path):
    pl.DataFrame({"id": range(10)} | {f"r{n}": [n % 2] * 10 for n in range(8000)}).write_csv(path)


def write_100m_rows(path):
    table = pl.select(item=pl.repeat(1, 10**6), rater=1, label=1).to_arrow()
    with ParquetWriter(path, table.schema) as writer:
        for _ in range(100):
            writer.write_table(table)


def write_3gb(path):
    block = gzip.compress(b"an item,a rater,1\n" * 2**20, 1)
    path.write_bytes(gzip.compress(b"item,rater,label\n") + block * 160)


def write_far_cell(path):
    votes(1).write_excel(plain := io.BytesIO())
    row = b'<row r="1048576"><c r="XFD1048576"><v>1</v></c></row></sheetData>'
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"</sheetData>", row))


# What writes each file, and how often it is read.
FILES = {
    "votes.csv": (lambda path: votes().write_csv(path), 3),
    "shuffled.csv": (
        lambda path: votes().sample(fraction=1, shuffle=True, seed=0).write_csv(path),
        3,
    ),
    "quoted_texts.csv": (write_quoted, 3),
    "votes.parquet": (lambda path: votes().write_parquet(path), 3),
    "votes.json": (lambda path: votes().write_json(path), 1),
    "8m_votes.csv": (write_most_rows, 1),
    "wide.csv": (write_wide, 1),
    "100m_rows.parquet": (write_100m_rows, 1),
    "3gb.csv.gz": (write_3gb, 1),
    "far_cell.xlsx": (write_far_cell, 1),
}


class StopAfterOneStep(Callback):
    def on_train_batch_end(self, *args):
        print("peak bytes", peak_bytes(os.getpid()), flush=True)  # `measure` could be too late
        os._exit(0)


def cells(cost):
    return {"CPU seconds": f"{cost.cpu_seconds:.1f}", "Peak GB": f"{cost.gigabytes:.2f}"}


def reading(files: tuple[str, ...] = tuple(FILES)):
    """`load` on large files, and on files past its limits."""
    env = ONE_THREAD | {"MALLOC_ARENA_MAX": "1"}  # each arena reserves addresses that it never uses

    def row(name):
        write, turns = FILES[name]
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, name))
            costs = [measure([sys.executable, "-c", LOAD, path], env) for _ in range(turns)]
        cost = sorted(costs, key=lambda cost: cost.cpu_seconds)[turns // 2]
        return {"File": name, **cells(cost), "Outcome": cost.output.splitlines()[-1]}

    print_table(map(row, files))


def aggregating(items: int = 380_000):
    """`aggregate` against the snorkel package and crowd-kit."""
    methods = ["snorkel", "flyingsquid", "bayesian"]
    env = ONE_THREAD | {"MARGINAL_ABUSE_MEMORY_GB": 16}
    with tempfile.TemporaryDirectory() as folder:
        path, out = Path(folder, "votes.csv"), Path(folder, "labels.csv")
        commands = {
            "the snorkel package": [sys.executable, "-c", SNORKEL, path, out],
            "crowd-kit's Dawid-Skene": [sys.executable, "-c", CROWD_KIT, path, out],
        }
        for method in ["majority", *methods]:
            commands[method] = [*PROGRAM, "aggregate", path, "--out", out, "--method", method]
        cases = [(items, 248, commands), (10 * items, 248, methods), (items, 8000, methods)]
        for n_items, n_raters, names in cases:
            crowd = simulate(n_items=n_items, n_raters=n_raters, prevalence=0.1).annotations
            vote_table(crowd, pl.DataFrame({"item": range(n_items)})).write_csv(path)
            title = f"{crowd.n_votes:,} votes, {n_raters:,} raters"
            del crowd  # which leaves room for the process that is measured
            print_table({title: name, **cells(measure(commands[name], env))} for name in names)


def startup(items: int = 380_000, method: str = "dawid_skene", encoder: str = MINILM):
    """From launching `fit` on so many training texts to the end of its first step."""
    held_out = items // 38
    crowd = simulate(n_items=items + 2 * held_out, n_raters=248, prevalence=0.093).annotations
    splits = pl.Series(["train"] * items + ["val", "test"] * held_out)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "votes.csv")
        vote_table(crowd, crowd.items.select("item", "text", split=splits)).write_csv(path)
        command = [*PROGRAM, "fit", path, f"--config=configs/method/{method}.yaml"]
        command += [f"--encoder={encoder}", "--trainer.devices=1"]
        command += ["--trainer.callbacks+=benchmarks.scale.StopAfterOneStep"]

        def row(name):
            cache = {"MARGINAL_ABUSE_CACHE": Path(folder, "cache")}
            cost = measure([*command, "--out", Path(folder, name)], cache)
            peak = int(re.search(r"peak bytes (\d+)", cost.output)[1]) / 1e9
            reused = ", ".join(sorted(set(re.findall(r"Reusing cached (\w+)", cost.output))))
            return {"Run": name, "Seconds": cost.seconds, "Peak GB": peak, "Reused": reused or None}

        print_table(map(row, ("first", "second")), ".2f")


def scoring(rows: int = 200_000, bundle: Path = TINY_BUNDLE):
    """The peak memory of `score`, on inputs of growing size."""

    def row(suffix, n_texts, n_words):
        text = pl.format("{} {}", "id", pl.lit("word " * n_words))
        table = pl.DataFrame({"id": range(n_texts)}).with_columns(text=text)
        with tempfile.TemporaryDirectory() as folder:
            path, out = Path(folder, f"texts.{suffix}"), Path(folder, f"scores.{suffix}")
            getattr(table, "write_" + suffix.replace("jsonl", "ndjson"))(path)
            cost = measure([*PROGRAM, "score", bundle, path, "--out", out])
        size = f"{n_texts:,} texts of {n_words + 1:,} words"
        return {"Format": suffix, "Input": size, "Peak MB": round(1000 * cost.gigabytes)}

    cases = [(suffix, n, 4) for suffix in ("csv", "jsonl", "parquet") for n in (rows // 10, rows)]
    cases += [("jsonl", 1, 200_000), ("jsonl", 10, 200_000), ("jsonl", 4 * rows, 4)]
    print_table(row(*case) for case in cases)


EXPERIMENTS = [reading, aggregating, startup, scoring]

if __name__ == "__main__":
    command_line(*EXPERIMENTS)
