"""The `with_text` method: a label model that takes a text model's guess as each item's prior.

`WithText` holds the settings, and `TextAndVotes` is what it learns. That mixes the `bayesian` model
of the votes with graded response models, whose prior comes from the `_TextModel`.

A *guess* is the text model's class probabilities for an item. A *scale* is one fitted graded
response model.
"""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from marginal_abuse.aggregation.base import Aggregator, LabelModel, agreement_table, overturned
from marginal_abuse.aggregation.bayesian import Bayesian, StackedModel
from marginal_abuse.aggregation.confusion import log, normalise
from marginal_abuse.data import Annotations, Source
from marginal_abuse.data.annotations import (
    BINARY,
    Floats,
    Input,
    Ints,
    Mask,
    hard_labels,
    has_text,
    text_inputs,
)
from marginal_abuse.data.splits import split_units
from marginal_abuse.encoding import SMALL_ENCODER, pinned
from marginal_abuse.encoding.languages import choose_encoder
from marginal_abuse.errors import UserError, listed
from marginal_abuse.labelling.graded_response import GradedResponse, GradedResponseFitter
from marginal_abuse.labelling.head import Features, RidgeHead, Whitening, cross_fit
from marginal_abuse.tasks import Task

logger = logging.getLogger(__name__)

FEWEST_TEXTS = 20  # distinct ones; fewer cannot show that the text helps
# The rest always stays with the votes, whose model knows which classes each rater confuses.
MOST_TRUST = 0.85
LEAST_Z = 2.5  # standard errors by which the guesses must beat the class rates
_REMEMBERED: dict[tuple[str, str, int], dict[Input, Features]] = {}  # for the latest encoder


class WithText(Aggregator):
    """The votes, who cast them, and what a text model makes of the item.

    1. A linear model on frozen features guesses each item's votes from its text. The model that
       guesses an item has seen neither that item nor a copy of its text.
    2. The guess is what is known of the item beforehand, and each vote adds to it by as much as
       its rater has proved to be worth. See `graded_response`.
    3. The result is averaged with `Bayesian`'s. If the guesses are no better than chance, it is
       `Bayesian`'s alone.

    Args:
        encoder: A Hugging Face name or a folder. By default, a MiniLM for the texts' languages.
        max_length: The most tokens to read of each text.
        gold: Items whose class is known, as for `Bayesian`. They keep that class.
        n_iter: The most steps for each model of the raters.
    """

    def __init__(
        self,
        encoder: str = SMALL_ENCODER,
        max_length: int = 256,
        gold: str | dict[str, str] | None = None,
        n_iter: int = 500,
    ) -> None:
        if not isinstance(encoder, str) or not encoder:
            raise UserError(
                f"`encoder` must be a Hugging Face name or a folder. It is {encoder!r}."
            )
        if not isinstance(max_length, int) or max_length < 8:
            raise UserError(
                f"`max_length` must be a whole number of at least 8, not {max_length!r}."
            )
        self.encoder = encoder
        self.max_length = max_length
        self.gold = Bayesian(gold, n_iter).gold
        self.n_iter = n_iter

    def fit(self, annotations: Annotations) -> "TextAndVotes":
        """Return the label model. It follows the votes alone if the texts do not help."""
        inputs, readable = _inputs(annotations)
        if not readable.any():
            raise UserError(
                "with_text needs each item's text, and these labels have none. Name the text "
                "column with `text`, give a file of texts with `texts`, or use the method bayesian."
            )
        if blank := int((~readable).sum()):
            logger.warning(f"{blank:,} of the items have no text, so only their votes count.")
        crowd = Bayesian(self.gold, self.n_iter).fit(annotations)
        units = split_units(annotations.items, Source(context=list(annotations.context)))
        if len(np.unique(units[readable])) < FEWEST_TEXTS:
            return TextAndVotes(crowd, [], 0.0, {})

        targets = crowd.with_gold(annotations, annotations.class_shares())[readable]
        words = set(chain(*inputs)) if self.encoder == "scratch" else ()
        encoder = choose_encoder(self.encoder, annotations.items["text"])
        encoding = pinned(encoder), self.max_length, sorted(words)
        whitening = Whitening(features := _features(*encoding, inputs))
        fit = cross_fit(Task.of(annotations), whitening(features), targets, units[readable])
        weights = whitening.axes @ fit.head.weights
        biases = fit.head.biases - whitening.mean @ weights
        rates = targets.mean(axis=0)
        text_hashes = [*map(_hash, inputs)]
        reader = _TextModel(*encoding, weights, biases, rates, text_hashes, fit.out_of_fold)
        scales, trust = fit_text_prior(
            annotations, crowd, reader.guess(annotations), units, self.n_iter
        )
        return TextAndVotes(crowd, scales, trust, reader._asdict())


@dataclass(eq=False, repr=False)
class TextAndVotes(LabelModel):
    """What `WithText` learnt: trust · P(class | votes, text) + (1 − trust) · P(class | votes).

    Attributes:
        crowd: The model of the votes alone.
        scales: The models of the votes and the text together: one for yes/no or grades, and
            otherwise one for each class against the rest.
        trust: Their weight against `crowd`. It is 0 if the texts do not help.
        reader: The text model, as plain values.
    """

    crowd: StackedModel
    scales: Sequence[GradedResponse]
    trust: float
    reader: dict[str, Any]

    def __post_init__(self) -> None:
        self.scales = [GradedResponse(*scale) for scale in self.scales]  # stored as lists
        self.raters = self.crowd.raters
        self.converged = self.crowd.converged and all(scale.converged for scale in self.scales)

    def predict_proba(self, annotations: Annotations) -> Floats:
        """Return P(class) as [items, classes], from the votes and, as far as trusted, the texts."""
        alone = self.crowd.predict_proba(annotations)
        if not self.trust:
            return alone
        guided = _with_prior(self.scales, annotations, self.guesses(annotations))
        return self.crowd.with_gold(annotations, alone + self.trust * (guided - alone))

    def guesses(self, annotations: Annotations) -> Floats:
        """Return P(class | text) as [items, classes]: out of fold for training texts."""
        if not self.reader:
            raise UserError(f"No text model was trained: that takes {FEWEST_TEXTS} distinct texts.")
        return _TextModel(**self.reader).guess(annotations)

    def rater_table(self, annotations: Annotations) -> pl.DataFrame:
        """Return each rater's agreement with the labels, and `weight`, where 1 is typical.

        The columns are `rater`, `n_votes`, `accuracy`, for yes/no `sensitivity` and `specificity`,
        and `weight`: how closely the rater's votes follow the scales. It is null with no `trust`.
        """
        if not self.trust:
            table = self.crowd.rater_table(annotations)
            return table.with_columns(weight=pl.lit(None, pl.Float64))
        labels = hard_labels(self.predict_proba(annotations), annotations.ordered)
        weights = np.mean(
            [scale.rater_terms_of(annotations)[:, 0] for scale in self.scales], axis=0
        )
        truth = np.eye(annotations.n_classes)[labels]
        truth[annotations.votes_per_item() == 1] = 0  # a lone vote mostly decides its own label
        table = agreement_table(annotations, self.crowd.with_gold(annotations, truth))
        return table.with_columns(weight=pl.Series(weights))

    def remarks_on(self, annotations: Annotations) -> list[str]:
        """Return a remark on how often the vote is overturned, with and without the texts.

        The list is empty if the texts are not used.
        """
        if not self.trust:
            return []
        changed = overturned(annotations, self.predict_proba(annotations))
        without = overturned(annotations, self.crowd.predict_proba(annotations))
        if not changed.any():
            return ["with_text overturns the vote on no item. The texts refine the probabilities."]
        telling = changed & ~without if (changed & ~without).any() else changed
        return [
            f"with_text overturns the vote on {changed.sum():,} of {len(changed):,} items "
            f"({changed.mean():.1%}); weighing the raters without the texts overturns "
            f"{without.sum():,}. A text model can copy its own bias into the labels, so read some "
            f"of these items, such as {listed(annotations.items['item'].filter(telling)[:5])}."
        ]

    def review_alarms(self, raised: dict[str, str]) -> dict[str, str]:
        """Return the warnings to show, by kind, given the general ones that were `raised`.

        If the texts are used, the warnings say how to tell whether those are the cause. If not, the
        warning `text` says why.
        """
        if self.trust:
            blame = " If the method bayesian raises no such alarm, the text model is the cause."
            return {
                kind: message if kind == "convergence" else message + blame
                for kind, message in raised.items()
                if kind != "overlap"  # the text gives every rater something to be compared with
            }
        cause = (
            "The texts predict the votes too poorly to help. Check that each text belongs to its "
            f"item and that the encoder, {self.reader['encoder']}, reads their language (the "
            "`encoder` setting names another), or label more items."
            if self.reader
            else f"There are fewer than {FEWEST_TEXTS} distinct texts to learn from. Label more."
        )
        alarm = f"The labels come from the votes alone, as with the method bayesian. {cause}"
        return {"text": alarm} | self.crowd.review_alarms(raised)


def fit_text_prior(
    annotations: Annotations,
    crowd: StackedModel,
    guesses: Floats,
    units: Ints,
    n_iter: int,
) -> tuple[list[GradedResponse], float]:
    """Return scales with the guesses as their prior, and the trust that they have earned.

    The guesses may change one label for each unit of log-likelihood by which they predict the votes
    better than the class rates do. A change back to the vote's own label is free. If they earn no
    trust, there are no scales.

    The trust is their weight against `crowd`, from 0 to `MOST_TRUST`.

    Args:
        annotations: The votes.
        crowd: The Bayesian model, fitted on them.
        guesses: [items, classes], each made without that item's votes.
        units: Items with the same number are no independent evidence.
        n_iter: The most steps for each scale.
    """
    shares = annotations.class_shares()
    gains = np.bincount(units, (shares * (log(guesses) - log(shares.mean(axis=0)))).sum(axis=1))
    if gains.sum() <= LEAST_Z * gains.std() * len(gains) ** 0.5:  # chance could explain them
        return [], 0.0
    scales = [
        GradedResponseFitter(*scale_data).fit(n_iter)
        for scale_data in _by_scale(annotations, guesses)
    ]
    alone = crowd.predict_proba(annotations)
    guided = crowd.with_gold(annotations, _with_prior(scales, annotations, guesses))
    labels = hard_labels(alone, annotations.ordered)
    for trust in np.linspace(MOST_TRUST, 0, 17, endpoint=False).tolist():
        mixed = alone + trust * (guided - alone)
        changed = hard_labels(mixed, annotations.ordered) != labels
        if (changed & overturned(annotations, mixed)).sum() <= gains.sum():
            return scales, trust
    return [], 0.0


def _with_prior(
    scales: Sequence[GradedResponse], annotations: Annotations, guesses: Floats
) -> Floats:
    """Return P(class | votes, guess), as [items, classes]."""
    pairs = zip(scales, _by_scale(annotations, guesses), strict=True)
    by_scale = [scale.predict_proba(*data) for scale, data in pairs]
    return by_scale[0] if len(by_scale) == 1 else normalise(np.stack(by_scale)[..., 1].T)


def _by_scale(annotations: Annotations, guesses: Floats) -> Iterator[tuple[Annotations, Floats]]:
    """Yield the votes and guesses for each scale. Unordered classes go one against the rest."""
    if annotations.ordered or annotations.n_classes == 2:
        yield annotations, guesses
        return
    for k, guess in enumerate(guesses.T):
        is_k = (annotations.label_index == k).astype(np.int32)
        yield replace(annotations, classes=BINARY, label_index=is_k), np.c_[1 - guess, guess]


class _TextModel(NamedTuple):
    """The quick head on an encoder's frozen features. Its fields are stored by name.

    Attributes:
        vocabulary: The texts that the encoder `scratch` takes its words from. Empty for any other.
        weights: With `biases`, a head on the encoder's own features, for new texts.
        rates: The class rates, which are the guess for an item without a text.
        known: A hash of each training text.
        out_of_fold: Their guesses.
    """

    encoder: str
    max_length: int
    vocabulary: list[str]
    weights: Features
    biases: Floats
    rates: Floats
    known: list[str]
    out_of_fold: Floats

    def guess(self, annotations: Annotations) -> Floats:
        """Return P(class | text) as [items, classes]: out of fold for training texts."""
        inputs, readable = _inputs(annotations)
        places = {key: place for place, key in enumerate(self.known)}
        rows = np.array([places.get(_hash(text), -1) for text in inputs], dtype=np.int64)
        of_texts = self.out_of_fold[rows]
        if new := [inputs[place] for place in np.flatnonzero(rows < 0)]:
            head = RidgeHead(Task.of(annotations), self.weights, self.biases)
            of_texts[rows < 0] = head(
                _features(self.encoder, self.max_length, self.vocabulary, new)
            )
        guesses = np.tile(self.rates, (annotations.n_items, 1))
        guesses[readable] = of_texts
        return guesses


def _inputs(annotations: Annotations) -> tuple[list[Input], Mask]:
    """Return the text and any context of each item that has a text, and a mask of those items."""
    if "text" not in annotations.items.columns:
        return [], np.zeros(annotations.n_items, dtype=bool)
    readable = has_text(annotations.items)
    return text_inputs(annotations.items.filter(readable), annotations.context), readable


def _hash(text: Input) -> str:
    """Return the key by which a stored model knows a training text, so it must never change."""
    return hashlib.blake2b("\0".join(text).encode(), digest_size=12).hexdigest()


def _features(name: str, max_length: int, vocabulary: list[str], inputs: list[Input]) -> Features:
    """Return the features of the encoder called `name`, as [inputs, encoder's width].

    Texts that an earlier question shared are not encoded again. `max_length` and `vocabulary` are
    as in `_TextModel`.
    """
    from marginal_abuse.encoding.encoder import weights_hash
    from marginal_abuse.encoding.features import TextFeatures, cached_tokens
    from marginal_abuse.encoding.tokenizer import warn_of_unreadable_texts

    reader = TextFeatures.load(name, max_length, vocabulary)
    key = weights_hash(reader.encoder), reader.tokenizer.fingerprint, reader.max_length
    if key not in _REMEMBERED:
        _REMEMBERED.clear()
    rows = _REMEMBERED.setdefault(key, {})
    if new := [text for text in inputs if text not in rows]:
        tokens = cached_tokens(reader.tokenizer, new, reader.max_length)
        warn_of_unreadable_texts(reader.tokenizer, tokens, "labelled")
        if n_cut := np.sum(tokens.truncated | tokens.context_cut):
            logger.warning(
                f"with_text reads only part of {n_cut:,} of the {len(new):,} texts, or of their "
                f"contexts, because its max_length is {reader.max_length} tokens."
            )
        rows.update(zip(new, reader.cached(new), strict=True))
    return np.stack([rows[text] for text in inputs])
