"""Majority vote: the default method, which learns nothing about the raters."""

import numpy as np
import polars as pl

from marginal_abuse.aggregation.base import Aggregator, LabelModel, agreement_table
from marginal_abuse.data.annotations import Annotations, Floats


class MajorityVote(Aggregator):
    """Every vote counts the same.

        P(class k | votes) = votes for k / all votes

    Example:
        >>> from marginal_abuse.data import simulate
        >>> votes = simulate(n_items=500).annotations
        >>> MajorityVote().fit(votes).predict_proba(votes).shape
        (500, 2)
    """

    def fit(self, annotations: Annotations) -> LabelModel:
        return VoteShare()


class VoteShare(LabelModel):
    """The share of an item's votes that each class has."""

    def predict_proba(self, annotations: Annotations) -> Floats:
        return annotations.class_shares()

    def rater_table(self, annotations: Annotations) -> pl.DataFrame:
        return agreement_table(annotations, np.eye(annotations.n_classes)[annotations.majority()])
