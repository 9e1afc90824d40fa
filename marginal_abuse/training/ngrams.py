"""Fit the encoder of character n-grams: a ridge regression of the vote shares on their TF-IDF.

Its features are the shares that it predicts, and a frozen model's head turns those into logits.
The head must see what the regression says of new texts, so it learns from out-of-fold features.
"""

import re

import numpy as np
import torch
from scipy import sparse
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

from marginal_abuse.data import Questions
from marginal_abuse.data.suggested_rows import FOLD
from marginal_abuse.encoding.composite import N_BUCKETS, N_LETTERS, NGrams
from marginal_abuse.encoding.tokenizer import Tokenizer, Tokens
from marginal_abuse.tasks.windows import PART
from marginal_abuse.training.batches import Features

_MOST_FOLDS = 4


def spelt_by(tokenizer: Tokenizer, width: int) -> NGrams:
    """Return an unfitted encoder that knows how the tokenizer's tokens are spelt, in lower case."""
    vocabulary = tokenizer.vocabulary()
    pieces = np.zeros(max(vocabulary.values()) + 1, f"<U{N_LETTERS}")
    # Most tokenizers mark the start of a word. WordPiece marks the rest, and `scratch` neither.
    space = "" if sum(piece[:1] in "▁Ġ" for piece in vocabulary) > 100 else " "
    for piece, token in vocabulary.items():
        pieces[token] = re.sub("[▁Ġ]", " ", space + piece).removeprefix(" ##").lower()
    encoder = NGrams(len(pieces), width)
    encoder.model.spelling = torch.from_numpy(pieces.view(np.int32).reshape(-1, N_LETTERS))
    return encoder


@torch.no_grad()
def fit_ngrams(encoder: NGrams, tokens: Tokens, questions: Questions) -> Features:
    """Give the encoder the mean of the folds' regressions, and return out-of-fold features.

    They have a row for each in `tokens`: the windows of the items of `questions`, which have a
    `FOLD`. The regression reads all of an item's windows together.
    """

    def weighted() -> sparse.csr_array:
        """Return the weight of each n-gram in each window, as [windows, buckets]."""
        parts = []
        for rows in np.array_split(windows, len(windows) // 64 + 1):
            inputs = (torch.from_numpy(part).to(device) for part in tokens.inputs(rows, 0))
            buckets, weights = (part.cpu().numpy() for part in encoder.grams(*inputs))
            cells = weights[weights > 0], (weights.nonzero()[0], buckets[weights > 0])
            parts.append(sparse.csr_array(cells, (len(rows), N_BUCKETS)))
        return sparse.vstack(parts)

    device = encoder.model.device
    windows = np.arange(len(tokens.owners))
    to_items = sparse.csr_array((1.0 * (tokens.kinds != PART), (tokens.owners, windows)))
    n_texts = np.bincount((to_items @ weighted()).indices, minlength=N_BUCKETS)
    encoder.model.idf[:] = torch.from_numpy(1 + np.log((1 + questions.n_items) / (1 + n_texts)))
    of_windows = weighted()
    tfidf = normalize(to_items @ of_windows)
    folds = questions.items[FOLD].to_numpy() % _MOST_FOLDS
    features = np.zeros((len(windows), encoder.width), np.float32)
    maps = []
    for fold in np.unique(folds):
        columns = []
        for name, votes in questions.votes.items():
            rows = questions.rows[name]
            weights = (folds[rows] != fold) + 1e-9  # so that no question is left with none
            ridge = Ridge(tol=1e-2).fit(tfidf[rows], votes.class_shares()[:, 1:], weights)
            columns.append(np.vstack([ridge.coef_.reshape(-1, N_BUCKETS).T, ridge.intercept_]))
        maps.append(np.hstack(columns))
        held_out = folds[tokens.owners] == fold
        features[held_out] = of_windows[held_out] @ maps[-1][:-1] + maps[-1][-1]
    mean = torch.from_numpy(np.mean(maps, axis=0))
    encoder.model[0].weight[:], encoder.model.bias[:] = mean[:-1], mean[-1]
    return features
