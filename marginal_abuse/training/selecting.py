"""Choose the training votes that a run learns from, and make their targets."""

import logging
from typing import TYPE_CHECKING

from marginal_abuse.aggregation import MajorityVote
from marginal_abuse.data import Questions, filter_raters, subsample
from marginal_abuse.data.reading import about
from marginal_abuse.training.split import Split
from marginal_abuse.training.targets import excluded_raters, make_targets, require_two_classes
from marginal_abuse.training.teaching import Teacher

if TYPE_CHECKING:
    from marginal_abuse.training.datamodule import RaterDataModule

logger = logging.getLogger(__name__)


def select_training(data: "RaterDataModule", seed: int, teacher: Teacher | None) -> Split:
    """Sample the training split, filter its raters, and then aggregate it or ask the teacher."""
    everything, kept, targets = data.questions, {}, {}
    training = everything.select_split("train")
    require_two_classes(training, "training split")
    for name, votes in training.votes.items():
        with about(name):
            kept[name] = subsample(votes, data.train_fraction, data.votes_per_item, seed)
    excluded = excluded_raters(data.exclude_raters or (), everything, Questions.of(kept))
    aggregator, alone = data.aggregator or MajorityVote(), len(kept) == 1
    for name, votes in kept.items():
        if name:  # so that the messages which follow can be told apart
            logger.info("Question %r:", name)
        with about(name):
            kept[name] = votes = filter_raters(
                votes, data.min_rater_votes, data.top_raters, excluded
            )
            if alone:
                what = "training split (after any sampling and rater filters)"
                require_two_classes(Questions.of(votes), what)
            if not teacher:
                targets[name] = make_targets(name, votes, aggregator, data.soft, alone)
    training = Questions.of(kept)
    counts = (f"{n:,}" for n in (training.n_items, training.n_votes, training.n_raters))
    logger.info("Training on %s items, with %s votes by %s raters.", *counts)
    if teacher:
        held = everything.items.filter(everything.items["split"] != "train")
        return teacher.teach(training, held, data.unlabelled)
    return Split.of(training, learnt=targets)
