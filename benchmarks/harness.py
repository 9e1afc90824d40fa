"""What the benchmarks share. Run each from the checkout, as `python -m benchmarks.NAME`."""

import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from jsonargparse import auto_cli

ROOT = Path(__file__).resolve().parent.parent
PROGRAM = [sys.executable, "-m", "marginal_abuse"]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TINY_BUNDLE = ROOT / "tests/compatibility/v1/bundle"
ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS", "RAYON_NUM_THREADS"], "1"
)


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    gigabytes: float
    output: str  # stdout and stderr together


def measure(command, env=None, status=0):
    """Run a process, with `env` added to ours, and return what it and its children cost."""
    import psutil  # which only the benchmarks that measure processes need

    command, env = [*map(str, command)], {k: str(v) for k, v in (os.environ | (env or {})).items()}
    started, before, peak, cpu = time.monotonic(), _reaped_cpu_seconds(), 0, {}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        parent = psutil.Process(process.pid)
        while process.poll() is None:
            began, peak = time.thread_time(), max(peak, peak_bytes(process.pid))
            with suppress(psutil.Error):
                family = [parent, *parent.children(recursive=True)]
                cpu |= {each.pid: sum(each.cpu_times()[:2]) for each in family}
                if len(family) > 1:  # PSS counts the pages that they share once
                    peak = max(peak, sum(each.memory_full_info().pss for each in family))
            with suppress(subprocess.TimeoutExpired):  # watching takes a fiftieth of a core
                process.wait(max(0.02, 50 * (time.thread_time() - began)))
        log.seek(0)
        output = log.read()
    if process.returncode != status:
        raise RuntimeError(f"{' '.join(command)} ended with status {process.returncode}:\n{output}")
    # The kernel's count is exact, but leaves out any child that nobody waited for.
    cpu_seconds = max(_reaped_cpu_seconds() - before, sum(cpu.values()))
    return Cost(time.monotonic() - started, cpu_seconds, peak / 1e9, output)


def _reaped_cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def peak_bytes(pid):
    """A live process's peak memory. Unlike `ru_maxrss`, it does not start at its parent's."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def restart_on_one_thread():
    """Start this command again, unless the libraries were already loaded with one thread."""
    if not ONE_THREAD.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | ONE_THREAD)


def print_table(rows, floats=".3f"):
    """Print dicts as a Markdown table. A generator's rows appear as they come."""
    columns = [*{key: 0 for row in rows for key in row}] if isinstance(rows, list) else None
    for number, row in enumerate(rows):
        columns = columns or list(row)
        if number == 0:
            print("\n|", " | ".join(columns), "|\n" + "| --- " * len(columns) + "|")
        cells = (format(v, floats) if isinstance(v, float) else v for v in map(row.get, columns))
        print("|", " | ".join("–" if c is None else str(c) for c in cells), "|", flush=True)


def print_shares(title, trial, cases, tries):
    """Print a row for each case: the mean over seeds of the dict `trial(seed, *settings)`."""

    def row(name, settings):
        means = pl.DataFrame([trial(seed, *settings) for seed in range(tries)]).mean()
        return {title: name} | means.row(0, named=True)

    print_table((row(*case) for case in cases.items()), ".1%")


def remembered(path, compute):
    """Return the JSON result stored at `path`, which `compute()` gives the first time."""
    if not (path := Path(path)).is_file():
        text = json.dumps(compute(), indent=2)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return json.loads(path.read_text())


def vote_table(votes, items):
    """A row for each vote: its item's row of `items`, its rater and its label."""
    return items[votes.item_index].with_columns(rater=votes.voters(), label=votes.label_index)


def vote_matrix(votes):
    """The labels as [items, raters], with NaN where there is no vote, as cleanlab takes them."""
    matrix = np.full((votes.n_items, votes.n_raters), np.nan)
    matrix[votes.item_index, votes.rater_index] = votes.label_index
    return matrix


def vote_turns(votes, rng):
    """Each vote's place, from 0, in a random order of its item's votes."""
    order = np.lexsort((rng.random(votes.n_votes), votes.item_index))
    return np.argsort(order) - np.searchsorted(votes.item_index, votes.item_index)


def command_line(*experiments):
    """Run the function, or the one that the first argument names. Its parameters are options.

    A parameter with no default is positional. One with no annotation is read as YAML.
    """
    summary = sys.modules[experiments[0].__module__].__doc__.partition("\n")[0]
    return auto_cli(list(experiments), description=summary)
