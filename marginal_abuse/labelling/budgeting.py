"""The `budget` command: at equal cost, more items or more votes for each?

This checks the input. `curves.py` does the measuring, and `report.py` words the result.
"""

import logging
from pathlib import Path
from typing import Any

from marginal_abuse.data import Questions, Source, load_questions
from marginal_abuse.data.annotations import has_text
from marginal_abuse.data.readers.files import input_files
from marginal_abuse.data.source import DEFAULTS
from marginal_abuse.data.splits import item_units
from marginal_abuse.data.suggested_rows import NEW, first_votes, was_suggested
from marginal_abuse.encoding import SMALL_ENCODER
from marginal_abuse.encoding.languages import choose_encoder
from marginal_abuse.errors import UserError, listed
from marginal_abuse.files import StrPath, refuse_overwriting, replacing_files, write_json
from marginal_abuse.labelling.curves import Judge, Prices, Tradeoffs
from marginal_abuse.labelling.head import frozen_features, require_texts
from marginal_abuse.labelling.report import Budget

logger = logging.getLogger(__name__)

_SUMMARY = "budget.json"
_PAGE = "report.html"
_FEWEST_UNITS = 100
_MOST_DRAWS = 100


def budget(
    labels: Any,
    *,
    out: StrPath | None = None,
    vote_cost: float = 1.0,
    item_cost: float = 0.0,
    draws: int | None = None,
    encoder: str = SMALL_ENCODER,
    seed: int = 0,
    **source: Any,
) -> Budget:
    """Find out whether to pay for more items or for more votes on each.

    It trains a quick model on parts of your labels, answers for training and for testing, and
    estimates what twice the budget would bring.

    Args:
        labels: The votes so far: a file, a folder or a named set. In Python, also a frame.
        out: The folder for budget.json and report.html, which has the chart.
        vote_cost: What it costs to have one rater label one item, in any currency.
        item_cost: What an item costs apart from its votes, such as finding or translating it.
        draws: How often each purchase is replayed, with other items and votes. By default 5 to
            10, and more for fewer items.
        encoder: The quick model's frozen encoder; by default a MiniLM for the texts' languages.
        seed: Decides which items and votes are drawn.
        **source: Fields of `Source`, such as `positive="toxic"`.
    """
    settings = Source.of(labels, **source)
    if not (1e-9 <= vote_cost <= 1e9 and 0 <= item_cost <= 1e9):
        raise UserError(
            f"`vote_cost` is {vote_cost:g} and `item_cost` is {item_cost:g}. A vote must cost more "
            "than 0, an item 0 or more, and neither more than a billion."
        )
    if seed < 0 or not (draws is None or 2 <= draws <= _MOST_DRAWS):
        raise UserError(f"`draws` must be from 2 to {_MOST_DRAWS}, and `seed` 0 or more.")
    if out is not None:
        refuse_overwriting(input_files(settings), [Path(out, _SUMMARY), Path(out, _PAGE)])
        if Path(out).is_file():
            raise UserError(f"{out} is a file. `out` is the folder to write the report in.")
    questions = _fair_sample(load_questions(labels, **source))
    units = item_units(questions, settings)
    if (n_units := len(set(units))) < _FEWEST_UNITS:
        raise UserError(
            f"A learning curve needs at least {_FEWEST_UNITS} items, and these labels have "
            f"{n_units}. Equal texts count as one item, and so do the items of a group."
        )
    judge = Judge(questions, units, seed)
    encoder = choose_encoder(encoder, questions.items["text"])
    features, _ = frozen_features(questions, encoder)
    test_share = settings.test_fraction or DEFAULTS["test_fraction"]
    tradeoffs = Tradeoffs(
        questions, features, judge, Prices(vote_cost, item_cost), draws, test_share
    )
    if left_out := listed(tradeoffs.left_out):
        logger.warning(f"Left out, as nearly all items have the same answer: {left_out}.")
    result = Budget(tradeoffs, encoder)
    if out is not None:
        with replacing_files(Path(out)) as folder:
            write_json(folder / _SUMMARY, result.summary)
            result.write_page(folder / _PAGE)
        logger.info(f"The chart is in {Path(out, _PAGE)}.")
    return result


def _fair_sample(labels: Questions) -> Questions:
    """Return the labels without empty texts, and without the votes that a model picked.

    Those are its `new` items and its `again` votes, which no random purchase would bring.
    """
    require_texts(labels)
    blank = ~has_text(labels.items)
    if blank.all():
        raise UserError("All of the texts are empty. Name the right column with --text.")
    if blank.any():
        logger.warning(f"{blank.sum():,} items have no text to learn from, and are left out.")
        labels = labels.select_items(~blank)
    if (picked := was_suggested(labels.items, NEW)).all():
        raise UserError("A model picked all of these items. Give the earlier labels too.")
    fair = first_votes(labels.select_items(~picked))
    if n_left := labels.n_votes - fair.n_votes:
        logger.info(f"{n_left:,} votes are left out, because a model picked them.")
    return fair
