"""A simulated crowd, with known truth and known rater quality."""

import inspect
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.data import limits
from marginal_abuse.data.annotations import BINARY, Annotations, ReadReport
from marginal_abuse.data.invented import invent_items
from marginal_abuse.errors import UserError, listed


@dataclass(frozen=True, eq=False)
class Simulation:
    """Simulated votes, and what made them.

    Attributes:
        annotations: The votes. Items have a `text`, a `topic`, the `group` of people that they
            mention (if any) and the `day` on which they were posted.
        truth: Each item's true class, in the order of `annotations.items`.
        raters: `rater`, `sensitivity`, `specificity` and `spammer`, in the order of
            `annotations.raters`.
    """

    annotations: Annotations
    truth: NDArray[np.int64]
    raters: pl.DataFrame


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
) -> Simulation:
    """Simulate a crowd that labels mild, invented texts.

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
    """
    most_items = limits.SIMULATED_VOTES // max(votes_per_item, 1)
    for name, value, low, high in (
        ("n_raters", n_raters, 1, limits.RATERS),
        ("votes_per_item", votes_per_item, 1, n_raters),
        ("n_items", n_items, 1, most_items),
        ("prevalence", prevalence, 0, 1),
        ("n_spammers", n_spammers, 0, n_raters),
        ("seed", seed, 0, 2**63),
        ("sensitivity", sensitivity, 0.51, 0.99),
        ("specificity", specificity, 0.51, 0.99),
        ("skew", skew, 0, 3),
    ):
        if not low <= value <= high:
            raise UserError(f"The simulator's `{name}` is {value}; it must be {low} to {high:,}.")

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
    items = invent_items(random, truth, dissent=(votes != truth[:, None]).mean(axis=1))

    names = [f"sim{number:0{len(str(n_raters))}}" for number in range(1, n_raters + 1)]
    annotations = Annotations.build(
        items,
        names,
        BINARY,
        np.repeat(np.arange(n_items, dtype=np.int32), votes_per_item),
        panels.ravel(),
        votes.ravel().astype(np.int32),
        ReadReport(simulated=True),
    )
    raters = pl.DataFrame(
        {"rater": names, "sensitivity": hit, "specificity": 1 - false_alarm, "spammer": spammer}
    )
    voted = np.bincount(panels.ravel(), minlength=n_raters) > 0
    return Simulation(annotations, truth.astype(np.int64), raters.filter(voted))


def simulate_named(path: str) -> Simulation:
    """Run the simulator that `simulated` or `simulated:n_items=380000,n_raters=248` names."""
    parameters = inspect.signature(simulate).parameters
    arguments = {}
    for setting in filter(None, path.partition(":")[2].split(",")):
        name, _, value = (part.strip() for part in setting.partition("="))
        if name not in parameters:
            raise UserError(f"The simulator has no {name!r}. It has {listed(parameters, 20)}.")
        kind = parameters[name].annotation
        try:
            arguments[name] = kind(value)
        except ValueError:
            wanted = "a whole number" if kind is int else "a number"
            raise UserError(f"The simulator's `{name}` is {value!r}, not {wanted}.") from None
    return simulate(**arguments)


def _skills(random: np.random.Generator, mean: float, size: int) -> NDArray[np.float64]:
    """Chances of a right vote that lie between a coin's and 1."""
    share = 2 * mean - 1
    return 0.5 + 0.5 * random.beta(6 * share, 6 * (1 - share), size)


def _panels(
    random: np.random.Generator, share: NDArray[np.float64], n_items: int, size: int
) -> NDArray[np.int32]:
    """Draw `size` different raters for each item, in proportion to their shares of the work."""
    panels = np.empty((n_items, size), dtype=np.int32)
    if size > 20 or np.sort(share)[-size:].sum() > 0.8:  # redrawing would be slow: race instead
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
