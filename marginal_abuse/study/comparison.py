"""Compute every figure of one cell (a data set with one value on each axis) from its runs."""

from dataclasses import asdict
from itertools import product
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.evaluation.fairness import group_metrics
from marginal_abuse.evaluation.intervals import LEAST_UNITS, Resampler
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.study.config import Study
from marginal_abuse.study.data import count
from marginal_abuse.study.figures import FIGURES, Figures
from marginal_abuse.study.plan import Cell, Run
from marginal_abuse.study.statistics import SIGNS, Floats, Gain, Judge, spread, t_test
from marginal_abuse.study.verdict import Evidence, best_of, decide
from marginal_abuse.tasks import dotted

_FAIRNESS = ("subgroup_auc", "bpsn_auc", "bnsp_auc", "false_positive_rate")


class Standings:
    """The methods against one kind of label, the raters' vote or the experts' `gold`."""

    def __init__(
        self,
        items: Predictions,
        gold: bool,
        runs: dict[str, list[Run]],
        planned: list[Run],
        figures: Figures,
    ) -> None:
        self.items, self.pooled = items, not items.table["fold"].has_nulls()
        self.judge = Judge(
            Resampler.of(items, gold=gold),
            items.table["fold"] if self.pooled else None,
            steady=all(run.steady for run in planned),
        )
        # Pooled folds make one row of scores for each seed. Otherwise each run makes one.
        self._rows = list(dict.fromkeys(map(self._row, planned)))
        sheets = {method: self._sheet(own, figures) for method, own in runs.items()}
        self.sheets = {m: sheet for m, sheet in sheets.items() if not np.isnan(sheet).all()}
        self.scored = {method: self.judge.score(sheet) for method, sheet in self.sheets.items()}
        self.gains: dict[str, dict[str, Gain]] = {}

    def compare(self, baseline: str, picked: str | None) -> None:
        """Find each method's gains. `picked` was chosen beforehand, on other items."""
        rivals = [method for method in self.scored if method != baseline]
        for name, sign in SIGNS.items() if rivals and baseline in self.scored else ():
            theirs = [self.scored[method][name] for method in rivals]
            position = rivals.index(picked) if picked in rivals else None
            gains = self.judge.gains(self.scored[baseline][name], theirs, sign, position)
            self.gains[name] = dict(zip(rivals, gains, strict=True))

    def describe(self, method: str, baseline: str) -> dict[str, Any]:
        spreads = {name: spread(found.parts) for name, found in self.scored[method].items()}
        test = {
            name: spreads[name]._replace(mean=found.estimate.value)._asdict()
            for name, found in self.scored[method].items()
        }
        versus = {}
        for name, gains in self.gains.items() if method != baseline else ():
            p = t_test(spreads[name], spread(self.scored[baseline][name].parts))
            versus[name] = asdict(gains[method]) | {"t_test_p": None if self.pooled else p}
        return {"test": test, "versus_baseline": versus or None}

    def _row(self, run: Run) -> tuple[int, int | None]:
        return run.repeat, None if self.pooled else run.fold

    def _sheet(self, runs: list[Run], figures: Figures) -> Floats:
        sheet = np.full((len(self._rows), len(self.items), len(self.items.views)), np.nan)
        places = self.items.table.select("item").with_row_index("place")
        for run in runs:
            own = figures.predictions(run, "test")
            found = places.join(own.table.select("item").with_row_index("row"), on="item")
            sheet[self._rows.index(self._row(run)), found["place"]] = own.view_scores[found["row"]]
        sheet[np.isnan(sheet).any(axis=(1, 2))] = np.nan  # a seed counts only with all its folds
        return sheet


class Comparison:
    """A cell's methods against the baseline. `runs` holds each method's finished runs."""

    def __init__(
        self,
        study: Study,
        cell: Cell,
        planned: list[Run],
        ended: list[Run],
        finished: list[Run],
        figures: Figures,
    ) -> None:
        self.cell, self._study, self._figures = cell, study, figures
        self.runs = _by_method(study, finished)
        counted = {m: own for m, own in _by_method(study, ended).items() if m in self.runs}
        voted = cell.data.tested
        if cell.data.folds:
            voted = Predictions(voted.table.drop_nulls("fold"), voted.metadata)
        self.vote = Standings(voted, False, counted, planned, figures)
        self._counted = {method: counted[method] for method in self.vote.scored}
        self.validation = {
            method: spread([figures(run, "val")[study.metric] for run in own]).mean
            for method, own in self._counted.items()
        }
        # Each fold's validation items are other folds' test items, so they cannot pick beforehand.
        picks = not cell.data.folds and len(self.validation) > 1
        picked = best_of(self.validation, study.metric, but=study.baseline) if picks else None
        self.vote.compare(study.baseline, picked)
        self.gold: Standings | None = None
        gold = count(cell.data.gold, gold=True)
        if gold["n_rarer"]:
            self.gold = Standings(cell.data.gold, True, self._counted, planned, figures)
            self.gold.compare(study.baseline, None)
        self.verdict = self._decide(gold, planned)

    def best_run(self, method: str) -> Run:
        """The best on validation; of equals, the first."""
        return max(self.runs[method], key=self._figures.merit)

    def rows(self) -> list[dict[str, Any]]:
        return [self._row(method, runs) for method, runs in self._counted.items()]

    def fairness(self) -> list[dict[str, Any]]:
        """With the groups as they are now: a new column needs no new training."""
        rows, items = [], self.vote.items
        groups = items.table.select("item").join(
            self.cell.data.groups, "item", maintain_order="left"
        )
        sides = product(
            self.vote.sheets.items(), groups.columns[1:], enumerate(items.views.items())
        )
        for (method, sheet), column, (place, (key, view)) in sides:
            answered = items.answered(key[0])
            labels = pl.Series("label", view.labels(items.question(key[0]).positions))
            table = groups.filter(answered).with_columns(labels)
            whole = sheet[~np.isnan(sheet).any(axis=(1, 2))][:, answered, place]
            runs = [Predictions(table.with_columns(score=run)) for run in whole]
            seeds = pl.concat([group_metrics(run, column, threshold=0.5) for run in runs])
            means = seeds.group_by("group", maintain_order=True).agg(
                pl.col("n_items", "n_positive").first(), pl.col(*_FAIRNESS).mean()
            )
            named = {"method": method, "column": column, "decision": dotted(*key)}
            rows += [named | row for row in means.to_dicts()]
        return rows

    def _decide(self, gold: dict[str, Any], planned: list[Run]) -> dict[str, Any]:
        one_seed = len({(run.repeat, run.fold) for run in planned}) == 1 and not planned[0].steady
        folds = self.cell.data.folds
        verdict = self._verdict(self.vote, "labelled" if folds else "test", one_seed)
        rarer = gold["n_rarer"]
        if self.gold and rarer >= LEAST_UNITS and verdict["recommended"]:
            by_vote, verdict = verdict, self._verdict(self.gold, "gold", one_seed)
            verdict["by_vote"] = by_vote
            verdict["reason"] += (
                " Judged against the raters' vote instead, the choice would be "
                f"{by_vote['recommended']} ({by_vote['sureness']})."
            )
        elif gold["n_items"]:
            verdict["reason"] += (
                " The raters' vote is the judge here, because the tested gold items have only "
                f"{rarer} in their rarer class, and {LEAST_UNITS} are needed."
            )
        verdict["preview"] = any(run.frozen for run in planned)
        if verdict["preview"]:
            verdict["sentence"] = f"Preview only. {verdict['sentence']}"
        return verdict

    def _verdict(self, standings: Standings, items: str, one_seed: bool) -> dict[str, Any]:
        study = self._study
        evidence = Evidence(
            study.baseline,
            study.metric,
            {m: found[study.metric].estimate.value for m, found in standings.scored.items()},
            standings.gains.get(study.metric, {}),
            len(standings.items),
            items,
            self.validation if items == "test" else None,
            self.cell.data.ordinary.sizes["val"]["n_items"],
            one_seed,
        )
        return decide(evidence)

    def _row(self, method: str, runs: list[Run]) -> dict[str, Any]:
        metric, baseline = self._study.metric, self._study.baseline
        val, test = (
            {
                name: spread([self._figures(r, split)[name] for r in runs])._asdict()
                for name in FIGURES
                if self._figures(runs[0], "val")[name] is not None  # several questions have no F1
            }
            for split in ("val", "test")
        )
        found, best = self.vote.describe(method, baseline), self.best_run(method)
        test |= found["test"]
        return {
            "method": method,
            "n_runs": len(runs),
            "n_diverged": len(runs) - len(self.runs[method]),
            "val": val,
            "test": test,
            "gap": test[metric]["mean"] - val[metric]["mean"],
            "best_run": None
            if self.cell.data.folds
            else {
                "seed": best.seed,
                "run": f"runs/{best.key}",
                "test": self._figures(best, "test"),
            },
            "versus_baseline": found["versus_baseline"],
            "gold": self.gold and self.gold.describe(method, baseline),
            "questions": self._by_question(runs),
        }

    def _by_question(self, runs: list[Run]) -> dict[str, dict[str, Any]]:
        each = [self._figures.questions(run, "test") for run in runs]
        return {
            question: {"judged": any(found[question]["judged"] for found in each)}
            | {name: _mean([found[question][name] for found in each]) for name in SIGNS}
            for question in each[0]
        }


def _mean(values: list[float | None]) -> float | None:
    found = spread(values)
    return found.mean if found.n else None


def _by_method(study: Study, runs: list[Run]) -> dict[str, list[Run]]:
    found = {m.name: [run for run in runs if run.method == m.name] for m in study.methods}
    return {method: own for method, own in found.items() if own}
