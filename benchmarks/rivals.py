"""What a team would get without `build`, from the items that `benchmarks.build` gives it.

    python -m benchmarks.rivals md_agreement --items 1500 --draws "[3,4]"

The rivals that train learn the majority vote, with their libraries' usual settings. Their CPU time
includes scoring the test split. A result that is already in --out is printed again.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import softmax
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline

from benchmarks.build import figures, sample, with_mean
from benchmarks.harness import MINILM, command_line, print_table, remembered


def guessing(train, texts):
    """Give every text the training votes' share of yes."""
    return np.full(len(texts), train.positive_share().mean())


def detoxify(train, texts):
    """Return the `toxic` output of Detoxify's original model, which learns nothing from `train`."""
    from transformers import pipeline

    classify = pipeline("text-classification", "unitary/toxic-bert", top_k=None, truncation=True)
    by_length = sorted(set(texts), key=len)
    outputs = dict(zip(by_length, classify(by_length, batch_size=32), strict=True))
    return [next(o["score"] for o in outputs[text] if o["label"] == "toxic") for text in texts]


def tfidf(train, texts):
    """Return the scores of a logistic regression on character n-grams, with a tuned penalty."""
    model = make_pipeline(
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True, min_df=2),
        LogisticRegressionCV(Cs=[1, 3, 10, 30], cv=3, scoring="neg_log_loss", max_iter=300),
    )
    return model.fit(train.items["text"].to_list(), train.majority()).predict_proba(texts)[:, 1]


def trainer(train, texts):
    """Return the scores of MiniLM after transformers' `Trainer`: 3 epochs, 8 items a step, 5e-5."""
    import transformers as hf

    hf.set_seed(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(MINILM)
    model = hf.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=2)
    encode = partial(tokenizer, truncation=True)
    pairs = zip(train.items["text"], train.majority().tolist(), strict=True)
    rows = [{**encode(text), "labels": label} for text, label in pairs]
    with tempfile.TemporaryDirectory() as folder:
        arguments = hf.TrainingArguments(folder, save_strategy="no", disable_tqdm=True)
        fitter = hf.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
        fitter.train()
        return softmax(fitter.predict([*map(encode, texts)]).predictions, axis=1)[:, 1]


def tested(rival, train, test):
    started = time.process_time()
    scores = rival(train, test.items["text"].to_list())
    return figures(test, scores) | {"CPU minutes": (time.process_time() - started) / 60}


def rivals(
    name: str,
    items: int | None = None,
    draws: tuple[int, ...] = (0,),
    out: Path = Path("runs/rivals"),
):
    """Measure each rival on a yes/no set's published test split.

    Args:
        name: A named set.
        items: How many random training items to learn from. By default, all but the test split.
        draws: The seeds that draw those items.
        out: Where the results are kept.
    """
    table = []
    for rival in (guessing, detoxify, tfidf, trainer):
        rows = []
        for draw in draws:
            drawn = "" if rival is detoxify else f"-{items or 'all'}-{draw}"
            test = partial(tested, rival, *sample(name, items, draw))
            stored = remembered(out / f"{name}-{rival.__name__}{drawn}.json", test)
            rows.append({"draw": draw} | stored)
        table += [{"rival": rival.__name__} | row for row in with_mean(rows)]
    print_table(table)


EXPERIMENTS = [rivals]

if __name__ == "__main__":
    command_line(*EXPERIMENTS)
