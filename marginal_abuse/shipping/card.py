"""A bundle's model card. It holds measured figures, and no texts, rater ids or backgrounds."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from marginal_abuse import __version__
from marginal_abuse.evaluation.summary import question_evaluations, view_evaluations
from marginal_abuse.evaluation.verdict import outcome, public_groups
from marginal_abuse.tasks import dotted
from marginal_abuse.text import CONTROL

_MARKUP = re.compile(r"[\\`*_\[\]<>|&!#~$]")
_FIGURES = {
    "n_items": "Items",
    "n_positive": "Positive items",
    "pr_auc": "PR AUC",
    "roc_auc": "ROC AUC",
    "cross_entropy": "Cross-entropy",
}
_DISTRIBUTION = {
    "cross_entropy": "Cross-entropy",
    "js_distance": "Jensen-Shannon distance",
    "wasserstein": "Wasserstein distance",
    "accuracy": "Accuracy",
    "macro_f1": "Macro F1",
}
_MEANS = "means over each question's yes/no decisions, and then over the questions"
_DECISIONS = {
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "false_positive_rate": "False-positive rate",
}


def model_card(
    evaluation: dict[str, Any], record: dict[str, Any], max_length: int, context: Sequence[str]
) -> str:
    """Markdown, from `evaluation.json`'s content and the manifest's record of the export."""
    views = {dotted(*names): view for names, view in view_evaluations(evaluation).items()}
    sections = (
        _opening(evaluation, record, context),
        _verdict(evaluation["verdict"]),
        () if "" in views else _questions(evaluation, views),
        _figures(evaluation),
        _fairness(views),
        _runtimes(record),
        _limits(record, max_length, context, bool(evaluation.get("as_shipped"))),
    )
    return "\n\n".join(block for section in sections for block in section) + "\n"


def _opening(
    evaluation: dict[str, Any], record: dict[str, Any], context: Sequence[str]
) -> Iterator[str]:
    yield "# Model card"
    if record["simulated"]:
        yield (
            "**This model was measured on simulated texts and raters.** Its figures "
            "say nothing about real texts. Do not deploy it."
        )
    if record["frozen"]:
        yield (
            "**This model is a preview.** Its encoder was frozen and only its head was trained. "
            "Training it again without `--model.frozen` often gives a better model."
        )
    sizes = record["training"]
    yield (
        f"A text classifier, exported by marginal-abuse {__version__}. "
        f"Method: {_text(evaluation['method'])}. Encoder: {_text(record['encoder'])}. "
        f"It was trained on {sizes['n_items']:,} items, with {sizes['n_votes']:,} votes from "
        f"{sizes['n_raters']:,} raters."
    )
    yield (
        "A score estimates how those raters would label a text. It is not a moderation decision: "
        "use it to order texts for review, and give people a way to appeal."
    )
    if context:
        columns = ", ".join(map(_text, context))
        yield f"It reads each text after its context, so its input needs these columns: {columns}."
    yield (
        "```sh\nmarginal-abuse score BUNDLE texts.csv --out scores.csv\n"
        "marginal-abuse serve BUNDLE\n```"
    )


def _verdict(verdict: dict[str, Any]) -> Iterator[str]:
    yield "## Verdict"
    yield f"**{_text(verdict['headline'])}**"
    yield "\n".join(f"- {_text(line)}" for line in (*verdict["grounds"], *verdict["cautions"]))


def _questions(evaluation: dict[str, Any], views: dict[str, dict[str, Any]]) -> Iterator[str]:
    yield "## Questions"
    yield (
        "Each row is a yes/no decision, measured on test. It has its own calibrator and threshold, "
        "and `score` gives it the columns `NAME.flagged` and `NAME.probability`."
    )
    header = ["Name", "Verdict", "Items", "Positive", "PR AUC", _interval_title(evaluation)]
    yield _table(
        [*header, "ROC AUC", "Threshold", "Precision", "Recall", "False-positive rate"],
        (
            [
                _text(name),
                outcome(view),
                *(view["test"][key] for key in ("n_items", "n_positive", "pr_auc")),
                _range(view["test"], "pr_auc_interval"),
                view["test"]["roc_auc"],
                view["threshold"]["value"],
                *map(
                    (view["threshold"]["test"] or {}).get,
                    ("precision", "recall", "false_positive_rate"),
                ),
            ]
            for name, view in views.items()
        ),
    )
    yield from (
        f"- {_text(name)} has no threshold. {_text(view['threshold']['reason'])}"
        for name, view in views.items()
        if view["threshold"]["value"] is None
    )
    rows = [
        [
            f"{_text(name) or 'The one question'}, with the {own['task']['kind']} "
            + ", ".join(map(_text, own["task"]["classes"])),
            *map(own["test"].get, _DISTRIBUTION),
        ]
        for name, own in question_evaluations(evaluation).items()
        if "views" in own
    ]
    if rows:
        yield "The predicted class, and the distribution over the classes, on test:"
        yield _table(["Question", *_DISTRIBUTION.values()], rows)


def _figures(evaluation: dict[str, Any]) -> Iterator[str]:
    validation, test = evaluation["validation"], evaluation["test"]
    rows = [
        [title, validation[name], test[name], _range(test, f"{name}_interval")]
        for name, title in _FIGURES.items()
        if name in test
    ]
    yield "## Measured figures"
    yield (
        "Labels are the raters' majority vote, ties positive. The validation split chose the "
        "checkpoint, the calibrator and the threshold, so its figures are optimistic."
    )
    if threshold := evaluation.get("threshold"):
        rows += [
            [f"{title} at the threshold", threshold["validation"][key], threshold["test"][key], ""]
            for key, title in _DECISIONS.items()
            if threshold["value"] is not None
        ]
        ece = evaluation["calibration"]["calibrated"]["ece"]
        rows.append(["Calibration error of `probability`", "", ece, ""])
    else:
        yield (
            f"For grades the label is the median. The AUCs are {_MEANS}. They leave out the "
            "decisions that have too few items to judge."
        )
    yield _table(["Figure", "Validation", "Test", f"{_interval_title(evaluation)} on test"], rows)


def _fairness(views: dict[str, dict[str, Any]]) -> Iterator[str]:
    tables: dict[str, list[list[Any]]] = {}
    figures = ("n_items", "subgroup_auc", "false_positive_rate", "recall")
    for name, view in views.items():
        own = {f"By {_text(column)}, on test": rows for column, rows in public_groups(view).items()}
        if view["hatecheck"]:
            own["On HateCheck (Röttger et al., 2021)"] = view["hatecheck"]["groups"]
        for title, rows in own.items():
            tables.setdefault(title, []).extend(
                [_text(f"{name}: " * bool(name) + (row["group"] or "(none)"))]
                + [row[figure] for figure in figures]
                for row in rows
            )
    yield "## Fairness"
    if not tables:
        yield "Not measured. `evaluate` measures it with `--groups` or `--hatecheck`."
    for title, rows in tables.items():
        yield f"{title}:"
        yield _table(["Group", "Items", "Subgroup AUC", "False-positive rate", "Recall"], rows)


def _runtimes(record: dict[str, Any]) -> Iterator[str]:
    yield "## Backends"
    yield "\n".join(
        f"- `{name}`: on {check['n_texts']:,} texts, scores are within "
        f"{check['largest_difference']:.1e} of the float32 checkpoint's."
        for name, check in record["checks"].items()
    )
    if int8 := record["int8"]:
        fate = "is included and is the default" if int8["accepted"] else "was left out"
        before, after = (_cell(int8[name]["pr_auc"]) for name in ("float32", "int8"))
        yield (
            f"The int8 model {fate}. On {int8['n_texts']:,} validation texts its PR AUC is "
            f"{after}, against {before} in float32, and it may lose {int8['tolerance']:g}. "
            f"Its scores differ from float32's by {int8['mean_difference']:.4f} on average."
        )
        if worst := int8.get("worst"):
            yield (
                f"These are {_MEANS}. The largest loss in one decision is {worst['loss']:.4f}, "
                f"in the {worst['figure']} of {_text(worst['name'])}."
            )
        if int8["accepted"]:
            yield (
                "The verdict, thresholds and figures above are the int8 model's own. The other "
                "backends use the thresholds that `evaluate` chose in float32."
            )


def _limits(
    record: dict[str, Any], max_length: int, context: Sequence[str], as_shipped: bool
) -> Iterator[str]:
    limits = [
        "The model has its raters' biases. Classifiers of this kind tend to flag mentions of "
        "identities, dialects, quotations and counter-speech, and to miss disguised abuse.",
        "The figures hold for texts like the test split's. Measure again for another language, "
        "platform or period.",
        f"A text of more than {max_length} tokens gets the highest score of its windows. "
        + (
            "The figures were measured in that way, and do not hold for `--long_texts truncate`."
            if as_shipped
            else "The figures were measured on the first window alone."
        ),
    ]
    if context:
        limits.append("The context counts towards that limit, and loses its beginning first.")
    limits.append("The encoder's licence and the training data's terms apply to this model.")
    if record["encoder"] == "scratch":
        limits.append("The tokenizer's vocabulary is the commonest words of the training texts.")
    yield "## Limits"
    yield "\n".join(f"- {limit}" for limit in limits)


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join("| " + " | ".join(map(_cell, line)) + " |" for line in lines)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return "–" if value is None else f"{value:,}" if isinstance(value, int) else value


def _interval_title(evaluation: dict[str, Any]) -> str:
    return f"{100 * evaluation['target']['confidence']:g}% interval"


def _range(figures: dict[str, Any], name: str) -> str:
    if bounds := figures.get(name):
        return f"{bounds[0]:.3f} to {bounds[1]:.3f}"
    return "too little data for one" if name in figures else ""


def _text(value: object) -> str:
    """A name from the user's data stays text in Markdown."""
    return _MARKUP.sub(r"\\\g<0>", CONTROL.sub(" ", str(value)))
