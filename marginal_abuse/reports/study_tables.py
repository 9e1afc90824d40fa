"""A study's tables, laid out once for the page, the terminal, Markdown and LaTeX."""

import re
from dataclasses import dataclass
from typing import Any

from marginal_abuse.reports.page import DASH, integer, number, percent, signed

NAMES = {"pr_auc": "PR AUC", "roc_auc": "ROC AUC"}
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


def methods_table(summary: Json, cell: Json, brief: bool = False) -> Table:
    """The paper's Table 4, with the difference from the baseline. A brief one fits 80 columns."""
    metric, rows = summary["metric"], []
    for row in cell["methods"]:
        versus = row["versus_baseline"]
        rows.append(
            [
                row["method"],
                str(row["n_runs"]),
                _spread(row["val"][metric]),
                *(_spread(row["test"][name]) + _star(versus and versus[name]) for name in NAMES),
                _spread(row["test"]["cross_entropy"]),
                *_difference(versus and versus[metric]),
            ]
        )
    shown = {row["method"] for row in cell["methods"]}
    rows += [[name, "failed", *[DASH] * 7] for name in summary["methods"] if name not in shown]
    header = ["Method", "#Seeds", f"#Validation {NAMES[metric]}"]
    header += [f"#Test {name}" for name in (*NAMES.values(), "cross-entropy")]
    note = (
        f"Mean (deviation) over seeds. The difference is in test {NAMES[metric]}, from "
        f"{summary['baseline']}. Its interval allows for both items and seeds, and for the "
        "number of methods. * marks the paper's t-test (p < 0.05), which allows for seeds alone."
    )
    header += ["#Difference", "#95% interval", "#p"]
    if brief:
        wanted = ("Method", f"#Test {NAMES[metric]}", "#Difference", "#95% interval")
        rows = [[row[header.index(name)] for name in wanted] for row in rows]
        header = list(wanted)
    return Table(cell["label"], header, rows, note)


def selection_table(summary: Json, cell: Json) -> Table:
    """The paper's Table 1, the search's choice, and the gap from validation to test."""
    name, rows = NAMES[summary["metric"]], []
    header = ["Method", "#Best seed", *(f"#Its test {other}" for other in NAMES.values()), "#Gap"]
    note = f"The best seed is chosen on validation. The gap is mean test less validation {name}."
    for row in cell["methods"]:
        best, search = row["best_run"], row["search"]
        figures = [number(best["test"][metric]) for metric in NAMES]
        rows.append([row["method"], str(best["seed"]), *figures, signed(row["gap"])])
        if search:
            settings = ", ".join(f"{key}={value}" for key, value in search["settings"].items())
            rows[-1] += [number(search["val"]), signed(search["gap"]), settings]
        elif summary["trials"]:
            rows[-1] += [DASH, DASH, "every trial failed"]
    if summary["trials"]:
        header += ["#Best trial", "#Gap from it", "Chosen settings"]
        note += f" Each method had {summary['trials']} trials, scored by validation {name}."
    note += " A method whose gap is well below the others' has overfitted the validation items."
    return Table(f"{cell['label']}: best runs", header, rows, note)


def axis_tables(summary: Json) -> list[Table]:
    """The paper's Table 2 for any axis, each cell's verdict, and what each axis changes."""
    if not summary["axes"]:
        return []
    name, tables = NAMES[summary["metric"]], []
    for data in summary["data_sets"]:
        rows = []
        for cell in (cell for cell in summary["cells"] if cell["data"] == data["name"]):
            found = {row["method"]: row["test"][summary["metric"]] for row in cell["methods"]}
            figures = [_spread(found[m]) if m in found else "failed" for m in summary["methods"]]
            rows.append([*cell["axes"].values(), *figures, cell["verdict"]["recommended"] or DASH])
        header = [*summary["axes"], *(f"#{method}" for method in summary["methods"]), "Verdict"]
        note = "Mean (deviation) over seeds. Each verdict is a test of its own."
        tables.append(Table(f"{data['name']}: test {name} in each setting", header, rows, note))
    for axis, values in summary["axes"].items():
        effects = [effect for effect in summary["axis_effects"] if effect["axis"] == axis]
        if rows := [[effect["cell"], effect["method"], *_difference(effect)] for effect in effects]:
            header = ["Setting", "Method", "#Difference", "#95% interval", "#p"]
            title = f"Change in test {name} from {axis}={values[0]}"
            note = "Corrected for the number of methods and of values on this axis."
            tables.append(Table(title, header, rows, note))
    return tables


def fairness_table(cell: Json) -> Table:
    """Each group's figures, method under method."""
    order = sorted(cell["fairness"], key=lambda r: (r["column"], not r["group"], r["group"] or ""))
    rows = [
        [
            f"{row['column']}: {row['group'] or '(no group)'}",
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
        "Test items, mean over seeds. A low BPSN AUC means that the group's harmless items get "
        "flagged; a low BNSP AUC, that its abuse gets missed. False positives are at a score of "
        "0.5. Figures for a small group are noisy."
    )
    return Table(f"{cell['label']}: fairness", [*header, "#False positives"], rows, note)


def all_tables(summary: Json) -> list[Table]:
    cells = summary["cells"]
    return [
        *axis_tables(summary),
        *(make(summary, cell) for cell in cells for make in (methods_table, selection_table)),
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


def _difference(found: Json | None) -> list[str]:
    if not found or found["p"] is None:
        return [signed(found["value"]) if found else DASH, DASH, DASH]
    p = "<0.001" if found["p"] < 0.001 else number(found["p"])
    return [signed(found["value"]), f"[{signed(found['low'])}, {signed(found['high'])}]", p]
