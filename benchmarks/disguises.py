"""How a model's flags hold under disguises, and what its defences cost.

From a random sample of a split, it takes texts that are rightly flagged and as many harmless ones.
A disguise's cell has the share of the first that stay flagged, and of the second that become
flagged. Sets of ten harmless texts are then joined into one. "Off" is the same model with no
normalising and no sentences, at the threshold that flags as many clean texts.

Each time is the least of three turns on 100 distinct texts, with one thread.
"""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.metrics import average_precision_score

from benchmarks.harness import command_line, print_table, restart_on_one_thread
from marginal_abuse.data import load_questions
from marginal_abuse.evaluation.disguises import DISGUISES
from marginal_abuse.serving import Scorer
from marginal_abuse.text import SENTENCE


def reading(scorer, **fields):
    """Return a scorer of the same model, whose tokenizer has other fields."""
    bundle = replace(scorer.bundle, tokenizer=replace(scorer.bundle.tokenizer, **fields), int8=None)
    return Scorer(bundle, scorer.backend, "cpu", scorer.batch_size, scorer.long_texts)


def robustness(scorer, texts, labels, n_flagged, n_items):
    """Return figures by name, at the threshold that flags `n_flagged` clean texts, if given."""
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
    return figures


def milliseconds(scorers, texts):
    """Return each scorer's least time for a text, by its name."""
    times = {name: [] for name in scorers}
    for name in 3 * [*scorers]:
        started = time.perf_counter()
        scorers[name].probabilities(texts)
        times[name].append(1000 * (time.perf_counter() - started) / len(texts))
    return {name: min(turns) for name, turns in times.items()}


def disguises(model: Path, data: str, split: str = "test", items: int = 250):
    """How a model's flags hold under disguises, with its defences and without.

    Args:
        model: The folder that `build`, `export` or `fit` wrote.
        data: A data set with one yes/no question.
        split: Where the texts come from.
        items: The most texts of each kind to disguise. The sample is six times as large.
    """
    restart_on_one_thread()
    votes = load_questions(data).select_split(split).first
    rows = np.random.default_rng(0).permutation(votes.n_items)[: 6 * items]
    texts = votes.items["text"].fill_null("").gather(rows).to_list()
    labels = votes.majority()[rows] > 0
    scorer = Scorer.load(model)
    plain = reading(scorer, normalising=0, sentences=False)
    on = robustness(scorer, texts, labels, None, items)
    off = robustness(plain, texts, labels, on["Flagged"], items)
    print_table({"": name, "On": on[name], "Off": off[name]} for name in on)

    scorers = {"Off": plain, "Normalised": reading(scorer, sentences=False), "On": scorer}
    distinct = list(dict.fromkeys(texts))
    short = [text for text in distinct if len(SENTENCE.findall(text)) == 1]
    print_table(
        {"Milliseconds a text": name, **milliseconds(scorers, some[:100])}
        for name, some in (("One sentence", short), ("All texts", distinct))
    )


EXPERIMENTS = [disguises]

if __name__ == "__main__":
    command_line(*EXPERIMENTS)
