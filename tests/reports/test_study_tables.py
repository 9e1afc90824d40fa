from markdown_it import MarkdownIt

from marginal_abuse.reports.study_tables import Table, latex, markdown

ROWS = [["multi_label", "0.812 (0.004)*"], ["[a]|<b>_x_ 5% & \\input{f}\nmore", "–"]]
TABLE = Table("a_b", ["Method", "#PR AUC"], ROWS, "p < 0.05")


def test_markdown_renders_each_cell_as_its_own_text():
    tokens = MarkdownIt().enable("table").parse(markdown(TABLE))
    inline = [token.children for token in tokens if token.type == "inline"]
    assert all(child.type == "text" for children in inline for child in children)
    cells = [cell.replace("\n", " ") for row in ROWS for cell in row]
    texts = ["".join(child.content for child in children) for children in inline]
    assert texts == ["a_b", "Method", "PR AUC", *cells, "p < 0.05"]


def test_latex_runs_no_command_from_a_cell():
    lines = latex(TABLE).splitlines()
    assert r"\begin{tabular}{lr}" in lines
    assert r"multi\_label & 0.812 (0.004){*} \\" in lines
    assert (
        r"{[}a{]}\textbar{}\textless{}b\textgreater{}\_x\_ 5\% \& "
        r"\textbackslash{}input\{f\} more & -- \\"
    ) in lines
