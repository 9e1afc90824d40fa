"""An evaluation of several yes/no views as one table, for the page and for the terminal."""

from typing import Any

from marginal_abuse.evaluation.metrics import LEAST_POSITIVES
from marginal_abuse.evaluation.summary import question_evaluations, view_evaluations
from marginal_abuse.evaluation.verdict import outcome
from marginal_abuse.reports import evaluation_plots as plots
from marginal_abuse.reports.page import percent, signed
from marginal_abuse.reports.terminal import print_table, print_text
from marginal_abuse.tasks import dotted

_MOST_CAUTIONS = 4
_TITLES = {
    "cross_entropy": "Cross-entropy",
    "js_distance": "Jensen-Shannon",
    "wasserstein": "Wasserstein",
    "accuracy": "Accuracy",
    "macro_f1": "Macro F1",
}
_MEAN = (
    "In the mean, every question counts equally, however many decisions it has. It leaves out "
    f"decisions with under {LEAST_POSITIVES} positive or negative items, as too few to judge."
)
_WORTH = (
    "Worth is the number of raters whose votes predict another rater's as well as the model does."
)


def overview_rows(evaluation: dict[str, Any]) -> list[dict[str, Any]]:
    """A row for each view, or none if the evaluation is of one yes/no question.

    `precision` and `recall` are the sets of test figures to take those two from.
    """
    rows: list[dict[str, Any]] = []
    for key, view in view_evaluations(evaluation).items():
        decided = view["threshold"]["test"] or {}
        deployed = decided.get("at_prevalence") if view["target"]["prevalence"] else decided
        row = {"name": dotted(*key), "view": view, "outcome": outcome(view)}
        worth = (view.get("survey_equivalence") or {}).get("text")
        rows.append({**row, "precision": deployed or {}, "recall": decided, "worth": worth})
    return [row for row in rows if row["name"]]


def overview_context(evaluation: dict[str, Any], rows: list[dict[str, Any]]) -> dict[str, Any]:
    """What evaluation_overview.html needs."""
    drawn = {row["name"]: row["view"] for row in rows if row["view"]["curves"]}
    distributions = {
        name: {
            "columns": {"Validation": own["validation"], "Test": own["test"]}
            | ({"By the experts": own["gold"]["experts"]} if own["gold"] else {}),
            "gold": own["gold"],
            "plot": plots.confusion_plot(own["task"]["classes"], own["confusion"]),
        }
        for name, own in _distributions(evaluation).items()
    }
    return {
        "distributions": distributions,
        "distribution_titles": _TITLES
        | {
            "js_distance": "Jensen-Shannon distance",
            "wasserstein": "Wasserstein distance, in grades",
        },
        "mean_note": f"{_MEAN} {_WORTH}",
        "most_cautions": _MOST_CAUTIONS,
        "plots": {
            "curves": drawn and plots.panels(drawn, plots.draw_precision, "Recall", "Precision"),
            "reliability": drawn
            and plots.panels(drawn, plots.draw_reliability, "Mean score", "Share positive"),
        },
    }


def print_overview(evaluation: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    """Print the verdict, the table of views, and then the comparison and the distributions."""
    verdict, test, against = (evaluation[key] for key in ("verdict", "test", "against"))
    simulated = "simulated " if evaluation["simulated"] else ""
    prevalence = evaluation["target"]["prevalence"]
    where = f", with precision at {100 * prevalence:g}% prevalence" if prevalence else ""
    print_text(verdict["headline"], style="bold")
    print_text()
    print_table(
        f"Test: {test['n_items']:,} {simulated}items{where}",
        ["Decision", "Verdict", "Positive", "PR AUC", "Threshold", "Precision", "Recall", "Worth"],
        [*map(_cells, rows), ["Mean", "", "", test["pr_auc"], "", "", "", ""]],
    )
    reasons = "The report gives the reasons behind each verdict."
    for line in (_MEAN, _WORTH, reasons, *verdict["cautions"]):
        print_text(f"- {line}")
    print_text()
    if found := _distributions(evaluation):
        print_table(
            "Classes and grades, on test",
            ["Question", *_TITLES.values()],
            [[name or "The label", *map(own["test"].get, _TITLES)] for name, own in found.items()],
        )
    if judged := {row["name"]: gold for row in rows if (gold := row["view"]["gold"])}:
        print_table(
            "PR AUC on the test items that have experts' labels",
            ["Decision", "Items", "Not in test", "By the experts", "By the vote"],
            [
                [name, own["n_items"], own["n_left_out"]]
                + [own[judge]["pr_auc"] for judge in ("experts", "vote")]
                for name, own in judged.items()
            ],
        )
    if against:
        _print_against(against, rows)


def _cells(row: dict[str, Any]) -> list[Any]:
    view, test = row["view"], row["view"]["test"]
    figures = test["n_positive"], test["pr_auc"], view["threshold"]["value"]
    rates = (percent(row[name].get(name)) for name in ("precision", "recall"))
    return [row["name"], row["outcome"], *figures, *rates, row["worth"]]


def _print_against(against: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    print_text(against["headline"], style="bold")
    for line in against["notes"]:
        print_text(f"- {line}")
    print_text()
    found = {row["name"]: own["pr_auc"] for row in rows if (own := row["view"]["against"])}
    print_table(
        "PR AUC on the same items",
        ["Decision", "This model", against["name"], "Difference", "Interval"],
        [[name, *difference_cells(figure)] for name, figure in found.items()],
    )


def difference_cells(figure: dict[str, Any]) -> list[Any]:
    """Our figure, theirs, the difference and its interval."""
    interval = " to ".join(map(signed, figure["interval"] or [None]))
    return [figure["ours"], figure["theirs"], signed(figure["difference"]), interval]


def _distributions(evaluation: dict[str, Any]) -> dict[str, Any]:
    questions = question_evaluations(evaluation).items()
    return {name: own for name, own in questions if "views" in own and own["test"]["n_items"]}
