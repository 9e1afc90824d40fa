"""Copies of training texts with harmless ones around them, which teach a model to ignore those.

Sentences are scored apart, but padding need not start a new sentence. Copies of harmless texts
teach the other side: that a long harmless text is harmless.
"""

import numpy as np

from marginal_abuse.data.annotations import Input, Ints
from marginal_abuse.data.suggested_rows import FOLD
from marginal_abuse.tasks.kinds import tasks_of
from marginal_abuse.training.splits import Split

_LONGEST = 500  # characters, in a text that is padded or that pads
_MOST_JOINED = 10


def padded_copies(train: Split, share: float) -> tuple[Ints, list[Input]]:
    """Return (the item of each copy, its text and any context), for this share of the items.

    A copy keeps its item's votes. Padding is a text that every rater found harmless, from the same
    fold, so no model learns from a text that judges it. The order of the items changes nothing.
    """
    assert train.questions is not None
    n_items = train.questions.n_items
    inputs = train.inputs()[:n_items]
    is_short = np.array([len(text) <= _LONGEST for text, *_ in inputs])
    is_harmless = is_short.copy()
    for name, task in tasks_of(train.questions).items():
        answered = np.zeros(n_items, bool)
        answered[train.questions.rows[name]] = train.questions.votes[name].class_shares()[:, 0] == 1
        is_harmless &= answered & (not task.presumed)
    random = np.random.default_rng(0)
    order = train.items["item"][:n_items].arg_sort().to_numpy()
    folds = train.items[FOLD].to_numpy()[order] if FOLD in train.items else np.zeros(n_items)
    items: list[int] = []
    copies: list[Input] = []
    for fold in np.unique(folds):
        rows = order[(folds == fold) & is_short[order]]
        if not len(harmless := rows[is_harmless[rows]]):
            continue
        for count, item in enumerate(random.permutation(rows)[: int(share * len(rows))]):
            is_pile = is_harmless[item] and count % 8 == 0
            size = random.integers(1, _MOST_JOINED if is_pile else 3)
            texts = [inputs[row][0] for row in random.choice(harmless, size)]
            texts.insert(random.integers(size + 1), inputs[item][0])
            items.append(item)
            copies.append((" ".join(texts), *inputs[item][1:]))
    return np.array(items, int), copies
