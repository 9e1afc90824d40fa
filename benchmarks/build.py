"""What `build` gives with its defaults on public data, in what time and memory.

    python -m benchmarks.build md_agreement --items 1500 --draws 0 1 2 --out runs/builds
    python -m benchmarks.build convabuse popquorn germs --rivals --out runs/builds
    python -m benchmarks.build simulated:n_items=20000 --out runs/builds

With --items, it builds from so many random training items, and the bundle then scores the test
split. Otherwise `build` gets the whole set, and keeps the test split apart itself. --rivals
compares it there with its own candidates, with character TF-IDF, and with MiniLM trained by `fit`.
Each build has an empty cache of features. A result that is already in --out is printed again.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
import psutil
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import average_precision_score, precision_score, recall_score

from marginal_abuse.data import Source, load_questions, storable
from marginal_abuse.data.splits import cross_fit_splits
from marginal_abuse.serving import Scorer
from marginal_abuse.shipping import evaluate
from marginal_abuse.stats.metrics import cross_entropy
from marginal_abuse.training import fit

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ACTIONS = [  # each gets [precision, recall] on test, if it has a threshold
    {"name": "precision 80", "precision": 0.8},
    {"name": "precision 70", "precision": 0.7},
    {"name": "recall 90", "recall": 0.9},
]
READING = {"popquorn": {"positive": "3,4,5", "test_fraction": 0.3}}


def measured_build(labels, out, *flags):
    """Run the command, and return its minutes, and the CPU minutes and peak GB of its processes."""
    started = time.monotonic()
    peak, cpu_seconds = 0, {}
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "marginal_abuse", "build", labels, "--out", out, *flags]
        process = psutil.Popen(command, env=os.environ | {"MARGINAL_ABUSE_CACHE": cache})
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
                cpu_seconds |= {each.pid: sum(each.cpu_times()[:2]) for each in family}
            with suppress(psutil.TimeoutExpired):
                process.wait(1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    summary = json.loads((out / "build.json").read_text())
    return {
        "model": f"{summary['encoder']} ({summary['kind']}, {summary['speed']['backend']})",
        "minutes": (time.monotonic() - started) / 60,
        "cpu_minutes": sum(cpu_seconds.values()) / 60,
        "gigabytes": peak / 1e9,
        "verdict": summary["verdict"]["status"],
        "pr_auc": summary["pr_auc"],
        "cross_entropy": summary["cross_entropy"],
    }


def from_sample(name, n_items, draw, out, flags):
    """Build from random training items, and measure the bundle on the test split."""
    questions = load_questions(name)
    training = questions.select_split("train")
    chosen = np.random.default_rng(draw).permutation(training.n_items) < n_items
    labels = storable(training.select_items(chosen), out.with_name("labels")).path
    table = pl.read_parquet(labels).rename({"vote_rater": "rater", "vote_label": "label"})
    table.select("item", "rater", "label", "text").write_csv(path := out.with_suffix(".csv"))
    out.with_suffix(".yaml").write_text(json.dumps(ACTIONS))
    result = measured_build(path, out, "--actions", out.with_suffix(".yaml"), *flags)
    test = questions.select_split("test").first
    scorer = Scorer.load(out)
    scores = scorer.table(test.items["text"])
    for action in scorer.bundle.actions:
        if action["threshold"] is not None:
            flagged = scores["probability"] >= action["threshold"]
            figures = precision_score, recall_score
            result[action["name"]] = [figure(test.majority(), flagged) for figure in figures]
    return result | {
        "out_of_fold_pr_auc": result["pr_auc"],
        "pr_auc": average_precision_score(test.majority(), scores["score"]),
        "cross_entropy": cross_entropy(test.positive_share(), scores["score"].to_numpy()),
    }


def tfidf_scores(source):
    """Return the test items' scores by logistic regression on character n-grams."""
    questions = cross_fit_splits(load_questions(source), source, 4)
    train, test = (questions.select_split(split).first for split in ("train", "test"))
    vectorizer = TfidfVectorizer(
        analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True, min_df=2
    )
    learnt = vectorizer.fit_transform(train.items["text"].fill_null(""))
    model = LogisticRegressionCV(Cs=[1, 3, 10, 30], cv=3, scoring="neg_log_loss", max_iter=300)
    model.fit(learnt, train.majority())
    shares = model.predict_proba(vectorizer.transform(test.items["text"].fill_null("")))
    columns = {f"p_{name}": shares[:, k] for k, name in enumerate(train.classes)}
    return test.items.select("text").with_columns(
        **({"score": shares[:, 1]} if train.is_binary else columns)
    )


def rivals(name, out):
    """Return, by rival, the test PR AUC: [the build's, the rival's, the lead's 95% interval]."""
    reading = READING.get(name, {})
    others = {}
    if name != "germs":  # where it is slow. docs/results.md has the figures of `fit`.
        folder = out.with_suffix(".fit")
        others["MiniLM by fit"] = fit(name, encoder=MINILM, out=folder, resume=True, **reading)
    others["character TF-IDF"] = tfidf_scores(
        Source.of(name, **{"test_fraction": 0} | reading)
    ).unique("text")
    for candidate in json.loads((out / "build.json").read_text())["candidates"]:
        if len(candidate["runs"]) == 1 and not candidate["chosen"]:
            others[f"{candidate['encoder']} ({candidate['kind']})"] = out / candidate["runs"][0]
    gaps = {}
    for title, other in others.items():
        gap = evaluate(out, against=other, out=out.with_suffix(".against")).against
        gaps[title] = [gap["pr_auc"][key] for key in ("ours", "theirs", "interval")]
    return gaps


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="+")
    parser.add_argument("--items", type=int)
    parser.add_argument("--draws", type=int, nargs="+", default=[0])
    parser.add_argument("--rivals", action="store_true")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes")
    args, flags = parser.parse_known_args()
    flags += ["--minutes", args.minutes] if args.minutes else []
    for name in args.names:
        for draw in args.draws:
            title = f"{name}-{args.items}-{draw}" if args.items else name
            out = args.out / "".join(c if c.isalnum() else "_" for c in title)
            if not (path := out.with_suffix(".json")).is_file():
                if args.items:
                    result = from_sample(name, args.items, draw, out, flags)
                else:
                    reading = [f"--{key}={value}" for key, value in READING.get(name, {}).items()]
                    result = measured_build(name, out, *reading, "--target_precision=0.8", *flags)
                path.write_text(json.dumps(result))
            result = json.loads(path.read_text())
            if args.rivals and "rivals" not in result:
                result["rivals"] = rivals(name, out)
                path.write_text(json.dumps(result))
            print(title, json.dumps(result, indent=2), flush=True)


if __name__ == "__main__":
    main()
