"""The two encoders that are no transformer: several side by side, and character n-grams.

Both read token ids and give features, so checkpoints, bundles and ONNX hold them like any other.
"""

import json
import re
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn.functional import pad

from marginal_abuse.data import Questions
from marginal_abuse.data.suggested_rows import FOLD
from marginal_abuse.encoding import Readout
from marginal_abuse.encoding.encoder import Encoder
from marginal_abuse.encoding.tokenizer import Features, Tokenizer, Tokens
from marginal_abuse.tasks.windows import PART

NGRAMS = "character TF-IDF"  # what runs and reports call that encoder
N_BUCKETS = 262_139  # a prime
N_LETTERS = 16  # that are read of a token
_LONGEST_GRAM = 5
_HASH_BASE = 31_337
_MOST_FOLDS = 4


def encoder_from_config(config_json: str, readout: Readout) -> Encoder:
    """Return an encoder of any kind with random weights, ready for stored ones."""
    settings = json.loads(config_json)
    if parts := settings.get("side_by_side"):
        return SideBySide([encoder_from_config(json.dumps(part), way) for part, way in parts])
    if readout == "ngrams":
        return NGrams(**settings)
    return Encoder.from_config(config_json, readout)


class SideBySide(Encoder):
    """Encoders that read the same tokens, as one. Its features are theirs, end to end."""

    def __init__(self, parts: Sequence[Encoder]) -> None:
        nn.Module.__init__(self)
        self.model = _Parts(parts)
        self.readout = "mean"
        self.width = sum(part.width for part in parts)
        configs = [(json.loads(part.config_json), part.readout) for part in parts]
        self.config_json = json.dumps({"side_by_side": configs}, indent=2)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        features = [part(input_ids, attention_mask, token_type_ids) for part in self.model]
        return torch.cat(features, dim=1)


class NGrams(Encoder):
    """A linear map of the TF-IDF of the character n-grams that a text's tokens spell.

    Its `model` has the map with its `bias`, each hashed n-gram's `idf`, and each token's `spelling`
    in code points. As in scikit-learn's `char_wb`, no n-gram runs from one word into the next.
    """

    def __init__(self, n_tokens: int, width: int) -> None:
        nn.Module.__init__(self)
        self.model = _Parts([nn.Embedding(N_BUCKETS, width)])
        self.model.bias = nn.Buffer(torch.zeros(width))
        self.model.idf = nn.Buffer(torch.ones(N_BUCKETS))
        self.model.spelling = nn.Buffer(torch.zeros(n_tokens, N_LETTERS, dtype=torch.int32))
        self.readout = "ngrams"
        self.width = width
        self.config_json = json.dumps({"n_tokens": n_tokens, "width": width})

    @classmethod
    def spelt_by(cls, tokenizer: Tokenizer, width: int) -> Self:
        """Return an unfitted encoder that knows how each token is spelt, in lower case."""
        vocabulary = tokenizer.vocabulary()
        pieces = np.zeros(max(vocabulary.values()) + 1, f"<U{N_LETTERS}")
        # Most tokenizers mark the start of a word. WordPiece marks the rest, and `scratch` neither.
        space = "" if sum(piece[:1] in "▁Ġ" for piece in vocabulary) > 100 else " "
        for piece, token in vocabulary.items():
            pieces[token] = re.sub("[▁Ġ]", " ", space + piece).removeprefix(" ##").lower()
        encoder = cls(len(pieces), width)
        encoder.model.spelling = torch.from_numpy(pieces.view(np.int32).reshape(-1, N_LETTERS))
        return encoder

    @torch.no_grad()
    def fit(self, tokens: Tokens, questions: Questions) -> Features:
        """Fit a ridge regression of the vote shares on the TF-IDF. Return out-of-fold features.

        The features are the shares that it predicts, and a frozen model's head turns those into
        logits. The head must see what the regression says of new texts, so it learns from
        out-of-fold features. The encoder keeps the mean of the folds' regressions.

        The result has a row for each in `tokens`: the windows of the items of `questions`, which
        have a `FOLD`. The regression reads all of an item's windows together.
        """
        from sklearn.linear_model import Ridge  # which scoring does without
        from sklearn.preprocessing import normalize

        def weighted() -> sparse.csr_array:
            """Return the weight of each n-gram in each window, as [windows, buckets]."""
            parts = []
            for rows in np.array_split(windows, len(windows) // 64 + 1):
                inputs = (torch.from_numpy(part).to(device) for part in tokens.inputs(rows, 0))
                buckets, weights = (part.cpu().numpy() for part in self.grams(*inputs))
                cells = weights[weights > 0], (weights.nonzero()[0], buckets[weights > 0])
                parts.append(sparse.csr_array(cells, (len(rows), N_BUCKETS)))
            return sparse.vstack(parts)

        device = self.model.device
        windows = np.arange(len(tokens.owners))
        to_items = sparse.csr_array((1.0 * (tokens.kinds != PART), (tokens.owners, windows)))
        n_texts = np.bincount((to_items @ weighted()).indices, minlength=N_BUCKETS)
        self.model.idf[:] = torch.from_numpy(1 + np.log((1 + questions.n_items) / (1 + n_texts)))
        of_windows = weighted()
        tfidf = normalize(to_items @ of_windows)
        folds = questions.items[FOLD].to_numpy() % _MOST_FOLDS
        features = np.zeros((len(windows), self.width), np.float32)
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
        self.model[0].weight[:], self.model.bias[:] = mean[:-1], mean[-1]
        return features

    def grams(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the (buckets, weights) of all n-grams from 2 characters up, as [texts, places].

        A bucket's weights add up to its sublinear TF-IDF, and those have length 1. A context is
        left out.
        """
        counted = attention_mask if token_type_ids is None else attention_mask * token_type_ids
        letters = (self.model.spelling[input_ids] * counted[..., None]).flatten(1)
        is_letter = (letters > 0).long()
        # The letters close ranks from place 1 on, and the blanks between them all go to place 0.
        text = pad(0 * letters, (1, 0)).scatter(1, is_letter.cumsum(1) * is_letter, letters)
        hashes = [_before(text) * _HASH_BASE + text]  # of the n-gram that ends at each place
        exists = [text > 0]
        for _ in range(2, _LONGEST_GRAM):
            hashes.append(_before(hashes[-1]) % N_BUCKETS * _HASH_BASE + text)
            exists.append((text > 0) & _before(exists[-1] & (text != ord(" "))))
        buckets = torch.cat(hashes, dim=1) % N_BUCKETS
        once = torch.cat(exists, dim=1).float()
        counts = once.new_zeros(once.shape[0], N_BUCKETS).scatter_add(1, buckets, once)
        counts = counts.gather(1, buckets).clamp(min=1)
        tfidf = once * (1 + counts.log()) * self.model.idf[buckets]
        length = (tfidf**2 / counts).sum(1, keepdim=True).sqrt().clamp(min=1)
        return buckets, tfidf / counts / length

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        buckets, weights = self.grams(input_ids, attention_mask, token_type_ids)
        return (self.model[0](buckets) * weights[..., None]).sum(1) + self.model.bias


def _before(values: Tensor) -> Tensor:
    """Return, for each place of [texts, places], the value at the place before it, or else 0."""
    return torch.cat([torch.zeros_like(values[:, :1]), values[:, :-1]], dim=1)


class _Parts(nn.ModuleList):
    """Modules in the place of one transformers model. They have no config."""

    config = None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device
