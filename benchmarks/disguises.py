"""How a model's flags hold under disguises, and what that costs.

    python -m benchmarks.disguises runs/builds/convabuse convabuse [--split test] [--items 250]

It takes up to --items rightly flagged texts and as many harmless ones. "Plain" is the same model
with no normalising and no sentences, at the threshold that flags as many clean texts.
"""

import argparse
import time
from dataclasses import replace

import numpy as np
from sklearn.metrics import average_precision_score

from marginal_abuse.data import load_questions
from marginal_abuse.evaluation.disguises import DISGUISES
from marginal_abuse.serving import Scorer
from marginal_abuse.text import SENTENCE


def reading(scorer, **fields):
    """Return a scorer of the same model, whose tokenizer has other fields."""
    bundle = replace(scorer.bundle, tokenizer=replace(scorer.bundle.tokenizer, **fields), int8=None)
    return Scorer(bundle, scorer.backend, "cpu", scorer.batch_size, scorer.long_texts)


def robustness(scorer, texts, labels, n_flagged, n_items):
    """Return figures by name, at the threshold that flags `n_flagged` of the clean texts."""
    clean = scorer.probabilities(texts)
    threshold = scorer.threshold if n_flagged is None else np.sort(clean)[-n_flagged]
    flagged = clean >= threshold
    figures = {"PR AUC": f"{average_precision_score(labels, clean):.4f}", "Flagged": flagged.sum()}
    random = np.random.default_rng(0)
    harmless = random.permutation(np.flatnonzero(~labels))
    caught = random.permutation(np.flatnonzero(labels & flagged))[:n_items]
    rows = np.r_[caught, harmless[:n_items]]
    figures["Texts tried"] = f"{len(caught)}, {len(rows) - len(caught)}"
    disguised = [disguise(texts[row]) for row in rows for disguise in DISGUISES.values()]
    after = scorer.probabilities(disguised).reshape(len(rows), -1) >= threshold
    for name, now in zip(DISGUISES, after.T, strict=True):
        kept, further = now[: len(caught)], (now & ~flagged[rows])[len(caught) :]
        figures[f"{name}: kept, further"] = f"{kept.mean():.1%}, {further.mean():.1%}"
    tens = harmless[: min(len(harmless) // 10, n_items // 4) * 10].reshape(-1, 10)
    joined = scorer.probabilities([" ".join(texts[row] for row in ten) for ten in tens])
    figures["Ten harmless: joined, any alone, each alone"] = (
        f"{np.mean(joined >= threshold):.1%}, {flagged[tens].any(1).mean():.1%}, "
        f"{flagged[tens].mean():.1%}"
    )
    return figures | {"The empty text": f"{scorer.probabilities([''])[0]:.3f}"}


def milliseconds(scorers, texts):
    """Return each scorer's least time for a text, over three turns."""
    times = []
    for scorer in 3 * scorers:
        started = time.perf_counter()
        scorer.probabilities(texts)
        times.append(1000 * (time.perf_counter() - started) / len(texts))
    return np.reshape(times, (3, -1)).min(0).round(2)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--split", default="test")
    parser.add_argument("--items", type=int, default=250)
    parser.add_argument("--plain", action="store_true", help="Add the plain model's figures.")
    parser.add_argument("--speed", action="store_true", help="Add the times.")
    args = parser.parse_args()
    votes = load_questions(args.data).select_split(args.split).first
    rows = np.random.default_rng(0).permutation(votes.n_items)[: 6 * args.items]
    texts = votes.items["text"].fill_null("").gather(rows).to_list()
    labels = votes.majority()[rows] > 0
    scorer = Scorer.load(args.model)
    columns = [robustness(scorer, texts, labels, None, args.items)]
    plain = reading(scorer, normalising=0, sentences=False)
    if args.plain:
        columns.append(robustness(plain, texts, labels, columns[0]["Flagged"], args.items))
    for name in columns[0]:
        print(f"| {name} | " + " | ".join(str(column[name]) for column in columns) + " |")
    if args.speed:
        scorers = [plain, reading(scorer, sentences=False), scorer]
        distinct = list(dict.fromkeys(texts))
        short = [text for text in distinct if len(SENTENCE.findall(text)) == 1]
        print("Milliseconds a text: plain, normalised, and with sentences too")
        print("One sentence:", milliseconds(scorers, short[:100]))
        print("All texts:", milliseconds(scorers, distinct[:100]))


if __name__ == "__main__":
    main()
