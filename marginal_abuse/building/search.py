"""Train a build's candidates in the time that it has, and choose by their out-of-fold predictions.

The items are dealt into folds. A candidate is trained without each fold in turn, and scores that
fold. Those scores choose the model, calibrate it and set its thresholds. What ships is the mean of
the folds' weights, so it has learnt from every item.

The runs are kept in a study's store, and so are the encoders' paces and the plan for
fine-tuning. So a build that was killed goes on where it was.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from itertools import product, starmap
from typing import Any

import polars as pl

from marginal_abuse import normalise
from marginal_abuse.building.plan import FineTuning, Pace, Planner
from marginal_abuse.data import Questions, Source
from marginal_abuse.data.annotations import text_inputs
from marginal_abuse.encoding.composite import NGRAMS
from marginal_abuse.encoding.languages import shortlist
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation import Predictions, compute_metrics
from marginal_abuse.evaluation.against import overall_gaps
from marginal_abuse.files import read_json, write_json
from marginal_abuse.models.checkpoint import read_checkpoint
from marginal_abuse.presets import preset
from marginal_abuse.reports import counted
from marginal_abuse.runs import RunFolder
from marginal_abuse.stats.bootstrap import FIGURES
from marginal_abuse.stats.metrics import Figures
from marginal_abuse.study import launch
from marginal_abuse.study.plan import checksums, run_key
from marginal_abuse.study.store import Store, StoredRun
from marginal_abuse.tables import write_parquet
from marginal_abuse.tasks import dotted
from marginal_abuse.training.config import RunConfig
from marginal_abuse.training.merging import average_folds
from marginal_abuse.training.parsing import DEFAULT_METHOD, ONE_HEAD_METHOD

logger = logging.getLogger(__name__)

_RUN_MEMORY = 12  # GiB on a GPU: a large encoder, its optimiser, and the activations of a plan
_GRACE = 0.1  # the share of its time that a build may run over, to ship a better model
_WEIGHTS = (0.25, 0.5, 0.75)  # that a further model may have in a blend
_WORTH_A_BLEND = 0.003  # of merit, for one more encoder's time

Settings = dict[str, Any]  # of `fit`, by their dotted names


@dataclass(eq=False)
class Candidate:
    """A model, by its predictions for items that it did not learn from.

    Attributes:
        kind: `frozen`, `fine-tuned`, `student`, `blend`, `majority vote` or `n-grams`.
        encoders: The names of its encoders.
        predictions: They are sorted by `item`, so that all candidates' rows match.
        runs: The runs that it is made of, with their weights.
    """

    kind: str
    encoders: list[str]
    predictions: Predictions
    runs: dict[RunFolder, float]

    @classmethod
    def of(cls, kind: str, encoder: str, run: RunFolder) -> "Candidate":
        """Return the candidate that a cross-fitted run holds."""
        stored = Predictions.load(run.predictions("val"))
        predictions = Predictions(stored.table.sort("item"), stored.metadata)
        return cls(kind, [encoder], predictions, {run: 1})

    @property
    def encoder(self) -> str:
        return " + ".join(self.encoders)

    def __str__(self) -> str:
        return f"{self.encoder} ({self.kind})"

    @cached_property
    def metrics(self) -> Figures:
        return compute_metrics(self.predictions)

    @property
    def pr_auc(self) -> float:
        return self.metrics["pr_auc"] or 0

    @property
    def merit(self) -> float:
        """PR AUC less cross-entropy. The first rewards ranking, and the second has less noise."""
        return self.pr_auc - self.metrics["cross_entropy"]

    def pr_auc_if_unanimous(self) -> float | None:
        """Return the PR AUC on the items whose raters all agree, on every question."""
        columns = [dotted(name, "votes") for name in self.predictions.tasks]
        votes = pl.col(columns).list.n_unique().fill_null(1)
        agreed = self.predictions.table.select(pl.all_horizontal(votes == 1)).to_series()
        return compute_metrics(self.predictions.select(agreed.to_numpy()))["pr_auc"]

    def against(self, chosen: "Candidate", build: RunFolder) -> Figures:
        """Return this candidate's entry in the build.json of `build`.

        It has `kind`, `encoder`, `chosen`, `pr_auc`, `roc_auc`, `cross_entropy`, and its `runs`
        within `build`. `status` says whether its PR AUC is clearly `better` or `worse` than the
        chosen one's, or is `unclear`, and `interval` is the 95% interval of that difference.
        """
        scores = [each.predictions.decision_scores for each in (self, chosen)]
        gaps = overall_gaps("", self.predictions, scores, ["pr_auc"], 0.95)
        return {
            "kind": self.kind,
            "encoder": self.encoder,
            "chosen": self is chosen,
            **{name: self.metrics[name] for name in FIGURES},
            "runs": [run.path.relative_to(build).as_posix() for run in self.runs],
            "status": gaps["status"],
            "interval": gaps["pr_auc"]["interval"],
        }


def best_blend(leader: Candidate, others: list[Candidate]) -> Candidate:
    """Return the leader, blended with one of the others after another while that earns its cost."""
    blends = []
    for other, weight in product(others, _WEIGHTS):
        if other.runs.keys().isdisjoint(leader.runs):
            ours, theirs = leader.predictions.windows, other.predictions.windows
            mean = leader.predictions.with_windows(
                {
                    name: (1 - weight) * ours(name).probabilities
                    + weight * theirs(name).probabilities
                    for name in leader.predictions.tasks
                }
            )
            runs = {run: (1 - weight) * share for run, share in leader.runs.items()}
            runs |= dict.fromkeys(other.runs, weight)
            blends.append(Candidate("blend", leader.encoders + other.encoders, mean, runs))
    best = choose([leader, *blends])
    return leader if best is leader else best_blend(best, others)


def choose(candidates: list[Candidate]) -> Candidate:
    """Return the one to ship: that with the most merit, less a price for each of its encoders."""
    return max(candidates, key=lambda each: each.merit - _WORTH_A_BLEND * len(each.runs))


class Search:
    """One build's training.

    Args:
        store: Where the runs are kept.
        source: The labels, as every run reads them.
        questions: The same labels, with their `cross_fit_splits`.
        seconds: The time for the whole build, shipping included.
        started: When that began, by `time.monotonic`.

    Attributes:
        planner: Has the folds, and what each step should take.
        candidates: The models that were trained, and any blend of them.
        skipped: For each model that was not, its `encoder`, its `kind`, and either a `reason` or
            the further `minutes` that it needs.
        cautions: Sentences on the fine-tunings that ran out of time.
        gain_from_doubling: The PR AUC that the best frozen model loses without half of its items.
    """

    def __init__(
        self, store: Store, source: Source, questions: Questions, seconds: float, started: float
    ) -> None:
        self._store = store
        self._source = source
        self._questions = questions
        self._seconds = seconds
        self._started = started
        self._checksums = checksums(source)
        self._identity = [self._checksums, repr(source), questions.fingerprint, normalise.VERSION]
        self._fitter = launch.Fitter()
        memories = self._fitter.gpu_memories()
        self._on_gpu = bool(memories)
        # On a CPU, one run at a time takes all the cores, and no more memory than it must.
        self._slots = launch.worker_slots(None if memories else 1, None, memories, _RUN_MEMORY)
        self._paces: dict[str, Pace] = {}
        self.planner = Planner(questions, len(self._slots))
        self.candidates: list[Candidate] = []
        self.skipped: list[Settings] = []
        self.cautions: list[str] = []
        self.gain_from_doubling: float | None = None

    @property
    def left(self) -> float:
        """The seconds that the build has left."""
        return self._seconds - (time.monotonic() - self._started)

    def run(self, encoders: Sequence[str], unlabelled: pl.DataFrame | None) -> Candidate:
        """Screen the encoders, try the baselines, fine-tune and blend, and return the one to ship.

        With no `encoders`, those that suit the texts are tried. `unlabelled` has texts from which a
        student may learn the best frozen model's scores.
        """
        self._screen(encoders or shortlist(self._questions.items["text"], self._on_gpu))
        frozen = self._ranked()
        if not frozen:
            raise UserError(f"No model could be trained. {self.skipped[-1]['reason']}")
        self._try_baselines(frozen[0])
        self._fine_tune([self._paces[each.encoders[0]] for each in frozen], unlabelled)
        leader, *others = self._ranked()
        first = self._paces[leader.encoders[0]]
        spare = self.left + _GRACE * self._seconds
        partners = [
            other
            for other in others
            if (second := self._paces[other.encoders[0]]).tokens == first.tokens
            and (not second.seconds or self.planner.shipping(first, second) < spare)
        ]
        if (blend := best_blend(leader, partners)) is not leader:
            self._report(blend)
        chosen = choose(self.candidates)
        logger.info(f"{self._clock} Chose {chosen}. Setting its thresholds.")
        return chosen

    def facts(self, chosen: Candidate, build: RunFolder) -> Figures:
        """Return the keys of build.json that say how the model in the folder `build` was chosen."""
        baselines = [
            f"A cheap baseline wins: counting letter sequences ({NGRAMS}) reaches a PR AUC of "
            f"{other.pr_auc:.3f}, and no language model that was tried does better. More time, or "
            "other --encoders, may."
            for other in self.candidates
            if other.encoder == NGRAMS and other.pr_auc >= chosen.pr_auc
        ]
        return {
            "fingerprint": self._questions.fingerprint,
            "encoder": chosen.encoder,
            "kind": chosen.kind,
            "n_items": self.planner.n_items,
            "candidates": [candidate.against(chosen, build) for candidate in self.candidates],
            "cautions": baselines + self.cautions,
            "skipped": self.skipped,
            "gain_from_doubling": self.gain_from_doubling,
            "pr_auc_if_unanimous": chosen.pr_auc_if_unanimous(),
        }

    def _ranked(self) -> list[Candidate]:
        """Return the candidates that learn from every vote, from the best to the worst."""
        trained = [each for each in self.candidates if each.kind != "majority vote"]
        return sorted(trained, key=lambda candidate: -candidate.merit)

    def _screen(self, encoders: Sequence[str]) -> None:
        """Time the encoders, log the plan, and add a frozen model of each that there is time for.

        If that is none, the quickest is screened all the same.
        """
        inputs = text_inputs(self._questions.items, self._questions.first.context)
        for name in encoders:
            try:
                timed = partial(Pace.of, name, inputs, self._on_gpu)
                self._paces[name] = Pace(*self._remembered(timed, name, self._on_gpu))
            except UserError as error:
                self._skip(name, "frozen", reason=str(error))
        if not self._paces:
            return
        planner = self.planner
        left = self._remembered(lambda: self.left, self._seconds)  # after any downloads
        lacking = planner.screened([*self._paces.values()], left)
        quickest = min(lacking, key=lacking.__getitem__)
        if lacking[quickest]:
            logger.warning(
                "With the quickest encoder alone, the whole build may take "
                f"{_minutes(self._seconds + lacking[quickest])}, and so run over its time."
            )
            lacking[quickest] = 0
        kept = {pace.encoder: planner.screening(pace) for pace in lacking if not lacking[pace]}
        steps = ", ".join(f"{name} ({_minutes(seconds)})" for name, seconds in kept.items())
        logger.info(
            f"The plan: deal {planner.n_items:,} items into {planner.n_folds} folds, and hold out "
            f"{'each in turn' if planner.n_held_out > 1 else 'one'}. Try {steps}. Fine-tune if "
            "time is left, set the thresholds, and write the bundle."
        )
        for pace, seconds in lacking.items():
            if seconds:
                self._skip(pace.encoder, "frozen", minutes=math.ceil(seconds / 60))
        for name in kept:
            self._add("frozen", _frozen(name))

    def _try_baselines(self, leader: Candidate) -> None:
        """Add character TF-IDF. If there is time, train `leader` on majorities, and on half."""
        [name] = leader.encoders
        # It reads the leader's tokens, so that the two can be blended, and takes no time to score.
        self._paces[NGRAMS] = self._paces[name]._replace(seconds=0, n_layers=0)
        self._add("n-grams", _frozen(name) | {"model.readout": "ngrams"})
        if self.left < self.planner.shipping(self._paces[name]) + self.planner.solving():
            return
        if any(votes.n_votes > votes.n_items for votes in self._questions.votes.values()):
            self._add("majority vote", _frozen(name), "majority")
        [half] = self._train([_frozen(name) | {"data.train_fraction": 0.5}])
        if half.finished:
            self.gain_from_doubling = leader.pr_auc - Candidate.of("frozen", name, half).pr_auc
            half.prune(keep_best=False)
        else:
            self._skip(name, "on half of the items", reason=half.error)

    def _fine_tune(self, paces: list[Pace], unlabelled: pl.DataFrame | None) -> None:
        """Add the fine-tuned models that fit in the time. `paces` start with the most promising."""
        n_texts = 0 if unlabelled is None else len(unlabelled)
        decide = partial(self.planner.fine_tunings, paces, self.left, n_texts)
        plan = [*starmap(FineTuning, self._remembered(decide, self._seconds, str(paces), n_texts))]
        spare = self.left - sum(each.seconds for each in plan) - self.planner.shipping(paces[0])
        for pace in paces:
            is_planned = any(each.settings["model.encoder"] == pace.encoder for each in plan)
            if not is_planned and (fullest := self.planner.fine_tuning(pace, math.inf)):
                lacking = max(fullest.seconds - spare, 1)
                self._skip(pace.encoder, "fine-tuned", minutes=math.ceil(lacking / 60))
        if n_texts and not any(each.n_unlabelled for each in plan):
            self._skip("--unlabelled", "student", reason="There is no time, or too few texts.")
        for settings, seconds, n_texts in plan:
            logger.info(
                f"Fine-tuning {settings['model.encoder']} for "
                f"{counted(settings['trainer.max_epochs'], 'epoch')}: at most {_minutes(seconds)}."
            )
            if unlabelled is None or not n_texts:
                self._add("fine-tuned", settings)
                continue
            logger.info(f"It learns from {paces[0].encoder}, also on {n_texts:,} unlabelled texts.")
            path = self._store.root / "unlabelled.parquet"
            write_parquet(unlabelled.sample(n_texts, seed=0), path)
            settings["data.unlabelled"] = str(path)
            self._add("student", settings, ONE_HEAD_METHOD, _frozen(paces[0].encoder))

    def _add(
        self,
        kind: str,
        settings: Settings,
        method: str = DEFAULT_METHOD,
        teacher: Settings | None = None,
    ) -> None:
        """Train a candidate and add it, or note why it failed.

        A frozen model is one run. Any other is a run for each fold, which are then averaged. Each
        learns from the same fold's run of the `teacher`, if there is one.
        """
        encoder = NGRAMS if kind == "n-grams" else settings["model.encoder"]
        run, _ = self._locate(settings, method)
        if settings.get("model.frozen"):
            parts = self._train([settings], method)
        elif run.finished:
            parts = [run]
        else:
            folds: list[Settings] = [
                {"data.fold": [k, self.planner.n_folds]} for k in range(self.planner.n_held_out)
            ]
            if teacher:
                teachers = self._train([teacher | fold for fold in folds])
                folds = [f | {"data.teacher": str(t)} for f, t in zip(folds, teachers, strict=True)]
            parts = self._train([settings | fold for fold in folds], method)
        if failed := [part for part in parts if not part.finished]:
            self._skip(encoder, kind, reason=failed[0].error)
            return
        # It is remembered, since the folds' checkpoints are about to go.
        if (epochs := settings.get("trainer.max_epochs")) and (
            n_cut := self._remembered(lambda: _count_cut_short(parts, epochs), run.name)
        ):
            self.cautions.append(
                f"Time ran out for {encoder} ({kind}) in {counted(n_cut, 'fold')}, before the end "
                f"of its {counted(epochs, 'epoch')}, so it may have learnt less than it could. If "
                "other work slowed the machine, build again in a new --out."
            )
        if parts != [run]:
            average_folds(parts, run)
            run.finish(("val",), 0)
            for part in parts:
                part.reset()
        self._report(Candidate.of(kind, encoder, run))

    def _locate(self, settings: Settings, method: str) -> tuple[StoredRun, RunConfig]:
        """Return (the folder, the config) of the run with these settings."""
        n_folds = self.planner.n_folds
        shared = {
            "model": "Baseline",
            "model.rater_scores": False,
            "data.source": asdict(self._source),
            "data.cross_fit": n_folds,
            "data.fold": [0, n_folds] if self.planner.n_held_out == 1 else None,
        }
        config = RunConfig.of(preset("method", method))
        config = self._store.with_commits(RunConfig(shared | dict(config)) | settings)
        return self._store.run(run_key(config, (), n_folds, self._identity)), config

    def _train(self, all_settings: list[Settings], method: str = DEFAULT_METHOD) -> list[StoredRun]:
        """Train the runs with these settings that have not finished, and return all folders."""
        folders = []
        jobs = []
        for settings in all_settings:
            folder, config = self._locate(settings, method)
            folders.append(folder)
            folder.reset_if_damaged()
            if not folder.finished:
                folder.prepare(config)
                jobs.append(
                    launch.Job(self._fitter, folder, self._source, self._checksums, ("val",), True)
                )
        with closing(launch.run_locally(self._slots, jobs)) as ended:
            for n_done, _ in enumerate(ended, len(folders) - len(jobs) + 1):
                if n_done < len(folders):
                    logger.info(f"{self._clock} Fold {n_done} of {len(folders)} is done.")
        return folders

    def _remembered(self, decide: Callable[[], Any], *key: object) -> Any:
        """Return what `decide` does, as plain values, or what it did for these labels and `key`."""
        path = self._store.root / f"plan-{run_key({}, (), *key, self._identity)}.json"
        if not path.is_file():
            write_json(path, decide())
        return read_json(path)

    @property
    def _clock(self) -> str:
        """The time since the build began, as `[m:ss]`."""
        return "[{:.0f}:{:02.0f}]".format(*divmod(int(self._seconds - self.left), 60))

    def _report(self, candidate: Candidate) -> None:
        """Add a candidate, and log its PR AUC."""
        self.candidates.append(candidate)
        logger.info(f"{self._clock} {candidate}: PR AUC {candidate.pr_auc:.3f}.")

    def _skip(self, encoder: str, kind: str, **why: Any) -> None:
        """Note that a model is left out, for a `reason` or for want of so many more `minutes`."""
        self.skipped.append({"encoder": encoder, "kind": kind, **why})
        reason = why.get("reason") or f"It needs about {_minutes(60 * why['minutes'])} more."
        logger.warning(f"Skipping {encoder} ({kind}). {reason}")


def _count_cut_short(folds: list[StoredRun], epochs: int) -> int:
    """Return how many of the runs their time limit stopped before the last batch of `epochs`.

    A fold is not validated as it trains, so its best.ckpt is from where it stopped.
    """
    return sum(
        end["epoch"] < epochs
        or not end["loops"]["fit_loop"]["epoch_loop.batch_progress"]["is_last_batch"]
        for end in (read_checkpoint(fold.best) for fold in folds)
    )


def _frozen(encoder: str) -> Settings:
    """Return the settings of a frozen model."""
    return {"model.encoder": encoder, "model.frozen": True}


def _minutes(seconds: float) -> str:
    """Return a time in whole minutes, rounded up, such as `3 minutes`."""
    return counted(math.ceil(seconds / 60), "minute")
