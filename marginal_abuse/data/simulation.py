"""Simulate a crowd that labels mild, invented posts, with known truth and rater quality."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np
import polars as pl
from numpy.random import Generator

from marginal_abuse.data.annotations import (
    BINARY,
    MOST_RATERS,
    Annotations,
    Floats,
    Index,
    Ints,
    Mask,
    Questions,
    ReadReport,
)
from marginal_abuse.data.readers.cells import check_size
from marginal_abuse.errors import UserError, listed
from marginal_abuse.presets import fixed_data

GRADE_STEP = 3.0  # in logits, between the severities of neighbouring grades
_SKIPPED = 0.1  # of the answers to every question but the first
_WORDS = fixed_data(__file__)
_CUES = _WORDS["cues"]


@dataclass(frozen=True, eq=False)
class Simulation:
    """Simulated votes, and what made them.

    Attributes:
        annotations: The votes on the first question. Items have a `text`, a `topic`, the `group`
            of people that they mention (if any) and the `day` on which they were posted.
        truth: Each item's true class on that question, in the order of `annotations.items`.
        raters: `rater`, `sensitivity`, `specificity` and `spammer`, in the order of
            `annotations.raters`. With grades, also each rater's list of `cut_points`: an item of
            true grade g gets grade k or more with the chance sigmoid(GRADE_STEP·g − cut point k).
        votes: The votes on each question, by its name.
        truths: The `truth` of each question, by its name.
    """

    annotations: Annotations
    truth: Ints
    raters: pl.DataFrame
    votes: Mapping[str, Annotations]
    truths: Mapping[str, Ints]

    @property
    def questions(self) -> Questions:
        """The votes on all the questions."""
        return Questions.of(self.votes)


def simulate(
    n_items: int = 4000,
    n_raters: int = 40,
    votes_per_item: int = 5,
    prevalence: float = 0.25,
    n_spammers: int = 0,
    seed: int = 0,
    sensitivity: float = 0.8,
    specificity: float = 0.9,
    skew: float = 1.0,
    grades: int = 0,
    questions: int = 1,
    context: int = 0,
) -> Simulation:
    """Return a simulated crowd's votes on mild, invented texts, with the truth behind them.

    Given an item's truth, its votes are independent, and each follows its rater's stated
    sensitivity and specificity exactly. The texts are written afterwards, and an item with a split
    vote tends to get borderline wording. So wording predicts disagreement as well as truth.

    Args:
        n_items: The number of items.
        n_raters: The size of the crowd. A rater who happens to draw no item is left out.
        votes_per_item: How many different raters see each item.
        prevalence: The chance that an item is truly positive.
        n_spammers: How many of the raters vote without regard to the item.
        seed: The same arguments and seed give the same data.
        sensitivity: The honest raters' mean chance of a positive vote on a positive item.
        specificity: The honest raters' mean chance of a negative vote on a negative item.
        skew: The standard deviation of the raters' log volumes; 0 shares the work evenly.
        grades: Ask for a grade on a scale of this many, from `0` up, instead of yes or no.
        questions: With more than 1, the first so many of `rude` (yes or no), `severity` (4 grades,
            or `grades`), `target` (3 classes), and nine more yes/no questions. Raters skip a tenth
            of the answers to all but the first.
        context: With 1, items have a `post` as their context, without which a third of them
            cannot be judged.
    """
    for name, value, low, high in (
        ("n_raters", n_raters, 1, MOST_RATERS),
        ("votes_per_item", votes_per_item, 1, n_raters),
        ("n_items", n_items, 1, 2**31),
        ("prevalence", prevalence, 0, 1),
        ("n_spammers", n_spammers, 0, n_raters),
        ("seed", seed, 0, 2**63),
        ("sensitivity", sensitivity, 0.51, 0.99),
        ("specificity", specificity, 0.51, 0.99),
        ("skew", skew, 0, 3),
        ("grades", grades or 2, 2, len(_CUES["severity"]) + 1),
        ("questions", questions, 1, len(_CUES) + 1),
        ("context", context, 0, 1),
    ):
        if not low <= value <= high:
            raise UserError(f"The simulator's `{name}` is {value}; it must be {low} to {high:,}.")
    check_size(n_items * questions, "simulated items × questions")
    check_size(n_items * votes_per_item * questions, "answers (rows × questions)")

    random = np.random.default_rng(seed)
    spammer = random.permutation(n_raters) < n_spammers
    coin = random.uniform(0.3, 0.7, n_raters)
    hit = np.where(spammer, coin, _skills(random, sensitivity, n_raters))
    false_alarm = np.where(spammer, coin, 1 - _skills(random, specificity, n_raters))
    volume = random.lognormal(0, skew, n_raters)
    volume = np.where(spammer, np.maximum(volume, 1), volume)  # careless work is quick

    truth = random.random(n_items) < prevalence
    panels = _panels(random, volume / volume.sum(), n_items, votes_per_item)
    votes = random.random(panels.shape) < np.where(truth[:, None], hit[panels], false_alarm[panels])
    items = _invent_items(random, truth, dissent=(votes != truth[:, None]).mean(axis=1))

    names = [f"sim{number:0{len(str(n_raters))}}" for number in range(1, n_raters + 1)]
    raters = pl.DataFrame(
        {"rater": names, "sensitivity": hit, "specificity": 1 - false_alarm, "spammer": spammer}
    )
    asked = ["severity"] if grades and questions == 1 else ["rude", *_CUES][:questions]
    classes = {"severity": tuple(map(str, range(grades or 4))), "target": _WORDS["targets"]}
    truths = {"rude": truth.astype(np.int64)}
    answers = {"rude": votes.astype(np.int32)}
    cues = []
    for name in asked:
        if name == "rude":
            continue
        size = len(classes.get(name, BINARY))
        present = truth if name == "severity" else random.random(n_items) < prevalence
        truths[name] = present * random.integers(1, size, n_items)
        true = truths[name][:, None]
        if name == "severity":
            cuts = _cut_points(random, n_raters, size)
            raters = raters.with_columns(cut_points=pl.Series(cuts.tolist()))
            felt = GRADE_STEP * true + random.logistic(size=panels.shape)
            given = sum(felt > cut[panels] for cut in cuts.T)
        else:
            skill = np.where(true, hit[panels], 1 - false_alarm[panels])
            right = random.random(panels.shape) < skill
            given = np.where(right, true, (true + random.integers(1, size, panels.shape)) % size)
        answers[name] = np.where(spammer[panels], random.integers(size, size=panels.shape), given)
        cues.append(pl.Series([None, *_CUES[name]])[truths[name]] + ",")
    items = items.with_columns(text=_sentence(*cues, items["text"]))
    if context:
        items = _as_replies(random, items)

    built = {}
    for name in asked:
        question = Annotations.build(
            items,
            names,
            classes.get(name, BINARY),
            np.arange(n_items).repeat(votes_per_item),
            panels.ravel(),
            answers[name].ravel(),
            report=ReadReport(simulated=True),
            ordered=name == "severity",
            context=("post",) if context else (),
        )
        if name != asked[0]:
            question = question.select_votes(random.random(question.n_votes) >= _SKIPPED)
        built[name] = question
    first = built[asked[0]]
    first_truth = truths[asked[0]]
    if questions == 1:  # a lone question has no name
        built = {"": first}
        truths = {"": first_truth}
    return Simulation(first, first_truth, raters[np.unique(panels)], built, truths)


def simulate_named(path: str) -> Simulation:
    """Return the simulation that `simulated` or `simulated:n_items=380000,n_raters=248` names."""
    parameters = inspect.signature(simulate).parameters
    arguments = {}
    for setting in filter(None, path.partition(":")[2].split(",")):
        name, _, value = (part.strip() for part in setting.partition("="))
        if name not in parameters:
            raise UserError(
                f"The simulator has no setting {name!r}. It has {listed(parameters, 20)}."
            )
        kind = parameters[name].annotation
        try:
            arguments[name] = kind(value)
        except ValueError:
            wanted = "a whole number" if kind is int else "a number"
            raise UserError(f"The simulator's `{name}` is {value!r}, not {wanted}.") from None
    return simulate(**arguments)


def _skills(random: Generator, mean: float, size: int) -> Floats:
    """Return `size` raters' chances of a right vote, from 0.5 to 1, drawn around `mean`."""
    share = 2 * mean - 1
    return 0.5 + 0.5 * random.beta(6 * share, 6 * (1 - share), size)


def _cut_points(random: Generator, n_raters: int, grades: int) -> Floats:
    """Return each rater's cut-points between grades, in logits, as [raters, grades − 1].

    They ascend, and lie halfway between the grades, moved by the rater's strictness.
    """
    moved = random.normal(0, 0.8, (n_raters, 1)) + random.normal(0, 0.3, (n_raters, grades - 1))
    return np.sort(GRADE_STEP * (np.arange(1, grades) - 0.5) + moved, axis=1)


def _panels(random: Generator, share: Floats, n_items: int, size: int) -> Index:
    """Return the positions of `size` different raters for each item, as [items, size].

    They are drawn by `share`, each rater's share of the work.
    """
    panels = np.empty((n_items, size), dtype=np.int32)
    # Redrawing would be slow, so sort by random keys.
    if size > 20 or np.sort(share)[-size:].sum() > 0.8:
        check_size(n_items * len(share), "simulated items × raters")
        step = max(1, 2_000_000 // len(share))
        for start in range(0, n_items, step):
            block = panels[start : start + step]
            finish = random.exponential(size=(len(block), len(share))) / share
            block[:] = np.argpartition(finish, size - 1, axis=1)[:, :size]
        return panels
    for seat in range(size):
        empty = np.arange(n_items)
        while len(empty):
            drawn = random.choice(len(share), len(empty), p=share)
            panels[empty, seat] = drawn
            empty = empty[(panels[empty, :seat] == drawn[:, None]).any(axis=1)]
    return panels


def _invent_items(random: Generator, truth: Mask, dissent: Floats) -> pl.DataFrame:
    """Return a row for each item: `item`, `text`, `topic`, `group` and `day`.

    `truth` marks the rude items, and `dissent` is each item's share of votes against its truth.
    """
    size = len(truth)

    def pick(kind: str, chance: float = 1.0) -> pl.Series:
        """Return a phrase of this kind for each item, with the given chance, or else null."""
        return _phrases(random, kind, size).set(pl.Series(random.random(size) >= chance), None)

    borderline = random.random(size) < np.minimum(0.02 + 2.5 * dissent**2, 0.8)
    plain = pick("rude").zip_with(pl.Series(truth), pick("kind"))
    remark = pick("borderline").zip_with(pl.Series(borderline), plain)
    subject = _phrases(random, "subject", size)
    group = pick("group", 0.7)
    text = _sentence(
        pick("mention", 0.3),
        pick("aside", 0.25),
        pick("lead"),
        subject,
        "and the " + group,
        remark + pick("stop"),
        *(pick("aside", chance) for chance in (0.5, 0.25, 0.1, 0.05)),
    )
    return pl.select(
        item=pl.int_range(1, size + 1).cast(pl.String),
        text=text,
        topic=subject.replace(_WORDS["topics"]),
        group=group,
        day=pl.Series(np.datetime64("2024-01-01") + random.integers(366, size=size)).cast(str),
    )


def _sentence(*parts: pl.Series) -> pl.Expr:
    """Return each item's parts with spaces between them, leaving out those that are null."""
    return pl.concat_str(map(pl.lit, parts), separator=" ", ignore_nulls=True)


def _as_replies(random: Generator, items: pl.DataFrame) -> pl.DataFrame:
    """Return the items as replies, with the text that each answers in a new column `post`.

    A third of the replies only agree with their post, so that only the post shows their class.
    """
    aside = _phrases(random, "aside", len(items))
    agrees = pl.Series(random.random(len(items)) < 1 / 3)
    return items.with_columns(
        text=("well said. " + aside).zip_with(agrees, items["text"]),
        post=items["text"].zip_with(agrees, aside),
    )


def _phrases(random: Generator, kind: str, size: int) -> pl.Series:
    """Return `size` phrases of one of the kinds in simulation.yaml, drawn with equal chances."""
    phrases = [" ".join(words) for words in product(*_WORDS["phrases"][kind])]
    return pl.Series(phrases)[random.integers(len(phrases), size=size)]
