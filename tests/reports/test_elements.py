import io
import subprocess
import sys

from markdown_it import MarkdownIt

from marginal_abuse.reports import Cell, Finding, Table, print_findings, print_parts, print_text

ROWS = [["multi_label", "0.812 (0.004)*"], ["![a](b)|<b>_x_ a__b__ 5% & \\input{f}\nmore", "–"]]
TABLE = Table("a_b", ["Method", "#PR AUC"], ROWS, "p < 0.05")


def test_figures_align_right_and_none_is_a_dash(capsys):
    Table("Title", ["name", "#count", "#share"], [["a", 12000, 0.5], ["bb", 7, None]]).show()
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Title"
    assert lines[3:5] == ["a      12,000   0.500", "bb          7       –"]


def test_columns_are_chosen_by_name_and_a_terminal_may_leave_out_intervals(capsys):
    rate = Cell("9%", "7 to 11")
    table = Table.of("Title", [{"Name": "a", "#Gap": rate, "#None": None}, {"#Rate": rate}])
    assert table.without_empty().names == ["Name", "Gap", "Rate"]
    assert table.only(["Gap"]).rows == [[rate], [None]]
    table.without(["None"]).show(intervals=["Gap"])
    assert capsys.readouterr().out.count("9% (7 to 11)") == 1


def test_formats_are_filled_as_far_as_each_row_has_the_values():
    rows = [{"name": "{a}", "gap": 0.5, "low": 0.4}, {"name": "b", "gap": 0.1}, {"name": None}]
    columns = {"Name": "{name}", "#Gap": ("{gap:.0%}", "from {low}"), "#Absent": "{absent}"}
    table = Table.formatted("Title", rows, columns).about("hate")
    assert (table.title, table.names) == ("hate: Title", ["Name", "Gap"])
    shown = [[*map(str, row)] for row in table.rows]
    assert shown == [["{a}", "50% (from 0.4)"], ["b", "10%"], ["–", "–"]]


def test_parts_are_printed_in_order(capsys):
    print_parts(Finding("note", "Headline", "Detail."), "Line", Table("Title", ["a"], [["b"]]))
    assert capsys.readouterr().out.startswith("Headline\nDetail.\n\nLine\nTitle\n")


def test_markup_and_control_characters_are_shown_not_obeyed(capsys):
    text = "[/bold]:smile:\x1b[2J\n\u202e"
    Table(text, [text], [[Cell(text, text)]]).show()
    print_text(text)
    print_findings([Finding("problem", text, text)])
    assert capsys.readouterr().out.count(r"[/bold]:smile:\x1b[2J\n\u202e") == 7


def test_a_terminal_without_unicode_gets_escapes_and_plain_dashes(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr("sys.stdout", stream)
    Table("Title", ["name", "#share"], [["走", None]]).show()
    printed = stream.buffer.getvalue()
    assert rb"\u8d70" in printed
    assert rb"\u2013" not in printed


def test_markdown_renders_each_cell_as_its_own_text():
    tokens = MarkdownIt().enable("table").parse(TABLE.markdown())
    inline = [token.children for token in tokens if token.type == "inline"]
    assert all(child.type == "text" for children in inline for child in children)
    texts = ["".join(child.content for child in children) for children in inline]
    assert texts == ["Method", "PR AUC", *(cell.replace("\n", " ") for row in ROWS for cell in row)]


def test_latex_runs_no_command_from_a_cell():
    lines = TABLE.latex().splitlines()
    assert r"\begin{tabular}{lr}" in lines
    assert r"multi\_label & 0.812 (0.004){*} \\" in lines
    assert (
        r"!{[}a{]}(b)\textbar{}\textless{}b\textgreater{}\_x\_ a\_\_b\_\_ 5\% \& "
        r"\textbackslash{}input\{f\} more & -- \\"
    ) in lines


def test_importing_reports_loads_no_matplotlib():
    code = "import sys, marginal_abuse.reports; assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
