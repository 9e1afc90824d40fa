"""A check: what one model made of one file of traffic, the texts drawn from it, and their answers.

Each is stored as a Parquet file in `monitor`'s folder. It holds the chances of selection, so no
labelling tool can lose them.
"""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import polars as pl

from marginal_abuse.data import Questions
from marginal_abuse.data.annotations import leading
from marginal_abuse.data.suggested_rows import NEW, TEST, answer_rows
from marginal_abuse.errors import UserError, listed
from marginal_abuse.migrations import upgraded, version_of
from marginal_abuse.serving import Scorer
from marginal_abuse.shipping.external_scores import in_classes_of
from marginal_abuse.stats.metrics import Figures, Labels, Scores
from marginal_abuse.stats.prevalence import (
    Estimate,
    WeightedSample,
    chances_among,
    sampling_weights,
)
from marginal_abuse.tables import write_parquet
from marginal_abuse.tasks import Binary, Task, decisions_of
from marginal_abuse.tasks.actions import can_flag

MOST_N = 10_000  # texts in a sample
# Columns of a check's texts. No context column's name starts with a space.
COUNT = " count"  # how often the text occurs
BINS = " bins"  # its bin on each decision's scale
WEIGHT = " weight"
PRIORITY = " priority"
LOT = " lot"  # a second random number
_ANSWER = " answer "  # and a question's name: the position of its raters' majority, or null
_WAITING = " waiting"  # whether it was on the last list, so that the next answers speak for it
_RATES = "recall", "false_positive_rate"  # these do not depend on the share of abuse
_IS_UNANSWERED = pl.all_horizontal(True, pl.selectors.starts_with(_ANSWER).is_null())


@dataclass
class Scale:
    """One decision's probabilities in the traffic, counted in bins.

    Attributes:
        actions: Those of the decision that have a threshold. Each has its `name` and `threshold`,
            the `target` precision or recall by that name, and the `_RATES` as `shipped`, if they
            are known. A model with no target has one, named `flag`.
        edges: Each bin's least probability. Every threshold is among them.
        sizes: How many texts each bin holds.
    """

    STEPS: ClassVar = [0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95]
    actions: list[Figures]
    edges: list[float]
    sizes: list[float]

    @classmethod
    def of(cls, scorer: Scorer, decision: str) -> "Scale":
        """Return the empty scale of one of a model's decisions."""
        flag = {"name": "flag", "decision": decision, "threshold": scorer.thresholds[decision]}
        bundle = scorer.calibrated()
        tested = {bundle.thresholds[decision]: bundle.tested.get(decision)} | {
            each["threshold"]: each["test"]
            for each in bundle.actions
            if each["decision"] == decision
        }
        actions = [
            {
                "name": action["name"],
                "threshold": threshold,
                "target": {key: action[key] for key in ("precision", "recall") if key in action},
                "shipped": {key: (tested.get(threshold) or {}).get(key) for key in _RATES},
            }
            for action in scorer.action_thresholds or [flag]
            if action["decision"] == decision and can_flag(threshold := action["threshold"])
        ]
        edges = sorted({0, 0.005, *cls.STEPS, *(action["threshold"] for action in actions)})
        return cls(actions, edges, [0] * len(edges))

    @property
    def cuts(self) -> list[int]:
        """The first bin that each action applies to."""
        return [self.edges.index(action["threshold"]) for action in self.actions]

    @property
    def middles(self) -> Scores:
        return np.add(self.edges, [*self.edges[1:], 1]) / 2

    def count(self, probabilities: Scores, counts: Labels) -> Labels:
        """Add texts that occur so many times, and return their bins."""
        bins = np.searchsorted(self.edges, probabilities, "right") - 1
        self.sizes = (np.bincount(bins, counts, len(self.edges)) + self.sizes).tolist()
        return bins

    def weights(self) -> Scores:
        """Return how strongly to sample each bin."""
        return sampling_weights(np.array(self.sizes), self.middles, self.cuts)


@dataclass(frozen=True, eq=False)
class Check:
    """One model on one file of traffic.

    Attributes:
        name: What to call the traffic.
        digest: A hash of its texts.
        model: The model's id.
        tasks: The `Task.state` of each of its questions.
        context: The columns that it reads before a text.
        n_distinct: How many distinct texts there are.
        least_weight: That of a text which occurs once, and has the smallest chance.
        marks: The columns `day` and `texts`, and how many of those have each mark.
        scales: By each decision's name.
        texts: Distinct texts, in the order in which they are drawn. There may be more than `n`, so
            that the sample can grow with no more scoring.
        n: How many of them are the sample.
        single: The share of the last answers that are one rater's.
        tied: The share on which the raters were tied.
    """

    name: str
    digest: str
    model: str
    tasks: dict[str, Figures]
    context: list[str]
    n_distinct: int
    least_weight: float
    marks: dict[str, list[Any]]
    scales: dict[str, Scale]
    texts: pl.DataFrame = field(repr=False)
    n: int = 0
    single: float = 0
    tied: float = 0

    def save(self, path: Path) -> None:
        """Write the file that `load` reads."""
        facts: Figures = version_of("monitor") | vars(self)
        write_parquet(facts.pop("texts"), path, {"check": json.dumps(facts, default=vars)})

    @classmethod
    def load(cls, path: Path) -> "Check":
        """Return the check in a file."""
        try:
            content = path.read_bytes()
            facts = json.loads(pl.read_parquet_metadata(content)["check"])
            facts = upgraded("monitor", facts, path)
            del facts["format_version"]
            facts["scales"] = {name: Scale(**scale) for name, scale in facts["scales"].items()}
            return cls(**facts, texts=pl.read_parquet(content))
        except (pl.exceptions.PolarsError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is damaged ({error!r}). Restore it, or delete it.") from error

    @property
    def n_texts(self) -> int:
        """How many texts the traffic has, with their repeats."""
        return sum(self.marks["texts"])

    @property
    def days(self) -> pl.DataFrame:
        """The table of `marks`. If some texts have a time, it lacks those that have none."""
        return pl.DataFrame(self.marks).filter((pl.col("day") != "") | (pl.len() == 1))

    @property
    def n_answered(self) -> int:
        """How many of the sample's texts have an answer to some question."""
        return len(self.texts[: self.n].remove(_IS_UNANSWERED))

    @property
    def questions(self) -> dict[str, Task]:
        return {name: Task.from_state(state) for name, state in self.tasks.items()}

    def can_draw(self, n: int) -> bool:
        """Return whether `texts` are enough for a sample of this size."""
        return n < len(self.texts) or len(self.texts) == self.n_distinct

    def sheet(self, unanswered: bool = False) -> pl.DataFrame:
        """Return the sample, or its `unanswered` texts, in the columns of `suggest`'s list.

        Those of the kind `test` were drawn whatever their scores, so they may judge a later model:
        each is marked with the odds that cancel its weight.
        """
        texts = self.texts[: self.n]
        plain = self._chances(texts[COUNT].to_numpy() * self.least_weight)
        is_fair = texts[LOT].to_numpy() * self._chances(texts[WEIGHT].to_numpy()) < plain
        texts = texts.with_columns(
            kind=np.where(is_fair, TEST, NEW), priority=np.arange(len(texts), 0, -1)
        )
        if unanswered:
            texts = texts.filter(_IS_UNANSWERED)
        return texts.select("item", "text", *self.context, "kind", "priority")

    def asking(self) -> "Check":
        """Return the check once its unanswered texts are listed. The answers so far then stay."""
        return replace(self, texts=self.texts.with_columns(_IS_UNANSWERED.alias(_WAITING)))

    def overlap(self, labels: Questions) -> float:
        """Return the share of these items that are in the sample, or the reverse if it is more."""
        rows = answer_rows(self.texts[: self.n], labels.items, self.context)
        return rows.count() / min(self.n, labels.n_items)

    def with_answers(self, labels: Questions) -> "Check":
        """Return the check with these answers, in place of any others to the last list's texts.

        Their questions must have the model's names. Its other questions keep their answers.
        """
        texts = self.texts
        doubts: list[tuple[bool, bool]] = []
        for name, given in labels.votes.items():
            task = self.questions[name]
            if not (votes := in_classes_of(task, given)):
                known = "yes or no" if isinstance(task, Binary) else listed(task.classes)
                raise UserError(
                    f"The answers are {listed(given.classes)}, but the model's are {known}. Read "
                    "them as its labels were read, with --positive, --grades or --skip."
                )
            rows = answer_rows(self.texts[: self.n], votes.items, self.context)
            counts = votes.class_counts()[rows.drop_nulls()]
            doubts += zip(counts.sum(axis=1) == 1, leading(counts).sum(axis=0) > 1, strict=True)
            answers = pl.Series(votes.majority())[
                rows.extend_constant(None, len(texts) - len(rows))
            ]
            if (column := _ANSWER + name) in texts:
                answers = answers.fill_null(texts[column].set(texts[_WAITING], None))
            texts = texts.with_columns(answers.alias(column))
        single, tied = np.mean(doubts or [(False, False)], axis=0).tolist()
        return replace(self, texts=texts, single=single, tied=tied)

    def figures(self) -> dict[str, Figures]:
        """Return each decision's part of monitor.json, by its name."""
        texts = self.texts[: self.n]
        chances = self._chances(texts[WEIGHT].to_numpy())
        unknown = Estimate(None, 0, 1)._asdict()
        decisions = {}
        for k, (name, (question, side)) in enumerate(decisions_of(self.questions).items()):
            scale = self.scales[name]
            figures: Figures = dict.fromkeys(("prevalence", "precision", "recall"))
            actions = [
                action | {"share": sum(scale.sizes[cut:]) / self.n_texts}
                for action, cut in zip(scale.actions, scale.cuts, strict=True)
            ]
            answers = texts.get_column(_ANSWER + question, default=pl.Series())
            if answers.count():
                labels = answers.is_in(side.classes).cast(float).to_numpy()
                bins = texts[BINS].list.get(k).to_numpy()
                counts = texts[COUNT].to_numpy()
                prevalence, live = WeightedSample(
                    np.array(scale.sizes), scale.middles, scale.cuts, bins, counts, chances, labels
                ).estimates()
                for action, estimates in zip(actions, live, strict=True):
                    action |= {key: estimate._asdict() for key, estimate in estimates.items()}
                first = actions[0] if actions else {}
                figures = {key: first.get(key, unknown) for key in figures}
                figures["prevalence"] = prevalence._asdict()
            decisions[name] = figures | {"n_answered": answers.count(), "actions": actions}
        return decisions

    def _chances(self, weights: Scores) -> Scores:
        """Return the chance that texts of these weights had of being in the sample."""
        return chances_among(weights, self.texts[PRIORITY].to_numpy(), self.n)
