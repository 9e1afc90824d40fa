"""The `monitor` command: does a model still hold on its traffic, and how much abuse is there?"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from marginal_abuse.building.checks import MOST_N, Check
from marginal_abuse.building.report import Monitoring
from marginal_abuse.building.traffic import Traffic
from marginal_abuse.data import Questions, Source, load_questions
from marginal_abuse.data.readers.files import input_files
from marginal_abuse.data.suggested_rows import record_suggested, refuse_answered, was_suggested
from marginal_abuse.errors import UserError, listed
from marginal_abuse.files import (
    StrPath,
    read_json,
    refuse_overwriting,
    replacing_files,
    temporary_database,
    write_json,
)
from marginal_abuse.serving.scorer import Scorer, Thresholds
from marginal_abuse.serving.scoring import context_columns_for
from marginal_abuse.shipping.external_scores import as_asked_by
from marginal_abuse.shipping.score_files import Origin
from marginal_abuse.tables import write_table

_SHEET = "to_label.csv"
_SUMMARY = "monitor.json"
_PAGE = "report.html"
_CHECKS = "checks"
_USUAL_N = 300
_KEPT = 3000  # texts, so that a sample can grow with no more scoring


def monitor(
    model: StrPath | Scorer | None = None,
    texts: Any = None,
    *,
    labels: Any = None,
    n: int | None = None,
    out: StrPath = "runs/monitor",
    time: str | None = None,
    item: Any = None,
    text: str | None = None,
    context: Any = None,
    format: str | None = None,
    encoding: str | None = None,
    threshold: Thresholds = None,
    **source: Any,
) -> Monitoring:
    """Find out whether a model still works on your traffic, and how much abuse there is.

    It compares the traffic with the first that this model met in --out, and draws a sample to
    label, to_label.csv. Run it again with the answers as --labels, for the share of abuse and each
    action's live precision and recall. Keep one --out from month to month.

    Args:
        model: The folder that `build`, `export` or `fit` wrote. In Python, a `Scorer` too.
        texts: The traffic, as `score` reads it. It may be of any size. Leave out this and the
            model to go on with the last sample in --out.
        labels: The answers to the sample: a file or a folder. In Python, also a frame.
        n: The sample's size; at first 300. A larger one adds texts to the same sample.
        out: The folder for to_label.csv, monitor.json and report.html, and the chances of
            selection.
        time: The traffic's column of times, if it is not named like `date` or `created_at`, or
            `none` to ignore it.
        item: The traffic's column of ids, if its name is not a usual one.
        text: The traffic's column of texts, if its name is not a usual one.
        context: The traffic's context columns, in order, if they are not named as in training.
        format: The traffic's file type, if it is not plain to see; `txt` is one text a line.
        encoding: The traffic's text encoding. Detected unless given.
        threshold: The threshold that you serve with, if it is not the model's own.
        **source: Fields of `Source` for the answers, such as `positive="toxic"`.
    """
    folder = Path(out)
    paths = sorted(folder.glob(f"{_CHECKS}/[0-9]*.parquet"))
    if n is not None and not 1 <= n <= MOST_N:
        raise UserError(f"--n must be from 1 to {MOST_N:,}, not {n:,}.")
    if not paths and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise UserError(f"{out} is not empty, and `monitor` did not write it. Give another --out.")
    if (model is None) != (texts is None) or (model is None and not paths):
        raise UserError("Give a model and a file of traffic, or the --out of an earlier `monitor`.")
    if source and labels is None:
        raise UserError(f"{listed(source)} says how to read the answers, so give --labels too.")
    checks = {path.name: Check.load(path) for path in paths}
    answers_path = Source.of(labels).path
    inputs = input_files(Source.of(texts), answers_path)
    refuse_overwriting(inputs, [folder / _SUMMARY, folder / _PAGE])

    def protect_sheet() -> None:
        """Refuse to go on if the sheet is an input, or holds answers."""
        refuse_overwriting(inputs, [folder / _SHEET])
        contexts = [name for check in checks.values() for name in check.context]
        refuse_answered(folder / _SHEET, ["item", "text", "kind", "priority", *contexts])

    if labels is None:
        protect_sheet()
    name = read_json(folder / _SUMMARY).get("check") if (folder / _SUMMARY).is_file() else None
    name = name if name in checks else max(checks, default="")
    names = list(checks)
    if model is not None:
        scorer = model if isinstance(model, Scorer) else Scorer.load(model, device="auto")
        if threshold is not None:
            scorer.threshold = threshold
        fields = {"item": item, "text": text, "format": format, "encoding": encoding}
        fields = {name: value for name, value in fields.items() if value}
        with temporary_database() as database:
            columns = context_columns_for(scorer, context)
            traffic = Traffic(database, texts, time, context=columns, **fields)
            key = traffic.digest, scorer.model_id
            names = [name for name in names if (checks[name].digest, checks[name].model) == key]
            if labels is None:
                title = Path(texts).name if isinstance(texts, str | os.PathLike) else "a table"
                name = (
                    names[0] if names else f"{int(paths[-1].stem) + 1 if paths else 1:04}.parquet"
                )
                checks[name] = _checked(traffic, scorer, title, checks.get(name), n)
            elif not names:
                raise UserError(
                    f"{out} holds no sample that this model drew from these texts. If either has "
                    f"changed since, leave both out: monitor --labels ANSWERS --out {out}"
                )
    if labels is not None:
        answers = _read_answers(labels, latest := checks[names[-1]], source)
        # Samples share common texts, and a folder may hold the answers to several.
        overlaps = {name: check.overlap(answers) for name, check in checks.items()}
        least = max(0.8 * max(overlaps.values()), 0.5)
        if not (names := [name for name in names if overlaps[name] >= least]):
            raise UserError(
                f"These are not the answers to {'that' if model else 'any'} sample in {out}: too "
                "few of their ids and texts match. Give one sample's answers, with no other labels."
            )
        if checks[name := names[-1]].tasks != latest.tasks:
            answers = _read_answers(labels, checks[name], source)
        checks[name] = checks[name].with_answers(answers)
        if answers_path and not was_suggested(answers.items).any():  # a tool has dropped `kind`
            record_suggested(checks[name].sheet(), checks[name].context, answers_path)
    check = checks[name]
    size = min(n or check.n or _USUAL_N, check.n_distinct)
    if not check.can_draw(size):
        raise UserError("For so large a sample, give the model and the texts, and no --labels.")
    is_asking = labels is None or size > check.n
    check = replace(check, n=size)
    if is_asking:
        check = check.asking()
        protect_sheet()  # again, since scoring may have taken an hour
    result = Monitoring(folder, name, checks | {name: check})
    with replacing_files(folder) as scratch:
        check.save(scratch / _CHECKS / name)
        write_json(scratch / _SUMMARY, result.summary)
        result.write_page(scratch / _PAGE)
        if is_asking:
            write_table(check.sheet(unanswered=True), scratch / _SHEET)
    return result


def _checked(
    traffic: Traffic, scorer: Scorer, title: str, stored: Check | None, n: int | None
) -> Check:
    """Return the `stored` check of this model on these texts if it will do, or else score them.

    It will not if the times were read otherwise, or if it holds too few texts for a sample of `n`.
    """
    if stored and stored.marks["day"] == traffic.days and stored.can_draw(n or 0):
        return stored
    n_kept = max(n or 0, len(stored.texts) if stored else _KEPT) + 1
    check = traffic.check(scorer, title, n_kept)
    if not stored:
        return check
    texts = pl.concat([stored.texts, check.texts[len(stored.texts) :]], how="diagonal")
    return replace(stored, marks=check.marks, texts=texts)


def _read_answers(labels: Any, check: Check, source: dict[str, Any]) -> Questions:
    """Return the answers under the names of the model's questions. Some may have none.

    Unless `source` says otherwise, they are read with the model's questions and grades.
    """
    given = Source.of(labels, **source)
    asked = {
        name: {"grades": list(task.classes)} if task.ordered and not given.grades else {}
        for name, task in check.questions.items()
    }
    if not (given.questions or given.options):
        source = source | asked.get("", {"questions": asked})
    answers = load_questions(labels, **source)
    answers = as_asked_by(check.questions, answers, Origin(labels, given).question)
    if answers.votes.keys() - asked:
        known = "one question" if "" in asked else listed(asked, 30)
        raise UserError(f"The model answers {known}. Give the answers to that as --label.")
    return answers
