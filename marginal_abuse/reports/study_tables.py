"""A study's tables, laid out once for the page, the terminal, Markdown and LaTeX."""

import re
from dataclasses import dataclass
from typing import Any

from marginal_abuse.reports.page import DASH, integer, number, percent, signed

NAMES = {"pr_auc": "PR AUC", "roc_auc": "ROC AUC", "cross_entropy": "cross-entropy"}
PREVIEW = (
    "This is a preview: the language model is left as it is (frozen), and only each method's "
    "last layer is trained. It misses gains that need full training, and its model is usually "
    "weaker. Leave out --model.frozen for the full answer."
)
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # or `\\` would take them as its own
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", DASH: "--"},
}
Json = dict[str, Any]


@dataclass(frozen=True)
class Table:
    """Cells are text. The header of a column of numbers starts with `#`."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""

    @property
    def names(self) -> list[str]:
        return [name.removeprefix("#") for name in self.header]


def second_metric(summary: Json) -> str:
    """Cross-entropy tells methods apart on far fewer items, so its gain is always shown."""
    return "pr_auc" if summary["metric"] == "cross_entropy" else "cross_entropy"


def title(cell: Json) -> str:
    return cell["label"] + " (frozen preview)" * cell["verdict"]["preview"]


def methods_table(summary: Json, cell: Json, brief: bool = False, gold: bool = False) -> Table:
    """Each method's figures and gain, against the vote or gold. A brief table fits 80 columns."""
    metric, rows = summary["metric"], []
    second = second_metric(summary)
    for row in cell["methods"]:
        found = row["gold"] if gold else row
        versus = found["versus_baseline"] or dict.fromkeys(NAMES)
        rows.append(
            [
                row["method"],
                str(row["n_runs"]) + f" ({row['n_diverged']} diverged)" * bool(row["n_diverged"]),
                _spread(row["val"][metric]),
                *(_spread(found["test"][name]) + _star(versus[name]) for name in NAMES),
                *_gain(versus[metric])[:2],
                *_gain(versus[second])[:2],
            ]
        )
    shown = {row["method"] for row in cell["methods"]}
    rows += [[name, "failed", *[DASH] * 8] for name in summary["methods"] if name not in shown]
    header = ["Method", "#Runs", f"#Validation {NAMES[metric]}"]
    header += [f"#Test {name}" for name in NAMES.values()]
    for name in (metric, second):
        header += [f"#Gain in {NAMES[name]}", "#95% interval"]
    if brief or cell["folds"] or gold:
        first = 3 + list(NAMES).index(metric)
        wanted = [0, first, 6, 7] if brief else [0, 1, *range(3, 10)]
        header, *rows = ([row[i] for i in wanted] for row in (header, *rows))
    against = "gold labels" if gold else "the raters' majority vote"
    return Table(
        f"{title(cell)}: judged against {against}", header, rows, _methods_note(summary, cell, gold)
    )


def _methods_note(summary: Json, cell: Json, gold: bool) -> str:
    note = (
        f"The items were divided into {cell['folds']} parts, and each part was scored by a model "
        "that did not train on it. The figure in brackets is the standard deviation between "
        "those models."
        if cell["folds"] and not gold
        else "Each row is a method's mean over its runs, with their standard deviation in brackets."
    )
    note += (
        f" A gain says how much better a method is than {summary['baseline']}. A positive gain is "
        "always better, also in cross-entropy. If its interval includes zero, the gain could be "
        "luck: of the items tested, of training, or of trying several methods"
    )
    if not cell["folds"] and not gold:
        note += " (the last does not apply to the method that was picked on validation)"
    starred = any(
        _star(found) for row in cell["methods"] for found in (row["versus_baseline"] or {}).values()
    )
    note += (
        ". A * marks a difference that is larger than the runs' own spread explains (t-test, p < "
        "0.05). It ignores the luck of the items, so the verdict does not use it."
        if starred or gold
        else "."
    )
    if any(row["n_diverged"] for row in cell["methods"]):
        note += (
            " A run whose training broke down (diverged) counts as a model that has learnt nothing."
        )
    return note


def methods_tables(summary: Json, cell: Json, brief: bool = False) -> list[Table]:
    """Against gold labels first, if there are any."""
    has_gold = any(row["gold"] for row in cell["methods"])
    tables = [methods_table(summary, cell, brief, gold) for gold in (True, False)[not has_gold :]]
    return tables + (
        [questions_table(summary, cell)] if any(row["questions"] for row in cell["methods"]) else []
    )


def questions_table(summary: Json, cell: Json) -> Table:
    """The figures that the study's mean is made of."""
    metric, methods, rows = summary["metric"], cell["methods"], []
    for question, first in methods[0]["questions"].items():
        name = question + " (too few positives)" * (not first["judged"])
        rows.append([name, *(number(row["questions"][question][metric]) for row in methods)])
    note = (
        "Each figure is the mean of a method's runs. The methods are compared on the mean over "
        "these questions. A question with fewer than five positive or five negative test items "
        "is left out of that mean. For classes and grades, PR AUC and ROC AUC are the mean over "
        "each class, or over each 'at least this grade'."
    )
    header = ["Question", *(f"#{row['method']}" for row in methods)]
    return Table(f"{title(cell)}: test {NAMES[metric]} for each question", header, rows, note)


def selection_table(summary: Json, cell: Json) -> Table:
    """Each method's best run, the search's choice, and the gap from validation to test."""
    name, rows = NAMES[summary["metric"]], []
    header, note = (
        ["Method", "#Gap"],
        f"The gap is the mean {name} on the test items minus that on the validation items.",
    )
    if not cell["folds"]:
        header[1:1] = ["#Best seed", *(f"#Its test {other}" for other in NAMES.values())]
        note = f"The best seed is the run that did best on validation. {note}"
    for row in cell["methods"]:
        best, search = row["best_run"], row["search"]
        figures = [str(best["seed"]), *(number(best["test"][m]) for m in NAMES)] if best else []
        rows.append([row["method"], *figures, signed(row["gap"])])
        if search:
            settings = ", ".join(f"{key}={value}" for key, value in search["settings"].items())
            rows[-1] += [number(search["val"]), signed(search["gap"]), settings]
        elif summary["trials"]:
            rows[-1] += [DASH, DASH, "every trial failed"]
    if summary["trials"]:
        header += ["#Best trial", "#Gap from it", "Chosen settings"]
        each = " in each fold" * bool(cell["folds"])
        note += f" Each method had {summary['trials']} trials{each}, scored by validation {name}."
    note += (
        " If a method does much worse on test than the others do, it only suited the validation "
        "items by chance."
    )
    return Table(f"{title(cell)}: from validation to test", header, rows, note)


def axis_tables(summary: Json) -> list[Table]:
    """Each method's figure and the verdict in each setting, and what each axis changes."""
    if not summary["axes"]:
        return []
    name, tables = NAMES[summary["metric"]], []
    preview = " (frozen preview)" * summary["preview"]
    for data in dict.fromkeys(cell["data"] for cell in summary["cells"]):
        rows = []
        for cell in (cell for cell in summary["cells"] if cell["data"] == data):
            found = {row["method"]: row["test"][summary["metric"]] for row in cell["methods"]}
            figures = [_spread(found[m]) if m in found else "failed" for m in summary["methods"]]
            rows.append([*cell["axes"].values(), *figures, cell["verdict"]["recommended"] or DASH])
        header = [*summary["axes"], *(f"#{method}" for method in summary["methods"]), "Verdict"]
        note = (
            "Each figure is a method's mean over its runs, with their standard deviation in "
            "brackets. Each row's verdict is reached on its own."
        )
        tables.append(Table(f"{data}{preview}: test {name} in each setting", header, rows, note))
    for axis, values in summary["axes"].items():
        effects = [effect for effect in summary["axis_effects"] if effect["axis"] == axis]
        if rows := [[effect["cell"], effect["method"], *_gain(effect)] for effect in effects]:
            header = ["Setting", "Method", "#Gain", "#95% interval", "#p"]
            heading = f"Gain in test {name} over {axis}={values[0]}{preview}"
            note = (
                "p is the chance that luck alone would give a difference this large, so a p "
                "below 0.05 speaks for a real one. Both p and the interval allow for trying "
                "several methods and values."
            )
            tables.append(Table(heading, header, rows, note))
    return tables


def fairness_table(cell: Json) -> Table:
    """Each group's figures, method under method."""
    order = sorted(
        cell["fairness"],
        key=lambda r: (r["column"], not r["group"], r["group"] or "", r["decision"]),
    )
    rows = [
        [
            f"{row['column']}: {row['group'] or '(no group)'}"
            + f", {row['decision']}" * bool(row["decision"]),
            row["method"],
            integer(row["n_items"]),
            integer(row["n_positive"]),
            *(number(row[name]) for name in ("subgroup_auc", "bpsn_auc", "bnsp_auc")),
            percent(row["false_positive_rate"]),
        ]
        for row in order
    ]
    header = ["Group", "Method", "#Items", "#Positive", "#Subgroup AUC", "#BPSN AUC", "#BNSP AUC"]
    note = (
        "These are means over the runs, on the test items. Each AUC is at most 1, and higher is "
        "better. Subgroup AUC says how well abuse is told from harmless items within the group. "
        "A low BPSN AUC means that the group's harmless items get flagged, and a low BNSP AUC "
        "that its abuse gets missed. False positives are the harmless items that score 0.5 or "
        "more. Figures for a small group are noisy."
    )
    return Table(f"{title(cell)}: fairness", [*header, "#False positives"], rows, note)


def cell_tables(summary: Json, cell: Json) -> list[Table]:
    selection = summary["trials"] or (len(summary["seeds"]) > 1 and not cell["folds"])
    return methods_tables(summary, cell) + ([selection_table(summary, cell)] if selection else [])


def all_tables(summary: Json) -> list[Table]:
    cells = summary["cells"]
    return [
        *axis_tables(summary),
        *(table for cell in cells for table in cell_tables(summary, cell)),
        *(fairness_table(cell) for cell in cells if cell["fairness"]),
    ]


def markdown(table: Table) -> str:
    def text(value: str) -> str:
        # An underscore within a word is not emphasis, and method names read better unescaped.
        return re.sub(r"[\\`*\[\]<>|&#~$]|(?<!\w)_|_(?![^\W_])", r"\\\g<0>", _one_line(value))

    rule = ["---:" if name.startswith("#") else "---" for name in table.header]
    rows = [map(text, table.names), rule, *(map(text, row) for row in table.rows)]
    body = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return f"### {text(table.title)}\n\n{body}\n{text(table.note)}\n"


def latex(table: Table) -> str:
    """A `table` float, which needs the booktabs package."""

    def text(value: str) -> str:
        return _one_line(value).translate(str.maketrans(_LATEX))

    align = "".join("r" if name.startswith("#") else "l" for name in table.header)
    head, *body = (" & ".join(map(text, row)) + r" \\" for row in (table.names, *table.rows))
    lines = [r"\begin{table}", rf"\caption{{{text(table.title)}. {text(table.note)}}}"]
    lines += [r"\centering", rf"\begin{{tabular}}{{{align}}}", r"\toprule", head, r"\midrule"]
    return "\n".join([*lines, *body, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _one_line(value: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", value)


def _spread(found: Json) -> str:
    return number(found["mean"]) + ("" if found["sd"] is None else f" ({number(found['sd'])})")


def _star(found: Json | None) -> str:
    return "*" if found and found["t_test_p"] is not None and found["t_test_p"] < 0.05 else ""


def _gain(found: Json | None) -> list[str]:
    if not found or found["p"] is None:
        return [signed(found["value"]) if found else DASH, DASH, DASH]
    p = "<0.001" if found["p"] < 0.001 else number(found["p"])
    return [signed(found["value"]), f"[{signed(found['low'])}, {signed(found['high'])}]", p]
