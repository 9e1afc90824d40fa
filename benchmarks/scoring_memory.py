"""The peak memory of `score`, as a whole process, on inputs of growing size.

python benchmarks/scoring_memory.py BUNDLE    # a tiny model's, such as the demo's, is quickest
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# The input is written by another process, because a child's peak memory starts at its parent's.
WRITE = """
import sys, polars as pl
from pathlib import Path
path, rows, words = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
text = pl.format("{} {}", "id", pl.lit("word " * words))
table = pl.DataFrame({"id": range(rows)}).with_columns(text=text)
getattr(table, "write_" + path.suffix[1:].replace("jsonl", "ndjson"))(path)
"""


def peak_megabytes(bundle, folder, suffix, rows, words):
    path = Path(folder, f"texts.{suffix}")
    subprocess.run([sys.executable, "-c", WRITE, path, str(rows), str(words)], check=True)
    command = ["score", bundle, path, "--out", Path(folder, f"scores.{suffix}")]
    process = subprocess.Popen(
        [sys.executable, "-m", "marginal_abuse", *command], stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"`score` failed on {path.name}.")
    return usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("bundle")
    parser.add_argument("--rows", type=int, default=200_000)
    options = parser.parse_args()
    rows = options.rows
    cases = [(s, n, 4) for s in ("csv", "jsonl", "parquet") for n in (rows // 10, rows)]
    with tempfile.TemporaryDirectory() as folder:
        for suffix, n, words in [*cases, ("jsonl", 1, 200_000), ("jsonl", 10, 200_000)]:
            peak = peak_megabytes(options.bundle, folder, suffix, n, words)
            print(f"{suffix:8}{n:>10,} texts of {words:>9,} words {peak:7.0f} MB", flush=True)


if __name__ == "__main__":
    main()
